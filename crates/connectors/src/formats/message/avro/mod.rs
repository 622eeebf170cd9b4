//! Reads and writes Avro messages with `arrow-avro`.
//!
//! Messages are validated one by one, and grouped by their schema. The library decodes each group into [`Values`] that
//! have the schema's own structure, and an [`AvroColumn`] then converts a field of those to a column's declared type.

mod convert;
mod schema;
mod validate;
mod values;
mod write;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use arrow::array::StructArray;
use arrow_avro::reader::{Decoder, DecoderMode, ReaderBuilder};
use arrow_avro::schema::{Fingerprint, FingerprintAlgorithm, SchemaStore};
use tailrace_common::{Error, ErrorKind, Result};

pub use self::convert::AvroColumn;
use self::schema::{AvroType, Kind};
use self::validate::{Invalid, read_index, validate};
pub use self::values::Values;
pub use self::write::encoder;
use super::registry::{MessageSchema, RegisteredSchema, Registry};

/// A recursive record may be nested in itself fewer times than this.
const MAX_LEVELS: usize = 32;
/// The Arrow values that are decoded at once. Short messages of a wide schema take far more room as columns.
const BATCH_VALUES: usize = 4 << 20;

/// A schema from the registry.
pub struct AvroSchema {
    /// The JSON of the schemas that this one refers to, and then its own.
    sources: Vec<serde_json::Value>,
    /// The schema with its recursive records unrolled 0, 1, 2 and more times, as far as messages have needed that.
    unrolled: [OnceLock<Result<Unrolled>>; MAX_LEVELS],
}

/// The types that the messages of a schema may have.
struct Unrolled {
    /// If the schema is a union, as in a topic with several kinds of event, each message starts with its branch.
    is_union: bool,
    /// Each branch, with its schema for the library if it is a record.
    branches: Vec<(AvroType, Option<SchemaStore>)>,
}

impl Unrolled {
    fn new(sources: &[serde_json::Value], levels: usize) -> Result<Unrolled> {
        let root = schema::unroll(sources, levels)?;
        let is_union = root.null_branch.is_some() || matches!(root.kind, Kind::Union(_));
        let types = match (root.null_branch, root) {
            (_, AvroType { kind: Kind::Union(branches), .. }) => branches,
            (Some(position), root) => {
                let mut branches = vec![AvroType { null_branch: None, ..root }];
                branches.insert(position as usize, schema::unroll(&["null".into()], 0)?);
                branches
            }
            (None, root) => vec![root],
        };
        let branch = |ty: AvroType| {
            let Kind::Record(_) = ty.kind else { return Ok((ty, None)) };
            let mut store = SchemaStore::new_with_type(FingerprintAlgorithm::Id);
            store
                .set(Fingerprint::Id(0), arrow_avro::schema::AvroSchema::new(ty.library_schema(&mut 0).to_string()))?;
            library_decoder(&store, 1)?;
            Ok((ty, Some(store)))
        };
        Ok(Unrolled { is_union, branches: types.into_iter().map(branch).collect::<Result<_>>()? })
    }
}

fn library_decoder(store: &SchemaStore, rows: usize) -> Result<Decoder> {
    let builder = ReaderBuilder::new().with_writer_schema_store(store.clone()).with_batch_size(rows);
    Ok(builder.with_decoder_mode(DecoderMode::UnframedDatum).build_decoder()?)
}

impl MessageSchema for AvroSchema {
    const KIND: &str = "AVRO";

    fn new(schema: RegisteredSchema) -> Result<AvroSchema> {
        let texts = schema.references.iter().map(|(_, text)| text).chain([&schema.text]);
        let sources = texts.map(|text| serde_json::from_str(text)).collect::<Result<_, _>>();
        let sources = sources.map_err(|error| Error::data(format!("broken JSON: {error}")))?;
        let schema = AvroSchema { sources, unrolled: Default::default() };
        schema.unrolled(0)?;
        Ok(schema)
    }
}

/// A message that has passed validation.
struct ValidMessage<'a> {
    /// How far its schema must be unrolled, and which of the schema's branches it has.
    variant: (usize, usize),
    record: &'a [u8],
    /// The number of Arrow values that it will take.
    values: usize,
}

impl AvroSchema {
    fn unrolled(&self, levels: usize) -> Result<&Unrolled> {
        self.unrolled[levels].get_or_init(|| Unrolled::new(&self.sources, levels)).as_ref().map_err(Clone::clone)
    }

    fn validate<'a>(&self, body: &'a [u8]) -> Result<ValidMessage<'a>> {
        for (levels, unrolled) in (0..MAX_LEVELS).map_while(|levels| self.unrolled(levels).ok()).enumerate() {
            let mut record = body;
            let branch = if unrolled.is_union { read_index(&mut record, unrolled.branches.len()) } else { Ok(0) };
            let validated = branch.and_then(|branch| match &unrolled.branches[branch] {
                (ty, Some(_)) => Ok(ValidMessage { variant: (levels, branch), record, values: validate(record, ty)? }),
                (_, None) => Err(Invalid::Broken("the message is not a record")),
            });
            match validated {
                Ok(message) => return Ok(message),
                Err(Invalid::Broken(cause)) => return Err(Error::data(format!("broken Avro: {cause}"))),
                Err(Invalid::TooDeep) => {}
            }
        }
        Err(Error::data("an Avro record is nested in itself too deeply"))
    }
}

/// The messages that have one schema and one variant of it.
struct Group<'a> {
    schema: Arc<AvroSchema>,
    variant: (usize, usize),
    numbers: Vec<usize>,
    records: Vec<&'a [u8]>,
    values: usize,
}

impl Group<'_> {
    fn decode(&self, visit: &mut impl FnMut(Values, &[usize]) -> Result<()>) -> Result<()> {
        let (levels, branch) = self.variant;
        let (ty, Some(store)) = &self.schema.unrolled(levels)?.branches[branch] else { return Ok(()) };
        let mut decoder = library_decoder(store, self.records.len())?;
        for record in &self.records {
            decoder.decode(record).map_err(Error::internal)?;
        }
        let Some(batch) = decoder.flush().map_err(Error::internal)? else { return Ok(()) };
        visit(Values::new(Arc::new(StructArray::from(batch)), ty), &self.numbers)
    }
}

/// Decodes numbered messages, and calls `visit` with each batch of records and the numbers of their messages.
///
/// The numbers in a batch ascend, but the batches come in no order. A bad message gets an entry in `errors`.
pub fn decode<'a>(
    registry: &Registry<AvroSchema>,
    messages: impl Iterator<Item = (usize, &'a [u8])>,
    errors: &mut BTreeMap<usize, Error>,
    mut visit: impl FnMut(Values, &[usize]) -> Result<()>,
) -> Result<()> {
    let mut groups: BTreeMap<(&[u8], (usize, usize)), Group> = BTreeMap::new();
    // The next message mostly has the same schema, which saves a look-up under the registry's lock.
    let mut latest: Option<(&[u8], Arc<AvroSchema>)> = None;
    for (number, message) in messages {
        let opened = match &latest {
            Some(known @ (prefix, _)) if message.starts_with(prefix) => Ok(known),
            _ => registry
                .open(message)
                .map(|(schema, body)| &*latest.insert((&message[..message.len() - body.len()], schema))),
        };
        let validated =
            opened.and_then(|(prefix, schema)| Ok((*prefix, schema, schema.validate(&message[prefix.len()..])?)));
        let (prefix, schema, ValidMessage { variant, record, values }) = match validated {
            Err(error) if error.kind() == ErrorKind::Data => {
                errors.entry(number).or_insert(error);
                continue;
            }
            validated => validated?,
        };
        let new_group = || Group { schema: schema.clone(), variant, numbers: vec![], records: vec![], values: 0 };
        let group = groups.entry((prefix, variant)).or_insert_with(new_group);
        group.numbers.push(number);
        group.records.push(record);
        group.values += values;
        if group.values > BATCH_VALUES {
            group.decode(&mut visit)?;
            groups.remove(&(prefix, variant));
        }
    }
    groups.values().try_for_each(|group| group.decode(&mut visit))
}
