//! Gathers the rows of a `COPY ... FROM STDIN` in batches of the table's types.

use arrow::array::RecordBatch;
use arrow::datatypes::FieldRef;
use tailrace_common::error::{counted, quoted};
use tailrace_common::text::postgres::{Builder, Value};
use tailrace_common::types;

use super::records::Records;
use super::{Format, Options};
use crate::error::{ClientError, Result, code};
use crate::values;

const BATCH_ROWS: usize = 1 << 16;
const BATCH_BYTES: usize = 16 << 20;
/// The rows are held until they end, so that all or none are inserted.
const MAX_BYTES: u64 = 4 << 30;

pub struct Load<'a> {
    table: &'a str,
    fields: Vec<FieldRef>,
    options: &'a Options,
    records: Records<'a>,
    rows_read: u64,
    /// The batch that is being built.
    columns: Vec<Builder>,
    rows: usize,
    size_bytes: usize,
    batches: Vec<RecordBatch>,
    held_bytes: u64,
}

impl<'a> Load<'a> {
    pub fn new(table: &'a str, fields: Vec<FieldRef>, options: &'a Options) -> Load<'a> {
        Load {
            table,
            columns: builders(&fields),
            fields,
            options,
            records: Records::new(options),
            rows_read: 0,
            rows: 0,
            size_bytes: 0,
            batches: vec![],
            held_bytes: 0,
        }
    }

    pub fn take(&mut self, piece: &[u8]) -> Result<()> {
        self.records.feed(piece)?;
        self.read_rows()
    }

    pub fn finish(mut self) -> Result<Vec<RecordBatch>> {
        self.records.close();
        self.read_rows()?;
        if self.records.has_remains() {
            return Err(ClientError::new(code::BAD_COPY, "the data ends inside a row").at(self.place()));
        }
        self.seal().map(|()| self.batches)
    }

    /// Of the row after those that have been read.
    fn place(&self) -> String {
        format!("COPY {}, line {}", self.table, self.rows_read + 1 + u64::from(self.options.has_header))
    }

    fn read_rows(&mut self) -> Result<()> {
        while self.records.advance().map_err(|error| error.at(self.place()))? {
            let (found, wanted) = (self.records.cells().len(), self.fields.len());
            if found != wanted {
                let message = format!("expected {}, found {found}", counted(wanted as u64, "column"));
                return Err(ClientError::new(code::BAD_COPY, message).at(self.place()));
            }
            for (index, cell) in self.records.cells().enumerate() {
                let field = &self.fields[index];
                push(&mut self.columns[index], field, cell, self.options.format)
                    .map_err(|error| error.at(format!("{}, column {}", self.place(), field.name())))?;
                self.size_bytes += 8 + cell.map_or(0, <[u8]>::len);
            }
            (self.rows, self.rows_read) = (self.rows + 1, self.rows_read + 1);
            if self.rows >= BATCH_ROWS || self.size_bytes >= BATCH_BYTES {
                self.seal()?;
            }
        }
        Ok(())
    }

    fn seal(&mut self) -> Result<()> {
        let columns = std::mem::replace(&mut self.columns, builders(&self.fields));
        let batch =
            types::batch(columns.into_iter().map(Builder::finish).collect::<tailrace::Result<_>>()?, self.rows)?;
        (self.rows, self.size_bytes) = (0, 0);
        self.held_bytes += batch.get_array_memory_size() as u64;
        self.batches.push(batch);
        if self.held_bytes > MAX_BYTES {
            let message = format!("the rows of a COPY take more than the limit of {} GB", MAX_BYTES >> 30);
            return Err(ClientError::new(code::LIMIT, message).hint("send them in several"));
        }
        Ok(())
    }
}

fn builders(fields: &[FieldRef]) -> Vec<Builder> {
    fields.iter().map(|field| Builder::new(field.data_type())).collect()
}

fn push(column: &mut Builder, field: &FieldRef, cell: Option<&[u8]>, format: Format) -> Result<()> {
    let pushed = match cell {
        None => column.push(&Value::Null),
        Some(bytes) if format == Format::Binary => {
            column.push(&values::from_binary(values::oid_of(field.data_type()), bytes)?)
        }
        Some(bytes) => column.push_text(values::utf8(bytes)?),
    };
    pushed.ok_or_else(|| {
        let value = cell.filter(|_| format != Format::Binary).map_or("the value".into(), quoted);
        ClientError::new(code::BAD_TEXT, format!("cannot read {value} as {}", types::name(field.data_type())))
    })
}
