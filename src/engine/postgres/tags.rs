//! Tags on PostgreSQL. The server makes them, by the hash function of the column's own type and collation.
//!
//! Only a superuser can give a type a hash function, so no other role's code runs.

use crate::engine::query::quote_name;
use crate::engine::{Generation, join};
use crate::model::{Footprint, Tag};

/// The collation is named, since a session that has run the trigger would otherwise keep the one that it saw first.
pub(super) fn tag_sql(seed: u32, hashes_as: &str, value: &str) -> String {
    let is_unquoted = |start: &usize| hashes_as[..*start].matches('"').count().is_multiple_of(2);
    let start = hashes_as.match_indices(" COLLATE ").map(|(start, _)| start).find(is_unquoted);
    let collation = start.map_or("", |start| &hashes_as[start..]);
    format!("pg_catalog.hash_array_extended(ARRAY[({value}){collation}], {seed})")
}

/// The trigger's statements that set `changed` and `tags`. Equal tags would not show that a column is unchanged.
pub(super) fn assignments(generation: &Generation) -> String {
    let changed = join(&generation.columns, ",", |column| {
        format!("\n                    record_image_ne(ROW(OLD.{0}), ROW(NEW.{0}))", quote_name(&column.name))
    });
    let tags = join(generation.columns.iter().zip(1..), "", |(column, place)| {
        let Some(hashes_as) = &column.tag else { return String::new() };
        let [new, old] = ["NEW", "OLD"]
            .map(|row| tag_sql(generation.seed, hashes_as, &format!("{row}.{}", quote_name(&column.name))));
        format!(",\n                {new},\n                CASE WHEN changed[{place}] THEN {old} END")
    });
    format!(
        "IF TG_OP = 'UPDATE' THEN
                changed := ARRAY[{changed}]::boolean[];
            ELSIF TG_OP = 'DELETE' THEN
                NEW := OLD;
            END IF;
            tags := ARRAY[{}{tags}]::bigint[];",
        generation.id()
    )
}

/// Reads the two arrays, printed one after the other.
pub(super) fn read_footprint(text: &str) -> Option<Footprint> {
    let (tags, changed) = text.strip_prefix('{')?.split_once('}')?;
    let mut tags = tags.split(',');
    let generation = tags.next()?.parse().ok()?;
    let (mut new, mut old) = (Vec::<Tag>::new(), Vec::new());
    while let Some(tag) = tags.next() {
        let tag = tag.parse().ok()?;
        new.push(tag);
        old.push(match tags.next()? {
            "NULL" => tag,
            other => other.parse().ok()?,
        });
    }
    let changed = changed.strip_prefix('{').map(|flags| flags.split(',').map(|flag| !flag.starts_with('f')).collect());
    let rows = if old == new { vec![new.into()] } else { vec![new.into(), old.into()] };
    Some(Footprint { generation, changed, rows })
}
