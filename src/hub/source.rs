//! A source of events, and following one for as long as it lasts.

use std::sync::Arc;

use tokio::time::Instant;

use crate::Result;
use crate::cache::Progress;
use crate::model::Event;
use crate::task::Backoff;

pub(crate) trait EventSource: Send {
    /// After an error it goes on from the last event, and loses nothing.
    fn next(&mut self) -> impl Future<Output = Result<Event>> + Send;

    /// Waits, after a checkpoint, until there may be more to read. Cancel safe.
    fn rest(&mut self) -> impl Future<Output = ()> + Send;

    fn has_ended(&self) -> bool;
}

/// Reads a source at the right pace: it rests after a checkpoint, and backs off after an error.
pub(crate) struct Retrying<S> {
    pub source: S,
    /// Whoever waits on this ends a rest.
    progress: Option<Arc<Progress>>,
    pause: Pause,
    backoff: Backoff,
}

enum Pause {
    None,
    /// With when the last read began.
    Rest(Instant),
    BackOff,
}

impl<S: EventSource> Retrying<S> {
    pub fn new(source: S, progress: Option<Arc<Progress>>) -> Self {
        Self { source, progress, pause: Pause::None, backoff: Backoff::new() }
    }

    /// `None` once the source has ended.
    pub async fn next(&mut self) -> Option<Result<Event>> {
        self.pause().await;
        if self.source.has_ended() {
            return None;
        }
        let event = self.source.next().await;
        match &event {
            Ok(Event::Checkpoint(at)) => (self.pause, self.backoff) = (Pause::Rest(at.as_of), Backoff::new()),
            Ok(Event::Commit(_) | Event::Reset(_)) => {}
            Err(_) => self.back_off(),
        }
        Some(event)
    }

    /// The wait with which `next` begins. It holds nothing, so it can be left unfinished.
    pub async fn pause(&mut self) {
        match (std::mem::replace(&mut self.pause, Pause::None), &self.progress) {
            (Pause::None, _) => {}
            (Pause::Rest(_), None) => self.source.rest().await,
            (Pause::Rest(read_began), Some(progress)) => tokio::select! {
                () = self.source.rest() => {}
                () = progress.until_wanted_after(read_began) => {}
            },
            (Pause::BackOff, _) => self.backoff.wait().await,
        }
    }

    /// For a reader that failed to take an event.
    pub fn back_off(&mut self) {
        self.pause = Pause::BackOff;
    }
}
