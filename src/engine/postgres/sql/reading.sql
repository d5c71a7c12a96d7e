-- Reading the log. The functions' settings hold the planner to the log's index after a bulk load.

-- Format 1's reader, which can skip commits after a crash. A process that still calls it gets an error.
DROP FUNCTION IF EXISTS flowstore_read(pg_snapshot, pg_snapshot, bigint, text[], xid8, bigint, bigint);

-- The log, as the current role may see it. A role that cannot read the log's values directly gets an
-- adopted table's only if it may select from that table: otherwise keys, or else resets.
--
-- Triggers fire out of order when one write causes another. So if a client's statement changes a key
-- twice, the later row may not be the key's last state, and it shows as a key alone.
CREATE OR REPLACE VIEW flowstore_changes AS
SELECT xid, version, store, slot, stamp,
    CASE WHEN access > 0 THEN key END AS key,
    CASE WHEN key IS NULL THEN codec WHEN access = 0 THEN 'row:lost' WHEN access = 1 OR is_repeated THEN 'row:key' ELSE codec END AS codec,
    CASE WHEN access = 2 THEN value WHEN value IS NOT NULL THEN '' END AS value,
    CASE WHEN access = 2 THEN old_codec END AS old_codec,
    CASE WHEN access = 2 THEN old_value END AS old_value,
    coalesce(octet_length(value), 0) + coalesce(octet_length(old_value), 0) AS bytes,
    encode(sha256(convert_to(key, getdatabaseencoding())), 'hex') AS digest,
    value IS NULL AND NOT is_repeated AS is_removal
FROM flowstore_log l, LATERAL (
    SELECT CASE WHEN split_part(codec, ':', 1) <> 'row' THEN 2
                WHEN (SELECT has_column_privilege('flowstore_log'::regclass, 'value', 'SELECT')) THEN 2
                ELSE flowstore_access(flowstore_table(store, 'flowstore_log')) END AS access,
        slot IS NOT NULL AND coalesce((SELECT (p.xid, p.stamp) = (l.xid, l.stamp) FROM flowstore_log p
            WHERE p.slot = l.slot AND p.version < l.version ORDER BY p.version DESC LIMIT 1), false) AS is_repeated
    -- Otherwise the planner copies these into every column that uses them.
    OFFSET 0
) facts
WHERE has_column_privilege('flowstore_log'::regclass, 'version', 'SELECT');
GRANT SELECT ON flowstore_changes TO PUBLIC;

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

-- Their rows. Versions are drawn before commit, so "those above the last one read" would lose some.
-- A transaction's rows come together, with its last first.
CREATE OR REPLACE FUNCTION flowstore_between(since pg_snapshot, until pg_snapshot)
RETURNS TABLE (
    xid xid8, version bigint, store text, key text, codec text, value bytea, old_codec text, old_value bytea, bytes int
)
LANGUAGE sql STABLE AS $$
    SELECT l.* FROM flowstore_ranges(since, until),
    LATERAL (SELECT xid, version, store, key, codec, value, old_codec, old_value, bytes
             FROM flowstore_changes WHERE xid >= low AND xid < high ORDER BY xid DESC, version DESC) l
$$;

-- The rows between two snapshots, as far as a backlog's size, and then the log's head as JSON in `store`.
-- Every commit's delivery waits for this, and starting a query costs more than its rows do. So it starts few.
CREATE OR REPLACE FUNCTION flowstore_poll(
    since pg_snapshot, until pg_snapshot, after bigint, stores text[],
    witness_xid xid8, witness_version bigint, witness_token bigint
) RETURNS TABLE (
    last_version bigint, version bigint, store text, key text, codec text, value bytea, old_codec text, old_value bytea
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
        FROM flowstore_log l WHERE l.xid > low AND l.xid < high ORDER BY l.xid DESC, l.version DESC LIMIT 1;
        EXIT WHEN FOUND;
        high := low;
    END LOOP;

    IF pg_snapshot_xmin(since)::text::bigint <= top.transaction THEN
        until := coalesce(until, present);
        FOR transaction, version, store, key, codec, value, old_codec, old_value, size IN
            SELECT * FROM flowstore_between(since, until)
        LOOP
            rows_left := rows_left - 1;
            bytes_left := bytes_left - size;
            EXIT WHEN rows_left < 0 OR bytes_left < 0;
            IF transaction IS DISTINCT FROM previous THEN
                previous := transaction;
                last_version := version;
            END IF;
            IF last_version > after AND (stores = '{}' OR store = ANY (stores)) THEN
                RETURN NEXT;
            END IF;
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
        'witnessed', EXISTS (SELECT FROM flowstore_log l
                             WHERE l.xid = witness_xid AND l.version = witness_version AND l.token = witness_token)::int
    )::text, NULL, NULL, NULL::bytea, NULL, NULL::bytea FROM flowstore_meta WHERE only_row;
    IF NOT FOUND THEN
        RAISE no_data_found USING MESSAGE = 'flowstore_meta is empty, as in the middle of a restore';
    END IF;
END
$$;

-- For a backlog: each store's share of each commit between two snapshots.
CREATE OR REPLACE FUNCTION flowstore_list(since pg_snapshot, until pg_snapshot, after bigint, stores text[], most bigint)
RETURNS TABLE (last_version bigint, store text, xid bigint, first bigint, last bigint, row_count bigint, bytes bigint)
LANGUAGE sql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
    SELECT * FROM (
        SELECT max(max(b.version)) OVER (PARTITION BY b.xid) AS last_version, b.store, b.xid::text::bigint,
            min(b.version), max(b.version), count(*), sum(b.bytes)
        FROM flowstore_between(since, until) b GROUP BY b.xid, b.store
    ) shares
    WHERE shares.last_version > after AND (stores = '{}' OR shares.store = ANY (stores))
    ORDER BY shares.last_version LIMIT most
$$;

-- For a backlog: the rows of some of those commits.
CREATE OR REPLACE FUNCTION flowstore_page(xids xid8[], firsts bigint[], lasts bigint[], stores text[], most bigint)
RETURNS TABLE (version bigint, store text, key text, codec text, value bytea, old_codec text, old_value bytea)
LANGUAGE sql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
    SELECT l.* FROM unnest(xids, firsts, lasts) WITH ORDINALITY AS span (xid, first, last, place),
    LATERAL (SELECT version, store, key, codec, value, old_codec, old_value FROM flowstore_changes
             WHERE xid = span.xid AND version BETWEEN span.first AND span.last AND (stores = '{}' OR store = ANY (stores))
             ORDER BY version LIMIT most) l
    ORDER BY span.place, l.version
$$;

-- The rest also run in callers' transactions, with any search path: `home` is the schema of the log.
-- There a scan of a small log would make SERIALIZABLE transactions conflict.

-- The rows that this transaction has logged for these stores, or with no names, for every adopted table.
CREATE OR REPLACE FUNCTION flowstore_own(home text, above bigint, stores text[])
RETURNS TABLE (version bigint, store text, key text, codec text, value bytea, old_codec text, old_value bytea)
LANGUAGE plpgsql STABLE
SET search_path = '' SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM set_config('search_path', home, true);
    RETURN QUERY SELECT c.version, c.store, c.key, c.codec, c.value, c.old_codec, c.old_value FROM flowstore_changes c
    WHERE c.xid = pg_current_xact_id_if_assigned() AND c.version > above
        AND (c.store = ANY (stores) OR stores = '{}' AND split_part(c.codec, ':', 1) = 'row') ORDER BY c.version;
END
$$;

-- Each adopted key's version: that of its last log row, or the one that pruning kept, or 0.
CREATE OR REPLACE FUNCTION flowstore_versions(home text, name text, keys text[]) RETURNS bigint[]
LANGUAGE plpgsql STABLE
SET search_path = '' SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM set_config('search_path', home, true);
    RETURN ARRAY(
        SELECT greatest(0,
            (SELECT version FROM flowstore_changes WHERE slot = hashtextextended(wanted COLLATE "C", hashtext(name COLLATE "C"))
             AND store = name AND key = wanted ORDER BY version DESC LIMIT 1),
            (SELECT version FROM flowstore_entries
             WHERE store = name AND key = encode(sha256(convert_to(wanted, getdatabaseencoding())), 'hex')),
            -- Format 1 kept it under the key itself.
            (SELECT version FROM flowstore_entries WHERE store = name AND key = wanted))
        FROM unnest(keys) WITH ORDINALITY AS input (wanted, place) ORDER BY place);
END
$$;

-- For each change of an adopted key that another has followed: its version, and that one's old value.
CREATE OR REPLACE FUNCTION flowstore_next(home text, name text, keys text[], versions bigint[])
RETURNS TABLE (after bigint, old_codec text, old_value bytea)
LANGUAGE plpgsql STABLE SET search_path = '' SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    PERFORM set_config('search_path', home, true);
    RETURN QUERY SELECT input.version, next.* FROM unnest(keys, versions) AS input (key, version),
    LATERAL (SELECT c.old_codec, c.old_value FROM flowstore_changes c
             WHERE c.slot = hashtextextended(input.key COLLATE "C", hashtext(name COLLATE "C")) AND c.version > input.version
             AND c.store = name AND c.key = input.key ORDER BY c.version LIMIT 1) next;
END
$$;

-- Deletes log rows, and keeps the versions of adopted keys in flowstore_entries. Gives a row for each,
-- with the store if it was a TRUNCATE.
CREATE OR REPLACE FUNCTION flowstore_delete(xids xid8[], versions bigint[]) RETURNS TABLE (version bigint, truncated text)
LANGUAGE sql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
    WITH doomed AS (
        SELECT c.* FROM unnest(xids, versions) AS input (xid, version),
        LATERAL (SELECT xid, version, store, slot, stamp, digest, is_removal, codec FROM flowstore_changes
                 WHERE xid = input.xid AND version = input.version LIMIT 1) c
    ), kept AS (
        -- A removal becomes a tombstone, unless the entry shows that its statement changed the key twice.
        INSERT INTO flowstore_entries AS e (store, key, version, codec, value, removed_in)
        SELECT DISTINCT ON (store, digest) store, digest, version, 'row', timestamptz_send(stamp), CASE WHEN is_removal THEN 0 END
        FROM doomed WHERE slot IS NOT NULL AND store IN (SELECT name FROM flowstore_stores WHERE adopted = 1)
        ORDER BY store, digest, version DESC
        ON CONFLICT (store, key) DO UPDATE
        SET version = excluded.version, value = excluded.value, removed_in = CASE WHEN e.value <> excluded.value THEN excluded.removed_in END
        WHERE e.version < excluded.version
    )
    DELETE FROM flowstore_log l USING doomed d WHERE l.xid = d.xid AND l.version = d.version
    RETURNING d.version, CASE WHEN d.digest IS NULL AND d.stamp IS NOT NULL AND d.codec = 'row' THEN d.store END
$$;
