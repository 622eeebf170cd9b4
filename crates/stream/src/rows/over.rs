//! `OVER`: ranks, other rows' values and aggregates of frames, for rows that are arranged by key.
//!
//! A frame is a span of positions among the rows of a key. Spans are found once for each different
//! frame, and every pick and cell then follows them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array, UInt32Array};
use arrow::compute::take;
use tailrace_plan::Result;
use tailrace_plan::functions::order::float_ordinal;
use tailrace_plan::job::Slot;
use tailrace_plan::over::{self as plan, Pick, Rank};

use super::arrange::{Arranged, Arranger};
use super::store::{NOWHERE, Store};
use crate::cells::Args;
use crate::cells::queues::{self, Queues, Script, Span, Turn, entry, gather};
use crate::frame::Frame;
use crate::operator::{Operator, Reached, Station};
use crate::portable::Partials;
use crate::select::values;
use crate::stage::Pass;

pub struct Over {
    plan: plan::Over,
    results: Vec<Slot>,
    needs: Vec<Slot>,
    arranger: Arranger,
    /// For each key, its dense rank so far.
    dense: Vec<u64>,
    /// The frames that have a pick or a cell.
    frames: Vec<Framer>,
    picks: Vec<Picker>,
    cells: Vec<Vec<Box<dyn Queues>>>,
}

impl Over {
    pub fn new(station: &Station, plan: &plan::Over, simd: tailrace_kernels::Simd) -> Over {
        let mut frames: Vec<Framer> = vec![];
        for frame in plan.all_frames() {
            frames.extend(frames.iter().all(|known| known.frame != frame).then(|| Framer { frame, measures: vec![] }));
        }
        let cells = |(frame, cells): &(plan::Frame, Vec<_>)| {
            cells.iter().map(|cell| queues::of(cell, frame.start.is_some(), simd)).collect()
        };
        Over {
            arranger: Arranger::new(station, plan, plan.key_lifetime(), simd),
            results: station.results.clone(),
            needs: station.pipeline.needs.clone(),
            dense: vec![],
            frames,
            picks: plan.picks.iter().map(|_| Picker::default()).collect(),
            cells: plan.frames.iter().map(cells).collect(),
            plan: plan.clone(),
        }
    }

    /// The ranks of the rows, as they are arranged.
    fn ranks(&mut self, batch: &Arranged, rank: Rank) -> ArrayRef {
        let mut ranks = Vec::with_capacity(batch.rows.len());
        for segment in &batch.segments {
            let first = segment.before as i64 + 1;
            if rank == Rank::Row {
                ranks.extend(first..first + segment.rows.len() as i64);
                continue;
            }
            let (dense, start) = (entry(&mut self.dense, segment.key, segment.before == 0), ranks.len());
            for peers in batch.rows[segment.rows.clone()].chunk_by(|a, b| batch.order.are_peers(*a, *b)) {
                *dense += u64::from(rank == Rank::Dense);
                let value = if rank == Rank::Dense { *dense as i64 } else { first + (ranks.len() - start) as i64 };
                ranks.resize(ranks.len() + peers.len(), value);
            }
        }
        Arc::new(Int64Array::from(ranks))
    }

    fn compute(&mut self, batch: Arranged) -> Result<Frame> {
        // Whole keys come out as they are arranged, and the others in order of time, as they came.
        let mut positions: Vec<u32> = (0..batch.rows.len() as u32).collect();
        if !batch.is_whole {
            batch.rows.iter().zip(0..).for_each(|(row, position)| positions[*row as usize] = position);
        }
        let positions = UInt32Array::from(positions);
        let mut results = vec![];
        for rank in self.plan.ranks.clone() {
            results.push(take(&self.ranks(&batch, rank), &positions, None)?);
        }
        let measure = self.plan.measure.as_ref().map(|measure| batch.frame.value(measure)).transpose()?;
        let measure = measure.map(|column| Measure::new(column, &self.plan.order[0]));
        let spans: Vec<Vec<Span>> = self.frames.iter_mut().map(|frame| frame.spans(&batch, measure.as_ref())).collect();
        let spans_of = |frame| &spans[self.frames.iter().position(|known| known.frame == frame).unwrap_or(0)];
        for (pick, picker) in self.plan.picks.iter().zip(&mut self.picks) {
            results.push(picker.pick(pick, &batch, spans_of(pick.frame), positions.values())?);
        }
        for ((frame, cells), queues) in self.plan.frames.iter().zip(&mut self.cells) {
            let (script, wanted) = script(&batch, spans_of(*frame));
            let wanted =
                UInt32Array::from_iter_values(positions.values().iter().map(|position| wanted[*position as usize]));
            for (cell, queue) in cells.iter().zip(queues) {
                results.push(take(&queue.run(&Args::new(cell, &batch.frame)?, &script)?, &wanted, None)?);
            }
        }
        let (mut frame, time) = (batch.frame, self.arranger.waiting.side.time);
        frame.columns.retain(|slot, _| self.needs.contains(slot) || Some(*slot) == time);
        let mut frame = if batch.is_whole { frame.reordered(batch.rows)? } else { frame };
        frame.columns.extend(self.results.iter().copied().zip(results));
        Ok(frame)
    }
}

/// The script for some spans, without those that repeat the one before, and each row's among its spans.
fn script<'a>(batch: &'a Arranged, spans: &[Span]) -> (Script<'a>, Vec<u32>) {
    let (mut script, mut wanted) =
        (Script { order: &batch.rows, turns: vec![], spans: vec![] }, Vec::with_capacity(spans.len()));
    for segment in &batch.segments {
        let first = script.spans.len();
        for span in &spans[segment.rows.clone()] {
            if script.spans[first..].last() != Some(span) {
                script.spans.push(span.clone());
            }
            wanted.push(script.spans.len() as u32 - 1);
        }
        let (key, fresh, rows) = (segment.key, segment.before == 0, segment.rows.clone());
        script.turns.push(Turn { key, fresh, rows, spans: first..script.spans.len(), rest: None });
    }
    (script, wanted)
}

impl Operator for Over {
    fn accept(&mut self, _: usize, rows: Partials) {
        self.arranger.waiting.accept(rows);
    }

    fn next(&mut self, reached: Reached, _: &mut Pass) -> Result<Option<Frame>> {
        let Some(batch) = self.arranger.next(reached.watermark)? else { return Ok(None) };
        let time = self.arranger.waiting.times(&batch.frame).last().copied().filter(|_| !batch.is_whole);
        let frame = self.compute(batch)?;
        if let Some(ids) = time.map(|time| self.arranger.sweep(time)).transpose()?.flatten() {
            gather(&mut self.dense, &ids);
            self.frames.iter_mut().for_each(|frame| gather(&mut frame.measures, &ids));
            self.picks.iter_mut().for_each(|picker| gather(&mut picker.keys, &ids));
            self.cells.iter_mut().flatten().for_each(|queues| queues.gather(&ids));
        }
        Ok(Some(frame))
    }
}

/// The value that a `RANGE` frame's offsets are in.
struct Measure {
    column: ArrayRef,
    bits: arrow::buffer::ScalarBuffer<i64>,
    sign: i128,
    null: i128,
}

impl Measure {
    fn new(column: &ArrayRef, key: &tailrace_plan::node::SortKey) -> Measure {
        let (sign, null) = (if key.descending { -1 } else { 1 }, if key.nulls_first { i128::MIN } else { i128::MAX });
        Measure { column: column.clone(), bits: values(column), sign, null }
    }

    /// A number that rises along the order: that of a row's value, moved on by an offset.
    #[inline]
    fn at(&self, row: u32, offset: i64) -> i128 {
        let bits = self.bits[row as usize];
        if self.column.is_null(row as usize) {
            self.null
        } else if self.column.data_type().is_floating() {
            let [value, offset] = [bits, offset].map(|bits| f64::from_bits(bits as u64));
            self.sign * i128::from(float_ordinal(value + self.sign as f64 * offset))
        } else {
            self.sign * i128::from(bits) + i128::from(offset)
        }
    }
}

/// Finds one frame's spans.
struct Framer {
    frame: plan::Frame,
    /// For each key, the measures of its latest rows, from the first that a bound has not passed.
    measures: Vec<VecDeque<i128>>,
}

impl Framer {
    /// The span of each row, as they are arranged.
    fn spans(&mut self, batch: &Arranged, measure: Option<&Measure>) -> Vec<Span> {
        let (plan::Frame { by_range, start, end }, mut spans) = (self.frame, Vec::with_capacity(batch.rows.len()));
        let measure = measure.filter(|_| by_range && [start, end].iter().flatten().any(|offset| *offset != 0));
        let mut push = |span: Range<u64>| spans.push(span.start..span.end.max(span.start));
        for segment in &batch.segments {
            let (rows, total) = (&batch.rows[segment.rows.clone()], segment.before + segment.rows.len() as u64);
            if let Some(measure) = measure {
                let known = entry(&mut self.measures, segment.key, segment.before == 0);
                known.extend(rows.iter().map(|row| measure.at(*row, 0)));
                let (base, mut from, mut to) = (total - known.len() as u64, 0, 0);
                to += end
                    .map_or(known.len(), |offset| known.partition_point(|value| *value <= measure.at(rows[0], offset)));
                for row in rows {
                    let (low, high) =
                        (start.map(|offset| measure.at(*row, offset)), end.map(|offset| measure.at(*row, offset)));
                    from += known.range(from..).take_while(|value| Some(**value) < low).count();
                    to += known.range(to..).take_while(|value| Some(**value) <= high).count();
                    push(start.map_or(0, |_| base + from as u64)..base + to as u64);
                }
                known.drain(..start.map_or(to, |_| from));
            } else if by_range {
                let mut first = segment.before;
                for peers in rows.chunk_by(|a, b| batch.order.are_peers(*a, *b)) {
                    let after = first + peers.len() as u64;
                    peers.iter().for_each(|_| push(start.map_or(0, |_| first)..end.map_or(total, |_| after)));
                    first = after;
                }
            } else {
                let moved = |position: u64, offset: i64| position.saturating_add_signed(offset).min(total);
                (segment.before..total).for_each(|at| {
                    push(start.map_or(0, |by| moved(at, by))..end.map_or(total, |by| moved(at + 1, by)))
                });
            }
        }
        spans
    }
}

/// The rows that a pick may still choose.
#[derive(Default)]
struct Picker {
    store: Store,
    /// For each key, their positions and their pointers.
    keys: Vec<VecDeque<(u64, u64)>>,
}

impl Picker {
    /// The chosen values, for the arranged rows at `positions`.
    fn pick(&mut self, pick: &Pick, batch: &Arranged, spans: &[Span], positions: &[u32]) -> Result<ArrayRef> {
        let column = batch.frame.value(&pick.value)?;
        if batch.is_whole {
            self.store = Store::default();
        }
        let nulls = column.logical_nulls().filter(|_| pick.skips_nulls);
        let (first, mut chosen) =
            (self.store.push(Frame::new([(0, column.clone())], column.len()))?, Vec::with_capacity(spans.len()));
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
}
