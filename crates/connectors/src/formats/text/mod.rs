//! Tables of text: CSV, JSON and raw lines.
//!
//! A sample from across the files settles the columns' types and spelling. Each file's own first
//! lines settle its layout: the separator and the header, or how its JSON values are set out.

mod arriving;
mod csv;
mod followed;
mod json;
mod lines;
mod partition;
mod raw;
mod rows;
mod sample;
mod search;
mod statistics;
mod survey;

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::{Field, Fields};
use encoding_rs::Encoding;
use tailrace_common::text::number::Point;
use tailrace_common::{Error, Result};
use tailrace_plan::source::{Notify, ScanRequest};

pub use self::arriving::Arriving;
pub use self::csv::{CopyReader, CsvOptions, CsvWriter, cells};
pub use self::lines::Lines;
pub use self::raw::fields as raw_fields;
use self::rows::RowOutcomes;
use self::sample::Sample;
pub use self::survey::survey;
use crate::api::Declaration;
use crate::formats::FileFormat;
use crate::formats::infer::{Hints, Reading, Tolerance};
use crate::formats::schema::RefusesUnknown;
use crate::io::decoding::{EncodingChoice, binary_format};

/// The longest line, CSV row or JSON value.
const MAX_RECORD_BYTES: usize = 64 << 20;

/// What a table's options say of its text.
#[derive(Clone)]
pub struct TextOptions {
    hints: Hints,
    encoding: Option<&'static Encoding>,
    csv: CsvOptions,
    /// If an option applies only to CSV, this is the error for text that turns out to be something else.
    needs_csv: Option<Error>,
    header: Option<bool>,
    /// True if the first record is left out, and is not taken as a header.
    ignores_first_line: bool,
    skip_lines: Option<u64>,
    follows: bool,
    starts_at_end: bool,
}

impl TextOptions {
    /// Returns the settings of a table that says only how its values are spelt.
    fn plain(hints: Hints) -> TextOptions {
        TextOptions {
            hints,
            encoding: None,
            csv: CsvOptions::default(),
            needs_csv: None,
            header: None,
            ignores_first_line: false,
            skip_lines: None,
            follows: false,
            starts_at_end: false,
        }
    }

    pub fn new(Declaration { options, zone, .. }: &Declaration) -> Result<TextOptions> {
        let settings = TextOptions {
            hints: Hints::new(options, *zone)?,
            encoding: options.parsed(
                "encoding",
                "give a name such as 'utf-8', 'utf-16' or 'windows-1252'",
                |label| Encoding::for_label_no_replacement(label.replace("latin-", "latin").as_bytes()),
            )?,
            csv: CsvOptions::new(options, "")?,
            needs_csv: options.misplaced(&CsvOptions::OF_ROWS, "JSON or raw lines"),
            ignores_first_line: options.flag("csv.ignore-first-line")?.unwrap_or(false),
            header: options.flag("header")?,
            skip_lines: options.count("skip_lines")?,
            follows: options.flag("follow")?.unwrap_or(false) && !options.is_remote(),
            starts_at_end: options.choice("scan.startup.mode", &["earliest-offset", "latest-offset"])?
                == Some("latest-offset"),
        };
        if settings.starts_at_end && !settings.follows {
            return Err(Error::query("a file that is read from its end must be followed")
                .hint("add follow = true")
                .near("latest-offset"));
        }
        Ok(settings)
    }
}

/// How one file sets out its records.
trait Layout: Send + Sync {
    /// Returns the position of the first record.
    fn start(&self) -> usize;

    /// Returns the byte that ends a line.
    fn newline(&self) -> u8;

    /// Returns true if records mostly start where lines do, so that a reader may begin anywhere on a guess.
    fn is_splittable(&self) -> bool {
        true
    }

    /// Takes bytes that start with a record, and returns the first end of a record at or after `target`. If there is
    /// none, it returns the last end before that, or else zero.
    fn cut(&self, bytes: &[u8], target: usize) -> usize {
        cut_lines(bytes, target, self.newline())
    }

    /// Checks the end of the input, whose last byte other than white space is given.
    fn check_end(&self, _last: Option<u8>) -> Result<()> {
        Ok(())
    }

    /// Adds whole records to a sample. `line` is the number of their first line, if known.
    fn sample(&self, bytes: &[u8], line: Option<u64>, sample: &mut Sample);

    /// Returns true if the file's header names a column that is not among those `known`.
    fn names_other_columns(&self, _known: &Fields) -> bool {
        false
    }

    fn as_json(&self) -> Option<json::Json> {
        None
    }

    /// Makes ready to decode the given columns.
    fn decoder(&self, columns: Arc<TextColumns>, notify: &dyn Fn(String)) -> Result<Box<Decoder>>;
}

/// Decodes whole records from a position in some bytes.
type Decoder = dyn Fn(&[u8], usize, &mut RowOutcomes) -> Result<Vec<arrow::array::ArrayRef>> + Send + Sync;

fn cut_lines(bytes: &[u8], target: usize, newline: u8) -> usize {
    let from = target.saturating_sub(1).min(bytes.len());
    let after = memchr::memchr(newline, &bytes[from..]).map(|at| from + at);
    after.or_else(|| memchr::memrchr(newline, &bytes[..from])).map_or(0, |at| at + 1)
}

/// Returns the byte that ends a line: `\n`, unless the text has only the `\r` of old Macs.
fn newline_of(head: &[u8]) -> u8 {
    if memchr::memchr(b'\n', head).is_none() && memchr::memchr(b'\r', head.trim_ascii_end()).is_some() {
        b'\r'
    } else {
        b'\n'
    }
}

/// The columns that a query reads.
struct TextColumns {
    fields: Vec<(Arc<Field>, Reading)>,
    /// All the columns that the table's text holds. `positions` says where the requested ones are among these.
    all: Fields,
    positions: Vec<usize>,
    /// The columns that come from the names of folders, whatever the text holds.
    folders: Fields,
    /// True if a JSON key may differ in case from its column, unless that column is among the `twins`.
    folds_case: bool,
    twins: Arc<HashSet<String>>,
    refuses_unknown: RefusesUnknown,
    tolerance: Tolerance,
    notify: Notify,
    /// True if decimal commas were inferred from files whose separator is not the comma.
    foreign_commas: bool,
    hints: Hints,
}

/// What is known of a table's text.
struct TextTable {
    settings: TextOptions,
    format: OnceLock<FileFormat>,
    /// The table's columns. This is empty while they are being inferred.
    fields: Fields,
    inferred: bool,
    folders: Fields,
    /// True if the files are named as logs are.
    is_named_log: bool,
    /// True if a sampled file had a separator that goes with decimal commas.
    comma_likely: bool,
    /// How each column is read. If a live input has had no rows yet, its first rows settle this.
    readings: OnceLock<Vec<Reading>>,
}

impl TextTable {
    /// Returns a table that declares its columns.
    fn new(settings: TextOptions, format: Option<FileFormat>, fields: Fields) -> TextTable {
        TextTable {
            settings,
            format: format.map(OnceLock::from).unwrap_or_default(),
            fields,
            inferred: false,
            folders: Fields::empty(),
            is_named_log: false,
            comma_likely: false,
            readings: OnceLock::new(),
        }
    }

    /// Returns how the encoding of a file with no byte-order mark is chosen. JSON is UTF-8 by its definition.
    fn encoding_choice(&self) -> EncodingChoice {
        let may_guess = self.format.get() != Some(&FileFormat::Json);
        match self.settings.encoding {
            Some(encoding) => EncodingChoice::Given(encoding),
            None if self.settings.hints.is_legacy => EncodingChoice::Stored { may_guess },
            None if may_guess => EncodingChoice::Detected,
            None => EncodingChoice::Given(encoding_rs::UTF_8),
        }
    }

    /// Guesses the format of text whose options and file names do not say.
    fn guess_format(&self, head: &[u8], start: usize, newline: u8, ended: bool) -> FileFormat {
        let TextOptions { csv, header, ignores_first_line, .. } = &self.settings;
        let may_be_log = match self.inferred {
            true => self.fields.is_empty() || raw::fields(&Fields::empty()).is_ok_and(|line| line == self.fields),
            false => self.is_named_log && raw::fields(&self.fields).is_ok(),
        };
        let is_json = if self.is_named_log && may_be_log { json::is_json_log } else { json::is_json };
        if is_json(&head[start..]) {
            FileFormat::Json
        } else if may_be_log
            && !self.settings.hints.is_legacy
            && !(csv.is_given() || header.is_some() || *ignores_first_line)
            && csv::is_log(head, start, newline, ended, self, self.is_named_log)
        {
            FileFormat::Raw
        } else {
            FileFormat::Csv
        }
    }

    /// Infers the layout of a file that starts with `head`, which is the whole file if `ended` is true.
    fn layout(&self, head: &[u8], ended: bool) -> Result<Box<dyn Layout>> {
        let mut start = if head.starts_with(b"\xef\xbb\xbf") { 3 } else { 0 };
        let newline = newline_of(head);
        for _ in 0..self.settings.skip_lines.unwrap_or(0).min(head.len() as u64) {
            start = memchr::memchr(newline, &head[start..]).map_or(head.len(), |at| start + at + 1);
        }
        if let Some(kind) = binary_format(head) {
            let cure = "unpack or convert it first; Parquet and Arrow are read from files, by their extension or the option format";
            return Err(Error::data(format!("this is {kind}, not text")).hint(cure));
        }
        // No header or JSON value starts with a NUL beside another byte. A table that names its encoding is taken at
        // its word.
        if matches!(head, [1..=0xff, 0, ..] | [0, 1..=0xff, ..])
            && self.settings.encoding.is_none()
            && !self.settings.hints.is_legacy
        {
            return Err(Error::data("the text has NUL bytes between its characters, as UTF-16 and UTF-32 do")
                .hint("if it is UTF-16 with no byte-order mark, set the option encoding to 'utf-16le' or 'utf-16be'")
                .hint("convert UTF-32 to UTF-8 first"));
        }
        Ok(match self.format.get_or_init(|| self.guess_format(head, start, newline, ended)) {
            FileFormat::Json | FileFormat::Raw if let Some(error) = &self.settings.needs_csv => {
                return Err(error.clone());
            }
            FileFormat::Json => Box::new(json::Json::sniff(head, start, newline)),
            FileFormat::Raw => Box::new(raw::Raw { start, newline }),
            _ => Box::new(csv::sniff(head, start, newline, ended, self)?),
        })
    }

    /// Returns how a request's columns are read. Fails if the sample has left one of them in doubt.
    fn columns(&self, readings: &[Reading], request: &ScanRequest) -> Result<Arc<TextColumns>> {
        let column = |index: &usize| {
            let reading = &readings[*index];
            reading.notice.iter().for_each(|notice| (request.notify)(notice.clone()));
            reading.doubt.clone().map_or_else(|| Ok((self.fields[*index].clone(), reading.clone())), Err)
        };
        let fields = request.columns.iter().map(column).collect::<Result<_>>()?;
        let commas = |index: &usize| {
            self.fields[*index].data_type().is_numeric() && readings[*index].spelling.point == Point::Comma
        };
        let foreign_commas =
            self.comma_likely && self.settings.hints.point.is_none() && request.columns.iter().any(commas);
        Ok(Arc::new(TextColumns {
            fields,
            all: self.fields.clone(),
            positions: request.columns.clone(),
            folders: self.folders.clone(),
            // Inferred columns are spelt as their keys are, and another spelling is another column.
            folds_case: !self.inferred,
            twins: readings.first().map(|reading| reading.twins.clone()).unwrap_or_default(),
            refuses_unknown: RefusesUnknown::new(request, self.fields.len(), self.inferred),
            tolerance: Tolerance::new(&self.settings.hints, &request.notify),
            notify: request.notify.clone(),
            foreign_commas,
            hints: self.settings.hints.clone(),
        }))
    }
}
