//! The broker, and a child process that relays both stores to it.

use std::time::Duration;

use flowstore::Database;
use flowstore::relay::{Broker, Relay, async_nats};

use crate::orders::Orders;
use crate::plain_sql::PlainSql;
use crate::servers::Server;
use crate::{Failure, Settings, Via};

/// Gives the server and its URL.
pub fn start_broker(via: Via) -> Option<(Server, String)> {
    let (scheme, server) = match via {
        Via::Log => return None,
        Via::Nats => ("nats", Server::nats()),
        #[cfg(feature = "kafka")]
        Via::Kafka => ("kafka", Server::nisshi()),
    };
    let url = format!("{scheme}://127.0.0.1:{}", server.port);
    Some((server, url))
}

pub async fn connect(url: &str) -> Result<Broker, Failure> {
    #[cfg(feature = "kafka")]
    if let Some(address) = url.strip_prefix("kafka://") {
        let mut config = flowstore::relay::rdkafka::ClientConfig::new();
        config.set("bootstrap.servers", address).set("fetch.wait.max.ms", "10").set("log_level", "0");
        return Ok(Broker::kafka(config)?);
    }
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
