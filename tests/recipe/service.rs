use axum::body::{Body, to_bytes};
use axum::{Router, http::Request, routing::get};
use flowstore::{Database, tower::ReadYourWrites};
use sqlx::PgPool;
use tower::ServiceExt;

/// The service, as its `main` builds it.
async fn app(pool: PgPool) -> flowstore::Result<Router> {
    let db = Database::new(pool.clone()).await?;
    db.track(["visits"]).await?;
    let cache = db.query_cache().open().await?;
    let count = || sqlx::query_scalar::<_, i64>("SELECT count(*) FROM visits");
    let read = async move || cache.fetch_one(count()).await.unwrap().to_string();
    let write = async move || _ = sqlx::query("INSERT INTO visits DEFAULT VALUES").execute(&pool).await.unwrap();
    Ok(Router::new().route("/visits", get(read).post(write)).layer(ReadYourWrites::new(&db)))
}

#[sqlx::test]
#[ignore = "it needs a server, which `the_manuals_recipe_passes_and_leaves_no_database` starts"]
async fn a_visit_is_counted(pool: PgPool) -> Result<(), Box<dyn std::error::Error>> {
    sqlx::query("CREATE TABLE visits (at timestamptz DEFAULT now())").execute(&pool).await?; // Or ./migrations.
    let app = app(pool).await?;
    for expected in ["0", "1"] {
        let page = app.clone().oneshot(Request::get("/visits").body(Body::empty())?).await?;
        assert_eq!(to_bytes(page.into_body(), 100).await?, expected);
        app.clone().oneshot(Request::post("/visits").body(Body::empty())?).await?;
    }
    Ok(())
}
