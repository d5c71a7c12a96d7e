//! The inbox on several threads, under seeded schedules.

use std::sync::Arc;

use futures::{FutureExt, StreamExt};
use shuttle::thread;

use super::Inbox;
use crate::cache::Progress;
use crate::codec::Json;
use crate::codec::format::Format;
use crate::hub::{Receiver, Share};
use crate::memory::MemoryDatabase;
use crate::model::Entry;
use crate::store::FlowStore;
use crate::sync::explored::explore;
use crate::{Checkpoint, Commit, StoreEvent, Version};

#[test]
fn a_share_that_decodes_late_comes_before_its_checkpoint_and_never_after_a_reset() {
    explore(500, || {
        let (builder, progress) =
            (FlowStore::builder(MemoryDatabase::new().table::<u8, u8>()), Arc::new(Progress::new(true)));
        let loader = Arc::new(MemoryDatabase::new().table::<u8, u8>());
        let store = builder.settings.into_consumer(loader, Some(Arc::clone(&progress))).unwrap();
        let inbox = Inbox::new(&store, Arc::new(Format::new("s".into(), Arc::new(Json))));
        let mut heard = store.subscribe();
        let entries = [Entry::key_only("s", "1".into(), "json", Version::new(1))].into();
        // Its task is on a runtime that nobody drives. The thread does the task's last step.
        inbox.enqueue(Share { entries, not_before: None }, None);
        let decoder = Arc::clone(&inbox.decoder);
        let decoding =
            thread::spawn(move || _ = decoder.deliver_first(vec![StoreEvent::Commit(Commit::new(Vec::new()))], 0));
        inbox.checkpoint(&Checkpoint::now());
        let has_reached = progress.latest().is_some();
        inbox.reset();
        decoding.join().unwrap();
        let heard = std::iter::from_fn(|| heard.next().now_or_never().flatten()).take(2);
        match Vec::from_iter(heard)[..] {
            [StoreEvent::Commit(_), StoreEvent::Reset] => {}
            [StoreEvent::Reset] => assert!(!has_reached),
            ref other => panic!("{other:?}"),
        }
    });
}
