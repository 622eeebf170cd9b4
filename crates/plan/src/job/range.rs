//! Plans the searches of range joins, and the left, semi and anti joins that a range turns into probes.

use arrow::datatypes::DataType;
use tailrace_common::{Result, find_or_push};
use tailrace_expr::{Expr, Kind};

use super::RangeSearch;
use super::build::{Builder, Flow, RowDemand};
use crate::operators::join::hash::calls_after_probe;
use crate::operators::join::{Join, JoinKind, RangeBound, TimeBound};
use crate::operators::node::Plan;

/// Returns the search of a build side by `bounds`, and the values that the build side's job must compute for it. Those
/// are the columns and calls in the bounds. The rest is computed as the table is built, where a failure is no error.
pub(super) fn search(bounds: &[RangeBound], stops_at_first_match: bool) -> (RangeSearch, Vec<Expr>) {
    fn over_inputs(value: &Expr, inputs: &mut Vec<Expr>) -> Expr {
        match value.kind {
            Kind::Column(_) | Kind::Call(_) => {
                Expr::column(find_or_push(inputs, value.clone(), PartialEq::eq), value.ty.clone())
            }
            _ => Expr { args: value.args.iter().map(|arg| over_inputs(arg, inputs)).collect(), ..value.clone() },
        }
    }
    let mut inputs = vec![];
    let bounds = bounds.iter().map(|bound| (bound.op, over_inputs(&bound.right, &mut inputs))).collect();
    (RangeSearch { bounds, stops_at_first_match }, inputs)
}

/// Replaces the calls in `condition` that read only the build side, which starts at column `width`, by further columns
/// of that side, since a probe can make no call. Those that can fail stay, unless they are computed already as
/// `range_inputs`.
fn hoist_calls(condition: &Expr, width: usize, range_inputs: &[Expr], columns: &mut Vec<Expr>) -> Expr {
    let reads = condition.columns();
    if matches!(condition.kind, Kind::Call(_)) && !reads.is_empty() && reads.iter().all(|column| *column >= width) {
        let call = condition.renumber(|column| column - width);
        if (call.is_safe() && !call.is_volatile() && !call.reads_clock()) || range_inputs.contains(&call) {
            return Expr::column(width + find_or_push(columns, call, PartialEq::eq), condition.ty.clone());
        }
    }
    let args = condition.args.iter().map(|arg| hoist_calls(arg, width, range_inputs, columns)).collect();
    Expr { kind: condition.kind.clone(), args, ty: condition.ty.clone() }
}

impl Builder {
    /// Plans a left, semi or anti join as a probe, if its right side ends and its condition has a range. Without this
    /// it is an operator that keeps both sides and tries every pair of a key.
    pub(super) fn join_by_range(&mut self, plan: &Plan, join: &Join, demand: RowDemand) -> Result<Option<Vec<Flow>>> {
        let [left, right] = [&plan.inputs[0], &plan.inputs[1]];
        let width = left.columns.len();
        // The state that the first release stored for such a join is the operator's.
        let may_probe = matches!(join.kind, JoinKind::Left | JoinKind::Semi | JoinKind::Anti)
            && join.time_bound == TimeBound::Unbounded(None)
            && join.times.is_none()
            && !right.is_unbounded()
            && !self.settings.is_legacy();
        let Some(condition) = join.rest.as_ref().filter(|_| may_probe) else { return Ok(None) };
        let bounds = RangeBound::choose(&condition.clone().conjuncts(), width);
        let range = search(&bounds, !join.kind.pairs());
        let mut columns = Vec::from_iter((0..right.columns.len()).map(|column| right.column(column)));
        let condition = hoist_calls(condition, width, &range.1, &mut columns);
        if bounds.is_empty() || calls_after_probe(&condition, width, false) {
            return Ok(None);
        }
        // A last column, which is always true, tells a match from the NULLs that stand for none.
        let is_unmatched = Expr::column(width + columns.len(), DataType::Boolean).is_null();
        let names = right.names();
        let named = columns.into_iter().map(|value| (value.show(&names), value));
        let table = right.clone().project(named.chain([("matched".into(), Expr::literal(true))]).collect());
        let keys = Vec::from_iter(join.keys[0].iter().cloned().zip(join.keys[1].iter().cloned()));

        let mut flows = self.flows(left, demand)?;
        let build_side = self.build_side(&table, &keys, range, &flows);
        for flow in &mut flows {
            // All the copies of a row must have the same value of a call such as `random()`.
            self.slots.random_sources(&flow.columns).into_iter().for_each(|slot| self.fill(flow, slot));
            self.probe(flow, build_side, &table.columns, &keys, &bounds, Some(&condition))?;
            let is_unmatched = flow.bind(&is_unmatched);
            match join.kind {
                JoinKind::Semi => self.filter(flow, &is_unmatched.negated()),
                JoinKind::Anti => self.filter(flow, &is_unmatched),
                _ => {}
            }
            flow.columns.truncate(plan.columns.len());
        }
        Ok(Some(flows))
    }
}
