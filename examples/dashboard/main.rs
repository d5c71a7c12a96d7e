//! A live page over an adopted table. Run two, on ports 3000 and 3001, and they stay in step; so
//! they do after an UPDATE from the database's shell.
//!
//! `PORT` picks the port, and `DATABASE_URL` the database (PostgreSQL needs `--features postgres`).

mod routes;
mod summary;

use std::error::Error;
use std::process::ExitCode;

use axum::Router;
use flowstore::sqlx;
use tokio::net::TcpListener;

/// Takes the port first, so that a mistake there leaves no database behind.
pub async fn start(port: &str, url: &str) -> Result<(TcpListener, Router), String> {
    let port: u16 = port.parse().map_err(|_| format!("PORT must be a number up to 65535, and is {port:?}"))?;
    let listener = TcpListener::bind(("127.0.0.1", port)).await;
    let listener = listener.map_err(|error| format!("cannot listen on port {port}: {error}. Set PORT to another."))?;
    let routes = match url.split(':').next() {
        #[cfg(feature = "postgres")]
        Some("postgres" | "postgresql") => routes::open::<sqlx::Postgres>(url).await,
        #[cfg(not(feature = "postgres"))]
        Some("postgres" | "postgresql") => return Err("PostgreSQL needs `--features postgres`".into()),
        _ => routes::open::<sqlx::Sqlite>(url).await,
    };
    Ok((listener, routes.map_err(|error| format!("cannot open DATABASE_URL: {error}"))?))
}

async fn serve() -> Result<(), Box<dyn Error>> {
    let setting = |name, default: &str| std::env::var(name).unwrap_or_else(|_| default.into());
    let (listener, routes) = start(&setting("PORT", "3000"), &setting("DATABASE_URL", "sqlite:dashboard.db")).await?;
    println!("http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, routes).await?)
}

/// An error that `main` returned would be printed with `Debug`.
#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = serve().await else { return ExitCode::SUCCESS };
    eprintln!("dashboard: {error}");
    ExitCode::FAILURE
}
