//! Sorts 64-bit integers, and removes their duplicates. With AVX-512, quicksort cuts them into blocks that a bitonic
//! network sorts in registers. Other processors compare too slowly, and radix-sort the leading digits instead.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use super::Simd;

const DIGIT_BITS: usize = 11;
const DIGITS: usize = 1 << DIGIT_BITS;

impl Simd {
    /// Sorts in ascending order.
    pub fn sort(self, values: &mut [i64]) {
        #[cfg(target_arch = "x86_64")]
        if self.0 == super::Level::Avx512 && values.len() > 4 {
            let depth = 2 * values.len().ilog2();
            // SAFETY: a `Simd` exists only for instructions that the processor has.
            return unsafe { avx512::quicksort(values, &mut vec![], depth) };
        }
        if values.len() < 2 * DIGITS {
            values.sort_unstable();
        } else if !values.is_sorted() {
            by_digits(values, self.bounds(values));
        }
    }

    /// Returns the most values for which sorting is faster than selecting one by its rank.
    pub fn most_worth_sorting(self) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            super::Level::Avx512 => 1 << 12,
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

#[cfg(target_arch = "x86_64")]
mod avx512 {
    use std::arch::x86_64::*;

    #[target_feature(enable = "avx512f,popcnt")]
    pub fn quicksort(values: &mut [i64], scratch: &mut Vec<i64>, depth: u32) {
        match values.len() {
            0..=8 => network::<1>(values),
            9..=16 => network::<2>(values),
            17..=32 => network::<4>(values),
            33..=64 => network::<8>(values),
            65..=128 => network::<16>(values),
            _ if depth == 0 => values.sort_unstable(),
            len => {
                let mut sample: [i64; 8] = std::array::from_fn(|index| values[len / 16 * (2 * index + 1)]);
                network::<1>(&mut sample);
                let pivot = sample[4];
                let mut below = partition(values, scratch, pivot);
                quicksort(&mut values[..below], scratch, depth - 1);
                if below == 0 {
                    // The pivot is the least value, so its copies are in place once they are in front.
                    below = pivot.checked_add(1).map_or(len, |next| partition(values, scratch, next));
                }
                quicksort(&mut values[below..], scratch, depth - 1);
            }
        }
    }

    /// Moves the values below `pivot` to the front, and counts them.
    #[target_feature(enable = "avx512f,popcnt")]
    fn partition(values: &mut [i64], scratch: &mut Vec<i64>, pivot: i64) -> usize {
        scratch.resize(scratch.len().max(values.len()), 0);
        let mut below = 0;
        let mut above = 0;
        let whole = values.len() / 8 * 8;
        for at in (0..whole).step_by(8) {
            // SAFETY: `below + above` is `at`, and both slices have eight values from there. What
            // the store to `values` overwrites has been loaded.
            unsafe {
                let vector = _mm512_loadu_epi64(values.as_ptr().add(at));
                let less = _mm512_cmplt_epi64_mask(vector, _mm512_set1_epi64(pivot));
                _mm512_storeu_epi64(values.as_mut_ptr().add(below), _mm512_maskz_compress_epi64(less, vector));
                _mm512_storeu_epi64(scratch.as_mut_ptr().add(above), _mm512_maskz_compress_epi64(!less, vector));
                (below, above) = (below + less.count_ones() as usize, above + less.count_zeros() as usize);
            }
        }
        for at in whole..values.len() {
            let value = values[at];
            (values[below], scratch[above]) = (value, value);
            (below, above) = (below + usize::from(value < pivot), above + usize::from(value >= pivot));
        }
        values[below..].copy_from_slice(&scratch[..above]);
        below
    }

    /// Returns a vector in which each lane has the value of the lane whose number is its own XOR `bits`.
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn partners(vector: __m512i, bits: i64) -> __m512i {
        let lanes = _mm512_xor_si512(_mm512_setr_epi64(0, 1, 2, 3, 4, 5, 6, 7), _mm512_set1_epi64(bits));
        _mm512_permutexvar_epi64(lanes, vector)
    }

    /// Gives the greater of each pair of partners to the later lane.
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn exchange(vector: __m512i, bits: i64) -> __m512i {
        let other = partners(vector, bits);
        let later = [0xaa, 0xcc, 0xf0][bits.ilog2() as usize];
        _mm512_mask_max_epi64(_mm512_min_epi64(vector, other), later, vector, other)
    }

    /// Sorts at most `8 * N` values.
    #[target_feature(enable = "avx512f")]
    fn network<const N: usize>(values: &mut [i64]) {
        let len = values.len();
        let start = values.as_mut_ptr();
        let lanes = |index: usize| ((1u32 << len.saturating_sub(8 * index).min(8)) - 1) as u8;
        let mut vectors = [_mm512_set1_epi64(i64::MAX); N];
        for (index, vector) in vectors.iter_mut().enumerate() {
            // SAFETY: the mask leaves out the lanes past the end, and those are not read.
            let loaded = unsafe { _mm512_mask_loadu_epi64(*vector, lanes(index), start.wrapping_add(8 * index)) };
            *vector = exchange(exchange(exchange(loaded, 1), 3), 1);
            *vector = exchange(exchange(exchange(*vector, 7), 2), 1);
        }
        merge::<N, 2>(&mut vectors);
        merge::<N, 4>(&mut vectors);
        merge::<N, 8>(&mut vectors);
        merge::<N, 16>(&mut vectors);
        for (index, vector) in vectors.into_iter().enumerate() {
            // SAFETY: as above.
            unsafe { _mm512_mask_storeu_epi64(start.wrapping_add(8 * index), lanes(index), vector) };
        }
    }

    /// Merges the sorted halves of each run of `WIDTH` vectors.
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn merge<const N: usize, const WIDTH: usize>(vectors: &mut [__m512i; N]) {
        for run in vectors.as_chunks_mut::<WIDTH>().0 {
            for low in 0..WIDTH / 2 {
                let (a, b) = (run[low], partners(run[WIDTH - 1 - low], 7));
                (run[low], run[WIDTH - 1 - low]) = (_mm512_min_epi64(a, b), partners(_mm512_max_epi64(a, b), 7));
            }
            for distance in [4, 2, 1] {
                for low in 0..WIDTH {
                    if distance <= WIDTH / 4 && low & distance == 0 {
                        let (a, b) = (run[low], run[low + distance]);
                        (run[low], run[low + distance]) = (_mm512_min_epi64(a, b), _mm512_max_epi64(a, b));
                    }
                }
            }
            for vector in run {
                *vector = exchange(exchange(exchange(*vector, 4), 2), 1);
            }
        }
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
