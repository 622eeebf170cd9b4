//! Reads the text and CSV formats of PostgreSQL's `COPY`, which the server takes from its clients.
//!
//! Nothing is inferred or trimmed here, and NULL is a cell that is written just as the option `NULL` says.

use std::borrow::Cow;

use tailrace_common::{Error, Result};

use super::dialect::{Cell, Dialect, Escape};

/// Splits the data of a `COPY` into rows and values.
pub struct CopyReader {
    dialect: Dialect,
    null: Vec<u8>,
    /// The cells of the latest row.
    cells: Vec<Cell>,
}

impl CopyReader {
    /// Returns a reader of the text format, in which a backslash escapes any character.
    pub fn text(delimiter: u8, null: &str) -> CopyReader {
        CopyReader::new(delimiter, None, Some(Escape { byte: b'\\', is_everywhere: true }), null)
    }

    /// Returns a reader of CSV. Inside quotes, `escape` may stand before a quote or before itself.
    pub fn csv(delimiter: u8, quote: u8, escape: u8, null: &str) -> CopyReader {
        CopyReader::new(
            delimiter,
            Some(quote),
            (escape != quote).then_some(Escape { byte: escape, is_everywhere: false }),
            null,
        )
    }

    fn new(delimiter: u8, quote: Option<u8>, escape: Option<Escape>, null: &str) -> CopyReader {
        let dialect = Dialect {
            delimiter,
            newline: b'\n',
            quote,
            escape,
            comment: None,
            least_data_cells: 0,
            has_spaced_comments: false,
        };
        CopyReader { dialect, null: null.into(), cells: vec![] }
    }

    /// Takes a row off the front of `rest`, if its line end has arrived, and returns its text without the line end.
    pub fn take_row<'a>(&mut self, rest: &mut &'a [u8]) -> Result<Option<&'a [u8]>> {
        let record = self.dialect.split_verbatim(rest, &mut self.cells);
        if !record.closed {
            return Ok(None);
        }
        let row = &rest[..record.end];
        // A carriage return that is neither quoted nor escaped would end a record if it were the line end.
        if row.contains(&b'\r') && (Dialect { newline: b'\r', ..self.dialect }).split_verbatim(row, &mut vec![]).closed
        {
            return Err(Error::data("a carriage return stands inside a line")
                .hint("end lines with a line feed; in a value, quote or escape it"));
        }
        *rest = &rest[record.next..];
        Ok(Some(row))
    }

    /// Returns the values of the row that [`CopyReader::take_row`] has just returned, with `None` for NULL.
    pub fn values<'a>(&'a self, row: &'a [u8]) -> impl ExactSizeIterator<Item = Option<Cow<'a, [u8]>>> {
        self.cells.iter().map(move |cell| match (cell.verbatim(row), self.dialect.quote) {
            (written, _) if written == self.null => None,
            (written, _) if !cell.is_escaped => Some(written.into()),
            (written, Some(quote)) => {
                Some(unquote(written, quote, self.dialect.escape.map_or(quote, |escape| escape.byte)).into())
            }
            (written, None) => Some(unescape(written).into()),
        })
    }
}

/// Returns the value of a cell of CSV, any parts of which may be in quotes.
fn unquote(mut cell: &[u8], quote: u8, escape: u8) -> Vec<u8> {
    let mut value = Vec::with_capacity(cell.len());
    let mut is_quoted = false;
    while let Some(&byte) = cell.split_off_first() {
        if is_quoted && byte == escape && cell.first().is_some_and(|next| [quote, escape].contains(next)) {
            value.extend(cell.split_off_first());
        } else if byte == quote {
            is_quoted = !is_quoted;
        } else {
            value.push(byte);
        }
    }
    value
}

/// Returns the value of a cell of the text format, which has escapes such as `\t`, `\101` and `\x41`.
fn unescape(mut text: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(text.len());
    let number = |digits: &[u8], radix: u32, most: usize| {
        let digits = digits.iter().take(most).map_while(|digit| char::from(*digit).to_digit(radix));
        let (value, count) = digits.fold((0, 0), |(value, count), digit| (value * radix + digit, count + 1));
        (value as u8, count)
    };
    loop {
        let (byte, length) = match text {
            [] => return out,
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
