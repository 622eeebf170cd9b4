//! Copies chosen rows of an array. Short text is copied as a block of fixed size, which takes no call and no branch on
//! its length.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray, UInt32Array};
use arrow::buffer::{BooleanBuffer, NullBuffer, OffsetBuffer};
use arrow::error::ArrowError;

/// The longest text that is copied as a block.
pub const SHORT_BYTES: usize = 48;

/// Appends a range of `source` to `out`.
#[inline(always)]
pub fn append(out: &mut Vec<u8>, source: &[u8], range: Range<usize>) {
    let len = range.end - range.start;
    match source[range.start..].first_chunk::<SHORT_BYTES>() {
        Some(block) if len <= SHORT_BYTES => {
            let end = out.len() + len;
            out.extend_from_slice(block);
            out.truncate(end);
        }
        _ => out.extend_from_slice(&source[range]),
    }
}

/// Returns the range of a row's bytes, given the offsets of a column of text.
#[inline(always)]
pub fn value_range(offsets: &[i32], row: usize) -> Range<usize> {
    offsets[row] as usize..offsets[row + 1] as usize
}

/// Returns the given rows of an array, as Arrow's `take` does.
pub fn take(array: &dyn Array, rows: &UInt32Array) -> Result<ArrayRef, ArrowError> {
    let texts = array.as_string_opt::<i32>().and_then(|texts| {
        let (offsets, values) = (texts.value_offsets(), &rows.values()[..]);
        let range = |at: usize| value_range(offsets, values[at] as usize);
        if texts.null_count() + rows.null_count() == 0 {
            return take_texts(texts, rows.len(), range, None);
        }
        let valid =
            BooleanBuffer::collect_bool(rows.len(), |at| rows.is_valid(at) && texts.is_valid(values[at] as usize));
        take_texts(texts, rows.len(), |at| if valid.value(at) { range(at) } else { 0..0 }, Some(valid.clone().into()))
    });
    match texts {
        Some(texts) => Ok(Arc::new(texts)),
        None => arrow::compute::take(array, rows, None),
    }
}

/// Copies `rows` texts, each of which `range` gives as a whole value or as nothing. Returns `None` if they are too many
/// for one array.
#[inline(always)]
fn take_texts(
    texts: &StringArray,
    rows: usize,
    range: impl Fn(usize) -> Range<usize>,
    nulls: Option<NullBuffer>,
) -> Option<StringArray> {
    let source = texts.value_data();
    let mut total = 0;
    let mut ends = vec![0; rows + 1];
    for (at, end) in ends[1..].iter_mut().enumerate() {
        let range = range(at);
        total += range.end - range.start;
        *end = total as i32;
    }
    i32::try_from(total).ok()?;
    let mut bytes = Vec::with_capacity(total + SHORT_BYTES);
    let ranges = ends.windows(2).enumerate().map(|(at, ends)| (range(at).start, ends));
    // SAFETY: the ranges are whole values of a valid array, so they are within its bytes and are UTF-8. The ends ascend
    // from 0 to the total, and the vector has room for a block after that.
    unsafe {
        match total <= 10 * rows {
            true => copy_blocks::<16>(source, ranges, bytes.as_mut_ptr()),
            false => copy_blocks::<SHORT_BYTES>(source, ranges, bytes.as_mut_ptr()),
        }
        bytes.set_len(total);
        Some(StringArray::new_unchecked(OffsetBuffer::new_unchecked(ends.into()), bytes.into(), nulls))
    }
}

/// Copies the text at each start in `source` to the range of `out` that is given with it, in ascending order.
///
/// # Safety
/// Each text is within `source`, and `out` has room for `BLOCK` bytes after each range.
unsafe fn copy_blocks<'a, const BLOCK: usize>(
    source: &[u8],
    ranges: impl Iterator<Item = (usize, &'a [i32])>,
    out: *mut u8,
) {
    for (start, ends) in ranges {
        let len = (ends[1] - ends[0]) as usize;
        // SAFETY: by the conditions above. A whole block is read only if the source has one.
        unsafe {
            let (from, to) = (source.as_ptr().add(start), out.add(ends[0] as usize));
            match len <= BLOCK && start + BLOCK <= source.len() {
                true => to.copy_from_nonoverlapping(from, BLOCK),
                false => to.copy_from_nonoverlapping(from, len),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn takes_what_arrow_takes() {
        let mut random = StdRng::seed_from_u64(1);
        for count in 1..80 {
            let text = |row| format!("{row}{}", "é".repeat(random.random_range(0..40) >> (count % 2 * 3)));
            let texts =
                (0..=count).map(text).enumerate().map(|(row, text)| (count % 3 > 0 || row % 4 > 0).then_some(text));
            let texts = StringArray::from_iter(texts).slice(1, count);
            let row = |at| (count % 5 > 0 || at % 3 > 0).then(|| random.random_range(0..count as u32));
            let rows = UInt32Array::from_iter((0..3 * count).map(row));
            assert_eq!(&take(&texts, &rows).unwrap(), &arrow::compute::take(&texts, &rows, None).unwrap());
        }
    }
}
