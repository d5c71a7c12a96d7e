//! Random queries, data and writes. After each write, every cached result is compared with the database's.
//!
//! `QUERIES=10000` runs more, and `QUERY_SEED` others.

use std::sync::Arc;

use super::random_sql::{RandomSql, TABLES};
use super::{Argument, Asks, Rows, Site, sorted};
use crate::place::Place;

on_each_database!(no_result_is_stale_and_most_outlive_a_write);

const BATCH: usize = 40;
const WRITES_IN_A_BATCH: usize = 12;

struct Case {
    sql: String,
    arguments: Vec<Argument>,
    last: Rows,
}

#[derive(Debug, Default)]
struct Tally {
    queries: usize,
    /// The database refused them, as it does a FULL JOIN that it cannot plan.
    invalid: usize,
    cached: usize,
    analyzed: usize,
    /// After a write to a table that the query names.
    checks: usize,
    kept: usize,
    changed: usize,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

async fn no_result_is_stale_and_most_outlive_a_write<DB: Asks>(place: Place<DB>) {
    let mut random = RandomSql::new(setting("QUERY_SEED", 1), DB::pick(true, false));
    place.shell(&random.schema());
    let (mut site, mut tally) = (Site::open(place.connect().await, &["a", "b", "c"]).await, Tally::default());
    while tally.queries < setting("QUERIES", 160) as usize {
        // One that has met a thousand texts, and none twice, would put off planning.
        site.cache = site.db.query_cache().max_age(None).open().await.unwrap();
        let rows = TABLES.iter().flat_map(|table| (0..6).map(move |id| (table, id)));
        site.commit_outside(&String::from_iter(rows.map(|(table, id)| random.replace(table, id)))).await;
        let mut cases = Vec::new();
        while cases.len() < BATCH {
            cases.extend(first_read(&site, random.query(), &mut tally).await);
        }
        for _ in 0..WRITES_IN_A_BATCH {
            let (table, mut write) = random.write();
            write.extend((random.random.u8(..5) == 0).then(|| random.write().1));
            if random.random.bool() {
                site.commit(&write).await
            } else {
                site.commit_outside(&write).await
            }
            for case in &mut cases {
                check(&site, case, (table, &write), &mut tally).await;
            }
        }
    }
    println!("{tally:?}");
    assert!(tally.invalid * 10 < tally.queries, "{tally:?}");
    assert!(tally.cached.min(tally.analyzed) * 10 >= tally.queries * 9, "too few were cached: {tally:?}");
    assert!(tally.kept * 2 > tally.checks, "too few outlived a write: {tally:?}");
    assert!(tally.changed * 50 > tally.checks, "too few changed to prove anything: {tally:?}");
}

async fn first_read<DB: Asks>(
    site: &Site<DB>,
    (sql, arguments): (String, Vec<Argument>),
    tally: &mut Tally,
) -> Option<Case> {
    let (truth, first) =
        (DB::direct(site.db.pool(), &sql, &arguments).await, DB::cached(&site.cache, &sql, &arguments).await);
    let (truth, first) = match (truth, first) {
        (Ok(truth), Ok(first)) => (truth, first),
        (truth, first) => {
            assert_eq!(truth.map_err(|error| error.to_string()), first.map_err(|error| error.to_string()), "{sql}");
            tally.invalid += 1;
            return None;
        }
    };
    assert_eq!(sorted(&first), sorted(&truth), "{sql} with {arguments:?}");
    let (last, explanation) = (site.get(&sql, &arguments).await, DB::explain(&site.cache, &sql, &arguments).await);
    let is_analyzed = explanation.notes.iter().all(|note| note.starts_with("a set"));
    if !is_analyzed || !Arc::ptr_eq(&first, &last) {
        println!("{sql}\n{explanation}\n{}", site.reason(&sql));
    }
    tally.queries += 1;
    tally.cached += usize::from(Arc::ptr_eq(&first, &last));
    tally.analyzed += usize::from(is_analyzed);
    Some(Case { sql, arguments, last })
}

async fn check<DB: Asks>(site: &Site<DB>, case: &mut Case, (table, write): (&str, &str), tally: &mut Tally) {
    let Case { sql, arguments, last } = case;
    let (now, truth) = (site.get(sql, arguments).await, DB::direct(site.db.pool(), sql, arguments).await.unwrap());
    if sorted(&now) != sorted(&truth) {
        let explanation = DB::explain(&site.cache, sql, arguments).await;
        panic!("{sql}\nwith {arguments:?}\nafter {write}\ngave {now:?}\nand not {truth:?}\n{explanation}");
    }
    if sql.contains(&format!(" {table} t")) {
        tally.checks += 1;
        tally.kept += usize::from(Arc::ptr_eq(last, &now));
        tally.changed += usize::from(sorted(last) != sorted(&now));
    }
    *last = now;
}
