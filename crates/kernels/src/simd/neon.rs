//! The kernels for NEON, which has no mask registers: lanes are weighted by their bit and summed.

use std::arch::aarch64::*;

use super::range_kernel;

const BITS_32: [u32; 4] = [1, 2, 4, 8];
const BITS_64: [u64; 2] = [1, 2];

range_kernel!("neon", range_i32, i32, 4, vdupq_n_s32, |at, low, high| {
    let values = vld1q_s32(at);
    vaddvq_u32(vandq_u32(vandq_u32(vcleq_s32(low, values), vcleq_s32(values, high)), vld1q_u32(BITS_32.as_ptr())))
});
range_kernel!("neon", range_i64, i64, 2, vdupq_n_s64, |at, low, high| {
    let values = vld1q_s64(at);
    vaddvq_u64(vandq_u64(vandq_u64(vcleq_s64(low, values), vcleq_s64(values, high)), vld1q_u64(BITS_64.as_ptr())))
});
range_kernel!("neon", range_f32, f32, 4, vdupq_n_f32, |at, low, high| {
    let values = vld1q_f32(at);
    vaddvq_u32(vandq_u32(vandq_u32(vcleq_f32(low, values), vcleq_f32(values, high)), vld1q_u32(BITS_32.as_ptr())))
});
range_kernel!("neon", range_f64, f64, 2, vdupq_n_f64, |at, low, high| {
    let values = vld1q_f64(at);
    vaddvq_u64(vandq_u64(vandq_u64(vcleq_f64(low, values), vcleq_f64(values, high)), vld1q_u64(BITS_64.as_ptr())))
});
