//! `GROUP BY`, and the calls of aggregates.

use datafusion_expr as df;
use datafusion_expr::expr::NullTreatment;
use tailrace_plan::aggregate::Call;
use tailrace_plan::expr::{Expr, Op};
use tailrace_plan::join::JoinKind;
use tailrace_plan::node::Plan;
use tailrace_plan::window::BOUND_NAMES;
use tailrace_plan::{Error, Result};

use super::Lowering;
use super::expr::Scope;
use super::subquery::{or_empty, same};
use crate::{group_window, relation};

impl Lowering<'_> {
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
        if aggregate.group_expr.iter().any(|key| matches!(key, df::Expr::GroupingSet(_))) {
            return Err(Error::unsupported("ROLLUP, CUBE or GROUPING SETS"));
        }
        let (input, schema) = (self.lower(&aggregate.input)?, aggregate.input.schema());
        let (mut input, subqueries) =
            self.with_subqueries(input, schema, aggregate.group_expr.iter().chain(&aggregate.aggr_expr))?;
        let part = |key: &df::Expr| match key.clone().unalias() {
            df::Expr::ScalarFunction(call) => group_window::part(call.name())
                .map(|(function, bound)| ((function.to_owned(), call.args.clone()), bound)),
            _ => None,
        };
        // DataFusion gives a key that is written twice only one column.
        let distinct = df::utils::grouping_set_to_exprlist(&aggregate.group_expr).map_err(Error::internal)?;
        let parts: Vec<_> = distinct.iter().copied().map(part).collect();
        let plain: Vec<df::Expr> = distinct.into_iter().filter(|key| part(key).is_none()).cloned().collect();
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
}

impl Scope<'_> {
    pub(super) fn call(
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
