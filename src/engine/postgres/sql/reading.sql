-- Reading the log. The functions' settings hold the planner to the log's index after a bulk load.

-- The log, as the current role may see it. A role that cannot read the log's values directly gets a
-- table's only if it may select from that table: otherwise keys, or else resets.
--
-- Triggers fire out of order when one write causes another. So if a client's statement changes a key
-- twice, the later row may not be the key's last state, and it shows as a key alone.
CREATE OR REPLACE VIEW flowstore_changes AS
SELECT xid, version, token, store, stamp,
    CASE WHEN access > 0 THEN key END AS key,
    CASE WHEN key IS NULL OR access = 2 AND NOT is_repeated THEN codec WHEN access = 0 THEN 'row:lost'
         WHEN value IS NULL THEN 'row:removed' ELSE 'row:key' END AS codec,
    CASE WHEN access = 2 THEN value END AS value,
    CASE WHEN access = 2 THEN old_codec END AS old_codec,
    CASE WHEN access = 2 THEN old_value END AS old_value,
    CASE WHEN access = 2 THEN tags::text || coalesce(changed::text, '') END AS tags,
    CASE WHEN access = 2 THEN coalesce(octet_length(value), 0) + coalesce(octet_length(old_value), 0) ELSE 0 END AS bytes,
    CASE WHEN slot IS NOT NULL THEN encode(sha256(sha256((SELECT secret FROM flowstore_secret ORDER BY 1 LIMIT 1)
        || convert_to(store, 'UTF8')) || sha256(convert_to(key, getdatabaseencoding()))), 'hex') END AS digest,
    value IS NULL AND NOT is_repeated AS is_removal,
    codec = 'tags' AS is_tags
FROM flowstore_log l, LATERAL (
    SELECT CASE WHEN split_part(codec, ':', 1) NOT IN ('row', 'tags')
                OR (SELECT has_table_privilege('flowstore_log'::regclass, 'SELECT') AND NOT row_security_active('flowstore_log'::regclass)) THEN 2
                ELSE coalesce(flowstore_access(current_user, flowstore_source(flowstore_table(store, 'flowstore_log'), store, 'flowstore_log')), 0) END AS access,
        slot IS NOT NULL AND coalesce((SELECT (p.xid, p.stamp) = (l.xid, l.stamp) FROM flowstore_log p
            WHERE p.slot = l.slot AND p.version < l.version ORDER BY p.version DESC LIMIT 1), false) AS is_repeated
    -- Otherwise the planner copies these into every column that uses them.
    OFFSET 0
) facts
WHERE has_column_privilege('flowstore_log'::regclass, 'version', 'SELECT');

-- The same by key, newest first. The barrier keeps a role from testing the slots of a table that is closed to it.
CREATE OR REPLACE VIEW flowstore_keys WITH (security_barrier) AS
SELECT slot, version, store, key, (
    SELECT min(version) FROM flowstore_log n WHERE n.slot = l.slot AND n.version > l.version AND n.key = l.key) AS next_version,
    CASE WHEN access = 2 THEN old_codec END AS old_codec, CASE WHEN access = 2 THEN old_value END AS old_value
FROM flowstore_log l, LATERAL (SELECT
    CASE WHEN (SELECT has_table_privilege('flowstore_log'::regclass, 'SELECT') AND NOT row_security_active('flowstore_log'::regclass)) THEN 2
    ELSE flowstore_access(current_user, flowstore_source(flowstore_table(store, 'flowstore_log'), store, 'flowstore_log')) END AS access) facts
WHERE slot IS NOT NULL AND access > 0 AND has_column_privilege('flowstore_log'::regclass, 'version', 'SELECT')
ORDER BY slot DESC, version DESC;

CREATE OR REPLACE VIEW flowstore_salts AS
SELECT name, CASE WHEN has_table_privilege('flowstore_log'::regclass, 'SELECT') AND NOT row_security_active('flowstore_log'::regclass)
        OR flowstore_access(current_user, flowstore_source(flowstore_table(name, 'flowstore_log'), name, 'flowstore_log')) > 0
    THEN sha256((SELECT secret FROM flowstore_secret ORDER BY 1 LIMIT 1) || convert_to(name, 'UTF8')) END AS salt
FROM flowstore_stores WHERE has_column_privilege('flowstore_log'::regclass, 'version', 'SELECT');
GRANT SELECT ON flowstore_changes, flowstore_keys, flowstore_salts TO PUBLIC;

-- The transactions that one snapshot sees and an earlier one does not, from `low` to just before `high`.
-- The ranges go around those that are still running, any of which may have logged millions of rows.
CREATE OR REPLACE FUNCTION flowstore_ranges(since pg_snapshot, until pg_snapshot) RETURNS TABLE (low xid8, high xid8)
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    low := pg_snapshot_xmax(since);
    IF pg_snapshot_xmin(since) < low THEN
        RETURN QUERY SELECT x, (x::text::bigint + 1)::text::xid8 FROM pg_snapshot_xip(since) x WHERE pg_visible_in_snapshot(x, until);
    END IF;
    IF pg_snapshot_xmin(until) < pg_snapshot_xmax(until) THEN
        FOR high IN SELECT x FROM pg_snapshot_xip(until) x WHERE x >= pg_snapshot_xmax(since) ORDER BY x LOOP
            RETURN NEXT;
            low := (high::text::bigint + 1)::text;
        END LOOP;
    END IF;
    high := pg_snapshot_xmax(until);
    RETURN NEXT;
END
$$;

-- The rows between two snapshots, as far as a backlog's size, and then the log's head as JSON in `store`.
-- Versions are drawn before commit, so "those above the last one read" would lose some.
-- With `valued`, tracked tables' rows come too, and only those stores' have their values.
-- Every commit's delivery waits for this, and starting a query costs more than its rows do. So it starts few.
CREATE OR REPLACE FUNCTION flowstore_poll(
    since pg_snapshot, until pg_snapshot, after bigint, stores text[], valued text[],
    witness_xid xid8, witness_version bigint, witness_token bigint
) RETURNS TABLE (
    last_version bigint, version bigint, store text, key text, codec text, value bytea, old_codec text, old_value bytea, tags text
)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    present pg_snapshot := pg_current_snapshot();
    started timestamptz := pg_postmaster_start_time();
    high xid8 := pg_snapshot_xmax(present);
    -- The next number to be handed out.
    unused xid8 := (high::text::bigint + greatest(age(high::xid), 0) + 1)::text;
    lows xid8[] := '{0}';
    low xid8;
    top record;
    transaction xid8;
    previous xid8;
    size int;
    rows_left int := 2000;
    bytes_left bigint := 4194304;
BEGIN
    -- The highest row that has committed. This too goes around the running transactions.
    IF pg_snapshot_xmin(present) < high THEN
        lows := ARRAY(SELECT x FROM pg_snapshot_xip(present) x ORDER BY x DESC) || lows;
    END IF;
    FOREACH low IN ARRAY lows LOOP
        SELECT l.xid::text::bigint AS transaction, l.version, l.token INTO top
        FROM flowstore_changes l WHERE l.xid > low AND l.xid < high ORDER BY l.xid DESC, l.version DESC LIMIT 1;
        EXIT WHEN FOUND;
        high := low;
    END LOOP;

    IF pg_snapshot_xmin(since)::text::bigint <= top.transaction THEN
        until := coalesce(until, present);
        -- A transaction's rows come together, with its last first.
        FOR transaction, version, store, key, codec, value, old_codec, old_value, tags, size IN
            SELECT l.* FROM flowstore_ranges(since, until) r, LATERAL (
                SELECT c.xid, c.version, c.store, c.key, c.codec, c.value, c.old_codec, c.old_value, c.tags, c.bytes
                FROM flowstore_changes c WHERE c.xid >= r.low AND c.xid < r.high ORDER BY c.xid DESC, c.version DESC) l
        LOOP
            rows_left := rows_left - 1;
            EXIT WHEN rows_left < 0;
            IF transaction IS DISTINCT FROM previous THEN
                previous := transaction;
                last_version := version;
            END IF;
            CONTINUE WHEN last_version <= after OR stores <> '{}' AND store <> ALL (stores) OR valued IS NULL AND codec = 'tags';
            IF store <> ALL (valued) THEN
                value := NULL;
                old_value := NULL;
            ELSE
                bytes_left := bytes_left - size;
                EXIT WHEN bytes_left < 0;
            END IF;
            RETURN NEXT;
        END LOOP;
    END IF;

    -- When one server process crashes, the postmaster goes on, but the statistics start again.
    IF current_setting('server_version_num')::int >= 150000 THEN
        started := greatest(started, pg_stat_get_bgwriter_stat_reset_time());
    END IF;
    RETURN QUERY SELECT NULL::bigint, NULL::bigint, json_build_object(
        'database', database_id, 'era', era, 'origin', origin, 'here', flowstore_origin(), 'horizon', horizon,
        'server', json_build_object('time', floor(date_part('epoch', clock_timestamp()) * 1000)::bigint,
                                    'started', (date_part('epoch', started) * 1000)::bigint),
        'snapshot', present, 'standby', pg_is_in_recovery()::int, 'backlog', (rows_left < 0 OR bytes_left < 0)::int,
        'top', CASE WHEN top.version IS NOT NULL THEN to_json(top) END,
        'future_rows', EXISTS (SELECT FROM flowstore_log l WHERE l.xid >= unused)::int,
        'witnessed', EXISTS (SELECT FROM flowstore_changes l
                             WHERE l.xid = witness_xid AND l.version = witness_version AND l.token = witness_token)::int
    )::text, NULL, NULL, NULL::bytea, NULL, NULL::bytea, NULL FROM flowstore_meta WHERE only_row;
    IF NOT FOUND THEN
        RAISE no_data_found USING MESSAGE = 'flowstore_meta is empty, as in the middle of a restore';
    END IF;
END
$$;

-- These run in callers' transactions, with any search path: `home` is the schema of the log.
-- There a scan of a small log would make SERIALIZABLE transactions conflict.

-- The rows that this transaction has logged for these stores. With `others`, those of other tables too, without values.
CREATE OR REPLACE FUNCTION flowstore_own(home text, above bigint, stores text[], others boolean)
RETURNS TABLE (version bigint, store text, key text, codec text, value bytea, old_codec text, old_value bytea, tags text)
LANGUAGE plpgsql STABLE
SET search_path = '' SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM set_config('search_path', home, true);
    RETURN QUERY SELECT c.version, c.store, c.key, c.codec, CASE WHEN c.store = ANY (stores) THEN c.value END,
        c.old_codec, CASE WHEN c.store = ANY (stores) THEN c.old_value END, c.tags
    FROM flowstore_changes c WHERE c.xid = pg_current_xact_id_if_assigned() AND c.version > above
        AND (c.store = ANY (stores) OR others AND split_part(c.codec, ':', 1) IN ('row', 'tags')) ORDER BY c.version;
END
$$;

-- Turns a table's rows into resets, from the transaction `since` on. Gives the `since` for those that come meanwhile.
-- A row keeps its place and its token, since a cursor may name it. Deleting and inserting takes no right to update.
CREATE OR REPLACE FUNCTION flowstore_erase(home text, name text, since xid8) RETURNS xid8 LANGUAGE plpgsql STRICT
SET search_path = '' AS $$
DECLARE
    rest xid8 := pg_snapshot_xmin(pg_current_snapshot());
BEGIN
    PERFORM set_config('search_path', home || ', pg_temp', true);
    WITH erased AS (
        DELETE FROM flowstore_log l USING flowstore_changes c
        WHERE (l.xid, l.version) = (c.xid, c.version) AND c.xid >= since AND l.xid >= since AND c.store = name
            -- The view may hide a row's key, and then calls it lost.
            AND (c.codec = 'tags' OR c.codec LIKE 'row:%' OR c.codec = 'row' AND c.key IS NOT NULL)
        RETURNING l.xid, l.version, l.token, c.codec)
    INSERT INTO flowstore_log (xid, version, token, store, codec)
    SELECT xid, version, token, name, CASE codec WHEN 'tags' THEN codec ELSE 'row:lost' END FROM erased;
    RETURN rest;
END
$$;

-- Each adopted key's version: that of its last log row, or the one that pruning kept, or its table's floor.
CREATE OR REPLACE FUNCTION flowstore_versions(home text, name text, keys text[]) RETURNS bigint[]
LANGUAGE plpgsql STABLE
SET search_path = '' SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
BEGIN
    PERFORM set_config('search_path', home, true);
    RETURN ARRAY(
        SELECT greatest(0, (SELECT s.floor FROM flowstore_stores s WHERE s.name = name),
            (SELECT version FROM flowstore_keys WHERE slot = hashtextextended(wanted COLLATE "C", hashtext(name COLLATE "C"))
             AND store = name AND key = wanted ORDER BY version DESC LIMIT 1),
            (SELECT version FROM flowstore_entries WHERE store = name AND key = encode(sha256(
                (SELECT salt FROM flowstore_salts s WHERE s.name = name) || sha256(convert_to(wanted, getdatabaseencoding()))), 'hex')))
        FROM unnest(keys) WITH ORDINALITY AS input (wanted, place) ORDER BY place);
END
$$;
