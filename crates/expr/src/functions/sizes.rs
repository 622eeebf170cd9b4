//! Foresees the results of the functions that are told how much to make, such as `repeat` and `range`.

use arrow::array::{Array, AsArray};
use arrow::datatypes::{DataType, Int64Type, IntervalMonthDayNanoType};
use tailrace_common::{Error, Result, types};

use crate::kernel::ColumnarValue;

/// The most that such a function makes for one row, as in PostgreSQL.
const MAX_VALUE_BYTES: f64 = 1e9;

/// Estimates the bytes of one result from the [`measures`] of the arguments.
type Estimate = fn(&[f64]) -> f64;

fn estimate(name: &str) -> Option<Estimate> {
    Some(match name {
        "repeat" | "array_repeat" | "list_repeat" => |args| args[0] * args[1],
        "lpad" | "rpad" => |args| args[1],
        "array_resize" | "list_resize" => |args| 8.0 * args[1],
        "range" | "generate_series" => |args| match *args {
            [last] => 8.0 * last,
            [first, last] => 8.0 * (last - first),
            [first, last, step] if step != 0.0 => 8.0 * (last - first) / step,
            _ => 0.0,
        },
        _ => return None,
    })
}

/// Returns true if [`result_bytes`] knows the function.
pub fn is_foreseen(name: &str) -> bool {
    estimate(name).is_some()
}

/// Returns a number for each row, or one for a constant: an integer itself, a time or an interval in nanoseconds, and the
/// bytes of anything else or of what `is_repeated`. That of NULL is NaN.
fn measures(arg: &ColumnarValue, is_repeated: bool) -> Result<Vec<f64>> {
    let values = match arg {
        ColumnarValue::Array(values) => values.clone(),
        constant => super::array(constant, 1)?,
    };
    let day = types::DAY_NANOS as f64;
    let integers = |unit: f64| -> Result<Vec<f64>> {
        let ticks = arrow::compute::cast(&values, &DataType::Int64)?;
        Ok(ticks.as_primitive::<Int64Type>().iter().map(|ticks| ticks.map_or(f64::NAN, |n| n as f64 * unit)).collect())
    };
    match values.data_type() {
        DataType::Utf8 => Ok(values.as_string::<i32>().offsets().lengths().map(|length| length as f64).collect()),
        _ if is_repeated => Ok(vec![8.0]),
        DataType::Interval(_) => {
            let nanos = |months: i32, days: i32| (f64::from(months) * 30.0 + f64::from(days)) * day;
            let steps = values.as_primitive::<IntervalMonthDayNanoType>().iter();
            Ok(steps.map(|step| step.map_or(f64::NAN, |s| nanos(s.months, s.days) + s.nanoseconds as f64)).collect())
        }
        DataType::Date32 => integers(day),
        ty @ DataType::Timestamp(..) => integers(types::tick_nanos(ty) as f64),
        ty if ty.is_integer() => integers(1.0),
        _ => Ok(vec![8.0]),
    }
}

/// Returns about the bytes of each row's result, or of the one result that all rows have.
fn sizes(name: &str, args: &[ColumnarValue]) -> Result<Vec<f64>> {
    let Some(estimate) = estimate(name) else { return Ok(vec![]) };
    let measure = |(at, arg)| measures(arg, at == 0 && name.ends_with("repeat"));
    let args = args.iter().enumerate().map(measure).collect::<Result<Vec<_>>>()?;
    let mut row = vec![];
    let size = |at: usize| {
        row.clear();
        row.extend(args.iter().map(|arg| arg.get(at).or(arg.first()).copied().unwrap_or(f64::NAN)));
        // This turns NaN into zero too.
        estimate(&row).max(0.0)
    };
    Ok((0..args.iter().map(Vec::len).max().unwrap_or(0)).map(size).collect())
}

/// Returns about the bytes that a call gives for some rows, or zero if the function is not foreseen.
pub fn result_bytes(name: &str, args: &[ColumnarValue], rows: usize) -> Result<usize> {
    let sizes = sizes(name, args)?;
    Ok((sizes.iter().sum::<f64>() * (rows / sizes.len().max(1)) as f64) as usize)
}

/// Refuses a call that would make too large a value.
pub(super) fn check(name: &str, args: &[ColumnarValue]) -> Result<()> {
    if sizes(name, args)?.iter().all(|size| *size <= MAX_VALUE_BYTES) {
        return Ok(());
    }
    let error = Error::data(format!("{name} would give a value of more than 1 GB, which is the limit")).coded("54000");
    let is_series = matches!(name, "range" | "generate_series");
    Err(if is_series { error.hint("for more rows, read a table with connector = 'generator'") } else { error })
}
