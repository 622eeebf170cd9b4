//! Maps a table's columns to the key, the value and the metadata of a message.

use arrow::datatypes::{DataType, Field, Fields};
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result, types};
use tailrace_expr::functions::cast;
use tailrace_plan::keyed::change_fields;

use crate::api::{Connector, Options, find_field};
use crate::formats::message::{self, Format};

/// What a `METADATA` column holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MetadataKey {
    Topic,
    Partition,
    Offset,
    Timestamp,
    TimestampType,
    Headers,
}

const METADATA_KEYS: [(MetadataKey, &str); 6] = [
    (MetadataKey::Topic, "topic"),
    (MetadataKey::Partition, "partition"),
    (MetadataKey::Offset, "offset"),
    (MetadataKey::Timestamp, "timestamp"),
    (MetadataKey::TimestampType, "timestamp-type"),
    (MetadataKey::Headers, "headers"),
];

pub fn header_fields() -> Fields {
    vec![Field::new("key", DataType::Utf8, true), Field::new("value", DataType::Binary, true)].into()
}

impl MetadataKey {
    pub fn data_type(self) -> DataType {
        match self {
            MetadataKey::Topic | MetadataKey::TimestampType => DataType::Utf8,
            MetadataKey::Partition => DataType::Int32,
            MetadataKey::Offset => DataType::Int64,
            MetadataKey::Timestamp => types::timestamptz(Zone::UTC),
            MetadataKey::Headers => types::array_of(DataType::Struct(header_fields())),
        }
    }
}

pub struct MessageLayout {
    /// The table's columns. In a changelog, the columns that describe each change follow them.
    pub fields: Fields,
    /// The key's format, and the positions of its columns in the table.
    pub key: Option<(Format, Vec<usize>)>,
    /// The value's format, and the positions of its columns in the table.
    pub value: (Format, Vec<usize>),
    pub metadata_columns: Vec<(usize, MetadataKey)>,
    pub is_changelog: bool,
}

impl MessageLayout {
    /// Returns the layout of the columns that a table declares, or of those that a sink writes.
    pub fn new(options: &Options, fields: Fields) -> Result<MessageLayout> {
        let position = |name: &str| find_field(&fields, name);
        let mut metadata_columns = vec![];
        for metadata in &options.roles.metadata {
            let Some(column) = position(&metadata.column) else { continue };
            let unknown = || Error::query(format!("Kafka has no metadata '{}'", metadata.key)).near(&metadata.key);
            let found = METADATA_KEYS.iter().find(|(_, name)| name.eq_ignore_ascii_case(&metadata.key));
            let (metadata_key, _) =
                found.ok_or_else(|| unknown().suggest(&metadata.key, METADATA_KEYS.map(|(_, name)| name)))?;
            if !cast::can_convert(&metadata_key.data_type(), fields[column].data_type()) {
                let message = format!("the metadata '{}' is {}", metadata.key, types::name(&metadata_key.data_type()));
                return Err(Error::query(message).near(&metadata.column));
            }
            metadata_columns.push((column, *metadata_key));
        }
        let is_changelog = super::Kafka.is_changelog(options);
        let is_upsert = super::is_upsert(options);
        if is_changelog && options.roles.key.is_empty() {
            return Err(Error::query("a changelog needs to know its key").hint("add PRIMARY KEY (column) NOT ENFORCED"));
        }
        let names = match options.get("key.fields") {
            _ if is_upsert => options.roles.key.iter().map(String::as_str).collect(),
            names => Vec::from_iter(names.iter().flat_map(|names| names.split(';'))),
        };
        let column = |name: &&str| {
            let column = position(name).filter(|column| metadata_columns.iter().all(|(other, _)| other != column));
            column.ok_or_else(|| Error::query(format!("the key's \"{name}\" is no stored column")).near(*name))
        };
        let keys = names.iter().map(column).collect::<Result<Vec<_>>>()?;
        let prefix = options.get("key.fields-prefix");
        let format = |part: &str, name: &str, columns: Vec<usize>| {
            let bare = |name: &'_ str| {
                prefix.filter(|_| part == "key").and_then(|prefix| name.strip_prefix(prefix)).unwrap_or(name).to_owned()
            };
            let field = |at: &usize| Field::new(bare(fields[*at].name()), fields[*at].data_type().clone(), true);
            let mut format = Format::new(options, part, name, columns.iter().map(field).collect())?;
            // The keys of a stored job must keep their bytes, or its later messages would not replace its earlier ones.
            let times = options.roles.millisecond_times.iter().filter(|_| !(options.is_legacy && part == "key"));
            let times = times.filter(|path| columns.iter().any(|column| *fields[*column].name() == path[0]));
            format.millisecond_times = times.map(|path| [&[bare(&path[0])], &path[1..]].concat()).collect();
            Ok::<_, Error>((format, columns))
        };
        let has_keys = options.choice("value.fields-include", &["ALL", "EXCEPT_KEY"])? != Some("EXCEPT_KEY");
        let is_value = |column: &usize| {
            metadata_columns.iter().all(|(other, _)| other != column) && (has_keys || !keys.contains(column))
        };
        let lacks = |option: &str| Error::query(format!("the table needs the option '{option}'")).near("connector");
        let value =
            message::name(options, "value")?.ok_or_else(|| lacks(if is_upsert { "value.format" } else { "format" }))?;
        let value = format("value", value, (0..fields.len()).filter(is_value).collect())?;
        let key = match message::name(options, "key")? {
            None if keys.is_empty() => None,
            None => return Err(lacks("key.format")),
            Some(_) if keys.is_empty() => return Err(lacks("key.fields")),
            Some(name) => Some(format("key", name, keys)?),
        };
        if key.as_ref().is_some_and(|(format, _)| format.is_debezium || value.0.is_debezium) {
            return Err(Error::unsupported("key.format with Debezium's events").hint("the key is read from the value"));
        }
        let changes = if is_changelog { change_fields(value.0.is_debezium) } else { vec![] };
        let fields = fields.iter().cloned().chain(changes.into_iter().map(Into::into)).collect();
        Ok(MessageLayout { fields, key, value, metadata_columns, is_changelog })
    }

    /// Fails if a message lacks a part that the table needs: a changelog needs the key, and any other table the value.
    pub fn check_parts(&self, key: Option<&[u8]>, value: Option<&[u8]>) -> Result<()> {
        match (self.is_changelog, key, value) {
            (true, None, _) => Err(Error::data("the message has no key")),
            (false, _, None) => {
                Err(Error::data("the message has no value").hint("for tombstones, use the connector upsert-kafka"))
            }
            _ => Ok(()),
        }
    }
}
