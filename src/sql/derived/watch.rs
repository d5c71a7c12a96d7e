//! A live query. It holds its latest result, which keeps that registered, and reads again once it is outdated.

use std::sync::Arc;

use async_stream::stream;
use futures::Stream;
use tokio::time::{Instant, sleep_until};

use super::cache::Cache;
use crate::task::Backoff;
use crate::{Key, Result};

pub(super) fn watch<K: Key, V: PartialEq + Send + Sync + 'static>(
    cache: Arc<Cache<K, V>>,
    key: K,
) -> impl Stream<Item = Result<Arc<V>>> + Send + 'static {
    stream! {
        let (mut yielded, mut backoff): (Option<Result<Arc<V>>>, _) = (None, Backoff::new());
        loop {
            let asked = Instant::now();
            let computed = match cache.hit(&key) {
                Some(computed) => Ok(computed),
                None => cache.miss(key.clone()).await,
            };
            if cache.tasks.are_stopped() {
                return;
            }
            let value = computed.clone().and_then(|computed| computed.value.clone());
            let value = value.map_err(|error| error.in_store(&cache.settings.name));
            let has_failed = value.is_err();
            if !yielded.as_ref().is_some_and(|yielded| are_alike(yielded, &value)) {
                yielded = Some(value.clone());
                yield value;
            }
            if !has_failed {
                backoff = Backoff::new();
            }

            let expires = computed.as_ref().ok().zip(cache.settings.max_age).map(|(computed, age)| computed.began + age);
            let outdated = async { computed.as_ref().ok()?.registration.until_outdated().await; Some(()) };
            let wait = async {
                tokio::select! {
                    Some(()) = outdated => {}
                    Some(()) = async { sleep_until(expires?).await; Some(()) } => {}
                    // A failure may pass with no commit.
                    () = backoff.wait(), if has_failed => {}
                }
                sleep_until(asked + cache.settings.watch_interval).await;
            };
            if cache.tasks.until_stopped(wait).await.is_none() {
                return;
            }
        }
    }
}

fn are_alike<V: PartialEq>(a: &Result<Arc<V>>, b: &Result<Arc<V>>) -> bool {
    match (a, b) {
        (Ok(a), Ok(b)) => Arc::ptr_eq(a, b) || a == b,
        (Err(a), Err(b)) => a.to_string() == b.to_string(),
        _ => false,
    }
}
