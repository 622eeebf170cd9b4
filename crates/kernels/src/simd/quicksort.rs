//! A quicksort of 64-bit integers on vectors. It cuts them into blocks that a bitonic network sorts in registers.

use std::arch::x86_64::*;

/// The most vectors that the network sorts.
const NETWORK_VECTORS: usize = 16;

/// Sorts in ascending order, with AVX-512.
#[target_feature(enable = "avx512f,popcnt")]
pub fn avx512(values: &mut [i64]) {
    // SAFETY: this function runs only with those instructions.
    unsafe { quicksort::<__m512i>(values) }
}

/// Sorts in ascending order, with AVX2.
#[target_feature(enable = "avx2,popcnt")]
pub fn avx2(values: &mut [i64]) {
    // SAFETY: this function runs only with those instructions.
    unsafe { quicksort::<__m256i>(values) }
}

/// A vector of integers. Each of its functions, and each function that is generic over it, may be called only on a
/// processor that has its instructions.
trait Vector: Copy {
    const LANES: usize;

    unsafe fn splat(value: i64) -> Self;

    /// Loads as many values as there are, and fills the other lanes with the greatest integer.
    unsafe fn load(values: &[i64]) -> Self;

    /// Stores as many lanes as there is room for.
    unsafe fn store(self, values: &mut [i64]);

    /// Returns the lesser and the greater value of each lane.
    unsafe fn min_max(self, other: Self) -> (Self, Self);

    /// Returns a vector in which each lane has the value of the lane whose number is its own XOR `bits`.
    unsafe fn partners(self, bits: usize) -> Self;

    /// Gives the greater of each pair of partners to the later lane.
    unsafe fn exchange(self, bits: usize) -> Self;

    /// Returns a vector that starts with the values below the pivot, one that starts with the others, and the number of
    /// the former.
    unsafe fn split(self, pivot: Self) -> (Self, Self, usize);
}

#[inline(always)]
unsafe fn quicksort<V: Vector>(values: &mut [i64]) {
    let depth = 2 * values.len().max(1).ilog2();
    let mut scratch = vec![0; if values.len() > NETWORK_VECTORS * V::LANES { values.len() } else { 0 }];
    let mut waiting = vec![];
    let mut next = Some((values, depth));
    while let Some((values, depth)) = next.take().or_else(|| waiting.pop()) {
        // SAFETY: by the conditions of `Vector`.
        unsafe {
            match values.len().div_ceil(V::LANES) {
                0..=2 => network::<V, 2>(values),
                3..=4 => network::<V, 4>(values),
                5..=8 => network::<V, 8>(values),
                9..=NETWORK_VECTORS => network::<V, NETWORK_VECTORS>(values),
                _ if depth == 0 => values.sort_unstable(),
                _ => {
                    let len = values.len();
                    let mut sample: [i64; 8] = std::array::from_fn(|index| values[len / 16 * (2 * index + 1)]);
                    network::<V, 2>(&mut sample);
                    let mut below = partition::<V>(values, &mut scratch, sample[4]);
                    let is_least = below == 0;
                    if is_least {
                        // The copies of the least value are in place once they are in front.
                        below = if sample[4] == i64::MAX {
                            len
                        } else {
                            partition::<V>(values, &mut scratch, sample[4] + 1)
                        };
                    }
                    let (lower, upper) = values.split_at_mut(below);
                    waiting.push((upper, depth - 1));
                    next = (!is_least).then_some((lower, depth - 1));
                }
            }
        }
    }
}

/// Moves the values below `pivot` to the front, and counts them.
#[inline(always)]
unsafe fn partition<V: Vector>(values: &mut [i64], scratch: &mut [i64], pivot: i64) -> usize {
    let scratch = &mut scratch[..values.len()];
    let mut below = 0;
    let whole = values.len() / V::LANES * V::LANES;
    for at in (0..whole).step_by(V::LANES) {
        // SAFETY: `below` is at most `at`, and both slices have a whole vector from there. What the store to `values`
        // overwrites has been loaded.
        unsafe {
            let (lower, upper, count) = V::load(values.get_unchecked(at..at + V::LANES)).split(V::splat(pivot));
            lower.store(values.get_unchecked_mut(below..below + V::LANES));
            upper.store(scratch.get_unchecked_mut(at - below..at - below + V::LANES));
            below += count;
        }
    }
    for at in whole..values.len() {
        let value = values[at];
        values[below] = value;
        scratch[at - below] = value;
        below += usize::from(value < pivot);
    }
    let above = values.len() - below;
    values[below..].copy_from_slice(&scratch[..above]);
    below
}

/// Sorts the values of at most `N` vectors.
#[inline(always)]
unsafe fn network<V: Vector, const N: usize>(values: &mut [i64]) {
    let len = values.len();
    // SAFETY: by the conditions of `Vector`.
    unsafe {
        let mut vectors = [V::splat(0); N];
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = V::load(&values[len.min(index * V::LANES)..]).exchange(1).exchange(3).exchange(1);
            if V::LANES == 8 {
                *vector = vector.exchange(7).exchange(2).exchange(1);
            }
        }
        merge::<V, N, 2>(&mut vectors);
        merge::<V, N, 4>(&mut vectors);
        merge::<V, N, 8>(&mut vectors);
        merge::<V, N, 16>(&mut vectors);
        for (index, vector) in vectors.iter().enumerate() {
            vector.store(&mut values[len.min(index * V::LANES)..]);
        }
    }
}

/// Merges the sorted halves of each run of `WIDTH` vectors.
#[inline(always)]
unsafe fn merge<V: Vector, const N: usize, const WIDTH: usize>(vectors: &mut [V; N]) {
    for run in vectors.as_chunks_mut::<WIDTH>().0 {
        // SAFETY: by the conditions of `Vector`.
        unsafe {
            for low in 0..WIDTH / 2 {
                let (lesser, greater) = run[low].min_max(run[WIDTH - 1 - low].partners(V::LANES - 1));
                (run[low], run[WIDTH - 1 - low]) = (lesser, greater.partners(V::LANES - 1));
            }
            for distance in [4, 2, 1] {
                for low in 0..WIDTH {
                    if distance <= WIDTH / 4 && low & distance == 0 {
                        (run[low], run[low + distance]) = run[low].min_max(run[low + distance]);
                    }
                }
            }
            for vector in run {
                *vector = if V::LANES == 8 { vector.exchange(4) } else { *vector }.exchange(2).exchange(1);
            }
        }
    }
}

// No function here touches memory but through a mask that leaves out the lanes past the end of a slice.
#[allow(unsafe_op_in_unsafe_fn)]
impl Vector for __m512i {
    const LANES: usize = 8;

    #[inline(always)]
    unsafe fn splat(value: i64) -> Self {
        _mm512_set1_epi64(value)
    }

    #[inline(always)]
    unsafe fn load(values: &[i64]) -> Self {
        _mm512_mask_loadu_epi64(Self::splat(i64::MAX), ((1u32 << values.len().min(8)) - 1) as u8, values.as_ptr())
    }

    #[inline(always)]
    unsafe fn store(self, values: &mut [i64]) {
        _mm512_mask_storeu_epi64(values.as_mut_ptr(), ((1u32 << values.len().min(8)) - 1) as u8, self)
    }

    #[inline(always)]
    unsafe fn min_max(self, other: Self) -> (Self, Self) {
        (_mm512_min_epi64(self, other), _mm512_max_epi64(self, other))
    }

    #[inline(always)]
    unsafe fn partners(self, bits: usize) -> Self {
        let lanes = _mm512_xor_si512(_mm512_setr_epi64(0, 1, 2, 3, 4, 5, 6, 7), Self::splat(bits as i64));
        _mm512_permutexvar_epi64(lanes, self)
    }

    #[inline(always)]
    unsafe fn exchange(self, bits: usize) -> Self {
        let other = self.partners(bits);
        let later = [0xaa, 0xcc, 0xf0][bits.ilog2() as usize];
        _mm512_mask_max_epi64(_mm512_min_epi64(self, other), later, self, other)
    }

    #[inline(always)]
    unsafe fn split(self, pivot: Self) -> (Self, Self, usize) {
        let less = _mm512_cmplt_epi64_mask(self, pivot);
        (_mm512_maskz_compress_epi64(less, self), _mm512_maskz_compress_epi64(!less, self), less.count_ones() as usize)
    }
}

/// For each mask of four lanes, the permutation of half lanes that brings those of the mask to the front.
static COMPRESSIONS: [[i32; 8]; 16] = {
    let mut all = [[0; 8]; 16];
    let mut case = 0;
    while case < 16 * 4 {
        let (mask, lane) = (case / 4, case % 4);
        if mask >> lane & 1 == 1 {
            let to = 2 * (mask & ((1usize << lane) - 1)).count_ones() as usize;
            all[mask][to] = 2 * lane as i32;
            all[mask][to + 1] = 2 * lane as i32 + 1;
        }
        case += 1;
    }
    all
};

// Memory is touched only within slices and `COMPRESSIONS`.
#[allow(unsafe_op_in_unsafe_fn)]
impl Vector for __m256i {
    const LANES: usize = 4;

    #[inline(always)]
    unsafe fn splat(value: i64) -> Self {
        _mm256_set1_epi64x(value)
    }

    #[inline(always)]
    unsafe fn load(values: &[i64]) -> Self {
        if values.len() >= 4 {
            return _mm256_loadu_si256(values.as_ptr().cast());
        }
        let lane = |index: usize| values.get(index).copied().unwrap_or(i64::MAX);
        _mm256_setr_epi64x(lane(0), lane(1), lane(2), i64::MAX)
    }

    #[inline(always)]
    unsafe fn store(self, values: &mut [i64]) {
        if values.len() >= 4 {
            return _mm256_storeu_si256(values.as_mut_ptr().cast(), self);
        }
        for (value, lane) in values.iter_mut().zip(std::mem::transmute::<Self, [i64; 4]>(self)) {
            *value = lane;
        }
    }

    #[inline(always)]
    unsafe fn min_max(self, other: Self) -> (Self, Self) {
        let swapped = _mm256_cmpgt_epi64(self, other);
        (_mm256_blendv_epi8(self, other, swapped), _mm256_blendv_epi8(other, self, swapped))
    }

    #[inline(always)]
    unsafe fn partners(self, bits: usize) -> Self {
        match bits {
            1 => _mm256_shuffle_epi32::<0b01_00_11_10>(self),
            2 => _mm256_permute4x64_epi64::<0b01_00_11_10>(self),
            _ => _mm256_permute4x64_epi64::<0b00_01_10_11>(self),
        }
    }

    #[inline(always)]
    unsafe fn exchange(self, bits: usize) -> Self {
        let other = self.partners(bits);
        let later = if bits == 1 { _mm256_setr_epi64x(0, -1, 0, -1) } else { _mm256_setr_epi64x(0, 0, -1, -1) };
        _mm256_blendv_epi8(self, other, _mm256_xor_si256(_mm256_cmpgt_epi64(self, other), later))
    }

    #[inline(always)]
    unsafe fn split(self, pivot: Self) -> (Self, Self, usize) {
        let less = _mm256_movemask_pd(_mm256_castsi256_pd(_mm256_cmpgt_epi64(pivot, self))) as usize & 15;
        let lower = _mm256_permutevar8x32_epi32(self, _mm256_loadu_si256(COMPRESSIONS[less].as_ptr().cast()));
        let upper = _mm256_permutevar8x32_epi32(self, _mm256_loadu_si256(COMPRESSIONS[less ^ 15].as_ptr().cast()));
        (lower, upper, less.count_ones() as usize)
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    /// Eight lanes in plain code, so that the wide network is tested on every processor.
    impl Vector for [i64; 8] {
        const LANES: usize = 8;

        unsafe fn splat(value: i64) -> Self {
            [value; 8]
        }

        unsafe fn load(values: &[i64]) -> Self {
            std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(i64::MAX))
        }

        unsafe fn store(self, values: &mut [i64]) {
            values.iter_mut().zip(self).for_each(|(value, lane)| *value = lane);
        }

        unsafe fn min_max(self, other: Self) -> (Self, Self) {
            let each = |choose: fn(i64, i64) -> i64| std::array::from_fn(|lane| choose(self[lane], other[lane]));
            (each(i64::min), each(i64::max))
        }

        unsafe fn partners(self, bits: usize) -> Self {
            std::array::from_fn(|lane| self[lane ^ bits])
        }

        unsafe fn exchange(self, bits: usize) -> Self {
            let choose = |lane: usize| if lane > lane ^ bits { i64::max } else { i64::min };
            std::array::from_fn(|lane| choose(lane)(self[lane], self[lane ^ bits]))
        }

        unsafe fn split(self, pivot: Self) -> (Self, Self, usize) {
            let (mut lower, mut upper) = (self, self);
            lower.sort_by_key(|value| *value >= pivot[0]);
            upper.sort_by_key(|value| *value < pivot[0]);
            (lower, upper, self.iter().filter(|value| **value < pivot[0]).count())
        }
    }

    #[test]
    fn eight_lanes_sort_as_the_library_does() {
        let mut random = StdRng::seed_from_u64(5);
        for len in (0..300).chain([5000]) {
            let mut values = Vec::from_iter((0..len).map(|_| random.random::<i64>() >> (len % 4 * 20)));
            let mut plain = values.clone();
            plain.sort();
            // SAFETY: plain code runs on any processor.
            unsafe { quicksort::<[i64; 8]>(&mut values) };
            assert_eq!(values, plain);
        }
    }
}
