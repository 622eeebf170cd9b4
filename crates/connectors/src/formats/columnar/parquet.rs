//! Parquet: each piece is part of a row group, which a worker reads and decodes by itself.

use std::cmp::Ordering::{self, *};
use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, Field, Int64Type, Schema};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::basic::{ConvertedType, LogicalType, Type as Physical};
use parquet::file::statistics::Statistics;
use parquet::schema::types::Type;
use tailrace_common::{Error, Result, types};
use tailrace_expr::Op;
use tailrace_plan::source::ColumnPredicate;

use super::convert::{Packed, marked};
use super::leaves::{change_arrow_leaves, change_parquet_leaves, leaf_like};
use super::ranges::Ranges;
use super::{PIECE_BYTES, Piece, Reader, footer};
use crate::io::listing::File;

/// The most rows in a piece, so that a huge row group is shared out and never whole in memory.
const PIECE_ROWS: usize = 1 << 18;
/// A dictionary page past this size has many values, or overflowed into plain pages.
const MOST_DICTIONARY_BYTES: i64 = 64 << 10;

struct Parquet {
    file: File,
    metadata: ArrowReaderMetadata,
    /// The schema of its batches, with each [`Packed`] leaf marked.
    schema: Schema,
    group: usize,
    row: usize,
    /// The row groups whose statistics show that no row is wanted.
    skipped: HashSet<usize>,
    /// Once it has been asked for rows, the chunks that are wanted of this row group and those after it.
    ranges: Option<Ranges>,
}

fn failure(file: &File, cause: impl std::fmt::Display) -> Error {
    Error::io(format!("read {} as Parquet", file.name()), cause)
}

pub(super) fn open(file: &File) -> Result<Box<dyn Reader>> {
    let metadata = footer::read(&Ranges::of_footer(file));
    let metadata =
        metadata.and_then(|metadata| ArrowReaderMetadata::try_new(metadata.into(), ArrowReaderOptions::new()));
    let metadata = metadata.map_err(|error| failure(file, error))?;
    let mut usual_types = vec![];
    for field in metadata.schema().fields() {
        change_arrow_leaves(field, &mut |leaf| {
            usual_types.push(leaf.data_type().clone());
            leaf
        });
    }
    let (metadata, packed) = readable(metadata).map_err(|error| failure(file, error))?;
    let options = ArrowReaderOptions::new().with_schema(Arc::new(with_dictionaries(&metadata)));
    let metadata = ArrowReaderMetadata::try_new(metadata.metadata().clone(), options).unwrap_or(metadata);
    let mut leaves = packed.into_iter().zip(usual_types);
    let mark =
        &mut |leaf: Field| leaves.next().into_iter().fold(leaf, |leaf, (packed, usual)| marked(leaf, packed, &usual));
    let schema =
        Schema::new(Vec::from_iter(metadata.schema().fields().iter().map(|field| change_arrow_leaves(field, mark))));
    Ok(Box::new(Parquet {
        file: file.clone(),
        metadata,
        schema,
        group: 0,
        row: 0,
        skipped: HashSet::new(),
        ranges: None,
    }))
}

/// Has INT96 and INTERVAL read as the bytes that they are stored as, and ENUM as text. Also returns what each
/// leaf's bytes are.
fn readable(metadata: ArrowReaderMetadata) -> parquet::errors::Result<(ArrowReaderMetadata, Vec<Option<Packed>>)> {
    let (mut packed, mut is_changed) = (vec![], false);
    let schema = change_parquet_leaves(metadata.parquet_schema(), &mut |leaf: &Type| {
        let info = leaf.get_basic_info();
        let kind = match (leaf.get_physical_type(), info.converted_type(), info.logical_type_ref()) {
            (Physical::INT96, ..) => Some(Packed::Int96),
            (_, ConvertedType::INTERVAL, _) => Some(Packed::Interval),
            (.., Some(LogicalType::Uuid)) => Some(Packed::Uuid),
            _ => None,
        };
        let changed = match *packed.push_mut(kind) {
            None if info.converted_type() == ConvertedType::ENUM => {
                leaf_like(leaf, Physical::BYTE_ARRAY).with_converted_type(ConvertedType::UTF8)
            }
            None | Some(Packed::Uuid) => return None,
            Some(_) => leaf_like(leaf, Physical::FIXED_LEN_BYTE_ARRAY).with_length(12),
        };
        is_changed = true;
        Some(changed.build())
    })?;
    if !is_changed {
        return Ok((metadata, packed));
    }
    let metadata = footer::with_schema(metadata.metadata(), schema.into());
    Ok((ArrowReaderMetadata::try_new(metadata.into(), ArrowReaderOptions::new())?, packed))
}

/// The file's schema, with text that has few values left as codes.
fn with_dictionaries(metadata: &ArrowReaderMetadata) -> Schema {
    let chunks = metadata.metadata().row_groups().first().map(|group| group.columns()).unwrap_or_default();
    let small = |chunk: &&parquet::file::metadata::ColumnChunkMetaData| {
        chunk
            .dictionary_page_offset()
            .is_some_and(|offset| chunk.data_page_offset().saturating_sub(offset) < MOST_DICTIONARY_BYTES)
    };
    let coded: HashSet<String> = chunks.iter().filter(small).map(|chunk| chunk.column_path().string()).collect();
    let field = |field: &Arc<Field>| match field.data_type() {
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => field
            .as_ref()
            .clone()
            .with_data_type(if coded.contains(field.name()) { types::coded_text() } else { DataType::Utf8 }),
        _ => field.as_ref().clone(),
    };
    Schema::new(metadata.schema().fields().iter().map(field).collect::<Vec<_>>())
}

/// How each of some values compares with a test's constant. Floats are left out, since statistics leave NaN out.
fn compare(values: &ArrayRef, ty: &DataType, test: &ColumnPredicate) -> Option<Vec<Option<Ordering>>> {
    let values = types::recast(values, ty).ok().filter(|_| !ty.is_floating())?;
    if let Some(texts) = values.as_string_opt::<i32>() {
        let constant = test.value.as_text()?;
        return Some(texts.iter().map(|own| Some(own?.cmp(constant))).collect());
    }
    let (numbers, constant) = (types::recast(&values, &DataType::Int64).ok()?, test.value.as_integer()?);
    Some(numbers.as_primitive::<Int64Type>().iter().map(|own| Some(own?.cmp(&constant))).collect())
}

impl Parquet {
    /// The most rows of the current row group that one piece of some columns has.
    fn piece_rows(&self, mask: &ProjectionMask) -> usize {
        let group = self.metadata.metadata().row_group(self.group);
        let chunks = group.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf));
        let bytes = chunks.map(|(_, chunk)| {
            chunk.uncompressed_size().max(chunk.unencoded_byte_array_data_bytes().unwrap_or(0)) as f64
        });
        ((PIECE_BYTES as f64 * group.num_rows() as f64 / bytes.sum::<f64>().max(1.0)) as usize).clamp(1, PIECE_ROWS)
    }

    /// Where the chunks of some columns of a row group are in the file.
    fn chunks(&self, group: usize, mask: &ProjectionMask) -> impl Iterator<Item = Range<u64>> {
        let chunks = self.metadata.metadata().row_group(group).columns().iter().enumerate();
        chunks.filter(|(leaf, _)| mask.leaf_included(*leaf)).map(|(_, chunk)| {
            let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()).max(0) as u64;
            start..start + chunk.compressed_size().max(0) as u64
        })
    }

    /// What the current row group is read from. What was fetched only for earlier ones is let go.
    fn group_ranges(&mut self, mask: &ProjectionMask) -> Ranges {
        let ranges = self.ranges.take().unwrap_or_else(|| {
            let wanted = (0..self.metadata.metadata().num_row_groups()).filter(|group| !self.skipped.contains(group));
            Ranges::new(&self.file, wanted.flat_map(|group| self.chunks(group, mask)))
        });
        let extent =
            self.chunks(self.group, mask).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0);
        self.ranges.insert(ranges.within(extent.start..u64::MAX)).within(extent)
    }

    /// The row groups in which no row passes a test.
    fn failing(&self, column: usize, ty: &DataType, test: &ColumnPredicate) -> Option<Vec<usize>> {
        let (schema, groups) = (self.metadata.schema(), self.metadata.metadata().row_groups());
        let statistics =
            StatisticsConverter::try_new(schema.field(column).name(), schema, self.metadata.parquet_schema()).ok()?;
        let least = compare(&statistics.row_group_mins(groups).ok()?, ty, test)?;
        let (greatest, leaf) =
            (compare(&statistics.row_group_maxes(groups).ok()?, ty, test)?, statistics.parquet_column_index()?);
        // Old writers ordered some types wrongly.
        let is_sound = |group: &usize| {
            groups[*group]
                .column(leaf)
                .statistics()
                .is_some_and(|own| !own.is_min_max_deprecated() && !matches!(own, Statistics::Int96(_)))
        };
        let fails = |group: &usize| match (test.op, least[*group], greatest[*group]) {
            (Op::Equal | Op::LessOrEqual, Some(Greater), _) | (Op::Less, Some(Greater | Equal), _) => true,
            (Op::Equal | Op::GreaterOrEqual, _, Some(Less)) | (Op::Greater, _, Some(Less | Equal)) => true,
            other => other == (Op::NotEqual, Some(Equal), Some(Equal)),
        };
        Some((0..groups.len()).filter(is_sound).filter(fails).collect())
    }
}

impl Reader for Parquet {
    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn rows(&self) -> Option<u64> {
        self.metadata.metadata().file_metadata().num_rows().try_into().ok()
    }

    fn narrow(&mut self, column: usize, ty: &DataType, test: &ColumnPredicate) {
        self.skipped.extend(self.failing(column, ty, test).unwrap_or_default());
    }

    fn next(&mut self, columns: &[usize]) -> Result<Option<Piece>> {
        let group_rows = loop {
            match self.metadata.metadata().row_groups().get(self.group).map(|group| group.num_rows().max(0) as usize) {
                None => return Ok(None),
                Some(rows) if self.row < rows => break rows,
                Some(_) => (self.group, self.row) = (self.group + 1, 0),
            }
        };
        let (file, metadata) = (self.file.clone(), self.metadata.clone());
        let mask = ProjectionMask::roots(metadata.parquet_schema(), columns.iter().copied());
        let (group, offset, rows) = (self.group, self.row, self.piece_rows(&mask).min(group_rows - self.row));
        let ranges = self.group_ranges(&mask);
        self.row += rows;
        let decode = move || {
            let mut builder = ParquetRecordBatchReaderBuilder::new_with_metadata(ranges, metadata);
            if rows < group_rows {
                builder = builder.with_offset(offset).with_limit(rows);
            }
            let reader = builder.with_row_groups(vec![group]).with_projection(mask).with_batch_size(rows).build();
            let batch = reader
                .map_err(|error| failure(&file, error))?
                .next()
                .transpose()
                .map_err(|error| failure(&file, error))?;
            batch.filter(|batch| batch.num_rows() == rows).ok_or_else(|| failure(&file, "a row group lacks rows"))
        };
        Ok(Some(Piece { rows, decode: (!self.skipped.contains(&group)).then(|| Box::new(decode) as _) }))
    }
}
