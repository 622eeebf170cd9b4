//! Sorts the rows of a batch by way of key/pointer arrays.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{Array, DynComparator, Int64Array, make_comparator};
use arrow::buffer::ScalarBuffer;
use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::{values, words};
use tailrace_exec::frame_bounds::Segment;
use tailrace_expr::{Expr, SortKey};
use tailrace_kernels::{Simd, Sorter};
use tailrace_plan::job::Slot;

/// A batch whose rows are listed key by key, and in order within each key.
pub struct PartitionedBatch {
    pub batch: Batch,
    /// The batch's rows, key by key.
    pub rows: Vec<u32>,
    pub segments: Vec<Segment>,
    pub order: Order,
    /// Whether the batch has all the rows of its keys.
    pub is_whole: bool,
}

/// An order of a batch's rows: a word for each row, and the comparators that break ties between equal words.
pub struct Order {
    pub words: ScalarBuffer<i64>,
    rest: Vec<DynComparator>,
    sequence_numbers: Option<ScalarBuffer<i64>>,
}

impl Order {
    /// Orders by `keys`, which must be slots, and then by the slot of sequence numbers.
    pub fn new(batch: &Batch, keys: &[SortKey], sequence_slot: Option<Slot>) -> Result<Order> {
        let sequence_numbers =
            sequence_slot.map(|sequence_slot| Result::<_>::Ok(values(batch.column(sequence_slot)?))).transpose()?;
        let mut first = None;
        let mut rest = vec![];
        for key in keys {
            let mut column = batch.value(&key.value)?.clone();
            if first.is_none() {
                let (mut key_words, exact) = words(&column)?;
                if key.descending || column.null_count() > 0 {
                    let null = if key.nulls_first { i64::MIN } else { i64::MAX };
                    let flip = -i64::from(key.descending);
                    let nulls = column.nulls();
                    let word = |(row, word): (usize, &i64)| {
                        if nulls.is_some_and(|nulls| nulls.is_null(row)) { null } else { word ^ flip }
                    };
                    key_words = if nulls.is_some() {
                        key_words.iter().enumerate().map(word).collect()
                    } else {
                        key_words.iter().map(|word| word ^ flip).collect()
                    };
                }
                first = Some(key_words);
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
        Ok(Order {
            words: first.or(sequence_numbers.clone()).unwrap_or_else(|| vec![0; batch.rows].into()),
            rest,
            sequence_numbers,
        })
    }

    fn rest(&self, a: usize, b: usize) -> Ordering {
        self.rest.iter().map(|compare| compare(a, b)).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }

    fn tie(&self, a: usize, b: usize) -> Ordering {
        self.rest(a, b).then_with(|| {
            self.sequence_numbers
                .as_ref()
                .map_or(Ordering::Equal, |sequence_numbers| sequence_numbers[a].cmp(&sequence_numbers[b]))
        })
    }

    /// Returns true if two rows have equal sort keys.
    #[inline]
    pub fn are_peers(&self, a: u32, b: u32) -> bool {
        self.words[a as usize] == self.words[b as usize] && self.rest(a as usize, b as usize).is_eq()
    }

    /// Sorts row numbers in this order, as [`Sorter::sort`] does.
    pub fn sort(&self, sorter: &mut Sorter, rows: &mut [u32], wanted: usize) -> usize {
        sorter.sort(rows, &self.words, wanted, |a, b| self.tie(a, b))
    }

    /// Numbers the distinct sort keys in order. Returns the number of each row's key, and one row for each key.
    pub fn group(&self, sorter: &mut Sorter) -> (Vec<u32>, Vec<u32>) {
        let mut rows = Vec::from_iter(0..self.words.len() as u32);
        let mut ids = vec![0; self.words.len()];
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
        let words = &self.words;
        let (never_falls, always_rises) = simd.ascends(&self.words);
        let ties_are_in_order = || match (&self.rest[..], &self.sequence_numbers) {
            ([], None) => true,
            ([], Some(sequence_numbers)) if simd.ascends(sequence_numbers).0 => true,
            _ => (1..words.len()).all(|row| words[row - 1] < words[row] || self.tie(row - 1, row).is_le()),
        };
        always_rises || (never_falls && ties_are_in_order())
    }
}

/// Returns the ascending sort key of a slot of 64-bit integers.
pub fn by(slot: Slot) -> SortKey {
    SortKey::ascending(Expr::column(slot, DataType::Int64))
}

/// Sorts a batch by `keys` and then by sequence number. The sort is stable.
pub fn sorted(batch: Batch, keys: &[SortKey], sequence_slot: Option<Slot>, sorter: &mut Sorter) -> Result<Batch> {
    let order = Order::new(&batch, keys, sequence_slot)?;
    if order.is_sorted(sorter.simd) {
        return Ok(batch);
    }
    let mut rows: Vec<u32> = (0..batch.rows as u32).collect();
    order.sort(sorter, &mut rows, usize::MAX);
    batch.reordered(rows)
}
