//! `tail`. It reads the log itself rather than subscribe, so that a slow reader loses nothing.

use flowstore::sql::{Dialect, LogEvent};
use flowstore::{Database, FlowStore};
use futures::StreamExt;
use serde::Serialize;
use serde_json::{Value, json};

use crate::Failure;
use crate::output::{complain, print_json, print_json_lines};

pub async fn run<V, DB: Dialect>(db: &Database<DB>, store: &FlowStore<Value, V>, snapshot: bool) -> Result<(), Failure>
where
    V: Serialize + Send + Sync + 'static,
{
    let [ready, reset] = ["ready", "reset"].map(|kind| json!({ "type": kind }));
    let changes = db.changes().store(store.name());
    let mut events = if snapshot { changes.with_snapshot() } else { changes }.open().await?;
    if !snapshot {
        print_json(&ready)?;
    }
    let mut is_in_snapshot = false;
    while let Some(event) = events.next().await {
        match event {
            Ok(LogEvent::Commit(logged)) => {
                let commit = logged.deltas(store).await?;
                // With snapshots a reset would have the reader drop its rows, so only the keys are named.
                if !snapshot && (logged.resets(store.name()) || !commit.unavailable().is_empty()) {
                    print_json(&reset)?;
                }
                for (key, version) in commit.unavailable() {
                    complain(format_args!("the value of {key} is not JSON, or has been replaced"));
                    if snapshot {
                        print_json(&json!({ "type": "unavailable", "key": key, "version": version }))?;
                    }
                }
                print_json_lines(commit.deltas())?;
                if logged.is_last_part() && std::mem::take(&mut is_in_snapshot) {
                    print_json(&ready)?;
                }
            }
            Ok(LogEvent::Reset(_)) => {
                is_in_snapshot = snapshot;
                print_json(&reset)?;
            }
            Ok(_) => {}
            Err(error) => complain(format_args!("retrying: {error}")),
        }
    }
    Ok(())
}
