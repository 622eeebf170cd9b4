//! Counts and sums of whole columns, with no key. A compiled loop adds one double after another, each
//! waiting for the last; a vector kernel adds many side by side.

use std::ops::Range;

use arrow::array::{Array, AsArray};
use arrow::datatypes::Float64Type;
use tailrace_expr::aggregate::{Accumulator, Fold};
use tailrace_expr::{Expr, Kind, Op};
use tailrace_kernels::Simd;

use crate::compiled::BoundLoop;
use crate::program::Program;

/// What an accumulator gains from a run of rows that has no NULL.
pub(super) enum Total {
    /// The number of rows.
    Rows,
    /// Nothing, because the accumulator counts NULLs.
    Nothing,
    /// The sum of the loop's input at this index.
    Sum(usize),
}

/// Returns a total for each of the program's accumulators, if counting and summing columns is all that it does.
pub(super) fn of(program: &Program) -> Option<Vec<Total>> {
    let input = |value: &Expr| program.inputs.binary_search(&value.as_column()?).ok();
    let total = |accumulator: &Accumulator| match (accumulator.fold, &accumulator.args[0].kind) {
        (Fold::Count, _) if accumulator.args[0] == Expr::literal(true) => Some(Total::Rows),
        (Fold::Count, Kind::Op(Op::IsNull)) => input(&accumulator.args[0].args[0]).map(|_| Total::Nothing),
        (Fold::SumFloat, _) => input(&accumulator.args[0]).map(Total::Sum),
        _ => None,
    };
    let is_plain = program.steps.is_empty() && program.values.is_empty();
    program.shape.accumulators.iter().map(|(accumulator, _)| total(accumulator).filter(|_| is_plain)).collect()
}

/// Adds `rows` to the accumulators of the one group. Returns false, and adds nothing, if a column has a NULL.
pub(super) fn add(
    totals: &[Total],
    bound: &BoundLoop,
    rows: Range<usize>,
    simd: Simd,
    accumulators: &mut [u64],
) -> bool {
    if bound.pinned.iter().any(|column| column.array.logical_null_count() > 0) {
        return false;
    }
    for (total, (_, word)) in totals.iter().zip(&bound.compiled.program.shape.accumulators) {
        match total {
            Total::Rows => accumulators[*word] += rows.len() as u64,
            Total::Nothing => {}
            Total::Sum(input) => {
                let values = &bound.pinned[*input].array.as_primitive::<Float64Type>().values()[rows.clone()];
                accumulators[*word] = (f64::from_bits(accumulators[*word]) + simd.sum(values)).to_bits();
            }
        }
    }
    true
}
