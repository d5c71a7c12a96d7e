//! Putting values into an adopted table.

use std::collections::HashMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::search::{Search, StoredRow};
use super::table::AdoptedTable;
use super::unchanged::Before;
use super::{skipped, unchanged};
use crate::codec::Json;
use crate::engine::{Column, Dialect, Fields, LARGEST_STATEMENT, Put, Query, Row, SqlTx, is_unsupported, join};
use crate::model::Kind;
use crate::schema::{Plan, rows};
use crate::store::Expect;
use crate::{Error, Key, Result, Staged};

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
        self.staged(tx, &plan, entries.into_iter().map(|(key, _)| key).collect(), stored).await
    }

    /// Gives each key its own of the rows that were written.
    async fn staged(
        &self,
        tx: &mut SqlTx<'_, DB>,
        plan: &Plan<DB::Extra>,
        keys: Vec<K>,
        written: Vec<Row>,
    ) -> Result<Vec<Staged<K, V>>> {
        let mut written = StoredRow::by_key(written, &self.format)?;
        let others = Vec::from_iter(keys.iter().filter(|key| !written.contains_key(key)));
        let respelled = if others.is_empty() {
            HashMap::new()
        } else {
            self.stored_rows(tx, plan, self.search(plan, others)?).await?
        };
        let mut staged = Vec::with_capacity(keys.len());
        for key in keys {
            let stored_key = respelled.get(&key).map_or(&key, |row| &row.key);
            let Some(row) = written.remove(stored_key) else {
                let why = match staged.iter().any(|earlier: &Staged<K, V>| earlier.key == *stored_key) {
                    true => "another key of the batch names the same row",
                    false => "the database stored the row under another key, or not at all",
                };
                return Err(Error::invalid(why).at_key(&Json::to_text(&key)?));
            };
            staged.push(Staged::new(key, Some(self.value_of(&row).await?.value), None).stored_as(row.key));
        }
        Ok(staged)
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
            let (text, sought) = (Json::to_text(key)?, self.sought(plan, key)?);
            let fields = skipped::whole(value, plan).map_err(|error| error.at_key(&text))?;
            // A field that is not given may have been skipped.
            let needs_row = |column: &Column| {
                fields.get(&column.name).map_or(plan.fields.is_none(), |field| unchanged::may_hide(column, field.get()))
            };
            let needs_row = sought.may_be_respelled()
                || plan.columns().into_iter().any(|column| plan.table.is_set_by_put(column) && needs_row(column));
            if expect != Expect::Absent && needs_row {
                to_read.push((key, sought));
            }
            values.push((text, fields));
        }
        let mut stored = HashMap::new();
        if !to_read.is_empty() {
            if let Some(sql) = DB::BEFORE_READ_TO_WRITE {
                self.run_in(tx, vec![Query::new(sql)]).await?;
            }
            stored = self.stored_rows(tx, plan, Search::new(to_read)).await?;
            // Nothing is written yet, so a value that is refused after this leaves the transaction usable.
            tx.end_statement(Ok(()))?;
        }
        let rows = entries.iter().zip(values).map(|((key, _), (text, fields))| {
            Self::row_of(plan, &text, fields, stored.get(key)).map_err(|error| error.at_key(&text))
        });
        rows.collect()
    }

    /// Each key's row, as this transaction sees it.
    async fn stored_rows(
        &self,
        tx: &mut SqlTx<'_, DB>,
        plan: &Plan<DB::Extra>,
        mut search: Search<'_, K>,
    ) -> Result<HashMap<K, StoredRow<K>>> {
        while let Some(keys) = search.next_batch() {
            let rows = self.run_in(tx, DB::select_values(&plan.table, &plan.columns(), &keys)).await?;
            search.take(StoredRow::by_key(rows, &self.format)?);
        }
        Ok(search.found)
    }

    fn row_of(plan: &Plan<DB::Extra>, key: &str, mut fields: Fields, stored: Option<&StoredRow<K>>) -> Result<Fields> {
        let before = stored.and_then(|row| Before::of::<V>(&row.json));
        let before = before.as_ref();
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
            // A value that was read by another spelling has the stored one.
            let as_read = before.and_then(|before| before.reread.get(&column)).map(|field| field.get());
            let agrees = |field: &str| field == part.get() || field == "null" || Some(field) == as_read;
            if fields.get(&column).is_some_and(|field| !agrees(field.get())) {
                return Err(Error::invalid(format!("the value's {column:?} differs from the key")));
            }
            fields.insert(column, part);
        }
        if let Some(row) = stored {
            fields.extend(plan.table.key_fields(&row.key_json)?);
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
