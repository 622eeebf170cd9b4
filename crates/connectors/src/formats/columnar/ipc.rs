//! Arrow IPC, in its file form or its stream form. Each piece is one of the file's batches, or part of a large one.

use std::io::{BufReader, Read};

use arrow::array::{RecordBatch, RecordBatchReader, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::reader::{self, StreamReader};
use arrow::ipc::root_as_message;
use tailrace_common::text::Spelling;
use tailrace_common::{Error, Result};
use tailrace_plan::source::{ColumnStatistics, Statistics};

use super::convert::Conversion;
use super::{FileReader, PIECE_BYTES, Piece, TableColumns};
use crate::formats::survey::spread_over;
use crate::io::bytes::Reopening;
use crate::io::listing::File;

/// The most bytes of a file that are read for its statistics, and the most of their rows that are looked at.
const SAMPLE_BYTES: u64 = 8 << 20;
const SAMPLE_ROWS: usize = 1024;

type Batches = Box<dyn RecordBatchReader + Send>;

struct Ipc {
    file: File,
    schema: SchemaRef,
    batches: Option<Batches>,
    /// The rows of the latest batch that are in no piece yet, and how many of them make a piece.
    rest: Option<(RecordBatch, usize)>,
}

fn failure(file: &File, cause: ArrowError) -> Error {
    Error::io(format!("read {} as Arrow", file.name()), cause).hint("it may have been cut short")
}

fn batches(file: &File, columns: Option<Vec<usize>>) -> Result<Batches, ArrowError> {
    let mut magic = [0; 6];
    Reopening::at(file, 0, 0).read_exact(&mut magic)?;
    let file = BufReader::new(Reopening::new(file));
    Ok(if &magic == b"ARROW1" {
        Box::new(reader::FileReader::try_new(file, columns)?)
    } else {
        Box::new(StreamReader::try_new(file, columns)?)
    })
}

/// Returns the size of a batch's columns whose values vary in length.
fn text_bytes(batch: &RecordBatch) -> usize {
    let varying = batch.columns().iter().filter(|column| !column.data_type().is_primitive());
    varying.map(|column| column.to_data().get_slice_memory_size().unwrap_or(0)).sum()
}

/// What the headers of a file's first messages say.
#[derive(Default)]
struct Headers {
    rows: u64,
    /// The bytes of the batches that have those rows.
    batch_bytes: u64,
    /// Where the first batch ends, and where the last message that was read does.
    first_batch_end: Option<u64>,
    end: u64,
    /// True if the file has no further message.
    is_complete: bool,
}

/// Reads the headers of a file's first messages, and none of their bodies. Arrow's readers offer no way to do that.
fn read_headers(file: &File) -> Option<Headers> {
    let most_messages = if file.is_remote() { 4 } else { 64 };
    let read = |start: u64, count: u64| {
        let mut bytes = vec![];
        file.read_range(start, count, &mut bytes).ok().map(|_| bytes)
    };
    // The file form has its name and some padding before the first message's marker.
    let start = read(0, 128)?.chunks(4).position(|word| word == [0xff; 4])? as u64 * 4;
    let mut headers = Headers { end: start, ..Headers::default() };
    for _ in 0..most_messages {
        let length = match read(headers.end, 8)?[..] {
            [0xff, 0xff, 0xff, 0xff, a, b, c, d] => u64::from(u32::from_le_bytes([a, b, c, d])),
            _ => 0,
        };
        if length == 0 {
            return Some(Headers { is_complete: true, ..headers });
        }
        let metadata = read(headers.end + 8, length.min(SAMPLE_BYTES))?;
        let message = root_as_message(&metadata).ok()?;
        let bytes = 8 + length + u64::try_from(message.bodyLength()).ok()?;
        headers.end = headers.end.checked_add(bytes).filter(|end| *end <= file.size_bytes)?;
        if let Some(batch) = message.header_as_record_batch() {
            headers.rows = headers.rows.checked_add(batch.length().try_into().ok()?)?;
            headers.batch_bytes += bytes;
            headers.first_batch_end.get_or_insert(headers.end);
        }
    }
    (headers.batch_bytes > 0).then_some(headers)
}

pub(super) fn open(file: &File) -> Result<Box<dyn FileReader>> {
    let schema = batches(file, None).map_err(|error| failure(file, error))?.schema();
    Ok(Box::new(Ipc { file: file.clone(), schema, batches: None, rest: None }))
}

impl FileReader for Ipc {
    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn rows(&self) -> Option<u64> {
        None
    }

    fn statistics(&mut self, table: &TableColumns) -> Option<Statistics> {
        let headers = read_headers(&self.file)?;
        let unread_bytes = if headers.is_complete { 0 } else { self.file.size_bytes - headers.end };
        let unread_rows = headers.rows as f64 * unread_bytes as f64 / headers.batch_bytes.max(1) as f64;
        let rows = headers.rows.saturating_add(unread_rows as u64);
        let first = headers.first_batch_end.filter(|end| *end <= SAMPLE_BYTES);
        let first = first.and_then(|_| batches(&self.file, None).ok()?.next()?.ok());
        let sample = first.as_ref().and_then(|batch| {
            let picks = spread_over(batch.num_rows(), SAMPLE_ROWS).map(|row| row as u32);
            take_record_batch(batch, &UInt32Array::from_iter_values(picks)).ok()
        });
        let column = |(field, position): (&FieldRef, &Option<usize>)| {
            let (sample, position) = sample.as_ref().zip(*position)?;
            let values = Conversion::new(&Spelling::default(), table.hints, false)
                .convert(sample.column(position), self.schema.field(position), field.data_type())
                .ok()?;
            let found = ColumnStatistics::from_sample(&values, rows);
            // The first batch of sorted rows would give bounds that are far too narrow.
            let is_whole = first.as_ref().is_some_and(|batch| batch.num_rows() as u64 == rows);
            Some(if is_whole { found } else { ColumnStatistics { min: None, max: None, ..found } })
        };
        let columns = table.fields.iter().zip(&table.positions).map(column).map(Option::unwrap_or_default).collect();
        Some(Statistics { rows, is_exact: headers.is_complete, columns })
    }

    fn next(&mut self, columns: &[usize]) -> Result<Option<Piece>> {
        let batches = match &mut self.batches {
            Some(batches) => batches,
            None => self
                .batches
                .insert(batches(&self.file, Some(columns.to_vec())).map_err(|error| failure(&self.file, error))?),
        };
        let is_rest = self.rest.is_some();
        let (batch, most_rows) = match self.rest.take() {
            Some(rest) => rest,
            None => {
                let Some(batch) = batches.next().transpose().map_err(|error| failure(&self.file, error))? else {
                    return Ok(None);
                };
                let most_rows = batch.num_rows() / text_bytes(&batch).div_ceil(PIECE_BYTES).max(1);
                (batch, most_rows.max(1))
            }
        };
        let rows = batch.num_rows().min(most_rows);
        self.rest = (rows < batch.num_rows()).then(|| (batch.slice(rows, batch.num_rows() - rows), most_rows));
        let is_cut = is_rest || self.rest.is_some();
        // A slice would keep the offsets of the whole batch, which may be too large to convert.
        let decode = move || match is_cut {
            true => Ok(take_record_batch(&batch, &UInt32Array::from_iter_values(0..rows as u32))?),
            false => Ok(batch),
        };
        Ok(Some(Piece { rows, decode: Some(Box::new(decode)) }))
    }
}
