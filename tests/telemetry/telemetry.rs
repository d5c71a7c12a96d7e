//! What flowstore tells `tracing` and `metrics`.

#[path = "../core/rig.rs"]
#[expect(dead_code, reason = "the core's tests use the rest")]
mod rig;

use std::sync::Arc;

use flowstore::{Error, FlowStore, MutableFlowStore};
use parking_lot::Mutex;

use crate::rig::{Rig, run_tasks};

struct Captured(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Captured {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn tracing_tells_of_commits_loads_and_resets_but_no_values() {
    let output = Arc::new(Mutex::new(Vec::new()));
    let sink = Arc::clone(&output);
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_writer(move || Captured(Arc::clone(&sink)));
    // Global, since a scoped subscriber can miss call sites that other threads reach first.
    subscriber.with_span_events(tracing_subscriber::fmt::format::FmtSpan::CLOSE).init();

    let db = Rig::new().db;
    let owner = MutableFlowStore::builder(db.table::<String, String>()).build().unwrap();
    let (feed, deltas) =
        futures::channel::mpsc::unbounded::<flowstore::Result<flowstore::StoreEvent<String, String>>>();
    let store = FlowStore::builder(owner.loader()).name("vault").follow(deltas).build().unwrap();
    db.auto_commit().put(&owner, "classified key", "classified value".into()).await.unwrap();
    store.get("classified key").await.unwrap();
    feed.unbounded_send(Err(Error::other("bad value: classified"))).unwrap();
    feed.unbounded_send(Ok(flowstore::StoreEvent::Reset)).unwrap();
    run_tasks().await;

    let warnings = || String::from_utf8_lossy(&output.lock()).matches("Database::catch_up").count();
    let (mut connection, before) = (db.transaction(), warnings());
    drop(flowstore::TxContext::borrowed(&mut connection));
    assert_eq!(warnings(), before + 1);

    let output = String::from_utf8(output.lock().clone()).unwrap();
    for expected in
        ["committed", r#"load{store="vault" keys=1}"#, r#"reset store="vault""#, "feed interrupted", "feed reconnected"]
    {
        assert!(output.contains(expected), "no {expected}");
    }
    assert!(!output.contains("classified"));
}

#[tokio::test]
async fn metrics_are_labelled_by_store() {
    use metrics_util::debugging::{DebugValue, DebuggingRecorder};

    use crate::rig::{Then, following, get};

    let (rig, recorder) = (Rig::new(), DebuggingRecorder::new());
    let (store, deltas) =
        metrics::with_local_recorder(&recorder, || following(rig.builder(false).name("scores").buffered_commits(1)));
    let (_lagging, old) = (store.subscribe(), rig.put(1, 1).await);
    for _ in 0..4 {
        get(&store, 1).await;
    }
    assert!(rig.hold_next_load().send(Then::Fail).is_ok());
    assert!(store.get(&2).await.is_err());
    deltas.send(&old).await;
    deltas.0.unbounded_send(Err(Error::other("down"))).unwrap();
    run_tasks().await;

    let recorded = recorder.snapshotter().snapshot().into_vec().into_iter().map(|(key, _, _, value)| {
        assert_eq!(
            key.key().labels().map(|label| (label.key(), label.value())).collect::<Vec<_>>(),
            [("store", "scores")]
        );
        let count = match value {
            DebugValue::Counter(count) => count,
            DebugValue::Histogram(samples) => samples.len() as u64,
            _ => unreachable!(),
        };
        (key.key().name().trim_start_matches("flowstore_").to_owned(), count)
    });
    let expected = [
        ("feed_delay_seconds", 0),
        ("hits_total", 3),
        ("load_errors_total", 1),
        ("load_seconds", 2),
        ("loads_total", 2),
        ("misses_total", 2),
        ("rejected_deltas_total", 1),
        ("repairs_total", 0),
        ("resets_total", 1),
        ("subscriber_lags_total", 1),
    ];
    assert_eq!(
        recorded.collect::<std::collections::BTreeMap<_, _>>(),
        expected.map(|(name, count)| (name.to_owned(), count)).into()
    );
}
