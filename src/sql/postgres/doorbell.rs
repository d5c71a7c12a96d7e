//! Carries the doorbell by NOTIFY. That is sent after commits and for many at once: inside a
//! writing transaction it would make all writers commit one by one.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use sqlx::postgres::PgListener;
use sqlx::{AssertSqlSafe, Executor, PgPool};

use crate::sql::log::Doorbell;
use crate::task::Backoff;

const CHANNEL: &str = "flowstore";

pub(super) async fn carry(pool: impl Fn() -> PgPool, doorbell: Arc<Doorbell>) {
    // A process that neither writes nor follows needs no connection.
    doorbell.changed.notified().await;
    let mut backoff = Backoff::new();
    while carry_until_lost(pool(), &doorbell, &mut backoff).await.is_err() {
        tracing::debug!("reconnecting to LISTEN");
        backoff.wait().await;
    }
}

async fn carry_until_lost(pool: PgPool, doorbell: &Doorbell, backoff: &mut Backoff) -> Result<(), sqlx::Error> {
    let mut connection = PgListener::connect_with(&pool).await?;
    connection.eager_reconnect(false);
    let caller = fastrand::u64(..).to_string();
    let notify = format!("NOTIFY {CHANNEL}, '{caller}'");
    let (mut announced, mut listening) = (0, false);
    loop {
        if !listening && doorbell.listening.load(Ordering::Relaxed) {
            connection.listen(CHANNEL).await?;
            listening = true;
            // For what was announced while nobody listened.
            doorbell.readers.send_replace(());
        }
        let rings = doorbell.rings.load(Ordering::Relaxed);
        if rings > announced {
            connection.execute(sqlx::raw_sql(AssertSqlSafe(notify.as_str()))).await?;
            if rings - std::mem::replace(&mut announced, rings) > 1 {
                tokio::time::sleep(Doorbell::PAUSE_WHEN_BUSY).await;
            }
        }
        *backoff = Backoff::new();
        loop {
            tokio::select! {
                // Unlike `recv`, this tells of a lost connection.
                heard = connection.try_recv() => if heard?.ok_or(sqlx::Error::WorkerCrashed)?.payload() != caller {
                    doorbell.readers.send_replace(());
                },
                () = doorbell.changed.notified() => break,
            }
        }
    }
}
