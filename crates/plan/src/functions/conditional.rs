//! Functions that are other expressions in short, and so are compiled.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};

use super::{Bind, Context, array, exactly, misuse};
use crate::expr::{Expr, Op, Purity, ScalarValue};
use crate::wire::{Portable, Wire};
use crate::{Error, Result, kernel, types};

pub(super) const FUNCTIONS: &[(&str, Bind)] = &[
    ("coalesce", coalesce),
    ("ifnull", coalesce),
    ("nvl", coalesce),
    ("nvl2", |args, _| {
        let [test, present, absent] = exactly(args, "nvl2(value, if_not_null, if_null)")?;
        Expr::case(vec![test.is_null()], vec![absent, present])
    }),
    ("nullif", |args, _| {
        let [value, unwanted] = exactly(args, "nullif(value, unwanted)")?;
        let same = Expr::binary(Op::Equal, value.clone(), unwanted)?;
        Expr::case(vec![same], vec![Expr::null(&value.ty), value])
    }),
    ("if", |args, _| {
        let [condition, then, otherwise] = exactly(args, "if(condition, then, otherwise)")?;
        Expr::case(vec![condition], vec![then, otherwise])
    }),
    ("abs", |args, _| exactly(args, "abs(number)").and_then(|[number]| number.signed(Op::Abs))),
    ("mod", |args, _| exactly(args, "mod(a, b)").and_then(|[a, b]| Expr::binary(Op::Remainder, a, b))),
    ("sign", |args, _| {
        let [number] = exactly(args, "sign(number)")?;
        let tests = [Op::Greater, Op::Less, Op::Equal].map(|op| Expr::binary(op, number.clone(), Expr::literal(0)));
        Expr::case(
            tests.into_iter().collect::<Result<_>>()?,
            vec![Expr::literal(1), Expr::literal(-1), Expr::literal(0), Expr::null(&DataType::Null)],
        )
    }),
    ("floor", |args, context| whole("floor", args, context)),
    ("ceil", |args, context| whole("ceil", args, context)),
    ("ceiling", |args, context| whole("ceil", args, context)),
    ("trunc", |args, context| whole("trunc", args, context)),
    ("typeof", |args, _| exactly(args, "typeof(value)").map(|[value]| Expr::literal(types::name(&value.ty)))),
];

/// An integer is whole already, and would lose digits on its way through a DOUBLE.
fn whole(name: &str, mut args: Vec<Expr>, context: &Context) -> Result<Expr> {
    if args.len() == 1 && args[0].ty.is_integer() {
        Ok(args.remove(0))
    } else {
        super::datafusion::bind(name, args, context)
    }
}

fn coalesce(args: Vec<Expr>, _: &Context) -> Result<Expr> {
    if args.is_empty() { Err(misuse("coalesce(value, ...)")) } else { Expr::coalesce(args) }
}

/// `value IN (list)`: comparisons for a short list, a hash set for a long one of constants.
pub fn in_list(value: Expr, mut list: Vec<Expr>) -> Result<Expr> {
    const MOST_COMPARISONS: usize = 24;
    list.push(value);
    let mut list = Expr::unify(list, "the values of IN")?;
    let value = list.pop().expect("the value was just pushed");
    let hashable = types::is_scalar(&value.ty) && !value.ty.is_floating() && value.ty != types::INTERVAL;
    let constants: Option<Vec<ScalarValue>> = list.iter().map(|item| item.as_literal().cloned()).collect();
    let Some(constants) = constants.filter(|constants| hashable && constants.len() > MOST_COMPARISONS) else {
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
            let (values, absent) = (array(&args[0], rows)?, (all.null_count() == 0).then_some(false));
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
