use std::sync::Arc;

use flowstore::listen::{ChangeSet, ChangeSetListener, Listener};
use flowstore::sql::AdoptedStore;
use flowstore::{Database, TxContext, testkit};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::log::{next_logged, stopped};
use crate::place::{Engine, Place, sql};
use crate::streams::{Mirror, assert_mentions, next_commit};

on_each_database!(
    conforms,
    any_clients_writes_are_captured,
    own_sql_is_read_at_once_and_heard_before_commit,
    puts_publish_the_row_as_stored,
    a_put_restores_a_cached_row_that_has_gone,
    odd_names_and_composite_keys_work,
    what_is_missing_or_cannot_be_captured_is_named,
    a_large_table_is_scanned_in_pages,
    a_copy_of_the_database_is_another_database,
);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Person {
    pub name: String,
    #[serde(alias = "years")]
    pub age: i64,
}

pub fn person(name: &str, age: i64) -> Person {
    Person { name: name.into(), age }
}

pub async fn people<DB: Engine>(db: &Database<DB>) -> AdoptedStore<i64, Person, DB> {
    let id = DB::pick("INTEGER PRIMARY KEY", "bigint GENERATED ALWAYS AS IDENTITY (START 100) PRIMARY KEY");
    let table = format!(
        "CREATE TABLE IF NOT EXISTS people (id {id}, name text NOT NULL UNIQUE, age bigint NOT NULL DEFAULT 18)"
    );
    sql(db, &table).await;
    db.adopt("people").open().await.unwrap()
}

#[derive(Clone, Default)]
pub struct Heard(Arc<Mutex<Vec<String>>>);

impl Heard {
    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }
}

impl<C: Send + 'static> ChangeSetListener<C> for Heard {
    fn after_commit(&self, changes: &ChangeSet) {
        let lines = changes
            .changes()
            .iter()
            .map(|change| format!("{:?} {} {}", change.kind(), change.key(), change.properties()[0]));
        self.0.lock().extend(lines.chain(changes.truncated().map(|store| format!("Truncated {store}"))));
    }
}

async fn conforms<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    sql(&db, "CREATE TABLE records (id text PRIMARY KEY, text text NOT NULL, number bigint NOT NULL)").await;
    testkit::check_conformance(&db.adopt("records").open().await.unwrap(), async || db.begin().await).await.unwrap();
}

async fn any_clients_writes_are_captured<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    place.shell(
        "CREATE TABLE teams (id bigint PRIMARY KEY); INSERT INTO teams VALUES (1);
         CREATE TABLE t (id bigint PRIMARY KEY, name text, age bigint, team bigint REFERENCES teams ON DELETE CASCADE);
         INSERT INTO t VALUES (1, 'old', 1, NULL), (2, 'member', 2, 1)",
    );
    let store = db.adopt::<i64, Person>("t").record_old_values().open().await.unwrap();
    let (mut events, mut changes, heard) = (store.subscribe(), db.changes().open().await.unwrap(), Heard::default());
    assert_eq!(store.get_versioned(&1).await.unwrap().unwrap().version().get(), 0);
    let cascade = format!("{}DELETE FROM teams", DB::pick("PRAGMA foreign_keys = ON; ", ""));
    let steps = [
        (
            "INSERT INTO t VALUES (3, 'new', 3, NULL)",
            vec![(3, Some(person("new", 3)))],
            vec!["Created 3 age: null => 3"],
        ),
        ("UPDATE t SET age = 47 WHERE id = 1", vec![(1, Some(person("old", 47)))], vec!["Updated 1 age: 1 => 47"]),
        (
            "UPDATE t SET id = 4 WHERE id = 3",
            vec![(3, None), (4, Some(person("new", 3)))],
            vec!["Created 4 age: null => 3", "Deleted 3 age: 3 => null"],
        ),
        (&cascade, vec![(2, None)], vec!["Deleted 2 age: 2 => null"]),
        ("DELETE FROM t", vec![(1, None), (4, None)], vec!["Deleted 1 age: 47 => null", "Deleted 4 age: 3 => null"]),
    ];
    for (statement, deltas, lines) in steps {
        store.get_many(&[1, 2, 3, 4]).await;
        place.shell(statement);
        assert_eq!(next_commit(&mut events).await, deltas, "{statement}");
        for (key, value) in deltas {
            assert_eq!(store.get(&key).await.unwrap().as_deref(), value.as_ref(), "{statement}");
        }
        next_logged(&mut changes).await.notify(&Listener::<()>::change_sets(heard.clone())).await.unwrap();
        let mut heard = heard.take();
        heard.sort();
        assert_eq!(heard, lines, "{statement}");
    }
}

async fn own_sql_is_read_at_once_and_heard_before_commit<DB: Engine>(place: Place<DB>) {
    let (db, heard) = (place.connect_with(stopped()).await, Heard::default());
    let unlistened = people(&db).await;
    db.auto_commit().put(&unlistened, &1, person("a", 0)).await.unwrap();
    let store = db.adopt::<i64, Person>("people").listen(&Listener::change_sets(heard.clone())).open().await.unwrap();
    place.shell("INSERT INTO people (name) VALUES ('outsider')");

    for age in 1..=3 {
        let mut tx = match age {
            1 => db.begin().await.unwrap(),
            _ => TxContext::new(db.pool().begin().await.unwrap()),
        };
        if age == 3 {
            store.put(&mut tx, &1, person("a", 99)).await.unwrap();
        }
        DB::run(tx.connection(), &format!("UPDATE people SET age = {age} WHERE id = 1")).await.unwrap();
        let receipt = tx.commit().await.unwrap();
        // Without yielding, so that the log's reader cannot have helped.
        let cached = futures::FutureExt::now_or_never(store.get_versioned(&1)).unwrap().unwrap().unwrap();
        assert_eq!((cached.value().age, Some(cached.version())), (age, store.version_in(&receipt, &1)));
        assert_eq!(heard.take(), [format!("Updated 1 age: {} => {age}", age - 1)]);
    }

    let other_place = DB::place();
    let elsewhere = other_place.connect().await;
    let mut tx = TxContext::new(elsewhere.pool().begin().await.unwrap());
    DB::run(tx.connection(), "DROP TABLE flowstore_meta").await.unwrap();
    tx.commit().await.unwrap();
}

async fn puts_publish_the_row_as_stored<DB: Engine>(place: Place<DB>) {
    #[derive(Serialize, Deserialize)]
    struct Age {
        age: i64,
    }
    let db = place.connect().await;
    let store = people(&db).await;
    let mut events = store.subscribe();
    let mut tx = db.begin().await.unwrap();
    let inserted = store.insert(&mut tx, &json!({"id": null, "name": "a"})).await.unwrap();
    assert_mentions(store.insert(&mut tx, &json!({"nickname": "a"})).await, &["people", "nickname"]);
    tx.commit().await.unwrap();
    let id = *inserted.key();
    assert_eq!((id, inserted.value().unwrap().age), (DB::pick(1, 100), 18));
    assert_eq!(next_commit(&mut events).await, [(id, Some(person("a", 18)))]);

    let ages = db.adopt::<i64, Age>("people").open().await.unwrap();
    db.auto_commit().put(&ages, &id, Age { age: 19 }).await.unwrap();
    assert_eq!(store.get(&id).await.unwrap().as_deref(), Some(&person("a", 19)));

    let rows = db.adopt::<i64, serde_json::Value>("people").open().await.unwrap();
    db.auto_commit().put(&rows, &7, json!({"name": "b"})).await.unwrap();
    assert_eq!(*rows.get(&7).await.unwrap().unwrap(), json!({"id": 7, "name": "b", "age": 18}));
    assert_mentions(db.auto_commit().put(&rows, &7, json!({"id": 8})).await, &["differs from the key"]);
}

async fn a_put_restores_a_cached_row_that_has_gone<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    let people = people(&db).await;
    db.auto_commit().put(&people, &1, person("first", 1)).await.unwrap();

    let mut tx = db.begin().await.unwrap();
    people.remove(&mut tx, &1).await.unwrap();
    people.put(&mut tx, &1, person("second", 2)).await.unwrap();
    tx.commit().await.unwrap();

    people.invalidate_all();
    assert_eq!(people.get(&1).await.unwrap().as_deref(), Some(&person("second", 2)));
}

async fn odd_names_and_composite_keys_work<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    let table = format!(r#"{}."it's $body$ ""odd"" \""#, DB::pick("main", r#""My Schema""#));
    let schema = DB::pick("", r#"CREATE SCHEMA "My Schema";"#);
    sql(&db, &format!(r#"{schema} CREATE TABLE {table} ("t" bigint, "old_key" text, "a ""b'" text, "key" text, PRIMARY KEY ("old_key", "t"))"#)).await;
    let store = db.adopt::<(String, i64), serde_json::Value>(&table).record_old_values().open().await.unwrap();
    let (mut events, key) = (store.subscribe(), ("x'\"".to_owned(), 2));
    db.auto_commit().put(&store, &key, json!({"a \"b'": "v"})).await.unwrap();
    let row = json!({"t": 2, "old_key": "x'\"", "a \"b'": "v", "key": null});
    assert_eq!(next_commit(&mut events).await, [(key.clone(), Some(row.clone()))]);
    let published = store.get_versioned(&key).await.unwrap();
    store.invalidate_all();
    assert_eq!(store.get_versioned(&key).await.unwrap(), published);
    db.auto_commit().put(&store, &key, json!({})).await.unwrap();
    db.auto_commit().remove(&store, &key).await.unwrap();
    assert_eq!(store.get(&key).await.unwrap(), None);
    assert_mentions(db.adopt::<i64, serde_json::Value>(&table).open().await, &["(old_key, t)"]);
    db.undo_adoption(&table).await.unwrap();
}

async fn what_is_missing_or_cannot_be_captured_is_named<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    people(&db).await;
    place.shell("CREATE TABLE keyless (name text, age bigint); CREATE TABLE ageless (id bigint PRIMARY KEY, name text); CREATE VIEW v AS SELECT * FROM people");
    place.shell(DB::pick(
        "CREATE TABLE hard (id real PRIMARY KEY, name text, age bigint)",
        "CREATE UNLOGGED TABLE hard (id bigint PRIMARY KEY, name text, age bigint)",
    ));
    let refusals = [
        ("nowhere", "no such table"),
        ("keyless", "no primary key"),
        ("ageless", "\"age\""),
        ("v", "view"),
        ("hard", DB::pick("float", "unlogged")),
        ("flowstore_log", "reserved"),
    ];
    for (table, cause) in refusals {
        assert_mentions(db.adopt::<i64, Person>(table).open().await, &[table, cause]);
    }
    assert_mentions(db.adopt::<i64, String>("ageless").open().await, &["struct or map"]);
    assert_mentions(db.store::<i64, Person>("people").open().await, &["adopted table"]);
    assert_eq!(db.stores().await.unwrap().len(), 1, "a refused table must be left alone");
}

async fn a_large_table_is_scanned_in_pages<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    place.shell(
        "CREATE TABLE t (a bigint, b bigint, name text, age bigint, PRIMARY KEY (a, b));
         WITH RECURSIVE n (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 2499) INSERT INTO t SELECT i % 7, i, '', i FROM n",
    );
    let store = db.adopt::<(i64, i64), Person>("t").open().await.unwrap();
    let mut mirror = Mirror::new();
    mirror.until(&mut store.view(|_, person| person.age % 2 == 0), |_| true).await;
    assert_eq!((mirror.entries.len(), store.warm().await.unwrap()), (1250, 2500));
}

async fn a_copy_of_the_database_is_another_database<DB: Engine>(place: Place<DB>) {
    let (copy, db) = (DB::place(), place.connect().await);
    let original = people(&db).await;
    DB::back_up(&place);
    std::fs::copy(place.file("backup"), copy.file("backup")).unwrap();
    DB::restore(&copy);
    let copied = people(&copy.connect().await).await;

    let mut tx = TxContext::new(db.pool().begin().await.unwrap());
    DB::run(tx.connection(), "INSERT INTO people (name) VALUES ('a')").await.unwrap();
    let (receipt, id) = (tx.commit().await.unwrap(), DB::pick(1, 100));
    assert!(original.version_in(&receipt, &id).is_some());
    assert_eq!(copied.get(&id).await.unwrap(), None);
}
