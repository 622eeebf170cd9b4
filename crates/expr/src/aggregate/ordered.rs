//! Aggregates that take rows in an order.
//!
//! Each value is packed behind its sort keys and its row's sequence number. The first value is then a minimum, and a
//! list is a sorted bag, so these aggregates too can be merged in any order.

use std::sync::Arc;

use arrow::array::{AsArray, BinaryArray, ListArray, StringArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::Field;
use tailrace_common::wire::Wire;
use tailrace_common::{Error, Result, types};

use super::{Accumulators, Call, Fold, Function};
use crate::expr::{Expr, Op};
use crate::functions::array;
use crate::functions::order::{Packer, Packing};
use crate::sort_key::SortKey;
use crate::{Purity, kernel};

pub(super) const FUNCTIONS: &[Function] = &[
    ("first_value", 1..=1, |accumulators, call| end(accumulators, call, Fold::Min)),
    ("first", 1..=1, |accumulators, call| end(accumulators, call, Fold::Min)),
    ("any_value", 1..=1, |accumulators, call| end(accumulators, call, Fold::Min)),
    ("last_value", 1..=1, |accumulators, call| end(accumulators, call, Fold::Max)),
    ("last", 1..=1, |accumulators, call| end(accumulators, call, Fold::Max)),
    ("arg_min", 2..=2, |accumulators, call| at_extreme(accumulators, call, false)),
    ("min_by", 2..=2, |accumulators, call| at_extreme(accumulators, call, false)),
    ("arg_max", 2..=2, |accumulators, call| at_extreme(accumulators, call, true)),
    ("max_by", 2..=2, |accumulators, call| at_extreme(accumulators, call, true)),
    ("array_agg", 1..=1, array_agg),
    ("list", 1..=1, array_agg),
    ("group_concat", 1..=2, string_agg),
    ("string_agg", 1..=2, string_agg),
    ("listagg", 1..=2, string_agg),
];

/// Returns the packing of a call's rows, and the expression for the packed rows, which is NULL for those that the call
/// skips.
fn pack(accumulators: &Accumulators, call: &Call, skips_nulls: bool) -> Result<(Packing, Expr)> {
    let value = &call.args[0];
    let mut keys =
        if call.order.is_empty() && !call.distinct { accumulators.order.clone() } else { call.order.clone() };
    if !call.distinct {
        keys.push(SortKey::ascending(accumulators.sequence_number.clone()));
    } else if keys.iter().any(|key| key.value != *value && key.value.clone().cast(&Utf8).ok().as_ref() != Some(value)) {
        return Err(Error::query("with DISTINCT, an aggregate can be ordered only by its argument"));
    }
    // Adding zero turns -0.0 into 0.0, so that the two are not distinct.
    let one_zero =
        (call.distinct && value.ty.is_floating()).then(|| Expr::binary(Op::Add, value.clone(), Expr::literal(0)));
    let packing = Packing::new(&keys, one_zero.transpose()?.unwrap_or_else(|| value.clone()))?;
    let present = call.skips_nulls.unwrap_or(skips_nulls).then(|| value.clone().is_null().negated());
    let conditions: Vec<Expr> = call.filter.iter().cloned().chain(present).collect();
    let packed = match conditions.is_empty() {
        true => packing.packed.clone(),
        false => packing.packed.clone().only_if(Expr::connect(Op::And, conditions)),
    };
    Ok((packing, packed))
}

/// Declares the first value for `Fold::Min`, and the last for `Fold::Max`.
fn end(accumulators: &mut Accumulators, call: &Call, fold: Fold) -> Result<Expr> {
    let (packing, packed) = pack(accumulators, call, true)?;
    Ok(packing.unpack(accumulators.add(fold, [packed])))
}

fn at_extreme(accumulators: &mut Accumulators, call: &Call, descending: bool) -> Result<Expr> {
    let by = call.args[1].clone().comparable()?;
    let filter = Expr::connect(Op::And, call.filter.iter().cloned().chain([by.clone().is_null().negated()]));
    let order = [SortKey { descending, ..SortKey::ascending(by) }].into_iter().chain(call.order.clone()).collect();
    end(accumulators, &Call { filter: Some(filter), order, ..call.clone() }, Fold::Min)
}

/// Declares `array_agg`, which is NULL if there are no rows, as in PostgreSQL.
pub(super) fn array_agg(accumulators: &mut Accumulators, call: &Call) -> Result<Expr> {
    let (packing, packed) = pack(accumulators, call, false)?;
    let distinct = call.distinct;
    let bag = accumulators.add(Fold::Bag, [packed]);
    let ty = call.args[0].ty.clone();
    type Captured = (Wire<Packer>, bool, Wire<DataType>);
    let name = if distinct { "unpack_distinct" } else { "unpack_all" };
    Ok(Expr::call(
        name,
        Purity::Total,
        [bag],
        types::array_of(ty.clone()),
        kernel!((packing.packer, distinct, Wire(ty)), |(packer, distinct, Wire(ty)): &Captured, args, rows| {
            let bags = array(&args[0], rows)?;
            let bags = bags.as_list::<i32>();
            let all = bags.values().as_binary::<i32>();
            let mut kept = vec![];
            let mut lengths = vec![];
            for ends in bags.offsets().windows(2) {
                let mut bag: Vec<&[u8]> = (ends[0]..ends[1]).map(|at| all.value(at as usize)).collect();
                bag.dedup_by(|a, b| *distinct && a == b);
                lengths.push(bag.len());
                kept.extend(bag);
            }
            let nulls: NullBuffer = lengths.iter().map(|length| *length > 0).collect();
            let field = Field::new_list_field(ty.clone(), true);
            let values = packer.values(&BinaryArray::from(kept))?;
            Ok(Arc::new(ListArray::try_new(field.into(), OffsetBuffer::from_lengths(lengths), values, Some(nulls))?))
        }),
    ))
}

fn string_agg(accumulators: &mut Accumulators, call: &Call) -> Result<Expr> {
    let separator = call.args.get(1).map_or(Some(","), Expr::as_text);
    let separator = separator.ok_or_else(|| Error::query("the separator must be a constant text"))?.to_owned();
    let texts = Call { args: vec![call.args[0].clone().cast(&Utf8)?], skips_nulls: Some(true), ..call.clone() };
    let args = [array_agg(accumulators, &texts)?, Expr::literal(separator.as_str())];
    Ok(Expr::call(
        "join",
        Purity::Total,
        args,
        Utf8,
        kernel!(separator, |separator: &String, args, rows| {
            let lists = array(&args[0], rows)?;
            let join = |list: arrow::array::ArrayRef| {
                list.as_string::<i32>().iter().flatten().collect::<Vec<_>>().join(separator)
            };
            Ok(Arc::new(lists.as_list::<i32>().iter().map(|list| list.map(join)).collect::<StringArray>()))
        }),
    ))
}
