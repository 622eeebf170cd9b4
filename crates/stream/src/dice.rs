//! Chance, for the tests: with a seed, code is switched and state is spilled at random morsels.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Without a seed, it gives nothing.
#[derive(Clone, Default)]
pub struct Dice(Option<Arc<AtomicU64>>);

impl Dice {
    /// With a seed.
    pub fn seeded(seed: u64) -> Dice {
        Dice(Some(Arc::new(seed.into())))
    }

    /// A number below `bound`.
    pub(crate) fn roll(&self, bound: usize) -> Option<usize> {
        let throw = self.0.as_ref()?.fetch_add(1, Relaxed);
        Some(BuildHasherDefault::<DefaultHasher>::default().hash_one(throw) as usize % bound)
    }

    /// The numbers below `count`, in any order.
    pub(crate) fn shuffle(&self, count: usize) -> Option<Vec<usize>> {
        let mut numbers = Vec::from_iter(0..self.0.as_ref().map(|_| count)?);
        numbers.sort_by_cached_key(|_| self.roll(usize::MAX));
        Some(numbers)
    }
}
