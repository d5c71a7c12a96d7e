//! What SQLite does to a number on its way into a column: <https://sqlite.org/datatype3.html#type_affinity>.

use crate::engine::Column;

#[derive(PartialEq, Eq)]
pub(super) enum Affinity {
    /// Text that spells a number becomes an integer or a float.
    Numeric,
    /// Numbers become text.
    Text,
    /// Nothing is converted.
    Blob,
    Real,
}

impl Affinity {
    pub fn of(column: &Column) -> Self {
        let has = |words: &[&str]| words.iter().any(|word| column.sql_type.contains(word));
        match &*column.sql_type {
            _ if has(&["INT"]) => Self::Numeric,
            _ if has(&["CHAR", "CLOB", "TEXT"]) => Self::Text,
            // `ANY` converts nothing in a STRICT table, which is what it is for.
            "" | "ANY" => Self::Blob,
            _ if has(&["BLOB"]) => Self::Blob,
            _ if has(&["REAL", "FLOA", "DOUB"]) => Self::Real,
            _ => Self::Numeric,
        }
    }
}

/// The number that the column would keep for this JSON, if that has other digits. In a document,
/// `1.0` and `1` differ too. A column that is declared a float is meant to round.
pub(super) fn changed(column: &Column, json: &str) -> Option<String> {
    let text = if column.is_json() { json } else { json.trim_matches('"').trim() };
    let is_number = text.bytes().all(|byte| byte.is_ascii_digit() || b"+-.eE".contains(&byte));
    if Affinity::of(column) != Affinity::Numeric || !is_number || text.parse::<i64>().is_ok() {
        return None;
    }
    let float: f64 = text.parse().ok()?;
    let is_integer = float.fract() == 0.0 && float.abs() < i64::MAX as f64;
    let kept = if is_integer { format!("{float:.0}") } else { format!("{float:e}") };
    // A float that is given as one is kept exactly, though an integer prints it in more digits.
    let has_digits = digits(text) == digits(&kept) || text == json && digits(text) == digits(&format!("{float:e}"));
    let changes_kind = column.is_json() && (is_integer || !text.contains(['.', 'e', 'E']));
    (!has_digits || changes_kind).then_some(kept)
}

/// The significant ones.
fn digits(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or(number);
    mantissa.replace(['+', '-', '.'], "").trim_matches('0').to_owned()
}
