//! Builds the [`LookupTable`] of a join from the rows of its build side.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, DictionaryArray, Int32Array, NullBufferBuilder, RecordBatch, StringArray, UInt32Array,
    make_array,
};
use arrow::buffer::NullBuffer;
use arrow::compute::{concat, max, min, take};
use arrow::datatypes::{DataType, Int64Type};
use tailrace_common::tasks::TaskPool;
use tailrace_common::{Error, Result, types};
use tailrace_expr::{Expr, Op};
use tailrace_kernels::{CHUNK_ROWS, Selection};
use tailrace_plan::job::{RangeSearch, Slot};
use tailrace_plan::source::Column;

use crate::column::{Columns, Pinned};
use crate::emit::Emitter;
use crate::keys::parallel::index_batches;
use crate::keys::{KeyCode, KeyTable};
use crate::lookup::{KeyIndex, LookupTable};
use crate::program::Scope;
use crate::range::{BoundValues, RangeIndex};
use crate::runtime::{Axis, EntryStore};

/// The most rows of a key that a range join tries one by one, without an index.
const MOST_SCANNED_ROWS: usize = 32;
/// The number of matches that a search between two bounds is assumed to stay within. Morsels are sized by it.
const ASSUMED_RANGE_MATCHES: usize = 4096;
/// The fewest rows whose keys are hashed by all workers, and the fewest keys that show that they seldom repeat.
const MIN_PARALLEL_ROWS: usize = 1 << 16;
const SAMPLED_ROWS: usize = 1 << 13;

/// Builds a table from the result of a build side's job: `key_count` keys, the payload that fills `slots`, and then the
/// columns that `search` reads. There must be a batch, even if it is empty. Rows with a NULL key match nothing.
pub fn build_lookup_table(
    batches: &[RecordBatch],
    key_count: usize,
    slots: Vec<Slot>,
    search: &RangeSearch,
    pool: &TaskPool,
) -> Result<LookupTable> {
    let rows = batches.iter().map(RecordBatch::num_rows).sum();
    if rows >= u32::MAX as usize / 2 {
        return Err(Error::unsupported("a look-up table of two billion rows"));
    }
    let parts = |column: usize| Vec::from_iter(batches.iter().map(|batch| batch.column(column).clone()));
    let mut valid = NullBufferBuilder::new(rows);
    for batch in batches {
        match batch.columns()[..key_count]
            .iter()
            .fold(None, |valid, key| NullBuffer::union(valid.as_ref(), key.nulls()))
        {
            Some(nulls) => valid.append_buffer(&nulls),
            None => valid.append_n_non_nulls(batch.num_rows()),
        }
    }
    let valid = valid.finish();
    let valid_rows = || (0..rows).filter(|row| valid.as_ref().is_none_or(|valid| valid.is_valid(*row)));
    let axis = if key_count == 1 { integer_axis(&parts(0), rows)? } else { None };
    let mut key_texts = vec![];
    let (index, numbers, bound) = match axis {
        Some((axis, offsets)) if is_dense(&axis, rows) => (KeyIndex::Dense(axis), offsets, axis.extent as usize),
        Some((axis, offsets)) => sparse_index(axis, offsets, valid_rows),
        None => hashed_index(batches, key_count, pool, &mut key_texts)?,
    };

    // This is a counting sort, so the rows of each key stay in their order.
    let mut starts = vec![0u32; bound + 2];
    for row in valid_rows() {
        starts[numbers[row] as usize + 2] += 1;
    }
    let most_matches = starts.iter().copied().max().unwrap_or(0) as usize;
    for number in 2..starts.len() {
        starts[number] += starts[number - 1];
    }
    let null_row = starts.pop().unwrap_or(0);
    let mut order = vec![0; null_row as usize + 1];
    for row in valid_rows() {
        let next = &mut starts[numbers[row] as usize + 1];
        order[*next as usize] = row as u32;
        *next += 1;
    }
    let mut is_row = NullBufferBuilder::new(order.len());
    is_row.append_n_non_nulls(null_row as usize);
    is_row.append_null();
    let order = UInt32Array::new(order.into(), is_row.finish());
    let positions = order.clone();
    let column = move |parts: Vec<ArrayRef>| Ok(Pinned::new(take(&compact(&whole(&parts)?)?, &positions, None)?, true));
    let payload = Vec::from_iter((key_count..key_count + slots.len()).map(parts));
    let columns =
        if rows >= MIN_PARALLEL_ROWS { pool.map(payload, column) } else { payload.into_iter().map(column).collect() }?;
    let mut range = None;
    if !search.bounds.is_empty() && most_matches > MOST_SCANNED_ROWS {
        let inputs = (key_count + slots.len()..batches[0].num_columns()).map(|column| whole(&parts(column)));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let order = &order.values()[..null_row as usize];
        let bounds = search.bounds.iter().map(|(op, value)| bound_values(*op, value, &inputs, order));
        range = Some(RangeIndex::new(&bounds.collect::<Result<Vec<_>>>()?, &starts)?);
    }
    let starts = (most_matches > 1 || null_row as usize != bound).then_some(starts);
    let stops_at_first_match = search.stops_at_first_match;
    let most_matches = match search.bounds.len() {
        _ if stops_at_first_match => most_matches.min(1),
        2 => most_matches.min(ASSUMED_RANGE_MATCHES),
        _ => most_matches,
    };
    Ok(LookupTable { index, key_texts, starts, slots, columns, null_row, range, stops_at_first_match, most_matches })
}

fn whole(parts: &[ArrayRef]) -> Result<ArrayRef> {
    Ok(concat(&Vec::from_iter(parts.iter().map(AsRef::as_ref)))?)
}

/// Returns a [`KeyIndex::Hashed`], each row's number in it, and a bound on those numbers. If the index points into
/// arrays of text, those are put in `key_texts`.
fn hashed_index(
    batches: &[RecordBatch],
    key_count: usize,
    pool: &TaskPool,
    key_texts: &mut Vec<ArrayRef>,
) -> Result<(KeyIndex, Vec<u32>, usize)> {
    let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
    let code = KeyCode::new(batches[0].columns()[..key_count].iter().map(|key| key.data_type().clone()).collect());
    let mut table = KeyTable::new(&code);
    let shape = table.compiled.program.shape.clone();
    let mut numbers = if key_count == 0 { vec![0; rows] } else { vec![] };
    let pieces = batches.iter().filter(|_| key_count > 0).flat_map(|batch| {
        let piece = |start| batch.slice(start, (2 * SAMPLED_ROWS).min(batch.num_rows() - start));
        (0..batch.num_rows()).step_by(2 * SAMPLED_ROWS).map(piece).map(|piece| piece.columns()[..key_count].to_vec())
    });
    for keys in pieces.clone() {
        numbers.extend(table.by_hash(&keys, keys[0].len())?);
        // Few keys fit the cache, and would not be worth an entry for each row.
        if rows >= MIN_PARALLEL_ROWS && table.bound() >= SAMPLED_ROWS.max(numbers.len() / 3).max(rows / 16) {
            let keys = index_batches(&code, pieces.collect(), pool)?;
            *key_texts = keys.texts;
            return Ok((KeyIndex::Hashed(EntryStore::new(keys.table), shape), keys.numbers, rows));
        }
    }
    let bound = table.bound();
    Ok((KeyIndex::Hashed(table.store, shape), numbers, bound))
}

/// Computes a bound's `value` for the rows `order` of `inputs`, and notes the rows for which that fails.
fn bound_values(op: Op, value: &Expr, inputs: &[ArrayRef], order: &[u32]) -> Result<BoundValues> {
    let ordered = |column: &ArrayRef| types::decoded(&take(column, &UInt32Array::from(order.to_vec()), None)?);
    if let Some(column) = value.as_column() {
        return Ok(BoundValues { op, values: ordered(&inputs[column])?, failed: vec![] });
    }
    let mut slots = vec![Column { name: String::new(), ty: DataType::Null }; inputs.len()];
    let mut columns = Columns::new();
    for slot in value.columns() {
        slots[slot].ty = columns.entry(slot).insert_entry(ordered(&inputs[slot])?).get().data_type().clone();
    }
    let emitter = Emitter::of_values(&Arc::new(Scope { slots, lookups: vec![] }), &[], std::slice::from_ref(value));
    let mut chunks = (0..order.len()).step_by(CHUNK_ROWS);
    let next =
        |selection: &mut Selection| chunks.next().inspect(|base| selection.set_all(CHUNK_ROWS.min(order.len() - base)));
    let (emitted, failures) = emitter.run(&columns, order.len(), &mut Selection::default(), next)?;
    let mut positions = vec![None; order.len()];
    for (row, position) in emitted.origins.values().iter().zip(0..) {
        positions[*row as usize] = Some(position);
    }
    let values = take(&emitted.columns[&0], &UInt32Array::from(positions), None)?;
    Ok(BoundValues { op, values, failed: failures.into_iter().map(|(row, _)| row).collect() })
}

/// Returns true if a table with an entry for each value of an axis is small, or has no gaps to speak of.
fn is_dense(axis: &Axis, rows: usize) -> bool {
    const CACHED_KEYS: u64 = 1 << 16;
    axis.extent <= (rows as u64).max(CACHED_KEYS.min(8 * rows as u64 + 1024))
}

/// Returns a [`KeyIndex::Sparse`] of the keys at some offsets, each row's number in it, and the count of keys.
fn sparse_index<R: Iterator<Item = usize>>(
    axis: Axis,
    mut offsets: Vec<u32>,
    rows: impl Fn() -> R,
) -> (KeyIndex, Vec<u32>, usize) {
    let mut words = vec![0u64; axis.extent.div_ceil(32) as usize];
    for offset in rows().map(|row| offsets[row]) {
        words[offset as usize / 32] |= 1 << (offset % 32);
    }
    let mut count = 0;
    for word in &mut words {
        let keys = word.count_ones();
        *word |= u64::from(count) << 32;
        count += keys;
    }
    for row in rows() {
        let (word, below) = (words[offsets[row] as usize / 32], (1 << (offsets[row] % 32)) - 1);
        offsets[row] = (word >> 32) as u32 + (word & below).count_ones();
    }
    (KeyIndex::Sparse(axis, words), offsets, count as usize)
}

/// Returns the range of a single integer key and each row's offset in it, if a bitmap of the range is no larger than a
/// hash table would be, or small enough to stay in the cache.
fn integer_axis(parts: &[ArrayRef], rows: usize) -> Result<Option<(Axis, Vec<u32>)>> {
    const CACHED_BITS: u64 = 1 << 23;
    if types::integer_range(parts[0].data_type()).is_none() {
        return Ok(None);
    }
    let key = types::recast(&whole(parts)?, &DataType::Int64)?;
    let key = key.as_primitive::<Int64Type>();
    let widest = (128 * rows as u64).max(CACHED_BITS.min(4096 * rows as u64)).min(1 << 31);
    let range = min(key).zip(max(key)).filter(|(low, high)| high.abs_diff(*low) < widest);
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
        DataType::Utf8 if seldom_repeats(values.as_string()) => return numbered(values.as_string()),
        DataType::Utf8 if values.null_count() < values.len() => &[types::coded_text()],
        _ => &[],
    };
    Ok(smaller.iter().find_map(|ty| types::recast(values, ty).ok()).unwrap_or_else(|| values.clone()))
}

/// Returns true if a long column has hardly any value twice, to judge by a sample, so that finding repeats would be
/// wasted.
fn seldom_repeats(texts: &StringArray) -> bool {
    const SAMPLED: usize = 2048;
    let sample = || (0..SAMPLED).map(|index| texts.value(index * (texts.len() / SAMPLED)));
    texts.len() >= 4 * SAMPLED && HashSet::<&str>::from_iter(sample()).len() > SAMPLED - SAMPLED / 32
}

/// Makes a column its own dictionary.
fn numbered(texts: &StringArray) -> Result<ArrayRef> {
    let codes = Int32Array::new((0..texts.len() as i32).collect(), texts.nulls().cloned());
    let values = make_array(texts.to_data().into_builder().nulls(None).build()?);
    Ok(Arc::new(DictionaryArray::try_new(codes, values)?))
}
