use std::collections::BTreeMap;
use std::sync::Arc;

use flowstore::codec::{Codec, Json, Migration, Stored};
use flowstore::{Cursor, Receipt, Version, VersionedMapEvent};
use serde::{Deserialize, Serialize};

use crate::streams::assert_mentions;

type Event = VersionedMapEvent<String, Option<i64>>;

#[test]
fn deltas_are_the_kotlin_json() {
    let upsert = Event::Upsert { key: "a".into(), value: Arc::new(Some(1)), version: Version::new(7) };
    let removed = Event::Removed { key: "a".into(), version: Version::new(9) };
    assert_eq!(serde_json::to_string(&upsert).unwrap(), r#"{"type":"upsert","key":"a","value":1,"version":7}"#);
    assert_eq!(serde_json::to_string(&removed).unwrap(), r#"{"type":"removed","key":"a","version":9}"#);
    let shuffled = r#"{"version":7,"extra":{"type":[1]},"value":1,"key":"a","type":"upsert"}"#;
    assert_eq!(serde_json::from_str::<Event>(shuffled).unwrap(), upsert);
    let null = serde_json::from_str::<Event>(r#"{"type":"upsert","key":"a","value":null,"version":1}"#).unwrap();
    assert_eq!(null.value(), Some(&Arc::new(None)));
}

#[test]
fn a_bad_field_is_named() {
    for version in [
        "",
        r#","version":null"#,
        r#","version":"7""#,
        r#","version":7.5"#,
        r#","version":7.0"#,
        r#","version":9223372036854775808"#,
    ] {
        let error = serde_json::from_str::<Event>(&format!(r#"{{"type":"removed","key":"a"{version}}}"#)).unwrap_err();
        assert!(error.to_string().contains("`version`"), "{version}: {error}");
    }
    for (json, field) in [
        (r#"{"type":"upsert","key":"a","version":1}"#, "`value`"),
        (r#"{"type":"removed","version":1}"#, "`key`"),
        (r#"{"key":"a","version":1}"#, "`type`"),
        (r#"{"type":"moved","key":"a","version":1}"#, "`type`"),
    ] {
        assert!(serde_json::from_str::<Event>(json).unwrap_err().to_string().contains(field), "{json}");
    }
}

#[test]
fn typed_keys_and_values_round_trip() {
    let value = Arc::new(BTreeMap::from([(3_u8, u128::MAX)]));
    let event =
        VersionedMapEvent::Upsert { key: (uuid::Uuid::from_u128(5), -1_i64), value, version: Version::new(i64::MAX) };
    assert_eq!(
        serde_json::from_str::<VersionedMapEvent<_, _>>(&serde_json::to_string(&event).unwrap()).unwrap(),
        event
    );
}

#[test]
fn json_refuses_floats_that_it_cannot_hold_wherever_they_are() {
    assert_mentions(Json.encode(&f64::NAN), &["NaN"]);
    assert_mentions(Json.encode(&vec![(1, Some(f32::INFINITY))]), &["inf"]);
    assert_mentions(Json.encode(&BTreeMap::from([(1, Ok::<_, ()>(f64::NEG_INFINITY))])), &["-inf"]);
    assert_eq!(Json.encode(&(None::<f64>, u128::MAX)).unwrap(), format!("[null,{}]", u128::MAX).as_bytes());
}

/// Flips, cuts and pads bytes.
pub fn damage(random: &mut fastrand::Rng, good: &[u8]) -> Vec<u8> {
    let mut bytes = good.to_vec();
    for _ in 0..random.usize(1..4) {
        let place = random.usize(..=bytes.len());
        match random.u8(..4) {
            0 => bytes.truncate(place),
            1 => drop(bytes.splice(place..place, [0xFF, 0xFF, 0xFF, 0xFF, 0x0F])),
            2 if place < bytes.len() => bytes[place] = random.u8(..),
            _ => bytes.insert(place, random.u8(..)),
        }
    }
    bytes
}

/// Values must round-trip, and damaged bytes must give a value or an undecodable error.
pub async fn check_codec<V: PartialEq + std::fmt::Debug>(
    codec: &impl Codec<V>,
    mut value: impl FnMut(&mut fastrand::Rng) -> V,
) {
    let (mut random, mut refused) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..300 {
        let value = value(&mut random);
        let bytes = codec.encode(&value).unwrap();
        assert_eq!(codec.decode(Stored::new(codec.name(), &bytes)).await.unwrap(), value);
        let noise: Vec<u8> = (0..random.usize(..40)).map(|_| random.u8(..)).collect();
        for bad in [damage(&mut random, &bytes), damage(&mut random, &bytes), noise] {
            if let Err(error) = codec.decode(Stored::new(codec.name(), &bad)).await {
                assert!(error.is_undecodable(), "{error}");
                refused += 1;
            }
        }
        for bad in [&bytes[..bytes.len() - 1], &[&bytes[..], b"!"].concat()] {
            assert!(codec.decode(Stored::new(codec.name(), bad)).await.unwrap_err().is_undecodable());
        }
        assert_mentions(codec.decode(Stored::new("foreign", &bytes)).await, &["foreign"]);
    }
    assert!(refused > 600);
}

pub fn text(random: &mut fastrand::Rng) -> String {
    (0..random.usize(..8)).map(|_| random.char(..)).collect()
}

#[tokio::test]
async fn json_round_trips_and_survives_any_bytes() {
    check_codec(&Json, |random| {
        (text(random), random.i64(..), random.f64() * 1e300, random.bool().then(|| vec![text(random)]))
    })
    .await;
    for codec in ["json", "row"] {
        let deep = "[".repeat(100_000) + &"]".repeat(100_000);
        assert!(
            Codec::<serde_json::Value>::decode(&Json, Stored::new(codec, deep.as_bytes()))
                .await
                .unwrap_err()
                .is_undecodable()
        );
    }
}

#[tokio::test]
async fn a_migration_reads_the_old_type_and_writes_the_new() {
    #[derive(Serialize, Deserialize)]
    struct Old {
        euros: String,
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct New {
        cents: i64,
    }
    let codec = Migration::new(Json, Json, |old: Old| {
        Ok(New { cents: old.euros.parse::<i64>().map_err(flowstore::Error::other)? * 100 })
    });
    let decode = async |json: &str| codec.decode(Stored::new("json", json.as_bytes())).await;
    assert_eq!(decode(r#"{"euros":"3"}"#).await.unwrap(), New { cents: 300 });
    assert_eq!(decode(r#"{"cents":3}"#).await.unwrap(), New { cents: 3 });
    assert!(assert_mentions(decode(r#"{"euros":"x"}"#).await, &["migration"]).is_undecodable());
    assert_mentions(decode("{}").await, &["cents", "euros"]);
}

#[test]
fn malformed_cursors_and_receipts_are_refused() {
    for text in [
        "",
        "c1",
        "c2.1.0.5.4.4.9",
        "c1.1.0.0.4.4.9",
        "c1.1.0.5-7.4.4.9",
        "c1.1.0.5.4.4.9.6",
        "c1.1.0.18446744073709551615.4.4.9",
    ] {
        assert_mentions(text.parse::<Cursor>(), &["not a cursor"]);
    }
    for text in ["", "r1.1", "r1.x.2", "r2.1.2"] {
        assert_mentions(text.parse::<Receipt>(), &["not a receipt"]);
    }
}

#[test]
fn an_error_says_each_cause_once_and_keeps_it() {
    #[derive(Debug, thiserror::Error)]
    enum Theirs {
        #[error("cannot save")]
        Silent(#[source] std::io::Error),
        #[error("cannot save: {0}")]
        Quoting(#[source] std::io::Error),
        #[error("cannot list: {0}")]
        Ours(#[source] flowstore::Error),
    }
    let disk = || std::io::Error::other("disk");
    for (error, report) in [
        (flowstore::Error::other(disk()), &["disk"][..]),
        (flowstore::Error::other(Theirs::Silent(disk())), &["cannot save", "disk"]),
        (flowstore::Error::other(Theirs::Quoting(disk())), &["cannot save: disk"]),
        (flowstore::Error::other(Theirs::Ours(flowstore::Error::other(disk()))), &["cannot list: disk"]),
    ] {
        let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        assert_eq!(Vec::from_iter(chain.map(ToString::to_string)), report);
        assert!(error.downcast_ref::<std::io::Error>().is_some());
    }
    let error = flowstore::Error::other(disk()).clone();
    assert_eq!(error.downcast_ref::<std::io::Error>().unwrap().to_string(), "disk");
    assert!(error.downcast_ref::<std::fmt::Error>().is_none());
}

#[test]
fn a_version_parses_from_its_text() {
    assert_eq!(Version::new(7).to_string().parse::<Version>().unwrap(), Version::new(7));
    assert_mentions("7.0".parse::<Version>(), &["integer"]);
}

#[cfg(any(feature = "avro", feature = "fory"))]
pub fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[tokio::test]
async fn raw_json_is_encoded_only_as_deep_as_it_can_be_read() {
    let encode = |text: String| Json.encode(&serde_json::value::RawValue::from_string(text).unwrap());
    for (open, close) in [("[", "]"), (r#"{"\\":"#, "}")] {
        let nested = |depth: usize| format!("{}0{}", open.repeat(depth), close.repeat(depth));
        let deepest = encode(nested(127)).unwrap();
        Codec::<serde_json::Value>::decode(&Json, Stored::new("json", &deepest)).await.unwrap();
        for depth in [128, 200] {
            assert_mentions(encode(nested(depth)), &["nested", "127"]);
        }
    }
    encode(format!(r#"["\"{}"{}]"#, "[".repeat(200), ",[]".repeat(200))).expect("neither text nor width is depth");
}
