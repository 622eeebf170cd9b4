//! Functions that write and read times in a pattern, and that convert numbers to times.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, StringBuilder};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Int64Type, IntervalMonthDayNanoType};
use tailrace_common::error::quoted;
use tailrace_common::text::pattern::{Language, Pattern, Subject};
use tailrace_common::text::time::EpochUnit;
use tailrace_common::types::{self, TIMESTAMP};
use tailrace_common::wire::Wire;
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result};

use super::{instant, out_of_range, timestamp};
use crate::clock::Clock;
use crate::expr::Expr;
use crate::functions::scalar::{Argument, Text};
use crate::functions::{Bind, Context, array, cast, datafusion, exactly, misuse, text};
use crate::kernel::ColumnarValue;
use crate::{Purity, kernel};

const SECONDS: EpochUnit = EpochUnit::ALL[0];

pub(in crate::functions) const FUNCTIONS: &[(&str, Bind)] = &[
    ("strftime", |args, context| write("strftime", None, args, context)),
    ("to_char", |args, context| write("to_char", Some(Language::Postgres), args, context)),
    ("date_format", |args, context| write("date_format", Some(Language::Java), args, context)),
    ("from_unixtime", from_unixtime),
    ("strptime", |args, context| strptime(args, None, context, false)),
    ("try_strptime", |args, context| strptime(args, None, context, true)),
    ("to_timestamp", to_timestamp),
    ("to_timestamp_ltz", to_timestamp_ltz),
    ("to_timestamp_seconds", |args, context| in_unit("to_timestamp_seconds", args, context)),
    ("to_timestamp_millis", |args, context| in_unit("to_timestamp_millis", args, context)),
    ("to_timestamp_micros", |args, context| in_unit("to_timestamp_micros", args, context)),
    ("to_timestamp_nanos", |args, context| in_unit("to_timestamp_nanos", args, context)),
    ("to_unixtime", |args, context| in_unit("to_unixtime", args, context)),
    ("to_date", |args, _| match <[Expr; 1]>::try_from(args) {
        Ok([value]) if value.ty.is_integer() => Ok(value.cast(&Int32)?.retype(Date32)),
        Ok([value]) => value.cast(&Date32),
        Err(args) => read("to_date", args, None, false, |_| Date32),
    }),
];

/// Compiles a pattern in a function's own language, or in the likeliest one if the function has none.
fn compile(pattern: &str, language: Option<Language>) -> Result<Pattern> {
    language.map_or_else(|| Pattern::in_any_language(pattern), |language| Pattern::in_language(pattern, language))
}

fn write(name: &str, language: Option<Language>, args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let usage = format!("{name}(timestamp, pattern)");
    let [time, pattern] = exactly(args, &usage)?;
    if time.ty.is_numeric() {
        return Err(Error::unsupported(format!("{name} of a number"))
            .hint("use round and CAST, or to_timestamp if it counts seconds since 1970"));
    }
    let constant = pattern.as_text().map(|pattern| compile(pattern, language)).transpose()?;
    let time = match time.ty {
        Interval(_) => time,
        Date32 if constant.as_ref().is_none_or(Pattern::has_offset) => instant(time, context.zone)?,
        _ => timestamp(time)?,
    };
    let body = kernel!((constant, language), write_all);
    Ok(Expr::call(name, Purity::Fallible, [time, text(pattern, &usage)?], Utf8, body))
}

fn write_all(
    (constant, language): &(Option<Pattern>, Option<Language>),
    args: &[ColumnarValue],
    rows: usize,
) -> Result<ArrayRef> {
    let values = array(&args[0], rows)?;
    let patterns = Argument::<Text>::new(&args[1])?;
    let clock = Clock::of(values.data_type());
    let intervals = values.as_primitive_opt::<IntervalMonthDayNanoType>();
    let ticks = if intervals.is_some() { None } else { Some(types::recast(&values, &Int64)?) };
    let ticks = ticks.as_ref().map_or(&[][..], |ticks| ticks.as_primitive::<Int64Type>().values());
    // In a stream the next row usually has the same second, and so the same text.
    let is_by_second = constant.as_ref().is_some_and(|pattern| !pattern.has_fraction());
    let mut texts = StringBuilder::with_capacity(rows, 16 * rows);
    let mut text = String::new();
    let mut latest_second = None;
    let mut latest_pattern = constant.clone();
    for row in 0..rows {
        let Some(written) = patterns.get(row).filter(|_| values.is_valid(row)) else {
            texts.append_null();
            continue;
        };
        let ticks = ticks.get(row).copied().unwrap_or_default();
        let subject = match intervals {
            Some(intervals) => Subject::Interval(intervals.value(row)),
            None if is_by_second && latest_second == Some(clock.seconds(ticks)) => {
                texts.append_value(&text);
                continue;
            }
            None => {
                let time = clock.read(ticks);
                latest_second = Some(clock.seconds(ticks));
                Subject::Time(time, time.date().ok_or_else(out_of_range)?, clock.zone)
            }
        };
        let pattern = match &latest_pattern {
            Some(pattern) if constant.is_some() || pattern.text == written => pattern,
            _ => latest_pattern.insert(compile(written, *language).map_err(|error| Error::data(error.message()))?),
        };
        text.clear();
        pattern.write(&subject, &mut text)?;
        // PostgreSQL gives NULL for an empty pattern.
        texts.append_option(Some(&text).filter(|_| !written.is_empty() || *language != Some(Language::Postgres)));
    }
    Ok(Arc::new(texts.finish()))
}

/// Binds Flink's `from_unixtime`, which writes seconds since 1970 as a local time in the session's zone.
fn from_unixtime(mut args: Vec<Expr>, context: &Context) -> Result<Expr> {
    const USAGE: &str = "from_unixtime(whole seconds [, 'yyyy-MM-dd HH:mm:ss'])";
    let pattern = if args.len() == 2 { args.pop() } else { None };
    let [seconds] = exactly(args, USAGE)?;
    if !seconds.ty.is_integer() && seconds.ty != Null {
        return Err(misuse(USAGE));
    }
    let time = cast::from_epoch(seconds.cast(&Int64)?, SECONDS, &types::timestamptz(context.zone))?;
    let pattern = pattern.unwrap_or_else(|| Expr::literal("yyyy-MM-dd HH:mm:ss"));
    write("from_unixtime", Some(Language::SimpleJava), vec![time, pattern], context)
}

/// Binds a function that reads text in a constant pattern, as the type that `type_of` gives for the pattern. A
/// `respelt` pattern replaces the written one.
fn read(
    name: &str,
    args: Vec<Expr>,
    respelt: Option<&str>,
    is_lenient: bool,
    type_of: impl Fn(&Pattern) -> DataType,
) -> Result<Expr> {
    let usage = format!("{name}(text, pattern), with a constant pattern");
    let [value, written] = exactly(args, &usage)?;
    let pattern = Pattern::in_any_language(respelt.or(written.as_text()).ok_or_else(|| misuse(&usage))?)?;
    let ty = type_of(&pattern);
    let given = (pattern, is_lenient, Wire(ty.clone()));
    let body = kernel!(given, |(pattern, is_lenient, Wire(ty)): &(Pattern, bool, Wire<DataType>), args, rows| {
        let (texts, zone) = (array(&args[0], rows)?, types::zone_of(ty));
        // In a log the next row often has the same time.
        let mut latest = None;
        let read = |text| {
            let Some::<&str>(text) = text else { return Ok(None) };
            latest.take_if(|(earlier, _)| *earlier != text);
            let (_, moment) = *latest.get_or_insert_with(|| (text, pattern.parse(text.as_bytes())));
            match moment
                .and_then(|moment| if *ty == Date32 { Some(moment.days().into()) } else { moment.ticks(1000, zone) })
            {
                None if !is_lenient => {
                    Err(Error::data(format!("{} is not a time like '{}'", quoted(text.as_bytes()), pattern.text))
                        .hint("try_strptime gives NULL for such a value"))
                }
                ticks => Ok(ticks),
            }
        };
        let ticks = texts.as_string::<i32>().iter().map(read).collect::<Result<Int64Array>>()?;
        types::recast(&(Arc::new(ticks) as ArrayRef), ty)
    });
    let purity = if is_lenient { Purity::Total } else { Purity::Fallible };
    Ok(Expr::call(name, purity, [text(value, &usage)?, written], ty, body))
}

pub(in crate::functions) fn strptime(
    args: Vec<Expr>,
    respelt: Option<&str>,
    context: &Context,
    is_lenient: bool,
) -> Result<Expr> {
    let type_of = |pattern: &Pattern| if pattern.has_offset() { types::timestamptz(context.zone) } else { TIMESTAMP };
    read(if is_lenient { "try_strptime" } else { "strptime" }, args, respelt, is_lenient, type_of)
}

/// Binds `to_timestamp`, of seconds since 1970, of text in the usual spellings, or of text and a pattern. The forms
/// that PostgreSQL has give an instant, as they do there.
fn to_timestamp(args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let instant = types::timestamptz(context.zone);
    match <[Expr; 1]>::try_from(args) {
        Ok([seconds]) if seconds.ty.is_numeric() => cast::from_epoch(seconds, SECONDS, &instant),
        Ok([other]) => timestamp(other),
        Err(args) => read("to_timestamp", args, None, false, |pattern| {
            if pattern.has_offset() || pattern.language == Language::Postgres { instant.clone() } else { TIMESTAMP }
        }),
    }
}

/// Binds one of DataFusion's functions that give a time in some unit. If the call has a pattern, we read the text
/// ourselves.
fn in_unit(name: &str, args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let args = if args.len() > 1 { vec![read(name, args, None, false, |_| TIMESTAMP)?] } else { args };
    datafusion::bind(name, args, context)
}

fn to_timestamp_ltz(mut args: Vec<Expr>, context: &Context) -> Result<Expr> {
    const USAGE: &str = "to_timestamp_ltz(number [, 0, 3, 6 or 9]) or to_timestamp_ltz(text [, pattern [, zone]])";
    let ty = types::timestamptz(context.zone);
    if args.first().is_some_and(|first| first.ty == Utf8) {
        let zone = if args.len() == 3 { args.pop() } else { None };
        let zone = zone.map_or(Ok(context.zone), |zone| Zone::parse(zone.as_text().ok_or_else(|| misuse(USAGE))?))?;
        return match <[Expr; 1]>::try_from(args) {
            Ok([text]) => text.cast(&ty),
            Err(args) => read("to_timestamp_ltz", args, None, false, |_| types::timestamptz(zone))?.cast(&ty),
        };
    }
    if args.len() == 1 {
        args.push(Expr::literal(3));
    }
    let [number, precision] = exactly(args, USAGE)?;
    let unit = EpochUnit::ALL.into_iter().find(|unit| precision.as_integer() == Some(9 - i64::from(unit.nanos_power)));
    cast::from_epoch(number, unit.ok_or_else(|| misuse(USAGE))?, &ty)
}
