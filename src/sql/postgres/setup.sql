-- flowstore's tables for PostgreSQL 13 and later, format 2. They go in the current schema.
-- This also upgrades format 1. Run it in one transaction.

-- With a larger cache, sessions would draw versions out of order.
CREATE SEQUENCE IF NOT EXISTS flowstore_version CACHE 1;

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

-- A managed store's entries and tombstones, and the versions of an adopted table's rows.
CREATE TABLE IF NOT EXISTS flowstore_entries (
    version    bigint NOT NULL,  -- 0 in the placeholder that locks an absent key
    removed_in bigint,           -- set in a tombstone or placeholder: its transaction
    store      text COLLATE "C",
    key        text COLLATE "C",  -- JSON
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

-- What had committed at past times, for pruning.
CREATE TABLE IF NOT EXISTS flowstore_marks (
    id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    taken_at bigint NOT NULL,
    horizon  text NOT NULL,
    floor    bigint NOT NULL,
    barrier  bigint NOT NULL
);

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

-- After a promotion, the last checkpoint stays on the old timeline for minutes.
CREATE OR REPLACE FUNCTION flowstore_origin() RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (pg_control_system()).system_identifier || '/'
        || CASE WHEN pg_is_in_recovery() THEN (pg_control_checkpoint()).timeline_id
                ELSE ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int END
        || '/' || to_regclass('flowstore_log')::oid;
END
$$;

INSERT INTO flowstore_meta
VALUES (true, 2, ('x' || right(gen_random_uuid()::text, 12))::bit(48)::bigint, 0, flowstore_origin(), NULL)
ON CONFLICT (only_row) DO UPDATE SET format = greatest(flowstore_meta.format, 2);

-- The log's head (as JSON in `store`), then the rows that one snapshot sees and an earlier one does not, by commit.
-- Versions are drawn before commit, so "those above the last one read" would lose rows. Two scans
-- are far quicker than one with OR, and the settings hold the planner to them after a bulk load.
CREATE OR REPLACE FUNCTION flowstore_read(
    since pg_snapshot, until pg_snapshot, after bigint, stores text[],
    witness_xid xid8, witness_version bigint, witness_token bigint
) RETURNS TABLE (
    last_version bigint, version bigint, store text, key text, codec text, value bytea, old_codec text, old_value bytea
)
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    SELECT json_build_object(
        'database', database_id, 'era', era, 'at_origin', (origin = flowstore_origin())::int, 'horizon', horizon,
        'server', json_build_object('time', floor(date_part('epoch', clock_timestamp()) * 1000)::bigint,
                                    'started', (date_part('epoch', pg_postmaster_start_time()) * 1000)::bigint),
        'snapshot', pg_current_snapshot(),
        'top', (SELECT json_build_object('transaction', l.xid::text::bigint, 'version', l.version, 'token', l.token)
                FROM flowstore_log l ORDER BY l.xid DESC, l.version DESC LIMIT 1),
        'witnessed', EXISTS (SELECT FROM flowstore_log l
                             WHERE l.xid = witness_xid AND l.version = witness_version AND l.token = witness_token)::int)
    INTO STRICT store FROM flowstore_meta WHERE only_row;
    RETURN NEXT;

    until := coalesce(until, pg_current_snapshot());
    RETURN QUERY
    SELECT r.last, r.version, r.store, r.key, r.codec, r.value, r.old_codec, r.old_value
    FROM (
        SELECT l.*, max(l.version) OVER (PARTITION BY l.xid) AS last
        FROM (
            SELECT * FROM flowstore_log
            WHERE xid >= pg_snapshot_xmax(since) AND xid < pg_snapshot_xmax(until) AND pg_visible_in_snapshot(xid, until)
            UNION ALL
            SELECT * FROM flowstore_log
            WHERE xid = ANY (ARRAY(SELECT x FROM pg_snapshot_xip(since) x WHERE pg_visible_in_snapshot(x, until)))
        ) l
    ) r
    WHERE r.last > after AND (stores = '{}' OR r.store = ANY (stores))
    ORDER BY r.last, r.version;
END
$$;
