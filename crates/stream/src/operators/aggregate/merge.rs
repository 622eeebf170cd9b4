//! Merges groups of one pane or window that fit the cache, so that each key has one.

use std::sync::Arc;
use std::time::Instant;

use tailrace_common::Result;
use tailrace_exec::accumulators::stacks::{self, OUT, Stacks};
use tailrace_exec::batch::Batch;
use tailrace_jit::KeyTable;
use tailrace_kernels::{Simd, Sorter};
use tailrace_plan::job::Aggregation;

use crate::operators::Station;
use crate::operators::sort::order::{Order, by};

/// How an owner brings a window's groups together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Merging {
    /// In one table of all its keys.
    Whole,
    /// A bucket at a time.
    HashedBuckets,
    SortedBuckets,
    /// The same, by whichever of those is found to be faster.
    Buckets,
}

pub struct Merger {
    station: Arc<Station>,
    key_count: usize,
    keys: KeyTable,
    accumulators: Vec<Box<dyn Stacks>>,
    sorter: Sorter,
    /// The large buckets that it has timed, and the nanoseconds of a row by hashing and by sorting.
    timed: usize,
    costs: [f64; 2],
}

impl Merger {
    pub fn new(station: &Arc<Station>, aggregation: &Aggregation, simd: Simd) -> Merger {
        Merger {
            station: station.clone(),
            key_count: aggregation.keys,
            keys: KeyTable::new(&station.code),
            accumulators: aggregation.accumulators.iter().map(|accumulator| stacks::of(accumulator, simd)).collect(),
            sorter: Sorter::new(simd),
            timed: 0,
            costs: [0.0; 2],
        }
    }

    /// Takes groups whose columns are numbered from 0. Gives their accumulators in the portable form, or as results.
    pub fn merge(&mut self, groups: Vec<Batch>, portable: bool) -> Result<Batch> {
        let mut groups = Batch::concat(groups)?;
        if groups.rows == 0 {
            return Ok(groups);
        }
        let accumulators = groups.columns.split_off(&self.key_count);
        let (ids, mut merged) = self.identify(groups)?;
        for (accumulator, (slot, column)) in self.accumulators.iter_mut().zip(accumulators) {
            accumulator.resize(OUT, merged.rows);
            accumulator.take_in(OUT, &column, 0, &ids);
            merged.columns.insert(slot, accumulator.take_out(portable)?);
        }
        Ok(merged)
    }

    /// The number of each row's key, and the keys.
    fn identify(&mut self, keys: Batch) -> Result<(Vec<u32>, Batch)> {
        const LEAST_TIMED_ROWS: usize = 1024;
        // The first few buckets take turns, and then the slower way gets one in so many.
        const TURNS: (usize, usize) = (6, 64);
        let (merging, rows, began) = (*self.station.merging.lock(), keys.rows, Instant::now());
        let is_timed = merging == Merging::Buckets && rows >= LEAST_TIMED_ROWS;
        let sorts = match merging {
            Merging::Buckets if is_timed && self.timed < TURNS.0 => self.timed % 2 == 1,
            Merging::Buckets => (self.costs[1] < self.costs[0]) != (is_timed && self.timed.is_multiple_of(TURNS.1)),
            other => other == Merging::SortedBuckets,
        };
        let found = if sorts { self.by_sorting(keys) } else { self.by_hashing(keys) };
        if is_timed {
            // A bucket can be held up, but not sped up, so a cost rises only slowly.
            let (cost, known) = (began.elapsed().as_nanos() as f64 / rows as f64, &mut self.costs[usize::from(sorts)]);
            *known = if self.timed < 2 { cost } else { cost.min(*known * 1.1) };
            self.timed += 1;
            if self.timed % TURNS.1 == TURNS.0 {
                let ([hashing, sorting], way) =
                    (self.costs, if self.costs[1] < self.costs[0] { "sorting" } else { "hashing" });
                let why =
                    format!("a row takes {hashing:.0} ns to hash and {sorting:.0} ns to sort as a key/pointer pair");
                self.station.consumer.metrics.choose("partitions", format!("merged by {way}, since {why}"));
            }
        }
        found
    }

    fn by_hashing(&mut self, keys: Batch) -> Result<(Vec<u32>, Batch)> {
        self.keys.clear((self.keys.bound() / 8 * 9).min(keys.rows));
        let ids = self.keys.identify(&Vec::from_iter(keys.columns.into_values()), keys.rows)?;
        let distinct = self.keys.keys(&Vec::from_iter(0..self.keys.bound() as u32))?;
        Ok((ids, Batch::new(distinct.into_iter().enumerate(), self.keys.bound())))
    }

    fn by_sorting(&mut self, keys: Batch) -> Result<(Vec<u32>, Batch)> {
        let order = Order::new(&keys, &Vec::from_iter((0..self.key_count).map(by)), None)?;
        let (ids, firsts) = order.group(&mut self.sorter);
        Ok((ids, keys.reordered(firsts)?))
    }
}
