use std::sync::Arc;                                                                 // new

use axum::extract::{Path, State};
use axum::{Json, Router, http::StatusCode, routing::get};
use flowstore::sql::{Mode, QueryCache};                                             // new
use flowstore::{Database, tower::ReadYourWrites};                                   // new
use sqlx::{PgPool, Postgres};

#[derive(Clone)]
struct App {
    pool: PgPool,
    cache: QueryCache<Postgres>,                                                    // new
}

#[derive(serde::Serialize, sqlx::FromRow)]
struct Comment {
    author: String,
    body: String,
}

const COMMENTS: &str = "SELECT u.name AS author, c.body FROM comments c JOIN users u ON u.id = c.user_id
                        WHERE c.post_id = $1 ORDER BY c.id";

// It gave `Json<Vec<Comment>>`.
async fn comments(State(app): State<App>, Path(post): Path<i64>) -> Result<Json<Arc<[Comment]>>, StatusCode> {
    let query = sqlx::query_as(COMMENTS).bind(post);
    let rows = app.cache.fetch_all(query).await;                                    // was query.fetch_all(&app.pool)
    rows.map(Json).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}

async fn add_comment(State(app): State<App>, Path(post): Path<i64>, body: String) -> StatusCode {
    let insert = sqlx::query("INSERT INTO comments (post_id, user_id, body) VALUES ($1, 1, $2)");
    let inserted = insert.bind(post).bind(body).execute(&app.pool).await;
    inserted.map_or(StatusCode::INTERNAL_SERVER_ERROR, |_| StatusCode::CREATED)
}

async fn service(pool: PgPool) -> flowstore::Result<(Router, QueryCache<Postgres>)> {
    let db = Database::new(pool.clone()).await?;                                    // new
    db.track(["users", "comments"]).await?;                                         // new
    let cache = db.query_cache().mode(Mode::Shadow).open().await?;                  // new
    let router = Router::new()
        .route("/posts/{post}/comments", get(comments).post(add_comment))
        .layer(ReadYourWrites::new(&db))                                            // new
        .with_state(App { pool, cache: cache.clone() });                            // changed
    Ok((router, cache))
}
