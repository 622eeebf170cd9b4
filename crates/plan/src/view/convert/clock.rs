//! Comparisons with `now()`. The time is a feed, so rows are inserted and retracted as it passes.

use arrow::datatypes::DataType;
use tailrace_common::{Error, Result};
use tailrace_expr::{self as expr, Expr, Kind};

use super::{ColumnSet, RowBuilder, reads};
use crate::view::{CLOCK, Op, Relation, columns};

/// A comparison of a value of the row with a bound that is computed from `now()` alone.
struct Comparison {
    op: expr::Op,
    value: Expr,
    bound: Expr,
}

impl Comparison {
    fn of(condition: &Expr) -> Option<Comparison> {
        let condition = expr::functions::interval::compared_as_times(condition).unwrap_or_else(|| condition.clone());
        let condition = condition.at_finer_precision().unwrap_or(&condition);
        let (Kind::Op(op), [a, b]) = (&condition.kind, &condition.args[..]) else { return None };
        let (op, value, bound) = if a.reads_clock() { (op.mirrored(), b, a) } else { (*op, a, b) };
        let fits = op.compares() && !value.reads_clock() && bound.reads_clock() && bound.columns().is_empty();
        fits.then(|| Comparison { op, value: value.clone(), bound: bound.clone() })
    }

    /// Keeps the rows for which `value op bound` holds. The columns that are not `used` become NULL.
    fn filter(&self, op: expr::Op, rows: Relation, used: &ColumnSet) -> Relation {
        let clock = Relation::new(Op::Feed(CLOCK), vec![], vec![DataType::Int64]);
        let mut row = RowBuilder(vec![self.value.clone()]);
        let carried = |(at, column): (usize, Expr)| match used.contains(&at) {
            true => row.column(&column),
            false => Expr::null(&column.ty),
        };
        let outputs = columns(&rows.types).into_iter().enumerate().map(carried).collect();
        let rows = rows.project(row.0);
        let types = rows.types.clone();
        let inputs = vec![rows, clock.project(vec![over_clock(&self.bound)])];
        Relation::new(Op::Bounded { op, rises: rises(&self.bound) }, inputs, types).project(outputs)
    }

    /// Adds a column with the comparison's result.
    fn with_result(&self, rows: Relation, used: &ColumnSet) -> Relation {
        let with = |rows: Relation, result: Expr| {
            let outputs = columns(&rows.types).into_iter().chain([result]).collect();
            rows.project(outputs)
        };
        Relation::union(vec![
            with(self.filter(self.op, rows.clone(), used), Expr::literal(true)),
            with(self.filter(self.op.opposite(), rows.clone(), used), Expr::literal(false)),
            with(rows.filter(vec![self.value.clone().is_null()]), Expr::null(&DataType::Boolean)),
        ])
    }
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

/// Rows that gain a column for each comparison with the clock.
struct Timed {
    rows: Relation,
    used: ColumnSet,
}

impl Timed {
    /// Returns `expr` with a column in place of each comparison. It is evaluated only where all `guards` are true.
    fn without_clock(&mut self, expr: &Expr, guards: &[Expr]) -> Result<Expr> {
        if !expr.reads_clock() {
            return Ok(expr.clone());
        }
        if self.rows.in_loop || expr.calls(expr::NOW) {
            return Err(Error::unsupported("in a view, this use of now()")
                .hint("compare a value of the row with one made from now() alone: ts > now() - INTERVAL '1 hour'")
                .near("now"));
        }
        if let Some(mut comparison) = Comparison::of(expr) {
            if !comparison.value.is_safe() && !guards.is_empty() {
                comparison.value = comparison.value.only_if(Expr::connect(expr::Op::And, guards.to_vec()));
            }
            let column = self.rows.types.len();
            self.rows = comparison.with_result(self.rows.clone(), &self.used);
            self.used.insert(column);
            return Ok(Expr::column(column, DataType::Boolean));
        }
        let (mut guards, mut args) = (guards.to_vec(), vec![]);
        for (index, arg) in expr.args.iter().enumerate() {
            let arg = args.push_mut(self.without_clock(arg, &guards)?);
            expr.guard_after(index, arg, &mut guards);
        }
        Ok(Expr { args, ..expr.clone() })
    }
}

/// Keeps the rows that meet `condition`, and at least their columns in `needs`.
pub(super) fn filter(mut rows: Relation, needs: &ColumnSet, condition: &Expr) -> Result<Relation> {
    let (used, outputs) = (needs | &reads([condition]), columns(&rows.types));
    for conjunct in condition.clone().conjuncts() {
        rows = if let Some(comparison) = Comparison::of(&conjunct).filter(|_| !rows.in_loop) {
            comparison.filter(comparison.op, rows, &used)
        } else {
            let mut timed = Timed { rows, used: used.clone() };
            let conjunct = timed.without_clock(&conjunct, &[])?;
            Relation::select(vec![timed.rows], vec![conjunct], outputs.clone())
        };
    }
    Ok(rows)
}

/// Computes columns.
pub(super) fn project(rows: Relation, outputs: &[Expr]) -> Result<Relation> {
    let mut timed = Timed { rows, used: reads(outputs) };
    let outputs = outputs.iter().map(|output| timed.without_clock(output, &[])).collect::<Result<_>>()?;
    Ok(timed.rows.project(outputs))
}
