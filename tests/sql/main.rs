//! Real databases and brokers. With the default features only SQLite is used, so no server is needed.

/// Makes a test of each generic function for each database.
///
/// They run on several threads. The shell blocks its own, and may wait for a lock that a background task holds.
macro_rules! on_each_database {
    ($($test:ident),* $(,)?) => {
        mod on_sqlite {
            $(#[tokio::test(flavor = "multi_thread")]
            async fn $test() {
                super::$test::<flowstore::sqlx::Sqlite>(crate::place::Engine::place()).await;
            })*
        }

        #[cfg(feature = "postgres")]
        mod on_postgres {
            $(#[tokio::test(flavor = "multi_thread")]
            async fn $test() {
                super::$test::<flowstore::sqlx::Postgres>(crate::place::Engine::place()).await;
            })*
        }
    };
}

mod adopted;
mod backstop;
mod capture;
#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "cli")]
mod cli_contract;
#[cfg(feature = "cli")]
mod cli_tables;
mod column_types;
#[cfg(feature = "postgres")]
mod crashes;
mod dashboard;
#[cfg(feature = "postgres")]
mod deadlines;
mod derived;
mod errors;
mod existing_code;
mod fails_open;
mod format1;
mod format2;
mod format3;
mod forum;
mod isolation;
mod lifetimes;
mod log;
mod managed;
mod mirrors;
#[cfg(feature = "postgres")]
mod neighbours;
#[cfg(feature = "postgres")]
mod one_statement;
mod operating;
mod outsiders;
mod own_commits;
mod place;
#[path = "../support/plain_sql.rs"]
mod plain_sql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "postgres")]
mod postgres_tables;
#[cfg(any(feature = "postgres", feature = "nats"))]
#[path = "../support/proxy.rs"]
mod proxy;
mod queries;
#[cfg(any(feature = "nats", feature = "kafka"))]
mod relay;
#[cfg(feature = "avro")]
mod schemas;
#[path = "../support/servers.rs"]
mod servers;
mod snapshots;
mod spellings;
mod sqlite;
#[path = "../support/streams.rs"]
mod streams;
#[cfg(feature = "postgres")]
mod tenants;
#[cfg(feature = "postgres")]
mod test_support;
#[cfg(feature = "tower")]
mod tower;
mod transactions;
#[cfg(feature = "postgres")]
mod upgrade;
mod vetoes;
