//! Aggregates whose state has a fixed size: counts, sums, extremes, bits and moments.

use std::sync::Arc;

use arrow::array::{AsArray, Decimal128Array, Float64Array};
use arrow::compute::kernels::arity::{binary, try_binary};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Decimal128Type, i256};
use arrow::error::ArrowError;
use tailrace_common::types::{self, MAX_DIGITS, WIDE};
use tailrace_common::wire::Wire;
use tailrace_common::{Error, Result};

use super::{Accumulators, Call, Fold, Function, holistic};
use crate::expr::{Expr, Op};
use crate::functions::order::Packing;
use crate::functions::{array, interval};
use crate::sort_key::SortKey;
use crate::{Purity, kernel};

pub(super) const FUNCTIONS: &[Function] = &[
    ("count", 1..=16, count),
    ("count_if", 1..=1, |accumulators, call| Ok(accumulators.add(Fold::Count, [call.args[0].clone().condition()?]))),
    ("sum", 1..=1, sum),
    ("avg", 1..=1, avg),
    ("mean", 1..=1, avg),
    ("min", 1..=1, |accumulators, call| extreme(accumulators, Fold::Min, &call.args[0])),
    ("max", 1..=1, |accumulators, call| extreme(accumulators, Fold::Max, &call.args[0])),
    ("bool_and", 1..=1, |accumulators, call| extreme(accumulators, Fold::Min, &call.args[0].clone().condition()?)),
    ("every", 1..=1, |accumulators, call| extreme(accumulators, Fold::Min, &call.args[0].clone().condition()?)),
    ("bool_or", 1..=1, |accumulators, call| extreme(accumulators, Fold::Max, &call.args[0].clone().condition()?)),
    ("bit_and", 1..=1, |accumulators, call| bits(accumulators, Fold::BitAnd, &call.args[0])),
    ("bit_or", 1..=1, |accumulators, call| bits(accumulators, Fold::BitOr, &call.args[0])),
    ("bit_xor", 1..=1, |accumulators, call| bits(accumulators, Fold::BitXor, &call.args[0])),
    ("variance", 1..=1, |accumulators, call| covariance(accumulators, call, 1)),
    ("var_samp", 1..=1, |accumulators, call| covariance(accumulators, call, 1)),
    ("var_pop", 1..=1, |accumulators, call| covariance(accumulators, call, 0)),
    ("stddev", 1..=1, |accumulators, call| covariance(accumulators, call, 1).map(sqrt)),
    ("stddev_samp", 1..=1, |accumulators, call| covariance(accumulators, call, 1).map(sqrt)),
    ("stddev_pop", 1..=1, |accumulators, call| covariance(accumulators, call, 0).map(sqrt)),
    ("covar_samp", 2..=2, |accumulators, call| covariance(accumulators, call, 1)),
    ("covar_pop", 2..=2, |accumulators, call| covariance(accumulators, call, 0)),
    ("corr", 2..=2, correlation),
];

/// Combines the two sums of [`Accumulators::halves`] into one.
fn whole(upper: i128, lower: i128) -> i256 {
    (i256::from_i128(upper) << 64u8) + i256::from_i128(lower)
}

impl Accumulators {
    /// Sums a decimal's upper and lower 64 bits separately, so that only the final sum can overflow.
    fn halves(&mut self, value: &Expr) -> [Expr; 2] {
        [Expr::op(Op::Upper, [value.clone()], Int64), value.clone().retype(Int64)]
            .map(|half| self.add(Fold::SumExact, [half]))
    }

    /// Returns the expression for the sum of exact numbers, which is a DECIMAL of 38 digits.
    pub(super) fn exact_sum(&mut self, value: &Expr, distinct: bool) -> Result<Expr> {
        let (precision, scale) = types::digits(&value.ty).ok_or_else(|| not_a_number(value))?;
        let ty = Decimal128(MAX_DIGITS, scale as i8);
        if distinct {
            return holistic::distinct_sum(self, value.clone().cast(&ty)?);
        }
        if value.ty.is_integer() || precision <= 18 {
            return Ok(self.add(Fold::SumExact, [value.clone().retype(Int64)]).retype(ty));
        }
        Ok(Expr::call(
            "sum",
            Purity::Fallible,
            self.halves(value),
            ty.clone(),
            kernel!(Wire(ty), |Wire(ty): &Wire<DataType>, args, rows| {
                let [upper, lower] = [array(&args[0], rows)?, array(&args[1], rows)?];
                let limit = 10i128.pow(MAX_DIGITS.into());
                let join = |upper: i128, lower: i128| {
                    let sum = whole(upper, lower).to_i128();
                    sum.filter(|sum| (1 - limit..limit).contains(sum)).ok_or(ArrowError::DivideByZero)
                };
                let sums: Result<Decimal128Array, _> =
                    try_binary(upper.as_primitive::<Decimal128Type>(), lower.as_primitive::<Decimal128Type>(), join);
                Ok(Arc::new(
                    sums.map_err(|_| Error::data("overflow: a sum has more than 38 digits"))?
                        .with_data_type(ty.clone()),
                ))
            }),
        ))
    }
}

fn not_a_number(value: &Expr) -> Error {
    Error::query(format!("this aggregate takes a number, not {}", types::name(&value.ty)))
        .hint("convert the value with CAST or TRY_CAST")
}

pub(super) fn double(value: &Expr) -> Result<Expr> {
    if value.ty.is_numeric() { value.clone().cast(&Float64) } else { Err(not_a_number(value)) }
}

fn sum(accumulators: &mut Accumulators, call: &Call) -> Result<Expr> {
    let value = &call.args[0];
    let sum = match value.ty {
        Float32 | Float64 if call.distinct => holistic::distinct_sum(accumulators, double(value)?)?,
        Float32 | Float64 => accumulators.add(Fold::SumFloat, [double(value)?]),
        Interval(_) => interval::from_nanos(accumulators.exact_sum(&interval::to_nanos(value.clone()), call.distinct)?),
        Decimal128(..) => accumulators.exact_sum(value, call.distinct)?,
        _ => accumulators.exact_sum(value, call.distinct)?.cast(&Int64)?,
    };
    accumulators.null_unless_more(0, value, sum)
}

fn avg(accumulators: &mut Accumulators, call: &Call) -> Result<Expr> {
    let value = &call.args[0];
    let count = count(accumulators, call)?;
    let mean = match value.ty {
        Interval(_) => {
            let sum = accumulators.exact_sum(&interval::to_nanos(value.clone()), call.distinct)?;
            interval::from_nanos(Expr::binary(Op::Divide, sum, count)?.cast(&WIDE)?)
        }
        Decimal128(19.., scale) if !call.distinct => {
            let sum = Expr::call(
                "double",
                Purity::Total,
                accumulators.halves(value),
                Float64,
                kernel!(|args, rows| {
                    let [upper, lower] = [array(&args[0], rows)?, array(&args[1], rows)?];
                    let double = |upper, lower| {
                        let (low, high) = whole(upper, lower).wrapping_abs().to_parts();
                        (high as f64 * 2f64.powi(128) + low as f64)
                            * if whole(upper, lower).is_negative() { -1.0 } else { 1.0 }
                    };
                    let sums: Float64Array =
                        binary(upper.as_primitive::<Decimal128Type>(), lower.as_primitive::<Decimal128Type>(), double)?;
                    Ok(Arc::new(sums))
                }),
            );
            Expr::binary(
                Op::Divide,
                Expr::binary(Op::Divide, sum, Expr::literal(10i128.pow(scale as u32) as f64))?,
                count,
            )?
        }
        Float32 | Float64 => {
            let sum = sum(accumulators, &Call { args: vec![double(value)?], ..call.clone() })?;
            return Expr::binary(Op::Divide, sum, count);
        }
        _ => Expr::binary(Op::Divide, accumulators.exact_sum(value, call.distinct)?.cast(&Float64)?, count)?,
    };
    accumulators.null_unless_more(0, value, mean)
}

/// Declares `count`. With `DISTINCT` and several arguments, it counts their combinations in which none is NULL.
fn count(accumulators: &mut Accumulators, call: &Call) -> Result<Expr> {
    match (&call.args[..], call.distinct) {
        ([value], false) => Ok(accumulators.count(value)),
        ([value], true) => holistic::count_distinct(accumulators, Fold::Set, value),
        (_, false) => Err(Error::query("count takes 1 argument, unless it has DISTINCT")),
        (values, true) => {
            let keys = values.iter().map(|value| value.clone().comparable().map(SortKey::ascending));
            let packed = Packing::new(&keys.collect::<Result<Vec<_>>>()?, Expr::literal(true))?.packed;
            let present = Expr::connect(Op::And, values.iter().map(|value| value.clone().is_null().negated()));
            holistic::count_distinct(accumulators, Fold::Set, &packed.only_if(present))
        }
    }
}

fn extreme(accumulators: &mut Accumulators, fold: Fold, value: &Expr) -> Result<Expr> {
    let ty = &value.ty;
    let result = match ty {
        Boolean => accumulators.add(fold, [value.clone().cast(&Int64)?]).cast(ty)?,
        Float32 | Float64 => accumulators.add(fold, [double(value)?]).cast(ty)?,
        Interval(_) => interval::from_nanos(accumulators.add(fold, [interval::to_nanos(value.clone())])),
        _ if types::integer_range(ty).is_some() => {
            accumulators.add(fold, [value.clone().retype(Int64)]).retype(ty.clone())
        }
        _ => accumulators.add(fold, [value.clone().comparable()?]),
    };
    accumulators.null_unless_more(0, value, result)
}

fn bits(accumulators: &mut Accumulators, fold: Fold, value: &Expr) -> Result<Expr> {
    if !value.ty.is_integer() {
        return Err(Error::query(format!("this aggregate takes an integer, not {}", types::name(&value.ty))));
    }
    let result = accumulators.add(fold, [value.clone().retype(Int64)]).retype(value.ty.clone());
    accumulators.null_unless_more(0, value, result)
}

/// Returns the first and the last argument as doubles, each of which is NULL where the other is.
fn pair(call: &Call) -> Result<[Expr; 2]> {
    let [x, y] = [double(&call.args[0])?, double(&call.args[call.args.len() - 1])?];
    let beside = |value: &Expr, other: &Expr| value.clone().only_if(other.clone().is_null().negated());
    Ok(if x == y { [x, y] } else { [beside(&x, &y), beside(&y, &x)] })
}

/// Declares the covariance, or the variance of one argument, with `lost` degrees of freedom.
fn covariance(accumulators: &mut Accumulators, call: &Call, lost: i64) -> Result<Expr> {
    let [x, y] = pair(call)?;
    let counted = if call.args.len() == 1 { call.args[0].clone() } else { x.clone() };
    let freedom = Expr::binary(Op::Subtract, accumulators.count(&counted), Expr::literal(lost))?;
    let products = accumulators.add(Fold::Comoment, [x, y]);
    accumulators.null_unless_more(lost, &counted, Expr::binary(Op::Divide, products, freedom)?)
}

/// Declares `corr`, which is NULL if either argument never varies, as in PostgreSQL.
fn correlation(accumulators: &mut Accumulators, call: &Call) -> Result<Expr> {
    let [x, y] = pair(call)?;
    let [xx, yy, xy] =
        [(&x, &x), (&y, &y), (&x, &y)].map(|(a, b)| accumulators.add(Fold::Comoment, [a.clone(), b.clone()]));
    let spread = Expr::binary(Op::Multiply, sqrt(xx), sqrt(yy))?;
    let varies = Expr::binary(Op::NotEqual, spread.clone(), Expr::literal(0.0))?;
    Ok(Expr::binary(Op::Divide, xy, spread)?.only_if(varies))
}

fn sqrt(value: Expr) -> Expr {
    Expr::op(Op::Sqrt, [value], Float64)
}
