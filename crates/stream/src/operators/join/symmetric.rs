//! Window and interval joins, by symmetric hashing.
//!
//! The rows of both sides are processed in one order of time. Each row probes the other side for the earlier rows of
//! its key, newest first, and then stays for as long as a later row could match it. When it expires without a match, an
//! outer join emits it.
//!
//! A closed window that is too large for the cache is first split by key into buckets, and each bucket is joined by
//! itself: as a [`ClosedWindowJoin`] if the key fits a word, which is faster. With no key, a side of few rows is paired
//! with the other a part at a time.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray};
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::words;
use tailrace_exec::memory::{Size, Spillable, vector_bytes};
use tailrace_exec::row_store::NOWHERE;
use tailrace_exec::stages::StageContext;
use tailrace_jit::Scope;
use tailrace_kernels::Simd;
use tailrace_plan::join::{self as plan, JoinKind, TimeBound};
use tailrace_plan::window::{FINAL_WATERMARK, NO_WATERMARK};

use crate::operators::context::OperatorContext;
use crate::operators::join::closed_window::ClosedWindowJoin;
use crate::operators::join::pairs::{JoinSides, NO_KEY, Pairs, SideBatch, next_side};
use crate::operators::operator::Operator;
use crate::operators::sort::order::{by, sorted};
use crate::operators::sort::time_buffer::{BATCH_ROWS, complete_through, next_batch};
use crate::progress::Progress;
use crate::state::partitions::SpillPartitions;
use crate::state::portable::{KEPT, Partials, StatePart};

pub struct SymmetricHashJoin {
    kind: JoinKind,
    /// Whether a left row needs no more than one match.
    first_is_enough: bool,
    /// For a row of each side, the least and greatest time of a match, relative to the row's time.
    time_bounds: [(i64, i64); 2],
    /// Whether each batch has all the rows that can match its rows.
    has_closed_batches: bool,
    /// Whether rows have no time, and so never expire.
    is_timeless: bool,
    sides: JoinSides,
    chains: [Chains; 2],
    batch: [SideBatch; 2],
    /// The time up to which `batch` has every row.
    through: i64,
    /// Each side's buckets that are still to be joined.
    buckets: [SpillPartitions; 2],
    /// Whether the buckets are all of one closed window and their rows have no sequence numbers, so that they may be
    /// paired in any order.
    is_unordered: bool,
    /// The bucket that is being joined all at once, instead of `batch`.
    closed_window: Option<ClosedWindowJoin>,
}

/// The rows that one side keeps, from the pointer `first` on, chained by key.
#[derive(Default)]
struct Chains {
    rows: VecDeque<Link>,
    first: u64,
    /// The newest row of each key.
    newest: Vec<u64>,
}

#[derive(Clone)]
struct Link {
    time: i64,
    /// The pointer of the previous row with the same key.
    earlier: u64,
    matched: bool,
}

impl Chains {
    #[inline]
    fn get(&self, pointer: u64) -> Option<&Link> {
        self.rows.get(pointer.wrapping_sub(self.first) as usize)
    }

    /// Adds the side's next row to the chain of its key.
    #[inline]
    fn push(&mut self, key: u32, time: i64, matched: bool) {
        let pointer = self.first + self.rows.len() as u64;
        let earlier = self.newest.get_mut(key as usize).map_or(NOWHERE, |newest| std::mem::replace(newest, pointer));
        self.rows.push_back(Link { time, earlier, matched });
    }
}

impl SymmetricHashJoin {
    pub fn new(context: &Arc<OperatorContext>, join: &plan::Join, scope: &Arc<Scope>, simd: Simd) -> SymmetricHashJoin {
        let (low, high) = match join.time_bound {
            TimeBound::Within(low, high) => (low, high),
            TimeBound::Unbounded(Some(ttl)) => (-ttl, ttl),
            _ => (0, 0),
        };
        let is_timeless = join.time_bound == TimeBound::Unbounded(None) && context.has_unbounded_state;
        SymmetricHashJoin {
            kind: join.kind,
            first_is_enough: !join.kind.pairs() && join.rest.is_none(),
            time_bounds: [(low, high), (-high, -low)],
            has_closed_batches: matches!(join.time_bound, TimeBound::Window | TimeBound::Unbounded(None))
                && !is_timeless,
            is_timeless,
            sides: JoinSides::new(context, scope, simd),
            chains: Default::default(),
            batch: Default::default(),
            through: NO_WATERMARK,
            buckets: Default::default(),
            is_unordered: false,
            closed_window: None,
        }
    }

    /// Loads the next batch, and returns true if there was one.
    fn load(&mut self, watermark: i64) -> Result<bool> {
        let [Some(left), Some(right)] = self.buckets.each_mut().map(SpillPartitions::pop) else {
            let limit = if self.is_timeless { Some(0) } else { complete_through(watermark) };
            let Some(last) = next_batch(&self.sides.waiting.each_ref(), limit) else { return Ok(false) };
            let waiting = &mut self.sides.waiting;
            // A batch of several windows is small and is not split, since the windows must come out in order.
            let is_one_window = self.has_closed_batches && !waiting.iter().any(|side| side.has_before(last));
            self.is_unordered = is_one_window && waiting.iter().all(|buffer| buffer.side.sequence_number.is_none());
            (self.buckets, self.through) =
                ([waiting[0].take_partitions(last)?, waiting[1].take_partitions(last)?], last);
            self.make_buckets(is_one_window)?;
            return self.load(watermark);
        };
        let disk = &self.sides.waiting[0].buckets.disk;
        let sides = [Batch::concat(disk.load(left)?)?, Batch::concat(disk.load(right)?)?];
        if self.is_unordered && !self.first_is_enough && self.start_closed_window(&sides)? {
            return Ok(true);
        }
        let [left, right] = sides.map(|rows| vec![rows]);
        if self.has_closed_batches {
            self.sides.keys.clear((left[0].rows + right[0].rows).min(BATCH_ROWS));
            self.chains.iter_mut().for_each(|chains| chains.newest.clear());
        } else if let Some(ids) = self.sides.keys.sweep(self.oldest())? {
            self.chains
                .iter_mut()
                .for_each(|chains| chains.newest = ids.iter().map(|id| chains.newest[*id as usize]).collect());
        }
        self.batch = [self.admit(0, left)?, self.admit(1, right)?];
        Ok(true)
    }

    /// Splits the rows that have been taken into buckets that can be joined independently.
    fn make_buckets(&mut self, is_one_window: bool) -> Result<()> {
        const FEW_ROWS: usize = 1024;
        let waiting = &mut self.sides.waiting;
        let may_split = self.is_unordered && waiting[0].side.keys.is_empty();
        // A side can be repeated in every bucket only if it does not matter which of its rows have matched.
        let may_repeat = |side: &usize| {
            self.buckets[*side].rows <= FEW_ROWS && !self.kind.keeps(*side) && (self.kind.pairs() || *side == 1)
        };
        if let Some(short) = [1, 0].into_iter().find(may_repeat).filter(|_| may_split) {
            let count = self.buckets[1 - short].cut(BATCH_ROWS / 4);
            self.buckets[short].repeat(count);
            return Ok(());
        }
        let count = if is_one_window { waiting[0].buckets.count(self.buckets.iter()) } else { 1 };
        waiting
            .iter_mut()
            .zip(&mut self.buckets)
            .try_for_each(|(side, partitions)| side.buckets.spread(partitions, count))
    }

    /// Starts a [`ClosedWindowJoin`] and returns true, if both sides have rows, and the key is absent or is one word
    /// that is never NULL.
    fn start_closed_window(&mut self, sides: &[Batch; 2]) -> Result<bool> {
        let mut keys = vec![];
        let simd = self.sides.sorter.simd;
        for (rows, waiting) in sides.iter().zip(&self.sides.waiting) {
            if rows.rows == 0 {
                return Ok(false);
            }
            match &waiting.side.keys[..] {
                [] => {}
                [key]
                    if let (words, true) = words(rows.column(*key)?)?
                        && rows.column(*key)?.null_count() == 0 =>
                {
                    keys.push(words)
                }
                _ => return Ok(false),
            }
        }
        let mut pointers = [0..0, 0..0];
        for (side, rows) in sides.iter().enumerate() {
            let first = self.sides.stores[side].push(rows.clone())?;
            pointers[side] = first..first + rows.rows as u64;
            if self.kind != JoinKind::Inner {
                self.chains[side].rows.resize(rows.rows, Link { time: self.through, earlier: NOWHERE, matched: false });
            }
        }
        self.closed_window = Some(ClosedWindowJoin::new(self.sides.context.sorts.then_some(simd), pointers, &keys));
        Ok(true)
    }

    /// Returns the time of the oldest row that is kept.
    fn oldest(&self) -> i64 {
        self.chains
            .iter()
            .filter_map(|chains| chains.rows.front())
            .map(|link| link.time)
            .min()
            .unwrap_or(FINAL_WATERMARK)
    }

    /// Probes with the rows of the batch until there are enough pairs. Returns the time of the next row, if one is
    /// left.
    fn probe(&mut self, pairs: &mut Pairs) -> Option<i64> {
        if let Some(closed_window) = &mut self.closed_window {
            if closed_window.next(self.through, pairs) {
                return Some(self.through);
            }
            // An inner join has made no links, so `expire` would not free these rows.
            let sides = self.chains.iter_mut().zip(&closed_window.pointers).filter(|_| self.kind == JoinKind::Inner);
            sides.for_each(|(chains, pointers)| chains.first = pointers.end);
            self.closed_window = None;
            return None;
        }
        while let Some(side) = next_side(&self.batch, 1) {
            let [left, right] = &mut self.batch;
            let [left_chains, right_chains] = &mut self.chains;
            let (arrivals, others, chains, other_chains) = if side == 0 {
                (left, &*right, left_chains, &*right_chains)
            } else {
                (right, &*left, right_chains, &*left_chains)
            };
            // This side continues for as long as its rows come first.
            let next = others.times.get(others.done).map(|time| time.saturating_sub(1 - side as i64));
            let times = &arrivals.times[arrivals.done..];
            let (low, high) = self.time_bounds[side];
            for (index, (time, key)) in times.iter().zip(&arrivals.keys[arrivals.done..]).enumerate() {
                if index > 0 && next.is_some_and(|next| *time > next) {
                    break;
                }
                if pairs.times.len() >= BATCH_ROWS {
                    return Some(*time);
                }
                let mut other = other_chains.newest.get(*key as usize).copied().unwrap_or(NOWHERE);
                while let Some(link) = other_chains.get(other).filter(|link| link.time >= time.saturating_add(low)) {
                    if link.time <= time.saturating_add(high) {
                        pairs.push(side, arrivals.first + arrivals.done as u64, other, *time);
                        if self.first_is_enough && side == 0 {
                            break;
                        }
                    }
                    other = link.earlier;
                }
                chains.push(*key, *time, false);
                arrivals.done += 1;
            }
        }
        None
    }

    /// Stores some runs of a side's rows, and extends the lifetimes of their keys.
    fn admit(&mut self, side: usize, runs: Vec<Batch>) -> Result<SideBatch> {
        let rows = self.sides.admit(side, runs)?;
        let until = &mut self.sides.keys.until;
        self.chains.iter_mut().for_each(|chains| chains.newest.resize(until.len(), NOWHERE));
        for (key, time) in
            rows.keys.iter().zip(&rows.times).filter(|(key, _)| **key != NO_KEY && !self.has_closed_batches)
        {
            until[*key as usize] = until[*key as usize].max(*time);
        }
        Ok(rows)
    }

    /// Applies the rest of the condition, marks the rows that have matched, and keeps the pairs that the join emits.
    fn filter_pairs(&mut self, pairs: &mut Pairs, stage_context: &mut StageContext) -> Result<()> {
        if let Some(passed) = self.sides.test(pairs, stage_context)? {
            pairs.keep(passed.iter().copied());
        }
        let mut firsts = vec![];
        for side in (0..2).filter(|side| self.kind.keeps(*side) || (*side == 0 && self.kind == JoinKind::Semi)) {
            for (at, row) in pairs.rows[side].iter().enumerate() {
                let Chains { rows, first, .. } = &mut self.chains[side];
                let was_matched = std::mem::replace(&mut rows[(row - *first) as usize].matched, true);
                firsts.extend((self.kind == JoinKind::Semi && !was_matched).then_some(at));
            }
        }
        if !self.kind.pairs() {
            pairs.keep(firsts.iter().copied());
        }
        Ok(())
    }

    /// Drops the rows that no row after `through` can match, and adds the unmatched ones to `pairs` for an outer join.
    fn expire(&mut self, through: Option<i64>, pairs: &mut Pairs) {
        for (side, chains) in self.chains.iter_mut().enumerate().filter(|_| !self.is_timeless) {
            let last = |link: &Link| link.time.saturating_add(self.time_bounds[side].1.max(0));
            let count = chains.rows.partition_point(|link| Some(last(link)) <= through);
            if self.kind.keeps(side) {
                let unmatched = chains.rows.range(..count).zip(chains.first..).filter(|(link, _)| !link.matched);
                unmatched.for_each(|(link, pointer)| pairs.push(side, pointer, NOWHERE, last(link)));
            }
            chains.rows.drain(..count);
            chains.first += count as u64;
        }
    }
}

impl Spillable for SymmetricHashJoin {
    fn size(&self) -> Size {
        let of_chains = |chains: &Chains| chains.rows.capacity() * size_of::<Link>() + vector_bytes(&chains.newest);
        let size = self.sides.size() + Size::pinned(self.chains.iter().map(of_chains).sum());
        // A window's rows are kept only while their bucket is joined.
        let size = if self.has_closed_batches { Size::movable(size.pinned + size.movable) } else { size };
        size + Size::movable(self.buckets.iter().map(SpillPartitions::resident_bytes).sum())
    }

    fn spill(&mut self) -> Result<()> {
        let mut sides = self.sides.waiting.iter_mut().zip(&mut self.buckets);
        sides.try_for_each(|(side, partitions)| side.buckets.spill(partitions))?;
        self.sides.spill()
    }
}

impl Operator for SymmetricHashJoin {
    fn accept(&mut self, side: usize, rows: Partials) -> Result<()> {
        self.sides.waiting[side].accept(rows);
        Ok(())
    }

    fn next(&mut self, progress: Progress, stage_context: &mut StageContext) -> Result<Option<Batch>> {
        let is_busy =
            self.closed_window.is_some() || next_side(&self.batch, 1).is_some() || self.load(progress.watermark)?;
        if let Some(closed_window) = self
            .closed_window
            .as_mut()
            .filter(|closed_window| self.kind == JoinKind::Inner && closed_window.has_wide_fans())
            && let Some(fan) = closed_window.next_fan()
        {
            return self.sides.fan_out(fan, self.through, stage_context).map(Some);
        }
        let mut pairs = Pairs::default();
        let through = match is_busy {
            true => self.probe(&mut pairs).map_or(Some(self.through), |next| next.checked_sub(1)),
            false => complete_through(progress.watermark),
        };
        self.filter_pairs(&mut pairs, stage_context)?;
        self.expire(through, &mut pairs);
        let results = (is_busy || !pairs.times.is_empty()).then(|| self.sides.results(pairs)).transpose()?;
        self.sides.stores.iter_mut().zip(&self.chains).for_each(|(store, chains)| store.free_before(chains.first));
        Ok(results)
    }

    fn export(&mut self) -> Result<Vec<StatePart>> {
        let mut saved = vec![];
        for (side, chains) in self.chains.iter().enumerate().filter(|(_, chains)| !chains.rows.is_empty()) {
            let mut rows =
                self.sides.stores[side].rows(&Vec::from_iter(chains.first..chains.first + chains.rows.len() as u64))?;
            rows.columns
                .insert(KEPT, Arc::new(chains.rows.iter().map(|link| Some(link.matched)).collect::<BooleanArray>()));
            saved.push(StatePart::kept(side, rows));
        }
        saved.extend(self.sides.export());
        Ok(saved)
    }

    fn restore(&mut self, side: usize, kept: Batch) -> Result<()> {
        let layout = &self.sides.waiting[side].side;
        let mut kept =
            sorted(kept, &Vec::from_iter(layout.time.map(by)), layout.sequence_number, &mut self.sides.sorter)?;
        let matched = kept.column(KEPT)?.as_boolean().values().clone();
        kept.columns.remove(&KEPT);
        let rows = self.admit(side, vec![kept])?;
        (0..rows.keys.len())
            .for_each(|row| self.chains[side].push(rows.keys[row], rows.times[row], matched.value(row)));
        Ok(())
    }
}
