//! flowstore's own transactions and settings leave PostgreSQL's other clients alone.

use std::time::Duration;

use flowstore::Database;
use flowstore::sql::DatabaseOptions;
use flowstore::sqlx::Postgres;
use flowstore::sqlx::postgres::{PgConnectOptions, PgPoolOptions};

use crate::place::{Engine, Place, put, shared_postgres};
use crate::plain_sql::PlainSql;
use crate::postgres::through;
use crate::servers::Server;

#[tokio::test]
async fn no_timeout_is_left_on_a_poolers_session() {
    let (place, pooler) = (Postgres::place(), Server::pgbouncer_with(shared_postgres().port, 1));
    let pooled = through(&place, pooler.port);
    let options = pooled.url.parse::<PgConnectOptions>().unwrap().extra_float_digits(None);
    // Without `transaction_pooler`, each new client finds its statements' names taken unless it clears them.
    let pool = PgPoolOptions::new()
        .after_connect(|connection, _| Box::pin(async { Postgres::run(connection, "DEALLOCATE ALL").await.map(drop) }));
    let db = Database::new(pool.max_connections(1).connect_lazy_with(options)).await.unwrap();
    drop(db.changes().open().await.unwrap());
    assert_eq!(pooled.shell("SELECT current_setting('statement_timeout'), current_setting('lock_timeout')"), "0|0");
}

#[tokio::test]
async fn a_roles_transaction_timeout_does_not_end_maintenance() {
    let place = Postgres::place();
    if place.is_postgres_before(17) {
        // It has no such setting.
        return;
    }
    let (db, numbers) = place.numbers().await;
    put(&db, &numbers, "a", 1).await;
    place.shell(
        "CREATE FUNCTION slowly() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(2); RETURN NEW; END';
         CREATE TRIGGER slowly BEFORE INSERT ON flowstore_marks FOR EACH ROW EXECUTE FUNCTION slowly()",
    );
    let url = format!("{}&options=-c%20transaction_timeout=1s", place.url);
    let hasty = Database::<Postgres>::connect_with(&url, DatabaseOptions::new().retention(None)).await.unwrap();
    assert_eq!(hasty.prune(Duration::ZERO).await.unwrap().log_rows, 1);
}
