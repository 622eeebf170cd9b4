//! Plans the searches of range joins, and semi and anti joins by a range as probes that stop at their first match.

use tailrace_common::{Result, find_or_push};
use tailrace_expr::{Expr, Kind};

use super::RangeSearch;
use super::build::{Builder, Flow, Wants};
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

impl Builder {
    /// Plans a semi or anti join as a probe, if its right side ends and its condition has a range. Without this it is an
    /// operator that keeps both sides and tries every pair of a key.
    pub(super) fn range_semi_join(&mut self, plan: &Plan, join: &Join, wants: Wants) -> Result<Option<Vec<Flow>>> {
        let [left, right] = [&plan.inputs[0], &plan.inputs[1]];
        let width = left.columns.len();
        // The state that the first release stored for such a join is the operator's.
        let may_probe = !join.kind.pairs()
            && join.time_bound == TimeBound::Unbounded(None)
            && join.times.is_none()
            && !right.is_unbounded()
            && !self.settings.is_legacy();
        let Some(rest) = join.rest.as_ref().filter(|rest| may_probe && !calls_after_probe(rest, width, false)) else {
            return Ok(None);
        };
        let bounds = RangeBound::choose(&rest.clone().conjuncts(), width);
        if bounds.is_empty() {
            return Ok(None);
        }
        let marked = [right.named(0..right.columns.len()), vec![("matched".into(), Expr::literal(true))]].concat();
        let table = right.clone().project(marked);
        let keys = Vec::from_iter(join.keys[0].iter().cloned().zip(join.keys[1].iter().cloned()));
        let is_unmatched = table.column(right.columns.len()).renumber(|column| width + column).is_null();
        let stays = if join.kind == JoinKind::Anti { is_unmatched } else { is_unmatched.negated() };

        let mut flows = self.flows(left, wants)?;
        let lookup = self.lookup(&table, &keys, search(&bounds, true), &flows);
        for flow in &mut flows {
            self.probe(flow, lookup, &table.columns, &keys, &bounds, Some(rest))?;
            let stays = flow.bind(&stays);
            self.filter(flow, &stays);
            flow.columns.truncate(width);
        }
        Ok(Some(flows))
    }
}
