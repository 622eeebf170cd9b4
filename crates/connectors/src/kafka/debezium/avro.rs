//! Turns batches of Debezium's events in Avro into the rows of a changelog, a column at a time.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, BooleanArray, ListArray, make_array};
use arrow::datatypes::{FieldRef, Int32Type};
use arrow::row::{RowConverter, SortField};
use tailrace_common::{Error, ErrorKind, Result};
use tailrace_plan::keyed::change_fields;
use tailrace_plan::source::{Decoded, Notify, ScanRequest};

use super::event::{Change, KEYLESS_TOMBSTONE, Operation, PLACEHOLDER, is_placeholder, keyless_delete};
use super::json::JsonEvents;
use super::truncation::Truncations;
use crate::formats::checked::CheckedColumn;
use crate::formats::infer::Hints;
use crate::formats::message::avro::{self, AvroColumn, Values};
use crate::kafka::batch::MessageBatch;
use crate::kafka::layout::MessageLayout;
use crate::kafka::rows::{MessageRows, RowGroup};

pub struct AvroEvents {
    layout: Arc<MessageLayout>,
    /// The columns that are read, which include the key's, each with its position among the fields of the format.
    columns: Vec<(usize, AvroColumn)>,
    /// The columns of the rows: those that are read, whether a row removes its key, and the columns that it leaves
    /// unchanged.
    fields: Vec<FieldRef>,
    /// The positions in `fields` of the key's columns, and of the requested ones.
    key: Vec<usize>,
    requested: Vec<usize>,
    /// Keys and values have separate converters in Kafka Connect, so the key of a tombstone may be JSON.
    json_keys: JsonEvents,
    truncations: Truncations,
    keeps_texts: bool,
    notify: Notify,
}

/// The field of some records that matches each field of the format.
type Matched<'a> = Vec<Result<Option<Values<'a>>>>;

/// An event that upserts a row.
struct Upsert {
    /// The event's position in its batch of events.
    row: usize,
    op: Operation,
    has_before: bool,
    has_new_key: bool,
}

impl AvroEvents {
    /// `key` has the positions of the key's columns among the fields of the format.
    pub fn new(
        layout: &Arc<MessageLayout>,
        hints: &Hints,
        request: &ScanRequest,
        key: Vec<usize>,
        truncations: Truncations,
        keeps_texts: bool,
    ) -> AvroEvents {
        let (format, held) = &layout.value;
        let read =
            Vec::from_iter((0..held.len()).filter(|at| key.contains(at) || request.columns.contains(&held[*at])));
        let columns = read.iter().map(|at| (*at, AvroColumn::new(&format.fields[*at], true, hints, request)));
        let changes = layout.fields.len() - change_fields(true).len()..layout.fields.len();
        let in_table = Vec::from_iter(read.iter().map(|at| held[*at]).chain(changes));
        AvroEvents {
            layout: layout.clone(),
            columns: columns.collect(),
            fields: in_table.iter().map(|column| layout.fields[*column].clone()).collect(),
            key: key.iter().filter_map(|at| read.binary_search(at).ok()).collect(),
            requested: request.columns.iter().filter_map(|column| in_table.binary_search(column).ok()).collect(),
            json_keys: JsonEvents::new(layout, &[], key, &request.notify),
            truncations,
            keeps_texts,
            notify: request.notify.clone(),
        }
    }

    /// Decodes a batch. The `line` of each row is the number of its message.
    pub fn decode(&self, batch: &MessageBatch) -> Result<Decoded> {
        let mut rows = MessageRows::new(batch.len(), self.keeps_texts);
        for message in self.read(batch, &mut rows)? {
            match self.truncations.live_keys(batch, message, |batch| self.key_changes(batch)) {
                Ok(keys) => {
                    let converter = self.key_converter()?;
                    let parser = converter.parser();
                    let columns = converter.convert_rows(keys.iter().map(|key| parser.parse(key)))?;
                    rows.groups
                        .push(self.removals(columns.into_iter().map(Into::into).collect(), vec![message; keys.len()]));
                }
                Err(error) if error.kind() == ErrorKind::Data => _ = rows.errors.insert(message, error),
                Err(error) => return Err(error),
            }
        }
        let RowGroup { columns, messages } = rows.merge(&self.fields)?;
        let requested = columns.into_iter().zip(&self.fields).enumerate().filter(|(at, _)| self.requested.contains(at));
        let (columns, fields): (_, Vec<_>) = requested.map(|(_, (column, field))| (column, field.clone())).unzip();
        rows.finish(RowGroup { columns, messages }, &fields, batch)
    }

    /// Adds the rows of all events but truncations, and returns the numbers of the messages that are truncations.
    fn read(&self, batch: &MessageBatch, rows: &mut MessageRows) -> Result<Vec<usize>> {
        let registry = self.layout.value.0.avro().ok_or_else(|| Error::internal("the events are not Avro"))?;
        let mut truncations = vec![];
        let mut broken = BTreeMap::new();
        let values = (0..batch.len()).filter_map(|message| Some((message, batch.value(message)?)));
        avro::decode(registry, values, &mut broken, |events, messages| {
            self.read_events(&events, messages, rows, &mut truncations)
        })?;
        rows.errors.extend(broken);

        let tombstones = (0..batch.len()).filter(|message| batch.value(*message).is_none());
        let keys = tombstones.filter_map(|message| Some((message, batch.key(message)?)));
        let (json_keys, avro_keys): (Vec<_>, Vec<_>) = keys.partition(|(_, key)| key.starts_with(b"{"));
        let mut unreadable = BTreeMap::new();
        let mut lacks_key = false;
        avro::decode(registry, avro_keys.into_iter(), &mut unreadable, |keys, messages| {
            let matched = keys.match_fields(&self.layout.value.0.fields);
            if !self.key.iter().all(|at| matches!(matched[self.columns[*at].0], Ok(Some(_)))) {
                lacks_key = true;
                return Ok(());
            }
            for (row, message) in messages.iter().enumerate() {
                rows.add_text(*message, |out| keys.write_json(row, out));
            }
            rows.groups.push(self.removals(self.read_keys(&matched, messages.len())?, messages.into()));
            Ok(())
        })?;
        if lacks_key || !unreadable.is_empty() {
            (self.notify)(KEYLESS_TOMBSTONE.into());
        }
        rows.groups.push(self.read_json_tombstones(&json_keys)?);
        truncations.sort_unstable();
        Ok(truncations)
    }

    fn read_json_tombstones(&self, message_keys: &[(usize, &[u8])]) -> Result<RowGroup> {
        let mut messages = vec![];
        let mut keys = vec![];
        for (message, message_key) in message_keys {
            if let Some(key) = self.json_keys.tombstone(message_key)? {
                messages.push(*message);
                keys.push(key);
            }
        }
        let column = |(part, at): (usize, &usize)| {
            self.columns[*at].1.json.read(keys.len(), |row, out| {
                out.extend(&keys[row][part]);
                Ok(())
            })
        };
        Ok(self.removals(self.key.iter().enumerate().map(column).collect::<Result<_>>()?, messages))
    }

    /// Adds the rows of some events that have one schema.
    fn read_events(
        &self,
        events: &Values,
        messages: &[usize],
        rows: &mut MessageRows,
        truncations: &mut Vec<usize>,
    ) -> Result<()> {
        let ops = events.field("op");
        let [before, after] = ["before", "after"].map(|name| events.field(name).filter(Values::is_record));
        let mut upserts = vec![];
        let mut deletes = vec![];
        for (row, message) in messages.iter().enumerate() {
            let [before, after] = [&before, &after].map(|image| image.as_ref().filter(|image| !image.is_null(row)));
            match Operation::parse(ops.as_ref().and_then(|ops| ops.text(row)), before.is_some(), after.is_some()) {
                Ok(Operation::Delete) => deletes.push(row),
                Ok(Operation::Truncate) => truncations.push(*message),
                Ok(Operation::Message) => {}
                Ok(op) => upserts.push(Upsert {
                    row,
                    op,
                    has_before: before.is_some() && op == Operation::Update,
                    has_new_key: false,
                }),
                Err(error) => _ = rows.errors.insert(*message, error),
            }
            rows.add_text(*message, |out| after.or(before).unwrap_or(events).write_json(row, out));
        }
        let messages_of = |event_rows: &[usize]| Vec::from_iter(event_rows.iter().map(|row| messages[*row]));
        let keys_of = |image: &Values, event_rows: &[usize]| {
            self.read_keys(&self.match_rows(image, event_rows)?, event_rows.len())
        };
        if let Some(before) = &before {
            let keys = keys_of(before, &deletes)?;
            let is_null = |at: &usize| keys.iter().all(|key| key.values.is_null(*at) && !key.errors.contains_key(at));
            rows.errors.extend((0..deletes.len()).filter(is_null).map(|at| (messages[deletes[at]], keyless_delete())));
            rows.groups.push(self.removals(keys, messages_of(&deletes)));
        }
        let Some(after) = &after else { return Ok(()) };
        if let Some(before) = &before {
            // An update that changes a row's key first removes the old key.
            let updates = Vec::from_iter(upserts.iter_mut().filter(|upsert| upsert.has_before));
            let updated = Vec::from_iter(updates.iter().map(|update| update.row));
            let converter = self.key_converter()?;
            let old = converter.convert_columns(&arrays(&keys_of(before, &updated)?))?;
            let new = converter.convert_columns(&arrays(&keys_of(after, &updated)?))?;
            let mut moved = vec![];
            for (at, update) in updates.into_iter().enumerate() {
                update.has_new_key = old.row(at) != new.row(at);
                moved.extend(update.has_new_key.then_some(update.row));
            }
            rows.groups.push(self.removals(keys_of(before, &moved)?, messages_of(&moved)));
        }
        self.add_upserts(before.as_ref(), after, &upserts, messages, rows)
    }

    fn add_upserts(
        &self,
        before: Option<&Values>,
        after: &Values,
        upserts: &[Upsert],
        messages: &[usize],
        rows: &mut MessageRows,
    ) -> Result<()> {
        let upserted = Vec::from_iter(upserts.iter().map(|upsert| upsert.row));
        let new = self.match_rows(after, &upserted)?;
        let old = before.map(|before| self.match_rows(before, &upserted)).transpose()?;
        let mut unchanged = vec![vec![]; upserts.len()];
        let mut columns = vec![];
        for (position, column) in &self.columns {
            let lacks =
                |values: &Values, at: usize| upserts[at].op != Operation::Snapshot && has_placeholder(values, at);
            let new = match &new[*position] {
                Ok(Some(new)) if (0..upserts.len()).any(|at| lacks(new, at)) => new,
                matched => {
                    columns.push(column.read(matched, upserts.len())?);
                    continue;
                }
            };
            // A value that an event lacks comes from the row before the change, or else stays as it was.
            let old = old.as_ref().and_then(|old| old[*position].as_ref().ok()?.as_ref());
            let (mut from_new, mut from_old, mut picks) = (vec![], vec![], vec![]);
            for (at, upsert) in upserts.iter().enumerate() {
                if !lacks(new, at) {
                    picks.push((0, from_new.len()));
                    from_new.push(at);
                } else if upsert.has_before && old.is_some_and(|old| !old.is_null(at) && !has_placeholder(old, at)) {
                    picks.push((1, from_old.len()));
                    from_old.push(at);
                } else {
                    picks.push((2, 0));
                    unchanged[at].push(Some(self.layout.value.1[*position] as i32));
                    if let Err(error) = upsert.op.check_keeps_value(upsert.has_new_key, column.field.name()) {
                        rows.errors.insert(messages[upsert.row], error);
                    }
                }
            }
            // Nothing takes the value of an unchanged column, but one that is NOT NULL checks it.
            let empty = ArrayData::new_null(column.field.data_type(), 1).into_builder().nulls(None).build()?;
            let sources = [
                &column.convert(&new.take(&from_new)?)?,
                &column.convert(&old.unwrap_or(new).take(&from_old)?)?,
                &make_array(empty).into(),
            ];
            columns.push(CheckedColumn::interleave(&sources, &picks)?);
        }
        columns.extend(change_columns(false, unchanged));
        rows.groups.push(RowGroup { columns, messages: upserted.iter().map(|row| messages[*row]).collect() });
        Ok(())
    }

    fn match_rows<'a>(&self, image: &Values<'a>, rows: &[usize]) -> Result<Matched<'a>> {
        Ok(image.take(rows)?.match_fields(&self.layout.value.0.fields))
    }

    fn read_keys(&self, matched: &Matched, rows: usize) -> Result<Vec<CheckedColumn>> {
        self.key
            .iter()
            .map(|at| &self.columns[*at])
            .map(|(position, column)| column.read(&matched[*position], rows))
            .collect()
    }

    /// Returns the rows that remove some keys.
    fn removals(&self, keys: Vec<CheckedColumn>, messages: Vec<usize>) -> RowGroup {
        let mut group = RowGroup::nulls(&self.fields[..self.columns.len()], messages);
        for (at, key) in self.key.iter().zip(keys) {
            group.columns[*at] = key;
        }
        group.columns.extend(change_columns(true, vec![vec![]; group.messages.len()]));
        group
    }

    /// Returns a converter of keys to bytes that are equal if the keys are.
    fn key_converter(&self) -> Result<RowConverter> {
        Ok(RowConverter::new(self.key.iter().map(|at| SortField::new(self.fields[*at].data_type().clone())).collect())?)
    }

    /// Returns the changes that a batch makes to the set of keys, in order.
    fn key_changes(&self, batch: &MessageBatch) -> Result<Vec<Change<Vec<u8>>>> {
        let mut rows = MessageRows::default();
        let truncations = self.read(batch, &mut rows)?;
        let RowGroup { columns, messages } = rows.merge(&self.fields)?;
        let keys = self.key_converter()?.convert_columns(&arrays(self.key.iter().map(|at| &columns[*at])))?;
        let removes = arrow::array::as_boolean_array(&columns[self.columns.len()].values);
        let mut changes = Vec::from_iter(truncations.into_iter().map(|message| (message, Change::Truncate)));
        for row in (0..messages.len()).filter(|row| self.key.iter().all(|at| !columns[*at].errors.contains_key(row))) {
            let key = keys.row(row).data().to_vec();
            changes
                .push((messages[row], if removes.value(row) { Change::Remove(key) } else { Change::Upsert(key, ()) }));
        }
        changes.sort_by_key(|(message, _)| *message);
        Ok(changes.into_iter().map(|(_, change)| change).collect())
    }
}

fn arrays<'a>(columns: impl IntoIterator<Item = &'a CheckedColumn>) -> Vec<ArrayRef> {
    columns.into_iter().map(|column| column.values.clone()).collect()
}

/// Returns the two last columns of a changelog, given the columns that each row leaves unchanged.
fn change_columns(removes: bool, unchanged: Vec<Vec<Option<i32>>>) -> [CheckedColumn; 2] {
    let removes: ArrayRef = Arc::new(BooleanArray::from(vec![removes; unchanged.len()]));
    let unchanged: ArrayRef =
        Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(unchanged.into_iter().map(Some)));
    [removes.into(), unchanged.into()]
}

/// Returns true if a row has the placeholder of a large value that an update has not changed.
fn has_placeholder(values: &Values, row: usize) -> bool {
    // Its forms have one item, or between one and three bytes or items for each of its letters.
    let may_be = |length: usize| {
        (length == 1 && values.text(row).is_none()) || (PLACEHOLDER.len()..3 * PLACEHOLDER.len()).contains(&length)
    };
    let mut json = vec![];
    values.length(row).is_some_and(may_be)
        && values.write_json(row, &mut json).is_ok()
        && str::from_utf8(&json).is_ok_and(is_placeholder)
}
