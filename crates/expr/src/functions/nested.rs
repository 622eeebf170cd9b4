//! Functions on ROW and ARRAY values.

use arrow::array::{Array, AsArray, make_array};
use arrow::buffer::NullBuffer;
use arrow::compute::interleave;
use arrow::datatypes::{DataType, Int32Type};
use tailrace_common::{Error, Result, types};

use super::{Bind, array, exactly, misuse};
use crate::expr::{Expr, Op};
use crate::{Purity, kernel};

pub(super) const FUNCTIONS: &[(&str, Bind)] = &[("get_field", |args, _| {
    let mut args = args.into_iter();
    let [row] = exactly(args.next().into_iter().collect(), "get_field(row, 'name')")?;
    args.try_fold(row, field)
})];

/// `row.name`, in any letter case unless that is ambiguous.
fn field(row: Expr, name: Expr) -> Result<Expr> {
    let wanted = name.as_text().ok_or_else(|| misuse("get_field(row, 'name')"))?;
    let DataType::Struct(fields) = &row.ty else {
        return Err(Error::query(format!("{} has no field \"{wanted}\"", types::name(&row.ty))).near(wanted));
    };
    let names = || fields.iter().map(|field| field.name());
    let index = names().position(|name| name == wanted);
    let index =
        index.or_else(|| names().position(|name| name.to_lowercase() == wanted.to_lowercase())).ok_or_else(|| {
            Error::query(format!("field \"{wanted}\" does not exist"))
                .coded("42703")
                .suggest(wanted, names())
                .near(wanted)
        })?;
    let ty = fields[index].data_type().clone();
    Ok(Expr::call(
        "get_field",
        Purity::Total,
        [row, name],
        ty,
        kernel!(index, |&index: &usize, args, rows| {
            let parents = array(&args[0], rows)?;
            let child = parents.as_struct().column(index);
            if parents.null_count() == 0 || *child.data_type() == DataType::Null {
                return Ok(child.clone());
            }
            let nulls = NullBuffer::union(parents.nulls(), child.nulls());
            Ok(make_array(child.to_data().into_builder().nulls(nulls).build()?))
        }),
    ))
}

/// `CASE` over values that compiled code cannot hold: it picks the branch, and a kernel copies.
pub(crate) fn case(conditions: Vec<Expr>, values: Vec<Expr>) -> Result<Expr> {
    let ty = values[0].ty.clone();
    let branch = Expr::case(conditions, (0..values.len() as i32).map(Expr::literal).collect())?;
    // The guards keep each value's errors to the rows that take it.
    let guarded = |(index, value): (i32, Expr)| match value.can_fail() {
        true => Ok(value.only_if(Expr::binary(Op::Equal, branch.clone(), Expr::literal(index))?)),
        false => Ok(value),
    };
    let mut args = (0..).zip(values).map(guarded).collect::<Result<Vec<_>>>()?;
    args.push(branch);
    Ok(Expr::call(
        "case",
        Purity::Total,
        args,
        ty,
        kernel!(|args, rows| {
            let mut arrays = args.iter().map(|arg| array(arg, rows)).collect::<Result<Vec<_>>>()?;
            let branches = arrays.pop().expect("the branch is the last argument");
            let branches = branches.as_primitive::<Int32Type>().iter().map(|branch| branch.unwrap_or(0) as usize);
            let arrays: Vec<&dyn Array> = arrays.iter().map(AsRef::as_ref).collect();
            Ok(interleave(&arrays, &branches.zip(0..).collect::<Vec<_>>())?)
        }),
    ))
}
