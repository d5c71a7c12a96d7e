//! The forum's HTTP routes, which answer in JSON.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use flowstore::sqlx;
use futures::StreamExt;
use serde::Deserialize;

use super::queries::Forum;

pub fn routes(forum: Forum) -> Router {
    Router::new()
        .route("/", get(front_page))
        .route("/posts/{slug}", get(show_post))
        .route("/posts/{slug}/thread", get(live_thread))
        .route("/users/{id}", get(profile))
        .route("/comments", post(comment))
        .route("/likes", post(like))
        .route("/health", get(async |State(forum): State<Forum>| Json(forum.db.status())))
        .route("/statements", get(async |State(forum): State<Forum>| Json(forum.cache.statements())))
        .with_state(forum)
}

enum Refusal {
    NotFound,
    Failed(flowstore::Error),
}

impl From<flowstore::Error> for Refusal {
    fn from(error: flowstore::Error) -> Self {
        Self::Failed(error)
    }
}

impl From<sqlx::Error> for Refusal {
    fn from(error: sqlx::Error) -> Self {
        if matches!(error, sqlx::Error::RowNotFound) { Self::NotFound } else { Self::Failed(error.into()) }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self::Failed(error) = self else {
            return (StatusCode::NOT_FOUND, "There is no such page.").into_response();
        };
        match error.downcast_ref().and_then(sqlx::Error::as_database_error) {
            Some(refusal) if refusal.is_foreign_key_violation() => {
                (StatusCode::UNPROCESSABLE_ENTITY, "There is no such post or user.").into_response()
            }
            _ => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()).into_response(),
        }
    }
}

async fn front_page(State(forum): State<Forum>) -> Result<impl IntoResponse, Refusal> {
    Ok(Json(forum.front_page().await?))
}

async fn show_post(State(forum): State<Forum>, Path(slug): Path<String>) -> Result<impl IntoResponse, Refusal> {
    Ok(Json(forum.post(&slug).await?))
}

async fn profile(State(forum): State<Forum>, Path(id): Path<i64>) -> Result<impl IntoResponse, Refusal> {
    Ok(Json(forum.profile(id).await?))
}

async fn live_thread(State(forum): State<Forum>, Path(slug): Path<String>) -> Result<impl IntoResponse, Refusal> {
    let post = forum.post(&slug).await?;
    let events = forum.threads.watch(&post.id).map(|thread| match thread {
        Ok(replies) => Event::default().json_data(replies),
        Err(error) => Event::default().event("failure").json_data(error.to_string()),
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::default()))
}

#[derive(Deserialize)]
struct Comment {
    post_id: i64,
    author_id: i64,
    body: String,
}

#[derive(Deserialize)]
struct Like {
    post_id: i64,
    user_id: i64,
}

/// A write on the pool. The caches hear of it from the log, and `catch_up` waits for that.
async fn comment(State(forum): State<Forum>, Json(comment): Json<Comment>) -> Result<StatusCode, Refusal> {
    let insert = sqlx::query("INSERT INTO comments (post_id, author_id, body) VALUES ($1, $2, $3)");
    insert.bind(comment.post_id).bind(comment.author_id).bind(comment.body).execute(forum.db.pool()).await?;
    forum.db.catch_up(std::time::Duration::from_secs(5)).await?;
    Ok(StatusCode::CREATED)
}

/// A write in a transaction of flowstore's. The caches have it once `commit` returns.
async fn like(State(forum): State<Forum>, Json(like): Json<Like>) -> Result<StatusCode, Refusal> {
    let mut tx = forum.db.begin().await?;
    let insert = sqlx::query("INSERT OR IGNORE INTO likes VALUES ($1, $2)").bind(like.post_id).bind(like.user_id);
    insert.execute(tx.connection()).await?;
    tx.commit().await?;
    Ok(StatusCode::CREATED)
}
