use std::fmt;
use std::sync::Arc;

type Cause = Arc<dyn std::error::Error + Send + Sync>;

/// `Result` with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Every failure of this crate. It is cheap to clone and keeps its cause as its source.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{details}")]
pub struct Error {
    details: Box<Details>,
    #[source]
    cause: Option<Shared>,
}

/// Lets `source()` give the cause itself, so that callers can downcast it.
#[derive(Clone, Debug)]
struct Shared(Cause);

impl std::ops::Deref for Shared {
    type Target = dyn std::error::Error + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

#[derive(Clone, Debug, PartialEq)]
struct Details {
    kind: Kind,
    message: String,
    store: Option<Arc<str>>,
    key: Option<String>,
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

    /// The source of this type, at any depth: `sqlx::Error`, say, or your listener's own.
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        std::iter::successors(std::error::Error::source(self), |&cause| cause.source())
            .find_map(|cause| cause.downcast_ref())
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
        let details = Details { kind, message: message.into(), store: None, key: None };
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
                Self { cause: Some(Shared(cause.into())), ..described }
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

    pub(crate) fn with_message(mut self, message: String) -> Self {
        self.details.message = message;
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

/// Whether a stream would only repeat itself by giving `b` after `a`.
pub(crate) fn are_alike<T>(a: &Result<T>, b: &Result<T>, is_same: impl Fn(&T, &T) -> bool) -> bool {
    match (a, b) {
        (Ok(a), Ok(b)) => is_same(a, b),
        (Err(a), Err(b)) => a.details == b.details,
        _ => false,
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.store, &self.key) {
            (Some(store), Some(key)) => write!(f, "store {store:?}, key {key:.200}: ")?,
            (Some(store), None) => write!(f, "store {store:?}: ")?,
            (None, Some(key)) => write!(f, "key {key:.200}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.message)
    }
}
