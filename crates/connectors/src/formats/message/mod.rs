//! The formats of single messages. Each is read by way of JSON, so that one decoder makes the columns of all.

mod avro;
pub mod connect;
mod imports;
mod protobuf;
mod registry;

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Fields};
use num_bigint::BigInt;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use tailrace_common::error::counted;
use tailrace_common::names::{match_names, names_of};
use tailrace_common::text::write_json_string;
use tailrace_common::{Error, Result};

use self::connect::Encoding;
use self::registry::Registry;
use crate::api::Options;
use crate::formats::text::{self, CsvOptions, CsvWriter};
use crate::formats::write::print::json_row;

const FORMATS: [&str; 7] =
    ["json", "csv", "raw", "avro-confluent", "protobuf-confluent", "debezium-json", "debezium-avro-confluent"];
/// What may follow a format's name in an option.
const FORMAT_OPTIONS: [&str; 7] = [
    "timestamp-format.standard",
    "url",
    "schema-registry.url",
    "subject",
    "basic-auth.user-info",
    "basic-auth.credentials-source",
    "schema-include",
];

/// The names of all the formats' options.
pub static OPTIONS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let own = FORMATS.iter().flat_map(|format| FORMAT_OPTIONS.map(|option| format!("{format}.{option}")));
    own.flat_map(|name| ["", "key.", "value."].map(|part| format!("{part}{name}"))).collect()
});

/// The format of a table's keys, or of its values.
pub struct Format {
    /// The columns that it holds, under the names that they have in it.
    pub fields: Fields,
    pub is_debezium: bool,
    /// The paths of the times that are declared in milliseconds, with the names that they have in it.
    pub millisecond_times: Vec<Vec<String>>,
    subject: Option<String>,
    codec: Codec,
}

enum Codec {
    Json { has_iso_times: bool },
    Csv { options: CsvOptions, fills_short_records: bool },
    Raw,
    Avro(Registry<avro::Decoder>),
    Protobuf(Registry<protobuf::Decoder>),
}

/// Writes a batch's row as a message, and says whether it has one. Only raw NULL has none.
pub type Encode<'a> = Box<dyn Fn(usize, &mut Vec<u8>) -> Result<bool> + 'a>;
/// Makes that ready for a batch.
pub type Encoder = Box<dyn for<'a> Fn(&'a RecordBatch) -> Result<Encode<'a>> + Send>;

/// Refuses options of formats that contradict each other, or that ask for a login that is not read.
pub fn check(options: &Options) -> Result<()> {
    if options.get("format").zip(options.get("value.format")).is_some_and(|(a, b)| !a.eq_ignore_ascii_case(b)) {
        return Err(Error::query("the options 'format' and 'value.format' differ").hint("give one").near("format"));
    }
    let mut sources = options.names().filter(|name| name.ends_with(".basic-auth.credentials-source"));
    sources.try_for_each(|name| options.choice(name, &["USER_INFO", "URL"]).map(drop))
}

/// The name of the format of `part`, which is `key` or `value`.
pub fn name(options: &Options, part: &str) -> Result<Option<&'static str>> {
    let name = options.get(&format!("{part}.format")).or(options.get("format").filter(|_| part == "value"));
    let known = |name: &str| {
        let unknown =
            || Error::unsupported(format!("the format '{name}', in Kafka,")).suggest(name, FORMATS).near(name);
        FORMATS.into_iter().find(|known| known.eq_ignore_ascii_case(name)).ok_or_else(unknown)
    };
    name.map(known).transpose()
}

impl Format {
    pub fn new(options: &Options, part: &str, name: &str, fields: Fields) -> Result<Format> {
        let option = |rest: &str| {
            let own = format!("{part}.{name}.{rest}");
            if options.get(&own).is_some() { own } else { format!("{name}.{rest}") }
        };
        let get = |rest: &str| options.get(&option(rest));
        let url = get("url").or(get("schema-registry.url")).filter(|_| name.ends_with("confluent"));
        let url = || {
            let lack = Error::query(format!("the format '{name}' needs a schema registry"));
            url.ok_or(lack.hint(format!("give the option '{name}.url'")).near(name))
        };
        let (login, prefix) = (get("basic-auth.user-info"), format!("{part}."));
        let codec = match name {
            "csv" => Codec::Csv {
                options: CsvOptions::new(options, &prefix)?,
                fills_short_records: options.ignores_parse_errors()?,
            },
            "raw" if matches!(&fields[..], [own] if matches!(own.data_type(), DataType::Utf8 | DataType::Binary)) => {
                Codec::Raw
            }
            "raw" => return Err(Error::query(format!("a raw {part} is one column, of TEXT or BYTES")).near(name)),
            "protobuf-confluent" => Codec::Protobuf(Registry::new(url()?, login)?),
            _ if name.ends_with("confluent") => Codec::Avro(Registry::new(url()?, login)?),
            _ => Codec::Json { has_iso_times: options.writes_iso_times(&prefix)? },
        };
        let subject = get("subject").map(Into::into);
        Ok(Format { fields, is_debezium: name.starts_with("debezium"), millisecond_times: vec![], subject, codec })
    }

    /// Whether a message is JSON already.
    pub fn is_json(&self) -> bool {
        matches!(self.codec, Codec::Json { .. })
    }

    /// Whether a message is a comment, and no row.
    pub fn is_comment(&self, message: &[u8]) -> bool {
        matches!(&self.codec, Codec::Csv { options, .. } if options.comment.flatten().is_some_and(|mark| message.first() == Some(&mark)))
    }

    /// Appends a message as JSON. An error of the kind `Data` is the message's fault.
    pub fn to_json(&self, message: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let text = |text: &[u8], out: &mut Vec<u8>| {
            let text = std::str::from_utf8(text).map_err(|_| Error::data("the text is not valid UTF-8"))?;
            write_json_string(text.as_bytes(), out);
            Ok(())
        };
        let names = self.fields.iter().map(|field| field.name());
        match &self.codec {
            Codec::Json { .. } => out.extend_from_slice(message),
            Codec::Raw if self.fields[0].data_type() == &DataType::Binary => object(names.zip([message]), out, hex)?,
            Codec::Raw => object(names.zip([message]), out, text)?,
            Codec::Csv { options, fills_short_records } => {
                let (cells, wanted) = (text::cells(message, options)?, self.fields.len());
                if cells
                    .get(wanted..)
                    .map_or(!fills_short_records, |extra| extra.iter().flatten().any(|cell| !cell.is_empty()))
                {
                    return Err(Error::data(format!(
                        "it has {}, and the table {wanted}",
                        counted(cells.len() as u64, "cell")
                    )));
                }
                object(names.zip(&cells).filter_map(|(name, cell)| Some((name, cell.as_deref()?))), out, text)?
            }
            Codec::Avro(registry) => registry.open(message).and_then(|(own, rest)| own.to_json(rest, out))?,
            Codec::Protobuf(registry) => {
                registry.open(message).and_then(|(decoder, rest)| decoder.to_json(rest, &self.fields, out))?
            }
        }
        Ok(())
    }

    /// How Kafka Connect has encoded a message's values, if its schema in the registry says.
    pub fn encoding(&self, message: &[u8]) -> Result<Option<Arc<Encoding>>> {
        let Codec::Avro(registry) = &self.codec else { return Ok(None) };
        Ok(Some(registry.open(message)?.0.encoding.clone()))
    }

    /// For batches of its columns. If it has a schema, that is registered under `subject`, unless an option says.
    pub fn encoder(&self, subject: &str) -> Result<Encoder> {
        fn always<'a>(write: impl Fn(usize, &mut Vec<u8>) + 'a) -> Result<Encode<'a>> {
            Ok(Box::new(move |row, out| {
                write(row, out);
                Ok(true)
            }))
        }
        let (subject, schema) =
            (self.subject.as_deref().unwrap_or(subject), Arc::new(arrow::datatypes::Schema::new(self.fields.clone())));
        Ok(match &self.codec {
            _ if self.is_debezium => {
                return Err(Error::unsupported("writing Debezium's events").hint("use the connector upsert-kafka"));
            }
            &Codec::Json { has_iso_times } => Box::new(move |batch| always(json_row(batch, &schema, has_iso_times))),
            Codec::Csv { options, .. } => {
                let writer = CsvWriter::new(options, b',');
                Box::new(move |batch| {
                    let record = writer.rows(batch);
                    Ok(Box::new(move |row, out| record(row, out).map(|()| true)))
                })
            }
            Codec::Raw => Box::new(|batch| {
                let bytes = arrow::compute::cast(batch.column(0), &DataType::Binary)?.as_binary::<i32>().clone();
                Ok(Box::new(move |row, out| {
                    out.extend_from_slice(bytes.value(row));
                    Ok(bytes.is_valid(row))
                }))
            }),
            Codec::Avro(registry) => {
                avro::encoder(&self.fields, &self.millisecond_times, |text| registry.register(subject, text))?
            }
            Codec::Protobuf(registry) => protobuf::encoder(&self.fields, |text| registry.register(subject, text))?,
        })
    }
}

/// The members of a JSON object, in order, with their values as they are written.
pub type Members<'a> = Vec<(Cow<'a, str>, &'a RawValue)>;

pub fn members(json: &[u8]) -> Result<Members<'_>> {
    #[derive(serde::Deserialize)]
    struct Name<'a>(#[serde(borrow)] Cow<'a, str>);
    struct Object<'a>(Members<'a>);
    impl<'a> Visitor<'a> for Object<'a> {
        type Value = Self;

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_map<A: MapAccess<'a>>(mut self, mut entries: A) -> Result<Self, A::Error> {
            while let Some((Name(name), value)) = entries.next_entry()? {
                self.0.push((name, value));
            }
            Ok(self)
        }
    }
    impl<'a> Deserialize<'a> for Object<'a> {
        fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_map(Object(vec![]))
        }
    }
    let object = serde_json::from_slice::<Object>(json);
    object.map(|object| object.0).map_err(|error| Error::data(format!("broken JSON: {error}")))
}

/// The JSON of the last member with a name, unless that is null.
pub fn member<'a>(members: &Members<'a>, name: &str) -> Option<&'a str> {
    members.iter().rfind(|(known, _)| known == name).map(|(_, value)| value.get()).filter(|json| *json != "null")
}

/// For each of some fields, the position of its member.
pub fn match_members(fields: &Fields, members: &Members) -> Vec<Result<Option<usize>>> {
    if fields.iter().map(|field| field.name().as_str()).eq(members.iter().map(|(name, _)| &**name)) {
        return (0..fields.len()).map(|at| Ok(Some(at))).collect();
    }
    match_names(&names_of(fields), &Vec::from_iter(members.iter().map(|(name, _)| name)))
}

/// Appends items between brackets and commas.
pub fn enclosed<T>(
    brackets: &[u8; 2],
    items: impl IntoIterator<Item = T>,
    out: &mut Vec<u8>,
    mut write: impl FnMut(T, &mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    out.push(brackets[0]);
    for item in items {
        write(item, out)?;
        out.push(b',');
    }
    out.pop_if(|last| *last == b',');
    out.push(brackets[1]);
    Ok(())
}

pub fn object<T>(
    members: impl IntoIterator<Item = (impl AsRef<str>, T)>,
    out: &mut Vec<u8>,
    mut write: impl FnMut(T, &mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    enclosed(b"{}", members, out, |(name, value), out| {
        write_json_string(name.as_ref().as_bytes(), out);
        out.push(b':');
        write(value, out)
    })
}

/// Appends bytes as they are printed.
fn hex(bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    let digits =
        bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]).map(|digit| b"0123456789abcdef"[usize::from(digit)]);
    out.extend(b"\"\\\\x".iter().copied().chain(digits).chain([b'"']));
    Ok(())
}

fn put(value: impl serde::Serialize, out: &mut Vec<u8>) -> Result<()> {
    serde_json::to_writer(out, &value).map_err(Error::internal)
}

/// JSON has no NaN or infinity, so those are strings.
fn float(value: impl serde::Serialize + Into<f64> + Copy, out: &mut Vec<u8>) -> Result<()> {
    match value.into() {
        wide if wide.is_finite() => put(value, out),
        wide => put(wide.to_string().replace("inf", "Infinity"), out),
    }
}

/// Appends a number whose digits are a big-endian two's complement, with `scale` of them after the point.
fn decimal(unscaled: &[u8], scale: i64, out: &mut Vec<u8>) -> Result<()> {
    const MOST_DIGITS: usize = 1000;
    if unscaled.len() > MOST_DIGITS || scale.unsigned_abs() > MOST_DIGITS as u64 {
        return Err(Error::data(format!("a decimal has more than {MOST_DIGITS} digits")));
    }
    let number = BigInt::from_signed_bytes_be(unscaled) * BigInt::from(10).pow((-scale).max(0) as u32);
    let (text, places) = (number.to_string(), scale.max(0) as usize);
    let (sign, digits) = text.split_at(usize::from(text.starts_with('-')));
    let digits = format!("{digits:0>0$}", places + 1);
    let (whole, fraction) = digits.split_at(digits.len() - places);
    out.extend([sign, whole, if places > 0 { "." } else { "" }, fraction].concat().bytes());
    Ok(())
}

/// Appends a date, given its days since 1970.
fn date(days: i64, out: &mut Vec<u8>) -> Result<()> {
    let date = i32::try_from(days).ok().and_then(chrono::NaiveDate::from_epoch_days);
    put(date.ok_or_else(|| Error::data("a date is out of range"))?.to_string(), out)
}

/// Appends a time of day, given its nanoseconds since midnight. Those of a database may be negative, or past 24:00.
fn time_of_day(nanos: i128, out: &mut Vec<u8>) -> Result<()> {
    let (sign, seconds, fraction) =
        (if nanos < 0 { "-" } else { "" }, nanos.abs() / 1_000_000_000, nanos.abs() % 1_000_000_000);
    let fraction = format!(".{fraction:09}");
    let fraction = fraction.trim_end_matches("000").trim_end_matches('.');
    put(format!("{sign}{:02}:{:02}:{:02}{fraction}", seconds / 3600, seconds / 60 % 60, seconds % 60), out)
}

/// Appends a time, which is in UTC or else in no zone.
fn time(nanos: i128, is_utc: bool, out: &mut Vec<u8>) -> Result<()> {
    let seconds = i64::try_from(nanos.div_euclid(1_000_000_000)).ok();
    let time =
        seconds.and_then(|seconds| chrono::DateTime::from_timestamp(seconds, nanos.rem_euclid(1_000_000_000) as u32));
    let time = time.ok_or_else(|| Error::data("a time is out of range"))?.naive_utc();
    put(format!("{time}{}", if is_utc { "Z" } else { "" }), out)
}

/// Refuses a name that a schema cannot have.
fn check_name(name: &str, format: &str) -> Result<()> {
    let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if is_word && name.starts_with(|first: char| !first.is_ascii_digit()) {
        return Ok(());
    }
    Err(Error::query(format!("\"{name}\" cannot be the name of a field in {format}")).hint("use letters, digits and _"))
}

/// A value as text.
fn shown(array: &dyn Array, row: usize) -> String {
    let mut text = vec![];
    tailrace_common::text::show(array)(row, &mut text);
    String::from_utf8_lossy(&text).into_owned()
}

/// An integer of any width, a date's days or a time's ticks.
fn integer(array: &dyn Array, row: usize) -> i64 {
    use arrow::datatypes::*;
    match array.data_type() {
        DataType::Int8 => array.as_primitive::<Int8Type>().value(row).into(),
        DataType::Int16 => array.as_primitive::<Int16Type>().value(row).into(),
        DataType::Int32 => array.as_primitive::<Int32Type>().value(row).into(),
        DataType::Date32 => array.as_primitive::<Date32Type>().value(row).into(),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => array.as_primitive::<TimestampNanosecondType>().value(row),
        DataType::Timestamp(..) => array.as_primitive::<TimestampMicrosecondType>().value(row),
        _ => array.as_primitive::<Int64Type>().value(row),
    }
}
