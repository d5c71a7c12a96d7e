use std::any::Any;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::cursor::parse_number;
use super::{Error, LogPosition, ParticipantId, Result};

/// Proof of a commit.
///
/// Send it to another process, as text or through serde, and
/// [`wait_for`](crate::FlowStore::wait_for) it there to read the commit. In the process that
/// committed, [`version_in`](crate::FlowStore::version_in) gives the versions written.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Receipt {
    pub(crate) position: Option<LogPosition>,
    /// Each store's versions by key.
    pub(crate) versions: Vec<(ParticipantId, Arc<dyn Any + Send + Sync>)>,
}

impl Receipt {
    pub(crate) fn empty() -> Self {
        Self { position: None, versions: Vec::new() }
    }

    pub(crate) fn versions_of(&self, store: ParticipantId) -> Option<&(dyn Any + Send + Sync)> {
        self.versions.iter().find(|(id, _)| *id == store).map(|(_, versions)| &**versions)
    }
}

const FORMAT: &str = "r2";
/// It has no time. Users may have stored such receipts.
const FIRST_FORMAT: &str = "r1";

impl fmt::Display for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.position {
            None => f.write_str(FORMAT),
            Some(LogPosition { database, transaction, time }) => write!(f, "{FORMAT}.{database}.{transaction}.{time}"),
        }
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Receipt({self})")
    }
}

impl FromStr for Receipt {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let malformed = || Error::invalid(format!("\"{text:.80}\" is not a receipt"));
        let number = |text| parse_number(text).ok_or_else(malformed);
        let (database, transaction, time) = match text.trim().split('.').collect::<Vec<_>>()[..] {
            [FORMAT | FIRST_FORMAT] => return Ok(Self::empty()),
            [FIRST_FORMAT, database, transaction] => (database, transaction, "0"),
            [FORMAT, database, transaction, time] => (database, transaction, time),
            _ => return Err(malformed()),
        };
        let position =
            Some(LogPosition { database: number(database)?, transaction: number(transaction)?, time: number(time)? });
        Ok(Self { position, versions: Vec::new() })
    }
}

impl From<Receipt> for String {
    fn from(receipt: Receipt) -> Self {
        receipt.to_string()
    }
}

impl TryFrom<String> for Receipt {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}
