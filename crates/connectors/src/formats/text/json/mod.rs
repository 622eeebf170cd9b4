//! Reads JSON: objects on lines, an array of objects, or objects that span lines. Each object is a row.

mod build;
mod cells;
mod unknown;

use std::ops::Range;
use std::sync::Arc;

use tailrace_common::error::quoted;
use tailrace_common::text::json::{Scanned, Scanner};
use tailrace_common::{Error, Result};

use self::build::{MemberBuilders, Problem};
pub(super) use self::cells::JsonCells;
pub(super) use self::unknown::UnknownFields;
use super::rows::{RecordError, RowOutcomes, lines};
use super::sample::{self, Shape};
use super::{Decoder, Layout, Sample, TextColumns, cut_lines};
use crate::formats::infer::{Hints, misfit};
use crate::formats::schema::unknown_column;

#[derive(Clone, Copy, PartialEq, Eq)]
enum JsonForm {
    /// Each line has one object, or several with nothing but spaces between them.
    Lines,
    /// Each line is a message, and has just one object.
    Messages,
    Array,
    Documents,
}

/// What follows the visit of a record.
#[derive(PartialEq)]
enum AfterRecord {
    Next,
    /// The record is not one good object. If it is a line of several, each of those is visited.
    Split,
    Stop,
}

#[derive(Clone, Copy)]
pub struct Json {
    form: JsonForm,
    start: usize,
    newline: u8,
}

/// Returns true if text of no known format is JSON.
pub fn is_json(text: &[u8]) -> bool {
    match text.trim_ascii_start() {
        [b'[', rest @ ..] => matches!(rest.trim_ascii_start(), [b'{' | b']', ..] | []),
        text => text.starts_with(b"{"),
    }
}

/// Returns true if a log is JSON. The test is stricter than [`is_json`], since a log's plain lines may well start with
/// a bracket.
pub fn is_json_log(text: &[u8]) -> bool {
    let marks = Vec::from_iter(text.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).take(3));
    matches!(marks[..], [b'{', b'"' | b'}', ..] | [b'[', b'{', b'"'])
}

impl Json {
    /// The layout of messages, which have one object on each line.
    pub const LINES: Json = Json { form: JsonForm::Messages, start: 0, newline: b'\n' };

    pub fn sniff(head: &[u8], start: usize, newline: u8) -> Json {
        let mut scanner = Scanner { bytes: head, at: start };
        if scanner.peek() == Some(b'[') && is_json(&head[start..]) {
            return Json { form: JsonForm::Array, start: scanner.at + 1, newline };
        }
        let first = scanner.at;
        let outcome = scanner.skip(0);
        let is_whole = |line: Range<usize>| {
            let mut scanner = Scanner { bytes: &head[line], at: 0 };
            scanner.bytes.starts_with(b"{") && scanner.skip(0).is_ok() && scanner.peek().is_none()
        };
        // A first value that is broken may be one bad line among good ones.
        let is_broken = outcome.is_err();
        let spans_lines = head[first..scanner.at].contains(&newline)
            && !(is_broken && lines(head, start, newline).take(20).any(is_whole));
        // Objects with no line ends between them would make one line of any length.
        let is_unlined = !is_broken && scanner.peek() == Some(b'{') && !head[first..].contains(&newline);
        Json { form: if spans_lines || is_unlined { JsonForm::Documents } else { JsonForm::Lines }, start, newline }
    }

    /// Returns the range of the next value from `at`, where values span lines, and whether that value is whole. Only
    /// brackets and quotes are looked at, so that a flaw inside a value does not hide where it ends.
    fn next_value(&self, bytes: &[u8], at: usize) -> Option<(Range<usize>, bool)> {
        let mut last = None;
        // One array may follow another, as when files have been joined.
        let between = |byte: &&u8| {
            let is_joint = |last: Option<u8>| b",]".contains(byte) || (**byte == b'[' && last == Some(b']'));
            byte.is_ascii_whitespace() || (self.form == JsonForm::Array && is_joint(last.replace(**byte)))
        };
        let start = at + bytes[at..].iter().take_while(between).count();
        let mut depth = 0usize;
        let mut at = start;
        while let Some(byte) = bytes.get(at) {
            at += 1;
            match byte {
                b'"' => {
                    while let Some(found) =
                        bytes.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest).or(Some(rest.len())))
                    {
                        at += found + 1;
                        if bytes.get(at - 1) != Some(&b'\\') {
                            break;
                        }
                        at += 1;
                    }
                }
                b'{' | b'[' => depth += 1,
                b'}' | b']' if depth > 1 => depth -= 1,
                b'}' | b']' if depth == 1 => return Some((start..at, true)),
                b',' | b']' | b'\n' if depth == 0 => return Some((start..(at - 1).max(start + 1), true)),
                _ => {}
            }
        }
        (start < bytes.len()).then_some((start..bytes.len(), false))
    }

    /// Returns the objects of a line that starts with several. The last may be broken.
    #[cold]
    fn several(&self, bytes: &[u8], line: Range<usize>) -> Option<Vec<Range<usize>>> {
        let mut scanner = Scanner { bytes: &bytes[..line.end], at: line.start };
        let mut objects = vec![];
        while self.form == JsonForm::Lines && scanner.peek() == Some(b'{') {
            let start = scanner.at;
            if scanner.skip(0).is_err() || scanner.peek() != Some(b'{') {
                scanner.at = line.end;
            }
            objects.push(start..scanner.at);
        }
        (objects.len() > 1).then_some(objects)
    }

    /// Calls `visit` with each record, the line ends before it, and whether it is whole.
    #[inline]
    fn each_object(
        &self,
        bytes: &[u8],
        mut at: usize,
        mut visit: impl FnMut(Range<usize>, u32, bool) -> AfterRecord,
    ) -> u32 {
        let mut line = 0;
        if self.is_splittable() {
            let mut lines = lines(bytes, at, self.newline);
            let mut rest_of_line = Vec::new().into_iter();
            while let Some(range) = rest_of_line.next().or_else(|| lines.next()) {
                let is_blank = bytes[range.clone()].trim_ascii_start().is_empty();
                match if is_blank { AfterRecord::Next } else { visit(range.clone(), line, true) } {
                    AfterRecord::Split if let Some(objects) = self.several(bytes, range) => {
                        rest_of_line = objects.into_iter()
                    }
                    AfterRecord::Stop => break,
                    _ => {}
                }
                line += u32::from(rest_of_line.len() == 0);
            }
            return line;
        }
        let count = |range: Range<usize>| memchr::memchr_iter(self.newline, &bytes[range]).count() as u32;
        let mut counted = at;
        while let Some((range, whole)) = self.next_value(bytes, at) {
            line += count(counted..range.start);
            counted = range.start;
            at = range.end;
            if visit(range, line, whole) == AfterRecord::Stop {
                break;
            }
        }
        line + count(counted..bytes.len())
    }

    pub(super) fn decode(
        &self,
        columns: &TextColumns,
        bytes: &[u8],
        start: usize,
        rows: &mut RowOutcomes,
    ) -> Result<Vec<arrow::array::ArrayRef>> {
        let mut members = MemberBuilders::of_table(columns);
        let mut scratch = vec![];
        let first_line = rows.line;
        let lines = self.each_object(bytes, start, |range, line, whole| {
            let mut scanner = Scanner { bytes: &bytes[range.clone()], at: 0 };
            rows.line = first_line + line;
            let outcome = match object(&mut scanner, |scanner| members.read(scanner, 0, &mut scratch)) {
                Ok(()) if rows.allows(scanner.bytes) => Ok(()),
                Ok(()) => Err(RecordError::not_utf8().into()),
                Err(_) if self.several(bytes, range.clone()).is_some() => {
                    members.truncate(rows.good.len());
                    return AfterRecord::Split;
                }
                Err(problem) => {
                    rows.line += memchr::memchr_iter(self.newline, &scanner.bytes[..scanner.at]).count() as u32;
                    Err(flaw(problem, &scanner, whole, columns))
                }
            };
            if outcome.is_err() {
                members.truncate(rows.good.len());
            }
            rows.add(range, outcome);
            AfterRecord::Next
        });
        rows.line = first_line + lines;
        members.finish()
    }
}

#[cold]
fn flaw(problem: Problem, scanner: &Scanner, is_whole: bool, columns: &TextColumns) -> Box<RecordError> {
    match problem {
        Problem::Syntax(expected) => {
            Box::new(RecordError { error: broken(expected, scanner), column: None, fatal: !is_whole })
        }
        Problem::Misfit(field, value) => RecordError::in_column(misfit(&value, &field, &columns.hints), field.name()),
        Problem::Ambiguous(error) => error.into(),
        Problem::Unknown => {
            let mut whole = Scanner { bytes: scanner.bytes, at: 0 };
            match object(&mut whole, |whole| whole.skip(0).map(drop)) {
                Ok(()) => {
                    unknown_column(&columns.all, &unknown::with_fields_of(scanner.bytes, &columns.all, &columns.hints))
                        .into()
                }
                Err(expected) => flaw(Problem::Syntax(expected), &whole, is_whole, columns),
            }
        }
    }
}

/// Calls `read` on an object, and fails unless that object is all of the scanner's text.
#[inline]
fn object<E: From<&'static str>>(
    scanner: &mut Scanner,
    read: impl FnOnce(&mut Scanner) -> Result<(), E>,
) -> Result<(), E> {
    if scanner.peek() != Some(b'{') {
        return Err("an object".into());
    }
    read(scanner)?;
    scanner.peek().map_or(Ok(()), |_| Err("nothing after the object".into()))
}

fn broken(expected: &str, scanner: &Scanner) -> Error {
    let (before, rest) = scanner.bytes.split_at(scanner.at);
    let column = before.iter().rev().take_while(|byte| **byte != b'\n').count() + 1;
    let found = if rest.is_empty() { "the end".into() } else { quoted(&rest[..rest.len().min(20)]) };
    Error::data(format!("broken JSON: expected {expected} at character {column}, found {found}"))
}

fn observe_members(
    scanner: &mut Scanner,
    members: &mut sample::Members,
    depth: usize,
    line: Option<u64>,
    hints: &Hints,
) -> Scanned<()> {
    let mut first = true;
    let mut scratch = vec![];
    let mut positions = vec![];
    while scanner.next_item(b'}', std::mem::take(&mut first), depth)? {
        match members.position(&String::from_utf8_lossy(scanner.key()?.text(&mut scratch))) {
            Some(position) => observe(scanner, members.shape(*positions.push_mut(position)), depth + 1, line, hints)?,
            None => _ = scanner.skip(depth + 1)?,
        }
    }
    members.note_twins(&positions);
    Ok(())
}

fn observe(scanner: &mut Scanner, shape: &mut Shape, depth: usize, line: Option<u64>, hints: &Hints) -> Scanned<()> {
    match scanner.peek() {
        Some(b'{') => observe_members(scanner, shape.members.get_or_insert_default(), depth, line, hints)?,
        Some(b'[') => {
            let elements = shape.elements.get_or_insert_default();
            let mut first = true;
            while scanner.next_item(b']', std::mem::take(&mut first), depth)? {
                observe(scanner, elements, depth + 1, line, hints)?;
            }
        }
        Some(b'"') => _ = shape.scalars.observe_string(scanner.string()?.text(&mut vec![]), line, hints),
        _ => _ = shape.scalars.observe(scanner.word()?, line, hints),
    }
    Ok(())
}

impl Layout for Json {
    fn start(&self) -> usize {
        self.start
    }

    fn newline(&self) -> u8 {
        self.newline
    }

    fn is_splittable(&self) -> bool {
        matches!(self.form, JsonForm::Lines | JsonForm::Messages)
    }

    fn as_json(&self) -> Option<Json> {
        Some(*self)
    }

    fn cut(&self, bytes: &[u8], target: usize) -> usize {
        if self.is_splittable() {
            return cut_lines(bytes, target, self.newline);
        }
        let mut end = 0;
        while let Some((range, true)) = self.next_value(bytes, end).filter(|_| end < target.max(1)) {
            end = range.end;
        }
        end
    }

    fn check_end(&self, last: Option<u8>) -> Result<()> {
        match self.form == JsonForm::Array && last != Some(b']') {
            true => Err(Error::data("the JSON array is never closed").hint("the file may have been cut short")),
            false => Ok(()),
        }
    }

    fn sample(&self, bytes: &[u8], first_line: Option<u64>, sample: &mut Sample) {
        let hints = sample.hints.clone();
        self.each_object(bytes, 0, |range, line, _| {
            let mut scanner = Scanner { bytes: &bytes[range.clone()], at: 0 };
            let line = first_line.map(|first| first + u64::from(line));
            // A broken record is no evidence, so it is checked before anything is learnt from it.
            match object(&mut scanner, |scanner| scanner.skip(0).map(drop)) {
                Ok(()) => {
                    scanner.at = 0;
                    sample.rows += usize::from(
                        object(&mut scanner, |s| observe_members(s, &mut sample.columns, 0, line, &hints)).is_ok(),
                    );
                }
                Err(_) if self.several(bytes, range).is_some() => return AfterRecord::Split,
                Err(expected) => {
                    let line = line.unwrap_or(1)
                        + memchr::memchr_iter(self.newline, &scanner.bytes[..scanner.at]).count() as u64;
                    sample.flaw.get_or_insert_with(|| {
                        Error::data(format!("line {line}: {}", broken(expected, &scanner).message()))
                    });
                }
            }
            if sample.rows < sample.most_rows { AfterRecord::Next } else { AfterRecord::Stop }
        });
    }

    fn decoder(&self, columns: Arc<TextColumns>, _: &dyn Fn(String)) -> Result<Box<Decoder>> {
        let json = *self;
        Ok(Box::new(move |bytes, start, rows| json.decode(&columns, bytes, start, rows)))
    }
}
