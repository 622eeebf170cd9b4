//! The pairs of two sides that are of one window, and are both all there. Their order of time then does not matter.

use std::ops::Range;

use arrow::buffer::ScalarBuffer;
use tailrace_kernels::{MergeJoin, Simd};

use super::pairs::Pairs;

/// The pairs that are given at a time. Their pointers and columns stay in the cache.
const STEP_PAIRS: usize = 1 << 14;

pub struct Whole {
    /// The pointers of each side's rows.
    pub pointers: [Range<u64>; 2],
    way: Way,
}

enum Way {
    /// By a key that is one word.
    Merge(MergeJoin),
    /// With no key, each row of the `short` side meets every row of the other. So many pairs have been given.
    Cross { short: usize, given: u64 },
}

impl Whole {
    /// Each side has one key, or neither has any.
    pub fn new(simd: Simd, pointers: [Range<u64>; 2], keys: &[ScalarBuffer<i64>]) -> Whole {
        let [left_rows, right_rows] = pointers.each_ref().map(|own| own.end - own.start);
        let way = match keys {
            [left, right] => Way::Merge(MergeJoin::new(simd, left, right)),
            _ => Way::Cross { short: usize::from(right_rows < left_rows), given: 0 },
        };
        Whole { pointers, way }
    }

    /// Fills `pairs` with the next ones, which meet at a time. Says whether any are left.
    pub fn next(&mut self, time: i64, pairs: &mut Pairs) -> bool {
        let has_more = match &mut self.way {
            Way::Merge(merging) => {
                let matches = merging.next(4 * STEP_PAIRS);
                pairs.rows[0].extend(matches.iter().map(|(left, _)| self.pointers[0].start + u64::from(*left)));
                pairs.rows[1].extend(matches.iter().map(|(_, right)| self.pointers[1].start + u64::from(*right)));
                !merging.is_done()
            }
            Way::Cross { short, given } => {
                let (own, others) = (&self.pointers[*short], &self.pointers[1 - *short]);
                let (width, first) = (others.end - others.start, *given);
                let all = (own.end - own.start) * width;
                while *given < all.min(first + STEP_PAIRS as u64) {
                    let start = others.start + *given % width;
                    let met = start..others.end.min(start + STEP_PAIRS as u64);
                    pairs.rows[1 - *short].extend(met.clone());
                    let count = pairs.rows[1 - *short].len();
                    pairs.rows[*short].resize(count, own.start + *given / width);
                    *given += met.end - met.start;
                }
                *given < all
            }
        };
        pairs.times.resize(pairs.rows[0].len(), time);
        has_more
    }
}
