//! Aggregates over count windows of any size and slide. A window is a span of its key's rows, and is emitted with its
//! last row.

use arrow::array::{ArrayRef, new_empty_array};
use tailrace_common::Result;
use tailrace_exec::accumulators::Arguments;
use tailrace_exec::accumulators::queues::{self, BatchWork, KeyWork, Queues};
use tailrace_exec::batch::Batch;
use tailrace_exec::frame_bounds::Segment;
use tailrace_exec::memory::{Size, Spillable};
use tailrace_exec::stages::StageContext;
use tailrace_expr::aggregate::Accumulator;
use tailrace_jit::Scope;
use tailrace_kernels::{Simd, Sorter};
use tailrace_plan::over::Over;
use tailrace_plan::window::{FINAL_WATERMARK, Windows};

use crate::operators::aggregate::count_output::CountWindowOutput;
use crate::operators::context::OperatorContext;
use crate::operators::operator::Operator;
use crate::operators::over::partitioner::KeyPartitioner;
use crate::operators::sort::order::{by, sorted};
use crate::operators::sort::time_buffer::BATCH_ROWS;
use crate::progress::Progress;
use crate::state::portable::{Partials, StatePart};

pub struct SlidingCountWindows {
    windows: Windows,
    partitioner: KeyPartitioner,
    accumulators: Vec<(Accumulator, Box<dyn Queues>)>,
    output: CountWindowOutput,
    sorter: Sorter,
    /// A batch with the input's columns and no rows.
    empty_batch: Batch,
    /// How many keys have had their partial windows emitted, at the end of the input.
    ended: usize,
}

/// The windows that one batch closes.
struct Closed<'a> {
    batch_work: BatchWork<'a>,
    numbers: Vec<i64>,
    times: Vec<i64>,
    /// For each window, a row of its key or, at the end of the input, the key's number.
    owners: Vec<u32>,
}

impl SlidingCountWindows {
    pub fn new(
        context: &OperatorContext,
        over: &Over,
        windows: Windows,
        scope: &Scope,
        simd: Simd,
    ) -> SlidingCountWindows {
        let accumulator =
            |accumulator: &Accumulator| (accumulator.clone(), queues::of(accumulator, windows.per_row() > 1, simd));
        SlidingCountWindows {
            windows,
            partitioner: KeyPartitioner::new(context, over, None, simd),
            accumulators: over.frames[0].1.iter().map(accumulator).collect(),
            output: CountWindowOutput::new(context),
            sorter: Sorter::new(simd),
            empty_batch: Batch::new(
                context.sides[0].slots.iter().map(|slot| (*slot, new_empty_array(&scope.slots[*slot].ty))),
                0,
            ),
            ended: 0,
        }
    }

    /// Adds to `closed` the windows that a key's new rows fill. If the key `ends`, also adds those that they only
    /// start.
    fn close(&self, closed: &mut Closed, segment: &Segment, owner: u32, ends: bool, time: impl Fn(usize) -> i64) {
        let before = segment.before as i64;
        let first = closed.batch_work.spans.len();
        let total = before + segment.rows.len() as i64;
        let mut window = self.windows.pane(before).first;
        while self.windows.end(window) <= total || (ends && self.windows.start(window) < total) {
            let end = self.windows.end(window).min(total);
            closed.batch_work.spans.push(self.windows.start(window) as u64..end as u64);
            closed.numbers.push(window);
            closed.times.push(if ends { i64::MAX } else { time(segment.rows.start + (end - 1 - before) as usize) });
            closed.owners.push(owner);
            window += 1;
        }
        let rest = (!ends).then(|| self.windows.start(window).min(total) as u64..total as u64);
        let key = segment.key;
        let fresh = segment.before == 0;
        let rows = segment.rows.clone();
        closed.batch_work.keys.push(KeyWork { key, fresh, rows, spans: first..closed.batch_work.spans.len(), rest });
    }

    fn results(&mut self, closed: Closed, batch: &Batch, mut columns: Vec<ArrayRef>) -> Result<Batch> {
        for (accumulator, queue) in &mut self.accumulators {
            columns.push(queue.run(&Arguments::new(accumulator, batch)?, &closed.batch_work)?);
        }
        let starts = closed.numbers.iter().map(|window| self.windows.start(*window)).collect();
        let ends = closed.numbers.iter().map(|window| self.windows.end(*window)).collect();
        let results = self.output.batch(columns, starts, ends, closed.times)?;
        sorted(results, &[by(self.output.at)], None, &mut self.sorter)
    }
}

impl Spillable for SlidingCountWindows {
    fn size(&self) -> Size {
        self.partitioner.size() + Size::pinned(self.accumulators.iter().map(|(_, queues)| queues.size_bytes()).sum())
    }

    fn spill(&mut self) -> Result<()> {
        self.partitioner.spill()
    }
}

impl Operator for SlidingCountWindows {
    fn accept(&mut self, _: usize, rows: Partials) -> Result<()> {
        self.partitioner.waiting.accept(rows);
        Ok(())
    }

    fn next(&mut self, progress: Progress, _: &mut StageContext) -> Result<Option<Batch>> {
        let closed = |order| Closed {
            batch_work: BatchWork { order, keys: vec![], spans: vec![] },
            numbers: vec![],
            times: vec![],
            owners: vec![],
        };
        if let Some(partitioned) = self.partitioner.next(progress.watermark)? {
            let times = self.partitioner.waiting.times(&partitioned.batch);
            let mut closed = closed(&partitioned.rows);
            for segment in &partitioned.segments {
                self.close(&mut closed, segment, partitioned.rows[segment.rows.start], partitioned.is_whole, |at| {
                    times[partitioned.rows[at] as usize]
                });
            }
            let keys = self.output.keys(&partitioned.batch, std::mem::take(&mut closed.owners))?;
            return self.results(closed, &partitioned.batch, keys).map(Some);
        }
        if progress.watermark != FINAL_WATERMARK || self.ended == self.partitioner.counts.len() {
            return Ok(None);
        }
        let mut closed = closed(&[]);
        while let Some(count) = self.partitioner.counts.get(self.ended).filter(|_| closed.numbers.len() < BATCH_ROWS) {
            let key = self.ended as u32;
            self.close(&mut closed, &Segment { key, before: *count, rows: 0..0 }, key, true, |_| i64::MAX);
            self.ended += 1;
        }
        let keys = self.partitioner.keys.table.keys(&closed.owners)?;
        self.results(closed, &self.empty_batch.clone(), keys).map(Some)
    }

    fn export(&mut self) -> Result<Vec<StatePart>> {
        let accumulators = self.accumulators.iter_mut().map(|(_, queues)| queues.export(self.partitioner.counts.len()));
        let columns = accumulators.collect::<Result<Vec<_>>>()?.into_flattened();
        self.partitioner.export(columns)
    }

    fn restore(&mut self, _: usize, kept: Batch) -> Result<()> {
        let columns = self.partitioner.restore(kept)?;
        self.accumulators
            .iter_mut()
            .zip(columns.as_chunks().0)
            .for_each(|((_, queues), columns)| queues.import(columns));
        Ok(())
    }
}
