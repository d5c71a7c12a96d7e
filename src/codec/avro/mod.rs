//! Avro
