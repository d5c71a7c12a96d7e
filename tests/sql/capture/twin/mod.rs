//! Random DDL, settings and writes, on an adopted or a tracked table and on a bare twin.
//!
//! Each statement must have the same outcome on both. After it, running stores must give the twin's
//! rows, or an error that names what is wrong with the table, and cached queries must give the twin's answers.
//! `TWIN_SEEDS=0..50` runs more.

#[cfg(feature = "postgres")]
mod postgres;
mod sqlite;

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use fastrand::Rng;
use flowstore::sql::{DatabaseOptions, Derived};
use flowstore::sqlx::Connection;
use flowstore::{Database, FlowStore, Health};
use futures::{FutureExt, StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::place::{Engine, Place};
use crate::streams::PATIENCE;

const STEPS: usize = 120;
const COLUMNS: &[&str] = &["id", "name", "qty", "qty", "a", "b"];
/// What keeps a table from being captured, but not from being read.
const READ_UNCACHED: &[&str] = &["inherit from it", "is unlogged", "key is deferrable"];

/// The rows that a statement gave, as text, and how many it changed. Or its error.
type Outcome = Result<(Vec<Vec<Option<String>>>, u64), String>;

/// The table `t`'s rows, with their keys.
type Rows = Vec<(Value, Value)>;

trait Twin: Engine {
    /// Runs once on each database.
    const PRELUDE: &str;
    /// Makes `t` anew, whatever state it is in.
    const START_OVER: &str;
    /// Each type, with a value of it.
    const TYPES: &[(&str, &str)];
    /// With `{c}` and `{d}` for columns, `{k}` and `{n}` for small numbers, and `{T}` and `{v}` for a type and its value.
    const DDL: &[&str];
    const SETTINGS: &[&str];
    const WRITES: &[&str];

    async fn outcome(connection: &mut Self::Connection, sql: &str) -> Outcome;

    /// The names of the key's columns, and the rows that meet the condition.
    async fn read(connection: &mut Self::Connection, condition: &str) -> (Vec<String>, Vec<Value>);

    /// What makes a store refuse the table, if `check` has named only a lesser problem.
    async fn refusal(_connection: &mut Self::Connection) -> Option<String> {
        None
    }

    /// A number as SQL that takes the type of the column that it is compared with.
    fn number_literal(number: &Value) -> String {
        number.to_string()
    }

    /// Whether the adopted table's error is one that `docs/owner.md` lists as unavoidable.
    fn is_unavoidable(history: &[String], error: &str) -> bool;
}

#[derive(Serialize, Deserialize)]
struct Quantity {
    qty: Value,
}

fn statement<DB: Twin>(random: &mut Rng) -> String {
    let kind =
        [DB::DDL, DB::DDL, DB::DDL, DB::SETTINGS, DB::WRITES, DB::WRITES, DB::WRITES, DB::WRITES][random.usize(..8)];
    let (sql_type, value) = random.choice(DB::TYPES).unwrap();
    (random.choice(kind).unwrap().replace("{c}", random.choice(COLUMNS).unwrap()))
        .replace("{d}", random.choice(COLUMNS).unwrap())
        .replace("{k}", &random.u8(1..7).to_string())
        .replace("{n}", &random.u8(1..7).to_string())
        .replace("{T}", sql_type)
        .replace("{v}", value)
}

/// The twin's rows, or why a store cannot have them.
async fn truth<DB: Twin>(bare: &Database<DB>) -> Result<Rows, String> {
    let check = bare.check(&["t"]).await.map_err(|_| "the table is gone")?.remove(0);
    if let Some(problem) = check.problem.filter(|problem| !READ_UNCACHED.iter().any(|why| problem.contains(why))) {
        return Err(problem);
    }
    let mut connection = bare.pool().acquire().await.unwrap();
    if let Some(refusal) = DB::refusal(&mut connection).await {
        return Err(refusal);
    }
    let (key, rows) = DB::read(&mut connection, "true").await;
    let key_of = |row: &Value| match &key[..] {
        [only] => row[only].clone(),
        several => several.iter().map(|column| row[column].clone()).collect(),
    };
    let has_key = |row: &&Value| key.iter().all(|column| !row[column].is_null());
    Ok(rows.iter().filter(has_key).map(|row| (key_of(row), row.clone())).collect())
}

/// The twin's row that SQL finds by a key which no row has in that spelling, as one of an earlier type may be.
async fn found_by_sql<DB: Twin>(bare: &Database<DB>, key: &Value) -> Option<Value> {
    let mut connection = bare.pool().acquire().await.unwrap();
    let literal =
        |part: &Value| part.as_str().map_or(DB::number_literal(part), |text| format!("'{}'", text.replace('\'', "''")));
    let parts = key.as_array().map_or(vec![literal(key)], |parts| parts.iter().map(literal).collect());
    let condition = format!("({}) = ({})", DB::read(&mut connection, "false").await.0.join(", "), parts.join(", "));
    // An answer from before the last step may be for a key that the column now refuses.
    DB::run(&mut connection, &format!("SELECT count(*) FROM t WHERE {condition}")).await.ok()?;
    DB::read(&mut connection, &condition).await.1.pop()
}

/// Reads every key that the table has had, so that all are cached for the next step. Gives whether it read rows.
async fn compare<V: Serialize + Send + Sync + 'static, DB: Twin>(
    bare: &Database<DB>,
    store: &FlowStore<Value, V>,
    keys: &[Value],
    truth: &Result<Rows, String>,
    excuse: impl Fn(&str) -> bool,
) -> Result<bool, String> {
    let mut has_rows = false;
    for (key, found) in keys.iter().zip(store.get_many(keys).await) {
        let expected = truth.as_ref().map(|rows| rows.iter().find(|(known, _)| known == key).map(|(_, row)| row));
        let found = found.map(|found| found.map(|value| serde_json::to_value(&*value).unwrap()));
        let is_part = |value: &Value, row: &Value| {
            value == row || *value == serde_json::json!({"qty": row.get("qty").unwrap_or(&"absent".into())})
        };
        let is_refusing = store.status().health() != Health::Live;
        match (&found, expected) {
            (Ok(Some(value)), Ok(Some(row))) if is_part(value, row) => has_rows = true,
            (Ok(None), Ok(None)) => {}
            (Ok(Some(value)), Ok(None)) if found_by_sql(bare, key).await.is_some_and(|row| is_part(value, &row)) => {}
            (Err(error), Err(why)) if error.to_string().contains(why) && is_refusing => {}
            (Err(error), _) if excuse(&error.to_string()) && is_refusing => {}
            // The key is of the table's earlier shape.
            (Err(error), Ok(None)) if error.to_string().contains("one value for each of the columns") => {}
            (_, expected) => return Err(format!("key {key}: expected {expected:?}, and the store gives {found:?}")),
        }
    }
    Ok(has_rows)
}

/// Each has its own rows, so that a change which logs the wrong tags leaves one stale.
fn queries() -> impl Iterator<Item = String> {
    let by =
        |column: &'static str| (1..4).map(move |value| format!("SELECT count(qty) FROM t WHERE {column} = '{value}'"));
    by("id").chain(by("qty")).chain(by("name")).chain(["SELECT count(*) FROM t".into()])
}

/// Gives how many of the answers came from the cache.
async fn compare_queries(cached: &Derived<String, i64>, expected: &[Option<i64>]) -> Result<usize, String> {
    let mut hits = 0;
    for (sql, expected) in queries().zip(expected) {
        let found = cached.get(&sql).await.map(|count| *count);
        if found.as_ref().ok() != expected.as_ref() {
            return Err(format!("{sql}: expected {expected:?}, and the cache gives {found:?}"));
        }
        hits += usize::from(cached.get_cached(&sql).is_some());
    }
    Ok(hits)
}

/// Gives how many steps ended with rows compared.
async fn run<DB: Twin>(seed: u64) -> usize {
    let (places, mut random): ([Place<DB>; 2], _) = ([DB::place(), DB::place()], Rng::with_seed(seed));
    let mut owners = Vec::new();
    for place in &places {
        place.shell(&format!("{}; {}", DB::PRELUDE, DB::START_OVER));
        owners.push(DB::Connection::connect(&place.url).await.unwrap());
    }
    let db = places[0].connect_with(DatabaseOptions::new().poll_interval(Duration::from_millis(3))).await;
    let bare = places[1].connect_with(DatabaseOptions::new().set_up(false)).await;
    let stores = if seed % 3 == 2 {
        db.track(["t"]).await.unwrap();
        None
    } else {
        let whole = db.adopt::<Value, Value>("t");
        let whole = if seed % 3 == 1 { whole.record_old_values() } else { whole }.open().await.unwrap();
        Some((whole, db.adopt::<Value, Quantity>("t").open().await.unwrap()))
    };
    let cached = db.derive("counts", |cx, sql: String| async move { Ok(DB::number(&cx, &sql).await?) });
    let cached = cached.max_age(None).open().await.unwrap();

    let (mut history, mut keys) = (Vec::new(), Vec::from_iter((1..7).map(Value::from)));
    let (mut compared, mut steps_without_rows) = (0, 0);
    for _ in 0..STEPS {
        let start_over = steps_without_rows > 3 || random.u8(..30) == 0;
        let sql = if start_over { DB::START_OVER.to_owned() } else { statement::<DB>(&mut random) };
        history.push(sql.clone());
        let story = |what: String| format!("{};\nWith seed {seed}, after these: {what}", history.join(";\n"));
        let outcomes = [DB::outcome(&mut owners[0], &sql).await, DB::outcome(&mut owners[1], &sql).await];
        if outcomes[0] != outcomes[1] {
            let is_known = outcomes[0].as_ref().is_err_and(|error| DB::is_unavoidable(&history, error));
            assert!(is_known, "{}", story(format!("captured and bare gave {outcomes:?}")));
            return compared;
        }

        let truth = truth(&bare).await;
        let new_keys =
            truth.iter().flatten().map(|(key, _)| key).filter(|key| !keys.contains(key)).cloned().collect::<Vec<_>>();
        keys.extend(new_keys);
        let lacks_qty = truth.iter().flatten().all(|(_, row)| row.get("qty").is_none());
        let mut counts = Vec::new();
        for sql in queries() {
            counts.push(DB::run(&mut bare.pool().acquire().await.unwrap(), &sql).await.ok().map(|rows| rows[0][0]));
        }
        let compare_all = async || {
            let hits = compare_queries(&cached, &counts).await?;
            let Some((whole, narrow)) = &stores else { return Ok(hits > 0) };
            compare(&bare, narrow, &keys, &truth, |error| lacks_qty && error.contains("no column \"qty\"")).await?;
            compare(&bare, whole, &keys, &truth, |_| false).await
        };
        let deadline = tokio::time::Instant::now() + PATIENCE / 4;
        let has_rows = loop {
            match compare_all().await {
                Ok(has_rows) => break has_rows,
                Err(wrong) => assert!(tokio::time::Instant::now() < deadline, "{}", story(wrong)),
            }
            tokio::time::sleep(Duration::from_millis(3)).await;
        };
        compared += usize::from(has_rows);
        steps_without_rows = if has_rows { 0 } else { steps_without_rows + 1 };
    }
    compared
}

async fn run_seeds<DB: Twin>() {
    let seeds = std::env::var("TWIN_SEEDS").unwrap_or("0..3".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let seeds = first.parse().unwrap()..end.parse::<u64>().unwrap();
    // Each seed runs to its end, so that one run shows every failure.
    let runs = stream::iter(seeds.clone()).map(|seed| AssertUnwindSafe(run::<DB>(seed)).catch_unwind()).buffered(4);
    let compared: usize = runs.collect::<Vec<_>>().await.into_iter().map(|run| run.expect("a seed failed")).sum();
    assert!(compared > seeds.count() * STEPS / 3, "only {compared} steps had rows to compare");
}
