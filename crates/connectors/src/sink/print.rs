//! Results as text.

use std::io::{self, Write};

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::{DataType, SchemaRef};
use tailrace_plan::text::{show, show_json, write_json_string};

use super::table::Table;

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
    pub(crate) delimiter: u8,
    pub(crate) owes_header: bool,
    /// How many threads may share a large batch.
    pub threads: usize,
    table: Table,
    buffer: Vec<u8>,
}

impl<W: Write> Printer<W> {
    /// Prints nothing yet.
    pub fn new(format: Format, schema: SchemaRef, out: W) -> Printer<W> {
        Printer {
            out,
            format,
            table: Table::new(&schema),
            schema,
            delimiter: b',',
            owes_header: format == Format::Csv,
            threads: 1,
            buffer: vec![],
        }
    }

    /// Takes rows, which may be held back until [`Printer::flush`].
    pub fn write(&mut self, batch: &RecordBatch) -> io::Result<()> {
        const MOST_HELD_BYTES: usize = 64 << 10;
        const CELLS_OF_A_THREAD: usize = 16 << 10;
        self.header();
        let parts = (batch.num_rows() * batch.num_columns() / CELLS_OF_A_THREAD).min(self.threads);
        if self.format == Format::Table {
            self.table.add(batch, &mut self.buffer);
        } else if parts > 1 {
            self.write_in_parts(batch, parts)?;
        } else {
            self.lines()(batch, &mut self.buffer);
        }
        if self.buffer.len() > MOST_HELD_BYTES { self.drain() } else { Ok(()) }
    }

    /// Each part but the first has a thread of its own.
    fn write_in_parts(&mut self, batch: &RecordBatch, count: usize) -> io::Result<()> {
        let (lines, start) = (self.lines(), |part: usize| batch.num_rows() * part / count);
        let print = |part: usize, mut out: Vec<u8>| {
            lines(&batch.slice(start(part), start(part + 1) - start(part)), &mut out);
            out
        };
        std::thread::scope(|scope| {
            let spawn = |part| std::thread::Builder::new().spawn_scoped(scope, move || print(part, vec![]));
            let others = (1..count).map(spawn).collect::<io::Result<Vec<_>>>()?;
            self.buffer = print(0, std::mem::take(&mut self.buffer));
            self.drain()?;
            for other in others {
                self.out.write_all(&other.join().map_err(|_| io::Error::other("printing panicked"))?)?;
            }
            Ok(())
        })
    }

    /// What appends a line for each row of a batch.
    fn lines(&self) -> impl Fn(&RecordBatch, &mut Vec<u8>) + Sync + use<W> {
        let (format, delimiter, schema) = (self.format, self.delimiter, self.schema.clone());
        move |batch, out| match format {
            Format::Json => each_line(batch, json_row(batch, &schema), out),
            _ => each_line(batch, csv_row(batch, delimiter), out),
        }
    }

    /// Prints all that is held back.
    pub fn flush(&mut self) -> io::Result<()> {
        self.table.draw(&mut self.buffer);
        self.drain().and_then(|()| self.out.flush())
    }

    /// Ends the output.
    pub fn finish(mut self) -> io::Result<W> {
        self.header();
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

    fn header(&mut self) {
        if std::mem::take(&mut self.owes_header) {
            for field in self.schema.fields() {
                let start = self.buffer.len();
                self.buffer.extend(field.name().bytes());
                quote(&mut self.buffer, start, self.delimiter);
                self.buffer.push(self.delimiter);
            }
            self.buffer.pop();
            self.buffer.push(b'\n');
        }
    }
}

fn each_line(batch: &RecordBatch, write: impl Fn(usize, &mut Vec<u8>), out: &mut Vec<u8>) {
    for row in 0..batch.num_rows() {
        write(row, out);
        out.push(b'\n');
    }
}

/// Writes a row as a record, with no line end.
pub fn csv_row(batch: &RecordBatch, delimiter: u8) -> impl Fn(usize, &mut Vec<u8>) {
    let plain = |ty: &DataType| delimiter == b',' && (ty.is_numeric() || ty.is_temporal());
    let columns: Vec<_> = batch
        .columns()
        .iter()
        .map(|column| (show(column), column.logical_nulls(), plain(column.data_type())))
        .collect();
    move |row, out| {
        for (show, nulls, plain) in &columns {
            if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                let start = out.len();
                show(row, out);
                if !plain {
                    quote(out, start, delimiter);
                }
            }
            out.push(delimiter);
        }
        out.pop();
    }
}

/// Writes a row as an object, with the names in `schema`.
pub fn json_row<'a>(batch: &'a RecordBatch, schema: &SchemaRef) -> impl Fn(usize, &mut Vec<u8>) + use<'a> {
    let column = |(index, values): (usize, _)| {
        let mut key = vec![if index == 0 { b'{' } else { b',' }];
        write_json_string(schema.field(index).name().as_bytes(), &mut key);
        key.push(b':');
        (key, show_json(values))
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

/// Puts the cell at `buffer[start..]` in quotes, if it would not read back the same without.
fn quote(buffer: &mut Vec<u8>, start: usize, delimiter: u8) {
    let cell = &buffer[start..];
    if cell.is_empty()
        || cell.trim_ascii().len() < cell.len()
        || cell.iter().any(|byte| [delimiter, b'"', b'\n', b'\r'].contains(byte))
    {
        let cell = buffer.split_off(start);
        buffer.push(b'"');
        cell.into_iter().for_each(|byte| buffer.extend(&[byte, b'"'][..1 + usize::from(byte == b'"')]));
        buffer.push(b'"');
    }
}
