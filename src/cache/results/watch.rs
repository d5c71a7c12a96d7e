//! A live query. It holds its latest result, which keeps that registered, and reads again once it is outdated.
//! Where the feed may not tell of that, it reads again every `max_staleness`.

use std::sync::Arc;
use std::time::Duration;

use futures::Stream;
use tokio::time::{Instant, sleep_until};

use super::{Computed, Results};
use crate::cache::{Sighting, Watch, keep_watching};
use crate::model::are_alike;
use crate::{Key, Result};

struct ResultWatch<K, V> {
    results: Arc<Results<K, V>>,
    key: K,
    /// The least time between its reads.
    interval: Duration,
    /// The last read, and when it began.
    last: Option<(Result<Arc<Computed<V>>>, Instant)>,
    given: Option<Result<Arc<V>>>,
}

pub(crate) fn watch_result<K: Key, V: PartialEq + Send + Sync + 'static>(
    results: Arc<Results<K, V>>,
    key: K,
    interval: Duration,
) -> impl Stream<Item = Result<Arc<V>>> + Send + Unpin + 'static {
    keep_watching(ResultWatch { results, key, interval, last: None, given: None })
}

impl<K: Key, V: PartialEq + Send + Sync + 'static> Watch for ResultWatch<K, V> {
    type Item = Arc<V>;

    async fn read(&mut self) -> Option<Sighting<Arc<V>>> {
        let cache = &self.results.cache;
        if let Some((_, asked)) = &self.last {
            cache.tasks.until_stopped(sleep_until(*asked + self.interval)).await?;
        }
        let asked = Instant::now();
        let computed = match self.results.hit(&self.key) {
            Some(computed) => Ok(computed),
            None => self.results.miss_for_watch(self.key.clone()).await,
        };
        (!cache.tasks.are_stopped()).then_some(())?;
        let value = computed.clone().and_then(|computed| computed.value.clone());
        let value = value.map_err(|error| error.in_store(&cache.settings.name));
        self.last = Some((computed, asked));
        let is_same = |a: &Arc<V>, b: &Arc<V>| Arc::ptr_eq(a, b) || a == b;
        let is_news = self.given.replace(value.clone()).is_none_or(|given| !are_alike(&given, &value, is_same));
        Some(Sighting { may_pass: value.is_err(), news: is_news.then_some(value) })
    }

    async fn until_due(&mut self) -> bool {
        let Some((computed, asked)) = &self.last else { return true };
        let (computed, cache) = (computed.as_ref().ok(), &self.results.cache);
        let outdated = async {
            computed?.registration.until_outdated().await;
            Some(())
        };
        let too_old = async {
            sleep_until(computed?.began + cache.settings.max_age.exact().or(cache.settings.max_age.backstop())?).await;
            Some(())
        };
        let is_unfollowed = computed.is_some_and(|computed| !computed.is_followed);
        let due = async {
            tokio::select! {
                Some(()) = outdated => {}
                Some(()) = too_old => {}
                () = cache.until_in_doubt(*asked) => {}
                () = sleep_until(*asked + cache.settings.staleness_bound()), if is_unfollowed => {}
            }
        };
        cache.tasks.until_stopped(due).await.is_some()
    }
}
