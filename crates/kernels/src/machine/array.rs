//! The memory of a key/pointer array, in whichever tier the policy picks.

use std::ops::Deref;

use super::Urgency;
use super::tiers::{self, Lease};

/// An array of fewer pairs than this, which is 256 KB, stays in the cache, where the tier makes no difference.
const MIN_PLACED_PAIRS: usize = 32_768;

/// A buffer that holds one array after another. Each array's tier is chosen when it is filled, and it never moves.
#[derive(Default)]
pub struct PairArray {
    plain: Vec<i64>,
    /// Memory in the fast tier. It is kept while small arrays pass, for the next large one.
    fast: Option<Lease>,
    /// The length of the array if it is in `fast`.
    fast_pairs: Option<usize>,
}

impl PairArray {
    /// Replaces the array. It is inlined so that the loop has its caller's instruction set.
    #[inline(always)]
    pub fn fill(&mut self, urgency: Urgency, pairs: impl ExactSizeIterator<Item = i64>) -> &mut [i64] {
        self.fast_pairs = None;
        self.plain.clear();
        if pairs.len() >= MIN_PLACED_PAIRS {
            self.place(pairs.len(), urgency);
        }
        match (self.fast_pairs, &mut self.fast) {
            (Some(count), Some(fast)) => {
                let words = &mut fast.words[..count];
                words.iter_mut().zip(pairs).for_each(|(word, pair)| *word = pair);
                words
            }
            _ => {
                self.plain.extend(pairs);
                &mut self.plain
            }
        }
    }

    #[cold]
    fn place(&mut self, count: usize, urgency: Urgency) {
        self.fast = tiers::place(count, urgency, self.fast.take());
        self.fast_pairs = self.fast.as_ref().map(|_| count);
    }
}

impl Deref for PairArray {
    type Target = [i64];

    #[inline]
    fn deref(&self) -> &[i64] {
        match (self.fast_pairs, &self.fast) {
            (Some(count), Some(fast)) => &fast.words[..count],
            _ => &self.plain,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_only_the_last_array() {
        let mut array = PairArray::default();
        for count in [3, 2 * MIN_PLACED_PAIRS, 0, MIN_PLACED_PAIRS, 5, 9 * MIN_PLACED_PAIRS] {
            let pairs: Vec<i64> = (0..count).map(|at| (count - at) as i64).collect();
            assert_eq!(array.fill(Urgency::Urgent, pairs.iter().copied()), pairs);
            assert_eq!(*array, pairs);
        }
    }
}
