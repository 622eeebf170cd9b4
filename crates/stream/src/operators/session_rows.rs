//! The rows of sessions, for a query that needs more of them than aggregates by their keys.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::Int64Array;
use tailrace_common::Result;
use tailrace_exec::accumulators::queues::{entry, gather};
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::{Size, Spillable, vector_bytes};
use tailrace_exec::row_store::RowStore;
use tailrace_exec::stages::StageContext;
use tailrace_jit::Scope;
use tailrace_kernels::{Simd, Sorter};
use tailrace_plan::job::Slot;
use tailrace_plan::window::FINAL_WATERMARK;

use crate::operators::sort::time_buffer::{BATCH_ROWS, Sequencer, complete_through, next_batch};
use crate::operators::{Operator, Reached, Station, window_bounds};
use crate::state::disk::Run;
use crate::state::keys::{Keyed, renumbering};
use crate::state::portable::{Partials, Saved};

pub struct SessionRows {
    gap: i64,
    waiting: Sequencer,
    sorter: Sorter,
    scope: Arc<Scope>,
    bounds: Vec<Slot>,
    /// The slots of the rows that the results have.
    kept: Vec<Slot>,
    /// A key lasts until the end of its open session.
    keys: Keyed,
    /// For each key, the start of that session and its rows.
    open: Vec<(i64, Vec<u64>)>,
    /// Where sessions have been due to end, in order, with their keys.
    ends: VecDeque<(i64, u32)>,
    store: RowStore,
}

#[derive(Default)]
struct Closed {
    pointers: Vec<u64>,
    starts: Vec<i64>,
    ends: Vec<i64>,
}

impl SessionRows {
    pub fn new(station: &Station, gap: i64, scope: &Arc<Scope>, simd: Simd) -> SessionRows {
        SessionRows {
            gap,
            waiting: Sequencer::new(station, 0),
            sorter: Sorter::new(simd),
            scope: scope.clone(),
            bounds: station.results.clone(),
            kept: station.needed(0),
            keys: Keyed::new(&station.code),
            open: vec![],
            ends: VecDeque::new(),
            store: RowStore::default(),
        }
    }

    /// Closes the sessions that end before a time, until there are `most` rows.
    fn close(&mut self, time: i64, closed: &mut Closed, most: usize) {
        while let Some((end, key)) = self.ends.pop_front_if(|(end, _)| *end < time && closed.pointers.len() < most) {
            if self.keys.until[key as usize] == end {
                let (start, pointers) = std::mem::take(&mut self.open[key as usize]);
                closed.pointers.extend(pointers);
                closed.starts.resize(closed.pointers.len(), start);
                closed.ends.resize(closed.pointers.len(), end);
            }
        }
    }
}

impl Spillable for SessionRows {
    fn size(&self) -> Size {
        let open =
            vector_bytes(&self.open) + self.open.iter().map(|(_, pointers)| vector_bytes(pointers)).sum::<usize>();
        Size::pinned(self.keys.size_bytes() + open + 16 * self.ends.capacity() + self.store.size_bytes())
            + Size::movable(self.waiting.hot_bytes())
    }

    fn spill(&mut self) -> Result<()> {
        self.waiting.spill(&mut self.sorter)
    }
}

impl Operator for SessionRows {
    fn accept(&mut self, _: usize, rows: Partials) -> Result<()> {
        self.waiting.accept(rows);
        Ok(())
    }

    fn next(&mut self, reached: Reached, _: &mut StageContext) -> Result<Option<Batch>> {
        let mut closed = Closed::default();
        if let Some(last) = next_batch(&[&self.waiting], complete_through(reached.watermark)) {
            let frame = self.waiting.take_in_order(last, &[], &mut self.sorter)?;
            let (times, ids) = (self.waiting.times(&frame), self.keys.identify(&frame, &self.waiting.side.keys)?);

            for ((time, key), pointer) in times.iter().zip(ids).zip(self.store.push(frame)?..) {
                self.close(*time, &mut closed, usize::MAX);
                let ((start, pointers), end) = (entry(&mut self.open, key, false), time + self.gap);
                *start = if pointers.is_empty() { *time } else { *start };
                pointers.push(pointer);
                if std::mem::replace(&mut self.keys.until[key as usize], end) != end {
                    self.ends.push_back((end, key));
                }
            }
        } else {
            self.close(reached.watermark, &mut closed, BATCH_ROWS);
            if closed.pointers.is_empty() {
                return Ok(None);
            }
        }
        let ty = |slot: Slot| self.scope.slots[slot].ty.clone();
        let mut results = Batch::new(self.store.gather(&closed.pointers, &self.kept, ty)?, closed.pointers.len());
        let bounds =
            window_bounds(Int64Array::from(closed.starts), Int64Array::from(closed.ends), &ty(self.bounds[0]))?;
        results.columns.extend(self.bounds.iter().copied().zip(bounds));
        if let Some(ids) = self.keys.sweep(self.ends.front().map_or(FINAL_WATERMARK, |(end, _)| *end))? {
            let numbers = renumbering(&ids);
            self.ends.iter_mut().for_each(|(_, key)| *key = numbers[*key as usize]);
            gather(&mut self.open, &ids);
        }
        if self.store.is_due() {
            let keys = self.open.len();
            self.store.compact(self.open.iter_mut().flat_map(|(_, pointers)| pointers).collect(), keys)?;
        }
        Ok(Some(results))
    }

    fn is_behind(&self) -> bool {
        true
    }

    /// The rows of open sessions have given nothing yet, and so can simply come again.
    fn export(&mut self) -> Result<Vec<Saved>> {
        let pointers: Vec<u64> = self.open.iter().flat_map(|(_, pointers)| pointers).copied().collect();
        Ok(self.waiting.export(0).chain([Saved::waiting(0, Run::Hot(self.store.rows(&pointers)?))]).collect())
    }
}
