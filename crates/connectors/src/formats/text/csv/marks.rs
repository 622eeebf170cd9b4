//! Infers a file's quote, escape and comment character. Each differs from the usual only on the evidence of the file.

use tailrace_common::text::is_null_word;

use super::dialect::{Dialect, Escape};
use super::sniff::{SniffedRow, header_by_looks, kind, rows, usual_width};
use crate::formats::infer::{Hints, Kind};
use crate::formats::text::TextTable;
use crate::io::decoding::HEAD_BYTES;

const BACKSLASH: Escape = Escape { byte: b'\\', is_everywhere: false };

/// The first bytes of a file, whose text starts at `start`. They are the whole file if `ended` is true.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub bytes: &'a [u8],
    pub start: usize,
    pub ended: bool,
}

/// What a dialect makes of a head.
#[derive(Default)]
struct Trial {
    /// These two count the records with broken quotes, and those that span lines.
    broken: usize,
    spanning: usize,
    /// The number of cells of each record that is not blank.
    widths: Vec<usize>,
}

impl Head<'_> {
    fn trial(self, dialect: Dialect) -> Trial {
        let mut at = self.start;
        let mut cells = vec![];
        let mut trial = Trial::default();
        while at < self.bytes.len() {
            let record = dialect.split(self.bytes, at, &mut cells);
            // The last record may be broken only because the head ends in it.
            if record.closed || self.ended || self.bytes.len() < HEAD_BYTES {
                trial.broken += usize::from(record.flaw.is_some());
                trial.spanning += usize::from(record.inner_lines > 0);
                trial.widths.extend((!cells.iter().all(|cell| cell.is_blank(self.bytes))).then_some(cells.len()));
            }
            at = record.next;
        }
        trial
    }

    /// Makes a backslash the escape if the quotes are broken without it, and far less so with it. Between tabs, makes
    /// quotes ordinary characters if they are broken or join lines, and each line by itself is a whole row.
    pub fn with_quoting(self, mut dialect: Dialect, table: &TextTable) -> Dialect {
        let Some(quote) = dialect.quote.filter(|quote| self.bytes.contains(quote)) else { return dialect };
        if table.settings.csv.escape.is_none() && memchr::memmem::find(self.bytes, &[BACKSLASH.byte, quote]).is_some() {
            let escaping = Dialect { escape: Some(BACKSLASH), ..dialect };
            if 2 * self.trial(escaping).broken < self.trial(dialect).broken {
                dialect = escaping;
            }
        }
        if table.settings.csv.quote.is_none() && dialect.delimiter == b'\t' && self.bytes.contains(&b'\t') {
            let quoted = self.trial(dialect);
            let plain = Dialect { quote: None, ..dialect };
            let is_even = |widths: Vec<usize>| widths.iter().all(|width| *width > 1 && *width == widths[0]);
            if quoted.broken + quoted.spanning > 0 && is_even(self.trial(plain).widths) {
                dialect = plain;
            }
        }
        dialect
    }

    /// Makes `#` the start of a comment, if some line with it cannot be a row and none among the rows can.
    ///
    /// A line cannot be a row if it has too few cells. Nor can it if a space follows the `#`, and the other lines are a
    /// header above a first column of numbers or times.
    pub fn with_comments(self, dialect: Dialect, table: &TextTable) -> Dialect {
        let Head { bytes, start, ended } = self;
        let starts_line = |at: usize| at == start || (at > start && bytes[at - 1] == dialect.newline);
        if table.settings.csv.comment.is_some() || !memchr::memchr_iter(b'#', bytes).any(starts_line) {
            return dialect;
        }
        let others = rows(bytes, start, Dialect { comment: Some(b'#'), ..dialect }, ended);
        let guess = Dialect {
            comment: Some(b'#'),
            least_data_cells: usual_width(&others).0,
            has_spaced_comments: starts_with_values(&others, &table.settings.hints),
            ..dialect
        };
        let mut at = start;
        let mut cells = vec![];
        let mut has_comment = false;
        while at < bytes.len() {
            let record = guess.split(bytes, at, &mut cells);
            if bytes[at] == b'#' && !cells.is_empty() && others.first().is_none_or(|first| first.start < at) {
                return dialect;
            }
            has_comment |= cells.is_empty() && (record.closed || ended);
            at = record.next;
        }
        if has_comment { guess } else { dialect }
    }
}

/// Returns true if rows are a header above a first column of numbers or times.
fn starts_with_values(rows: &[SniffedRow], hints: &Hints) -> bool {
    let is_value = |row: &SniffedRow| matches!(kind(&row.cells[0], hints), Kind::Number | Kind::Time);
    rows.len() > 1
        && header_by_looks(rows, hints) == Some(0)
        && rows[1..].iter().any(is_value)
        && rows[1..].iter().all(|row| is_value(row) || is_null_word(row.cells[0].as_bytes()))
}
