//! Merges a cache-sized set of groups of one pane or window, so that each key has one group.

use std::sync::Arc;
use std::time::Instant;

use tailrace_common::Result;
use tailrace_exec::accumulators::stacks::{self, OUT, Stacks};
use tailrace_exec::batch::Batch;
use tailrace_jit::KeyTable;
use tailrace_kernels::{Simd, Sorter};
use tailrace_plan::job::Aggregation;

use crate::adaptive::MergeStrategy;
use crate::operators::context::OperatorContext;
use crate::operators::sort::order::{Order, by};

/// Merges groups by hashing or by sorting their keys.
pub struct Merger {
    context: Arc<OperatorContext>,
    key_count: usize,
    keys: KeyTable,
    accumulators: Vec<Box<dyn Stacks>>,
    sorter: Sorter,
    /// How many large buckets have been timed, and the nanoseconds that a row takes by hashing and by sorting.
    timed: usize,
    costs: [f64; 2],
}

impl Merger {
    pub fn new(context: &Arc<OperatorContext>, aggregation: &Aggregation, simd: Simd) -> Merger {
        Merger {
            context: context.clone(),
            key_count: aggregation.keys,
            keys: KeyTable::new(&context.code),
            accumulators: aggregation.accumulators.iter().map(|accumulator| stacks::of(accumulator, simd)).collect(),
            sorter: Sorter::new(simd),
            timed: 0,
            costs: [0.0; 2],
        }
    }

    /// Merges groups whose columns are numbered from 0. Returns their accumulators in portable form, or as results.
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

    /// Returns the number of each row's key, and the distinct keys.
    fn identify(&mut self, keys: Batch) -> Result<(Vec<u32>, Batch)> {
        const MIN_TIMED_ROWS: usize = 1024;
        // The first buckets alternate between hashing and sorting. After that, the slower method gets one now and then.
        const TRIAL_BUCKETS: usize = 6;
        const RETRIAL_INTERVAL: usize = 64;
        let merge_strategy = *self.context.merge_strategy.lock();
        let rows = keys.rows;
        let began = Instant::now();
        let is_timed = merge_strategy == MergeStrategy::FasterBuckets && rows >= MIN_TIMED_ROWS;
        let sorts = match merge_strategy {
            MergeStrategy::FasterBuckets if is_timed && self.timed < TRIAL_BUCKETS => self.timed % 2 == 1,
            MergeStrategy::FasterBuckets => {
                (self.costs[1] < self.costs[0]) != (is_timed && self.timed.is_multiple_of(RETRIAL_INTERVAL))
            }
            other => other == MergeStrategy::SortedBuckets,
        };
        let found = if sorts { self.by_sorting(keys) } else { self.by_hashing(keys) };
        if is_timed {
            // A bucket can be delayed but not sped up, so the estimate of a cost rises only slowly.
            let cost = began.elapsed().as_nanos() as f64 / rows as f64;
            let known = &mut self.costs[usize::from(sorts)];
            *known = if self.timed < 2 { cost } else { cost.min(*known * 1.1) };
            self.timed += 1;
            if self.timed % RETRIAL_INTERVAL == TRIAL_BUCKETS {
                let [hashing, sorting] = self.costs;
                let way = if sorting < hashing { "sorting" } else { "hashing" };
                let why =
                    format!("a row takes {hashing:.0} ns to hash and {sorting:.0} ns to sort as a key/pointer pair");
                self.context.consumer.metrics.choose("partitions", format!("merged by {way}, since {why}"));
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
