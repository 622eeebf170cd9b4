//! Spares an interval join the rows that can match nothing.
//!
//! Such a join sends every row to its key's worker, and keeps it there in order of time. When one side is a small table,
//! as clicks are beside impressions, it is cheaper to read that side's keys first, and to drop the rows with other keys.

use tailrace_expr::Expr;
use tailrace_plan::join::{JoinKind, TimeBound};
use tailrace_plan::node::{Node, Plan};

use super::Optimizer;
use crate::estimate::Estimate;

/// The fewest rows that the larger side must have, in all and for each row of the smaller.
const LEAST_ROWS: f64 = 100_000.0;
const LEAST_ROWS_PER_ROW: f64 = 4.0;

impl Optimizer<'_> {
    pub(super) fn reduce_interval_joins(&self, plan: &mut Plan) {
        plan.inputs.iter_mut().for_each(|input| self.reduce_interval_joins(input));
        let Node::Join(join) = &mut plan.node else { return };
        let is_plain = |key: &Expr| key.is_safe() && !key.is_volatile() && !key.reads_clock();
        if !matches!(join.time_bound, TimeBound::Within(..))
            || !matches!(join.kind, JoinKind::Inner | JoinKind::Semi)
            || join.keys[0].is_empty()
            || !join.keys.iter().flatten().all(is_plain)
        {
            return;
        }
        let estimates = [0, 1].map(|side| Estimate::of(&plan.inputs[side]));
        let is_worth_reducing = |side: &usize| {
            let (many, few) = (&estimates[*side], &estimates[1 - side]);
            let key_bytes = join.keys[1 - side].iter().map(|key| few.value(key).bytes(&key.ty)).sum();
            many.rows >= LEAST_ROWS.max(LEAST_ROWS_PER_ROW * few.unfiltered_rows)
                && self.fits(few.unfiltered_rows, key_bytes)
                && self.can_be_read_twice(&plan.inputs[1 - side])
        };
        join.reduced_side = (0..2).find(is_worth_reducing);
    }

    /// Returns true if a second read of a plan is cheap, gives the same rows, and reports no bad row again. Text is left
    /// out, since it may be a log that grows.
    fn can_be_read_twice(&self, plan: &Plan) -> bool {
        let is_fixed = |expr: &Expr| !expr.is_volatile() && !expr.reads_clock();
        match &plan.node {
            Node::Scan(table, _) => {
                let source = &table.source;
                source.is_repeatable()
                    && !(source.is_unbounded() || source.is_pipe() || source.is_text())
                    && !table.policy.skip_errors.unwrap_or(self.settings.skip_errors)
                    && table.policy.rejects.is_none()
                    && source.statistics().is_some()
            }
            Node::Filter(condition) => is_fixed(condition) && self.can_be_read_twice(&plan.inputs[0]),
            Node::Project(exprs) => exprs.iter().all(is_fixed) && self.can_be_read_twice(&plan.inputs[0]),
            _ => false,
        }
    }
}
