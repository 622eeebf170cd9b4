//! Functions that take times and intervals apart, and that truncate them to a unit.

use std::cell::Cell;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Int32Array, Int64Array, IntervalMonthDayNanoArray, PrimitiveArray,
    TimestampMicrosecondArray,
};
use arrow::compute::binary;
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{
    ArrowPrimitiveType, Decimal128Type, Float64Type, Int32Type, Int64Type, IntervalMonthDayNano,
    IntervalMonthDayNanoType, TimestampMicrosecondType,
};
use chrono::{Datelike, NaiveDate};
use serde::{Deserialize, Serialize};
use tailrace_common::calendar::{DAY_SECONDS, Field, LocalTime, SECOND_NANOS};
use tailrace_common::text::interval::{MONTH_DAYS, Unit, fixed_nanos};
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result, types};

use super::{instant, out_of_range, timestamp};
use crate::clock::Clock;
use crate::expr::Expr;
use crate::functions::{Bind, Context, array, datafusion, exactly, interval, misuse};
use crate::kernel::ColumnarValue;
use crate::{Purity, kernel};

const SECOND_MICROS: i64 = 1_000_000;
const MINUTE_MICROS: i64 = 60 * SECOND_MICROS;
const HOUR_MICROS: i64 = 60 * MINUTE_MICROS;
const DAY_MICROS: i64 = 24 * HOUR_MICROS;

pub(in crate::functions) const FUNCTIONS: &[(&str, Bind)] = &[
    ("date_part", |args, _| date_part(args)),
    ("datepart", |args, _| date_part(args)),
    ("year", |args, _| field("year", args)),
    ("quarter", |args, _| field("quarter", args)),
    ("month", |args, _| field("month", args)),
    ("week", |args, _| field("week", args)),
    ("day", |args, _| field("day", args)),
    ("dayofmonth", |args, _| field("day", args)),
    ("dayofyear", |args, _| field("doy", args)),
    ("hour", |args, _| field("hour", args)),
    ("minute", |args, _| field("minute", args)),
    ("second", |args, _| {
        let [time] = exactly(args, "second(timestamp)")?;
        extract(Part::Whole(Field::Second), Expr::literal("whole second"), time)
    }),
    ("epoch", |args, _| field("epoch", args)),
    ("date_trunc", date_trunc),
    ("datetrunc", date_trunc),
    ("date_bin", date_bin),
];

/// A field that `EXTRACT` can give.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Part {
    Whole(Field),
    /// The seconds with their fraction, in a unit of so many nanoseconds.
    Seconds(i64),
    Epoch,
    Julian,
}

impl Part {
    fn named(name: &str) -> Option<Part> {
        use Field::*;
        Some(Part::Whole(match (Unit::named(name), &*name.to_lowercase()) {
            (Some(Unit::Nanos(unit @ ..=SECOND_NANOS)), _) => return Some(Part::Seconds(unit)),
            (Some(Unit::Nanos(unit)), _) => [Hour, Minute][usize::from(unit == 60 * SECOND_NANOS)],
            (Some(Unit::Days(1)), _) => Day,
            (Some(Unit::Days(_)), _) | (_, "isoweek") => IsoWeek,
            (Some(Unit::Months(1)), _) => Month,
            (Some(Unit::Months(3)), _) => Quarter,
            (Some(Unit::Months(12)), _) => Year,
            (Some(Unit::Months(120)), _) => Decade,
            (Some(Unit::Months(1200)), _) => Century,
            (Some(Unit::Months(_)), _) => Millennium,
            (_, "dow") => Weekday,
            (_, "isodow") => IsoWeekday,
            (_, "doy") => DayOfYear,
            (_, "isoyear") => IsoYear,
            (_, "timezone") => Offset,
            (_, "timezone_hour") => OffsetHour,
            (_, "timezone_minute") => OffsetMinute,
            (_, "epoch") => return Some(Part::Epoch),
            (_, "julian") => return Some(Part::Julian),
            _ => return None,
        }))
    }

    fn ty(self) -> DataType {
        match self {
            Part::Whole(_) | Part::Seconds(1000) => Int32,
            Part::Seconds(1) => Int64,
            Part::Seconds(unit) => Decimal128(8, unit.ilog10() as i8 - 3),
            Part::Epoch | Part::Julian => Float64,
        }
    }

    fn applies_to(self, ty: &DataType) -> bool {
        match (self, ty) {
            (Part::Whole(field), Interval(_)) => {
                field != Field::DayOfYear && field.of_interval(IntervalMonthDayNano::ZERO).is_some()
            }
            (Part::Julian, Interval(_)) => false,
            (Part::Whole(field), _) if field >= Field::Offset => types::zone_of(ty).is_some(),
            _ => true,
        }
    }

    fn run(&self, args: &[ColumnarValue], rows: usize) -> Result<ArrayRef> {
        fn each<T: ArrowPrimitiveType>(
            values: &ArrayRef,
            of_time: impl Fn(LocalTime) -> Option<T::Native>,
            of_interval: impl Fn(IntervalMonthDayNano) -> T::Native,
        ) -> Result<PrimitiveArray<T>> {
            if let Some(intervals) = values.as_primitive_opt::<IntervalMonthDayNanoType>() {
                return Ok(intervals.unary(of_interval));
            }
            let clock = Clock::of(values.data_type());
            let ticks = types::recast(values, &Int64)?;
            ticks.as_primitive::<Int64Type>().try_unary(|ticks| of_time(clock.read(ticks)).ok_or_else(out_of_range))
        }
        let values = &array(&args[1], rows)?;
        let of_time = |time: LocalTime| time.seconds.rem_euclid(60) * SECOND_NANOS + time.nanos;
        let of_interval = |interval: IntervalMonthDayNano| interval.nanoseconds % (60 * SECOND_NANOS);
        let fraction = |nanos: i64| nanos as f64 / SECOND_NANOS as f64;
        Ok(match *self {
            Part::Whole(field @ (Field::Hour | Field::Minute | Field::Second))
                if let Some(times) = values.as_primitive_opt::<TimestampMicrosecondType>()
                    && Clock::of(values.data_type()).is_utc_micros() =>
            {
                Arc::new(match field {
                    Field::Hour => units_within::<HOUR_MICROS, DAY_MICROS>(times),
                    Field::Minute => units_within::<MINUTE_MICROS, HOUR_MICROS>(times),
                    _ => units_within::<SECOND_MICROS, MINUTE_MICROS>(times),
                })
            }
            Part::Whole(field) if field <= Field::Julian && !matches!(values.data_type(), Interval(_)) => {
                Arc::new(by_day::<Int32Type>(values, |time| whole(time, field))?)
            }
            Part::Whole(field) => Arc::new(each::<Int32Type>(
                values,
                |time| whole(time, field),
                |interval| field.of_interval(interval).unwrap_or(0) as i32,
            )?),
            Part::Seconds(1) => Arc::new(each::<Int64Type>(values, |time| Some(of_time(time)), of_interval)?),
            Part::Seconds(1000) => Arc::new(each::<Int32Type>(
                values,
                |time| Some((of_time(time) / 1000) as i32),
                |interval| (of_interval(interval) / 1000) as i32,
            )?),
            Part::Seconds(_) => Arc::new(
                each::<Decimal128Type>(
                    values,
                    |time| Some((of_time(time) / 1000).into()),
                    |interval| (of_interval(interval) / 1000).into(),
                )?
                .with_data_type(self.ty()),
            ),
            Part::Epoch => Arc::new(each::<Float64Type>(
                values,
                |time| Some((time.seconds - time.offset) as f64 + fraction(time.nanos)),
                |IntervalMonthDayNano { months, days, nanoseconds }| {
                    let days = f64::from(months / 12) * 365.25 + f64::from(months % 12 * MONTH_DAYS) + f64::from(days);
                    days * DAY_SECONDS as f64 + fraction(nanoseconds)
                },
            )?),
            Part::Julian => Arc::new(each::<Float64Type>(
                values,
                |time| {
                    Some(time.get(Field::Julian)? as f64 + time.get(Field::NanoOfDay)? as f64 / types::DAY_NANOS as f64)
                },
                |_| 0.0,
            )?),
        })
    }
}

fn whole(time: LocalTime, field: Field) -> Option<i32> {
    // PostgreSQL has no year 0: the year before 1 is -1.
    time.get(field).map(|n| n as i32 - i32::from(n <= 0 && matches!(field, Field::Year | Field::IsoYear)))
}

/// Computes for each time a value that depends only on its local day. A batch has few days, so those are remembered.
fn by_day<T: ArrowPrimitiveType>(
    times: &ArrayRef,
    of_day: impl Fn(LocalTime) -> Option<T::Native>,
) -> Result<PrimitiveArray<T>> {
    let clock = Clock::of(times.data_type());
    let ticks = types::recast(times, &Int64)?;
    let known = vec![Cell::new((i64::MIN, T::Native::default())); times.len().next_power_of_two().min(1024)];
    ticks.as_primitive::<Int64Type>().try_unary(|ticks| {
        let time = clock.read(ticks);
        let day = time.seconds.div_euclid(DAY_SECONDS);
        let entry = &known[day as usize & (known.len() - 1)];
        if entry.get().0 != day {
            entry.set((day, of_day(time).ok_or_else(out_of_range)?));
        }
        Ok(entry.get().1)
    })
}

/// Counts the whole units of `UNIT` microseconds within each time's `PERIOD`. Constant divisors make this fast.
fn units_within<const UNIT: i64, const PERIOD: i64>(times: &TimestampMicrosecondArray) -> Int32Array {
    times.unary(|micros| (micros.rem_euclid(PERIOD) as u64 / UNIT as u64) as i32)
}

/// Rounds each time down to a multiple of `UNIT` microseconds. A constant divisor makes this fast.
fn multiples_of<const UNIT: i64>(times: &Int64Array) -> Int64Array {
    times.unary(|micros| micros.wrapping_sub(micros.rem_euclid(UNIT)))
}

fn field(name: &str, mut args: Vec<Expr>) -> Result<Expr> {
    args.insert(0, Expr::literal(name));
    date_part(args)
}

fn date_part(args: Vec<Expr>) -> Result<Expr> {
    const USAGE: &str = "date_part('hour', timestamp), with a constant field";
    let [name, time] = exactly(args, USAGE)?;
    let written = name.as_text().ok_or_else(|| misuse(USAGE))?.trim_matches(['\'', '"']);
    let part = Part::named(written).ok_or_else(|| {
        Error::query(format!("\"{written}\" is no field of a time"))
            .hint("use a unit such as year or second, or dow, isodow, doy, isoyear, epoch, julian or timezone")
            .near(written)
    })?;
    extract(part, name, time)
}

fn extract(part: Part, name: Expr, time: Expr) -> Result<Expr> {
    let time = if matches!(time.ty, Date32 | Interval(_)) { time } else { timestamp(time)? };
    if !part.applies_to(&time.ty) {
        let name = name.as_text().unwrap_or_default();
        return Err(Error::query(format!("{} has no field \"{name}\"", types::name(&time.ty))).near(name));
    }
    Ok(Expr::call("date_part", Purity::Fallible, [name, time], part.ty(), kernel!(part, Part::run)))
}

fn unit(name: &Expr) -> Result<Unit> {
    let name = name.as_text().ok_or_else(|| misuse("date_trunc('hour', timestamp), with a constant unit"))?;
    Unit::named(name).ok_or_else(|| {
        Error::query(format!("\"{name}\" is no unit of time")).hint("use one from microsecond to millennium").near(name)
    })
}

fn date_trunc(mut args: Vec<Expr>, context: &Context) -> Result<Expr> {
    const USAGE: &str = "date_trunc('hour', timestamp [, 'zone']), with a constant unit and zone";
    let zone = if args.len() == 3 { args.pop() } else { None };
    let [name, time] = exactly(args, USAGE)?;
    if let Some(zone) = zone {
        let zone = Zone::parse_postgres_argument(zone.as_text().ok_or_else(|| misuse(USAGE))?)?;
        let time = instant(time, context.zone)?;
        let here = time.ty.clone();
        return truncate("date_trunc", Field::IsoWeekday, name, instant(time, zone)?)?.cast(&here);
    }
    match time.ty {
        Interval(_) => truncate_interval(name, time),
        Date32 => truncate("date_trunc", Field::IsoWeekday, name, instant(time, context.zone)?),
        _ => truncate("date_trunc", Field::IsoWeekday, name, timestamp(time)?),
    }
}

/// Binds `date_bin`, which gives the start of the step that a time is in, counted from an origin. DataFusion's is used
/// only for steps of months, since it counts in nanoseconds and so fails on a time after 2262.
fn date_bin(args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let Some(step) = args.first().and_then(interval::constant).and_then(fixed_nanos).filter(|_| args.len() > 1) else {
        return datafusion::bind("date_bin", args, context);
    };
    let mut times = Expr::unify(args[1..].to_vec(), "the time and the origin of date_bin")?.into_iter().map(timestamp);
    let (Some(time), origin, None) = (times.next().transpose()?, times.next().transpose()?, times.next()) else {
        return Err(misuse("date_bin(INTERVAL '15 minutes', time [, origin])"));
    };
    let ticks = i64::try_from(step / i128::from(types::tick_nanos(&time.ty))).ok().filter(|ticks| *ticks > 0);
    let ticks = ticks.ok_or_else(|| Error::query("the step of date_bin must be above zero"))?;
    let body = kernel!(ticks, |&step: &i64, args, rows| {
        let times = array(&args[1], rows)?;
        let origins =
            args.get(2).map_or(Ok(Arc::new(Int64Array::from_value(0, rows)) as _), |origin| array(origin, rows))?;
        let (ticks, origins) = (types::recast(&times, &Int64)?, types::recast(&origins, &Int64)?);
        let start = |time: i64, origin: i64| time.wrapping_sub(time.wrapping_sub(origin).rem_euclid(step));
        let starts: Int64Array = binary(ticks.as_primitive::<Int64Type>(), origins.as_primitive::<Int64Type>(), start)?;
        types::recast(&(Arc::new(starts) as ArrayRef), times.data_type())
    });
    let ty = time.ty.clone();
    Ok(Expr::call(
        "date_bin",
        Purity::Total,
        Vec::from_iter([args[0].clone(), time].into_iter().chain(origin)),
        ty,
        body,
    ))
}

/// Binds Flink's `FLOOR(time TO unit)`, in which a week begins on Sunday and a DATE stays a DATE.
pub(in crate::functions) fn floor(time: Expr, name: Expr) -> Result<Expr> {
    let is_date = time.ty == Date32;
    let is_week = unit(&name)? == Unit::Days(7);
    let start = truncate(if is_week { "floor" } else { "date_trunc" }, Field::UsWeekday, name, timestamp(time)?)?;
    if is_date { start.cast(&Date32) } else { Ok(start) }
}

/// Makes the call that gives the start of the unit that a time is in. A week begins on the day for which `weekday` is
/// 1.
fn truncate(function: &str, weekday: Field, name: Expr, time: Expr) -> Result<Expr> {
    let body = kernel!((unit(&name)?, weekday), |&(unit, weekday): &(Unit, Field), args, rows| {
        let times = array(&args[1], rows)?;
        let clock = Clock::of(times.data_type());
        let tick_nanos = types::tick_nanos(times.data_type());
        let ticks = types::recast(&times, &Int64)?;
        let ticks = ticks.as_primitive::<Int64Type>();
        let is_plain = |micros: i64| clock.is_utc_micros() && unit == Unit::Nanos(micros * 1000);
        let starts: Int64Array = match unit {
            _ if is_plain(SECOND_MICROS) => multiples_of::<SECOND_MICROS>(ticks),
            _ if is_plain(MINUTE_MICROS) => multiples_of::<MINUTE_MICROS>(ticks),
            _ if is_plain(HOUR_MICROS) => multiples_of::<HOUR_MICROS>(ticks),
            Unit::Days(1) if clock.is_utc_micros() => multiples_of::<DAY_MICROS>(ticks),
            Unit::Nanos(length) => {
                let length = (length / tick_nanos).max(1);
                let second = SECOND_NANOS / tick_nanos;
                ticks.unary(|ticks| {
                    let local = ticks.wrapping_add(clock.offset_at(ticks) * second);
                    ticks.wrapping_sub(local.rem_euclid(length))
                })
            }
            _ => by_day(&times, |time| clock.ticks_at(first_day(time, unit, weekday)? * DAY_SECONDS))?,
        };
        types::recast(&(Arc::new(starts) as ArrayRef), times.data_type())
    });
    let ty = time.ty.clone();
    Ok(Expr::call(function, Purity::Fallible, [name, time], ty, body))
}

/// Returns the day, counted from 1970, on which a time's day, week or longer unit begins.
fn first_day(time: LocalTime, unit: Unit, weekday: Field) -> Option<i64> {
    let day = time.seconds.div_euclid(DAY_SECONDS);
    let Unit::Months(length) = unit else {
        return Some(if unit == Unit::Days(1) { day } else { day + 1 - time.get(weekday)? });
    };
    // Centuries and millennia count from the year 1.
    let origin = if length > 120 { 12 } else { 0 };
    let date = time.date()?;
    let months = i64::from(date.year()) * 12 + i64::from(date.month0());
    let months = months - (months - origin).rem_euclid(length);
    let first = NaiveDate::from_ymd_opt(months.div_euclid(12) as i32, months.rem_euclid(12) as u32 + 1, 1)?;
    Some(first.to_epoch_days().into())
}

fn truncate_interval(name: Expr, interval: Expr) -> Result<Expr> {
    if unit(&name)? == Unit::Days(7) {
        return Err(Error::query("an INTERVAL cannot be cut to weeks, since its months are no whole number of them"));
    }
    let body = kernel!(unit(&name)?, |unit: &Unit, args, rows| {
        let cut = |interval| unit.truncate(interval);
        let intervals: IntervalMonthDayNanoArray =
            array(&args[1], rows)?.as_primitive::<IntervalMonthDayNanoType>().unary(cut);
        Ok(Arc::new(intervals))
    });
    Ok(Expr::call("date_trunc", Purity::Total, [name, interval], types::INTERVAL, body))
}
