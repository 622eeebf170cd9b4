//! `CASE` over ROW and ARRAY values, which compiled code cannot hold.

use arrow::array::{Array, AsArray};
use arrow::compute::interleave;
use arrow::datatypes::Int32Type;
use tailrace_common::Result;

use super::{Expr, Op};
use crate::kernel::array;
use crate::{Purity, kernel};

/// Makes the `CASE`. Compiled code picks each row's branch, and a kernel copies that branch's value.
pub(super) fn build(conditions: Vec<Expr>, values: Vec<Expr>) -> Result<Expr> {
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
