//! Key/pointer arrays, after StreamBox-HBM, which group and order rows without moving them.
//!
//! A pointer is a row's number. To sort, each pair is packed into one word, with the pointer below as much of the key
//! as fits, so that a single SIMD sort of words moves both.

use std::cmp::Ordering;
use std::hint::select_unpredictable;

use crate::machine::PairArray;
use crate::{Simd, Urgency};

/// Pointers, grouped into numbered parts.
pub struct Parts {
    /// The pointers of one part after another. Within a part they are in ascending order.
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

    /// Splits rows into two parts with counters in registers. Counters in memory would make each row wait for the one
    /// before.
    fn two(parts: &[u32]) -> Parts {
        let boundary = parts.len() - parts.iter().sum::<u32>() as usize;
        let mut pointers = vec![0; parts.len()];
        let mut first = 0;
        let mut second = boundary;
        for (row, part) in (0..).zip(parts) {
            pointers[select_unpredictable(*part == 0, first, second)] = row;
            (first, second) = (first + 1 - *part as usize, second + *part as usize);
        }
        Parts { pointers, starts: vec![0, boundary as u32, parts.len() as u32] }
    }

    /// Returns the range of `pointers` that each part has.
    pub fn ranges(&self) -> impl Iterator<Item = std::ops::Range<usize>> + '_ {
        self.starts.windows(2).map(|ends| ends[0] as usize..ends[1] as usize)
    }
}

/// Sorts pointers by the keys of their rows. It keeps its memory from one sort to the next.
pub struct Sorter {
    /// The instruction set to sort with.
    pub simd: Simd,
    /// How strong a claim the next sorts have on high-bandwidth memory.
    pub urgency: Urgency,
    pairs: PairArray,
}

impl Sorter {
    /// Returns a sorter whose sorts are urgent. It has allocated no memory yet.
    pub fn new(simd: Simd) -> Sorter {
        Sorter { simd, urgency: Urgency::Urgent, pairs: PairArray::default() }
    }

    /// Orders pointers by `keys`, then by `tie`, then by their own value. Only the first `wanted`, and any with the
    /// same key as one of those, are sure to be in place afterwards. Returns how many are.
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
            let last = *pairs.select_nth_unstable(wanted).1 | mask;
            let mut kept = wanted + 1;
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
    fn parts_keep_their_rows_in_order() {
        let parts = Parts::new(&[2, 0, 2, 3, 0], 4);
        assert_eq!((parts.pointers, parts.starts), (vec![1, 4, 0, 2, 3], vec![0, 2, 2, 4, 5]));
    }
}
