//! The fault injector, through which tests override the engine's choices.
//!
//! Results must not depend on which variant of a loop runs, on when state spills, or on which NUMA node reads a
//! partition, but small test inputs would always get the same choices. So each such choice passes through a method of
//! [`FaultInjector`]. The default injector returns the choice as it is, and a seeded one replaces it with a random one.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tailrace_common::Result;

/// Overrides the engine's choices at random if it has a seed, and otherwise changes nothing. Clones share one sequence.
#[derive(Clone, Default)]
pub struct FaultInjector(Option<Arc<AtomicU64>>);

impl FaultInjector {
    /// Returns an injector whose choices follow from a seed, and from the order in which threads ask for them.
    pub fn seeded(seed: u64) -> FaultInjector {
        FaultInjector(Some(Arc::new(seed.into())))
    }

    /// Returns a random number below `bound`, or `None` without a seed.
    #[inline]
    fn random(&self, bound: usize) -> Option<usize> {
        let count = self.0.as_ref()?.fetch_add(1, Relaxed);
        Some(BuildHasherDefault::<DefaultHasher>::default().hash_one(count) as usize % bound)
    }

    /// Returns the numbers below `count` in a random order, or `None` without a seed.
    fn permutation(&self, count: usize) -> Option<Vec<usize>> {
        let mut numbers = Vec::from_iter(0..self.0.as_ref().map(|_| count)?);
        numbers.sort_by_cached_key(|_| self.random(usize::MAX));
        Some(numbers)
    }

    /// Returns one of some equally correct options, to be taken in place of the engine's choice.
    pub fn pick<T: Copy>(&self, options: &[T]) -> Option<T> {
        self.random(options.len()).map(|index| options[index])
    }

    /// Shrinks the unit of spilling, so that a few rows make many runs and buckets.
    pub(crate) fn spill_unit_bytes(&self, unit_bytes: usize) -> usize {
        self.pick(&[256, 1 << 10, 4 << 10, 16 << 10]).unwrap_or(unit_bytes)
    }

    /// Reports memory pressure one time in four, whatever memory is in use.
    #[inline]
    pub(crate) fn memory_pressure(&self, is_under_pressure: bool) -> bool {
        self.random(4).map_or(is_under_pressure, |number| number == 0)
    }

    /// Replaces the sampling schedule: returns whether the worker should profile the current batch itself.
    #[inline]
    pub(crate) fn profiles_now(&self) -> Option<bool> {
        self.random(8).map(|number| number == 0)
    }

    /// Lowers the number of rows that a profile needs to one.
    pub fn min_sample_rows(&self, rows: usize) -> usize {
        if self.0.is_some() { 1 } else { rows }
    }

    /// Panics if profiling has failed. Without a seed such a failure only leaves the current variant running.
    pub(crate) fn check_profiling<T>(&self, outcome: &Result<T>) {
        if let (Some(_), Err(error)) = (&self.0, outcome) {
            panic!("{error}");
        }
    }

    /// Reorders a loop's SIMD comparisons, and changes how many of them narrow a mask.
    pub(crate) fn reorder_comparisons(&self, order: &mut Vec<usize>, masked: &mut usize) {
        if let Some(choice) = self.permutation(order.len()).zip(self.random(order.len() + 1)) {
            (*order, *masked) = choice;
        }
    }

    /// Reorders a run of compiled filters, and groups them into other branches.
    pub(crate) fn reorder_branches(&self, branches: &mut Vec<Vec<usize>>) {
        if let Some(order) = self.permutation(branches.iter().map(Vec::len).sum()) {
            *branches = order.chunk_by(|_, _| self.random(2) == Some(0)).map(<[usize]>::to_vec).collect();
        }
    }
}
