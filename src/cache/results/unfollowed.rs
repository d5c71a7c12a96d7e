//! The latest run that read something whose changes the log may lack, for the status.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Error;

/// A key that nobody reads again must not keep the status from `Live` for good.
const REMEMBERED_FOR: Duration = Duration::from_secs(15);

pub(crate) struct Unfollowed<K>(Mutex<Option<(K, Error, Instant)>>);

impl<K: Clone + Eq> Unfollowed<K> {
    pub fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// Takes the outcome of a key's run. True if its cause is news.
    pub fn record(&self, key: &K, cause: Option<&Error>) -> bool {
        let mut latest = self.0.lock();
        match cause {
            Some(cause) => latest.replace((key.clone(), cause.clone(), Instant::now())).is_none(),
            None => {
                latest.take_if(|(latest, ..)| latest == key);
                false
            }
        }
    }

    pub fn is_of(&self, key: &K) -> bool {
        self.0.lock().as_ref().is_some_and(|(latest, ..)| latest == key)
    }

    pub fn cause(&self) -> Option<Error> {
        self.0.lock().as_ref().filter(|(.., at)| at.elapsed() <= REMEMBERED_FOR).map(|(_, cause, _)| cause.clone())
    }
}
