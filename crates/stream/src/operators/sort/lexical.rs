//! Sorts rows by several columns, one word at a time.
//!
//! Each column is a sequence of words that compare as its values do. Rows are sorted by their first word, as packed
//! key/pointer pairs, and each run of ties then by its next. So text is compared only where it shares a prefix, and a
//! column that breaks no tie is never read.

use std::cell::OnceCell;
use std::cmp::Ordering;
use std::ops::Range;

use arrow::array::{Array, ArrayRef, BinaryArray};
use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use tailrace_common::Result;
use tailrace_exec::columns::{bytes, values, words};
use tailrace_kernels::Simd;

/// A run of at most this many rows is sorted by comparing them.
const FEW_ROWS: usize = 12;
/// A run of at least `MANY_ROWS` is sorted by only `RADIX_BITS` of its words at a time, which takes no comparison.
const MANY_ROWS: usize = 1 << 12;
const RADIX_BITS: u32 = 22;
/// The bytes of text in one word. Its last byte says how many the text has left, up to one more than this.
const WORD_BYTES: usize = 7;

/// A column to sort by: its parts, end to end, and its direction.
pub type SortColumn = (Vec<ArrayRef>, SortOptions);

/// What a term takes from its column.
#[derive(Clone, Copy)]
enum Aspect {
    IsNull,
    Word,
    UpperHalf,
    LowerHalf,
    Bytes,
}

/// A term's value in each row, in which a NULL is zero or empty.
enum Keys<'a> {
    Words(Vec<i64>),
    Bytes(Vec<&'a [u8]>),
}

/// One thing that rows are compared by. It is computed when a tie first reaches it.
struct Term<'a> {
    parts: &'a [ArrayRef],
    /// The parts as bytes, if the term compares those.
    texts: &'a OnceCell<Vec<BinaryArray>>,
    aspect: Aspect,
    options: SortOptions,
    /// All ones if the keys are in the reverse of the wanted order.
    flip: i64,
    keys: OnceCell<Keys<'a>>,
}

/// A term, and how many bytes of its text are known to be equal.
type Level = (usize, usize);

/// Returns the numbers of the first `wanted` of some rows in sorted order. The sort is stable.
pub fn sorted_rows(columns: &[SortColumn], rows: usize, wanted: usize, simd: Simd) -> Result<Vec<u32>> {
    let texts = vec![OnceCell::new(); columns.len()];
    let terms = Vec::from_iter(columns.iter().zip(&texts).flat_map(|(column, texts)| terms_of(column, texts)));
    let mut order = Vec::from_iter(0..rows as u32);
    let mut runs: Vec<(Range<usize>, Level)> = vec![(0..rows, (0, 0))];
    let mut pairs = vec![];
    let mut unsorted = vec![];
    while let Some((run, (index, offset))) = runs.pop() {
        let Some(term) = terms.get(index).filter(|_| run.len() > 1 && run.start < wanted) else { continue };
        let rows = &mut order[run.clone()];
        if rows.len() <= FEW_ROWS {
            insertion_sort(rows, &terms[index..])?;
            continue;
        }
        let keys = term.keys()?;
        pairs.clear();
        match keys {
            Keys::Words(words) => pairs.extend(rows.iter().map(|row| words[*row as usize] ^ term.flip)),
            Keys::Bytes(texts) => {
                pairs.extend(rows.iter().map(|row| word(&texts[*row as usize][offset..]) ^ term.flip))
            }
        }
        let after = |row: u32| match keys {
            Keys::Bytes(texts) if texts[row as usize].len() > offset + WORD_BYTES => (index, offset + WORD_BYTES),
            _ => (index + 1, 0),
        };
        let (least, greatest) = simd.bounds(&pairs);
        if least == greatest {
            runs.push((run, after(rows[0])));
            continue;
        }
        let pointer_bits = usize::BITS - rows.len().leading_zeros();
        let key_bits = if rows.len() >= MANY_ROWS { RADIX_BITS } else { i64::BITS - 1 - pointer_bits };
        let lost_bits = (u64::BITS - greatest.abs_diff(least).leading_zeros()).saturating_sub(key_bits);
        for (pair, position) in pairs.iter_mut().zip(0..) {
            *pair = (pair.wrapping_sub(least) as u64 >> lost_bits << pointer_bits) as i64 | position;
        }
        let mask = (1 << pointer_bits) - 1;
        if wanted - run.start < pairs.len() / 4 {
            let last = *pairs.select_nth_unstable(wanted - run.start).1 | mask;
            pairs.retain(|pair| *pair <= last);
        }
        simd.sort(&mut pairs);
        unsorted.clear();
        unsorted.extend_from_slice(rows);
        rows.iter_mut().zip(&pairs).for_each(|(row, pair)| *row = unsorted[(pair & mask) as usize]);
        let mut start = 0;
        for ties in pairs.chunk_by(|a, b| a | mask == b | mask) {
            if ties.len() > 1 {
                let level = if lost_bits > 0 { (index, offset) } else { after(rows[start]) };
                runs.push((run.start + start..run.start + start + ties.len(), level));
            }
            start += ties.len();
        }
    }
    order.truncate(wanted);
    Ok(order)
}

fn insertion_sort(rows: &mut [u32], terms: &[Term]) -> Result<()> {
    let is_before = |a: u32, b: u32| {
        for term in terms {
            let order = match term.keys()? {
                Keys::Words(words) => words[a as usize].cmp(&words[b as usize]),
                Keys::Bytes(texts) => texts[a as usize].cmp(texts[b as usize]),
            };
            if order.is_ne() {
                return Ok((order == Ordering::Less) == (term.flip == 0));
            }
        }
        Result::<_>::Ok(false)
    };
    for next in 1..rows.len() {
        let mut at = next;
        while at > 0 && is_before(rows[at], rows[at - 1])? {
            rows.swap(at, at - 1);
            at -= 1;
        }
    }
    Ok(())
}

/// Returns the first word of a text.
#[inline]
fn word(text: &[u8]) -> i64 {
    let len = text.len();
    // The loads of a short text overlap, so that its length takes few branches.
    let word = match (text.first_chunk::<8>(), text.first_chunk::<4>().zip(text.last_chunk::<4>())) {
        (Some(head), _) => u64::from_be_bytes(*head) >> 8 << 8,
        (_, Some((head, tail))) => {
            u64::from(u32::from_be_bytes(*head)) << 32 | u64::from(u32::from_be_bytes(*tail)) << (64 - 8 * len)
        }
        _ => text.iter().zip([56, 48, 40]).fold(0, |word, (byte, shift)| word | u64::from(*byte) << shift),
    };
    (word | len.min(WORD_BYTES + 1) as u64) as i64 ^ i64::MIN
}

fn terms_of<'a>((parts, options): &'a SortColumn, texts: &'a OnceCell<Vec<BinaryArray>>) -> Vec<Term<'a>> {
    let term = |aspect, is_reversed: bool| Term {
        parts,
        texts,
        aspect,
        options: *options,
        flip: -i64::from(is_reversed),
        keys: OnceCell::new(),
    };
    let aspects: &[Aspect] = match parts.first().map_or(&DataType::Null, |part| part.data_type()) {
        DataType::Null => &[],
        DataType::Utf8 | DataType::Binary => &[Aspect::Bytes],
        DataType::Decimal128(19.., _) => &[Aspect::UpperHalf, Aspect::LowerHalf],
        // Arrow's row format has the direction and the NULLs in its bytes.
        ty if ty.is_nested() || matches!(ty, DataType::Interval(_)) => return vec![term(Aspect::Bytes, false)],
        _ => &[Aspect::Word],
    };
    let nulls = parts.iter().any(|part| part.null_count() > 0).then(|| term(Aspect::IsNull, options.nulls_first));
    nulls.into_iter().chain(aspects.iter().map(|aspect| term(*aspect, options.descending))).collect()
}

impl<'a> Term<'a> {
    #[inline]
    fn keys(&self) -> Result<&Keys<'a>> {
        match self.keys.get() {
            Some(keys) => Ok(keys),
            None => self.compute().map(|keys| self.keys.get_or_init(|| keys)),
        }
    }

    #[cold]
    fn compute(&self) -> Result<Keys<'a>> {
        let rows = self.parts.iter().map(|part| part.len()).sum();
        if let Aspect::Bytes = self.aspect {
            let parts = self.parts.iter().map(|part| self.comparable_bytes(part)).collect::<Result<_>>()?;
            let mut texts = Vec::with_capacity(rows);
            for part in self.texts.get_or_init(|| parts) {
                texts.extend(part.iter().map(Option::unwrap_or_default));
            }
            return Ok(Keys::Bytes(texts));
        }
        let mut keys = Vec::with_capacity(rows);
        for part in self.parts {
            let start = keys.len();
            match self.aspect {
                Aspect::IsNull => keys.resize(start + part.len(), 0),
                Aspect::UpperHalf => keys.extend(values::<i128>(part).iter().map(|value| (value >> 64) as i64)),
                Aspect::LowerHalf => keys.extend(values::<i128>(part).iter().map(|value| *value as i64 ^ i64::MIN)),
                _ => keys.extend_from_slice(&words(part)?.0),
            }
            if let Some(nulls) = part.nulls() {
                let null = i64::from(matches!(self.aspect, Aspect::IsNull));
                (!nulls.inner()).set_indices().for_each(|row| keys[start + row] = null);
            }
        }
        Ok(Keys::Words(keys))
    }

    fn comparable_bytes(&self, part: &ArrayRef) -> Result<BinaryArray> {
        if matches!(part.data_type(), DataType::Utf8 | DataType::Binary) {
            return Ok(bytes(part));
        }
        let converter = RowConverter::new(vec![SortField::new_with_options(part.data_type().clone(), self.options)])?;
        Ok(converter.convert_columns(std::slice::from_ref(part))?.try_into_binary()?)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Decimal128Array, Int64Array, StringArray};
    use rand::prelude::*;

    use super::*;

    /// A stable sort of Arrow's row format is the plain twin.
    #[test]
    fn sorts_as_the_row_format_does() {
        for seed in 0..60 {
            let random = &mut StdRng::seed_from_u64(seed);
            let rows = *[0, 1, 9, 300, 9000].choose(random).unwrap();
            let column = |random: &mut StdRng| -> ArrayRef {
                let shift = *[0, 30, 55, 62].choose(random).unwrap();
                let present = *[1.0, 0.8].choose(random).unwrap();
                let kind = random.random_range(0..3);
                let numbers = (0..rows).map(|_| random.random_bool(present).then(|| random.random::<i64>() >> shift));
                let text = |number: i64| format!("{}{}", &"a\0aaaaaaaaaaaaaa"[..(number & 15) as usize], number / 32);
                match kind {
                    0 => Arc::new(Int64Array::from_iter(numbers)),
                    1 => Arc::new(Decimal128Array::from_iter(numbers.map(|number| Some(i128::from(number?) << 20)))),
                    _ => Arc::new(StringArray::from_iter(numbers.map(|number| number.map(text)))),
                }
            };
            let arrays = Vec::from_iter((0..random.random_range(1..4)).map(|_| column(random)));
            let options = Vec::from_iter(arrays.iter().map(|_| SortOptions::new(random.random(), random.random())));
            let field = |(array, options): (&ArrayRef, &SortOptions)| {
                SortField::new_with_options(array.data_type().clone(), *options)
            };
            let converter = RowConverter::new(arrays.iter().zip(&options).map(field).collect()).unwrap();
            let encoded = converter.convert_columns(&arrays).unwrap();
            let mut expected = Vec::from_iter(0..rows as u32);
            expected.sort_by_key(|row| encoded.row(*row as usize));
            let wanted = *[usize::MAX, 3, 200].choose(random).unwrap();
            expected.truncate(wanted);
            let halves =
                arrays.iter().map(|array| vec![array.slice(0, rows / 2), array.slice(rows / 2, rows - rows / 2)]);
            let columns = Vec::from_iter(halves.zip(options));
            assert_eq!(sorted_rows(&columns, rows, wanted, Simd::choose(None)).unwrap(), expected, "seed {seed}");
        }
    }
}
