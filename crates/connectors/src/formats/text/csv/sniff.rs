//! Finds a file's separator and header from its first records.

use std::collections::{HashMap, HashSet};

use tailrace_common::error::counted;
use tailrace_common::text::is_null_word;
use tailrace_common::{Error, Result, types};

use super::Csv;
use super::dialect::Dialect;
use super::marks::Head;
use crate::api::same_name;
use crate::formats::infer::{Evidence, Hints, Kind};
use crate::formats::text::TextTable;

/// How many records are looked at, and how far down a header may be.
const MOST_RECORDS: usize = 200;
const MOST_TITLE_RECORDS: usize = 50;
/// The separators that are tried, besides spaces.
pub(super) const DELIMITERS: [u8; 4] = *b",|;\t";

pub(super) struct SniffedRow {
    pub start: usize,
    next: usize,
    pub cells: Vec<String>,
    /// True if a blank row comes before this one.
    after_blank: bool,
}

impl SniffedRow {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    /// Returns the number of cells up to the last that is not empty.
    fn width(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }
}

/// Returns the first records that are neither blank nor comments.
pub(super) fn rows(head: &[u8], mut at: usize, dialect: Dialect, ended: bool) -> Vec<SniffedRow> {
    let mut rows = vec![];
    let mut cells = vec![];
    let mut after_blank = false;
    while at < head.len() && rows.len() < MOST_RECORDS {
        let record = dialect.split(head, at, &mut cells);
        if !record.closed && !ended && !rows.is_empty() {
            break;
        } else if cells.is_empty() {
            at = record.next;
            continue;
        }
        // A separator that misplaces quotes is the wrong one, so such a row is one cell.
        let count = if record.flaw.is_some() { 1 } else { types::MAX_COLUMNS + 1 };
        let texts = cells.iter().take(count).map(|cell| cell.text(head, &dialect));
        let cells = texts.map(|text| String::from_utf8_lossy(&text).trim().to_owned()).collect();
        let mut row = SniffedRow { start: at, next: record.next, cells, after_blank };
        if dialect.delimiter == b' ' {
            row.cells.truncate(row.width());
        }
        after_blank = row.filled() == 0;
        rows.extend((!after_blank).then_some(row));
        at = record.next;
    }
    rows
}

/// Returns the commonest number of cells, and how many rows have it. Of two that are as common, the greater wins.
pub(super) fn usual_width(rows: &[SniffedRow]) -> (usize, usize) {
    let mut counts: HashMap<usize, usize> = HashMap::new();
    rows.iter().for_each(|row| *counts.entry(row.cells.len()).or_default() += 1);
    counts.into_iter().max_by_key(|(width, count)| (*count, *width)).unwrap_or((0, 0))
}

pub(super) fn kind(cell: &str, hints: &Hints) -> Kind {
    Evidence::default().observe(cell.as_bytes(), None, hints)
}

/// Returns the separator that gives most rows the same number of cells. Of two as good, a comma is the less likely,
/// since it may be a decimal sign.
fn delimiter(head: &[u8], start: usize, newline: u8, ended: bool, table: &TextTable) -> u8 {
    let split = |delimiter| {
        let dialect =
            Head { bytes: head, start, ended }.with_quoting(table.settings.csv.dialect(delimiter, newline), table);
        // Lines that may be comments are no evidence, unless there is little else.
        let plain = rows(head, start, Dialect { comment: dialect.comment.or(Some(b'#')), ..dialect }, ended);
        if plain.len() > 1 { plain } else { rows(head, start, dialect, ended) }
    };
    let score = |delimiter: u8| {
        let rows = split(delimiter);
        let all = rows.len();
        let ends_wide = rows.last().is_some_and(|row| row.cells.len() > 1);
        let wide: Vec<SniffedRow> = rows.into_iter().filter(|row| row.cells.len() > 1).collect();
        let (width, count) = usual_width(&wide);
        (count > 0 && (ends_wide || 2 * count >= all)).then_some(((count, width == table.fields.len()), delimiter))
    };
    let best = DELIMITERS.into_iter().filter_map(score).max_by_key(|(score, _)| *score);
    let spaced = split(b' ');
    let whole = |row: &SniffedRow| kind(&row.cells.join(" "), &table.settings.hints) != Kind::Text;
    let has_number = |row: &SniffedRow| row.cells.iter().any(|cell| kind(cell, &table.settings.hints) == Kind::Number);
    let (width, count) = usual_width(&spaced);
    let is_spaced = width > 1
        && count == spaced.len()
        && table.fields.len() != 1
        && !spaced.iter().any(whole)
        && spaced.iter().any(has_number);
    best.map_or(if is_spaced { b' ' } else { b',' }, |(_, delimiter)| delimiter)
}

/// Returns true if a file was laid out for people to read, so that its rows of empty cells are only spacing. A program
/// that writes a table, as we do, writes no byte-order mark, carriage return, title or blank line.
fn is_laid_out(head: &[u8], header: Option<&SniffedRow>, first: usize, dialect: Dialect, width: usize) -> bool {
    let first_line = &head[..memchr::memchr(b'\n', head).unwrap_or(head.len())];
    let mut at = first;
    let mut cells = vec![];
    let mut has_blank_line = false;
    let has_sign = width > 1 && memchr::memmem::find(head.trim_ascii_end(), b"\n\n").is_some();
    while has_sign && !has_blank_line && at < head.trim_ascii_end().len() {
        has_blank_line = head[at] == dialect.newline;
        at = dialect.split(head, at, &mut cells).next;
    }
    head.starts_with(b"\xef\xbb\xbf")
        || first_line.contains(&b'\r')
        || has_blank_line
        || header.is_some_and(|header| header.after_blank)
}

/// Returns the row that looks like a header: the fullest one above the rows that look like data.
pub(super) fn header_by_looks(rows: &[SniffedRow], hints: &Hints) -> Option<usize> {
    let (width, _) = usual_width(rows);
    let body: Vec<&SniffedRow> =
        rows.iter().rev().filter(|row| row.cells.len() == width).take(rows.len().div_ceil(2).max(2)).collect();
    let usual_kind = |column: usize| {
        let kinds: Vec<Kind> =
            body.iter().map(|row| kind(&row.cells[column], hints)).filter(|kind| *kind != Kind::Null).collect();
        [Kind::Number, Kind::Time, Kind::Bool]
            .into_iter()
            .find(|wanted| 2 * kinds.iter().filter(|kind| *kind == wanted).count() >= kinds.len().max(1))
    };
    let typed: Vec<(usize, Kind)> = (0..width).filter_map(|column| Some((column, usual_kind(column)?))).collect();
    // This counts how many of a row's cells in typed columns are of their column's kind, and how many are not.
    let agreement = |row: &SniffedRow| {
        let kinds = typed
            .iter()
            .map(|(column, usual)| (row.cells.get(*column).map_or(Kind::Text, |cell| kind(cell, hints)), usual));
        kinds.fold((0, 0), |(same, other), (kind, usual)| {
            (same + usize::from(kind == *usual), other + usize::from(kind != *usual && kind != Kind::Null))
        })
    };
    let near_top = &rows[..rows.len().min(MOST_TITLE_RECORDS)];
    let Some(data) = near_top.iter().position(|row| matches!(agreement(row), (same, other) if same > other)) else {
        let fullest = near_top.iter().map(SniffedRow::filled).max()?.min(width);
        return near_top.iter().position(|row| 2 * row.filled() > fullest && row.cells.len() >= width).or(Some(0));
    };
    let above = rows[..data].iter().rposition(|row| row.after_blank).unwrap_or(0)..data;
    let fullest = above.rev().max_by_key(|index| rows[*index].filled())?;
    // What looks like a blank row under a title may be a row of NULLs under the header.
    let fullest = if rows[0].width() == width && rows[0].filled() > rows[fullest].filled() { 0 } else { fullest };
    (agreement(&rows[fullest]).0 == 0).then_some(
        if rows[fullest].filled() == 1 && width > 1 && rows[fullest].cells.len() < width { 0 } else { fullest },
    )
}

/// Returns the row that names the table's columns: the first row if it names one, or a later one that names most.
fn header_by_names(rows: &[SniffedRow], table: &TextTable) -> Option<usize> {
    let names: HashSet<String> = table.fields.iter().map(|field| field.name().trim().to_lowercase()).collect();
    let named = |row: &SniffedRow| {
        row.cells
            .iter()
            .map(|cell| cell.to_lowercase())
            .filter(|cell| names.contains(cell))
            .collect::<HashSet<_>>()
            .len()
    };
    let (index, best) =
        rows.iter().take(MOST_TITLE_RECORDS).map(named).enumerate().rev().max_by_key(|(_, named)| *named)?;
    let is_lone_value = names.len() == 1 && rows[index].cells.len() == 1;
    if 2 * best > names.len() && !is_lone_value { Some(index) } else { (named(&rows[0]) > 0).then_some(0) }
}

/// Returns a name for each cell of a header. No name is empty, and no two are the same.
fn distinct_names(cells: &[String]) -> Vec<String> {
    let mut taken = HashSet::new();
    let name = |(index, cell): (usize, &String)| {
        let base = if cell.is_empty() { format!("column{index}") } else { cell.clone() };
        [base.clone()]
            .into_iter()
            .chain((index..).map(|number| format!("{base}_{number}")))
            .find(|name| taken.insert(name.clone()))
            .unwrap_or(base)
    };
    cells.iter().enumerate().map(name).collect()
}

/// Infers the layout of a file whose text starts at `head[start..]`.
pub(in crate::formats::text) fn sniff(
    head: &[u8],
    mut start: usize,
    newline: u8,
    ended: bool,
    table: &TextTable,
) -> Result<Csv> {
    let settings = &table.settings;
    let mut told = settings.csv.delimiter;
    // A first line such as `sep=;` is how Excel names the separator.
    if let [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] = head[start..] {
        told = told.or(Some(delimiter));
        start += 6;
    }
    let dialect = settings.csv.dialect(told.unwrap_or_else(|| delimiter(head, start, newline, ended, table)), newline);
    let marked = Head { bytes: head, start, ended };
    let dialect = marked.with_comments(marked.with_quoting(dialect, table), table);
    let mut rows = rows(head, start, dialect, ended);
    // Above the rows, a guessed comment that has enough cells is the header only if no other line is.
    let remarks =
        rows.iter().take_while(|row| dialect.comment.is_some() && head[row.start..].starts_with(b"# ")).count();
    if remarks > 0 {
        let has_header = header_by_looks(&rows[remarks..], &settings.hints).is_some();
        let is_data = rows[remarks - 1].cells[1..].iter().any(|cell| kind(cell, &settings.hints) == Kind::Number);
        if has_header || !is_data {
            rows.drain(..remarks - usize::from(!has_header));
            start = rows.first().map_or(start, |row| row.start);
        }
    }
    if rows.iter().any(|row| row.cells.len() > types::MAX_COLUMNS) {
        return Err(Error::data(format!("a row has more than {} cells, which is the limit", types::MAX_COLUMNS)));
    }
    let by_looks = header_by_looks(&rows, &settings.hints).filter(|index| *index == 0 || settings.skip_lines.is_none());
    let is_data = |row: &SniffedRow| {
        row.cells.iter().any(|cell| matches!(kind(cell, &settings.hints), Kind::Number | Kind::Time))
    };
    let by_looks =
        by_looks.or((settings.skip_lines.is_some() && rows.first().is_some_and(|row| !is_data(row))).then_some(0));
    rows.truncate(if settings.skip_lines.is_some() && !table.inferred { 1 } else { rows.len() });
    let by_names = header_by_names(&rows, table).filter(|_| !table.inferred && !settings.ignores_first_line);
    let header = match settings.header {
        _ if settings.ignores_first_line && !rows.is_empty() => Some(0),
        Some(false) => None,
        _ if rows.is_empty() => None,
        Some(true) => by_names.or(by_looks.filter(|index| *index < rows.len())).or(Some(0)),
        None if table.inferred => by_looks,
        None => by_names,
    };
    let declared = || table.fields.iter().map(|field| field.name().clone()).collect();
    let names: Vec<String> = match header {
        Some(index) if table.inferred || header == by_names => {
            let used = rows[index + 1..]
                .iter()
                .filter(|row| row.cells.len() <= rows[index].cells.len())
                .map(SniffedRow::width);
            distinct_names(&rows[index].cells[..used.fold(rows[index].width(), usize::max)])
        }
        None if table.inferred && !rows.is_empty() => {
            (0..usual_width(&rows).0).map(|index| format!("column{index}")).collect()
        }
        _ => declared(),
    };
    let shares_a_name = names.iter().any(|name| table.fields.iter().any(|field| same_name(name, field.name())));
    let title_lines = header.unwrap_or(0);
    let doubt = match header.map(|index| &rows[index].cells) {
        _ if !table.inferred || settings.header.is_some() || rows.is_empty() => None,
        None => Some("its first row looks like data, so its columns are column0, column1 and so on"),
        Some(cells) if cells.iter().take(names.len()).skip(1).any(|cell| is_null_word(cell.as_bytes())) => {
            Some("its first row is taken as the header, though a name is missing")
        }
        Some(_) => None,
    };
    let mut notices = Vec::from_iter(doubt.map(|doubt| format!("{doubt}; if that is wrong, set the option header")));
    if title_lines > 0 {
        let lines = counted(title_lines as u64, "line");
        notices.insert(0, format!("{lines} above the header left out; to read them, set the option skip_lines"));
    }
    if dialect.comment.is_some() && settings.csv.comment.is_none() {
        notices.push(
            "lines that start with # are left out as comments; if that is wrong, set the option comment = ''".into(),
        );
    }
    if dialect.quote.is_none() && settings.csv.quote.is_none() {
        notices.push("quotes are read as ordinary characters; if that is wrong, set the option quote = '\"'".into());
    }
    let start = header.map_or(start, |index| rows[index].next);
    let is_laid_out =
        title_lines > 0 || is_laid_out(head, header.map(|index| &rows[index]), start, dialect, names.len());
    Ok(Csv {
        dialect,
        null: settings.csv.null.clone(),
        start,
        // Where NULL has a text of its own, a blank line is not how a lone NULL is written.
        skips_empty_rows: settings
            .csv
            .skips_empty_rows
            .unwrap_or(is_laid_out || (settings.csv.null.is_some() && names.len() == 1)),
        guesses_empty_rows: settings.csv.skips_empty_rows.is_none(),
        names,
        has_header: header.is_some(),
        notices,
        lenient: table.inferred && shares_a_name,
    })
}

/// Returns true if text of no known format is a log, whose lines are best left whole. `is_named_so` says that its name
/// ends in `.log`: then only a header of plain names above columns of numbers or times makes it CSV.
pub(in crate::formats::text) fn is_log(
    head: &[u8],
    start: usize,
    newline: u8,
    ended: bool,
    table: &TextTable,
    is_named_so: bool,
) -> bool {
    let hints = &table.settings.hints;
    let dialect = table.settings.csv.dialect(delimiter(head, start, newline, ended, table), newline);
    let marked = Head { bytes: head, start, ended };
    let rows = rows(head, start, marked.with_comments(marked.with_quoting(dialect, table), table), ended);
    let (Some(first), (width, count)) = (rows.first(), usual_width(&rows)) else { return is_named_so };
    let header = header_by_looks(&rows, hints);
    if !is_named_so {
        let is_clock = |text: &[u8]| {
            text.iter().enumerate().all(|(at, byte)| if at % 3 == 2 { *byte == b':' } else { byte.is_ascii_digit() })
        };
        return header
            .is_some_and(|header| rows[header].cells.iter().any(|cell| cell.as_bytes().windows(8).any(is_clock)));
    }
    let is_name = |cell: &String| cell.starts_with(char::is_alphabetic) && !cell.contains([':', '=', '[']);
    let has_values =
        |row: &SniffedRow| row.cells.iter().any(|cell| matches!(kind(cell, hints), Kind::Number | Kind::Time));
    let is_table =
        width > 1 && 10 * count >= 9 * rows.len() && dialect.delimiter != b' ' && rows[1..].iter().any(has_values);
    !(is_table && header == Some(0) && first.cells.len() == width && first.cells.iter().all(is_name))
}
