//! Sends a side query's answer in the same statement as its query's rows, so that one snapshot needs no BEGIN.
//!
//! The answer is an array of numbers: a mark, the scalars, and each list with a mark after it. It comes first, in rows whose
//! other columns are NULL. A text column takes it whole, and a column of numbers a few bits in each row.

use futures::TryStreamExt;
use sqlx::postgres::PgRow;
use sqlx::{Column, Either, Postgres, Row, TypeInfo};

use crate::engine::{Carrier, Fetching, SideAnswer, SideQuery, join, quote_name};

/// A tag is this by a chance of one in 2^64.
const MARK: i64 = 0x666c_6f77_7374_6f72;

/// The types that can carry an answer, from the best: sqlx's name, SQL's, and how many bits a row takes. 0 is for all.
const CARRIERS: [(&str, &str, u32); 9] = [
    ("TEXT", "text", 0),
    ("VARCHAR", "varchar", 0),
    ("JSONB", "jsonb", 0),
    ("JSON", "json", 0),
    ("UUID", "uuid", 64),
    ("INT8", "int8", 64),
    ("INT4", "int4", 16),
    ("INT2", "int2", 8),
    ("BOOL", "bool", 1),
];

/// Takes a row that has the query's columns.
pub(super) fn carrier(row: &PgRow) -> Option<Carrier> {
    let names = row.columns().iter().map(|column| column.name().to_owned()).collect();
    let place_of = |name: &str| row.columns().iter().position(|column| column.type_info().name() == name);
    let (place, sql_type) = CARRIERS.iter().find_map(|(name, sql_type, _)| Some((place_of(name)?, *sql_type)))?;
    Some(Carrier { names, place, sql_type })
}

fn bits_of(carrier: Option<&Carrier>) -> u32 {
    CARRIERS.iter().find(|(_, name, _)| carrier.is_some_and(|it| it.sql_type == *name)).map_or(0, |(.., bits)| *bits)
}

pub(super) fn sql(side: &SideQuery, with: Option<(&Carrier, &str)>) -> String {
    let lists = join(&side.lists, "", |list| format!(" || ARRAY({list}) || {MARK}"));
    let numbers = format!("ARRAY[{MARK}, {}]::int8[]{lists}", side.scalars.join(", "));
    let Some((carrier, query)) = with else {
        let steps = if side.steps.is_empty() { String::new() } else { format!("WITH {} ", side.steps.join(", ")) };
        return format!("{steps}SELECT ({numbers})::text");
    };
    let (value, from) = match (carrier.sql_type, bits_of(Some(carrier))) {
        ("json" | "jsonb", _) => (format!("to_json({numbers})"), String::new()),
        (_, 0) => (format!("({numbers})::text"), String::new()),
        ("int8", _) => (format!("unnest({numbers})"), String::new()),
        ("uuid", _) => (format!("lpad(to_hex(unnest({numbers})), 32, '0')"), String::new()),
        (_, bits) => (
            format!("((n >> generate_series(64 - {bits}, 0, -{bits})) & {})::int4", (1 << bits) - 1),
            format!(" FROM (SELECT unnest({numbers}) n) numbers"),
        ),
    };
    let columns = join(carrier.names.iter().enumerate(), ", ", |(place, name)| match place == carrier.place {
        true => format!("{value}::{} AS {}", carrier.sql_type, quote_name(name)),
        false => format!("NULL AS {}", quote_name(name)),
    });
    // The server locks the tables of CTEs in their order. With the query first, this deadlocks only where that would.
    let steps = join(&side.steps, "", |step| format!(", {step}"));
    // No parallel worker may call that function. So the two parts run one after the other, though each may use workers.
    format!(
        "WITH flowstore_query AS (\n{query}\n){steps} \
         (SELECT {columns}{from} WHERE pg_my_temp_schema() IS NOT NULL) UNION ALL SELECT * FROM flowstore_query"
    )
}

pub(super) async fn read(
    rows: &mut Fetching<'_, Postgres>,
    side: &SideQuery,
    carrier: Option<&Carrier>,
) -> sqlx::Result<Option<SideAnswer>> {
    // The tag of NULL is a number too, so the array has no NULL.
    let (place, bits) = (carrier.map_or(0, |carrier| carrier.place), bits_of(carrier));
    let (mut numbers, mut marks, mut next, mut filled) = (Vec::<i64>::new(), 0, 0_u128, 0);
    while numbers.len() <= side.scalars.len() || marks <= side.lists.len() {
        let Some(Either::Right(row)) = rows.try_next().await? else { return Ok(None) };
        let (before, Ok(bytes)) = (numbers.len(), row.try_get_raw(place)?.as_bytes()) else { return Ok(None) };
        if bits == 0 {
            let parts = bytes.split(|byte| !byte.is_ascii_digit() && *byte != b'-');
            numbers.extend(parts.filter_map(|part| str::from_utf8(part).ok()?.parse::<i64>().ok()));
        } else {
            let piece = bytes.iter().fold(0_u128, |piece, byte| piece << 8 | u128::from(*byte));
            (next, filled) = (next << bits | piece, filled + bits);
            numbers.extend((filled % 64 == 0).then_some(next as i64));
        }
        marks += numbers[before..].iter().filter(|number| **number == MARK).count();
        if numbers.first().is_some_and(|first| *first != MARK) {
            return Ok(None);
        }
    }
    let texts = |numbers: &[i64]| numbers.iter().map(|number| Some(number.to_string())).collect();
    let (scalars, lists) = numbers[1..].split_at(side.scalars.len());
    let lists = lists.split(|number| *number == MARK).take(side.lists.len()).map(texts).collect();
    Ok(Some(SideAnswer { scalars: texts(scalars), lists }))
}
