//! PostgreSQL's statements for versions and fingerprints.

use futures::future::BoxFuture;
use sqlx::{PgConnection, Postgres};

use super::catalog::PgTable;
use super::function::{literal, next_version};
use super::triggers;
use crate::Result;
use crate::engine::versions::Versions;
use crate::engine::{Capture, Home, Logging, Query, Sequence};

/// The other transactions that have begun to write the relation `$1`, or a partition of it. Any role may ask.
const WRITERS: &str = "
    WITH RECURSIVE tree (id) AS (SELECT to_regclass($1)::oid UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = id)
    SELECT DISTINCT virtualtransaction FROM pg_locks
    WHERE mode = 'RowExclusiveLock' AND granted AND pid IS DISTINCT FROM pg_backend_pid() AND relation IN (TABLE tree)
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

/// An expression: the version of each row of `found`, which has a column `key`.
pub(super) fn of_found(table: &PgTable) -> String {
    let (home, store) = (&table.extra.home, literal(&table.store));
    let versions =
        format!("{home}.flowstore_versions({}, {store}, ARRAY(SELECT key FROM found))", literal(&home.schema));
    format!("(SELECT {versions})[row_number() OVER ()]")
}

/// Draws a version, and gives it once the writers of that moment have ended. To lock them out instead would stall
/// the table, and take rights that a service need not have.
///
/// Meanwhile `next_floor` has the fingerprint that it is for, the version, and the transactions that it waits for.
async fn next_floor(tx: &mut PgConnection, home: &Home, store: &str, fingerprint: &str) -> Result<Option<String>> {
    let waiting = Query::new("SELECT next_floor FROM flowstore_stores WHERE name = $1").bind(store);
    let waiting = waiting.one::<Postgres>(tx).await?.optional_text()?;
    let waiting = waiting.as_ref().and_then(|list| list.strip_prefix(fingerprint)?.strip_prefix('/')?.split_once(' '));
    let floor = match waiting {
        Some((floor, _)) => floor.to_owned(),
        None => {
            // A sequence that is behind would give a floor below the rows' versions.
            let draw = Query::new("SELECT nextval('flowstore_version')::text FROM flowstore_meta WHERE origin <> $1");
            let Some(mut drawn) = draw.bind(Sequence::RAISING).optional::<Postgres>(tx).await? else { return Ok(None) };
            drawn.text()?
        }
    };
    let writers = Query::new(WRITERS).bind(Postgres::table_of(home, store)).all::<Postgres>(tx).await?;
    let mut writers = writers.into_iter().map(|mut row| row.text()).collect::<Result<Vec<_>>>()?;
    writers.retain(|writer| waiting.is_none_or(|(_, earlier)| earlier.split(' ').any(|earlier| earlier == writer)));
    if writers.is_empty() {
        return Ok(Some(literal(&floor)));
    }
    let keep = Query::new("UPDATE flowstore_stores SET next_floor = $2 WHERE name = $1").bind(store);
    keep.bind(format!("{fingerprint}/{floor} {}", writers.join(" "))).all::<Postgres>(tx).await?;
    Ok(None)
}

impl Versions for Postgres {
    const SEQUENCE: Option<Sequence> = Some(Sequence {
        seems_behind: "
            SELECT 1 FROM pg_sequences WHERE (schemaname, sequencename) = (current_schema(), 'flowstore_version')
            AND has_sequence_privilege('flowstore_version', 'USAGE') AND coalesce(last_value, 0) < greatest(
                (SELECT version FROM flowstore_log ORDER BY xid DESC, version DESC LIMIT 1),
                (SELECT max(version) FROM (SELECT version FROM flowstore_entries LIMIT 1000) sample))",
        highest_and_next: "
            SELECT greatest(0, (SELECT max(version) FROM flowstore_entries), (SELECT max(version) FROM flowstore_log),
                (SELECT max(floor) FROM flowstore_stores)), nextval('flowstore_version')",
        // `setval` takes a right that a service need not have. Over a short way, it could also undo others' draws.
        raise: "
            SELECT CASE WHEN $1 - drawn > 1000000 AND has_sequence_privilege('flowstore_version', 'UPDATE')
                THEN setval('flowstore_version', $1)
                ELSE greatest(drawn, (SELECT max(nextval('flowstore_version')) FROM generate_series(1, least($1 - drawn, 50000))))
            END FROM nextval('flowstore_version') drawn",
        // `nextval` locks its sequence as a write locks its table.
        drawers: WRITERS,
        draw_again: "
            UPDATE flowstore_entries SET version = nextval('flowstore_version') WHERE ctid = ANY (ARRAY(
                SELECT e.ctid FROM flowstore_entries e JOIN (
                    SELECT store, key, max(version) AS highest FROM flowstore_changes
                    WHERE store IN (SELECT name FROM flowstore_stores WHERE kind = 'managed') GROUP BY store, key
                ) logged USING (store, key)
                WHERE e.version > 0 AND e.version < greatest(highest, $1) FOR UPDATE OF e SKIP LOCKED))",
    });

    fn fingerprint_sql(home: &Home, name: &str) -> String {
        let home = if home.schema.is_empty() { String::new() } else { format!("{home}.") };
        let [log, versions] = ["log", "version"].map(|name| literal(&format!("{home}flowstore_{name}")));
        // A partition's rows leave its table as soon as a concurrent detach is pending, long before it ends.
        // PostgreSQL 13 has no `inhdetachpending`, so there the name means the outer query's column.
        format!(
            "(SELECT {home}flowstore_fingerprint(relation, {log}, {versions}) || coalesce((
                 SELECT ' without ' || string_agg(inhrelid::text, ',' ORDER BY inhrelid) FROM pg_catalog.pg_inherits
                 WHERE EXISTS (SELECT FROM pg_catalog.pg_inherits WHERE inhparent = relation)
                     AND CASE WHEN inhdetachpending THEN relation IN (SELECT pg_partition_ancestors(inhparent)) END), '')
             FROM (SELECT {home}flowstore_table({name}, {log}), false OFFSET 0) outer_query (relation, inhdetachpending))"
        )
    }

    fn new_version_sql(home: &Home) -> String {
        next_version(home)
    }

    fn next_floor<'a>(
        tx: &'a mut PgConnection,
        home: &'a Home,
        store: &'a str,
        fingerprint: &'a str,
    ) -> BoxFuture<'a, Result<Option<String>>> {
        Box::pin(next_floor(tx, home, store, fingerprint))
    }

    fn logs_keys<'a>(
        connection: &'a mut PgConnection,
        table: &'a PgTable,
        logging: &'a Logging,
    ) -> BoxFuture<'a, Result<bool>> {
        Box::pin(triggers::logs_keys(connection, table, logging))
    }
}
