//! Copies chosen rows of an array. Short text is copied as a block of fixed size, which takes no call and no branch on
//! its length.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray, UInt32Array};
use arrow::buffer::OffsetBuffer;

use crate::Result;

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
pub fn take(array: &dyn Array, rows: &UInt32Array) -> Result<ArrayRef> {
    let texts = array.as_string_opt::<i32>().filter(|texts| texts.null_count() == 0 && rows.null_count() == 0);
    match texts.and_then(|texts| take_texts(texts, rows.values())) {
        Some(texts) => Ok(Arc::new(texts)),
        None => Ok(arrow::compute::take(array, rows, None)?),
    }
}

/// Returns `None` if the texts are too many for one array.
fn take_texts(texts: &StringArray, rows: &[u32]) -> Option<StringArray> {
    let (offsets, source) = (texts.value_offsets(), texts.value_data());
    let mut total = 0;
    let end = |row: &u32| {
        total += value_range(offsets, *row as usize).len();
        total as i32
    };
    let ends = Vec::from_iter(std::iter::once(0).chain(rows.iter().map(end)));
    i32::try_from(total).ok()?;
    let mut bytes = Vec::with_capacity(total + SHORT_BYTES);
    rows.iter().for_each(|row| append(&mut bytes, source, value_range(offsets, *row as usize)));
    StringArray::try_new(OffsetBuffer::new(ends.into()), bytes.into(), None).ok()
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn takes_what_arrow_takes() {
        let mut random = StdRng::seed_from_u64(1);
        for count in 1..80 {
            let text = |row| format!("{row}{}", "é".repeat(random.random_range(0..40)));
            let texts = StringArray::from_iter_values((0..=count).map(text)).slice(1, count);
            let rows = UInt32Array::from_iter_values((0..3 * count).map(|_| random.random_range(0..count as u32)));
            assert_eq!(&take(&texts, &rows).unwrap(), &arrow::compute::take(&texts, &rows, None).unwrap());
        }
    }
}
