//! Aggregates of the last so many rows of a single key, on every worker.
//!
//! Every worker holds the same rows, which are shared and not copied, and takes its turn at ranges
//! of them. A range's frames reach back into the others', so nothing has to be stitched afterwards.

use std::ops::Range;

use tailrace_common::Result;
use tailrace_exec::accumulators::ranges::{self, Ranges};
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::{Size, Spillable};
use tailrace_exec::row_store::RowStore;
use tailrace_exec::stages::StageContext;
use tailrace_kernels::{Simd, Sorter};
use tailrace_plan::job::Slot;
use tailrace_plan::over::Over;

use crate::operators::sort::time_buffer::{Sequencer, complete_through, next_batch};
use crate::operators::{Operator, Reached, Station};
use crate::state::portable::{Partials, Saved};

/// The rows of a worker's turn.
const RANGE_ROWS: u64 = 1 << 15;

pub struct Sliding {
    waiting: Sequencer,
    sorter: Sorter,
    /// Each accumulator, and the slot of its results.
    accumulators: Vec<(Box<dyn Ranges>, Slot)>,
    /// The slots of their arguments, and those of the rows that are still in some frame.
    args: Vec<Slot>,
    store: RowStore,
    longest: u64,
    /// The latest batch, its first row's position, and its rows whose turn has not come.
    batch: (Batch, u64, Range<u64>),
    worker: u64,
    workers: u64,
}

impl Sliding {
    pub fn new(station: &Station, over: &Over, worker: usize, simd: Simd) -> Sliding {
        let rows = |frame: &tailrace_plan::over::Frame| 1 + frame.start.map_or(0, |start| start.min(0).unsigned_abs());
        let accumulators = || {
            over.frames.iter().flat_map(|(frame, accumulators)| {
                accumulators.iter().map(move |accumulator| (accumulator, rows(frame)))
            })
        };
        let mut args: Vec<Slot> =
            accumulators().flat_map(|(accumulator, _)| &accumulator.args).filter_map(|arg| arg.as_column()).collect();
        args.sort_unstable();
        Sliding {
            waiting: Sequencer::new(station, 0),
            sorter: Sorter::new(simd),
            accumulators: accumulators()
                .map(|(accumulator, rows)| ranges::of(accumulator, rows, simd))
                .zip(station.results.iter().copied())
                .collect(),
            args,
            store: RowStore::default(),
            longest: accumulators().map(|(_, rows)| rows).max().unwrap_or(0),
            batch: Default::default(),
            worker: worker as u64,
            workers: station.workers as u64,
        }
    }
}

impl Spillable for Sliding {
    fn size(&self) -> Size {
        // The workers share their rows.
        let workers = self.workers as usize;
        Size::pinned(self.store.size_bytes() / workers) + Size::movable(self.waiting.hot_bytes() / workers)
    }

    fn spill(&mut self) -> Result<()> {
        self.waiting.spill(&mut self.sorter)
    }
}

impl Operator for Sliding {
    fn accept(&mut self, _: usize, rows: Partials) -> Result<()> {
        self.waiting.accept(rows);
        Ok(())
    }

    fn next(&mut self, reached: Reached, _: &mut StageContext) -> Result<Option<Batch>> {
        loop {
            let (frame, first, left) = &mut self.batch;
            if left.is_empty() {
                let Some(last) = next_batch(&[&self.waiting], complete_through(reached.watermark)) else {
                    return Ok(None);
                };
                self.store.free_before(left.end.saturating_sub(self.longest + RANGE_ROWS));
                *frame = self.waiting.take_in_order(last, &[], &mut self.sorter)?;
                let mut kept = frame.clone();
                kept.keep(&self.args);
                *first = self.store.push(kept)?;
                *left = *first..*first + frame.rows as u64;
            }
            let rows = left.start..left.end.min((left.start + 1).next_multiple_of(RANGE_ROWS));
            left.start = rows.end;
            if rows.start / RANGE_ROWS % self.workers == self.worker {
                let mut results = frame.slice((rows.start - *first) as usize..(rows.end - *first) as usize);
                for (accumulator, slot) in &mut self.accumulators {
                    results.columns.insert(*slot, accumulator.run(&self.store, rows.clone())?);
                }
                return Ok(Some(results));
            }
        }
    }

    fn export(&mut self) -> Result<Vec<Saved>> {
        let end = self.batch.2.end;
        let kept = Saved::kept(0, self.store.rows(&Vec::from_iter(end.saturating_sub(self.longest)..end))?);
        Ok([kept].into_iter().chain(self.waiting.export(0)).collect())
    }

    fn restore(&mut self, _: usize, kept: Batch) -> Result<()> {
        self.batch.2 = kept.rows as u64..kept.rows as u64;
        self.store.push(kept).map(drop)
    }
}
