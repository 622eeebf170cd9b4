//! Converts between changes to rows and Arrow batches. A stored batch has a last column with each row's diff: how many
//! times it is added, or removed if negative.

use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Int64Type};
use tailrace_common::{Error, Result, types};
use tailrace_views::row::Row;
use tailrace_views::{Bytes, Changes, codec};

/// Makes batches with a last column of diffs, a row at a time.
pub struct DiffEncoder<'a> {
    /// The position in the row and the type of each column.
    columns: &'a [(usize, DataType)],
    rows: Bytes,
    diffs: Vec<i64>,
    batches: Vec<RecordBatch>,
}

impl<'a> DiffEncoder<'a> {
    pub fn new(columns: &'a [(usize, DataType)]) -> DiffEncoder<'a> {
        DiffEncoder { columns, rows: Bytes::default(), diffs: vec![], batches: vec![] }
    }

    /// Adds a change to the row that is the concatenation of `parts`.
    pub fn push(&mut self, parts: &[&[u8]], diff: i64) -> Result<()> {
        const BATCH_BYTES: usize = 1 << 20;
        self.rows.push(parts);
        self.diffs.push(diff);
        if self.rows.size_bytes() + size_of_val(&self.diffs[..]) < BATCH_BYTES { Ok(()) } else { self.end_batch() }
    }

    fn end_batch(&mut self) -> Result<()> {
        let rows = std::mem::take(&mut self.rows);
        let mut values = codec::decode(rows.iter(), self.columns)?;
        values.push(Arc::new(Int64Array::from(std::mem::take(&mut self.diffs))));
        self.batches.push(types::batch(values, rows.iter().len())?);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<RecordBatch>> {
        if !self.diffs.is_empty() {
            self.end_batch()?;
        }
        Ok(self.batches)
    }
}

/// Converts changes to batches with a last column of diffs. `columns` has the position in the row and the type of each
/// column.
pub fn batches(changes: &Changes, columns: &[(usize, DataType)]) -> Result<Vec<RecordBatch>> {
    let mut encoder = DiffEncoder::new(columns);
    changes.iter().try_for_each(|(row, diff)| encoder.push(&[row], *diff))?;
    encoder.finish()
}

/// Converts batches with a last column of diffs to changes. `order` has the column for each position in the row.
pub fn changes(batches: impl IntoIterator<Item = RecordBatch>, order: &[usize]) -> Result<Changes> {
    let mut changes = vec![];
    extend(&mut changes, batches, order).map(|()| changes)
}

/// Does what [`changes`] does, and adds the result to a collection.
pub fn extend(
    changes: &mut impl Extend<(Row, i64)>,
    batches: impl IntoIterator<Item = RecordBatch>,
    order: &[usize],
) -> Result<()> {
    for batch in batches {
        let counts = batch.columns().last().and_then(|counts| counts.as_primitive_opt::<Int64Type>());
        let counts = counts.filter(|_| batch.num_columns() == order.len() + 1);
        let mut counts =
            counts.ok_or_else(|| Error::data("stored rows do not have the columns that they should"))?.values().iter();
        let columns = Vec::from_iter(order.iter().map(|column| batch.column(*column).clone()));
        codec::encode(&columns, batch.num_rows(), |row| {
            changes.extend(counts.next().map(|count| (Row::new(row), *count)))
        })?;
    }
    Ok(())
}

/// Converts a batch of results to changes. If it `has_op`, its first column says whether each row is added or removed.
pub fn batch_changes(batch: &RecordBatch, has_op: bool) -> Result<Changes> {
    let ops = has_op.then(|| batch.column(0).as_string::<i32>());
    let mut changes = Changes::with_capacity(batch.num_rows());
    codec::encode(&batch.columns()[usize::from(has_op)..], batch.num_rows(), |row| {
        changes.push((Row::new(row), if ops.is_some_and(|ops| ops.value(changes.len()) == "-") { -1 } else { 1 }))
    })?;
    Ok(changes)
}

/// Returns the bytes that changes take once they are in an arrangement.
pub fn changes_bytes(changes: &Changes) -> usize {
    changes.iter().map(|(row, _)| row.len() + 8).sum()
}
