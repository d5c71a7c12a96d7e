-- flowstore's tables for PostgreSQL 13 and later, format 3. They go in the current schema.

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
    kind       text NOT NULL,  -- managed, adopted, tracked or gone
    old_values bigint NOT NULL,
    settings   text,           -- what a table's triggers log, as JSON
    stamp      text,           -- its last fingerprint for which the log is whole
    floor      bigint NOT NULL DEFAULT 0,  -- the least version of its rows
    next_floor text
);

-- Salts the hashes of keys, so that nobody can test a guess at one.
CREATE TABLE IF NOT EXISTS flowstore_secret AS SELECT uuid_send(gen_random_uuid()) AS secret;

-- A managed store's entries and tombstones, and the versions of adopted rows that the log no longer has.
CREATE TABLE IF NOT EXISTS flowstore_entries (
    version    bigint NOT NULL,  -- 0 in the placeholder that locks an absent key
    removed_in bigint,           -- set in a tombstone or placeholder: its transaction
    store      text COLLATE "C",
    key        text COLLATE "C",  -- JSON, or for an adopted row its salted hash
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
    key       text COLLATE "C",  -- null in a reset, and in a tracked table's rows
    codec     text NOT NULL,
    value     bytea,  -- null is a removal
    old_codec text,   -- null if the old value is not recorded
    old_value bytea,
    slot      bigint,       -- in an adopted table's rows: a hash of the key, which may be too long for an index
    stamp     timestamptz,  -- and when the client's statement began
    tags      bigint[],     -- the trigger's generation, then the new and the old hash of each tagged column
    changed   boolean[],    -- for an update: which columns it changed
    PRIMARY KEY (xid, version)
);
CREATE INDEX IF NOT EXISTS flowstore_slots ON flowstore_log (slot, version) WHERE slot IS NOT NULL;

-- What had committed at past times, for pruning.
CREATE TABLE IF NOT EXISTS flowstore_marks (
    id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    taken_at bigint NOT NULL,
    horizon  text NOT NULL,
    floor    bigint NOT NULL,
    barrier  bigint NOT NULL
);

-- A store's Avro schemas.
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
VALUES (true, 3, ('x' || right(gen_random_uuid()::text, 12))::bit(48)::bigint, 0, flowstore_origin(), NULL)
ON CONFLICT DO NOTHING;
