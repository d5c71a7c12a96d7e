//! Logical replication, which copies no sequence.

use std::time::Duration;

use flowstore::sql::DatabaseOptions;
use flowstore::sqlx::Postgres;
use flowstore::{Database, Version};

use super::rights::service;
use super::{ITEMS, item, items};
use crate::log::stopped;
use crate::place::{Engine, Numbers, Place, get, put, with_numbers};
use crate::plain_sql::PlainSql;
use crate::postgres::on;
use crate::servers::Server;
use crate::streams::{assert_mentions, eventually};

/// What a move leaves, without the cost of one.
const MOVED: &str = "ALTER SEQUENCE flowstore_version RESTART; UPDATE flowstore_meta SET origin = 'elsewhere'";

async fn version(numbers: &Numbers<Postgres>) -> Version {
    numbers.get_versioned("a").await.unwrap().unwrap().version()
}

/// Puts 1 to 50, and gives the last version.
async fn fifty(db: &Database<Postgres>, numbers: &Numbers<Postgres>) -> Version {
    for value in 1..=50 {
        put(db, numbers, "a", value).await;
    }
    version(numbers).await
}

/// One process has 50 in its cache when another puts 51.
async fn assert_51_follows(place: &Place<Postgres>, last: Version) {
    let ((db, writer), (_, reader)) = (place.numbers().await, place.numbers().await);
    assert_eq!(get(&reader, "a").await, Some(50));
    let written = writer.version_in(&put(&db, &writer, "a", 51).await, "a").unwrap();
    assert!(written > last, "{written} came after {last}");
    eventually(async || get(&reader, "a").await == Some(51)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_manuals_steps_keep_a_subscriber_going_and_it_can_take_over() {
    let (source, target) = (Server::postgres_with(&["wal_level=logical"]), Server::postgres(false));
    let (source, target) = (on(&source), on(&target));
    source.shell(&format!("{ITEMS}; CREATE PUBLICATION everything FOR ALL TABLES"));
    target.shell(ITEMS);
    target.shell(&format!("CREATE SUBSCRIPTION copy CONNECTION '{}' PUBLICATION everything", source.url));

    let manual = include_str!("../../../docs/setup.md");
    let steps = manual.split("## Logical replication").nth(1).expect("the manual has no such section");
    let mut statements = steps.split("```sql").skip(1).map(|block| block.split("```").next().unwrap());
    let (empty, refresh) = (statements.next().unwrap(), statements.next().unwrap());
    assert_mentions(Database::<Postgres>::connect(&source.url).await, &["everything", "DELETE FROM flowstore_meta"]);
    target.shell(Database::<Postgres>::setup_sql());
    target.shell(empty);
    source.shell(Database::<Postgres>::setup_sql());
    // Further than one step of drawing goes.
    source.shell("SELECT setval('flowstore_version', 120000)");
    let (db, numbers) = source.numbers().await;
    put(&db, &numbers, "before", 1).await;
    target.shell(&refresh.replace("name", "copy"));
    let last = fifty(&db, &numbers).await;
    // The tables are copied apart, and the last write brings them into step.
    eventually(async || {
        source.shell("UPDATE flowstore_meta SET era = era");
        target.shell("SELECT count(*) FROM pg_subscription_rel WHERE srsubstate <> 'r'") == "0"
    })
    .await;
    eventually(async || target.shell("SELECT count(*) FROM flowstore_log") == "51").await;

    target.shell("DROP SUBSCRIPTION copy");
    assert_51_follows(&service(&target, "SELECT").1, last).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn versions_go_on_after_a_move() {
    let far = "SELECT setval('flowstore_version', 1e15::bigint)";
    // In the last, the copy has a `flowstore_meta` of its own.
    for (before, pruned, moved) in
        [(far, false, MOVED), ("", true, MOVED), ("", false, MOVED.split(';').next().unwrap())]
    {
        let place = Postgres::place();
        let (db, numbers) = with_numbers(place.connect_with(stopped()).await).await;
        place.shell(before);
        let mut last = fifty(&db, &numbers).await;
        if pruned {
            last = numbers.version_in(&db.auto_commit().remove(&numbers, "gone").await.unwrap(), "gone").unwrap();
            db.prune(Duration::ZERO).await.unwrap();
        }
        db.pool().close().await;
        drop((db, numbers));
        place.shell(moved);
        assert_51_follows(&place, last).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn versions_go_on_after_a_move_with_no_change_log() {
    let place = Postgres::place();
    let open = async || with_numbers(place.connect_with(DatabaseOptions::new().change_log(false)).await).await;
    let (db, numbers) = open().await;
    let last = fifty(&db, &numbers).await;
    place.shell(MOVED);
    let (db, numbers) = open().await;
    assert!(numbers.version_in(&put(&db, &numbers, "a", 51).await, "a").unwrap() > last);
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_that_come_before_anyone_has_noticed_a_move_are_not_lost() {
    let place = Postgres::place();
    drop(items(&place).await);
    let (db, numbers) = with_numbers(place.connect_with(stopped()).await).await;
    let adopted = db.adopt("items").open().await.unwrap();
    let last = fifty(&db, &numbers).await;
    db.auto_commit().put(&adopted, &1, item("tea", 50)).await.unwrap();
    let seen = adopted.get_versioned(&1).await.unwrap().unwrap().version();
    db.prune(Duration::ZERO).await.unwrap();

    // One transaction, so that no reader can come between. It ends only once the sequence has been raised.
    let mut early = db.begin().await.unwrap();
    Postgres::run(early.connection(), "SELECT setval('flowstore_version', 1)").await.unwrap();
    numbers.put(&mut early, "a", 51).await.unwrap();
    adopted.put(&mut early, &1, item("tea", 51)).await.unwrap();
    place.shell("UPDATE flowstore_meta SET origin = 'elsewhere'");
    let other = place.connect().await;
    let commit = async {
        let drawn = || place.shell("SELECT last_value FROM flowstore_version").parse::<i64>().unwrap();
        eventually(async || drawn() >= seen.get()).await;
        early.commit().await.unwrap();
    };
    let ((other, numbers), ()) = tokio::join!(with_numbers(other), commit);

    assert_eq!(get(&numbers, "a").await, Some(51));
    assert!(version(&numbers).await > last);
    let adopted = other.adopt("items").open().await.unwrap();
    let stale = adopted.put_if(&mut other.begin().await.unwrap(), &1, Some(seen), item("tea", 0)).await;
    assert!(stale.unwrap_err().is_conflict());
    eventually(async || adopted.get_versioned(&1).await.unwrap().unwrap().version() > seen).await;
}
