//! `adopt` and `check`.

use std::process::ExitCode;

use flowstore::Database;
use flowstore::sql::{Dialect, TableState};
use serde_json::{Value, json};

use crate::arguments::AdoptSettings;
use crate::output::{print_json, print_line};
use crate::{Failure, Outcome};

const DAMAGED: u8 = 1;

pub async fn adopt<DB: Dialect>(db: &Database<DB>, settings: AdoptSettings) -> Result<(), Failure> {
    let AdoptSettings { table, print, columns, max_logged_value, old_values, sees_every_row, repair, undo } = settings;
    if undo {
        return if print {
            print_line(db.undo_adoption_sql(&table).await?.trim_end())
        } else {
            Ok(db.undo_adoption(&table).await?)
        };
    }
    let mut adoption = db.adopt::<Value, Value>(&table);
    if repair {
        if !db.check(&[&table]).await?[0].adopted {
            return Err(format!("{table} is not adopted, so there is nothing to repair").into());
        }
        adoption = adoption.as_adopted();
    }
    if let Some(columns) = columns {
        adoption = adoption.columns(columns.iter().map(|column| column.trim()));
    }
    if let Some(bytes) = max_logged_value {
        adoption = adoption.max_logged_value(bytes);
    }
    if old_values {
        adoption = adoption.record_old_values();
    }
    if sees_every_row {
        adoption = adoption.sees_every_row();
    }
    if print {
        print_line(adoption.sql().await?.trim_end())
    } else {
        print_json(&json!({ "adopted": adoption.install().await? }))
    }
}

pub async fn check<DB: Dialect>(db: &Database<DB>, tables: &[String]) -> Outcome {
    let checks = db.check(&tables.iter().map(String::as_str).collect::<Vec<_>>()).await?;
    checks.iter().try_for_each(print_json)?;
    let is_damaged = checks.iter().any(|check| check.state == TableState::Damaged);
    Ok(if is_damaged { ExitCode::from(DAMAGED) } else { ExitCode::SUCCESS })
}
