//! Statements and rows in the three types that every dialect has, so that shared code needs none
//! of sqlx's per-database bounds. Items are `pub` only because the sealed trait names them.

use std::borrow::Cow;

use futures::TryStreamExt;
use futures::future::BoxFuture;

use super::Dialect;
use crate::{Error, Result};

/// `$1` is the first parameter.
pub struct Query {
    pub sql: Cow<'static, str>,
    pub params: Vec<Param>,
    /// Settings to make first, for the rest of its transaction.
    pub prelude: Option<&'static str>,
}

/// Somewhere to read from: the pool, or one transaction. A statement that fails leaves it usable.
pub(crate) trait Statements: Sync {
    fn all(&self, query: Query) -> BoxFuture<'_, Result<Vec<Row>>>;
}

#[derive(Clone)]
pub enum Param {
    Int(i64),
    Text(String),
    Bytes(Option<Vec<u8>>),
    /// An array on PostgreSQL, and JSON on SQLite.
    Texts(Vec<String>),
    #[cfg(feature = "postgres")]
    ByteArrays(Vec<Option<Vec<u8>>>),
    #[cfg(feature = "sqlite")]
    Float(f64),
}

impl Query {
    pub fn new(sql: impl Into<Cow<'static, str>>) -> Self {
        Self { sql: sql.into(), params: Vec::new(), prelude: None }
    }

    #[cfg(feature = "postgres")]
    pub fn after(self, prelude: &'static str) -> Self {
        Self { prelude: Some(prelude), ..self }
    }

    pub fn bind(mut self, param: impl Into<Param>) -> Self {
        self.params.push(param.into());
        self
    }

    pub async fn all<DB: Dialect>(self, connection: &mut DB::Connection) -> Result<Vec<Row>> {
        if let Some(prelude) = self.prelude {
            DB::script(connection, prelude.into()).await?;
        }
        DB::rows(connection, self).try_collect().await
    }

    pub async fn optional<DB: Dialect>(self, connection: &mut DB::Connection) -> Result<Option<Row>> {
        Ok(self.all::<DB>(connection).await?.pop())
    }

    pub async fn one<DB: Dialect>(self, connection: &mut DB::Connection) -> Result<Row> {
        self.optional::<DB>(connection).await?.ok_or_else(damaged)
    }
}

impl From<i64> for Param {
    fn from(number: i64) -> Self {
        Self::Int(number)
    }
}

impl From<u64> for Param {
    fn from(number: u64) -> Self {
        Self::Int(i64::try_from(number).unwrap_or(i64::MAX))
    }
}

impl From<&str> for Param {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<String> for Param {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<Vec<String>> for Param {
    fn from(texts: Vec<String>) -> Self {
        Self::Texts(texts)
    }
}

#[derive(Clone)]
pub enum Cell {
    Null,
    Int(i64),
    /// Text too. It is checked when read, so that one bad value fails one key.
    Bytes(Vec<u8>),
}

/// Each read takes the next column.
#[derive(Clone)]
pub struct Row(pub std::vec::IntoIter<Cell>);

impl Row {
    pub fn starts_with_null(&self) -> bool {
        matches!(self.0.as_slice(), [Cell::Null, ..])
    }

    pub fn optional_int(&mut self) -> Result<Option<i64>> {
        match self.0.next() {
            Some(Cell::Int(number)) => Ok(Some(number)),
            Some(Cell::Null) => Ok(None),
            _ => Err(damaged()),
        }
    }

    pub fn int(&mut self) -> Result<i64> {
        self.optional_int()?.ok_or_else(damaged)
    }

    pub fn unsigned(&mut self) -> Result<u64> {
        self.int()?.try_into().map_err(|_| damaged())
    }

    pub fn flag(&mut self) -> Result<bool> {
        Ok(self.int()? != 0)
    }

    pub fn bytes(&mut self) -> Result<Option<Vec<u8>>> {
        match self.0.next().ok_or_else(damaged)? {
            Cell::Bytes(bytes) => Ok(Some(bytes)),
            Cell::Int(number) => Ok(Some(number.to_string().into_bytes())),
            Cell::Null => Ok(None),
        }
    }

    pub fn optional_text(&mut self) -> Result<Option<String>> {
        let lossy = |bad: std::string::FromUtf8Error| String::from_utf8_lossy(bad.as_bytes()).into_owned();
        Ok(self.bytes()?.map(|bytes| String::from_utf8(bytes).unwrap_or_else(lossy)))
    }

    pub fn text(&mut self) -> Result<String> {
        self.optional_text()?.ok_or_else(damaged)
    }
}

fn damaged() -> Error {
    Error::invalid("flowstore's own tables are damaged: a row or column is missing or of the wrong type")
}

pub fn quote_name(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
