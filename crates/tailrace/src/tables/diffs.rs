//! Converts between changes to rows and Arrow batches. A stored batch has a last column with each row's diff: how many
//! times it is added, or removed if negative.

use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Int64Type};
use tailrace_common::{Error, Result, types};
use tailrace_views::row::Row;
use tailrace_views::{Changes, codec};

/// Converts changes to batches with a last column of diffs. `columns` has the position in the row and the type of each
/// column.
pub fn batches(changes: &Changes, columns: &[(usize, DataType)]) -> Result<Vec<RecordBatch>> {
    const BATCH_BYTES: usize = 4 << 20;
    let mut bytes = 0;
    let chunks = changes.chunk_by(|(row, _), _| {
        bytes = if bytes < BATCH_BYTES { bytes + row.len() + 8 } else { 0 };
        bytes > 0
    });
    let batch = |chunk: &[(Row, i64)]| {
        let mut values = codec::decode(chunk.iter().map(|(row, _)| &**row), columns)?;
        values.push(Arc::new(Int64Array::from_iter_values(chunk.iter().map(|(_, count)| *count))));
        types::batch(values, chunk.len())
    };
    chunks.map(batch).collect()
}

/// Converts batches with a last column of diffs to changes. `order` has the column for each position in the row.
pub fn changes(batches: impl IntoIterator<Item = RecordBatch>, order: &[usize]) -> Result<Changes> {
    let mut changes = vec![];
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
    Ok(changes)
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
