//! The general `OVER` operator: ranks, value functions and aggregates over frames, for rows that are arranged by key.
//!
//! A frame is a span of positions among the rows of a key. The spans of each distinct frame are found once, and all
//! value functions and accumulators over that frame use them.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, UInt32Array};
use arrow::compute::take;
use tailrace_common::Result;
use tailrace_exec::accumulators::Arguments;
use tailrace_exec::accumulators::queues::{self, BatchWork, KeyWork, Queues, Span, entry, gather};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::{column_bytes, integer_lists, read_integer_lists};
use tailrace_exec::frame_bounds::{FrameBounds, RangeColumn};
use tailrace_exec::memory::{Consumer, Size, Spillable, vector_bytes};
use tailrace_exec::ranks::PeerGroup;
use tailrace_exec::stages::StageContext;
use tailrace_expr::aggregate::Fold;
use tailrace_plan::job::Slot;
use tailrace_plan::over::{self as plan, Rank};

use crate::operators::context::OperatorContext;
use crate::operators::operator::Operator;
use crate::operators::over::partitioner::KeyPartitioner;
use crate::operators::over::value_functions::ValueCandidates;
use crate::operators::sort::order::PartitionedBatch;
use crate::progress::Progress;
use crate::state::portable::{Partials, StatePart};

/// The copies of a list that exist while it is made and converted.
const LIST_COPIES: usize = 3;

pub struct OverOperator {
    consumer: Arc<Consumer>,
    plan: plan::Over,
    results: Vec<Slot>,
    /// The slots that the pipeline after the operator reads, in ascending order.
    needs: Vec<Slot>,
    partitioner: KeyPartitioner,
    /// For each key, its dense rank so far.
    dense: Vec<u64>,
    /// The distinct frames of the value functions and accumulators.
    frames: Vec<FrameBounds>,
    value_functions: Vec<ValueCandidates>,
    accumulators: Vec<Vec<Box<dyn Queues>>>,
}

impl OverOperator {
    pub fn new(context: &OperatorContext, plan: &plan::Over, simd: tailrace_kernels::Simd) -> OverOperator {
        let mut frames: Vec<FrameBounds> = vec![];
        for frame in plan.all_frames() {
            frames.extend(frames.iter().all(|known| known.frame != frame).then(|| FrameBounds::new(frame)));
        }
        let accumulators = |(frame, accumulators): &(plan::Frame, Vec<_>)| {
            accumulators.iter().map(|accumulator| queues::of(accumulator, frame.start.is_some(), simd)).collect()
        };
        OverOperator {
            partitioner: KeyPartitioner::new(context, plan, plan.key_lifetime(), simd),
            consumer: context.consumer.clone(),
            results: context.results.clone(),
            needs: context.needs.clone(),
            dense: vec![],
            frames,
            value_functions: plan.value_functions.iter().map(|_| ValueCandidates::default()).collect(),
            accumulators: plan.frames.iter().map(accumulators).collect(),
            plan: plan.clone(),
        }
    }

    /// Returns the rank of each row, in the order that the rows are arranged.
    fn ranks(&mut self, partitioned: &PartitionedBatch, rank: Rank) -> ArrayRef {
        let mut ranks = Vec::with_capacity(partitioned.rows.len());
        for segment in &partitioned.segments {
            let mut group = PeerGroup { rows_before: segment.before, groups_before: 0 };
            if rank == Rank::Row {
                ranks.extend((0..segment.rows.len()).map(|offset| group.rank(rank, offset) as i64));
                continue;
            }
            let dense = entry(&mut self.dense, segment.key, segment.before == 0);
            group.groups_before = *dense;
            for peers in partitioned.rows[segment.rows.clone()].chunk_by(|a, b| partitioned.order.are_peers(*a, *b)) {
                ranks.resize(ranks.len() + peers.len(), group.rank(rank, 0) as i64);
                group.advance(peers.len());
            }
            if rank == Rank::Dense {
                *dense = group.groups_before;
            }
        }
        Arc::new(Int64Array::from(ranks))
    }

    fn compute(&mut self, partitioned: PartitionedBatch) -> Result<Batch> {
        // Complete keys come out as they are arranged. Other rows come out in order of time, as they came.
        let mut positions: Vec<u32> = (0..partitioned.rows.len() as u32).collect();
        if !partitioned.is_whole {
            partitioned.rows.iter().zip(0..).for_each(|(row, position)| positions[*row as usize] = position);
        }
        let positions = UInt32Array::from(positions);
        let mut results = vec![];
        for rank in self.plan.ranks.clone() {
            results.push(take(&self.ranks(&partitioned, rank), &positions, None)?);
        }
        let measure = self.plan.measure.as_ref().map(|measure| partitioned.batch.value(measure)).transpose()?;
        let measure = measure.map(|column| RangeColumn::new(column, &self.plan.order[0]));
        let spans: Vec<Vec<Span>> = self
            .frames
            .iter_mut()
            .map(|frame| {
                frame.spans(
                    &partitioned.rows,
                    &partitioned.segments,
                    |a, b| partitioned.order.are_peers(a, b),
                    measure.as_ref(),
                )
            })
            .collect();
        let spans_of = |frame| &spans[self.frames.iter().position(|known| known.frame == frame).unwrap_or(0)];
        for (function, candidates) in self.plan.value_functions.iter().zip(&mut self.value_functions) {
            results.push(candidates.evaluate(function, &partitioned, spans_of(function.frame), positions.values())?);
        }
        for ((frame, accumulators), queues) in self.plan.frames.iter().zip(&mut self.accumulators) {
            let (batch_work, wanted) = batch_work(&partitioned, spans_of(*frame));
            let wanted =
                UInt32Array::from_iter_values(positions.values().iter().map(|position| wanted[*position as usize]));
            for (accumulator, queue) in accumulators.iter().zip(queues) {
                // Each row gets a list of all the values of its frame.
                if accumulator.fold == Fold::Bag && accumulator.asks.is_empty() {
                    let value_bytes =
                        column_bytes(partitioned.batch.value(&accumulator.args[0])?) / wanted.len().max(1);
                    let values: usize = spans_of(*frame).iter().map(|span| (span.end - span.start) as usize).sum();
                    self.consumer.allow(values.saturating_mul(value_bytes * LIST_COPIES))?;
                }
                results.push(take(
                    &queue.run(&Arguments::new(accumulator, &partitioned.batch)?, &batch_work)?,
                    &wanted,
                    None,
                )?);
            }
        }
        let mut batch = partitioned.batch;
        let time = self.partitioner.waiting.side.time;
        batch.columns.retain(|slot, _| self.needs.binary_search(slot).is_ok() || Some(*slot) == time);
        let mut batch = if partitioned.is_whole { batch.reordered(partitioned.rows)? } else { batch };
        batch.columns.extend(self.results.iter().copied().zip(results));
        Ok(batch)
    }
}

/// Returns the accumulators' work for some spans, without those that repeat the one before, and for each row the index
/// of its span in that work.
fn batch_work<'a>(partitioned: &'a PartitionedBatch, spans: &[Span]) -> (BatchWork<'a>, Vec<u32>) {
    let mut batch_work = BatchWork { order: &partitioned.rows, keys: vec![], spans: vec![] };
    let mut wanted = Vec::with_capacity(spans.len());
    for segment in &partitioned.segments {
        let first = batch_work.spans.len();
        for span in &spans[segment.rows.clone()] {
            if batch_work.spans[first..].last() != Some(span) {
                batch_work.spans.push(span.clone());
            }
            wanted.push(batch_work.spans.len() as u32 - 1);
        }
        let key = segment.key;
        let fresh = segment.before == 0;
        let rows = segment.rows.clone();
        batch_work.keys.push(KeyWork { key, fresh, rows, spans: first..batch_work.spans.len(), rest: None });
    }
    (batch_work, wanted)
}

impl Spillable for OverOperator {
    fn size(&self) -> Size {
        let frames = self
            .frames
            .iter()
            .map(FrameBounds::size_bytes)
            .chain(self.value_functions.iter().map(ValueCandidates::size_bytes));
        let kept: usize = frames.chain(self.accumulators.iter().flatten().map(|queues| queues.size_bytes())).sum();
        // Complete keys leave no state but that of the latest batch.
        self.partitioner.size()
            + if self.partitioner.streams {
                Size::pinned(kept + vector_bytes(&self.dense))
            } else {
                Size::movable(kept)
            }
    }

    fn spill(&mut self) -> Result<()> {
        self.partitioner.spill()
    }
}

impl Operator for OverOperator {
    fn accept(&mut self, _: usize, rows: Partials) -> Result<()> {
        self.partitioner.waiting.accept(rows);
        Ok(())
    }

    fn next(&mut self, progress: Progress, _: &mut StageContext) -> Result<Option<Batch>> {
        let Some(partitioned) = self.partitioner.next(progress.watermark)? else { return Ok(None) };
        let rows = partitioned.batch.clone();
        let results = self.compute(partitioned)?;
        if let Some(ids) = self.partitioner.sweep(&rows)? {
            gather(&mut self.dense, &ids);
            self.frames.iter_mut().for_each(|frame| frame.gather(&ids));
            self.value_functions.iter_mut().for_each(|candidates| candidates.gather(&ids));
            self.accumulators.iter_mut().flatten().for_each(|queues| queues.gather(&ids));
        }
        Ok(Some(results))
    }

    fn export(&mut self) -> Result<Vec<StatePart>> {
        let keys = self.partitioner.counts.len();
        self.dense.resize(keys, 0);
        let mut columns = vec![integer_lists(self.dense.iter().map(|rank| [*rank as i64]))];
        columns.extend(self.frames.iter_mut().map(|frame| frame.export(keys)));
        for (candidates, function) in self.value_functions.iter_mut().zip(&self.plan.value_functions) {
            columns.extend(candidates.export(function, keys)?);
        }
        for queues in self.accumulators.iter_mut().flatten() {
            columns.extend(queues.export(keys)?);
        }
        self.partitioner.export(columns)
    }

    fn restore(&mut self, _: usize, kept: Batch) -> Result<()> {
        let columns = self.partitioner.restore(kept)?;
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
            .try_for_each(|(candidates, columns)| candidates.import(columns))
    }
}
