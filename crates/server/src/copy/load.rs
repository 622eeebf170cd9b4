//! Collects the rows of a `COPY ... FROM STDIN`, whose data arrives in pieces that are cut anywhere.

use arrow::array::RecordBatch;
use arrow::datatypes::FieldRef;
use tailrace_common::error::{counted, quoted};
use tailrace_common::text::postgres::binary::{CopyItem, take_copy_header, take_copy_row};
use tailrace_common::text::postgres::{Builder, Value};
use tailrace_common::types;
use tailrace_connectors::CopyReader;

use super::{Format, Options};
use crate::error::{ClientError, Result, code};
use crate::values;

const BATCH_ROWS: usize = 1 << 16;
const BATCH_BYTES: usize = 16 << 20;
const MAX_ROW_BYTES: usize = 64 << 20;
/// The most memory that the rows may take. They are held until the data ends, so that all or none are inserted.
const MAX_BYTES: u64 = 4 << 30;

/// A `COPY ... FROM STDIN` in progress.
pub struct Load<'a> {
    /// The reader of text or CSV, or `None` for the binary format.
    reader: Option<CopyReader>,
    /// The bytes that are not yet whole rows.
    pending: Vec<u8>,
    /// The length of `pending` at which to look for rows again. It doubles, so that a long row takes linear time.
    retry_bytes: usize,
    awaits_header: bool,
    /// Whether the mark after the last row has been read.
    has_ended: bool,
    batches: BatchBuilder<'a>,
}

impl<'a> Load<'a> {
    pub fn new(table: &'a str, fields: Vec<FieldRef>, options: &Options) -> Load<'a> {
        let reader = match options.format {
            Format::Text => Some(CopyReader::text(options.delimiter, &options.null)),
            Format::Csv => Some(CopyReader::csv(options.delimiter, options.quote, options.escape, &options.null)),
            Format::Binary => None,
        };
        let batches = BatchBuilder {
            table,
            columns: builders(&fields),
            fields,
            is_binary: reader.is_none(),
            line: 1,
            rows: 0,
            size_bytes: 0,
            finished: vec![],
            finished_bytes: 0,
        };
        let awaits_header = options.has_header || reader.is_none();
        Load { reader, pending: vec![], retry_bytes: 0, awaits_header, has_ended: false, batches }
    }

    /// Reads the next piece of the data.
    pub fn take(&mut self, piece: &[u8]) -> Result<()> {
        self.pending.extend_from_slice(piece);
        if self.pending.len() >= self.retry_bytes { self.read_rows() } else { Ok(()) }
    }

    /// Reads the rest of the data, and returns all its rows.
    pub fn finish(mut self) -> Result<Vec<RecordBatch>> {
        self.read_rows()?;
        // The last line needs no line end.
        if self.reader.is_some() && !self.pending.is_empty() {
            self.pending.push(b'\n');
            self.read_rows()?;
        }
        if !self.pending.is_empty() {
            return Err(self.batches.malformed(tailrace::Error::data("the data ends inside a row")));
        }
        self.batches.finish_batch().map(|()| self.batches.finished)
    }

    /// Moves the whole rows out of `pending`.
    fn read_rows(&mut self) -> Result<()> {
        let mut rest = &self.pending[..];
        if let Some(reader) = &mut self.reader {
            while !self.has_ended
                && let Some(row) = reader.take_row(&mut rest).map_err(|error| self.batches.malformed(error))?
            {
                self.has_ended = row == b"\\.";
                if !std::mem::take(&mut self.awaits_header) && !self.has_ended {
                    self.batches.push_row(reader.values(row))?;
                }
                self.batches.line += 1;
            }
            if self.has_ended {
                rest = &[];
            }
        } else {
            if self.awaits_header {
                self.awaits_header = !take_copy_header(&mut rest).map_err(|error| self.batches.malformed(error))?;
            }
            let mut values = vec![];
            while !self.awaits_header && !self.has_ended {
                match take_copy_row(&mut rest, &mut values) {
                    CopyItem::Row => self.batches.push_row(values.iter().copied())?,
                    CopyItem::End => self.has_ended = true,
                    CopyItem::Incomplete => break,
                }
                self.batches.line += u64::from(!self.has_ended);
            }
            if self.has_ended && !rest.is_empty() {
                return Err(self
                    .batches
                    .malformed(tailrace::Error::data("there is data after the end of a binary COPY")));
            }
        }
        if rest.len() > MAX_ROW_BYTES {
            let message = format!("a row is longer than the limit of {} MB", MAX_ROW_BYTES >> 20);
            return Err(ClientError::new(code::LIMIT, message).at(self.batches.location()));
        }
        self.retry_bytes = (2 * rest.len()).min(MAX_ROW_BYTES);
        self.pending.drain(..self.pending.len() - rest.len());
        Ok(())
    }
}

/// Builds batches of the table's types from rows.
struct BatchBuilder<'a> {
    table: &'a str,
    fields: Vec<FieldRef>,
    is_binary: bool,
    /// The number of the row that is being read, from 1. A header line counts as one.
    line: u64,
    /// The columns of the unfinished batch, its number of rows, and its size.
    columns: Vec<Builder>,
    rows: usize,
    size_bytes: usize,
    finished: Vec<RecordBatch>,
    finished_bytes: u64,
}

impl BatchBuilder<'_> {
    fn location(&self) -> String {
        format!("COPY {}, line {}", self.table, self.line)
    }

    /// Returns the error for data that does not have the structure of its format.
    fn malformed(&self, error: tailrace::Error) -> ClientError {
        ClientError::from(error.coded(code::BAD_COPY)).at(self.location())
    }

    fn push_row(&mut self, values: impl ExactSizeIterator<Item = Option<impl AsRef<[u8]>>>) -> Result<()> {
        if values.len() != self.fields.len() {
            let message = format!("expected {}, found {}", counted(self.fields.len() as u64, "column"), values.len());
            return Err(self.malformed(tailrace::Error::data(message)));
        }
        for (index, value) in values.enumerate() {
            let field = &self.fields[index];
            let value = value.as_ref().map(AsRef::as_ref);
            push_value(&mut self.columns[index], field, value, self.is_binary)
                .map_err(|error| error.at(format!("{}, column {}", self.location(), field.name())))?;
            self.size_bytes += 8 + value.map_or(0, <[u8]>::len);
        }
        self.rows += 1;
        if self.rows >= BATCH_ROWS || self.size_bytes >= BATCH_BYTES { self.finish_batch() } else { Ok(()) }
    }

    fn finish_batch(&mut self) -> Result<()> {
        let columns = std::mem::replace(&mut self.columns, builders(&self.fields));
        let columns = columns.into_iter().map(Builder::finish).collect::<tailrace::Result<_>>()?;
        let batch = types::batch(columns, std::mem::take(&mut self.rows))?;
        self.size_bytes = 0;
        self.finished_bytes += batch.get_array_memory_size() as u64;
        self.finished.push(batch);
        if self.finished_bytes > MAX_BYTES {
            let message = format!("the rows of a COPY take more than the limit of {} GB", MAX_BYTES >> 30);
            return Err(ClientError::new(code::LIMIT, message).hint("send them in several"));
        }
        Ok(())
    }
}

fn builders(fields: &[FieldRef]) -> Vec<Builder> {
    fields.iter().map(|field| Builder::new(field.data_type())).collect()
}

fn push_value(column: &mut Builder, field: &FieldRef, value: Option<&[u8]>, is_binary: bool) -> Result<()> {
    let pushed = match value {
        None => column.push(&Value::Null),
        Some(bytes) if is_binary => column.push(&values::from_binary(values::oid_of(field.data_type()), bytes)?),
        Some(bytes) => column.push_text(values::utf8(bytes)?),
    };
    pushed.ok_or_else(|| {
        let value = value.filter(|_| !is_binary).map_or("the value".into(), quoted);
        ClientError::new(code::BAD_TEXT, format!("cannot read {value} as {}", types::name(field.data_type())))
    })
}
