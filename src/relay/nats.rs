//! NATS JetStream. A channel is one stream with a data and a control subject, so one lane.

use std::time::Duration;

use async_nats::HeaderMap;
use async_nats::jetstream::Context;
use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, pull};
use async_nats::jetstream::context::{GetStreamErrorKind, PublishErrorKind};
use async_nats::jetstream::stream::{Config, LastRawMessageErrorKind};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};

use super::adapter::{Acknowledgement, Adapter, Channel, Extent, Message, Offsets, Received};
use super::wire::HEADERS;
use crate::{Error, Result};

/// JetStream stores no message with more bytes of headers.
const LARGEST_HEADERS: usize = u16::MAX as usize;
/// What one pull may bring, unless a single message can be larger. The server cuts off a client for which it holds
/// 64 MiB, and the client is the user's own.
const PULLED_BYTES: usize = 4 << 20;
/// Room for a message's subjects, which count towards a pull's bytes.
const FRAMING: usize = 64 << 10;
/// The client's own default, which its builder does not set.
const HEARTBEAT: Duration = Duration::from_secs(15);

pub(super) struct Nats(pub Context);

fn stream_name(channel: &Channel) -> String {
    match channel {
        Channel::Relayed(subject) => subject.replace('.', "_"),
        Channel::Plain(name) => name.clone(),
    }
}

fn failure(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::retryable(error).context("NATS")
}

fn message(is_control: bool, headers: Option<&HeaderMap>, payload: &[u8]) -> Message {
    let headers = HEADERS.into_iter().filter_map(|name| Some((name, headers?.get(name)?.to_string())));
    Message { is_control, key: None, headers: headers.collect(), payload: Some(payload.to_vec()) }
}

impl Adapter for Nats {
    fn kind(&self) -> &'static str {
        "nats"
    }

    fn is_one_lane(&self) -> bool {
        true
    }

    fn extent<'a>(&'a self, channel: &'a Channel) -> BoxFuture<'a, Result<Extent>> {
        Box::pin(async move {
            let stream = match channel {
                Channel::Plain(name) => self.0.get_stream(name).await.map_err(failure)?,
                Channel::Relayed(subject) => {
                    let subjects = vec![subject.clone(), channel.control_name()];
                    let config = Config {
                        name: stream_name(channel),
                        subjects,
                        max_age: Duration::from_secs(24 * 60 * 60),
                        ..Config::default()
                    };
                    self.0.get_or_create_stream(config).await.map_err(failure)?
                }
            };
            let info = stream.cached_info();
            Ok(Extent {
                identity: info.created.to_string(),
                starts: [(0, info.state.first_sequence)].into(),
                ends: [(0, info.state.last_sequence + 1)].into(),
                largest_message: usize::try_from(info.config.max_message_size).ok().filter(|&largest| largest > 0),
            })
        })
    }

    fn answers<'a>(&'a self, channel: &'a Channel) -> BoxFuture<'a, bool> {
        Box::pin(async move {
            let asked = self.0.get_stream(stream_name(channel)).await;
            asked.err().is_none_or(|error| matches!(error.kind(), GetStreamErrorKind::JetStream(_)))
        })
    }

    fn last_control<'a>(&'a self, channel: &'a Channel) -> BoxFuture<'a, Result<Option<Message>>> {
        Box::pin(async move {
            let stream = self.0.get_stream_no_info(stream_name(channel)).await.map_err(failure)?;
            match stream.get_last_raw_message_by_subject(&channel.control_name()).await {
                Ok(last) => Ok(Some(message(true, Some(&last.headers), &last.payload))),
                Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(None),
                Err(error) => Err(failure(error)),
            }
        })
    }

    fn send<'a>(&'a self, channel: &'a Channel, message: Message) -> BoxFuture<'a, Result<Option<Acknowledgement>>> {
        Box::pin(async move {
            let subject = if message.is_control { channel.control_name() } else { channel.name().to_owned() };
            let lines = message.headers.iter().map(|(name, value)| name.len() + value.len() + ": \r\n".len());
            if lines.sum::<usize>() + "NATS/1.0\r\n\r\n".len() > LARGEST_HEADERS {
                return Ok(None);
            }
            let mut headers = HeaderMap::new();
            message.headers.into_iter().for_each(|(name, value)| headers.insert(name, value));
            match self.0.publish_with_headers(subject, headers, message.payload.unwrap_or_default().into()).await {
                Ok(pending) => Ok(Some(async { Ok(Some((0, pending.await.map_err(failure)?.sequence))) }.boxed())),
                Err(error) if error.kind() == PublishErrorKind::MaxPayloadExceeded => Ok(None),
                Err(error) => Err(failure(error)),
            }
        })
    }

    fn read<'a>(
        &'a self,
        channel: &'a Channel,
        from: &'a Offsets,
    ) -> BoxFuture<'a, Result<BoxStream<'static, Result<Received>>>> {
        Box::pin(async move {
            // Not the client's ordered consumer, which would move on to a re-created stream unseen.
            let config = pull::Config {
                deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: from.get(&0).copied().unwrap_or(1) },
                ack_policy: AckPolicy::None,
                inactive_threshold: Duration::from_secs(30),
                memory_storage: true,
                num_replicas: 1,
                ..pull::Config::default()
            };
            let consumer = self.0.create_consumer_on_stream(config, stream_name(channel)).await.map_err(failure)?;
            let control = matches!(channel, Channel::Relayed(_)).then(|| channel.control_name());
            let bytes = PULLED_BYTES.max(self.0.client().max_payload() + FRAMING);
            let pulls = consumer.stream().max_bytes_per_batch(bytes).heartbeat(HEARTBEAT);
            let received = pulls.messages().await.map_err(failure)?.map(move |received| {
                let received = received.map_err(failure)?;
                let is_control = control.as_deref() == Some(received.subject.as_str());
                let offset = received.info().map_err(failure)?.stream_sequence;
                Ok(Received {
                    lane: 0,
                    offset,
                    message: message(is_control, received.headers.as_ref(), &received.payload),
                })
            });
            Ok(received.boxed())
        })
    }
}
