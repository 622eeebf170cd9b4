//! Gives each row of a batch a slot that its key decides, if the keys are dictionary codes or integers in small ranges.
//!
//! The ranges are those of the one batch, so this follows the data with no guard and no state.

use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use arrow::compute::{max, min};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Date32Type, Int16Type, Int32Type, Int64Type};

/// The slots of a batch's rows. Rows with one slot have one key, but one key may have several slots.
pub(super) struct Slots {
    pub of_rows: Vec<u32>,
    /// A number greater than every slot.
    pub count: usize,
    max_count: usize,
}

impl Slots {
    /// Returns the slots of some keys, if those are few enough to spare much hashing.
    pub fn of(keys: &[ArrayRef], rows: usize) -> Option<Slots> {
        const MIN_ROWS: usize = 256;
        let max_count = match keys {
            // A dictionary is as long as a whole file's values, of which a batch may use only a few.
            [key] if key.as_any_dictionary_opt().is_some() => 4 * rows,
            [_, _, ..] if rows >= MIN_ROWS => rows / 2,
            _ => return None,
        };
        if keys.iter().any(|key| *key.data_type() == DataType::Utf8) {
            return None;
        }
        let mut slots = Slots { of_rows: vec![], count: 1, max_count: max_count.min(u32::MAX as usize) };
        for key in keys {
            match key.data_type() {
                DataType::Dictionary(..) => slots.add(key.as_dictionary_opt::<Int32Type>()?.keys())?,
                DataType::Int16 => slots.add(key.as_primitive::<Int16Type>())?,
                DataType::Int32 => slots.add(key.as_primitive::<Int32Type>())?,
                DataType::Int64 => slots.add(key.as_primitive::<Int64Type>())?,
                DataType::Date32 => slots.add(key.as_primitive::<Date32Type>())?,
                _ => return None,
            }
        }
        Some(slots)
    }

    /// Adds an axis for a column, on which NULL comes after the greatest value.
    fn add<T: ArrowPrimitiveType<Native: Into<i64>>>(&mut self, values: &PrimitiveArray<T>) -> Option<()> {
        let (least, greatest): (i64, i64) = min(values).zip(max(values)).map_or((0, 0), |(a, b)| (a.into(), b.into()));
        let span = usize::try_from(greatest.abs_diff(least)).ok()?;
        let extent = span.checked_add(1 + usize::from(values.null_count() > 0))?;
        self.count = self.count.checked_mul(extent).filter(|count| *count <= self.max_count)?;
        self.of_rows.resize(values.len(), 0);
        let extent = extent as u32;
        let offsets = values.values().iter().map(|value| (*value).into().wrapping_sub(least) as u32);
        let slots = self.of_rows.iter_mut().zip(offsets);
        match values.nulls().filter(|nulls| nulls.null_count() > 0) {
            None => slots.for_each(|(slot, offset)| *slot = *slot * extent + offset),
            Some(nulls) => slots.zip(nulls).for_each(|((slot, offset), is_valid)| {
                *slot = *slot * extent + if is_valid { offset } else { extent - 1 };
            }),
        }
        Some(())
    }

    /// Returns the first row of each slot that is used, in ascending order.
    pub fn first_rows(&self) -> Vec<u32> {
        const CHUNK_ROWS: usize = 256;
        let mut is_used = vec![false; self.count];
        let mut rows = vec![0; self.count.min(self.of_rows.len()) + 1];
        let mut found = 0;
        for (slots, start) in self.of_rows.chunks(CHUNK_ROWS).zip((0..).step_by(CHUNK_ROWS)) {
            for (slot, row) in slots.iter().zip(start..) {
                rows[found] = row;
                found += usize::from(!std::mem::replace(&mut is_used[*slot as usize], true));
            }
            if found == self.count {
                break;
            }
        }
        rows.truncate(found);
        rows
    }
}
