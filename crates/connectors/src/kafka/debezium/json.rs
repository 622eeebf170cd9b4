//! Turns Debezium's events in JSON into the lines of a changelog.

use std::sync::Arc;

use tailrace_common::{Error, ErrorKind, Result};
use tailrace_plan::keyed::{REMOVES, UNCHANGED};
use tailrace_plan::source::Notify;

use super::event::{Change, KEYLESS_TOMBSTONE, Operation, is_placeholder, keyless_delete};
use crate::formats::message::connect::{Converter, Encoding};
use crate::formats::message::json::{Members, match_members, member, members, write_object};
use crate::kafka::batch::MessageBatch;
use crate::kafka::layout::MessageLayout;

/// The JSON of each column of a key.
pub type Key = Vec<Vec<u8>>;

/// What was derived from the previous message, which mostly holds for the next one too.
#[derive(Default)]
pub struct Recent {
    /// The text of the latest `schema`, and the encoding that it describes.
    schema: (String, Arc<Encoding>),
    /// The names of the latest row's members, and the position of each column's member.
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
    /// Returns the JSON of a column, and how it is encoded.
    fn get(&self, column: usize) -> Result<Option<(&'a str, &'a Encoding)>> {
        let found = self.positions[column].clone()?.map(|at| &self.members[at]);
        Ok(found.map(|(name, value)| (value.get(), self.encoding.of(name))))
    }
}

/// Reads a table's events.
pub struct JsonEvents {
    layout: Arc<MessageLayout>,
    /// The positions, among the fields of the format, of the columns that are read and of the key's columns.
    wanted: Vec<usize>,
    key: Vec<usize>,
    converter: Converter,
    notify: Notify,
}

impl JsonEvents {
    /// `wanted` has positions in the table, and `key` positions among the fields of the format.
    pub fn new(layout: &Arc<MessageLayout>, wanted: &[usize], key: Vec<usize>, notify: &Notify) -> JsonEvents {
        let wanted = (0..layout.value.1.len()).filter(|column| wanted.contains(&layout.value.1[*column])).collect();
        JsonEvents {
            layout: layout.clone(),
            wanted,
            key,
            converter: Converter::new(notify.clone()),
            notify: notify.clone(),
        }
    }

    /// Returns the changes that the good messages of a batch make, in order.
    pub fn read_all(&self, batch: &MessageBatch) -> Result<Vec<Change<Key, Vec<u8>>>> {
        let mut recent = Recent::default();
        let mut changes = vec![];
        for message in 0..batch.len() {
            match self.read(batch.key(message), batch.value(message), &mut recent) {
                Err(error) if error.kind() == ErrorKind::Data => {}
                read => changes.extend(read?),
            }
        }
        Ok(changes)
    }

    /// Returns the changes that a message makes, in order. An upsert comes with its line of the changelog.
    pub fn read(
        &self,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        recent: &mut Recent,
    ) -> Result<Vec<Change<Key, Vec<u8>>>> {
        let Some((event, encoding)) = value.map(|value| self.open(value, recent)).transpose()?.flatten() else {
            let removed = key.map(|key| self.tombstone(key)).transpose()?.flatten();
            return Ok(removed.map(Change::Remove).into_iter().collect());
        };
        let mut image = |name| {
            member(&event, name)
                .map(|json| Ok::<_, Error>(self.image(members(json.as_bytes())?, encoding.of(name), recent)))
        };
        let (before, after) = (image("before").transpose()?, image("after").transpose()?);
        let op = member(&event, "op").map(|op| op.trim_matches('"'));
        match (Operation::parse(op, before.is_some(), after.is_some())?, before, after) {
            (op @ (Operation::Snapshot | Operation::Create | Operation::Update), before, Some(after)) => {
                let before = before.filter(|_| op == Operation::Update);
                let key = self.key(&after)?;
                let old_key = before.as_ref().map(|before| self.key(before)).transpose()?.filter(|old| *old != key);
                let line = self.line(&after, before.as_ref(), op, old_key.is_some())?;
                Ok(old_key.map(Change::Remove).into_iter().chain([Change::Upsert(key, line)]).collect())
            }
            (Operation::Delete, Some(before), _) => match self.key(&before)? {
                key if key.iter().all(|value| value == b"null") => Err(keyless_delete()),
                key => Ok(vec![Change::Remove(key)]),
            },
            (Operation::Truncate, ..) => Ok(vec![Change::Truncate]),
            _ => Ok(vec![]),
        }
    }

    /// Takes the `schema` and `payload` wrapping off a key or a value. Returns its members and their encoding, or
    /// `None` if the payload is null.
    fn open<'a>(&self, message: &'a [u8], recent: &mut Recent) -> Result<Option<(Members<'a>, Arc<Encoding>)>> {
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
            recent.positions = match_members(&self.layout.value.0.fields, &members).into();
        }
        Image { members, positions: recent.positions.clone(), encoding }
    }

    /// Returns the key that a tombstone removes, or else warns that it has none. A tombstone follows a delete event,
    /// and is all that is left of it once the topic has been compacted.
    pub fn tombstone(&self, message_key: &[u8]) -> Result<Option<Key>> {
        let mut recent = Recent::default();
        let key = self.open(message_key, &mut recent).and_then(|opened| {
            let Some((members, encoding)) = opened else { return Ok(None) };
            let image = self.image(members, &encoding, &mut recent);
            let is_whole = self.key.iter().all(|column| matches!(image.get(*column), Ok(Some(_))));
            is_whole.then(|| self.key(&image)).transpose()
        });
        match key {
            Ok(Some(key)) => return Ok(Some(key)),
            Err(error) if error.kind() != ErrorKind::Data => return Err(error),
            _ => (self.notify)(KEYLESS_TOMBSTONE.into()),
        }
        Ok(None)
    }

    fn key(&self, image: &Image) -> Result<Key> {
        let value = |column: &usize| {
            let (json, encoding) = image.get(*column)?.unwrap_or(("null", &Encoding::Plain));
            let mut value = vec![];
            self.converter.convert(json, encoding, &self.layout.value.0.fields[*column], &mut value).map(|()| value)
        };
        self.key.iter().map(value).collect()
    }

    /// Returns the line of the row that an event upserts.
    fn line(&self, after: &Image, before: Option<&Image>, op: Operation, has_new_key: bool) -> Result<Vec<u8>> {
        let fields = &self.layout.value.0.fields;
        let mut unchanged = vec![];
        let mut values = vec![];
        for (column, field) in fields.iter().enumerate() {
            let is_wanted = self.wanted.contains(&column);
            // A column that is not read is only copied, for `rejects`.
            let Some((mut json, encoding)) =
                after.get(column).or_else(|error| if is_wanted { Err(error) } else { Ok(None) })?
            else {
                continue;
            };
            if is_wanted && op != Operation::Snapshot && is_placeholder(json) {
                let earlier = before.map(|before| before.get(column)).transpose()?.flatten().map(|(json, _)| json);
                json = match earlier.filter(|json| *json != "null" && !is_placeholder(json)) {
                    Some(earlier) => earlier,
                    None => {
                        op.check_keeps_value(has_new_key, field.name())?;
                        unchanged.push(self.layout.value.1[column]);
                        // Nothing takes this value, but a column that is NOT NULL checks it.
                        if json.starts_with('[') { "[]" } else { "\"\"" }
                    }
                };
            }
            values.push((field.name().as_str(), (json, is_wanted.then_some((encoding, field)))));
        }
        let unchanged = format!("{unchanged:?}");
        let mut line = vec![];
        values.extend([(REMOVES, ("false", None)), (UNCHANGED, (&unchanged, None))]);
        write_object(values, &mut line, |(json, conversion), out| match conversion {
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
            self.wanted.iter().map(|column| (self.layout.value.0.fields[*column].name().as_str(), value(column)));
        write_object(values.chain([(REMOVES, &b"true"[..]), (UNCHANGED, b"[]")]), out, |json, out| {
            out.extend(json);
            Ok(())
        })
    }
}
