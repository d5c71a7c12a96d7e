//! Loaders that hang or fail.

use std::time::Duration;

use flowstore::codec::{Codec, Json};
use flowstore::{CacheLoader, Error, FlowStore, Health, Loaded, Result, Version, Versioned, ViewEvent};
use futures::{Stream, StreamExt, stream};

use crate::rig::{Rig, Then, get};
use crate::streams::{Mirror, PATIENCE, assert_mentions, next};

/// Lists one key, and then hangs.
struct Stalling;

impl CacheLoader<u32, i64> for Stalling {
    async fn load(&self, _: &u32) -> Result<Loaded<i64>> {
        Ok(Loaded::Absent)
    }

    fn load_all_keys(&self) -> impl Stream<Item = Result<u32>> + Send {
        stream::iter([Ok(1)]).chain(stream::pending())
    }
}

#[tokio::test(start_paused = true)]
async fn a_scan_that_stalls_times_out() {
    let store = FlowStore::builder(Stalling).name("slow").build().unwrap();
    let warmed = tokio::time::timeout(PATIENCE, store.warm()).await.expect("it waits without bound");
    assert!(assert_mentions(warmed, &["slow", "timed out", "10s"]).is_retryable());

    let mut view = store.view(|_, _| true);
    assert_eq!(next(&mut view).await.unwrap(), ViewEvent::Reset);
    assert!(assert_mentions(next(&mut view).await, &["slow", "timed out"]).is_retryable());
    assert_eq!(next(&mut view).await.unwrap(), ViewEvent::Reset);
}

#[tokio::test(start_paused = true)]
async fn a_view_gets_ready_though_its_query_is_slower_than_the_load_timeout() {
    let rig = Rig::new();
    let slow = || {
        stream::once(async {
            tokio::time::sleep(Duration::from_secs(35)).await;
            Ok((1, Versioned::new(7, Version::new(1))))
        })
    };
    let (mut view, mut mirror) = (rig.owner.view_from(slow, |_, _| true), Mirror::new());
    for limit in ["10s", "20s"] {
        mirror.until_error(&mut view, &format!("timed out after {limit}")).await;
    }
    mirror.until(&mut view, |_| true).await;
    assert_eq!(mirror.entries, [(1, 7)].into());
}

#[tokio::test(start_paused = true)]
async fn health_is_not_live_while_loads_fail_and_recovers_by_itself() {
    for (fault, cause) in [(Some(Then::Fail), "away"), (Some(Then::Panic), "panicked"), (None, "timed out")] {
        let rig = Rig::new();
        let (store, _deltas) = rig.consumer();
        let release = rig.hold_next_load();
        if let Some(fault) = fault {
            assert!(release.send(fault).is_ok());
        }
        assert!(store.get(&1).await.is_err());
        assert_eq!(store.status().health(), Health::LoadsFailing);
        assert!(store.status().last_error().unwrap().to_string().contains(cause));
        get(&store, 2).await;
        assert_eq!(store.status().health(), Health::Live);

        // A load balancer may now send no more reads.
        assert!(rig.hold_next_load().send(Then::Fail).is_ok());
        assert!(store.get(&1).await.is_err());
        tokio::time::advance(Duration::from_secs(11)).await;
        assert_eq!(store.status().health(), Health::LoadsFailing, "the next load may be timing out");
        tokio::time::advance(Duration::from_secs(5)).await;
        assert_eq!(store.status().health(), Health::Live);
    }
}

#[tokio::test]
async fn batches_count_towards_health() {
    struct FailsOnOne;
    impl CacheLoader<u32, i64> for FailsOnOne {
        async fn load(&self, key: &u32) -> Result<Loaded<i64>> {
            if *key == 1 { Err(Error::retryable("the database is away")) } else { Ok(Loaded::Absent) }
        }
    }
    let store = FlowStore::builder(FailsOnOne).build().unwrap();
    assert!(store.get_many(&[1, 2]).await[0].is_err());
    assert_eq!(store.status().health(), Health::LoadsFailing);
    assert!(store.get_many(&[3, 4]).await.iter().all(Result::is_ok));
    assert_eq!(store.status().health(), Health::Live);
}

#[tokio::test]
async fn a_key_that_cannot_be_asked_for_leaves_the_store_live() {
    /// Fails as a table does on a key that does not encode.
    struct BadKey;
    impl CacheLoader<u32, i64> for BadKey {
        async fn load(&self, _: &u32) -> Result<Loaded<i64>> {
            Err(Json.encode(&f64::NAN).unwrap_err())
        }
    }
    let store = FlowStore::builder(BadKey).build().unwrap();
    assert!(store.get(&1).await.is_err());
    assert_eq!(store.status().health(), Health::Live);
}

#[tokio::test]
async fn one_value_that_does_not_decode_leaves_the_store_live() {
    struct BadRow;
    impl CacheLoader<u32, i64> for BadRow {
        async fn load(&self, _: &u32) -> Result<Loaded<i64>> {
            Ok(Loaded::Failed(Error::undecodable("not a number")))
        }
    }
    let store = FlowStore::builder(BadRow).build().unwrap();
    assert_mentions(store.get(&1).await, &["not a number"]);
    assert_eq!(store.status().health(), Health::Live);
}
