//! What the joins share: two sides that are processed in step, and pairs of pointers to their rows.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array, UInt32Array};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use tailrace_common::{Result, types};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::values;
use tailrace_exec::memory::{Size, Spillable};
use tailrace_exec::row_store::{NOWHERE, RowStore};
use tailrace_exec::stages::StageContext;
use tailrace_exec::stages::windows::repeated;
use tailrace_jit::Scope;
use tailrace_kernels::{Simd, Sorter};
use tailrace_plan::job::Slot;

use crate::operators::context::OperatorContext;
use crate::operators::sort::order::{by, sorted};
use crate::operators::sort::time_buffer::TimeBuffer;
use crate::state::keys::ExpiringKeys;
use crate::state::portable::StatePart;

/// The key number of a row that can match no other, because its key or its time is NULL.
pub const NO_KEY: u32 = u32::MAX;

/// Matches: pointers to a left and a right row, either of which may be `NOWHERE`, and the time of each match.
#[derive(Default)]
pub struct Pairs {
    pub rows: [Vec<u64>; 2],
    pub times: Vec<i64>,
}

impl Pairs {
    /// Adds a pair of a row of `side` and a row of the other side.
    #[inline]
    pub fn push(&mut self, side: usize, row: u64, other: u64, time: i64) {
        self.rows[side].push(row);
        self.rows[1 - side].push(other);
        self.times.push(time);
    }

    /// Keeps the pairs at the given positions, which must be in ascending order.
    pub fn keep(&mut self, positions: impl Iterator<Item = usize> + Clone) {
        self.rows.iter_mut().for_each(|rows| *rows = positions.clone().map(|at| rows[at]).collect());
        self.times = positions.map(|at| self.times[at]).collect();
    }
}

/// The pairs of one row of a side with a range of the other side's rows.
pub struct FanOut {
    pub side: usize,
    pub row: u64,
    pub others: Range<u64>,
}

/// One side's rows in a batch, in order of time.
#[derive(Default)]
pub struct SideBatch {
    pub times: ScalarBuffer<i64>,
    pub keys: Vec<u32>,
    /// The pointer of the first row, and the number of rows that have been processed.
    pub first: u64,
    pub done: usize,
}

/// Returns the side whose next row has the earlier time. On a tie, that is the side `eager`.
#[inline]
pub fn next_side(sides: &[SideBatch; 2], eager: usize) -> Option<usize> {
    match [eager, 1 - eager].map(|side| sides[side].times.get(sides[side].done)) {
        [Some(time), Some(other)] if other < time => Some(1 - eager),
        [Some(_), _] => Some(eager),
        [None, other] => other.map(|_| 1 - eager),
    }
}

/// The rows and keys of both sides of a join.
pub struct JoinSides {
    pub waiting: [TimeBuffer; 2],
    pub stores: [RowStore; 2],
    pub keys: ExpiringKeys,
    pub context: Arc<OperatorContext>,
    scope: Arc<Scope>,
    pub sorter: Sorter,
    /// The slots of each side that the results need, and those that the rest of the condition reads.
    needed: [Vec<Slot>; 2],
    tested: [Vec<Slot>; 2],
}

impl JoinSides {
    pub fn new(context: &Arc<OperatorContext>, scope: &Arc<Scope>, simd: Simd) -> JoinSides {
        let tested =
            |side: usize| context.rest.as_ref().map_or(vec![], |rest| context.slots_of_side(side, &rest.needs));
        JoinSides {
            waiting: [0, 1].map(|side| TimeBuffer::new(context, side)),
            stores: Default::default(),
            keys: ExpiringKeys::new(&context.code),
            context: context.clone(),
            scope: scope.clone(),
            sorter: Sorter::new(simd),
            needed: [0, 1].map(|side| context.needed(side)),
            tested: [0, 1].map(tested),
        }
    }

    /// Stores some runs of a side's rows, and numbers their keys.
    pub fn admit(&mut self, side: usize, runs: Vec<Batch>) -> Result<SideBatch> {
        let layout = &self.context.sides[side];
        let mut batch = Batch::concat(runs)?;
        if batch.rows == 0 {
            return Ok(SideBatch::default());
        }
        if let Some(time) = layout.time {
            batch = sorted(batch, &[by(time)], layout.sequence_number, &mut self.sorter)?;
        }
        let times = self.waiting[side].times(&batch);
        let mut keys = self.keys.identify(&batch, &layout.keys)?;
        if let Some(valid) =
            layout.keys.iter().fold(None, |valid, key| NullBuffer::union(valid.as_ref(), batch.columns[key].nulls()))
        {
            keys.iter_mut().zip(&valid).filter(|(_, valid)| !valid).for_each(|(key, _)| *key = NO_KEY);
        }
        keys[..times.partition_point(|time| *time == i64::MIN)].fill(NO_KEY);
        Ok(SideBatch { times, keys, first: self.stores[side].push(batch)?, done: 0 })
    }

    /// Returns the rows that wait for the watermark, for a checkpoint.
    pub fn export(&self) -> impl Iterator<Item = StatePart> {
        self.waiting.iter().enumerate().flat_map(|(side, waiting)| waiting.export(side))
    }

    fn gather(&self, pairs: &Pairs, slots: &[Vec<Slot>; 2]) -> Result<Batch> {
        let side = |side: usize| {
            self.stores[side].gather(&pairs.rows[side], &slots[side], |slot| self.scope.slots[slot].ty.clone())
        };
        Ok(Batch::new(side(0)?.into_iter().chain(side(1)?), pairs.times.len()))
    }

    /// Returns the positions of the pairs that meet the rest of the condition, or `None` if there is no such rest.
    pub fn test(&self, pairs: &Pairs, stage_context: &mut StageContext) -> Result<Option<Vec<usize>>> {
        let Some(rest) = &self.context.rest else { return Ok(None) };
        let passed = rest.stages.run(self.gather(pairs, &self.tested)?, stage_context)?;
        Ok(Some((0..passed.rows).map(|row| passed.origin(row)).collect()))
    }

    /// Returns an inner join's results for a fan-out at a given time. Unlike [`Pairs`], this needs no pointer for each
    /// pair.
    pub fn fan_out(
        &self,
        FanOut { side, row, others }: FanOut,
        time: i64,
        stage_context: &mut StageContext,
    ) -> Result<Batch> {
        let single = self.stores[side].rows(&[row])?;
        let others = self.stores[1 - side].parts(others);
        let others = Batch::concat(others.map(|(batch, rows)| batch.slice(rows)).collect())?;
        let both = |slots: &[Vec<Slot>; 2], kept: Option<UInt32Array>| {
            let only = |batch: &Batch, side: usize| {
                let column = |slot: &Slot| Some((*slot, batch.columns.get(slot)?.clone()));
                Batch::new(slots[side].iter().filter_map(column), batch.rows)
            };
            let others = kept.into_iter().try_fold(only(&others, 1 - side), Batch::take)?;
            let single = only(&single, side).reordered(vec![0; others.rows])?;
            Result::<_>::Ok(Batch::new(single.columns.into_iter().chain(others.columns), others.rows))
        };
        let passed = self.context.rest.as_ref().map(|rest| rest.stages.run(both(&self.tested, None)?, stage_context));
        let mut batch = both(&self.needed, passed.transpose()?.and_then(|passed| passed.origins))?;
        if let Some(at) = self.context.at {
            let times: ArrayRef = Arc::new(Int64Array::new(repeated(time, batch.rows), None));
            batch.columns.insert(at, types::recast(&times, &self.scope.slots[at].ty)?);
        }
        Ok(batch)
    }

    /// Returns the rows that some pairs stand for, in order of time. A pair has the sequence number of its left row, or
    /// of its right row if it has no left one.
    pub fn results(&mut self, pairs: Pairs) -> Result<Batch> {
        let mut batch = self.gather(&pairs, &self.needed)?;
        if let [Some(left), Some(right)] = [0, 1].map(|side| self.context.sides[side].sequence_number)
            && batch.columns.contains_key(&left)
            && pairs.rows[0].contains(&NOWHERE)
        {
            let others = self.stores[1].gather(&pairs.rows[1], &[right], |_| arrow::datatypes::DataType::Int64)?;
            let lefts = values::<i64>(batch.column(left)?);
            let others = values::<i64>(&others[0].1);
            let number = |(at, row): (usize, &u64)| if *row == NOWHERE { others[at] } else { lefts[at] };
            batch
                .columns
                .insert(left, Arc::new(Int64Array::from_iter_values(pairs.rows[0].iter().enumerate().map(number))));
        }
        let Some(at) = self.context.at else { return Ok(batch) };
        batch.columns.insert(
            at,
            types::recast(&(Arc::new(Int64Array::from(pairs.times)) as ArrayRef), &self.scope.slots[at].ty)?,
        );
        sorted(batch, &[by(at)], None, &mut self.sorter)
    }
}

impl Spillable for JoinSides {
    fn size(&self) -> Size {
        Size::pinned(self.keys.size_bytes() + self.stores.iter().map(RowStore::size_bytes).sum::<usize>())
            + Size::movable(self.waiting.iter().map(TimeBuffer::resident_bytes).sum())
    }

    fn spill(&mut self) -> Result<()> {
        self.waiting.iter_mut().try_for_each(|side| side.spill(&mut self.sorter))
    }
}
