//! The rows of 64-bit words that compiled loops write, and their conversion to Arrow.
//!
//! A row is a bit for each NULL value, then the values, then any accumulators. Integers and floats take a
//! word, decimals and intervals two, and text three: its length, its address and its first bytes.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryArray, BooleanArray, FixedSizeListArray, Float64Array, PrimitiveArray, StringArray,
};
use arrow::buffer::{BooleanBuffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::*;
use tailrace_common::{Error, Result};
use tailrace_expr::aggregate::{Accumulator, Fold};

use crate::runtime::text;

/// The number of doubles in a [`Fold::Comoment`]: the count, the two means and the sum.
const MOMENTS: usize = 4;

/// Returns the type of an accumulator in the portable form of state.
fn portable_type(accumulator: &Accumulator) -> DataType {
    match accumulator.fold {
        Fold::Comoment => DataType::new_fixed_size_list(DataType::Float64, MOMENTS as i32, true),
        _ => accumulator.result_type(),
    }
}

#[inline]
pub(crate) fn is_text(ty: &DataType) -> bool {
    matches!(ty, DataType::Utf8 | DataType::Binary)
}

pub(crate) fn value_words(ty: &DataType) -> usize {
    match ty {
        DataType::Decimal128(..) | DataType::Interval(_) => 2,
        _ if is_text(ty) => 3,
        _ => 1,
    }
}

/// Returns the words of an accumulator that has taken no row.
fn empty_accumulator(accumulator: &Accumulator) -> Vec<u64> {
    let least = accumulator.fold == Fold::Min;
    let wide = |value: i128| vec![value as u64, (value >> 64) as u64];
    match (accumulator.fold, accumulator.result_type()) {
        (Fold::Comoment, _) => vec![0; MOMENTS],
        (Fold::FirstRow, _) => RowLayout::of_first_row(accumulator).blank,
        (Fold::SumExact, _) => wide(0),
        (Fold::BitAnd, _) => vec![u64::MAX],
        (Fold::Min | Fold::Max, DataType::Int64) => vec![if least { i64::MAX } else { i64::MIN } as u64],
        (Fold::Min | Fold::Max, DataType::Float64) => vec![if least { f64::NAN } else { f64::NEG_INFINITY }.to_bits()],
        (Fold::Min | Fold::Max, DataType::Decimal128(..)) => wide(if least { i128::MAX } else { i128::MIN }),
        _ => vec![0],
    }
}

/// The position of each value and accumulator in a row of words.
#[derive(Clone)]
pub(crate) struct RowLayout {
    /// The type and first word of each value.
    pub values: Vec<(DataType, usize)>,
    /// Each accumulator and its first word, counted from the first accumulator's.
    pub accumulators: Vec<(Accumulator, usize)>,
    /// The number of words before the accumulators.
    pub key_words: usize,
    /// A row of zeros and empty accumulators.
    pub blank: Vec<u64>,
}

impl RowLayout {
    pub fn new(types: impl ExactSizeIterator<Item = DataType>, accumulators: &[Accumulator]) -> RowLayout {
        let mut blank = vec![0; types.len().div_ceil(64)];
        let mut append = |words: Vec<u64>| {
            blank.extend(&words);
            blank.len() - words.len()
        };
        let values = types.map(|ty| (append(vec![0; value_words(&ty)]), ty)).map(|(at, ty)| (ty, at)).collect();
        let key_words = append(vec![]);
        let accumulators = accumulators
            .iter()
            .map(|accumulator| (accumulator.clone(), append(empty_accumulator(accumulator)) - key_words))
            .collect();
        RowLayout { values, accumulators, key_words, blank }
    }

    /// Returns the layout of the fields that a [`Fold::FirstRow`] keeps.
    pub fn of_first_row(accumulator: &Accumulator) -> RowLayout {
        RowLayout::new(accumulator.args[1..].iter().map(|field| field.ty.clone()), &[])
    }

    #[inline]
    pub fn width(&self) -> usize {
        self.blank.len()
    }

    pub fn accumulator_words(&self) -> usize {
        self.width() - self.key_words
    }

    /// Converts the values of `rows` to arrays.
    ///
    /// # Safety
    /// The rows have this shape, and the text that they point to is live.
    pub unsafe fn values<'a>(&self, rows: impl WordRows<'a>) -> Result<Vec<ArrayRef>> {
        let any_null = rows.clone().any(|row| row[..self.values.len().div_ceil(64)].iter().any(|bits| *bits != 0));
        let array = |(index, (ty, at)): (usize, &(DataType, usize))| {
            let valid = || NullBuffer::new(bits(rows.clone(), |row| row[index / 64] >> (index % 64) & 1 == 0));
            let nulls = any_null.then(valid).filter(|nulls| nulls.null_count() > 0);
            match is_text(ty) {
                // SAFETY: by the conditions above.
                true => texts(ty, rows.clone().map(|row| unsafe { text(row[at + 1], row[*at]) }), nulls),
                false => Ok(fixed(ty, rows.clone(), *at, nulls)),
            }
        };
        self.values.iter().enumerate().map(array).collect()
    }

    /// Converts the accumulators of `rows` to arrays of their portable types.
    ///
    /// # Safety
    /// The rows have this shape, and the stores that their accumulators point into are live.
    pub unsafe fn accumulators<'a>(&self, rows: impl WordRows<'a>) -> Result<Vec<ArrayRef>> {
        let array = |(accumulator, at): &(Accumulator, usize)| {
            let at = self.key_words + at;
            match portable_type(accumulator) {
                _ if let Some(order) = &accumulator.first_row => {
                    let states = Vec::from_iter(rows.clone().map(|row| &row[at..]));
                    // SAFETY: such an accumulator is a row of that layout, whose text is in its store's arena.
                    let fields = unsafe { RowLayout::of_first_row(accumulator).values(states.iter().copied()) }?;
                    let packed = order.pack.run(&Vec::from_iter(fields.into_iter().map(Into::into)), states.len())?;
                    Ok(arrow::compute::nullif(
                        &packed,
                        &BooleanArray::new(bits(rows.clone(), |row| row[at] == 0), None),
                    )?)
                }
                DataType::FixedSizeList(item, size) => {
                    let moments_of = |row: &[u64]| std::array::from_fn(|word| f64::from_bits(row[at + word]));
                    let moments: Vec<[f64; MOMENTS]> = rows.clone().map(moments_of).collect();
                    let moments = Arc::new(Float64Array::from(moments.into_flattened()));
                    Ok(Arc::new(FixedSizeListArray::new(item, size, moments, None)) as _)
                }
                ty if is_text(&ty) => {
                    // SAFETY: such an accumulator is null or points to one of its store's extremes.
                    let kept = rows.clone().map(|row| unsafe { (row[at] as *const Vec<u8>).as_ref() });
                    let nulls = kept.clone().map(|text| text.is_some()).collect();
                    texts(&ty, kept.map(|text| text.map_or(&[][..], Vec::as_slice)), Some(nulls))
                }
                ty => Ok(fixed(&ty, rows.clone(), at, None)),
            }
        };
        self.accumulators.iter().map(array).collect()
    }
}

/// An iterator over rows of words, which can be repeated for each column.
pub(crate) trait WordRows<'a>: ExactSizeIterator<Item = &'a [u64]> + Clone {}
impl<'a, T: ExactSizeIterator<Item = &'a [u64]> + Clone> WordRows<'a> for T {}

/// Packs one bit for each row. `Iterator::collect` would set each bit in memory by itself, several times as slowly.
fn bits<'a>(mut rows: impl WordRows<'a>, bit: impl Fn(&[u64]) -> bool) -> BooleanBuffer {
    BooleanBuffer::collect_bool(rows.len(), |_| rows.next().is_some_and(&bit))
}

fn fixed<'a>(ty: &DataType, rows: impl WordRows<'a>, at: usize, nulls: Option<NullBuffer>) -> ArrayRef {
    macro_rules! array {
        ($type:ty, |$row:ident| $value:expr) => {{
            let values: Vec<_> = rows.map(|$row| $value).collect();
            Arc::new(PrimitiveArray::<$type>::new(values.into(), nulls).with_data_type(ty.clone()))
        }};
    }
    match ty {
        DataType::Boolean => Arc::new(BooleanArray::new(bits(rows, |row| row[at] != 0), nulls)),
        DataType::Int8 => array!(Int8Type, |row| row[at] as i8),
        DataType::Int16 => array!(Int16Type, |row| row[at] as i16),
        DataType::Int32 => array!(Int32Type, |row| row[at] as i32),
        DataType::Date32 => array!(Date32Type, |row| row[at] as i32),
        DataType::Float32 => array!(Float32Type, |row| f32::from_bits(row[at] as u32)),
        DataType::Float64 => array!(Float64Type, |row| f64::from_bits(row[at])),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => array!(TimestampNanosecondType, |row| row[at] as i64),
        DataType::Timestamp(..) => array!(TimestampMicrosecondType, |row| row[at] as i64),
        DataType::Decimal128(..) => array!(Decimal128Type, |row| i128::from(row[at + 1]) << 64 | i128::from(row[at])),
        DataType::Interval(_) => array!(IntervalMonthDayNanoType, |row| {
            IntervalMonthDayNano::new(row[at] as i32, (row[at] >> 32) as i32, row[at + 1] as i64)
        }),
        _ => array!(Int64Type, |row| row[at] as i64),
    }
}

pub(crate) fn too_much_text() -> Error {
    Error::data("one batch of a column has more than 2 GB of text")
}

fn texts<'a>(
    ty: &DataType,
    texts: impl Iterator<Item = &'a [u8]> + Clone,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    let offsets = OffsetBuffer::try_from_lengths(texts.clone().map(<[u8]>::len)).map_err(|_| too_much_text())?;
    let mut bytes = Vec::with_capacity(offsets[offsets.len() - 1] as usize);
    texts.for_each(|text| bytes.extend_from_slice(text));
    Ok(match ty {
        // SAFETY: compiled code makes no text of its own, so each is a whole value of an array or a literal of this type.
        DataType::Utf8 => Arc::new(unsafe { StringArray::new_unchecked(offsets, bytes.into(), nulls) }),
        _ => Arc::new(BinaryArray::try_new(offsets, bytes.into(), nulls)?),
    })
}
