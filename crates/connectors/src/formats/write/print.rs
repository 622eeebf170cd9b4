//! Prints results as CSV, as JSON or as a table.

use std::io::{self, Write};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use tailrace_common::tasks::{OrderedTasks, TaskPool};
use tailrace_common::text::{Snippet, show_json_with, write_json_string};
use tailrace_common::{Error, Result, types};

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

/// Compresses text as a stream of its own. Readers take such streams one after another as one.
pub(crate) type Compress = fn(&[u8]) -> io::Result<Vec<u8>>;

/// Some text, and the number of its cells.
type Part = (Vec<u8>, usize);

/// The number of cells that one task turns into text.
const TASK_CELLS: usize = 64 << 10;

/// Prints batches as they come. Given a pool, it has the workers turn large results into text.
pub struct Printer<W> {
    out: W,
    pub(crate) lines: LineFormat,
    pub(crate) owes_header: bool,
    table: TerminalTable,
    /// The rows that no task has yet, and the number of their cells.
    held: Vec<RecordBatch>,
    held_cells: usize,
    /// The text that is being made.
    formatting: OrderedTasks<Part>,
    /// The cells of all rows so far, and the cells and bytes of those that have been written.
    taken_cells: usize,
    written_cells: usize,
    written_bytes: usize,
}

/// How rows are turned into lines.
#[derive(Clone)]
pub(crate) struct LineFormat {
    format: Format,
    schema: SchemaRef,
    pub csv: CsvWriter,
    pub has_iso_times: bool,
    pub compress: Option<Compress>,
}

impl LineFormat {
    /// Returns a line for each row of some batches, after a header if one is wanted.
    fn text(&self, with_header: bool, batches: &[RecordBatch], expected_bytes: usize) -> Result<Vec<u8>> {
        let mut out = Vec::with_capacity(expected_bytes);
        if with_header {
            self.csv.header(self.schema.fields().iter().map(|field| field.name()), &mut out)?;
        }
        for batch in batches {
            if self.format == Format::Json {
                let object = json_row(batch, &self.schema, self.has_iso_times);
                for row in 0..batch.num_rows() {
                    object(row, &mut out);
                    out.push(b'\n');
                }
            } else {
                let record = self.csv.rows(batch);
                (0..batch.num_rows()).try_for_each(|row| record(row, &mut out).map(|()| out.push(b'\n')))?;
            }
        }
        match self.compress {
            Some(compress) => compress(&out).map_err(|error| Error::io("compress the rows", error)),
            None => Ok(out),
        }
    }
}

impl<W: Write> Printer<W> {
    /// Returns a printer that has printed nothing yet, not even a header.
    pub fn new(format: Format, schema: SchemaRef, out: W) -> Printer<W> {
        Printer {
            out,
            table: TerminalTable::new(&schema),
            lines: LineFormat { format, schema, csv: CsvWriter::default(), has_iso_times: false, compress: None },
            owes_header: format == Format::Csv,
            held: vec![],
            held_cells: 0,
            formatting: OrderedTasks::new(&TaskPool::default()),
            taken_cells: 0,
            written_cells: 0,
            written_bytes: 0,
        }
    }

    /// Makes the printer hand its work to the workers of a pool.
    #[doc(hidden)]
    pub fn with_pool(self, pool: &TaskPool) -> Printer<W> {
        Printer { formatting: OrderedTasks::new(pool), ..self }
    }

    /// Takes rows, which may be held back until [`Printer::flush`].
    pub fn write(&mut self, batch: &RecordBatch) -> io::Result<()> {
        if self.lines.format == Format::Table {
            let mut text = vec![];
            self.table.add(batch, &mut text);
            return self.out.write_all(&text);
        }
        // Even a batch with no rows brings the header out at the next flush.
        if self.owes_header && self.held.is_empty() {
            self.held.push(batch.slice(0, 0));
        }
        let width = batch.num_columns().max(1);
        let mut start = 0;
        while start < batch.num_rows() {
            let rows = (TASK_CELLS - self.held_cells).div_ceil(width).min(batch.num_rows() - start);
            self.held.push(batch.slice(start, rows));
            start += rows;
            self.held_cells += rows * width;
            self.taken_cells += rows * width;
            if self.held_cells >= TASK_CELLS || self.is_holding_much() {
                let task = self.take_held();
                self.formatting.push(task);
            }
            self.append(OrderedTasks::next_due)?;
        }
        Ok(())
    }

    /// Returns true if the held rows take much memory, though they have few cells.
    fn is_holding_much(&self) -> bool {
        const MAX_BATCHES: usize = 256;
        const MAX_LATEST_BYTES: usize = 256 << 10;
        let latest = self.held.last().into_iter().flat_map(RecordBatch::columns);
        self.held.len() >= MAX_BATCHES
            || latest.map(|column| types::rows_bytes(column)).sum::<usize>() > MAX_LATEST_BYTES
    }

    /// Returns the task that turns the held rows into text.
    fn take_held(&mut self) -> Box<dyn FnOnce() -> Result<Part> + Send> {
        const MAX_RESERVED_BYTES: usize = 4 << 20;
        let batches = std::mem::take(&mut self.held);
        let cells = std::mem::take(&mut self.held_cells);
        let with_header = std::mem::take(&mut self.owes_header);
        let expected_bytes = (self.bytes_of(cells) / 8 * 9).min(MAX_RESERVED_BYTES);
        let lines = self.lines.clone();
        Box::new(move || Ok((lines.text(with_header, &batches, expected_bytes)?, cells)))
    }

    /// Writes the text that `next` gives.
    fn append(&mut self, next: impl Fn(&mut OrderedTasks<Part>) -> Result<Option<Part>>) -> io::Result<()> {
        while let Some((text, cells)) = next(&mut self.formatting).map_err(unwritable)? {
            self.out.write_all(&text)?;
            self.written_cells += cells;
            self.written_bytes += text.len();
        }
        Ok(())
    }

    /// Prints all that is held back.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.lines.format == Format::Table {
            let mut text = vec![];
            self.table.draw(&mut text);
            self.out.write_all(&text)?;
        } else if !self.held.is_empty() {
            let task = self.take_held();
            self.formatting.run_here(task);
        }
        self.append(OrderedTasks::wait_next)?;
        self.out.flush()
    }

    /// Ends the output.
    pub fn finish(mut self) -> io::Result<W> {
        if self.lines.format == Format::Table {
            let mut text = vec![];
            self.table.close(&mut text);
            self.out.write_all(&text)?;
        } else if self.taken_cells == 0 {
            // A result with no rows still has its header, and a compressed one its frame.
            let task = self.take_held();
            self.formatting.run_here(task);
        }
        self.flush().map(|()| self.out)
    }

    /// Estimates the bytes that the rows which have not been written yet will take.
    pub(crate) fn held_bytes(&self) -> usize {
        self.bytes_of(self.taken_cells - self.written_cells)
    }

    fn bytes_of(&self, cells: usize) -> usize {
        const GUESSED_CELL_BYTES: usize = 16;
        match self.written_cells {
            0 => cells * GUESSED_CELL_BYTES,
            written => (cells as f64 * self.written_bytes as f64 / written as f64) as usize,
        }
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
        (Snippet::new(&key), show_json_with(values, has_iso_times))
    };
    let columns: Vec<_> = batch.columns().iter().map(AsRef::as_ref).enumerate().map(column).collect();
    move |row, out| {
        for (key, show) in &columns {
            key.append_to(out);
            show(row, out);
        }
        out.push(b'}');
    }
}
