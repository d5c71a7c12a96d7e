//! flowstore's own transactions and settings leave PostgreSQL's other clients alone.

use std::time::Duration;

use flowstore::Database;
use flowstore::sql::DatabaseOptions;
use flowstore::sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use flowstore::sqlx::{self, Postgres};
use futures::StreamExt;
use futures::future::{BoxFuture, join_all};

use crate::place::{Engine, Place, put, shared_postgres, sql};
use crate::plain_sql::PlainSql;
use crate::postgres::through;
use crate::postgres_tables::until_waiting;
use crate::servers::Server;
use crate::snapshots::{Item, Items};
use crate::streams::{PATIENCE, eventually};

async fn two_tables(place: &Place<Postgres>) -> (Database<Postgres>, [Items<Postgres>; 2]) {
    place.shell(
        "CREATE TABLE a (id bigint PRIMARY KEY, n bigint); INSERT INTO a VALUES (1, 1);
         CREATE TABLE b (id bigint PRIMARY KEY, n bigint); INSERT INTO b VALUES (1, 2)",
    );
    // The server ends whichever side of a deadlock looks for it first. Only the migration is to look.
    let url = format!("{}&options=-c%20deadlock_timeout=1h", place.url);
    let db = Database::connect(&url).await.unwrap();
    let open = async |table| db.adopt::<i64, Item>(table).open().await.unwrap();
    let stores = [open("a").await, open("b").await];
    (db, stores)
}

/// Alters `b`, and once `reader` waits for that, alters `a`.
async fn migrate_under<T>(place: &Place<Postgres>, reader: impl Future<Output = T>) -> T {
    migrate_from(place, "ALTER TABLE b ADD x int", reader).await
}

/// The same with another `first` step.
async fn migrate_from<T>(place: &Place<Postgres>, first: &str, reader: impl Future<Output = T>) -> T {
    let owner = place.connect().await;
    let mut migration = owner.pool().begin().await.unwrap();
    Postgres::run(&mut migration, &format!("SET LOCAL deadlock_timeout = '5s'; {first}")).await.unwrap();
    let rest = async {
        until_waiting(&owner, 1).await;
        Postgres::run(&mut migration, "ALTER TABLE a ADD x int").await.unwrap();
        migration.commit().await.unwrap();
    };
    tokio::join!(reader, rest).0
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mirrors_load_gives_way_to_a_migration_of_two_tables() {
    let place = Postgres::place();
    let (db, [a, b]) = two_tables(&place).await;
    let mut builder = db.mirror();
    let tables = [builder.table(&a), builder.table(&b)];
    let mirror = migrate_under(&place, builder.open()).await.unwrap();
    eventually(async || {
        mirror.snapshot().is_ok_and(|now| tables.map(|table| now.get(&table, &1).unwrap().n) == [1, 2])
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_gives_way_to_a_migration_of_two_tables() {
    let place = Postgres::place();
    let (db, _stores) = two_tables(&place).await;
    let sum = db.derive("sum", |cx, (): ()| async move {
        Ok(Postgres::number(&cx, "SELECT n FROM a").await? + Postgres::number(&cx, "SELECT n FROM b").await?)
    });
    let sum = sum.load_timeout(PATIENCE).open().await.unwrap();
    assert_eq!(*migrate_under(&place, sum.get(&())).await.unwrap(), 3);
}

/// The queries name `b` first, so with no cache they would wait with no lock held. Their joins are followed from `a`.
#[tokio::test(flavor = "multi_thread")]
async fn a_miss_deadlocks_no_migration_that_its_bare_query_would_not() {
    // No side query's answer fits in a float, so the second is sent apart from its side query.
    let carried = "SELECT b.n::float8, b.id FROM b JOIN a ON b.id = a.n WHERE a.id = $1";
    let apart = "SELECT b.n::float8 FROM b JOIN a ON b.id = a.n WHERE a.id = $1";
    for (text, is_prepared) in [(carried, true), (carried, false), (apart, true)] {
        println!("{text}, prepared: {is_prepared}");
        let place = Postgres::place();
        let (db, _stores) = two_tables(&place).await;
        let cache = db.query_cache().open().await.unwrap();
        let query = |id: i64| sqlx::query_scalar::<_, f64>(text).bind(id).persistent(is_prepared);
        for id in 2..30 {
            cache.fetch_all(query(id)).await.unwrap();
        }
        assert!(cache.stats().entries > 0);
        assert_eq!(*migrate_under(&place, cache.fetch_all(query(1))).await.unwrap(), [2.0]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn explaining_a_query_deadlocks_no_migration() {
    let place = Postgres::place();
    let (db, _stores) = two_tables(&place).await;
    let cache = db.query_cache().open().await.unwrap();
    let text = "SELECT next.n FROM b JOIN a ON b.id = a.n JOIN b next ON next.id = b.n WHERE a.id = 1";
    let query = || sqlx::query_scalar::<_, i64>(text);
    cache.explain(query()).await.unwrap();
    // It may give up before the migration has seen it wait.
    let explain = async {
        let migrated = "SELECT count(*) FROM pg_attribute WHERE attrelid = 'a'::regclass AND attname = 'x'";
        while sql(&db, migrated).await == [[0]] {
            assert!(cache.explain(query()).await.err().is_none_or(|error| error.is_retryable()));
        }
    };
    migrate_under(&place, explain).await;
    cache.explain(query()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_miss_waits_for_a_locked_view_as_its_bare_query_would() {
    let place = Postgres::place();
    let (db, _stores) = two_tables(&place).await;
    place.shell("CREATE VIEW v AS SELECT a.id, b.n FROM b JOIN a ON b.id = a.n");
    let cache = db.query_cache().open().await.unwrap();
    let query = |id: i64| sqlx::query_scalar::<_, f64>("SELECT n::float8 FROM v WHERE id = $1").bind(id);
    for id in 2..30 {
        cache.fetch_all(query(id)).await.unwrap();
    }
    let read = migrate_from(&place, "ALTER VIEW v ALTER n SET DEFAULT 0", cache.fetch_all(query(1))).await;
    assert_eq!(*read.unwrap(), [2.0]);
}

/// Returns once another session waits for a lock. It loops in the server, since flowstore's DDL soon gives up.
const UNTIL_ONE_WAITS: &str = "DO $$ BEGIN
    WHILE NOT EXISTS (SELECT FROM pg_locks WHERE NOT granted
                      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())) LOOP
        PERFORM pg_sleep(0.001);
    END LOOP; END $$";

#[tokio::test(flavor = "multi_thread")]
async fn making_triggers_gives_way_to_a_migration_that_has_written() {
    let place = Postgres::place();
    place.shell("CREATE TABLE a (id bigint PRIMARY KEY, n bigint)");
    let (db, owner) = (place.connect().await, place.connect().await);
    let migrate = async |column: &str, install: BoxFuture<'_, flowstore::Result<()>>| {
        let mut migration = owner.pool().begin().await.unwrap();
        Postgres::run(&mut migration, "SET LOCAL statement_timeout = '2min'; UPDATE a SET n = 1").await.unwrap();
        let rest = async {
            Postgres::run(&mut migration, &format!("{UNTIL_ONE_WAITS}; ALTER TABLE a ADD {column} int")).await.unwrap();
            migration.commit().await.unwrap();
        };
        tokio::join!(install, rest).0.unwrap();
    };
    migrate("x", Box::pin(db.track(["a"]))).await;
    migrate("y", Box::pin(async { db.adopt::<i64, Item>("a").open().await.map(drop) })).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repair_leaves_alone_triggers_that_were_disabled_while_it_waited() {
    let place = Postgres::place();
    two_tables(&place).await.0.shutdown().await;
    let (db, owner) = (place.connect().await, place.connect().await);
    place.shell("ALTER TABLE a DISABLE TRIGGER USER; ALTER TABLE a ENABLE TRIGGER USER");
    let mut load = owner.pool().begin().await.unwrap();
    Postgres::run(&mut load, "SET LOCAL statement_timeout = '2min'; ALTER TABLE a DISABLE TRIGGER USER").await.unwrap();
    // The lock on its function stops a repair after it has inspected the table.
    let function = place.shell("SELECT DISTINCT tgfoid::regprocedure FROM pg_trigger WHERE tgrelid = 'a'::regclass");
    Postgres::run(&mut load, &format!("COMMENT ON FUNCTION {function} IS NULL")).await.unwrap();
    // Its looks for DDL start the repair.
    let _reader = tokio::spawn(db.changes().open().await.unwrap().count());
    Postgres::run(&mut load, UNTIL_ONE_WAITS).await.unwrap();
    load.commit().await.unwrap();
    // It takes the lock for upkeep, and so comes after the repair.
    owner.prune(Duration::from_secs(3600)).await.unwrap();
    assert_eq!(place.shell("SELECT DISTINCT tgenabled FROM pg_trigger WHERE tgrelid = 'a'::regclass"), "D");
}

#[tokio::test(flavor = "multi_thread")]
async fn runs_that_wait_for_a_locked_table_hold_up_no_other() {
    let place = Postgres::place();
    let (db, _stores) = two_tables(&place).await;
    let open = async |table: &'static str| {
        let read = move |cx, _: u8| async move { Ok(Postgres::number(&cx, &format!("SELECT n FROM {table}")).await?) };
        db.derive(table, read).load_timeout(2 * PATIENCE).open().await.unwrap()
    };
    let (of_a, of_b, owner) = (open("a").await, open("b").await, place.connect().await);
    let (of_b_too, unplanned) = (open("b").await, open("b").await);
    // The third meets the lock as it plans its query, and the others as they run theirs.
    tokio::try_join!(of_b.get(&9), of_b_too.get(&9)).unwrap();
    let mut lock = owner.pool().begin().await.unwrap();
    Postgres::run(&mut lock, "LOCK TABLE b").await.unwrap();
    let meanwhile = async {
        let waiting = "SELECT count(*) FROM pg_locks WHERE relation = 'b'::regclass AND NOT granted";
        eventually(async || sql(&owner, waiting).await[0][0] >= 5).await;
        assert_eq!(*tokio::time::timeout(PATIENCE, of_a.get(&0)).await.unwrap().unwrap(), 1);
        lock.rollback().await.unwrap();
    };
    let reads =
        [&of_b, &of_b_too, &unplanned].into_iter().flat_map(|of_b| [0, 1, 2, 3].iter().map(|key| of_b.get(key)));
    assert!(tokio::join!(join_all(reads), meanwhile).0.into_iter().all(|read| *read.unwrap() == 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn no_timeout_is_left_on_a_poolers_session() {
    let (place, pooler) = (Postgres::place(), Server::pgbouncer_with(shared_postgres().port, 1));
    let pooled = through(&place, pooler.port);
    let options = pooled.url.parse::<PgConnectOptions>().unwrap().extra_float_digits(None);
    // Without `transaction_pooler`, each new client finds its statements' names taken unless it clears them.
    let pool = PgPoolOptions::new()
        .after_connect(|connection, _| Box::pin(async { Postgres::run(connection, "DEALLOCATE ALL").await.map(drop) }));
    let db = Database::new(pool.max_connections(1).connect_lazy_with(options)).await.unwrap();
    drop(db.changes().open().await.unwrap());
    assert_eq!(pooled.shell("SELECT current_setting('statement_timeout'), current_setting('lock_timeout')"), "0|0");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_roles_transaction_timeout_does_not_end_maintenance() {
    let place = Postgres::place();
    if place.is_postgres_before(17) {
        // It has no such setting.
        return;
    }
    let (db, numbers) = place.numbers().await;
    put(&db, &numbers, "a", 1).await;
    place.shell(
        "CREATE FUNCTION slowly() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(2); RETURN NEW; END';
         CREATE TRIGGER slowly BEFORE INSERT ON flowstore_marks FOR EACH ROW EXECUTE FUNCTION slowly()",
    );
    let url = format!("{}&options=-c%20transaction_timeout=1s", place.url);
    let hasty = Database::<Postgres>::connect_with(&url, DatabaseOptions::new().retention(None)).await.unwrap();
    assert_eq!(hasty.prune(Duration::ZERO).await.unwrap().log_rows, 1);
}
