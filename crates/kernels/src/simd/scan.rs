//! Prefix and suffix scans. Given both, the aggregate of any sliding window of rows takes one more step.

use super::Simd;

/// An associative operation on a 64-bit type.
pub trait Combine: 'static {
    /// The type of the operands.
    type Value: Copy;
    /// The identity of the operation.
    const EMPTY: Self::Value;

    /// Applies the operation.
    fn combine(a: Self::Value, b: Self::Value) -> Self::Value;

    /// Does what [`Simd::scan`] does, for whole vectors. Returns the last result.
    ///
    /// # Safety
    /// The processor has AVX-512.
    #[doc(hidden)]
    #[cfg(target_arch = "x86_64")]
    unsafe fn scan_avx512(vectors: &mut [[Self::Value; 8]], seed: Self::Value, backward: bool) -> Self::Value;
}

macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $empty:expr, |$a:ident, $b:ident| $plain:expr, $vector:ident $wide:expr;)*) => {$(
        $(#[$doc])*
        pub struct $name;

        impl Combine for $name {
            type Value = $type;
            const EMPTY: $type = $empty;

            #[inline]
            fn combine($a: $type, $b: $type) -> $type {
                $plain
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f")]
            #[allow(clippy::useless_transmute, reason = "the vectors of the other types need it")]
            unsafe fn scan_avx512(vectors: &mut [[$type; 8]], seed: $type, backward: bool) -> $type {
                use std::arch::x86_64::*;
                use std::mem::transmute;
                // SAFETY: every type here is eight 64-bit lanes, in which any bits are valid.
                unsafe {
                    let load = |values: [$type; 8]| transmute::<[$type; 8], __m512i>(values);
                    let combine = |a: __m512i, b: __m512i| {
                        let [$a, $b] = transmute::<[__m512i; 2], [$vector; 2]>([a, b]);
                        transmute::<[$vector; 1], __m512i>([$wide])
                    };
let empty = load([$empty; 8]);
let mut carry = load([seed; 8]);
                    // The scan within a vector does not wait for the carry, so consecutive vectors overlap in time.
                    let mut finish = |values: &mut [$type; 8], partial: __m512i, last: i64| {
                        *values = transmute::<__m512i, [$type; 8]>(combine(carry, partial));
                        carry = combine(carry, _mm512_permutexvar_epi64(_mm512_set1_epi64(last), partial));
                    };
                    if backward {
                        for values in vectors.iter_mut().rev() {
                            let partial = load(*values);
                            let partial = combine(partial, _mm512_alignr_epi64::<1>(empty, partial));
                            let partial = combine(partial, _mm512_alignr_epi64::<2>(empty, partial));
                            finish(values, combine(partial, _mm512_alignr_epi64::<4>(empty, partial)), 0);
                        }
                    } else {
                        for values in vectors {
                            let partial = load(*values);
                            let partial = combine(partial, _mm512_alignr_epi64::<7>(partial, empty));
                            let partial = combine(partial, _mm512_alignr_epi64::<6>(partial, empty));
                            finish(values, combine(partial, _mm512_alignr_epi64::<4>(partial, empty)), 7);
                        }
                    }
                    transmute::<__m512i, [$type; 8]>(carry)[0]
                }
            }
        }
    )*};
}

operations! {
    /// Wrapping addition.
    AddInt: i64 = 0, |a, b| a.wrapping_add(b), __m512i _mm512_add_epi64(a, b);
    /// The minimum.
    MinInt: i64 = i64::MAX, |a, b| a.min(b), __m512i _mm512_min_epi64(a, b);
    /// The maximum.
    MaxInt: i64 = i64::MIN, |a, b| a.max(b), __m512i _mm512_max_epi64(a, b);
    /// Bitwise and.
    AndInt: i64 = -1, |a, b| a & b, __m512i _mm512_and_si512(a, b);
    /// Bitwise or.
    OrInt: i64 = 0, |a, b| a | b, __m512i _mm512_or_si512(a, b);
    /// Bitwise exclusive or.
    XorInt: i64 = 0, |a, b| a ^ b, __m512i _mm512_xor_si512(a, b);
    /// Floating-point addition.
    AddFloat: f64 = 0.0, |a, b| a + b, __m512d _mm512_add_pd(a, b);
    /// The minimum, where NaN is the greatest value.
    MinFloat: f64 = f64::NAN, |a, b| a.min(b), __m512d _mm512_mask_min_pd(a, _mm512_cmpord_pd_mask(b, b), a, b);
    /// The maximum, where NaN is the greatest value.
    MaxFloat: f64 = f64::NEG_INFINITY, |a, b| if b > a || b.is_nan() { b } else { a },
        __m512d _mm512_mask_max_pd(a, _mm512_cmpord_pd_mask(a, a), a, b);
}

impl Simd {
    /// Computes a running combination in place, starting from `seed`: of prefixes, or of suffixes if `backward` is set.
    #[inline]
    pub fn scan<C: Combine>(self, values: &mut [C::Value], seed: C::Value, backward: bool) {
        let (rest, mut carry) = match self.0 {
            #[cfg(target_arch = "x86_64")]
            super::Level::Avx512 if values.len() >= 8 => {
                let (vectors, rest) = match backward {
                    true => {
                        let (rest, vectors) = values.as_rchunks_mut();
                        (vectors, rest)
                    }
                    false => values.as_chunks_mut(),
                };
                // SAFETY: a `Simd` exists only for instructions that the processor has.
                (rest, unsafe { C::scan_avx512(vectors, seed, backward) })
            }
            _ => self.vectorised(
                #[inline(always)]
                || if backward { scan_fours::<C, true>(values, seed) } else { scan_fours::<C, false>(values, seed) },
            ),
        };
        let step = |value: &mut C::Value| {
            carry = C::combine(carry, *value);
            *value = carry;
        };
        if backward { rest.iter_mut().rev().for_each(step) } else { rest.iter_mut().for_each(step) }
    }
}

/// Scans whole blocks of four, each by itself, so that only one step in four waits for the one before. Returns the
/// values that are left over, and the last result.
#[inline(always)]
fn scan_fours<C: Combine, const BACKWARD: bool>(
    values: &mut [C::Value],
    mut carry: C::Value,
) -> (&mut [C::Value], C::Value) {
    let step = |block: &mut [C::Value; 4]| {
        let [first, second, third, fourth] = if BACKWARD { [3, 2, 1, 0] } else { [0, 1, 2, 3] };
        let mut partial = *block;
        partial[second] = C::combine(partial[first], partial[second]);
        partial[fourth] = C::combine(partial[second], C::combine(partial[third], partial[fourth]));
        partial[third] = C::combine(partial[second], partial[third]);
        *block = partial.map(|partial| C::combine(carry, partial));
        carry = C::combine(carry, partial[fourth]);
    };
    if BACKWARD {
        let (rest, blocks) = values.as_rchunks_mut();
        blocks.iter_mut().rev().for_each(step);
        (rest, carry)
    } else {
        let (blocks, rest) = values.as_chunks_mut();
        blocks.iter_mut().for_each(step);
        (rest, carry)
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn check<C: Combine<Value: std::fmt::Debug>>(pool: &[C::Value]) {
        let mut random = StdRng::seed_from_u64(5);
        for (len, backward) in (0..70).flat_map(|len| [(len, false), (len, true)]) {
            let pool = &pool[..random.random_range(1..=pool.len())];
            let values: Vec<C::Value> = (0..len).map(|_| *pool.choose(&mut random).unwrap()).collect();
            let covered = |at: usize| if backward { &values[at..] } else { &values[..=at] };
            let plain: Vec<_> = (0..len).map(|at| covered(at).iter().copied().fold(pool[0], C::combine)).collect();
            for simd in Simd::available() {
                let mut scanned = values.clone();
                simd.scan::<C>(&mut scanned, pool[0], backward);
                assert_eq!(format!("{scanned:?}"), format!("{plain:?}"));
            }
        }
    }

    #[test]
    fn scans_match_a_fold_for_each_value() {
        let (integers, floats) = ([6, -3, 90, i64::MAX, i64::MIN], [1.5, -2.25, 8.0, f64::NAN, f64::NEG_INFINITY]);
        let checks =
            [check::<AddInt>, check::<MinInt>, check::<MaxInt>, check::<AndInt>, check::<OrInt>, check::<XorInt>];
        checks.iter().for_each(|check| check(&integers));
        [check::<AddFloat>, check::<MinFloat>, check::<MaxFloat>].iter().for_each(|check| check(&floats));
    }
}
