//! Each codec through a store on SQLite, against JSON that is written and read by hand.

use flowstore::codec::avro::{Avro, AvroSchema};

use flowstore::Database;
use flowstore::codec::{Codec, Fory, Json};
use flowstore::sqlx::{self, Sqlite};
use serde::{Deserialize, Serialize};

use crate::{compare, is_wanted, micros_each};

#[derive(Clone, Serialize, Deserialize, fory::ForyStruct)]
struct Order {
    customer: String,
    items: Vec<String>,
    prices: Vec<i64>,
}

const SCHEMA: &str = r#"{"type": "record", "name": "Order", "fields": [{"name": "customer", "type": "string"},
    {"name": "items", "type": {"type": "array", "items": "string"}}, {"name": "prices", "type": {"type": "array", "items": "long"}}]}"#;

/// A write, and then a read that misses.
async fn write_and_read(db: &Database<Sqlite>, codec: impl Codec<Order>, order: &Order) {
    let name = format!("feature_{}_vs_by_hand_{}", codec.name(), order.items.len());
    let store = db.store::<i64, Order>(&name).codec(codec).open().await.unwrap();
    let ours = async || {
        db.auto_commit().put(&store, &1, order.clone()).await.unwrap();
        store.invalidate(&1);
        assert_eq!(store.get(&1).await.unwrap().unwrap().items.len(), order.items.len());
    };
    let by_hand = async || {
        let json = serde_json::to_vec(&order.clone()).unwrap();
        sqlx::query("REPLACE INTO orders VALUES (1, $1)").bind(json).execute(db.pool()).await.unwrap();
        let json: Vec<u8> =
            sqlx::query_scalar("SELECT body FROM orders WHERE id = 1").fetch_one(db.pool()).await.unwrap();
        assert_eq!(serde_json::from_slice::<Order>(&json).unwrap().items.len(), order.items.len());
    };
    compare(&name, "µs", 5, async || micros_each(50, &ours).await, async || micros_each(50, &by_hand).await).await;
}

pub async fn all() {
    if !is_wanted("feature_") {
        return;
    }
    let (_folder, db) = crate::sqlite().await;
    crate::adopted::run(&db, "CREATE TABLE orders (id INTEGER PRIMARY KEY, body BLOB)").await;
    for count in [3, 10_000] {
        let items = (0..count).map(|item| format!("item {item}")).collect();
        let order = Order { customer: "a customer".into(), items, prices: (0..count).collect() };
        write_and_read(&db, Json, &order).await;
        write_and_read(&db, Avro::new(AvroSchema::parse([SCHEMA]).unwrap()), &order).await;
        write_and_read(&db, Fory::new(|fory| fory.register_by_name::<Order>("shop.Order")).unwrap(), &order).await;
    }
}
