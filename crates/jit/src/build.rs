//! Builds the [`LookupTable`] of a join from the rows of its build side.

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::buffer::NullBuffer;
use arrow::compute::{max, min, take};
use arrow::datatypes::{DataType, Int64Type};
use tailrace_common::{Error, Result, types};
use tailrace_plan::job::Slot;

use crate::column::Pinned;
use crate::keys::{KeyCode, KeyTable};
use crate::lookup::{KeyIndex, LookupTable};
use crate::runtime::Axis;

impl LookupTable {
    /// Builds a table of `rows` rows, whose `payload` columns fill `slots`. Rows with a NULL key match nothing.
    pub fn new(keys: &[ArrayRef], payload: &[ArrayRef], rows: usize, slots: Vec<Slot>) -> Result<LookupTable> {
        if rows >= u32::MAX as usize / 2 {
            return Err(Error::unsupported("a look-up table of two billion rows"));
        }
        let (index, numbers, bound) = match dense_axis(keys, rows)? {
            Some((axis, numbers)) => (KeyIndex::Dense(axis), numbers, axis.extent as usize),
            None => {
                let mut table = KeyTable::new(&KeyCode::new(keys.iter().map(|key| key.data_type().clone()).collect()));
                let numbers = if keys.is_empty() { vec![0; rows] } else { table.by_hash(keys, rows)? };
                let bound = table.bound();
                (KeyIndex::Hashed(table.store, table.compiled.program.shape.clone()), numbers, bound)
            }
        };
        let valid = keys.iter().fold(None, |valid, key| NullBuffer::union(valid.as_ref(), key.nulls()));
        let mut order: Vec<u32> =
            (0..rows as u32).filter(|row| valid.as_ref().is_none_or(|v| v.is_valid(*row as usize))).collect();
        order.sort_by_key(|row| numbers[*row as usize]);
        let mut starts = vec![0u32; bound + 1];
        order.iter().for_each(|row| starts[numbers[*row as usize] as usize + 1] += 1);
        let most_matches = starts.iter().copied().max().unwrap_or(0) as usize;
        (0..bound).for_each(|number| starts[number + 1] += starts[number]);
        let null_row = order.len() as u32;
        let order: UInt32Array = order.into_iter().map(Some).chain([None]).collect();
        let column = |values: &ArrayRef| Ok(Pinned::new(take(&compact(values)?, &order, None)?, true));
        let columns = payload.iter().map(column).collect::<Result<_>>()?;
        let starts = (most_matches > 1 || null_row as usize != bound).then_some(starts);
        Ok(LookupTable { index, starts, slots, columns, null_row, most_matches })
    }
}

/// Returns the range of a single integer key and each row's offset in it, if the range has few gaps.
fn dense_axis(keys: &[ArrayRef], rows: usize) -> Result<Option<(Axis, Vec<u32>)>> {
    let [key] = keys else { return Ok(None) };
    if types::integer_range(key.data_type()).is_none() {
        return Ok(None);
    }
    let key = types::recast(key, &DataType::Int64)?;
    let key = key.as_primitive::<Int64Type>();
    let range =
        min(key).zip(max(key)).filter(|(low, high)| high.abs_diff(*low) < (8 * rows as u64 + 1024).min(1 << 31));
    Ok(range.map(|(base, high)| {
        let offsets = key.values().iter().map(|value| value.wrapping_sub(base) as u32).collect();
        (Axis { base, extent: high.abs_diff(base) + 1 }, offsets)
    }))
}

/// Stores a column in the narrowest type that fits it, so that more of the table stays in the cache. Dictionary-encoded
/// text also lets a query group by the column in a dense array.
fn compact(values: &ArrayRef) -> Result<ArrayRef> {
    let smaller: &[DataType] = match values.data_type() {
        DataType::Int64 => &[DataType::Int16, DataType::Int32],
        DataType::Int32 => &[DataType::Int16],
        DataType::Utf8 if values.null_count() < values.len() => &[types::coded_text()],
        _ => &[],
    };
    Ok(smaller.iter().find_map(|ty| types::recast(values, ty).ok()).unwrap_or_else(|| values.clone()))
}
