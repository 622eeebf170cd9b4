//! Assigns rows to sessions and emits the rows themselves, for a query that needs more than aggregates by their keys.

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

use crate::operators::context::OperatorContext;
use crate::operators::operator::{Operator, window_bounds};
use crate::operators::sort::time_buffer::{BATCH_ROWS, TimeBuffer, complete_through, next_batch};
use crate::progress::Progress;
use crate::state::disk::Run;
use crate::state::keys::{ExpiringKeys, renumbering};
use crate::state::portable::{Partials, StatePart};

pub struct SessionRows {
    gap: i64,
    waiting: TimeBuffer,
    sorter: Sorter,
    scope: Arc<Scope>,
    bounds: Vec<Slot>,
    /// The slots of the rows that the results need.
    kept: Vec<Slot>,
    /// The keys, each of which expires at the end of its open session.
    keys: ExpiringKeys,
    /// For each key, the start of its open session and the pointers of its rows.
    open: Vec<(i64, Vec<u64>)>,
    /// Every end that a session has had, in order, with its key. An entry is stale if the session has since grown.
    ends: VecDeque<(i64, u32)>,
    store: RowStore,
}

/// The rows of the sessions that have closed, each with its session's bounds.
#[derive(Default)]
struct ClosedRows {
    pointers: Vec<u64>,
    starts: Vec<i64>,
    ends: Vec<i64>,
}

impl SessionRows {
    pub fn new(context: &OperatorContext, gap: i64, scope: &Arc<Scope>, simd: Simd) -> SessionRows {
        SessionRows {
            gap,
            waiting: TimeBuffer::new(context, 0),
            sorter: Sorter::new(simd),
            scope: scope.clone(),
            bounds: context.results.clone(),
            kept: context.needed(0),
            keys: ExpiringKeys::new(&context.code),
            open: vec![],
            ends: VecDeque::new(),
            store: RowStore::default(),
        }
    }

    /// Closes the sessions that end before a time, until `closed` has `max_rows` rows.
    fn close(&mut self, time: i64, closed: &mut ClosedRows, max_rows: usize) {
        while let Some((end, key)) = self.ends.pop_front_if(|(end, _)| *end < time && closed.pointers.len() < max_rows)
        {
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
            + Size::movable(self.waiting.resident_bytes())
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

    fn next(&mut self, progress: Progress, _: &mut StageContext) -> Result<Option<Batch>> {
        let mut closed = ClosedRows::default();
        if let Some(last) = next_batch(&[&self.waiting], complete_through(progress.watermark)) {
            let batch = self.waiting.take_in_order(last, &[], &mut self.sorter)?;
            let times = self.waiting.times(&batch);
            let ids = self.keys.identify(&batch, &self.waiting.side.keys)?;

            for ((time, key), pointer) in times.iter().zip(ids).zip(self.store.push(batch)?..) {
                self.close(*time, &mut closed, usize::MAX);
                let (start, pointers) = entry(&mut self.open, key, false);
                let end = time + self.gap;
                *start = if pointers.is_empty() { *time } else { *start };
                pointers.push(pointer);
                if std::mem::replace(&mut self.keys.until[key as usize], end) != end {
                    self.ends.push_back((end, key));
                }
            }
        } else {
            self.close(progress.watermark, &mut closed, BATCH_ROWS);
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

    /// Exports the rows of open sessions as input to be replayed, since they have produced no result yet.
    fn export(&mut self) -> Result<Vec<StatePart>> {
        let pointers: Vec<u64> = self.open.iter().flat_map(|(_, pointers)| pointers).copied().collect();
        Ok(self.waiting.export(0).chain([StatePart::waiting(0, Run::InMemory(self.store.rows(&pointers)?))]).collect())
    }
}
