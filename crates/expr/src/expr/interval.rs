//! Arithmetic on times and intervals. Adding a constant of fixed length is compiled.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array, Int64Array, IntervalMonthDayNanoArray};
use arrow::compute::kernels::arity::try_binary;
use arrow::compute::kernels::numeric;
use arrow::datatypes::DataType::*;
use arrow::datatypes::{Decimal128Type, Float64Type, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType};
use arrow::error::ArrowError;
use tailrace_common::calendar::DAY_SECONDS;
use tailrace_common::text::interval::{MONTH_DAYS, fixed_nanos};
use tailrace_common::types::{self, DAY_NANOS, INTERVAL, TIMESTAMP, WIDE};
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result};

use super::{Expr, Kind, Op, ScalarValue};
use crate::clock::Clock;
use crate::kernel::array;
use crate::{Purity, kernel};

/// Returns the value of a constant interval. Text in quotes is parsed as one.
pub fn constant(expr: &Expr) -> Option<IntervalMonthDayNano> {
    match expr.as_literal()? {
        ScalarValue::IntervalMonthDayNano(value) => *value,
        _ => tailrace_common::text::interval::parse(expr.as_text()?),
    }
}

/// Makes `left op right`, where one side is a date, a timestamp or an interval.
pub(crate) fn arithmetic(op: Op, left: Expr, right: Expr) -> Result<Expr> {
    let adds = matches!(op, Op::Add | Op::Subtract);
    match (&left.ty, &right.ty) {
        (Null, ty) | (ty, Null) => Ok(Expr::null(ty)),
        (Date32, Date32) if op == Op::Subtract => Expr::binary(op, left.retype(Int32), right.retype(Int32)),
        (Date32, days) if adds && days.is_integer() => {
            Ok(Expr::binary(op, left.retype(Int32), right.cast(&Int32)?)?.retype(Date32))
        }
        (Date32 | Timestamp(..), Date32 | Timestamp(..)) if op == Op::Subtract => {
            let times = Expr::unify(vec![left, right], "the operands of -")?;
            let tick = Expr::literal(types::tick_nanos(&times[0].ty));
            let ticks = times.into_iter().map(|time| time.retype(Int64).cast(&WIDE)).collect::<Result<Vec<_>>>()?;
            Ok(from_nanos(Expr::binary(Op::Multiply, Expr::op(op, ticks, WIDE), tick)?))
        }
        (Date32, Interval(_)) if adds => shift(op, left.cast(&TIMESTAMP)?, right),
        (Timestamp(..) | Interval(_), Interval(_)) if adds => shift(op, left, right),
        (Interval(_), number) if number.is_numeric() && matches!(op, Op::Multiply | Op::Divide) => {
            scale(op, left, right)
        }
        (Interval(_), Date32 | Timestamp(..)) if op == Op::Add => arithmetic(op, right, left),
        (days, Date32) if op == Op::Add && days.is_integer() => arithmetic(op, right, left),
        (number, Interval(_)) if op == Op::Multiply && number.is_numeric() => arithmetic(op, right, left),
        (a, b) => {
            let (a, symbol, b) = (types::name(a), op.symbol().unwrap_or_default(), types::name(b));
            Err(Error::query(format!("cannot compute {a} {symbol} {b}"))
                .hint("write a length of time as INTERVAL '5 seconds'"))
        }
    }
}

/// Adds an interval to a time or to another interval, or subtracts it.
fn shift(op: Op, time: Expr, interval: Expr) -> Result<Expr> {
    let ty = time.ty.clone();
    let days_vary = types::zone_of(&ty).is_some_and(|zone| zone != Zone::UTC);
    let fixed = constant(&interval).filter(|value| ty != INTERVAL && !(days_vary && value.days != 0));
    if let Some(Ok(ticks)) =
        fixed.and_then(fixed_nanos).map(|nanos| i64::try_from(nanos / i128::from(types::tick_nanos(&ty))))
        && time.as_literal().is_none()
    {
        return Ok(Expr::op(op, [time.retype(Int64), Expr::literal(ticks)], Int64).retype(ty));
    }
    let name = if op == Op::Add { "plus" } else { "minus" };
    Ok(Expr::call(
        name,
        Purity::Fallible,
        [time, interval],
        ty,
        kernel!(op, |op: &Op, args, rows| {
            let (times, intervals) = (array(&args[0], rows)?, array(&args[1], rows)?);
            if *times.data_type() == INTERVAL {
                let apply = if *op == Op::Add { numeric::add } else { numeric::sub };
                return apply(&times, &intervals).map_err(|_| overflow());
            }
            let clock = Clock::of(times.data_type());
            let ticks = types::recast(&times, &Int64)?;
            let shifted: Result<Int64Array, _> = try_binary(
                ticks.as_primitive::<Int64Type>(),
                intervals.as_primitive::<IntervalMonthDayNanoType>(),
                |ticks, interval| {
                    let interval = if *op == Op::Add { Some(interval) } else { interval.checked_neg() };
                    interval.and_then(|interval| clock.add(ticks, interval)).ok_or(ArrowError::DivideByZero)
                },
            );
            types::recast(&(Arc::new(shifted.map_err(|_| overflow())?) as ArrayRef), times.data_type())
        }),
    ))
}

/// Multiplies or divides each part of an interval. Fractions of months and of days spill into the next smaller part.
fn scale(op: Op, interval: Expr, number: Expr) -> Result<Expr> {
    fn each(op: Op, value: IntervalMonthDayNano, number: f64) -> Option<IntervalMonthDayNano> {
        let apply = |part: f64| if op == Op::Multiply { part * number } else { part / number };
        let months = apply(value.months.into());
        // As in PostgreSQL, what spills is rounded to a millionth, so that 0.3 months are 9 days and not just under.
        let rounded = |part: f64| (part * 1e6).round() / 1e6;
        let (scaled_days, spilt_days) = (apply(value.days.into()), rounded(months.fract() * f64::from(MONTH_DAYS)));
        let seconds = rounded((scaled_days.fract() + spilt_days.fract()) * DAY_SECONDS as f64);
        let days = scaled_days.trunc() + spilt_days.trunc() + (seconds / DAY_SECONDS as f64).trunc();
        let tick = if value.nanoseconds % 1000 == 0 { 1000 } else { 1 };
        let nanos = match op == Op::Multiply && number.fract() == 0.0 {
            true => i128::from(value.nanoseconds).checked_mul(number as i128)?,
            false => {
                let nanos = apply(value.nanoseconds as f64) + seconds % DAY_SECONDS as f64 * 1e9;
                ((nanos / tick as f64).round_ties_even() as i128).checked_mul(tick)?
            }
        };
        let whole = |part: f64| (part.abs() < f64::from(i32::MAX)).then_some(part as i32);
        Some(IntervalMonthDayNano::new(whole(months)?, whole(days)?, nanos.try_into().ok()?))
    }
    let name = if op == Op::Multiply { "times" } else { "divided_by" };
    Ok(Expr::call(
        name,
        Purity::Fallible,
        [interval, number.cast(&Float64)?],
        INTERVAL,
        kernel!(op, |op: &Op, args, rows| {
            let (intervals, numbers) = (array(&args[0], rows)?, array(&args[1], rows)?);
            let scaled: Result<IntervalMonthDayNanoArray, _> = try_binary(
                intervals.as_primitive::<IntervalMonthDayNanoType>(),
                numbers.as_primitive::<Float64Type>(),
                |value, number| each(*op, value, number).ok_or(ArrowError::DivideByZero),
            );
            Ok(Arc::new(scaled.map_err(|_| Error::data("overflow or division by zero in an INTERVAL"))?))
        }),
    ))
}

/// Converts an interval to its length in nanoseconds, with months of 30 days.
pub fn to_nanos(interval: Expr) -> Expr {
    Expr::call(
        "nanoseconds",
        Purity::Total,
        [interval],
        WIDE,
        kernel!(|args, rows| Ok(lengths(&array(&args[0], rows)?))),
    )
}

/// Computes [`to_nanos`] for an array of intervals.
pub(crate) fn lengths(intervals: &ArrayRef) -> ArrayRef {
    let nanos: Decimal128Array = intervals.as_primitive::<IntervalMonthDayNanoType>().unary(|value| {
        let days = i128::from(value.months) * i128::from(MONTH_DAYS) + i128::from(value.days);
        days * i128::from(DAY_NANOS) + i128::from(value.nanoseconds)
    });
    Arc::new(nanos.with_data_type(WIDE))
}

/// Converts nanoseconds to an interval of days and a time.
pub(crate) fn from_nanos(nanos: Expr) -> Expr {
    Expr::call(
        "interval",
        Purity::Fallible,
        [nanos],
        INTERVAL,
        kernel!(|args, rows| {
            let day = i128::from(DAY_NANOS);
            let intervals = array(&args[0], rows)?.as_primitive::<Decimal128Type>().try_unary(|nanos| {
                let days = i32::try_from(nanos / day).map_err(|_| overflow())?;
                Ok::<_, Error>(IntervalMonthDayNano::new(0, days, (nanos % day) as i64))
            });
            Ok(Arc::new(intervals? as IntervalMonthDayNanoArray))
        }),
    )
}

/// Rewrites a comparison of `a - b` with a constant interval as a comparison of `a` with `b` plus that interval.
pub fn compared_as_times(comparison: &Expr) -> Option<Expr> {
    let (&Kind::Op(op), [difference, length]) = (&comparison.kind, &comparison.args[..]) else { return None };
    let (true, Some(ScalarValue::Decimal128(Some(nanos), ..))) = (op.compares(), length.as_literal()) else {
        return None;
    };
    fn times(expr: &Expr, found: &mut Vec<Expr>) {
        match expr.ty {
            Timestamp(..) => found.push(expr.clone()),
            _ => expr.args.iter().for_each(|arg| times(arg, found)),
        }
    }
    let mut found = vec![];
    times(difference, &mut found);
    let [a, b] = <[Expr; 2]>::try_from(found).ok()?;
    let tick = i128::from(types::tick_nanos(&a.ty));
    let ticks = i64::try_from(nanos / tick).ok().filter(|_| nanos % tick == 0)?;
    (to_nanos(arithmetic(Op::Subtract, a.clone(), b.clone()).ok()?) == *difference).then(|| {
        let later = Expr::op(Op::Add, [b.retype(Int64), Expr::literal(ticks)], Int64).retype(a.ty.clone());
        Expr::op(op, [a, later], Boolean)
    })
}

fn overflow() -> Error {
    Error::data("overflow: a time or an interval is out of range")
}
