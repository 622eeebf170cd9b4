//! Joins of two lists of keys that fit the cache. Each returns its matches in batches, as pairs of a left and a right
//! row.
//!
//! Hashing is faster in ordinary memory. Merging reads and writes sequentially, which suits high-bandwidth memory.

use std::hint::select_unpredictable;

use crate::machine::PairArray;
use crate::{Simd, Urgency};

#[inline]
fn hash(key: i64) -> i64 {
    key.wrapping_mul(0x2545_f491_4f6c_dd1d)
}

/// A hash join. Left rows are chained by their hash, and many right rows walk their chains in step, so that none
/// branches.
pub struct HashJoin {
    keys: [Vec<i64>; 2],
    /// For each left row, one more than the row before it in its chain, or zero.
    earlier: Vec<u32>,
    /// The right rows that have candidates left. Each entry is the next candidate plus one, and then the right row.
    probes: Vec<(u32, u32)>,
}

impl HashJoin {
    /// Builds the chains of the left keys.
    pub fn new(left: &[i64], right: &[i64]) -> HashJoin {
        let bits = (2 * left.len() + 2).next_power_of_two().ilog2();
        let chain = |key: &i64| (hash(*key) as u64 >> (64 - bits)) as usize;
        let mut heads = vec![0; 1 << bits];
        let earlier = left.iter().zip(1..).map(|(key, row)| std::mem::replace(&mut heads[chain(key)], row)).collect();
        let mut probes = vec![(0, 0); right.len()];
        let mut count = 0;
        for (key, row) in right.iter().zip(0..) {
            probes[count] = (heads[chain(key)], row);
            count += usize::from(probes[count].0 > 0);
        }
        probes.truncate(count);
        HashJoin { keys: [left.into(), right.into()], earlier, probes }
    }

    /// Returns true once every match has been returned.
    pub fn is_done(&self) -> bool {
        self.probes.is_empty()
    }

    /// Returns the next matches, at most `limit` of them.
    pub fn next(&mut self, limit: usize) -> Vec<(u32, u32)> {
        let [left, right] = &self.keys;
        let mut matches = vec![];
        while matches.len() < limit && !self.probes.is_empty() {
            let first = self.probes.len().saturating_sub(limit - matches.len());
            let probes = &mut self.probes[first..];
            let mut count = matches.len();
            let mut kept = 0;
            matches.resize(count + probes.len(), (0, 0));
            for at in 0..probes.len() {
                let candidate = probes[at].0 - 1;
                let row = probes[at].1;
                (matches[count], probes[kept]) = ((candidate, row), (self.earlier[candidate as usize], row));
                count += usize::from(left[candidate as usize] == right[row as usize]);
                kept += usize::from(probes[kept].0 > 0);
            }
            matches.truncate(count);
            self.probes.truncate(first + kept);
        }
        matches
    }
}

/// A merge join. Both sides are sorted together by a hash of the key, with left rows before right ones.
pub struct MergeJoin {
    keys: Vec<i64>,
    left_rows: usize,
    pairs: PairArray,
    pointer_bits: u32,
    /// The next pair, the start of the run with its hash, and the number of left rows in that run.
    cursor: (usize, usize, usize),
}

impl MergeJoin {
    /// Sorts the keys of both sides.
    pub fn new(simd: Simd, left: &[i64], right: &[i64]) -> MergeJoin {
        let keys = [left, right].concat();
        let pointer_bits = usize::BITS - keys.len().leading_zeros();
        let pair = move |(row, key): (usize, &i64)| hash(*key) >> pointer_bits << pointer_bits | row as i64;
        let mut pairs = PairArray::default();
        simd.sort(simd.vectorised(|| pairs.fill(Urgency::Urgent, keys.iter().enumerate().map(pair))));
        MergeJoin { keys, left_rows: left.len(), pairs, pointer_bits, cursor: (0, 0, 0) }
    }

    /// Returns true once every match has been returned.
    pub fn is_done(&self) -> bool {
        self.cursor.0 == self.pairs.len()
    }

    /// Returns the next matches: about `limit` of them, or all those of one right row.
    pub fn next(&mut self, limit: usize) -> Vec<(u32, u32)> {
        let pairs = &*self.pairs;
        let mask = (1 << self.pointer_bits) - 1;
        let (mut at, mut start, mut lefts) = self.cursor;
        let mut matches = vec![(0, 0); limit.min(pairs.len()) + 1];
        let mut more = vec![];
        let mut count = 0;
        // Whether a row has a first match cannot be predicted, so it is decided without a branch.
        while at < pairs.len() && count + more.len() < limit {
            let pair = pairs[at];
            let goes_on = pairs[at] | mask == pairs[start] | mask;
            let row = (pair & mask) as u32;
            let is_left = ((pair & mask) as usize) < self.left_rows;
            (start, lefts) =
                (select_unpredictable(goes_on, start, at), lefts * usize::from(goes_on) + usize::from(is_left));
            let found = lefts * usize::from(!is_left);
            matches[count] = ((pairs[start] & mask) as u32, row);
            count += usize::from(found > 0);
            if found > 1 {
                more.extend(pairs[start + 1..start + found].iter().map(|left| ((left & mask) as u32, row)));
            }
            at += 1;
        }
        self.cursor = (at, start, lefts);
        matches.truncate(count);
        matches.append(&mut more);
        matches.retain(|(left, right)| self.keys[*left as usize] == self.keys[*right as usize]);
        matches.iter_mut().for_each(|(_, right)| *right -= self.left_rows as u32);
        matches
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn joins_match_nested_loops() {
        let mut random = StdRng::seed_from_u64(6);
        for (rows, limit) in [(0, 1), (1, 1), (40, 3), (300, 1000)].repeat(20) {
            let mut keys =
                || (0..random.random_range(0..=rows)).map(|_| random.random_range(-20..20) << 58).collect::<Vec<i64>>();
            let (left, right) = (keys(), keys());
            let all = (0..left.len()).flat_map(|a| (0..right.len()).map(move |b| (a, b)));
            let plain: Vec<(u32, u32)> =
                all.filter(|(a, b)| left[*a] == right[*b]).map(|(a, b)| (a as u32, b as u32)).collect();
            let (mut merging, mut hashing) =
                (MergeJoin::new(Simd::choose(None), &left, &right), HashJoin::new(&left, &right));
            let merged = std::iter::from_fn(|| (!merging.is_done()).then(|| merging.next(limit))).flatten();
            let hashed = std::iter::from_fn(|| (!hashing.is_done()).then(|| hashing.next(limit))).flatten();
            for mut matches in [Vec::from_iter(merged), Vec::from_iter(hashed)] {
                matches.sort();
                assert_eq!(matches, plain);
            }
        }
    }
}
