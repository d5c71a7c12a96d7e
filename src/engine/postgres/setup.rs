//! The script that creates flowstore's tables and functions, or upgrades them.

use std::sync::LazyLock;

use sqlx::Postgres;

use super::function::literal;
use super::triggers::dollar_quoted;
use crate::engine::{Home, Versions};

const MIGRATIONS: &str = concat!(include_str!("sql/migration_2.sql"), "\n", include_str!("sql/migration_3.sql"), "\n");

const CURRENT: &str = concat!(
    include_str!("sql/tables.sql"),
    "\n",
    include_str!("sql/catalog.sql"),
    "\n",
    include_str!("sql/reading.sql"),
    "\n",
    include_str!("sql/guard.sql"),
);

const HANDOVER: &str = include_str!("sql/handover.sql");

pub(super) static SCRIPT: LazyLock<String> = LazyLock::new(|| {
    let fingerprint = Postgres::fingerprint_sql(&Home::default(), "name");
    format!(
        "-- Creates flowstore's tables, or upgrades them. Run it in one transaction.\n\n{MIGRATIONS}{CURRENT}\n{HANDOVER}\n\
         UPDATE flowstore_stores SET stamp = {fingerprint}\nWHERE kind = 'adopted' AND stamp IS NULL;\n\
         DO $$ BEGIN PERFORM flowstore_guard(relnamespace::regnamespace::text) FROM pg_class WHERE oid = 'flowstore_log'::regclass; END $$;\n"
    )
});

/// Replacing the functions takes their owner, whom a table's owner need not be. So this skips a set-up that is done.
pub(super) fn unless_done(home: &Home, is_upgrade: bool) -> String {
    let [revision, meta] = ["revision()", "meta"].map(|name| literal(&format!("{home}.flowstore_{name}")));
    let (refusal, script) = match is_upgrade {
        true => (String::new(), SCRIPT.as_str()),
        false => {
            (format!("IF to_regclass({meta}) IS NOT NULL THEN RAISE 'run `flowstore sql` first'; END IF;\n"), CURRENT)
        }
    };
    let script = dollar_quoted(&format!("\n{script}"));
    let block = format!(
        "\nBEGIN\nIF to_regprocedure({revision}) IS NOT NULL THEN RETURN; END IF;\n{refusal}EXECUTE {script};\nEND\n"
    );
    format!("DO {};\n", dollar_quoted(&block))
}
