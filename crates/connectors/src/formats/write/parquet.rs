//! Writes Parquet. The workers encode whole row groups, and the sink's thread only appends them to the file.

use std::fs::File;
use std::io;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use foldhash::HashSet;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, ArrowWriterOptions, compute_leaves};
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::{ColumnPath, TypePtr};
use tailrace_common::tasks::{OrderedTasks, TaskPool};
use tailrace_common::{Error, Result, types};

use super::intervals::{PACKED, pack_intervals};
use super::print::unwritable;
use crate::formats::columnar::change_arrow_leaves;

/// A row group ends at this many rows, or once its rows take this much memory.
const GROUP_ROWS: usize = 1 << 17;
const GROUP_BYTES: usize = 64 << 20;
/// A column gets a dictionary if at least one in `REPEAT_RARITY` of `SAMPLED_VALUES` repeats an earlier one. With values
/// that are equally frequent, that is so if each has about four rows in a group.
const SAMPLED_VALUES: usize = 1024;
const REPEAT_RARITY: usize = 64;
/// A column without a dictionary is compressed if that saves a fifth of `SAMPLED_BYTES` of it.
const SAMPLED_BYTES: usize = 16 << 10;

/// The column chunks of a row group, and the memory that its rows took.
type RowGroup = (Vec<ArrowColumnChunk>, usize);

pub struct ParquetWriter {
    writer: SerializedFileWriter<File>,
    /// The schema that is encoded, which has bytes in the place of intervals.
    schema: SchemaRef,
    has_intervals: bool,
    /// The rows of the next row group.
    held: Vec<RecordBatch>,
    held_rows: usize,
    held_bytes: usize,
    /// The row groups that are being encoded.
    encoding: OrderedTasks<RowGroup>,
    /// The memory that all rows so far took, and that of those which are in the file.
    taken_bytes: usize,
    written_bytes: usize,
}

impl ParquetWriter {
    pub fn new(file: File, schema: &SchemaRef, pool: &TaskPool) -> io::Result<ParquetWriter> {
        let pack =
            &mut |leaf: Field| if *leaf.data_type() == types::INTERVAL { leaf.with_data_type(PACKED) } else { leaf };
        let fields: Fields = schema.fields().iter().map(|field| change_arrow_leaves(field, pack)).collect();
        let has_intervals = fields != *schema.fields();
        let options = ArrowWriterOptions::new()
            .with_parquet_schema(ArrowSchemaConverter::new().convert(schema)?)
            .with_skip_arrow_metadata(has_intervals);
        let schema = if has_intervals { Arc::new(Schema::new(fields)) } else { schema.clone() };
        Ok(ParquetWriter {
            writer: ArrowWriter::try_new_with_options(file, schema.clone(), options)?.into_serialized_writer()?.0,
            schema,
            has_intervals,
            held: vec![],
            held_rows: 0,
            held_bytes: 0,
            encoding: OrderedTasks::new(pool),
            taken_bytes: 0,
            written_bytes: 0,
        })
    }

    pub fn write(&mut self, batch: &RecordBatch) -> io::Result<()> {
        /// Batches that are this small are joined as they double, since each costs the encoder some time and memory.
        const FEW_ROWS: usize = 256;
        let mut rest =
            if self.has_intervals { pack_intervals(batch, &self.schema).map_err(unwritable)? } else { batch.clone() };
        while rest.num_rows() > 0 {
            let mut rows = rest.slice(0, rest.num_rows().min(GROUP_ROWS - self.held_rows));
            rest = rest.slice(rows.num_rows(), rest.num_rows() - rows.num_rows());
            let bytes: usize = rows.columns().iter().map(|column| types::rows_bytes(column)).sum();
            self.held_rows += rows.num_rows();
            self.held_bytes += bytes;
            self.taken_bytes += bytes;
            while let Some(earlier) =
                self.held.pop_if(|earlier| earlier.num_rows() <= rows.num_rows() && rows.num_rows() < FEW_ROWS)
            {
                rows = arrow::compute::concat_batches(&rows.schema(), [&earlier, &rows]).map_err(io::Error::other)?;
            }
            self.held.push(rows);
            if self.held_rows == GROUP_ROWS || self.held_bytes >= GROUP_BYTES {
                let task = self.take_group();
                self.encoding.push(task);
            }
            self.append(OrderedTasks::next_due)?;
        }
        Ok(())
    }

    /// Returns the task that encodes the held rows.
    fn take_group(&mut self) -> impl FnOnce() -> Result<RowGroup> + use<> {
        let batches = std::mem::take(&mut self.held);
        let bytes = std::mem::take(&mut self.held_bytes);
        let schema = self.schema.clone();
        let root = self.writer.schema_descr().root_schema_ptr();
        self.held_rows = 0;
        move || Ok((encode(&batches, &schema, root).map_err(|error| Error::data(error.to_string()))?, bytes))
    }

    /// Appends the row groups that `next` gives to the file.
    fn append(
        &mut self,
        next: impl Fn(&mut OrderedTasks<RowGroup>) -> Result<Option<RowGroup>>,
    ) -> io::Result<()> {
        while let Some((chunks, bytes)) = next(&mut self.encoding).map_err(unwritable)? {
            let mut group = self.writer.next_row_group()?;
            chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut group))?;
            group.close()?;
            self.written_bytes += bytes;
        }
        Ok(())
    }

    /// Ends the current row group, and puts all the rows so far in the file.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.held_rows > 0 {
            let task = self.take_group();
            self.encoding.run_here(task);
        }
        self.append(OrderedTasks::wait_next)?;
        self.writer.flush()
    }

    /// Estimates the bytes that the rows which are not in the file yet will take there.
    pub fn held_bytes(&self) -> usize {
        let ratio =
            if self.written_bytes == 0 { 1.0 } else { self.writer.bytes_written() as f64 / self.written_bytes as f64 };
        ((self.taken_bytes - self.written_bytes) as f64 * ratio) as usize
    }

    pub fn finish(mut self) -> io::Result<File> {
        self.flush()?;
        Ok(self.writer.into_inner()?)
    }
}

/// Encodes some batches as the column chunks of one row group.
fn encode(batches: &[RecordBatch], schema: &SchemaRef, root: TypePtr) -> parquet::errors::Result<Vec<ArrowColumnChunk>> {
    let column = |index: usize| Vec::from_iter(batches.iter().map(|batch| batch.column(index)));
    let mut properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
    for (index, field) in schema.fields().iter().enumerate() {
        let parts = Vec::from_iter(column(index).into_iter().map_while(Values::of));
        if !parts.is_empty() && !has_repeats(&parts) {
            let path = ColumnPath::new(vec![field.name().clone()]);
            properties = properties.set_column_dictionary_enabled(path.clone(), false);
            if !is_compressible(&parts) {
                properties = properties.set_column_compression(path, Compression::UNCOMPRESSED);
            }
        }
    }
    // The library takes the properties of a row group from a file's writer, so each group has one that writes nothing.
    let file = SerializedFileWriter::new(io::sink(), root, properties.build().into())?;
    let mut writers = ArrowRowGroupWriterFactory::try_new(&file, schema.clone())?.create_column_writers(0)?;
    let mut first_leaf = 0;
    for (index, field) in schema.fields().iter().enumerate() {
        let mut leaf_count = 0;
        for part in column(index) {
            let leaves = compute_leaves(field, part)?;
            leaves.iter().zip(&mut writers[first_leaf..]).try_for_each(|(leaf, writer)| writer.write(leaf))?;
            leaf_count = leaves.len();
        }
        first_leaf += leaf_count;
    }
    writers.into_iter().map(|writer| writer.close()).collect()
}

/// The bytes of a column's values, for sampling.
struct Values<'a> {
    array: &'a ArrayRef,
    bytes: arrow::buffer::Buffer,
    /// Where each value starts, unless all have the same width.
    offsets: Option<&'a [i32]>,
}

impl<'a> Values<'a> {
    /// Returns the values of a column, unless it is nested or boolean.
    fn of(array: &'a ArrayRef) -> Option<Values<'a>> {
        if let Some(width) = array.data_type().primitive_width() {
            let data = array.to_data();
            let bytes = data.buffers()[0].slice_with_length(data.offset() * width, data.len() * width);
            return Some(Values { array, bytes, offsets: None });
        }
        let texts = array.as_string_opt::<i32>().map(|texts| (texts.values(), texts.value_offsets()));
        let (bytes, offsets) =
            texts.or(array.as_binary_opt::<i32>().map(|texts| (texts.values(), texts.value_offsets())))?;
        Some(Values { array, bytes: bytes.clone(), offsets: Some(offsets) })
    }

    /// Returns the bytes of some consecutive rows.
    fn between(&self, start: usize, end: usize) -> &[u8] {
        let at = |row: usize| self.offsets.map_or(row * (self.bytes.len() / self.array.len()), |at| at[row] as usize);
        &self.bytes[at(start)..at(end)]
    }
}

/// Returns true if a column's values repeat enough for a dictionary, or are too few to tell.
fn has_repeats(parts: &[Values]) -> bool {
    let step = (parts.iter().map(|part| part.array.len()).sum::<usize>() / SAMPLED_VALUES).max(1);
    let mut sample = vec![];
    let mut row = 0;
    for part in parts {
        while row < part.array.len() {
            sample.extend(part.array.is_valid(row).then(|| part.between(row, row + 1)));
            row += step;
        }
        row -= part.array.len();
    }
    let repeats = sample.len() - HashSet::from_iter(&sample).len();
    sample.len() < REPEAT_RARITY || repeats * REPEAT_RARITY >= sample.len()
}

/// Returns true if Snappy shrinks a sample from the middle of a column by at least a fifth.
fn is_compressible(parts: &[Values]) -> bool {
    let mut sample = vec![];
    for part in &parts[parts.len() / 2..] {
        let bytes = part.between(0, part.array.len());
        sample.extend_from_slice(&bytes[..bytes.len().min(SAMPLED_BYTES - sample.len())]);
    }
    snap::raw::Encoder::new().compress_vec(&sample).is_ok_and(|compressed| 5 * compressed.len() <= 4 * sample.len())
}
