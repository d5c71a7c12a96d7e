//! Learns which tables a run read from the locks that its transaction holds at the end.
//!
//! That finds tables behind views, policies and functions, and works with cached statements. Our own
//! reads run in a savepoint, and rolling that back drops their locks and keeps the snapshot.
//!
//! The invariant: the savepoint exists throughout, and while it is our turn it holds no lock of the function's.
//!
//! | Locks would miss a read by | So |
//! |---|---|
//! | a parallel worker | there are none |
//! | an IMMUTABLE function, once it is folded into a cached plan | plans are discarded first, if there is such a function |
//! | a block whose exception handler ran | each table's scans are counted too, if there is such a function |

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::BoxFuture;
use sqlx::{PgConnection, Postgres, SqlStr};

use super::NO_TRANSACTION_TIMEOUT;
use super::function::literal;
use crate::engine::dialect::Sql;
use crate::engine::read_tracking::ReadTracking;
use crate::engine::{Capture, Catalog, Home, OurRead, Query, TableRead, join};
use crate::{Error, Result};

pub struct Run {
    turn: Whose,
    has_queries: bool,
    counts_scans: bool,
    /// The tables whose count rose during the function's turns.
    scanned: BTreeSet<i64>,
}

/// Whose statement came last.
enum Whose {
    /// With whether the savepoint holds locks that must not count. A run begins so.
    Ours(OurRead),
    /// With each table's scans before it, if those are counted.
    Theirs(BTreeMap<i64, i64>),
}

const SCANS: &str = "
    SELECT coalesce(indrelid, c.oid)::bigint, sum(scans)::bigint
    FROM pg_class c LEFT JOIN pg_index ON indexrelid = c.oid, pg_stat_get_xact_numscans(c.oid) scans
    WHERE c.oid >= 16384 AND scans > 0 GROUP BY 1";

/// Whether the relation `c`, as the snapshot has it, has since been made, truncated or rewritten.
const IS_REWRITTEN: &str = "(c.oid IS NULL OR c.relfilenode <> coalesce(pg_relation_filenode(c.oid), 0))";

impl Run {
    async fn scans(&self, connection: &mut PgConnection) -> Result<BTreeMap<i64, i64>> {
        let rows = if self.counts_scans { Query::new(SCANS).all::<Postgres>(connection).await? } else { Vec::new() };
        rows.into_iter().map(|mut row| Ok((row.int()?, row.int()?))).collect()
    }

    async fn end_turn(&mut self, connection: &mut PgConnection) -> Result<()> {
        match &self.turn {
            Whose::Ours(OurRead::MayCount) => {}
            Whose::Ours(OurRead::MustNotCount) => {
                Postgres::script(connection, "ROLLBACK TO flowstore_ours".into()).await?
            }
            Whose::Theirs(before) => {
                let now = self.scans(connection).await?;
                self.scanned.extend(
                    now.iter().filter(|(table, scans)| before.get(table) != Some(scans)).map(|(table, _)| table),
                );
            }
        }
        Ok(())
    }
}

/// It has no parameters, so the server plans it once. Predicate locks are left out, since they outlive their transaction.
fn locked(home: &Home, scanned: &BTreeSet<i64>) -> Query {
    let name = |class: &str| {
        format!(
            "CASE {class}.relnamespace::regnamespace::text WHEN {} THEN '' ELSE {class}.relnamespace::regnamespace || '.' END \
             || quote_ident({class}.relname)",
            literal(&home.schema)
        )
    };
    Query::new(format!(
        "SELECT {IS_REWRITTEN}::int, to_json(({}) || ARRAY(
             SELECT {} FROM pg_partition_ancestors(c.oid) JOIN pg_class p ON p.oid = relid WHERE c.relispartition AND p.oid <> c.oid))::text
         FROM (SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND relation >= 16384 AND mode <> 'SIReadLock'{}) read (id)
         LEFT JOIN LATERAL (SELECT * FROM pg_class WHERE oid = id OFFSET 0) c ON true
         WHERE c.oid IS NULL OR c.relkind NOT IN ('i', 'I', 't', 'v', 'c')",
        name("c"),
        name("p"),
        join(scanned, "", |table| format!(" UNION SELECT {table}::oid")),
    ))
}

pub(super) fn any_rewritten(home: &Home, mut stores: Vec<String>) -> Query {
    stores.sort();
    let tables = join(&stores, " UNION ", |store| {
        format!("SELECT to_regclass({})::oid", literal(&Postgres::table_of(home, store)))
    });
    Query::new(format!(
        "WITH RECURSIVE tree (id) AS (({tables}) UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = id)
         SELECT 1 FROM tree LEFT JOIN LATERAL (SELECT * FROM pg_class WHERE oid = id OFFSET 0) c ON true WHERE {IS_REWRITTEN}"
    ))
}

impl ReadTracking for Postgres {
    type Run = Run;
    type Memory = ();

    const AFTER_OURS_FAILED: Option<&str> = Some("ROLLBACK TO flowstore_ours");

    // Languages 12 and 13 are `internal` and C. A row's xmin changes with the row.
    const CATALOG: &str = r"
        WITH functions AS (
            SELECT oid, xmin, prosrc, provolatile, prolang FROM pg_proc
            WHERE oid >= 16384 AND prorettype <> 'trigger'::regtype AND NOT starts_with(proname, 'flowstore_')
        ), versions (version) AS (
            SELECT xmin FROM functions UNION ALL SELECT xmin FROM pg_policy
            UNION ALL SELECT unnest(ARRAY[r.xmin, c.xmin]) FROM pg_rewrite r JOIN pg_class c ON c.oid = ev_class
                WHERE r.oid >= 16384 AND relkind = 'v'
        )
        SELECT (SELECT concat(count(*), '/', sum(hashtext(version::text))) FROM versions),
            EXISTS (SELECT FROM functions WHERE provolatile = 'i' AND prolang NOT IN (12, 13) AND prosrc ~* '^$|\mfrom\M')::int,
            EXISTS (SELECT FROM functions WHERE prosrc ~* '\mexception\s+when\M')::int";

    fn begin_run(connection: &mut PgConnection, catalog: Catalog, limit: Duration) -> BoxFuture<'_, Result<Run>> {
        // The second timeout is for a process that goes silent. The run's own deadline comes first.
        let limit = limit.as_millis().clamp(1, i32::MAX as u128 - 2000);
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL max_parallel_workers = 0; \
             SET LOCAL statement_timeout = {limit}; SET LOCAL idle_in_transaction_session_timeout = {}{}; \
             {}; {NO_TRANSACTION_TIMEOUT}; SAVEPOINT flowstore_ours",
            limit + 2000,
            if catalog.has_folded_reads { "; DISCARD PLANS" } else { "" },
            Self::SHORT_LOCK_WAITS,
        );
        Box::pin(async move {
            Self::script(connection, begin).await?;
            Ok(Run {
                turn: Whose::Ours(OurRead::MayCount),
                has_queries: false,
                counts_scans: catalog.has_caught_reads,
                scanned: BTreeSet::new(),
            })
        })
    }

    fn before_ours<'a>(connection: &'a mut PgConnection, run: &'a mut Run, read: OurRead) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            if matches!(run.turn, Whose::Theirs(_)) {
                run.end_turn(connection).await?;
                // The release hands the function's locks to the transaction.
                Self::script(connection, "RELEASE flowstore_ours; SAVEPOINT flowstore_ours".into()).await?;
            }
            if !matches!(run.turn, Whose::Ours(OurRead::MustNotCount)) {
                run.turn = Whose::Ours(read);
            }
            Ok(())
        })
    }

    fn before_theirs<'a>(
        connection: &'a mut PgConnection,
        run: &'a mut Run,
        (): &'a (),
        sql: SqlStr,
    ) -> BoxFuture<'a, Result<SqlStr>> {
        Box::pin(async move {
            if !matches!(run.turn, Whose::Theirs(_)) {
                run.end_turn(connection).await?;
                (run.turn, run.has_queries) = (Whose::Theirs(run.scans(connection).await?), true);
            }
            Ok(sql)
        })
    }

    fn tables_read<'a>(
        connection: &'a mut PgConnection,
        run: &'a mut Run,
        home: &'a Home,
        stores: Vec<String>,
    ) -> BoxFuture<'a, Result<Option<Vec<TableRead>>>> {
        Box::pin(async move {
            if !stores.is_empty() && any_rewritten(home, stores).optional::<Self>(connection).await?.is_some() {
                return Ok(None);
            }
            let mut tables = Vec::new();
            if run.has_queries {
                run.end_turn(connection).await?;
                for mut row in locked(home, &run.scanned).all::<Self>(connection).await? {
                    if row.flag()? {
                        return Ok(None);
                    }
                    tables.push(TableRead::Named(serde_json::from_str(&row.text()?).map_err(Error::other)?));
                }
            }
            Ok(Some(tables))
        })
    }

    fn end_run(connection: &mut PgConnection, _: Run) -> BoxFuture<'_, Result<()>> {
        Self::script(connection, "ROLLBACK".into())
    }
}
