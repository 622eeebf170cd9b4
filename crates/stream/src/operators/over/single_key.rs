//! Aggregates over the last `n` rows of a single key, using every worker.
//!
//! Every worker holds the same rows, which are shared and not copied, and the workers take ranges of them in turn. A
//! range's frames reach back into the other workers' ranges, so nothing has to be stitched together afterwards.

use std::ops::Range;

use tailrace_common::Result;
use tailrace_exec::accumulators::ranges::{self, Ranges};
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::{Size, Spillable};
use tailrace_exec::row_store::RowStore;
use tailrace_exec::stages::StageContext;
use tailrace_expr::aggregate::Accumulator;
use tailrace_kernels::{Simd, Sorter};
use tailrace_plan::job::Slot;
use tailrace_plan::over::Over;

use crate::operators::context::OperatorContext;
use crate::operators::operator::Operator;
use crate::operators::sort::time_buffer::{TimeBuffer, complete_through, next_batch};
use crate::progress::Progress;
use crate::state::portable::{Partials, StatePart};

/// The number of rows in each range that a worker takes.
const RANGE_ROWS: u64 = 1 << 15;

pub struct SingleKeyOver {
    waiting: TimeBuffer,
    sorter: Sorter,
    /// Each distinct accumulator, and the slot of its results for each of its frames.
    accumulators: Vec<(Box<dyn Ranges>, Vec<Slot>)>,
    /// The slots of the accumulators' arguments, and their values for the rows that are still in some frame.
    args: Vec<Slot>,
    store: RowStore,
    longest: u64,
    /// The latest batch, the position of its first row, and the positions that have not been dealt with yet.
    batch: (Batch, u64, Range<u64>),
    worker: u64,
    workers: u64,
}

impl SingleKeyOver {
    pub fn new(context: &OperatorContext, over: &Over, worker: usize, simd: Simd) -> SingleKeyOver {
        let rows = |frame: &tailrace_plan::over::Frame| 1 + frame.start.map_or(0, |start| start.min(0).unsigned_abs());
        let accumulators = || {
            over.frames.iter().flat_map(|(frame, accumulators)| {
                accumulators.iter().map(move |accumulator| (accumulator, rows(frame)))
            })
        };
        let mut args: Vec<Slot> =
            accumulators().flat_map(|(accumulator, _)| &accumulator.args).filter_map(|arg| arg.as_column()).collect();
        args.sort_unstable();
        let mut distinct: Vec<(&Accumulator, Vec<u64>, Vec<Slot>)> = vec![];
        for ((accumulator, rows), slot) in accumulators().zip(&context.results) {
            let (_, frames, slots) = match distinct.iter().position(|(known, ..)| *known == accumulator) {
                Some(known) => &mut distinct[known],
                None => distinct.push_mut((accumulator, vec![], vec![])),
            };
            frames.push(rows);
            slots.push(*slot);
        }
        SingleKeyOver {
            waiting: TimeBuffer::new(context, 0),
            sorter: Sorter::new(simd),
            accumulators: distinct
                .into_iter()
                .map(|(accumulator, frames, slots)| (ranges::of(accumulator, frames, simd), slots))
                .collect(),
            args,
            store: RowStore::default(),
            longest: accumulators().map(|(_, rows)| rows).max().unwrap_or(0),
            batch: Default::default(),
            worker: worker as u64,
            workers: context.workers as u64,
        }
    }
}

impl Spillable for SingleKeyOver {
    fn size(&self) -> Size {
        // The workers share their rows, so each counts only its part.
        let workers = self.workers as usize;
        let scans: usize = self.accumulators.iter().map(|(accumulator, _)| accumulator.size_bytes()).sum();
        Size::pinned(self.store.size_bytes() / workers + scans) + Size::movable(self.waiting.resident_bytes() / workers)
    }

    fn spill(&mut self) -> Result<()> {
        self.waiting.spill(&mut self.sorter)
    }
}

impl Operator for SingleKeyOver {
    fn accept(&mut self, _: usize, rows: Partials) -> Result<()> {
        self.waiting.accept(rows);
        Ok(())
    }

    fn next(&mut self, progress: Progress, _: &mut StageContext) -> Result<Option<Batch>> {
        loop {
            let (batch, first, left) = &mut self.batch;
            if left.is_empty() {
                let Some(last) = next_batch(&[&self.waiting], complete_through(progress.watermark)) else {
                    return Ok(None);
                };
                self.store.free_before(left.end.saturating_sub(self.longest + RANGE_ROWS));
                *batch = self.waiting.take_in_order(last, &[], &mut self.sorter)?;
                let mut kept = batch.clone();
                kept.keep(&self.args);
                *first = self.store.push(kept)?;
                *left = *first..*first + batch.rows as u64;
            }
            let rows = left.start..left.end.min((left.start + 1).next_multiple_of(RANGE_ROWS));
            left.start = rows.end;
            if rows.start / RANGE_ROWS % self.workers == self.worker {
                let mut results = batch.slice((rows.start - *first) as usize..(rows.end - *first) as usize);
                for (accumulator, slots) in &mut self.accumulators {
                    results.columns.extend(slots.iter().copied().zip(accumulator.run(&self.store, rows.clone())?));
                }
                return Ok(Some(results));
            }
        }
    }

    fn export(&mut self) -> Result<Vec<StatePart>> {
        let end = self.batch.2.end;
        let kept = StatePart::kept(0, self.store.rows(&Vec::from_iter(end.saturating_sub(self.longest)..end))?);
        Ok([kept].into_iter().chain(self.waiting.export(0)).collect())
    }

    fn restore(&mut self, _: usize, kept: Batch) -> Result<()> {
        self.batch.2 = kept.rows as u64..kept.rows as u64;
        self.store.push(kept).map(drop)
    }
}
