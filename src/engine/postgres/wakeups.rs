//! Carries wake-ups by NOTIFY. That is sent after commits and for many at once: inside a
//! writing transaction it would make all writers commit one by one.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use sqlx::postgres::PgListener;
use sqlx::{Acquire, AssertSqlSafe, Executor, PgPool};

use crate::Result;
use crate::engine::{Wakeups, dedicated_connection};
use crate::task::Backoff;

const CHANNEL: &str = "flowstore";

pub(super) async fn carry(pool: impl Fn() -> PgPool, wakeups: Arc<Wakeups>, patience: Duration) {
    // A process that neither writes nor follows needs no connection.
    wakeups.changed.notified().await;
    let mut backoff = Backoff::new();
    loop {
        if let Ok(mut connection) = PgListener::connect_with(&pool()).await {
            connection.eager_reconnect(false);
            if let Err(Lost::Silent) = carry_until_lost(&mut connection, &wakeups, patience, &mut backoff).await {
                close(connection, &pool()).await;
            }
        }
        tracing::debug!("reconnecting to LISTEN");
        backoff.wait().await;
    }
}

/// How a connection ended.
enum Lost {
    Broken,
    Silent,
}

async fn answered<T>(patience: Duration, question: impl Future<Output = sqlx::Result<T>>) -> Result<T, Lost> {
    tokio::time::timeout(patience, question).await.map_err(|_| Lost::Silent)?.map_err(|_| Lost::Broken)
}

/// A listener that is dropped waits for the answer to UNLISTEN, so it is given a connection that answers.
async fn close(mut listener: PgListener, pool: &PgPool) {
    if let (Ok(silent), Ok(fresh)) = (listener.acquire().await, dedicated_connection(pool).await) {
        *silent = fresh;
    }
}

async fn carry_until_lost(
    connection: &mut PgListener,
    wakeups: &Wakeups,
    patience: Duration,
    backoff: &mut Backoff,
) -> Result<Infallible, Lost> {
    let caller = fastrand::u64(..).to_string();
    let notify = format!("NOTIFY {CHANNEL}, '{caller}'");
    let (mut announced, mut listening) = (0, false);
    loop {
        if !listening && wakeups.listening.load(Ordering::Relaxed) {
            answered(patience, connection.listen(CHANNEL)).await?;
            listening = true;
            // For what was announced while nobody listened.
            wakeups.readers.send_replace(());
        }
        let sent = wakeups.sent.load(Ordering::Relaxed);
        if sent > announced {
            answered(patience, connection.execute(sqlx::raw_sql(AssertSqlSafe(notify.as_str())))).await?;
            if sent - std::mem::replace(&mut announced, sent) > 1 {
                tokio::time::sleep(Wakeups::PAUSE_WHEN_BUSY).await;
            }
        }
        *backoff = Backoff::new();
        loop {
            tokio::select! {
                // Unlike `recv`, this tells of a lost connection.
                heard = connection.try_recv() => if heard.ok().flatten().ok_or(Lost::Broken)?.payload() != caller {
                    wakeups.readers.send_replace(());
                },
                () = wakeups.changed.notified() => break,
                // Only an answer tells a quiet channel from a silent connection.
                () = tokio::time::sleep(patience / 2) => {
                    answered(patience, connection.execute("")).await?;
                }
            }
        }
    }
}
