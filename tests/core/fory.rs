use std::sync::Arc;

use ::fory::ForyStruct;
use flowstore::codec::{Codec, Fory, Stored};
use flowstore::{Version, VersionedMapEvent};

use crate::events::{check_codec, fixture, text};
use crate::streams::assert_mentions;

#[derive(ForyStruct, Clone, Debug, PartialEq)]
struct Account {
    name: String,
    balance: i64,
    tags: Vec<String>,
}

flowstore::fory_delta!(Delta, String, Account);

fn register(fory: &mut ::fory::Fory) -> Result<(), ::fory::Error> {
    fory.register_by_name::<Account>("bank.Account")?;
    fory.register_by_name::<Delta>("flowstore.Delta")
}

#[tokio::test]
async fn fory_round_trips_and_survives_any_bytes() {
    let account = |random: &mut fastrand::Rng| Account {
        name: text(random),
        balance: random.i64(..),
        tags: vec![text(random); random.usize(..3)],
    };
    check_codec(&Fory::new(register).unwrap(), account).await;
    assert_mentions(
        Fory::new(|_| Ok(())).unwrap().encode(&account(&mut fastrand::Rng::with_seed(1))),
        &["does not encode"],
    );
}

#[tokio::test]
async fn format_1_and_what_pyfory_wrote_are_read() {
    let values = Fory::new(register).unwrap();
    let delta = async |file: String| {
        VersionedMapEvent::from(Codec::<Delta>::decode(&values, Stored::new("fory", &fixture(&file))).await.unwrap())
    };
    let account = Account { name: "zürich".into(), balance: -5, tags: vec!["a".into(), "b".into()] };
    let upsert =
        VersionedMapEvent::Upsert { key: "k".into(), value: Arc::new(account.clone()), version: Version::new(7) };
    let removed = VersionedMapEvent::Removed { key: "k".into(), version: Version::new(9) };
    for writer in ["format1", "python"] {
        let read: Account =
            values.decode(Stored::new("fory", &fixture(&format!("{writer}/account.fory.bin")))).await.unwrap();
        assert_eq!(read, account);
        assert_eq!(delta(format!("{writer}/upsert.fory.bin")).await, upsert);
        assert_eq!(delta(format!("{writer}/removed.fory.bin")).await, removed);
    }
    // These are the bytes that the fixtures' script has pyfory read.
    assert_eq!(values.encode(&account).unwrap(), fixture("format1/account.fory.bin"));
    assert_eq!(values.encode(&Delta::from(upsert.clone())).unwrap(), fixture("format1/upsert.fory.bin"));
}

#[tokio::test]
async fn a_newer_struct_reads_an_older_one() {
    #[derive(ForyStruct, Debug, PartialEq)]
    struct Newer {
        balance: i64,
        email: Option<String>,
    }
    let newer = Fory::new(|fory| fory.register_by_name::<Newer>("bank.Account")).unwrap();
    let read: Newer = newer.decode(Stored::new("fory", &fixture("format1/account.fory.bin"))).await.unwrap();
    assert_eq!(read, Newer { balance: -5, email: None });
}
