//! The page, its stream of events, and its one write.

use std::time::Duration;

use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::Html;
use axum::response::sse::{Event, Sse};
use axum::routing::get;
use axum::{Json, Router};
use flowstore::sql::{AdoptedStore, Dialect};
use flowstore::sqlx::{Encode, Executor, FromRow, IntoArguments, Type};
use flowstore::{Database, ViewEvent};
use futures::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(PartialEq, Serialize, Deserialize)]
struct Item {
    name: String,
    quantity: i32,
}

#[derive(Deserialize)]
pub struct Named {
    pub name: String,
}

type Service<DB> = (Database<DB>, AdoptedStore<String, Item, DB>);
pub type Refusal = (StatusCode, String);

pub fn failed(error: impl ToString) -> Refusal {
    (StatusCode::SERVICE_UNAVAILABLE, error.to_string())
}

pub async fn open<DB: Dialect>(url: &str) -> flowstore::Result<Router>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
    DB::Arguments: IntoArguments<DB>,
    String: Type<DB> + for<'q> Encode<'q, DB>,
    (i32,): for<'r> FromRow<'r, DB::Row>,
    (i64,): for<'r> FromRow<'r, DB::Row>,
    (String,): for<'r> FromRow<'r, DB::Row>,
{
    let db = Database::<DB>::connect(url).await?;
    db.pool().execute("CREATE TABLE IF NOT EXISTS items (name text PRIMARY KEY, quantity integer NOT NULL)").await?;
    let items = db.adopt::<String, Item>("items").verify_every(Duration::from_secs(10), 100).open().await?;
    items.warm().await?;
    let routes = Router::new()
        .route("/", get(Html(include_str!("page.html"))))
        .route_service("/summary", super::summary::open(&db).await?)
        .route("/events", get(events::<DB>))
        .route("/items", get(look_up::<DB>).post(adjust::<DB>));
    Ok(routes.with_state((db, items)))
}

async fn look_up<DB: Dialect>(
    State((_, items)): State<Service<DB>>,
    Query(Named { name }): Query<Named>,
) -> Result<Json<Value>, Refusal> {
    Ok(Json(json!(items.get(&name).await.map_err(failed)?)))
}

/// Adds to an item's quantity, and removes the item when none is left.
async fn adjust<DB: Dialect>(State((db, items)): State<Service<DB>>, Json(change): Json<Item>) -> Result<(), Refusal> {
    let refuse = |why: &str| (StatusCode::UNPROCESSABLE_ENTITY, why.to_owned());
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

/// The view, and each second the store's health, by which the page also knows that this process answers. Each message
/// is a list of the events that were ready. A browser that reconnects gets a new snapshot.
async fn events<DB: Dialect>(
    State((_, items)): State<Service<DB>>,
) -> Sse<impl Stream<Item = Result<Event, axum::Error>>> {
    let view = items.view(|_, item| item.quantity > 0).map(|event| match event {
        Ok(ViewEvent::Delta(delta)) => json!(delta),
        Ok(ViewEvent::Reset) => json!({"type": "reset"}),
        Ok(ViewEvent::Ready) => json!({"type": "ready"}),
        Ok(_) => json!({}),
        Err(error) if error.is_undecodable() => {
            json!({"type": "undecodable", "key": error.key(), "message": error.to_string()})
        }
        Err(error) => json!({"type": "error", "message": error.to_string()}),
    });
    let stats = stream::unfold((items, tokio::time::interval(Duration::from_secs(1))), async |(items, mut ticks)| {
        ticks.tick().await;
        let stats = json!({"type": "stats", "health": items.status().health(), "stats": items.stats()});
        Some((stats, (items, ticks)))
    });
    let messages = stream::select(view, stats).ready_chunks(1000);
    Sse::new(messages.map(|events| Event::default().retry(Duration::from_secs(1)).json_data(events)))
}
