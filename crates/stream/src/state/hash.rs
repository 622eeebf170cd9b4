//! Splits the rows of a batch by a hash of their keys, among workers or into buckets.

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, UInt32Array};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{DataType, Int32Type};
use tailrace_common::{Result, types};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::{bytes, values, words};
use tailrace_kernels::Parts;
use tailrace_kernels::gather::take;
use tailrace_plan::job::Slot;

#[inline]
fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word) * 0x9e37_79b9_7f4a_7c15;
    (product ^ (product >> 64)) as u64
}

/// Returns a word for a text. A text of up to 40 bytes takes no branch on its exact length.
#[inline]
fn digest(text: &[u8]) -> i64 {
    let len = text.len();
    let Some(last) = len.checked_sub(8) else {
        let word = match text.first_chunk().zip(text.last_chunk()) {
            Some((head, tail)) => u64::from(u32::from_le_bytes(*head)) << 32 | u64::from(u32::from_le_bytes(*tail)),
            None => text.iter().fold(0, |word, byte| word << 8 | u64::from(*byte)),
        };
        return (word ^ mix(0, len as u64)) as i64;
    };
    let word = |at: usize| text[at.min(last)..].first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
    let block = |hash: u64, at: usize| {
        let [a, b, c, d, e] = [0, 8, 16, 24, 32].map(|offset| word(at + offset));
        mix(mix(mix(hash, a), b), c) ^ mix(mix(1, d), e).rotate_left(23)
    };
    (40..len).step_by(40).fold(block(len as u64, 0), block) as i64
}

/// Returns a word for each row, such that equal values have equal words.
fn digests(column: &ArrayRef) -> Result<ScalarBuffer<i64>> {
    let words: ScalarBuffer<i64> = match column.data_type() {
        DataType::Utf8 | DataType::Binary => {
            let texts = bytes(column);
            let ends = texts.value_offsets().windows(2);
            ends.map(|ends| digest(&texts.value_data()[ends[0] as usize..ends[1] as usize])).collect()
        }
        DataType::Dictionary(..) => {
            let coded = column.as_dictionary::<Int32Type>();
            if coded.values().len() > coded.len() {
                return digests(&types::decoded(column)?);
            }
            let known = digests(coded.values())?;
            coded.keys().values().iter().map(|code| known.get(*code as usize).copied().unwrap_or(0)).collect()
        }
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
            *column = take(column, &pointers)?;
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
