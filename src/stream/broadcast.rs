use std::sync::{Arc, Weak};

use super::Buffer;
use super::mailbox::Mailbox;
use crate::sync::Mutex;
use crate::{Key, StoreEvent};

type Mailboxes<K, V> = Vec<Weak<Mailbox<K, V>>>;

/// Hands each event to every subscriber's mailbox, and waits for none of them.
pub(crate) struct Broadcast<K, V> {
    /// `None` once closed.
    mailboxes: Mutex<Option<Mailboxes<K, V>>>,
    pub buffer: Buffer,
}

impl<K: Key, V> Broadcast<K, V> {
    pub fn new(buffer: Buffer) -> Self {
        Self { mailboxes: Mutex::new(Some(Vec::new())), buffer }
    }

    pub fn join(&self, merges: bool) -> Arc<Mailbox<K, V>> {
        let mailbox = Arc::new(Mailbox::new(self.buffer, merges));
        match &mut *self.mailboxes.lock() {
            Some(mailboxes) => {
                // A store that never publishes must not collect its departed subscribers.
                if mailboxes.len() == mailboxes.capacity() {
                    mailboxes.retain(|other| other.strong_count() > 0);
                    mailboxes.reserve(mailboxes.len());
                }
                mailboxes.push(Arc::downgrade(&mailbox));
            }
            None => mailbox.close(),
        }
        mailbox
    }

    /// How many subscribers this made lag.
    pub fn send(&self, event: &StoreEvent<K, V>) -> u64 {
        let mut lags = 0;
        self.for_each(|mailbox| lags += u64::from(mailbox.push(event.clone())));
        lags
    }

    pub fn restart_views(&self) {
        self.for_each(|mailbox| {
            if mailbox.merges {
                mailbox.push(StoreEvent::Lagged);
            }
        });
    }

    pub fn close(&self) {
        let mailboxes = self.mailboxes.lock().take();
        mailboxes.iter().flatten().filter_map(Weak::upgrade).for_each(|mailbox| mailbox.close());
    }

    fn for_each(&self, mut visit: impl FnMut(&Mailbox<K, V>)) {
        if let Some(mailboxes) = &mut *self.mailboxes.lock() {
            mailboxes.retain(|mailbox| mailbox.upgrade().map(|mailbox| visit(&mailbox)).is_some());
        }
    }
}
