//! Turns a channel's messages into commits, checkpoints and resets. No I/O.
//!
//! A relay sends data, and then a control message with the offsets that its data has reached. So a checkpoint is
//! given only once every lane has been read that far. Messages of a relay that has been replaced are dropped.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::adapter::{Lane, Offsets, Received};
use super::wire::{Control, ControlKind};
use crate::cache::LARGEST_FOLLOWED_COMMIT;
use crate::model::RawDelta;
use crate::{Checkpoint, Error};

/// Control messages held while the data lanes catch up.
const MOST_WAITING: usize = 1024;

pub(super) enum Assembled {
    Commit(Vec<RawDelta>),
    Checkpoint(Checkpoint),
    Reset,
    /// A message that names no key.
    Unreadable(Error),
}

pub(super) struct Assembler {
    pub position: Offsets,
    /// Whether commits arrive whole and in one lane.
    groups_commits: bool,
    /// The newest relay heard on each lane. A relay that was replaced may still be sending, and
    /// its successor sends everything again.
    epochs: BTreeMap<Lane, u64>,
    generation: Option<u64>,
    /// The commit that is arriving: its relay's epoch, its id, and its deltas so far.
    partial: (u64, i64, Vec<RawDelta>),
    /// Each with its relay's epoch.
    waiting: VecDeque<(u64, Control)>,
}

impl Assembler {
    pub fn new(position: Offsets, groups_commits: bool) -> Self {
        Self {
            position,
            groups_commits,
            epochs: BTreeMap::new(),
            generation: None,
            partial: (0, 0, Vec::new()),
            waiting: VecDeque::new(),
        }
    }

    /// Whether a relay has named a lane that is not being read.
    pub fn lacks_a_lane(&self) -> bool {
        self.waiting
            .back()
            .is_some_and(|(_, control)| control.offsets.keys().any(|lane| !self.position.contains_key(lane)))
    }

    pub fn take(&mut self, received: Received) -> Vec<Assembled> {
        self.position.insert(received.lane, received.offset + 1);
        let mut assembled = Vec::from_iter(self.read(received));
        self.release_controls(&mut assembled);
        assembled
    }

    fn read(&mut self, Received { lane, message, .. }: Received) -> Option<Assembled> {
        let newest = self.epochs.entry(lane).or_default();
        let epoch = message.epoch().unwrap_or(*newest);
        if epoch < *newest {
            return None;
        }
        *newest = epoch;

        if message.is_control {
            match Control::parse(&message) {
                Ok(Control { kind: ControlKind::Notice, .. }) => {}
                Ok(control) => {
                    self.hold(epoch, control);
                    return None;
                }
                Err(error) => return Some(Assembled::Unreadable(error)),
            }
        }
        let place = message.place();
        let delta = match message.into_delta() {
            Ok(delta) => delta,
            Err(error) => return Some(Assembled::Unreadable(error)),
        };
        match place {
            Some(place) if place.count == 0 => None,
            Some(place) if self.groups_commits && place.count <= LARGEST_FOLLOWED_COMMIT => {
                if place.index == 0 {
                    self.partial = (epoch, place.id, Vec::new());
                }
                // The rest of a commit from before we joined, or of one that is sent again.
                if (self.partial.0, self.partial.1, self.partial.2.len()) != (epoch, place.id, place.index) {
                    return None;
                }
                self.partial.2.push(delta);
                (place.index + 1 >= place.count).then(|| Assembled::Commit(std::mem::take(&mut self.partial.2)))
            }
            _ => Some(Assembled::Commit(vec![delta])),
        }
    }

    fn hold(&mut self, epoch: u64, mut control: Control) {
        if self.waiting.len() >= MOST_WAITING
            && let Some((_, Control { kind: ControlKind::Reset, .. })) = self.waiting.pop_back()
        {
            control.kind = ControlKind::Reset;
        }
        self.waiting.push_back((epoch, control));
    }

    /// A control message counts once every lane has been read up to its offsets.
    fn release_controls(&mut self, assembled: &mut Vec<Assembled>) {
        let is_reached =
            |control: &Control| control.offsets.iter().all(|(lane, offset)| self.position.get(lane) >= Some(offset));
        // Offsets rise, unless the channel was re-created, and then the newest is reached first.
        let newest_is_reached = self.waiting.back().is_some_and(|(_, control)| is_reached(control));
        let reached = if newest_is_reached {
            self.waiting.len()
        } else {
            self.waiting.iter().take_while(|(_, control)| is_reached(control)).count()
        };
        let (mut reset, mut last) = (false, None);
        for (epoch, control) in self.waiting.drain(..reached) {
            reset |=
                control.kind == ControlKind::Reset || self.generation.is_some_and(|known| known != control.generation);
            self.generation = Some(control.generation);
            for lane in self.position.keys() {
                self.epochs.entry(*lane).and_modify(|newest| *newest = epoch.max(*newest)).or_insert(epoch);
            }
            last = Some(control);
        }
        assembled.extend(reset.then_some(Assembled::Reset));
        assembled.extend(last.and_then(checkpoint).map(Assembled::Checkpoint));
    }
}

/// Goes by the relay's clock, since a follower that is behind gets old checkpoints late.
fn checkpoint(control: Control) -> Option<Checkpoint> {
    let made = SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(control.as_of?))?;
    let as_of = Instant::now().checked_sub(made.elapsed().unwrap_or_default())?;
    Some(Checkpoint { cursor: control.cursor, as_of, server: control.server? })
}

#[cfg(test)]
mod tests {
    use super::super::adapter::Message;
    use super::super::wire::{PartOfCommit, delta_message};
    use super::*;
    use crate::Version;
    use crate::model::RawValue;

    /// One of a commit's two deltas, whose key is its index.
    fn half(epoch: u64, index: usize) -> Message {
        let (key, codec) = (index.to_string(), "json".into());
        let delta = RawDelta { key, version: Version::new(1), codec, value: RawValue::Removed };
        delta_message(&delta, epoch, PartOfCommit { id: 1, index, count: 2 })
    }

    /// Says that lane 0 has reached `offset`.
    fn control(generation: u64, offset: u64) -> Message {
        let (cursor, server) = ("c1.1.1.1.0.0.0".parse().unwrap(), Checkpoint::now().server);
        let as_of = Some(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64);
        let (kind, offsets) = (ControlKind::Checkpoint, [(0, offset)].into());
        Control { kind, generation, cursor, offsets, as_of, server: Some(server) }.message(1)
    }

    /// What each message releases. Control messages have lane 1.
    fn assemble<const N: usize>(messages: [Message; N]) -> [String; N] {
        let mut assembler = Assembler::new([(0, 0), (1, 0)].into(), true);
        messages.map(|message| {
            let lane = Lane::from(message.is_control);
            let released = assembler.take(Received { lane, offset: assembler.position[&lane], message });
            let names = released.into_iter().map(|item| match item {
                Assembled::Commit(deltas) => deltas.into_iter().map(|delta| delta.key).collect(),
                Assembled::Checkpoint(_) => "checkpoint".into(),
                Assembled::Reset => "reset".into(),
                Assembled::Unreadable(error) => error.to_string(),
            });
            names.collect::<Vec<String>>().join(" ")
        })
    }

    #[test]
    fn a_commit_is_given_whole_or_not_at_all() {
        assert_eq!(assemble([half(1, 1), half(1, 0), half(1, 1), half(1, 1)]), ["", "", "01", ""]);
    }

    #[test]
    fn a_replaced_relay_cannot_break_into_its_successors_commit() {
        assert_eq!(assemble([half(2, 0), half(1, 0), half(1, 1), half(2, 1)]), ["", "", "", "01"]);
    }

    #[test]
    fn a_checkpoint_waits_for_its_data_and_a_new_generation_is_a_reset() {
        let released = assemble([control(7, 2), half(1, 0), half(1, 1), control(8, 2)]);
        assert_eq!(released, ["", "", "01 checkpoint", "reset checkpoint"]);
    }
}
