//! Takes the service of `docs/start.md` through that page's steps.

use axum::body::{Body, to_bytes};
use axum::http::Request;
use tower::ServiceExt;

use crate::servers::Server;

include!("walk_through_service.rs");

const PAGE: &str = include_str!("../../docs/start.md");

async fn send(router: &Router, request: axum::http::request::Builder, body: &'static str) -> String {
    let response = router.clone().oneshot(request.body(Body::from(body)).unwrap()).await.unwrap();
    String::from_utf8(to_bytes(response.into_body(), 1000).await.unwrap().into()).unwrap()
}

#[tokio::test]
async fn the_walk_through_goes_from_shadow_to_on() {
    assert!(PAGE.contains(include_str!("walk_through_service.rs")));
    let server = Server::postgres(false);
    let pool = PgPool::connect(&server.postgres_url("postgres")).await.unwrap();
    let schema = "CREATE TABLE users (id bigint PRIMARY KEY, name text NOT NULL, email text); INSERT INTO users VALUES (1, 'alice');
                  CREATE TABLE comments (id bigserial PRIMARY KEY, post_id bigint, user_id bigint REFERENCES users, body text)";
    sqlx::raw_sql(schema).execute(&pool).await.unwrap();
    let (router, cache) = service(pool).await.unwrap();
    let read = async || send(&router, Request::get("/posts/1/comments"), "").await;

    assert_eq!([read().await, read().await], ["[]", "[]"]);
    let shadow = &cache.statements()[0];
    assert_eq!((shadow.hits, shadow.misses, shadow.mismatches), (1, 1, 0));
    let explained = cache.explain(sqlx::query(COMMENTS).bind(1_i64)).await.unwrap().to_string();
    assert!(PAGE.contains(&format!("```text\n{explained}\n```")), "{explained}");

    cache.set_mode(Mode::On);
    read().await;
    send(&router, Request::post("/posts/2/comments"), "elsewhere").await;
    let hits = cache.statements()[0].hits;
    assert_eq!((read().await.as_str(), cache.statements()[0].hits), ("[]", hits + 1));
    send(&router, Request::post("/posts/1/comments"), "hello").await;
    assert_eq!(read().await, r#"[{"author":"alice","body":"hello"}]"#);
}
