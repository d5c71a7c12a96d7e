use std::time::Duration;

use crate::{Error, Result};

/// A [`Database`](crate::sql::Database)'s settings.
#[derive(Clone, Debug)]
#[must_use]
pub struct DatabaseOptions {
    pub(crate) change_log: bool,
    pub(crate) poll_interval: Duration,
    pub(crate) retention: Option<Duration>,
    pub(crate) transaction_pooler: bool,
    pub(crate) set_up: bool,
    /// A server that takes this long to answer a quick statement is taken to be unreachable. Other deadlines are multiples of it.
    pub(crate) patience: Duration,
}

impl Default for DatabaseOptions {
    fn default() -> Self {
        Self {
            change_log: true,
            poll_interval: Duration::from_millis(100),
            retention: Some(Duration::from_secs(24 * 60 * 60)),
            transaction_pooler: false,
            set_up: true,
            patience: Duration::from_secs(10),
        }
    }
}

impl DatabaseOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether writes are logged and stores follow the log. On by default. Turn it off only if
    /// this handle is the stores' one user: nobody else hears of its writes, nor it of theirs.
    pub fn change_log(self, change_log: bool) -> Self {
        Self { change_log, ..self }
    }

    /// How often the log is read when nothing announces a commit. The default is 100 ms.
    pub fn poll_interval(self, poll_interval: Duration) -> Self {
        Self { poll_interval, ..self }
    }

    /// How long log rows and tombstones are kept, or `None` to leave pruning to others. The
    /// default is 24 hours. Among processes, the shortest wins.
    pub fn retention(self, retention: Option<Duration>) -> Self {
        Self { retention, ..self }
    }

    /// Set this behind PgBouncer in transaction mode. Statements then run inside transactions,
    /// and the log is followed by polling alone. Give a pool of your own
    /// `statement_cache_capacity(0)`.
    pub fn transaction_pooler(self, transaction_pooler: bool) -> Self {
        Self { transaction_pooler, ..self }
    }

    /// Whether opening creates or upgrades flowstore's tables, and a SQLite file. On by default.
    /// Without it, a database that needs either can only be looked at: `overview`, `stores`,
    /// `check`, and the SQL of an adoption.
    pub fn set_up(self, set_up: bool) -> Self {
        Self { set_up, ..self }
    }

    /// For this crate's own tests.
    #[cfg(feature = "testkit")]
    #[doc(hidden)]
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let times = [("poll_interval", Some(self.poll_interval)), ("retention", self.retention)];
        match times.iter().find(|(_, time)| time.is_some_and(|time| time.is_zero())) {
            Some((setting, _)) => Err(Error::invalid(format!("`{setting}` must be above zero"))),
            None => Ok(()),
        }
    }
}
