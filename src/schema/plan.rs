//! What a store needs of its table, and whether the table has it.

use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::inspect::{Found, not_adopted};
use super::keys;
use crate::codec::columns::Columns;
use crate::codec::shape::{Shape, StructFields};
use crate::engine::{Column, Dialect, Logging, RowSecurity, TableInfo};
use crate::{Error, Result};

/// Which columns a value takes, besides a struct's fields.
#[derive(Clone, Debug)]
pub(crate) enum Selection {
    /// None for a struct, and all for a map.
    OfValue,
    Named(Vec<String>),
    /// Those that the table's triggers log.
    Logged,
}

#[derive(Clone)]
pub(crate) struct Needs {
    /// `None` if the value takes any columns.
    fields: Option<StructFields>,
    pub selection: Selection,
    pub sees_every_row: bool,
    check_key: fn(&[Column]) -> Result<()>,
}

/// How a store reads and writes its table, for as long as the schema stays as it is.
pub(crate) struct Plan<Extra> {
    pub table: Arc<TableInfo<Extra>>,
    /// The key's and the value's.
    pub columns: Vec<Column>,
    pub fields: Option<StructFields>,
    /// Why the log may lack the table's changes. Reads then go to the database, and writes fail.
    pub uncaptured: Option<Error>,
}

impl<Extra> Plan<Extra> {
    pub fn columns(&self) -> Vec<&Column> {
        self.columns.iter().collect()
    }

    pub fn reads_like(&self, other: &Self) -> bool {
        self.columns == other.columns && self.table.key == other.table.key
    }
}

impl Needs {
    pub fn of<K: DeserializeOwned, V: DeserializeOwned>(selection: Selection, sees_every_row: bool) -> Result<Self> {
        let fields = match Shape::of::<V>() {
            Shape::Struct(fields) => Some(fields),
            Shape::Any => None,
            Shape::Other | Shape::Tuple(_) => {
                return Err(Error::invalid("the value type must be a struct or map of columns"));
            }
        };
        Ok(Self { fields, selection, sees_every_row, check_key: keys::check_type::<K> })
    }

    /// The names of the columns, and of a struct's aliases. `None` for all.
    pub fn names(&self, logging: &Logging) -> Option<Vec<String>> {
        let fields = self.fields.iter().flat_map(|fields| fields.names).map(|name| (*name).to_owned());
        match (&self.selection, self.fields) {
            (Selection::Named(names), _) => Some(fields.chain(names.iter().cloned()).collect()),
            (_, Some(_)) => Some(fields.collect()),
            (Selection::OfValue, None) => None,
            (Selection::Logged, None) => logging.wanted.as_ref().map(|wanted| wanted.iter().cloned().collect()),
        }
    }

    /// The columns to read, unless the table does not fit the types or hides rows.
    pub fn columns_of<'t, Extra>(&self, table: &'t TableInfo<Extra>, logging: &Logging) -> Result<Vec<&'t Column>> {
        let is_allowed = self.sees_every_row || matches!(self.selection, Selection::Logged) && logging.sees_every_row;
        check_row_security(table.row_security, is_allowed)?;
        let has = |name: &str| table.columns.iter().any(|column| column.name == name);
        let named = if let Selection::Named(names) = &self.selection { &names[..] } else { &[] };
        let missing = self.fields.and_then(|fields| fields.missing(has));
        if let Some(name) = missing.or(named.iter().map(String::as_str).find(|name| !has(name))) {
            return Err(Error::invalid(format!(
                "the table has no column {name:?}: if it was renamed or dropped, bring it back or change the value to match"
            )));
        }
        (self.check_key)(&table.key)?;
        let names = self.names(logging);
        Ok(table.key_and(|name| names.as_ref().is_none_or(|names| names.iter().any(|wanted| wanted == name))))
    }

    /// Or the error that the store's reads and writes give, with its remedy.
    pub fn plan<DB: Dialect>(&self, found: &Found<DB>) -> Result<Plan<DB::Extra>> {
        let (table, logging, uncaptured) = match found {
            Found::Adopted(found) => {
                let (table, _) = found.table.as_ref().map_err(Error::clone)?;
                (table, &found.state.logging, found.ensure_captured().err())
            }
            Found::NotAdopted(Ok(table)) if !matches!(self.selection, Selection::Logged) => {
                (table, &Logging::default(), Some(not_adopted()))
            }
            Found::NotAdopted(Err(refusal)) => return Err(refusal.clone()),
            Found::NotAdopted(Ok(_)) => return Err(not_adopted()),
        };
        let columns = self.columns_of(table, logging)?;
        if let Some(column) = columns.iter().find(|column| !column.readable) {
            return Err(Error::invalid(format!(
                "this role may not select the column {:?}: grant that, or leave the column out of the value",
                column.name
            )));
        }
        Ok(Plan {
            table: Arc::clone(table),
            columns: columns.into_iter().cloned().collect(),
            fields: self.fields,
            uncaptured,
        })
    }

    /// What to take from the log's rows under this plan.
    pub fn taken_from_log<Extra>(&self, plan: &Plan<Extra>) -> Columns {
        let names = plan.columns.iter().map(|column| column.name.clone()).collect();
        let is_selective =
            !matches!(self.selection, Selection::OfValue) && plan.columns.len() < plan.table.columns.len();
        Columns { names, drops_others: self.fields.is_none() && is_selective }
    }
}

/// A cache is shared by all of a service's users, so it would show one the rows of another.
pub(crate) fn check_row_security(row_security: RowSecurity, is_allowed: bool) -> Result<()> {
    match row_security {
        RowSecurity::Off => Ok(()),
        RowSecurity::Bypassed if is_allowed => Ok(()),
        RowSecurity::Applies if is_allowed => Err(Error::invalid(
            "the table's row-level security hides rows from this role: use one that owns the table or has BYPASSRLS",
        )),
        _ => Err(Error::invalid(
            "the table has row-level security, which a cache does not enforce: if the store is to see every row, \
             say so with `sees_every_row`",
        )),
    }
}
