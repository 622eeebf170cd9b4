//! Collects the rows that a batch of messages gives, in any order, and puts them in the order of the messages.

use std::collections::BTreeMap;

use arrow::datatypes::FieldRef;
use tailrace_common::{Error, Result};
use tailrace_plan::source::{BadRow, Decoded, Extent, RowText};

use super::batch::MessageBatch;
use crate::formats::checked::{CheckedColumn, without_bad_rows};

/// Some rows, and the number of the message that each comes from.
pub struct RowGroup {
    pub columns: Vec<CheckedColumn>,
    pub messages: Vec<usize>,
}

impl RowGroup {
    /// Returns a row of NULLs for each message.
    pub fn nulls(fields: &[FieldRef], messages: Vec<usize>) -> RowGroup {
        let columns = fields.iter().map(|field| CheckedColumn::nulls(field.data_type(), messages.len()));
        RowGroup { columns: columns.collect(), messages }
    }
}

/// The rows of a batch of messages.
#[derive(Default)]
pub struct MessageRows {
    pub groups: Vec<RowGroup>,
    /// The error of each bad message. Such a message is one bad row, whatever rows the groups have for it.
    pub errors: BTreeMap<usize, Error>,
    /// Each message as a JSON object, if the table keeps rejects.
    pub texts: Option<Vec<Vec<u8>>>,
}

impl MessageRows {
    pub fn new(messages: usize, keeps_texts: bool) -> MessageRows {
        MessageRows { texts: keeps_texts.then(|| vec![vec![]; messages]), ..MessageRows::default() }
    }

    /// Adds the members of the object that `write` appends to a message's text, if texts are kept.
    pub fn add_text(&mut self, message: usize, write: impl FnOnce(&mut Vec<u8>) -> Result<()>) {
        let Some(text) = self.texts.as_mut().map(|texts| &mut texts[message]) else { return };
        let mut object = vec![];
        // A value that has no JSON, such as a date out of range, is reported by the column that reads it.
        match (write(&mut object), &text[..], object.trim_ascii()) {
            (Err(_), ..) | (_, [_, ..], b"{}") => {}
            (_, [earlier @ .., b'}'], [b'{', members @ ..]) if earlier.len() > 1 => {
                *text = [earlier, b",", members].concat()
            }
            (_, _, object) => *text = object.into(),
        }
    }

    /// Takes the groups, whose columns are `fields`, and merges them in the order of the messages. The rows of one
    /// message stay in the order of their groups. Those of bad messages are left out.
    pub fn merge(&mut self, fields: &[FieldRef]) -> Result<RowGroup> {
        let groups = std::mem::take(&mut self.groups);
        if groups.is_empty() {
            return Ok(RowGroup::nulls(fields, vec![]));
        }
        let message = |(group, row): &(usize, usize)| groups[*group].messages[*row];
        let all = groups.iter().enumerate().flat_map(|(at, group)| (0..group.messages.len()).map(move |row| (at, row)));
        let mut picks = Vec::from_iter(all.filter(|pick| !self.errors.contains_key(&message(pick))));
        picks.sort_by_key(message);
        let column = |at: usize| {
            CheckedColumn::interleave(&Vec::from_iter(groups.iter().map(|group| &group.columns[at])), &picks)
        };
        Ok(RowGroup {
            columns: (0..fields.len()).map(column).collect::<Result<_>>()?,
            messages: picks.iter().map(message).collect(),
        })
    }

    /// Makes a morsel of merged rows and of the bad messages. The `line` of each row is the number of its message.
    pub fn finish(self, rows: RowGroup, fields: &[FieldRef], batch: &MessageBatch) -> Result<Decoded> {
        let mut decoded = without_bad_rows(fields.iter().zip(rows.columns), rows.messages.len())?;
        let mut bytes = vec![];
        let mut ranges = vec![];
        for (message, text) in self.texts.iter().flatten().enumerate() {
            let is_raw = text.is_empty() || self.errors.contains_key(&message);
            let start = bytes.len() as u32;
            bytes.extend_from_slice(if is_raw { batch.value(message).unwrap_or_default() } else { text });
            ranges.push(start..bytes.len() as u32);
        }
        let extent =
            |message: usize| Extent { bytes: ranges.get(message).cloned().unwrap_or_default(), line: message as u32 };
        let mut bad_rows = decoded.bad.iter_mut().peekable();
        let mut good = vec![];
        for (row, message) in rows.messages.into_iter().enumerate() {
            match bad_rows.next_if(|bad| bad.extent.line as usize == row) {
                Some(bad) => bad.extent = extent(message),
                None => good.push(extent(message)),
            }
        }
        for (message, error) in self.errors {
            let position = good.partition_point(|extent| (extent.line as usize) < message);
            decoded.bad.push(BadRow { position, extent: extent(message), column: None, error, fatal: false });
        }
        decoded.bad.sort_by_key(|bad| bad.extent.line);
        Ok(Decoded { text: Some(RowText { bytes, rows: good, lines: batch.len() as u64 }), ..decoded })
    }
}

/// Returns the extents of a morsel's good rows and of its bad ones.
pub fn extents(decoded: &mut Decoded) -> impl Iterator<Item = &mut Extent> {
    let good = decoded.text.iter_mut().flat_map(|text| &mut text.rows);
    good.chain(decoded.bad.iter_mut().map(|bad| &mut bad.extent))
}
