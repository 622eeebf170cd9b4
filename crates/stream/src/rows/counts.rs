//! Aggregates of count windows. A window is a span of its key's rows, and comes out with its last row.

use arrow::array::{ArrayRef, new_empty_array};
use tailrace_common::Result;
use tailrace_expr::aggregate::Accumulator;
use tailrace_jit::Scope;
use tailrace_kernels::{Simd, Sorter};
use tailrace_plan::over::Over;
use tailrace_plan::window::{FINAL_WATERMARK, Windows};

use super::arrange::{Arranger, Segment};
use super::order::{by, sorted};
use super::outlet::Outlet;
use super::sequence::BATCH_ROWS;
use crate::accumulators::Args;
use crate::accumulators::queues::{self, Queues, Script, Turn};
use crate::frame::Frame;
use crate::memory::{Size, State};
use crate::operator::{Operator, Reached, Station};
use crate::portable::{Partials, Saved};
use crate::stage::Pass;

pub struct Counts {
    windows: Windows,
    arranger: Arranger,
    accumulators: Vec<(Accumulator, Box<dyn Queues>)>,
    outlet: Outlet,
    sorter: Sorter,
    /// No rows, with the columns of the input.
    nothing: Frame,
    /// The keys whose last windows have been given, at the end of the input.
    ended: usize,
}

/// Windows that are being given.
struct Closed<'a> {
    script: Script<'a>,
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
            nothing: Frame::new(
                station.sides[0].slots.iter().map(|slot| (*slot, new_empty_array(&scope.slots[*slot].ty))),
                0,
            ),
            ended: 0,
        }
    }

    /// Adds the windows that a key's new rows fill and, if it `ends`, those that they only start.
    fn close(&self, closed: &mut Closed, segment: &Segment, owner: u32, ends: bool, time: impl Fn(usize) -> i64) {
        let (before, first) = (segment.before as i64, closed.script.spans.len());
        let (total, mut window) = (before + segment.rows.len() as i64, self.windows.pane(before).first);
        while self.windows.end(window) <= total || (ends && self.windows.start(window) < total) {
            let end = self.windows.end(window).min(total);
            closed.script.spans.push(self.windows.start(window) as u64..end as u64);
            closed.numbers.push(window);
            closed.times.push(if ends { i64::MAX } else { time(segment.rows.start + (end - 1 - before) as usize) });
            closed.owners.push(owner);
            window += 1;
        }
        let rest = (!ends).then(|| self.windows.start(window).min(total) as u64..total as u64);
        let (key, fresh, rows) = (segment.key, segment.before == 0, segment.rows.clone());
        closed.script.turns.push(Turn { key, fresh, rows, spans: first..closed.script.spans.len(), rest });
    }

    fn results(&mut self, closed: Closed, frame: &Frame, mut columns: Vec<ArrayRef>) -> Result<Frame> {
        for (accumulator, queue) in &mut self.accumulators {
            columns.push(queue.run(&Args::new(accumulator, frame)?, &closed.script)?);
        }
        let starts = closed.numbers.iter().map(|window| self.windows.start(*window)).collect();
        let ends = closed.numbers.iter().map(|window| self.windows.end(*window)).collect();
        let results = self.outlet.frame(columns, starts, ends, closed.times)?;
        sorted(results, &[by(self.outlet.at)], None, &mut self.sorter)
    }
}

impl State for Counts {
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

    fn next(&mut self, reached: Reached, _: &mut Pass) -> Result<Option<Frame>> {
        let closed = |order| Closed {
            script: Script { order, turns: vec![], spans: vec![] },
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

    fn restore(&mut self, _: usize, kept: Frame) -> Result<()> {
        let columns = self.arranger.restore(kept)?;
        self.accumulators
            .iter_mut()
            .zip(columns.as_chunks().0)
            .for_each(|((_, queues), columns)| queues.import(columns));
        Ok(())
    }
}
