//! Date and time functions that DataFusion lacks or defines otherwise.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, TimestampMicrosecondArray, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Int64Type, TimeUnit};

use super::{Bind, Context, PROCTIME, array, cast, datafusion, exactly, interval, misuse, text};
use crate::error::quoted;
use crate::expr::{ColumnarValue, Expr, Kind, Op, Purity, ScalarValue};
use crate::kernel::Kernel;
use crate::text::time::{EpochUnit, Pattern};
use crate::types::{self, TIMESTAMP};
use crate::wire::Wire;
use crate::zone::Zone;
use crate::{Error, Result, kernel};

const SECONDS: EpochUnit = EpochUnit::ALL[0];
const MILLISECONDS: EpochUnit = EpochUnit::ALL[1];

pub(super) const FUNCTIONS: &[(&str, Bind)] = &[
    ("now", now),
    (PROCTIME, |args, context| {
        let [] = exactly(args, "proctime()")?;
        Ok(clock(PROCTIME, context.zone))
    }),
    ("current_timestamp", now),
    ("localtimestamp", |args, context| now(args, context)?.cast(&TIMESTAMP)),
    ("current_date", |args, context| now(args, context)?.cast(&Date32)),
    ("today", |args, context| now(args, context)?.cast(&Date32)),
    ("date", |args, _| exactly(args, "date(timestamp or text)").and_then(|[value]| value.cast(&Date32))),
    ("strptime", |args, context| strptime(args, context, false)),
    ("try_strptime", |args, context| strptime(args, context, true)),
    ("strftime", strftime),
    ("to_char", strftime),
    ("date_format", strftime),
    ("to_timestamp", to_timestamp),
    ("to_timestamp_ltz", to_timestamp_ltz),
    ("timezone", timezone),
    ("date_part", date_part),
    ("year", |args, context| part("year", args, context)),
    ("quarter", |args, context| part("quarter", args, context)),
    ("month", |args, context| part("month", args, context)),
    ("week", |args, context| part("week", args, context)),
    ("day", |args, context| part("day", args, context)),
    ("dayofmonth", |args, context| part("day", args, context)),
    ("dayofyear", |args, context| part("doy", args, context)),
    ("hour", |args, context| part("hour", args, context)),
    ("minute", |args, context| part("minute", args, context)),
    ("second", |args, context| datafusion::bind("date_part", [vec![Expr::literal("second")], args].concat(), context)),
    ("epoch", |args, context| part("epoch", args, context)),
    ("epoch_ms", |args, _| match exactly(args, "epoch_ms(timestamp or number)")? {
        [number] if number.ty.is_numeric() => cast::from_epoch(number, MILLISECONDS, &TIMESTAMP),
        [time] => whole_units(timestamp(time)?, 1_000_000),
    }),
    ("timestampdiff", timestampdiff),
    ("timestampadd", |args, _| {
        let [unit, count, time] = exactly(args, "timestampadd(unit, count, timestamp)")?;
        let length = Expr::binary(Op::Multiply, one(&unit)?, count)?;
        Expr::binary(Op::Add, timestamp(time)?, length)
    }),
];

fn timestamp(time: Expr) -> Result<Expr> {
    if matches!(time.ty, Timestamp(..)) { Ok(time) } else { time.cast(&TIMESTAMP) }
}

fn now(args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let [] = exactly(args, "now()")?;
    let fixed =
        |micros| Expr::literal(ScalarValue::TimestampMicrosecond(Some(micros), Some(context.zone.name().into())));
    Ok(context.now.map_or_else(|| clock(crate::expr::NOW, context.zone), fixed))
}

/// The time at which each batch is computed.
fn clock(name: &str, zone: Zone) -> Expr {
    Expr::call(
        name,
        Purity::Volatile,
        [],
        types::timestamptz(zone),
        kernel!(Wire(zone), |zone: &Wire<Zone>, _, rows| {
            let micros = chrono::Utc::now().timestamp_micros();
            Ok(Arc::new(TimestampMicrosecondArray::from_value(micros, rows).with_timezone(zone.name())))
        }),
    )
}

fn strptime(args: Vec<Expr>, context: &Context, lenient: bool) -> Result<Expr> {
    const USAGE: &str = "strptime(text, '%d/%m/%Y %H:%M'), with a constant pattern";
    let [value, format] = exactly(args, USAGE)?;
    let pattern = Pattern::new(&percent_pattern(format.as_text().ok_or_else(|| misuse(USAGE))?))?;
    let ty = if pattern.has_offset() { types::timestamptz(context.zone) } else { TIMESTAMP };
    let (name, purity) = if lenient { ("try_strptime", Purity::Total) } else { ("strptime", Purity::Fallible) };
    Ok(Expr::call(
        name,
        purity,
        [text(value, USAGE)?, format],
        ty.clone(),
        kernel!((Wire(pattern), lenient, Wire(ty)), |(pattern, lenient, Wire(ty)): &(
            Wire<Pattern>,
            bool,
            Wire<DataType>
        ),
                                                     args,
                                                     rows| {
            let read = |text: Option<&str>| {
                let Some(text) = text else { return Ok(None) };
                match pattern.parse(text.as_bytes()).and_then(|moment| moment.ticks(1000, None)) {
                    None if !lenient => {
                        Err(Error::data(format!("{} is not a time like '{}'", quoted(text.as_bytes()), pattern.text))
                            .hint("try_strptime gives NULL for such a value"))
                    }
                    micros => Ok(micros),
                }
            };
            let times = array(&args[0], rows)?
                .as_string::<i32>()
                .iter()
                .map(read)
                .collect::<Result<TimestampMicrosecondArray>>()?;
            Ok(Arc::new(times.with_data_type(ty.clone())))
        }),
    ))
}

/// A pattern with no `%` is taken as Flink's (`yyyy-MM-dd HH:mm:ss`) or PostgreSQL's (`YYYY-MM-DD HH24:MI:SS`).
fn percent_pattern(pattern: &str) -> String {
    const FIELDS: &[(&str, &str)] = &[
        ("yyyy", "%Y"),
        ("YYYY", "%Y"),
        ("yy", "%y"),
        ("YY", "%y"),
        ("MMMM", "%B"),
        ("MMM", "%b"),
        ("Month", "%B"),
        ("Mon", "%b"),
        ("MM", "%m"),
        ("dd", "%d"),
        ("DD", "%d"),
        ("HH24", "%H"),
        ("HH12", "%I"),
        ("HH", "%H"),
        ("hh", "%I"),
        ("mm", "%M"),
        ("MI", "%M"),
        ("ss", "%S"),
        ("SSSSSS", "%6f"),
        ("SSS", "%3f"),
        ("SS", "%S"),
        ("MS", "%3f"),
        ("US", "%6f"),
        ("EEEE", "%A"),
        ("EEE", "%a"),
        ("Day", "%A"),
        ("Dy", "%a"),
        ("AM", "%p"),
        ("PM", "%p"),
        ("XXX", "%:z"),
        ("a", "%p"),
        ("M", "%-m"),
        ("d", "%-d"),
        ("H", "%-H"),
        ("h", "%-I"),
    ];
    if pattern.contains('%') {
        return pattern.into();
    }
    let mut respelt = String::new();
    // Every second piece stood in quotes, and is no field.
    for (index, mut rest) in pattern.split(['\'', '"']).enumerate() {
        while let Some(next) = rest.chars().next() {
            let plain = &rest[..next.len_utf8()];
            let field = FIELDS.iter().find(|(field, _)| index % 2 == 0 && rest.starts_with(field));
            let (written, meaning) = field.copied().unwrap_or((plain, plain));
            respelt.push_str(meaning);
            rest = &rest[written.len()..];
        }
    }
    respelt
}

fn strftime(args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let [time, format] = exactly(args, "strftime(timestamp, '%Y-%m-%d')")?;
    let pattern = format.as_text().map(|pattern| percent_pattern(pattern).replace("%f", "%6f"));
    let is_fraction =
        |field: &str| field.trim_start_matches(|c: char| !c.is_alphabetic() && c != '+').starts_with(['f', '+']);
    let is_by_second = pattern.as_ref().is_some_and(|pattern| !pattern.split('%').skip(1).any(is_fraction));
    let call = datafusion::bind("to_char", vec![timestamp(time)?, pattern.map_or(format, Expr::literal)], context)?;
    let (Kind::Call(inner), true) = (&call.kind, is_by_second) else { return Ok(call) };
    let body = kernel!(inner.clone(), once_a_second);
    Ok(Expr::call(&inner.name, inner.purity, call.args.clone(), call.ty.clone(), body))
}

/// Runs a kernel of a time and a constant once for each run of rows in the same second.
fn once_a_second(kernel: &Kernel, args: &[ColumnarValue], rows: usize) -> Result<ArrayRef> {
    let times = array(&args[0], rows)?;
    let (ticks, second) = (types::recast(&times, &Int64)?, 1_000_000_000 / types::tick_nanos(times.data_type()));
    let (mut firsts, mut latest) = (vec![], None);
    let run = |(row, tick): (u32, Option<i64>)| {
        let own = Some(tick.map(|tick| tick.div_euclid(second)));
        firsts.extend((std::mem::replace(&mut latest, own) != own).then_some(row));
        firsts.len() as u32 - 1
    };
    let runs = UInt32Array::from(Vec::from_iter((0..).zip(ticks.as_primitive::<Int64Type>()).map(run)));
    let firsts = take(&times, &UInt32Array::from(firsts), None)?;
    let results = kernel.run(&[ColumnarValue::Array(firsts.clone()), args[1].clone()], firsts.len())?;
    Ok(take(&results, &runs, None)?)
}

/// From seconds since 1970, from text in the usual spellings, or from text and a pattern.
fn to_timestamp(args: Vec<Expr>, context: &Context) -> Result<Expr> {
    if args.len() == 2 {
        return strptime(args, context, false);
    }
    match exactly(args, "to_timestamp(seconds), to_timestamp(text) or to_timestamp(text, 'pattern')")? {
        [seconds] if seconds.ty.is_numeric() => cast::from_epoch(seconds, SECONDS, &TIMESTAMP),
        [other] => timestamp(other),
    }
}

fn to_timestamp_ltz(mut args: Vec<Expr>, context: &Context) -> Result<Expr> {
    const USAGE: &str = "to_timestamp_ltz(number [, 0, 3, 6 or 9])";
    if args.len() == 1 {
        args.push(Expr::literal(3));
    }
    let [number, precision] = exactly(args, USAGE)?;
    let unit = EpochUnit::ALL.into_iter().find(|unit| precision.as_integer() == Some(9 - i64::from(unit.nanos_power)));
    cast::from_epoch(number, unit.ok_or_else(|| misuse(USAGE))?, &types::timestamptz(context.zone))
}

/// `time AT TIME ZONE zone`: an instant as that zone's clocks show it, or the other way round.
fn timezone(args: Vec<Expr>, context: &Context) -> Result<Expr> {
    const USAGE: &str = "timezone('Europe/Berlin', timestamp), with a constant zone";
    let [zone, time] = exactly(args, USAGE)?;
    let zone = Zone::parse_postgres_argument(zone.as_text().ok_or_else(|| misuse(USAGE))?)?;
    let time = timestamp(time)?;
    let Timestamp(unit, had_zone) = time.ty.clone() else { return Err(misuse(USAGE)) };
    let there = time.cast(&Timestamp(unit, Some(zone.name().into())))?;
    there.cast(&Timestamp(unit, had_zone.is_none().then(|| context.zone.name().into())))
}

fn part(name: &str, mut args: Vec<Expr>, context: &Context) -> Result<Expr> {
    args.insert(0, Expr::literal(name));
    date_part(args, context)
}

fn date_part(args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let [field, time] = exactly(args, "date_part('hour', timestamp)")?;
    if matches!(time.ty, Interval(_)) && field.as_text().is_some_and(|field| field.eq_ignore_ascii_case("epoch")) {
        return Expr::binary(Op::Divide, interval::to_nanos(time).cast(&Float64)?, Expr::literal(1e9));
    }
    let time = if time.ty == Utf8 { timestamp(time)? } else { time };
    if matches!(time.ty, Timestamp(..)) && field.as_text().is_some_and(|field| field.eq_ignore_ascii_case("second")) {
        return Ok(
            datafusion::bind("date_part", vec![Expr::literal("microsecond"), time], context)?.retype(Decimal128(8, 6))
        );
    }
    datafusion::bind("date_part", vec![field, time], context)
}

/// An interval of one `unit`.
fn one(unit: &Expr) -> Result<Expr> {
    let name = unit.as_text().ok_or_else(|| Error::query("the first argument must be a unit, such as SECOND"))?;
    Expr::literal(if name.eq_ignore_ascii_case("quarter") { "3 months".into() } else { format!("1 {name}") })
        .cast(&types::INTERVAL)
}

/// Whole units from the first time to the second.
fn timestampdiff(args: Vec<Expr>, _: &Context) -> Result<Expr> {
    let [unit, from, to] = exactly(args, "timestampdiff(unit, from, to)")?;
    let nanos = interval::constant(&one(&unit)?).and_then(crate::text::interval::fixed_nanos);
    let nanos = nanos.ok_or_else(|| Error::unsupported("timestampdiff in months or years"))?;
    let ty = types::common(&timestamp(from.clone())?.ty, &timestamp(to.clone())?.ty).unwrap_or(TIMESTAMP);
    let ticks = Expr::binary(Op::Subtract, to.cast(&ty)?.retype(Int64), from.cast(&ty)?.retype(Int64))?;
    whole_units(ticks.retype(ty), nanos as i64)
}

fn whole_units(time: Expr, unit_nanos: i64) -> Result<Expr> {
    let time = if unit_nanos < 1000 { time.cast(&DataType::Timestamp(TimeUnit::Nanosecond, None))? } else { time };
    let ticks = Expr::literal(unit_nanos / types::tick_nanos(&time.ty));
    Expr::binary(Op::Divide, time.retype(Int64), ticks)
}
