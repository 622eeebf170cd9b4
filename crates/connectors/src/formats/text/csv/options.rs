//! The options that say how CSV is spelt, under our names and under Flink's.

use tailrace_common::{Error, Result};

use super::dialect::{Dialect, Escape};
use crate::api::Options;

/// What a table says of its CSV. What it leaves unsaid is inferred from a file, or else is as RFC 4180 has it.
#[derive(Clone, Default)]
pub struct CsvOptions {
    pub delimiter: Option<u8>,
    /// For the quote, the escape and the comment, `Some(None)` says that there is no such character.
    pub quote: Option<Option<u8>>,
    pub escape: Option<Option<Escape>>,
    pub comment: Option<Option<u8>>,
    /// The text of NULL.
    pub null: Option<Vec<u8>>,
    /// True if a record whose cells are all empty is left out, and false if it is a row of NULLs.
    pub skips_empty_rows: Option<bool>,
}

/// Reads one ASCII character, which may be written as `\t` or `\u0001`.
fn character(value: &str) -> Option<u8> {
    let byte = match value.as_bytes() {
        b"\\t" | b"tab" => b'\t',
        b"\\\\" => b'\\',
        [b'\\', b'u', _, _, _, _] => u8::from_str_radix(&value[2..], 16).ok()?,
        [byte] => *byte,
        _ => return None,
    };
    (byte.is_ascii() && !b"\r\n".contains(&byte)).then_some(byte)
}

impl CsvOptions {
    /// The options that a user could expect to change the rows of another format too.
    pub const OF_ROWS: [&str; 6] =
        ["comment", "csv.allow-comments", "null", "csv.null-literal", "skip_empty_rows", "csv.ignore-first-line"];

    /// Reads a table's options. `prefix` is `key.` or `value.` for a part of a message, and is empty otherwise.
    pub fn new(options: &Options, prefix: &str) -> Result<CsvOptions> {
        let given = |names: &[&str]| options.given_as(prefix, names);
        let character_or_none = |name: &str| {
            options.parsed(name, "give one ASCII character, or '' for none", |value| match value {
                "" => Some(None),
                _ => character(value).filter(|byte| *byte != b' ').map(Some),
            })
        };
        let delimiter = given(&["delimiter", "csv.field-delimiter"])?;
        let delimiter = options.parsed(&delimiter, "give one ASCII character, or '\\t'", character)?;

        let mut quote = character_or_none(&given(&["quote", "csv.quote-character"])?)?;
        if options.flag(&given(&["csv.disable-quote-character"])?)? == Some(true) {
            if quote.flatten().is_some() {
                return Err(Error::query("the table has a quote character, and also disables it"));
            }
            quote = Some(None);
        }

        let name = given(&["escape", "csv.escape-character"])?;
        let is_everywhere = name.ends_with("escape-character") || quote == Some(None);
        let escape = character_or_none(&name)?.map(|byte| {
            let byte = byte.filter(|byte| Some(*byte) != quote.unwrap_or(Some(b'"')));
            byte.map(|byte| Escape { byte, is_everywhere })
        });

        let name = given(&["comment", "csv.allow-comments"])?;
        let comment = match name.ends_with("allow-comments") {
            true => options.flag(&name)?.map(|allows| allows.then_some(b'#')),
            false => character_or_none(&name)?,
        };

        let name = given(&["null", "csv.null-literal"])?;
        let null = options.parsed(&name, "give text with no separator, quote, line end or padding", |value| {
            let specials = [delimiter, quote.unwrap_or(Some(b'"')), Some(b'\n'), Some(b'\r')];
            let is_plain = value.trim_ascii() == value && !value.bytes().any(|byte| specials.contains(&Some(byte)));
            is_plain.then(|| value.as_bytes().to_vec())
        })?;
        let null = null.filter(|null| !null.is_empty());

        let skips_empty_rows = options.flag(&given(&["skip_empty_rows"])?)?;
        let told = CsvOptions { delimiter, quote, escape, comment, null, skips_empty_rows };
        let Dialect { quote, escape, comment, .. } = told.dialect(b',', b'\n');
        let mut all =
            Vec::from_iter([delimiter, quote, escape.map(|escape| escape.byte), comment].into_iter().flatten());
        all.sort_unstable();
        if all.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err(Error::query(
                "the delimiter, the quote, the escape and the comment must be different characters",
            ));
        }
        Ok(told)
    }

    /// Returns true if the table says anything that only CSV has.
    pub fn is_given(&self) -> bool {
        self.delimiter.is_some()
            || self.quote.is_some()
            || self.escape.is_some()
            || self.comment.is_some()
            || self.null.is_some()
    }

    /// Returns the dialect that these options give, with `delimiter` if they name none.
    pub fn dialect(&self, delimiter: u8, newline: u8) -> Dialect {
        Dialect {
            delimiter: self.delimiter.unwrap_or(delimiter),
            newline,
            quote: self.quote.unwrap_or(Some(b'"')),
            escape: self.escape.flatten(),
            comment: self.comment.flatten(),
            least_data_cells: usize::MAX,
            has_spaced_comments: false,
        }
    }
}
