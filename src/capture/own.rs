//! Completes the log rows of a transaction that is about to commit.

use serde_json::json;

use super::{Fetcher, Purpose};
use crate::Result;
use crate::engine::{Dialect, Query};
use crate::model::{Entry, Missing, RawValue};
use crate::schema::Inspector;

/// Rows written back by one statement.
const AT_ONCE: usize = 1000;

/// Takes `[version, codec, value, old value]` for each row. A value over its table's cap stays out.
const WRITE_BACK: &str = "
    UPDATE flowstore_log SET codec = filled.value ->> 1, value = CAST(filled.value ->> 2 AS BLOB), old_value = CAST(filled.value ->> 3 AS BLOB)
    FROM json_each($1) AS filled WHERE version = filled.value ->> 0 AND (filled.value ->> 2 IS NULL OR NOT EXISTS (
        SELECT 1 FROM flowstore_stores AS st JOIN flowstore_schemas AS se ON se.store = st.name AND se.position = -1
        WHERE st.name = flowstore_log.store AND NOT st.old_values AND se.definition ->> 'cap' < octet_length(filled.value ->> 2)))";

/// Fetches the values that the triggers left out.
///
/// On SQLite it also puts them in the log. Readers then have this commit exactly, however late they come.
pub(crate) async fn complete_own<DB: Dialect>(
    inspector: &Inspector<DB>,
    tx: &mut DB::Connection,
    entries: &mut Vec<Entry>,
) -> Result<()> {
    let was_missing: Vec<bool> = entries.iter().map(|entry| matches!(entry.change(), Some((_, Some(_))))).collect();
    Fetcher::new(inspector, Purpose::Writer).fill(tx, entries).await?;
    if DB::SINGLE_WRITER {
        let filled: Vec<&Entry> =
            entries.iter().zip(was_missing).filter_map(|(entry, was_missing)| was_missing.then_some(entry)).collect();
        for filled in filled.chunks(AT_ONCE) {
            write_back::<DB>(tx, filled).await?;
        }
    }
    entries.retain(Entry::is_real);
    Ok(())
}

async fn write_back<DB: Dialect>(tx: &mut DB::Connection, entries: &[&Entry]) -> Result<()> {
    let (mut filled, mut unchanged) = (Vec::new(), Vec::new());
    for entry in entries {
        let Entry::Change { delta, old, missing, .. } = entry else { continue };
        let value = if let RawValue::Bytes(json) = &delta.value { Some(&json[..]) } else { None };
        let old = old.as_ref().and_then(|old| old.bytes.as_deref());
        // A row with bytes that are no text stays a key, which fails that key alone.
        match (missing, value.map(str::from_utf8).transpose(), old.map(str::from_utf8).transpose()) {
            (None, Ok(value), Ok(old)) => filled.push(json!([delta.version.get(), delta.codec, value, old])),
            (Some(Missing::Unchanged), ..) => unchanged.push(delta.version.get()),
            _ => {}
        }
    }
    if !filled.is_empty() {
        Query::new(WRITE_BACK).bind(json!(filled).to_string()).all::<DB>(tx).await?;
    }
    if !unchanged.is_empty() {
        let delete = Query::new("DELETE FROM flowstore_log WHERE version IN (SELECT value FROM json_each($1))");
        delete.bind(json!(unchanged).to_string()).all::<DB>(tx).await?;
    }
    Ok(())
}
