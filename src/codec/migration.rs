use std::marker::PhantomData;

use derive_where::derive_where;

use super::{Codec, Opening, Stored};
use crate::{Error, Result};

/// A codec that also reads an older type, by converting it. It writes only the new one.
///
/// The old codec gets the values that the new one finds undecodable, so the new type must not
/// accept old data by accident: give it a field with no default. Migrations nest, and may change
/// the codec as well as the type.
#[derive_where(Debug)]
#[derive_where(skip_inner(Debug))]
pub struct Migration<N, O, Old, F> {
    new: N,
    old: O,
    convert: F,
    old_type: PhantomData<fn(Old)>,
}

impl<N, O, Old, F> Migration<N, O, Old, F> {
    /// Reads with `new`, or else with `old` and then `convert`. If that fails, the key is undecodable.
    pub fn new<V>(new: N, old: O, convert: F) -> Self
    where
        F: Fn(Old) -> Result<V>,
    {
        Self { new, old, convert, old_type: PhantomData }
    }
}

impl<V, N, O, Old, F> Codec<V> for Migration<N, O, Old, F>
where
    N: Codec<V>,
    O: Codec<Old>,
    Old: 'static,
    F: Fn(Old) -> Result<V> + Send + Sync + 'static,
{
    fn name(&self) -> &str {
        self.new.name()
    }

    fn encode(&self, value: &V) -> Result<Vec<u8>> {
        self.new.encode(value)
    }

    async fn decode(&self, stored: Stored<'_>) -> Result<V> {
        let as_new = match self.new.decode(stored).await {
            Err(error) if error.is_undecodable() => error,
            decoded => return decoded,
        };
        match self.old.decode(stored).await {
            Ok(old) => (self.convert)(old).map_err(|error| Error::undecodable(error.context("the migration failed"))),
            Err(as_old) if as_old.is_undecodable() => Err(as_old.context(format!("{as_new}; as the old type"))),
            Err(error) => Err(error),
        }
    }

    async fn open(&self, store: &mut Opening) -> Result<()> {
        let writes = std::mem::replace(&mut store.writes, false);
        self.old.open(store).await?;
        store.writes = writes;
        self.new.open(store).await
    }
}
