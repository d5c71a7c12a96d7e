//! A live page over an adopted table. Run two, on ports 3000 and 3001, and they stay in step; so
//! they do after an UPDATE from the database's shell.
//!
//! `PORT` picks the port, and `DATABASE_URL` the database (PostgreSQL needs `--features postgres`).

use std::error::Error;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Html;
use axum::response::sse::{Event, Sse};
use axum::routing::{get, post};
use axum::{Json, Router};
use flowstore::sql::{AdoptedStore, Dialect};
use flowstore::sqlx::{self, Executor};
use flowstore::{Database, ViewEvent};
use futures::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(PartialEq, Serialize, Deserialize)]
struct Item {
    name: String,
    quantity: i32,
}

type Service<DB> = (Database<DB>, AdoptedStore<String, Item, DB>);
type Refusal = (StatusCode, String);

/// Adds to an item's quantity, and removes the item when none is left.
async fn adjust<DB: Dialect>(State((db, items)): State<Service<DB>>, Json(change): Json<Item>) -> Result<(), Refusal> {
    let refuse = |why: &str| (StatusCode::UNPROCESSABLE_ENTITY, why.to_owned());
    let failed = |error: flowstore::Error| (StatusCode::SERVICE_UNAVAILABLE, error.to_string());
    let name = change.name.trim();
    if !(1..=100).contains(&name.chars().count()) || name.contains('\0') {
        return Err(refuse("A name has 1 to 100 characters."));
    }
    let mut tx = db.begin().await.map_err(failed)?;
    let held = items.get_for_update(&mut tx, name).await.map_err(failed)?.map_or(0, |item| item.value().quantity);
    let written = match held.checked_add(change.quantity) {
        None => return Err(refuse("That is too many.")),
        Some(..0) => return Err(refuse(&format!("There are only {held}."))),
        Some(0) => items.remove(&mut tx, name).await,
        Some(quantity) => items.put(&mut tx, name, Item { name: name.into(), quantity }).await,
    };
    written.map_err(failed)?;
    tx.commit().await.map(drop).map_err(failed)
}

/// The view, and the store's stats each second. A browser that reconnects gets a new snapshot.
async fn events<DB: Dialect>(
    State((_, items)): State<Service<DB>>,
) -> Sse<impl Stream<Item = Result<Event, axum::Error>>> {
    let view = items.view(|_, item| item.quantity > 0).map(|event| match event {
        Ok(ViewEvent::Delta(delta)) => json!(delta),
        Ok(ViewEvent::Reset) => json!({"type": "reset"}),
        Ok(ViewEvent::Ready) => json!({"type": "ready"}),
        Ok(_) => json!({}),
        Err(error) => json!({"type": "error", "message": error.to_string()}),
    });
    let stats = stream::unfold((items, tokio::time::interval(Duration::from_secs(1))), async |(items, mut ticks)| {
        ticks.tick().await;
        let stats =
            json!({"type": "stats", "health": format!("{:?}", items.status().health()), "stats": items.stats()});
        Some((stats, (items, ticks)))
    });
    Sse::new(
        stream::select(view, stats).map(|message| Event::default().retry(Duration::from_secs(1)).json_data(message)),
    )
}

async fn serve<DB: Dialect>(url: &str) -> Result<(), Box<dyn Error>>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    let db = Database::<DB>::connect(url).await?;
    db.pool().execute("CREATE TABLE IF NOT EXISTS items (name text PRIMARY KEY, quantity integer NOT NULL)").await?;
    let items = db.adopt::<String, Item>("items").verify_every(Duration::from_secs(10), 100).open().await?;
    items.warm().await?;

    let routes = Router::new()
        .route("/", get(Html(include_str!("page.html"))))
        .route("/events", get(events::<DB>))
        .route("/items", post(adjust::<DB>));
    let port = std::env::var("PORT").map_or(Ok(3000), |port| port.parse::<u16>())?;
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    println!("http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, routes.with_state((db, items))).await?)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    match std::env::var("DATABASE_URL").unwrap_or_else(|_| "sqlite:dashboard.db".into()) {
        #[cfg(feature = "postgres")]
        url if url.starts_with("postgres") => serve::<sqlx::Postgres>(&url).await,
        url => serve::<sqlx::Sqlite>(&url).await,
    }
}
