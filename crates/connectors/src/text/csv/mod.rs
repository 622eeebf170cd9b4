//! Separated values: splitting records into cells, and reading the wanted cells into columns.
//!
//! A quote opens a cell only at its start. Cells with no quotes lose the spaces around them.

mod sniff;

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;

use tailrace_plan::error::counted;
use tailrace_plan::text::{ColumnReader, is_null_word};
use tailrace_plan::{Error, Result};

pub(super) use self::sniff::sniff;
use super::rows::{Flaw, Rows, find_either};
use super::{Columns, Decoder, Layout, Sample, cut_lines};
use crate::infer::misfit;
use crate::{find_name, same_name};

/// The bytes that end a cell and a record. A run of spaces is one separator.
#[derive(Clone, Copy)]
struct Dialect {
    delimiter: u8,
    newline: u8,
}

/// Where a cell's text is, inside any quotes.
#[derive(Clone, Copy)]
struct Cell {
    start: u32,
    end: u32,
    quoted: bool,
}

/// A record that has been split.
struct Record {
    /// Where its text ends, and where the next record starts.
    end: usize,
    next: usize,
    /// Whether a line end closed it.
    closed: bool,
    /// The line ends inside its quotes.
    inner_lines: u32,
    flaw: Option<&'static str>,
}

impl Cell {
    #[inline]
    fn text(self, bytes: &[u8]) -> Cow<'_, [u8]> {
        let text = &bytes[self.start as usize..self.end as usize];
        if !self.quoted {
            return text.trim_ascii().into();
        }
        if !text.contains(&b'"') {
            return text.into();
        }
        let mut quotes = 0;
        let first_of_pair = |byte: &u8| {
            quotes += usize::from(*byte == b'"');
            *byte != b'"' || quotes % 2 == 1
        };
        text.iter().copied().filter(first_of_pair).collect()
    }

    #[inline]
    fn is_blank(self, bytes: &[u8]) -> bool {
        !self.quoted && bytes[self.start as usize..self.end as usize].trim_ascii_start().is_empty()
    }
}

impl Dialect {
    /// Splits the record at `at` into `cells`.
    #[inline]
    fn split(self, bytes: &[u8], mut at: usize, cells: &mut Vec<Cell>) -> Record {
        let mut record = Record { end: 0, next: 0, closed: false, inner_lines: 0, flaw: None };
        cells.clear();
        loop {
            while bytes.get(at) == Some(&b' ') {
                at += 1;
            }
            let start = at;
            if bytes.get(at) == Some(&b'"') {
                at = self.quoted(bytes, at, cells, &mut record);
            } else {
                at = find_either(bytes, at, self.delimiter, self.newline);
                cells.push(Cell { start: start as u32, end: at as u32, quoted: false });
            }
            if bytes.get(at) != Some(&self.delimiter) {
                (record.closed, record.next) = (at < bytes.len(), bytes.len().min(at + 1));
                record.end = at - usize::from(at > start && bytes[at - 1] == b'\r');
                return record;
            }
            at += 1;
        }
    }

    /// Takes the quoted cell at `open`, and returns where it ends.
    fn quoted(self, bytes: &[u8], open: usize, cells: &mut Vec<Cell>, record: &mut Record) -> usize {
        let mut at = open + 1;
        let close = loop {
            let Some(found) = memchr::memchr2(b'"', self.newline, &bytes[at..]).map(|found| at + found) else {
                record.flaw = Some("a quote is never closed");
                return bytes.len();
            };
            match (bytes[found], bytes.get(found + 1)) {
                (b'"', Some(b'"')) => at = found + 2,
                (b'"', _) => break found,
                _ => (at, record.inner_lines) = (found + 1, record.inner_lines + 1),
            }
        };
        cells.push(Cell { start: open as u32 + 1, end: close as u32, quoted: true });
        let end = find_either(bytes, close + 1, self.delimiter, self.newline);
        if !bytes[close + 1..end].trim_ascii().is_empty() {
            record.flaw = Some("text follows a closing quote");
        }
        end
    }
}

/// The cells of text that is one record. One that is empty, with no quotes, is `None`.
pub fn cells(bytes: &[u8], delimiter: u8) -> Result<Vec<Option<Cow<'_, [u8]>>>> {
    let mut cells = vec![];
    let record = Dialect { delimiter, newline: b'\n' }.split(bytes, 0, &mut cells);
    match record.flaw.or((!bytes[record.next..].trim_ascii().is_empty()).then_some("it has more than one record")) {
        Some(flaw) => Err(Error::data(flaw)),
        None => Ok(cells.into_iter().map(|cell| (!cell.is_blank(bytes)).then(|| cell.text(bytes))).collect()),
    }
}

/// One file of separated values.
#[derive(Clone)]
pub struct Csv {
    dialect: Dialect,
    start: usize,
    /// The name of each cell of a record: from the header, or else by position.
    names: Vec<String>,
    has_header: bool,
    /// The lines above the header that are not blank.
    title_lines: usize,
    /// A guess about the header that could well be wrong.
    doubt: Option<&'static str>,
    /// Whether a column that the header lacks is NULL, and not an error.
    lenient: bool,
}

impl Csv {
    /// What is wrong with a record's cells, if anything. Empty cells past the last are nothing.
    #[inline]
    fn check(&self, bytes: &[u8], cells: &[Cell], record: &Record) -> Result<(), Box<Flaw>> {
        let width = self.names.len();
        if record.flaw.is_none()
            && cells
                .get(width..)
                .is_some_and(|extra| extra.iter().all(|cell| cell.start == cell.end || cell.is_blank(bytes)))
        {
            return Ok(());
        }
        let error = match record.flaw {
            Some(flaw) => Error::data(flaw).hint("inside quotes, write a quote twice"),
            None => Error::data(format!(
                "the row has {}, where the {} has {width}",
                counted(cells.len() as u64, "cell"),
                if self.has_header { "header" } else { "table" }
            ))
            .hint(
                "put quotes around a value that holds the separator; or set the option delimiter, header or skip_lines",
            ),
        };
        Err(Box::new(Flaw {
            error,
            column: None,
            fatal: record.flaw.is_some() && record.inner_lines > u32::from(!record.closed),
        }))
    }

    fn decode(
        &self,
        columns: &Columns,
        sources: &[Option<usize>],
        bytes: &[u8],
        mut at: usize,
        rows: &mut Rows,
    ) -> Result<Vec<arrow::array::ArrayRef>> {
        let expected = memchr::memchr_iter(self.dialect.newline, &bytes[at..]).count() + 1;
        let mut readers: Vec<_> = columns
            .fields
            .iter()
            .map(|(field, reading)| ColumnReader::new(field.data_type(), reading.spelling.clone(), expected))
            .collect();
        let mut cells = vec![];
        rows.good.reserve(expected);
        while at < bytes.len() {
            let record = self.dialect.split(bytes, at, &mut cells);
            if record.flaw.is_some()
                || !cells.iter().all(|cell| cell.is_blank(bytes) || (cell.start == cell.end && cells.len() > 1))
            {
                let outcome = self.check(bytes, &cells, &record).and_then(|()| {
                    let mut each = readers.iter_mut().zip(sources).zip(&columns.fields);
                    each.try_for_each(|((reader, source), (field, _))| {
                        read_cell(reader, source.map(|source| cells[source]), bytes, rows).map_err(|value| {
                            Flaw::in_column(
                                if reader.is_text() { Flaw::not_utf8() } else { misfit(&value, field, &columns.hints) },
                                field.name(),
                            )
                        })
                    })
                });
                if outcome.is_err() {
                    readers.iter_mut().for_each(|reader| reader.truncate(rows.good.len()));
                }
                rows.add(at..record.end, outcome);
            }
            (at, rows.line) = (record.next, rows.line + record.inner_lines + 1);
        }
        readers.into_iter().map(ColumnReader::finish).collect()
    }
}

/// Appends a cell's value, or gives the text that does not fit.
#[inline]
fn read_cell<'a>(
    reader: &mut ColumnReader,
    cell: Option<Cell>,
    bytes: &'a [u8],
    rows: &Rows,
) -> Result<(), Cow<'a, [u8]>> {
    let text = cell.map(|cell| cell.text(bytes)).unwrap_or_default();
    if text.is_empty() && !(reader.is_text() && cell.is_some_and(|cell| cell.quoted)) {
        reader.push_null();
    } else if reader.is_text() {
        rows.allows(&text).then(|| reader.push(&text)).ok_or(text)?;
    } else if reader.push(&text).is_none() {
        is_null_word(&text).then(|| reader.push_null()).ok_or(text)?;
    }
    Ok(())
}

impl Layout for Csv {
    fn start(&self) -> usize {
        self.start
    }

    fn newline(&self) -> u8 {
        self.dialect.newline
    }

    /// Up to the first quote every line end is the end of a record. From there, records are split.
    fn cut(&self, bytes: &[u8], target: usize) -> usize {
        let end = cut_lines(bytes, target, self.dialect.newline);
        let Some(quote) = memchr::memchr(b'"', &bytes[..end]) else { return end };
        let (mut at, mut cells) = (cut_lines(&bytes[..quote], usize::MAX, self.dialect.newline), vec![]);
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
        // Another file's column of the same name but for case is the same; this file's own is not.
        let (mut positions, mut taken) = (vec![], HashSet::new());
        for name in &self.names {
            let known = sample.columns.find(name).filter(|position| !taken.contains(position));
            taken.extend(*positions.push_mut(known.or_else(|| sample.columns.position(name))));
        }
        let (mut at, mut cells) = (0, vec![]);
        while at < bytes.len() && sample.rows < sample.most_rows {
            let record = self.dialect.split(bytes, at, &mut cells);
            if !cells.iter().all(|cell| cell.is_blank(bytes)) && self.check(bytes, &cells, &record).is_ok() {
                sample.rows += 1;
                for (cell, position) in
                    cells.iter().zip(&positions).filter_map(|(cell, position)| Some((cell, (*position)?)))
                {
                    sample.columns.shape(position).scalars.observe(&cell.text(bytes), line, &sample.hints);
                }
                let is_total = ["total", "totals", "grand total", "sum"]
                    .iter()
                    .any(|word| cells[0].text(bytes).eq_ignore_ascii_case(word.as_bytes()));
                if is_total && bytes[record.next..].trim_ascii().is_empty() && sample.warnings.is_empty() {
                    sample.warnings.push(
                        "the last row looks like a total of the others, and is read as a row like any other".into(),
                    );
                }
            }
            (at, line) = (record.next, line.map(|line| line + u64::from(record.inner_lines) + 1));
        }
    }

    fn decoder(&self, columns: Arc<Columns>, notify: &dyn Fn(String)) -> Result<Box<Decoder>> {
        if self.title_lines > 0 {
            notify(format!(
                "{} above the header left out; to read them, set the option skip_lines",
                counted(self.title_lines as u64, "line")
            ));
        }
        self.doubt.iter().for_each(|doubt| notify(format!("{doubt}; if that is wrong, set the option header")));
        if columns.foreign_commas && self.dialect.delimiter == b',' && self.names.len() > 1 {
            let error =
                Error::data("other files of this table have decimal commas, and this one has commas as separators");
            return Err(error.hint("read them as two tables, or set the option decimal_separator"));
        }
        let mut sources = vec![];
        for (field, _) in &columns.fields {
            if field.data_type().is_nested() {
                return Err(Error::unsupported(format!("a ROW or ARRAY column, \"{}\", in CSV", field.name()))
                    .hint("declare it as TEXT, and use JSON_VALUE"));
            }
            let source = find_name(self.names.iter().map(String::as_str), field.name());
            match source {
                None if self.lenient => {
                    notify(format!("it has no column \"{}\", which is NULL in its rows", field.name()))
                }
                None => {
                    return Err(Error::data(format!("the header has no column \"{}\"", field.name())).suggest(
                        field.name(),
                        self.names
                            .iter()
                            .filter(|name| !columns.fields.iter().any(|(own, _)| same_name(own.name(), name))),
                    ));
                }
                Some(_) => {}
            }
            sources.push(source);
        }
        let csv = self.clone();
        Ok(Box::new(move |bytes, start, rows| csv.decode(&columns, &sources, bytes, start, rows)))
    }
}
