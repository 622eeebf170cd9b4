//! What joins have in common: two sides that are taken in step, and pairs of pointers to their rows.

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

use crate::operators::Station;
use crate::operators::sort::order::{by, sorted};
use crate::operators::sort::time_buffer::Sequencer;
use crate::state::keys::Keyed;
use crate::state::portable::Saved;

/// The key of a row that can match no other.
pub const NO_KEY: u32 = u32::MAX;

/// Pointers to a left and a right row, either of which may be missing, and when they met.
#[derive(Default)]
pub struct Pairs {
    pub rows: [Vec<u64>; 2],
    pub times: Vec<i64>,
}

impl Pairs {
    /// Adds a row of one side, and a row of the other.
    #[inline]
    pub fn push(&mut self, side: usize, own: u64, other: u64, time: i64) {
        self.rows[side].push(own);
        self.rows[1 - side].push(other);
        self.times.push(time);
    }

    /// Keeps the pairs at these positions, which ascend.
    pub fn keep(&mut self, positions: impl Iterator<Item = usize> + Clone) {
        self.rows.iter_mut().for_each(|rows| *rows = positions.clone().map(|at| rows[at]).collect());
        self.times = positions.map(|at| self.times[at]).collect();
    }
}

/// The pairs of one row of a side with some of the other's, which lie together.
pub struct Fan {
    pub side: usize,
    pub row: u64,
    pub others: Range<u64>,
}

/// One side's rows in a batch, in order of time.
#[derive(Default)]
pub struct Arrivals {
    pub times: ScalarBuffer<i64>,
    pub keys: Vec<u32>,
    /// The pointer of the first, and how many have been dealt with.
    pub first: u64,
    pub done: usize,
}

/// The side whose next row comes first. Of rows at one time, those of the side `eager` do.
#[inline]
pub fn next_side(sides: &[Arrivals; 2], eager: usize) -> Option<usize> {
    match [eager, 1 - eager].map(|side| sides[side].times.get(sides[side].done)) {
        [Some(own), Some(other)] if other < own => Some(1 - eager),
        [Some(_), _] => Some(eager),
        [None, other] => other.map(|_| 1 - eager),
    }
}

pub struct Sides {
    pub waiting: [Sequencer; 2],
    pub stores: [RowStore; 2],
    pub keys: Keyed,
    pub station: Arc<Station>,
    scope: Arc<Scope>,
    pub sorter: Sorter,
    /// The slots of each side that the results have, and those that the rest of the condition reads.
    needed: [Vec<Slot>; 2],
    tested: [Vec<Slot>; 2],
}

impl Sides {
    pub fn new(station: &Arc<Station>, scope: &Arc<Scope>, simd: Simd) -> Sides {
        let tested = |side: usize| {
            let needs = station.rest.iter().flat_map(|rest| &rest.needs);
            needs.copied().filter(|slot| station.sides[side].slots.contains(slot)).collect()
        };
        Sides {
            waiting: [0, 1].map(|side| Sequencer::new(station, side)),
            stores: Default::default(),
            keys: Keyed::new(&station.code),
            station: station.clone(),
            scope: scope.clone(),
            sorter: Sorter::new(simd),
            needed: [0, 1].map(|side| station.needed(side)),
            tested: [0, 1].map(tested),
        }
    }

    /// Keeps some runs of a side's rows, and numbers their keys.
    pub fn admit(&mut self, side: usize, runs: Vec<Batch>) -> Result<Arrivals> {
        let (own, mut frame) = (&self.station.sides[side], Batch::concat(runs)?);
        if frame.rows == 0 {
            return Ok(Arrivals::default());
        }
        if let Some(time) = own.time {
            frame = sorted(frame, &[by(time)], own.place, &mut self.sorter)?;
        }
        let (times, mut keys) = (self.waiting[side].times(&frame), self.keys.identify(&frame, &own.keys)?);
        if let Some(valid) =
            own.keys.iter().fold(None, |valid, key| NullBuffer::union(valid.as_ref(), frame.columns[key].nulls()))
        {
            keys.iter_mut().zip(&valid).filter(|(_, valid)| !valid).for_each(|(key, _)| *key = NO_KEY);
        }
        keys[..times.partition_point(|time| *time == i64::MIN)].fill(NO_KEY);
        Ok(Arrivals { times, keys, first: self.stores[side].push(frame)?, done: 0 })
    }

    /// The rows that wait.
    pub fn export(&self) -> impl Iterator<Item = Saved> {
        self.waiting.iter().enumerate().flat_map(|(side, waiting)| waiting.export(side))
    }

    fn gather(&self, pairs: &Pairs, slots: &[Vec<Slot>; 2]) -> Result<Batch> {
        let side = |side: usize| {
            self.stores[side].gather(&pairs.rows[side], &slots[side], |slot| self.scope.slots[slot].ty.clone())
        };
        Ok(Batch::new(side(0)?.into_iter().chain(side(1)?), pairs.times.len()))
    }

    /// The positions of the pairs that meet the rest of the condition, if it has any.
    pub fn test(&self, pairs: &Pairs, pass: &mut StageContext) -> Result<Option<Vec<usize>>> {
        let Some(rest) = &self.station.rest else { return Ok(None) };
        let passed = rest.stages.run(self.gather(pairs, &self.tested)?, pass)?;
        Ok(Some((0..passed.rows).map(|row| passed.origin(row)).collect()))
    }

    /// What an inner join gives of a fan that meets at a time. Unlike [`Pairs`], it needs no pointer for each pair.
    pub fn fan_out(&self, Fan { side, row, others }: Fan, time: i64, pass: &mut StageContext) -> Result<Batch> {
        let (own, others) = (self.stores[side].rows(&[row])?, self.stores[1 - side].parts(others));
        let others = Batch::concat(others.map(|(frame, rows)| frame.slice(rows)).collect())?;
        let both = |slots: &[Vec<Slot>; 2], kept: Option<UInt32Array>| {
            let only = |frame: &Batch, side: usize| {
                let columns = frame.columns.iter().filter(|(slot, _)| slots[side].contains(slot));
                Batch::new(columns.map(|(slot, column)| (*slot, column.clone())), frame.rows)
            };
            let others = kept.into_iter().try_fold(only(&others, 1 - side), Batch::take)?;
            let own = only(&own, side).reordered(vec![0; others.rows])?;
            Result::<_>::Ok(Batch::new(own.columns.into_iter().chain(others.columns), others.rows))
        };
        let passed = self.station.rest.as_ref().map(|rest| rest.stages.run(both(&self.tested, None)?, pass));
        let mut frame = both(&self.needed, passed.transpose()?.and_then(|passed| passed.origins))?;
        if let Some(at) = self.station.at {
            let times: ArrayRef = Arc::new(Int64Array::new(repeated(time, frame.rows), None));
            frame.columns.insert(at, types::recast(&times, &self.scope.slots[at].ty)?);
        }
        Ok(frame)
    }

    /// The rows that pairs stand for, in order of time. A pair's place is its left row's, if it has one.
    pub fn results(&mut self, pairs: Pairs) -> Result<Batch> {
        let mut frame = self.gather(&pairs, &self.needed)?;
        if let [Some(left), Some(right)] = [0, 1].map(|side| self.station.sides[side].place)
            && frame.columns.contains_key(&left)
            && pairs.rows[0].contains(&NOWHERE)
        {
            let others = self.stores[1].gather(&pairs.rows[1], &[right], |_| arrow::datatypes::DataType::Int64)?;
            let (own, others) = (values::<i64>(frame.column(left)?), values::<i64>(&others[0].1));
            let place = |(at, row): (usize, &u64)| if *row == NOWHERE { others[at] } else { own[at] };
            frame
                .columns
                .insert(left, Arc::new(Int64Array::from_iter_values(pairs.rows[0].iter().enumerate().map(place))));
        }
        let Some(at) = self.station.at else { return Ok(frame) };
        frame.columns.insert(
            at,
            types::recast(&(Arc::new(Int64Array::from(pairs.times)) as ArrayRef), &self.scope.slots[at].ty)?,
        );
        sorted(frame, &[by(at)], None, &mut self.sorter)
    }
}

impl Spillable for Sides {
    fn size(&self) -> Size {
        Size::pinned(self.keys.size_bytes() + self.stores.iter().map(RowStore::size_bytes).sum::<usize>())
            + Size::movable(self.waiting.iter().map(Sequencer::hot_bytes).sum())
    }

    fn spill(&mut self) -> Result<()> {
        self.waiting.iter_mut().try_for_each(|side| side.spill(&mut self.sorter))
    }
}
