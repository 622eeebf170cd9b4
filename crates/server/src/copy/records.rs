//! Finds the rows and cells in a `COPY`'s bytes, which arrive in pieces cut anywhere.

use std::ops::Range;

use super::{Format, HEADER, Options};
use crate::error::{ClientError, Result, code};
use crate::wire::MAX_MESSAGE_BYTES;

pub struct Records<'a> {
    options: &'a Options,
    input: Vec<u8>,
    /// Where the next row starts.
    start: usize,
    /// How far the search for its end has come, and whether that is inside quotes.
    searched: usize,
    is_quoted: bool,
    awaits_header: bool,
    has_ended: bool,
    /// The latest row's cells, as ranges of `bytes`.
    cells: Vec<Option<Range<usize>>>,
    bytes: Vec<u8>,
}

impl<'a> Records<'a> {
    pub fn new(options: &'a Options) -> Records<'a> {
        Records {
            options,
            input: vec![],
            start: 0,
            searched: 0,
            is_quoted: false,
            awaits_header: options.has_header || options.format == Format::Binary,
            has_ended: false,
            cells: vec![],
            bytes: vec![],
        }
    }

    pub fn feed(&mut self, piece: &[u8]) -> Result<()> {
        self.input.drain(..self.start);
        (self.searched, self.start) = (self.searched - self.start, 0);
        if self.input.len() > MAX_MESSAGE_BYTES {
            let message = format!("a row is longer than the limit of {} MB", MAX_MESSAGE_BYTES >> 20);
            return Err(ClientError::new(code::LIMIT, message));
        }
        if !self.has_ended || self.options.format == Format::Binary {
            self.input.extend_from_slice(piece);
        }
        Ok(())
    }

    /// Lets a last line go without its line end.
    pub fn close(&mut self) {
        if self.options.format != Format::Binary && self.has_remains() {
            self.input.push(b'\n');
        }
    }

    /// Whether a part of a row is left.
    pub fn has_remains(&self) -> bool {
        !self.has_ended && self.start < self.input.len()
    }

    /// The latest row's cells, of which NULLs have no bytes.
    pub fn cells(&self) -> impl ExactSizeIterator<Item = Option<&[u8]>> {
        self.cells.iter().map(|cell| cell.clone().map(|range| &self.bytes[range]))
    }

    /// Moves to the next row, if all of it has come.
    pub fn advance(&mut self) -> Result<bool> {
        while !self.has_ended {
            self.cells.clear();
            self.bytes.clear();
            let found = match self.options.format {
                Format::Binary if self.awaits_header => self.binary_header()?,
                Format::Binary => self.binary_row(),
                _ => self.line()?,
            };
            let Some(end) = found else { break };
            (self.start, self.searched) = (end, end);
            if !std::mem::take(&mut self.awaits_header) && !self.has_ended {
                return Ok(true);
            }
        }
        if self.has_ended && self.options.format == Format::Binary && self.start < self.input.len() {
            return Err(ClientError::new(code::BAD_COPY, "there is data after the end of a binary COPY"));
        }
        Ok(false)
    }

    /// Returns where it ends, as do the readers of rows.
    fn binary_header(&self) -> Result<Option<usize>> {
        const LENGTH: usize = HEADER.len();
        let Some(header @ [.., a, b, c, d]) = self.input.first_chunk::<LENGTH>() else { return Ok(None) };
        if !header.starts_with(&HEADER[..LENGTH - 8]) {
            return Err(ClientError::new(code::BAD_COPY, "the data does not start as a binary COPY does"));
        }
        Ok(Some(LENGTH + u32::from_be_bytes([*a, *b, *c, *d]) as usize).filter(|end| *end <= self.input.len()))
    }

    fn binary_row(&mut self) -> Option<usize> {
        let row = &self.input[self.start..];
        let (count, mut end) = (i16::from_be_bytes(*row.first_chunk()?), 2);
        self.has_ended = count == -1;
        for _ in 0..count {
            let length = usize::try_from(i32::from_be_bytes(*row.get(end..)?.first_chunk()?)).ok();
            self.cells.push(length.map(|length| end + 4..end + 4 + length));
            end += 4 + length.unwrap_or(0);
        }
        self.bytes.extend(row.get(..end)?);
        Some(self.start + end)
    }

    fn line(&mut self) -> Result<Option<usize>> {
        let (options, rest) = (self.options, &self.input[self.searched..]);
        let end = match options.find(b'\n', rest, &mut self.is_quoted) {
            Ok(at) => self.searched + at,
            Err(searched) => {
                self.searched += searched;
                return Ok(None);
            }
        };
        let line = &self.input[self.start..end];
        let mut line = line.strip_suffix(b"\r").unwrap_or(line);
        if line.contains(&b'\r') && options.find(b'\r', line, &mut false).is_ok() {
            let error = ClientError::new(code::BAD_COPY, "a carriage return stands inside a line");
            return Err(error.hint("end lines with a line feed; in a value, quote or escape it"));
        }
        self.has_ended = line == b"\\.";
        loop {
            let cut = options.find(options.delimiter, line, &mut false).ok();
            let (cell, start) = (&line[..cut.unwrap_or(line.len())], self.bytes.len());
            match options.format {
                Format::Csv => options.unquote(cell, &mut self.bytes),
                _ => unescape(cell, &mut self.bytes),
            }
            self.cells.push((cell != options.null.as_bytes()).then_some(start..self.bytes.len()));
            let Some(cut) = cut else { return Ok(Some(end + 1)) };
            line = &line[cut + 1..];
        }
    }
}

impl Options {
    /// Where `wanted` first stands by itself, or else how far the text could be searched.
    fn find(&self, wanted: u8, text: &[u8], is_quoted: &mut bool) -> std::result::Result<usize, usize> {
        let (is_csv, mut at) = (self.format == Format::Csv, 0);
        while let Some(&byte) = text.get(at) {
            let escapes = if is_csv { *is_quoted && byte == self.escape && byte != self.quote } else { byte == b'\\' };
            if escapes && at + 1 == text.len() {
                break;
            }
            if byte == wanted && !*is_quoted {
                return Ok(at);
            }
            *is_quoted ^= is_csv && byte == self.quote;
            at += 1 + usize::from(escapes);
        }
        Err(at)
    }

    fn unquote(&self, mut cell: &[u8], out: &mut Vec<u8>) {
        let mut is_quoted = false;
        while let Some(&byte) = cell.split_off_first() {
            let next = cell.first().filter(|next| [self.quote, self.escape].contains(next));
            if is_quoted && byte == self.escape && next.is_some() {
                out.extend(cell.split_off_first());
            } else if byte == self.quote {
                is_quoted = !is_quoted;
            } else {
                out.push(byte);
            }
        }
    }
}

/// Reads the backslash escapes of COPY's text format.
pub fn unescape(mut text: &[u8], out: &mut Vec<u8>) {
    let number = |digits: &[u8], radix: u32, most: usize| {
        let digits = digits.iter().take(most).map_while(|digit| char::from(*digit).to_digit(radix));
        let (value, count) = digits.fold((0, 0), |(value, count), digit| (value * radix + digit, count + 1));
        (value as u8, count)
    };
    loop {
        let (byte, length) = match text {
            [] => return,
            [b'\\', b'0'..=b'7', ..] => {
                let (byte, digits) = number(&text[1..], 8, 3);
                (byte, 1 + digits)
            }
            [b'\\', b'x', digit, ..] if digit.is_ascii_hexdigit() => {
                let (byte, digits) = number(&text[2..], 16, 2);
                (byte, 2 + digits)
            }
            [b'\\', letter, ..] => {
                (b"btnvfr".iter().position(|known| known == letter).map_or(*letter, |at| 8 + at as u8), 2)
            }
            [byte, ..] => (*byte, 1),
        };
        out.push(byte);
        text = &text[length..];
    }
}
