//! Lowers `GROUP BY`, and calls with `OVER`.

use tailrace_common::Result;
use tailrace_expr::aggregate::Call;
use tailrace_expr::{Expr, Op};
use tailrace_plan::join::JoinKind;
use tailrace_plan::logical::{Aggregate, OverCall, Relation};
use tailrace_plan::node::Plan;

use super::subquery::{or_empty, same};
use super::{Layout, Lowering, with_names};

impl Layout<'_> {
    fn place_call(&self, call: &Call) -> Result<Call> {
        let mut call = call.clone();
        call.exprs_mut().try_for_each(|expr| self.place(expr).map(|placed| *expr = placed))?;
        Ok(call)
    }
}

impl Lowering<'_> {
    pub(super) fn aggregate(&mut self, relation: &Relation, aggregate: &Aggregate) -> Result<Plan> {
        let groups = self.groups(relation, aggregate)?;
        let Some(domain) = aggregate.keys.is_empty().then(|| self.domain()).flatten() else { return Ok(groups) };
        // An aggregate with no keys has a row for every outer row, also for one that has no input rows.
        let (outer, width) = (domain.columns.len(), aggregate.calls.len());
        let correlation = |at: usize| {
            same(
                domain.column(at),
                groups.column(width + at).renumber(|column| outer + column),
                self.settings.is_legacy(),
            )
        };
        let condition = Expr::connect(Op::And, (0..outer).map(correlation).collect::<Result<Vec<_>>>()?);
        let joined = domain.join(groups, JoinKind::Left, condition, &[], self.settings)?;
        let results = joined
            .named(outer..outer + width)
            .into_iter()
            .map(|(name, result)| Ok((name.clone(), or_empty(&name, result)?)));
        let outputs = [results.collect::<Result<_>>()?, joined.named(0..outer)].concat();
        Ok(joined.project(outputs))
    }

    /// Lowers an aggregate to the groups that have rows. Each result is named after its function.
    pub(super) fn groups(&mut self, relation: &Relation, aggregate: &Aggregate) -> Result<Plan> {
        let (rows, layout) = self.input_of(relation, &aggregate.input)?;
        let mut keys = with_names(layout.place_all(&aggregate.keys)?, &rows);
        let mut calls = aggregate.calls.iter().map(|call| layout.place_call(call)).collect::<Result<Vec<_>>>()?;
        // `HAVING` alone makes one group too, which an operator with no accumulator would not give.
        if keys.is_empty() && calls.is_empty() {
            calls.push(super::subquery::call("count", Expr::literal(1)));
        }
        let (width, outer) = (keys.len(), self.outer_width());
        keys.extend(self.outer_columns(aggregate.input.columns.len(), &rows));
        let groups = rows.aggregate(keys, calls, self.settings)?;
        let outputs =
            groups.named((0..width).chain((width + outer..).take(aggregate.calls.len())).chain(width..width + outer));
        Ok(groups.project(outputs))
    }

    /// Lowers calls with `OVER`, which must all have the same keys and order.
    pub(super) fn over(&mut self, relation: &Relation, input: &Relation, calls: &[OverCall]) -> Result<Plan> {
        let (rows, layout) = self.input_of(relation, input)?;
        let (outer, first) = (self.outer_columns(input.columns.len(), &rows), rows.columns.len());
        let keys =
            layout.place_all(&calls[0].keys)?.into_iter().chain(outer.iter().map(|(_, key)| key.clone())).collect();
        let placed = calls.iter().map(|over| Ok((layout.place_call(&over.call)?, over.frame.clone())));
        let rows =
            rows.over(keys, layout.sort_keys(&calls[0].order)?, &placed.collect::<Result<Vec<_>>>()?, self.settings)?;
        let outputs = rows.named((0..input.columns.len()).chain(first..first + calls.len()));
        Ok(rows.project([outputs, outer].concat()))
    }
}
