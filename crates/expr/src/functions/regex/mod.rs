//! Functions of regular expressions: PostgreSQL's, and Flink's `regexp_extract`.

mod matcher;
mod sequence;
mod syntax;

use std::collections::HashMap;
use std::fmt::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, ListBuilder, StringBuilder};
use arrow::datatypes::DataType::{self, Boolean, Int64, Utf8};
use serde::{Deserialize, Serialize};
use tailrace_common::wire::Wire;
use tailrace_common::{Error, Result, types};

use self::matcher::{Matcher, Preference, Searcher};
use self::syntax::Flags;
use super::scalar::{Argument, BigInt, Bool, Text, check};
use super::{Bind, Context, exactly, misuse, text};
use crate::expr::Expr;
use crate::kernel::{Body, ColumnarValue};
use crate::{Purity, kernel};

pub(super) const FUNCTIONS: &[(&str, Bind)] = &[
    ("regexp_extract", regexp_extract),
    ("regexp_like", |args, _| bind("regexp_like", Function::Like, args)),
    ("regexp_match", |args, _| bind("regexp_match", Function::Match, args)),
    ("regexp_count", |args, _| bind("regexp_count", Function::Count, args)),
    ("regexp_instr", |args, _| bind("regexp_instr", Function::Position, args)),
    ("regexp_substr", |args, _| bind("regexp_substr", Function::Text, args)),
    ("regexp_replace", |args, _| bind("regexp_replace", Function::Replace, args)),
    ("regexp_matches", |_, _| {
        Err(Error::unsupported("regexp_matches")
            .hint("use regexp_like for a condition, or regexp_match for the groups"))
    }),
];

/// One of PostgreSQL's functions. Each takes a text and a pattern first, and then the arguments that its comment lists.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Function {
    /// `regexp_like`: flags.
    Like,
    /// `regexp_match`: flags.
    Match,
    /// `regexp_count`: where to start, and flags.
    Count,
    /// `regexp_instr`: where to start, which match, whether its end is wanted, flags, and which group.
    Position,
    /// `regexp_substr`: where to start, which match, flags, and which group.
    Text,
    /// `regexp_replace`: the replacement, perhaps where to start and which match, and flags.
    Replace,
    /// `substring(text FROM pattern)`, which gives the first group if there is one.
    Substring,
}

impl Function {
    /// Returns the types of the parameters, the position of the flags among them, and the type of the result.
    fn signature(self, args: &[Expr]) -> (&'static [DataType], usize, DataType) {
        let is_number = |index: usize| args.get(index).is_some_and(|arg| arg.ty.is_integer());
        match self {
            Function::Like => (&[Utf8, Utf8, Utf8], 2, Boolean),
            Function::Match => (&[Utf8, Utf8, Utf8], 2, types::array_of(Utf8)),
            Function::Count => (&[Utf8, Utf8, Int64, Utf8], 3, Int64),
            Function::Position => (&[Utf8, Utf8, Int64, Int64, Int64, Utf8, Int64], 5, Int64),
            Function::Text => (&[Utf8, Utf8, Int64, Int64, Utf8, Int64], 4, Utf8),
            Function::Replace if is_number(3) || args.len() > 4 => (&[Utf8, Utf8, Utf8, Int64, Int64, Utf8], 5, Utf8),
            Function::Replace => (&[Utf8, Utf8, Utf8, Utf8], 3, Utf8),
            Function::Substring => (&[Utf8, Utf8], 2, Utf8),
        }
    }
}

/// Binds `substring(text FROM pattern)`.
pub(super) fn substring(args: Vec<Expr>) -> Result<Expr> {
    bind("substring", Function::Substring, args)
}

fn bind(name: &str, function: Function, args: Vec<Expr>) -> Result<Expr> {
    let (parameters, flags_at, ty) = function.signature(&args);
    let args = check(name, args, parameters, if function == Function::Replace { 3 } else { 2 })?;
    let constant = args[1].as_text().zip(args.get(flags_at).map_or(Some(""), Expr::as_text));
    let compiled = constant.map(|(pattern, flags)| function.compile(pattern, flags)).transpose()?;
    let purity = if compiled.is_some() && !parameters.contains(&Int64) { Purity::Total } else { Purity::Fallible };
    let call = Call { function, flags_at, constant: compiled.map(|(matcher, is_global)| (Wire(matcher), is_global)) };
    Ok(Expr::call(name, purity, args, ty, kernel!(call, Call::run)))
}

impl Function {
    /// Compiles a pattern. Also returns whether the flags ask for every match.
    fn compile(self, pattern: &str, flags: &str) -> Result<(Matcher, bool)> {
        let is_global = Flags::new(flags)?.is_global;
        if is_global && self != Function::Replace {
            return Err(Error::query("only regexp_replace takes the flag g").near(flags));
        }
        let matcher = Matcher::new(syntax::from_postgres(pattern, flags)?, Preference::Postgres);
        Ok((matcher.map_err(|error| error.near(pattern))?, is_global))
    }
}

#[derive(Serialize, Deserialize)]
struct Call {
    function: Function,
    flags_at: usize,
    /// What [`Function::compile`] gives, if the pattern and the flags are constants.
    constant: Option<(Wire<Matcher>, bool)>,
}

/// The text of one row, and the means to search it.
struct Search<'a, 'b> {
    text: &'a str,
    searcher: &'b mut Searcher,
    is_global: bool,
}

impl Call {
    /// Calls `each` for every row in turn. It gets `None` if the row's text, pattern or flags are NULL.
    fn each_row<'a>(
        &self,
        texts: &'a Argument<Text>,
        args: &[ColumnarValue],
        rows: usize,
        mut each: impl FnMut(usize, Option<Search<'a, '_>>) -> Result<()>,
    ) -> Result<()> {
        /// How many of a column's patterns stay compiled.
        const MAX_CACHED: usize = 256;
        if let Some((Wire(matcher), is_global)) = &self.constant {
            let searcher = &mut *matcher.searcher();
            return (0..rows).try_for_each(|row| {
                each(row, texts.get(row).map(|text| Search { text, searcher, is_global: *is_global }))
            });
        }
        let patterns = Argument::<Text>::new(&args[1])?;
        let flags = Argument::<Text>::optional(args, self.flags_at, "")?;
        let mut cache = HashMap::new();
        (0..rows).try_for_each(|row| {
            let (Some(text), Some(key)) = (texts.get(row), patterns.get(row).zip(flags.get(row))) else {
                return each(row, None);
            };
            if !cache.contains_key(&key) {
                if cache.len() == MAX_CACHED {
                    cache.clear();
                }
                cache.insert(key, self.function.compile(key.0, key.1).map_err(|error| Error::data(error.message()))?);
            }
            let (matcher, is_global) = &cache[&key];
            each(row, Some(Search { text, searcher: &mut matcher.searcher(), is_global: *is_global }))
        })
    }

    /// Collects what `value` gives for each row into an array, with NULL for a row that lacks a text, a pattern or
    /// flags.
    fn collect<'a, T, A: FromIterator<Option<T>>>(
        &self,
        texts: &'a Argument<Text>,
        (args, rows): (&[ColumnarValue], usize),
        value: impl Fn(usize, Search<'a, '_>) -> Result<Option<T>>,
    ) -> Result<A> {
        let mut values = Vec::with_capacity(rows);
        self.each_row(texts, args, rows, |row, search| {
            values.push(search.map_or(Ok(None), |search| value(row, search))?);
            Ok(())
        })?;
        Ok(A::from_iter(values))
    }

    fn run(&self, args: &[ColumnarValue], rows: usize) -> Result<ArrayRef> {
        let texts = &Argument::<Text>::new(&args[0])?;
        let input = (args, rows);
        let number = |index, default: i64| Argument::<BigInt>::optional(args, index, default);
        Ok(match self.function {
            Function::Like => {
                let is_match = |_, search: Search| Ok(Some(search.searcher.is_match(search.text)));
                Arc::new(self.collect::<_, Bool>(texts, input, is_match)?)
            }
            Function::Substring => Arc::new(self.collect::<_, Text>(texts, input, |_, search| {
                Ok(search.searcher.group(search.text, search.searcher.groups().min(1)))
            })?),
            Function::Count => {
                let starts = number(2, 1)?;
                Arc::new(self.collect::<_, BigInt>(texts, input, |row, mut search| {
                    starts.get(row).map(|start| Ok(search.matches_from(start)?.count() as i64)).transpose()
                })?)
            }
            Function::Position => {
                let numbers = [number(2, 1)?, number(3, 1)?, number(4, 0)?, number(6, 0)?];
                Arc::new(self.collect::<_, BigInt>(texts, input, |row, mut search| {
                    let [Some(start), Some(nth), Some(end), Some(group)] = numbers.each_ref().map(|n| n.get(row))
                    else {
                        return Ok(None);
                    };
                    if !matches!(end, 0 | 1) {
                        return Err(Error::data(format!(
                            "the fifth argument of regexp_instr must be 0 or 1, not {end}"
                        )));
                    }
                    let at = search.nth(start, nth, group)?.map(|found| if end == 1 { found.end } else { found.start });
                    Ok(Some(at.map_or(0, |at| search.text[..at].chars().count() as i64 + 1)))
                })?)
            }
            Function::Text => {
                let numbers = [number(2, 1)?, number(3, 1)?, number(5, 0)?];
                Arc::new(self.collect::<_, Text>(texts, input, |row, mut search| {
                    let [Some(start), Some(nth), Some(group)] = numbers.each_ref().map(|n| n.get(row)) else {
                        return Ok(None);
                    };
                    Ok(search.nth(start, nth, group)?.map(|found| &search.text[found]))
                })?)
            }
            Function::Match => self.groups(texts, args, rows)?,
            Function::Replace => self.replace(texts, args, rows)?,
        })
    }

    /// Returns the groups of each row's first match, or the whole match if the pattern has no groups.
    fn groups(&self, texts: &Argument<Text>, args: &[ColumnarValue], rows: usize) -> Result<ArrayRef> {
        let mut lists = ListBuilder::new(StringBuilder::new());
        self.each_row(texts, args, rows, |_, search| {
            lists.append_option(search.and_then(|Search { text, searcher, is_global: _ }| {
                searcher.capture_first(text).then_some(())?;
                Some((searcher.groups().min(1)..=searcher.groups()).map(|group| Some(&text[searcher.captured(group)?])))
            }));
            Ok(())
        })?;
        Ok(Arc::new(lists.finish()))
    }

    fn replace(&self, texts: &Argument<Text>, args: &[ColumnarValue], rows: usize) -> Result<ArrayRef> {
        let numbers = &args[..args.len().min(self.flags_at)];
        let replacements = Argument::<Text>::new(&args[2])?;
        let starts = Argument::<BigInt>::optional(numbers, 3, 1)?;
        let nths = numbers.get(4).map(Argument::<BigInt>::new).transpose()?;
        let text_bytes = (0..rows).filter_map(|row| texts.get(row)).map(str::len).sum::<usize>();
        let mut results = StringBuilder::with_capacity(rows, text_bytes.min(i32::MAX as usize));
        self.each_row(texts, args, rows, |row, search| {
            let nth = |search: &Search| nths.as_ref().map_or(Some((!search.is_global).into()), |nths| nths.get(row));
            let (Some(nth), Some(mut search), Some(replacement), Some(start)) =
                (search.as_ref().and_then(nth), search, replacements.get(row), starts.get(row))
            else {
                results.append_null();
                return Ok(());
            };
            // The number 0 stands for every match.
            let only = (nth != 0).then(|| from_one(nth, "number of a match")).transpose()?;
            let start = search.byte_offset(start)?;
            // What is written to the builder is the start of the next value that it appends.
            let rest = search.replace(start, only, replacement, &mut results).map_err(Error::internal)?;
            results.append_value(rest);
            Ok(())
        })?;
        Ok(Arc::new(results.finish()))
    }
}

impl<'a> Search<'a, '_> {
    /// Converts the position of a character, counted from 1, to that of a byte. It is past the end if the text is too
    /// short.
    fn byte_offset(&self, start: i64) -> Result<usize> {
        if start == 1 {
            return Ok(0);
        }
        let mut bounds = self.text.char_indices().map(|(at, _)| at).chain([self.text.len()]);
        Ok(bounds.nth(from_one(start, "start of a search")?).unwrap_or(usize::MAX))
    }

    /// Iterates over the matches from the character `start` on, counted from 1.
    fn matches_from(&mut self, start: i64) -> Result<impl Iterator<Item = Range<usize>>> {
        let mut start = self.byte_offset(start)?;
        Ok(std::iter::from_fn(move || self.searcher.next_match(self.text, &mut start)))
    }

    /// Finds a group of the `nth` match. In a pattern with no groups, group 1 is the whole match too.
    fn nth(&mut self, start: i64, nth: i64, group: i64) -> Result<Option<Range<usize>>> {
        let group = usize::try_from(group).map_err(|_| Error::data(format!("a match has no group {group}")))?;
        let found = self.matches_from(start)?.nth(from_one(nth, "number of a match")?);
        if group == 0 || (group == 1 && self.searcher.groups() == 0) {
            return Ok(found);
        }
        Ok(found.and_then(|found| {
            self.searcher.capture(self.text, found);
            self.searcher.captured(group)
        }))
    }

    /// Replaces each match from the byte `start` on, or `only` the one with that index. Writes the result up to the end
    /// of the last replacement, and returns the text after that.
    fn replace(
        &mut self,
        mut start: usize,
        only: Option<usize>,
        replacement: &str,
        out: &mut impl Write,
    ) -> Result<&'a str, fmt::Error> {
        let mut copied = 0;
        for index in 0..=only.unwrap_or(usize::MAX) {
            let Some(found) = self.searcher.next_match(self.text, &mut start) else { break };
            if only.is_none_or(|only| only == index) {
                out.write_str(&self.text[copied..found.start])?;
                copied = found.end;
                self.expand(replacement, found, out)?;
            }
        }
        Ok(&self.text[copied..])
    }

    /// Writes a replacement, in which `\1` to `\9` are groups, `\&` is the whole match and `\\` is a backslash.
    fn expand(&mut self, mut rest: &str, found: Range<usize>, out: &mut impl Write) -> fmt::Result {
        let mut is_captured = false;
        while let Some(at) = rest.bytes().position(|byte| byte == b'\\') {
            let after = &rest[at + 1..];
            out.write_str(&rest[..at])?;
            rest = after.get(1..).unwrap_or_default();
            match after.bytes().next() {
                Some(digit @ b'1'..=b'9') => {
                    if !std::mem::replace(&mut is_captured, true) {
                        self.searcher.capture(self.text, found.clone());
                    }
                    out.write_str(self.searcher.captured((digit - b'0').into()).map_or("", |group| &self.text[group]))?;
                }
                Some(b'&') => out.write_str(&self.text[found.clone()])?,
                Some(b'\\') => out.write_char('\\')?,
                _ => {
                    out.write_char('\\')?;
                    rest = after;
                }
            }
        }
        out.write_str(rest)
    }
}

/// Converts a number that SQL counts from 1 to an index.
fn from_one(number: i64, what: &str) -> Result<usize> {
    let index = usize::try_from(number).ok().and_then(|number| number.checked_sub(1));
    index.ok_or_else(|| Error::data(format!("the {what} counts from 1, and cannot be {number}")))
}

const EXTRACT_USAGE: &str = "regexp_extract(text, 'pattern' [, group]), with a constant pattern and group";

/// Binds `regexp_extract`, which gives a group of the first match, or NULL if there is no match.
fn regexp_extract(mut args: Vec<Expr>, _: &Context) -> Result<Expr> {
    if args.len() == 2 {
        args.push(Expr::literal(0));
    }
    let [value, pattern, group] = exactly(args, EXTRACT_USAGE)?;
    let groups = Groups::new(&pattern, [&group])?;
    let body = kernel!(groups, |groups: &Groups, args, rows| Ok(groups.extract(&args[0], rows)?.swap_remove(0)));
    Ok(Expr::call("regexp_extract", Purity::Total, [text(value, EXTRACT_USAGE)?, pattern, group], Utf8, body))
}

/// Returns the kernel that gives a ROW of what `regexp_extract` gives for each of some groups.
pub(super) fn extract_all<'a>(pattern: &Expr, groups: impl IntoIterator<Item = &'a Expr>) -> Result<Body> {
    let groups = Groups::new(pattern, groups)?;
    Ok(kernel!(groups, |groups: &Groups, args, rows| super::rows::row_of_texts(groups.extract(&args[0], rows)?)))
}

/// A pattern in Java's syntax, and the groups that are wanted of its first match.
#[derive(Serialize, Deserialize)]
struct Groups {
    matcher: Wire<Matcher>,
    wanted: Vec<usize>,
}

impl Groups {
    fn new<'a>(pattern: &Expr, groups: impl IntoIterator<Item = &'a Expr>) -> Result<Groups> {
        let written = pattern.as_text().ok_or_else(|| misuse(EXTRACT_USAGE))?;
        let matcher =
            Matcher::new(syntax::from_java(written), Preference::Java).map_err(|error| error.near(written))?;
        let index = |group: &Expr| match group.as_integer().and_then(|index| usize::try_from(index).ok()) {
            Some(index) if index <= matcher.searcher().groups() => Ok(index),
            Some(index) => Err(Error::query(format!("the pattern has no group {index}")).near(written)),
            None => Err(misuse(EXTRACT_USAGE)),
        };
        Ok(Groups { wanted: groups.into_iter().map(index).collect::<Result<_>>()?, matcher: Wire(matcher) })
    }

    /// Returns a column for each wanted group.
    fn extract(&self, texts: &ColumnarValue, rows: usize) -> Result<Vec<ArrayRef>> {
        let texts = Argument::<Text>::new(texts)?;
        let mut searcher = self.matcher.searcher();
        if self.wanted == [0] {
            return Ok(vec![Arc::new(Text::from_iter((0..rows).map(|row| searcher.group(texts.get(row)?, 0))))]);
        }
        let mut columns = Vec::from_iter(self.wanted.iter().map(|_| StringBuilder::with_capacity(rows, 0)));
        // After a join or `UNNEST`, a text is often in several rows in turn, and its groups are still captured.
        let mut latest = None;
        for row in 0..rows {
            let text = texts.get(row).filter(|text| {
                latest.take_if(|(earlier, _)| earlier != text);
                latest.get_or_insert_with(|| (*text, searcher.capture_first(text))).1
            });
            for (column, group) in columns.iter_mut().zip(&self.wanted) {
                column.append_option(text.and_then(|text| Some(&text[searcher.captured(*group)?])));
            }
        }
        Ok(columns.into_iter().map(|mut column| Arc::new(column.finish()) as ArrayRef).collect())
    }
}
