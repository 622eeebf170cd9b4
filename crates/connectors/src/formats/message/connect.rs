//! The encodings that Kafka Connect and Debezium give to values which JSON or Avro has no plain way to write.
//!
//! A date is its days, a time a count of some unit, and bytes and decimals are base64. A message's schema names each
//! field's encoding. Without a schema, the type that the column is declared with has to tell.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arrow::datatypes::{DataType, Field, Fields};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;
use serde_json::value::RawValue;
use tailrace_common::text::postgres::from_hex;
use tailrace_common::{Error, Result, types};
use tailrace_plan::source::Notify;

use super::json::{
    match_members, member, members, write_date, write_decimal, write_enclosed, write_hex, write_object,
    write_time_of_day, write_timestamp,
};
use crate::formats::infinity::{FINITE_DAYS, end_of_time};

/// The values that Debezium sends for PostgreSQL's `infinity` and `-infinity`: as days, and as microseconds or
/// milliseconds.
const INFINITE_DAYS: [i64; 2] = [-2_147_472_692, -2_147_472_691];
const INFINITE_TICKS: [[i64; 2]; 2] =
    [[9_223_372_036_825_200_000, 9_223_372_036_825_200], [-9_223_372_036_832_400_000, -9_223_372_036_832_400]];

/// How a value is encoded. The encodings that count time hold the nanoseconds in their unit.
#[derive(Clone, Default)]
pub enum Encoding {
    /// The message has no schema.
    #[default]
    Unknown,
    Plain,
    Days,
    Timestamp(i64),
    /// A time of day, or a duration.
    TimeOfDay(i64),
    Base64,
    /// The unscaled number in base64, with this scale.
    Decimal(i64),
    /// An object with `scale` and `value`.
    VariableDecimal,
    Array(Arc<Encoding>),
    Struct(Arc<HashMap<String, Encoding>>),
}

impl Encoding {
    /// Returns the encoding that a schema's name stands for, if it is one of Kafka Connect's or Debezium's.
    pub fn named(name: &str) -> Option<Encoding> {
        let name = ["io.debezium.", "org.apache.kafka.connect."].iter().find_map(|start| name.strip_prefix(start))?;
        Some(match name {
            "time.Date" | "data.Date" => Encoding::Days,
            "time.Timestamp" | "data.Timestamp" => Encoding::Timestamp(1_000_000),
            "time.MicroTimestamp" => Encoding::Timestamp(1000),
            "time.NanoTimestamp" => Encoding::Timestamp(1),
            "time.Time" | "data.Time" => Encoding::TimeOfDay(1_000_000),
            "time.MicroTime" | "time.MicroDuration" => Encoding::TimeOfDay(1000),
            "time.NanoTime" | "time.NanoDuration" => Encoding::TimeOfDay(1),
            "data.VariableScaleDecimal" => Encoding::VariableDecimal,
            _ => return None,
        })
    }

    /// Returns the encoding that the `schema` beside a `payload` describes.
    pub fn of_json(schema: &Value) -> Encoding {
        let name = schema["name"].as_str().unwrap_or_default();
        let scale = &schema["parameters"]["scale"];
        let scale = scale.as_i64().or_else(|| scale.as_str()?.parse().ok());
        Encoding::named(name).unwrap_or_else(|| match (schema["type"].as_str(), scale) {
            (Some("bytes"), Some(scale)) if name.ends_with(".Decimal") => Encoding::Decimal(scale),
            (Some("bytes"), _) => Encoding::Base64,
            (Some("array"), _) => Encoding::Array(Encoding::of_json(&schema["items"]).into()),
            (Some("struct"), _) => {
                let fields = schema["fields"].as_array().into_iter().flatten();
                let members =
                    fields.filter_map(|field| Some((field["field"].as_str()?.into(), Encoding::of_json(field))));
                Encoding::Struct(Arc::new(members.collect()))
            }
            _ => Encoding::Plain,
        })
    }

    /// Returns the encoding of a struct's member.
    pub fn of(&self, name: &str) -> &Encoding {
        let Encoding::Struct(members) = self else { return &Encoding::Unknown };
        members.get(name).unwrap_or(&Encoding::Unknown)
    }
}

/// Returns the bytes in a JSON string: base64 as Kafka Connect writes it, or `\x` and hex digits.
fn bytes_of(json: &str) -> Option<Vec<u8>> {
    let text: String = serde_json::from_str(json).ok()?;
    text.strip_prefix("\\x").map_or_else(|| STANDARD.decode(&text).ok(), |digits| from_hex(digits.as_bytes()))
}

/// Returns the unscaled value and the scale of a `VariableScaleDecimal`.
fn variable_decimal(json: &str) -> Option<(Vec<u8>, i64)> {
    let members = members(json.as_bytes()).ok()?;
    Some((bytes_of(member(&members, "value")?)?, member(&members, "scale")?.parse().ok()?))
}

/// Rewrites encoded values as the plain JSON from which columns are read.
pub struct Converter {
    notify: Notify,
    /// Whether a decimal with no schema has proved to be base64. A few such texts, such as `1234`, are numbers too.
    has_base64_decimals: AtomicBool,
}

impl Converter {
    pub fn new(notify: Notify) -> Converter {
        Converter { notify, has_base64_decimals: false.into() }
    }

    /// Appends the value of a field. A count of time stays a number in a column of numbers.
    pub fn convert(&self, json: &str, encoding: &Encoding, field: &Field, out: &mut Vec<u8>) -> Result<()> {
        use DataType::{Binary, Date32, Interval, List, Struct, Timestamp, Utf8};
        let ty = field.data_type();
        let is_string = json.starts_with('"');
        let is_time = matches!(ty, Date32 | Timestamp(..));
        let count = if is_time || matches!(ty, Utf8 | Interval(_)) { json.parse::<i64>().ok() } else { None };
        let nanos = |count: i64, unit: &i64| i128::from(count) * i128::from(*unit);
        let is_future = match count {
            _ if !is_time => None,
            Some(days)
                if INFINITE_DAYS.contains(&days) && !matches!(encoding, Encoding::Timestamp(_)) && *ty == Date32 =>
            {
                Some(days == INFINITE_DAYS[0])
            }
            Some(ticks) => INFINITE_TICKS.as_flattened().contains(&ticks).then_some(ticks > 0),
            None => json.ends_with("infinity\"").then(|| !json.contains('-')),
        };
        if let Some(time) = is_future.and_then(|is_future| end_of_time(ty, is_future)) {
            return super::json::write_plain(time, out);
        }
        match (encoding, ty, count) {
            (Encoding::Days, _, Some(days)) => write_date(days, out),
            // A larger number in a DATE column is a timestamp.
            (Encoding::Unknown, Date32, Some(days)) if FINITE_DAYS.contains(&days) => write_date(days, out),
            (Encoding::Timestamp(unit), _, Some(count)) => write_timestamp(nanos(count, unit), is_time, out),
            (Encoding::TimeOfDay(unit), _, Some(count)) => write_time_of_day(nanos(count, unit), out),
            (Encoding::Base64 | Encoding::Unknown, Binary, _) if is_string && let Some(bytes) = bytes_of(json) => {
                write_hex(&bytes, out)
            }
            (Encoding::Decimal(scale), ..) if is_string && let Some(bytes) = bytes_of(json) => {
                write_decimal(&bytes, *scale, out)
            }
            (Encoding::VariableDecimal | Encoding::Unknown, ..)
                if json.starts_with('{')
                    && (ty.is_numeric() || matches!((encoding, ty), (Encoding::VariableDecimal, Utf8)))
                    && let Some((bytes, scale)) = variable_decimal(json) =>
            {
                write_decimal(&bytes, scale, out)
            }
            (Encoding::Unknown, ..)
                if is_string
                    && ty.is_numeric()
                    && let Some(bytes) = self.unscaled(json) =>
            {
                write_decimal(&bytes, self.declared_scale(field)?, out)
            }
            (_, List(item), _) if json.starts_with('[') => {
                let encoding = if let Encoding::Array(encoding) = encoding { encoding } else { &Encoding::Unknown };
                let items: Vec<&RawValue> =
                    serde_json::from_str(json).map_err(|error| Error::data(error.to_string()))?;
                let item = item.as_ref().clone().with_name(field.name());
                write_enclosed(b"[]", items, out, |value, out| self.convert(value.get(), encoding, &item, out))
            }
            (_, Struct(fields), _) if json.starts_with('{') => self.convert_row(json, encoding, fields, out),
            _ => {
                out.extend(json.as_bytes());
                Ok(())
            }
        }
    }

    fn convert_row(&self, json: &str, encoding: &Encoding, fields: &Fields, out: &mut Vec<u8>) -> Result<()> {
        let members = members(json.as_bytes())?;
        let positions = match_members(fields, &members).into_iter().collect::<Result<Vec<_>>>()?;
        let present =
            fields.iter().zip(positions).filter_map(|(field, at)| Some((field.name(), (field, &members[at?]))));
        write_object(present, out, |(field, (name, value)), out| {
            self.convert(value.get(), encoding.of(name), field, out)
        })
    }

    /// Returns the bytes of a string in a column of numbers, if the string is taken to be base64.
    fn unscaled(&self, json: &str) -> Option<Vec<u8>> {
        let bytes = bytes_of(json).filter(|bytes| !bytes.is_empty())?;
        let text = json.trim_matches('"');
        if text.parse::<f64>().is_err() && !tailrace_common::text::is_null_word(text.as_bytes()) {
            self.has_base64_decimals.store(true, Relaxed);
        }
        self.has_base64_decimals.load(Relaxed).then_some(bytes)
    }

    fn declared_scale(&self, field: &Field) -> Result<i64> {
        let name = field.name();
        match field.data_type() {
            // That is the type of a DECIMAL that declares no scale.
            DataType::Decimal128(precision, scale) if (*precision, *scale) != (types::MAX_DIGITS, 9) => {
                (self.notify)(format!(
                    "column \"{name}\" comes with no schema, so its scale in the database is taken to be {scale}"
                ));
                Ok((*scale).into())
            }
            _ => Err(Error::data(format!("column \"{name}\" has a decimal in base64, and no schema gives its scale"))
                .hint("declare it as DECIMAL(precision, scale), with the scale that it has in the database")),
        }
    }
}
