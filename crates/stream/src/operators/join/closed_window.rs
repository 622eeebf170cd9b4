//! The pairs of two sides that are of one window, and are both all there. Their order of time then does not matter.

use std::ops::Range;

use arrow::buffer::ScalarBuffer;
use tailrace_kernels::{HashJoin, MergeJoin, Simd};

use crate::operators::join::pairs::{Fan, Pairs};

/// The pairs that are given at a time. Their pointers and columns stay in the cache.
const STEP_PAIRS: usize = 1 << 14;

pub struct Whole {
    /// The pointers of each side's rows.
    pub pointers: [Range<u64>; 2],
    way: Way,
}

enum Way {
    /// By a key that is one word.
    Hash(HashJoin),
    Merge(MergeJoin),
    /// With no key, each row of the `short` side meets every row of the other. So many pairs have been given.
    Cross {
        short: usize,
        given: u64,
    },
}

impl Whole {
    /// Each side has one key, or neither has any. It sorts keys if it is told what with.
    pub fn new(sorting: Option<Simd>, pointers: [Range<u64>; 2], keys: &[ScalarBuffer<i64>]) -> Whole {
        let [left_rows, right_rows] = pointers.each_ref().map(|own| own.end - own.start);
        let way = match keys {
            [left, right] if let Some(simd) = sorting => Way::Merge(MergeJoin::new(simd, left, right)),
            [left, right] => Way::Hash(HashJoin::new(left, right)),
            _ => Way::Cross { short: usize::from(right_rows < left_rows), given: 0 },
        };
        Whole { pointers, way }
    }

    /// With no key, the next pairs, unless all have been given.
    pub fn next_fan(&mut self) -> Option<Fan> {
        let Way::Cross { short, given } = &mut self.way else { return None };
        let (own, others) = (&self.pointers[*short], &self.pointers[1 - *short]);
        let width = others.end - others.start;
        let (row, start) = (own.start + *given / width, others.start + *given % width);
        let others = start..others.end.min(start + STEP_PAIRS as u64);
        *given += others.end - others.start;
        own.contains(&row).then_some(Fan { side: *short, row, others })
    }

    /// Whether it has no key, and each fan is a batch by itself.
    pub fn has_wide_fans(&self) -> bool {
        matches!(self.way, Way::Cross { short, .. } if self.pointers[1 - short].clone().count() >= STEP_PAIRS / 8)
    }

    /// Fills `pairs` with the next ones, which meet at a time. Says whether any may be left.
    pub fn next(&mut self, time: i64, pairs: &mut Pairs) -> bool {
        let (matches, is_done) = match &mut self.way {
            Way::Hash(join) => (join.next(4 * STEP_PAIRS), join.is_done()),
            Way::Merge(join) => (join.next(4 * STEP_PAIRS), join.is_done()),
            Way::Cross { .. } => {
                while pairs.rows[0].len() < STEP_PAIRS
                    && let Some(Fan { side, row, others }) = self.next_fan()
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
