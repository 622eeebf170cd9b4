//! The options of a `COPY`, and how `COPY ... TO STDOUT` writes rows under them.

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
    /// The character that escapes a quote inside quotes.
    pub escape: u8,
}

impl Options {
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

    /// Puts the CSV value at `start` in quotes, if it would not read back the same without them.
    fn quote(&self, out: &mut Vec<u8>, start: usize) {
        let cell = &out[start..];
        let special = [self.delimiter, self.quote, b'\n', b'\r'];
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

    /// Escapes the special characters in the value at `start`, for the text format.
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
