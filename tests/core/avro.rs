use flowstore::codec::avro::Compatibility::{Backward, Forward, Full};
use flowstore::codec::avro::apache_avro::{self, Decimal, Uuid};
use flowstore::codec::avro::{Avro, AvroSchema};
use flowstore::codec::{Codec, Stored};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::events::{check_codec, fixture, text};
use crate::streams::assert_mentions;

const ORDER: &str = include_str!("../fixtures/avro/order.avsc");
const MONEY: &str = include_str!("../fixtures/avro/money.avsc");

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Currency {
    Eur,
    Chf,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Money {
    amount: Decimal,
    currency: Currency,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Order {
    #[serde(with = "uuid::serde::hyphenated")]
    id: Uuid,
    day: i32,
    slot: i32,
    placed: i64,
    total: Money,
    currency: Currency,
    note: Option<String>,
    items: Vec<i64>,
}

fn order() -> Order {
    let total = Money { amount: Decimal::new(1234_i16.to_be_bytes()).unwrap(), currency: Currency::Chf };
    let note = Some("zürich".into());
    Order {
        id: Uuid::from_u128(7),
        day: 10,
        slot: 1500,
        placed: 2_000_005,
        total,
        currency: Currency::Eur,
        note,
        items: vec![1, -2],
    }
}

fn record(fields: Value) -> AvroSchema {
    AvroSchema::parse([json!({"type": "record", "name": "R", "namespace": "n", "fields": fields}).to_string()]).unwrap()
}

fn field(of: Value) -> AvroSchema {
    record(json!([{"name": "f", "type": of}]))
}

/// Encodes generic JSON by the schema.
fn datum(schema: &AvroSchema, value: Value) -> Vec<u8> {
    let schema = apache_avro::Schema::parse_str(&schema.to_string()).unwrap();
    let value = apache_avro::types::Value::try_from(value).unwrap().resolve(&schema).unwrap();
    apache_avro::writer::datum::GenericDatumWriter::builder(&schema).build().unwrap().write_value_to_vec(value).unwrap()
}

#[tokio::test]
async fn format_1_and_what_fastavro_wrote_are_read_with_files_in_any_order() {
    for files in [[ORDER, MONEY], [MONEY, &format!("\u{feff}{}", ORDER.replace('\n', "\r\n"))]] {
        let codec = Avro::new(AvroSchema::parse(files).unwrap());
        for file in ["format1/order.avro.bin", "python/order.avro.bin"] {
            assert_eq!(Codec::<Order>::decode(&codec, Stored::new("avro", &fixture(file))).await.unwrap(), order());
            assert_eq!(codec.encode(&order()).unwrap(), fixture(file));
        }
    }
    assert_mentions(AvroSchema::parse([ORDER]), &["shop.common.Money", "not defined"]);
    assert_mentions(AvroSchema::parse([MONEY, r#""int""#]), &["parse_with"]);
    assert_mentions(AvroSchema::parse(["{"]), &["not JSON"]);
    assert_mentions(AvroSchema::parse([r#"{"type": "record", "fields": []}"#]), &["record", "\"name\""]);
}

#[tokio::test]
async fn avro_round_trips_and_survives_any_bytes() {
    let schema = AvroSchema::parse([ORDER, MONEY]).unwrap();
    let random_order = |random: &mut fastrand::Rng| Order {
        id: Uuid::from_u128(random.u128(..)),
        placed: random.i64(..),
        note: random.bool().then(|| text(random)),
        items: vec![random.i64(..); random.usize(..4)],
        ..order()
    };
    check_codec(&Avro::new(schema.clone()), random_order).await;

    let newer = AvroSchema::parse([&ORDER.replace(r#""items": "long""#, r#""items": "double""#), MONEY]).unwrap();
    let (mut random, good) = (fastrand::Rng::with_seed(2), schema.write(&order()).unwrap());
    let refused = (0..1000).filter_map(|_| newer.convert(&schema, &crate::events::damage(&mut random, &good)).err());
    assert!(refused.inspect(|error| assert!(error.is_undecodable(), "{error}")).count() > 500);
}

#[test]
fn resolution_fills_skips_promotes_and_follows_aliases() {
    let suit = |symbols: Value| json!({"type": "enum", "name": "Suit", "symbols": symbols, "default": "A"});
    let old = record(json!([
        {"name": "gone", "type": "string", "default": ""},
        {"name": "count", "type": "int"},
        {"name": "old_name", "type": "string"},
        {"name": "suit", "type": suit(json!(["A", "B"]))},
        {"name": "maybe", "type": "int"},
        {"name": "time", "type": {"type": "int", "logicalType": "time-millis"}},
        {"name": "inner", "type": {"type": "record", "name": "Was", "fields": [{"name": "x", "type": "float"}]}},
    ]));
    let new = record(json!([
        {"name": "new_name", "type": "string", "aliases": ["old_name"], "default": "not this"},
        {"name": "count", "type": "long"},
        {"name": "suit", "type": suit(json!(["C", "A"]))},
        {"name": "maybe", "type": ["null", "double", "int"]},
        {"name": "time", "type": "long"},
        {"name": "inner", "type": {"type": "record", "name": "Is", "aliases": ["Was"], "fields": [{"name": "x", "type": "double"}]}},
        {"name": "added", "type": ["string", "null"], "default": "fresh"},
        {"name": "raw", "type": "bytes", "default": "\u{ff}"},
    ]));
    new.check([&old], Backward).unwrap();
    let written =
        json!({"gone": "x", "count": 3, "old_name": "kept", "suit": "B", "maybe": 4, "time": 5, "inner": {"x": 0.5}});
    let expected = json!({"new_name": "kept", "count": 3, "suit": "A", "maybe": 4, "time": 5, "inner": {"x": 0.5}, "added": "fresh", "raw": [255]});
    assert_eq!(new.convert(&old, &datum(&old, written)).unwrap(), datum(&new, expected));
}

#[test]
fn a_default_is_read_by_its_type_at_any_depth() {
    let holder = |field: Value| json!({"type": "record", "name": "Holder", "fields": [field]});
    let suit = json!({"type": "enum", "name": "Suit", "symbols": ["A"], "default": "A"});
    let cases: [(Value, Value, &[u8]); 8] = [
        (json!({"type": "array", "items": "bytes"}), json!(["\u{ff}"]), &[2, 2, 0xff, 0]),
        (json!({"type": "map", "values": "bytes"}), json!({"k": "\u{ff}"}), &[2, 2, b'k', 2, 0xff, 0]),
        (holder(json!({"name": "b", "type": "bytes"})), json!({"b": "\u{ff}"}), &[2, 0xff]),
        (holder(json!({"name": "b", "type": "bytes", "default": "\u{ff}"})), json!({}), &[2, 0xff]),
        (holder(json!({"name": "b", "type": ["null", "bytes"]})), json!({"b": "\u{ff}"}), &[2, 2, 0xff]),
        (holder(json!({"name": "b", "type": ["null", "int"], "default": 3})), json!({}), &[2, 6]),
        (json!([suit, "string"]), json!("B"), &[2, 2, b'B']),
        (json!(["bytes", {"type": "array", "items": "int"}]), json!([1]), &[2, 2, 2, 0]),
    ];
    let old = record(json!([]));
    for (of, default, expected) in cases {
        let new = record(json!([{"name": "f", "type": of, "default": default}]));
        new.check([&old], Full).unwrap();
        assert_eq!(new.convert(&old, &[]).unwrap(), expected, "{new}");
    }

    let endless = json!(["R", {"type": "map", "values": "int"}]);
    for (of, default) in [(json!("bytes"), json!("€")), (endless, json!({}))] {
        let new = record(json!([{"name": "f", "type": of, "default": default}]));
        assert_mentions(new.check([&old], Backward), &["R.f", "default"]);
        assert!(new.convert(&old, &[]).unwrap_err().is_undecodable());
    }
}

#[test]
fn a_field_that_is_left_out_is_never_written_as_other_bytes_than_its_default() {
    #[derive(Serialize)]
    struct R {}
    let write = |of: &str, default: &str| record(json!([{"name": "f", "type": of, "default": default}])).write(&R {});
    assert_eq!(write("bytes", "a").unwrap(), [2, b'a']);
    assert_eq!(write("string", "\u{ff}").unwrap(), [4, 0xc3, 0xbf]);
    assert_mentions(write("bytes", "\u{ff}"), &["'f'", "default"]);
}

fn logical(of: &str, name: &str) -> Value {
    json!({"type": of, "logicalType": name, "precision": 2})
}

fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&[bytes.len() as u8 * 2], bytes].concat()
}

#[test]
fn every_change_of_type_that_passes_the_check_reads() {
    let fixed = |size: usize, name: &str| json!({"type": "fixed", "name": "F", "size": size, "logicalType": name, "precision": 2});
    // Each type, with the datum that other types are least likely to take.
    let types = [
        (json!("int"), vec![1]),
        (json!("long"), vec![0x80, 0x80, 0x80, 0x80, 0x40]),
        (json!("double"), vec![1; 8]),
        (json!("string"), with_length(b"not a UUID")),
        (json!("bytes"), with_length(&[0x81; 3])),
        (logical("int", "date"), vec![1]),
        (logical("long", "timestamp-millis"), vec![0x80, 0x80, 0x80, 0x80, 0x40]),
        (logical("string", "uuid"), with_length(Uuid::max().to_string().as_bytes())),
        (logical("bytes", "uuid"), with_length(&[0x81; 16])),
        (logical("bytes", "decimal"), with_length(&[0xff])),
        (logical("bytes", "big-decimal"), with_length(&[2, 0xff, 2])),
        (fixed(16, "none"), vec![0x81; 16]),
        (fixed(16, "uuid"), vec![0x81; 16]),
        (fixed(16, "decimal"), vec![0xff; 16]),
        (fixed(12, "none"), vec![0x81; 12]),
        (fixed(12, "duration"), vec![0x81; 12]),
    ];
    let mut unread = Vec::new();
    for ((written, datum), (read, _)) in types.iter().flat_map(|old| types.iter().map(move |new| (old, new))) {
        for (old, new) in [field(read.clone()), field(json!(["null", read]))].map(|new| (field(written.clone()), new)) {
            let passes = new.check([&old], Backward).is_ok();
            assert_eq!(passes, old.check([&new], Forward).is_ok());
            assert!(passes || written != read);
            if passes && new.convert(&old, datum).and_then(|datum| new.convert(&new, &datum)).is_err() {
                unread.push(format!("{written} as {read}"));
            }
        }
    }
    assert!(unread.is_empty(), "{unread:#?}");

    let (text, uuid) = (field(json!("string")), field(logical("string", "uuid")));
    assert_mentions(uuid.check([&text], Backward), &["R.f", "not every string can be read as uuid"]);
    text.check([&uuid], Backward).unwrap();
    let (bytes, big) = (field(json!("bytes")), field(logical("bytes", "big-decimal")));
    bytes.check([&big], Backward).unwrap();
    assert_eq!(bytes.convert(&big, &[6, 2, 0xff, 2]).unwrap(), [6, 2, 0xff, 2]);
    let (short, long) = (with_length(&[0xff; 16]), with_length(Uuid::max().to_string().as_bytes()));
    assert_eq!(uuid.convert(&field(logical("bytes", "uuid")), &short).unwrap(), long);
    assert_eq!(field(logical("bytes", "uuid")).convert(&uuid, &long).unwrap(), short);
}

#[test]
fn adding_a_field_leaves_the_others_as_they_were_written() {
    let capitals = Uuid::max().to_string().to_uppercase();
    // `write` takes each of these, and the same schema reads them.
    for (of, bytes) in [
        (logical("string", "uuid"), capitals.as_bytes()),
        (logical("string", "uuid"), b""),
        (logical("bytes", "decimal"), &[0x7f]),
    ] {
        let new = record(json!([{"name": "f", "type": of}, {"name": "added", "type": "null", "default": null}]));
        assert_eq!(new.convert(&field(of), &with_length(bytes)).unwrap(), with_length(bytes));
    }
}

#[test]
fn an_alias_may_be_any_text() {
    let inner =
        |name: &str, aliases: Value| field(json!({"type": "fixed", "name": name, "size": 1, "aliases": aliases}));
    let (old, new) = (inner("Was", json!([])), inner("Is", json!(["old-name", "", "Was"])));
    new.check([&old], Backward).unwrap();
    assert_eq!(new.convert(&old, &[7]).unwrap(), [7]);
    assert!(new.to_string().contains("old-name"));
}

#[test]
fn an_old_build_reads_a_renamed_field_and_not_its_default() {
    let old = record(json!([{"name": "was", "type": "int", "default": 0}]));
    let renamed = |of: &str| json!({"name": "is", "type": of, "aliases": ["was"]});
    let new = record(json!([renamed("int")]));
    new.check([&old], Full).unwrap();
    assert_eq!(old.convert(&new, &[14]).unwrap(), [14]);
    assert_mentions(record(json!([renamed("long")])).check([&old], Forward), &["R.was", "long cannot be read as int"]);

    let name_used_again = record(json!([{"name": "is", "type": "int"}, {"name": "was", "type": "int", "default": 0}]));
    assert_eq!(name_used_again.convert(&new, &[14]).unwrap(), [14, 0]);
}

#[test]
fn a_union_of_like_records_keeps_its_branch() {
    let pet = |name: &str| json!({"type": "record", "name": name, "fields": [{"name": "age", "type": "int"}]});
    let (old, new) = (field(json!([pet("Cat"), pet("Dog")])), field(json!(["null", pet("Cat"), pet("Dog")])));
    // Branch 1, a dog of 3, becomes branch 2.
    assert_eq!(new.convert(&old, &[2, 6]).unwrap(), [4, 6]);
}

#[test]
fn a_new_symbol_breaks_old_readers_unless_their_enum_has_a_default() {
    let colour = |symbols: Value| json!({"type": "enum", "name": "Colour", "symbols": symbols});
    let (mut old, new) = (colour(json!(["RED"])), field(colour(json!(["RED", "BLUE"]))));
    new.check([&field(old.clone())], Backward).unwrap();
    assert_mentions(
        new.check([&field(old.clone())], Forward),
        &["R.f", "BLUE", "old builds", "Give the enum a default"],
    );
    old["default"] = "RED".into();
    new.check([&field(old)], Full).unwrap();
}

#[test]
fn each_break_names_its_path_its_victim_and_its_mend() {
    let order = |order: &str, money: &str| AvroSchema::parse([order, money]).unwrap();
    let old = order(ORDER, MONEY);
    let with_tax = order(ORDER, &MONEY.replace(r#""fields": ["#, r#""fields": [{"name": "tax", "type": "int"},"#));
    assert_mentions(with_tax.check([&old], Backward), &["Order.total.tax", "new builds", "Give it a default"]);
    with_tax.check([&old], Forward).unwrap();
    assert_mentions(old.check([&with_tax], Forward), &["Order.total.tax", "removed", "old builds", "Keep it"]);

    for mode in [Backward, Forward] {
        assert_mentions(
            order(&ORDER.replace(r#""shop","#, r#""store","#), MONEY).check([&old], mode),
            &["shop.Order", "store.Order"],
        );
        assert_mentions(
            order(&ORDER.replace("-micros", "-millis"), MONEY).check([&old], mode),
            &["Order.placed", "timestamp-millis"],
        );
        assert_mentions(
            order(ORDER, &MONEY.replace(r#""scale": 2"#, r#""scale": 3"#)).check([&old], mode),
            &["decimal(12, 3)"],
        );
    }

    let versions =
        [record(json!([])), record(json!([{"name": "f", "type": "int", "default": 0}])), field(json!("int"))];
    versions[2].check([&versions[1]], Full).unwrap();
    assert_mentions(versions[2].check(&versions[..2], Full), &["R.f"]);
}

#[test]
fn hostile_lengths_and_depths_are_refused() {
    #[derive(Debug, Deserialize)]
    struct R {
        #[serde(rename = "f")]
        _next: Option<Box<R>>,
    }
    let (list, wider) = (field(json!(["null", "R"])), field(json!(["null", "R", "int"])));
    list.check([&list], Full).unwrap();
    let nested = |depth: usize| [vec![2; depth], vec![0]].concat();
    list.read::<R>(&list, &nested(8)).unwrap();
    wider.convert(&list, &nested(8)).unwrap();
    assert!(list.read::<R>(&list, &nested(100_000)).unwrap_err().is_undecodable());
    assert!(wider.convert(&list, &nested(100_000)).unwrap_err().is_undecodable());

    let eight_gigabytes = [0x80, 0x80, 0x80, 0x80, 0x40];
    for huge in [json!("string"), json!({"type": "array", "items": "null"}), json!({"type": "map", "values": "long"})] {
        let schema = field(huge);
        assert!(schema.convert(&schema, &eight_gigabytes).unwrap_err().is_undecodable());
        assert!(schema.read::<Value>(&schema, &eight_gigabytes).unwrap_err().is_undecodable());
    }
}

#[cfg(feature = "confluent")]
#[tokio::test(start_paused = true)]
async fn a_registry_that_never_answers_is_an_outage() {
    use std::time::Duration;

    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut settings =
        flowstore::codec::avro::SrSettings::new_builder(format!("http://{}", silent.local_addr().unwrap()));
    // `SrSettings::new` has no timeout at all, but it would use the environment's proxy.
    let settings = settings.no_proxy().set_timeout(Duration::from_secs(86_400)).build().unwrap();
    let codec = Avro::new(AvroSchema::parse([r#""long""#]).unwrap()).confluent(settings, "numbers");
    let decoding = Codec::<i64>::decode(&codec, Stored::new("avro", &[0, 0, 0, 0, 7, 2]));
    let decoded = tokio::time::timeout(crate::streams::PATIENCE, decoding).await.expect("it waits without bound");
    assert!(assert_mentions(decoded, &["registry", "no answer"]).is_retryable());
}
