//! The commands on one store: finding it, and `put`, `get` and `remove`.

use std::collections::BTreeMap;
use std::process::ExitCode;

use flowstore::sql::{Dialect, SqlStore};
use flowstore::{CacheLoader, Database, FlowStore, Version, Versioned};
use futures::StreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::arguments::EntriesCommand;
use crate::input::{self, Lines};
use crate::output::{complain, print_json};
use crate::{Failure, Outcome, import, tail};

/// Kept as text, so that numbers stay exact.
type Json = Box<RawValue>;
type Row = BTreeMap<String, Json>;

const ABSENT: u8 = 1;

/// A command with its input read.
enum Action {
    Put(String, Json),
    Get(String),
    Remove(String),
    Import(Lines),
    Tail { snapshot: bool },
}

pub async fn run<DB: Dialect>(db: &Database<DB>, command: EntriesCommand) -> Outcome {
    let (name, action) = match command {
        EntriesCommand::Put { store, key, json } => {
            let text = if json == "-" { input::read_text(std::io::stdin())? } else { json };
            let value = serde_json::from_str(&text)
                .map_err(|error| format!("the value is not JSON (text needs \"quotes\"): {error}"))?;
            (store, Action::Put(key, value))
        }
        EntriesCommand::Get { store, key } => (store, Action::Get(key)),
        EntriesCommand::Remove { store, key } => (store, Action::Remove(key)),
        EntriesCommand::Import { store } => (store, Action::Import(Lines::check(std::io::stdin())?)),
        EntriesCommand::Tail { store, snapshot } => (store, Action::Tail { snapshot }),
    };
    let stores = db.stores().await?;
    let mut known = stores.iter().find(|store| store.name == name);
    if known.is_none()
        && let Ok(table) = db.adopt::<Value, Row>(&name).store_name().await
    {
        known = stores.iter().find(|store| store.name == table && store.adopted);
        known.ok_or_else(|| format!("{name} is a table that is not adopted: run `flowstore adopt` first"))?;
    }
    match (known, &action) {
        (Some(store), _) if store.adopted => {
            act(db, &*db.adopt::<Value, Row>(&name).as_adopted().open().await?, action, true).await
        }
        (None, Action::Get(_)) => {
            complain(format_args!("there is no store {name:?}"));
            Ok(ExitCode::from(ABSENT))
        }
        (None, Action::Remove(_)) => Err(format!("there is no store {name:?}").into()),
        (_, Action::Import(Lines { first_other_key: Some(number), .. })) => {
            Err(format!("line {number}: the key must be a string").into())
        }
        _ => {
            let store = db.store::<Value, Json>(&name).open().await?;
            if !matches!(action, Action::Tail { .. }) {
                ensure_text_keys(&store).await?;
            }
            act(db, &store, action, false).await
        }
    }
}

/// In a store of numbers, the text `7` would silently be another key.
async fn ensure_text_keys(store: &FlowStore<Value, Json>) -> Result<(), Failure> {
    let loader = store.loader();
    match std::pin::pin!(loader.load_all_keys()).next().await.transpose()? {
        Some(key) if !key.is_string() => {
            Err(format!("this command takes only text keys, and store {:?} has keys such as {key}", store.name())
                .into())
        }
        _ => Ok(()),
    }
}

/// What a key on the command line may mean. In a table, `7` could be a number or text.
fn readings(key: String, adopted: bool) -> Vec<Value> {
    let as_json = input::parse_key(&key).ok().filter(|_| adopted);
    as_json.into_iter().chain([Value::String(key)]).collect()
}

/// The entry under any reading of the key. An error counts only if no reading is a valid key.
async fn find<V: Send + Sync + 'static>(
    store: &FlowStore<Value, V>,
    key: String,
    adopted: bool,
) -> flowstore::Result<Option<(Value, Versioned<V>)>> {
    let mut answers = Vec::new();
    for key in readings(key, adopted) {
        match store.get_versioned(&key).await {
            Ok(Some(entry)) => return Ok(Some((key, entry))),
            other => answers.push(other.map(|_| None)),
        }
    }
    if answers.iter().any(Result::is_ok) { Ok(None) } else { answers.swap_remove(0) }
}

fn print_version(version: Option<Version>) -> Outcome {
    print_json(&json!({ "version": version })).map(|()| ExitCode::SUCCESS)
}

async fn act<V, DB: Dialect>(
    db: &Database<DB>,
    store: &SqlStore<Value, V, DB>,
    action: Action,
    adopted: bool,
) -> Outcome
where
    V: Serialize + DeserializeOwned + Send + Sync + 'static,
{
    match action {
        Action::Get(key) => match find(store, key, adopted).await? {
            Some((_, entry)) => print_json(&entry)?,
            None => return Ok(ExitCode::from(ABSENT)),
        },
        Action::Put(key, value) => {
            let mut refusal = None;
            for key in readings(key, adopted) {
                match db.auto_commit().put(store, &key, serde_json::from_str(value.get())?).await {
                    Ok(receipt) => return print_version(store.version_in(&receipt, &key)),
                    Err(error) if error.is_outcome_unknown() => return Err(error.into()),
                    Err(error) => refusal = refusal.or(Some(error)),
                }
            }
            refusal.map_or(Ok(()), Err)?;
        }
        Action::Remove(key) => {
            let key = if adopted { find(store, key, adopted).await?.map(|(key, _)| key) } else { Some(key.into()) };
            let Some(key) = key else { return print_version(None) };
            return print_version(store.version_in(&db.auto_commit().remove(store, &key).await?, &key));
        }
        Action::Import(lines) => import::run(db, store, lines, adopted).await?,
        Action::Tail { snapshot } => tokio::select! {
            ended = tail::run(db, store, snapshot) => ended?,
            interrupted = tokio::signal::ctrl_c() => interrupted?,
        },
    }
    Ok(ExitCode::SUCCESS)
}
