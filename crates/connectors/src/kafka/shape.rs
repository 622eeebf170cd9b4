//! Which of a table's columns are in a message's key, which in its value, and which are said of it.

use arrow::datatypes::{DataType, Field, Fields};
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result, types};
use tailrace_expr::functions::cast;
use tailrace_plan::keyed::change_fields;

use crate::api::{Connector, Options, find_field};
use crate::formats::message::{self, Format};

/// What a `METADATA` column holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fact {
    Topic,
    Partition,
    Offset,
    Timestamp,
    TimestampType,
    Headers,
}

const FACTS: [(Fact, &str); 6] = [
    (Fact::Topic, "topic"),
    (Fact::Partition, "partition"),
    (Fact::Offset, "offset"),
    (Fact::Timestamp, "timestamp"),
    (Fact::TimestampType, "timestamp-type"),
    (Fact::Headers, "headers"),
];

pub fn header_fields() -> Fields {
    vec![Field::new("key", DataType::Utf8, true), Field::new("value", DataType::Binary, true)].into()
}

impl Fact {
    pub fn data_type(self) -> DataType {
        match self {
            Fact::Topic | Fact::TimestampType => DataType::Utf8,
            Fact::Partition => DataType::Int32,
            Fact::Offset => DataType::Int64,
            Fact::Timestamp => types::timestamptz(Zone::UTC),
            Fact::Headers => types::array_of(DataType::Struct(header_fields())),
        }
    }
}

pub struct Shape {
    pub fields: Fields,
    /// Each part's format, and the columns that it has.
    pub key: Option<(Format, Vec<usize>)>,
    pub value: (Format, Vec<usize>),
    pub facts: Vec<(usize, Fact)>,
    pub is_changelog: bool,
}

impl Shape {
    /// For the columns that a table declares, or those of them that are written.
    pub fn new(options: &Options, fields: Fields) -> Result<Shape> {
        let position = |name: &str| find_field(&fields, name);
        let mut facts = vec![];
        for (column, own) in options.roles.metadata.iter().filter_map(|own| Some((position(&own.column)?, own))) {
            let unknown = || Error::query(format!("Kafka has no metadata '{}'", own.key)).near(&own.key);
            let found = FACTS.iter().find(|(_, name)| name.eq_ignore_ascii_case(&own.key));
            let (fact, _) = found.ok_or_else(|| unknown().suggest(&own.key, FACTS.map(|(_, name)| name)))?;
            if !cast::can_convert(&fact.data_type(), fields[column].data_type()) {
                let message = format!("the metadata '{}' is {}", own.key, types::name(&fact.data_type()));
                return Err(Error::query(message).near(&own.column));
            }
            facts.push((column, *fact));
        }
        let (is_changelog, is_upsert) = (super::Kafka.is_changelog(options), super::is_upsert(options));
        if is_changelog && options.roles.key.is_empty() {
            return Err(Error::query("a changelog needs to know its key").hint("add PRIMARY KEY (column) NOT ENFORCED"));
        }
        let names = match options.get("key.fields") {
            _ if is_upsert => options.roles.key.iter().map(String::as_str).collect(),
            names => Vec::from_iter(names.iter().flat_map(|names| names.split(';'))),
        };
        let column = |name: &&str| {
            let column = position(name).filter(|column| facts.iter().all(|(own, _)| own != column));
            column.ok_or_else(|| Error::query(format!("the key's \"{name}\" is no stored column")).near(*name))
        };
        let (keys, prefix) = (names.iter().map(column).collect::<Result<Vec<_>>>()?, options.get("key.fields-prefix"));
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
        let is_value =
            |column: &usize| facts.iter().all(|(own, _)| own != column) && (has_keys || !keys.contains(column));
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
        Ok(Shape { fields, key, value, facts, is_changelog })
    }
}
