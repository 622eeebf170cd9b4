//! Reads the requested cells of CSV records into columns.

mod copy;
mod dialect;
mod marks;
mod options;
mod sniff;
mod write;

use std::borrow::Cow;
use std::sync::{Arc, Once};

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, Fields};
use tailrace_common::error::counted;
use tailrace_common::names::{match_names, names_of};
use tailrace_common::text::{ColumnReader, is_null_word};
use tailrace_common::{Error, Result};

pub use self::copy::CopyReader;
use self::dialect::{Cell, Dialect, Record};
pub use self::options::CsvOptions;
pub(super) use self::sniff::{is_log, sniff};
pub use self::write::CsvWriter;
use super::json::JsonCells;
use super::rows::{RecordError, RowOutcomes};
use super::{Decoder, Layout, Sample, TextColumns, cut_lines};
use crate::api::same_name;
use crate::formats::infer::{Evidence, misfit};
use crate::formats::schema::unknown_column;

/// Returns the cells of text that is one record, with `None` for NULL.
pub fn cells<'a>(bytes: &'a [u8], options: &CsvOptions) -> Result<Vec<Option<Cow<'a, [u8]>>>> {
    let dialect = Dialect { comment: None, ..options.dialect(b',', b'\n') };
    let mut cells = vec![];
    let record = dialect.split(bytes, 0, &mut cells);
    let has_more = !bytes[record.next..].trim_ascii().is_empty();
    if let Some(flaw) = record.flaw.or(has_more.then_some("it has more than one record")) {
        return Err(Error::data(flaw));
    }
    let null = options.null.as_deref().unwrap_or_default();
    let value = |cell: &Cell| (cell.is_quoted || cell.written(bytes) != null).then(|| cell.text(bytes, &dialect));
    Ok(cells.iter().map(value).collect())
}

/// The layout of one CSV file.
#[derive(Clone)]
pub struct Csv {
    dialect: Dialect,
    /// The text of NULL, if that is not an empty cell.
    null: Option<Vec<u8>>,
    start: usize,
    /// The name of each cell of a record: from the header, or else by position.
    names: Vec<String>,
    has_header: bool,
    /// True if records with only empty cells are left out. `guesses_empty_rows` says that this is a guess.
    skips_empty_rows: bool,
    guesses_empty_rows: bool,
    /// Warnings about what was guessed of the file, and could be wrong.
    notices: Vec<String>,
    /// True if a column that the header lacks is NULL, and not an error.
    lenient: bool,
}

/// Reads one file's records into the columns of one query.
struct CsvDecoder {
    csv: Csv,
    columns: Arc<TextColumns>,
    /// For each requested column, the position of its cell in a record.
    sources: Vec<Option<usize>>,
    /// The cells that must be empty, since the query wants every column and the table lacks these.
    unknown: Vec<usize>,
    empty_row_notice: Once,
}

impl Csv {
    /// Returns true if a record has some value, or some flaw. Any other record is a row only if [`Csv::keeps_empty`]
    /// says so.
    #[inline]
    fn has_content(bytes: &[u8], cells: &[Cell], record: &Record) -> bool {
        record.flaw.is_some()
            || !cells.iter().all(|cell| cell.is_blank(bytes) || (cells.len() > 1 && cell.is_empty(bytes)))
    }

    fn keeps_empty(&self, cells: &[Cell]) -> bool {
        !self.skips_empty_rows && cells.len() == self.names.len()
    }

    /// Checks that a record is well formed and has the right number of cells. Empty cells past the last are allowed.
    #[inline]
    fn check(&self, bytes: &[u8], cells: &[Cell], record: &Record) -> Result<(), Box<RecordError>> {
        let extra = cells.get(self.names.len()..);
        match record.flaw.is_none() && extra.is_some_and(|extra| extra.iter().all(|cell| cell.is_empty(bytes))) {
            true => Ok(()),
            false => Err(self.flaw(bytes, cells, record)),
        }
    }

    #[cold]
    fn flaw(&self, bytes: &[u8], cells: &[Cell], record: &Record) -> Box<RecordError> {
        let error = match record.flaw {
            Some(flaw) => Error::data(flaw)
                .hint("inside quotes, write a quote twice; or set the option escape, or quote = '' if the file has none"),
            None => Error::data(format!(
                "the row has {}, where the {} has {}",
                counted(cells.len() as u64, "cell"),
                if self.has_header { "header" } else { "table" },
                self.names.len()
            ))
            .hint(match cells[0].written(bytes).starts_with(b"#") {
                true => "if it is a comment, set the option comment = '#'",
                false => {
                    "put quotes around a value that holds the separator; or set the option delimiter, header or skip_lines"
                }
            }),
        };
        let fatal = record.flaw.is_some() && record.inner_lines > u32::from(!record.closed);
        Box::new(RecordError { error, column: None, fatal })
    }

    #[inline]
    fn is_null_literal(&self, cell: Cell, bytes: &[u8]) -> bool {
        self.null.as_ref().is_some_and(|null| cell.written(bytes) == null)
    }

    /// Appends a cell's value, or gives the text that does not fit.
    #[inline]
    fn read_cell<'a>(
        &self,
        reader: &mut ColumnReader,
        cell: Option<&Cell>,
        bytes: &'a [u8],
        rows: &RowOutcomes,
    ) -> Result<(), Cow<'a, [u8]>> {
        let is_null = |cell: &Cell| self.is_null_literal(*cell, bytes) && !(cell.is_quoted && reader.is_text());
        let Some(cell) = cell.filter(|cell| !is_null(cell)) else {
            reader.push_null();
            return Ok(());
        };
        let text = cell.text(bytes, &self.dialect);
        if text.is_empty() && !(reader.is_text() && (cell.is_quoted || self.null.is_some())) {
            reader.push_null();
        } else if reader.is_text() {
            rows.allows(&text).then(|| reader.push(&text)).ok_or(text)?;
        } else if reader.push(&text).is_none() {
            is_null_word(cell.written(bytes)).then(|| reader.push_null()).ok_or(text)?;
        }
        Ok(())
    }

    /// Returns the cells that are no column among `known`.
    fn unknown_cells(&self, known: &Fields) -> Vec<usize> {
        let matches = match_names(&self.names, &names_of(known));
        (0..self.names.len()).filter(|cell| !matches!(matches[*cell], Ok(Some(_)))).collect()
    }
}

impl CsvDecoder {
    fn decode(&self, bytes: &[u8], mut at: usize, rows: &mut RowOutcomes) -> Result<Vec<ArrayRef>> {
        let csv = &self.csv;
        let expected = memchr::memchr_iter(csv.dialect.newline, &bytes[at..]).count() + 1;
        let mut readers = vec![];
        let mut nested = vec![];
        let mut cells = vec![];
        for (column, (field, reading)) in self.columns.fields.iter().enumerate() {
            let is_nested = field.data_type().is_nested();
            nested.extend(is_nested.then(|| (column, JsonCells::new(field, &reading.spelling, &self.columns))));
            readers.push(ColumnReader::new(
                if is_nested { &DataType::Utf8 } else { field.data_type() },
                reading.spelling.clone(),
                expected,
            ));
        }
        rows.good.reserve(expected);
        while at < bytes.len() {
            let record = csv.dialect.split(bytes, at, &mut cells);
            if Csv::has_content(bytes, &cells, &record) || self.keeps_empty(&cells) {
                let mut outcome = self.read_record(bytes, &cells, &record, &mut readers, rows);
                for (column, reader) in &mut nested {
                    let cell = self.sources[*column].and_then(|source| cells.get(source));
                    let text = cell
                        .filter(|cell| !csv.is_null_literal(**cell, bytes))
                        .map(|cell| cell.text(bytes, &csv.dialect));
                    outcome = outcome.and_then(|()| reader.push(rows.good.len(), &text.unwrap_or_default()));
                }
                if outcome.is_err() {
                    readers.iter_mut().for_each(|reader| reader.truncate(rows.good.len()));
                    nested.iter_mut().for_each(|(_, reader)| reader.truncate(rows.good.len()));
                }
                rows.add(at..record.end, outcome);
            }
            at = record.next;
            rows.line += record.inner_lines + 1;
        }
        let mut columns = readers.into_iter().map(ColumnReader::finish).collect::<Result<Vec<_>>>()?;
        for (column, reader) in nested {
            columns[column] = reader.finish()?;
        }
        Ok(columns)
    }

    /// Returns what [`Csv::keeps_empty`] does, and tells the user if that is a guess.
    #[cold]
    fn keeps_empty(&self, cells: &[Cell]) -> bool {
        let csv = &self.csv;
        if csv.guesses_empty_rows && cells.len() == csv.names.len() {
            let (fate, cure) = if csv.skips_empty_rows { ("left out", false) } else { ("read as rows of NULLs", true) };
            let notice = || {
                format!(
                    "rows with only empty cells are {fate}; if that is wrong, set the option skip_empty_rows = {cure}"
                )
            };
            self.empty_row_notice.call_once(|| (self.columns.notify)(notice()));
        }
        csv.keeps_empty(cells)
    }

    #[inline]
    fn read_record(
        &self,
        bytes: &[u8],
        cells: &[Cell],
        record: &Record,
        readers: &mut [ColumnReader],
        rows: &RowOutcomes,
    ) -> Result<(), Box<RecordError>> {
        let csv = &self.csv;
        let columns = &*self.columns;
        if let Err(flaw) = csv.check(bytes, cells, record) {
            let is_short = record.flaw.is_none() && cells.len() < csv.names.len();
            if !(is_short && columns.tolerance.tolerates(|| flaw.error.message().into())) {
                return Err(flaw);
            }
        }
        for position in &self.unknown {
            if let Some(cell) = cells.get(*position).filter(|cell| !cell.is_blank(bytes)) {
                return Err(self.unknown_cell(&csv.names[*position], &cell.text(bytes, &csv.dialect)));
            }
        }
        for ((reader, source), (field, _)) in readers.iter_mut().zip(&self.sources).zip(&columns.fields) {
            if let Err(value) = csv.read_cell(reader, source.and_then(|source| cells.get(source)), bytes, rows) {
                if reader.is_text() {
                    return Err(RecordError::in_column(RecordError::not_utf8(), field.name()));
                } else if !columns.tolerance.tolerates_value(&value, field) {
                    return Err(RecordError::in_column(misfit(&value, field, &columns.hints), field.name()));
                }
                reader.push_null();
            }
        }
        Ok(())
    }

    #[cold]
    fn unknown_cell(&self, name: &str, value: &[u8]) -> Box<RecordError> {
        let mut evidence = Evidence::default();
        evidence.observe(value, None, &self.columns.hints);
        let found = Field::new(name, evidence.data_type(self.columns.hints.zone), true);
        let all = self.columns.all.iter().cloned().chain([found.into()]).collect();
        unknown_column(&self.columns.all, &all).into()
    }
}

impl Layout for Csv {
    fn start(&self) -> usize {
        self.start
    }

    fn newline(&self) -> u8 {
        self.dialect.newline
    }

    /// Up to the first quote or escape every line end is the end of a record. From there, records are split.
    fn cut(&self, bytes: &[u8], target: usize) -> usize {
        let end = cut_lines(bytes, target, self.dialect.newline);
        let Some(special) = self.dialect.first_special(&bytes[..end]) else { return end };
        let mut at = cut_lines(&bytes[..special], usize::MAX, self.dialect.newline);
        let mut cells = vec![];
        while at < target.max(1) {
            match self.dialect.split(bytes, at, &mut cells) {
                Record { closed: true, next, .. } => at = next,
                _ => break,
            }
        }
        at
    }

    fn sample(&self, bytes: &[u8], mut line: Option<u64>, sample: &mut Sample) {
        sample.comma_likely |= self.dialect.delimiter == b';';
        // A column of another file whose name differs only in case is the same column. Two such columns of this file
        // are not.
        let known = match_names(&self.names, &sample.columns.names());
        let position = |(name, known): (&String, Result<Option<usize>>)| {
            known.ok().flatten().or_else(|| sample.columns.position(name))
        };
        let positions = Vec::from_iter(self.names.iter().zip(known).map(position));
        let mut at = 0;
        let mut cells = vec![];
        while at < bytes.len() && sample.rows < sample.most_rows {
            let record = self.dialect.split(bytes, at, &mut cells);
            if (Csv::has_content(bytes, &cells, &record) || self.keeps_empty(&cells))
                && self.check(bytes, &cells, &record).is_ok()
            {
                sample.rows += 1;
                for (cell, position) in cells.iter().zip(&positions) {
                    if let Some(position) = position.filter(|_| !self.is_null_literal(*cell, bytes)) {
                        sample.columns.shape(position).scalars.observe(cell.written(bytes), line, &sample.hints);
                    }
                }
                let is_total = ["total", "totals", "grand total", "sum"]
                    .iter()
                    .any(|word| cells[0].written(bytes).eq_ignore_ascii_case(word.as_bytes()));
                if is_total && bytes[record.next..].trim_ascii().is_empty() && sample.warnings.is_empty() {
                    sample.warnings.push(
                        "the last row looks like a total of the others, and is read as a row like any other".into(),
                    );
                }
            }
            at = record.next;
            line = line.map(|line| line + u64::from(record.inner_lines) + 1);
        }
    }

    fn names_other_columns(&self, known: &Fields) -> bool {
        !self.unknown_cells(known).is_empty()
    }

    fn decoder(&self, columns: Arc<TextColumns>, notify: &dyn Fn(String)) -> Result<Box<Decoder>> {
        self.notices.iter().cloned().for_each(notify);
        if columns.foreign_commas && self.dialect.delimiter == b',' && self.names.len() > 1 {
            let error =
                Error::data("other files of this table have decimal commas, and this one has commas as separators");
            return Err(error.hint("read them as two tables, or set the option decimal_separator"));
        }
        let matches = match_names(&names_of(&columns.all), &self.names);
        let mut sources = vec![];
        for ((field, _), position) in columns.fields.iter().zip(&columns.positions) {
            let source = matches[*position].clone()?;
            match source {
                None if self.lenient => {
                    notify(format!("it has no column \"{}\", which is NULL in its rows", field.name()))
                }
                None => {
                    let is_free =
                        |name: &&String| !columns.fields.iter().any(|(field, _)| same_name(field.name(), name));
                    let error = Error::data(format!("the header has no column \"{}\"", field.name()));
                    return Err(error.suggest(field.name(), self.names.iter().filter(is_free)));
                }
                Some(_) => {}
            }
            sources.push(source);
        }
        let mut unknown = if columns.refuses_unknown.columns { self.unknown_cells(&columns.all) } else { vec![] };
        unknown.retain(|cell| !columns.folders.iter().any(|folder| same_name(folder.name(), &self.names[*cell])));
        let decoder = CsvDecoder { csv: self.clone(), columns, sources, unknown, empty_row_notice: Once::new() };
        Ok(Box::new(move |bytes, start, rows| decoder.decode(bytes, start, rows)))
    }
}
