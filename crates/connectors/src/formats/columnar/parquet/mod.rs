//! Reads Parquet files. Each piece is part of a row group, which a worker reads and decodes by itself.

mod bounds;
mod footer;
mod projection;
mod pruning;
mod ranges;
mod statistics;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::basic::{ConvertedType, Encoding, LogicalType, Type as Physical};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::schema::types::Type;
use tailrace_common::{Error, Result, types};
use tailrace_plan::source::{Predicate, Statistics, UsedFields};

use self::ranges::Ranges;
use super::convert::{Packed, marked};
use super::leaves::{change_arrow_leaves, change_parquet_leaves, leaf_like};
use super::{FileReader, PIECE_BYTES, Piece, TableColumns};
use crate::io::listing::File;

/// The most rows in a piece, so that a huge row group is shared out and never whole in memory.
const PIECE_ROWS: usize = 1 << 18;
/// A dictionary page below this size has not overflowed into plain pages, though the footer may not say so.
const SMALL_DICTIONARY_BYTES: i64 = 64 << 10;

struct ParquetReader {
    file: File,
    metadata: ArrowReaderMetadata,
    /// The same metadata with the page index, if that has been read.
    indexed: Option<ArrowReaderMetadata>,
    /// The schema of the decoded batches, with each [`Packed`] leaf marked.
    schema: Schema,
    /// For each leaf, whether it is decoded if its column is. This is absent if whole columns are decoded.
    needed_leaves: Option<Vec<bool>>,
    /// The row group in which the next piece starts, and the row within it.
    group: usize,
    row: usize,
    /// For each row group, the ranges of its rows that may pass the filter.
    wanted_rows: Vec<Vec<Range<usize>>>,
    /// The wanted column chunks of the current row group and of those after it, once rows have been asked for. A small
    /// file is here whole from the start.
    ranges: Option<Ranges>,
}

fn failure(file: &File, cause: impl std::fmt::Display) -> Error {
    Error::io(format!("read {} as Parquet", file.name()), cause)
}

pub(super) fn open(file: &File) -> Result<Box<dyn FileReader>> {
    let tail = Ranges::of_footer(file);
    let metadata = footer::read(&tail);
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
    let metadata = read_as(metadata.metadata().clone(), with_dictionaries(&metadata).into()).unwrap_or(metadata);
    let mut leaves = packed.into_iter().zip(usual_types);
    let mark =
        &mut |leaf: Field| leaves.next().into_iter().fold(leaf, |leaf, (packed, usual)| marked(leaf, packed, &usual));
    let schema =
        Schema::new(Vec::from_iter(metadata.schema().fields().iter().map(|field| change_arrow_leaves(field, mark))));
    let whole = |rows: i64| Vec::from_iter(std::iter::once(0..rows.max(0) as usize));
    let wanted_rows = metadata.metadata().row_groups().iter().map(|group| whole(group.num_rows())).collect();
    let file = file.clone();
    Ok(Box::new(ParquetReader {
        file,
        metadata,
        indexed: None,
        needed_leaves: None,
        schema,
        group: 0,
        row: 0,
        wanted_rows,
        ranges: tail.if_whole(),
    }))
}

/// Returns metadata that decodes a file to the given schema, if the file can be decoded so.
fn read_as(metadata: Arc<ParquetMetaData>, schema: Arc<Schema>) -> Option<ArrowReaderMetadata> {
    ArrowReaderMetadata::try_new(metadata, ArrowReaderOptions::new().with_schema(schema)).ok()
}

/// Changes the schema so that INT96 and INTERVAL are read as the bytes that they are stored as, and ENUM as text. Also
/// returns what the bytes of each leaf are.
fn readable(metadata: ArrowReaderMetadata) -> parquet::errors::Result<(ArrowReaderMetadata, Vec<Option<Packed>>)> {
    let mut packed = vec![];
    let mut is_changed = false;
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

/// Returns true if a column chunk has a dictionary that is likely to hold all its values.
fn has_whole_dictionary(chunk: &ColumnChunkMetaData) -> bool {
    let data_pages = chunk.page_encoding_stats_mask().unwrap_or(chunk.encodings_mask());
    let is_coded = |encoding| matches!(encoding, Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY | Encoding::RLE);
    (chunk.dictionary_page_offset().is_some() && data_pages.encodings().all(is_coded)) || has_small_dictionary(chunk)
}

/// Returns true if a column chunk has a dictionary of few values.
fn has_small_dictionary(chunk: &ColumnChunkMetaData) -> bool {
    let dictionary_bytes = chunk.dictionary_page_offset().map(|offset| chunk.data_page_offset().saturating_sub(offset));
    dictionary_bytes.is_some_and(|bytes| bytes < SMALL_DICTIONARY_BYTES)
}

/// Returns the file's schema, in which text with a dictionary stays dictionary-encoded.
fn with_dictionaries(metadata: &ArrowReaderMetadata) -> Schema {
    // The middle of a file is more typical of it than its start, where fewer values have been seen.
    let groups = metadata.metadata().row_groups();
    let chunks = groups.get(groups.len().saturating_sub(1) / 2).map(|group| group.columns()).unwrap_or_default();
    let is_coded = |chunk: &&ColumnChunkMetaData| has_whole_dictionary(chunk);
    let coded: HashSet<String> = chunks.iter().filter(is_coded).map(|chunk| chunk.column_path().string()).collect();
    let field = |field: &Arc<Field>| match field.data_type() {
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => field
            .as_ref()
            .clone()
            .with_data_type(if coded.contains(field.name()) { types::coded_text() } else { DataType::Utf8 }),
        _ => field.as_ref().clone(),
    };
    Schema::new(metadata.schema().fields().iter().map(field).collect::<Vec<_>>())
}

impl ParquetReader {
    /// Returns the leaves that are decoded for some columns.
    fn mask(&self, columns: &[usize]) -> ProjectionMask {
        let schema = self.metadata.parquet_schema();
        let whole = ProjectionMask::roots(schema, columns.iter().copied());
        let Some(needed) = &self.needed_leaves else { return whole };
        ProjectionMask::leaves(schema, (0..needed.len()).filter(|leaf| needed[*leaf] && whole.leaf_included(*leaf)))
    }

    /// Returns how many rows of the current row group fit in one piece of the given columns.
    fn piece_rows(&self, mask: &ProjectionMask) -> usize {
        let group = self.metadata.metadata().row_group(self.group);
        let chunks = group.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf));
        let bytes = chunks.map(|(_, chunk)| {
            chunk.uncompressed_size().max(chunk.unencoded_byte_array_data_bytes().unwrap_or(0)) as f64
        });
        ((PIECE_BYTES as f64 * group.num_rows() as f64 / bytes.sum::<f64>().max(1.0)) as usize).clamp(1, PIECE_ROWS)
    }

    /// Returns the byte ranges of a row group's chunks of the given columns.
    fn chunks(&self, group: usize, mask: &ProjectionMask) -> impl Iterator<Item = Range<u64>> {
        let chunks = self.metadata.metadata().row_group(group).columns().iter().enumerate();
        chunks.filter(|(leaf, _)| mask.leaf_included(*leaf)).map(|(_, chunk)| {
            let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()).max(0) as u64;
            start..start + chunk.compressed_size().max(0) as u64
        })
    }

    /// Returns the bytes that the current row group is read from, and frees those that only earlier ones needed.
    fn group_ranges(&mut self, mask: &ProjectionMask) -> Ranges {
        let ranges = self.ranges.take().unwrap_or_else(|| {
            let wanted = (0..self.wanted_rows.len()).filter(|group| !self.wanted_rows[*group].is_empty());
            Ranges::new(&self.file, wanted.flat_map(|group| self.chunks(group, mask)))
        });
        let extent =
            self.chunks(self.group, mask).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0);
        self.ranges.insert(ranges.within(extent.start..u64::MAX)).within(extent)
    }
}

impl FileReader for ParquetReader {
    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn rows(&self) -> Option<u64> {
        self.metadata.metadata().file_metadata().num_rows().try_into().ok()
    }

    fn statistics(&mut self, table: &TableColumns) -> Option<Statistics> {
        Some(statistics::estimate(&self.file, self.metadata.metadata(), &self.schema, table))
    }

    fn narrow(&mut self, used: &UsedFields, table: &TableColumns) {
        let needed = projection::needed_leaves(&self.schema, table, used);
        self.needed_leaves = Some(needed).filter(|needed| needed.len() == self.metadata.parquet_schema().num_columns());
    }

    fn prune(&mut self, predicate: &Predicate, table: &TableColumns, columns: &[usize]) {
        let mask = self.mask(columns);
        let file = self.ranges.clone().unwrap_or_else(|| Ranges::new(&self.file, std::iter::empty()));
        let pruned = pruning::prune(&file, self.metadata.metadata(), &self.schema, &mask, predicate, table);
        self.wanted_rows = pruned.ranges;
        self.indexed = pruned.indexed.and_then(|indexed| read_as(indexed, self.metadata.schema().clone()));
    }

    fn next(&mut self, columns: &[usize]) -> Result<Option<Piece>> {
        let group_rows = loop {
            match self.metadata.metadata().row_groups().get(self.group).map(|group| group.num_rows().max(0) as usize) {
                None => return Ok(None),
                Some(rows) if self.row < rows => break rows,
                Some(_) => (self.group, self.row) = (self.group + 1, 0),
            }
        };
        let group = self.group;
        let offset = self.row;
        let wanted = self.wanted_rows[group].iter().find(|wanted| wanted.end > offset);
        let wanted = wanted.cloned().unwrap_or(group_rows..group_rows);
        if wanted.start > offset {
            self.row = wanted.start;
            return Ok(Some(Piece { rows: wanted.start - offset, decode: None }));
        }
        let file = self.file.clone();
        let metadata = self.indexed.as_ref().filter(|_| wanted.len() < group_rows).unwrap_or(&self.metadata).clone();
        let mask = self.mask(columns);
        let rows = self.piece_rows(&mask).min(wanted.end - offset);
        let ranges = self.group_ranges(&mask);
        self.row += rows;
        let stored = self.needed_leaves.as_ref().map(|_| self.schema.project(columns)).transpose()?;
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
            let batch = batch.filter(|batch| batch.num_rows() == rows);
            let batch = batch.ok_or_else(|| failure(&file, "a row group lacks rows"))?;
            let Some(stored) = stored else { return Ok(batch) };
            let columns = batch.columns().iter().zip(stored.fields());
            let columns = columns.map(|(column, field)| projection::with_all_fields(column, field.data_type()));
            types::batch(columns.collect::<Result<_>>()?, rows)
        };
        Ok(Some(Piece { rows, decode: Some(Box::new(decode)) }))
    }
}
