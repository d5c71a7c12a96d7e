//! Runs a caller's queries on PostgreSQL.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::{self, Write};
use std::time::Duration;

use futures::TryFutureExt;
use futures::future::BoxFuture;
use sqlx::encode::IsNull;
use sqlx::error::BoxDynError;
use sqlx::postgres::{PgArgumentBuffer, PgArguments, PgRow, PgTypeInfo};
use sqlx::{Arguments, AssertSqlSafe, Encode, Executor, PgConnection, Postgres, Row, Type};

use super::function::literal;
use super::{NO_TRANSACTION_TIMEOUT, side};
use crate::Result;
use crate::engine::dialect::Sql;
use crate::engine::{Capture, Carrier, Fetching, Home, Query, Reading, Sent, SideAnswer, SideQuery, Take, join};

/// Whether the relation `c`, as the snapshot has it, has since been made, truncated or rewritten.
const IS_REWRITTEN: &str = "(c.oid IS NULL OR c.relfilenode <> coalesce(pg_relation_filenode(c.oid), 0))";

pub(super) fn any_rewritten(home: &Home, mut stores: Vec<String>) -> Query {
    stores.sort();
    let tables = join(&stores, " UNION ", |store| {
        format!("SELECT to_regclass({})::oid", literal(&Postgres::table_of(home, store)))
    });
    any_rewritten_among(&tables)
}

/// `tables` is a query of their numbers. It has no parameters, so the server plans it once.
fn any_rewritten_among(tables: &str) -> Query {
    Query::new(format!(
        "WITH RECURSIVE tree (id) AS (({tables}) UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = id)
         SELECT 1 FROM tree LEFT JOIN LATERAL (SELECT * FROM pg_class WHERE oid = id OFFSET 0) c ON true WHERE {IS_REWRITTEN}"
    ))
}

/// Keeps what `Debug` prints of some arguments up to their values. sqlx shows their types in no other way.
struct Types<'a>(&'a mut Vec<u8>);

impl Write for Types<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if text == "buffer" && self.0.ends_with(b"], ") {
            return Err(fmt::Error);
        }
        self.0.extend_from_slice(text.as_bytes());
        Ok(())
    }
}

/// An argument that copies those before it, and then fails, so that it is not added.
struct Values<'a>(RefCell<&'a mut Vec<u8>>);

impl Type<Postgres> for Values<'_> {
    fn type_info() -> PgTypeInfo {
        <bool as Type<Postgres>>::type_info()
    }
}

impl Encode<'_, Postgres> for Values<'_> {
    fn encode_by_ref(&self, buffer: &mut PgArgumentBuffer) -> Result<IsNull, BoxDynError> {
        self.0.borrow_mut().extend_from_slice(buffer);
        Err(Box::new(fmt::Error))
    }
}

impl Reading for Postgres {
    type Run = ();

    const AFTER_OURS_FAILED: Option<&str> = Some("ROLLBACK TO flowstore_ours");

    fn begin_run(connection: &mut PgConnection, limit: Duration) -> BoxFuture<'_, Result<()>> {
        // The second timeout is for a process that goes silent. The run's own deadline comes first.
        let limit = limit.as_millis().clamp(1, i32::MAX as u128 - 2000);
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL statement_timeout = {limit}; \
             SET LOCAL idle_in_transaction_session_timeout = {}; {}; {NO_TRANSACTION_TIMEOUT}; SAVEPOINT flowstore_ours",
            limit + 2000,
            Self::SHORT_LOCK_WAITS,
        );
        Self::script(connection, begin)
    }

    fn end_run(connection: &mut PgConnection, (): ()) -> BoxFuture<'_, Result<()>> {
        Self::script(connection, "ROLLBACK".into())
    }

    fn any_rewritten_of(relations: &BTreeSet<i64>) -> Option<Query> {
        // The catalog's own have no file number.
        let tables = join(relations.range(16384..), " UNION ", |id| format!("SELECT {id}::oid"));
        (!tables.is_empty()).then(|| any_rewritten_among(&tables))
    }

    fn begin_read(tables: &[&str]) -> String {
        match tables {
            [] => "BEGIN READ ONLY".into(),
            // Locked before the snapshot is taken, since a table that is rewritten after that looks empty in it.
            // That is not in the query's order, so a long wait could deadlock a migration.
            _ => format!(
                "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {}; LOCK {} IN ACCESS SHARE MODE",
                Self::SHORT_LOCK_WAITS,
                tables.join(", ")
            ),
        }
    }

    fn send_script(connection: &mut PgConnection, sql: String) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(connection.execute(sqlx::raw_sql(AssertSqlSafe(sql))).map_ok(drop))
    }

    fn fetch(connection: &mut PgConnection, query: Sent<Self>, _: Take) -> Fetching<'_, Self> {
        connection.fetch_many(query)
    }

    fn write_arguments(arguments: &mut PgArguments, to: &mut Vec<u8>) -> usize {
        let start = to.len();
        let _stopped_at_the_values = write!(Types(to), "{arguments:?}");
        let length = to.len() - start;
        let _not_added = Arguments::add(arguments, Values(to.into()));
        length
    }

    fn are_null<'a>(
        _: &'a mut PgConnection,
        query: &'a Sent<Self>,
        numbers: Vec<usize>,
    ) -> BoxFuture<'a, sqlx::Result<Vec<bool>>> {
        let (mut bytes, mut nulls) = (Vec::new(), Vec::new());
        let types = Self::write_arguments(&mut query.arguments.clone(), &mut bytes);
        // Each value follows its length, which is -1 for NULL.
        let mut rest = &bytes[types..];
        while let Some((length, after)) = rest.split_first_chunk() {
            let length = usize::try_from(i32::from_be_bytes(*length)).ok();
            nulls.push(length.is_none());
            rest = after.get(length.unwrap_or(0)..).unwrap_or_default();
        }
        let found = numbers.iter().map(|number| nulls.get(number - 1) == Some(&true)).collect();
        Box::pin(async { Ok(found) })
    }

    fn show_values(row: &PgRow, see: &mut dyn FnMut(Option<&[u8]>)) {
        (0..row.len()).for_each(|place| see(row.try_get_raw(place).ok().and_then(|value| value.as_bytes().ok())));
    }

    fn side_sql(side: &SideQuery, with: Option<(&Carrier, &str)>) -> String {
        side::sql(side, with)
    }

    fn read_side<'a>(
        rows: &'a mut Fetching<'_, Self>,
        side: &'a SideQuery,
        carrier: Option<&'a Carrier>,
    ) -> BoxFuture<'a, sqlx::Result<Option<SideAnswer>>> {
        Box::pin(side::read(rows, side, carrier))
    }
}
