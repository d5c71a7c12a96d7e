use std::any::Any;
use std::collections::BTreeMap;

use derive_where::derive_where;

use super::driver::DynTransaction;
use super::participant::{Hook, Participants};
use super::{Ending, Participant, SavepointStep, Transaction};
use crate::model::ParticipantId;
use crate::{Error, Result};

/// The caller's transaction, with the writes of any number of stores enlisted on it.
///
/// `C` is the driver's connection. Nothing is cached or published until the commit. Dropping a
/// context that owns its transaction rolls back. Leave `COMMIT`, `ROLLBACK` and savepoints to it: do not send them through
/// [`connection`](Self::connection).
#[derive_where(Debug)]
#[derive_where(skip_inner(Debug))]
#[must_use = "a transaction that is dropped rolls back"]
pub struct TxContext<'c, C: 'static> {
    pub(super) handle: Held<'c, C>,
    pub(super) participants: Participants<C>,
    /// The caller has had the connection since the transaction was last seen to be open.
    unverified: bool,
    /// A statement of ours was started and has not ended.
    in_statement: bool,
    /// Counts lendings and statements of ours, to tell whether anything can have changed.
    uses: u64,
    /// How often the caller has had the connection.
    lendings: u64,
    /// A database began it.
    pub(crate) has_database: bool,
    /// The caller's SQL has run, or a write to an adopted table.
    pub(crate) may_fire_triggers: bool,
    /// Which database it runs on, once one has asked.
    pub(crate) address: Option<String>,
    failure: Option<Error>,
    savepoints: usize,
}

pub(super) enum Held<'c, C> {
    Owned(Box<dyn DynTransaction<C>>),
    Borrowed(&'c mut C),
}

impl<C: Send + 'static> TxContext<'static, C> {
    /// Takes over an open transaction, such as `pool.begin().await?`.
    pub fn new(transaction: impl Transaction<Connection = C>) -> Self {
        Self::with_handle(Held::Owned(Box::new(transaction)), false)
    }
}

impl<'c, C: Send + 'static> TxContext<'c, C> {
    /// Joins a transaction that someone else commits, such as an ORM's closure. End with
    /// [`prepare`](Self::prepare) or [`rollback`](Self::rollback). Dropping it means "outcome
    /// unknown", since its owner may still commit. Before-commit listeners run only in `prepare`.
    pub fn borrowed(connection: &'c mut C) -> Self {
        Self::with_handle(Held::Borrowed(connection), true)
    }

    fn with_handle(handle: Held<'c, C>, lent: bool) -> Self {
        let if_dropped = if matches!(handle, Held::Owned(_)) { Ending::RolledBack } else { Ending::Unknown };
        Self {
            handle,
            participants: Participants::new(if_dropped),
            unverified: lent,
            in_statement: false,
            uses: u64::from(lent),
            lendings: u64::from(lent),
            has_database: false,
            may_fire_triggers: lent,
            address: None,
            failure: None,
            savepoints: 0,
        }
    }

    /// Lends the connection, for your own statements.
    pub fn connection(&mut self) -> &mut C {
        self.unverified = true;
        self.lendings += 1;
        self.may_fire_triggers = true;
        self.uses += 1;
        self.handle.connection()
    }

    /// Lends the transaction itself, unless it is borrowed.
    pub(crate) fn lend_transaction(&mut self) -> Option<&mut dyn Any> {
        self.connection();
        match &mut self.handle {
            Held::Owned(transaction) => Some(&mut **transaction),
            Held::Borrowed(_) => None,
        }
    }

    /// Runs `hook` after the commit, once caches have it. Its panic is caught.
    ///
    #[doc = with_scores!()]
    /// let (mut tx, (send, mail)) = (db.begin(), std::sync::mpsc::channel());
    /// tx.on_commit(move || send.send("welcome").unwrap());
    /// assert!(mail.try_recv().is_err());
    /// tx.commit().await?;
    /// assert_eq!(mail.try_recv(), Ok("welcome"));
    /// # Ok(()) }
    /// ```
    pub fn on_commit(&mut self, hook: impl FnOnce() + Send + 'static) {
        self.add_hook(Ending::Committed, Box::new(hook));
    }

    /// Runs `hook` when the transaction ends, if it or the enclosing savepoint rolled back.
    /// When the outcome is unknown, neither kind of hook runs.
    pub fn on_rollback(&mut self, hook: impl FnOnce() + Send + 'static) {
        self.add_hook(Ending::RolledBack, Box::new(hook));
    }

    fn add_hook(&mut self, on: Ending, run: Box<dyn FnOnce() + Send>) {
        self.participants.members.push((ParticipantId::new(), Box::new(Hook { on, run: Some(run), undone: false })));
    }

    /// Attaches a fact, such as who acted, for listeners to read in their change sets.
    pub fn set_metadata(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.participants.metadata.insert(name.into(), value.into());
    }

    /// Runs `work` in a savepoint. If it fails, its writes are undone and never published, and the
    /// transaction goes on.
    ///
    #[doc = with_scores!()]
    /// let mut tx = db.begin();
    /// scores.put(&mut tx, "bob", 1).await?;
    /// let undone = tx.savepoint(async |tx| {
    ///     scores.remove(tx, "bob").await?;
    ///     Err::<(), _>(flowstore::Error::other("on second thoughts"))
    /// }).await;
    /// tx.commit().await?;
    /// assert!(undone.is_err() && scores.get("bob").await?.is_some());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// That of `work`, or of the database. A borrowed context has no savepoints.
    ///
    /// # Cancel safety
    /// If this is cancelled, the transaction can only roll back.
    pub async fn savepoint<T, E: From<Error>>(
        &mut self,
        work: impl AsyncFnOnce(&mut TxContext<'_, C>) -> Result<T, E>,
    ) -> Result<T, E> {
        if matches!(self.handle, Held::Borrowed(_)) {
            return Err(Error::invalid("a borrowed TxContext has no savepoints").into());
        }
        self.ensure_usable().await?;
        let depth = self.savepoints + 1;
        self.run_savepoint(SavepointStep::Create(depth)).await?;
        self.savepoints = depth;
        let recorded: Vec<usize> = self.participants.members.iter().map(|(_, member)| member.recorded()).collect();

        let mut result = work(self).await;
        if result.is_ok() {
            let usable = if self.savepoints == depth { self.ensure_usable().await } else { Err(cancelled()) };
            result = usable.map_err(E::from).and(result);
        }
        if result.is_ok() {
            self.run_savepoint(SavepointStep::Release(depth)).await?;
        } else {
            for (index, (_, member)) in self.participants.members.iter_mut().enumerate() {
                member.roll_back_to(recorded.get(index).copied().unwrap_or(0));
            }
            self.failure = None;
            self.run_savepoint(SavepointStep::Rollback(depth)).await?;
        }
        self.savepoints = depth - 1;
        result
    }

    async fn run_savepoint(&mut self, step: SavepointStep) -> Result<()> {
        self.statement();
        let result = match &mut self.handle {
            Held::Owned(transaction) => transaction.savepoint(step).await,
            Held::Borrowed(_) => Ok(()),
        };
        self.end_statement(result)
    }

    /// Fails if the transaction can only roll back.
    pub(crate) async fn ensure_usable(&mut self) -> Result<()> {
        if self.in_statement {
            return Err(cancelled());
        }
        if let Some(failure) = &self.failure {
            return Err(failure.clone().context("the transaction can only roll back, after an earlier failure"));
        }
        if let (Held::Owned(transaction), true) = (&mut self.handle, self.unverified) {
            self.in_statement = true;
            let open = transaction.ensure_open().await;
            self.end_statement(open)?;
            self.unverified = false;
        }
        Ok(())
    }

    pub(super) fn ensure_no_open_savepoint(&self) -> Result<()> {
        if self.savepoints > 0 { Err(cancelled()) } else { Ok(()) }
    }

    /// For a borrowed context, which cannot check itself: whether it is due a check.
    pub(crate) fn is_unverified(&self) -> bool {
        self.unverified
    }

    /// The same, for one who is certain to make that check.
    pub(crate) fn take_unverified(&mut self) -> bool {
        std::mem::take(&mut self.unverified)
    }

    /// The connection, for a statement that may take effect unrecorded until `end_statement`.
    pub(crate) fn statement(&mut self) -> &mut C {
        self.in_statement = true;
        self.uses += 1;
        self.handle.connection()
    }

    /// An error from before any statement was sent leaves the transaction usable.
    pub(crate) fn end_statement<T>(&mut self, result: Result<T>) -> Result<T> {
        if let (true, Err(error)) = (std::mem::take(&mut self.in_statement), &result) {
            self.fail(error);
        }
        result
    }

    pub(crate) fn fail(&mut self, error: &Error) {
        self.failure.get_or_insert_with(|| error.clone());
    }

    /// Why it can only roll back, if a statement of ours has failed.
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub(crate) fn uses(&self) -> u64 {
        self.uses
    }

    pub(crate) fn was_lent(&self) -> bool {
        self.lendings > 0
    }

    pub(crate) fn lendings(&self) -> u64 {
        self.lendings
    }

    pub(crate) fn metadata(&self) -> &BTreeMap<String, String> {
        &self.participants.metadata
    }

    pub(crate) fn is_enlisted(&self, id: ParticipantId) -> bool {
        self.participants.members.iter().any(|(other, _)| *other == id)
    }

    /// The participant with this id, enlisted now if it was not yet.
    pub(crate) fn enlist<P: Participant<C>>(&mut self, id: ParticipantId, new: impl FnOnce() -> P) -> &mut P {
        let members = &mut self.participants.members;
        let index = members.iter().position(|(other, _)| *other == id).unwrap_or_else(|| {
            members.push((id, Box::new(new())));
            members.len() - 1
        });
        let member: &mut dyn Any = &mut *members[index].1;
        member.downcast_mut().expect("an id always names one type of participant")
    }
}

impl<C: 'static> Held<'_, C> {
    fn connection(&mut self) -> &mut C {
        match self {
            Self::Owned(transaction) => transaction.connection(),
            Self::Borrowed(connection) => connection,
        }
    }
}

fn cancelled() -> Error {
    Error::invalid("the transaction can only roll back: one of its operations was cancelled midway")
}
