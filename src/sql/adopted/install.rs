//! Adopting a table, and undoing that.

use super::TableInfo;
use crate::sql::Dialect;
use crate::sql::setup::{Registration, validate_name};
use crate::sql::shared::Shared;
use crate::sql::upkeep::Work;
use crate::{Error, Result};

pub(super) async fn describe<DB: Dialect>(shared: &Shared<DB>, name: &str) -> Result<TableInfo<DB::Extra>> {
    validate_name(name)?;
    let table = shared.transaction(Work::LookUp, async |look| DB::describe(look, name).await).await?;
    let table = table.ok_or_else(|| Error::invalid("there is no such table"))?;
    validate_name(&table.store)?;
    Ok(table)
}

/// The reset stands for whatever was written while the table had no triggers.
pub(super) fn adoption_sql<DB: Dialect>(table: &TableInfo<DB::Extra>, old_values: bool) -> String {
    triggers_sql::<DB>(table, old_values) + &DB::reset_sql(&table.store)
}

fn triggers_sql<DB: Dialect>(table: &TableInfo<DB::Extra>, old_values: bool) -> String {
    format!(
        "{}\nINSERT INTO flowstore_stores (name, adopted, old_values) VALUES ({}, 1, {})\n    \
         ON CONFLICT (name) DO UPDATE SET old_values = excluded.old_values;\n",
        DB::capture_sql(table, old_values),
        DB::literal(&table.store),
        u8::from(old_values),
    )
}

/// The SQL that the table still needs, if any.
async fn still_needed<DB: Dialect>(
    connection: &mut DB::Connection,
    table: &TableInfo<DB::Extra>,
    old_values: bool,
) -> Result<Option<String>> {
    match Registration::read(Registration::query(&table.store).optional::<DB>(connection).await?)? {
        None => Ok(Some(adoption_sql::<DB>(table, old_values))),
        Some(Registration { adopted: false, .. }) => {
            Err(Error::invalid("a managed store has this name; docs/tables.md tells how to drop one"))
        }
        Some(found) => {
            let fits = DB::is_current(connection, table, found.old_values).await? && (found.old_values || !old_values);
            Ok((!fits).then(|| triggers_sql::<DB>(table, found.old_values || old_values)))
        }
    }
}

/// Changes nothing if it need not, so that a role without DDL rights can open an adopted table.
pub(super) async fn install<DB: Dialect>(
    shared: &Shared<DB>,
    table: &TableInfo<DB::Extra>,
    old_values: bool,
) -> Result<()> {
    if shared.transaction(Work::Quick, async |look| still_needed::<DB>(look, table, old_values).await).await?.is_some()
    {
        let install = async |tx: &mut DB::Connection| {
            // Described again, so as not to undo what a later migration has just installed.
            let table =
                DB::describe(tx, &table.quoted).await?.ok_or_else(|| Error::invalid("there is no such table"))?;
            let Some(sql) = still_needed::<DB>(tx, &table, old_values).await? else { return Ok(()) };
            let advice = "cannot create the triggers (the table's owner can run `flowstore adopt`)";
            DB::script(tx, sql).await.map_err(|error| error.context(advice))
        };
        shared.alter(Work::Exclusive, install).await?;
        shared.doorbell.ring();
    }
    Ok(())
}

pub(crate) async fn undo_sql<DB: Dialect>(shared: &Shared<DB>, name: &str) -> Result<String> {
    validate_name(name)?;
    // The table may be gone, or no longer fit to adopt.
    let store = describe(shared, name).await.map_or_else(|_| name.to_owned(), |table| table.store);
    if !Registration::find(shared, &store).await?.is_some_and(|found| found.adopted) {
        return Err(Error::invalid("it is not an adopted table; a renamed one goes by its old name").in_store(name));
    }
    let (triggers, reset, literal) = (DB::undo_sql(&store), DB::reset_sql(&store), DB::literal(&store));
    Ok(format!(
        "{triggers}\n{reset}DELETE FROM flowstore_entries WHERE store = {literal};\n\
         DELETE FROM flowstore_stores WHERE name = {literal};\n"
    ))
}

pub(crate) async fn undo<DB: Dialect>(shared: &Shared<DB>, name: &str) -> Result<()> {
    let sql = undo_sql(shared, name).await?;
    let undone = shared.alter(Work::Migration, async move |tx| DB::script(tx, sql).await).await;
    undone.map_err(|error| error.in_store(name))?;
    shared.doorbell.ring();
    Ok(())
}
