//! Putting values into an adopted table.

use std::collections::HashMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::table::AdoptedTable;
use super::unchanged::Before;
use super::{skipped, unchanged};
use crate::codec::{Json, row};
use crate::engine::{Column, Dialect, Fields, LARGEST_STATEMENT, Put, Query, Row, SqlTx, is_unsupported, join};
use crate::model::Kind;
use crate::schema::{Plan, rows};
use crate::store::Expect;
use crate::{Error, Key, Loaded, Result, Staged};

impl<K: Key + Serialize, V: Serialize + DeserializeOwned + Send + Sync + 'static, DB: Dialect> AdoptedTable<K, V, DB> {
    pub async fn put(&self, tx: &mut SqlTx<'_, DB>, entries: Vec<(K, V)>, expect: Expect) -> Result<Vec<Staged<K, V>>> {
        let plan = self.plan_to_write().await?;
        let mut rows = self.rows_of(tx, &plan, &entries, expect).await?;
        self.ensure_session_fits(tx, &plan, &rows).await?;
        // By key too, so that batches insert new rows in one order.
        let key_of = |row: &Fields| join(&plan.table.key, ",", |column| row[&column.name].to_string());
        rows.sort_by_cached_key(key_of);
        rows.sort_by(|a, b| a.keys().cmp(b.keys()));
        let stored = self.write_rows(tx, &plan, &rows, expect).await?;
        if stored.is_empty() && expect == Expect::Absent {
            tx.end_statement(Ok(()))?;
            return Err(Error::new(Kind::Conflict, "expected no value, found a row"));
        }
        let mut stored = self.read_rows(stored).await?;
        let staged = entries.into_iter().map(|(key, _)| {
            let Some(entry) = stored.remove(&key).map(Loaded::into_entry).transpose()?.flatten() else {
                return Err(Error::invalid("the database stored the row under another key, or not at all")
                    .at_key(&Json::to_text(&key)?));
            };
            Ok(Staged { key, value: Some(entry.value), version: None })
        });
        staged.collect()
    }

    /// The columns to write for each entry.
    async fn rows_of(
        &self,
        tx: &mut SqlTx<'_, DB>,
        plan: &Plan<DB::Extra>,
        entries: &[(K, V)],
        expect: Expect,
    ) -> Result<Vec<Fields>> {
        let (mut values, mut to_read) = (Vec::with_capacity(entries.len()), Vec::new());
        for (key, value) in entries {
            let key = Json::to_text(key)?;
            let fields = skipped::whole(value, plan).map_err(|error| error.at_key(&key))?;
            // A field that is not given may have been skipped.
            let needs_row = |column: &Column| {
                fields.get(&column.name).map_or(plan.fields.is_none(), |field| unchanged::may_hide(column, field.get()))
            };
            if expect != Expect::Absent
                && plan.columns().into_iter().any(|column| plan.table.is_set_by_put(column) && needs_row(column))
            {
                to_read.push(plan.table.key_fields(&key)?);
            }
            values.push((key, fields));
        }
        let mut stored = self.stored_rows(tx, plan, &to_read).await?;
        let rows = entries.iter().zip(values).map(|((key, _), (text, fields))| {
            let before = stored.remove(key).and_then(|json| Before::of::<V>(&json));
            Self::row_of(plan, &text, fields, before.as_ref()).map_err(|error| error.at_key(&text))
        });
        rows.collect()
    }

    /// Each row's JSON, as this transaction sees it.
    async fn stored_rows(
        &self,
        tx: &mut SqlTx<'_, DB>,
        plan: &Plan<DB::Extra>,
        keys: &[Fields],
    ) -> Result<HashMap<K, Vec<u8>>> {
        let mut stored = HashMap::new();
        if keys.is_empty() {
            return Ok(stored);
        }
        if let Some(sql) = DB::BEFORE_READ_TO_WRITE {
            self.run_in(tx, vec![Query::new(sql)]).await?;
        }
        for mut row in self.run_in(tx, DB::select_values(&plan.table, &plan.columns(), keys)).await? {
            stored.insert(self.format.key(&row.text()?, row::NAME)?, row.bytes()?.unwrap_or_default());
        }
        // Nothing is written yet, so a value that is refused after this leaves the transaction usable.
        tx.end_statement(Ok(stored))
    }

    fn row_of(plan: &Plan<DB::Extra>, key: &str, mut fields: Fields, before: Option<&Before>) -> Result<Fields> {
        let mut verbatim = Fields::new();
        for column in plan.table.columns.iter().filter(|column| plan.table.is_set_by_put(column)) {
            let name = &column.name;
            if let Some(before) = before.filter(|_| plan.fields.is_none()) {
                skipped::add_unlisted::<V>(&mut fields, name, before);
            }
            let may_hide = fields.get(name).is_some_and(|field| unchanged::may_hide(column, field.get()));
            if !may_hide {
                continue;
            }
            if before.is_some_and(|before| before.restore::<V>(&mut fields, name)) {
                // Text in a column of bytes must not be taken for a UUID to pack.
                verbatim.extend((column.binary && !column.is_json()).then(|| (name.clone(), fields[name].clone())));
                continue;
            }
            // A `String` reads a document as its text, so that text is the document. A `Value` means a string.
            let document = rows::document_in(column, &fields[name]);
            if let Some(document) = document.filter(|document| unchanged::reads_back::<V>(&fields, name, document)) {
                fields.insert(name.clone(), document);
            }
            let reads_back = |kept: &String| {
                RawValue::from_string(kept.clone()).is_ok_and(|kept| unchanged::reads_back::<V>(&fields, name, &kept))
            };
            if DB::changed_number(column, fields[name].get()).is_some_and(|kept| !reads_back(&kept)) {
                return Err(rows::number_refused(column));
            }
        }
        let mut fields = plan.table.columns_for(fields)?;
        fields.extend(verbatim);
        for (column, part) in plan.table.key_fields(key)? {
            if fields.get(&column).is_some_and(|field| field.get() != part.get() && field.get() != "null") {
                return Err(Error::invalid(format!("the value's {column:?} differs from the key")));
            }
            fields.insert(column, part);
        }
        Ok(fields)
    }

    /// Gives the rows as stored.
    async fn write_rows(
        &self,
        tx: &mut SqlTx<'_, DB>,
        plan: &Plan<DB::Extra>,
        rows: &[Fields],
        expect: Expect,
    ) -> Result<Vec<Row>> {
        if !plan.table.takes_upserts {
            return self.put_each(tx, plan, rows, expect).await;
        }
        let is_one = DB::PREFERS_PLAIN_PUTS && matches!(rows, [row] if row.len() > plan.table.key.len());
        let stored = match expect {
            Expect::Anything if is_one => self.put_one(tx, plan, rows).await,
            _ => self.put_batch(tx, plan, rows, expect).await,
        };
        // A new rule changes no fingerprint, so this is the first sign of one.
        let has_new_rule = async || self.fit.look_beside().await.is_ok_and(|now| !now.table.takes_upserts);
        match stored {
            Err(error) if is_unsupported(&error) && has_new_rule().await => {
                Err(error.with_kind(Kind::Retryable).context("the table has a new rule, which the next try allows for"))
            }
            stored => stored,
        }
    }

    /// Writes with the plainest statements. A rule's action runs its statement's query again, after an
    /// insert, so that query must not ask whether the row exists. The lock on the key tells that.
    async fn put_each(
        &self,
        tx: &mut SqlTx<'_, DB>,
        plan: &Plan<DB::Extra>,
        rows: &[Fields],
        expect: Expect,
    ) -> Result<Vec<Row>> {
        let (table, mut written) = (&plan.table, Vec::new());
        for row in rows {
            let key = [table.key_of(row)];
            let exists = !self.run_in(tx, DB::lock_rows(table, &key)).await?.is_empty();
            if exists && expect == Expect::Absent {
                continue;
            }
            if !exists || row.len() > table.key.len() {
                let how = if exists { Put::Update } else { Put::Insert };
                self.run_in(tx, DB::put(table, &[], std::slice::from_ref(row), how)).await?;
            }
            written.extend(key);
        }
        self.run_in(tx, DB::select_values(table, &plan.columns(), &written)).await
    }

    /// The UPDATE comes first, so that a row that exists needs no right to insert, and no default.
    async fn put_one(&self, tx: &mut SqlTx<'_, DB>, plan: &Plan<DB::Extra>, row: &[Fields]) -> Result<Vec<Row>> {
        for how in [Put::Update, Put::IfAbsent] {
            let stored = self.run_in(tx, DB::put(&plan.table, &plan.columns(), row, how)).await?;
            if !stored.is_empty() {
                return Ok(stored);
            }
        }
        // Someone inserted the row between the two.
        self.run_in(tx, DB::put(&plan.table, &plan.columns(), row, Put::Upsert)).await
    }

    async fn put_batch(
        &self,
        tx: &mut SqlTx<'_, DB>,
        plan: &Plan<DB::Extra>,
        rows: &[Fields],
        expect: Expect,
    ) -> Result<Vec<Row>> {
        // A short answer can also be a trigger's doing, so the last try takes what it gets.
        let how = |tries| match expect {
            Expect::Absent => Put::IfAbsent,
            _ if rows.len() > 1 && tries < 3 => Put::UpsertUnlessRaced,
            _ => Put::Upsert,
        };
        let pieces = rows::pieces(rows, LARGEST_STATEMENT);
        let attempt = |tries| {
            // Each statement locks only its own rows in key order.
            let keys = (pieces.len() > 1).then(|| Vec::from_iter(rows.iter().map(|row| plan.table.key_of(row))));
            let lock = keys.map(|keys| DB::lock_in_order(&plan.table, &keys)).unwrap_or_default();
            vec![lock, pieces.iter().flat_map(|rows| DB::put(&plan.table, &plan.columns(), rows, how(tries))).collect()]
        };
        let is_whole =
            |tries, stored: &[Vec<Row>]| how(tries) != Put::UpsertUnlessRaced || stored[1].len() == rows.len();
        self.in_key_order(tx, rows.len(), attempt, is_whole).await
    }
}
