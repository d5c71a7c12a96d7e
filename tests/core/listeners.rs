use std::sync::Arc;

use flowstore::listen::{
    Change, ChangeFilter, ChangeSet, ChangeSetListener, Listener, OperationListener, PropertyType,
};
use flowstore::memory::{MemoryConnection, MemoryDatabase};
use flowstore::{Error, MutableFlowStore, Result, TxContext};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::streams::assert_mentions;

type Store = MutableFlowStore<String, Value, MemoryConnection>;
type Tx<'c> = TxContext<'c, MemoryConnection>;

#[derive(Clone, Default)]
struct Heard {
    lines: Arc<Mutex<Vec<String>>>,
    sets: Arc<Mutex<Vec<ChangeSet>>>,
}

fn describe(change: &Change) -> String {
    let properties: Vec<String> = change.properties().iter().map(ToString::to_string).collect();
    format!("{:?} {}/{} {}", change.kind(), change.store(), change.key().as_str().unwrap(), properties.join(", "))
}

impl Heard {
    fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.lines.lock())
    }

    fn note(&self, when: &str, change: &Change) {
        self.lines.lock().push(format!("{when}{}", describe(change)));
    }
}

impl ChangeSetListener<MemoryConnection> for Heard {
    fn after_commit(&self, changes: &ChangeSet) {
        self.sets.lock().push(changes.clone());
        changes.changes().iter().for_each(|change| self.note("", change));
    }

    fn after_rollback(&self, changes: &ChangeSet) {
        changes.changes().iter().for_each(|change| self.note("rolled back: ", change));
    }
}

impl OperationListener for Heard {
    fn before_create(&self, change: &Change) -> Result<()> {
        self.note("before ", change);
        Ok(())
    }

    fn before_delete(&self, _: &Change) -> Result<()> {
        Err(Error::other("deleting is forbidden"))
    }

    fn after_create(&self, change: &Change) {
        self.note("after ", change);
    }

    fn after_update(&self, change: &Change) {
        self.note("after ", change);
    }

    fn rolled_back(&self, change: &Change) {
        self.note("undone ", change);
        assert_ne!(change.key(), "panics", "a listener's bug");
    }
}

fn store(db: &MemoryDatabase, name: &str, listeners: &[&Listener<MemoryConnection>]) -> Store {
    listeners
        .iter()
        .fold(MutableFlowStore::builder(db.table()).name(name), |builder, listener| builder.listen(listener))
        .build()
        .unwrap()
}

#[tokio::test]
async fn change_sets_are_net_per_key_and_span_stores() {
    let (db, heard) = (MemoryDatabase::new(), Heard::default());
    let listener = Listener::change_sets(heard.clone());
    let (people, pets) = (store(&db, "people", &[&listener]), store(&db, "pets", &[&listener]));
    db.auto_commit().put(&people, "a", json!({"age": 34, "home": {"city": "Bern", "zip": 1}})).await.unwrap();
    assert_eq!(heard.take(), [r#"Created people/a age: null => 34, home.city: null => "Bern", home.zip: null => 1"#]);

    let mut tx = db.begin();
    tx.set_metadata("actor", "admin");
    people.put(&mut tx, "a", json!({"age": 47, "home": {"city": "Bern", "zip": 1}})).await.unwrap();
    people.put(&mut tx, "a", json!({"age": 47, "home": {"city": "Oslo", "zip": 1}})).await.unwrap();
    pets.put_all(&mut tx, [("cat".into(), json!(1)), ("gone".into(), json!(1))]).await.unwrap();
    pets.put(&mut tx, "cat", json!(2)).await.unwrap();
    pets.remove(&mut tx, "gone").await.unwrap();
    let undone = tx.savepoint(async |tx| pets.put(tx, "undone", json!(1)).await.and(Err::<(), _>(Error::other("no"))));
    assert!(undone.await.is_err());
    tx.commit().await.unwrap();
    assert_eq!(
        heard.take(),
        [r#"Updated people/a age: 34 => 47, home.city: "Bern" => "Oslo""#, "Created pets/cat null => 2"]
    );
    let set = heard.sets.lock().pop().unwrap();
    let age = set.updated().next().unwrap().property("age").unwrap();
    assert_eq!(
        (set.metadata("actor"), age.property_type(), age.old_value()),
        (Some("admin"), PropertyType::Integer, &json!(34))
    );

    db.auto_commit().remove(&pets, "never there").await.unwrap();
    db.auto_commit().put(&pets, "cat", json!(2)).await.unwrap();
    assert_eq!(heard.sets.lock().len(), 1, "an empty set was delivered");

    let mut tx = db.begin();
    pets.remove(&mut tx, "cat").await.unwrap();
    drop(tx);
    assert_eq!(heard.take(), ["rolled back: Deleted pets/cat 2 => null"]);
}

#[tokio::test]
async fn a_panic_after_commit_stops_neither_the_commit_nor_other_listeners() {
    struct Panics;
    impl ChangeSetListener<MemoryConnection> for Panics {
        fn after_commit(&self, _: &ChangeSet) {
            panic!("a listener's bug");
        }
    }
    let (db, heard) = (MemoryDatabase::new(), Heard::default());
    let listeners =
        [Listener::change_sets(heard.clone()), Listener::change_sets(Panics), Listener::change_sets(heard.clone())];
    let people = store(&db, "people", &listeners.each_ref());
    db.auto_commit().put(&people, "a", json!(1)).await.unwrap();
    assert_eq!((heard.take().len(), people.get("a").await.unwrap().is_some()), (2, true));
}

/// Before commit, writes a key one longer for each change, up to a length.
struct Echo(Arc<std::sync::OnceLock<Store>>, usize);

impl ChangeSetListener<MemoryConnection> for Echo {
    async fn before_commit(&self, tx: &mut Tx<'_>, changes: &ChangeSet) -> Result<()> {
        for key in changes.changes().iter().map(|change| change.key().as_str().unwrap()) {
            if key == "veto" {
                return Err(Error::other("not allowed"));
            }
            if key.len() < self.1 {
                self.0.get().unwrap().put(tx, &format!("{key}+"), json!(0)).await?;
            }
        }
        Ok(())
    }
}

#[tokio::test]
async fn before_commit_may_write_for_a_bounded_number_of_rounds_or_veto() {
    for (longest, key, refusal) in [(8, "a", None), (9, "a", Some("8 rounds")), (0, "veto", Some("not allowed"))] {
        let (db, heard, slot) = (MemoryDatabase::new(), Heard::default(), Arc::default());
        let people = store(
            &db,
            "people",
            &[&Listener::change_sets(Echo(Arc::clone(&slot), longest)), &Listener::change_sets(heard.clone())],
        );
        slot.set(people.clone()).unwrap();
        let result = db.auto_commit().put(&people, key, json!(0)).await;
        match refusal {
            None => assert_eq!((result.is_ok(), heard.take().len(), heard.sets.lock().len()), (true, 8, 1)),
            Some(refusal) => {
                assert_mentions(result, &[refusal]);
                assert_eq!((people.get(key).await.unwrap(), heard.sets.lock().len()), (None, 0));
                assert!(heard.take()[0].starts_with("rolled back"));
            }
        }
    }
}

#[tokio::test]
async fn operation_listeners_hear_each_write_and_may_refuse_it() {
    let (db, heard) = (MemoryDatabase::new(), Heard::default());
    let people = store(&db, "people", &[&Listener::operations(heard.clone())]);
    let mut tx = db.begin();
    people.put(&mut tx, "a", json!(1)).await.unwrap();
    people.put(&mut tx, "a", json!(2)).await.unwrap();
    assert_mentions(people.remove(&mut tx, "a").await, &["forbidden"]);
    assert_eq!(
        heard.take(),
        ["before Created people/a null => 1", "after Created people/a null => 1", "after Updated people/a 1 => 2"]
    );
    tx.commit().await.unwrap();
    assert_eq!(people.get("a").await.unwrap().as_deref(), Some(&json!(2)));
}

#[tokio::test]
async fn filters_hide_from_the_listener_alone() {
    let (db, heard) = (MemoryDatabase::new(), Heard::default());
    let filter =
        ChangeFilter::new().store("people").keys(|key| key != "hidden").ignore("seen").redact("pin").redact("login");
    let listener = Listener::change_sets(heard.clone()).filter(filter);
    let (people, pets) = (store(&db, "people", &[&listener]), store(&db, "pets", &[&listener]));
    let person = |seen: u8, secret: &str| json!({"seen": seen, "spin": 1, "login": {"word": secret}, "cards": [{"pin": secret}]});
    db.auto_commit().put(&people, "a", person(1, "secret one")).await.unwrap();
    heard.take();
    for (store, key) in [(&people, "a"), (&people, "hidden"), (&pets, "a")] {
        db.auto_commit().put(store, key, person(2, "secret one")).await.unwrap();
    }
    assert_eq!(heard.take(), [""; 0]);
    db.auto_commit().put(&people, "a", person(3, "secret two")).await.unwrap();
    let cards = r#"[{"pin":"[redacted]"}]"#;
    assert_eq!(
        heard.take(),
        [format!(r#"Updated people/a cards: {cards} => {cards}, login: "[redacted]" => "[redacted]""#)]
    );
    let everything = format!("{:?}", heard.sets.lock());
    assert!(!everything.contains("secret") && !everything.contains("seen") && everything.contains("spin"));
    assert_eq!(*people.get("a").await.unwrap().unwrap(), person(3, "secret two"));
}

#[tokio::test]
async fn a_change_to_an_integer_past_64_bits_is_heard() {
    let (db, heard) = (MemoryDatabase::new(), Heard::default());
    let table = db.table::<String, std::collections::BTreeMap<u128, i128>>();
    let store =
        MutableFlowStore::builder(table).name("s").listen(&Listener::change_sets(heard.clone())).build().unwrap();
    for number in [7, -(1 << 100), 1 - (1 << 100)] {
        db.auto_commit().put(&store, "k", [(1 << 64, number)].into()).await.unwrap();
    }
    let changes = [
        r#"Created s/k 18446744073709551616: null => 7"#,
        r#"Updated s/k 18446744073709551616: 7 => "-1267650600228229401496703205376""#,
        r#"Updated s/k 18446744073709551616: "-1267650600228229401496703205376" => "-1267650600228229401496703205375""#,
    ];
    assert_eq!(heard.take(), changes);
}

#[test]
fn a_consumer_refuses_a_listener_that_it_would_never_call() {
    let builder = flowstore::FlowStore::builder(MemoryDatabase::new().table::<String, Value>()).name("people");
    assert_mentions(
        builder.listen(&Listener::operations(Heard::default())).build(),
        &["people", "listen", "subscribe"],
    );
}

#[tokio::test]
async fn a_property_is_found_at_any_level_of_a_change() {
    let (db, heard) = (MemoryDatabase::new(), Heard::default());
    let people =
        store(&db, "people", &[&Listener::change_sets(heard.clone()).filter(ChangeFilter::new().redact("login"))]);
    let before = json!({
        "roles": {"admin": false, "site": {"edit": false}}, "rolesx": 1, "same": {"a": 1},
        "home": {"city": "Bern"}, "cards": [{"limit": 1, "name": "a"}], "login": {"secret field": "secret one", "hint": 1},
    });
    let after = json!({
        "roles": {"admin": true, "site": {"edit": true}}, "rolesx": 1, "same": {"a": 1},
        "home": "none", "cards": [{"limit": 9, "name": "a"}], "login": {"secret field": "secret two", "hint": 1},
    });
    for person in [&before, &after] {
        db.auto_commit().put(&people, "a", person.clone()).await.unwrap();
    }
    let set = heard.sets.lock().pop().unwrap();
    let change = &set.changes()[0];
    let found = |path: &str| change.property(path).map(|found| [found.old_value().clone(), found.new_value().clone()]);
    assert_eq!(found("roles"), Some([before["roles"].clone(), after["roles"].clone()]));
    assert_eq!(found("roles.site"), Some([json!({"edit": false}), json!({"edit": true})]));
    assert_eq!(found("home.city"), Some([json!("Bern"), Value::Null]));
    assert_eq!(found("cards.limit"), Some([json!([1]), json!([9])]));
    assert_eq!(found("login.secret field"), Some([json!("[redacted]"), json!("[redacted]")]));
    assert_eq!(["role", "rolesx", "same", "same.a", "cards.name", "login.hint"].map(found), [const { None }; 6]);

    let listed: Vec<&str> = change.properties().iter().map(|property| property.path()).collect();
    assert_eq!(listed, ["cards", "home", "login", "roles.admin", "roles.site.edit"]);
    assert!(!format!("{set:?} {}", json!(set)).contains("secret"));
}

#[tokio::test]
async fn changes_to_two_stores_of_one_name_do_not_cancel_out() {
    let (db, heard) = (MemoryDatabase::new(), Heard::default());
    let listener = Listener::change_sets(heard.clone());
    let [inbox, archive] = [(); 2].map(|()| MutableFlowStore::builder(db.table()).listen(&listener).build().unwrap());
    db.auto_commit().put(&inbox, "a", json!(1)).await.unwrap();
    heard.take();
    let mut tx = db.begin();
    archive.put(&mut tx, "a", json!(1)).await.unwrap();
    inbox.remove(&mut tx, "a").await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(heard.take(), ["Created unnamed/a null => 1", "Deleted unnamed/a 1 => null"]);
}

#[tokio::test]
async fn an_operation_listener_hears_of_each_undone_write_once_latest_first() {
    let (db, heard) = (MemoryDatabase::new(), Heard::default());
    let listener = Listener::operations(heard.clone()).filter(ChangeFilter::new().keys(|key| key != "hidden"));
    let (people, pets) = (store(&db, "people", &[&listener]), store(&db, "pets", &[&listener]));
    let undone =
        || Vec::from_iter(heard.take().iter().filter_map(|line| line.strip_prefix("undone ").map(String::from)));

    let mut tx = db.begin();
    people.put(&mut tx, "a", json!(1)).await.unwrap();
    let outer = tx.savepoint(async |tx| {
        people.put(tx, "a", json!(2)).await?;
        tx.savepoint(async |tx| pets.put_all(tx, ["panics", "hidden"].map(|key| (key.into(), json!(1)))).await).await?;
        Err::<(), _>(Error::other("no"))
    });
    assert_mentions(outer.await, &["no"]);
    assert_eq!(undone(), ["Created pets/panics null => 1", "Updated people/a 1 => 2"]);
    pets.put(&mut tx, "b", json!(3)).await.unwrap();
    assert_mentions(people.remove(&mut tx, "a").await, &["forbidden"]);
    drop(tx);
    assert_eq!(undone(), ["Created pets/b null => 3", "Created people/a null => 1"]);

    db.auto_commit().put(&people, "kept", json!(1)).await.unwrap();
    let mut connection = db.transaction();
    let mut outcome_unknown = TxContext::borrowed(&mut connection);
    people.put(&mut outcome_unknown, "unknown", json!(1)).await.unwrap();
    drop(outcome_unknown);
    assert_eq!(undone(), [""; 0]);
}

#[tokio::test]
async fn an_operation_listener_hears_of_a_commit_that_another_listener_vetoed() {
    let (db, heard) = (MemoryDatabase::new(), Heard::default());
    let veto = Listener::change_sets(Echo(Arc::default(), 0));
    let people = store(&db, "people", &[&Listener::operations(heard.clone()), &veto]);
    assert_mentions(db.auto_commit().put(&people, "veto", json!(1)).await, &["not allowed"]);
    assert_eq!(heard.take().pop().unwrap(), "undone Created people/veto null => 1");
}

#[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
struct Card {
    limit: f32,
    pin: u32,
}

#[test]
fn a_change_gives_typed_values_but_nothing_that_its_filter_hides() {
    let writes = || {
        ChangeSet::builder().update("cards", (7, "a"), Card { limit: 0.1, pin: 1234 }, Card { limit: 2.0, pin: 1234 })
    };
    let set = writes().delete("cards", (8, "b"), Card { limit: 0.0, pin: 1 }).build(&ChangeFilter::new()).unwrap();
    let [updated, deleted] = set.changes() else { panic!("{set:?}") };
    assert_eq!(updated.key_as::<(u8, String)>().unwrap(), (7, "a".into()));
    assert_eq!(updated.old_as().unwrap(), Some(Card { limit: 0.1, pin: 1234 }));
    assert_eq!(updated.new_as().unwrap(), Some(Card { limit: 2.0, pin: 1234 }));
    assert_eq!(deleted.new_as::<Card>().unwrap(), None);

    for filter in [ChangeFilter::new().redact("pin"), ChangeFilter::new().ignore("pin")] {
        let set = writes().build(&filter).unwrap();
        let error = assert_mentions(set.changes()[0].old_as::<Card>(), &["cards", r#"[7,"a"]"#, "old value", "pin"]);
        assert!(error.is_undecodable() && !error.to_string().contains("1234"));
    }
}

#[tokio::test]
async fn predicates_filter_net_changes_and_fields() {
    let (db, heard) = (MemoryDatabase::new(), Heard::default());
    let filter = ChangeFilter::new()
        .ignore_if(|path| path.ends_with("_at"))
        .changes(|change| change.new_value().is_some_and(|new| new["age"].as_u64() >= Some(18)))
        .changes(|change| change.key() != "hidden");
    let people = store(&db, "people", &[&Listener::change_sets(heard.clone()).filter(filter)]);
    let mut tx = db.begin();
    for (key, age) in [("a", 17), ("a", 18), ("b", 18), ("b", 17), ("hidden", 18)] {
        people.put(&mut tx, key, json!({"age": age, "seen_at": 1})).await.unwrap();
    }
    tx.commit().await.unwrap();
    db.auto_commit().put(&people, "a", json!({"age": 18, "seen_at": 2})).await.unwrap();
    db.auto_commit().put(&people, "a", json!({"age": 18, "cards": [{"used_at": 3}]})).await.unwrap();
    assert_eq!(heard.take(), ["Created people/a age: null => 18", "Updated people/a cards: null => [{}]"]);
}

#[tokio::test]
async fn a_built_change_set_equals_that_of_the_same_transaction() {
    let (db, heard, filter) = (MemoryDatabase::new(), Heard::default(), ChangeFilter::new().redact("pin"));
    let people = store(&db, "people", &[&Listener::change_sets(heard.clone()).filter(filter.clone())]);
    let [one, two] = [1, 2].map(|number| json!({"age": number, "pin": number}));
    for key in ["a", "b"] {
        db.auto_commit().put(&people, key, one.clone()).await.unwrap();
    }
    let mut tx = db.begin();
    tx.set_metadata("actor", "admin");
    people.put(&mut tx, "a", two.clone()).await.unwrap();
    people.remove(&mut tx, "b").await.unwrap();
    people.put(&mut tx, "c", one.clone()).await.unwrap();
    people.put(&mut tx, "c", two.clone()).await.unwrap();
    tx.commit().await.unwrap();

    let built = ChangeSet::builder().metadata("actor", "admin").update("people", "a", &one, &two);
    let built = built.delete("people", "b", &one).create("people", "c", &one).update("people", "c", &one, &two);
    assert_eq!(Some(built.build(&filter).unwrap()), heard.sets.lock().pop());

    let emptied = ChangeSet::builder().create("people", "a", 1).truncate("people").build(&filter).unwrap();
    assert_eq!((emptied.changes().len(), emptied.truncated().collect::<Vec<_>>()), (0, vec!["people"]));
    let not_json = std::collections::BTreeMap::from([((1, 2), 3)]);
    assert_mentions(ChangeSet::builder().create("people", "a", not_json).build(&filter), &["people", "key must be"]);
}
