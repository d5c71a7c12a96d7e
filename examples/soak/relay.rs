//! A child process that relays both stores to the broker.

use std::time::Duration;

use flowstore::Database;
use flowstore::relay::{Broker, Relay, async_nats};

use crate::orders::Orders;
use crate::plain_sql::PlainSql;
use crate::{Failure, Settings};

pub async fn connect(url: &str) -> Result<Broker, Failure> {
    let client = async_nats::ConnectOptions::new().retry_on_initial_connect().connect(url).await?;
    Ok(Broker::nats(async_nats::jetstream::new(client)))
}

pub async fn run<DB: PlainSql>(settings: Settings) -> Result<(), Failure> {
    let db = Database::<DB>::connect(&settings.url).await?;
    let broker = connect(settings.broker.as_deref().ok_or("a relay needs --broker")?).await?;
    let relay = Relay::new(&db, &broker).name(settings.name("relay")).lease(Duration::from_secs(1));
    let mut orders = Orders::new();
    tokio::select! {
        ended = settings.store_names().iter().fold(relay, Relay::store).run() => Ok(ended?),
        // No order concerns a relay, but each needs its answer.
        () = async { while let Ok(Some(_)) = orders.next().await {} } => Ok(()),
    }
}
