//! What a source knows of its rows before they are read.

use std::cmp::Ordering;
use std::collections::HashMap;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use tailrace_common::types;
use tailrace_expr::{Expr, ScalarValue};

/// Estimates for the optimiser. They may come from a sample, or from files that have changed since, so no result may
/// depend on them.
#[derive(Clone, Debug, Default)]
pub struct Statistics {
    /// The number of rows.
    pub rows: u64,
    /// True if `rows` was counted, and not extrapolated from a sample.
    pub is_exact: bool,
    /// One entry for each column of the source.
    pub columns: Vec<ColumnStatistics>,
}

impl Statistics {
    /// Extrapolates to a source of `rows` rows and `width` columns from some of its parts, such as files or row groups.
    pub fn combine(parts: &[Statistics], rows: u64, width: usize) -> Statistics {
        let column = |column: usize| {
            let parts = Vec::from_iter(parts.iter().filter_map(|part| Some((part.rows, part.columns.get(column)?))));
            ColumnStatistics::combine(&parts, rows)
        };
        Statistics { rows, is_exact: false, columns: (0..width).map(column).collect() }
    }
}

/// Estimates for one column. A value that is not known is `None`.
#[derive(Clone, Debug, Default)]
pub struct ColumnStatistics {
    /// The least value, in the column's type.
    pub min: Option<ScalarValue>,
    /// The greatest value, in the column's type.
    pub max: Option<ScalarValue>,
    /// The number of NULLs.
    pub null_count: Option<u64>,
    /// The number of distinct values other than NULL.
    pub distinct_count: Option<u64>,
    /// The mean number of bytes that a value takes in memory.
    pub value_bytes: Option<u64>,
}

impl ColumnStatistics {
    /// Extrapolates from a sample of a column that has `rows` rows in all. The sample may consist of runs of adjacent
    /// rows.
    pub fn from_sample(sample: &ArrayRef, rows: u64) -> ColumnStatistics {
        let scale = rows as f64 / sample.len().max(1) as f64;
        let null_count = Some((sample.logical_null_count() as f64 * scale).round() as u64);
        let bytes = types::decoded(sample).ok().and_then(|values| values.to_data().get_slice_memory_size().ok());
        let value_bytes = bytes.map(|bytes| (bytes / sample.len().max(1)) as u64);
        ColumnStatistics { null_count, value_bytes, ..ColumnStatistics::of_values(sample, scale).unwrap_or_default() }
    }

    /// Extrapolates to `rows` rows from some parts, each of which comes with its number of rows.
    fn combine(parts: &[(u64, &ColumnStatistics)], rows: u64) -> ColumnStatistics {
        /// A part in which the values repeat this often is taken to have all the values that there are.
        const SATURATED_ROWS_PER_VALUE: u64 = 10;
        let scaled = |count: fn(&ColumnStatistics) -> Option<u64>| {
            let known = parts.iter().filter_map(|(rows, part)| Some((*rows as f64, count(part)? as f64)));
            let (known_rows, count) = known.reduce(|sum, part| (sum.0 + part.0, sum.1 + part.1))?;
            Some((count * rows as f64 / known_rows.max(1.0)).round() as u64)
        };
        let order = |a: &&ScalarValue, b: &&ScalarValue| a.partial_cmp(b).unwrap_or(Ordering::Equal);
        let min = parts.iter().filter_map(|(_, part)| part.min.as_ref()).min_by(order).cloned();
        let max = parts.iter().filter_map(|(_, part)| part.max.as_ref()).max_by(order).cloned();
        let distinct_count = match parts.iter().filter_map(|(rows, part)| Some((part.distinct_count?, *rows))).max() {
            Some((most, rows)) if most <= rows / SATURATED_ROWS_PER_VALUE => Some(most),
            _ => scaled(|part| part.distinct_count),
        };
        let possible = min.as_ref().zip(max.as_ref()).and_then(|(min, max)| values_between(min, max));
        let distinct_count = distinct_count.map(|count| count.min(possible.unwrap_or(u64::MAX)));
        let value_bytes = parts.iter().filter_map(|(_, part)| part.value_bytes).max();
        ColumnStatistics { min, max, null_count: scaled(|part| part.null_count), distinct_count, value_bytes }
    }

    /// Finds the bounds and the distinct count, given that each sampled row stands for `scale` rows.
    fn of_values(sample: &ArrayRef, scale: f64) -> Option<ColumnStatistics> {
        let sample = types::decoded(sample).ok().filter(|sample| types::is_scalar(sample.data_type()))?;
        let converter = RowConverter::new(vec![SortField::new(sample.data_type().clone())]).ok()?;
        let keys = converter.convert_columns(std::slice::from_ref(&sample)).ok()?;
        // Equal neighbours count once. Otherwise a sorted key, with a few rows for each value, would seem to have few
        // values.
        let mut runs = Vec::from_iter((0..sample.len()).filter(|row| sample.is_valid(*row)));
        runs.dedup_by_key(|row| keys.row(*row));
        let mut frequencies = HashMap::new();
        for row in &runs {
            *frequencies.entry(keys.row(*row)).or_insert(0) += 1;
        }
        let value = |row: Option<&usize>| ScalarValue::try_from_array(&sample, *row?).ok();
        let min = value(runs.iter().min_by_key(|row| keys.row(**row)))?;
        let max = value(runs.iter().max_by_key(|row| keys.row(**row)))?;

        // This is the estimator Duj1 of Haas and Stokes: the more values were seen only once, the more were not seen.
        let sampled = runs.len() as f64;
        let singletons = frequencies.values().filter(|count| **count == 1).count() as f64;
        let estimate = sampled * frequencies.len() as f64 / (sampled - singletons + singletons / scale.max(1.0));
        let distinct_count = (estimate.round() as u64).min(values_between(&min, &max).unwrap_or(u64::MAX));
        Some(ColumnStatistics {
            min: Some(min),
            max: Some(max),
            null_count: None,
            value_bytes: None,
            distinct_count: Some(distinct_count),
        })
    }
}

/// Returns how many integers or dates there are from `min` to `max`.
fn values_between(min: &ScalarValue, max: &ScalarValue) -> Option<u64> {
    let is_discrete = min.data_type().is_integer() || min.data_type() == DataType::Date32;
    let integer = |value: &ScalarValue| Expr::literal(value.clone()).as_integer().filter(|_| is_discrete);
    integer(max)?.abs_diff(integer(min)?).checked_add(1)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::Int64Array;

    use super::*;

    fn estimate(values: impl Iterator<Item = Option<i64>>) -> ColumnStatistics {
        ColumnStatistics::from_sample(&(Arc::new(Int64Array::from_iter(values)) as ArrayRef), 1_000_000)
    }

    #[test]
    fn distinct_counts_are_extrapolated() {
        assert_eq!(estimate((0..1000).map(|row| Some(row * 1_000_000))).distinct_count, Some(1_000_000));
        assert_eq!(estimate((0..1000).map(|row| Some(row / 4 * 1_000_000))).distinct_count, Some(250_000));
        let few = estimate((0..1000).map(|row| (row % 10 > 0).then_some(row % 10 * 7)));
        assert_eq!((few.distinct_count, few.null_count), (Some(9), Some(100_000)));
        assert_eq!((few.min, few.max), (Some(7i64.into()), Some(63i64.into())));
    }
}
