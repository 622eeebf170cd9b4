//! Estimates the number, skew and range of a grouping's keys from a sample.

use arrow::array::{Array, ArrayRef};
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::words;
use tailrace_jit::{Axis, MAX_CODED_VALUES, is_axis};
use tailrace_kernels::Simd;

use crate::state::hash::hashes;

/// What a sample shows of a grouping's keys.
pub struct KeyStatistics {
    /// The number of distinct keys, by Chao's estimator from those that the sample has once and twice.
    pub distinct: f64,
    /// The share of rows that have the most frequent key, and the share whose key the sample has only once.
    pub top_share: f64,
    pub rare_share: f64,
    /// The least and greatest value of each key column that is an integer.
    bounds: Vec<Option<(i64, i64)>>,
    /// The key columns that are dictionary-encoded text.
    pub coded: Vec<usize>,
}

impl KeyStatistics {
    pub fn new(keys: &Batch, simd: Simd) -> Result<KeyStatistics> {
        let mut hashes: Vec<i64> =
            hashes(keys, &Vec::from_iter(keys.columns.keys().copied()))?.into_iter().map(i64::from).collect();
        simd.sort(&mut hashes);
        let mut seen = 0.0;
        let mut once = 0.0;
        let mut twice = 0.0;
        let mut most = 0;
        for run in hashes.chunk_by(|a, b| a == b).map(<[i64]>::len) {
            (seen, once, twice, most) =
                (seen + 1.0, once + f64::from(run == 1), twice + f64::from(run == 2), most.max(run));
        }
        let bounds = |column: &ArrayRef| {
            if !is_axis(column.data_type()) {
                return Ok(None);
            }
            let values = words(column)?.0;
            let valid: Vec<i64> =
                values.iter().enumerate().filter(|(row, _)| column.is_valid(*row)).map(|(_, value)| *value).collect();
            Ok(Some(if valid.is_empty() { (0, 0) } else { simd.bounds(&valid) }))
        };
        let rows = keys.rows.max(1) as f64;
        Ok(KeyStatistics {
            distinct: (seen + once * (once - 1.0f64).max(0.0) / (2.0 * (twice + 1.0))).max(1.0),
            top_share: most as f64 / rows,
            rare_share: once / rows,
            coded: vec![],
            bounds: keys.columns.values().map(bounds).collect::<Result<_>>()?,
        })
    }

    /// Returns the expected number of distinct keys among `rows` rows.
    pub fn among(&self, rows: f64) -> f64 {
        -self.distinct * (-rows / self.distinct).exp_m1()
    }

    /// Returns an axis for each key column that is an integer, widened at each end by `margin` times its length.
    pub fn axes(&self, margin: f64) -> Vec<Option<Axis>> {
        let axis = |(least, greatest): (i64, i64)| {
            let spare = (greatest.abs_diff(least) as f64 * margin) as u64;
            let (base, last) = (least.saturating_sub_unsigned(spare), greatest.saturating_add_unsigned(spare));
            Axis { base, extent: last.abs_diff(base).saturating_add(1) }
        };
        self.bounds.iter().map(|bounds| bounds.map(axis)).collect()
    }

    /// Returns axes for a table of slots, if every key can have one. Dictionary-encoded text has one of fixed length.
    pub fn narrow_axes(&self, margin: f64) -> Option<Vec<Axis>> {
        let coded = |key: usize| self.coded.contains(&key).then_some(Axis { base: 0, extent: MAX_CODED_VALUES as u64 });
        self.axes(margin).into_iter().enumerate().map(|(key, axis)| axis.or(coded(key))).collect()
    }

    /// Returns true if every key of the sample lies on the given axes.
    pub fn are_on(&self, axes: &[Axis]) -> bool {
        let holds = |axis: &Axis, value: i64| (value.wrapping_sub(axis.base) as u64) < axis.extent;
        axes.len() == self.bounds.len()
            && (self.bounds.iter().zip(axes).enumerate()).all(|(key, (bounds, axis))| {
                bounds
                    .map_or(self.coded.contains(&key), |(least, greatest)| holds(axis, least) && holds(axis, greatest))
            })
    }
}

#[cfg(test)]
mod tests {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    use std::sync::Arc;

    use arrow::array::Int64Array;

    use super::*;

    #[test]
    fn a_sample_gives_the_count_of_keys_and_their_skew() {
        for (count, hot_tenths) in [(10, 0), (5_000, 0), (1_000_000, 0), (1_000_000, 6)] {
            let random = |row: u64| BuildHasherDefault::<DefaultHasher>::default().hash_one(row);
            let key = |row: u64| if row % 10 < hot_tenths { 0 } else { (random(row) % count) as i64 };
            let column: ArrayRef = Arc::new(Int64Array::from_iter_values((0..20_000).map(key)));
            let keys = KeyStatistics::new(&Batch::new([(0, column)], 20_000), Simd::choose(None)).unwrap();
            assert!((0.6..1.6).contains(&(keys.distinct / count as f64)), "{} for {count}", keys.distinct);
            assert!((keys.top_share - (hot_tenths as f64 / 10.0).max(1.0 / count as f64)).abs() < 0.02);
            let axes: Vec<Axis> = keys.axes(0.01).into_iter().flatten().collect();
            assert!(keys.are_on(&axes) && axes[0].base <= 0 && axes[0].extent < count * 11 / 10);
        }
    }
}
