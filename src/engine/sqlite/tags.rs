//! Tags on SQLite. Its triggers have no hash function, so they log the tagged columns' values, which are hashed here.
//!
//! A log row's `tags` are `GENERATION;CHANGED;ROW;ROW`. `CHANGED` has a digit for each column of an update. Each `ROW` is
//! a list of quoted values, each followed by a comma. A value is left out if the first row has the same.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use super::json::literal;
use crate::engine::generation::KnownColumn;
use crate::engine::query::quote_name;
use crate::engine::{Generation, join};
use crate::model::{Footprint, Tag};

/// An expression that prints each format, with its value if it has one. In groups, since a function takes only so many arguments.
fn printed(parts: Vec<(String, Option<String>)>) -> String {
    let group = |parts: &[(String, Option<String>)]| {
        let format = join(parts, "", |(text, _)| text.clone());
        format!(
            "printf({}{})",
            literal(&format),
            join(parts.iter().flat_map(|(_, value)| value), "", |value| format!(", {value}"))
        )
    };
    join(parts.chunks(64), " || ", group)
}

fn has_changed(column: &KnownColumn) -> String {
    let name = quote_name(&column.name);
    // Only a column with no affinity can hold both 1 and 1.0.
    let is_untyped = ["", "ANY"].contains(&&*column.base_type) || column.base_type.contains("BLOB");
    let other_type = if is_untyped { format!(" OR typeof(NEW.{name}) <> typeof(OLD.{name})") } else { String::new() };
    format!("(NEW.{name} IS NOT OLD.{name} COLLATE BINARY{other_type})")
}

/// An expression for the tags of these states of a row, each of which qualifies the columns, as `NEW.` does.
/// Two states are an update's. Printing is most of a trigger's cost, so this prints few values.
pub(super) fn tags_sql(generation: &Generation, rows: &[&str]) -> String {
    let mut parts = vec![(format!("{};", generation.id()), None)];
    for columns in generation.columns.chunks(18).filter(|_| rows.len() == 2) {
        let digits = join(columns.iter().rev().zip(0..), " + ", |(column, place)| {
            format!("{} * {}", has_changed(column), 10_u64.pow(place))
        });
        parts.push((format!("%0{}lld", columns.len()), Some(digits)));
    }
    for (place, row) in rows.iter().enumerate() {
        parts.push((";".into(), None));
        parts.extend(generation.tagged().map(|column| {
            let value = format!("quote({row}{})", quote_name(&column.name));
            (
                "%s,".into(),
                Some(if place == 0 { value } else { format!("CASE WHEN {} THEN {value} END", has_changed(column)) }),
            )
        }));
    }
    printed(parts)
}

/// Two values that SQLite calls equal get one tag, under any affinity and any built-in collation.
pub(super) fn read_tag(quoted: &str) -> Tag {
    let text = quoted.strip_prefix('\'').and_then(|text| text.strip_suffix('\'')).unwrap_or(quoted);
    let hashes = FixedState::default();
    let hash = match text.trim_matches(|char: char| char.is_ascii_whitespace() || char == '\x0b').parse::<f64>() {
        // SQLite may round a long fraction to a whole number where Rust does not. Adding 0 makes -0 positive.
        Ok(number) if (number - number.round()).abs() < 1e-7 => hashes.hash_one((number.round() + 0.0).to_bits()),
        // SQLite may round a fraction otherwise than Rust does, so they all have one tag.
        Ok(_) => 0,
        Err(_) => hashes.hash_one(text.trim_end_matches(' ').to_ascii_lowercase()),
    };
    hash.cast_signed()
}

pub(super) fn read_footprint(text: &str) -> Option<Footprint> {
    let (generation, rest) = text.split_once(';')?;
    let (changed, values) = rest.split_at(rest.find(';').unwrap_or(rest.len()));
    let (mut rows, mut start, mut is_quoted) = (Vec::<Vec<Tag>>::new(), 0, false);
    for (place, byte) in values.bytes().enumerate() {
        match byte {
            b'\'' => is_quoted = !is_quoted,
            b';' if !is_quoted => rows.push(Vec::new()),
            b',' if !is_quoted => {
                let tag = if start == place {
                    *rows.first()?.get(rows.last()?.len())?
                } else {
                    read_tag(&values[start..place])
                };
                rows.last_mut()?.push(tag);
            }
            _ => continue,
        }
        if byte != b'\'' {
            start = place + 1;
        }
    }
    rows.dedup();
    Some(Footprint {
        generation: generation.parse().ok()?,
        changed: (!changed.is_empty()).then(|| changed.bytes().map(|digit| digit != b'0').collect()),
        rows: rows.into_iter().map(Vec::into_boxed_slice).collect(),
    })
}

#[cfg(test)]
mod tests {
    use sqlx::{Connection, Sqlite, SqliteConnection};

    use super::*;
    use crate::engine::Query;

    /// Some spellings of one number, or of one word.
    fn spellings(random: &mut fastrand::Rng) -> String {
        let number = [random.i64(-9..9), random.i64(..), random.i64(-99_999..99_999) << 30][random.usize(..3)];
        let word: String =
            (0..random.usize(..3)).map(|_| random.choice(['a', 'B', '1', ';', ',', 'é', ' ']).unwrap()).collect();
        let (upper, fraction) = (word.to_ascii_uppercase(), random.f64());
        format!(
            "({number}), ({number}.0), ('{number}'), (' {number}.0 '), ('{number}e0'), ('{number}.00000000000000011102230246251566'), (CAST({number} AS REAL)), (-0.0), (x'31'),
             ({fraction}), ('{fraction}'), (9e999), ('9e999'), ('{word}'), ('{upper}'), ('{word}  '), ('''{word}')"
        )
    }

    #[tokio::test]
    async fn values_that_sqlite_calls_equal_have_one_tag() {
        let (mut connection, mut random) =
            (SqliteConnection::connect("sqlite::memory:").await.unwrap(), fastrand::Rng::with_seed(1));
        let types = ["INTEGER", "REAL", "NUMERIC", "BLOB", "TEXT", "TEXT COLLATE NOCASE", "TEXT COLLATE RTRIM"];
        let (mut pairs, mut tags) = (0, foldhash::HashSet::default());
        for _ in 0..300 {
            let (a, b, values) = (random.choice(types).unwrap(), random.choice(types).unwrap(), spellings(&mut random));
            let sql = format!(
                "CREATE TABLE a (v {a}); CREATE TABLE b (v {b}); INSERT INTO a VALUES {values}; INSERT INTO b VALUES {values};
                 SELECT quote(a.v), quote(b.v) FROM a, b WHERE a.v = b.v
                 UNION SELECT quote(a.v), quote(b.v) FROM a, b WHERE a.v = +b.v AND typeof(b.v) <> 'real';
                 DROP TABLE a; DROP TABLE b"
            );
            for mut row in Query::new(sql).all::<Sqlite>(&mut connection).await.unwrap() {
                let (left, right) = (row.text().unwrap(), row.text().unwrap());
                let logged = read_footprint(&format!("7;;{left},")).unwrap().rows[0][0];
                assert_eq!(logged, read_tag(&right), "{left} in {a}, {right} in {b}");
                pairs += usize::from(left != right);
                tags.insert(logged);
            }
        }
        assert!(pairs > 1000 && tags.len() > 100, "{pairs} pairs, {} tags", tags.len());
    }

    #[test]
    fn an_update_has_its_changed_columns_and_both_rows() {
        let rows = [["1", "'a;'"], ["1", "NULL"]].map(|row| row.map(read_tag).into()).into();
        let changed = Some([false, true, false].into());
        assert_eq!(read_footprint("7;010;1,'a;',;,NULL,"), Some(Footprint { generation: 7, changed, rows }));
    }
}
