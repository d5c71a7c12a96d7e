//! Concurrent transfers on a SQLite file, with rollbacks, a subscriber and a small consumer.
//! Exits non-zero unless the money adds up everywhere.

use std::error::Error;
use std::time::Duration;

use flowstore::sql::SqlStore;
use flowstore::sqlx::{self, Sqlite};
use flowstore::{Database, FlowStore, StoreEvent};
use futures::StreamExt;
use serde::{Deserialize, Serialize};

const ACCOUNTS: u32 = 20;
const OPENING_BALANCE: i64 = 100;

#[derive(Clone, Serialize, Deserialize)]
struct Account {
    balance: i64,
}

type Accounts = SqlStore<u32, Account, Sqlite>;

/// False if the payer cannot afford it.
async fn transfer(
    db: &Database<Sqlite>,
    accounts: &Accounts,
    from: u32,
    to: u32,
    amount: i64,
) -> flowstore::Result<bool> {
    let mut tx = db.begin().await?;
    for (id, change) in [(to, amount), (from, -amount)] {
        let balance =
            accounts.get_for_update(&mut tx, &id).await?.map_or(0, |account| account.value().balance) + change;
        if balance < 0 {
            // The payee has been credited already, and nobody will ever see that.
            tx.rollback().await?;
            return Ok(false);
        }
        accounts.put(&mut tx, &id, Account { balance }).await?;
    }
    sqlx::query("INSERT INTO ledger VALUES (?, ?, ?)")
        .bind(from)
        .bind(to)
        .bind(amount)
        .execute(tx.connection())
        .await?;
    tx.commit().await?;
    Ok(true)
}

async fn balances(store: &FlowStore<u32, Account>) -> flowstore::Result<Vec<i64>> {
    let mut balances = Vec::new();
    for id in 0..ACCOUNTS {
        balances.push(store.get(&id).await?.map_or(0, |account| account.balance));
    }
    Ok(balances)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let db = Database::<Sqlite>::connect(&format!("sqlite:{}", folder.path().join("bank.db").display())).await?;
    sqlx::query("CREATE TABLE ledger (payer INTEGER, payee INTEGER, amount INTEGER)").execute(db.pool()).await?;
    let accounts: Accounts = db.store("accounts").buffered_commits(1000).open().await?;
    let consumer = FlowStore::builder(accounts.loader()).max_capacity(5).follow(accounts.subscribe()).build()?;
    let commits = accounts.subscribe().filter(|event| std::future::ready(matches!(event, StoreEvent::Commit(_))));
    let subscriber = tokio::spawn(commits.count());

    let mut tx = db.begin().await?;
    accounts.put_all(&mut tx, (0..ACCOUNTS).map(|id| (id, Account { balance: OPENING_BALANCE }))).await?;
    tx.commit().await?;

    let tellers = (0..4).map(|seed| {
        let (db, accounts, consumer) = (db.clone(), accounts.clone(), consumer.clone());
        tokio::spawn(async move {
            let (mut random, mut made) = (fastrand::Rng::with_seed(seed), 0);
            for _ in 0..100 {
                let (from, to) = (random.u32(..ACCOUNTS), random.u32(..ACCOUNTS));
                made += usize::from(transfer(&db, &accounts, from, to, random.i64(1..150)).await?);
                consumer.get(&to).await?;
            }
            flowstore::Result::<usize>::Ok(made)
        })
    });
    let made = futures::future::try_join_all(tellers).await?.into_iter().sum::<flowstore::Result<usize>>()?;

    // A last commit gives a receipt, so that the consumer can wait until it has everything.
    let receipt = db.auto_commit().remove(&accounts, &ACCOUNTS).await?;
    consumer.wait_for(&receipt, Duration::from_secs(10)).await?;
    let mut by_ledger = vec![OPENING_BALANCE; ACCOUNTS as usize];
    for (from, to, amount) in sqlx::query_as::<_, (u32, u32, i64)>("SELECT * FROM ledger").fetch_all(db.pool()).await? {
        by_ledger[from as usize] -= amount;
        by_ledger[to as usize] += amount;
    }
    let database = FlowStore::builder(accounts.loader()).build()?;
    println!("{made} transfers, {} rolled back", 400 - made);
    for (name, store) in [("database", &database), ("owner", &accounts), ("consumer", &consumer)] {
        let balances = balances(store).await?;
        let (total, stats) = (balances.iter().sum::<i64>(), store.stats());
        println!("{name:>8}: total {total} ({} hits, {} loads)", stats.hits, stats.loads);
        if balances != by_ledger || total != OPENING_BALANCE * i64::from(ACCOUNTS) {
            return Err(format!("the {name} disagrees with the ledger").into());
        }
    }

    db.shutdown().await;
    let heard = subscriber.await?;
    println!("the subscriber heard {heard} commits");
    if heard == made + 2 { Ok(()) } else { Err("the subscriber missed a commit or heard a rollback".into()) }
}
