//! The caches need no database: a source of events in memory drives a store, an index and a mirror.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::cache::{CacheSettings, DEFAULT_MAX_AGE, KeyHits};
use crate::codec::format::Format;
use crate::codec::{Json, row};
use crate::copy::{AnyTable, Limits, MirrorFollower, MirrorTable, Original, WorkingTable};
use crate::engine::Statements;
use crate::hub::{EventSource, Hub};
use crate::model::{Entry, Event, ParticipantId, RawCommit, RawDelta, RawValue};
use crate::query::{DerivedSettings, Group, GroupRow, Groups, Index, ValueReader};
use crate::store::Inbox;
use crate::{CacheLoader, Checkpoint, Error, FlowStore, Health, Loaded, Result, Version, Versioned};

/// The table `t`. Its one row has the key 1, and this tag, which is also its version.
#[derive(Clone, Default)]
struct OneRow(Arc<Mutex<i64>>);

impl OneRow {
    fn value(&self) -> Versioned<Value> {
        let tag = *self.0.lock();
        Versioned::new(json!({ "tag": tag }), Version::new(tag))
    }

    fn delta(&self) -> RawDelta {
        let Versioned { value, version } = self.value();
        RawDelta { key: "1".into(), version, codec: row::NAME.into(), value: RawValue::Bytes(value.to_string().into()) }
    }
}

impl CacheLoader<u8, Value> for OneRow {
    async fn load(&self, _: &u8) -> Result<Loaded<Value>> {
        Ok(Loaded::Present(self.value()))
    }
}

impl Groups<i64, u8, Value> for OneRow {
    fn load<'a>(&'a self, tag: &'a i64) -> BoxFuture<'a, Result<Group<u8, Value>>> {
        let json = self.value().value.to_string();
        let rows = Vec::from_iter((*self.0.lock() == *tag).then(|| self.row("1", json.as_bytes()).unwrap()));
        Box::pin(async { Ok(Group::new(rows, true)) })
    }

    fn load_many<'a>(
        &'a self,
        _: Option<&'a dyn Statements>,
        _: &'a [i64],
    ) -> BoxFuture<'a, Result<Vec<(i64, Group<u8, Value>)>>> {
        unreachable!("each group is read alone")
    }

    fn columns(&self) -> &[String] {
        &[]
    }

    fn value_reader(&self) -> ValueReader<i64> {
        Box::new(|json| Ok(row::decode::<Value>(json)?["tag"].as_i64()))
    }

    fn row(&self, key: &str, json: &[u8]) -> Result<Arc<GroupRow<u8, Value>>> {
        let (stored_key, key, value) = (key.into(), row::decode(key.as_bytes())?, Arc::new(row::decode(json)?));
        Ok(Arc::new(GroupRow { stored_key, key, value, digest: 0, order: None }))
    }

    fn load_in<'a>(&'a self, _: &'a dyn Statements, _: &'a i64) -> BoxFuture<'a, Result<Group<u8, Value>>> {
        unreachable!("only a derived value reads in a snapshot")
    }

    fn bypass(&self) -> Option<(Health, Error)> {
        None
    }
}

struct Source(OneRow, UnboundedReceiver<Event>);

impl EventSource for Source {
    async fn next(&mut self) -> Result<Event> {
        Ok(self.1.try_recv().unwrap_or_else(|_| Event::Checkpoint(Checkpoint::now())))
    }

    async fn rest(&mut self) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }

    fn has_ended(&self) -> bool {
        self.1.is_closed()
    }
}

impl Original for Source {
    async fn load(&mut self, tables: &mut [Box<dyn AnyTable>], _: u64) -> Result<Checkpoint> {
        tables[0].apply(&[&self.0.delta()]).await.map(|()| Checkpoint::now())
    }

    fn start_over(&mut self) {
        unreachable!("no event fails")
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_an_index_and_a_mirror_follow_a_commit_a_reset_and_a_change_of_schema() {
    let (table, hub, id) = (OneRow::default(), Hub::new(), ParticipantId::new());
    let [(to_hub, of_hub), (to_mirror, of_mirror)] = [(); 2].map(|()| unbounded_channel());
    tokio::spawn(Arc::clone(&hub).follow(Source(table.clone(), of_hub)));
    let (format, progress) = (Arc::new(Format::new("t".into(), Arc::new(Json))), Arc::new(hub.progress.child()));

    let store =
        FlowStore::builder(table.clone()).settings.into_consumer(Arc::new(table.clone()), Some(progress)).unwrap();
    let inbox = Arc::new(Inbox::new(&store, Arc::clone(&format)));
    hub.add(&inbox);

    let keys = KeyHits::of("t".into(), format.parse_key);
    hub.dependents.add_source(&keys);
    let cache = CacheSettings::new("t(tag)", DEFAULT_MAX_AGE);
    let settings = DerivedSettings { cache, watch_interval: Duration::ZERO, weigh: None, equal: None };
    let index = Index::new(&hub, 1, settings, Arc::new(table.clone()), keys).unwrap();

    let reset = || Event::Reset(Checkpoint::now().cursor);
    to_mirror.send(reset()).unwrap();
    let (tables, limits) = (
        vec![Box::new(WorkingTable::new("t", Ok(format), || Ok(()))) as _],
        Limits { max_rows: 1, max_staleness: DEFAULT_MAX_AGE },
    );
    let mirror =
        MirrorFollower::start(Source(table.clone(), of_mirror), id, tables, limits, Default::default()).await.unwrap();

    // The row's tag in each of the three, and how often the store has loaded it.
    let read = async || {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let mut groups = Vec::new();
        for tag in 0..4 {
            groups.extend(index.get_one(&tag).await.unwrap().map(|_| tag));
        }
        let mirrored =
            mirror.snapshot().unwrap().get::<u8, Value, u8>(&MirrorTable::new(id, 0), &1).unwrap()["tag"].clone();
        (json!([store.get(&1).await.unwrap().unwrap()["tag"], groups, mirrored]), store.stats().loads)
    };
    let commit = |entry| {
        Event::Commit(RawCommit { entries: vec![entry], part: 0, is_last_part: true, cursor: Checkpoint::now().cursor })
    };
    let change =
        || commit(Entry::Change { store: "t".into(), delta: table.delta(), old: None, missing: None, footprint: None });
    let ddl = || commit(Entry::Reset { store: "t".into(), version: Version::new(3), is_truncation: false });
    assert_eq!(read().await, (json!([0, [0], 0]), 1));
    for (tag, event, loads) in [(1, &change as &dyn Fn() -> Event, 1), (2, &reset, 2), (3, &ddl, 3)] {
        *table.0.lock() = tag;
        assert_eq!(read().await.0, json!([tag - 1, [tag - 1], tag - 1]), "all three are cached");
        // As the copier does, the mirror's source gives a reset in place of DDL.
        to_mirror.send(if tag == 3 { reset() } else { event() }).unwrap();
        to_hub.send(event()).unwrap();
        assert_eq!(read().await, (json!([tag, [tag], tag]), loads));
    }
}
