//! `track`.

use flowstore::Database;
use flowstore::sql::{Dialect, TableCheck, TableState};
use serde_json::json;

use crate::Failure;
use crate::arguments::TrackSettings;
use crate::output::{complain, print_json, print_line};

pub async fn run<DB: Dialect>(db: &Database<DB>, settings: TrackSettings) -> Result<(), Failure> {
    let TrackSettings { mut tables, all, print, repair, undo } = settings;
    let mut refused = Vec::new();
    if all {
        let is_captured = |check: &TableCheck| matches!(check.state, TableState::Whole | TableState::Damaged);
        for check in db.check(&[]).await?.into_iter().filter(|check| check.in_home_schema) {
            match () {
                () if undo => tables.extend((is_captured(&check) && !check.adopted).then_some(check.table)),
                () if check.trackable => tables.push(check.table),
                () => refused.push(json!({ "table": check.table, "problem": check.problem })),
            }
        }
    }
    if undo {
        // All are looked at first, so that an unknown name changes nothing.
        let mut scripts = Vec::new();
        for table in &tables {
            scripts.push(db.undo_tracking_sql(table).await?);
        }
        if print {
            return print_line(scripts.concat().trim_end());
        }
        for table in &tables {
            db.undo_tracking(table).await?;
        }
        return print_json(&json!({ "untracked": tables }));
    }
    if print {
        refused.iter().for_each(|table| complain(format_args!("left out: {table}")));
        return print_line(db.track_sql(&tables).await?.trim_end());
    }
    if repair { db.repair_tracking(&tables).await } else { db.track(&tables).await }?;
    print_json(&json!({ "tracked": tables, "refused": refused }))
}
