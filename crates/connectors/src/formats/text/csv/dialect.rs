//! Splits records into cells.
//!
//! In files and messages, a quote opens a cell only at its start, and cells with no quotes lose the spaces around them.
//! PostgreSQL's `COPY` is split *verbatim*: spaces count, and any part of a cell may be in quotes.

use std::borrow::Cow;
use tailrace_common::text::json::find_either;

/// The characters that have a meaning in one file. A run of spaces is one separator.
#[derive(Clone, Copy)]
pub struct Dialect {
    pub delimiter: u8,
    pub newline: u8,
    pub quote: Option<u8>,
    pub escape: Option<Escape>,
    /// A line that starts with this is a comment, unless it has at least `least_data_cells` cells.
    pub comment: Option<u8>,
    pub least_data_cells: usize,
    /// True if such a line is a comment however many cells it has, provided that a space follows the mark.
    pub has_spaced_comments: bool,
}

/// An escape character, which makes the next character an ordinary one.
#[derive(Clone, Copy)]
pub struct Escape {
    pub byte: u8,
    /// True if the escape works in every cell and before any character, and makes `n`, `r`, `t` and `0` control
    /// characters. Otherwise it works only inside quotes, before a quote or before itself.
    pub is_everywhere: bool,
}

/// Where a cell's text is, inside any quotes.
#[derive(Clone, Copy)]
pub struct Cell {
    start: u32,
    end: u32,
    pub is_quoted: bool,
    /// True if the cell has an escape or a doubled quote.
    pub is_escaped: bool,
}

/// A record that has been split. A comment is a record with no cells.
#[derive(Default)]
pub struct Record {
    /// The position at which the record's text ends. `next` is where the next record starts.
    pub end: usize,
    pub next: usize,
    /// True if a line end closed the record.
    pub closed: bool,
    /// The number of line ends inside the record's cells.
    pub inner_lines: u32,
    pub flaw: Option<&'static str>,
}

impl Cell {
    /// Returns the text as it is written, without its quotes or its padding.
    #[inline]
    pub fn written(self, bytes: &[u8]) -> &[u8] {
        let text = &bytes[self.start as usize..self.end as usize];
        if self.is_quoted { text } else { text.trim_ascii() }
    }

    /// Returns all the text of a cell that was split verbatim. `record` is the cell's record without its line end.
    #[inline]
    pub fn verbatim(self, record: &[u8]) -> &[u8] {
        &record[self.start as usize..record.len().min(self.end as usize)]
    }

    #[inline]
    pub fn text<'a>(self, bytes: &'a [u8], dialect: &Dialect) -> Cow<'a, [u8]> {
        if self.is_escaped { self.unescaped(bytes, dialect).into() } else { self.written(bytes).into() }
    }

    fn unescaped(self, bytes: &[u8], dialect: &Dialect) -> Vec<u8> {
        let mut rest = &bytes[self.start as usize..self.end as usize];
        // Padding is trimmed only after the last escaped character.
        let mut text = Vec::with_capacity(rest.len());
        let mut kept = 0;
        let quote = dialect.quote.filter(|_| self.is_quoted);
        while let [byte, after @ ..] = rest {
            let escape = dialect.escape.filter(|escape| escape.byte == *byte);
            let meant = after.first().and_then(|next| match escape {
                Some(Escape { is_everywhere: true, .. }) => {
                    Some(b"nrt0".iter().position(|letter| letter == next).map_or(*next, |at| b"\n\r\t\0"[at]))
                }
                Some(_) => (next == byte || Some(*next) == quote).then_some(*next),
                None => (Some(*byte) == quote).then_some(*next),
            });
            text.push(meant.unwrap_or(*byte));
            rest = &after[usize::from(meant.is_some())..];
            if meant.is_some() || self.is_quoted || !byte.is_ascii_whitespace() {
                kept = text.len();
            }
        }
        text.truncate(kept);
        text
    }

    #[inline]
    pub fn is_blank(self, bytes: &[u8]) -> bool {
        !self.is_quoted && bytes[self.start as usize..self.end as usize].trim_ascii_start().is_empty()
    }

    /// Returns true if the cell is blank, or has nothing between its quotes.
    #[inline]
    pub fn is_empty(self, bytes: &[u8]) -> bool {
        self.start == self.end || self.is_blank(bytes)
    }
}

impl Dialect {
    /// Splits the record at `at` into `cells`.
    #[inline]
    pub fn split(&self, bytes: &[u8], at: usize, cells: &mut Vec<Cell>) -> Record {
        self.split_record::<false>(bytes, at, cells)
    }

    /// Splits the first record into `cells` verbatim. Each cell includes its quotes, and counts as escaped if it has
    /// any.
    pub fn split_verbatim(&self, bytes: &[u8], cells: &mut Vec<Cell>) -> Record {
        self.split_record::<true>(bytes, 0, cells)
    }

    #[inline]
    fn split_record<const IS_VERBATIM: bool>(&self, bytes: &[u8], mut at: usize, cells: &mut Vec<Cell>) -> Record {
        let mut record = Record::default();
        cells.clear();
        if self.comment.is_some()
            && let Some(comment) = self.comment_at(bytes, at)
        {
            return comment;
        }
        let escape = self.escape.filter(|escape| escape.is_everywhere);
        loop {
            while !IS_VERBATIM && bytes.get(at) == Some(&b' ') {
                at += 1;
            }
            let start = at;
            if let Some(quote) = self.quote.filter(|_| IS_VERBATIM) {
                at = self.partly_quoted(bytes, at, quote, cells, &mut record);
            } else if let Some(quote) = self.quote.filter(|quote| bytes.get(at) == Some(quote)) {
                at = self.quoted(bytes, at, quote, cells, &mut record);
            } else if let Some(escape) = escape {
                at = self.escaped(bytes, at, escape.byte, cells, &mut record);
            } else {
                at = find_either(bytes, at, self.delimiter, self.newline);
                cells.push(Cell { start: start as u32, end: at as u32, is_quoted: false, is_escaped: false });
            }
            if bytes.get(at) != Some(&self.delimiter) {
                record.closed = at < bytes.len();
                record.next = bytes.len().min(at + 1);
                record.end = at - usize::from(at > start && bytes[at - 1] == b'\r');
                return record;
            }
            at += 1;
        }
    }

    fn comment_at(&self, bytes: &[u8], at: usize) -> Option<Record> {
        let rest = bytes.get(at..).filter(|rest| rest.first() == self.comment.as_ref())?;
        let line = &rest[..memchr::memchr(self.newline, rest).unwrap_or(rest.len())];
        let end = at + line.len();
        let record = Record { end, next: bytes.len().min(end + 1), closed: end < bytes.len(), ..Record::default() };
        let is_spaced = self.has_spaced_comments && line.get(1).is_none_or(u8::is_ascii_whitespace);
        (is_spaced || memchr::memchr_iter(self.delimiter, line).count() + 1 < self.least_data_cells).then_some(record)
    }

    /// Returns the position of the quote that closes the one at `open`, or else the end, and whether there is an escape
    /// or a doubled quote between them.
    #[inline(always)]
    fn closing_quote(&self, bytes: &[u8], open: usize, quote: u8, record: &mut Record) -> (usize, bool) {
        let mut at = open + 1;
        let mut is_escaped = false;
        let escape = self.escape.map_or(quote, |escape| escape.byte);
        while let Some(found) = memchr::memchr3(quote, escape, self.newline, &bytes[at..]).map(|found| at + found) {
            let byte = bytes[found];
            let next = bytes.get(found + 1).copied();
            at = found + 1;
            if byte == self.newline {
                record.inner_lines += 1;
            } else if byte == quote && next != Some(quote) {
                return (found, is_escaped);
            } else {
                is_escaped = true;
                at += usize::from(next == Some(quote) || next == Some(escape));
            }
        }
        record.flaw = Some("a quote is never closed");
        (bytes.len(), is_escaped)
    }

    /// Takes the cell at `start`, any parts of which may be in quotes, and returns where it ends.
    fn partly_quoted(
        &self,
        bytes: &[u8],
        start: usize,
        quote: u8,
        cells: &mut Vec<Cell>,
        record: &mut Record,
    ) -> usize {
        let mut at = start;
        loop {
            let end =
                at + memchr::memchr3(quote, self.delimiter, self.newline, &bytes[at..]).unwrap_or(bytes.len() - at);
            if bytes.get(end) != Some(&quote) {
                cells.push(Cell { start: start as u32, end: end as u32, is_quoted: false, is_escaped: at > start });
                return end;
            }
            at = bytes.len().min(self.closing_quote(bytes, end, quote, record).0 + 1);
        }
    }

    /// Takes the quoted cell at `open`, and returns where it ends.
    fn quoted(&self, bytes: &[u8], open: usize, quote: u8, cells: &mut Vec<Cell>, record: &mut Record) -> usize {
        let (close, is_escaped) = self.closing_quote(bytes, open, quote, record);
        cells.push(Cell { start: open as u32 + 1, end: close as u32, is_quoted: true, is_escaped });
        if close == bytes.len() {
            return close;
        }
        let end = find_either(bytes, close + 1, self.delimiter, self.newline);
        if !bytes[close + 1..end].trim_ascii().is_empty() {
            record.flaw = Some("text follows a closing quote");
        }
        end
    }

    /// Takes the cell at `start`, which has no quotes and may have escapes, and returns where it ends.
    fn escaped(&self, bytes: &[u8], start: usize, escape: u8, cells: &mut Vec<Cell>, record: &mut Record) -> usize {
        let mut at = start;
        let mut is_escaped = false;
        loop {
            at += memchr::memchr3(escape, self.delimiter, self.newline, &bytes[at..]).unwrap_or(bytes.len() - at);
            if bytes.get(at) != Some(&escape) {
                cells.push(Cell { start: start as u32, end: at as u32, is_quoted: false, is_escaped });
                return at;
            }
            record.inner_lines += u32::from(bytes.get(at + 1) == Some(&self.newline));
            at = bytes.len().min(at + 2);
            is_escaped = true;
        }
    }

    /// Returns the first place at which a line end may stop being the end of a record.
    pub fn first_special(&self, bytes: &[u8]) -> Option<usize> {
        match (self.quote, self.escape) {
            (Some(quote), Some(escape)) => memchr::memchr2(quote, escape.byte, bytes),
            (quote, escape) => memchr::memchr(quote.or(escape.map(|escape| escape.byte))?, bytes),
        }
    }
}
