//! Adoption does no harm to a table's owner, and stores follow the table's schema.

mod displaced;
#[cfg(feature = "postgres")]
mod leaks;
mod logging;
#[cfg(feature = "postgres")]
mod moves;
mod names;
mod other_ddl;
mod owner;
#[cfg(feature = "postgres")]
mod owner_postgres;
#[cfg(feature = "postgres")]
mod partitions;
#[cfg(feature = "postgres")]
mod rights;
mod schema;
#[cfg(feature = "postgres")]
mod stored;
#[cfg(feature = "postgres")]
mod tags;
mod tracking;
mod twin;
mod values;
mod versions;

use flowstore::sql::{AdoptedStore, Derived};
use flowstore::{Database, FlowStore, Health};
use serde::{Deserialize, Serialize};

use crate::place::{Engine, Place};
use crate::streams::eventually_sees;

const ITEMS: &str = "CREATE TABLE items (id integer PRIMARY KEY, name text, qty integer, note text)";

/// It leaves out `note`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Item {
    name: Option<String>,
    qty: i64,
}

fn item(name: &str, qty: i64) -> Item {
    Item { name: Some(name.into()), qty }
}

/// Makes the table with one row, and a store that has cached it.
async fn items<DB: Engine>(place: &Place<DB>) -> (Database<DB>, AdoptedStore<i64, Item, DB>) {
    place.shell(&format!("{ITEMS}; INSERT INTO items VALUES (1, 'tea', 1, 'secret')"));
    let db = place.connect().await;
    let store = db.adopt("items").open().await.unwrap();
    assert_eq!(store.get(&1).await.unwrap().as_deref(), Some(&item("tea", 1)));
    (db, store)
}

/// Caches the number that a query gives.
async fn cached<DB: Engine>(db: &Database<DB>, sql: &str) -> Derived<(), i64> {
    let sql = sql.to_owned();
    let number = db.derive("number", move |cx, (): ()| async move { Ok(DB::number(&cx, &sql).await?) });
    let number = number.max_age(None).open().await.unwrap();
    eventually_sees(async || number.get(&()).await.map(|_| number.get_cached(&())), |seen| matches!(seen, Ok(Some(_))))
        .await;
    number
}

/// What a read of this row gives, and then the store's health.
async fn look(store: &FlowStore<i64, Item>, id: i64) -> (Result<Option<i64>, String>, Health) {
    let found = store.get(&id).await.map(|found| found.map(|item| item.qty));
    (found.map_err(|error| error.to_string()), store.status().health())
}

/// Waits until the store is live and gives this quantity.
async fn until_qty(store: &FlowStore<i64, Item>, id: i64, qty: Option<i64>) {
    eventually_sees(async || look(store, id).await, |seen| *seen == (Ok(qty), Health::Live)).await;
}

/// Waits until reads fail with these words, and health says so.
async fn until_refused(store: &FlowStore<i64, Item>, words: &str) {
    eventually_sees(async || look(store, 1).await, |(read, _)| read.as_ref().is_err_and(|error| error.contains(words)))
        .await;
    assert_eq!(store.status().health(), Health::LoadsFailing);
}

/// Waits until reads go around the cache for this cause, and give this quantity.
#[cfg(feature = "postgres")]
async fn until_uncached(store: &FlowStore<i64, Item>, words: &str, qty: i64) {
    let says_why = || store.status().last_error().is_some_and(|cause| cause.to_string().contains(words));
    crate::streams::eventually(async || store.status().health() == Health::Uncached && says_why()).await;
    assert_eq!(store.get(&1).await.unwrap().unwrap().qty, qty);
}
