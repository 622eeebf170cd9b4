//! `OVER`: ranks, other rows' values and aggregates of frames, for rows that are arranged by key.
//!
//! A frame is a span of positions among the rows of a key. Spans are found once for each different
//! frame, and every pick and accumulator then follows them.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, UInt32Array};
use arrow::compute::take;
use tailrace_common::Result;
use tailrace_exec::accumulators::Arguments;
use tailrace_exec::accumulators::queues::{self, BatchWork, KeyWork, Queues, Span, entry, gather};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::{integer_lists, read_integer_lists};
use tailrace_exec::frame_bounds::{FrameBounds, RangeColumn};
use tailrace_exec::memory::{Size, Spillable, vector_bytes};
use tailrace_exec::stages::StageContext;
use tailrace_plan::job::Slot;
use tailrace_plan::over::{self as plan, Rank};

use crate::operators::over::partitioner::{Arranged, Arranger};
use crate::operators::over::value_functions::Picker;
use crate::operators::{Operator, Reached, Station};
use crate::state::portable::{Partials, Saved};

pub struct Over {
    plan: plan::Over,
    results: Vec<Slot>,
    needs: Vec<Slot>,
    arranger: Arranger,
    /// For each key, its dense rank so far.
    dense: Vec<u64>,
    /// The frames that have a pick or an accumulator.
    frames: Vec<FrameBounds>,
    value_functions: Vec<Picker>,
    accumulators: Vec<Vec<Box<dyn Queues>>>,
}

impl Over {
    pub fn new(station: &Station, plan: &plan::Over, simd: tailrace_kernels::Simd) -> Over {
        let mut frames: Vec<FrameBounds> = vec![];
        for frame in plan.all_frames() {
            frames.extend(frames.iter().all(|known| known.frame != frame).then(|| FrameBounds::new(frame)));
        }
        let accumulators = |(frame, accumulators): &(plan::Frame, Vec<_>)| {
            accumulators.iter().map(|accumulator| queues::of(accumulator, frame.start.is_some(), simd)).collect()
        };
        Over {
            arranger: Arranger::new(station, plan, plan.key_lifetime(), simd),
            results: station.results.clone(),
            needs: station.pipeline.needs.clone(),
            dense: vec![],
            frames,
            value_functions: plan.value_functions.iter().map(|_| Picker::default()).collect(),
            accumulators: plan.frames.iter().map(accumulators).collect(),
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

    fn compute(&mut self, batch: Arranged) -> Result<Batch> {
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
        let measure = measure.map(|column| RangeColumn::new(column, &self.plan.order[0]));
        let spans: Vec<Vec<Span>> = self
            .frames
            .iter_mut()
            .map(|frame| {
                frame.spans(&batch.rows, &batch.segments, |a, b| batch.order.are_peers(a, b), measure.as_ref())
            })
            .collect();
        let spans_of = |frame| &spans[self.frames.iter().position(|known| known.frame == frame).unwrap_or(0)];
        for (pick, picker) in self.plan.value_functions.iter().zip(&mut self.value_functions) {
            results.push(picker.pick(pick, &batch, spans_of(pick.frame), positions.values())?);
        }
        for ((frame, accumulators), queues) in self.plan.frames.iter().zip(&mut self.accumulators) {
            let (batch_work, wanted) = batch_work(&batch, spans_of(*frame));
            let wanted =
                UInt32Array::from_iter_values(positions.values().iter().map(|position| wanted[*position as usize]));
            for (accumulator, queue) in accumulators.iter().zip(queues) {
                results.push(take(
                    &queue.run(&Arguments::new(accumulator, &batch.frame)?, &batch_work)?,
                    &wanted,
                    None,
                )?);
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
fn batch_work<'a>(batch: &'a Arranged, spans: &[Span]) -> (BatchWork<'a>, Vec<u32>) {
    let (mut batch_work, mut wanted) =
        (BatchWork { order: &batch.rows, keys: vec![], spans: vec![] }, Vec::with_capacity(spans.len()));
    for segment in &batch.segments {
        let first = batch_work.spans.len();
        for span in &spans[segment.rows.clone()] {
            if batch_work.spans[first..].last() != Some(span) {
                batch_work.spans.push(span.clone());
            }
            wanted.push(batch_work.spans.len() as u32 - 1);
        }
        let (key, fresh, rows) = (segment.key, segment.before == 0, segment.rows.clone());
        batch_work.keys.push(KeyWork { key, fresh, rows, spans: first..batch_work.spans.len(), rest: None });
    }
    (batch_work, wanted)
}

impl Spillable for Over {
    fn size(&self) -> Size {
        let frames =
            self.frames.iter().map(FrameBounds::size_bytes).chain(self.value_functions.iter().map(Picker::size_bytes));
        let kept: usize = frames.chain(self.accumulators.iter().flatten().map(|queues| queues.size_bytes())).sum();
        // Whole keys leave nothing but what the latest batch had in hand.
        self.arranger.size()
            + if self.arranger.streams { Size::pinned(kept + vector_bytes(&self.dense)) } else { Size::movable(kept) }
    }

    fn spill(&mut self) -> Result<()> {
        self.arranger.spill()
    }
}

impl Operator for Over {
    fn accept(&mut self, _: usize, rows: Partials) -> Result<()> {
        self.arranger.waiting.accept(rows);
        Ok(())
    }

    fn next(&mut self, reached: Reached, _: &mut StageContext) -> Result<Option<Batch>> {
        let Some(batch) = self.arranger.next(reached.watermark)? else { return Ok(None) };
        let (rows, frame) = (batch.frame.clone(), self.compute(batch)?);
        if let Some(ids) = self.arranger.sweep(&rows)? {
            gather(&mut self.dense, &ids);
            self.frames.iter_mut().for_each(|frame| frame.gather(&ids));
            self.value_functions.iter_mut().for_each(|picker| picker.gather(&ids));
            self.accumulators.iter_mut().flatten().for_each(|queues| queues.gather(&ids));
        }
        Ok(Some(frame))
    }

    fn export(&mut self) -> Result<Vec<Saved>> {
        let keys = self.arranger.counts.len();
        self.dense.resize(keys, 0);
        let mut columns = vec![integer_lists(self.dense.iter().map(|rank| [*rank as i64]))];
        columns.extend(self.frames.iter_mut().map(|frame| frame.export(keys)));
        for (picker, pick) in self.value_functions.iter_mut().zip(&self.plan.value_functions) {
            columns.extend(picker.export(pick, keys)?);
        }
        for queues in self.accumulators.iter_mut().flatten() {
            columns.extend(queues.export(keys)?);
        }
        self.arranger.export(columns)
    }

    fn restore(&mut self, _: usize, kept: Batch) -> Result<()> {
        let columns = self.arranger.restore(kept)?;
        self.dense = read_integer_lists(&columns[0]).map(|rank| rank[0] as u64).collect();
        let (frames, rest) = columns[1..].split_at(self.frames.len());
        let (value_functions, accumulators) = rest.split_at(2 * self.value_functions.len());
        self.frames.iter_mut().zip(frames).for_each(|(frame, column)| frame.import(column));
        self.accumulators
            .iter_mut()
            .flatten()
            .zip(accumulators.as_chunks().0)
            .for_each(|(queues, columns)| queues.import(columns));
        self.value_functions
            .iter_mut()
            .zip(value_functions.as_chunks().0)
            .try_for_each(|(picker, columns)| picker.import(columns))
    }
}
