//! Reads the statistics of a Parquet column, for its row groups or for its pages, in the type of a table's column.

use arrow::array::{Array, ArrayRef, BooleanArray, UInt64Array, new_null_array};
use arrow::compute::nullif;
use arrow::datatypes::{DataType, Field, Schema};
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::basic::{ColumnOrder, SortOrder, Type as Physical};
use parquet::file::metadata::ParquetMetaData;
use tailrace_common::text::Spelling;
use tailrace_common::types;

use crate::formats::columnar::convert::{Conversion, Packed};
use crate::formats::infer::Hints;

/// What is known of a column's values in each of some consecutive *zones*, which are row groups or pages. A NULL in any
/// of the arrays means that nothing is known.
pub struct Bounds {
    /// The number of rows in each zone.
    pub rows: Vec<usize>,
    /// No value is less than this. It need not be one of the values, since writers shorten long text.
    pub mins: ArrayRef,
    /// No value is greater than this, except for NaN.
    pub maxes: ArrayRef,
    pub null_counts: UInt64Array,
    pub nan_counts: UInt64Array,
    /// True if converting the column to the table's type may turn values into NULL, which `null_counts` leaves out.
    pub may_gain_nulls: bool,
}

impl Bounds {
    /// Returns the bounds of a column that a file lacks, and which is therefore NULL in all its rows.
    pub fn of_missing(rows: Vec<usize>, ty: &DataType) -> Bounds {
        Bounds {
            mins: new_null_array(ty, rows.len()),
            maxes: new_null_array(ty, rows.len()),
            null_counts: UInt64Array::from_iter_values(rows.iter().map(|rows| *rows as u64)),
            nan_counts: UInt64Array::new_null(rows.len()),
            may_gain_nulls: false,
            rows,
        }
    }
}

/// A top-level column of a file, whose values keep their order when they are converted to a table's type.
pub struct OrderedColumn<'a> {
    metadata: &'a ParquetMetaData,
    converter: StatisticsConverter<'a>,
    /// The position of the column among the leaves of the file's schema.
    pub leaf: usize,
    stored: Field,
    ty: &'a DataType,
    hints: &'a Hints,
}

/// Returns true if a column that is stored as `from` has the same order when it is read as `to`.
fn keeps_order(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    match (from, to) {
        (Utf8 | LargeUtf8 | Utf8View, Utf8) | (Binary | LargeBinary | BinaryView | FixedSizeBinary(_), Binary) => true,
        (Boolean, Boolean) | (Date32 | Date64, Date32) => true,
        (Timestamp(_, from), Timestamp(_, to)) => from.is_some() == to.is_some(),
        (Decimal256(..), _) => false,
        _ if from.is_floating() => to.is_floating(),
        _ => from.is_numeric() && to.is_numeric(),
    }
}

impl<'a> OrderedColumn<'a> {
    /// Takes the column at `position` in `schema`, which is read as `ty`. Returns `None` if its statistics are of no
    /// use.
    pub fn new(
        metadata: &'a ParquetMetaData,
        schema: &'a Schema,
        position: usize,
        ty: &'a DataType,
        hints: &'a Hints,
    ) -> Option<OrderedColumn<'a>> {
        let field = schema.field(position);
        let stored = match field.data_type() {
            DataType::Dictionary(_, values) => field.clone().with_data_type((**values).clone()),
            _ => field.clone(),
        };
        if Packed::of(field).is_some() || !keeps_order(stored.data_type(), ty) {
            return None;
        }
        let leaves = metadata.file_metadata().schema_descr();
        let leaf = (position..leaves.num_columns()).find(|leaf| leaves.get_column_root_idx(*leaf) == position)?;
        let converter = StatisticsConverter::from_column_index(leaf, field, leaves).ok()?;
        let converter = converter.with_missing_null_counts_as_zero(false);
        Some(OrderedColumn { metadata, converter, leaf, stored, ty, hints })
    }

    /// Returns true if the writer of a row group compared the column's values as we do.
    fn is_trusted(&self, group: usize) -> bool {
        let file = self.metadata.file_metadata();
        let chunk = self.metadata.row_group(group).column(self.leaf);
        let is_bytes = matches!(chunk.column_type(), Physical::BYTE_ARRAY | Physical::FIXED_LEN_BYTE_ARRAY);
        let is_signed = chunk.column_descr().sort_order() == SortOrder::SIGNED;
        let is_deprecated = chunk.statistics().is_some_and(|statistics| statistics.is_min_max_deprecated());
        match file.column_order(self.leaf) {
            ColumnOrder::UNKNOWN => false,
            // Signed numbers have always been compared rightly. The deprecated bounds compare everything else as signed
            // too.
            _ if is_signed && !is_bytes => true,
            _ if is_deprecated => false,
            // Of the writers that declare no order, some compared unsigned numbers and long decimals wrongly.
            ColumnOrder::UNDEFINED => is_bytes && !is_signed,
            // So did Arrow C++ with long decimals, before it began to call itself parquet-cpp-arrow.
            _ => !(is_signed && file.created_by().is_some_and(|writer| writer.starts_with("parquet-cpp version"))),
        }
    }

    /// Converts bounds as the column's values are converted. A bound that does not fit the table's type becomes
    /// unknown.
    fn converted(&self, bounds: &ArrayRef) -> Option<ArrayRef> {
        Conversion::new(&Spelling::default(), self.hints, false).convert(bounds, &self.stored, self.ty).ok()
    }

    fn may_gain_nulls(&self) -> bool {
        types::canonical(self.stored.data_type(), self.hints.zone) != *self.ty
    }

    /// Returns the bounds of the given row groups.
    pub fn of_row_groups(&self, groups: &[usize]) -> Option<Bounds> {
        let metadata = || groups.iter().map(|group| self.metadata.row_group(*group));
        let is_untrusted = BooleanArray::from(Vec::from_iter(groups.iter().map(|group| !self.is_trusted(*group))));
        let trusted = |bounds: ArrayRef| self.converted(&nullif(&bounds, &is_untrusted).ok()?);
        Some(Bounds {
            rows: metadata().map(|group| group.num_rows().max(0) as usize).collect(),
            mins: trusted(self.converter.row_group_mins(metadata()).ok()?)?,
            maxes: trusted(self.converter.row_group_maxes(metadata()).ok()?)?,
            null_counts: self.converter.row_group_null_counts(metadata()).ok()?,
            nan_counts: self.converter.row_group_nan_counts(metadata()).ok()?,
            may_gain_nulls: self.may_gain_nulls(),
        })
    }

    /// Returns the bounds of a row group's pages, if the metadata has a page index for them that fits the row group.
    pub fn of_pages(&self, group: usize) -> Option<Bounds> {
        let index = self.metadata.page_index().filter(|_| self.is_trusted(group))?.as_ref();
        let pages = index.offset_index(group, self.leaf)?.page_locations();
        let mut starts = Vec::from_iter(pages.iter().map(|page| page.first_row_index));
        starts.push(self.metadata.row_group(group).num_rows());
        if starts[0] != 0 || !starts.is_sorted() {
            return None;
        }
        let groups = [group];
        let bounds = Bounds {
            rows: starts.windows(2).map(|pair| (pair[1] - pair[0]) as usize).collect(),
            mins: self.converted(&self.converter.data_page_mins(index, &groups).ok()?)?,
            maxes: self.converted(&self.converter.data_page_maxes(index, &groups).ok()?)?,
            null_counts: self.converter.data_page_null_counts(index, &groups).ok()?,
            nan_counts: self.converter.data_page_nan_counts(index, &groups).ok()?,
            may_gain_nulls: self.may_gain_nulls(),
        };
        let lengths = [bounds.mins.len(), bounds.maxes.len(), bounds.null_counts.len(), bounds.nan_counts.len()];
        (lengths == [pages.len(); 4]).then_some(bounds)
    }
}
