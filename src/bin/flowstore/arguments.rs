use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

/// Reads, writes and follows flowstore stores. Errors exit with 2.
#[derive(Parser)]
#[command(name = "flowstore", version)]
pub struct Arguments {
    /// The database: sqlite:FILE or postgres://…
    #[arg(long, global = true, env = "DATABASE_URL", hide_env_values = true)]
    pub url: Option<String>,

    /// The URL leads to PgBouncer in transaction mode
    #[arg(long, global = true)]
    pub transaction_pooler: bool,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Database(DatabaseCommand),
    /// Work with Avro schemas
    #[command(subcommand)]
    Schema(SchemaCommand),
}

#[derive(Subcommand)]
pub enum DatabaseCommand {
    #[command(flatten)]
    Entries(EntriesCommand),
    /// Print the stores, the tracked tables and the size of the change log
    Status,
    /// Delete old log rows and tombstones
    Prune {
        /// Such as 30m, 1h or 7d, counted from when a pruning or a clean shutdown first saw them
        #[arg(long, value_parser = humantime::parse_duration)]
        older_than: Duration,
    },
    /// Delete a managed store, with its entries and schemas
    Drop { store: String },
    /// Print the SQL that creates or upgrades flowstore's tables, without connecting
    Sql,
    /// Log what cached queries need of tables' changes, with triggers
    Track(TrackSettings),
    /// Log a table's keys and values too, for stores
    Adopt(AdoptSettings),
    /// Tell whether tables can be adopted or tracked, and whether capture is whole; exit with 1 on damage
    Check {
        /// By default, every table
        tables: Vec<String>,
    },
    /// Tell whether a query would be cached, why not, and which changes would drop it
    Explain {
        /// With its parameters as they are, such as $1
        #[arg(allow_hyphen_values = true)]
        sql: String,
    },
    /// Publish the change log to a broker until interrupted
    Relay(RelaySettings),
}

#[derive(Subcommand)]
pub enum EntriesCommand {
    /// Write a value, and create the store if it is new
    Put {
        store: String,
        #[arg(allow_negative_numbers = true)]
        key: String,
        /// The value, or - to read it from standard input
        #[arg(allow_negative_numbers = true)]
        json: String,
    },
    /// Print a value and its version; exit with 1 if there is none
    Get {
        store: String,
        /// Text, or for an adopted table the column's JSON value (an array if composite)
        #[arg(allow_negative_numbers = true)]
        key: String,
    },
    /// Remove a key
    Remove {
        store: String,
        #[arg(allow_negative_numbers = true)]
        key: String,
    },
    /// Write lines of {"key":…,"value":…} from standard input, all or none
    Import { store: String },
    /// Print each change as a line of JSON until interrupted
    Tail {
        store: String,
        /// Print every row first, and again after each reset
        #[arg(long)]
        snapshot: bool,
    },
}

impl DatabaseCommand {
    /// Whether it must leave the database as it is, whatever its format.
    pub fn only_looks(&self) -> bool {
        matches!(
            self,
            Self::Status
                | Self::Check { .. }
                | Self::Explain { .. }
                | Self::Adopt(AdoptSettings { print: true, .. })
                | Self::Track(TrackSettings { print: true, .. })
        )
    }

    /// Those that follow may be started before the first writer.
    pub fn may_create_database(&self) -> bool {
        use EntriesCommand::{Import, Put, Tail};
        matches!(self, Self::Entries(Put { .. } | Import { .. } | Tail { .. }) | Self::Relay(_))
    }
}

#[derive(Args)]
pub struct TrackSettings {
    /// The tables' names, as in SQL
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    pub tables: Vec<String>,
    /// Every table of the current schema that can be tracked; the others are listed with the cause
    #[arg(long)]
    pub all: bool,
    /// Only print the SQL, for review or a migration file
    #[arg(long)]
    pub print: bool,
    /// Make the triggers again, even if they are disabled
    #[arg(long)]
    pub repair: bool,
    /// Remove the triggers, and what they have logged
    #[arg(long, conflicts_with = "repair")]
    pub undo: bool,
}

#[derive(Args)]
pub struct AdoptSettings {
    /// The table's name, as in SQL
    pub table: String,
    /// Only print the SQL, for review or a migration file
    #[arg(long)]
    pub print: bool,
    /// Log only these columns and the key, rather than all
    #[arg(long, value_delimiter = ',', value_name = "A,B,…")]
    pub columns: Option<Vec<String>>,
    /// Log only the key of a row whose JSON is longer
    #[arg(long, value_name = "BYTES", conflicts_with = "old_values")]
    pub max_logged_value: Option<u64>,
    /// Log old rows too, for change sets
    #[arg(long)]
    pub old_values: bool,
    /// Allow row-level security, which this role must bypass
    #[arg(long)]
    pub sees_every_row: bool,
    /// Make the triggers again, and keep what they log
    #[arg(long, conflicts_with_all = ["columns", "max_logged_value", "old_values", "sees_every_row"])]
    pub repair: bool,
    /// Remove the triggers
    #[arg(long, conflicts_with_all = ["columns", "max_logged_value", "old_values", "sees_every_row", "repair"])]
    pub undo: bool,
}

#[derive(Args)]
pub struct RelaySettings {
    /// The broker: nats://HOST:PORT, or kafka://HOST:PORT,… in a build with the feature kafka
    #[arg(long, env = "FLOWSTORE_BROKER_URL", hide_env_values = true)]
    pub to: String,
    /// Relay only this store; may be repeated
    #[arg(long = "store")]
    pub stores: Vec<String>,
    /// What topics' names start with
    #[arg(long, default_value = "flowstore")]
    pub prefix: String,
    /// Relays with one name stand in for each other
    #[arg(long)]
    pub name: Option<String>,
}

#[derive(Subcommand)]
pub enum SchemaCommand {
    /// Check that the last schema may follow all the others; exit with 1 if not
    Check {
        /// OLD... NEW
        #[arg(required = true, num_args = 2..)]
        files: Vec<PathBuf>,
        #[arg(long, value_enum, default_value_t = Mode::Full)]
        mode: Mode,
        /// A file, or a folder with .avsc files at any depth, that the schemas refer to; may be repeated
        #[arg(long)]
        include: Vec<PathBuf>,
        /// The same for the old schemas, where what they refer to has changed too
        #[arg(long)]
        include_old: Vec<PathBuf>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Mode {
    /// New builds read old data
    Backward,
    /// Old builds read new data
    Forward,
    /// Both
    Full,
}
