//! A table or a column may have any name that the triggers use themselves.

use serde_json::Value;

use crate::place::{Engine, Place};
use crate::streams::next_commit;

on_each_database!(a_name_of_the_triggers_own_is_followed);

const NAMES: &str = "new old found k t r v was key value version store codec tags changed fits types slot stamp only_row \
                     excluded input given new_row old_key can_log tg_op expected name rowid";

async fn a_name_of_the_triggers_own_is_followed<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    let columns: String = NAMES.split(' ').map(|name| format!(", \"{name}\" bigint DEFAULT 0")).collect();
    for table in ["new", "old", "found", "t", "r", "excluded", "input", "l", "e"] {
        place.shell(&format!(
            "CREATE TABLE \"{table}\" (id bigint PRIMARY KEY, u bigint UNIQUE{columns});
             INSERT INTO \"{table}\" (id, u) VALUES (1, 1), (2, 2)"
        ));
        let store = db.adopt::<i64, Value>(&format!("\"{table}\"")).record_old_values().open().await.unwrap();
        let mut events = store.subscribe();
        let sets: Vec<String> = NAMES.split(' ').map(|name| format!("\"{name}\" = 7")).collect();
        place.shell(&format!("UPDATE \"{table}\" SET {} WHERE id = 2", sets.join(", ")));
        let [(2, Some(row))] = &next_commit(&mut events).await[..] else { panic!("{table}") };
        assert!(NAMES.split(' ').all(|name| row[name] == 7), "{row}");
        store.invalidate_all();
        assert_eq!(store.get(&2).await.unwrap().as_deref(), Some(row));

        let displace = format!("REPLACE INTO \"{table}\" (id, u) VALUES (3, 2)");
        place.shell(&DB::pick(displace, format!("UPDATE \"{table}\" SET id = 3 WHERE id = 2")));
        let keys = next_commit(&mut events).await.into_iter().map(|(key, row)| (key, row.is_some()));
        assert_eq!(Vec::from_iter(keys), [(2, false), (3, true)], "{table}");
    }
}

#[cfg(feature = "postgres")]
#[tokio::test(flavor = "multi_thread")]
async fn a_collations_name_may_hold_the_word_collate() {
    let place = flowstore::sqlx::Postgres::place();
    place.shell(
        r#"CREATE COLLATION "a COLLATE b" (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
           CREATE TABLE t (name text COLLATE "a COLLATE b" UNIQUE)"#,
    );
    place.connect().await.track(["t"]).await.unwrap();
    place.shell("INSERT INTO t VALUES ('a'); DELETE FROM t; INSERT INTO t VALUES ('A')");
    assert_eq!(place.shell("SELECT count(tags), count(DISTINCT tags) FROM flowstore_log"), "3|1");
}
