use std::any::Any;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use futures::future::BoxFuture;

use super::TxContext;
use crate::hub::{Delivery, delivery};
use crate::model::ParticipantId;
use crate::{Receipt, Result};

/// The work before COMMIT, in order. The first two repeat while listeners write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Learn what triggers captured.
    Collect,
    /// Run before-commit listeners.
    Listen,
    /// Fire deferred triggers. The first two then run again.
    FireDeferred,
    /// Close the transaction's entry in the change log.
    Seal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Committed,
    RolledBack,
    Unknown,
}

pub(crate) type Step<C> = Box<dyn for<'t, 'c> FnOnce(&'t mut TxContext<'c, C>) -> BoxFuture<'t, Result<()>> + Send>;

/// One store's, listener's or database's part in one transaction.
pub(crate) trait Participant<C>: Any + Send {
    /// How much is recorded so far, for a savepoint to return to.
    fn recorded(&self) -> usize {
        0
    }

    fn roll_back_to(&mut self, _recorded: usize) {}

    /// Work to do in the transaction at this stage, if any.
    fn step(&mut self, _stage: Stage) -> Option<Step<C>> {
        None
    }

    /// COMMIT comes next.
    fn prepared(&mut self) {}

    /// Its share of the commit, or of the rollback, for the route.
    fn finish(&mut self, _ending: Ending, _receipt: &mut Receipt) -> Option<Box<dyn Delivery>> {
        None
    }

    /// Runs the caller's code, last of all.
    fn report(&mut self, _ending: Ending, _metadata: &BTreeMap<String, String>) {}
}

/// An `on_commit` or `on_rollback` hook.
pub(super) struct Hook {
    pub on: Ending,
    pub run: Option<Box<dyn FnOnce() + Send>>,
    /// Its savepoint rolled back, which settles its ending whatever the transaction does.
    pub undone: bool,
}

impl<C> Participant<C> for Hook {
    fn recorded(&self) -> usize {
        1
    }

    fn roll_back_to(&mut self, recorded: usize) {
        self.undone |= recorded == 0;
    }

    fn report(&mut self, ending: Ending, _: &BTreeMap<String, String>) {
        let ending = if self.undone { Ending::RolledBack } else { ending };
        if let Some(run) = self.run.take().filter(|_| ending == self.on) {
            run();
        }
    }
}

/// Everyone enlisted in one transaction. Dropping it tells them the `ending`.
pub(super) struct Participants<C: 'static> {
    pub members: Vec<(ParticipantId, Box<dyn Participant<C>>)>,
    pub metadata: BTreeMap<String, String>,
    pub ending: Ending,
    prepared: bool,
}

impl<C> Participants<C> {
    pub fn new(ending: Ending) -> Self {
        Self { members: Vec::new(), metadata: BTreeMap::new(), ending, prepared: false }
    }

    pub fn prepare(&mut self) {
        if !std::mem::replace(&mut self.prepared, true) {
            self.members.iter_mut().for_each(|(_, member)| member.prepared());
        }
    }

    pub fn finish(&mut self) -> Receipt {
        if self.ending == Ending::Unknown && !self.prepared {
            tracing::warn!(
                "a borrowed TxContext was dropped without `prepare` or `rollback`, so reads may lack its writes until the feed \
                 brings them: end it with `prepare`, or call `Database::catch_up` after the commit"
            );
        }
        if self.ending != Ending::RolledBack {
            self.prepare();
        }
        let mut members = std::mem::take(&mut self.members);
        let mut receipt = Receipt::empty();
        let mut commit: Vec<_> =
            members.iter_mut().filter_map(|(_, member)| member.finish(self.ending, &mut receipt)).collect();
        delivery::deliver(&mut commit);
        for (_, member) in &mut members {
            if catch_unwind(AssertUnwindSafe(|| member.report(self.ending, &self.metadata))).is_err() {
                tracing::error!(ending = ?self.ending, "a hook or listener panicked after the transaction ended");
            }
        }
        receipt
    }
}

impl<C> Drop for Participants<C> {
    fn drop(&mut self) {
        self.finish();
    }
}
