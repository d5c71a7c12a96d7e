//! A small forum whose every read is cached, with no invalidation code.
//!
//! ```sh
//! cargo run --example forum
//! curl localhost:3000/                       # the front page
//! curl localhost:3000/posts/hello            # a post by its slug
//! curl localhost:3000/users/1                # a profile
//! curl -N localhost:3000/posts/hello/thread  # a live thread, as server-sent events
//! curl localhost:3000/comments --json '{"post_id": 1, "author_id": 1, "body": "Thanks"}'
//! curl localhost:3000/likes --json '{"post_id": 2, "user_id": 1}'
//! curl localhost:3000/statements             # each query's hits, and what dropped its results
//! sqlite3 forum.db "UPDATE users SET name = 'robert' WHERE id = 2"
//! ```
//!
//! `PORT` picks the port, and `DATABASE_URL` the SQLite file.

mod queries;
mod routes;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::var("DATABASE_URL").unwrap_or_else(|_| "sqlite:forum.db".into());
    let port = std::env::var("PORT").map_or(Ok(3000), |port| port.parse::<u16>())?;
    let forum = queries::Forum::open(&url).await?;
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    println!("http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, routes::routes(forum)).await?)
}
