//! Getting a row and putting it back changes no column. What a column cannot keep is refused.

use flowstore::sql::AdoptedStore;
use flowstore::sqlx::Sqlite;
use flowstore::{Database, Result};
use rust_decimal::Decimal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::place::{Engine, Place};
use crate::plain_sql::PlainSql;
use crate::streams::assert_mentions;

trait Field: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {}
impl<T: Clone + Serialize + DeserializeOwned + Send + Sync + 'static> Field for T {}

#[derive(Clone, Serialize, Deserialize)]
struct Row<T> {
    v: T,
    n: i64,
}

/// A table whose column `v` is read as a `T`.
struct Subject<'a, T, DB: Engine> {
    place: &'a Place<DB>,
    db: &'a Database<DB>,
    table: String,
    store: AdoptedStore<i64, Row<T>, DB>,
}

impl<'a, T: Field, DB: Engine> Subject<'a, T, DB> {
    /// Has a row for each SQL expression, from the key 1 on.
    async fn new(place: &'a Place<DB>, db: &'a Database<DB>, sql_type: &str, values: &[&str]) -> Self {
        let table = format!("t{}", fastrand::u64(..));
        let mut sql = format!("CREATE TABLE {table} (id bigint PRIMARY KEY, v {sql_type}, n bigint);");
        sql.extend((1..).zip(values).map(|(id, value)| format!("INSERT INTO {table} VALUES ({id}, {value}, 0);")));
        // Not by the shell, whose SQLite may be too old for `jsonb`.
        DB::run(&mut db.pool().acquire().await.unwrap(), &sql).await.unwrap();
        Self { place, db, store: db.adopt(&table).open().await.unwrap(), table }
    }

    /// Each row's `v`, exactly.
    fn held(&self) -> String {
        let exact = DB::pick("quote(v)", "quote_nullable(v::text)");
        self.place.shell(&format!("SELECT {exact} FROM {} ORDER BY id", self.table))
    }

    async fn get(&self, id: i64) -> T {
        self.store.get(&id).await.unwrap().unwrap().v.clone()
    }

    async fn put(&self, id: i64, v: T) -> Result<()> {
        self.db.auto_commit().put(&self.store, &id, Row { v, n: 1 }).await.map(drop)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite_jsonb_reads_as_its_document_and_stays_jsonb() {
    let place = Sqlite::place();
    let db = place.connect().await;
    let subject = Subject::<Value, _>::new(&place, &db, "JSONB", &[r#"jsonb('{"a":1}')"#]).await;
    assert_eq!(subject.get(1).await, json!({"a": 1}));
    subject.put(1, json!({"a": 2})).await.unwrap();
    let is_jsonb = format!(r#"SELECT v = jsonb('{{"a":2}}') FROM {}"#, subject.table);
    assert_eq!((subject.get(1).await, crate::place::sql(&db, &is_jsonb).await), (json!({"a": 2}), vec![vec![1]]));
}

#[cfg(feature = "postgres")]
mod postgres {
    use chrono::{DateTime, FixedOffset};
    use flowstore::sqlx::Postgres;

    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    async fn new_values_are_stored_as_what_they_are() {
        let place = Postgres::place();
        let db = place.connect().await;
        let documents = Subject::<Value, _>::new(&place, &db, "jsonb[]", &[]).await;
        documents.put(1, json!([[1], [2], "a", null])).await.unwrap();
        assert_eq!(documents.held(), r#"E'{[1],[2],"\\"a\\"",NULL}'"#);

        let bytes = Subject::<Vec<Vec<u8>>, _>::new(&place, &db, "bytea[]", &[]).await;
        bytes.put(1, vec![vec![0, 255], vec![]]).await.unwrap();
        assert_eq!(bytes.get(1).await, [vec![0, 255], vec![]]);

        let integers = Subject::<Value, _>::new(&place, &db, "int[]", &[]).await;
        integers.put(1, json!([[7.0], [null]])).await.unwrap();
        assert_eq!(integers.held(), "'{{7},{NULL}}'");

        let times = Subject::<DateTime<FixedOffset>, _>::new(&place, &db, "timestamp", &[]).await;
        let time = "2030-01-02T03:04:05+02:00".parse().unwrap();
        times.put(1, time).await.unwrap();
        assert_eq!(times.get(1).await, time);
    }
}
