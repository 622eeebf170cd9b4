//! Decodes messages whose value or key is Avro. The values and the keys become columns separately, and are then joined.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};
use arrow::datatypes::FieldRef;
use tailrace_common::{ErrorKind, Result};
use tailrace_plan::keyed::REMOVES;
use tailrace_plan::source::{Decoded, ScanRequest};

use crate::formats::checked::CheckedColumn;
use crate::formats::infer::Hints;
use crate::formats::message::Format;
use crate::formats::message::avro::{self, AvroColumn};
use crate::formats::message::json::{match_members, members};
use crate::kafka::batch::MessageBatch;
use crate::kafka::layout::MessageLayout;
use crate::kafka::rows::{MessageRows, RowGroup};

pub struct AvroDecoder {
    layout: Arc<MessageLayout>,
    /// The requested columns.
    fields: Vec<FieldRef>,
    value: PartDecoder,
    key: PartDecoder,
    keeps_texts: bool,
}

/// Decodes the keys or the values. It has an entry for each requested column, which is present if the part holds the
/// column, and has its position among the fields of the part's format.
struct PartDecoder(Vec<Option<(usize, AvroColumn)>>);

impl AvroDecoder {
    pub fn new(layout: &Arc<MessageLayout>, hints: &Hints, request: &ScanRequest, keeps_texts: bool) -> AvroDecoder {
        let part = |held: &[usize]| {
            let column = |column: &usize| {
                let position = held.iter().position(|held| held == column)?;
                Some((position, AvroColumn::new(&layout.fields[*column], false, hints, request)))
            };
            PartDecoder(request.columns.iter().map(column).collect())
        };
        AvroDecoder {
            layout: layout.clone(),
            fields: request.columns.iter().map(|column| layout.fields[*column].clone()).collect(),
            value: part(&layout.value.1),
            key: part(layout.key.as_ref().map_or(&[], |(_, columns)| columns)),
            keeps_texts,
        }
    }

    /// Decodes a batch. The `line` of each row is the number of its message.
    pub fn decode(&self, batch: &MessageBatch) -> Result<Decoded> {
        let mut rows = MessageRows::new(batch.len(), self.keeps_texts);
        let (mut values, mut keys, mut tombstones) = (vec![], vec![], vec![]);
        for message in 0..batch.len() {
            let (key, value) = (batch.key(message), batch.value(message));
            if value.is_some_and(|value| self.layout.value.0.is_comment(value)) {
                continue;
            }
            match (self.layout.check_parts(key, value), value) {
                (Err(error), _) => _ = rows.errors.insert(message, error),
                (_, Some(value)) => values.push((message, value)),
                (_, None) => tombstones.push(message),
            }
            keys.extend(key.map(|key| (message, key)));
        }
        self.value.decode(&self.layout.value.0, &values, &self.fields, &mut rows)?;
        rows.groups.push(RowGroup::nulls(&self.fields, tombstones));
        let value_groups = std::mem::take(&mut rows.groups);
        if let Some((format, _)) = self.layout.key.as_ref().filter(|_| !keys.is_empty()) {
            self.key.decode(format, &keys, &self.fields, &mut rows)?;
        }
        let keys = rows.merge(&self.fields)?;
        rows.groups = value_groups;
        let mut merged = rows.merge(&self.fields)?;
        for (position, field) in self.fields.iter().enumerate() {
            if self.layout.is_changelog && field.name() == REMOVES {
                let removes = merged.messages.iter().map(|message| Some(batch.value(*message).is_none()));
                merged.columns[position] = (Arc::new(BooleanArray::from_iter(removes)) as ArrayRef).into();
            } else if self.key.0[position].is_some() {
                merged.columns[position] = prefer_keys(&merged, &keys, position)?;
            }
        }
        rows.finish(merged, &self.fields, batch)
    }
}

/// Returns a column of `values`, in which the rows whose message has that column in its key have the key's value.
fn prefer_keys(values: &RowGroup, keys: &RowGroup, position: usize) -> Result<CheckedColumn> {
    let column = &keys.columns[position];
    let mut key_rows = keys.messages.iter().enumerate().peekable();
    let pick = |(row, message): (usize, &usize)| match key_rows.next_if(|(_, next)| *next == message) {
        Some((key_row, _)) if column.values.is_valid(key_row) || column.errors.contains_key(&key_row) => (1, key_row),
        _ => (0, row),
    };
    let picks = Vec::from_iter(values.messages.iter().enumerate().map(pick));
    CheckedColumn::interleave(&[&values.columns[position], column], &picks)
}

impl PartDecoder {
    /// Adds a row for each of some numbered keys or values. It is NULL in those of `fields` that the part lacks.
    fn decode(
        &self,
        format: &Format,
        parts: &[(usize, &[u8])],
        fields: &[FieldRef],
        rows: &mut MessageRows,
    ) -> Result<()> {
        let Some(registry) = format.avro() else { return self.decode_as_json(format, parts, fields, rows) };
        let mut errors = std::mem::take(&mut rows.errors);
        avro::decode(registry, parts.iter().copied(), &mut errors, |records, messages| {
            for (row, message) in messages.iter().enumerate() {
                rows.add_text(*message, |out| records.write_json(row, out));
            }
            let matched = records.match_fields(&format.fields);
            let read = |position: usize, column: &AvroColumn| column.read(&matched[position], messages.len());
            rows.groups.push(self.group(fields, messages.into(), read)?);
            Ok(())
        })?;
        rows.errors = errors;
        Ok(())
    }

    /// Does the same for a part in another format, beside one in Avro.
    fn decode_as_json(
        &self,
        format: &Format,
        parts: &[(usize, &[u8])],
        fields: &[FieldRef],
        rows: &mut MessageRows,
    ) -> Result<()> {
        let mut buffers = vec![vec![]; parts.len()];
        let mut messages = vec![];
        let mut objects = vec![];
        for ((message, part), json) in parts.iter().zip(&mut buffers) {
            match format.to_json(part, json).and_then(|()| members(json)) {
                Ok(members) => {
                    rows.add_text(*message, |out| format.to_json(part, out));
                    messages.push(*message);
                    objects.push((match_members(&format.fields, &members), members));
                }
                Err(error) if error.kind() == ErrorKind::Data => _ = rows.errors.entry(*message).or_insert(error),
                Err(error) => return Err(error),
            }
        }
        let read = |position: usize, column: &AvroColumn| {
            column.json.read(objects.len(), |row, out| {
                let (matches, members) = &objects[row];
                out.extend(matches[position].clone()?.map_or("null", |at| members[at].1.get()).as_bytes());
                Ok(())
            })
        };
        rows.groups.push(self.group(fields, messages, read)?);
        Ok(())
    }

    fn group(
        &self,
        fields: &[FieldRef],
        messages: Vec<usize>,
        read: impl Fn(usize, &AvroColumn) -> Result<CheckedColumn>,
    ) -> Result<RowGroup> {
        let columns = self.0.iter().zip(fields).map(|(held, field)| match held {
            Some((position, column)) => read(*position, column),
            None => Ok(CheckedColumn::nulls(field.data_type(), messages.len())),
        });
        Ok(RowGroup { columns: columns.collect::<Result<_>>()?, messages })
    }
}
