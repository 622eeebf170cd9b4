//! The options of a `COPY`, and the lines that they make of rows.

use tailrace_plan::settings::{choice, flag};

use crate::command::Reader;
use crate::failure::{Failure, Result, code};
use crate::lexer::Kind;
use crate::values::Writer;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Text,
    Csv,
    Binary,
}

pub struct Options {
    pub format: Format,
    pub has_header: bool,
    pub delimiter: u8,
    pub null: String,
    pub quote: u8,
    /// What stands before a quote inside quotes.
    pub escape: u8,
}

impl Options {
    /// Reads `(FORMAT csv, HEADER)`, or the older `CSV HEADER`.
    pub fn read(reader: &mut Reader) -> Result<Options> {
        let (mut format, mut has_header, mut delimiter, mut null, mut quote, mut escape) =
            (Format::Text, false, None, None, b'"', None);
        reader.take("with");
        let in_brackets = reader.take("(");
        while let Some(name) = reader.take_kind(&[Kind::Word]) {
            reader.take("as");
            match name.as_str() {
                "csv" => format = Format::Csv,
                "binary" => format = Format::Binary,
                "format" => {
                    format = match choice("FORMAT", &reader.value()?, &["text", "csv", "binary"])? {
                        "text" => Format::Text,
                        "csv" => Format::Csv,
                        _ => Format::Binary,
                    }
                }
                "header" | "freeze" => {
                    let value = in_brackets.then(|| reader.value().ok()).flatten();
                    has_header |= value.map_or(Ok(true), |value| flag(&name, &value))? && name == "header";
                }
                "delimiter" => delimiter = Some(character(&name, reader)?),
                "quote" => quote = character(&name, reader)?,
                "escape" => escape = Some(character(&name, reader)?),
                "null" => null = Some(reader.value()?),
                "encoding" => _ = choice("ENCODING", &reader.value()?, &["utf8", "utf-8"])?,
                _ => return Err(Failure::unsupported(&format!("the COPY option {}", name.to_uppercase()))),
            }
            reader.take(",");
        }
        if in_brackets {
            reader.expect(")")?;
        }
        let is_csv = format == Format::Csv;
        let delimiter = delimiter.unwrap_or(if is_csv { b',' } else { b'\t' });
        let clashes = if is_csv { delimiter == quote } else { delimiter == b'\\' || delimiter.is_ascii_alphanumeric() };
        if clashes {
            return Err(Failure::new(code::BAD_SETTING, format!("the delimiter cannot be {}", char::from(delimiter))));
        }
        let null = null.unwrap_or_else(|| if is_csv { "" } else { "\\N" }.into());
        Ok(Options { format, has_header, delimiter, null, quote, escape: escape.unwrap_or(quote) })
    }

    /// Appends a row as text or CSV.
    pub fn write_line(&self, columns: &[Writer], row: usize, out: &mut Vec<u8>) {
        for column in columns {
            let start = out.len();
            match (column.write(row, out), self.format) {
                (false, _) => out.extend(self.null.bytes()),
                (true, Format::Csv) => self.quote(out, start),
                (true, _) => self.escape(out, start),
            }
            out.push(self.delimiter);
        }
        out.pop();
        out.push(b'\n');
    }

    fn quote(&self, out: &mut Vec<u8>, start: usize) {
        let (cell, special) = (&out[start..], [self.delimiter, self.quote, b'\n', b'\r']);
        if cell == self.null.as_bytes() || cell == b"\\." || cell.iter().any(|byte| special.contains(byte)) {
            let cell = out.split_off(start);
            out.push(self.quote);
            for byte in cell {
                out.extend(
                    (byte == self.quote || byte == self.escape).then_some(self.escape).into_iter().chain([byte]),
                );
            }
            out.push(self.quote);
        }
    }

    fn escape(&self, out: &mut Vec<u8>, start: usize) {
        let is_special = |byte: &u8| matches!(byte, 8..=13 | b'\\') || *byte == self.delimiter;
        if out[start..].iter().any(is_special) {
            for byte in out.split_off(start) {
                match byte {
                    8..=13 => out.extend([b'\\', b"btnvfr"[usize::from(byte - 8)]]),
                    _ if is_special(&byte) => out.extend([b'\\', byte]),
                    _ => out.push(byte),
                }
            }
        }
    }
}

fn character(option: &str, reader: &mut Reader) -> Result<u8> {
    match reader.value()?.as_bytes() {
        [byte] if !matches!(byte, b'\n' | b'\r') => Ok(*byte),
        _ => {
            Err(Failure::new(code::BAD_SETTING, format!("{} must be one byte, and no line end", option.to_uppercase())))
        }
    }
}
