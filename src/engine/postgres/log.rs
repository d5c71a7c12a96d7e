//! The statements that read a backlog and prune the log. They run in transactions of ours, so they need no stored function.

use crate::engine::{LogFilter, LogPage, LogRange, Query, Span};

/// Holds the planner to the log's indexes after a bulk load.
const BY_INDEX: &str = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off";

/// The parameters `$1` to `$3` are a `LogFilter`. It avoids the view's `codec`, which costs a look-up for each row.
const IS_WANTED: &str = "($1 = '{}' OR store = ANY ($1)) AND ($3 = 1 OR NOT is_tags)";
const HAS_VALUES: &str = "($3 = 0 OR store = ANY ($2))";

fn filtered(sql: impl Into<String>, filter: LogFilter) -> Query {
    let is_limited = i64::from(filter.values_of.is_some());
    Query::new(sql.into()).bind(filter.stores).bind(filter.values_of.unwrap_or_default()).bind(is_limited)
}

pub(super) fn poll(witness: [u64; 3], LogRange { since, until, after, filter }: LogRange) -> Query {
    let sql = "SELECT * FROM flowstore_poll(nullif($4, '')::pg_snapshot, nullif($5, '')::pg_snapshot, $6,
        $1, CASE $3 WHEN 1 THEN $2 END, $7::text::xid8, $8, $9)";
    witness.into_iter().fold(filtered(sql, filter).bind(since).bind(until).bind(after), Query::bind)
}

pub(super) fn list(LogRange { since, until, after, filter }: LogRange, limit: u64) -> Query {
    let sql = format!(
        "SELECT last_version, store, xid::text::bigint, first, last, rows, bytes FROM (
            SELECT max(max(version)) OVER (PARTITION BY xid) AS last_version, store, xid, min(version) AS first,
                max(version) AS last, count(*) FILTER (WHERE {IS_WANTED}) AS rows,
                coalesce(sum(bytes) FILTER (WHERE {HAS_VALUES}), 0) AS bytes
            FROM flowstore_ranges($4::pg_snapshot, $5::pg_snapshot),
                LATERAL (SELECT xid, version, store, is_tags, bytes FROM flowstore_changes WHERE xid >= low AND xid < high OFFSET 0) c
            GROUP BY xid, store
        ) shares WHERE last_version > $6 AND rows > 0 ORDER BY last_version LIMIT $7"
    );
    filtered(sql, filter).bind(since).bind(until).bind(after).bind(limit).after(BY_INDEX)
}

/// Each span's rows keep their order through the join, so nothing is sorted. Only the readers of tracked tables need tags.
pub(super) fn page(LogPage { spans, filter, rows }: LogPage) -> Query {
    let sql = format!(
        "SELECT l.* FROM unnest($4::xid8[], $5::bigint[], $6::bigint[]) WITH ORDINALITY AS span (xid, first, last, place),
        LATERAL (SELECT version, store, key, codec, CASE WHEN {HAS_VALUES} THEN value END,
                     old_codec, CASE WHEN {HAS_VALUES} THEN old_value END, CASE $3 WHEN 1 THEN tags END
                 FROM flowstore_changes WHERE xid = span.xid AND version BETWEEN span.first AND span.last AND {IS_WANTED}
                 ORDER BY version LIMIT $7) l
        ORDER BY span.place"
    );
    let column = |number: fn(&Span) -> i64| spans.iter().map(|span| number(span).to_string()).collect::<Vec<_>>();
    let query = filtered(sql, filter).bind(column(|span| span.transaction)).bind(column(|span| span.first));
    query.bind(column(|span| span.last)).bind(rows as u64).after(BY_INDEX)
}

/// Deletes the rows that `select` names, and keeps the versions of adopted keys in `flowstore_entries`.
/// Gives the version of each, and its store if it was a TRUNCATE.
///
/// A removal becomes a tombstone, unless the entry shows that its statement changed the key twice.
pub(super) fn delete(select: &str) -> Query {
    let sql = format!(
        "WITH chosen AS MATERIALIZED ({select}), doomed AS MATERIALIZED (
            SELECT c.* FROM chosen, LATERAL (SELECT xid, version, store, stamp, digest, is_removal, codec FROM flowstore_changes
                WHERE xid = chosen.xid AND version = chosen.version LIMIT 1) c
        ), kept AS (
            INSERT INTO flowstore_entries AS e (store, key, version, codec, value, removed_in)
            SELECT DISTINCT ON (store, digest) store, digest, version, 'row', timestamptz_send(stamp), CASE WHEN is_removal THEN 0 END
            FROM doomed WHERE digest IS NOT NULL AND store IN (SELECT name FROM flowstore_stores WHERE kind = 'adopted')
            ORDER BY store, digest, version DESC
            ON CONFLICT (store, key) DO UPDATE
            SET version = excluded.version, value = excluded.value, removed_in = CASE WHEN e.value <> excluded.value THEN excluded.removed_in END
            WHERE e.version < excluded.version
        )
        DELETE FROM flowstore_log l USING doomed d WHERE l.xid = d.xid AND l.version = d.version
        RETURNING d.version, CASE WHEN d.digest IS NULL AND d.stamp IS NOT NULL AND d.codec = 'row' THEN d.store END"
    );
    Query::new(sql).after(BY_INDEX)
}
