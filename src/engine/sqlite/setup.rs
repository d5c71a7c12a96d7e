//! The script that creates flowstore's tables, or upgrades them.

use std::sync::LazyLock;

use super::fingerprint::{note_objects_sql, note_tables_sql};

pub(super) const CURRENT: &str = include_str!("sql/tables.sql");

/// The notes around the migration keep its DDL from changing any table's fingerprint.
pub(super) static SCRIPT: LazyLock<String> = LazyLock::new(|| {
    [
        "/* Creates flowstore's tables, or upgrades them. Run it in one transaction. */\n",
        CURRENT,
        include_str!("sql/migration_3_out.sql"),
        &note_tables_sql("flowstore_old_stores", None),
        "DROP TABLE flowstore_meta;\nDROP TABLE flowstore_log;\nDROP TABLE flowstore_stores;\n",
        CURRENT,
        include_str!("sql/migration_3_in.sql"),
        &note_objects_sql(),
    ]
    .join("\n")
});
