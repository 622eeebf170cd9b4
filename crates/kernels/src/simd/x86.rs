//! The kernels for AVX-512 and AVX2.

pub mod avx512 {
    use std::arch::x86_64::*;

    use crate::simd::range_kernel;

    range_kernel!("avx512f", range_i32, i32, 16, _mm512_set1_epi32, |at, low, high| {
        let values = _mm512_loadu_epi32(at);
        _mm512_mask_cmple_epi32_mask(_mm512_cmple_epi32_mask(low, values), values, high)
    });
    range_kernel!("avx512f", range_i64, i64, 8, _mm512_set1_epi64, |at, low, high| {
        let values = _mm512_loadu_epi64(at);
        _mm512_mask_cmple_epi64_mask(_mm512_cmple_epi64_mask(low, values), values, high)
    });
    range_kernel!("avx512f", range_f32, f32, 16, _mm512_set1_ps, |at, low, high| {
        let values = _mm512_loadu_ps(at);
        _mm512_mask_cmple_ps_mask(_mm512_cmple_ps_mask(low, values), values, high)
    });
    range_kernel!("avx512f", range_f64, f64, 8, _mm512_set1_pd, |at, low, high| {
        let values = _mm512_loadu_pd(at);
        _mm512_mask_cmple_pd_mask(_mm512_cmple_pd_mask(low, values), values, high)
    });

    /// Compresses in a register and stores all of it: a compressing store is slow on some processors.
    #[target_feature(enable = "avx512f,popcnt")]
    pub fn positions(words: &[u64], out: &mut [u32]) -> usize {
        assert!(out.len() >= words.len() * 64 + 16);
        let mut rows = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
        let mut count = 0;
        for word in words {
            for bits in [0, 16, 32, 48].map(|shift| (word >> shift) as u16) {
                let chosen = _mm512_maskz_compress_epi32(bits, rows);
                // SAFETY: `count` is at most the number of bits so far, and `out` has 16 more entries.
                unsafe { _mm512_storeu_epi32(out.as_mut_ptr().add(count).cast(), chosen) };
                count += bits.count_ones() as usize;
                rows = _mm512_add_epi32(rows, _mm512_set1_epi32(16));
            }
        }
        count
    }

    #[target_feature(enable = "avx512f,avx512dq")]
    pub fn run<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
}

pub mod avx2 {
    use std::arch::x86_64::*;

    use crate::simd::range_kernel;

    range_kernel!("avx2", range_i32, i32, 8, _mm256_set1_epi32, |at, low, high| {
        let values = _mm256_loadu_si256(at.cast());
        let outside = _mm256_or_si256(_mm256_cmpgt_epi32(low, values), _mm256_cmpgt_epi32(values, high));
        _mm256_movemask_ps(_mm256_castsi256_ps(outside)) ^ 0xff
    });
    range_kernel!("avx2", range_i64, i64, 4, _mm256_set1_epi64x, |at, low, high| {
        let values = _mm256_loadu_si256(at.cast());
        let outside = _mm256_or_si256(_mm256_cmpgt_epi64(low, values), _mm256_cmpgt_epi64(values, high));
        _mm256_movemask_pd(_mm256_castsi256_pd(outside)) ^ 0xf
    });
    range_kernel!("avx2", range_f32, f32, 8, _mm256_set1_ps, |at, low, high| {
        let values = _mm256_loadu_ps(at);
        _mm256_movemask_ps(_mm256_and_ps(
            _mm256_cmp_ps::<_CMP_LE_OQ>(low, values),
            _mm256_cmp_ps::<_CMP_LE_OQ>(values, high),
        ))
    });
    range_kernel!("avx2", range_f64, f64, 4, _mm256_set1_pd, |at, low, high| {
        let values = _mm256_loadu_pd(at);
        _mm256_movemask_pd(_mm256_and_pd(
            _mm256_cmp_pd::<_CMP_LE_OQ>(low, values),
            _mm256_cmp_pd::<_CMP_LE_OQ>(values, high),
        ))
    });

    #[target_feature(enable = "avx2,popcnt")]
    pub fn positions(words: &[u64], out: &mut [u32]) -> usize {
        crate::simd::positions_by_table(words, out)
    }

    #[target_feature(enable = "avx2")]
    pub fn run<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
}
