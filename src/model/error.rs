use std::fmt;
use std::sync::Arc;

type Cause = Arc<dyn std::error::Error + Send + Sync>;

/// `Result` with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Every failure of this crate. It is cheap to clone.
///
/// Its message includes that of its cause, so `source` gives only what the message leaves out, and a report that prints
/// both says each thing once. [`downcast_ref`](Self::downcast_ref) finds the cause itself.
#[derive(Clone, Debug)]
pub struct Error {
    details: Box<Details>,
    cause: Option<Cause>,
}

/// A database's code for an error. As the source, it still shows through a user's error that hides ours.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("database error code {0}")]
pub(crate) struct DatabaseCode(pub String);

#[derive(Clone, Debug, PartialEq)]
struct Details {
    kind: Kind,
    message: String,
    store: Option<Arc<str>>,
    key: Option<String>,
    code: Option<DatabaseCode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Invalid,
    Conflict,
    Retryable,
    OutcomeUnknown,
    Undecodable,
    Gap,
    /// A gap after which versions may have gone back.
    Reset,
    Other,
}

impl Error {
    /// Wraps any error or message, for a loader, writer, codec or listener of your own.
    pub fn other(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::caused_by(Kind::Other, cause)
    }

    /// Like [`Error::other`], for a failure that may pass, such as a lost connection.
    pub fn retryable(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::caused_by(Kind::Retryable, cause)
    }

    /// Like [`Error::other`], for bytes that are not a value of the expected type.
    pub fn undecodable(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::caused_by(Kind::Undecodable, cause).context("does not decode")
    }

    /// Like [`Error::other`], for a write that found another version than it expected.
    pub fn conflict(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::caused_by(Kind::Conflict, cause)
    }

    /// The call, a setting or a value is wrong, or past a limit. The same call would fail again.
    pub fn is_invalid(&self) -> bool {
        self.details.kind == Kind::Invalid
    }

    /// A compare-and-set found another version. Read again before trying again.
    pub fn is_conflict(&self) -> bool {
        self.details.kind == Kind::Conflict
    }

    /// Nothing took effect, and the same call or a new transaction may succeed: a timeout,
    /// a lost connection, a deadlock.
    pub fn is_retryable(&self) -> bool {
        self.details.kind == Kind::Retryable
    }

    /// The transaction may or may not have committed. Caches find out by themselves.
    pub fn is_outcome_unknown(&self) -> bool {
        self.details.kind == Kind::OutcomeUnknown
    }

    /// A stored or published value does not decode as the store's type.
    pub fn is_undecodable(&self) -> bool {
        self.details.kind == Kind::Undecodable
    }

    /// A stream of plain deltas missed some changes.
    pub fn is_gap(&self) -> bool {
        matches!(self.details.kind, Kind::Gap | Kind::Reset)
    }

    /// A gap after which versions may also have gone back, as after a restore.
    pub fn is_reset(&self) -> bool {
        self.details.kind == Kind::Reset
    }

    /// The cause of this type, at any depth: `sqlx::Error`, say, or your listener's own.
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        causes(self).skip(1).find_map(|cause| cause.downcast_ref())
    }

    /// The store that the failure concerns.
    pub fn store(&self) -> Option<&str> {
        self.details.store.as_deref()
    }

    /// The key that the failure concerns, as JSON.
    pub fn key(&self) -> Option<&str> {
        self.details.key.as_deref()
    }

    pub(crate) fn new(kind: Kind, message: impl Into<String>) -> Self {
        let details = Details { kind, message: message.into(), store: None, key: None, code: None };
        Self { details: Box::new(details), cause: None }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(Kind::Invalid, message)
    }

    pub(crate) fn caused_by(kind: Kind, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        match cause.into().downcast::<Self>() {
            Ok(ours) if kind == Kind::Other => *ours,
            Ok(ours) => ours.with_kind(kind),
            Err(cause) => {
                let described = Self::new(kind, cause.to_string());
                Self { cause: Some(cause.into()), ..described }
            }
        }
    }

    /// What tracing may show of an error: messages can quote users' values.
    pub(crate) fn kind(&self) -> Kind {
        self.details.kind
    }

    pub(crate) fn with_kind(mut self, kind: Kind) -> Self {
        self.details.kind = kind;
        self
    }

    /// Words it as the database's refusal.
    pub(crate) fn refused(mut self, message: String, code: Option<String>) -> Self {
        (self.details.message, self.details.code) = (message, code.map(DatabaseCode));
        self
    }

    pub(crate) fn context(mut self, what: impl fmt::Display) -> Self {
        self.details.message = format!("{what}: {}", self.details.message);
        self
    }

    pub(crate) fn in_store(mut self, store: &str) -> Self {
        self.details.store.get_or_insert_with(|| store.into());
        self
    }

    pub(crate) fn at_key(mut self, key: &str) -> Self {
        self.details.key.get_or_insert_with(|| key.to_owned());
        self
    }
}

/// An error and all its causes, with those that `source` leaves out.
pub(crate) fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |error| match error.downcast_ref::<Error>() {
        Some(ours) => ours.cause.as_deref().map(|cause| cause as _),
        None => error.source(),
    })
}

/// Whether a stream would only repeat itself by giving `b` after `a`.
pub(crate) fn are_alike<T>(a: &Result<T>, b: &Result<T>, is_same: impl Fn(&T, &T) -> bool) -> bool {
    match (a, b) {
        (Ok(a), Ok(b)) => is_same(a, b),
        (Err(a), Err(b)) => a.details == b.details,
        _ => false,
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        if let Some(code) = &self.details.code {
            return Some(code);
        }
        // Some causes, such as sqlx's, quote their own source too.
        let cause = self.cause.as_deref()?;
        let told = cause.to_string();
        std::iter::successors(cause.source(), |&deeper| deeper.source())
            .find(|deeper| !told.contains(&deeper.to_string()))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.details.store, &self.details.key) {
            (Some(store), Some(key)) => write!(f, "store {store:?}, key {key:.200}: ")?,
            (Some(store), None) => write!(f, "store {store:?}: ")?,
            (None, Some(key)) => write!(f, "key {key:.200}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.details.message)
    }
}
