//! The seam between shared code and each database's SQL.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use sqlx::{Connection, Pool};

use super::{Capture, DatabaseOptions, Planning, Query, Row, Wakeups};
use crate::Result;

/// A database that flowstore supports: `sqlx::Sqlite` or `sqlx::Postgres`. Sealed.
pub trait Dialect: sqlx::Database + Sealed {}

/// All that a database implements. None of it is public API.
#[doc(hidden)]
pub trait Sealed: Sql + Capture + Planning {}

impl<DB: Sql + Capture + Planning> Sealed for DB {}

pub type ConnectOptions<DB> = <<DB as sqlx::Database>::Connection as Connection>::Options;

/// The folder of a temporary database, which goes when this is dropped.
pub type TempFolder = Option<Box<dyn Any + Send + Sync>>;

/// Where flowstore's tables are. Statements name it, since a caller may set any `search_path`.
#[derive(Clone, Default)]
pub struct Home {
    /// Quoted.
    pub schema: String,
    /// The role of the pool's connections.
    pub role: String,
}

impl std::fmt::Display for Home {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.schema)
    }
}

/// How to read flowstore's tables in a transaction whose caller may have taken another role.
pub enum Access {
    Direct,
    /// Between these two scripts.
    Switch {
        to_ours: String,
        back: String,
    },
    /// The transaction belongs to a login that may not.
    Denied,
}

/// How a transaction of ours stands to others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Isolation {
    /// Each statement sees what has committed by then.
    Plain,
    /// All of its statements see the same commits.
    Snapshot,
    /// Plain, with other set-up and upkeep kept out.
    Exclusive,
}

/// Writes to a managed store, sorted by key. No value is a removal.
pub struct Batch<'a> {
    pub home: &'a Home,
    pub store: &'a str,
    pub codec: &'a str,
    pub keys: Vec<String>,
    pub values: Vec<Option<Vec<u8>>>,
    pub logged: bool,
    /// Log the old values too. The keys are locked already.
    pub with_old: bool,
}

/// Which of the log's rows to read.
#[derive(Clone, Default)]
pub struct LogFilter {
    /// Empty for all.
    pub stores: Vec<String>,
    /// Set for queries, which need tracked tables' rows too, and the values of no store but these.
    pub values_of: Option<Vec<String>>,
}

/// The commits that one snapshot sees and an earlier one does not. Snapshots are written `xmin:xmax:pending,…`.
#[derive(Default)]
pub struct LogRange {
    pub since: String,
    /// Empty for now.
    pub until: String,
    /// Skips commits whose last version is no higher.
    pub after: i64,
    pub filter: LogFilter,
}

/// Some versions that one transaction logged.
#[derive(Clone, Copy)]
pub struct Span {
    pub transaction: i64,
    pub first: i64,
    pub last: i64,
}

/// Log rows to read in one statement.
pub struct LogPage {
    pub spans: Vec<Span>,
    pub filter: LogFilter,
    /// How many, at most.
    pub rows: usize,
}

/// The columns that a managed store's write logs. With `tags` after them, they are an entry, as `read_entry` takes it.
pub const MANAGED_COLUMNS: &str = "version, store, key, codec, value, old_codec, old_value";

/// What differs between databases. Every statement gives `bigint`, text or bytes.
#[doc(hidden)]
pub trait Sql: sqlx::Database {
    /// Gives a row unless the stored functions are older than this build's.
    const FUNCTIONS_ARE_CURRENT: &str;
    /// Gives a row if `flowstore_meta` exists and may be read.
    const HAS_META: &str;
    /// Gives the `Home`: that of the tables, or else where they would go.
    const HOME: &str;
    /// Gives the name of a publication that would send flowstore's tables to a subscriber.
    const PUBLISHES_NEW_TABLES: Option<&str>;
    /// How many of this process's transactions may write at once, where the database would have the rest poll for its lock.
    const WRITERS_AT_ONCE: Option<usize>;
    /// Where `BEGIN` keeps other writers out: gives entries with no values, for the first `$2` log rows after version `$1`.
    const KEYS_LOGGED_SINCE: Option<&str>;
    /// Rows have locks of their own. So a read may be overtaken unless it locks, and batches can deadlock.
    const LOCKS_ROWS: bool;
    /// One statement's error aborts its transaction, unless that has a savepoint.
    const ERROR_ABORTS: bool;
    /// `write` is one statement, which can commit by itself.
    const WRITES_IN_ONE_STATEMENT: bool;
    /// A log row names its transaction. Otherwise a transaction's own are those that nobody else can see yet.
    const LOG_NAMES_TRANSACTIONS: bool;
    /// Ends a SELECT of rows to delete, so that it passes over those that others have locked.
    const SKIP_LOCKED: &str;
    /// Waits for the transactions that have written a managed store, where ours has not done so by beginning.
    const AWAIT_WRITERS: Option<&str>;
    /// Begins a user's transaction.
    const BEGIN: &str;
    /// A connection can be dropped or go silent, so each wait for it needs a deadline.
    const CAN_GO_SILENT: bool;
    /// Cancels the statements that start with `$1` and have run for `$2` milliseconds, where closing their connections does not.
    const CANCEL: Option<&str>;
    /// An expression: milliseconds since 1970.
    const NOW: &str;
    /// An expression: the number that a receipt for this transaction waits for, or 0.
    const TRANSACTION: &str;
    /// An expression: the number that a receipt for everything that has committed waits for.
    const ALL_COMMITTED: &str;
    /// An expression: a number above that of every transaction that is running.
    const BARRIER: &str;
    /// Gives the low 32 bits of each running transaction's number that belongs to another database.
    const RUNNING_ELSEWHERE: &str;
    /// An expression that changes when the database is restored elsewhere or promoted.
    const ORIGIN: &str;
    /// Gives a time that changes with each recovery from a crash, and not with a clean restart.
    const RECOVERED_AT: Option<&str>;
    /// Gives a row unless a restore is still filling flowstore's tables.
    const IS_RESTORED: &str;
    /// Its first row tells this database from its copies, for as long as its server runs.
    const ADDRESS: &str;
    /// Fires the triggers that wait for the commit, where there are such.
    const FIRE_DEFERRED: Option<&str>;
    /// Marks where this transaction's log rows end, and with `$1` where they begin. Not needed
    /// where log rows know their transaction.
    const SEAL: Option<&str>;

    /// Creates flowstore's tables, or upgrades those of an older format. Running it twice is harmless.
    fn setup_sql() -> &'static str;

    fn connect_options(url: &str, options: &DatabaseOptions) -> Result<(ConnectOptions<Self>, TempFolder)>;

    /// Begins a transaction of ours, in which each statement may take as long as `limit`.
    /// The server ends it if this process is silent for longer than `patience`.
    fn begin_own(isolation: Isolation, limit: Duration, patience: Duration) -> String;

    /// For the rest of a transaction of ours: finds flowstore's tables first.
    fn use_home(home: &Home) -> String;

    /// For the rest of a transaction of ours: gives up soon on a table's lock, since others queue behind the request.
    const SHORT_LOCK_WAITS: &str;

    fn access<'a>(connection: &'a mut Self::Connection, home: &'a Home) -> BoxFuture<'a, Result<Access>>;

    /// Gives key, version, codec and value of store `$1`'s rows whose keys are in the list `$2`.
    fn load_all(home: &Home) -> String;

    /// Makes a database fit for flowstore, or refuses it.
    fn prepare(connection: &mut Self::Connection) -> BoxFuture<'_, Result<()>>;

    fn rows(connection: &mut Self::Connection, query: Query) -> BoxStream<'_, Result<Row>>;

    /// For a read. It does not wait to hear that no more rows follow.
    fn first_row(connection: &mut Self::Connection, query: Query) -> BoxFuture<'_, Result<Option<Row>>>;

    /// Runs statements that take no parameters.
    fn script(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, Result<()>>;

    /// Fails unless the connection is in a transaction that can commit.
    fn ensure_open(connection: &mut Self::Connection) -> BoxFuture<'_, Result<()>>;

    /// Whether this error from COMMIT proves that nothing was committed.
    fn proves_rollback(code: &str) -> bool;

    /// Gives each key, its version, the transaction's number if known, and the time. Gives none if the store was dropped.
    fn write(batch: Batch<'_>) -> Query;

    /// Locks the keys, absent ones too, and gives key, version, codec and value of those with a row.
    fn lock(home: &Home, store: &str, sorted_keys: Vec<String>) -> Query;

    /// Gives for each entry in the range the last version of its commit and the entry, and one row with a null
    /// and the head, as JSON in the third column. All from one snapshot, in any order. If the range has more than
    /// 2,000 rows or 4 MiB, the head says `backlog`, and entries are missing.
    fn poll_log(witness: [u64; 3], range: Option<LogRange>) -> Query;

    /// Gives for each store of each commit, in order: the commit's last version, the store, its
    /// `Span`, and its rows and bytes.
    fn list_log(range: LogRange, limit: u64) -> Query;

    /// Gives entries, by span and version.
    fn read_page(page: LogPage) -> Query;

    /// Gives this transaction's number, the time and the entry for each of its log rows above a version, in order.
    /// `with_others` adds those of every other table, which may lack their values.
    fn own_entries(home: &Home, above: i64, stores: Vec<String>, with_others: bool) -> Query;

    /// Deletes up to 1,000 log rows of transactions below `$1` and not in the list `$2`, if the
    /// horizon is still `$3`. Gives the version of each, and its store if it was a TRUNCATE.
    fn prune_log() -> Query;

    /// Each rids up to 10,000 rows of another server's transaction numbers, and gives a row for each.
    fn forget_transactions() -> Vec<Query> {
        Vec::new()
    }

    /// Carries wake-ups to and from other processes, where the database can.
    fn carry_wakeups(
        _pool: impl Fn() -> Pool<Self> + Send + 'static,
        _wakeups: Arc<Wakeups>,
        _patience: Duration,
    ) -> BoxFuture<'static, ()> {
        Box::pin(async {})
    }
}

/// Both databases refuse a statement of a gigabyte, so a larger batch is sent in pieces.
pub const LARGEST_STATEMENT: usize = 256 * 1024 * 1024;
