//! Functions and operators of arrays that DataFusion lacks or defines otherwise.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, DynComparator, ListArray, NullBufferBuilder, UInt32Array, make_comparator,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{SortOptions, interleave};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Float64Type, Int64Type};
use tailrace_common::{Error, Result, types};
use tailrace_kernels::gather::take;

use super::scalar::{Argument, BigInt, Bool, Text};
use super::{Bind, Context, array, conditional, datafusion, exactly, in_list, interval, legacy, misuse, order};
use crate::expr::{Expr, Op, ScalarValue};
use crate::kernel::ColumnarValue;
use crate::{Purity, kernel};

/// The function behind `array[index]`.
pub const ELEMENT: &str = "[]";
/// The function behind `array[first:last:stride]`.
pub const SLICE: &str = "[:]";

pub(super) const FUNCTIONS: &[(&str, Bind)] = &[
    ("make_array", |args, context| match args.is_empty() {
        true => datafusion::bind("make_array", args, context),
        false => datafusion::bind("make_array", Expr::unify(args, "the elements of an ARRAY")?, context),
    }),
    (ELEMENT, |args, _| element(args)),
    (SLICE, |args, context| match &args[..] {
        [.., stride] if stride.as_integer() == Some(1) => slice("slice", false, args[..3].to_vec()),
        _ => datafusion::bind("array_slice", args, context),
    }),
    ("array_slice", |args, context| match args.len() {
        ..4 => slice("array_slice", true, args),
        _ => datafusion::bind("array_slice", args, context),
    }),
    ("array_append", |args, context| datafusion::bind("array_append", with_elements(args, 0)?, context)),
    ("array_prepend", |args, context| datafusion::bind("array_prepend", with_elements(args, 1)?, context)),
    ("array_positions", |args, context| datafusion::bind("array_positions", with_elements(args, 0)?, context)),
    ("array_cat", |args, context| datafusion::bind("array_cat", Expr::unify(args, "the arrays")?, context)),
    ("array_concat", |args, context| {
        let args = Expr::unify(args, "the arrays")?;
        conditional::unless_null(&args, datafusion::bind("array_concat", args.clone(), context)?)
    }),
    // DataFusion takes the order of the longer array, and Flink that of the first.
    ("array_intersect", |args, context| {
        let [first, second] = exactly(Expr::unify(args, "the arrays")?, "array_intersect(array, array)")?;
        let only_first = datafusion::bind("array_except", vec![first.clone(), second], context)?;
        datafusion::bind("array_except", vec![first, only_first], context)
    }),
    ("array_position", |args, _| position(args)),
    ("array_contains", |args, _| {
        let [list, value] = exactly(args, "array_contains(array, value)")?;
        conditional::unless_null(std::slice::from_ref(&list), position(vec![list.clone(), value])?.is_null().negated())
    }),
    ("array_remove", |args, _| replace("array_remove", exactly::<2>(args, "array_remove(array, value)")?.into())),
    ("array_replace", |args, _| replace("array_replace", exactly::<3>(args, "array_replace(array, old, new)")?.into())),
    ("array_length", |args, context| match args.len() {
        2 => conditional::null_if(datafusion::bind("array_length", args, context)?, Expr::literal(0)),
        _ => datafusion::bind("array_length", args, context),
    }),
    ("array_ndims", |args, context| {
        datafusion::bind("cardinality", vec![datafusion::bind("array_dims", args, context)?], context)
    }),
    ("array_dims", |args, context| {
        let body = kernel!(|args, rows| {
            let show = |lengths: ArrayRef| {
                lengths
                    .as_primitive::<Int64Type>()
                    .iter()
                    .flatten()
                    .map(|length| format!("[1:{length}]"))
                    .collect::<String>()
            };
            Ok(Arc::new(Text::from_iter(array(&args[0], rows)?.as_list::<i32>().iter().map(|list| list.map(show)))))
        });
        let lengths = datafusion::bind("array_dims", args, context)?.cast(&types::array_of(Int64))?;
        Ok(Expr::call("bounds", Purity::Total, [lengths], Utf8, body))
    }),
    ("array_to_string", |args, context| join("array_to_string", args, context)),
    ("array_join", |args, context| {
        conditional::unless_null(&args[1.min(args.len())..], join("array_join", args.clone(), context)?)
    }),
];

fn element_type(list: &Expr) -> Option<DataType> {
    if let List(item) = &list.ty { Some(item.data_type().clone()) } else { None }
}

/// Converts the array at `index` and the other arguments, which are elements, so that all have one type of element.
fn with_elements(args: Vec<Expr>, index: usize) -> Result<Vec<Expr>> {
    let Some(list) = args.get(index) else { return Ok(args) };
    let element = match element_type(list) {
        Some(ty) => Expr::column(0, ty),
        None if list.ty == Null || list.as_text().is_some() => Expr::null(&Null),
        None => return Err(Error::query(format!("an ARRAY is needed here, not {}", types::name(&list.ty)))),
    };
    let mut elements = args.clone();
    elements[index] = element;
    let ty = match Expr::common_type(&elements, "an array's elements and a value")? {
        Null => Utf8,
        ty => ty,
    };
    let list_type = types::array_of(ty.clone());
    args.into_iter().enumerate().map(|(at, arg)| arg.cast(if at == index { &list_type } else { &ty })).collect()
}

/// Binds `left || right`, where one side is an array, and the other is an array or an element.
pub(super) fn concatenate(left: Expr, right: Expr, context: &Context) -> Result<Expr> {
    fn depth(ty: &DataType) -> usize {
        if let List(item) = ty { 1 + depth(item.data_type()) } else { 0 }
    }
    let is_untyped =
        |side: &Expr| side.ty == Null || side.as_text().is_some_and(|text| text.trim_start().starts_with('{'));
    let name = match depth(&left.ty).cmp(&depth(&right.ty)) {
        _ if is_untyped(&left) || is_untyped(&right) => "array_cat",
        Ordering::Equal => "array_cat",
        Ordering::Greater => "array_append",
        Ordering::Less => "array_prepend",
    };
    super::call(name, vec![left, right], context)
}

/// Binds `array_to_string` or `array_join`, which print elements as `concat` does.
fn join(name: &str, mut args: Vec<Expr>, context: &Context) -> Result<Expr> {
    fn of_text(ty: &DataType) -> DataType {
        if let List(item) = ty { types::array_of(of_text(item.data_type())) } else { Utf8 }
    }
    if let Some(list) = args.first_mut().filter(|list| matches!(list.ty, List(_))) {
        let body = kernel!(|args, rows| printed(&array(&args[0], rows)?));
        let ty = of_text(&list.ty);
        if ty != list.ty {
            *list = Expr::call("printed", Purity::Total, [list.clone()], ty, body);
        }
    }
    datafusion::bind(name, args, context)
}

fn printed(values: &ArrayRef) -> Result<ArrayRef> {
    if let Some(lists) = values.as_list_opt::<i32>() {
        let (item, offsets, elements, nulls) = lists.clone().into_parts();
        let elements = printed(&elements)?;
        let item = item.as_ref().clone().with_data_type(elements.data_type().clone());
        return Ok(Arc::new(ListArray::try_new(item.into(), offsets, elements, nulls)?));
    }
    let show = tailrace_common::text::show(values);
    let nulls = values.logical_nulls();
    let text = |row| {
        let mut text = vec![];
        show(row, &mut text);
        text.truncate(if *values.data_type() == Boolean { 1 } else { text.len() });
        String::from_utf8_lossy(&text).into_owned()
    };
    let is_valid = |row: &usize| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*row));
    Ok(Arc::new(Text::from_iter((0..values.len()).map(|row| Some(row).filter(is_valid).map(text)))))
}

/// Returns a function that compares an element of some arrays with a row's value as SQL does, except that NULL equals
/// NULL.
fn comparator(elements: &ArrayRef, values: &ArrayRef) -> Result<DynComparator> {
    let comparable = |values: &ArrayRef| -> Result<ArrayRef> {
        Ok(match values.data_type() {
            Float32 | Float64 => {
                let doubles = types::recast(values, &Float64)?;
                Arc::new(doubles.as_primitive::<Float64Type>().unary::<_, Int64Type>(order::float_ordinal))
            }
            Interval(_) => interval::lengths(values),
            _ => values.clone(),
        })
    };
    Ok(make_comparator(&comparable(elements)?, &comparable(values)?, SortOptions::default())?)
}

/// Returns the range of a row's elements among those of all rows, or `None` if the row is NULL.
fn elements_of(lists: &ListArray, row: usize) -> Option<Range<usize>> {
    lists.is_valid(row).then(|| lists.offsets()[row] as usize..lists.offsets()[row + 1] as usize)
}

/// Binds `list[index]`, which counts from 1, and is NULL outside the array.
fn element(args: Vec<Expr>) -> Result<Expr> {
    const USAGE: &str = "array[index], with a whole number as the index";
    let [list, index] = exactly(args, USAGE)?;
    let ty = match &list.ty {
        _ if !index.ty.is_integer() && index.ty != Null => return Err(misuse(USAGE)),
        List(element) => element.data_type().clone(),
        Null => return Ok(list),
        _ => return Err(misuse(USAGE)),
    };
    let body = kernel!(|args, rows| {
        let (lists, indices) = (array(&args[0], rows)?, Argument::<BigInt>::new(&args[1])?);
        let find =
            |row| elements_of(lists.as_list(), row)?.nth(usize::try_from(indices.get(row)?).ok()?.checked_sub(1)?);
        let positions = UInt32Array::from_iter((0..rows).map(|row| find(row).map(|position| position as u32)));
        Ok(take(lists.as_list::<i32>().values(), &positions)?)
    });
    Ok(Expr::call("array_element", Purity::Total, [list, index.cast(&Int64)?], ty, body))
}

/// Builds new arrays. For each row, `pick` lists the new elements, each as `(0, old element)` or `(1, row of extra)`,
/// or returns `None` to make the row NULL.
fn rebuild(
    lists: &ListArray,
    extra: &ArrayRef,
    pick: impl Fn(usize, Range<usize>, &mut Vec<(usize, usize)>) -> Option<()>,
) -> Result<ArrayRef> {
    let mut picks = vec![];
    let mut lengths = vec![];
    let mut nulls = NullBufferBuilder::new(lists.len());
    for row in 0..lists.len() {
        let before = picks.len();
        nulls.append(elements_of(lists, row).and_then(|elements| pick(row, elements, &mut picks)).is_some());
        lengths.push(picks.len() - before);
    }
    let item = lists.clone().into_parts().0;
    let elements = interleave(&[lists.values(), extra], &picks)?;
    Ok(Arc::new(ListArray::try_new(item, OffsetBuffer::from_lengths(lengths), elements, nulls.finish())?))
}

/// Binds a function that replaces each element that equals the second argument with the third, or removes it if there
/// is no third.
fn replace(name: &str, args: Vec<Expr>) -> Result<Expr> {
    let args = with_elements(args, 0)?;
    let body = kernel!(|args, rows| {
        let (lists, last) = (array(&args[0], rows)?, array(&args[args.len() - 1], rows)?);
        let compare = comparator(lists.as_list::<i32>().values(), &array(&args[1], rows)?)?;
        rebuild(lists.as_list(), &last, |row, elements, picks| {
            let new = (args.len() == 3).then_some((1, row));
            picks.extend(elements.filter_map(|at| if compare(at, row).is_eq() { new } else { Some((0, at)) }));
            Some(())
        })
    });
    let ty = args[0].ty.clone();
    Ok(Expr::call(name, Purity::Total, args, ty, body))
}

/// Binds a slice from one position to another, both counted from 1. In Flink's function, which is `from_end`, 0 means 1
/// and a negative position counts from the end.
fn slice(name: &str, from_end: bool, args: Vec<Expr>) -> Result<Expr> {
    let is_position = |arg: &Expr| arg.ty.is_integer() || arg.ty == Null;
    let Some((list, [_, ..])) =
        args.split_first().filter(|(list, rest)| element_type(list).is_some() && rest.iter().all(is_position))
    else {
        return Err(misuse("array_slice(array, first [, last])"));
    };
    let body = kernel!(from_end, |&from_end: &bool, args, rows| {
        let lists = array(&args[0], rows)?;
        let lists = lists.as_list::<i32>();
        let firsts = Argument::<BigInt>::new(&args[1])?;
        let lasts = Argument::<BigInt>::optional(args, 2, i64::MAX)?;
        rebuild(lists, lists.values(), |row, elements, picks| {
            let length = elements.len() as i64;
            let place = |position: i64| match position {
                0 if from_end => 1,
                ..0 if from_end => length + 1 + position,
                _ => position,
            };
            let positions = place(firsts.get(row)?).max(1)..=place(lasts.get(row)?).min(length);
            picks.extend(positions.map(|position| (0, elements.start + position as usize - 1)));
            Some(())
        })
    });
    let ty = list.ty.clone();
    Ok(Expr::call(name, Purity::Total, args, ty, body))
}

/// Binds `array_position`, which finds the first position of a value from some position on. It can find NULL too.
fn position(mut args: Vec<Expr>) -> Result<Expr> {
    let start = if args.len() == 3 { args.pop().map(|start| start.cast(&Int64)).transpose()? } else { None };
    let mut args = with_elements(exactly::<2>(args, "array_position(array, value [, start])")?.into(), 0)?;
    args.extend(start);
    let body = kernel!(|args, rows| {
        let lists = array(&args[0], rows)?;
        let starts = Argument::<BigInt>::optional(args, 2, 1i64)?;
        let compare = comparator(lists.as_list::<i32>().values(), &array(&args[1], rows)?)?;
        let find = |row| {
            let start = starts.get(row)?;
            (1..).zip(elements_of(lists.as_list(), row)?).find(|(nth, at)| *nth >= start && compare(*at, row).is_eq())
        };
        Ok(Arc::new(BigInt::from_iter((0..rows).map(|row| find(row).map(|(nth, _)| nth)))))
    });
    Ok(Expr::call("array_position", Purity::Total, args, Int64, body))
}

/// Binds `value op ANY (list)`, or `ALL`, which is the negation of `ANY` with the opposite comparison.
pub fn quantified(value: Expr, op: Op, list: Expr, is_all: bool, context: &Context) -> Result<Expr> {
    if context.is_legacy {
        return legacy::quantified(value, op, list, is_all, context);
    }
    let any = any(if is_all { op.opposite() } else { op }, with_elements(vec![value, list], 1)?)?;
    Ok(if is_all { any.negated() } else { any })
}

/// Binds `ANY`, which is true if the comparison holds for some element, and otherwise NULL if it is NULL for some.
fn any(op: Op, args: Vec<Expr>) -> Result<Expr> {
    if let (Op::Equal, Some(ScalarValue::List(lists))) = (op, args[1].as_literal())
        && let Some(elements) = lists.iter().next().flatten().filter(|elements| !elements.is_empty())
    {
        let constants = (0..elements.len()).map(|at| ScalarValue::try_from_array(&elements, at).map(Expr::literal));
        return in_list(args[0].clone(), constants.collect::<Result<_, _>>().map_err(Error::internal)?);
    }
    let body = kernel!(op, |op: &Op, args: &[ColumnarValue], rows| {
        let (values, lists) = (array(&args[0], rows)?, array(&args[1], rows)?);
        let lists = lists.as_list::<i32>();
        let elements = lists.values();
        let compare = comparator(elements, &values)?;
        let holds = match op {
            Op::Equal => Ordering::is_eq,
            Op::NotEqual => Ordering::is_ne,
            Op::Less => Ordering::is_lt,
            Op::LessOrEqual => Ordering::is_le,
            Op::Greater => Ordering::is_gt,
            _ => Ordering::is_ge,
        };
        let test = |row| {
            let mut range = elements_of(lists, row)?;
            let is_known = |at: &usize| elements.is_valid(*at) && values.is_valid(row);
            let is_found = range.clone().filter(is_known).any(|at| holds(compare(at, row).reverse()));
            (is_found || range.all(|at| is_known(&at))).then_some(is_found)
        };
        Ok(Arc::new(Bool::from_iter((0..rows).map(test))))
    });
    Ok(Expr::call(&format!("{} any", op.symbol().unwrap_or_default()), Purity::Total, args, Boolean, body))
}
