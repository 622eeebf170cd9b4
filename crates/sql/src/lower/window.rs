//! Window functions, `GROUP BY` and `OVER`.

use std::collections::HashMap;

use datafusion_common::DFSchema;
use datafusion_expr::expr::NullTreatment;
use datafusion_expr::{self as df, WindowFrameBound, WindowFrameUnits};
use tailrace_plan::aggregate::Call;
use tailrace_plan::expr::{Expr, Op};
use tailrace_plan::join::JoinKind;
use tailrace_plan::node::Plan;
use tailrace_plan::over::Frame;
use tailrace_plan::window::{BOUND_NAMES, Windows};
use tailrace_plan::{Error, Result};

use super::expr::{Scope, anchor};
use super::subquery::{or_empty, same};
use super::{Lowering, event_time};
use crate::{group_window, relation};

impl Lowering<'_> {
    /// A window function, with its arguments by their parameters' names.
    pub(super) fn window(
        &self,
        input: Plan,
        schema: &DFSchema,
        function: &str,
        keys: &[df::Expr],
        args: &HashMap<&str, &df::Expr>,
    ) -> Result<Plan> {
        let scope = self.scope(schema, &input);
        let arg = |name: &str| args.get(name).map(|arg| scope.lower(arg)).transpose();
        let missing = || Error::query(format!("wrong arguments for {}", function.to_uppercase())).near(function);
        let keys = scope.lower_all(keys)?;
        let Some(time) = args.get("timecol") else {
            let rows = |name: &str| {
                let bad = || {
                    Error::query(format!("a count window's {name} must be a constant number of rows, under 2^60"))
                        .near(function)
                };
                arg(name)?
                    .map(|rows| rows.as_integer().filter(|n| rows.ty.is_integer() && *n < 1 << 60).ok_or_else(bad))
                    .transpose()
            };
            let size = rows("size")?.ok_or_else(missing)?;
            let windows =
                Windows::counts(size, rows("slide")?.unwrap_or(size)).map_err(|error| error.near(function))?;
            return input.count_windows(keys, windows, self.settings);
        };
        let anchored = |error| anchor(time).into_iter().fold(error, Error::anchored);
        let (name, time) = self.named(&[(*time).clone()], &scope)?.remove(0);
        let time = event_time(time.clone(), &name, || input.sampled(&time), self.notify)?;
        if let Some(gap) = arg("gap")? {
            return input.sessions(keys, time, &gap, self.settings).map_err(anchored);
        }
        let size = arg("size")?.ok_or_else(missing)?;
        let slide = arg("slide")?.or(arg("step")?).unwrap_or_else(|| size.clone());
        let mut windows =
            Windows::new(&time.ty, &slide, &size, arg("offset")?.as_ref(), function == "cumulate").map_err(anchored)?;
        if let Some(silence) = arg("fill")? {
            windows = windows.filled(&time.ty, &silence)?;
        }
        input.window(time, windows, self.settings)
    }

    pub(super) fn aggregate(&mut self, aggregate: &df::Aggregate) -> Result<Plan> {
        let groups = self.groups(aggregate)?;
        let Some(domain) = aggregate.group_expr.is_empty().then(|| self.domain()).flatten() else { return Ok(groups) };
        // With no keys of its own, it has a row for every outer row.
        let (outer, own) = (domain.columns.len(), aggregate.aggr_expr.len());
        let belongs = |at: usize| same(domain.column(at), groups.column(own + at).renumber(|column| outer + column));
        let condition = Expr::connect(Op::And, (0..outer).map(belongs).collect::<Result<Vec<_>>>()?);
        let joined = domain.join(groups, JoinKind::Left, condition, &[], self.settings)?;
        let results = joined
            .named(outer..outer + own)
            .into_iter()
            .map(|(name, result)| Ok((name.clone(), or_empty(&name, result)?)));
        let outputs = [results.collect::<Result<_>>()?, joined.named(0..outer)].concat();
        Ok(joined.project(outputs))
    }

    /// The groups that have rows, each result under its function's name.
    pub(super) fn groups(&mut self, aggregate: &df::Aggregate) -> Result<Plan> {
        // SQL makes such a call the outer query's, which then has one row.
        let is_outer = |call: &&df::Expr| call.contains_outer() && !call.any_column_refs();
        if let Some(call) = aggregate.aggr_expr.iter().find(is_outer) {
            let name = call.clone().unalias().to_string();
            return Err(Error::unsupported("an aggregate in a subquery that names only outer columns")
                .hint("write it outside the subquery")
                .near(name.split('(').next().unwrap_or_default()));
        }
        let (input, schema) = (self.lower(&aggregate.input)?, aggregate.input.schema());
        let (mut input, subqueries) =
            self.with_subqueries(input, schema, aggregate.group_expr.iter().chain(&aggregate.aggr_expr))?;
        let part = |key: &df::Expr| match key.clone().unalias() {
            df::Expr::ScalarFunction(call) => group_window::part(call.name())
                .map(|(function, bound)| ((function.to_owned(), call.args.clone()), bound)),
            _ => None,
        };
        let parts: Vec<_> = aggregate.group_expr.iter().map(part).collect();
        let plain: Vec<df::Expr> = aggregate.group_expr.iter().filter(|key| part(key).is_none()).cloned().collect();
        let (mut keys, width) = (
            self.named(&plain, &Scope { subqueries: &subqueries, ..self.scope(schema, &input) })?,
            input.columns.len(),
        );
        if let Some((window @ (function, args), _)) = parts.iter().flatten().next() {
            let parameters = relation::signature(function).map_or(&[][..], |(parameters, ..)| &parameters[1..]);
            if parts.iter().flatten().any(|(other, _)| other != window) || !(2..=parameters.len()).contains(&args.len())
            {
                let error = Error::query(format!("wrong arguments for {}", function.to_uppercase()));
                return Err(error
                    .hint("give the window and each of its bounds the same time and intervals")
                    .near(function));
            }
            input = self.window(input, schema, function, &plain, &parameters.iter().copied().zip(args).collect())?;
            for (position, (_, bound)) in parts.iter().enumerate().filter_map(|(at, part)| Some((at, part.as_ref()?))) {
                keys.insert(position, (BOUND_NAMES[*bound].into(), input.column(width + bound)));
            }
        }
        let scope = Scope { subqueries: &subqueries, ..self.scope(schema, &input) };
        let call = |expr: &df::Expr| {
            let df::Expr::AggregateFunction(call) = expr.clone().unalias() else {
                return Err(Error::internal("an aggregate is no call"));
            };
            let own = &call.params;
            let lowered =
                scope.call(call.func.name(), &own.args, own.distinct, own.filter.as_deref(), own.null_treatment)?;
            Ok(Call { order: scope.sort_keys(&own.order_by)?, ..lowered })
        };
        let calls = aggregate.aggr_expr.iter().map(call).collect::<Result<_>>()?;
        let (own, outer) = (keys.len(), self.outer_width());
        keys.extend(self.outer_columns(schema, &input));
        let groups = input.aggregate(keys, calls, self.settings)?;
        let outputs = groups.named((0..own).chain(own + outer..groups.columns.len()).chain(own..own + outer));
        Ok(groups.project(outputs))
    }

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
            let index = groups.iter().position(|(known, _)| *known == spec).unwrap_or(groups.len());
            groups.extend((index == groups.len()).then_some((spec, vec![])));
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

impl Scope<'_> {
    fn call(
        &self,
        name: &str,
        args: &[df::Expr],
        distinct: bool,
        filter: Option<&df::Expr>,
        nulls: Option<NullTreatment>,
    ) -> Result<Call> {
        let filter = filter.map(|filter| self.lower(filter)?.condition()).transpose()?;
        let skips_nulls = nulls.map(|nulls| nulls == NullTreatment::IgnoreNulls);
        let user = self.context.functions.aggregate(name).cloned();
        Ok(Call { name: name.into(), args: self.lower_all(args)?, distinct, filter, order: vec![], skips_nulls, user })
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
