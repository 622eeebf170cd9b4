//! Key/pointer arrays, after StreamBox-HBM: rows are grouped and ordered without being moved.
//!
//! A pointer is a row's number. To sort, each pair is packed into one word, with the pointer below
//! as much of the key as fits, so that a single SIMD sort of words moves both.

use std::cmp::Ordering;
use std::hint::select_unpredictable;

use crate::machine::PairArray;
use crate::{Simd, Urgency};

/// Pointers, grouped into numbered parts.
pub struct Parts {
    /// The pointers of one part after another. Within a part they ascend.
    pub pointers: Vec<u32>,
    /// Where each part starts, and where the last ends.
    pub starts: Vec<u32>,
}

impl Parts {
    /// Puts each row in the part that `parts` names for it, which is less than `count`.
    pub fn new(parts: &[u32], count: usize) -> Parts {
        if count == 2 {
            return Parts::two(parts);
        }
        let mut starts = vec![0u32; count + 2];
        parts.iter().for_each(|part| starts[*part as usize + 2] += 1);
        (2..starts.len()).for_each(|part| starts[part] += starts[part - 1]);
        let mut pointers = vec![0; parts.len()];
        for (row, part) in (0..).zip(parts) {
            let next = &mut starts[*part as usize + 1];
            pointers[*next as usize] = row;
            *next += 1;
        }
        starts.pop();
        Parts { pointers, starts }
    }

    /// Counters in memory would make each row wait for the one before.
    fn two(parts: &[u32]) -> Parts {
        let boundary = parts.len() - parts.iter().sum::<u32>() as usize;
        let (mut pointers, mut first, mut second) = (vec![0; parts.len()], 0, boundary);
        for (row, part) in (0..).zip(parts) {
            pointers[select_unpredictable(*part == 0, first, second)] = row;
            (first, second) = (first + 1 - *part as usize, second + *part as usize);
        }
        Parts { pointers, starts: vec![0, boundary as u32, parts.len() as u32] }
    }

    /// Where each part stands among the pointers.
    pub fn ranges(&self) -> impl Iterator<Item = std::ops::Range<usize>> + '_ {
        self.starts.windows(2).map(|ends| ends[0] as usize..ends[1] as usize)
    }
}

/// Sorts pointers by the keys of their rows. It keeps its memory from one sort to the next.
pub struct Sorter {
    /// The instruction set that it uses.
    pub simd: Simd,
    /// The claim that its next sorts have on high-bandwidth memory.
    pub urgency: Urgency,
    pairs: PairArray,
}

impl Sorter {
    /// Urgent, and with no memory yet.
    pub fn new(simd: Simd) -> Sorter {
        Sorter { simd, urgency: Urgency::Urgent, pairs: PairArray::default() }
    }

    /// Orders pointers by `keys`, then by `tie`, then by themselves. Only the first `wanted`, and
    /// those with the same key as one of them, are sure to be there after; it returns how many are.
    pub fn sort(
        &mut self,
        pointers: &mut [u32],
        keys: &[i64],
        wanted: usize,
        tie: impl Fn(usize, usize) -> Ordering,
    ) -> usize {
        if pointers.len() < 2 {
            return pointers.len();
        }
        let mut pairs = self.pairs.fill(self.urgency, pointers.iter().map(|row| keys[*row as usize]));
        let (least, greatest) = self.simd.bounds(pairs);
        let pointer_bits = usize::BITS - keys.len().leading_zeros();
        let lost_bits = (pointer_bits + 1).saturating_sub(greatest.abs_diff(least).leading_zeros());
        for (pair, row) in pairs.iter_mut().zip(&*pointers) {
            *pair = ((pair.wrapping_sub(least) as u64 >> lost_bits << pointer_bits) | u64::from(*row)) as i64;
        }
        let mask = (1 << pointer_bits) - 1;
        if pairs.len() / 4 > wanted.max(64) {
            let (last, mut kept) = (*pairs.select_nth_unstable(wanted).1 | mask, wanted + 1);
            for at in wanted + 1..pairs.len() {
                if pairs[at] <= last {
                    pairs[kept] = pairs[at];
                    kept += 1;
                }
            }
            pairs = &mut pairs[..kept];
        }
        self.simd.sort(pairs);
        let mut done = 0;
        for run in pairs.chunk_by(|a, b| a | mask == b | mask) {
            if done >= wanted {
                break;
            }
            let rows = &mut pointers[done..done + run.len()];
            rows.iter_mut().zip(run).for_each(|(row, pair)| *row = (pair & mask) as u32);
            if rows.len() > 1 {
                rows.sort_by(|a, b| {
                    keys[*a as usize].cmp(&keys[*b as usize]).then_with(|| tie(*a as usize, *b as usize))
                });
            }
            done += run.len();
        }
        done
    }
}

/// A merge join of two lists of keys. Both are sorted together, by a hash, the left before the right.
pub struct MergeJoin {
    keys: Vec<i64>,
    left_rows: usize,
    pairs: PairArray,
    pointer_bits: u32,
    /// The next pair, where the run with its hash starts, and the left rows in that run.
    cursor: (usize, usize, usize),
}

impl MergeJoin {
    /// Sorts the keys.
    pub fn new(simd: Simd, left: &[i64], right: &[i64]) -> MergeJoin {
        let keys = [left, right].concat();
        let pointer_bits = usize::BITS - keys.len().leading_zeros();
        let pair = move |(row, key): (usize, &i64)| {
            key.wrapping_mul(0x2545_f491_4f6c_dd1d) >> pointer_bits << pointer_bits | row as i64
        };
        let mut pairs = PairArray::default();
        simd.sort(simd.vectorised(|| pairs.fill(Urgency::Urgent, keys.iter().enumerate().map(pair))));
        MergeJoin { keys, left_rows: left.len(), pairs, pointer_bits, cursor: (0, 0, 0) }
    }

    /// Whether it has given every match.
    pub fn is_done(&self) -> bool {
        self.cursor.0 == self.pairs.len()
    }

    /// The next matches, as a left and a right row: about `most`, or all of one right row's.
    pub fn next(&mut self, most: usize) -> Vec<(u32, u32)> {
        let pairs = &*self.pairs;
        let (mask, (mut at, mut start, mut lefts)) = ((1 << self.pointer_bits) - 1, self.cursor);
        let (mut matches, mut more, mut count) = (vec![(0, 0); most.min(pairs.len()) + 1], vec![], 0);
        // Whether a row has a first match cannot be predicted, so that takes no branch.
        while at < pairs.len() && count + more.len() < most {
            let (pair, goes_on) = (pairs[at], pairs[at] | mask == pairs[start] | mask);
            let (row, is_left) = ((pair & mask) as u32, ((pair & mask) as usize) < self.left_rows);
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
    fn two_parts_are_the_first_two_of_three() {
        let mut random = StdRng::seed_from_u64(5);
        for (rows, chance) in [(0, 0.5), (1, 1.0), (100, 0.0), (1000, 0.5), (1000, 0.99)] {
            let parts = Vec::from_iter((0..rows).map(|_| u32::from(random.random_bool(chance))));
            let (fast, plain) = (Parts::new(&parts, 2), Parts::new(&parts, 3));
            assert_eq!((fast.pointers, &fast.starts[..]), (plain.pointers, &plain.starts[..3]));
        }
    }

    #[test]
    fn sorting_matches_a_plain_sort() {
        let mut random = StdRng::seed_from_u64(3);
        for rows in [0, 1, 2, 9, 100, 300, 5000].repeat(20) {
            let most = *[0, 5, 1 << 40, i64::MAX].choose(&mut random).unwrap();
            let keys: Vec<i64> =
                (0..rows).map(|_| random.random_range(-most..=most) | random.random_range(0..2)).collect();
            let mut plain: Vec<u32> = (0..rows as u32).collect();
            plain.sort_by_key(|row| (keys[*row as usize], row % 3));
            let wanted = *[0, 1, 10, usize::MAX].choose(&mut random).unwrap();
            for simd in Simd::available() {
                let mut pointers: Vec<u32> = (0..rows as u32).collect();
                let done = Sorter::new(simd).sort(&mut pointers, &keys, wanted, |a, b| (a % 3).cmp(&(b % 3)));
                assert!(done >= wanted.min(rows));
                assert_eq!(pointers[..done], plain[..done]);
            }
        }
    }

    #[test]
    fn a_merge_join_matches_nested_loops() {
        let mut random = StdRng::seed_from_u64(6);
        for (rows, most) in [(0, 1), (1, 1), (40, 3), (300, 1000)].repeat(20) {
            let mut keys =
                || (0..random.random_range(0..=rows)).map(|_| random.random_range(-20..20) << 58).collect::<Vec<i64>>();
            let (left, right) = (keys(), keys());
            let all = (0..left.len()).flat_map(|a| (0..right.len()).map(move |b| (a, b)));
            let plain: Vec<(u32, u32)> =
                all.filter(|(a, b)| left[*a] == right[*b]).map(|(a, b)| (a as u32, b as u32)).collect();
            let (mut join, mut matches) = (MergeJoin::new(Simd::choose(None), &left, &right), vec![]);
            while !join.is_done() {
                matches.extend(join.next(most));
            }
            matches.sort();
            assert_eq!(matches, plain);
        }
    }

    #[test]
    fn parts_keep_their_rows_in_order() {
        let parts = Parts::new(&[2, 0, 2, 3, 0], 4);
        assert_eq!((parts.pointers, parts.starts), (vec![1, 4, 0, 2, 3], vec![0, 2, 2, 4, 5]));
    }
}
