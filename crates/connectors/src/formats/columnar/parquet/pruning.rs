//! Finds the rows of a Parquet file that may pass a predicate: first by the statistics of its row groups, and then by
//! the page index of the row groups that are left.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, make_comparator};
use arrow::compute::{SortOptions, cast, sort};
use arrow::datatypes::{DataType, Float64Type, Schema};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{RowSelection, RowSelector};
use parquet::file::metadata::{ColumnChunkMask, PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::ChunkReader;
use tailrace_expr::{Op, ScalarValue};
use tailrace_plan::source::Predicate;

use super::bounds::{Bounds, OrderedColumn};
use crate::formats::columnar::TableColumns;

/// A row group with fewer rows is decoded about as fast as its page index is read.
const LEAST_INDEXED_ROWS: usize = 2048;
/// A row group is read in about this many ranges at most, since each range decodes the dictionaries again.
const MOST_RANGES: usize = 16;

/// The rows of a file that have to be read.
pub struct Pruned {
    /// For each row group, the ranges of its rows.
    pub ranges: Vec<Vec<Range<usize>>>,
    /// The file's metadata with the page index, if that was read. It lets a decoder go straight to a page.
    pub indexed: Option<Arc<ParquetMetaData>>,
}

/// Returns the rows that may pass a predicate. `mask` has the columns that will be decoded.
pub fn prune(
    file: &impl ChunkReader,
    metadata: &ParquetMetaData,
    schema: &Schema,
    mask: &ProjectionMask,
    predicate: &Predicate,
    table: &TableColumns,
) -> Pruned {
    let rows = Vec::from_iter(metadata.row_groups().iter().map(|group| group.num_rows().max(0) as usize));
    let groups = Vec::from_iter(0..rows.len());
    let mut columns = predicate.columns();
    columns.sort_unstable();
    columns.dedup();

    let mut bounds = HashMap::new();
    let mut leaves = vec![];
    for column in &columns {
        if table.positions[*column].is_none() {
            bounds.insert(*column, Bounds::of_missing(rows.clone(), table.fields[*column].data_type()));
        } else if let Some(ordered) = table.ordered(metadata, schema, *column) {
            leaves.push(ordered.leaf);
            bounds.extend(ordered.of_row_groups(&groups).map(|found| (*column, found)));
        }
    }
    // A selection of whole row groups takes one position for each of them.
    let of_group =
        |bounds: &Bounds, passes: Vec<bool>| selection(passes.into_iter().zip(bounds.rows.iter().map(|_| 1)));
    let mut ranges = vec![vec![]; rows.len()];
    for group in selected(&select(predicate, &bounds, rows.len(), &of_group)).flatten() {
        ranges[group].push(0..rows[group]);
    }

    let has_index = |group: &usize| {
        let is_indexed = |leaf: &usize| metadata.row_group(*group).column(*leaf).column_index_offset().is_some();
        !ranges[*group].is_empty() && rows[*group] >= LEAST_INDEXED_ROWS && leaves.iter().any(is_indexed)
    };
    let groups = Vec::from_iter(groups.into_iter().filter(has_index));
    let Some(indexed) = with_page_index(file, metadata, &groups, &leaves, mask) else {
        return Pruned { ranges, indexed: None };
    };
    let ordered = |column: &usize| Some((*column, table.ordered(&indexed, schema, *column)?));
    let ordered = Vec::from_iter(columns.iter().filter_map(ordered));
    let of_page = |bounds: &Bounds, passes: Vec<bool>| selection(passes.into_iter().zip(bounds.rows.iter().copied()));
    for group in groups {
        let bounds = ordered.iter().filter_map(|(column, ordered)| Some((*column, ordered.of_pages(group)?))).collect();
        let pages = select(predicate, &bounds, rows[group], &of_page);
        ranges[group] = coalesce(selected(&pages), rows[group] / MOST_RANGES);
    }
    Pruned { ranges, indexed: Some(indexed.into()) }
}

impl TableColumns<'_> {
    /// Returns a column of the table as a file has it, if the file's statistics say something about it.
    pub(super) fn ordered<'a>(
        &'a self,
        metadata: &'a ParquetMetaData,
        schema: &'a Schema,
        column: usize,
    ) -> Option<OrderedColumn<'a>> {
        OrderedColumn::new(metadata, schema, self.positions[column]?, self.fields[column].data_type(), self.hints)
    }
}

/// Reads the bounds of the pages of some leaves, and the locations of the pages that are decoded. A file whose index
/// cannot be read is read without it.
fn with_page_index(
    file: &impl ChunkReader,
    metadata: &ParquetMetaData,
    groups: &[usize],
    leaves: &[usize],
    mask: &ProjectionMask,
) -> Option<ParquetMetaData> {
    if groups.is_empty() {
        return None;
    }
    let decoded = (0..metadata.file_metadata().schema_descr().num_columns()).filter(|leaf| mask.leaf_included(*leaf));
    let mut reader = ParquetMetaDataReader::new_with_metadata(metadata.clone())
        .with_page_index_policy(PageIndexPolicy::Optional)
        .with_column_index_mask(ColumnChunkMask::row_groups_and_columns(groups.to_vec(), leaves.to_vec()))
        .with_offset_index_mask(ColumnChunkMask::row_groups_and_columns(groups.to_vec(), decoded));
    reader.read_page_indexes(file).ok()?;
    reader.finish().ok()
}

/// Builds a selection from runs, each of which says whether it is selected and how long it is.
fn selection(runs: impl Iterator<Item = (bool, usize)>) -> RowSelection {
    runs.map(|(is_selected, row_count)| RowSelector { row_count, skip: !is_selected }).collect()
}

/// Returns the ranges that a selection takes.
fn selected(selection: &RowSelection) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    selection.iter().filter_map(move |run| {
        end += run.row_count;
        (!run.skip).then(|| end - run.row_count..end)
    })
}

/// Joins the ranges that are less than `least_gap` apart.
fn coalesce(ranges: impl Iterator<Item = Range<usize>>, least_gap: usize) -> Vec<Range<usize>> {
    let mut joined = Vec::<Range<usize>>::new();
    for range in ranges {
        match joined.last_mut() {
            Some(last) if range.start - last.end < least_gap => last.end = range.end,
            _ => joined.push(range),
        }
    }
    joined
}

/// Selects, of `length` positions, those that may pass a predicate. `of_zones` selects the positions of a column's
/// zones.
fn select(
    predicate: &Predicate,
    bounds: &HashMap<usize, Bounds>,
    length: usize,
    of_zones: &dyn Fn(&Bounds, Vec<bool>) -> RowSelection,
) -> RowSelection {
    let uniform = |is_selected: bool| selection([(is_selected, length)].into_iter());
    let part = |part| select(part, bounds, length, of_zones);
    match predicate {
        Predicate::And(parts) => parts.iter().map(part).fold(uniform(true), |all, part| all.intersection(&part)),
        Predicate::Or(parts) => parts.iter().map(part).fold(uniform(false), |any, part| any.union(&part)),
        test => match bounds.get(&test.columns()[0]) {
            Some(bounds) => of_zones(bounds, passing_zones(test, bounds)),
            None => uniform(true),
        },
    }
}

/// Returns for each zone whether one of its rows may pass a predicate on a single column.
fn passing_zones(test: &Predicate, bounds: &Bounds) -> Vec<bool> {
    let nulls = bounds.null_counts.iter().zip(&bounds.rows);
    let in_range = match test {
        Predicate::IsNull(_) => return nulls.map(|(nulls, _)| nulls != Some(0) || bounds.may_gain_nulls).collect(),
        Predicate::Compare(_, op, value) => compare(bounds, *op, value),
        Predicate::In(_, values) => overlap(bounds, values),
        Predicate::StartsWith(_, prefix) => start_with(bounds, prefix),
        _ => None,
    };
    let in_range = in_range.unwrap_or_else(|| vec![true; bounds.rows.len()]);
    nulls.zip(in_range).map(|((nulls, rows), in_range)| in_range && nulls != Some(*rows as u64)).collect()
}

/// Casts values to the type in which they are compared with constants of the type `ty`. Those that have no place in its
/// order become NULL.
fn comparable(values: &ArrayRef, ty: &DataType) -> Option<ArrayRef> {
    match (values.data_type(), ty) {
        (_, DataType::Float32 | DataType::Float64) => {
            let numbers = cast(values, &DataType::Float64).ok()?;
            // Adding zero turns -0.0 into 0.0, which Arrow would tell apart.
            let plain = |number: f64| (!number.is_nan()).then_some(number + 0.0);
            Some(Arc::new(numbers.as_primitive::<Float64Type>().unary_opt::<_, Float64Type>(plain)))
        }
        (_, DataType::Timestamp(unit, _)) => cast(values, &DataType::Timestamp(*unit, None)).ok(),
        _ => cast(values, ty).ok(),
    }
}

/// Returns a function that compares a zone's bound with one of the constants, if the bound is known.
fn comparator(bounds: &ArrayRef, constants: &ArrayRef) -> Option<impl Fn(usize, usize) -> Option<Ordering> + use<>> {
    let bounds = comparable(bounds, constants.data_type())?;
    let compare = make_comparator(&bounds, constants, SortOptions::default()).ok()?;
    Some(move |zone, constant| bounds.is_valid(zone).then(|| compare(zone, constant)))
}

/// Returns constants in ascending order, unless one of them is NaN.
fn sorted(values: &[ScalarValue]) -> Option<ArrayRef> {
    let values = ScalarValue::iter_to_array(values.iter().cloned()).ok()?;
    sort(&comparable(&values, values.data_type()).filter(|values| values.null_count() == 0)?, None).ok()
}

fn compare(bounds: &Bounds, op: Op, value: &ScalarValue) -> Option<Vec<bool>> {
    use Ordering::*;
    let constant = sorted(std::slice::from_ref(value))?;
    let min = comparator(&bounds.mins, &constant)?;
    let max = comparator(&bounds.maxes, &constant)?;
    // NaN is the greatest number, and is left out of the bounds.
    let nan_passes =
        bounds.mins.data_type().is_floating() && matches!(op, Op::Greater | Op::GreaterOrEqual | Op::NotEqual);
    let passes = |(zone, nan_count): (usize, Option<u64>)| match (op, min(zone, 0), max(zone, 0)) {
        _ if nan_passes && nan_count != Some(0) => true,
        (Op::Equal | Op::LessOrEqual, Some(Greater), _) | (Op::Less, Some(Greater | Equal), _) => false,
        (Op::Equal | Op::GreaterOrEqual, _, Some(Less)) | (Op::Greater, _, Some(Less | Equal)) => false,
        other => other != (Op::NotEqual, Some(Equal), Some(Equal)),
    };
    Some(bounds.nan_counts.iter().enumerate().map(passes).collect())
}

/// Returns for each zone whether one of some constants lies within its bounds.
fn overlap(bounds: &Bounds, values: &[ScalarValue]) -> Option<Vec<bool>> {
    let constants = sorted(values)?;
    let min = comparator(&bounds.mins, &constants)?;
    let max = comparator(&bounds.maxes, &constants)?;
    let positions = Vec::from_iter(0..constants.len());
    let passes = |zone: usize| {
        let first = positions.partition_point(|constant| min(zone, *constant) == Some(Ordering::Greater));
        first < positions.len() && max(zone, first) != Some(Ordering::Less)
    };
    Some((0..bounds.rows.len()).map(passes).collect())
}

/// Returns for each zone whether some text within its bounds starts with a prefix.
fn start_with(bounds: &Bounds, prefix: &str) -> Option<Vec<bool>> {
    let passes = |(min, max): (Option<&str>, Option<&str>)| {
        min.is_none_or(|min| min <= prefix || min.starts_with(prefix)) && max.is_none_or(|max| max >= prefix)
    };
    Some(bounds.mins.as_string_opt::<i32>()?.iter().zip(bounds.maxes.as_string_opt::<i32>()?).map(passes).collect())
}
