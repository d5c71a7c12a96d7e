//! Between a store's typed keys and values, and the text and bytes that logs and brokers carry.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use futures::FutureExt;
use futures::future::BoxFuture;
use serde::de::DeserializeOwned;

use super::columns::Columns;
use super::{Codec, Json, Stored, row};
use crate::model::{Kind, RawDelta, RawValue, last_of_each_key};
use crate::{Commit, Error, Key, Result, StoreEvent, VersionedMapEvent};

/// How long a commit is decoded before other work gets a turn.
const LONGEST_RUN: Duration = Duration::from_millis(50);
/// How long one call to a codec may take.
const CODEC_TIMEOUT: Duration = Duration::from_secs(30);

/// Gives up on a call to a codec that hangs, say on a registry.
pub(crate) async fn in_time<T>(call: impl Future<Output = T>) -> Result<T> {
    let mut call = std::pin::pin!(call);
    // Most calls never wait, and need no timer.
    if let Some(answer) = (&mut call).now_or_never() {
        return Ok(answer);
    }
    let late = |_| Error::new(Kind::Retryable, format!("the codec did not answer within {CODEC_TIMEOUT:?}"));
    crate::task::timeout(CODEC_TIMEOUT, call).await.map_err(late)
}

/// A commit as far as it decodes.
pub(crate) struct Decoded<K, V> {
    pub commit: Commit<K, V>,
    /// The last delta that did not decode.
    pub error: Option<Error>,
    /// A key did not decode, so the commit cannot even name it.
    pub incomplete: bool,
}

impl<K, V> Decoded<K, V> {
    /// The commit as a feed's events, after a reset if it began with one.
    pub fn into_events(self, reset: bool) -> Vec<StoreEvent<K, V>> {
        let gap = if reset { Some(StoreEvent::Reset) } else { self.incomplete.then_some(StoreEvent::Lagged) };
        gap.into_iter().chain((self.commit.len() > 0).then_some(StoreEvent::Commit(self.commit))).collect()
    }
}

/// [`Codec`] behind a pointer.
trait DynCodec<V>: Send + Sync {
    fn decode<'a>(&'a self, stored: Stored<'a>) -> BoxFuture<'a, Result<V>>;
}

impl<V: 'static, D: Codec<V>> DynCodec<V> for D {
    fn decode<'a>(&'a self, stored: Stored<'a>) -> BoxFuture<'a, Result<V>> {
        Box::pin(Codec::decode(self, stored))
    }
}

/// Decodes one store's keys and values, and names them in its errors.
pub(crate) struct Format<K, V> {
    pub store: Arc<str>,
    codec: Arc<dyn DynCodec<V>>,
    pub parse_key: fn(&str, &str) -> Result<K>,
    /// Set for an adopted table. It changes with the table's schema.
    pub columns: Arc<ArcSwapOption<Columns>>,
}

/// When a logged row was written, which decides what its missing columns mean.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Age {
    /// It is to be cached, so it must have every column that a load would give.
    Current,
    /// A row with all the columns of its day is whole.
    Past,
}

impl<K: Key, V: Send + Sync + 'static> Format<K, V> {
    pub fn new(store: Arc<str>, codec: Arc<impl Codec<V>>) -> Self
    where
        K: DeserializeOwned,
    {
        let parse_key = |key: &str, codec: &str| {
            if row::is_row(codec) { row::decode(key.as_bytes()) } else { Json::from_slice(key.as_bytes()) }
        };
        Self { store, codec, parse_key, columns: Arc::default() }
    }

    pub fn key(&self, key: &str, codec: &str) -> Result<K> {
        (self.parse_key)(key, codec).map_err(|error| error.context("the key").in_store(&self.store).at_key(key))
    }

    pub async fn value(&self, key: &str, stored: Stored<'_>) -> Result<V> {
        let decoded = in_time(AssertUnwindSafe(self.codec.decode(stored)).catch_unwind()).await;
        let panicked = |_| Err(Error::new(Kind::Undecodable, "the codec panicked"));
        let decoded = decoded.and_then(|decoded| decoded.unwrap_or_else(panicked));
        decoded.map_err(|error| error.in_store(&self.store).at_key(key))
    }

    /// Decodes a value of the log. `None` if it lacks a column that the store needs.
    pub async fn logged_value(&self, key: &str, codec: &str, bytes: &[u8], age: Age) -> Option<Result<V>> {
        let Some(columns) = self.columns.load_full().filter(|_| row::is_row(codec)) else {
            return Some(self.value(key, Stored::new(codec, bytes)).await);
        };
        let is_whole = age == Age::Past && codec == row::NAME && !columns.drops_others;
        let json = if is_whole { bytes.into() } else { columns.take_from(bytes)? };
        Some(self.value(key, Stored::new(row::NAME, &json)).await)
    }

    /// Decodes each key's last change. Fails only for a cause that may pass.
    pub async fn commit<'a>(&self, deltas: impl IntoIterator<Item = &'a RawDelta>, age: Age) -> Result<Decoded<K, V>> {
        let latest = last_of_each_key(deltas);
        let (mut deltas, mut unavailable) = (Vec::with_capacity(latest.len()), Vec::new());
        let (mut error, mut incomplete) = (None, false);
        let mut running_since = Instant::now();
        for raw in latest {
            // A codec that computes for long never waits, and would keep the log's reader from other stores.
            if running_since.elapsed() > LONGEST_RUN {
                tokio::task::yield_now().await;
                running_since = Instant::now();
            }
            let key = match self.key(&raw.key, &raw.codec) {
                Ok(key) => key,
                Err(bad_key) => {
                    (error, incomplete) = (Some(bad_key), true);
                    continue;
                }
            };
            match &raw.value {
                RawValue::Removed => deltas.push(VersionedMapEvent::new(key, None, raw.version)),
                RawValue::Withheld => unavailable.push((key, raw.version)),
                RawValue::Bytes(bytes) => match self.logged_value(&raw.key, &raw.codec, bytes, age).await {
                    Some(Ok(value)) => deltas.push(VersionedMapEvent::new(key, Some(Arc::new(value)), raw.version)),
                    Some(Err(passing)) if !passing.is_undecodable() => return Err(passing),
                    lacking_or_bad => {
                        error = lacking_or_bad.and_then(Result::err).or(error);
                        unavailable.push((key, raw.version));
                    }
                },
            }
        }
        if error.is_some() {
            tracing::warn!(store = &*self.store, "a delta did not decode");
        }
        Ok(Decoded { commit: Commit::of(deltas, unavailable, None), error, incomplete })
    }
}
