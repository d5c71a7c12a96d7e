//! `relay`.

use flowstore::Database;
use flowstore::relay::async_nats::{self, ConnectOptions, ServerAddr};
use flowstore::relay::{Broker, Relay};
use flowstore::sql::Dialect;
use percent_encoding::percent_decode_str;

use crate::Failure;
use crate::arguments::RelaySettings;
use crate::output::complain;

async fn connect(url: &str) -> Result<Broker, Failure> {
    match url.split_once("://") {
        Some(("nats" | "tls", _)) => {
            let address: ServerAddr = url.parse().map_err(|_| "the NATS URL is malformed")?;
            let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
            let options = match (address.username().map(decode), address.password().map(decode)) {
                (Some(user), Some(password)) => ConnectOptions::with_user_and_password(user, password),
                (Some(token), None) => ConnectOptions::with_token(token),
                (None, _) => ConnectOptions::new(),
            };
            let client = options.connect(address).await.map_err(|error| format!("cannot connect to NATS: {error}"))?;
            Ok(Broker::nats(async_nats::jetstream::new(client)))
        }
        #[cfg(feature = "kafka")]
        Some(("kafka", servers)) if !servers.contains('@') => {
            let mut config = flowstore::relay::rdkafka::ClientConfig::new();
            config.set("bootstrap.servers", servers.trim_end_matches('/'));
            Ok(Broker::kafka(config)?)
        }
        _ => Err("the broker must be nats://…, or kafka://HOST:PORT in a build with the feature kafka".into()),
    }
}

pub async fn run<DB: Dialect>(db: &Database<DB>, settings: RelaySettings) -> Result<(), Failure> {
    let broker = connect(&settings.to).await?.prefix(&settings.prefix)?;
    let relay = Relay::new(db, &broker).on_error(|error| complain(format_args!("retrying: {error}")));
    let relay = settings.name.into_iter().fold(relay, Relay::name);
    let relay = settings.stores.into_iter().fold(relay, Relay::store);
    // Shutting down, rather than dropping the relay, hands its lease over at once.
    let interrupt = async {
        tokio::signal::ctrl_c().await?;
        db.shutdown().await;
        Ok::<(), Failure>(())
    };
    tokio::try_join!(async { Ok(relay.run().await?) }, interrupt).map(drop)
}
