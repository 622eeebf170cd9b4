//! The value of another row in a frame: `LAG`, `LEAD`, and the first, last and nth value.

use std::collections::VecDeque;

use arrow::array::{Array, ArrayRef, AsArray};
use tailrace_common::Result;
use tailrace_exec::accumulators::queues::{Span, entry, gather};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::{integer_lists, lists, read_integer_lists};
use tailrace_exec::memory::vector_bytes;
use tailrace_exec::row_store::{NOWHERE, RowStore};
use tailrace_plan::over::ValueFunction;

use crate::operators::over::partitioner::Arranged;

/// The rows that a pick may still choose.
#[derive(Default)]
pub struct Picker {
    store: RowStore,
    /// For each key, their positions and their pointers.
    keys: Vec<VecDeque<(u64, u64)>>,
}

impl Picker {
    pub fn size_bytes(&self) -> usize {
        self.store.size_bytes()
            + vector_bytes(&self.keys)
            + self.keys.iter().map(|kept| 16 * kept.capacity()).sum::<usize>()
    }

    /// The chosen values, for the arranged rows at `positions`.
    pub fn pick(
        &mut self,
        pick: &ValueFunction,
        batch: &Arranged,
        spans: &[Span],
        positions: &[u32],
    ) -> Result<ArrayRef> {
        let column = batch.frame.value(&pick.value)?;
        if batch.is_whole {
            self.store = RowStore::default();
        }
        let nulls = column.logical_nulls().filter(|_| pick.skips_nulls);
        let (first, mut chosen) =
            (self.store.push(Batch::new([(0, column.clone())], column.len()))?, Vec::with_capacity(spans.len()));
        for segment in &batch.segments {
            let kept = entry(&mut self.keys, segment.key, segment.before == 0);
            let rows = (segment.before..).zip(&batch.rows[segment.rows.clone()]);
            let counted = rows.filter(|(_, row)| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(**row as usize)));
            kept.extend(counted.map(|(position, row)| (position, first + u64::from(*row))));
            for span in &spans[segment.rows.clone()] {
                let within =
                    |kept: &VecDeque<(u64, u64)>, index: usize| kept.get(index).is_some_and(|(at, _)| *at < span.end);
                while kept.front().is_some_and(|(at, _)| *at < span.start)
                    || (pick.from_end && within(kept, pick.skipped + 1))
                {
                    kept.pop_front();
                }
                chosen.push(if within(kept, pick.skipped) {
                    kept[if pick.from_end { 0 } else { pick.skipped }].1
                } else {
                    NOWHERE
                });
            }
            if pick.frame.start.is_none() && !pick.from_end {
                kept.truncate(pick.skipped + 1);
            }
        }
        let chosen: Vec<u64> = positions.iter().map(|position| chosen[*position as usize]).collect();
        let (_, picked) = self.store.gather(&chosen, &[0], |_| column.data_type().clone())?.remove(0);
        if !batch.is_whole && self.store.is_due() {
            let keys = self.keys.len();
            self.store.compact(self.keys.iter_mut().flatten().map(|(_, pointer)| pointer).collect(), keys)?;
        }
        Ok(picked)
    }

    pub fn gather(&mut self, ids: &[u32]) {
        gather(&mut self.keys, ids);
    }

    /// The positions and the values of the rows of the first so many keys.
    pub fn export(&mut self, pick: &ValueFunction, keys: usize) -> Result<[ArrayRef; 2]> {
        self.keys.resize_with(keys, VecDeque::new);
        let pointers: Vec<u64> = self.keys.iter().flatten().map(|(_, pointer)| *pointer).collect();
        let (_, values) = self.store.gather(&pointers, &[0], |_| pick.value.ty.clone())?.remove(0);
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
