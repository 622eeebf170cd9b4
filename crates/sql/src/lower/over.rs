//! Calls with `OVER`, and their frames.

use datafusion_expr::{self as df, WindowFrameBound, WindowFrameUnits};
use tailrace_plan::node::Plan;
use tailrace_plan::over::Frame;
use tailrace_plan::{Error, Result, find_or_push};

use super::Lowering;
use super::expr::Scope;

impl Lowering<'_> {
    /// Calls with the same keys and order are computed together.
    pub(super) fn over(&mut self, window: &df::Window) -> Result<Plan> {
        let (plan, schema) = (self.lower(&window.input)?, window.input.schema());
        let (mut plan, subqueries) = self.with_subqueries(plan, schema, &window.window_expr)?;
        let (outer, scope) =
            (self.outer_columns(schema, &plan), Scope { subqueries: &subqueries, ..self.scope(schema, &plan) });
        let (mut groups, mut places) = (Vec::<(_, Vec<_>)>::new(), vec![]);
        for expr in &window.window_expr {
            let df::Expr::WindowFunction(call) = expr.clone().unalias_nested().data else {
                return Err(Error::internal("a window function is no call"));
            };
            let own = &call.params;
            let keys = scope.lower_all(&own.partition_by)?.into_iter().chain(outer.iter().map(|(_, key)| key.clone()));
            let spec = (keys.collect::<Vec<_>>(), scope.sort_keys(&own.order_by)?);
            let index = find_or_push(&mut groups, (spec, vec![]), |known, fresh| known.0 == fresh.0);
            places.push((index, groups[index].1.len()));
            let lowered =
                scope.call(call.fun.name(), &own.args, own.distinct, own.filter.as_deref(), own.null_treatment)?;
            groups[index].1.push((lowered, frame(&own.window_frame)?));
        }
        let (width, mut firsts) = (schema.fields().len(), vec![]);
        for ((keys, order), calls) in groups {
            firsts.push(plan.columns.len());
            plan = plan.over(keys, order, &calls, self.settings)?;
        }
        let outputs = plan.named((0..width).chain(places.iter().map(|(group, call)| firsts[*group] + call)));
        Ok(plan.project([outputs, outer].concat()))
    }
}

fn frame(frame: &df::WindowFrame) -> Result<Frame<(i64, String)>> {
    let bound = |bound: &WindowFrameBound| match bound {
        _ if bound.is_unbounded() => None,
        WindowFrameBound::CurrentRow => Some((0, String::new())),
        WindowFrameBound::Preceding(offset) => Some((-1, offset.to_string())),
        WindowFrameBound::Following(offset) => Some((1, offset.to_string())),
    };
    if frame.units == WindowFrameUnits::Groups {
        return Err(Error::unsupported("a GROUPS frame").hint("use RANGE over DENSE_RANK").near("groups"));
    }
    Ok(Frame {
        by_range: frame.units == WindowFrameUnits::Range,
        start: bound(&frame.start_bound),
        end: bound(&frame.end_bound),
    })
}
