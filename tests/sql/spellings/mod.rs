//! A look-up finds what SQL's `=` finds, however its value is spelled.

mod indexes;
mod keys;

use flowstore::Database;
use serde::{Deserialize, Serialize};

use crate::place::{Engine, Place};
use crate::streams::PATIENCE;

/// A type of column, and three spellings of one value. The column keeps the first two as they are.
struct Spelled {
    sql_type: &'static str,
    stored: &'static str,
    respelled: &'static str,
    asked: &'static str,
}

const A_UUID: &str = "0a0a0a0a-0a0a-4a0a-8a0a-0a0a0a0a0a0a";
const IN_CAPITALS: &str = "0A0A0A0A-0A0A-4A0A-8A0A-0A0A0A0A0A0A";

fn cases<DB: Engine>(place: &Place<DB>) -> Vec<Spelled> {
    let cases: &[[&str; 4]] = match DB::pick("sqlite", "postgres") {
        "sqlite" => &[
            ["text COLLATE NOCASE", "tea", "Tea", "TEA"],
            ["text COLLATE RTRIM", "tea", "tea ", "tea  "],
            ["numeric", "7", "7", "007"],
        ],
        _ => {
            place.shell(
                "CREATE EXTENSION citext;
                 CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false)",
            );
            &[
                ["citext", "tea", "Tea", "TEA"],
                ["text COLLATE blind", "tea", "Tea", "TEA"],
                ["char(5)", "tea  ", "tea  ", "tea"],
                ["numeric", "1.5", "1.50", "1.500"],
                ["uuid", A_UUID, A_UUID, IN_CAPITALS],
                ["timestamp", "2030-01-02T03:04:05", "2030-01-02T03:04:05", "2030-01-02 03:04:05.0"],
            ]
        }
    };
    cases.iter().map(|&[sql_type, stored, respelled, asked]| Spelled { sql_type, stored, respelled, asked }).collect()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Count {
    n: i64,
}

/// As another program would, and waits until every cache has it.
async fn run<DB: Engine>(db: &Database<DB>, sql: &str) {
    DB::run(&mut db.pool().acquire().await.unwrap(), sql).await.unwrap();
    db.catch_up(PATIENCE).await.unwrap();
}
