//! Waiting on streams and conditions. The limits only turn a hang into a failure.
#![allow(dead_code, reason = "each user needs some of it")]

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use flowstore::{Result, StoreEvent, Subscription, ViewEvent};
use futures::{Stream, StreamExt};

pub const PATIENCE: Duration = Duration::from_secs(60);

pub async fn next<T>(stream: &mut (impl Stream<Item = T> + Unpin)) -> T {
    tokio::time::timeout(PATIENCE, stream.next()).await.expect("the stream is silent").expect("the stream ended")
}

/// The next event that is not a checkpoint.
pub async fn next_event<K, V>(events: &mut Subscription<K, V>) -> StoreEvent<K, V> {
    next(&mut events.filter(|event| std::future::ready(!matches!(event, StoreEvent::Checkpoint(_))))).await
}

pub async fn next_commit<K: Clone + Ord + Debug, V: Clone + Debug>(
    events: &mut Subscription<K, V>,
) -> Vec<(K, Option<V>)> {
    match next_event(events).await {
        StoreEvent::Commit(commit) => {
            let deltas =
                commit.deltas().iter().map(|delta| (delta.key().clone(), delta.value().map(|value| V::clone(value))));
            deltas.collect::<BTreeMap<_, _>>().into_iter().collect()
        }
        other => panic!("expected a commit, got {other:?}"),
    }
}

/// Waits for a condition. A failure names the caller.
#[track_caller]
pub fn eventually(mut holds: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    eventually_sees(async move || holds().await, |holds| *holds)
}

/// Waits until what `look` gives passes the test. A failure names the caller, and what it last saw.
#[track_caller]
pub fn eventually_sees<T: Debug>(
    mut look: impl AsyncFnMut() -> T,
    test: impl Fn(&T) -> bool,
) -> impl Future<Output = ()> {
    let caller = std::panic::Location::caller();
    async move {
        let mut last = None;
        let polling = async {
            while !test(last.insert(look().await)) {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        let came_true = tokio::time::timeout(PATIENCE, polling).await.is_ok();
        assert!(came_true, "it never came true at {caller}, and the last look gave {last:?}");
    }
}

/// A consumer's copy of a view.
pub struct Mirror<K, V> {
    pub entries: BTreeMap<K, V>,
    pub ready: bool,
    pub resets: usize,
}

impl<K: Clone + Ord, V: Clone> Mirror<K, V> {
    pub fn new() -> Self {
        Self { entries: BTreeMap::new(), ready: false, resets: 0 }
    }

    pub fn apply(&mut self, event: ViewEvent<K, V>) {
        match event {
            ViewEvent::Reset => *self = Self { resets: self.resets + 1, ..Self::new() },
            ViewEvent::Ready => self.ready = true,
            ViewEvent::Delta(delta) => match delta.value() {
                Some(value) => drop(self.entries.insert(delta.key().clone(), V::clone(value))),
                None => assert!(self.entries.remove(delta.key()).is_some(), "a key left a view that it was not in"),
            },
            _ => {}
        }
    }

    /// Follows the view until it gives an error, which must mention this.
    pub async fn until_error(&mut self, view: &mut (impl Stream<Item = Result<ViewEvent<K, V>>> + Unpin), words: &str) {
        loop {
            match next(view).await {
                Ok(event) => self.apply(event),
                failure => return drop(assert_mentions(failure, &[words])),
            }
        }
    }

    /// Follows the view until it is ready and passes the test. It may give no error.
    pub async fn until(
        &mut self,
        view: &mut (impl Stream<Item = Result<ViewEvent<K, V>>> + Unpin),
        test: impl Fn(&Self) -> bool,
    ) {
        while !(self.ready && test(self)) {
            self.apply(next(view).await.expect("the view failed"));
        }
    }
}

#[track_caller]
pub fn assert_mentions<T>(result: Result<T>, words: &[&str]) -> flowstore::Error {
    let Err(error) = result else { panic!("expected an error that mentions {words:?}") };
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error} should mention {words:?}");
    error
}
