//! An old and a new build share one store, both reading and writing. This process is the old one,
//! and starts the new.
//!
//! The `.avsc` files are the source of truth. Each module is generated from its schema:
//! `rsgen-avro --fmt account_v1.avsc v1.rs`.

mod v1;
mod v2;

use std::error::Error;

use flowstore::codec::avro::{Avro, AvroSchema};
use flowstore::sqlx::Sqlite;
use flowstore::{Database, Result};
use futures::{StreamExt, TryStreamExt};

fn codec(schema: &str) -> Result<Avro> {
    Ok(Avro::new(AvroSchema::parse([schema])?))
}

async fn old_build() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let url = format!("sqlite:{}", folder.path().join("bank.db").display());
    let db = Database::<Sqlite>::connect(&url).await?;
    let accounts =
        db.store::<String, v1::Account>("accounts").codec(codec(include_str!("account_v1.avsc"))?).open().await?;
    db.auto_commit().put(&accounts, "a", v1::Account { owner: "alice".into(), balance: 1 }).await?;

    let mut changes = accounts.watch("a");
    changes.try_next().await?;
    let mut new_build = tokio::process::Command::new(std::env::current_exe()?).arg(&url).kill_on_drop(true).spawn()?;
    let changed = tokio::select! {
        changed = changes.try_next() => changed?.flatten().ok_or("the account is gone")?,
        status = new_build.wait() => return Err(format!("the new build ended early: {status:?}").into()),
    };
    println!("v1 reads what v2 wrote: {:?}", changed.value());
    assert_eq!(changed.value().balance, 2);

    db.auto_commit().put(&accounts, "a", v1::Account { balance: 3, ..v1::Account::clone(changed.value()) }).await?;
    if new_build.wait().await?.success() { Ok(()) } else { Err("the new build failed".into()) }
}

async fn new_build(url: &str) -> Result<(), Box<dyn Error>> {
    let db = Database::<Sqlite>::connect(url).await?;
    let accounts =
        db.store::<String, v2::Account>("accounts").codec(codec(include_str!("account_v2.avsc"))?).open().await?;
    let old = accounts.get("a").await?.ok_or("the account is missing")?;
    println!("v2 reads what v1 wrote: {old:?}");
    assert_eq!((old.balance, &old.email), (1, &None));

    let deltas = accounts.subscribe().deltas();
    let email = Some("alice@example.org".into());
    db.auto_commit().put(&accounts, "a", v2::Account { balance: 2, email, ..v2::Account::clone(&old) }).await?;
    let delta = deltas.skip(1).try_next().await?.ok_or("the stream ended")?;
    let rewritten = delta.value().ok_or("the account is gone")?;
    println!("an old writer drops the field that it does not know: {rewritten:?}");
    assert_eq!((rewritten.balance, &rewritten.email), (3, &None));
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    match std::env::args().nth(1) {
        None => old_build().await,
        Some(url) => new_build(&url).await,
    }
}
