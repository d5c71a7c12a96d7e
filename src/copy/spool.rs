//! Holds a snapshot's rows for a consumer, so that the database's snapshot can end however slow that is.

use std::collections::VecDeque;
use std::io::{Read, Seek, Write};

use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use tempfile::SpooledTempFile;

use super::snapshot::Snapshot;
use crate::engine::Dialect;
use crate::model::{Entry, RawDelta, RawValue};
use crate::{Error, Result, Version};

/// A part ends at whichever of these it reaches first. One part's worth stays in memory.
const PART_ROWS: usize = 10_000;
const PART_BYTES: usize = 4 << 20;

#[derive(Serialize, Deserialize)]
struct SpooledRow {
    store: String,
    key: String,
    version: i64,
    codec: String,
    value: Vec<u8>,
}

pub(crate) struct Spool {
    /// It has no name, so it goes with the process.
    file: SpooledTempFile,
    /// The length of each part that is left.
    parts: VecDeque<usize>,
}

impl Spool {
    /// Reads the whole snapshot, and ends it. There is at least one part.
    pub async fn of<DB: Dialect>(mut snapshot: Snapshot<DB>) -> Result<Self> {
        let mut spool = Self { file: SpooledTempFile::new(2 * PART_BYTES), parts: VecDeque::new() };
        let (mut part, mut bytes) = (Vec::new(), 0);
        for store in snapshot.stores() {
            let mut rows = snapshot.rows(&store, true);
            while let Some(RawDelta { key, version, codec, value }) = rows.try_next().await? {
                let RawValue::Bytes(value) = value else { continue };
                if part.len() == PART_ROWS || bytes >= PART_BYTES {
                    (spool, bytes) = (spool.push(std::mem::take(&mut part)).await?, 0);
                }
                bytes += key.len() + value.len();
                part.push(SpooledRow { store: store.clone(), key, version: version.get(), codec, value });
            }
        }
        drop(snapshot);
        let mut spool = spool.push(part).await?;
        spool.file.rewind().map_err(cannot_spool)?;
        Ok(spool)
    }

    async fn push(mut self, part: Vec<SpooledRow>) -> Result<Self> {
        let write = move || {
            let bytes = postcard::to_stdvec(&part).map_err(cannot_spool)?;
            self.parts.push_back(bytes.len());
            self.file.write_all(&bytes).map_err(cannot_spool).map(|()| self)
        };
        tokio::task::spawn_blocking(write).await.map_err(cannot_spool)?
    }

    /// Gives the next part, and the rest if there is any.
    pub async fn pop(mut self) -> Result<(Vec<Entry>, Option<Self>)> {
        let read = move || {
            let mut bytes = vec![0; self.parts.pop_front().unwrap_or(0)];
            self.file.read_exact(&mut bytes).map_err(cannot_spool)?;
            let part: Vec<SpooledRow> = postcard::from_bytes(&bytes).map_err(cannot_spool)?;
            let entries = part.into_iter().map(|SpooledRow { store, key, version, codec, value }| {
                let delta = RawDelta { key, version: Version::new(version), codec, value: RawValue::Bytes(value) };
                Entry::Change { store, delta, old: None, missing: None, footprint: None }
            });
            Ok((entries.collect(), (!self.parts.is_empty()).then_some(self)))
        };
        tokio::task::spawn_blocking(read).await.map_err(cannot_spool)?
    }
}

fn cannot_spool(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::other(cause)
        .context(format_args!("cannot keep the snapshot in a temporary file in {}", std::env::temp_dir().display()))
}
