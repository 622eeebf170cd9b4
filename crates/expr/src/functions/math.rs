//! Functions of numbers that DataFusion lacks or defines otherwise.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::DataType::{Decimal128, Float32, Float64, Int32, Null};
use arrow::datatypes::Float64Type;
use tailrace_common::text::number;
use tailrace_common::{Error, Result, types};

use super::scalar::{Argument, BigInt, Double, scalar};
use super::{Bind, Context, array, datafusion, exactly};
use crate::expr::{Expr, Kind, Op};
use crate::kernel::ColumnarValue;
use crate::{Kernel, Purity, kernel};

pub(super) const FUNCTIONS: &[(&str, Bind)] = &[
    ("abs", |args, _| exactly(args, "abs(number)").and_then(|[number]| number.signed(Op::Abs))),
    ("mod", |args, _| exactly(args, "mod(a, b)").and_then(|[a, b]| Expr::binary(Op::Remainder, a, b))),
    ("sign", |args, _| exactly(args, "sign(number)").and_then(|[number]| sign(number, true))),
    ("floor", |args, context| whole("floor", args, context)),
    ("ceil", |args, context| whole("ceil", args, context)),
    ("ceiling", |args, context| whole("ceil", args, context)),
    ("trunc", |args, context| whole("trunc", args, context)),
    ("round", round),
];

/// DataFusion's functions of real numbers that PostgreSQL has too.
const REAL: &[&str] = &[
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "cot", "degrees", "exp", "ln",
    "log", "log10", "pow", "power", "radians", "sin", "sinh", "sqrt", "tan", "tanh",
];
/// The functions in [`REAL`] that may give an infinity for a finite number.
const UNBOUNDED: &[&str] = &["atanh", "cosh", "cot", "sinh"];

/// Returns true if [`real`] binds the function with this name.
pub(super) fn is_real(name: &str) -> bool {
    REAL.contains(&name)
}

/// Binds a function of real numbers. As in PostgreSQL, it computes in DOUBLE, and a number outside its domain or a
/// result that overflows is an error.
pub(super) fn real(name: &str, args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let widen = |arg: Expr| if arg.ty.is_numeric() || arg.ty == Null { arg.cast(&Float64) } else { Ok(arg) };
    let args = args.into_iter().map(widen).collect::<Result<Vec<_>>>()?;
    // Binding over placeholder columns keeps a call of constants from being folded before it is checked.
    let columns = args.iter().enumerate().map(|(index, arg)| Expr::column(index, arg.ty.clone())).collect();
    let Kind::Call(unchecked) = datafusion::bind(name, columns, context)?.kind else {
        return Err(Error::internal("a function of columns is no call"));
    };
    Ok(Expr::call(name, unchecked.purity, args, Float64, kernel!(unchecked, run_checked)))
}

/// Runs DataFusion's kernel, and turns a NaN or an infinity that it has introduced into an error.
fn run_checked(unchecked: &Kernel, args: &[ColumnarValue], rows: usize) -> Result<ArrayRef> {
    let results = unchecked.run(args, rows)?;
    let values = results.as_primitive::<Float64Type>();
    let name = unchecked.name.as_str();
    // A logarithm to the base 0 is 0 in floating point.
    let has_base = name == "log" && args.len() == 2;
    if !has_base && values.values().iter().fold(true, |all, value| all & value.is_finite()) {
        return Ok(results);
    }
    let args = args.iter().map(Argument::<Double>::new).collect::<Result<Vec<_>>>()?;
    for (row, value) in values.values().iter().enumerate().filter(|(row, _)| values.is_valid(*row)) {
        let given = || args.iter().filter_map(|arg| arg.get(row));
        let is_logarithm = matches!(name, "ln" | "log" | "log10");
        let is_undefined = (value.is_nan() && !given().any(f64::is_nan)) || (is_logarithm && given().any(|n| n <= 0.0));
        if is_undefined || (value.is_infinite() && given().all(f64::is_finite) && !UNBOUNDED.contains(&name)) {
            let given = Vec::from_iter(given().map(|number| format!("{number:?}"))).join(", ");
            let fault = if is_undefined { "is not defined" } else { "is out of the range of DOUBLE" };
            return Err(Error::data(format!("{name}({given}) {fault}")).hint("guard it with CASE or WHERE"));
        }
    }
    Ok(results)
}

/// Binds `sign`. NaN is greater than every number, but if `minds_nan` its sign is 0.
pub(super) fn sign(number: Expr, minds_nan: bool) -> Result<Expr> {
    let test = |op, other: Expr| Expr::binary(op, number.clone(), other);
    let mut branches = vec![(test(Op::Greater, Expr::literal(0))?, 1), (test(Op::Less, Expr::literal(0))?, -1)];
    branches.push((test(Op::Equal, Expr::literal(0))?, 0));
    if minds_nan && number.ty.is_floating() {
        branches.insert(0, (test(Op::Equal, Expr::literal(f64::NAN))?, 0));
    }
    let (conditions, signs): (Vec<_>, Vec<_>) = branches.into_iter().unzip();
    Expr::case(conditions, signs.into_iter().map(Expr::literal).chain([Expr::null(&Int32)]).collect())
}

/// Binds `floor`, `ceil` or `trunc`. An integer must not pass through a DOUBLE, where it would lose digits.
fn whole(name: &str, mut args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let ty = args.first().map_or(Null, |number| number.ty.clone());
    match types::digits(&ty).filter(|_| ty.is_integer()) {
        Some(_) if args.len() == 1 => Ok(args.remove(0)),
        Some((digits, _)) => {
            args[0] = args[0].clone().cast(&Decimal128(digits, 0))?;
            datafusion::bind(name, args, context)?.cast(&ty)
        }
        None => datafusion::bind(name, args, context),
    }
}

/// Binds `round`. A float that is halfway goes to the even number, as in PostgreSQL. With a number of places, which
/// only Flink has for floats, its decimal digits are rounded away from zero.
fn round(args: Vec<Expr>, context: &Context) -> Result<Expr> {
    match &args[..] {
        [number] if number.ty.is_floating() => {
            let body = kernel!(|args, rows| {
                let numbers = types::recast(&array(&args[0], rows)?, &Float64)?;
                Ok(Arc::new(numbers.as_primitive::<Float64Type>().unary::<_, Float64Type>(f64::round_ties_even)))
            });
            Ok(Expr::call("round", Purity::Total, args, Float64, body))
        }
        [number, places]
            if number.ty == Float64
                && places.ty.is_integer()
                && let Some(places) = places.as_integer() =>
        {
            let body = kernel!(places, |&places: &i64, args, rows| {
                let numbers = array(&args[0], rows)?;
                let rounded = numbers.as_primitive::<Float64Type>().unary(|number| round_digits(number, places));
                Ok(Arc::new(rounded as Double))
            });
            Ok(Expr::call("round", Purity::Total, args, Float64, body))
        }
        [number, _] if number.ty == Float64 => {
            scalar!("round", Total, args, |number: Double, places: BigInt| -> Double {
                Some(round_digits(number, places))
            })
        }
        [number, _] if number.ty == Float32 => {
            scalar!("round", Total, args, |number: Double, places: BigInt| -> Double {
                Some(round_text(ryu::Buffer::new().format(number as f32), places).unwrap_or(number))
            })?
            .cast(&Float32)
        }
        _ => datafusion::bind("round", args, context),
    }
}

/// Rounds a double as its shortest text would be rounded, but mostly without making that text.
///
/// A halfway point of at most 15 digits is the shortest text of the double that is nearest to it, and a division of two
/// exact numbers gives that double. So comparing with the quotient tells on which side the number's text lies.
#[inline]
fn round_digits(number: f64, places: i64) -> f64 {
    const UNITS: [f64; 16] = [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15];
    let size = number.abs();
    match UNITS.get(places as usize) {
        Some(unit) if size * unit < 1e14 => {
            let below = (size * unit) as i64;
            let rounded = below + i64::from(size >= (below as f64 + 0.5) / unit);
            // Adding zero turns -0.0 into 0.0.
            (rounded as f64 / unit).copysign(number) + 0.0
        }
        _ => round_text(ryu::Buffer::new().format(number), places).unwrap_or(number),
    }
}

/// Rounds the shortest text of a float. Returns `None` if the float is not finite, or is too large to have that place.
fn round_text(text: &str, places: i64) -> Option<f64> {
    let (digits, exponent) = text.split_once('e').unwrap_or((text, "0"));
    let places = places.clamp(-400, 400);
    let shifted = format!("{digits}e{}", exponent.parse::<i64>().ok()? + places);
    format!("{}e{}", number::scaled(shifted.as_bytes(), 0)?.0, -places).parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_by_arithmetic_agrees_with_rounding_the_digits() {
        for thousandths in -30_000..30_000 {
            let near = f64::from(thousandths) / 1000.0;
            let large = (f64::from(thousandths) + 9e13) / 1000.0;
            let others = [(near.next_up(), 2), (near.next_down(), 2), (large, 2), (f64::from(thousandths) / 7.0, 3)];
            for (number, places) in [(near, 2), (near, 0), (near / 1e12, 14)].into_iter().chain(others) {
                assert_eq!(Some(round_digits(number, places)), round_text(ryu::Buffer::new().format(number), places));
            }
        }
    }
}
