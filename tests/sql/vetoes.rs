//! Ways around a veto, and writes that would reach the wrong cache.

use flowstore::listen::{Change, ChangeFilter, ChangeSet, ChangeSetListener, Listener, OperationListener};
use flowstore::{Error, Result, TxContext};
use serde_json::json;

use crate::adopted::{Person, people, person};
use crate::place::{Engine, Place, get, put};
use crate::streams::assert_mentions;

on_each_database!(
    a_write_to_a_store_of_another_database_is_refused,
    a_second_handle_is_no_way_around_a_veto,
    a_store_is_not_opened_twice_with_different_listeners,
    an_insert_is_vetoed_by_its_key,
);

struct Veto;

impl<C: Send + 'static> ChangeSetListener<C> for Veto {
    async fn before_commit(&self, _: &mut TxContext<'_, C>, _: &ChangeSet) -> Result<()> {
        Err(Error::other("vetoed"))
    }
}

impl OperationListener for Veto {
    fn before_create(&self, _: &Change) -> Result<()> {
        Err(Error::other("vetoed"))
    }
}

async fn a_write_to_a_store_of_another_database_is_refused<DB: Engine>(place: Place<DB>) {
    let (copy, (db, numbers)) = (DB::place(), place.numbers().await);
    let adopted = people(&db).await;
    DB::back_up(&place);
    std::fs::copy(place.file("backup"), copy.file("backup")).unwrap();
    DB::restore(&copy);
    let stranger = DB::place();
    for other in [&copy, &stranger] {
        let (other, theirs) = other.numbers().await;
        assert_mentions(other.auto_commit().put(&numbers, "a", 1).await, &["numbers", "another database"]);
        let mut tx = TxContext::new(other.pool().begin().await.unwrap());
        assert_mentions(adopted.put(&mut tx, &1, person("a", 1)).await, &["people", "another database"]);
        theirs.put(&mut tx, "b", 2).await.unwrap();
        tx.commit().await.unwrap();
        assert_eq!([get(&numbers, "a").await, get(&theirs, "a").await, get(&theirs, "b").await], [None, None, Some(2)]);
    }
    put(&place.connect().await, &numbers, "a", 3).await;
    assert_eq!(get(&numbers, "a").await, Some(3), "another handle on the same database is fine");
}

async fn a_second_handle_is_no_way_around_a_veto<DB: Engine>(place: Place<DB>) {
    let (db, (second, numbers)) = (place.connect().await, place.numbers().await);
    let unguarded = people(&second).await;
    let _guarded = db.adopt::<i64, Person>("people").listen(&Listener::change_sets(Veto)).open().await.unwrap();
    for begun_by_second in [false, true] {
        let mut tx = match begun_by_second {
            true => second.begin().await.unwrap(),
            false => TxContext::new(db.pool().begin().await.unwrap()),
        };
        DB::run(tx.connection(), "INSERT INTO people (name) VALUES ('a')").await.unwrap();
        numbers.put(&mut tx, "a", 1).await.unwrap();
        assert_mentions(tx.commit().await, &["vetoed"]);
    }
    assert_mentions(second.auto_commit().put(&unguarded, &1, person("a", 1)).await, &["vetoed"]);
    assert_eq!(place.shell("SELECT count(*) FROM people"), "0");
}

async fn a_store_is_not_opened_twice_with_different_listeners<DB: Engine>(place: Place<DB>) {
    let (db, veto) = (place.connect().await, Listener::change_sets(Veto));
    let numbers = || db.store::<String, i64>("numbers");
    let guarded = numbers().listen(&veto).open().await.unwrap();
    assert_mentions(numbers().open().await, &["numbers", "other listeners", "clone"]);
    let twin = numbers().listen(&veto).open().await.unwrap();
    assert_mentions(db.auto_commit().put(&twin, "a", 1).await, &["vetoed"]);
    drop((guarded, twin));
    let _unguarded = numbers().open().await.unwrap();
    assert_mentions(numbers().listen(&veto).open().await, &["other listeners"]);

    // Triggers show every write to a change-set listener, but an operation listener hears only its own handle.
    let _unguarded = people(&db).await;
    let guarded = db.adopt::<i64, Person>("people").listen(&Listener::operations(Veto));
    assert_mentions(guarded.open().await, &["people", "other listeners"]);
}

async fn an_insert_is_vetoed_by_its_key<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    people(&db).await;
    let generated = DB::pick(1, 100);
    let unlucky = ChangeFilter::new().keys(move |key| *key == 13 || *key == generated);
    let store = db.adopt::<i64, Person>("people").listen(&Listener::operations(Veto).filter(unlucky));
    let store = store.open().await.unwrap();

    let mut tx = db.begin().await.unwrap();
    assert_mentions(store.insert(&mut tx, &json!({"id": 13, "name": "given"})).await, &["vetoed"]);
    assert_mentions(store.insert(&mut tx, &json!({"id": "13", "name": "as text"})).await, &["vetoed"]);
    assert_mentions(store.insert(&mut tx, &json!({"name": "generated"})).await, &["vetoed"]);
    store.insert(&mut tx, &json!({"id": 14, "name": "kept"})).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(place.shell("SELECT name FROM people"), "kept");
}

#[cfg(feature = "postgres")]
#[tokio::test(flavor = "multi_thread")]
async fn a_deferred_trigger_is_no_way_around_a_veto() {
    use flowstore::sqlx::Postgres;

    let place = Postgres::place();
    let db = place.connect().await;
    people(&db).await;
    place.shell(
        "CREATE TABLE requests (name text);
         CREATE FUNCTION grant_it() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN INSERT INTO people (name) VALUES (NEW.name); RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER later AFTER INSERT ON requests INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION grant_it()",
    );
    let _guarded = db.adopt::<i64, Person>("people").listen(&Listener::change_sets(Veto)).open().await.unwrap();
    let mut tx = db.begin().await.unwrap();
    <Postgres as crate::plain_sql::PlainSql>::run(tx.connection(), "INSERT INTO requests VALUES ('a')").await.unwrap();
    assert_mentions(tx.commit().await, &["vetoed"]);
}
