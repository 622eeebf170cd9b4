//! Functions that are short for other expressions, and so are compiled.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use tailrace_common::wire::{Portable, Wire};
use tailrace_common::{Error, Result, types};

use super::{Bind, Context, array, datafusion, exactly, misuse};
use crate::expr::{Expr, Op, ScalarValue};
use crate::{Purity, kernel};

pub(super) const FUNCTIONS: &[(&str, Bind)] = &[
    ("coalesce", coalesce),
    ("ifnull", coalesce),
    ("nvl", coalesce),
    ("nvl2", |args, _| {
        let [test, present, absent] = exactly(args, "nvl2(value, if_not_null, if_null)")?;
        Expr::case(vec![test.is_null()], vec![absent, present])
    }),
    ("nullif", |args, _| exactly(args, "nullif(value, unwanted)").and_then(|[value, other]| null_if(value, other))),
    ("greatest", |args, context| extreme("greatest", Op::Greater, args, context)),
    ("least", |args, context| extreme("least", Op::Less, args, context)),
    ("if", |args, _| {
        let [condition, then, otherwise] = exactly(args, "if(condition, then, otherwise)")?;
        Expr::case(vec![condition], vec![then, otherwise])
    }),
    ("typeof", |args, _| exactly(args, "typeof(value)").map(|[value]| Expr::literal(types::name(&value.ty)))),
];

pub(super) fn null_if(value: Expr, unwanted: Expr) -> Result<Expr> {
    let same = Expr::binary(Op::Equal, value.clone(), unwanted)?;
    Expr::case(vec![same], vec![Expr::null(&value.ty), value])
}

/// Makes an expression that is NULL where any of `args` is, and otherwise `value`.
pub(super) fn unless_null(args: &[Expr], value: Expr) -> Result<Expr> {
    let nullable = args.iter().filter(|arg| arg.as_literal().is_none_or(ScalarValue::is_null));
    match Expr::connect(Op::Or, nullable.map(|arg| arg.clone().is_null())) {
        never if never == Expr::literal(false) => Ok(value),
        any_null => Expr::case(vec![any_null], vec![Expr::null(&value.ty), value]),
    }
}

/// Makes an expression that is `least` where `number` is less than that, and otherwise `number`.
pub(super) fn at_least(number: Expr, least: i32) -> Result<Expr> {
    Expr::case(vec![Expr::binary(Op::Less, number.clone(), Expr::literal(least))?], vec![Expr::literal(least), number])
}

/// Binds `greatest` or `least`, which skip NULLs. DataFusion would compare intervals part by part, and not by length.
fn extreme(name: &str, wins: Op, args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let args = Expr::unify(args, &format!("the arguments of {name}"))?;
    if args.first().is_none_or(|arg| arg.ty != types::INTERVAL) {
        return datafusion::bind(name, args, context);
    }
    let is_unbeaten = |arg: &Expr| {
        let losses = args.iter().map(|other| Ok(Expr::binary(wins, other.clone(), arg.clone())?.is_true().negated()));
        let conditions = [Ok(arg.clone().is_null().negated())].into_iter().chain(losses);
        Ok(Expr::connect(Op::And, conditions.collect::<Result<Vec<_>>>()?))
    };
    let conditions = args.iter().map(is_unbeaten).collect::<Result<_>>()?;
    Expr::case(conditions, [args, vec![Expr::null(&types::INTERVAL)]].concat())
}

fn coalesce(args: Vec<Expr>, _: &Context) -> Result<Expr> {
    if args.is_empty() { Err(misuse("coalesce(value, ...)")) } else { Expr::coalesce(args) }
}

/// Makes `value IN (list)`. A long list of constants becomes a hash set, and any other list becomes comparisons.
pub fn in_list(value: Expr, mut list: Vec<Expr>) -> Result<Expr> {
    const MAX_COMPARISONS: usize = 24;
    list.push(value);
    let mut list = Expr::unify(list, "the values of IN")?;
    let value = list.pop().expect("the value was just pushed");
    let hashable = types::is_scalar(&value.ty) && !value.ty.is_floating() && value.ty != types::INTERVAL;
    let constants: Option<Vec<ScalarValue>> = list.iter().map(|item| item.as_literal().cloned()).collect();
    let Some(constants) = constants.filter(|constants| hashable && constants.len() > MAX_COMPARISONS) else {
        let tests = list.into_iter().map(|item| Expr::binary(Op::Equal, value.clone(), item));
        return Ok(Expr::connect(Op::Or, tests.collect::<Result<Vec<_>>>()?));
    };
    let members = Wire(Members::from_form(Wire(ScalarValue::iter_to_array(constants).map_err(Error::internal)?))?);
    list.insert(0, value);
    Ok(Expr::call(
        "in",
        Purity::Total,
        list,
        DataType::Boolean,
        kernel!(members, |Wire(Members { all, converter, set }): &Wire<Members>, args, rows| {
            let values = array(&args[0], rows)?;
            let absent = (all.null_count() == 0).then_some(false);
            let encoded = converter.convert_columns(std::slice::from_ref(&values))?;
            let test = |row| if set.contains(encoded.row(row).data()) { Some(true) } else { absent };
            Ok(Arc::new((0..rows).map(|row| test(row).filter(|_| values.is_valid(row))).collect::<BooleanArray>()))
        }),
    ))
}

/// The constants of an `IN`.
struct Members {
    all: ArrayRef,
    converter: RowConverter,
    set: HashSet<Box<[u8]>>,
}

impl Portable for Members {
    type Form = Wire<ArrayRef>;

    fn to_form(&self) -> Result<Self::Form> {
        Ok(Wire(self.all.clone()))
    }

    fn from_form(Wire(all): Self::Form) -> Result<Members> {
        let converter = RowConverter::new(vec![SortField::new(all.data_type().clone())])?;
        let set = converter.convert_columns(std::slice::from_ref(&all))?.iter().map(|row| row.data().into()).collect();
        Ok(Members { all, converter, set })
    }
}
