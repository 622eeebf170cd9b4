//! Writes Parquet. The workers encode whole row groups, and the sink's thread only appends them to the file.

use std::fs::File;
use std::io;
use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, ArrowWriterOptions, compute_leaves};
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::statistics::Statistics;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::{ColumnPath, TypePtr};
use tailrace_common::tasks::{OrderedTasks, TaskPool};
use tailrace_common::{Error, Result, types};

use super::intervals::{PACKED, pack_intervals};
use super::output::OutputFile;
use super::print::unwritable;
use super::sampling::{Values, has_repeats, is_compressible, text_bounds};
use crate::formats::columnar::change_arrow_leaves;

/// A row group ends at this many rows, or once its rows take this much memory.
const GROUP_ROWS: usize = 1 << 17;
const GROUP_BYTES: usize = 64 << 20;
/// The library cuts longer bounds short, and finds them itself.
const MAX_BOUND_BYTES: usize = 64;

/// The column chunks of a row group, and the memory that its rows took.
type RowGroup = (Vec<ArrowColumnChunk>, usize);

pub struct ParquetWriter {
    writer: SerializedFileWriter<OutputFile>,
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
            writer: ArrowWriter::try_new_with_options(OutputFile::new(file), schema.clone(), options)?
                .into_serialized_writer()?
                .0,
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
    fn append(&mut self, next: impl Fn(&mut OrderedTasks<RowGroup>) -> Result<Option<RowGroup>>) -> io::Result<()> {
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

    /// Returns the memory of the rows that are not in the file yet.
    pub fn memory_bytes(&self) -> usize {
        self.taken_bytes - self.written_bytes
    }

    /// Estimates the bytes that the rows which are not in the file yet will take there.
    pub fn held_bytes(&self) -> usize {
        let ratio =
            if self.written_bytes == 0 { 1.0 } else { self.writer.bytes_written() as f64 / self.written_bytes as f64 };
        (self.memory_bytes() as f64 * ratio) as usize
    }

    pub fn finish(mut self) -> io::Result<File> {
        self.flush()?;
        Ok(self.writer.into_inner()?.file)
    }
}

/// Encodes some batches as the column chunks of one row group.
fn encode(
    batches: &[RecordBatch],
    schema: &SchemaRef,
    root: TypePtr,
) -> parquet::errors::Result<Vec<ArrowColumnChunk>> {
    let column = |index: usize| batches.iter().map(move |batch| batch.column(index));
    let mut properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
    let mut statistics = vec![];
    for (index, field) in schema.fields().iter().enumerate() {
        let parts = Vec::from_iter(column(index).map_while(Values::of));
        let path = ColumnPath::new(vec![field.name().clone()]);
        if !parts.is_empty() && !has_repeats(&parts) {
            properties = properties.set_column_dictionary_enabled(path.clone(), false);
            if !is_compressible(&parts) {
                properties = properties.set_column_compression(path.clone(), Compression::UNCOMPRESSED);
            }
        }
        let bounds = text_bounds(&parts).filter(|(least, greatest)| least.len().max(greatest.len()) <= MAX_BOUND_BYTES);
        statistics.push(bounds.map(|(least, greatest)| {
            let nulls = column(index).map(|part| part.null_count() as u64).sum();
            Statistics::byte_array(
                Some(least.to_vec().into()),
                Some(greatest.to_vec().into()),
                None,
                Some(nulls),
                false,
            )
        }));
        if bounds.is_some() {
            properties = properties.set_column_statistics_enabled(path, EnabledStatistics::None);
        }
    }
    // The library takes the properties of a row group from a file's writer, so each group has one that writes nothing.
    let file = SerializedFileWriter::new(io::sink(), root, properties.build().into())?;
    let mut writers = ArrowRowGroupWriterFactory::try_new(&file, schema.clone())?.create_column_writers(0)?.into_iter();
    let mut chunks = vec![];
    for ((index, field), statistics) in schema.fields().iter().enumerate().zip(statistics) {
        let mut leaf_writers = vec![];
        for part in column(index) {
            let leaves = compute_leaves(field, part)?;
            leaf_writers.extend(writers.by_ref().take(leaves.len() - leaf_writers.len()));
            leaves.iter().zip(&mut leaf_writers).try_for_each(|(leaf, writer)| writer.write(leaf))?;
        }
        for writer in leaf_writers {
            let metadata = &mut chunks.push_mut(writer.close()?).close_mut().metadata;
            if let Some(statistics) = statistics.clone() {
                *metadata = metadata.clone().into_builder().set_statistics(statistics).build()?;
            }
        }
    }
    Ok(chunks)
}
