//! Sorts 64-bit integers, and removes their duplicates. Only AVX-512 compares fast enough to sort any number of them
//! that way. Other processors radix-sort the leading digits of many.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use super::Simd;

const DIGIT_BITS: usize = 11;
const DIGITS: usize = 1 << DIGIT_BITS;

impl Simd {
    /// Sorts in ascending order.
    pub fn sort(self, values: &mut [i64]) {
        match (self.0, values.len()) {
            // SAFETY: a `Simd` exists only for instructions that the processor has.
            #[cfg(target_arch = "x86_64")]
            (super::Level::Avx512, 5..) => unsafe { super::quicksort::avx512(values) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            (super::Level::Avx2, 5..DIGITS) => unsafe { super::quicksort::avx2(values) },
            (_, ..DIGITS) => values.sort_unstable(),
            _ if values.is_sorted() => {}
            _ => by_digits(values, self.bounds(values)),
        }
    }

    /// Returns the most values for which sorting is faster than selecting one by its rank.
    pub fn most_worth_sorting(self) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            super::Level::Avx512 => 1 << 12,
            #[cfg(target_arch = "x86_64")]
            super::Level::Avx2 => 64,
            _ => 32,
        }
    }

    /// Removes duplicates. The remaining values may be in any order.
    pub fn drop_repeats(self, values: &mut Vec<i64>) {
        const MAX_HASHED: usize = 1 << 14;
        if (16..=MAX_HASHED).contains(&values.len()) && !values.is_sorted() {
            return drop_repeats_by_hash(values);
        }
        self.sort(values);
        values.dedup();
    }
}

fn drop_repeats_by_hash(values: &mut Vec<i64>) {
    static SEED: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0));
    // Each table entry is zero, or one more than the position of a value that is kept.
    let mut table = vec![0u16; (4 * values.len()).next_power_of_two()];
    let mut kept = 0;
    let seed = *SEED;
    let mask = table.len() - 1;
    for at in 0..values.len() {
        let value = values[at];
        let product = u128::from(values[at] as u64 ^ seed) * 0x9e37_79b9_7f4a_7c15;
        let mut slot = ((product ^ product >> 64) >> 32) as usize & mask;
        while table[slot] != 0 && values[usize::from(table[slot]) - 1] != value {
            slot = (slot + 1) & mask;
        }
        if table[slot] == 0 {
            (values[kept], kept) = (value, kept + 1);
            table[slot] = kept as u16;
        }
    }
    values.truncate(kept);
}

/// Radix-sorts values by the first two digits of their range, and then sorts each run that is still out of order.
fn by_digits(values: &mut [i64], (least, greatest): (i64, i64)) {
    let shift = (u64::BITS - greatest.abs_diff(least).leading_zeros()).saturating_sub(2 * DIGIT_BITS as u32);
    let head = |value: &i64| (value.wrapping_sub(least) as u64 >> shift) as usize;
    let pass = |from: &[i64], to: &mut [i64], shift_bits: usize| {
        let digit = |value: &i64| (head(value) >> shift_bits) % DIGITS;
        let mut next = [0; DIGITS];
        from.iter().for_each(|value| next[digit(value)] += 1);
        next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        for value in from {
            let at = &mut next[digit(value)];
            to[*at] = *value;
            *at += 1;
        }
    };
    let mut scratch = vec![0; values.len()];
    pass(values, &mut scratch, 0);
    pass(&scratch, values, DIGIT_BITS);

    let mut rest = values;
    while let Some(at) = rest.windows(2).position(|pair| pair[0] > pair[1]) {
        let is_in_run = |value: &&i64| head(value) == head(&rest[at]);
        let start = at - rest[..at].iter().rev().take_while(is_in_run).count();
        let end = at + rest[at..].iter().take_while(is_in_run).count();
        rest[start..end].sort_unstable();
        rest = &mut rest[end..];
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn words_sort_and_lose_their_repeats_as_in_the_library() {
        let mut random = StdRng::seed_from_u64(4);
        for len in (0..300).chain([1000, 20_000, 20_001, 20_002]) {
            for (low, high) in [(i64::MAX, i64::MAX), (i64::MAX - 2, i64::MAX), (-9, 9), (i64::MIN, i64::MAX)] {
                let mut values: Vec<i64> = (0..len).map(|_| random.random_range(low..=high)).collect();
                // A few that lie far out leave the others with the same leading digits.
                values.iter_mut().step_by(7).take(len % 3).for_each(|value| *value = random.random());
                let mut plain = values.clone();
                plain.sort();
                for simd in Simd::available() {
                    let mut sorted = values.clone();
                    simd.sort(&mut sorted);
                    assert_eq!(sorted, plain);
                }
                Simd::choose(None).drop_repeats(&mut values);
                values.sort();
                plain.dedup();
                assert_eq!(values, plain);
            }
        }
    }
}
