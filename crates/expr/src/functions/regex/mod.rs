//! Functions of regular expressions: PostgreSQL's, and Flink's `regexp_extract`.

mod matcher;
mod syntax;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, ListBuilder, StringBuilder};
use arrow::datatypes::DataType::{self, Boolean, Int64, Utf8};
use regex_automata::util::captures::Captures;
use serde::{Deserialize, Serialize};
use tailrace_common::wire::Wire;
use tailrace_common::{Error, Result, types};

use self::matcher::{Matcher, Preference};
use self::syntax::Flags;
use super::scalar::{Argument, BigInt, Bool, Text, check};
use super::{Bind, Context, exactly, misuse, text};
use crate::expr::{ColumnarValue, Expr};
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

/// One of PostgreSQL's functions. Each takes a text and a pattern first.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Function {
    /// Then flags.
    Like,
    /// Then flags.
    Match,
    /// Then where to start, and flags.
    Count,
    /// Then where to start, which match, whether its end is wanted, flags, and which group.
    Position,
    /// Then where to start, which match, flags, and which group.
    Text,
    /// Then the replacement, perhaps where to start and which match, and flags.
    Replace,
    /// `substring(text FROM pattern)`, which gives the first group if there is one.
    Substring,
}

impl Function {
    /// The types of its parameters, where the flags stand among them, and the type of its result.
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

/// `substring(text FROM pattern)`.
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
    /// A pattern's matcher, and whether the flags ask for every match.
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

/// What a function has to work on in one row.
struct Search<'a, 'b> {
    text: &'a str,
    matcher: &'b Matcher,
    is_global: bool,
    captures: &'b mut Captures,
}

impl Call {
    /// Calls `each` for every row in turn, with nothing if its text, its pattern or its flags are NULL.
    fn each_row<'a>(
        &self,
        texts: &'a Argument<Text>,
        args: &[ColumnarValue],
        rows: usize,
        mut each: impl FnMut(usize, Option<Search<'a, '_>>) -> Result<()>,
    ) -> Result<()> {
        /// How many of a column's patterns stay compiled.
        const MOST_CACHED: usize = 256;
        if let Some((Wire(matcher), is_global)) = &self.constant {
            let (captures, is_global) = (&mut matcher.captures(), *is_global);
            return (0..rows).try_for_each(|row| {
                each(row, texts.get(row).map(|text| Search { text, matcher, is_global, captures }))
            });
        }
        let (patterns, flags) =
            (Argument::<Text>::new(&args[1])?, Argument::<Text>::optional(args, self.flags_at, "")?);
        let mut cache = HashMap::new();
        (0..rows).try_for_each(|row| {
            let (Some(text), Some(key)) = (texts.get(row), patterns.get(row).zip(flags.get(row))) else {
                return each(row, None);
            };
            if !cache.contains_key(&key) {
                if cache.len() == MOST_CACHED {
                    cache.clear();
                }
                cache.insert(key, self.function.compile(key.0, key.1).map_err(|error| Error::data(error.message()))?);
            }
            let (matcher, is_global) = &cache[&key];
            each(row, Some(Search { text, matcher, is_global: *is_global, captures: &mut matcher.captures() }))
        })
    }

    /// The array of what `value` gives for each row that has a text, a pattern and flags.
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
        let (texts, input) = (&Argument::<Text>::new(&args[0])?, (args, rows));
        let number = |index, default: i64| Argument::<BigInt>::optional(args, index, default);
        Ok(match self.function {
            Function::Like => {
                let is_match = |_, search: Search| Ok(Some(search.matcher.is_match(search.text)));
                Arc::new(self.collect::<_, Bool>(texts, input, is_match)?)
            }
            Function::Substring => Arc::new(self.collect::<_, Text>(texts, input, |_, search| {
                Ok(search.matcher.group(search.text, search.matcher.groups().min(1), search.captures))
            })?),
            Function::Count => {
                let starts = number(2, 1)?;
                Arc::new(self.collect::<_, BigInt>(texts, input, |row, search| {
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

    /// The groups of each row's first match, or all of it if the pattern has none.
    fn groups(&self, texts: &Argument<Text>, args: &[ColumnarValue], rows: usize) -> Result<ArrayRef> {
        let mut lists = ListBuilder::new(StringBuilder::new());
        self.each_row(texts, args, rows, |_, search| {
            lists.append_option(search.and_then(|Search { text, matcher, captures, .. }| {
                matcher.capture(text, matcher.matches(text, 0).next()?, captures);
                Some(captures.iter().skip(matcher.groups().min(1)).map(|group| Some(&text[group?.range()])))
            }));
            Ok(())
        })?;
        Ok(Arc::new(lists.finish()))
    }

    fn replace(&self, texts: &Argument<Text>, args: &[ColumnarValue], rows: usize) -> Result<ArrayRef> {
        let numbers = &args[..args.len().min(self.flags_at)];
        let (replacements, starts) = (Argument::<Text>::new(&args[2])?, Argument::<BigInt>::optional(numbers, 3, 1)?);
        let nths = numbers.get(4).map(Argument::<BigInt>::new).transpose()?;
        let (mut results, mut result) = (StringBuilder::with_capacity(rows, 0), String::new());
        self.each_row(texts, args, rows, |row, search| {
            let nth = |search: &Search| nths.as_ref().map_or(Some((!search.is_global).into()), |nths| nths.get(row));
            let (Some(nth), Some(search), Some(replacement), Some(start)) =
                (search.as_ref().and_then(nth), search, replacements.get(row), starts.get(row))
            else {
                results.append_null();
                return Ok(());
            };
            // The number 0 stands for every match.
            let (skipped, taken) = if nth == 0 { (0, usize::MAX) } else { (from_one(nth, "number of a match")?, 1) };
            let mut copied = 0;
            result.clear();
            for found in search.matches_from(start)?.skip(skipped).take(taken) {
                result.push_str(&search.text[copied..found.start]);
                copied = found.end;
                expand(replacement, search.text, found, search.matcher, search.captures, &mut result);
            }
            result.push_str(&search.text[copied..]);
            results.append_value(&result);
            Ok(())
        })?;
        Ok(Arc::new(results.finish()))
    }
}

impl<'a, 'b> Search<'a, 'b> {
    /// The matches from a character on, counted from 1.
    fn matches_from(&self, start: i64) -> Result<impl Iterator<Item = Range<usize>> + use<'a, 'b>> {
        let mut bounds = self.text.char_indices().map(|(at, _)| at).chain([self.text.len()]);
        Ok(self.matcher.matches(self.text, bounds.nth(from_one(start, "start of a search")?).unwrap_or(usize::MAX)))
    }

    /// Where a group of the `nth` match is. In a pattern with no groups, group 1 is the whole match too.
    fn nth(&mut self, start: i64, nth: i64, group: i64) -> Result<Option<Range<usize>>> {
        let group = usize::try_from(group).map_err(|_| Error::data(format!("a match has no group {group}")))?;
        let found = self.matches_from(start)?.nth(from_one(nth, "number of a match")?);
        if group == 0 || (group == 1 && self.matcher.groups() == 0) {
            return Ok(found);
        }
        Ok(found.and_then(|found| {
            self.matcher.capture(self.text, found, self.captures);
            self.captures.get_group(group).map(|group| group.range())
        }))
    }
}

/// The index of what SQL counts from 1.
fn from_one(number: i64, what: &str) -> Result<usize> {
    let index = usize::try_from(number).ok().and_then(|number| number.checked_sub(1));
    index.ok_or_else(|| Error::data(format!("the {what} counts from 1, and cannot be {number}")))
}

/// Appends a replacement, in which `\1` to `\9` are groups, `\&` is the whole match and `\\` is a backslash.
fn expand(
    mut rest: &str,
    text: &str,
    found: Range<usize>,
    matcher: &Matcher,
    captures: &mut Captures,
    out: &mut String,
) {
    let mut is_captured = false;
    while let Some((plain, after)) = rest.split_once('\\') {
        out.push_str(plain);
        rest = after.get(1..).unwrap_or_default();
        match after.bytes().next() {
            Some(digit @ b'1'..=b'9') => {
                if !std::mem::replace(&mut is_captured, true) {
                    matcher.capture(text, found.clone(), captures);
                }
                out.push_str(captures.get_group((digit - b'0').into()).map_or("", |group| &text[group.range()]));
            }
            Some(b'&') => out.push_str(&text[found.clone()]),
            Some(b'\\') => out.push('\\'),
            _ => {
                out.push('\\');
                rest = after;
            }
        }
    }
    out.push_str(rest);
}

/// The text of a group of the first match: NULL if there is no match.
fn regexp_extract(mut args: Vec<Expr>, _: &Context) -> Result<Expr> {
    const USAGE: &str = "regexp_extract(text, 'pattern' [, group]), with a constant pattern and group";
    if args.len() == 2 {
        args.push(Expr::literal(0));
    }
    let [value, pattern, group] = exactly(args, USAGE)?;
    let written = pattern.as_text().ok_or_else(|| misuse(USAGE))?;
    let matcher = Matcher::new(syntax::from_java(written), Preference::Java).map_err(|error| error.near(written))?;
    let index = group.as_integer().and_then(|index| usize::try_from(index).ok()).ok_or_else(|| misuse(USAGE))?;
    if index > matcher.groups() {
        return Err(Error::query(format!("the pattern has no group {index}")).near(written));
    }
    let body = kernel!((Wire(matcher), index), |(matcher, index): &(Wire<Matcher>, usize), args, rows| {
        let (texts, mut captures) = (Argument::<Text>::new(&args[0])?, matcher.captures());
        Ok(Arc::new(Text::from_iter((0..rows).map(|row| matcher.group(texts.get(row)?, *index, &mut captures)))))
    });
    Ok(Expr::call("regexp_extract", Purity::Total, [text(value, USAGE)?, pattern, group], Utf8, body))
}
