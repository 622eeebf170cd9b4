//! `CAST` and `TRY_CAST`. Casts between numbers are compiled, and those to and from text are kernels.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, Int64Array, ListArray, StringArray, StructArray, new_null_array,
};
use arrow::compute::binary;
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{FieldRef, Float64Type, Int64Type, TimeUnit};
use tailrace_common::error::quoted;
use tailrace_common::text::postgres::{self, Builder, Value};
use tailrace_common::text::time::EpochUnit;
use tailrace_common::text::{self, ColumnReader, Spelling};
use tailrace_common::wire::Wire;
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result, types};

use super::{Expr, Op};
use crate::kernel::{ColumnarValue, array};
use crate::{Purity, kernel};

/// Converts `expr` to `to`. A value that does not convert is an error, or NULL if `lenient`.
pub(crate) fn build(expr: Expr, to: &DataType, lenient: bool) -> Result<Expr> {
    let from = expr.ty.clone();
    if from == *to {
        return Ok(expr);
    }
    if from == Null {
        return Ok(Expr::null(to));
    }
    match (&from, to) {
        (Utf8, Binary) => return parse_bytea(expr, lenient),
        (Binary, Utf8) => return Ok(show_bytea(expr)),
        _ => {}
    }
    if !can_convert(&from, to) {
        let error = Error::query(format!("cannot convert {} to {}", types::name(&from), types::name(to)));
        return Err(match to {
            Timestamp(..) if from.is_numeric() => error
                .hint("a number needs its unit: use to_timestamp_seconds, to_timestamp_millis or to_timestamp_micros"),
            _ => error,
        });
    }
    let zone = |ty| types::zone_of(ty).filter(|zone| *zone != Zone::UTC);
    let instants = types::zone_of(&from).is_some() && types::zone_of(to).is_some();
    let same_clock = is_time(&from) && is_time(to) && (instants || zone(&from).or(zone(to)).is_none());
    let compiled = same_clock || (is_number(&from) && is_number(to));
    // Constants convert here, so that they can feed SIMD comparisons. Arrow truncates where SQL rounds.
    let rounds = to.is_integer() && !from.is_integer() || from.is_floating() || from == Boolean || *to == Boolean;
    if let Some(value) = expr.as_literal().filter(|_| !(compiled && rounds)) {
        let converted = convert(&array(&ColumnarValue::Scalar(value.clone()), 1)?, to, lenient);
        if let (Err(error), Some(text)) = (&converted, expr.as_text()) {
            return Err(Error::query(error.message()).near(text));
        }
        if let Ok(converted) = converted {
            return Ok(Expr::call(
                "cast",
                Purity::Total,
                [],
                to.clone(),
                kernel!(Wire(converted), |Wire(converted): &Wire<ArrayRef>, _, _| Ok(converted.clone())),
            ));
        }
    }
    if compiled {
        return Ok(Expr::op(if lenient { Op::TryCast } else { Op::Cast }, [expr], to.clone()));
    }
    let total = lenient || (*to == Utf8 && from != Binary);
    let (name, purity) = if total { ("try_cast", Purity::Total) } else { ("cast", Purity::Fallible) };

    Ok(Expr::call(
        name,
        purity,
        [expr],
        to.clone(),
        kernel!((Wire(to.clone()), lenient), |(to, lenient): &(Wire<DataType>, bool), args, rows| {
            convert(&array(&args[0], rows)?, to, *lenient)
        }),
    ))
}

/// Makes `CAST(bytes AS TEXT)`, which gives `\x` and hex digits.
fn show_bytea(bytes: Expr) -> Expr {
    let body = kernel!(|args, rows| {
        let show = |bytes: Option<&[u8]>| Some(format!("\\x{}", postgres::to_hex(bytes?)));
        Ok(Arc::new(StringArray::from_iter(array(&args[0], rows)?.as_binary::<i32>().iter().map(show))))
    });
    Expr::call("bytea_out", Purity::Total, [bytes], Utf8, body)
}

/// Makes `CAST(text AS BYTEA)`, which reads PostgreSQL's spellings of bytes.
fn parse_bytea(text: Expr, lenient: bool) -> Result<Expr> {
    fn parse(text: &str, lenient: bool) -> Result<Option<Vec<u8>>> {
        match postgres::bytea(text.as_bytes()) {
            None if !lenient => Err(Error::data(format!("cannot read {} as BYTEA", quoted(text.as_bytes())))),
            bytes => Ok(bytes),
        }
    }
    if let Some(constant) = text.as_text() {
        parse(constant, lenient).map_err(|error| Error::query(error.message()).near(constant))?;
    }
    let body = kernel!(lenient, |&lenient: &bool, args, rows| {
        let texts = array(&args[0], rows)?;
        let bytes = texts.as_string::<i32>().iter().map(|text| text.map_or(Ok(None), |text| parse(text, lenient)));
        Ok(Arc::new(bytes.collect::<Result<BinaryArray>>()?))
    });
    let (name, purity) = if lenient { ("try_bytea_in", Purity::Total) } else { ("bytea_in", Purity::Fallible) };
    Ok(Expr::call(name, purity, [text], Binary, body))
}

/// Converts text, or a timestamp of nanoseconds, to the timestamp type `to`, which counts microseconds. A plain cast
/// drops the other digits, and this rounds them as PostgreSQL does, with a half going to the even microsecond.
pub fn to_nearest_microsecond(value: Expr, to: &DataType, lenient: bool) -> Result<Expr> {
    let truncated = build(value.clone(), to, lenient)?;
    if !matches!(value.ty, Utf8 | Timestamp(TimeUnit::Nanosecond, _)) {
        return Ok(truncated);
    }
    let body = kernel!(|args, rows| {
        let (times, given) = (array(&args[0], rows)?, array(&args[1], rows)?);
        let nanos: Int64Array = match given.as_string_opt::<i32>() {
            Some(texts) => {
                let fraction = |text: &str| Some(i64::from(Spelling::default().moment(text.as_bytes())?.nanos));
                texts.iter().map(|text| fraction(text?)).collect()
            }
            None => types::recast(&given, &Int64)?.as_primitive().clone(),
        };
        let round = |micros: i64, nanos: i64| micros + i64::from(nanos.rem_euclid(1000) + (micros & 1) > 500);
        let rounded: Int64Array = binary(types::recast(&times, &Int64)?.as_primitive::<Int64Type>(), &nanos, round)?;
        types::recast(&(Arc::new(rounded) as ArrayRef), times.data_type())
    });
    Ok(Expr::call("round_to_microsecond", Purity::Total, [truncated, value], to.clone(), body))
}

/// Reads a number as a time since 1970 in `unit`.
pub fn from_epoch(number: Expr, unit: EpochUnit, ty: &DataType) -> Result<Expr> {
    let (unit_nanos, tick_nanos) = (10i64.pow(unit.nanos_power.into()), types::tick_nanos(ty));
    let number = if number.ty.is_integer() { number.cast(&Int64)? } else { number };
    let ticks = match unit_nanos / tick_nanos {
        0 => Expr::binary(Op::Divide, number, Expr::literal(tick_nanos / unit_nanos))?,
        1 => number,
        factor => Expr::binary(Op::Multiply, number, Expr::literal(factor))?,
    };
    Ok(ticks.cast(&Int64)?.retype(ty.clone()))
}

fn is_time(ty: &DataType) -> bool {
    matches!(ty, Date32 | Timestamp(..))
}

fn is_number(ty: &DataType) -> bool {
    ty.is_numeric() || *ty == Boolean
}

/// Returns true if [`convert`] can convert between these types.
pub fn can_convert(from: &DataType, to: &DataType) -> bool {
    match (from, to) {
        (Null, _) | (_, Utf8) => true,
        (Utf8, List(item)) => can_convert(from, item.data_type()),
        (Utf8, _) => types::is_scalar(to),
        (List(from), List(to)) => can_convert(from.data_type(), to.data_type()),
        (Struct(from), Struct(to)) => types::field_sources(from, to).is_some_and(|sources| {
            let converts = |(at, field): (&Option<usize>, &FieldRef)| {
                at.is_none_or(|at| can_convert(from[at].data_type(), field.data_type()))
            };
            sources.iter().zip(to).all(converts)
        }),
        _ => from == to || (is_time(from) && is_time(to)) || (is_number(from) && is_number(to)),
    }
}

/// Converts a whole array.
pub fn convert(values: &ArrayRef, to: &DataType, lenient: bool) -> Result<ArrayRef> {
    Ok(match (values.data_type(), to) {
        (from, _) if from == to => values.clone(),
        (Null, _) => new_null_array(to, values.len()),
        (Binary, Utf8) | (Utf8, Binary) => types::recast_with(values, to, lenient)?,
        (Utf8, List(_)) => parse_arrays(values, to, lenient)?,
        (Utf8, _) => parse(values, to, Spelling::default(), lenient)?,
        (_, Utf8) => {
            let show = text::show(values);
            let nulls = values.logical_nulls();
            let mut column = ColumnReader::new(to, Spelling::default(), values.len());
            let mut text = vec![];
            for row in 0..values.len() {
                if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    column.push_null();
                } else {
                    text.clear();
                    show(row, &mut text);
                    column.push(&text);
                }
            }
            column.finish()?
        }
        (List(_), List(item)) => {
            let (_, offsets, elements, nulls) = values.as_list::<i32>().clone().into_parts();
            Arc::new(ListArray::try_new(item.clone(), offsets, convert(&elements, item.data_type(), lenient)?, nulls)?)
        }
        (Struct(from), Struct(fields)) if let Some(sources) = types::field_sources(from, fields) => {
            let columns = sources.into_iter().zip(fields).map(|(at, field)| match at {
                Some(at) => convert(values.as_struct().column(at), field.data_type(), lenient),
                None => Ok(new_null_array(field.data_type(), values.len())),
            });
            Arc::new(StructArray::try_new(fields.clone(), columns.collect::<Result<_>>()?, values.nulls().cloned())?)
        }
        (from, _) if is_time(from) => change_clock(values, to, lenient)?,
        // Arrow cuts a fraction off on the way to an integer, where SQL rounds.
        (Float32 | Float64, _) if to.is_integer() => {
            let whole = types::recast(values, &Float64)?
                .as_primitive::<Float64Type>()
                .unary::<_, Float64Type>(f64::round_ties_even);
            types::recast_with(&whole, to, lenient)?
        }
        (Decimal128(..), _) if to.is_integer() => {
            types::recast_with(&types::recast(values, &types::WIDE)?, to, lenient)?
        }
        _ => types::recast_with(values, to, lenient)?,
    })
}

/// Reads an array of text as values of a scalar type.
pub fn parse(texts: &ArrayRef, to: &DataType, spelling: Spelling, lenient: bool) -> Result<ArrayRef> {
    let wanted = match &spelling.pattern {
        Some(pattern) => format!("a time like '{}'", pattern.text),
        None => types::name(to),
    };
    let mut column = ColumnReader::new(to, spelling, texts.len());
    for text in texts.as_string::<i32>() {
        match text {
            Some(text) if column.push(text.as_bytes()).is_some() => {}
            Some(text) if !lenient => {
                return Err(Error::data(format!("cannot read {} as {wanted}", quoted(text.as_bytes())))
                    .hint("TRY_CAST and TRY_STRPTIME give NULL for such a value"));
            }
            _ => column.push_null(),
        }
    }
    column.finish()
}

/// Reads an array of text such as `{1,NULL}` as arrays.
fn parse_arrays(texts: &ArrayRef, to: &DataType, lenient: bool) -> Result<ArrayRef> {
    let mut column = Builder::new(to);
    for text in texts.as_string::<i32>() {
        // A bad value spoils the builder, so a lenient cast first tries each value on a builder of its own.
        let text = text.filter(|text| !lenient || Builder::new(to).push_text(text).is_some());
        let value = text.map_or(Some(Value::Null), postgres::array::parse);
        if value.and_then(|value| column.push(&value)).is_none() {
            let text = quoted(text.unwrap_or_default().as_bytes());
            return Err(Error::data(format!("cannot read {text} as {}", types::name(to))).hint("write it like '{1,2}'"));
        }
    }
    column.finish()
}

/// Converts between dates, timestamps and instants, in the local time of whichever type has a zone.
fn change_clock(values: &ArrayRef, to: &DataType, lenient: bool) -> Result<ArrayRef> {
    const SECOND: i128 = 1_000_000_000;
    let from = values.data_type();
    let tick = |ty: &DataType| i128::from(if *ty == Date32 { types::DAY_NANOS } else { types::tick_nanos(ty) });
    let (from_tick, to_tick) = (tick(from), tick(to));
    let zones = (types::zone_of(from), types::zone_of(to));
    if from_tick == to_tick && (zones.0.is_some() == zones.1.is_some() || zones.0.or(zones.1) == Some(Zone::UTC)) {
        return types::recast(&types::recast(values, &Int64)?, to);
    }
    let change = |ticks: i64| {
        let nanos = i128::from(ticks) * from_tick;
        let seconds = nanos.div_euclid(SECOND) as i64;
        let shift = match zones {
            (Some(zone), None) => zone.offset_at(seconds),
            (None, Some(zone)) => zone.to_utc(seconds) - seconds,
            _ => 0,
        };
        i64::try_from((nanos + i128::from(shift) * SECOND).div_euclid(to_tick)).ok()
    };
    let ticks = types::recast(values, &Int64)?;
    let changed: Int64Array = ticks.as_primitive::<Int64Type>().unary_opt(change);
    if !lenient && changed.null_count() > values.null_count() {
        return Err(Error::data(format!("overflow: a time is out of the range of {}", types::name(to))));
    }
    types::recast(&(Arc::new(changed) as ArrayRef), to)
}
