//! Sorting the rows of a frame, by way of key/pointer arrays.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, DynComparator, Int64Array, make_comparator};
use arrow::buffer::ScalarBuffer;
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use tailrace_common::{Result, types};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::{bytes, values};
use tailrace_expr::functions::order::float_ordinal;
use tailrace_expr::{Expr, SortKey};
use tailrace_kernels::{Simd, Sorter};
use tailrace_plan::job::Slot;

/// A word for each row that compares as its value does, and whether unequal values always have
/// unequal words. That of a NULL is anything.
pub fn words(column: &ArrayRef) -> Result<(ScalarBuffer<i64>, bool)> {
    let prefix = |text: Option<&[u8]>| {
        let (mut word, text) = ([0; 8], text.unwrap_or_default());
        word[..text.len().min(8)].copy_from_slice(&text[..text.len().min(8)]);
        i64::from_be_bytes(word) ^ i64::MIN
    };
    Ok(match column.data_type() {
        DataType::Int64 | DataType::Timestamp(..) => (values(column), true),
        DataType::Int32 | DataType::Date32 => {
            (values::<i32>(column).iter().map(|value| i64::from(*value)).collect(), true)
        }
        DataType::Int8 | DataType::Int16 | DataType::Boolean => {
            (values(&types::recast(column, &DataType::Int64)?), true)
        }
        DataType::Float32 | DataType::Float64 => {
            let doubles = types::recast(column, &DataType::Float64)?;
            (doubles.as_primitive::<Float64Type>().unary::<_, Int64Type>(float_ordinal).into_parts().1, true)
        }
        DataType::Decimal128(digits, _) => {
            let clamp = |value: &i128| (*value).clamp(i64::MIN.into(), i64::MAX.into()) as i64;
            (values::<i128>(column).iter().map(clamp).collect(), *digits <= 18)
        }
        DataType::Utf8 | DataType::Binary => (bytes(column).iter().map(prefix).collect(), false),
        _ => (vec![0; column.len()].into(), false),
    })
}

/// An order of a frame's rows: a word for each, and what settles equal words.
pub struct Order {
    pub words: ScalarBuffer<i64>,
    rest: Vec<DynComparator>,
    places: Option<ScalarBuffer<i64>>,
}

impl Order {
    /// By `keys`, which are slots, and then by place.
    pub fn new(frame: &Batch, keys: &[SortKey], place: Option<Slot>) -> Result<Order> {
        let places = place.map(|place| Result::<_>::Ok(values(frame.column(place)?))).transpose()?;
        let (mut first, mut rest) = (None, vec![]);
        for key in keys {
            let mut column = frame.value(&key.value)?.clone();
            if first.is_none() {
                let (mut own, exact) = words(&column)?;
                if key.descending || column.null_count() > 0 {
                    let null = if key.nulls_first { i64::MIN } else { i64::MAX };
                    let (flip, nulls) = (-i64::from(key.descending), column.nulls());
                    let word = |(row, word): (usize, &i64)| {
                        if nulls.is_some_and(|nulls| nulls.is_null(row)) { null } else { word ^ flip }
                    };
                    own = if nulls.is_some() {
                        own.iter().enumerate().map(word).collect()
                    } else {
                        own.iter().map(|word| word ^ flip).collect()
                    };
                }
                first = Some(own);
                if exact && column.null_count() == 0 {
                    continue;
                }
            }
            if column.data_type().is_floating() {
                column = Arc::new(Int64Array::new(words(&column)?.0, column.nulls().cloned()));
            }
            rest.push(make_comparator(
                &column,
                &column,
                SortOptions { descending: key.descending, nulls_first: key.nulls_first },
            )?);
        }
        Ok(Order { words: first.or(places.clone()).unwrap_or_else(|| vec![0; frame.rows].into()), rest, places })
    }

    fn rest(&self, a: usize, b: usize) -> Ordering {
        self.rest.iter().map(|compare| compare(a, b)).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }

    fn tie(&self, a: usize, b: usize) -> Ordering {
        self.rest(a, b).then_with(|| self.places.as_ref().map_or(Ordering::Equal, |places| places[a].cmp(&places[b])))
    }

    /// Whether the keys of two rows are equal.
    #[inline]
    pub fn are_peers(&self, a: u32, b: u32) -> bool {
        self.words[a as usize] == self.words[b as usize] && self.rest(a as usize, b as usize).is_eq()
    }

    /// See [`Sorter::sort`].
    pub fn sort(&self, sorter: &mut Sorter, rows: &mut [u32], wanted: usize) -> usize {
        sorter.sort(rows, &self.words, wanted, |a, b| self.tie(a, b))
    }

    /// Numbers the rows' keys in order. Gives the number of each row's, and a row of each.
    pub fn group(&self, sorter: &mut Sorter) -> (Vec<u32>, Vec<u32>) {
        let (mut rows, mut ids) = (Vec::from_iter(0..self.words.len() as u32), vec![0; self.words.len()]);
        self.sort(sorter, &mut rows, usize::MAX);
        let mut count = 0;
        for at in 0..rows.len() {
            let row = rows[at];
            count += usize::from(at == 0 || !self.are_peers(rows[count - 1], row));
            (rows[count - 1], ids[row as usize]) = (row, count as u32 - 1);
        }
        rows.truncate(count);
        (ids, rows)
    }

    fn is_sorted(&self, simd: Simd) -> bool {
        let (words, (never_falls, always_rises)) = (&self.words, simd.ascends(&self.words));
        let ties_are_in_order = || match (&self.rest[..], &self.places) {
            ([], None) => true,
            ([], Some(places)) if simd.ascends(places).0 => true,
            _ => (1..words.len()).all(|row| words[row - 1] < words[row] || self.tie(row - 1, row).is_le()),
        };
        always_rises || (never_falls && ties_are_in_order())
    }
}

/// The order by a slot of 64-bit integers.
pub fn by(slot: Slot) -> SortKey {
    SortKey::ascending(Expr::column(slot, DataType::Int64))
}

/// A frame's rows in order. Rows that tie keep theirs.
pub fn sorted(frame: Batch, keys: &[SortKey], place: Option<Slot>, sorter: &mut Sorter) -> Result<Batch> {
    let order = Order::new(&frame, keys, place)?;
    if order.is_sorted(sorter.simd) {
        return Ok(frame);
    }
    let mut rows: Vec<u32> = (0..frame.rows as u32).collect();
    order.sort(sorter, &mut rows, usize::MAX);
    frame.reordered(rows)
}
