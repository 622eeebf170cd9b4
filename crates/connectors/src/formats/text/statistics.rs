//! Estimates for the optimiser, from a few morsels of a text file.

use std::sync::Arc;

use arrow::array::Array;
use arrow::compute::concat;
use tailrace_common::types;
use tailrace_plan::source::{ColumnStatistics, ScanRequest, Statistics};

use super::TextTable;
use super::partition::{SampledMorsels, TextInput, TextPartition};
use crate::io::listing::File;

/// How many morsels of a file are decoded, and about how many rows each has.
const SAMPLE_MORSELS: u64 = 8;
const MORSEL_ROWS: usize = 128;

/// Returns the statistics of a table's columns in one file. The row count comes from the bytes per row in the sample.
pub fn estimate(table: &Arc<TextTable>, file: &File) -> Option<Statistics> {
    let readings = table.readings.get()?;
    let readable = Vec::from_iter((0..readings.len()).filter(|column| readings[*column].doubt.is_none()));
    let request = Arc::new(ScanRequest::new(readable, MORSEL_ROWS));
    let columns = table.columns(readings, &request).ok()?;
    let partition =
        TextPartition::new(TextInput::file(file, table, false), table.clone(), Some(columns), request.clone());
    let SampledMorsels { morsels, is_spread, is_whole } = partition.sample(SAMPLE_MORSELS).ok()?;

    let sampled_rows: usize = morsels.iter().map(|morsel| morsel.rows).sum();
    let sampled_bytes: u64 = morsels.iter().map(|morsel| morsel.progress_bytes).sum();
    let scale = if is_whole { 1.0 } else { file.size_bytes as f64 / sampled_bytes.max(1) as f64 };
    let rows = (sampled_rows as f64 * scale) as u64;
    let of_column = |position: usize| {
        let parts = morsels.iter().map(|morsel| types::decoded(&morsel.columns[position]).ok());
        let parts = parts.collect::<Option<Vec<_>>>()?;
        let sample = concat(&Vec::<&dyn Array>::from_iter(parts.iter().map(AsRef::as_ref))).ok()?;
        let found = ColumnStatistics::from_sample(&sample, rows);
        // The first rows of a sorted file would give bounds that are far too narrow.
        Some(if is_spread { found } else { ColumnStatistics { min: None, max: None, ..found } })
    };
    let mut columns = vec![ColumnStatistics::default(); readings.len()];
    for (position, column) in request.columns.iter().enumerate() {
        columns[*column] = of_column(position).unwrap_or_default();
    }
    Some(Statistics { rows, is_exact: is_whole, columns })
}
