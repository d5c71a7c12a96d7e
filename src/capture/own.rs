//! Completes the log rows of a transaction that is about to commit.

use serde_json::json;

use super::{Fetcher, Purpose};
use crate::Result;
use crate::engine::{Dialect, Query, WriteBack};
use crate::model::{Entry, Missing, RawValue};
use crate::schema::Inspector;

/// Rows written back by one statement.
const AT_ONCE: usize = 1000;

/// Fetches the values that the triggers left out.
///
/// Where triggers log only keys, it also puts them in the log. Readers then have this commit exactly, however late they come.
pub(crate) async fn complete_own<DB: Dialect>(
    inspector: &Inspector<DB>,
    tx: &mut DB::Connection,
    entries: &mut Vec<Entry>,
) -> Result<()> {
    let was_missing: Vec<bool> = entries.iter().map(|entry| matches!(entry.change(), Some((_, Some(_))))).collect();
    let purpose = if DB::WRITE_BACK.is_some() { Purpose::WriteBack } else { Purpose::Writer };
    Fetcher::new(inspector, purpose).fill(tx, entries).await?;
    if let Some(sql) = &DB::WRITE_BACK {
        let filled: Vec<&Entry> =
            entries.iter().zip(was_missing).filter_map(|(entry, was_missing)| was_missing.then_some(entry)).collect();
        for filled in filled.chunks(AT_ONCE) {
            write_back::<DB>(tx, sql, filled).await?;
        }
    }
    entries.retain(Entry::is_real);
    Ok(())
}

async fn write_back<DB: Dialect>(tx: &mut DB::Connection, sql: &WriteBack, entries: &[&Entry]) -> Result<()> {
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
        Query::new(sql.fill).bind(json!(filled).to_string()).all::<DB>(tx).await?;
    }
    if !unchanged.is_empty() {
        Query::new(sql.delete).bind(json!(unchanged).to_string()).all::<DB>(tx).await?;
    }
    Ok(())
}
