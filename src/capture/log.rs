//! A database's change log, with the tasks that follow it, prune it and carry its wake-ups.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::retention::{keep_pruning, mark};
use super::{Purpose, Tail};
use crate::cache::Progress;
use crate::engine::{Dialect, Runner, side_pool};
use crate::hub::Hub;
use crate::schema::Inspector;
use crate::task::Task;
use crate::{Error, Result, task};

/// Whatever is open on the database holds it. Dropping the last stops the tasks.
pub(crate) struct ChangeLog<DB: Dialect> {
    pub runner: Arc<Runner<DB>>,
    pub inspector: Arc<Inspector<DB>>,
    /// Where its events go.
    pub hub: Arc<Hub>,
    /// `None` once shut down.
    tasks: Mutex<Option<Tasks>>,
}

struct Tasks {
    _pruner: Option<Task>,
    _wakeups: Task,
    follower: Option<Task>,
}

impl<DB: Dialect> ChangeLog<DB> {
    pub fn start(inspector: Arc<Inspector<DB>>) -> Result<Arc<Self>> {
        let (runner, hub) = (Arc::clone(&inspector.runner), Arc::clone(&inspector.hub));
        let retention = runner.options.retention.filter(|_| runner.is_set_up);
        let pruner = retention.map(|age| task::spawn(keep_pruning(Arc::clone(&runner), age))).transpose()?;
        let wakeups = task::spawn(carry_wakeups_until_closed(Arc::clone(&runner)))?;
        let tasks = Mutex::new(Some(Tasks { _pruner: pruner, _wakeups: wakeups, follower: None }));
        Ok(Arc::new(Self { runner, inspector, hub, tasks }))
    }

    /// Starts the process's one reader for the hub, unless it runs. Returns once that has moved `progress`, or is down.
    pub async fn follow(&self, progress: &Progress) -> Result<()> {
        match &mut *self.tasks.lock() {
            None => return Err(Error::invalid("the database has been shut down")),
            Some(Tasks { follower: Some(_), .. }) => {}
            Some(Tasks { follower, .. }) => {
                let tail = Tail::new(&self.inspector, Purpose::Caches, Vec::new(), None);
                *follower = Some(task::spawn(Arc::clone(&self.hub).follow(tail))?);
            }
        }
        self.hub.until_followed(progress, self.runner.pool.options().get_acquire_timeout()).await
    }

    /// Lets the stores have what was committed, and ends their streams.
    pub async fn shut_down(&self) {
        let now = Instant::now();
        let last_work = async {
            for progress in self.hub.all().iter().filter_map(|receiver| receiver.progress()) {
                let _ = progress.wait_until(|at| at.as_of >= now).await;
            }
            if self.runner.wakeups.has_woken_any() {
                let _ = mark(&self.runner).await;
            }
        };
        // Neither is needed for safety, so a database that is down must not hold up the exit.
        let _ = tokio::time::timeout(Duration::from_secs(2), last_work).await;
        self.tasks.lock().take();
        self.inspector.repairs.stop();
        self.hub.end();
    }
}

/// Connections outside the pool close with it. Otherwise they would keep a test's database from being dropped.
async fn carry_wakeups_until_closed<DB: Dialect>(runner: Arc<Runner<DB>>) {
    let pool = runner.pool.clone();
    let carry = DB::carry_wakeups(move || side_pool(&pool), Arc::clone(&runner.wakeups), runner.options.patience);
    let _ = runner.pool.close_event().do_until(carry).await;
    runner.pool.close_event().await;
    runner.close_side_connections().await;
}
