//! Which values PostgreSQL's `=` takes for one.

use crate::engine::Column;
use crate::engine::patterns::{Time, has_pattern, is_uuid};

/// Only the forms that are known to print so are listed. The server reads many more.
pub(super) fn only_match(column: &Column, json: &str) -> Option<String> {
    let as_given_if = |is_known: bool| is_known.then(|| json.to_owned());
    match &*column.base_type {
        _ if !column.is_exact => None,
        "smallint" | "integer" | "bigint" => Some(json.trim_matches('"').parse::<i64>().ok()?.to_string()),
        "boolean" => as_given_if(json == "true" || json == "false"),
        "text" | "character varying" => as_given_if(json.starts_with('"')),
        "uuid" => is_uuid(json).then(|| json.to_lowercase()),
        "bytea" => as_given_if(is_hex(json)),
        "date" => as_given_if(has_pattern(json, r#""9999-99-99""#)),
        "timestamp without time zone" => Some(Time { zone: "", ..kept_time(json)? }.to_json('T', 0)),
        // One with no zone is read in the session's.
        "timestamp with time zone" => {
            Some(Time { zone: "+00:00", ..kept_time(json).filter(|time| !time.zone.is_empty())? }.to_json('T', 0))
        }
        // The exact types of the user's own are enums. Only the names of those have a schema.
        name => as_given_if(name.contains('.') && json.starts_with('"')),
    }
}

fn is_hex(json: &str) -> bool {
    let digits = json.strip_prefix(r#""\\x"#).and_then(|rest| rest.strip_suffix('"'));
    digits.is_some_and(|digits| digits.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')))
}

/// The server rounds to microseconds, and carries over a 24th hour or a leap second.
fn kept_time(json: &str) -> Option<Time<'_>> {
    let is_kept = |time: &Time<'_>| time.fraction.len() <= 6 && time.clock < "24" && !time.clock.ends_with("60");
    Time::of(json).filter(|time| Time::UTC.contains(&time.zone) && is_kept(time))
}

/// SQL for the column's value in a form that its usual spellings share.
pub(super) fn folded(column: &Column) -> String {
    let name = column.quoted();
    match &*column.base_type {
        _ if column.is_exact => name,
        "numeric" => format!("pg_catalog.trim_scale({name}) AS {name}"),
        _ if column.is_text() => format!("pg_catalog.lower(pg_catalog.rtrim({name}::text)) AS {name}"),
        _ => name,
    }
}
