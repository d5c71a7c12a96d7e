-- flowstore's tables for PostgreSQL 13 and later, format 2. They go in the current schema.
-- This also upgrades format 1. Run it in one transaction.

-- With a larger cache, sessions would draw versions out of order.
CREATE SEQUENCE IF NOT EXISTS flowstore_version CACHE 1;

-- Triggers put a writer's `lastval()` back through this. It keeps no number between statements.
CREATE SEQUENCE IF NOT EXISTS flowstore_lastval MINVALUE -9223372036854775808 CYCLE;
GRANT USAGE, UPDATE ON SEQUENCE flowstore_lastval TO PUBLIC;
DO $$ BEGIN
    IF current_setting('server_version_num')::int >= 150000
        AND (SELECT relpersistence FROM pg_class WHERE oid = 'flowstore_lastval'::regclass) = 'p' THEN
        EXECUTE 'ALTER SEQUENCE flowstore_lastval SET UNLOGGED';
    END IF;
END $$;

CREATE TABLE IF NOT EXISTS flowstore_meta (
    only_row    boolean PRIMARY KEY CHECK (only_row),
    format      bigint NOT NULL,
    database_id bigint NOT NULL,
    era         bigint NOT NULL,  -- changes with the origin
    origin      text NOT NULL,    -- the cluster, timeline and log table that transaction numbers belong to
    horizon     text              -- a cursor: log rows behind it may be gone
);

CREATE TABLE IF NOT EXISTS flowstore_stores (
    name       text COLLATE "C" PRIMARY KEY,
    adopted    bigint NOT NULL,
    old_values bigint NOT NULL
);

-- A managed store's entries and tombstones, and the versions of adopted rows that the log no longer has.
CREATE TABLE IF NOT EXISTS flowstore_entries (
    version    bigint NOT NULL,  -- 0 in the placeholder that locks an absent key
    removed_in bigint,           -- set in a tombstone or placeholder: its transaction
    store      text COLLATE "C",
    key        text COLLATE "C",  -- JSON, or for an adopted row its SHA-256
    codec      text NOT NULL,
    value      bytea,
    PRIMARY KEY (store, key)
);
CREATE INDEX IF NOT EXISTS flowstore_tombstones ON flowstore_entries (removed_in) WHERE removed_in IS NOT NULL;

CREATE TABLE IF NOT EXISTS flowstore_log (
    xid       xid8 DEFAULT pg_current_xact_id(),
    version   bigint,
    token     bigint NOT NULL DEFAULT floor(random() * 2147483648),  -- tells a restored copy's rows apart
    store     text COLLATE "C" NOT NULL,
    key       text COLLATE "C",  -- null resets the store
    codec     text NOT NULL,
    value     bytea,  -- null is a removal
    old_codec text,   -- null if the old value is not recorded
    old_value bytea,
    PRIMARY KEY (xid, version)
);

-- Asks first, since ALTER TABLE would lock the log even with nothing to do.
DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = 'flowstore_log'::regclass AND attname = 'slot') THEN
        ALTER TABLE flowstore_log
            ADD slot  bigint,       -- in an adopted table's rows: a hash of the key, which may be too long for an index
            ADD stamp timestamptz;  -- and when the client's statement began
        CREATE INDEX flowstore_slots ON flowstore_log (slot, version) WHERE slot IS NOT NULL;
    END IF;
END $$;

-- What had committed at past times, for pruning.
CREATE TABLE IF NOT EXISTS flowstore_marks (
    id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    taken_at bigint NOT NULL,
    horizon  text NOT NULL,
    floor    bigint NOT NULL,
    barrier  bigint NOT NULL
);

-- A store's Avro schemas. At position -1, an adopted table's fingerprint and what its triggers log.
-- At -2, the mark of a dropped store. At -3, the least version of an adopted table's rows, and at -4 the next one.
CREATE TABLE IF NOT EXISTS flowstore_schemas (
    store      text COLLATE "C",
    position   bigint,
    id         text NOT NULL,
    definition text NOT NULL,
    PRIMARY KEY (store, position)
);

CREATE TABLE IF NOT EXISTS flowstore_relays (
    name       text COLLATE "C" PRIMARY KEY,
    epoch      bigint NOT NULL,
    expires_at bigint NOT NULL,
    cursor     text
);

-- The cluster, its timeline and the log table. A part is left empty where a managed service refuses to tell it.
CREATE OR REPLACE FUNCTION flowstore_origin() RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    server text := current_setting('flowstore.server', true);
    cluster text := '';
BEGIN
    IF coalesce(server, '') = '' THEN
        BEGIN
            cluster := (pg_control_system()).system_identifier;
            -- Not the last checkpoint's timeline, which stays the old one for minutes after a promotion.
            server := cluster || '/' || ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int;
            -- Neither changes during a session on a primary, and a standby has failed by now.
            PERFORM set_config('flowstore.server', server, false);
        EXCEPTION WHEN insufficient_privilege OR feature_not_supported OR object_not_in_prerequisite_state OR internal_error THEN
            server := cluster || '/';
        END;
    END IF;
    RETURN server || '/' || to_regclass('flowstore_log')::oid;
END
$$;

INSERT INTO flowstore_meta
VALUES (true, 2, ('x' || right(gen_random_uuid()::text, 12))::bit(48)::bigint, 0, flowstore_origin(), NULL)
ON CONFLICT (only_row) DO UPDATE SET format = greatest(flowstore_meta.format, 2);
