//! Consolidates the changes that an epoch makes to a result.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Float64Type};
use arrow::row::{RowConverter, Rows, SortField};
use foldhash::HashMap;
use tailrace_common::{Result, types};

use crate::oversize::interleave;

const BATCH_ROWS: usize = 8192;

/// Returns some changes without those that cancel out, and with every `-` before every `+`. The first column is the
/// sign, and the others up to `width` are the row.
pub fn consolidate(batches: &[RecordBatch], width: usize) -> Result<Vec<RecordBatch>> {
    if batches.is_empty() {
        return Ok(vec![]);
    }
    let encoded = encode(batches, width)?;
    let positions =
        || batches.iter().enumerate().flat_map(|(batch, rows)| (0..rows.num_rows()).map(move |row| (batch, row)));
    let adds = |(batch, row): (usize, usize)| batches[batch].column(0).as_string::<i32>().value(row) == "+";
    let mut net: HashMap<&[u8], i64> = HashMap::default();
    for (row, position) in encoded.iter().zip(positions()) {
        *net.entry(row.data()).or_default() += if adds(position) { 1 } else { -1 };
    }
    let mut kept = vec![];
    for (row, position) in encoded.iter().zip(positions()) {
        let sign = if adds(position) { 1 } else { -1 };
        if let Some(left) = net.get_mut(row.data()).filter(|left| left.signum() == sign) {
            *left -= sign;
            kept.push(position);
        }
    }
    kept.sort_by_key(|position| adds(*position));
    let batches = Vec::from_iter(batches);
    Ok(kept.chunks(BATCH_ROWS).map(|rows| interleave(&batches, rows)).collect::<Result<Vec<_>>>()?.concat())
}

/// Encodes the row of each change as bytes, which are equal if the rows are.
fn encode(batches: &[RecordBatch], width: usize) -> Result<Rows> {
    let columns = |batch: &RecordBatch| batch.columns()[1..width].iter().map(normalised).collect::<Result<Vec<_>>>();
    let fields = columns(&batches[0].slice(0, 0))?.into_iter().map(|column| SortField::new(column.data_type().clone()));
    let converter = RowConverter::new(fields.collect())?;
    let mut rows = converter.empty_rows(batches.iter().map(RecordBatch::num_rows).sum(), 0);
    for batch in batches {
        converter.append(&mut rows, &columns(batch)?)?;
    }
    Ok(rows)
}

/// Normalises floats so that -0.0 equals 0.0, and all NaNs are equal.
fn normalised(column: &ArrayRef) -> Result<ArrayRef> {
    if !column.data_type().is_floating() {
        return Ok(column.clone());
    }
    let doubles = types::recast(column, &DataType::Float64)?;
    Ok(Arc::new(
        doubles.as_primitive::<Float64Type>().unary::<_, Float64Type>(|v| if v.is_nan() { f64::NAN } else { v + 0.0 }),
    ))
}
