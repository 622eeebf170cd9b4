//! Debezium's change events, as the rows of a changelog.

use std::sync::{Arc, LazyLock};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;
use tailrace_common::{Error, ErrorKind, Result};
use tailrace_plan::keyed::{REMOVES, UNCHANGED};
use tailrace_plan::source::Notify;

use super::shape::Shape;
use crate::formats::message::connect::{Converter, Encoding};
use crate::formats::message::{Members, match_members, member, members, object};

/// What Debezium writes for a large value that an update has not changed, since PostgreSQL's log then lacks it (TOAST).
const PLACEHOLDER: &str = "__debezium_unavailable_value";

/// The placeholder as JSON with no spaces, for each type of column that has one.
static PLACEHOLDERS: LazyLock<Vec<String>> = LazyLock::new(|| {
    const AS_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";
    let (hex, map) =
        (String::from_iter(PLACEHOLDER.bytes().map(|byte| format!("{byte:02x}"))), json!({ PLACEHOLDER: PLACEHOLDER }));
    let texts = [PLACEHOLDER.into(), STANDARD.encode(PLACEHOLDER), format!("\\x{hex}"), hex];
    let others = [json!([AS_UUID]), json!(PLACEHOLDER.as_bytes()), json!(map.to_string()), map];
    texts.iter().flat_map(|text| [json!(text), json!([text])]).chain(others).map(|form| form.to_string()).collect()
});

fn is_placeholder(json: &str) -> bool {
    let is_form = |form: &String| {
        form.bytes().eq(json.bytes().filter(|byte| json.starts_with('"') || !byte.is_ascii_whitespace()))
    };
    json.len() > PLACEHOLDER.len() && PLACEHOLDERS.iter().any(is_form)
}

/// What an event does to its table.
pub enum Change {
    /// A key goes. It has the JSON of each of its columns.
    Remove(Key),
    /// A key gets a row, which is a line of the changelog.
    Upsert(Key, Vec<u8>),
    Truncate,
}

pub type Key = Vec<Vec<u8>>;

/// What was worked out for the last message, and mostly holds for the next.
#[derive(Default)]
pub struct Recent {
    /// The text of a `schema`, and what it says.
    schema: (String, Arc<Encoding>),
    /// The names of a row's members, and for each column the position of its own.
    names: Vec<String>,
    positions: Arc<[Result<Option<usize>>]>,
}

/// A row before or after a change.
struct Image<'a> {
    members: Members<'a>,
    positions: Arc<[Result<Option<usize>>]>,
    encoding: &'a Encoding,
}

impl<'a> Image<'a> {
    /// The JSON of a column, and how it is encoded.
    fn get(&self, column: usize) -> Result<Option<(&'a str, &'a Encoding)>> {
        let found = self.positions[column].clone()?.map(|at| &self.members[at]);
        Ok(found.map(|(name, value)| (value.get(), self.encoding.of(name))))
    }
}

/// Reads the messages of a table.
pub struct Events {
    shape: Arc<Shape>,
    /// The columns that are read, and those of the key. All are counted among those of the message's value.
    wanted: Vec<usize>,
    key: Vec<usize>,
    converter: Converter,
    notify: Notify,
}

impl Events {
    /// `wanted` are some of the table's columns, and `key` is among those of the value.
    pub fn new(shape: &Arc<Shape>, wanted: &[usize], key: Vec<usize>, notify: &Notify) -> Events {
        let wanted = (0..shape.value.1.len()).filter(|column| wanted.contains(&shape.value.1[*column])).collect();
        Events { shape: shape.clone(), wanted, key, converter: Converter::new(notify.clone()), notify: notify.clone() }
    }

    /// The changes that a message makes, in order.
    pub fn read(&self, key: Option<&[u8]>, value: Option<&[u8]>, recent: &mut Recent) -> Result<Vec<Change>> {
        let mut json = vec![];
        let Some((event, encoding)) = value.map(|value| self.open(value, &mut json, recent)).transpose()?.flatten()
        else {
            return key.map_or(Ok(vec![]), |key| self.tombstone(key));
        };
        let mut image = |name| {
            member(&event, name)
                .map(|json| Ok::<_, Error>(self.image(members(json.as_bytes())?, encoding.of(name), recent)))
        };
        let (before, after) = (image("before").transpose()?, image("after").transpose()?);
        let op = member(&event, "op");
        match (op.map(|op| op.trim_matches('"')), before, after) {
            (Some(op @ ("c" | "r" | "u")), before, Some(after)) => {
                let (before, key) = (before.filter(|_| op == "u"), self.key(&after)?);
                let moved = before.as_ref().map(|before| self.key(before)).transpose()?.filter(|old| *old != key);
                let line = self.line(&after, before.as_ref(), op, moved.is_some())?;
                Ok(moved.map(Change::Remove).into_iter().chain([Change::Upsert(key, line)]).collect())
            }
            (Some("d"), Some(before), _) => match self.key(&before)? {
                key if key.iter().all(|value| value == b"null") => {
                    Err(Error::data("the delete event lacks the row's key")
                        .hint("declare the source's PRIMARY KEY, or give its table REPLICA IDENTITY FULL"))
                }
                key => Ok(vec![Change::Remove(key)]),
            },
            (Some("t"), ..) => Ok(vec![Change::Truncate]),
            // That is a message that an application has put in the database's log, and no row.
            (Some("m"), ..) => Ok(vec![]),
            _ => Err(Error::data(format!("an event whose op is {} cannot be applied", op.unwrap_or("missing")))),
        }
    }

    /// The members of a key or a value without its `schema` and `payload` wrapping, and its encoding, unless it is null.
    fn open<'a>(
        &self,
        message: &'a [u8],
        buffer: &'a mut Vec<u8>,
        recent: &mut Recent,
    ) -> Result<Option<(Members<'a>, Arc<Encoding>)>> {
        // Keys and values have converters of their own, so a key may be JSON beside a value in Avro.
        let format = &self.shape.value.0;
        if !format.is_json() && !message.starts_with(b"{") {
            format.to_json(message, buffer)?;
            return Ok(Some((members(buffer)?, format.encoding(message)?.unwrap_or_default())));
        }
        let wrapping = members(message)?;
        if !wrapping.iter().any(|(name, _)| name == "payload") || member(&wrapping, "op").is_some() {
            return Ok(Some((wrapping, Arc::default())));
        }
        let schema = member(&wrapping, "schema").unwrap_or("null");
        if recent.schema.0 != schema {
            let parsed =
                serde_json::from_str(schema).map_err(|error| Error::data(format!("broken schema: {error}")))?;
            recent.schema = (schema.into(), Encoding::of_json(&parsed).into());
        }
        member(&wrapping, "payload").map(|json| Ok((members(json.as_bytes())?, recent.schema.1.clone()))).transpose()
    }

    fn image<'a>(&self, members: Members<'a>, encoding: &'a Encoding, recent: &mut Recent) -> Image<'a> {
        let names = || members.iter().map(|(name, _)| &**name);
        if recent.positions.is_empty() || !names().eq(recent.names.iter().map(String::as_str)) {
            recent.names = names().map(String::from).collect();
            recent.positions = match_members(&self.shape.value.0.fields, &members).into();
        }
        Image { members, positions: recent.positions.clone(), encoding }
    }

    /// A tombstone follows a delete event, and is all that is left of it once the topic has been compacted.
    fn tombstone(&self, message: &[u8]) -> Result<Vec<Change>> {
        let (mut json, mut recent) = (vec![], Recent::default());
        let key = self.open(message, &mut json, &mut recent).and_then(|opened| {
            let Some((members, encoding)) = opened else { return Ok(None) };
            let image = self.image(members, &encoding, &mut recent);
            let is_whole = self.key.iter().all(|column| matches!(image.get(*column), Ok(Some(_))));
            is_whole.then(|| self.key(&image)).transpose()
        });
        match key {
            Ok(Some(key)) => return Ok(vec![Change::Remove(key)]),
            Err(error) if error.kind() != ErrorKind::Data => return Err(error),
            _ => (self.notify)("the keys of tombstones lack the PRIMARY KEY, so only delete events remove rows".into()),
        }
        Ok(vec![])
    }

    fn key(&self, image: &Image) -> Result<Key> {
        let value = |column: &usize| {
            let ((json, encoding), mut value) = (image.get(*column)?.unwrap_or(("null", &Encoding::Plain)), vec![]);
            self.converter.convert(json, encoding, &self.shape.value.0.fields[*column], &mut value).map(|()| value)
        };
        self.key.iter().map(value).collect()
    }

    /// The line of the row that an event leaves. `has_moved` says that its key is another than it was before.
    fn line(&self, after: &Image, before: Option<&Image>, op: &str, has_moved: bool) -> Result<Vec<u8>> {
        let (fields, mut unchanged, mut values) = (&self.shape.value.0.fields, vec![], vec![]);
        for (column, field) in fields.iter().enumerate() {
            let is_wanted = self.wanted.contains(&column);
            // A column that is not read only goes along, for `rejects`.
            let Some((mut json, encoding)) =
                after.get(column).or_else(|error| if is_wanted { Err(error) } else { Ok(None) })?
            else {
                continue;
            };
            if is_wanted && op != "r" && is_placeholder(json) {
                let earlier = before.map(|before| before.get(column)).transpose()?.flatten().map(|(json, _)| json);
                json = match earlier.filter(|json| *json != "null" && !is_placeholder(json)) {
                    Some(earlier) => earlier,
                    None if op == "u" && !has_moved => {
                        unchanged.push(self.shape.value.1[column]);
                        // Nothing takes this value, but a column that is NOT NULL checks it.
                        if json.starts_with('[') { "[]" } else { "\"\"" }
                    }
                    None => {
                        let problem =
                            format!("the row's key has changed, and the event lacks its \"{}\"", field.name());
                        return Err(Error::data(problem).hint("give the source's table REPLICA IDENTITY FULL"));
                    }
                };
            }
            values.push((field.name().as_str(), (json, is_wanted.then_some((encoding, field)))));
        }
        let (unchanged, mut line) = (format!("{unchanged:?}"), vec![]);
        values.extend([(REMOVES, ("false", None)), (UNCHANGED, (&unchanged, None))]);
        object(values, &mut line, |(json, conversion), out| match conversion {
            Some((encoding, field)) => self.converter.convert(json, encoding, field, out),
            None => {
                out.extend(json.as_bytes());
                Ok(())
            }
        })?;
        Ok(line)
    }

    /// Appends the line that removes a key.
    pub fn write_removal(&self, key: &Key, out: &mut Vec<u8>) -> Result<()> {
        let value = |column: &usize| self.key.iter().position(|at| at == column).map_or(&b"null"[..], |at| &key[at]);
        let values =
            self.wanted.iter().map(|column| (self.shape.value.0.fields[*column].name().as_str(), value(column)));
        object(values.chain([(REMOVES, &b"true"[..]), (UNCHANGED, b"[]")]), out, |json, out| {
            out.extend(json);
            Ok(())
        })
    }
}
