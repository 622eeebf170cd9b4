//! Batches of rows that are kept, and pointers to their rows.

use std::collections::VecDeque;
use std::ops::Range;

use arrow::array::{Array, ArrayRef, UInt32Array, new_null_array};
use arrow::compute::{interleave, take};
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_plan::job::Slot;

use crate::frame::Frame;

/// The pointer to no row. Its columns are NULL.
pub const NOWHERE: u64 = u64::MAX;

/// Rows, each of which has the pointer after that of the one before.
#[derive(Default)]
pub struct Store {
    /// Each batch, with the pointer of its first row.
    batches: VecDeque<(u64, Frame)>,
    next: u64,
    /// What the last compaction had to look at.
    compacted: usize,
}

impl Store {
    /// Keeps rows, and gives the pointer of the first.
    pub fn push(&mut self, mut frame: Frame) -> Result<u64> {
        const FEW_ROWS: usize = 1024;
        let (own, mut first) = (self.next, self.next);
        self.next += frame.rows as u64;
        // Small batches are joined as they double, so that there are never many.
        while let Some((start, earlier)) =
            self.batches.pop_back_if(|(_, earlier)| earlier.rows <= frame.rows && frame.rows < FEW_ROWS)
        {
            (first, frame) = (start, Frame::concat(vec![earlier, frame])?);
        }
        self.batches.extend((frame.rows > 0).then_some((first, frame)));
        Ok(own)
    }

    pub fn size_bytes(&self) -> usize {
        self.batches.iter().map(|(_, frame)| frame.size_bytes()).sum()
    }

    /// Frees the batches whose rows are all before a pointer.
    pub fn free_before(&mut self, pointer: u64) {
        while self.batches.pop_front_if(|(first, frame)| *first + frame.rows as u64 <= pointer).is_some() {}
    }

    fn type_of(&self, slot: Slot) -> Option<DataType> {
        Some(self.batches.front()?.1.columns.get(&slot)?.data_type().clone())
    }

    fn batch_of(&self, pointer: u64) -> usize {
        self.batches.partition_point(|(first, _)| *first <= pointer).saturating_sub(1)
    }

    /// The batches that hold a range of rows, and which of their rows those are.
    pub fn parts(&self, rows: Range<u64>) -> impl Iterator<Item = (&Frame, Range<usize>)> {
        let (batches, Range { start, end }) = (self.batches.range(self.batch_of(rows.start)..), rows);
        batches.take_while(move |(first, _)| *first < end && start < end).map(move |(first, frame)| {
            (frame, start.saturating_sub(*first) as usize..frame.rows.min((end - first) as usize))
        })
    }

    /// Some columns of the rows that pointers point to. `ty` gives a column's type.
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
        if let (1, Some((first, frame)), false) =
            (self.batches.len(), self.batches.front(), pointers.contains(&NOWHERE))
        {
            if pointers.is_sorted_by(|a, b| a + 1 == *b) {
                let run = |slot: &Slot| {
                    Ok((*slot, frame.column(*slot)?.slice((pointers[0] - first) as usize, pointers.len())))
                };
                return slots.iter().map(run).collect();
            }
            let rows = UInt32Array::from_iter_values(pointers.iter().map(|pointer| (pointer - first) as u32));
            return slots.iter().map(|slot| Ok((*slot, take(frame.column(*slot)?, &rows, None)?))).collect();
        }
        // Only the batches that are pointed to take part. The first stands for no row.
        let (mut numbers, mut used, mut recent) = (vec![0; self.batches.len()], vec![], (0, 0..0));
        let mut locate = |pointer: &u64| {
            if *pointer == NOWHERE {
                return (0, 0);
            }
            if !recent.1.contains(pointer) {
                let batch = self.batch_of(*pointer);
                let (first, frame) = &self.batches[batch];
                if numbers[batch] == 0 {
                    used.push(frame);
                    numbers[batch] = used.len();
                }
                recent = (numbers[batch], *first..first + frame.rows as u64);
            }
            (recent.0, (pointer - recent.1.start) as usize)
        };
        let places: Vec<(usize, usize)> = pointers.iter().map(&mut locate).collect();
        let column = |slot: &Slot| {
            let arrays =
                used.iter().map(|frame| Ok(frame.column(*slot)?.as_ref())).collect::<Result<Vec<&dyn Array>>>()?;
            let ty = self.type_of(*slot).unwrap_or_else(|| ty(*slot));
            let none = new_null_array(&ty, usize::from(pointers.contains(&NOWHERE)));
            Ok((*slot, interleave(&[&[none.as_ref()], &arrays[..]].concat(), &places)?))
        };
        slots.iter().map(column).collect()
    }

    /// Every column of some rows.
    pub fn rows(&self, pointers: &[u64]) -> Result<Frame> {
        let slots: Vec<Slot> =
            self.batches.front().iter().flat_map(|(_, frame)| frame.columns.keys().copied()).collect();
        Ok(Frame::new(self.gather(pointers, &slots, |_| DataType::Null)?, pointers.len()))
    }

    /// Whether so many rows have come since the last compaction that another would pay.
    pub fn is_due(&self) -> bool {
        const ALWAYS_KEPT: usize = 1 << 16;
        self.batches.front().is_some_and(|(first, _)| (self.next - first) as usize > 2 * self.compacted + ALWAYS_KEPT)
    }

    /// Keeps only the rows that these pointers, which belong to so many keys, point to. It renumbers them.
    pub fn compact(&mut self, mut pointers: Vec<&mut u64>, keys: usize) -> Result<()> {
        const BATCH_ROWS: usize = 1 << 16;
        pointers.retain(|pointer| **pointer != NOWHERE);
        let mut kept = Store { compacted: pointers.len().max(keys), ..Store::default() };
        for some in pointers.chunks_mut(BATCH_ROWS) {
            let old: Vec<u64> = some.iter().map(|pointer| **pointer).collect();
            let first = kept.push(self.rows(&old)?)?;
            some.iter_mut().zip(first..).for_each(|(pointer, new)| **pointer = new);
        }
        *self = kept;
        Ok(())
    }
}
