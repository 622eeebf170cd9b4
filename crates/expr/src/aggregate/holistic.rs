//! Aggregates that need all their values, or a sketch of them.

use std::sync::Arc;

use arrow::array::{Array, AsArray, Decimal128Array, Float64Array, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Decimal128Type, Float64Type};
use tailrace_common::types::{self, MAX_DIGITS, WIDE};
use tailrace_common::wire::Wire;
use tailrace_common::{Error, Result};

use super::numeric::double;
use super::{Accumulator, Accumulators, Call, Fold, Function, OrderStatistic, ordered};
use crate::expr::{Expr, Op, ScalarValue};
use crate::functions::order::{Packing, from_ordinal, ordinal};
use crate::functions::{array, interval};
use crate::{Purity, kernel};

pub(super) const FUNCTIONS: &[Function] = &[
    ("median", 1..=1, |accumulators, call| continuous(accumulators, &call.args[0], 0.5)),
    ("percentile_cont", 2..=2, percentile_cont),
    ("quantile_cont", 2..=2, percentile_cont),
    ("percentile", 2..=2, percentile_cont),
    ("percentile_disc", 2..=2, percentile_disc),
    ("quantile_disc", 2..=2, percentile_disc),
    ("quantile", 2..=2, percentile_disc),
    ("mode", 1..=1, |accumulators, call| ask(accumulators, &call.args[0], OrderStatistic::Mode)),
    ("approx_count_distinct", 1..=1, |accumulators, call| count_distinct(accumulators, Fold::SetSketch, &call.args[0])),
    ("approx_distinct", 1..=1, |accumulators, call| count_distinct(accumulators, Fold::SetSketch, &call.args[0])),
    ("approx_percentile", 2..=2, approx_percentile),
    ("approx_percentile_cont", 2..=2, approx_percentile),
    ("approx_quantile", 2..=2, approx_percentile),
];

type Restore = Box<dyn Fn(Expr) -> Result<Expr>>;

/// Encodes a value as an integer or a text that compares as the value does. Also returns the function that decodes it.
fn element(value: &Expr) -> Result<(Expr, Restore)> {
    let ty = value.ty.clone();
    Ok(match (ordinal(value)?, &ty) {
        (Some(ordinal), _) => (ordinal, Box::new(move |element| from_ordinal(element, &ty))),
        (_, Utf8 | Binary) => (value.clone(), Box::new(Ok)),
        (_, Interval(_)) => {
            let (element, restore) = element(&interval::to_nanos(value.clone()))?;
            (element, Box::new(move |element| restore(element).map(interval::from_nanos)))
        }
        _ => {
            let packing = Packing::new(&[], value.clone())?;
            let element = packing.packed.clone().only_if(value.clone().is_null().negated());
            (element, Box::new(move |element| Ok(packing.unpack(element))))
        }
    })
}

/// Returns the expression for the number of distinct values.
pub(super) fn count_distinct(accumulators: &mut Accumulators, fold: Fold, value: &Expr) -> Result<Expr> {
    Ok(accumulators.add(fold, [element(value)?.0]))
}

impl Accumulators {
    /// Returns the expression for an order statistic. All statistics of the same values share one bag.
    fn ask(&mut self, fold: Fold, element: Expr, ask: OrderStatistic) -> Expr {
        let ty = element.ty.clone();
        let index = self.position(Accumulator::new(fold, [element]), true);
        let accumulator = &mut self.accumulators[index];
        accumulator.asks.push(ask);
        let answers = Expr::column(index, accumulator.result_type());
        let position = accumulator.asks.len() as i32 - 1;
        Expr::call(
            "answer",
            Purity::Total,
            [answers, Expr::literal(position)],
            ty,
            kernel!(position, |position: &i32, args, rows| {
                let answers = array(&args[0], rows)?;
                let answers = answers.as_list::<i32>();
                let places =
                    answers.offsets().windows(2).map(|ends| (ends[0] < ends[1]).then_some((ends[0] + position) as u32));
                Ok(take(answers.values(), &places.collect::<UInt32Array>(), None)?)
            }),
        )
    }
}

fn ask(accumulators: &mut Accumulators, value: &Expr, ask: OrderStatistic) -> Result<Expr> {
    let (element, restore) = element(value)?;
    restore(accumulators.ask(Fold::Bag, element, ask))
}

/// Returns a percentile's fraction, and whether it counts from the greatest value.
fn fraction(call: &Call) -> Result<(f64, bool)> {
    let constant = call.args[1].as_literal().filter(|value| value.data_type().is_numeric());
    match constant.map(|value| tailrace_common::text::of_scalar(value).parse::<f64>()) {
        Some(Ok(fraction @ 0.0..=1.0)) => Ok((fraction, call.order.first().is_some_and(|key| key.descending))),
        _ => Err(Error::query("a percentile's fraction must be a constant from 0 to 1")
            .hint(format!("write {}(0.95) WITHIN GROUP (ORDER BY x)", call.name))),
    }
}

fn percentile_disc(accumulators: &mut Accumulators, call: &Call) -> Result<Expr> {
    let (fraction, descending) = fraction(call)?;
    ask(accumulators, &call.args[0], OrderStatistic::Covering(fraction.to_bits(), descending))
}

fn percentile_cont(accumulators: &mut Accumulators, call: &Call) -> Result<Expr> {
    let (fraction, descending) = fraction(call)?;
    continuous(accumulators, &call.args[0], if descending { 1.0 - fraction } else { fraction })
}

fn approx_percentile(accumulators: &mut Accumulators, call: &Call) -> Result<Expr> {
    let (fraction, descending) = fraction(call)?;
    Ok(accumulators.ask(
        Fold::BagSketch,
        double(&call.args[0])?,
        OrderStatistic::Covering(fraction.to_bits(), descending),
    ))
}

/// Interpolates between the two values around a fraction of the way.
fn continuous(accumulators: &mut Accumulators, value: &Expr, fraction: f64) -> Result<Expr> {
    let kept = match &value.ty {
        Interval(_) => {
            let nanos = continuous(accumulators, &interval::to_nanos(value.clone()), fraction)?;
            return Ok(interval::from_nanos(nanos.cast(&WIDE)?));
        }
        Date32 => value.clone().cast(&types::TIMESTAMP)?,
        Timestamp(..) | Int8 | Int16 | Int32 | Int64 | Decimal128(..=18, _) => value.clone(),
        _ => double(value)?,
    };
    let low = ask(accumulators, &kept, OrderStatistic::Below(fraction.to_bits()))?;
    let high = ask(accumulators, &kept, OrderStatistic::Above(fraction.to_bits()))?;
    let last = Expr::binary(Op::Subtract, accumulators.add(Fold::Present, [element(&kept)?.0]), Expr::literal(1))?;
    let position = Expr::binary(Op::Multiply, Expr::literal(ScalarValue::Float64(Some(fraction))), last)?;
    let share = Expr::binary(Op::Remainder, position, Expr::literal(1.0))?;
    if kept.ty.is_temporal() {
        let (low, high) = (low.retype(Int64), high.retype(Int64));
        let step = Expr::binary(Op::Multiply, Expr::binary(Op::Subtract, high, low.clone())?, share)?;
        return Ok(Expr::binary(Op::Add, low, step.cast(&Int64)?)?.retype(kept.ty));
    }
    let (low, high) = (double(&low)?, double(&high)?);
    let distance = Expr::binary(Op::Subtract, high.clone(), low.clone())?;
    let near = Expr::binary(Op::Add, low.clone(), Expr::binary(Op::Multiply, distance.clone(), share.clone())?)?;
    // Where the distance is not finite, each value is weighted instead.
    let rest = Expr::binary(Op::Subtract, Expr::literal(1.0), share.clone())?;
    let [of_low, of_high] =
        [(low.clone(), rest), (high.clone(), share)].map(|(value, weight)| Expr::binary(Op::Multiply, value, weight));
    let conditions = vec![
        Expr::binary(Op::Equal, low.clone(), high)?,
        Expr::binary(Op::Less, distance, Expr::literal(f64::INFINITY))?,
    ];
    Expr::case(conditions, vec![low, near, Expr::binary(Op::Add, of_low?, of_high?)?])
}

/// Returns the expression for the sum of the distinct values, which are doubles or decimals of 38 digits.
pub(super) fn distinct_sum(accumulators: &mut Accumulators, value: Expr) -> Result<Expr> {
    let call = Call { args: vec![value.clone()], distinct: true, skips_nulls: Some(true), ..Call::default() };
    let lists = ordered::array_agg(accumulators, &call)?;
    let ty = value.ty;
    Ok(Expr::call(
        "sum",
        Purity::Fallible,
        [lists],
        ty.clone(),
        kernel!(Wire(ty), |Wire(ty): &Wire<DataType>, args, rows| {
            let lists = array(&args[0], rows)?;
            let lists = lists.as_list::<i32>().iter();
            if *ty == Float64 {
                let sum = |list: Arc<dyn Array>| list.as_primitive::<Float64Type>().values().iter().sum::<f64>();
                return Ok(Arc::new(lists.map(|list| list.map(sum)).collect::<Float64Array>()));
            }
            let sum = |list: Arc<dyn Array>| {
                let sum =
                    list.as_primitive::<Decimal128Type>().values().iter().try_fold(0i128, |a, b| a.checked_add(*b));
                sum.filter(|sum| sum.unsigned_abs() < 10u128.pow(MAX_DIGITS.into()))
                    .ok_or_else(|| Error::data("overflow: a sum has more than 38 digits"))
            };
            let sums = lists.map(|list| list.map(sum).transpose()).collect::<Result<Decimal128Array>>()?;
            Ok(Arc::new(sums.with_data_type(ty.clone())))
        }),
    ))
}
