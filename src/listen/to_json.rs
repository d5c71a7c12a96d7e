//! Keys and values as change sets show them.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::Formatter;
use serde_json::{Serializer, Value};

use crate::model::Kind;
use crate::{Error, Result};

/// How to show a store's keys and values in change sets.
pub(crate) struct ToJson<K, V> {
    pub key: fn(&K) -> Result<Value>,
    pub value: fn(&V) -> Result<Value>,
}

impl<K: Serialize, V: Serialize> ToJson<K, V> {
    pub fn new() -> Self {
        Self { key: to_json, value: to_json }
    }
}

pub(super) fn to_json<T: Serialize>(value: &T) -> Result<Value> {
    // Through text, since `to_value` widens an `f32` of 0.1 to 0.10000000149011612.
    let mut text = Vec::new();
    let written = value.serialize(&mut Serializer::with_formatter(&mut text, ExactIntegers { in_string: false }));
    let json = written.and_then(|()| serde_json::from_slice(&text));
    json.map_err(|error| Error::caused_by(Kind::Invalid, error).context("cannot be described to listeners"))
}

/// Quotes integers past 64 bits. `Value` would round them, and so hide a change.
struct ExactIntegers {
    /// A map's key is quoted already.
    in_string: bool,
}

impl ExactIntegers {
    fn write<W: Write + ?Sized>(&self, writer: &mut W, number: impl Display, fits: bool) -> io::Result<()> {
        if fits || self.in_string { write!(writer, "{number}") } else { write!(writer, "\"{number}\"") }
    }
}

impl Formatter for ExactIntegers {
    fn write_i128<W: Write + ?Sized>(&mut self, writer: &mut W, number: i128) -> io::Result<()> {
        self.write(writer, number, (i64::MIN.into()..=u64::MAX.into()).contains(&number))
    }

    fn write_u128<W: Write + ?Sized>(&mut self, writer: &mut W, number: u128) -> io::Result<()> {
        self.write(writer, number, number <= u64::MAX.into())
    }

    fn begin_string<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        self.in_string = true;
        writer.write_all(b"\"")
    }

    fn end_string<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        self.in_string = false;
        writer.write_all(b"\"")
    }
}
