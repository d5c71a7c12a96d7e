//! Results follow DDL on what they read, and outlive any other.

use std::sync::Arc;

use super::unknown::numbers;
use super::{Asks, Site};
use crate::place::Place;
use crate::streams::{PATIENCE, eventually};

on_each_database!(a_result_follows_its_views_and_columns, other_ddl_and_other_columns_drop_nothing);

async fn a_result_follows_its_views_and_columns<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    place.shell(
        "CREATE VIEW inner_view AS SELECT x FROM a WHERE id = 1; CREATE VIEW outer_view AS SELECT x FROM inner_view",
    );
    site.until_cached("SELECT x FROM outer_view", &["1"]).await;
    place.shell(DB::pick(
        "BEGIN; DROP VIEW inner_view; CREATE VIEW inner_view AS SELECT x FROM b WHERE id = 1; COMMIT",
        "CREATE OR REPLACE VIEW inner_view AS SELECT x FROM b WHERE id = 1",
    ));
    site.until_cached("SELECT x FROM outer_view", &["5"]).await;
    assert!(site.drops("SELECT x FROM outer_view", &[], "UPDATE b SET x = 7").await);

    let all = "SELECT * FROM c WHERE id = 5";
    site.until_cached(all, &["5"]).await;
    place.shell("ALTER TABLE c ADD more bigint DEFAULT 1");
    // A miss before the next look for DDL, with a plan that is out of date.
    site.cache.invalidate_all();
    assert_eq!(*site.get(all, &[]).await, ["5|1"]);
    place.shell("UPDATE c SET more = 2");
    site.until_cached(all, &["5|2"]).await;
    place.shell("ALTER TABLE c DROP more");
    site.until_cached(all, &["5"]).await;
}

async fn other_ddl_and_other_columns_drop_nothing<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    place.shell("CREATE VIEW watched AS SELECT 1 AS n");
    let (numbers, sql) = (numbers(&site).await, "SELECT count(x) FROM a WHERE x > 0");
    let (rows, number) = (site.cached(sql, &[]).await, numbers.get(sql).await.unwrap());
    site.until_cached("SELECT n FROM watched", &["1"]).await;

    site.commit_outside(
        "UPDATE a SET y = 7; CREATE TEMPORARY VIEW passing AS SELECT 1; CREATE VIEW lasting AS SELECT * FROM a",
    )
    .await;
    place.shell(DB::pick("CREATE TABLE more (n)", "CREATE FUNCTION one() RETURNS int LANGUAGE sql AS 'SELECT 1'"));
    // Once this shows, a look for DDL has seen the rest.
    place.shell("DROP VIEW watched");
    eventually(async || DB::cached(&site.cache, "SELECT n FROM watched", &[]).await.is_err()).await;
    site.db.catch_up(PATIENCE).await.unwrap();
    assert!(Arc::ptr_eq(&rows, &site.get(sql, &[]).await) && Arc::ptr_eq(&number, &numbers.get(sql).await.unwrap()));
    assert!(site.drops(sql, &[], "DELETE FROM a").await);
    site.cached(sql, &[]).await;
}
