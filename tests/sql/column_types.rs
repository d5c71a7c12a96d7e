//! Each column type reads the same through a load and through a delta.

mod round_trips;

use chrono::{DateTime, NaiveDate, NaiveDateTime, Utc};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::place::{Engine, Place};
use crate::streams::next_commit;

on_each_database!(every_type_reads_the_same_from_any_writer, floats_are_exact, a_whole_float_fits_an_integer_column);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mood {
    Calm,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Everything {
    big: i64,
    price: Decimal,
    ratio: f64,
    words: String,
    flag: bool,
    moment: DateTime<Utc>,
    local: NaiveDateTime,
    day: NaiveDate,
    owner: Uuid,
    bytes: Vec<u8>,
    document: Value,
    list: Vec<Option<i32>>,
    mood: Mood,
    missing: Option<String>,
}

async fn every_type_reads_the_same_from_any_writer<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    let (key_type, key) =
        DB::pick(("BLOB", "x'000102030405060708090a0b0c0d0e0f'"), ("uuid", "'00010203-0405-0607-0809-0a0b0c0d0e0f'"));
    place.shell(&format!(
        "{} CREATE TABLE t (id {key_type}, at timestamptz, big bigint, price {}, ratio double precision, words text, flag boolean,
             moment timestamptz, local timestamp, day date, owner text, bytes {}, document jsonb, list {}, mood {}, missing text,
             PRIMARY KEY (id, at))",
        DB::pick("", "CREATE TYPE mood AS ENUM ('calm');"),
        DB::pick("text", "numeric"),
        DB::pick("blob", "bytea"),
        DB::pick("text", "int[]"),
        DB::pick("text", "mood"),
    ));
    let store = db.adopt::<(Uuid, DateTime<Utc>), Everything>("t").open().await.unwrap();
    let mut events = store.subscribe();
    place.shell(&format!(
        r#"{} INSERT INTO t VALUES ({key}, '2030-01-01T00:00:00Z', -9223372036854775807, '1234567890123456789.120', 0.1 + {},
           'a "b" \ ü', true, '{}', '2030-01-02 03:04:05', '2030-01-02', '00000000-0000-0000-0000-000000000009', {},
           '{{"a": [1, "x"]}}', '{}', 'calm', NULL)"#,
        DB::pick("", "SET timezone = 'Asia/Kolkata'; SET extra_float_digits = -3; SET bytea_output = 'escape'; SET datestyle = 'German';"),
        DB::pick("0.2", "0.2::float8"),
        DB::pick("2030-01-02 03:04:05.5", "2030-01-02 08:34:05.5"),
        DB::pick("x'00ff'", r"'\x00ff'"),
        DB::pick("[1,null]", "{1,NULL}"),
    ));
    let key = (Uuid::from_u128(0x0001_0203_0405_0607_0809_0a0b_0c0d_0e0f), "2030-01-01T00:00:00Z".parse().unwrap());
    let expected = Everything {
        big: -i64::MAX,
        price: "1234567890123456789.120".parse().unwrap(),
        ratio: 0.1 + 0.2,
        words: r#"a "b" \ ü"#.into(),
        flag: true,
        moment: "2030-01-02T03:04:05.5Z".parse().unwrap(),
        local: "2030-01-02T03:04:05".parse().unwrap(),
        day: "2030-01-02".parse().unwrap(),
        owner: Uuid::from_u128(9),
        bytes: vec![0, 255],
        document: json!({"a": [1, "x"]}),
        list: vec![Some(1), None],
        mood: Mood::Calm,
        missing: None,
    };
    assert_eq!(next_commit(&mut events).await, [(key, Some(expected.clone()))]);
    let loaded = store.get_versioned(&key).await.unwrap().unwrap();
    assert_eq!((&**loaded.value(), loaded.value().price.scale(), loaded.version().get()), (&expected, 3, 2));

    let other = (Uuid::from_u128(1), key.1);
    db.auto_commit().put(&store, &other, expected.clone()).await.unwrap();
    assert_eq!(next_commit(&mut events).await, [(other, Some(expected))]);
    assert_eq!(place.shell("SELECT count(*) FROM t WHERE flag AND length(bytes) = 2"), "2");
}

async fn floats_are_exact<DB: Engine>(place: Place<DB>) {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Float {
        x: f64,
    }
    let db = place.connect().await;
    place.shell("CREATE TABLE t (id bigint PRIMARY KEY, x double precision)");
    let store = db.adopt::<i64, Float>("t").open().await.unwrap();
    let (mut random, mut events) = (fastrand::Rng::with_seed(1), store.subscribe());
    let floats = std::iter::repeat_with(|| f64::from_bits(random.u64(..))).filter(|x| x.is_finite()).take(500);
    let rows: Vec<(i64, Float)> = (0..).zip(floats.chain([f64::MAX, 5e-324, 0.1, 1.0]).map(|x| Float { x })).collect();
    let expected: Vec<_> = rows.iter().map(|(key, row)| (*key, Some(row.clone()))).collect();
    let mut tx = db.begin().await.unwrap();
    store.put_all(&mut tx, rows).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(next_commit(&mut events).await, expected);
    place.shell("UPDATE t SET x = x");
    assert_eq!(next_commit(&mut events).await, expected);

    place.shell(&format!("UPDATE t SET x = {} WHERE id = 0", DB::pick("-9e999", "'-Infinity'")));
    assert_eq!(next_commit(&mut events).await, [(0, Some(Float { x: f64::NEG_INFINITY }))]);
}

async fn a_whole_float_fits_an_integer_column<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    place.shell("CREATE TABLE t (id bigint PRIMARY KEY, n bigint)");
    let store = db.adopt::<i64, Value>("t").open().await.unwrap();
    for (given, stored) in [(7.0, 7), (-0.0, 0), (-1e18, -1_000_000_000_000_000_000_i64)] {
        db.auto_commit().put(&store, &1, json!({"n": given})).await.unwrap();
        assert_eq!(store.get(&1).await.unwrap().unwrap()["n"], json!(stored));
    }
    // SQLite keeps a fraction, and PostgreSQL refuses it. Neither rounds.
    let fraction = db.auto_commit().put(&store, &1, json!({"n": 7.5})).await;
    assert_eq!(fraction.ok().map(|_| place.shell("SELECT n FROM t")).as_deref(), DB::pick(Some("7.5"), None));
}
