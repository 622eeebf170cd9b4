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
use tailrace_common::{Error, Result, types};
use tailrace_plan::source::Notify;

use super::{date, decimal, enclosed, hex, match_members, member, members, object, time, time_of_day};
use crate::postgres::special::end_of_time;

/// What Debezium writes for PostgreSQL's `infinity` and `-infinity`: as days, and as microseconds or milliseconds.
const INFINITE_DAYS: [i64; 2] = [-2_147_472_692, -2_147_472_691];
const INFINITE_TICKS: [[i64; 2]; 2] =
    [[9_223_372_036_825_200_000, 9_223_372_036_825_200], [-9_223_372_036_832_400_000, -9_223_372_036_832_400]];
/// The days of the years 1 to 9999. A larger number in a DATE column is a time.
const DAYS: std::ops::RangeInclusive<i64> = -719_162..=2_932_896;

/// How a value is written. Those that count time have the nanoseconds of their unit.
#[derive(Clone, Default)]
pub enum Encoding {
    /// There is no schema to say.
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
    fn named(name: &str) -> Option<Encoding> {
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

    fn of_fields(schema: &Value, name: &str, mut encoding: impl FnMut(&Value) -> Encoding) -> Encoding {
        let fields = schema["fields"].as_array().into_iter().flatten();
        let named = fields.filter_map(|field| Some((field[name].as_str()?.to_owned(), encoding(field))));
        Encoding::Struct(Arc::new(named.collect()))
    }

    /// That of the `schema` beside a `payload`.
    pub fn of_json(schema: &Value) -> Encoding {
        let (name, scale) = (schema["name"].as_str().unwrap_or_default(), &schema["parameters"]["scale"]);
        let scale = scale.as_i64().or_else(|| scale.as_str()?.parse().ok());
        Encoding::named(name).unwrap_or_else(|| match (schema["type"].as_str(), scale) {
            (Some("bytes"), Some(scale)) if name.ends_with(".Decimal") => Encoding::Decimal(scale),
            (Some("bytes"), _) => Encoding::Base64,
            (Some("array"), _) => Encoding::Array(Encoding::of_json(&schema["items"]).into()),
            (Some("struct"), _) => Encoding::of_fields(schema, "field", Encoding::of_json),
            _ => Encoding::Plain,
        })
    }

    /// That of an Avro schema, once its message is JSON. `records` has those that it may name, and gets its own.
    pub fn of_avro(schema: &Value, records: &mut HashMap<String, Encoding>) -> Encoding {
        let short = |name: &str| name.rsplit('.').next().unwrap_or(name).to_owned();
        let named = schema["connect.name"].as_str().and_then(Encoding::named);
        match (schema, schema["type"].as_str()) {
            (Value::String(name), _) => records.get(&short(name)).cloned().unwrap_or(Encoding::Plain),
            (Value::Array(union), _) => {
                let first = union.iter().find(|variant| *variant != "null");
                first.map_or(Encoding::Plain, |variant| Encoding::of_avro(variant, records))
            }
            (_, Some("record")) => {
                let fields = || Encoding::of_fields(schema, "name", |field| Encoding::of_avro(&field["type"], records));
                let encoding = named.unwrap_or_else(fields);
                records.insert(short(schema["name"].as_str().unwrap_or_default()), encoding.clone());
                encoding
            }
            (_, Some("array")) => Encoding::Array(Encoding::of_avro(&schema["items"], records).into()),
            _ => named.unwrap_or(Encoding::Plain),
        }
    }

    /// That of one of its members.
    pub fn of(&self, name: &str) -> &Encoding {
        let Encoding::Struct(members) = self else { return &Encoding::Unknown };
        members.get(name).unwrap_or(&Encoding::Unknown)
    }
}

/// The bytes in a JSON string: base64 as Kafka Connect writes it, or `\x` and hex digits as the other formats give them.
fn bytes_of(json: &str) -> Option<Vec<u8>> {
    let text: String = serde_json::from_str(json).ok()?;
    let Some(digits) = text.strip_prefix("\\x") else { return STANDARD.decode(text).ok() };
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok()).collect()
}

/// The unscaled number and the scale of a decimal that has its own.
fn variable_decimal(json: &str) -> Option<(Vec<u8>, i64)> {
    let members = members(json.as_bytes()).ok()?;
    Some((bytes_of(member(&members, "value")?)?, member(&members, "scale")?.parse().ok()?))
}

/// Writes values as the JSON that columns are read from.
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
        let (ty, is_string) = (field.data_type(), json.starts_with('"'));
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
            out.extend(time.as_bytes());
            return Ok(());
        }
        match (encoding, ty, count) {
            (Encoding::Days, _, Some(days)) => date(days, out),
            (Encoding::Unknown, Date32, Some(days)) if DAYS.contains(&days) => date(days, out),
            (Encoding::Timestamp(unit), _, Some(count)) => time(nanos(count, unit), is_time, out),
            (Encoding::TimeOfDay(unit), _, Some(count)) => time_of_day(nanos(count, unit), out),
            (Encoding::Base64 | Encoding::Unknown, Binary, _) if is_string && let Some(bytes) = bytes_of(json) => {
                hex(&bytes, out)
            }
            (Encoding::Decimal(scale), ..) if is_string && let Some(bytes) = bytes_of(json) => {
                decimal(&bytes, *scale, out)
            }
            (Encoding::VariableDecimal | Encoding::Unknown, ..)
                if json.starts_with('{')
                    && (ty.is_numeric() || matches!((encoding, ty), (Encoding::VariableDecimal, Utf8)))
                    && let Some((bytes, scale)) = variable_decimal(json) =>
            {
                decimal(&bytes, scale, out)
            }
            (Encoding::Unknown, ..)
                if is_string
                    && ty.is_numeric()
                    && let Some(bytes) = self.unscaled(json) =>
            {
                decimal(&bytes, self.declared_scale(field)?, out)
            }
            (_, List(item), _) if json.starts_with('[') => {
                let encoding = if let Encoding::Array(encoding) = encoding { encoding } else { &Encoding::Unknown };
                let items: Vec<&RawValue> =
                    serde_json::from_str(json).map_err(|error| Error::data(error.to_string()))?;
                let item = item.as_ref().clone().with_name(field.name());
                enclosed(b"[]", items, out, |value, out| self.convert(value.get(), encoding, &item, out))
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
        object(present, out, |(field, (name, value)), out| self.convert(value.get(), encoding.of(name), field, out))
    }

    /// The bytes of a string in a column of numbers, if it is base64 and no number.
    fn unscaled(&self, json: &str) -> Option<Vec<u8>> {
        let (bytes, text) = (bytes_of(json).filter(|bytes| !bytes.is_empty())?, json.trim_matches('"'));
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
