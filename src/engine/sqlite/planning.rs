//! Asks SQLite about a caller's query. The program that it compiles to shows each table that it opens, behind any views.

use std::collections::BTreeSet;

use futures::future::BoxFuture;
use sqlx::{AssertSqlSafe, Executor, Row as _, Sqlite, SqliteConnection};

use crate::Result;
use crate::engine::planning::is_among;
use crate::engine::{
    Calls, Capture, Column, GapKind, Grammar, Home, Inventory, Planning, Query, Relation, Sent, Verdict, join,
    quote_name,
};

/// Those of dates take "now" from any argument, even a stored one.
const CLOCK_OR_RANDOM: &str = "current_date current_time current_timestamp date datetime julianday random randomblob \
                               strftime time timediff unixepoch";
const SESSION: &str = "changes last_insert_rowid total_changes";

/// Gives each name of `$1` that is a function's: whether all that it can mean read only their arguments, and whether any
/// aggregates. The flag is DETERMINISTIC.
const FUNCTIONS: &str = "
    SELECT lower(name), min(flags & 2048 <> 0 OR builtin AND type <> 's'), max(type <> 's') FROM pragma_function_list
    WHERE lower(name) IN (SELECT value FROM json_each($1)) GROUP BY 1";

/// Gives a row if one of the names `$2` is the rowid of one of the tables `$1`, and is not its key. VACUUM renumbers those.
const LOOSE_ROWID: &str = "
    SELECT 1 FROM json_each($1) t, json_each($2) word
    WHERE NOT EXISTS (SELECT 1 FROM pragma_table_xinfo(t.value, 'main') WHERE lower(name) = word.value)
        AND (NOT EXISTS (SELECT 1 FROM pragma_table_xinfo(t.value, 'main') WHERE pk)
             OR EXISTS (SELECT 1 FROM pragma_index_list(t.value, 'main') WHERE origin = 'pk'))";

#[derive(Debug)]
struct Instruction {
    opcode: String,
    numbers: [i64; 4],
    text: String,
}

/// `sql` must be one statement.
async fn explain(connection: &mut SqliteConnection, sql: &str) -> Result<Vec<Instruction>> {
    // Not kept prepared, since SQLite does not compile an EXPLAIN again after DDL.
    let rows = connection.fetch_all(sqlx::raw_sql(AssertSqlSafe(format!("EXPLAIN {sql}")))).await?;
    let read = |row: sqlx::sqlite::SqliteRow| {
        let [p1, p2, p3, p5] = ["p1", "p2", "p3", "p5"].map(|name| row.try_get_unchecked(name));
        let text = String::from_utf8_lossy(&row.try_get_unchecked::<Vec<u8>, _>("p4")?).into_owned();
        Ok(Instruction { opcode: row.try_get("opcode")?, numbers: [p1?, p2?, p3?, p5?], text })
    };
    rows.into_iter().map(read).collect()
}

fn writes(program: &[Instruction]) -> bool {
    program.iter().any(|it| it.opcode == "Transaction" && it.numbers[1] != 0)
}

/// A virtual table is named only by its address.
async fn is_json_table(connection: &mut SqliteConnection, address: &str) -> bool {
    for name in ["json_each", "json_tree", "jsonb_each", "jsonb_tree"] {
        let program = explain(connection, &format!("SELECT 1 FROM {name}('1')")).await;
        if program.iter().flatten().any(|it| it.opcode == "VOpen" && it.text == address) {
            return true;
        }
    }
    false
}

/// The folded names of the tables that a program opens. Adds the gaps of all else that it does.
async fn opened(
    connection: &mut SqliteConnection,
    program: &[Instruction],
    found: &mut Inventory,
) -> Result<BTreeSet<String>> {
    let mut tables = BTreeSet::new();
    found.gaps.extend(writes(program).then(|| GapKind::Writes.because("it writes")));
    for Instruction { opcode, numbers: [_, root_page, database, _], text } in program {
        match &**opcode {
            "OpenRead" | "ReopenIdx" if *database != 0 => {
                found.gaps.push(GapKind::Private.because("it reads a temporary or attached table"));
            }
            "OpenRead" | "ReopenIdx" => {
                let owner = Query::new("SELECT lower(tbl_name) FROM main.sqlite_schema WHERE rootpage = $1");
                match owner.bind(*root_page).optional::<Sqlite>(connection).await? {
                    Some(mut owner) => _ = tables.insert(owner.text()?),
                    None => found.gaps.push(GapKind::Unfollowed.because("it reads the catalog's sqlite_schema")),
                }
            }
            "VOpen" if !is_json_table(connection, text).await => {
                found.gaps.push(GapKind::Unfollowed.because("it reads a virtual table"));
            }
            _ => {}
        }
    }
    Ok(tables)
}

async fn inventory(
    connection: &mut SqliteConnection,
    sql: &str,
    names_in: fn(&str, Grammar) -> Vec<String>,
) -> Result<Inventory> {
    // Reading a table brings the connection's copy of the schema up to date.
    let version = Query::new("SELECT schema_version FROM main.flowstore_meta, pragma_schema_version");
    let mut found =
        Inventory { schema_version: version.one::<Sqlite>(connection).await?.int()?, ..Inventory::default() };
    let program = explain(connection, sql).await?;
    let opened = opened(connection, &program, &mut found).await?;
    let mut seen = BTreeSet::new();
    let mut names: Vec<String> = opened.iter().cloned().chain(names_in(sql, Grammar::Sqlite)).collect();
    while !names.is_empty() {
        names.retain(|name| seen.insert(name.clone()));
        let named = "
            SELECT name, iif(type = 'view', sql, NULL), rootpage > 0, is_temporary
            FROM (SELECT *, 0 AS is_temporary FROM main.sqlite_schema UNION ALL SELECT *, 1 FROM temp.sqlite_schema)
            WHERE type IN ('table', 'view') AND lower(name) IN (SELECT value FROM json_each($1))";
        for mut row in Query::new(named).bind(std::mem::take(&mut names)).all::<Sqlite>(connection).await? {
            let (name, definition, is_stored) = (row.text()?, row.optional_text()?, row.flag()?);
            if row.flag()? {
                found.gaps.push(GapKind::Private.because(format!("it names {name}, which is temporary")));
                continue;
            }
            names.extend(definition.iter().flat_map(|definition| names_in(definition, Grammar::Sqlite)));
            // A view that is broken has no columns. The query only has its name, or it would not have compiled.
            let columns = Query::new("SELECT name FROM pragma_table_xinfo($1, 'main') WHERE hidden <> 1 ORDER BY cid");
            let columns = columns.bind(&*name).all::<Sqlite>(connection).await.unwrap_or_default();
            found.relations.push(Relation {
                id: 0,
                schema: "main".into(),
                quoted: format!("main.{}", quote_name(&name)),
                is_visible: true,
                is_read: opened.contains(&name.to_ascii_lowercase()),
                columns: columns.into_iter().map(|mut column| column.text()).collect::<Result<_>>()?,
                definition,
                stores: Vec::from_iter(is_stored.then(|| name.clone())),
                name,
            });
        }
    }
    Ok(found)
}

impl Planning for Sqlite {
    const GRAMMAR: Grammar = Grammar::Sqlite;
    const BEGIN_PLANNING: &str = "BEGIN";
    const PLANS_APART: bool = false;
    const CASTS_READ_THE_CLOCK: bool = false;
    const SESSION: &str = "''";

    fn inventory<'a>(
        connection: &'a mut SqliteConnection,
        _: &'a Home,
        query: Sent<Self>,
        names_in: fn(&str, Grammar) -> Vec<String>,
    ) -> BoxFuture<'a, Result<Inventory>> {
        Box::pin(async move { inventory(connection, query.sql.as_str(), names_in).await })
    }

    fn would_write<'a>(connection: &'a mut SqliteConnection, sql: &'a str) -> BoxFuture<'a, bool> {
        // A long text has a long program, which is spared where its first word tells.
        let is_select = sql.trim_start().get(..7).is_some_and(|word| word.eq_ignore_ascii_case("SELECT "));
        Box::pin(async move { !is_select && explain(connection, sql).await.is_ok_and(|program| writes(&program)) })
    }

    fn definitions(names: Vec<String>) -> Query {
        let views =
            "WITH views AS MATERIALIZED (SELECT lower(name) AS name, sql FROM main.sqlite_schema WHERE type = 'view')
                     SELECT value, coalesce(sql, '') FROM json_each($1) LEFT JOIN views ON name = lower(value)";
        Query::new(views).bind(names)
    }

    fn judge<'a>(
        connection: &'a mut SqliteConnection,
        inventory: &'a Inventory,
        calls: &'a Calls,
    ) -> BoxFuture<'a, Result<Verdict>> {
        Box::pin(async move {
            let words =
                calls.keywords.iter().filter(|word| word.starts_with("current_") || is_among(word, "regexp match"));
            let (names, mut verdict) =
                (Vec::from_iter(calls.functions.iter().chain(words).cloned()), Verdict::default());
            for mut row in Query::new(FUNCTIONS).bind(names).all::<Self>(connection).await? {
                let (name, is_pure) = (row.text()?, row.flag()?);
                verdict.aggregates.extend(row.flag()?.then(|| name.clone()));
                verdict.gaps.extend(if is_among(&name, CLOCK_OR_RANDOM) {
                    Some(GapKind::Unfollowed.because(format!("it may read the clock or a random number, by {name}")))
                } else if is_among(&name, SESSION) {
                    Some(GapKind::Private.because(format!("it reads the session, by {name}")))
                } else {
                    // `case_sensitive_like` takes the flag from these.
                    let is_known = is_pure || is_among(&name, "like glob");
                    (!is_known).then(|| GapKind::Opaque.because(format!("it calls {name}, which may read anything")))
                });
            }
            let rowids = Vec::from_iter(calls.names.iter().filter(|name| is_among(name, "rowid _rowid_ oid")).cloned());
            let tables = Vec::from_iter(inventory.relations.iter().flat_map(|relation| relation.stores.clone()));
            if !Query::new(LOOSE_ROWID).bind(tables).bind(rowids).all::<Self>(connection).await?.is_empty() {
                verdict
                    .gaps
                    .push(GapKind::Unfollowed.because("it may read a rowid that is no key, which VACUUM changes"));
            }
            Ok(verdict)
        })
    }

    fn program<'a>(
        connection: &'a mut SqliteConnection,
        _: &'a Inventory,
        sql: &'a str,
    ) -> BoxFuture<'a, Result<Option<String>>> {
        // The text of these two is a comment, which can have a view's name in it.
        let print = |Instruction { opcode, numbers, text }: Instruction| match &*opcode {
            "Explain" | "Init" => format!("{opcode} {numbers:?}"),
            _ => format!("{opcode} {numbers:?} {text}"),
        };
        Box::pin(async move { Ok(explain(connection, sql).await.ok().map(|program| join(program, "\n", print))) })
    }

    // A tag stands for a value under any affinity.
    fn types_of<'a>(
        _: &'a mut SqliteConnection,
        _: &'a Inventory,
        values: Vec<(&'a str, bool)>,
    ) -> BoxFuture<'a, Result<Option<Vec<String>>>> {
        Box::pin(async move { Ok(Some(vec![String::new(); values.len()])) })
    }

    fn is_unchanged_sql(inventory: &Inventory) -> String {
        let names = join(&inventory.relations, ", ", |relation| Self::literal(&relation.name));
        format!(
            "(SELECT schema_version FROM pragma_schema_version) = {} \
             AND NOT EXISTS (SELECT 1 FROM temp.sqlite_schema WHERE name COLLATE NOCASE IN ({names}))",
            inventory.schema_version
        )
    }

    // Between columns of two affinities or collations, `=` is not transitive.
    fn compares_as(column: &Column) -> Option<String> {
        let has = |words: &str| words.split(' ').any(|word| column.sql_type.contains(word));
        let affinity = match () {
            // What it does to a value depends on whether its table is STRICT.
            () if column.sql_type == "ANY" => return None,
            () if has("INT") => "number",
            () if has("CHAR CLOB TEXT") => "text",
            () if has("BLOB") || column.sql_type.is_empty() => "none",
            () => "number",
        };
        (column.is_exact && column.hashes_as.is_some()).then(|| affinity.into())
    }

    fn fit(_: &Column, value: &str, _: &str, _: bool) -> Option<String> {
        Some(value.into())
    }

    fn elements_sql(list: &str) -> String {
        format!("json_each({list})")
    }

    fn is_element_sql(column: &str, list: &str) -> String {
        format!("{column} IN (SELECT value FROM json_each({list}))")
    }

    // Against a text column a float is compared as its printing, which rounds it.
    fn tag_if_sure(value: &str, tag: String) -> String {
        format!(
            "CASE WHEN typeof({value}) <> 'real' OR {value} = round({value}) AND abs({value}) < 1e15 THEN {tag} END"
        )
    }
}
