//! Pins the released API. A change that stops this compiling breaks users' programs: add to it,
//! never rewrite it. The other tests and the examples pin the rest by use.
//!
//! Keys and values here have no traits but those required, and every future must be `Send`.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use flowstore::codec::{Codec, Opening, Stored};
use flowstore::listen::*;
use flowstore::*;
use futures::{Stream, StreamExt, stream};

#[derive(Clone, PartialEq, Eq, Hash)]
struct BareKey;
struct BareValue;
struct Bare;

/// Not `Sync`, as drivers' connections may not be.
type Connection = std::cell::Cell<u8>;
type Owner = MutableFlowStore<BareKey, BareValue, Connection>;

impl CacheLoader<BareKey, BareValue> for Bare {
    async fn load(&self, _: &BareKey) -> Result<Loaded<BareValue>> {
        Ok(Loaded::Present(Versioned::new(BareValue, Version::new(1))))
    }
}

impl CacheWriter<BareKey, BareValue> for Bare {
    type Connection = Connection;

    async fn write(&self, _: &mut Connection, _: &BareKey, _: &BareValue) -> Result<Written<BareValue>> {
        Ok(Written::at(Version::new(2)).with_value(BareValue))
    }

    async fn delete(&self, _: &mut Connection, _: &BareKey) -> Result<Option<Version>> {
        Ok(None)
    }
}

struct BareTransaction(Connection);

impl Transaction for BareTransaction {
    type Connection = Connection;

    fn connection(&mut self) -> &mut Connection {
        &mut self.0
    }

    async fn commit(self) -> Outcome {
        Outcome::Committed
    }

    async fn rollback(self) -> Result<()> {
        Ok(())
    }
}

impl Codec<BareValue> for Bare {
    fn name(&self) -> &str {
        "bare"
    }

    fn encode(&self, _: &BareValue) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    async fn decode(&self, stored: Stored<'_>) -> Result<BareValue> {
        stored.written_by("bare").map(|_| BareValue)
    }

    async fn open(&self, store: &mut Opening) -> Result<()> {
        if store.store().is_empty() { Err(Error::undecodable("")) } else { Ok(()) }
    }
}

impl ChangeSetListener<Connection> for Bare {}
impl OperationListener for Bare {}

fn sendable<T: Send>(value: T) -> T {
    value
}

fn shareable<T: Clone + Send + Sync + std::fmt::Debug + 'static>() {}

fn yields<T>(_: impl Stream<Item = T> + Send + Unpin + 'static) {}

#[tokio::test]
async fn a_program_with_the_fewest_traits_runs() {
    let program = async {
        let owner: Owner = MutableFlowStore::builder(Bare).build()?;
        let mut tx = TxContext::new(BareTransaction(Connection::new(0)));
        owner.put(&mut tx, &BareKey, BareValue).await?;
        let receipt = tx.commit().await?;
        Ok::<_, Error>((
            owner.version_in(&receipt, &BareKey),
            owner.get_versioned(&BareKey).await?.map(|entry| entry.version()),
        ))
    };
    assert_eq!(tokio::spawn(program).await.unwrap().unwrap(), (Some(Version::new(2)), Some(Version::new(2))));
}

#[expect(dead_code, reason = "compiling is the check")]
async fn stores(owner: Owner, mut tx: TxContext<'static, Connection>, receipt: Receipt, time: Duration) -> Result<()> {
    shareable::<(Owner, FlowStore<BareKey, BareValue>, Listener<Connection>, ChangeFilter, ChangeSet, Error)>();
    shareable::<(Cursor, Receipt, Status, Stats, Checkpoint, Version, StoreEvent<u8, u8>, Verification<u8>)>();
    let builder: StoreBuilder<BareKey, BareValue, Infallible, FromLoader<Bare>> = FlowStore::builder(Bare);
    let builder = builder.name("").max_capacity(1).max_weight(1, |_: &BareKey, _: Option<&BareValue>| 1).max_age(time);
    let builder =
        builder.load_timeout(time).replica_lag(time).buffered_commits(1).buffered_deltas(1).max_staleness(time);
    let builder = builder.follow(owner.subscribe()).follow(owner.subscribe().deltas()).when_stale(WhenStale::Serve);
    let own_feed: Feed<_, _> =
        stream::iter([StoreEvent::Commit(Commit::new(Vec::new())), StoreEvent::Lagged, StoreEvent::Reset]).into();
    let store: FlowStore<BareKey, BareValue> = builder.follow(own_feed).build()?;

    let _: Option<Arc<BareValue>> = sendable(store.get(&BareKey)).await?;
    let _: Vec<Result<Option<Arc<BareValue>>>> = sendable(store.get_many(&[BareKey])).await;
    let _: (u64, ()) = (sendable(store.warm()).await?, sendable(store.wait_for(&receipt, time)).await?);
    let _: HashMap<BareKey, Loaded<BareValue>> = sendable(store.loader().load_all(&[])).await?;
    yields::<StoreEvent<BareKey, BareValue>>(store.subscribe());
    yields::<Result<VersionedMapEvent<BareKey, BareValue>>>(store.subscribe().deltas());
    yields::<Result<Option<Versioned<BareValue>>>>(store.watch(&BareKey));
    yields::<Result<ViewEvent<BareKey, BareValue>>>(
        store.view(|_, _| true).chain(store.view_from(stream::empty, |_, _| true)),
    );
    let status = owner.read_only().status();
    let _: (Health, Option<Duration>, Option<&Error>, Option<&Cursor>) =
        (status.health(), status.lag(), status.last_error(), status.cursor());
    let Stats {
        entries,
        hits,
        misses,
        loads,
        load_errors,
        evictions,
        rejected_deltas,
        subscriber_lags,
        resets,
        repairs,
        ..
    } = store.stats();
    let _: [u64; 10] =
        [entries, hits, misses, loads, load_errors, evictions, rejected_deltas, subscriber_lags, resets, repairs];

    let staged: Staged<BareKey, BareValue> = sendable(owner.put_if(&mut tx, &BareKey, None, BareValue)).await?;
    let _: (&BareKey, Option<&Arc<BareValue>>, Option<Version>) = (staged.key(), staged.value(), staged.version());
    let _: Vec<Staged<_, _>> = sendable(owner.put_all(&mut tx, [(BareKey, BareValue)])).await?;
    let _: Vec<Staged<_, _>> = sendable(owner.remove_all(&mut tx, [BareKey])).await?;
    let _: Staged<_, _> = sendable(owner.remove_if(&mut tx, &BareKey, Version::new(1))).await?;
    let _: Option<Versioned<BareValue>> = sendable(owner.get_for_update(&mut tx, &BareKey)).await?;
    sendable(tx.savepoint(async |tx| owner.remove(tx, &BareKey).await)).await?;
    let _: Commit<BareKey, BareValue> = Commit::with_unavailable(Vec::new(), vec![(BareKey, Version::new(1))]);
    sendable(Bare.ensure_open(tx.connection())).await?;
    let pending: PendingCommit<Connection> = sendable(TxContext::borrowed(tx.connection()).prepare()).await?;
    let _: Receipt = sendable(pending).committed();
    let _: Receipt =
        sendable(AutoCommitTxContext::new(BareTransaction(0.into())).put(&owner, &BareKey, BareValue)).await?;
    let _: [Listener<Connection>; 2] =
        [Listener::change_sets(Bare), Listener::operations(Bare).filter(ChangeFilter::new())];
    let error = sendable(tx.rollback()).await.unwrap_err();
    let _: [bool; 5] =
        [error.is_conflict(), error.is_retryable(), error.is_outcome_unknown(), error.is_undecodable(), error.is_gap()];
    let _: (bool, Option<&std::io::Error>) = (error.is_reset(), error.downcast_ref());
    let _: [Option<&str>; 2] = [error.store(), error.key()];
    Ok(())
}

#[cfg(any(feature = "sqlite", feature = "postgres"))]
#[expect(dead_code, reason = "compiling is the check")]
async fn databases<DB: sql::Dialect>(pool: sqlx::Pool<DB>, time: Duration, cursor: Cursor) -> Result<()> {
    use sql::*;

    shareable::<(Database<DB>, AdoptedStore<u8, u8, DB>, DatabaseOptions, Overview, Pruned)>();
    let options =
        DatabaseOptions::new().change_log(true).poll_interval(time).retention(Some(time)).transaction_pooler(false);
    let _: Database<DB> = sendable(Database::connect_with("", options.clone())).await?;
    let db: Database<DB> = sendable(Database::new_with(pool, options)).await?;
    let _: SqlStore<u8, BareValue, DB> = sendable(db.store("").codec(Bare).open()).await?;
    let managed = sendable(db.store::<u8, u8>("").record_old_values().verify_every(time, 1).open()).await?;
    let adopted: AdoptedStore<u8, u8, DB> = sendable(db.adopt("").record_old_values().open()).await?;
    let _: [String; 2] =
        [sendable(db.adopt::<u8, u8>("").sql()).await?, sendable(db.adopt::<u8, u8>("").store_name()).await?];
    let mut tx: SqlTx<'static, DB> = sendable(db.begin()).await?;
    let _: Staged<u8, u8> = sendable(adopted.insert(&mut tx, &0)).await?;
    let _: Receipt = sendable(db.auto_commit().remove(&adopted, &0)).await?;
    let _: Verification<u8> = sendable(managed.verify(1)).await?;
    let Pruned { log_rows: 0_u64, tombstones: 0_u64, .. } = sendable(db.prune(time)).await? else { return Ok(()) };
    let Overview { format: 1_i64, log_rows: 0_u64, stores, .. } = sendable(db.overview()).await? else { return Ok(()) };
    let _: Vec<(String, bool)> =
        stores.into_iter().chain(sendable(db.stores()).await?).map(|store| (store.name, store.adopted)).collect();

    let mut changes: ChangeStream<DB> = sendable(db.changes().store("").after(cursor).open()).await?;
    if let Some(LogEvent::Commit(commit)) = changes.next().await.transpose()? {
        let _: (&Cursor, u32, bool, bool) = (commit.cursor(), commit.part(), commit.is_last_part(), commit.resets(""));
        let _: Commit<u8, u8> = sendable(commit.deltas(&managed)).await?;
        let _: ChangeSet = sendable(commit.change_set(&ChangeFilter::new())).await?;
        sendable(commit.notify(&Listener::change_sets(Bare))).await?;
    }
    yields::<Result<LogEvent<DB>>>(changes);
    let _: String = sendable(db.undo_adoption_sql("")).await?;
    sendable(db.undo_adoption("")).await?;
    sendable(db.shutdown()).await;

    #[cfg(feature = "nats")]
    {
        let client = relay::async_nats::connect("").await.map_err(Error::other)?;
        let broker = relay::Broker::nats(relay::async_nats::jetstream::new(client)).prefix("")?;
        let _: Feed<u8, BareValue> = sendable(broker.feed("", Bare)).await?;
        let _: Feed<u8, u8> = sendable(broker.plain_feed(&broker.topic(""))).await?;
        sendable(relay::Relay::new(&db, &broker).store("").name("").lease(time).on_error(|_: &Error| {}).run()).await?;
    }
    Ok(())
}

#[cfg(any(feature = "sqlite", feature = "postgres"))]
#[expect(dead_code, reason = "compiling is the check")]
async fn queries_and_copies<DB: sql::Dialect>(
    db: Database<DB>,
    rows: sql::AdoptedStore<u8, BareValue, DB>,
    time: Duration,
) -> Result<()> {
    use sql::*;

    shareable::<(Derived<BareKey, BareValue>, Index<u8, BareKey, BareValue>, Reads<DB>, Mirror, MirrorSnapshot)>();
    shareable::<(MirrorTable<BareKey, BareValue>, MirrorIndex<u8, BareKey, BareValue>, DatabaseStatus, TableCheck)>();
    let receipt: Receipt = sendable(db.receipt()).await?;
    sendable(db.catch_up(time)).await?;

    let index: Index<u8, u8, BareValue> = sendable(rows.index(["", ""]).open()).await?;
    let _: Arc<Group<u8, BareValue>> = sendable(index.get(&0)).await?;
    let _: Option<Arc<BareValue>> = sendable(index.get_one(&0)).await?;
    yields::<Result<Arc<Group<u8, BareValue>>>>(index.watch(&0));
    let store = rows.read_only();
    let derived = db.derive("", move |cx, BareKey| async move {
        let _: Option<Arc<BareValue>> = cx.get(&store, &0).await?;
        let _: Arc<Group<u8, BareValue>> = cx.find(&index, &0).await?;
        // Upgrade to 0.2: delete calls of `narrow`.
        Ok(BareValue)
    });
    let derived: Derived<BareKey, BareValue> = sendable(derived.open()).await?;
    let _: Arc<BareValue> = sendable(derived.get(&BareKey)).await?;
    sendable(derived.wait_for(&receipt, time)).await?;
    let comparable = sendable(db.derive("", |_, BareKey| async { Ok(0_u8) }).open()).await?;
    let _: Verification<BareKey> = sendable(comparable.verify(1)).await?;

    let mut builder = db.mirror();
    let table: MirrorTable<u8, BareValue> = builder.table(&rows);
    let ordered: MirrorIndex<u8, u8, BareValue> = builder.index(&table, |_| 0);
    let mirror: Mirror = sendable(builder.open()).await?;
    sendable(mirror.wait_for(&receipt, time)).await?;
    yields::<Result<MirrorSnapshot>>(mirror.snapshots());
    let snapshot: MirrorSnapshot = mirror.snapshot()?;
    let _: Option<&BareValue> = snapshot.get(&table, &0);
    let _: Option<(&u8, &BareValue)> = sendable(snapshot.iter(&table).chain(snapshot.range(&ordered, ..))).next_back();

    let _: ChangeStream<DB> = sendable(db.changes().with_snapshot().open()).await?;
    let _: String = sendable(db.adopt::<u8, u8>("").columns([""]).install()).await?;
    let _: Vec<TableCheck> = sendable(db.check(&[""])).await?;
    sendable(db.drop_store("")).await
}

#[cfg(feature = "sqlite")]
#[expect(dead_code, reason = "compiling is the check")]
async fn existing_transactions(db: Database<sqlx::Sqlite>, store: FlowStore<BareKey, BareValue>) -> Result<()> {
    let mut tx = db.begin().await?;
    let _: &mut sqlx::Transaction<'static, sqlx::Sqlite> = tx.as_sqlx()?;
    let _: Option<Arc<BareValue>> = sendable(store.get_in(&mut tx, &BareKey)).await?;
    sendable(db.transact(async |_| Ok::<_, Error>(BareValue))).await?;
    sendable(db.transact_if(Error::is_conflict, async |_| Ok(()))).await
}

/// Users may match these with no wildcard, so a new variant or field would break them. So would a new required method:
/// each trait that users may implement has a minimal implementation in this file.
#[expect(dead_code, reason = "compiling is the check")]
fn exhaustive_enums(event: VersionedMapEvent<u8, u8>, kind: ChangeKind, step: SavepointStep) {
    let (VersionedMapEvent::Upsert { key: _, value: _, version: _ }
    | VersionedMapEvent::Removed { key: _, version: _ }) = event;
    let (ChangeKind::Created | ChangeKind::Updated | ChangeKind::Deleted) = kind;
    let (SavepointStep::Create(_) | SavepointStep::Release(_) | SavepointStep::Rollback(_)) = step;
}

/// Users get these by blanket implementations, which must not come to ask for more.
#[expect(dead_code, reason = "compiling is the check")]
fn blanket_traits() -> (impl Key, impl CacheLoaderWriter<BareKey, BareValue>) {
    (BareKey, Bare)
}

/// `Bare` overrides `open`; this leaves it out.
#[expect(dead_code, reason = "compiling is the check")]
fn minimal_codec() -> impl Codec<()> {
    struct Minimal;

    impl Codec<()> for Minimal {
        fn name(&self) -> &str {
            "minimal"
        }

        fn encode(&self, (): &()) -> Result<Vec<u8>> {
            Ok(Vec::new())
        }

        async fn decode(&self, _: Stored<'_>) -> Result<()> {
            Ok(())
        }
    }
    Minimal
}

#[test]
fn a_back_end_can_make_a_conflict_and_tell_invalid_input() {
    let conflict = flowstore::Error::conflict("the row has moved on");
    assert!(conflict.is_conflict() && !conflict.is_invalid() && conflict.to_string() == "the row has moved on");
    assert!("no receipt".parse::<flowstore::Receipt>().unwrap_err().is_invalid());
}
