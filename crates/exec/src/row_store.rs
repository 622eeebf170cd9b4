//! Keeps rows in the batches that they came in, so that operators can work on pointers and copy whole rows last.

use std::collections::VecDeque;
use std::ops::Range;

use arrow::array::{Array, ArrayRef, UInt32Array, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{interleave, take};
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_plan::job::Slot;

use crate::batch::Batch;

/// The pointer to no row. Gathering it gives NULLs.
pub const NOWHERE: u64 = u64::MAX;

/// Rows that are addressed by pointers, which count up from 0 in the order that the rows were added.
#[derive(Default)]
pub struct RowStore {
    /// Each batch, with the pointer of its first row.
    batches: VecDeque<(u64, Batch)>,
    next: u64,
    /// The number of pointers or keys that the last compaction went through.
    compacted: usize,
}

impl RowStore {
    /// Adds rows, and returns the pointer of the first.
    pub fn push(&mut self, mut batch: Batch) -> Result<u64> {
        const FEW_ROWS: usize = 1024;
        let (pointer, mut first) = (self.next, self.next);
        self.next += batch.rows as u64;
        // Small batches are joined as they double, so that there are never many.
        while let Some((start, earlier)) =
            self.batches.pop_back_if(|(_, earlier)| earlier.rows <= batch.rows && batch.rows < FEW_ROWS)
        {
            (first, batch) = (start, Batch::concat(vec![earlier, batch])?);
        }
        self.batches.extend((batch.rows > 0).then_some((first, batch)));
        Ok(pointer)
    }

    /// Returns the memory that the rows take.
    pub fn size_bytes(&self) -> usize {
        self.batches.iter().map(|(_, batch)| batch.size_bytes()).sum()
    }

    /// Frees the batches whose rows are all before a pointer.
    pub fn free_before(&mut self, pointer: u64) {
        while self.batches.pop_front_if(|(first, batch)| *first + batch.rows as u64 <= pointer).is_some() {}
    }

    fn type_of(&self, slot: Slot) -> Option<DataType> {
        Some(self.batches.front()?.1.columns.get(&slot)?.data_type().clone())
    }

    fn batch_of(&self, pointer: u64) -> usize {
        self.batches.partition_point(|(first, _)| *first <= pointer).saturating_sub(1)
    }

    /// Returns the batches that hold a range of pointers, each with the range of its rows.
    pub fn parts(&self, rows: Range<u64>) -> impl Iterator<Item = (&Batch, Range<usize>)> {
        let batches = self.batches.range(self.batch_of(rows.start)..);
        let Range { start, end } = rows;
        batches.take_while(move |(first, _)| *first < end && start < end).map(move |(first, batch)| {
            (batch, start.saturating_sub(*first) as usize..batch.rows.min((end - first) as usize))
        })
    }

    /// Copies some columns of the rows at `pointers`. `ty` gives a column's type when the store is empty.
    pub fn gather(
        &self,
        pointers: &[u64],
        slots: &[Slot],
        ty: impl Fn(Slot) -> DataType,
    ) -> Result<Vec<(Slot, ArrayRef)>> {
        if slots.is_empty() || pointers.is_empty() {
            return Ok(slots
                .iter()
                .map(|slot| (*slot, new_null_array(&self.type_of(*slot).unwrap_or_else(|| ty(*slot)), 0)))
                .collect());
        }
        let has_gaps = pointers.contains(&NOWHERE);
        if let (1, Some((first, batch))) = (self.batches.len(), self.batches.front()) {
            if !has_gaps && pointers.is_sorted_by(|a, b| a + 1 == *b) {
                let run = |slot: &Slot| {
                    Ok((*slot, batch.column(*slot)?.slice((pointers[0] - first) as usize, pointers.len())))
                };
                return slots.iter().map(run).collect();
            }
            let row = |pointer: &u64| if *pointer == NOWHERE { 0 } else { (pointer - first) as u32 };
            let nulls = has_gaps.then(|| BooleanBuffer::collect_bool(pointers.len(), |at| pointers[at] != NOWHERE));
            let rows = UInt32Array::new(pointers.iter().map(row).collect(), nulls.map(Into::into));
            return slots.iter().map(|slot| Ok((*slot, take(batch.column(*slot)?, &rows, None)?))).collect();
        }
        // Only the batches that are pointed to are interleaved. Number 0 stands for `NOWHERE`.
        let mut numbers = vec![0; self.batches.len()];
        let mut used = vec![];
        let mut recent = (0, 0..0);
        let mut locate = |pointer: &u64| {
            if *pointer == NOWHERE {
                return (0, 0);
            }
            if !recent.1.contains(pointer) {
                let index = self.batch_of(*pointer);
                let (first, batch) = &self.batches[index];
                if numbers[index] == 0 {
                    used.push(batch);
                    numbers[index] = used.len();
                }
                recent = (numbers[index], *first..first + batch.rows as u64);
            }
            (recent.0, (pointer - recent.1.start) as usize)
        };
        let positions: Vec<(usize, usize)> = pointers.iter().map(&mut locate).collect();
        let column = |slot: &Slot| {
            let arrays =
                used.iter().map(|batch| Ok(batch.column(*slot)?.as_ref())).collect::<Result<Vec<&dyn Array>>>()?;
            let ty = self.type_of(*slot).unwrap_or_else(|| ty(*slot));
            let none = new_null_array(&ty, usize::from(has_gaps));
            Ok((*slot, interleave(&[&[none.as_ref()], &arrays[..]].concat(), &positions)?))
        };
        slots.iter().map(column).collect()
    }

    /// Copies every column of the rows at `pointers`.
    pub fn rows(&self, pointers: &[u64]) -> Result<Batch> {
        let slots: Vec<Slot> =
            self.batches.front().iter().flat_map(|(_, batch)| batch.columns.keys().copied()).collect();
        Ok(Batch::new(self.gather(pointers, &slots, |_| DataType::Null)?, pointers.len()))
    }

    /// Returns true if enough rows have been added since the last compaction to pay for another.
    pub fn is_due(&self) -> bool {
        const ALWAYS_KEPT: usize = 1 << 16;
        self.batches.front().is_some_and(|(first, _)| (self.next - first) as usize > 2 * self.compacted + ALWAYS_KEPT)
    }

    /// Keeps only the rows at `pointers`, and updates the pointers. `keys` is the number of keys that the caller went
    /// through to collect them, which counts towards the cost.
    pub fn compact(&mut self, mut pointers: Vec<&mut u64>, keys: usize) -> Result<()> {
        const BATCH_ROWS: usize = 1 << 16;
        pointers.retain(|pointer| **pointer != NOWHERE);
        let mut kept = RowStore { compacted: pointers.len().max(keys), ..RowStore::default() };
        for some in pointers.chunks_mut(BATCH_ROWS) {
            let old: Vec<u64> = some.iter().map(|pointer| **pointer).collect();
            let first = kept.push(self.rows(&old)?)?;
            some.iter_mut().zip(first..).for_each(|(pointer, new)| **pointer = new);
        }
        *self = kept;
        Ok(())
    }
}
