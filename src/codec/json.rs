use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Codec, Stored, row, walk};
use crate::model::Kind;
use crate::{Error, Result};

/// The most arrays and objects that serde_json reads inside one another.
const DEEPEST: usize = 127;

/// JSON through serde: the default codec. It refuses NaN and the infinities, which JSON lacks, and
/// nesting deeper than 127 levels.
#[derive(Clone, Copy, Debug, Default)]
pub struct Json;

impl Json {
    pub(crate) const NAME: &str = "json";

    pub(crate) fn to_text<T: Serialize + ?Sized>(value: &T) -> Result<String> {
        let text = serde_json::to_string(value);
        // serde_json writes such floats as null, and an `Option` would read that back as `None`.
        let text = text
            .and_then(|text| if text.contains("null") { walk::ensure_finite(value).map(|()| text) } else { Ok(text) });
        let text = text.map_err(|error| Error::caused_by(Kind::Invalid, error).context("does not encode as JSON"))?;
        // Reading the value back would not find this: a `RawValue` reads at any depth, and no other type does.
        if is_too_deep(text.as_bytes()) {
            return Err(Error::invalid(format!("the JSON is nested more than {DEEPEST} deep")));
        }
        Ok(text)
    }

    pub(crate) fn from_slice<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
        serde_json::from_slice(bytes).map_err(|error| {
            // Tracking the path is slow, so it is done only to explain a failure.
            match serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(bytes)) {
                Err(with_path) if with_path.path().iter().len() > 0 => Error::undecodable(with_path),
                _ => Error::undecodable(error),
            }
        })
    }
}

/// `json` is valid JSON.
fn is_too_deep(json: &[u8]) -> bool {
    // Counting is much faster than the scan below, and settles most values.
    if json.iter().filter(|byte| matches!(byte, b'[' | b'{')).count() <= DEEPEST {
        return false;
    }
    let (mut bytes, mut depth, mut in_string) = (json.iter(), 0, false);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b'[' | b'{' if depth == DEEPEST => return true,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
    }
    false
}

impl<V: Serialize + DeserializeOwned> Codec<V> for Json {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn encode(&self, value: &V) -> Result<Vec<u8>> {
        Self::to_text(value).map(String::into_bytes)
    }

    async fn decode(&self, stored: Stored<'_>) -> Result<V> {
        match stored.codec {
            row::NAME => row::decode(stored.bytes),
            row::PARTIAL => row::decode_partial(stored.bytes),
            _ => Self::from_slice(stored.written_by(Self::NAME)?),
        }
    }
}
