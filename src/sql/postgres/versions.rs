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
        format!("{home}.flowstore_fingerprint({home}.flowstore_table({name}, {log}), {log}, {versions})")
    }
}
