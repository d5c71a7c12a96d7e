//! PostgreSQL's statements for versions and fingerprints.

use sqlx::Postgres;

use super::catalog::Layout;
use super::function::literal;
use crate::sql::adopted::{TableInfo, Versions};
use crate::sql::dialect::Home;

type Table = TableInfo<Layout>;

/// An expression: the version of each row of `found`, which has a column `key`.
pub(super) fn of_found(table: &Table) -> String {
    let (home, store) = (&table.extra.home, literal(&table.store));
    let logged = format!("{home}.flowstore_versions({}, {store}, ARRAY(SELECT key FROM found))", literal(&home.schema));
    format!("(SELECT {logged})[row_number() OVER ()]")
}

impl Versions for Postgres {
    fn fingerprint_sql(home: &Home, name: &str) -> String {
        let [log, versions] = ["log", "version"].map(|name| literal(&format!("{home}.flowstore_{name}")));
        // A partition's rows leave its table as soon as a concurrent detach is pending, long before it ends.
        // PostgreSQL 13 has no `inhdetachpending`, so there the name means the outer query's column.
        format!(
            "(SELECT {home}.flowstore_fingerprint(relation, {log}, {versions}) || coalesce((
                 SELECT ' without ' || string_agg(inhrelid::text, ',' ORDER BY inhrelid) FROM pg_catalog.pg_inherits
                 WHERE EXISTS (SELECT FROM pg_catalog.pg_inherits WHERE inhparent = relation)
                     AND CASE WHEN inhdetachpending THEN relation IN (SELECT pg_partition_ancestors(inhparent)) END), '')
             FROM (SELECT {home}.flowstore_table({name}, {log}), false OFFSET 0) outer_query (relation, inhdetachpending))"
        )
    }
}
