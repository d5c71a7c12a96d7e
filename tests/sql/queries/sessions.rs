//! A result that depends on who asks is never another caller's.

use flowstore::sqlx::postgres::PgPoolOptions;
use flowstore::sqlx::{self, Executor, PgPool, Postgres};
use flowstore::{Database, Health};
use futures::future::join_all;
use parking_lot::Mutex;

use super::Argument::Int;
use super::unknown::numbers;
use super::{Asks, Site};
use crate::place::{Engine, Place};
use crate::streams::eventually;
use crate::tenants::new_role;

/// What each connection runs as it is lent.
type Setting = std::sync::Arc<Mutex<String>>;

async fn tenants_pool(place: &Place<Postgres>, setting: &Setting) -> PgPool {
    let [first, later] = [setting.clone(), setting.clone()];
    let script = |setting: &Setting| sqlx::raw_sql(sqlx::AssertSqlSafe(setting.lock().clone()));
    let options = PgPoolOptions::new()
        .after_connect(move |connection, _| {
            let script = script(&first);
            Box::pin(async { connection.execute(script).await.map(drop) })
        })
        .before_acquire(move |connection, _| {
            let script = script(&later);
            Box::pin(async { connection.execute(script).await.map(|_| true) })
        });
    options.connect(&place.url).await.unwrap()
}

/// A role that has all rights on all that there is, and owns none of it.
fn service_role(place: &Place<Postgres>) -> (String, Place<Postgres>) {
    let (role, theirs) = new_role(place);
    place.shell(&format!(
        "GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}; GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO {role}"
    ));
    (role, theirs)
}

#[tokio::test(flavor = "multi_thread")]
async fn under_row_security_each_tenant_gets_its_own_sum() {
    for is_added_later in [false, true] {
        let (place, setting) = (Postgres::place(), Setting::new("SET app.tenant = 1".to_owned().into()));
        Site::create(&place).await.db.shutdown().await;
        let policy = "ALTER TABLE a ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON a USING (id = current_setting('app.tenant')::int)";
        place.shell(if is_added_later { "SELECT" } else { policy });
        let db = Database::new(tenants_pool(&service_role(&place).1, &setting).await).await.unwrap();
        let site = Site { cache: db.query_cache().open().await.unwrap(), db };
        let (numbers, sql) = (numbers(&site).await, "SELECT sum(x)::bigint FROM a");
        if is_added_later {
            site.until_cached(sql, &["6"]).await;
            assert_eq!(*numbers.get(sql).await.unwrap(), 6);
            place.shell(policy);
            // Their plans are still of the time before the policy.
            site.cache.invalidate_all();
            numbers.invalidate_all();
        }
        let aged = site.cache.max_age(std::time::Duration::from_secs(3600));
        for tenant in [2, 3, 2] {
            *setting.lock() = format!("SET app.tenant = {tenant}");
            assert_eq!(Postgres::cached(&aged, sql, &[]).await.unwrap()[0], tenant.to_string());
            assert_eq!(*numbers.get(sql).await.unwrap(), tenant);
        }
        assert!(site.reason(sql).contains("row security"));
        let loads = site.cache.stats().loads;
        join_all((0..5).map(|_| site.get(sql, &[]))).await;
        assert_eq!(site.cache.stats().loads, loads + 5, "callers shared a load");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_miss_that_finds_another_session_stops_the_cache() {
    for (other, expected) in
        [("SET search_path = other, public", 20), ("SET ROLE pg_read_all_data", 2), ("SET timezone = 'Asia/Tokyo'", 2)]
    {
        let (place, setting) = (Postgres::place(), Setting::new("SELECT".to_owned().into()));
        if other.contains("ROLE") && place.is_postgres_before(14) {
            continue;
        }
        Site::create(&place).await.db.shutdown().await;
        place.shell("CREATE SCHEMA other; CREATE TABLE other.a AS SELECT id, x * 10 AS x FROM a");
        let site = Site::open(Database::new(tenants_pool(&place, &setting).await).await.unwrap(), &["a"]).await;
        let (numbers, sql) = (numbers(&site).await, "SELECT x FROM a WHERE id = $1");
        site.cached(sql, &[Int(1)]).await;
        numbers.get("SELECT x FROM a WHERE id = 1").await.unwrap();

        *setting.lock() = other.into();
        assert_eq!(site.get(sql, &[Int(2)]).await[0], expected.to_string());
        assert_eq!(*numbers.get("SELECT x FROM a WHERE id = 2").await.unwrap(), expected);
        assert_eq!(site.get(sql, &[Int(1)]).await[0], (expected / 2).to_string());
        for (status, stats) in [(site.cache.status(), site.cache.stats()), (numbers.status(), numbers.stats())] {
            assert_eq!((status.health(), stats.entries), (Health::Uncached, 0));
            assert!(status.last_error().unwrap().to_string().contains("nothing is cached any more"));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_temporary_table_that_takes_a_name_is_not_cached() {
    let place = Postgres::place();
    Site::create(&place).await.db.shutdown().await;
    let pool = PgPoolOptions::new().max_connections(1).connect(&place.url).await.unwrap();
    let (site, sql) = (Site::open(Database::new(pool).await.unwrap(), &["a"]).await, "SELECT x FROM a WHERE id = $1");
    site.cached(sql, &[Int(1)]).await;
    site.db.pool().execute("CREATE TEMPORARY TABLE a AS SELECT id, x * 10 AS x FROM a").await.unwrap();
    assert_eq!(*site.get(sql, &[Int(2)]).await, ["20"]);
    site.db.pool().execute("DROP TABLE pg_temp.a").await.unwrap();
    assert_eq!(*site.get(sql, &[Int(2)]).await, ["2"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_view_may_hide_its_tables_from_the_role() {
    let place = Postgres::place();
    let owner = Site::create(&place).await;
    place.shell("CREATE VIEW pairs AS SELECT b.id, a.y FROM b JOIN a ON a.id = a_id");
    let (role, theirs) = service_role(&place);
    place.shell(&format!("REVOKE ALL ON a, b FROM {role}"));
    let db = theirs.connect().await;
    let site = Site { cache: db.query_cache().open().await.unwrap(), db };
    let (numbers, sql) = (numbers(&site).await, "SELECT y FROM pairs WHERE id = 1");
    for y in [1, 7] {
        owner.commit(&format!("UPDATE a SET y = {y}")).await;
        eventually(async || site.get(sql, &[]).await[0] == y.to_string() && *numbers.get(sql).await.unwrap() == y)
            .await;
    }
    site.until_cached(sql, &["7"]).await;
    owner.commit("UPDATE a SET y = 8").await;
    site.until_cached(sql, &["8"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_role_that_may_read_only_some_columns_can_explain_a_join() {
    let place = Postgres::place();
    let _owner = Site::create(&place).await;
    let (role, theirs) = service_role(&place);
    place.shell(&format!("REVOKE ALL ON a FROM {role}; GRANT SELECT (id, y) ON a TO {role}"));
    let (owners, theirs) = (place.connect().await, theirs.connect().await);
    let explain = async |db: &Database<Postgres>| {
        let query = sqlx::query_scalar::<_, i64>("SELECT y FROM b JOIN a ON a.id = a_id WHERE b.id = 1");
        db.query_cache().open().await.unwrap().explain(query).await.unwrap().to_string()
    };
    assert_eq!(explain(&theirs).await, explain(&owners).await);
}
