//! Vector kernels, with the instruction set chosen at run time.
//!
//! Each instruction set supplies a few primitives over 64 rows. The loops around them are written
//! once, and inlined into a function that is compiled for that set.

#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod quicksort;
pub mod scan;
mod sort;
#[cfg(target_arch = "x86_64")]
mod x86;

use crate::{Mask, Selection};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Scalar,
}

/// An instruction set that this processor has. A value of this type exists only for such a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Simd(Level);

/// A type that the kernels compare.
pub trait Lane: Copy + PartialOrd {
    /// Does what [`Simd::keep_range`] does, for whole blocks of 64 values.
    #[doc(hidden)]
    fn keep_blocks(simd: Simd, blocks: &[[Self; 64]], low: Self, high: Self, flip: u64, words: &mut [u64]);
}

macro_rules! lanes {
    ($($type:ty: $kernel:ident),*) => {$(
        impl Lane for $type {
            fn keep_blocks(simd: Simd, blocks: &[[Self; 64]], low: Self, high: Self, flip: u64, words: &mut [u64]) {
                match simd.0 {
                    // SAFETY: a `Simd` exists only for instructions that the processor has.
                    #[cfg(target_arch = "x86_64")]
                    Level::Avx512 => unsafe { x86::avx512::$kernel(blocks, low, high, flip, words) },
                    // SAFETY: as above.
                    #[cfg(target_arch = "x86_64")]
                    Level::Avx2 => unsafe { x86::avx2::$kernel(blocks, low, high, flip, words) },
                    // SAFETY: as above.
                    #[cfg(target_arch = "aarch64")]
                    Level::Neon => unsafe { neon::$kernel(blocks, low, high, flip, words) },
                    Level::Scalar => {
                        blocks.iter().zip(words).for_each(|(block, word)| *word &= range_bits(block, low, high) ^ flip)
                    }
                }
            }
        }
    )*};
}

lanes!(i32: range_i32, i64: range_i64, f32: range_f32, f64: range_f64);

/// Defines a kernel that narrows `words` to the values in a range. `$bits` gives the bits of the
/// `$width` values at the pointer `$at`.
macro_rules! range_kernel {
    ($features:literal, $name:ident, $type:ty, $width:literal, $splat:ident, |$at:ident, $low:ident, $high:ident| $bits:expr) => {
        #[target_feature(enable = $features)]
        pub fn $name(blocks: &[[$type; 64]], low: $type, high: $type, flip: u64, words: &mut [u64]) {
            let ($low, $high) = ($splat(low), $splat(high));
            for (block, word) in blocks.iter().zip(words) {
                let mut inside = 0;
                for (index, vector) in block.as_chunks::<$width>().0.iter().enumerate() {
                    let $at = vector.as_ptr();
                    // SAFETY: the pointer is to `$width` values, and the loads need no alignment.
                    inside |= (unsafe { $bits } as u64) << (index * $width);
                }
                *word &= inside ^ flip;
            }
        }
    };
}
use range_kernel;

impl Simd {
    /// Returns every instruction set that this processor has, the best first.
    pub fn available() -> Vec<Simd> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            (
                Level::Avx512,
                is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("popcnt"),
            ),
            #[cfg(target_arch = "x86_64")]
            (Level::Avx2, is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt")),
            #[cfg(target_arch = "aarch64")]
            (Level::Neon, std::arch::is_aarch64_feature_detected!("neon")),
            (Level::Scalar, true),
        ];
        levels.into_iter().filter(|(_, present)| *present).map(|(level, _)| Simd(level)).collect()
    }

    /// Returns the instruction set with this name if the processor has it, and otherwise the best.
    pub fn choose(name: Option<&str>) -> Simd {
        let available = Simd::available();
        *available.iter().find(|simd| name == Some(&simd.name())).unwrap_or(&available[0])
    }

    /// Returns the name by which the `simd` hint selects this instruction set.
    pub fn name(self) -> String {
        format!("{:?}", self.0).to_lowercase()
    }

    /// Keeps the rows whose value is in `low..=high`, or those whose value is not. NaN is in no range.
    pub fn keep_range<T: Lane>(self, values: &[T], low: T, high: T, inside: bool, mask: &mut Mask) {
        assert_eq!(values.len(), mask.rows);
        let flip = if inside { 0 } else { u64::MAX };
        let (blocks, rest) = values.as_chunks::<64>();
        T::keep_blocks(self, blocks, low, high, flip, &mut mask.words);
        if !rest.is_empty() {
            mask.words[blocks.len()] &= range_bits(rest, low, high) ^ flip;
        }
    }

    /// Lists the rows of a mask, in order.
    pub fn select(self, mask: &Mask, selection: &mut Selection) {
        let words = &mask.words[..mask.rows.div_ceil(64)];
        let out = &mut selection.positions[..];
        selection.count = match self.0 {
            // SAFETY: a `Simd` exists only for instructions that the processor has.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { x86::avx512::positions(words, out) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { x86::avx2::positions(words, out) },
            #[cfg(target_arch = "aarch64")]
            Level::Neon => positions_by_table(words, out),
            Level::Scalar => positions_by_bit(words, out),
        };
        (selection.bound, selection.counting) = (mask.rows, false);
    }

    /// Runs a plain loop that the compiler can vectorise, compiled for this instruction set.
    #[inline]
    pub fn vectorised<T>(self, work: impl FnOnce() -> T) -> T {
        match self.0 {
            // SAFETY: a `Simd` exists only for instructions that the processor has.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { x86::avx512::run(work) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { x86::avx2::run(work) },
            _ => work(),
        }
    }

    /// Returns the least and the greatest value, or `(i64::MAX, i64::MIN)` if there is none.
    pub fn bounds(self, values: &[i64]) -> (i64, i64) {
        self.vectorised(
            #[inline(always)]
            || values.iter().fold((i64::MAX, i64::MIN), |(low, high), value| (low.min(*value), high.max(*value))),
        )
    }

    /// Returns the sum, added in an order that is the same for every instruction set.
    pub fn sum(self, values: &[f64]) -> f64 {
        const LANES: usize = 32;
        let (blocks, rest) = values.as_chunks::<LANES>();
        let lanes: [f64; LANES] = self.vectorised(
            #[inline(always)]
            || blocks.iter().fold([-0.0; LANES], |sums, block| std::array::from_fn(|lane| sums[lane] + block[lane])),
        );
        lanes.iter().chain(rest).sum()
    }

    /// Returns whether the values never decrease, and whether they always increase.
    pub fn ascends(self, values: &[i64]) -> (bool, bool) {
        let pairs = values.iter().zip(values.get(1..).unwrap_or_default());
        let (falls, stalls) = self.vectorised(
            #[inline(always)]
            || pairs.fold((0, 0), |(falls, stalls), (a, b)| (falls | i64::from(a > b), stalls | i64::from(a >= b))),
        );
        (falls == 0, stalls == 0)
    }
}

/// Asks for `bytes` to be brought into the cache, without waiting for them.
#[inline]
pub fn prefetch(bytes: &[u8]) {
    bytes.chunks(64).for_each(|line| prefetch_line(line.as_ptr()));
}

/// Prefetches the cache line at an address, which need not be valid, into the nearest cache.
#[inline]
pub(crate) fn prefetch_near<T>(address: *const T) {
    // SAFETY: every x86-64 processor has SSE, and a prefetch cannot fault.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast())
    };
    #[cfg(not(target_arch = "x86_64"))]
    prefetch_line(address);
}

/// Prefetches the cache line at an address, which need not be valid.
#[inline]
pub fn prefetch_line<T>(_address: *const T) {
    // SAFETY: every x86-64 processor has SSE, and a prefetch cannot fault.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast())
    };
}

#[inline(always)]
fn range_bits<T: Lane>(values: &[T], low: T, high: T) -> u64 {
    values.iter().enumerate().fold(0, |bits, (row, value)| bits | u64::from((low <= *value) & (*value <= high)) << row)
}

fn positions_by_bit(words: &[u64], out: &mut [u32]) -> usize {
    let mut count = 0;
    for (start, mut word) in (0..).step_by(64).zip(words.iter().copied()) {
        while word != 0 {
            out[count] = start + word.trailing_zeros();
            (count, word) = (count + 1, word & (word - 1));
        }
    }
    count
}

/// Lists the set bits with a table: stores eight positions for each byte, and advances by as many as the byte has set.
#[inline(always)]
fn positions_by_table(words: &[u64], out: &mut [u32]) -> usize {
    static SET_BITS: [[u32; 8]; 256] = {
        let mut table = [[0; 8]; 256];
        let mut index = 0;
        while index < 256 * 8 {
            let byte = index / 8;
            let bit = index % 8;
            if byte >> bit & 1 == 1 {
                table[byte][(byte & ((1usize << bit) - 1)).count_ones() as usize] = bit as u32;
            }
            index += 1;
        }
        table
    };
    let mut count = 0;
    for (start, word) in (0u32..).step_by(64).zip(words) {
        // One bounds check serves a whole word: its bytes write at most 64 positions, and none starts past the 56th.
        let room = &mut out[count..count + 72];
        let mut used = 0;
        for (at, byte) in (0..).zip(word.to_le_bytes()) {
            room[used % 64..][..8].copy_from_slice(&SET_BITS[usize::from(byte)].map(|bit| start + 8 * at + bit));
            used += byte.count_ones() as usize;
        }
        count += used;
    }
    count
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::CHUNK_ROWS;

    fn check_ranges<T: Lane + std::fmt::Debug>(pool: &[T]) {
        let mut random = StdRng::seed_from_u64(1);
        for rows in [0, 1, 63, 64, 65, 1000, CHUNK_ROWS].repeat(20) {
            let mut pick = || *pool.choose(&mut random).unwrap();
            let values: Vec<T> = (0..rows).map(|_| pick()).collect();
            let (low, high, inside) = (pick(), pick(), random.random());
            let passes = |row: &u32| !row.is_multiple_of(5) && (low..=high).contains(&values[*row as usize]) == inside;
            let wanted: Vec<u32> = (0..rows as u32).filter(passes).collect();
            for simd in Simd::available() {
                let (mut mask, mut selection) = (Mask::all(rows), Selection::default());
                mask.keep_if(|row| !row.is_multiple_of(5));
                simd.keep_range(&values, low, high, inside, &mut mask);
                simd.select(&mask, &mut selection);
                assert_eq!(selection.rows(), wanted, "{simd:?}, {low:?}..={high:?}");
            }
        }
    }

    #[test]
    fn sum_matches_a_plain_loop() {
        let mut random = StdRng::seed_from_u64(2);
        for rows in [1, 31, 32, 33, 1000] {
            // Eighths add up exactly in any order.
            let values: Vec<f64> = (0..rows).map(|_| f64::from(random.random_range(-999..999)) / 8.0).collect();
            for simd in Simd::available() {
                assert_eq!(simd.sum(&values), values.iter().sum::<f64>(), "{simd:?}");
            }
        }
    }

    #[test]
    fn selection_matches_a_plain_filter() {
        check_ranges(&[i32::MIN, -1, 0, 1, 7, i32::MAX]);
        check_ranges(&[i64::MIN, -1, 0, 1, 1 << 40, i64::MAX]);
        check_ranges(&[f32::NEG_INFINITY, -0.0, 0.0, 1.5, f32::INFINITY, f32::NAN]);
        check_ranges(&[f64::NEG_INFINITY, -0.0, 0.0, 1.5, f64::INFINITY, f64::NAN]);
    }

    #[test]
    fn a_full_mask_lists_every_row() {
        for simd in Simd::available() {
            let mut selection = Selection::default();
            simd.select(&Mask::all(CHUNK_ROWS), &mut selection);
            assert!(selection.rows().iter().copied().eq(0..CHUNK_ROWS as u32));
        }
    }

    #[test]
    fn bounds_match_min_and_max() {
        let mut random = StdRng::seed_from_u64(2);
        for rows in 1..200 {
            let values: Vec<i64> = (0..rows).map(|_| random.random()).collect();
            for simd in Simd::available() {
                assert_eq!(simd.bounds(&values), (*values.iter().min().unwrap(), *values.iter().max().unwrap()));
            }
        }
    }

    #[test]
    fn a_step_that_does_not_rise_is_found_anywhere() {
        for (at, simd) in (1..100).flat_map(|at| Simd::available().into_iter().map(move |simd| (at, simd))) {
            let with =
                |step: i64| (0..100).map(|row| 2 * row - if row >= at { 2 - step } else { 0 }).collect::<Vec<_>>();
            assert_eq!([1, 0, -1].map(|step| simd.ascends(&with(step))), [(true, true), (true, false), (false, false)]);
        }
    }
}
