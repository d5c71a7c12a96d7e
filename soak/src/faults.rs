//! The kinds of fault, and what each one excuses.
//!
//! To add one, give it a variant here, and in `inflict.rs` say when it is possible and how it is done.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Fault {
    /// SIGKILL to a writer
    KillWriter,
    /// SIGKILL to the change streams' consumers, whose successors resume from the saved cursors
    KillConsumer,
    /// SIGSTOP to a follower while the writers go on, so that it then reads a backlog
    StallFollower,
    /// PostgreSQL ends some sessions
    TerminateBackends,
    /// SIGKILL to a relay
    KillRelay,
    /// SIGKILL to the broker
    RestartBroker,
    /// PostgreSQL stops immediately, under load
    Crash,
    /// PostgreSQL stops immediately, and then hands out transaction ids that followers have seen
    IdleCrash,
    /// An older backup is restored in one transaction, under load
    Restore,
    /// An older dump is restored statement by statement, under reads
    SlowRestore,
    /// Every open connection to PostgreSQL goes silent, many in the middle of a load
    Silence,
    /// The adopted table is altered, rewritten and rebuilt, under load
    Migrate,
    /// A migration holds one of a mirror's tables for long, and then alters the other, under reads
    SlowMigrate,
    /// The adopted tables are written with their triggers disabled, or on SQLite dropped, under load
    DisableTriggers,
    /// The log is pruned past the cursor of a copy that is kept by snapshots
    Prune,
}

impl Fault {
    pub fn label(self) -> &'static str {
        match self {
            Self::KillWriter => "killed writers",
            Self::KillConsumer => "killed consumers",
            Self::StallFollower => "stalled followers",
            Self::TerminateBackends => "terminated backends",
            Self::KillRelay => "killed relays",
            Self::RestartBroker => "broker restarts",
            Self::Crash => "crashes",
            Self::IdleCrash => "idle crashes",
            Self::Restore => "restores",
            Self::SlowRestore => "slow restores",
            Self::Silence => "silences",
            Self::Migrate => "migrations",
            Self::SlowMigrate => "slow migrations",
            Self::DisableTriggers => "disabled triggers",
            Self::Prune => "prunings",
        }
    }

    /// Whether it undoes commits. Every reader must then get a reset, after which versions may go back.
    pub fn restores(self) -> bool {
        matches!(self, Self::Restore | Self::SlowRestore)
    }

    pub fn is_ddl(self) -> bool {
        matches!(self, Self::Migrate | Self::SlowMigrate | Self::DisableTriggers)
    }

    /// Whether writes can go unlogged for a while. Once a store has noticed that, its writes fail.
    pub fn damages_capture(self) -> bool {
        matches!(self, Self::Migrate | Self::DisableTriggers)
    }

    /// Whether the database answers every read meanwhile. Then so must flowstore, but for mirrors.
    pub fn spares_reads(self) -> bool {
        matches!(self, Self::SlowMigrate | Self::DisableTriggers)
    }

    /// Whether readers may get a reset. The restart of a server explains one, since it can lose commits or messages.
    pub fn may_reset(self) -> bool {
        self.restores()
            || self.is_ddl()
            || matches!(self, Self::Crash | Self::IdleCrash | Self::RestartBroker | Self::Prune)
    }

    /// The others share a round, in which any reset fails the soak.
    pub fn has_own_round(self) -> bool {
        self.may_reset() || self == Self::Silence
    }
}

/// Takes the fault that has the round to itself, if any.
pub fn round_label(round: Option<Fault>) -> &'static str {
    round.map_or("mixed faults", Fault::label)
}
