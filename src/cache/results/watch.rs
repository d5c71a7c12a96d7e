//! A live query. It holds its latest result, which keeps that registered, and reads again once it is outdated.
//! Where the feed may not tell of that, it reads again every `max_staleness`.

use std::sync::Arc;

use futures::{Stream, StreamExt};
use tokio::time::{Instant, sleep_until};

use super::{Cache, Computed};
use crate::cache::WhenStale;
use crate::model::are_alike;
use crate::task::Backoff;
use crate::{Key, Result};

struct Watch<K, V> {
    cache: Arc<Cache<K, V>>,
    key: K,
    /// The last read, and when it began.
    last: Option<(Result<Arc<Computed<V>>>, Instant)>,
    given: Option<Result<Arc<V>>>,
    backoff: Backoff,
}

pub(crate) fn watch<K: Key, V: PartialEq + Send + Sync + 'static>(
    cache: Arc<Cache<K, V>>,
    key: K,
) -> impl Stream<Item = Result<Arc<V>>> + Send + 'static {
    let watch = Watch { cache, key, last: None, given: None, backoff: Backoff::new() };
    futures::stream::unfold(watch, |mut watch| async move { Some((watch.next().await?, watch)) }).fuse()
}

impl<K: Key, V: PartialEq + Send + Sync + 'static> Watch<K, V> {
    /// `None` once the last handle is dropped.
    async fn next(&mut self) -> Option<Result<Arc<V>>> {
        loop {
            self.cache.tasks.clone().until_stopped(self.until_due()).await?;
            let asked = Instant::now();
            let computed = match self.cache.hit(&self.key) {
                Some(computed) => Ok(computed),
                None => self.cache.miss_for_watch(self.key.clone()).await,
            };
            (!self.cache.tasks.are_stopped()).then_some(())?;
            let value = computed.clone().and_then(|computed| computed.value.clone());
            let value = value.map_err(|error| error.in_store(&self.cache.settings.name));
            self.last = Some((computed, asked));
            if value.is_ok() {
                self.backoff = Backoff::new();
            }
            let is_same = |a: &Arc<V>, b: &Arc<V>| Arc::ptr_eq(a, b) || a == b;
            if self.given.replace(value.clone()).is_none_or(|given| !are_alike(&given, &value, is_same)) {
                return Some(value);
            }
        }
    }

    async fn until_due(&mut self) {
        let Some((computed, asked)) = &self.last else { return };
        let (computed, settings) = (computed.as_ref().ok(), &self.cache.settings);
        let outdated = async {
            computed?.registration.until_outdated().await;
            Some(())
        };
        let expired = async {
            sleep_until(computed?.began + settings.max_age.exact().or(settings.max_age.backstop())?).await;
            Some(())
        };
        let in_doubt = async {
            match computed {
                Some(computed) if !computed.is_followed => {}
                _ if settings.when_stale == WhenStale::Serve => std::future::pending().await,
                _ => self.cache.freshness.until_stale().await,
            }
            sleep_until(*asked + settings.max_staleness).await;
        };
        tokio::select! {
            Some(()) = outdated => {}
            () = in_doubt => {}
            Some(()) = expired => {}
            // A failure may pass with no commit.
            () = self.backoff.wait(), if matches!(self.given, Some(Err(_))) => {}
        }
        sleep_until(*asked + settings.watch_interval).await;
    }
}
