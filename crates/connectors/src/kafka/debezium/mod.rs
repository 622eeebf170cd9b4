//! Reads Debezium's change events as the rows of a changelog.

mod avro;
mod event;
mod json;
mod truncation;

pub use self::avro::AvroEvents;
pub use self::event::Change;
pub use self::json::{JsonEvents, Recent};
pub use self::truncation::Truncations;
