//! Publishes one relay's deltas and control messages, and keeps track of their acknowledgements.
//!
//! If a channel fails while the broker still answers, its store is *set aside*: nothing more is sent or announced for
//! it here. So its last control message still says how far it got, which is where `catch_up` goes on from.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::SystemTime;

use futures::future::{MaybeDone, join_all, maybe_done};
use tokio::time::Instant;

use super::adapter::{Acknowledgement, Channel, Extent, Message, Offsets};
use super::wire::{Control, ControlKind, PartOfCommit};
use super::{Broker, wire};
use crate::model::{Kind, RawDelta, RawValue, ServerClock, last_of_each_key};
use crate::{Checkpoint, Cursor, Error, Result};

const MOST_IN_FLIGHT: usize = 1000;

/// One store's channel.
struct Outlet {
    channel: Channel,
    identity: String,
    largest_message: Option<usize>,
    generation: u64,
    /// The ends of the lanes, as far as acknowledged.
    offsets: Offsets,
    /// As the last control message gave them.
    announced: Offsets,
    needs_reset: bool,
    has_news: bool,
}

struct Unacknowledged {
    store: Arc<str>,
    acknowledgement: MaybeDone<Acknowledgement>,
    if_too_large: IfTooLarge,
}

/// What takes the place of a message that the broker refuses for its size.
enum IfTooLarge {
    Notice(RawDelta, PartOfCommit),
    Reset,
    /// Nothing can stand for a checkpoint.
    Fail,
}

/// A store that has just been set aside.
pub(super) struct Laggard {
    pub store: Arc<str>,
    /// Where to go on from if its channel does not say.
    pub from: Cursor,
    /// `None` if it is only behind, from an earlier turn.
    pub error: Option<Error>,
}

struct Aside {
    has_failed: bool,
    /// Not every reset is in the log, to be found again there.
    needs_reset: bool,
}

pub(super) struct Publisher<'a> {
    broker: &'a Broker,
    epoch: u64,
    /// Everything up to here has been acknowledged.
    cursor: Cursor,
    /// When the log was last read to its end: by this process's clock, and by the database's.
    as_of: Option<u64>,
    server: Option<ServerClock>,
    outlets: BTreeMap<Arc<str>, Outlet>,
    in_flight: VecDeque<Unacknowledged>,
    aside: BTreeMap<Arc<str>, Aside>,
    /// For the caller to take.
    pub laggards: Vec<Laggard>,
}

fn has_shrunk(extent: &Extent, offsets: &Offsets) -> bool {
    offsets.iter().any(|(lane, offset)| extent.ends.get(lane) < Some(offset))
}

fn milliseconds_since_1970(instant: Instant) -> u64 {
    let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(instant.elapsed());
    u64::try_from(since.as_millis()).unwrap_or(u64::MAX)
}

fn replaced() -> Error {
    Error::new(Kind::Retryable, "the stream or topic was re-created or has lost messages")
}

fn too_small() -> Error {
    Error::invalid("the broker's size limit is too small for a checkpoint")
}

impl<'a> Publisher<'a> {
    pub fn new(broker: &'a Broker, epoch: u64, cursor: Cursor) -> Self {
        Self {
            broker,
            epoch,
            cursor,
            as_of: None,
            server: None,
            outlets: BTreeMap::new(),
            in_flight: VecDeque::new(),
            aside: BTreeMap::new(),
            laggards: Vec::new(),
        }
    }

    /// Whether the store is open, or set aside.
    pub fn knows(&self, store: &str) -> bool {
        self.outlets.contains_key(store) || self.aside.contains_key(store)
    }

    pub fn has_any_aside(&self) -> bool {
        !self.aside.is_empty()
    }

    pub fn has_only_failures(&self) -> bool {
        self.outlets.is_empty() && self.aside.values().all(|aside| aside.has_failed)
    }

    /// For a publisher that has sent nothing yet.
    pub fn start_at(&mut self, cursor: Cursor) {
        self.cursor = cursor;
    }

    pub fn set_aside(&mut self, store: &str, error: Option<Error>) {
        let needs_reset = self.outlets.remove(store).is_some_and(|outlet| outlet.needs_reset);
        self.in_flight.retain(|sent| &*sent.store != store);
        self.aside.insert(store.into(), Aside { has_failed: error.is_some(), needs_reset });
        let error = error.map(|error| error.in_store(store));
        self.laggards.push(Laggard { store: store.into(), from: self.cursor.clone(), error });
    }

    /// Sets the store aside. If it is the broker that has failed, gives the error back.
    pub async fn fail(&mut self, store: &str, error: Error) -> Result<()> {
        if !self.broker.adapter.answers(&Channel::Relayed(self.broker.topic(store))).await {
            return Err(error);
        }
        self.set_aside(store, Some(error));
        // Others may have been lost with it. A client's timeout starts when it is awaited, so they would add up.
        join_all(self.in_flight.iter_mut().map(|sent| &mut sent.acknowledgement)).await;
        Ok(())
    }

    /// Takes back the stores of a publisher that has sent all that this one has passed, with nothing in flight.
    pub fn take_back(&mut self, caught_up: Self) {
        for (store, mut outlet) in caught_up.outlets {
            outlet.needs_reset |= self.aside.remove(&store).is_some_and(|aside| aside.needs_reset);
            self.outlets.insert(store, outlet);
        }
    }

    /// Opens a store's channel, and gives the cursor that its last relay announced. Unless there is
    /// one, its followers get a reset.
    pub async fn open(&mut self, store: &str) -> Result<Option<Cursor>> {
        let channel = Channel::Relayed(self.broker.topic(store));
        // This creates the channel. The extent that counts must be no older than the control message.
        self.broker.adapter.extent(&channel).await?;
        let last = self.broker.adapter.last_control(&channel).await?.and_then(|message| Control::parse(&message).ok());
        let extent = self.broker.adapter.extent(&channel).await?;
        let last = last.filter(|last| !has_shrunk(&extent, &last.offsets));
        let outlet = Outlet {
            channel,
            identity: extent.identity,
            largest_message: extent.largest_message,
            generation: last.as_ref().map_or(0, |last| last.generation),
            announced: extent.ends.clone(),
            offsets: extent.ends,
            needs_reset: last.is_none(),
            has_news: true,
        };
        self.outlets.insert(store.into(), outlet);
        Ok(last.map(|last| last.cursor))
    }

    /// Has the next checkpoint of one store, or of all, be a reset.
    pub fn reset(&mut self, store: Option<&str>) {
        let open = self.outlets.iter_mut().map(|(name, outlet)| (name, &mut outlet.needs_reset));
        let aside = self.aside.iter_mut().map(|(name, aside)| (name, &mut aside.needs_reset));
        let chosen = open.chain(aside).filter(|(name, _)| store.is_none_or(|store| store == &***name));
        chosen.for_each(|(_, needs_reset)| *needs_reset = true);
    }

    pub fn is_reset_due(&self, store: &str) -> bool {
        self.outlets.get(store).is_some_and(|outlet| outlet.needs_reset)
    }

    /// Sends one store's part of a commit. Unless it is `whole`, followers skip it.
    pub async fn send_commit(&mut self, store: &str, deltas: Vec<&RawDelta>, whole: bool) -> Result<()> {
        let deltas = last_of_each_key(deltas);
        let (Some((store, _)), Some(last)) = (self.outlets.get_key_value(store), deltas.last()) else { return Ok(()) };
        let (store, id, count) = (Arc::clone(store), last.version.get(), if whole { deltas.len() } else { 0 });
        for (index, delta) in deltas.into_iter().enumerate() {
            let place = PartOfCommit { id, index, count };
            // In one lane, a notice that came after later messages would break up its commit.
            let if_refused = if self.broker.adapter.is_one_lane() {
                IfTooLarge::Reset
            } else {
                let (key, codec) = (delta.key.clone(), delta.codec.clone());
                IfTooLarge::Notice(RawDelta { value: RawValue::Withheld, key, codec, ..*delta }, place)
            };
            let is_unknown = matches!(delta.value, RawValue::Withheld);
            if is_unknown || !self.send(&store, wire::delta_message(delta, self.epoch, place), if_refused).await? {
                self.send_notice(&store, delta, place).await?;
            }
            while self.in_flight.len() >= MOST_IN_FLIGHT {
                self.await_oldest().await?;
            }
        }
        Ok(())
    }

    /// False if the message is too large.
    async fn send(&mut self, store: &Arc<str>, message: Message, if_too_large: IfTooLarge) -> Result<bool> {
        let Some(outlet) = self.outlets.get_mut(store) else { return Ok(true) };
        outlet.has_news |= !message.is_control || message.place().is_some();
        // With room for the names of the headers, and the framing.
        let size = || {
            message.payload.as_ref().map_or(0, Vec::len)
                + message.headers.iter().map(|(_, value)| value.len() + 32).sum::<usize>()
        };
        if outlet.largest_message.is_some_and(|largest| size() > largest) {
            return Ok(false);
        }
        // A client with a limit of its own takes no more until earlier acknowledgements are read.
        let read_acknowledgements = async {
            for earlier in &mut self.in_flight {
                (&mut earlier.acknowledgement).await;
            }
            std::future::pending().await
        };
        let sent = tokio::select! {
            biased;
            sent = self.broker.adapter.send(&outlet.channel, message) => sent,
            never = read_acknowledgements => never,
        };
        let acknowledgement = match sent {
            Ok(Some(pending)) => maybe_done(pending),
            Ok(None) => return Ok(false),
            Err(error) => return self.fail(store, error).await.map(|()| true),
        };
        self.in_flight.push_back(Unacknowledged { store: Arc::clone(store), acknowledgement, if_too_large });
        Ok(true)
    }

    async fn send_notice(&mut self, store: &Arc<str>, delta: &RawDelta, place: PartOfCommit) -> Result<()> {
        let Some(control) = self.control(store, ControlKind::Notice) else { return Ok(()) };
        let notice = Message { headers: wire::delta_headers(delta, self.epoch, place), ..control };
        if !self.send(store, notice, IfTooLarge::Reset).await? {
            self.reset(Some(store));
        }
        Ok(())
    }

    fn control(&self, store: &str, kind: ControlKind) -> Option<Message> {
        let outlet = self.outlets.get(store)?;
        let (generation, offsets) = (outlet.generation, outlet.announced.clone());
        let control =
            Control { kind, generation, cursor: self.cursor.clone(), offsets, as_of: self.as_of, server: self.server };
        Some(control.message(self.epoch))
    }

    async fn await_oldest(&mut self) -> Result<()> {
        let Some(Unacknowledged { store, acknowledgement, if_too_large }) = self.in_flight.pop_front() else {
            return Ok(());
        };
        let answer = match acknowledgement {
            MaybeDone::Future(pending) => pending.await,
            MaybeDone::Done(answer) => answer,
            MaybeDone::Gone => return Ok(()),
        };
        let stored = match answer {
            Ok(stored) => stored,
            Err(error) => return self.fail(&store, error).await,
        };
        match (stored, if_too_large, self.outlets.get_mut(&store)) {
            (Some((lane, offset)), _, Some(outlet)) if Some(&offset) >= outlet.announced.get(&lane) => {
                outlet.offsets.entry(lane).and_modify(|end| *end = (offset + 1).max(*end)).or_insert(offset + 1);
                Ok(())
            }
            (Some(_), ..) => self.fail(&store, replaced()).await,
            (None, IfTooLarge::Notice(delta, place), _) => self.send_notice(&store, &delta, place).await,
            (None, IfTooLarge::Reset, _) => {
                self.reset(Some(&store));
                Ok(())
            }
            (None, IfTooLarge::Fail, _) => self.fail(&store, too_small()).await,
        }
    }

    async fn flush(&mut self) -> Result<()> {
        while !self.in_flight.is_empty() {
            self.await_oldest().await?;
        }
        Ok(())
    }

    /// Waits for every acknowledgement, then announces the cursor: to all stores, or those with news.
    pub async fn checkpoint(&mut self, cursor: &Cursor, end: Option<&Checkpoint>, to_all: bool) -> Result<()> {
        self.flush().await?;
        self.cursor = cursor.clone();
        self.as_of = end.map(|end| milliseconds_since_1970(end.as_of));
        self.server = end.map(|end| end.server);
        let mut due = Vec::new();
        for (store, outlet) in
            self.outlets.iter_mut().filter(|(_, outlet)| to_all || outlet.has_news || outlet.needs_reset)
        {
            let reset = std::mem::take(&mut outlet.needs_reset);
            if reset {
                tracing::warn!(store = &**store, "relaying a reset");
                outlet.generation = fastrand::u64(..1 << 48);
            }
            (outlet.announced, outlet.has_news) = (outlet.offsets.clone(), false);
            due.push((Arc::clone(store), if reset { ControlKind::Reset } else { ControlKind::Checkpoint }));
        }
        for (store, kind) in due {
            if let Some(control) = self.control(&store, kind)
                && !self.send(&store, control, IfTooLarge::Fail).await?
            {
                self.fail(&store, too_small()).await?;
            }
        }
        self.flush().await
    }

    /// Finds a channel that was re-created while nothing was sent to it.
    pub async fn check_channels(&mut self) -> Result<()> {
        for store in Vec::from_iter(self.outlets.keys().cloned()) {
            let outlet = &self.outlets[&store];
            match self.broker.adapter.extent(&outlet.channel).await {
                Ok(extent) if extent.identity == outlet.identity && !has_shrunk(&extent, &outlet.offsets) => {}
                Ok(_) => self.fail(&store, replaced()).await?,
                Err(error) => self.fail(&store, error).await?,
            }
        }
        Ok(())
    }
}
