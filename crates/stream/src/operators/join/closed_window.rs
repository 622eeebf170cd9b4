//! Joins two sides that hold all the rows of one closed window, so that their order of time does not matter.

use std::ops::Range;

use arrow::buffer::ScalarBuffer;
use tailrace_kernels::{HashJoin, MergeJoin, Simd};

use crate::operators::join::pairs::{FanOut, Pairs};

/// The number of pairs that are produced at a time. Their pointers and columns stay in the cache.
const STEP_PAIRS: usize = 1 << 14;

/// A join of one closed window that is in progress.
pub struct ClosedWindowJoin {
    /// The pointers of each side's rows.
    pub pointers: [Range<u64>; 2],
    method: JoinMethod,
}

enum JoinMethod {
    /// A hash join or a merge join, on a key that is one word.
    Hash(HashJoin),
    Merge(MergeJoin),
    /// A join with no key: each row of the `short` side pairs with every row of the other. `produced` counts the pairs.
    Cross {
        short: usize,
        produced: u64,
    },
}

impl ClosedWindowJoin {
    /// Starts a join. `keys` has the key of each side, or is empty. With `sorting`, it is a merge join.
    pub fn new(sorting: Option<Simd>, pointers: [Range<u64>; 2], keys: &[ScalarBuffer<i64>]) -> ClosedWindowJoin {
        let [left_rows, right_rows] = pointers.each_ref().map(|rows| rows.end - rows.start);
        let method = match keys {
            [left, right] if let Some(simd) = sorting => JoinMethod::Merge(MergeJoin::new(simd, left, right)),
            [left, right] => JoinMethod::Hash(HashJoin::new(left, right)),
            _ => JoinMethod::Cross { short: usize::from(right_rows < left_rows), produced: 0 },
        };
        ClosedWindowJoin { pointers, method }
    }

    /// For a join with no key, returns the next pairs, or `None` after the last.
    pub fn next_fan(&mut self) -> Option<FanOut> {
        let JoinMethod::Cross { short, produced } = &mut self.method else { return None };
        let short_rows = &self.pointers[*short];
        let others = &self.pointers[1 - *short];
        let width = others.end - others.start;
        let row = short_rows.start + *produced / width;
        let start = others.start + *produced % width;
        let others = start..others.end.min(start + STEP_PAIRS as u64);
        *produced += others.end - others.start;
        short_rows.contains(&row).then_some(FanOut { side: *short, row, others })
    }

    /// Returns true if the join has no key, and one row's pairs are enough for a batch.
    pub fn has_wide_fans(&self) -> bool {
        matches!(self.method, JoinMethod::Cross { short, .. } if self.pointers[1 - short].clone().count() >= STEP_PAIRS / 8)
    }

    /// Fills `pairs` with the next pairs, which all get the time `time`. Returns true if more may be left.
    pub fn next(&mut self, time: i64, pairs: &mut Pairs) -> bool {
        let (matches, is_done) = match &mut self.method {
            JoinMethod::Hash(join) => (join.next(4 * STEP_PAIRS), join.is_done()),
            JoinMethod::Merge(join) => (join.next(4 * STEP_PAIRS), join.is_done()),
            JoinMethod::Cross { .. } => {
                while pairs.rows[0].len() < STEP_PAIRS
                    && let Some(FanOut { side, row, others }) = self.next_fan()
                {
                    pairs.rows[1 - side].extend(others);
                    let count = pairs.rows[1 - side].len();
                    pairs.rows[side].resize(count, row);
                }
                (vec![], pairs.rows[0].len() < STEP_PAIRS)
            }
        };
        pairs.rows[0].extend(matches.iter().map(|(left, _)| self.pointers[0].start + u64::from(*left)));
        pairs.rows[1].extend(matches.iter().map(|(_, right)| self.pointers[1].start + u64::from(*right)));
        pairs.times.resize(pairs.rows[0].len(), time);
        !is_done
    }
}
