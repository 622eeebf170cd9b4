//! Prints results as CSV, as JSON or as a table.

use std::io::{self, Write};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use tailrace_common::Error;
use tailrace_common::text::{show_json_with, write_json_string};

use super::table::TerminalTable;
use crate::formats::text::CsvWriter;

/// How results are printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// Aligned columns, for a terminal.
    Table,
    /// A header, then a line for each row. NULL is an empty cell, and the empty string is `""`.
    Csv,
    /// An object on each line.
    Json,
}

/// Prints batches as they come.
pub struct Printer<W> {
    out: W,
    format: Format,
    schema: SchemaRef,
    pub(crate) csv: CsvWriter,
    pub(crate) has_iso_times: bool,
    pub(crate) owes_header: bool,
    /// How many threads may share a large batch.
    pub threads: usize,
    table: TerminalTable,
    buffer: Vec<u8>,
}

impl<W: Write> Printer<W> {
    /// Returns a printer that has printed nothing yet, not even a header.
    pub fn new(format: Format, schema: SchemaRef, out: W) -> Printer<W> {
        Printer {
            out,
            format,
            table: TerminalTable::new(&schema),
            schema,
            csv: CsvWriter::default(),
            has_iso_times: false,
            owes_header: format == Format::Csv,
            threads: 1,
            buffer: vec![],
        }
    }

    /// Takes rows, which may be held back until [`Printer::flush`].
    pub fn write(&mut self, batch: &RecordBatch) -> io::Result<()> {
        const MOST_HELD_BYTES: usize = 64 << 10;
        const CELLS_OF_A_THREAD: usize = 16 << 10;
        self.header()?;
        let parts = (batch.num_rows() * batch.num_columns() / CELLS_OF_A_THREAD).min(self.threads);
        if self.format == Format::Table {
            self.table.add(batch, &mut self.buffer);
        } else if parts > 1 {
            self.write_in_parts(batch, parts)?;
        } else {
            self.lines()(batch, &mut self.buffer)?;
        }
        if self.buffer.len() > MOST_HELD_BYTES { self.drain() } else { Ok(()) }
    }

    /// Prints a batch in `count` parts. Each part but the first is formatted on a thread of its own.
    fn write_in_parts(&mut self, batch: &RecordBatch, count: usize) -> io::Result<()> {
        let lines = self.lines();
        let start = |part: usize| batch.num_rows() * part / count;
        let print = |part: usize, mut out: Vec<u8>| {
            lines(&batch.slice(start(part), start(part + 1) - start(part)), &mut out).map(|()| out)
        };
        std::thread::scope(|scope| {
            let spawn = |part| std::thread::Builder::new().spawn_scoped(scope, move || print(part, vec![]));
            let others = (1..count).map(spawn).collect::<io::Result<Vec<_>>>()?;
            self.buffer = print(0, std::mem::take(&mut self.buffer))?;
            self.drain()?;
            for other in others {
                self.out.write_all(&other.join().map_err(|_| io::Error::other("printing panicked"))??)?;
            }
            Ok(())
        })
    }

    /// Returns a function that appends a line for each row of a batch.
    fn lines(&self) -> impl Fn(&RecordBatch, &mut Vec<u8>) -> io::Result<()> + Sync + use<W> {
        let format = self.format;
        let csv = self.csv.clone();
        let schema = self.schema.clone();
        let has_iso_times = self.has_iso_times;
        move |batch, out| {
            if format == Format::Json {
                let object = json_row(batch, &schema, has_iso_times);
                for row in 0..batch.num_rows() {
                    object(row, out);
                    out.push(b'\n');
                }
                return Ok(());
            }
            let record = csv.rows(batch);
            let start = out.len();
            let written = (0..batch.num_rows()).try_for_each(|row| record(row, out).map(|()| out.push(b'\n')));
            written.inspect_err(|_| out.truncate(start)).map_err(unwritable)
        }
    }

    /// Prints all that is held back.
    pub fn flush(&mut self) -> io::Result<()> {
        self.table.draw(&mut self.buffer);
        self.drain().and_then(|()| self.out.flush())
    }

    /// Ends the output.
    pub fn finish(mut self) -> io::Result<W> {
        self.header()?;
        if self.format == Format::Table {
            self.table.close(&mut self.buffer);
        }
        self.flush().map(|()| self.out)
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.buffer.len()
    }

    fn drain(&mut self) -> io::Result<()> {
        let written = self.out.write_all(&self.buffer);
        self.buffer.clear();
        written
    }

    fn header(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.owes_header) {
            self.csv
                .header(self.schema.fields().iter().map(|field| field.name()), &mut self.buffer)
                .map_err(unwritable)?;
        }
        Ok(())
    }
}

/// Turns the error for a value that a format cannot hold into that of a writer, with its hints.
pub(super) fn unwritable(error: Error) -> io::Error {
    io::Error::other([&[error.message().to_owned()], error.hints()].concat().join("; "))
}

/// Writes a row as an object, with the names in `schema`.
pub fn json_row<'a>(
    batch: &'a RecordBatch,
    schema: &SchemaRef,
    has_iso_times: bool,
) -> impl Fn(usize, &mut Vec<u8>) + use<'a> {
    let column = |(index, values): (usize, _)| {
        let mut key = vec![if index == 0 { b'{' } else { b',' }];
        write_json_string(schema.field(index).name().as_bytes(), &mut key);
        key.push(b':');
        (key, show_json_with(values, has_iso_times))
    };
    let columns: Vec<_> = batch.columns().iter().map(AsRef::as_ref).enumerate().map(column).collect();
    move |row, out| {
        for (key, show) in &columns {
            out.extend(key);
            show(row, out);
        }
        out.push(b'}');
    }
}
