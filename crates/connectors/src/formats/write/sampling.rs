//! Looks at a column's values to decide how Parquet should encode them, and finds the bounds of its text.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::Buffer;
use foldhash::HashSet;

/// A column gets a dictionary if at least one in `REPEAT_RARITY` of `SAMPLED_VALUES` repeats an earlier one. With values
/// that are equally frequent, that is so if each has about four rows in a full row group.
const SAMPLED_VALUES: usize = 1024;
const REPEAT_RARITY: usize = 64;
/// A column without a dictionary is compressed if that saves a fifth of this many of its bytes.
const SAMPLED_BYTES: usize = 16 << 10;

/// The bytes of a column's values, for sampling.
pub struct Values<'a> {
    array: &'a ArrayRef,
    bytes: Buffer,
    /// Where each value starts, unless all have the same width.
    offsets: Option<&'a [i32]>,
}

impl<'a> Values<'a> {
    /// Returns the values of a column, unless it is nested or boolean.
    pub fn of(array: &'a ArrayRef) -> Option<Values<'a>> {
        if let Some(width) = array.data_type().primitive_width() {
            let data = array.to_data();
            let bytes = data.buffers()[0].slice_with_length(data.offset() * width, data.len() * width);
            return Some(Values { array, bytes, offsets: None });
        }
        let texts = array.as_string_opt::<i32>().map(|texts| (texts.values(), texts.value_offsets()));
        let (bytes, offsets) =
            texts.or(array.as_binary_opt::<i32>().map(|texts| (texts.values(), texts.value_offsets())))?;
        Some(Values { array, bytes: bytes.clone(), offsets: Some(offsets) })
    }

    /// Returns the bytes of some consecutive rows.
    fn between(&self, start: usize, end: usize) -> &[u8] {
        let at = |row: usize| self.offsets.map_or(row * (self.bytes.len() / self.array.len()), |at| at[row] as usize);
        &self.bytes[at(start)..at(end)]
    }
}

/// Returns true if a column's values repeat enough for a dictionary, or are too few to tell.
pub fn has_repeats(parts: &[Values]) -> bool {
    let step = (parts.iter().map(|part| part.array.len()).sum::<usize>() / SAMPLED_VALUES).max(1);
    let mut sample = vec![];
    let mut row = 0;
    for part in parts {
        while row < part.array.len() {
            sample.extend(part.array.is_valid(row).then(|| part.between(row, row + 1)));
            row += step;
        }
        row -= part.array.len();
    }
    let repeats = sample.len() - HashSet::from_iter(&sample).len();
    sample.len() < REPEAT_RARITY || repeats * REPEAT_RARITY >= sample.len()
}

/// Returns true if Snappy shrinks a sample from the middle of a column by at least a fifth.
pub fn is_compressible(parts: &[Values]) -> bool {
    let mut sample = vec![];
    for part in &parts[parts.len() / 2..] {
        let bytes = part.between(0, part.array.len());
        sample.extend_from_slice(&bytes[..bytes.len().min(SAMPLED_BYTES - sample.len())]);
    }
    snap::raw::Encoder::new().compress_vec(&sample).is_ok_and(|compressed| 5 * compressed.len() <= 4 * sample.len())
}

/// Returns the least and the greatest of a column's texts, if it has any. Their first sixteen bytes, as one number, rule
/// out nearly all, which is several times as fast as the library's comparisons.
pub fn text_bounds<'a>(parts: &'a [Values]) -> Option<(&'a [u8], &'a [u8])> {
    let mut bounds: Option<(&[u8], &[u8])> = None;
    let (mut least_head, mut greatest_head) = (u128::MAX, 0);
    for part in parts {
        let nulls = part.array.nulls();
        for (row, ends) in part.offsets?.windows(2).enumerate() {
            let (start, len) = (ends[0] as usize, (ends[1] - ends[0]) as usize);
            let padded = || std::array::from_fn(|at| part.bytes.get(start + at).copied().unwrap_or(0));
            let head = u128::from_be_bytes(part.bytes[start..].first_chunk().copied().unwrap_or_else(padded));
            let head = head & !u128::MAX.unbounded_shr(8 * len.min(16) as u32);
            if (head <= least_head || head >= greatest_head) && nulls.is_none_or(|nulls| nulls.is_valid(row)) {
                let text = &part.bytes[start..start + len];
                let (least, greatest) = bounds.get_or_insert((text, text));
                if head < least_head || (head == least_head && (len > 16 || len != least.len()) && text < *least) {
                    (*least, least_head) = (text, head);
                }
                if head > greatest_head
                    || (head == greatest_head && (len > 16 || len != greatest.len()) && text > *greatest)
                {
                    (*greatest, greatest_head) = (text, head);
                }
            }
        }
    }
    bounds
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::StringArray;
    use rand::prelude::*;

    use super::*;

    #[test]
    fn the_bounds_of_text_are_its_least_and_greatest() {
        let random = &mut StdRng::seed_from_u64(4);
        for _ in 0..2000 {
            let prefix = "a".repeat(*[0, 14, 20].choose(random).unwrap());
            let count = random.random_range(0..7);
            let mut text = || {
                let tail = String::from_iter(
                    (0..random.random_range(0..4)).map(|_| *['\0', 'a', 'é'].choose(random).unwrap()),
                );
                random.random_bool(0.8).then(|| prefix.clone() + &tail)
            };
            let texts = Vec::from_iter((0..count).map(|_| text()));
            let column: ArrayRef = Arc::new(StringArray::from(texts.clone()));
            let plain = || texts.iter().flatten().map(String::as_bytes);
            assert_eq!(text_bounds(&[Values::of(&column).unwrap()]), plain().min().zip(plain().max()));
        }
    }
}
