//! Conditions on `now()`. The time is a feed, so rows are inserted and retracted as it passes.

use arrow::datatypes::DataType;
use tailrace_common::{Error, Result};
use tailrace_expr::{self as expr, Expr, Kind};

use super::{ColumnSet, RowBuilder, reads};
use crate::view::{CLOCK, Op, Relation, columns};

/// Filters `rows` by `conjunct`, a part of `condition` that compares a value of the row with one computed from `now()`.
pub(super) fn by_clock(rows: Relation, needs: &ColumnSet, condition: &Expr, conjunct: Expr) -> Result<Relation> {
    let refusal = || {
        Error::unsupported("in a view, this use of now()")
            .hint("compare a value of the row with one made from now() alone: ts > now() - INTERVAL '1 hour'")
            .near("now")
    };
    let conjunct = tailrace_expr::functions::interval::compared_as_times(&conjunct).unwrap_or(conjunct);
    let conjunct = if conjunct.kind == Kind::Op(expr::Op::Coalesce) { conjunct.args[0].clone() } else { conjunct };
    let (Kind::Op(op), [a, b]) = (&conjunct.kind, &conjunct.args[..]) else { return Err(refusal()) };
    let (op, value, bound) = if a.reads_clock() { (op.mirrored(), b, a) } else { (*op, a, b) };
    if !op.compares() || value.reads_clock() || !bound.columns().is_empty() || rows.in_loop {
        return Err(refusal());
    }
    fn over_clock(expr: &Expr) -> Expr {
        match expr.calls(expr::NOW) {
            true => Expr::column(0, DataType::Int64).retype(expr.ty.clone()),
            false => Expr { args: expr.args.iter().map(over_clock).collect(), ..expr.clone() },
        }
    }
    fn rises(expr: &Expr) -> bool {
        use expr::Op::*;
        match (&expr.kind, &expr.args[..]) {
            (Kind::Op(Retype | Cast), [inner]) => rises(inner),
            (Kind::Op(Add | Subtract), [inner, step]) => step.as_literal().is_some() && rises(inner),
            _ => expr.calls(expr::NOW),
        }
    }
    let clock = Relation::new(Op::Feed(CLOCK), vec![], vec![DataType::Int64]).project(vec![over_clock(bound)]);
    let (used, mut row) = (needs | &reads([condition]), RowBuilder(vec![value.clone()]));
    let carried =
        |column: Expr| if used.contains(&column.columns()[0]) { row.column(&column) } else { Expr::null(&column.ty) };
    let outputs = columns(&rows.types).into_iter().map(carried).collect();
    let rows = rows.project(row.0);
    let types = rows.types.clone();
    Ok(Relation::new(Op::Bounded { op, rises: rises(bound) }, vec![rows, clock], types).project(outputs))
}
