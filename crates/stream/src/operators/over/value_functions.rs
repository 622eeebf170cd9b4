//! The value window functions, which return the value of another row: `LAG`, `LEAD`, and the first, last and nth value.

use std::collections::VecDeque;

use arrow::array::{Array, ArrayRef, AsArray};
use tailrace_common::Result;
use tailrace_exec::accumulators::queues::{Span, entry, gather};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::{integer_lists, lists, read_integer_lists};
use tailrace_exec::memory::vector_bytes;
use tailrace_exec::row_store::{NOWHERE, RowStore};
use tailrace_plan::over::ValueFunction;

use crate::operators::sort::order::PartitionedBatch;

/// The rows whose value a function may still return.
#[derive(Default)]
pub struct ValueCandidates {
    store: RowStore,
    /// For each key, the positions and pointers of those rows.
    keys: Vec<VecDeque<(u64, u64)>>,
}

impl ValueCandidates {
    pub fn size_bytes(&self) -> usize {
        self.store.size_bytes()
            + vector_bytes(&self.keys)
            + self.keys.iter().map(|kept| 16 * kept.capacity()).sum::<usize>()
    }

    /// Returns the function's value for the arranged rows at `positions`, given the frame of each arranged row.
    pub fn evaluate(
        &mut self,
        function: &ValueFunction,
        partitioned: &PartitionedBatch,
        spans: &[Span],
        positions: &[u32],
    ) -> Result<ArrayRef> {
        let column = partitioned.batch.value(&function.value)?;
        if partitioned.is_whole {
            self.store = RowStore::default();
        }
        let nulls = column.logical_nulls().filter(|_| function.skips_nulls);
        let first = self.store.push(Batch::new([(0, column.clone())], column.len()))?;
        let mut chosen = Vec::with_capacity(spans.len());
        for segment in &partitioned.segments {
            let kept = entry(&mut self.keys, segment.key, segment.before == 0);
            let rows = (segment.before..).zip(&partitioned.rows[segment.rows.clone()]);
            let counted = rows.filter(|(_, row)| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(**row as usize)));
            kept.extend(counted.map(|(position, row)| (position, first + u64::from(*row))));
            for span in &spans[segment.rows.clone()] {
                let within =
                    |kept: &VecDeque<(u64, u64)>, index: usize| kept.get(index).is_some_and(|(at, _)| *at < span.end);
                while kept.front().is_some_and(|(at, _)| *at < span.start)
                    || (function.from_end && within(kept, function.skipped + 1))
                {
                    kept.pop_front();
                }
                chosen.push(if within(kept, function.skipped) {
                    kept[if function.from_end { 0 } else { function.skipped }].1
                } else {
                    NOWHERE
                });
            }
            if function.frame.start.is_none() && !function.from_end {
                kept.truncate(function.skipped + 1);
            }
        }
        let chosen: Vec<u64> = positions.iter().map(|position| chosen[*position as usize]).collect();
        let (_, results) = self.store.gather(&chosen, &[0], |_| column.data_type().clone())?.remove(0);
        if !partitioned.is_whole && self.store.is_due() {
            let keys = self.keys.len();
            self.store.compact(self.keys.iter_mut().flatten().map(|(_, pointer)| pointer).collect(), keys)?;
        }
        Ok(results)
    }

    /// Keeps only the given keys, and renumbers them in the given order.
    pub fn gather(&mut self, ids: &[u32]) {
        gather(&mut self.keys, ids);
    }

    /// Returns the positions and values of the rows of keys `0..keys`.
    pub fn export(&mut self, function: &ValueFunction, keys: usize) -> Result<[ArrayRef; 2]> {
        self.keys.resize_with(keys, VecDeque::new);
        let pointers: Vec<u64> = self.keys.iter().flatten().map(|(_, pointer)| *pointer).collect();
        let (_, values) = self.store.gather(&pointers, &[0], |_| function.value.ty.clone())?.remove(0);
        let positions = integer_lists(self.keys.iter().map(|kept| kept.iter().map(|(position, _)| *position as i64)));
        Ok([positions, lists(values, self.keys.iter().map(VecDeque::len).collect())?])
    }

    pub fn import(&mut self, [positions, values]: &[ArrayRef; 2]) -> Result<()> {
        let values = values.as_list::<i32>();
        let first = self.store.push(Batch::new([(0, values.values().clone())], values.values().len()))?;
        let kept = |(positions, start): (&[i64], &i32)| {
            positions.iter().map(|at| *at as u64).zip(first + *start as u64..).collect()
        };
        self.keys = read_integer_lists(positions).zip(values.offsets().iter()).map(kept).collect();
        Ok(())
    }
}
