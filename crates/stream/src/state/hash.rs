//! Splits the rows of a batch by a hash of their keys, among workers or into buckets.

use arrow::array::{Array, ArrayRef, Int64Array, UInt32Array};
use arrow::buffer::ScalarBuffer;
use arrow::compute::take;
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::{bytes, values, words};
use tailrace_kernels::Parts;
use tailrace_plan::job::Slot;

#[inline]
fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word) * 0x9e37_79b9_7f4a_7c15;
    (product ^ (product >> 64)) as u64
}

/// Returns a word for each row, such that equal values have equal words.
fn digests(column: &ArrayRef) -> Result<ScalarBuffer<i64>> {
    let text = |text: Option<&[u8]>| {
        let (words, rest) = text.unwrap_or_default().as_chunks();
        let words = words.iter().map(|word| u64::from_le_bytes(*word));
        words.chain(rest.iter().map(|byte| u64::from(*byte))).fold(0, mix) as i64
    };
    let words: ScalarBuffer<i64> = match column.data_type() {
        DataType::Utf8 | DataType::Binary => bytes(column).iter().map(text).collect(),
        DataType::Decimal128(..) | DataType::Interval(_) => {
            values::<i64>(&halves(column)).chunks(2).map(|two| two[0] ^ two[1]).collect()
        }
        _ => words(column)?.0,
    };
    let Some(nulls) = column.nulls() else { return Ok(words) };
    Ok(words.iter().zip(nulls).map(|(word, valid)| word * i64::from(valid)).collect())
}

/// Returns a hash of each row's key, which is the same in every process. With no key it is 0, so that the first worker
/// owns every row.
pub fn hashes(batch: &Batch, keys: &[Slot]) -> Result<Vec<u32>> {
    let Some((first, others)) = keys.split_first() else { return Ok(vec![0; batch.rows]) };
    let mut words = digests(batch.column(*first)?)?;
    let seed = mix(0, 1);
    for key in others {
        let more = digests(batch.column(*key)?)?;
        words = words.iter().zip(&more[..]).map(|(word, more)| mix(seed, *word as u64) as i64 ^ more).collect();
    }
    Ok(words.iter().map(|word| (mix(seed, *word as u64).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as u32).collect())
}

/// Returns which of `count` equal ranges a hash is in.
#[inline]
pub fn part_of(hash: u32, count: usize) -> u32 {
    ((u64::from(hash) * count as u64) >> 32) as u32
}

/// Splits a batch's rows by their hashes into `count` equal ranges. Within a range, rows are ordered by `finer`
/// subranges, and otherwise keep their order. If they are in that order already, nothing is copied.
pub fn split(batch: &Batch, mut hashes: Vec<u32>, count: usize, finer: usize) -> Result<Vec<Batch>> {
    hashes.iter_mut().for_each(|hash| *hash = part_of(*hash, count * finer));
    let mut moved = batch.clone();
    let starts: Vec<usize> = if hashes.is_sorted() {
        (0..=count).map(|part| hashes.partition_point(|hash| (*hash as usize) < part * finer)).collect()
    } else {
        let parts = Parts::new(&hashes, count * finer);
        let pointers = UInt32Array::from(parts.pointers);
        // A window's bound is often the same for a whole batch, and then need not be moved.
        let is_constant = |column: &ArrayRef| {
            let times = (matches!(column.data_type(), DataType::Timestamp(..)) && column.null_count() == 0)
                .then(|| values::<i64>(column));
            times.is_some_and(|times| times[1..] == times[..times.len() - 1])
        };
        for column in moved.columns.values_mut().filter(|column| !is_constant(column)) {
            *column = take(column, &pointers, None)?;
        }
        parts.starts.iter().step_by(finer).map(|start| *start as usize).collect()
    };
    Ok(starts.windows(2).map(|ends| moved.slice(ends[0]..ends[1])).collect())
}

/// Reinterprets a column of 128-bit values as twice as many integers.
fn halves(column: &ArrayRef) -> Int64Array {
    let data = column.to_data();
    Int64Array::new(ScalarBuffer::new(data.buffers()[0].clone(), 2 * data.offset(), 2 * data.len()), None)
}
