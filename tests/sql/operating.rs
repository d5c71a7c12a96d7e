//! The database's status, and dropping a store.

use flowstore::sql::DatabaseOptions;
use flowstore::{Health, StoreEvent};
use serde_json::json;

use crate::place::{Engine, Place, get, put, with_numbers};
use crate::snapshots::items;
use crate::streams::{assert_mentions, eventually, next_commit, next_event};

on_each_database!(
    status_covers_everything_that_is_open,
    a_dropped_store_is_empty_everywhere_until_it_is_opened_again,
    a_store_is_dropped_without_a_log_too,
);

async fn status_covers_everything_that_is_open<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place, 1).await;
    let index = store.index::<String>("note").open().await.unwrap();
    let _derived = db.derive("nothing", |_, (): ()| async { Ok(()) }).open().await.unwrap();
    let mut builder = db.mirror();
    builder.table(&store);
    let _mirror = builder.open().await.unwrap();
    store.get(&1).await.unwrap();

    let status = json!(db.status());
    let listed = Vec::from_iter(
        status["caches"]
            .as_array()
            .unwrap()
            .iter()
            .map(|cache| json!([cache["kind"], cache["name"], cache["stats"]["misses"]])),
    );
    assert_eq!(
        json!(listed),
        json!([
            ["store", "items", 1],
            ["index", "items(note)", 0],
            ["derived", "nothing", 0],
            ["mirror", "items", null]
        ])
    );
    assert_eq!([&status["health"], &status["caches"][3]["status"]["health"]], ["live"; 2]);

    place.shell("ALTER TABLE items RENAME note TO remark");
    eventually(async || db.status().health == Health::LoadsFailing).await;
    drop(index);
    eventually(async || (db.status().health, db.status().caches.len()) == (Health::Live, 3)).await;
    db.shutdown().await;
    assert_eq!(db.status().health, Health::Ended);
}

async fn a_dropped_store_is_empty_everywhere_until_it_is_opened_again<DB: Engine>(place: Place<DB>) {
    let ((db, _), name) = (items(&place, 1).await, "it's \"odd\"; --");
    let (other, kept) = place.numbers().await;
    let (here, there) =
        (db.store::<String, i64>(name).open().await.unwrap(), other.store::<String, i64>(name).open().await.unwrap());
    let mut events = there.subscribe();
    put(&other, &kept, "a", 1).await;
    let first = there.version_in(&put(&other, &there, "a", 1).await, "a");
    next_commit(&mut events).await;
    assert_eq!(get(&here, "a").await, Some(1));

    db.drop_store(name).await.unwrap();
    assert_eq!(get(&here, "a").await, None);
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset));
    assert_eq!((get(&there, "a").await, get(&kept, "a").await), (None, Some(1)));
    assert!(assert_mentions(other.auto_commit().put(&there, "b", 2).await, &["dropped"]).is_invalid());
    assert_eq!(Vec::from_iter(db.stores().await.unwrap().into_iter().map(|store| store.name)), ["items", "numbers"]);
    assert_eq!(place.shell("SELECT count(*) FROM flowstore_entries"), "1");
    assert_mentions(db.drop_store(name).await, &["no such store"]);
    assert_mentions(db.drop_store("items").await, &["adopted", "undo_adoption"]);

    db.store::<String, i64>(name).open().await.unwrap();
    assert!(there.version_in(&put(&other, &there, "a", 3).await, "a") > first);
}

async fn a_store_is_dropped_without_a_log_too<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = with_numbers(place.connect_with(DatabaseOptions::new().change_log(false)).await).await;
    put(&db, &numbers, "a", 1).await;
    let mut events = numbers.subscribe();
    db.drop_store("numbers").await.unwrap();
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset) && get(&numbers, "a").await.is_none());
}

#[cfg(feature = "postgres")]
#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_was_under_way_does_not_outlive_the_drop() {
    let place = flowstore::sqlx::Postgres::place();
    let (db, numbers) = place.numbers().await;
    let mut tx = db.begin().await.unwrap();
    numbers.put(&mut tx, "a", 1).await.unwrap();
    let (dropped, _) = tokio::join!(db.drop_store("numbers"), async {
        eventually(async || db.stores().await.unwrap().is_empty()).await;
        tx.commit().await.unwrap()
    });
    dropped.unwrap();
    db.catch_up(crate::streams::PATIENCE).await.unwrap();
    assert_eq!((get(&numbers, "a").await, &*place.shell("SELECT count(*) FROM flowstore_entries")), (None, "0"));
}
