//! The formats of single messages.
//!
//! Avro is decoded into columns, a batch of messages at a time. A message in any other format becomes a JSON object.

pub mod avro;
pub mod connect;
mod imports;
pub mod json;
mod protobuf;
mod registry;

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Fields};

use tailrace_common::error::counted;

use tailrace_common::text::write_json_string;
use tailrace_common::{Error, Result};

use self::json::{write_hex, write_object};
use self::registry::Registry;
use crate::api::Options;
use crate::formats::text::{self, CsvOptions, CsvWriter};
use crate::formats::write::print::json_row;

const FORMATS: [&str; 7] =
    ["json", "csv", "raw", "avro-confluent", "protobuf-confluent", "debezium-json", "debezium-avro-confluent"];
/// The options that a format may have, each of which follows the format's name and a dot.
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
    let names = FORMATS.iter().flat_map(|format| FORMAT_OPTIONS.map(|option| format!("{format}.{option}")));
    names.flat_map(|name| ["", "key.", "value."].map(|part| format!("{part}{name}"))).collect()
});

/// The format of a table's keys, or of its values.
pub struct Format {
    /// The columns that the format holds, under their names in the message.
    pub fields: Fields,
    pub is_debezium: bool,
    /// The paths of the timestamps that are declared in milliseconds, with the names that they have in the message.
    pub millisecond_times: Vec<Vec<String>>,
    subject: Option<String>,
    codec: Codec,
}

enum Codec {
    Json { has_iso_times: bool },
    Csv { options: CsvOptions, fills_short_records: bool },
    Raw,
    Avro(Registry<avro::AvroSchema>),
    Protobuf(Registry<protobuf::ProtobufSchema>),
}

/// Appends a batch's row as a message. Returns false if the row has no message, which happens only for a raw NULL.
pub type Encode<'a> = Box<dyn Fn(usize, &mut Vec<u8>) -> Result<bool> + 'a>;
/// Returns the [`Encode`] function of a batch.
pub type Encoder = Box<dyn for<'a> Fn(&'a RecordBatch) -> Result<Encode<'a>> + Send>;

/// Refuses options of formats that contradict each other, or that ask for a login that is not read.
pub fn check(options: &Options) -> Result<()> {
    if options.get("format").zip(options.get("value.format")).is_some_and(|(a, b)| !a.eq_ignore_ascii_case(b)) {
        return Err(Error::query("the options 'format' and 'value.format' differ").hint("give one").near("format"));
    }
    let mut sources = options.names().filter(|name| name.ends_with(".basic-auth.credentials-source"));
    sources.try_for_each(|name| options.choice(name, &["USER_INFO", "URL"]).map(drop))
}

/// Returns the name of the format of `part`, which is `key` or `value`.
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
            let specific = format!("{part}.{name}.{rest}");
            if options.get(&specific).is_some() { specific } else { format!("{name}.{rest}") }
        };
        let get = |rest: &str| options.get(&option(rest));
        let url = get("url").or(get("schema-registry.url")).filter(|_| name.ends_with("confluent"));
        let url = || {
            let lack = Error::query(format!("the format '{name}' needs a schema registry"));
            url.ok_or(lack.hint(format!("give the option '{name}.url'")).near(name))
        };
        let login = get("basic-auth.user-info");
        let prefix = format!("{part}.");
        let codec = match name {
            "csv" => Codec::Csv {
                options: CsvOptions::new(options, &prefix)?,
                fills_short_records: options.ignores_parse_errors()?,
            },
            "raw" if matches!(&fields[..], [field] if matches!(field.data_type(), DataType::Utf8 | DataType::Binary)) => {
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

    /// Returns true if messages are JSON already.
    pub fn is_json(&self) -> bool {
        matches!(self.codec, Codec::Json { .. })
    }

    /// Returns the registry of the messages' schemas, if the format is Avro.
    pub fn avro(&self) -> Option<&Registry<avro::AvroSchema>> {
        if let Codec::Avro(registry) = &self.codec { Some(registry) } else { None }
    }

    /// Returns true if a message is a comment, and not a row.
    pub fn is_comment(&self, message: &[u8]) -> bool {
        matches!(&self.codec, Codec::Csv { options, .. } if options.comment.flatten().is_some_and(|mark| message.first() == Some(&mark)))
    }

    /// Appends a message that is not Avro as a JSON object. An error of the kind `Data` is the message's fault.
    pub fn to_json(&self, message: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let text = |text: &[u8], out: &mut Vec<u8>| {
            let text = std::str::from_utf8(text).map_err(|_| Error::data("the text is not valid UTF-8"))?;
            write_json_string(text.as_bytes(), out);
            Ok(())
        };
        let names = self.fields.iter().map(|field| field.name());
        match &self.codec {
            Codec::Json { .. } => out.extend_from_slice(message),
            Codec::Raw if self.fields[0].data_type() == &DataType::Binary => {
                write_object(names.zip([message]), out, write_hex)?
            }
            Codec::Raw => write_object(names.zip([message]), out, text)?,
            Codec::Csv { options, fills_short_records } => {
                let cells = text::cells(message, options)?;
                let wanted = self.fields.len();
                if cells
                    .get(wanted..)
                    .map_or(!fills_short_records, |extra| extra.iter().flatten().any(|cell| !cell.is_empty()))
                {
                    return Err(Error::data(format!(
                        "it has {}, and the table {wanted}",
                        counted(cells.len() as u64, "cell")
                    )));
                }
                write_object(names.zip(&cells).filter_map(|(name, cell)| Some((name, cell.as_deref()?))), out, text)?
            }
            Codec::Avro(_) => return Err(Error::internal("Avro is decoded in batches")),
            Codec::Protobuf(registry) => {
                registry.open(message).and_then(|(schema, rest)| schema.to_json(rest, &self.fields, out))?
            }
        }
        Ok(())
    }

    /// Returns an encoder for batches of the format's columns. A schema is registered under `subject`, unless an option
    /// names another.
    pub fn encoder(&self, subject: &str) -> Result<Encoder> {
        fn always<'a>(write: impl Fn(usize, &mut Vec<u8>) + 'a) -> Result<Encode<'a>> {
            Ok(Box::new(move |row, out| {
                write(row, out);
                Ok(true)
            }))
        }
        let subject = self.subject.as_deref().unwrap_or(subject);
        let schema = Arc::new(arrow::datatypes::Schema::new(self.fields.clone()));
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
