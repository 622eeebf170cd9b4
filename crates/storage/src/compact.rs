//! Compaction: combines a base and the logs after it into a new base.
//!
//! The files are read twice. The first pass finds the deleted rows, and the second writes the others. Only the deleted
//! rows are held in memory.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;

use arrow::array::{AsArray, Int64Array, RecordBatch};
use arrow::compute::kernels::cmp;
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::datatypes::Int64Type;
use arrow::row::{RowConverter, SortField};
use tailrace_common::{Error, Result};

use crate::contents::{Edit, FrameHead, Values};
use crate::folder::{FileKind, Folder, unwritable};
use crate::frame;
use crate::log::LogRange;

/// A collection's batches are concatenated until they reach this size.
const BATCH_BYTES: usize = 1 << 20;

/// The state of one collection during a compaction.
#[derive(Default)]
struct CompactedCollection {
    /// The number of `Clear` edits that the second pass has yet to meet. Rows before the last one are dropped.
    clears: usize,
    /// Each deleted row, and how many copies of it are deleted.
    deleted: HashMap<Box<[u8]>, i64>,
    trimmed: Option<u64>,
    /// The batches that wait to be concatenated, their size in bytes, and the head that they will get.
    waiting: (Vec<RecordBatch>, usize, Option<FrameHead>),
}

/// Returns a multiset's rows as comparable bytes, and their counts.
fn encoded(batch: &RecordBatch) -> Result<(arrow::row::Rows, Vec<i64>)> {
    let unfit = || Error::data("the state is damaged: rows lack their counts");
    let (counts, columns) = batch.columns().split_last().ok_or_else(unfit)?;
    let counts = counts.as_primitive_opt::<Int64Type>().ok_or_else(unfit)?;
    // Rows with no columns are all equal, so a column of NULLs stands in for them.
    let same = [std::sync::Arc::new(arrow::array::NullArray::new(batch.num_rows())) as _];
    let columns = if columns.is_empty() { &same } else { columns };
    let converter =
        RowConverter::new(columns.iter().map(|column| SortField::new(column.data_type().clone())).collect())?;
    Ok((converter.convert_columns(columns)?, counts.values().to_vec()))
}

impl CompactedCollection {
    fn record_deletions(&mut self, batch: &RecordBatch) -> Result<()> {
        let (rows, counts) = encoded(batch)?;
        for (row, count) in rows.iter().zip(counts).filter(|(_, count)| *count < 0) {
            let deleted = self.deleted.entry(row.data().into()).or_default();
            *deleted = deleted.saturating_sub(count);
        }
        Ok(())
    }

    /// Returns the rows of a batch that are not deleted.
    fn surviving_rows(&mut self, batch: RecordBatch) -> Result<RecordBatch> {
        if self.deleted.is_empty() {
            return Ok(batch);
        }
        let (rows, mut counts) = encoded(&batch)?;
        for (row, count) in rows.iter().zip(&mut counts).filter(|(_, count)| **count > 0) {
            if let Some(deleted) = self.deleted.get_mut(row.data()) {
                (*count, *deleted) = (*count - (*count).min(*deleted), *deleted - (*count).min(*deleted));
            }
        }
        let (counts, mut columns) = (Int64Array::from(counts), batch.columns().to_vec());
        let stays = cmp::gt(&counts, &Int64Array::new_scalar(0))?;
        columns[batch.num_columns() - 1] = std::sync::Arc::new(counts);
        Ok(filter_record_batch(&RecordBatch::try_new(batch.schema(), columns)?, &stays)?)
    }

    fn write(&mut self, head: FrameHead, batch: RecordBatch, out: &mut EditSink) -> Result<()> {
        if self.waiting.0.first().is_some_and(|first| first.schema_ref() != batch.schema_ref()) {
            self.flush(out)?;
        }
        let (batches, bytes, first_head) = &mut self.waiting;
        let of_column = |column: &arrow::array::ArrayRef| column.to_data().get_slice_memory_size().unwrap_or(0) + 256;
        *bytes += batch.columns().iter().map(of_column).sum::<usize>();
        batches.push(batch);
        first_head.get_or_insert(head);
        if *bytes >= BATCH_BYTES { self.flush(out) } else { Ok(()) }
    }

    fn flush(&mut self, out: &mut EditSink) -> Result<()> {
        let (batches, _, Some(head)) = std::mem::take(&mut self.waiting) else { return Ok(()) };
        let batch = concat_batches(batches[0].schema_ref(), &batches)?;
        if batch.num_rows() > 0 { out(Edit(head, Some(batch))) } else { Ok(()) }
    }
}

type EditSink<'a> = dyn FnMut(Edit) -> Result<()> + 'a;

/// Writes the base that replaces `span`, and returns its length. It gives up once `should_continue` returns false.
pub fn compact(folder: &Folder, span: LogRange, should_continue: &dyn Fn() -> bool) -> Result<u64> {
    let mut values = Values::default();
    let mut collections = HashMap::<String, CompactedCollection>::new();
    let read = |take: &mut EditSink| {
        span.read(folder, false, &mut |edit| if should_continue() { take(edit) } else { Err(Error::interrupted()) })
    };
    read(&mut |edit| {
        values.apply(&edit);
        match edit {
            Edit(FrameHead::Change { collection }, Some(rows)) => {
                collections.entry(collection).or_default().record_deletions(&rows)?
            }
            Edit(FrameHead::Trim { collection, before }, _) => {
                let trimmed = &mut collections.entry(collection).or_default().trimmed;
                *trimmed = Some(before).max(*trimmed);
            }
            Edit(FrameHead::Clear { collection }, _) => {
                let state = collections.entry(collection).or_default();
                *state = CompactedCollection { clears: state.clears + 1, ..CompactedCollection::default() };
            }
            _ => {}
        }
        Ok(())
    })?;
    let (mut bytes, mut length) = (vec![], 0);
    let fill = |mut file: &File| {
        let out: &mut EditSink = &mut |Edit(head, batch)| {
            bytes.clear();
            frame::put(&head, batch.as_ref(), &mut bytes)?;
            length += bytes.len() as u64;
            file.write_all(&bytes).map_err(|error| unwritable(&folder.file(FileKind::Base, span.last + 1), error))
        };
        values.0.into_values().try_for_each(&mut *out)?;
        read(&mut |Edit(head, rows)| {
            let (FrameHead::Change { collection }
            | FrameHead::Append { collection, .. }
            | FrameHead::Clear { collection }) = &head
            else {
                return Ok(());
            };
            let state = collections.entry(collection.clone()).or_default();
            match (&head, rows) {
                (FrameHead::Clear { .. }, _) => state.clears -= 1,
                (FrameHead::Append { first, .. }, Some(rows))
                    if state.clears == 0 && Some(first.saturating_add(rows.num_rows() as u64)) > state.trimmed =>
                {
                    state.write(head, rows, out)?
                }
                (FrameHead::Change { .. }, Some(rows)) if state.clears == 0 => {
                    let rows = state.surviving_rows(rows)?;
                    state.write(head, rows, out)?
                }
                _ => {}
            }
            Ok(())
        })?;
        for (name, mut state) in collections {
            state.flush(out)?;
            state.trimmed.map_or(Ok(()), |before| out(Edit::trim(&name, before)))?;
        }
        out(Edit(FrameHead::Commit, None))
    };
    folder.create_whole(FileKind::Base, span.last + 1, fill).map(|_| length)
}
