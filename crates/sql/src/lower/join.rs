//! Joins, and the terms of `WHERE` that are joins: comparisons across tables, `EXISTS` and `IN`.

use datafusion_common::{DFSchema, NullEquality};
use datafusion_expr::utils::split_conjunction;
use datafusion_expr::{self as df, JoinType, LogicalPlan};
use tailrace_plan::expr::{Expr, Op};
use tailrace_plan::join::JoinKind;
use tailrace_plan::node::Plan;
use tailrace_plan::{Error, Result};

use super::expr::Scope;
use super::{Lowering, as_unnest};
use crate::tokens::{ASOF, VERSION};

/// The subquery of an `EXISTS` or an `IN`, the value that is looked for, and whether it is negated.
fn as_subquery(term: &df::Expr) -> Option<(&LogicalPlan, Option<&df::Expr>, bool)> {
    match term {
        df::Expr::Exists(exists) => Some((&exists.subquery.subquery, None, exists.negated)),
        df::Expr::InSubquery(within) => Some((&within.subquery.subquery, Some(&within.expr), within.negated)),
        df::Expr::Not(inner) => as_subquery(inner).map(|(plan, value, negated)| (plan, value, !negated)),
        _ => None,
    }
}

impl Scope<'_> {
    fn all(&self, terms: &[&df::Expr]) -> Result<Expr> {
        let terms = terms.iter().map(|term| self.lower(term)?.condition());
        Ok(Expr::connect(Op::And, terms.collect::<Result<Vec<_>>>()?))
    }
}

impl Lowering<'_> {
    pub(super) fn filter(&mut self, input: &LogicalPlan, terms: &[&df::Expr]) -> Result<Plan> {
        let mut plan = if let LogicalPlan::Join(join) = input { self.join(join, terms)? } else { self.lower(input)? };
        for terms in terms.chunk_by(|a, b| as_subquery(a).or(as_subquery(b)).is_none()) {
            plan = match as_subquery(terms[0]) {
                Some((subquery, value, negated)) => self.semi_join(plan, input.schema(), subquery, value, negated)?,
                None => {
                    let condition = self.scope(input.schema(), &plan).all(terms)?;
                    plan.filter(condition)?
                }
            };
        }
        Ok(plan)
    }

    /// `later` has the terms of the `WHERE` above, which may say how tables between commas join.
    pub(super) fn join(&mut self, join: &df::Join, later: &[&df::Expr]) -> Result<Plan> {
        let (kind, swapped) = match join.join_type {
            _ if join.null_equality == NullEquality::NullEqualsNull => {
                return Err(Error::unsupported("EXCEPT or INTERSECT"));
            }
            JoinType::Inner => (JoinKind::Inner, false),
            JoinType::Left => (JoinKind::Left, false),
            JoinType::Right => (JoinKind::Right, false),
            JoinType::Full => (JoinKind::Full, false),
            JoinType::LeftSemi | JoinType::RightSemi => (JoinKind::Semi, join.join_type == JoinType::RightSemi),
            JoinType::LeftAnti | JoinType::RightAnti => (JoinKind::Anti, join.join_type == JoinType::RightAnti),
            other => return Err(Error::unsupported(format!("a {other} join"))),
        };
        let (first, second) = if swapped { (&join.right, &join.left) } else { (&join.left, &join.right) };
        let later = if kind == JoinKind::Inner { later } else { &[] };
        let left = if let LogicalPlan::Join(inner) = &**first { self.join(inner, later)? } else { self.lower(first)? };
        let schema = first.schema().join(second.schema()).map_err(|error| crate::errors::translate(error, &[]))?;
        let equalities: Vec<df::Expr> = join.on.iter().map(|(a, b)| a.clone().eq(b.clone())).collect();
        let mut terms: Vec<&df::Expr> =
            equalities.iter().chain(join.filter.iter().flat_map(split_conjunction)).collect();
        if let Some(unnest) = as_unnest(second) {
            let joined = self.unnest(left, first.schema(), unnest, second.schema(), kind == JoinKind::Left)?;
            return match self.scope(&schema, &joined).all(&terms)? {
                condition
                    if kind == JoinKind::Inner || (kind == JoinKind::Left && condition == Expr::literal(true)) =>
                {
                    joined.filter(condition)
                }
                _ => Err(Error::unsupported("this outer join with UNNEST")
                    .hint("write LEFT JOIN UNNEST(...) ON TRUE")
                    .near("unnest")),
            };
        }
        let right = self.lower(second)?;
        let columns = [&left.columns[..], &right.columns].concat();
        let scope = Scope::new(&schema, &columns, self.context);
        let mark = match terms.first() {
            Some(df::Expr::ScalarFunction(call)) if [ASOF, VERSION].contains(&call.name()) => Some(call),
            _ => None,
        };
        terms.drain(..usize::from(mark.is_some()));
        let condition = scope.all(&terms)?;
        match mark.map(|call| call.args.first()) {
            Some(Some(time)) => left.temporal_join(right, kind, scope.lower(time)?, condition, self.settings),
            Some(None) => left.asof_join(right, kind, condition, self.settings),
            None => {
                let later: Vec<Expr> =
                    later.iter().filter_map(|term| scope.lower(term).ok()).flat_map(Expr::conjuncts).collect();
                left.join(right, kind, condition, &later, self.settings)
            }
        }
    }

    /// `[NOT] EXISTS (subquery)`, or `value [NOT] IN (subquery)`. The subquery may name the outer
    /// query's columns in its own `WHERE`.
    fn semi_join(
        &mut self,
        left: Plan,
        schema: &DFSchema,
        subquery: &LogicalPlan,
        value: Option<&df::Expr>,
        negated: bool,
    ) -> Result<Plan> {
        let (results, rows) = match subquery {
            LogicalPlan::Projection(projection) => (projection.expr.clone(), &*projection.input),
            _ => (subquery.schema().columns().into_iter().map(df::Expr::Column).collect(), subquery),
        };
        let (terms, rows) = match rows {
            LogicalPlan::Filter(filter) => (split_conjunction(&filter.predicate), &*filter.input),
            _ => (vec![], rows),
        };
        let (outer, own): (Vec<&df::Expr>, Vec<&df::Expr>) = terms.into_iter().partition(|term| term.contains_outer());
        if !rows.all_out_ref_exprs().is_empty() || (value.is_some() && results.len() != 1) {
            return Err(Error::unsupported("this subquery")
                .hint("select one column, and name the outer query only in its WHERE"));
        }
        let right = self.filter(rows, &own)?;
        let columns = [&left.columns[..], &right.columns].concat();
        let both = Scope { outer: Some(schema), ..Scope::new(rows.schema(), &columns, self.context) };
        let lower = |term: &df::Expr| both.lower(term);
        let mut terms = outer.into_iter().map(|term| lower(term)?.condition()).collect::<Result<Vec<_>>>()?;
        let kind = if negated { JoinKind::Anti } else { JoinKind::Semi };
        let join = |left: Plan, terms: &[Expr]| {
            left.join(right.clone(), kind, Expr::connect(Op::And, terms.to_vec()), &[], self.settings)
        };
        let Some(value) = value else { return join(left, &terms) };
        let (value, found) = (self.scope(schema, &left).lower(value)?, lower(&results[0])?);
        let unknown = [value.clone().is_null(), found.clone().is_null()];
        terms.insert(0, Expr::binary(Op::Equal, value, found)?);
        let mut plan = join(left, &terms)?;
        // NOT IN is not true either where one of the two is NULL.
        for null in unknown.into_iter().filter(|_| negated) {
            terms[0] = null;
            plan = join(plan, &terms)?;
        }

        Ok(plan)
    }
}
