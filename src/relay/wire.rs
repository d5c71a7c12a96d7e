//! The messages. `docs/topologies.md` describes them for other consumers.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue as RawJson;

use super::adapter::{Message, Offsets};
use crate::codec::{Json, row};
use crate::model::{RawDelta, RawValue, ServerClock};
use crate::{Cursor, Error, Result, Version, VersionedMapEvent};

const TYPE: &str = "flowstore-type";
const KEY: &str = "flowstore-key";
const VERSION: &str = "flowstore-version";
const CODEC: &str = "flowstore-codec";
const EPOCH: &str = "flowstore-epoch";
const COMMIT: &str = "flowstore-commit";
pub(super) const HEADERS: [&str; 6] = [TYPE, KEY, VERSION, CODEC, EPOCH, COMMIT];

/// A message's place in its commit, written `id/index/count`.
#[derive(Clone, Copy)]
pub(super) struct PartOfCommit {
    /// The version of the commit's last message.
    pub id: i64,
    pub index: usize,
    /// 0 in a commit too large to follow. A reset comes after it.
    pub count: usize,
}

/// The payload of every control message.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Control {
    #[serde(rename = "type")]
    pub kind: ControlKind,
    /// Changes with each reset, so that one who missed a reset still finds out.
    pub generation: u64,
    /// Every commit up to here lies before `offsets`.
    pub cursor: Cursor,
    pub offsets: Offsets,
    /// Milliseconds since 1970 at which the cursor was the log's end, if it has been.
    pub as_of: Option<u64>,
    /// The database's own clock at that time. It is there whenever `as_of` is.
    pub server: Option<ServerClock>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ControlKind {
    Checkpoint,
    Reset,
    /// Stands for a delta that was too large; its headers are the delta's.
    Notice,
    /// From a later release.
    #[serde(other)]
    Unknown,
}

fn is_json(codec: &str) -> bool {
    codec == Json::NAME || row::is_row(codec)
}

impl Control {
    pub fn message(&self, epoch: u64) -> Message {
        let payload = serde_json::to_vec(self).ok();
        Message { is_control: true, key: None, headers: vec![(EPOCH, epoch.to_string())], payload }
    }

    pub fn parse(message: &Message) -> Result<Self> {
        Json::from_slice(message.payload.as_deref().unwrap_or_default())
            .map_err(|error| error.context("a control message"))
    }
}

pub(super) fn delta_headers(delta: &RawDelta, epoch: u64, place: PartOfCommit) -> Vec<(&'static str, String)> {
    vec![
        (TYPE, if matches!(delta.value, RawValue::Removed) { "removed" } else { "upsert" }.to_owned()),
        // Not as it is: servers find their own headers by searching the whole block.
        (KEY, BASE64_STANDARD.encode(&delta.key)),
        (VERSION, delta.version.to_string()),
        (CODEC, delta.codec.clone()),
        (EPOCH, epoch.to_string()),
        (COMMIT, format!("{}/{}/{}", place.id, place.index, place.count)),
    ]
}

pub(super) fn delta_message(delta: &RawDelta, epoch: u64, place: PartOfCommit) -> Message {
    let (key, version) = (&delta.key, delta.version);
    let payload = match (&delta.value, is_json(&delta.codec)) {
        (RawValue::Bytes(value), true) => {
            let (start, end) =
                (format!(r#"{{"type":"upsert","key":{key},"value":"#), format!(r#","version":{version}}}"#));
            Some([start.as_bytes(), value, end.as_bytes()].concat())
        }
        (RawValue::Bytes(value), false) => Some(value.clone()),
        (_, true) => Some(format!(r#"{{"type":"removed","key":{key},"version":{version}}}"#).into_bytes()),
        (_, false) => None,
    };
    Message { is_control: false, key: Some(key.clone()), headers: delta_headers(delta, epoch, place), payload }
}

impl Message {
    fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(other, _)| *other == name).map(|(_, value)| value.as_str())
    }

    pub fn epoch(&self) -> Option<u64> {
        self.header(EPOCH)?.parse().ok()
    }

    pub fn place(&self) -> Option<PartOfCommit> {
        let [id, index, count] = self.header(COMMIT)?.split('/').collect::<Vec<_>>()[..] else { return None };
        Some(PartOfCommit { id: id.parse().ok()?, index: index.parse().ok()?, count: count.parse().ok()? })
    }

    /// A relay's delta or notice, or else a plain JSON event. Fails if not even the key is known.
    pub fn into_delta(mut self) -> Result<RawDelta> {
        let payload = self.payload.take().unwrap_or_default();
        let event = || Json::from_slice::<VersionedMapEvent<Box<RawJson>, Box<RawJson>>>(&payload);
        let value_of =
            |event: &VersionedMapEvent<_, Box<RawJson>>| event.value().map(|value| RawValue::Bytes(value.get().into()));
        let Some((key, version, codec)) = self.identity() else {
            let event = event().map_err(|error| error.context("a message"))?;
            let value = value_of(&event).unwrap_or(RawValue::Removed);
            return Ok(RawDelta {
                key: event.key().get().into(),
                version: event.version(),
                codec: Json::NAME.into(),
                value,
            });
        };
        let value = match self.header(TYPE) {
            _ if self.is_control => RawValue::Withheld,
            Some("removed") => RawValue::Removed,
            // A damaged event goes to the codec as no bytes, so that it fails under its key's name.
            Some("upsert") if is_json(&codec) => {
                event().ok().and_then(|event| value_of(&event)).unwrap_or(RawValue::Bytes(Vec::new()))
            }
            Some("upsert") => RawValue::Bytes(payload),
            _ => return Err(Error::undecodable("a message of unknown type")),
        };
        Ok(RawDelta { key, version, codec, value })
    }

    fn identity(&self) -> Option<(String, Version, String)> {
        let key = String::from_utf8(BASE64_STANDARD.decode(self.header(KEY)?).ok()?).ok()?;
        Some((key, Version::new(self.header(VERSION)?.parse().ok()?), self.header(CODEC)?.to_owned()))
    }
}
