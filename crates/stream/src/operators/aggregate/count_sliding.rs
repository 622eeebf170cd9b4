//! Aggregates of count windows. A window is a span of its key's rows, and comes out with its last row.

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

use crate::operators::aggregate::count_output::Outlet;
use crate::operators::over::partitioner::Arranger;
use crate::operators::sort::order::{by, sorted};
use crate::operators::sort::time_buffer::BATCH_ROWS;
use crate::operators::{Operator, Reached, Station};
use crate::state::portable::{Partials, Saved};

pub struct Counts {
    windows: Windows,
    arranger: Arranger,
    accumulators: Vec<(Accumulator, Box<dyn Queues>)>,
    outlet: Outlet,
    sorter: Sorter,
    /// No rows, with the columns of the input.
    nothing: Batch,
    /// The keys whose last windows have been given, at the end of the input.
    ended: usize,
}

/// Windows that are being given.
struct Closed<'a> {
    batch_work: BatchWork<'a>,
    numbers: Vec<i64>,
    times: Vec<i64>,
    /// For each, a row of its key, or the key's number.
    owners: Vec<u32>,
}

impl Counts {
    pub fn new(station: &Station, over: &Over, windows: Windows, scope: &Scope, simd: Simd) -> Counts {
        let accumulator =
            |accumulator: &Accumulator| (accumulator.clone(), queues::of(accumulator, windows.per_row() > 1, simd));
        Counts {
            windows,
            arranger: Arranger::new(station, over, None, simd),
            accumulators: over.frames[0].1.iter().map(accumulator).collect(),
            outlet: Outlet::new(station),
            sorter: Sorter::new(simd),
            nothing: Batch::new(
                station.sides[0].slots.iter().map(|slot| (*slot, new_empty_array(&scope.slots[*slot].ty))),
                0,
            ),
            ended: 0,
        }
    }

    /// Adds the windows that a key's new rows fill and, if it `ends`, those that they only start.
    fn close(&self, closed: &mut Closed, segment: &Segment, owner: u32, ends: bool, time: impl Fn(usize) -> i64) {
        let (before, first) = (segment.before as i64, closed.batch_work.spans.len());
        let (total, mut window) = (before + segment.rows.len() as i64, self.windows.pane(before).first);
        while self.windows.end(window) <= total || (ends && self.windows.start(window) < total) {
            let end = self.windows.end(window).min(total);
            closed.batch_work.spans.push(self.windows.start(window) as u64..end as u64);
            closed.numbers.push(window);
            closed.times.push(if ends { i64::MAX } else { time(segment.rows.start + (end - 1 - before) as usize) });
            closed.owners.push(owner);
            window += 1;
        }
        let rest = (!ends).then(|| self.windows.start(window).min(total) as u64..total as u64);
        let (key, fresh, rows) = (segment.key, segment.before == 0, segment.rows.clone());
        closed.batch_work.keys.push(KeyWork { key, fresh, rows, spans: first..closed.batch_work.spans.len(), rest });
    }

    fn results(&mut self, closed: Closed, frame: &Batch, mut columns: Vec<ArrayRef>) -> Result<Batch> {
        for (accumulator, queue) in &mut self.accumulators {
            columns.push(queue.run(&Arguments::new(accumulator, frame)?, &closed.batch_work)?);
        }
        let starts = closed.numbers.iter().map(|window| self.windows.start(*window)).collect();
        let ends = closed.numbers.iter().map(|window| self.windows.end(*window)).collect();
        let results = self.outlet.frame(columns, starts, ends, closed.times)?;
        sorted(results, &[by(self.outlet.at)], None, &mut self.sorter)
    }
}

impl Spillable for Counts {
    fn size(&self) -> Size {
        self.arranger.size() + Size::pinned(self.accumulators.iter().map(|(_, queues)| queues.size_bytes()).sum())
    }

    fn spill(&mut self) -> Result<()> {
        self.arranger.spill()
    }
}

impl Operator for Counts {
    fn accept(&mut self, _: usize, rows: Partials) -> Result<()> {
        self.arranger.waiting.accept(rows);
        Ok(())
    }

    fn next(&mut self, reached: Reached, _: &mut StageContext) -> Result<Option<Batch>> {
        let closed = |order| Closed {
            batch_work: BatchWork { order, keys: vec![], spans: vec![] },
            numbers: vec![],
            times: vec![],
            owners: vec![],
        };
        if let Some(batch) = self.arranger.next(reached.watermark)? {
            let (times, mut closed) = (self.arranger.waiting.times(&batch.frame), closed(&batch.rows));
            for segment in &batch.segments {
                self.close(&mut closed, segment, batch.rows[segment.rows.start], batch.is_whole, |at| {
                    times[batch.rows[at] as usize]
                });
            }
            let keys = self.outlet.keys(&batch.frame, std::mem::take(&mut closed.owners))?;
            return self.results(closed, &batch.frame, keys).map(Some);
        }
        if reached.watermark != FINAL_WATERMARK || self.ended == self.arranger.counts.len() {
            return Ok(None);
        }
        let mut closed = closed(&[]);
        while let Some(count) = self.arranger.counts.get(self.ended).filter(|_| closed.numbers.len() < BATCH_ROWS) {
            let key = self.ended as u32;
            self.close(&mut closed, &Segment { key, before: *count, rows: 0..0 }, key, true, |_| i64::MAX);
            self.ended += 1;
        }
        let keys = self.arranger.keys.table.keys(&closed.owners)?;
        self.results(closed, &self.nothing.clone(), keys).map(Some)
    }

    fn export(&mut self) -> Result<Vec<Saved>> {
        let accumulators = self.accumulators.iter_mut().map(|(_, queues)| queues.export(self.arranger.counts.len()));
        let columns = accumulators.collect::<Result<Vec<_>>>()?.into_flattened();
        self.arranger.export(columns)
    }

    fn restore(&mut self, _: usize, kept: Batch) -> Result<()> {
        let columns = self.arranger.restore(kept)?;
        self.accumulators
            .iter_mut()
            .zip(columns.as_chunks().0)
            .for_each(|((_, queues), columns)| queues.import(columns));
        Ok(())
    }
}
