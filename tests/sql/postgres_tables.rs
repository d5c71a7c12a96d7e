//! What only PostgreSQL's adopted tables can do, or get wrong.

use flowstore::listen::Listener;
use flowstore::sqlx::Postgres;
use flowstore::{Database, StoreEvent, TxContext};
use serde_json::{Value, json};

use crate::adopted::{Heard, Person, people, person};
use crate::place::{Engine, sql};
use crate::plain_sql::PlainSql;
use crate::streams::{assert_mentions, eventually, next_commit, next_event};

pub async fn until_waiting(db: &Database<Postgres>, sessions: i64) {
    let waiting =
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    eventually(async || sql(db, waiting).await == [[sessions]]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn copy_and_truncate_are_captured() {
    let place = Postgres::place();
    let (db, heard) = (place.connect().await, Heard::default());
    people(&db).await;
    let store =
        db.adopt::<i64, Person>("public.people").listen(&Listener::change_sets(heard.clone())).open().await.unwrap();
    let mut events = store.subscribe();
    std::fs::write(place.file("rows"), "1\ta\t1\n2\tb\t2\n").unwrap();
    place.shell(&format!("\\copy people FROM {}", place.file("rows")));
    assert_eq!(next_commit(&mut events).await, [(1, Some(person("a", 1))), (2, Some(person("b", 2)))]);
    store.warm().await.unwrap();

    let mut tx = db.begin().await.unwrap();
    store.put(&mut tx, &3, person("c", 3)).await.unwrap();
    Postgres::run(tx.connection(), "TRUNCATE people").await.unwrap();
    store.put(&mut tx, &4, person("d", 4)).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!((store.get(&1).await.unwrap(), store.get(&3).await.unwrap()), (None, None));
    assert_eq!(heard.take(), ["Created 4 age: null => 4", "Truncated people"]);
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset));
    assert_eq!(next_commit(&mut events).await, [(4, Some(person("d", 4)))]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_put_updates_first_and_fires_one_row_trigger() {
    let place = Postgres::place();
    let db = place.connect().await;
    let store = people(&db).await;
    place.shell(
        "INSERT INTO people OVERRIDING SYSTEM VALUE VALUES (8, 'h', 0);
         CREATE TABLE fired (id serial, what text);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
             'BEGIN INSERT INTO fired (what) VALUES (CASE TG_LEVEL WHEN ''ROW'' THEN ''row'' ELSE TG_OP END); RETURN NEW; END';
         CREATE TRIGGER statements BEFORE INSERT OR UPDATE ON people EXECUTE FUNCTION note();
         CREATE TRIGGER rows BEFORE INSERT OR UPDATE ON people FOR EACH ROW EXECUTE FUNCTION note()",
    );
    let puts = [(1, "UPDATE INSERT row"), (2, "UPDATE INSERT row"), (2, "UPDATE row"), (8, "UPDATE row")];
    for (age, (key, statements)) in (1..).zip(puts) {
        db.auto_commit().put(&store, &key, person(&key.to_string(), age)).await.unwrap();
        let fired = "WITH gone AS (DELETE FROM fired RETURNING *) SELECT string_agg(what, ' ' ORDER BY id) FROM gone";
        assert_eq!(place.shell(fired), statements, "put of {key}");
        assert_eq!(place.shell(&format!("SELECT age FROM people WHERE id = {key}")), age.to_string());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn put_if_absent_conflicts_with_an_outsiders_insert() {
    let db = Postgres::place().connect().await;
    let store = people(&db).await;
    let mut outsider = db.pool().begin().await.unwrap();
    Postgres::run(&mut outsider, "INSERT INTO people OVERRIDING SYSTEM VALUE VALUES (1, 'first', 1)").await.unwrap();
    let mut tx = db.begin().await.unwrap();
    let commit_once_it_waits = async {
        until_waiting(&db, 1).await;
        outsider.commit().await.unwrap();
    };
    let (refused, ()) = tokio::join!(store.put_if(&mut tx, &1, None, person("second", 2)), commit_once_it_waits);
    assert!(refused.unwrap_err().is_conflict());
    tx.commit().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_whose_row_goes_while_its_lock_is_awaited_is_still_locked() {
    let db = Postgres::place().connect().await;
    let store = people(&db).await;
    db.auto_commit().put(&store, &1, person("a", 50)).await.unwrap();
    let mut remover = db.begin().await.unwrap();
    store.remove(&mut remover, &1).await.unwrap();
    let read = tokio::sync::Semaphore::new(0);
    let increment = async || {
        let mut tx = db.begin().await.unwrap();
        let age = store.get_for_update(&mut tx, &1).await.unwrap().map_or(0, |found| found.value().age);
        read.acquire().await.unwrap().forget();
        store.put(&mut tx, &1, person("a", age + 1)).await.unwrap();
        tx.commit().await.unwrap();
    };
    let conduct = async {
        until_waiting(&db, 2).await;
        remover.commit().await.unwrap();
        until_waiting(&db, 1).await;
        read.add_permits(2);
    };
    tokio::join!(increment(), increment(), conduct);
    assert_eq!(store.get(&1).await.unwrap().unwrap().age, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn batches_in_opposite_orders_do_not_deadlock() {
    let db = Postgres::place().connect().await;
    let store = people(&db).await;
    let write = async |ids: [i64; 3]| {
        let mut tx = db.begin().await.unwrap();
        store.put_all(&mut tx, ids.map(|id| (id, person(&id.to_string(), 1)))).await.unwrap();
        tx.commit().await.unwrap();
    };
    for _new_rows_then_old_ones in 0..2 {
        let mut middle = db.begin().await.unwrap();
        store.put(&mut middle, &2, person("2", 0)).await.unwrap();
        let release = async {
            until_waiting(&db, 2).await;
            middle.rollback().await.unwrap();
        };
        tokio::join!(write([1, 2, 3]), write([3, 2, 1]), release);
    }
    assert_eq!(sql(&db, "SELECT sum(age)::bigint FROM people").await, [[3]]);
}

#[tokio::test]
async fn batches_do_not_deadlock_over_a_row_that_is_inserted_while_one_waits() {
    race_batches_with_an_insert(false).await;
    race_batches_with_an_insert(true).await;
}

/// A listened store locks its rows in a statement of their own.
async fn race_batches_with_an_insert(listened: bool) {
    struct Quiet;
    impl flowstore::listen::OperationListener for Quiet {}

    let db = Postgres::place().connect().await;
    people(&db).await;
    let mut store = db.adopt("people");
    if listened {
        store = store.listen(&flowstore::listen::Listener::operations(Quiet));
    }
    let store = store.open().await.unwrap();
    db.auto_commit().put(&store, &2, person("2", 0)).await.unwrap();
    let mut holder = db.begin().await.unwrap();
    store.put(&mut holder, &2, person("2", 1)).await.unwrap();
    let put = async {
        let mut tx = db.begin().await.unwrap();
        store.put_all(&mut tx, [1, 2].map(|id| (id, person(&id.to_string(), 2)))).await.unwrap();
        tx.commit().await.unwrap();
    };
    let remove = async {
        until_waiting(&db, 1).await;
        sql(&db, "INSERT INTO people OVERRIDING SYSTEM VALUE VALUES (1, '1', 0)").await;
        let mut tx = db.begin().await.unwrap();
        store.remove_all(&mut tx, [2, 1]).await.unwrap();
        tx.commit().await.unwrap();
    };
    let release = async {
        until_waiting(&db, 2).await;
        holder.commit().await.unwrap();
    };
    tokio::join!(put, remove, release);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_insert_under_repeatable_read_logs_its_own_row() {
    let place = Postgres::place();
    let db = place.connect().await;
    place.shell("CREATE TABLE t (id bigint PRIMARY KEY, name text, age bigint); INSERT INTO t VALUES (1, 'old', 1)");
    let store = db.adopt::<i64, Person>("t").open().await.unwrap();
    let mut events = store.subscribe();
    let mut tx = db.pool().begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await.unwrap();
    Postgres::run(&mut tx, "SELECT id FROM t").await.unwrap();
    place.shell("DELETE FROM t");
    assert_eq!(next_commit(&mut events).await, [(1, None)]);
    Postgres::run(&mut tx, "INSERT INTO t VALUES (1, 'new', 2)").await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(next_commit(&mut events).await, [(1, Some(person("new", 2)))]);
}

#[tokio::test(flavor = "multi_thread")]
async fn triggers_use_the_keys_own_operator_and_no_function_of_the_users() {
    let place = Postgres::place();
    let db = place.connect().await;
    place.shell(
        "CREATE SCHEMA extensions; CREATE EXTENSION ltree SCHEMA extensions;
         CREATE TABLE t (path extensions.ltree, n int, serial int GENERATED ALWAYS AS IDENTITY, PRIMARY KEY (path, n));
         CREATE FUNCTION public.to_json(int) RETURNS json LANGUAGE sql AS 'SELECT ''0''::json'",
    );
    let store = db.adopt::<(String, i32), Value>("t").open().await.unwrap();
    let mut events = store.subscribe();
    place.shell("INSERT INTO t VALUES ('a.b', 7)");
    let row = json!({"path": "a.b", "n": 7, "serial": 1});
    assert_eq!(next_commit(&mut events).await, [(("a.b".into(), 7), Some(row))]);
}

#[tokio::test(flavor = "multi_thread")]
async fn identity_columns_are_left_alone_and_a_moved_key_is_followed() {
    let place = Postgres::place();
    let db = place.connect().await;
    place.shell("CREATE TABLE t (id int PRIMARY KEY, serial int GENERATED ALWAYS AS IDENTITY, n int)");
    let store = db.adopt::<i32, Value>("t").open().await.unwrap();
    for n in [1, 2] {
        db.auto_commit().put(&store, &5, json!({"serial": 9, "n": n})).await.unwrap();
    }
    assert_eq!(*store.get(&5).await.unwrap().unwrap(), json!({"id": 5, "serial": 1, "n": 2}));
    place.shell("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n)");
    let by_n = db.adopt::<i32, Value>("t").open().await.unwrap();
    assert_eq!((by_n.get(&2).await.unwrap().is_some(), by_n.get(&5).await.unwrap()), (true, None));
    place.shell("DELETE FROM t");
    eventually(async || by_n.get(&2).await.unwrap().is_none()).await;
}

/// They are different statements.
#[tokio::test(flavor = "multi_thread")]
async fn a_lone_put_stores_and_refuses_what_a_batch_does() {
    let place = Postgres::place();
    let db = place.connect().await;
    place.shell("CREATE DOMAIN short AS varchar(3)");
    let types = ["text", "varchar(3)", "short", "smallint", "numeric(4, 1)", "boolean", "date", "timestamp", "jsonb"];
    let values =
        json!([null, "null", "", "it's \"ü\" \\", "\0", "7", 7, 1.25, 1 << 20, true, "2030-01-02", [1], {"a": "b"}]);
    for (table, sql_type) in types.into_iter().enumerate() {
        place.shell(&format!("CREATE TABLE t{table} (id int PRIMARY KEY, v {sql_type})"));
        let store = db.adopt::<i32, Value>(&format!("t{table}")).open().await.unwrap();
        let stored = async |keys: &[i32], value: &Value| {
            let mut tx = db.begin().await.unwrap();
            store.put_all(&mut tx, keys.iter().map(|&key| (key, json!({"v": value})))).await.ok()?;
            tx.commit().await.unwrap();
            Some(store.get(&keys[0]).await.unwrap().unwrap()["v"].clone())
        };
        assert_eq!(stored(&[1], &Value::Null).await, Some(Value::Null));
        for value in values.as_array().unwrap() {
            assert_eq!(stored(&[1], value).await, stored(&[2, 3], value).await, "{value} as {sql_type}");
        }
    }
}

/// Such a table takes no `ON CONFLICT`, and a rule's action runs the statement's query again.
#[tokio::test(flavor = "multi_thread")]
async fn a_table_with_rules_is_written_and_each_rule_acts_once() {
    let place = Postgres::place();
    place.shell(
        "CREATE TABLE t (id bigint PRIMARY KEY, name text, age bigint); CREATE TABLE audit (n serial, what text);
         CREATE RULE inserts AS ON INSERT TO t DO ALSO INSERT INTO audit (what) VALUES ('+' || NEW.id);
         CREATE RULE updates AS ON UPDATE TO t DO ALSO INSERT INTO audit (what) VALUES ('=' || NEW.id);
         CREATE RULE deletes AS ON DELETE TO t DO ALSO INSERT INTO audit (what) VALUES ('-');
         CREATE RULE unborn AS ON INSERT TO t WHERE NEW.age < 0 DO INSTEAD NOTHING",
    );
    let db = place.connect().await;
    let store = db.adopt::<i64, Person>("t").open().await.unwrap();
    let mut tx = db.begin().await.unwrap();
    store.put(&mut tx, &1, person("a", 1)).await.unwrap();
    store.put_all(&mut tx, [1, 2].map(|id| (id, person("b", 2)))).await.unwrap();
    store.put_if(&mut tx, &3, None, person("c", 3)).await.unwrap();
    store.remove_all(&mut tx, [2, 3]).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(place.shell("SELECT string_agg(what, ' ' ORDER BY n) FROM audit"), "+1 =1 +2 +3 - -");
    assert_eq!(place.shell("SELECT * FROM t"), "1|b|2");
    assert_mentions(db.auto_commit().put(&store, &4, person("d", -1)).await, &["not at all"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rule_that_is_added_while_the_store_is_open_costs_one_retry() {
    let place = Postgres::place();
    let db = place.connect().await;
    let store = people(&db).await;
    place.shell("CREATE RULE inserts AS ON INSERT TO people DO ALSO NOTIFY people");
    assert!(assert_mentions(db.auto_commit().put(&store, &1, person("a", 1)).await, &["new rule"]).is_retryable());
    db.auto_commit().put(&store, &1, person("a", 1)).await.unwrap();
    assert_eq!(place.shell("SELECT name FROM people"), "a");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_without_overlaps_is_written() {
    let place = Postgres::place();
    if place.is_postgres_before(18) {
        return;
    }
    place.shell("CREATE TABLE t (room int4range, days int4range, n int, PRIMARY KEY (room, days WITHOUT OVERLAPS))");
    let db = place.connect().await;
    let store = db.adopt::<(String, String), Value>("t").open().await.unwrap();
    let key = |days: &str| ("[1,2)".to_owned(), days.to_owned());
    let mut tx = db.begin().await.unwrap();
    store.put(&mut tx, &key("[1,5)"), json!({"n": 1})).await.unwrap();
    store.put_all(&mut tx, ["[1,5)", "[5,9)"].map(|days| (key(days), json!({"n": 2})))).await.unwrap();
    tx.commit().await.unwrap();
    assert_mentions(db.auto_commit().put(&store, &key("[4,6)"), json!({"n": 3})).await, &["exclusion constraint"]);
    assert_eq!(place.shell("SELECT days, n FROM t ORDER BY days"), "[1,5)|2\n[5,9)|2");
}

/// Rows with other columns go in other statements, as those of a very large batch do.
#[tokio::test(flavor = "multi_thread")]
async fn batches_of_several_statements_do_not_deadlock() {
    let place = Postgres::place();
    place.shell("CREATE TABLE t (id bigint PRIMARY KEY, a int, b int, c int); INSERT INTO t VALUES (1), (2), (3)");
    let db = place.connect().await;
    let store = db.adopt::<i64, Value>("t").open().await.unwrap();
    let write = async |columns: [&str; 3]| {
        let mut tx = db.begin().await.unwrap();
        store.put_all(&mut tx, (1..).zip(columns.map(|column| json!({column: 1})))).await.unwrap();
        tx.commit().await.unwrap();
    };
    let mut middle = db.begin().await.unwrap();
    store.put(&mut middle, &2, json!({"a": 0})).await.unwrap();
    let release = async {
        until_waiting(&db, 2).await;
        middle.rollback().await.unwrap();
    };
    tokio::join!(write(["a", "b", "c"]), write(["c", "b", "a"]), release);
    assert_eq!(place.shell("SELECT * FROM t ORDER BY id"), "1|1||1\n2||1|\n3|1||1");
}

#[tokio::test(flavor = "multi_thread")]
async fn serializable_transactions_that_lock_distant_keys_both_commit() {
    let place = Postgres::place();
    place.shell(
        "CREATE TABLE t (id bigint PRIMARY KEY, name text, age bigint);
         INSERT INTO t SELECT n, '', 0 FROM generate_series(1, 5000) n; ANALYZE t",
    );
    let db = place.connect().await;
    let store = db.adopt::<i64, Person>("t").open().await.unwrap();
    let begin = async || TxContext::new(db.pool().begin_with("BEGIN ISOLATION LEVEL SERIALIZABLE").await.unwrap());
    for age in 1..=3 {
        let mut pair = [(10, begin().await), (4000, begin().await)];
        // Each has written by the time that it locks its second key.
        for offset in [0, 1] {
            for (id, tx) in &mut pair {
                let locked = store.get_for_update(tx, &(*id + offset)).await.unwrap();
                assert_eq!(locked, store.get_versioned(&(*id + offset)).await.unwrap());
            }
            for (id, tx) in &mut pair {
                store.put(tx, &(*id + offset), person("", age)).await.unwrap();
            }
        }
        for (_, tx) in pair {
            tx.commit().await.unwrap();
        }
    }

    let (seen, mut tx) = (store.get_versioned(&10).await.unwrap().map(|entry| entry.version()), begin().await);
    store.put_if(&mut tx, &10, seen, person("", 3)).await.unwrap();
    assert!(store.put_if(&mut tx, &10, seen, person("", 4)).await.unwrap_err().is_conflict(), "it sees its own write");
}
