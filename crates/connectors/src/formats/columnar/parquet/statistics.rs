//! Estimates for the optimiser, from a Parquet file's footer.

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::Schema;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData};
use tailrace_expr::ScalarValue;
use tailrace_plan::source::{ColumnStatistics, Statistics};

use super::bounds::Bounds;
use super::has_small_dictionary;
use super::ranges::Ranges;
use crate::formats::columnar::TableColumns;
use crate::formats::survey::spread_over;
use crate::io::listing::File;

/// The most row groups of one file that are looked at.
const SAMPLE_GROUPS: usize = 64;

/// Returns the statistics of a table's columns in one file.
pub fn estimate(file: &File, metadata: &ParquetMetaData, schema: &Schema, table: &TableColumns) -> Statistics {
    let groups = Vec::from_iter(spread_over(metadata.num_row_groups(), SAMPLE_GROUPS));
    let rows = Vec::from_iter(groups.iter().map(|group| metadata.row_group(*group).num_rows().max(0) as usize));
    let mut parts = Vec::from_iter(rows.iter().map(|rows| Statistics { rows: *rows as u64, ..Statistics::default() }));
    for (column, field) in table.fields.iter().enumerate() {
        let ordered = table.ordered(metadata, schema, column);
        let bounds = match table.positions[column] {
            None => Some(Bounds::of_missing(rows.clone(), field.data_type())),
            Some(_) => ordered.as_ref().and_then(|ordered| ordered.of_row_groups(&groups)),
        };
        for (zone, part) in parts.iter_mut().enumerate() {
            let value =
                |bounds: &ArrayRef| ScalarValue::try_from_array(bounds, zone).ok().filter(|value| !value.is_null());
            let of_zone = |bounds: &Bounds| ColumnStatistics {
                min: value(&bounds.mins),
                max: value(&bounds.maxes),
                null_count: bounds.null_counts.is_valid(zone).then(|| bounds.null_counts.value(zone)),
                distinct_count: ordered
                    .as_ref()
                    .and_then(|ordered| distinct_count(file, metadata, groups[zone], ordered.leaf)),
                value_bytes: None,
            };
            let value_bytes = table.positions[column]
                .filter(|_| !field.data_type().is_primitive())
                .map(|root| value_bytes(metadata.row_group(groups[zone]), root));
            part.columns.push(ColumnStatistics { value_bytes, ..bounds.as_ref().map(of_zone).unwrap_or_default() });
        }
    }
    let rows = metadata.file_metadata().num_rows().max(0) as u64;
    Statistics { is_exact: true, ..Statistics::combine(&parts, rows, table.fields.len()) }
}

/// Returns the mean size of the values that a row group has in a top-level column. A dictionary hides how often each
/// value repeats, so unless the writer has recorded their size, they are taken to be as long as the greatest one.
fn value_bytes(group: &RowGroupMetaData, root: usize) -> u64 {
    let rows = group.num_rows().max(1);
    let bytes = |chunk: &ColumnChunkMetaData| {
        let greatest = chunk.statistics().and_then(|statistics| statistics.max_bytes_opt()).map_or(0, <[u8]>::len);
        let guess = || (chunk.uncompressed_size() / rows).max(greatest as i64);
        chunk.unencoded_byte_array_data_bytes().map_or_else(guess, |bytes| bytes / rows).max(0) as u64
    };
    let leaves = (0..group.num_columns()).filter(|leaf| group.schema_descr().get_column_root_idx(*leaf) == root);
    leaves.map(|leaf| bytes(group.column(leaf))).sum()
}

/// Returns the number of distinct values in a column chunk. Few writers record that, so for the first row group of a
/// local file the size of a small dictionary stands in.
fn distinct_count(file: &File, metadata: &ParquetMetaData, group: usize, leaf: usize) -> Option<u64> {
    let chunk = metadata.row_group(group).column(leaf);
    let recorded = chunk.statistics().and_then(|statistics| statistics.distinct_count_opt());
    if recorded.is_some() || group > 0 || file.is_remote() || !has_small_dictionary(chunk) {
        return recorded;
    }
    let dictionary = ParquetMetaDataReader::read_column_dictionary(&Ranges::of_footer(file), metadata, group, leaf);
    Some(dictionary.ok()??.len() as u64)
}
