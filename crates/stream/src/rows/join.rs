//! Window and interval joins, by symmetric hashing.
//!
//! Both sides' rows are taken in one order of time. Each meets the earlier rows of its key on the
//! other side, newest first, and then stays for as long as a later row could match it. When it
//! leaves, an outer join gives it if it has met none.
//!
//! A closed window that is too large for the cache is first split by key into buckets, and each
//! bucket is joined by itself.

use std::collections::VecDeque;
use std::sync::Arc;

use tailrace_jit::Scope;
use tailrace_kernels::Simd;
use tailrace_plan::Result;
use tailrace_plan::join::{self as plan, JoinKind, Reach};
use tailrace_plan::window::{FINAL_WATERMARK, NO_WATERMARK};

use super::pairs::{Arrivals, NO_KEY, Pairs, Sides, next_side};
use super::sequence::{BATCH_ROWS, bucket_count, buckets, complete_through, next_batch};
use super::store::NOWHERE;
use crate::frame::Frame;
use crate::operator::{Operator, Reached, Station};
use crate::portable::Partials;
use crate::stage::Pass;

pub struct Join {
    kind: JoinKind,
    has_rest: bool,
    /// For a row of each side, the least and greatest time of a match, less its own.
    reach: [(i64, i64); 2],
    /// Whether each batch has all the rows that can match its own, or whether rows have no time and never leave.
    is_whole: bool,
    is_timeless: bool,
    sides: Sides,
    chains: [Chains; 2],
    batch: [Arrivals; 2],
    /// The time through which `batch` has every row.
    through: i64,
    buckets: Vec<[Vec<Frame>; 2]>,
}

/// The rows that one side keeps, from the pointer `first`.
#[derive(Default)]
struct Chains {
    rows: VecDeque<Link>,
    first: u64,
    /// The newest row of each key.
    newest: Vec<u64>,
}

struct Link {
    time: i64,
    /// The row of its key before it.
    earlier: u64,
    matched: bool,
}

impl Chains {
    #[inline]
    fn get(&mut self, pointer: u64) -> Option<&mut Link> {
        self.rows.get_mut(pointer.wrapping_sub(self.first) as usize)
    }
}

impl Join {
    pub fn new(station: &Arc<Station>, join: &plan::Join, scope: &Arc<Scope>, simd: Simd) -> Join {
        let (low, high) = match join.reach {
            Reach::Within(low, high) => (low, high),
            Reach::Ever(Some(ttl)) => (-ttl, ttl),
            _ => (0, 0),
        };
        let is_timeless = join.reach == Reach::Ever(None) && station.hoard.is_some();
        Join {
            kind: join.kind,
            has_rest: join.rest.is_some(),
            reach: [(low, high), (-high, -low)],
            is_whole: matches!(join.reach, Reach::Window | Reach::Ever(None)) && !is_timeless,
            is_timeless,
            sides: Sides::new(station, scope, simd),
            chains: Default::default(),
            batch: Default::default(),
            through: NO_WATERMARK,
            buckets: vec![],
        }
    }

    /// Starts on the next batch, if there is one.
    fn load(&mut self, watermark: i64) -> Result<bool> {
        if self.buckets.is_empty() {
            let limit = if self.is_timeless { Some(0) } else { complete_through(watermark) };
            let Some(last) = next_batch(&self.sides.waiting.each_ref(), limit) else { return Ok(false) };
            let [left, right] = self.sides.waiting.each_mut().map(|side| side.take(last));
            let (keys, rows) = (
                self.sides.waiting.each_ref().map(|side| &side.side.keys),
                left.iter().chain(&right).map(|run| run.rows),
            );
            let count = if self.is_whole { bucket_count(rows.sum(), keys[0]) } else { 1 };
            self.buckets = buckets(left, keys[0], count)?
                .into_iter()
                .zip(buckets(right, keys[1], count)?)
                .map(Into::into)
                .collect();
            self.through = last;
        }
        if self.is_whole {
            self.sides.clear();
            self.chains.iter_mut().for_each(|chains| (chains.first, chains.newest) = (0, vec![]));
        } else if let Some(ids) = self.sides.keys.sweep(self.oldest())? {
            self.chains
                .iter_mut()
                .for_each(|chains| chains.newest = ids.iter().map(|id| chains.newest[*id as usize]).collect());
        }
        let [left, right] = self.buckets.pop().unwrap_or_default();
        self.batch = [self.sides.admit(0, left)?, self.sides.admit(1, right)?];
        self.chains.iter_mut().for_each(|chains| chains.newest.resize(self.sides.keys.until.len(), NOWHERE));
        Ok(true)
    }

    /// The time of the oldest row that is kept.
    fn oldest(&self) -> i64 {
        self.chains
            .iter()
            .filter_map(|chains| chains.rows.front())
            .map(|link| link.time)
            .min()
            .unwrap_or(FINAL_WATERMARK)
    }

    /// Takes rows of the batch until there are enough pairs. Gives the time of the next row, if any is left.
    fn meet(&mut self, pairs: &mut Pairs) -> Option<i64> {
        let first_is_enough = !self.kind.pairs() && !self.has_rest;
        while let Some(side) = next_side(&self.batch, 1) {
            let arrivals = &mut self.batch[side];
            let (time, key, own) =
                (arrivals.times[arrivals.done], arrivals.keys[arrivals.done], arrivals.first + arrivals.done as u64);
            if pairs.times.len() >= BATCH_ROWS {
                return Some(time);
            }
            arrivals.done += 1;
            let mut earlier = NOWHERE;
            if key != NO_KEY {
                let (others, (low, high)) = (&mut self.chains[1 - side], self.reach[side]);
                let (mut other, low, high) =
                    (others.newest[key as usize], time.saturating_add(low), time.saturating_add(high));
                while let Some(link) = others.get(other).filter(|link| link.time >= low) {
                    if link.time <= high {
                        pairs.push(side, own, other, time);
                        if first_is_enough && side == 0 {
                            break;
                        }
                    }
                    other = link.earlier;
                }
                earlier = std::mem::replace(&mut self.chains[side].newest[key as usize], own);
                self.sides.keys.until[key as usize] = time;
            }
            self.chains[side].rows.push_back(Link { time, earlier, matched: false });
        }
        None
    }

    /// Notes which rows have matched, and leaves the pairs that the join gives.
    fn settle(&mut self, pairs: &mut Pairs, pass: &mut Pass) -> Result<()> {
        if let Some(passed) = self.sides.test(pairs, pass)? {
            pairs.keep(passed.iter().copied());
        }
        let mut firsts = vec![];
        for side in (0..2).filter(|side| self.kind.keeps(*side) || (*side == 0 && self.kind == JoinKind::Semi)) {
            for (at, row) in pairs.rows[side].iter().enumerate() {
                let was_matched =
                    self.chains[side].get(*row).is_none_or(|link| std::mem::replace(&mut link.matched, true));
                firsts.extend((self.kind == JoinKind::Semi && !was_matched).then_some(at));
            }
        }
        if !self.kind.pairs() {
            pairs.keep(firsts.iter().copied());
        }
        Ok(())
    }

    /// Lets go of the rows that no row after `through` can match.
    fn expire(&mut self, through: Option<i64>, pairs: &mut Pairs) {
        for (side, chains) in self.chains.iter_mut().enumerate().filter(|_| !self.is_timeless) {
            let last = |link: &Link| link.time.saturating_add(self.reach[side].1.max(0));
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

impl Operator for Join {
    fn accept(&mut self, side: usize, rows: Partials) {
        self.sides.waiting[side].accept(rows);
    }

    fn next(&mut self, reached: Reached, pass: &mut Pass) -> Result<Option<Frame>> {
        let (mut pairs, is_busy) =
            (Pairs::default(), next_side(&self.batch, 1).is_some() || self.load(reached.watermark)?);
        let through = match is_busy {
            true => self.meet(&mut pairs).map_or(Some(self.through), |next| next.checked_sub(1)),
            false => complete_through(reached.watermark),
        };
        self.settle(&mut pairs, pass)?;
        self.expire(through, &mut pairs);
        let results = (is_busy || !pairs.times.is_empty()).then(|| self.sides.results(pairs)).transpose()?;
        self.sides.stores.iter_mut().zip(&self.chains).for_each(|(store, chains)| store.free_before(chains.first));
        Ok(results)
    }
}
