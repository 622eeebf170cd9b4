//! Writes records that read back as the same values under the same options.

use arrow::array::{Array, RecordBatch};
use tailrace_common::error::quoted;
use tailrace_common::text::show;
use tailrace_common::{Error, Result};

use super::CsvOptions;
use super::dialect::Dialect;
use super::sniff::DELIMITERS;

/// How records are written.
#[derive(Clone)]
pub struct CsvWriter {
    dialect: Dialect,
    null: Vec<u8>,
    /// For each byte, whether a cell that holds it needs quotes or escapes.
    is_special: [bool; 256],
    quotes_any_delimiter: bool,
}

impl Default for CsvWriter {
    fn default() -> Self {
        CsvWriter::new(&CsvOptions::default(), b',')
    }
}

impl CsvWriter {
    /// Returns a writer for a table's options, which uses `delimiter` if those name none.
    pub fn new(options: &CsvOptions, delimiter: u8) -> CsvWriter {
        let dialect = options.dialect(delimiter, b'\n');
        let mut is_special = [false; 256];
        let escape = dialect.escape.filter(|escape| escape.is_everywhere).map(|escape| escape.byte);
        for byte in [Some(dialect.delimiter), Some(b'\n'), Some(b'\r'), dialect.quote, escape].into_iter().flatten() {
            is_special[usize::from(byte)] = true;
        }
        CsvWriter { dialect, null: options.null.clone().unwrap_or_default(), is_special, quotes_any_delimiter: false }
    }

    /// Also quotes what a reader could take for the separator. A file of one column needs that, since it has none.
    /// Spaces are quoted only in the header, which is enough to rule them out.
    pub fn quoting_any_delimiter(mut self) -> CsvWriter {
        self.quotes_any_delimiter = self.dialect.quote.is_some();
        for byte in DELIMITERS {
            self.is_special[usize::from(byte)] |= self.quotes_any_delimiter;
        }
        self
    }

    /// Appends a header, with its line end.
    pub fn header<'a>(&self, names: impl Iterator<Item = &'a String>, out: &mut Vec<u8>) -> Result<()> {
        let mut writer = self.clone();
        writer.is_special[usize::from(b' ')] |= self.quotes_any_delimiter;
        for name in names {
            let start = out.len();
            out.extend(name.bytes());
            writer.protect(out, start)?;
            out.push(self.dialect.delimiter);
        }
        out.pop();
        out.push(b'\n');
        Ok(())
    }

    /// Returns a function that appends a row as a record, with no line end.
    pub fn rows<'a>(&self, batch: &'a RecordBatch) -> impl Fn(usize, &mut Vec<u8>) -> Result<()> + use<'a> {
        let Dialect { delimiter, quote, escape, comment, .. } = self.dialect;
        let is_usual = delimiter == b',' && quote == Some(b'"') && escape.is_none() && comment.is_none();
        let column = |column: &'a arrow::array::ArrayRef| {
            let is_number = column.data_type().is_numeric() || column.data_type().is_temporal();
            (show(column), column.logical_nulls(), is_number)
        };
        let columns = Vec::from_iter(batch.columns().iter().map(column));
        let writer = self.clone();
        move |row, out| {
            for (show, nulls, is_number) in &columns {
                if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                    let start = out.len();
                    show(row, out);
                    if *is_number && !writer.null.is_empty() && out[start..] == writer.null {
                        return Err(taken_for_null(&writer.null));
                    } else if !(*is_number && is_usual) {
                        writer.protect(out, start)?;
                    }
                } else {
                    out.extend(&writer.null);
                }
                out.push(delimiter);
            }
            out.pop();
            Ok(())
        }
    }

    /// Quotes or escapes the cell at `out[start..]`, if it would not read back the same otherwise.
    #[inline]
    fn protect(&self, out: &mut Vec<u8>, start: usize) -> Result<()> {
        let cell = &out[start..];
        let is_plain = !cell.is_empty()
            && cell != self.null
            && cell.trim_ascii().len() == cell.len()
            && cell.first() != self.dialect.comment.as_ref()
            && !cell.iter().any(|byte| self.is_special[usize::from(*byte)]);
        if is_plain {
            return Ok(());
        }
        let cell = out.split_off(start);
        let Some(quote) = self.dialect.quote else { return self.escape(&cell, out) };
        let escape = self.dialect.escape.map_or(quote, |escape| escape.byte);
        out.push(quote);
        for byte in cell {
            out.extend((byte == quote || byte == escape).then_some(escape));
            out.push(byte);
        }
        out.push(quote);
        Ok(())
    }

    /// Appends a cell where there are no quotes. With no escape either, padding is written as it is.
    fn escape(&self, cell: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        for (at, byte) in cell.iter().enumerate() {
            let is_special = self.is_special[usize::from(*byte)] || (at == 0 && Some(*byte) == self.dialect.comment);
            let is_padding = byte.is_ascii_whitespace() && (at == 0 || at + 1 == cell.len());
            match self.dialect.escape {
                Some(escape) if is_special || is_padding => out
                    .extend([escape.byte, b"\n\r\t".iter().position(|end| end == byte).map_or(*byte, |at| b"nrt"[at])]),
                None if is_special => {
                    return Err(Error::data(format!("{} cannot be written with no quote", quoted(cell)))
                        .hint("give the option quote or the option escape"));
                }
                _ => out.push(*byte),
            }
        }
        if !cell.is_empty() && out[start..] == self.null { Err(taken_for_null(cell)) } else { Ok(()) }
    }
}

fn taken_for_null(value: &[u8]) -> Error {
    Error::data(format!("the value {} would read back as NULL", quoted(value))).hint("choose another text for NULL")
}
