//! Aggregates whose state has a fixed size: counts, sums, extremes, bits and moments.

use std::sync::Arc;

use arrow::array::{AsArray, Decimal128Array, Float64Array};
use arrow::compute::kernels::arity::{binary, try_binary};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Decimal128Type, i256};
use arrow::error::ArrowError;

use super::{Call, Cells, Fold, Function, holistic};
use crate::expr::{Expr, Op, Purity};
use crate::functions::order::Packing;
use crate::functions::{array, interval};
use crate::node::SortKey;
use crate::types::{self, MAX_DIGITS, WIDE};
use crate::wire::Wire;
use crate::{Error, Result, kernel};

pub(super) const FUNCTIONS: &[Function] = &[
    ("count", 1..=16, count),
    ("count_if", 1..=1, |cells, call| Ok(cells.add(Fold::Count, [call.args[0].clone().condition()?]))),
    ("sum", 1..=1, sum),
    ("avg", 1..=1, avg),
    ("mean", 1..=1, avg),
    ("min", 1..=1, |cells, call| extreme(cells, Fold::Min, &call.args[0])),
    ("max", 1..=1, |cells, call| extreme(cells, Fold::Max, &call.args[0])),
    ("bool_and", 1..=1, |cells, call| extreme(cells, Fold::Min, &call.args[0].clone().condition()?)),
    ("every", 1..=1, |cells, call| extreme(cells, Fold::Min, &call.args[0].clone().condition()?)),
    ("bool_or", 1..=1, |cells, call| extreme(cells, Fold::Max, &call.args[0].clone().condition()?)),
    ("bit_and", 1..=1, |cells, call| bits(cells, Fold::BitAnd, &call.args[0])),
    ("bit_or", 1..=1, |cells, call| bits(cells, Fold::BitOr, &call.args[0])),
    ("bit_xor", 1..=1, |cells, call| bits(cells, Fold::BitXor, &call.args[0])),
    ("variance", 1..=1, |cells, call| covariance(cells, call, 1)),
    ("var_samp", 1..=1, |cells, call| covariance(cells, call, 1)),
    ("var_pop", 1..=1, |cells, call| covariance(cells, call, 0)),
    ("stddev", 1..=1, |cells, call| covariance(cells, call, 1).map(sqrt)),
    ("stddev_samp", 1..=1, |cells, call| covariance(cells, call, 1).map(sqrt)),
    ("stddev_pop", 1..=1, |cells, call| covariance(cells, call, 0).map(sqrt)),
    ("covar_samp", 2..=2, |cells, call| covariance(cells, call, 1)),
    ("covar_pop", 2..=2, |cells, call| covariance(cells, call, 0)),
    ("corr", 2..=2, correlation),
];

/// The sum that [`Cells::halves`] are of.
fn whole(upper: i128, lower: i128) -> i256 {
    (i256::from_i128(upper) << 64u8) + i256::from_i128(lower)
}

impl Cells {
    /// Summing a decimal's upper and lower 64 bits apart lets only the final sum overflow.
    fn halves(&mut self, value: &Expr) -> [Expr; 2] {
        [Expr::op(Op::Upper, [value.clone()], Int64), value.clone().retype(Int64)]
            .map(|half| self.add(Fold::SumExact, [half]))
    }
    /// The sum of exact numbers, as a DECIMAL of 38 digits.
    fn exact_sum(&mut self, value: &Expr, distinct: bool) -> Result<Expr> {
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

fn sum(cells: &mut Cells, call: &Call) -> Result<Expr> {
    let value = &call.args[0];
    let sum = match value.ty {
        Float32 | Float64 if call.distinct => holistic::distinct_sum(cells, double(value)?)?,
        Float32 | Float64 => cells.add(Fold::SumFloat, [double(value)?]),
        Interval(_) => interval::from_nanos(cells.exact_sum(&interval::to_nanos(value.clone()), call.distinct)?),
        Decimal128(..) => cells.exact_sum(value, call.distinct)?,
        _ => cells.exact_sum(value, call.distinct)?.cast(&Int64)?,
    };
    cells.past(0, value, sum)
}

fn avg(cells: &mut Cells, call: &Call) -> Result<Expr> {
    let (value, count) = (&call.args[0], count(cells, call)?);
    let mean = match value.ty {
        Interval(_) => {
            let sum = cells.exact_sum(&interval::to_nanos(value.clone()), call.distinct)?;
            interval::from_nanos(Expr::binary(Op::Divide, sum, count)?.cast(&WIDE)?)
        }
        Decimal128(19.., scale) if !call.distinct => {
            let sum = Expr::call(
                "double",
                Purity::Total,
                cells.halves(value),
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
            let sum = sum(cells, &Call { args: vec![double(value)?], ..call.clone() })?;
            return Expr::binary(Op::Divide, sum, count);
        }
        _ => Expr::binary(Op::Divide, cells.exact_sum(value, call.distinct)?.cast(&Float64)?, count)?,
    };
    cells.past(0, value, mean)
}

/// With `DISTINCT` and several arguments, counts their combinations in which none is NULL.
fn count(cells: &mut Cells, call: &Call) -> Result<Expr> {
    match (&call.args[..], call.distinct) {
        ([value], false) => Ok(cells.count(value)),
        ([value], true) => holistic::different(cells, Fold::Set, value),
        (_, false) => Err(Error::query("count takes 1 argument, unless it has DISTINCT")),
        (values, true) => {
            let keys = values.iter().map(|value| value.clone().comparable().map(SortKey::ascending));
            let packed = Packing::new(&keys.collect::<Result<Vec<_>>>()?, Expr::literal(true))?.packed;
            let present = Expr::connect(Op::And, values.iter().map(|value| value.clone().is_null().negated()));
            holistic::different(cells, Fold::Set, &packed.only_if(present))
        }
    }
}

fn extreme(cells: &mut Cells, fold: Fold, value: &Expr) -> Result<Expr> {
    let ty = &value.ty;
    let result = match ty {
        Boolean => cells.add(fold, [value.clone().cast(&Int64)?]).cast(ty)?,
        Float32 | Float64 => cells.add(fold, [double(value)?]).cast(ty)?,
        Interval(_) => interval::from_nanos(cells.add(fold, [interval::to_nanos(value.clone())])),
        _ if types::integer_range(ty).is_some() => cells.add(fold, [value.clone().retype(Int64)]).retype(ty.clone()),
        _ => cells.add(fold, [value.clone().comparable()?]),
    };
    cells.past(0, value, result)
}

fn bits(cells: &mut Cells, fold: Fold, value: &Expr) -> Result<Expr> {
    if !value.ty.is_integer() {
        return Err(Error::query(format!("this aggregate takes an integer, not {}", types::name(&value.ty))));
    }
    let result = cells.add(fold, [value.clone().retype(Int64)]).retype(value.ty.clone());
    cells.past(0, value, result)
}

/// The first and last argument as doubles, each NULL where the other is.
fn pair(call: &Call) -> Result<[Expr; 2]> {
    let [x, y] = [double(&call.args[0])?, double(&call.args[call.args.len() - 1])?];
    let beside = |own: &Expr, other: &Expr| own.clone().only_if(other.clone().is_null().negated());
    Ok(if x == y { [x, y] } else { [beside(&x, &y), beside(&y, &x)] })
}

/// The covariance, or the variance of one argument, with `lost` degrees of freedom.
fn covariance(cells: &mut Cells, call: &Call, lost: i64) -> Result<Expr> {
    let [x, y] = pair(call)?;
    let counted = if call.args.len() == 1 { call.args[0].clone() } else { x.clone() };
    let freedom = Expr::binary(Op::Subtract, cells.count(&counted), Expr::literal(lost))?;
    let products = cells.add(Fold::Comoment, [x, y]);
    cells.past(lost, &counted, Expr::binary(Op::Divide, products, freedom)?)
}

/// NULL where either argument never varies, as in PostgreSQL.
fn correlation(cells: &mut Cells, call: &Call) -> Result<Expr> {
    let [x, y] = pair(call)?;
    let [xx, yy, xy] = [(&x, &x), (&y, &y), (&x, &y)].map(|(a, b)| cells.add(Fold::Comoment, [a.clone(), b.clone()]));
    let spread = Expr::binary(Op::Multiply, sqrt(xx), sqrt(yy))?;
    let varies = Expr::binary(Op::NotEqual, spread.clone(), Expr::literal(0.0))?;
    Ok(Expr::binary(Op::Divide, xy, spread)?.only_if(varies))
}

fn sqrt(value: Expr) -> Expr {
    Expr::op(Op::Sqrt, [value], Float64)
}
