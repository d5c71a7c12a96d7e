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
FROM (
    SELECT l.*,
        CASE WHEN (SELECT has_column_privilege('flowstore_log'::regclass, 'value', 'SELECT')) OR split_part(codec, ':', 1) <> 'row'
            THEN 2 ELSE flowstore_access(flowstore_table(store, 'flowstore_log')) END AS access,
        slot IS NOT NULL AND coalesce((SELECT (p.xid, p.stamp) = (l.xid, l.stamp) FROM flowstore_log p
            WHERE p.slot = l.slot AND p.version < l.version ORDER BY p.version DESC LIMIT 1), false) AS is_repeated
    FROM flowstore_log l
) log
WHERE has_column_privilege('flowstore_log'::regclass, 'version', 'SELECT');
GRANT SELECT ON flowstore_changes TO PUBLIC;

-- The rows that one snapshot sees and an earlier one does not. Versions are drawn before commit, so
-- "those above the last one read" would lose rows. The ranges go around the transactions that are
-- still running, any of which may have logged millions of rows.
CREATE OR REPLACE FUNCTION flowstore_between(since pg_snapshot, until pg_snapshot)
RETURNS TABLE (
    xid xid8, version bigint, store text, key text, codec text, value bytea, old_codec text, old_value bytea, bytes int
)
LANGUAGE sql STABLE AS $$
    SELECT l.*
    FROM (
        SELECT x, (x::text::bigint + 1)::text::xid8 FROM pg_snapshot_xip(since) x WHERE pg_visible_in_snapshot(x, until)
        UNION ALL
        SELECT coalesce(((lag(x) OVER (ORDER BY x))::text::bigint + 1)::text::xid8, pg_snapshot_xmax(since)), x
        FROM (SELECT x FROM pg_snapshot_xip(until) x WHERE x >= pg_snapshot_xmax(since)
              UNION ALL SELECT pg_snapshot_xmax(until)) ends (x)
    ) ranges (low, high),
    LATERAL (SELECT xid, version, store, key, codec, value, old_codec, old_value, bytes
             FROM flowstore_changes WHERE xid >= low AND xid < high OFFSET 0) l
$$;

-- Whether rows are too many to come with the head.
CREATE OR REPLACE FUNCTION flowstore_is_backlog(row_count bigint, bytes bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE AS 'SELECT row_count > 2000 OR bytes > 4194304';

-- The rows between two snapshots if they are few, in no order, and the log's head as JSON in `store`.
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
    high xid8 := pg_snapshot_xmax(present);
    low xid8;
    -- The next number to be handed out.
    unused xid8 := (high::text::bigint + greatest(age(high::xid), 0) + 1)::text;
    top record;
    started timestamptz := pg_postmaster_start_time();
    backlog boolean := false;
BEGIN
    -- The highest row that has committed. This too goes around the running transactions.
    LOOP
        low := '0';
        IF high > pg_snapshot_xmin(present) THEN
            low := (SELECT x FROM pg_snapshot_xip(present) x WHERE x < high UNION ALL SELECT low ORDER BY 1 DESC LIMIT 1);
        END IF;
        SELECT l.xid::text::bigint AS transaction, l.version, l.token INTO top
        FROM flowstore_log l WHERE l.xid > low AND l.xid < high ORDER BY l.xid DESC, l.version DESC LIMIT 1;
        EXIT WHEN FOUND OR low = '0';
        high := low;
    END LOOP;
    -- When one server process crashes, the postmaster goes on, but the statistics start again.
    IF current_setting('server_version_num')::int >= 150000 THEN
        started := greatest(started, pg_stat_get_bgwriter_stat_reset_time());
    END IF;
    until := coalesce(until, present);
    IF pg_snapshot_xmin(since)::text::bigint <= top.transaction THEN
        RETURN QUERY
        SELECT r.last, r.version, r.store, r.key, r.codec, r.value, r.old_codec, r.old_value
        FROM (SELECT b.*, max(b.version) OVER (PARTITION BY b.xid) AS last,
                     flowstore_is_backlog(count(*) OVER (), sum(b.bytes) OVER ()) AS is_backlog
              FROM (SELECT * FROM flowstore_between(since, until) LIMIT 2001) b) r
        WHERE NOT r.is_backlog AND r.last > after AND (stores = '{}' OR r.store = ANY (stores));
        -- There were too many, or none that is wanted.
        IF NOT FOUND THEN
            SELECT flowstore_is_backlog(count(*), coalesce(sum(b.bytes), 0)) INTO backlog
            FROM (SELECT * FROM flowstore_between(since, until) LIMIT 2001) b;
        END IF;
    END IF;

    SELECT json_build_object(
        'database', database_id, 'era', era, 'origin', origin, 'here', flowstore_origin(), 'horizon', horizon,
        'server', json_build_object('time', floor(date_part('epoch', clock_timestamp()) * 1000)::bigint,
                                    'started', (date_part('epoch', started) * 1000)::bigint),
        'snapshot', present, 'standby', pg_is_in_recovery()::int, 'backlog', backlog::int,
        'top', CASE WHEN top.version IS NOT NULL THEN to_json(top) END,
        'future_rows', EXISTS (SELECT FROM flowstore_log l WHERE l.xid >= unused)::int,
        'witnessed', EXISTS (SELECT FROM flowstore_log l
                             WHERE l.xid = witness_xid AND l.version = witness_version AND l.token = witness_token)::int)
    INTO STRICT store FROM flowstore_meta WHERE only_row;
    RETURN NEXT;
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
    -- The same rows as below. This role has none hidden, and starting the view would cost more than the rest.
    IF has_table_privilege('flowstore_log'::regclass, 'SELECT') THEN
        RETURN QUERY SELECT l.version, l.store, l.key,
            CASE WHEN (SELECT (p.xid, p.stamp) = (l.xid, l.stamp) FROM flowstore_log p
                       WHERE p.slot = l.slot AND p.version < l.version ORDER BY p.version DESC LIMIT 1)
                THEN 'row:key' ELSE l.codec END,
            l.value, l.old_codec, l.old_value
        FROM flowstore_log l WHERE l.xid = pg_current_xact_id_if_assigned() AND l.version > above
            AND (l.store = ANY (stores) OR stores = '{}' AND split_part(l.codec, ':', 1) = 'row') ORDER BY l.version;
        RETURN;
    END IF;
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
