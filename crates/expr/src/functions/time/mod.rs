//! Date and time functions that DataFusion lacks or defines otherwise. This file has the current time, zones and
//! differences.

pub(super) mod parts;
pub(super) mod patterns;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Date32Array, Int64Array, TimestampMicrosecondArray};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Int64Type, TimeUnit};
use chrono::NaiveDate;
use tailrace_common::calendar::SECOND_NANOS;
use tailrace_common::text::interval::{Unit, fixed_nanos};
use tailrace_common::text::time::EpochUnit;
use tailrace_common::types::{self, TIMESTAMP};
use tailrace_common::wire::Wire;
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result};

use super::scalar::{Int, scalar};
use super::{Bind, Context, PROCTIME, array, cast, exactly, interval, misuse};
use crate::expr::{Expr, Op, ScalarValue};
use crate::{Purity, kernel};

/// The function behind `FLOOR(time TO unit)`.
pub const FLOOR: &str = "floor(to)";

pub(super) const FUNCTIONS: &[(&str, Bind)] = &[
    ("now", now),
    (PROCTIME, |args, context| {
        let [] = exactly(args, "proctime()")?;
        Ok(clock(PROCTIME, context.zone))
    }),
    ("current_timestamp", now_with_digits),
    ("localtimestamp", |args, context| now_with_digits(args, context)?.cast(&TIMESTAMP)),
    ("current_date", |args, context| now(args, context)?.cast(&Date32)),
    ("today", |args, context| now(args, context)?.cast(&Date32)),
    ("date", |args, _| exactly(args, "date(timestamp or text)").and_then(|[value]| value.cast(&Date32))),
    ("make_date", |args, _| {
        scalar!("make_date", Fallible, args, |year: Int, month: Int, day: Int| -> Date32Array {
            // The year before 1 is -1.
            let date =
                NaiveDate::from_ymd_opt(year + i32::from(year < 0), month as u32, day as u32).filter(|_| year != 0);
            Some(
                date.ok_or_else(|| Error::data(format!("there is no date {year}-{month:02}-{day:02}")))?
                    .to_epoch_days(),
            )
        })
    }),
    ("timezone", timezone),
    ("epoch_ms", |args, _| match exactly(args, "epoch_ms(timestamp or number)")? {
        [number] if number.ty.is_numeric() => cast::from_epoch(number, EpochUnit::ALL[1], &TIMESTAMP),
        [time] => whole_units(timestamp(time)?, 1_000_000),
    }),
    (FLOOR, |args, _| exactly(args, "FLOOR(time TO unit)").and_then(|[time, unit]| parts::floor(time, unit))),
    ("timestampdiff", timestampdiff),
    ("timestampadd", timestampadd),
];

fn out_of_range() -> Error {
    Error::data("overflow: a time is out of range")
}

pub(super) fn timestamp(time: Expr) -> Result<Expr> {
    if matches!(time.ty, Timestamp(..)) { Ok(time) } else { time.cast(&TIMESTAMP) }
}

/// Converts a time to an instant that is shown in `zone`.
fn instant(time: Expr, zone: Zone) -> Result<Expr> {
    let unit = if let Timestamp(unit, _) = time.ty { unit } else { TimeUnit::Microsecond };
    time.cast(&Timestamp(unit, Some(zone.name().into())))
}

fn now(args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let [] = exactly(args, "now()")?;
    let fixed =
        |micros| Expr::literal(ScalarValue::TimestampMicrosecond(Some(micros), Some(context.zone.name().into())));
    context.clock_use.record();
    Ok(context.now.map_or_else(|| clock(crate::expr::NOW, context.zone), fixed))
}

/// Binds `current_timestamp`, which may be given the number of digits that it has after the second.
fn now_with_digits(args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let time = now(vec![], context)?;
    match &args[..] {
        [] => Ok(time),
        [digits] if let Some(digits @ 0..=9) = digits.as_integer() => Ok(with_digits(time, digits as u64, true)),
        _ => Err(misuse("current_timestamp(digits), with a constant from 0 to 9")),
    }
}

/// Makes a volatile call that gives the time at which each batch is computed.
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

/// Binds `time AT TIME ZONE zone`, which converts an instant to that zone's local time, or a local time there to an
/// instant.
fn timezone(args: Vec<Expr>, context: &Context) -> Result<Expr> {
    const USAGE: &str = "timezone('Europe/Berlin', timestamp), with a constant zone";
    let [zone, time] = exactly(args, USAGE)?;
    let offset = || Zone::fixed((fixed_nanos(interval::constant(&zone)?)? / i128::from(SECOND_NANOS)).try_into().ok()?);
    let zone = zone.as_text().map_or_else(|| offset().ok_or_else(|| misuse(USAGE)), Zone::parse_postgres_argument)?;
    // PostgreSQL takes a DATE, or text, for an instant in the session's zone.
    in_zone(if matches!(time.ty, Timestamp(..)) { time } else { instant(time, context.zone)? }, zone, context)
}

pub(super) fn in_zone(time: Expr, zone: Zone, context: &Context) -> Result<Expr> {
    let Timestamp(unit, had_zone) = time.ty.clone() else { return Err(Error::internal("a time is no timestamp")) };
    instant(time, zone)?.cast(&Timestamp(unit, had_zone.is_none().then(|| context.zone.name().into())))
}

/// Limits a timestamp to so many digits after the second. PostgreSQL `rounds` the others, half away from the year 2000,
/// and Flink cuts them off.
pub fn with_digits(time: Expr, digits: u64, rounds: bool) -> Expr {
    let dropped = 9 - digits.min(9);
    let digits = Expr::literal(digits.min(9) as i32);
    let step = 10i64.pow(dropped as u32) / types::tick_nanos(&time.ty);
    if step <= 1 {
        return time;
    }
    let body = kernel!((step, rounds), |&(step, rounds): &(i64, bool), args, rows| {
        const SECONDS_TO_2000: i64 = 946_684_800;
        let times = array(&args[0], rows)?;
        let origin = SECONDS_TO_2000 * (SECOND_NANOS / types::tick_nanos(times.data_type()));
        let whole: Int64Array = types::recast(&times, &Int64)?.as_primitive::<Int64Type>().unary(|ticks| {
            let moved = if rounds { ticks.saturating_add(step / 2 - i64::from(ticks < origin)) } else { ticks };
            moved.wrapping_sub(moved.rem_euclid(step))
        });
        types::recast(&(Arc::new(whole) as ArrayRef), times.data_type())
    });
    let name = if rounds { "round" } else { "trunc" };
    let ty = time.ty.clone();
    Expr::call(name, Purity::Total, [time, digits], ty, body)
}

/// Returns an interval of one `unit`.
pub(super) fn one(unit: &Expr) -> Result<Expr> {
    let name = unit.as_text().filter(|name| Unit::named(name).is_some());
    let name = name.ok_or_else(|| Error::query("the first argument must be a unit, such as SECOND"))?;
    Expr::literal(format!("1 {name}")).cast(&types::INTERVAL)
}

/// Binds Flink's `timestampadd`, in which a day is 24 hours in any zone, and a DATE stays a DATE if the unit is a day
/// or longer.
fn timestampadd(args: Vec<Expr>, _: &Context) -> Result<Expr> {
    let [unit, count, time] = exactly(args, "timestampadd(unit, count, timestamp)")?;
    let one = one(&unit)?;
    let length = interval::constant(&one).unwrap_or_default();
    let in_hours = Expr::literal(format!("{} hours", length.days * 24));
    let one =
        if length.days != 0 && types::zone_of(&time.ty).is_some() { in_hours.cast(&types::INTERVAL)? } else { one };
    let stays_date = time.ty == Date32 && length.nanoseconds == 0;
    let later = Expr::binary(Op::Add, timestamp(time)?, Expr::binary(Op::Multiply, one, count)?)?;
    if stays_date { later.cast(&Date32) } else { Ok(later) }
}

/// Binds `timestampdiff`, which counts the whole units from the first time to the second.
fn timestampdiff(args: Vec<Expr>, _: &Context) -> Result<Expr> {
    let [unit, from, to] = exactly(args, "timestampdiff(unit, from, to)")?;
    let nanos = interval::constant(&one(&unit)?).and_then(fixed_nanos);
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
