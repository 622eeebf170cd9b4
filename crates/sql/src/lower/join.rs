//! Joins, and what is made of them: `WHERE` across tables, `EXISTS`, `IN`, `EXCEPT` and `INTERSECT`.

use datafusion_common::{DFSchema, NullEquality};
use datafusion_expr::utils::split_conjunction;
use datafusion_expr::{self as df, JoinType, LogicalPlan};
use tailrace_plan::expr::{Expr, Op};
use tailrace_plan::functions;
use tailrace_plan::join::JoinKind;
use tailrace_plan::node::Plan;
use tailrace_plan::{Error, Result};

use super::expr::Scope;
use super::order::Tables;
use super::subquery::{call, free, free_in, has_subquery, same};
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

/// The call that starts the condition of an `ASOF` or a temporal join.
pub fn mark<'a>(terms: &[&'a df::Expr]) -> Option<&'a df::expr::ScalarFunction> {
    match terms.first() {
        Some(df::Expr::ScalarFunction(call)) if [ASOF, VERSION].contains(&call.name()) => Some(call),
        _ => None,
    }
}

impl Scope<'_> {
    pub(super) fn all(&self, terms: &[&df::Expr]) -> Result<Expr> {
        let terms = terms.iter().map(|term| self.lower(term)?.condition());
        Ok(Expr::connect(Op::And, terms.collect::<Result<Vec<_>>>()?))
    }
}

impl Lowering<'_> {
    pub(super) fn filter(&mut self, input: &LogicalPlan, terms: &[&df::Expr]) -> Result<Plan> {
        let (schema, mut terms, mut tables) = (input.schema(), terms.to_vec(), Tables::default());
        tables.add(input);
        // A term that could fail stays behind any subquery before it, which may be its guard.
        let is_equality = |term: &df::Expr| matches!(term, df::Expr::BinaryExpr(own) if own.left.try_as_col().and(own.right.try_as_col()).is_some());
        let first_subquery = terms.iter().position(|term| has_subquery(term)).unwrap_or(terms.len());
        let (early, late): (Vec<_>, Vec<_>) =
            terms.iter().enumerate().partition(|(at, term)| *at < first_subquery || is_equality(term));
        tables.terms.extend(early.into_iter().map(|(_, term)| *term));
        let mut plan = if self.outer.is_some() && free(input).is_empty() {
            let own: Vec<&df::Expr> = terms.extract_if(.., |term| free_in(term, &[schema]).is_empty()).collect();
            let rows = self.apart(|this| this.filter(input, &own))?;
            self.with_outer(rows, schema, &mut terms)?
        } else if self.reorders(&tables) {
            terms = late.into_iter().map(|(_, term)| *term).collect();
            self.reordered(input, &tables)?
        } else if let LogicalPlan::Join(join) = input {
            self.join(join, &terms)?
        } else {
            self.lower(input)?
        };
        for terms in terms.chunk_by(|a, b| !has_subquery(a) && !has_subquery(b)) {
            if let Some((subquery, value, negated)) = as_subquery(terms[0])
                && let Some(joined) = self.semi_join(&plan, schema, subquery, value, negated)?
            {
                plan = joined;
                continue;
            }
            plan = self.keep(plan, schema, terms)?;
        }
        Ok(plan)
    }

    /// The rows that meet some terms, without the columns that the terms' subqueries add.
    fn keep(&mut self, rows: Plan, schema: &DFSchema, terms: &[&df::Expr]) -> Result<Plan> {
        let outputs = rows.named(0..rows.columns.len());
        let (rows, subqueries) = self.with_subqueries(rows, schema, terms.iter().copied())?;
        let condition = Scope { subqueries: &subqueries, ..self.scope(schema, &rows) }.all(terms)?;
        Ok(rows.filter(condition)?.project(outputs))
    }

    /// Adds the outer columns to rows that lack them. If terms equate each with a value of the rows, those are taken out.
    pub(super) fn with_outer(&mut self, rows: Plan, schema: &DFSchema, terms: &mut Vec<&df::Expr>) -> Result<Plan> {
        let (width, Some(outer)) = (rows.columns.len(), &self.outer) else { return Ok(rows) };
        let both = [&rows.columns[..], &outer.domain.columns].concat();
        let scope = self.scope_of(schema, &both);
        let equated = |column: usize| {
            terms.iter().enumerate().find_map(|(at, term)| {
                let term = scope.lower(term).ok()?;
                let (a, b) = term.as_equality()?;
                let fits = |(own, value): &(&Expr, &Expr)| {
                    own.unwidened().as_column() == Some(column)
                        && value.columns().iter().all(|c| *c < width)
                        && (at == 0 || value.is_safe())
                };
                let (_, value) = [(a, b), (b, a)].into_iter().find(fits)?;
                let ty = &both[column].ty;
                let value =
                    if value.ty == *ty { value.clone() } else { value.unwidened().clone().try_cast(ty).ok()? };
                Some((at, (both[column].name.clone(), value)))
            })
        };
        let Some((used, values)): Option<(Vec<usize>, Vec<_>)> = (width..both.len()).map(equated).collect() else {
            let domain = self.domain().ok_or_else(|| Error::internal("a subquery has no domain"))?;
            return rows.join(domain, JoinKind::Inner, Expr::literal(true), &[], self.settings);
        };
        *terms = (0..).zip(terms.iter()).filter(|(at, _)| !used.contains(at)).map(|(_, term)| *term).collect();
        let present = Expr::connect(Op::And, values.iter().map(|(_, value)| value.clone().is_null().negated()));
        let outputs = [rows.named(0..width), values].concat();
        Ok(rows.filter(present)?.project(outputs))
    }

    /// `later` has the terms of the `WHERE` above, which may say how tables between commas join.
    fn join(&mut self, join: &df::Join, later: &[&df::Expr]) -> Result<Plan> {
        let (kind, swapped) = match join.join_type {
            _ if join.null_equality == NullEquality::NullEqualsNull => return self.set_operation(join),
            JoinType::Inner => (JoinKind::Inner, false),
            JoinType::Left => (JoinKind::Left, false),
            JoinType::Right => (JoinKind::Right, false),
            JoinType::Full => (JoinKind::Full, false),
            JoinType::LeftSemi | JoinType::RightSemi => (JoinKind::Semi, join.join_type == JoinType::RightSemi),
            JoinType::LeftAnti | JoinType::RightAnti => (JoinKind::Anti, join.join_type == JoinType::RightAnti),
            other => return Err(Error::unsupported(format!("a {other} join"))),
        };
        let (first, second) = if swapped { (&join.right, &join.left) } else { (&join.left, &join.right) };
        let later = if kind == JoinKind::Inner && self.outer.is_none() { later } else { &[] };
        let left = match &**first {
            LogicalPlan::Join(inner) if !later.is_empty() => self.join(inner, later)?,
            _ => self.lower(first)?,
        };
        let schema = first.schema().join(second.schema()).map_err(|error| crate::errors::translate(error, &[]))?;
        let equalities: Vec<df::Expr> = join.on.iter().map(|(a, b)| a.clone().eq(b.clone())).collect();
        let mut terms: Vec<&df::Expr> =
            equalities.iter().chain(join.filter.iter().flat_map(split_conjunction)).collect();
        // The left side's outer columns stand between the two sides until they are joined.
        let (own, outer, added) = (first.schema().fields().len(), self.outer_width(), second.schema().fields().len());
        let order: Vec<usize> = (0..own).chain(own + outer..own + outer + added).chain(own..own + outer).collect();
        let in_order = |plan: Plan| {
            let outputs = plan.named(order.iter().copied());
            plan.project(outputs)
        };
        if let Some(unnest) = as_unnest(second) {
            let joined =
                in_order(self.unnest(left, first.schema(), unnest, second.schema(), kind == JoinKind::Left)?);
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
        let references = self.references(second, first.schema())?;
        if kind.keeps(1) && references.iter().any(|(_, position)| *position < own) {
            return Err(
                Error::query("a LATERAL subquery cannot be the right side of a RIGHT or FULL join").near("lateral")
            );
        }
        let (right, mut conditions) = if kind.keeps(1) {
            let right = self.lower(second)?;
            let belongs =
                |at: usize| same(left.column(own + at), right.column(added + at).renumber(|c| own + outer + c));
            let conditions = (0..outer).map(belongs).collect::<Result<_>>()?;
            (right, conditions)
        } else {
            let (right, belongs) = self.inside(&left, &references, |this| this.lower(second))?;
            let conditions: Vec<Expr> = belongs.conditions(&left, &right)?;
            (right, conditions)
        };
        let both = [&left.columns[..], &right.columns].concat();
        let columns: Vec<_> = order.iter().map(|column| both[*column].clone()).collect();
        let scope = self.scope_of(&schema, &columns);
        let placed = |expr: Expr| expr.renumber(|column| order[column]);
        let mark = mark(&terms);
        terms.drain(..usize::from(mark.is_some()));
        let nested: Vec<&df::Expr> =
            terms.extract_if(.., |term| kind == JoinKind::Inner && has_subquery(term)).collect();
        conditions.push(placed(scope.all(&terms)?));
        let condition = Expr::connect(Op::And, conditions);
        let joined = match mark.map(|call| call.args.first()) {
            Some(Some(time)) => left.temporal_join(right, kind, placed(scope.lower(time)?), condition, self.settings),
            Some(None) => left.asof_join(right, kind, condition, self.settings),
            None => {
                let later: Vec<Expr> =
                    later.iter().filter_map(|term| scope.lower(term).ok()).flat_map(Expr::conjuncts).collect();
                left.join(right, kind, condition, &later, self.settings)
            }
        }?;
        if !kind.pairs() {
            return Ok(joined);
        }
        let mut outputs = joined.named(order);
        for (at, (_, value)) in outputs[own + added..].iter_mut().enumerate().filter(|_| kind.keeps(1)) {
            *value = Expr::coalesce(vec![value.clone(), joined.column(own + outer + added + at)])?;
        }
        self.keep(joined.project(outputs), &schema, &nested)
    }

    /// Counts each row on both sides, and gives it as often as that calls for.
    fn set_operation(&mut self, join: &df::Join) -> Result<Plan> {
        let mut sides = vec![];
        for (side, is_left) in [(&join.left, true), (&join.right, false)] {
            let rows = self.lower(side)?;
            let outputs = rows
                .named(0..rows.columns.len())
                .into_iter()
                .chain([("side".into(), Expr::literal(is_left))])
                .collect();
            sides.push(rows.project(outputs));
        }
        let both = Plan::union(sides)?;
        let (width, is_left) = (both.columns.len() - 1, both.column(both.columns.len() - 1));
        let (keys, calls) =
            (both.named(0..width), vec![call("count_if", is_left.clone()), call("count_if", is_left.negated())]);
        let counted = both.aggregate(keys, calls, self.settings)?;
        let (left, right, outputs) = (counted.column(width), counted.column(width + 1), counted.named(0..width));
        let copies = match join.join_type {
            JoinType::LeftAnti => Expr::binary(Op::Subtract, left, right)?,
            _ => Expr::case(vec![Expr::binary(Op::Less, left.clone(), right.clone())?], vec![left, right])?,
        };
        let kept = counted.filter(Expr::binary(Op::Greater, copies.clone(), Expr::literal(0))?)?;
        if matches!(*join.left, LogicalPlan::Distinct(_)) {
            return Ok(kept.project(outputs));
        }
        Ok(kept.unnest("copy", functions::call("range", vec![copies], self.context)?, false)?.project(outputs))
    }

    /// `[NOT] EXISTS (subquery)` or `value [NOT] IN (subquery)`, if the subquery names outer columns only in its `WHERE`.
    fn semi_join(
        &mut self,
        left: &Plan,
        schema: &DFSchema,
        subquery: &LogicalPlan,
        value: Option<&df::Expr>,
        negated: bool,
    ) -> Result<Option<Plan>> {
        let (results, rows) = match subquery {
            LogicalPlan::Projection(projection) if !projection.expr.iter().any(has_subquery) => {
                (projection.expr.clone(), &*projection.input)
            }
            _ => (subquery.schema().columns().into_iter().map(df::Expr::Column).collect(), subquery),
        };
        let (terms, rows) = match rows {
            LogicalPlan::Filter(filter) => (split_conjunction(&filter.predicate), &*filter.input),
            _ => (vec![], rows),
        };
        let (own, outer): (Vec<&df::Expr>, Vec<&df::Expr>) =
            terms.into_iter().partition(|term| free_in(term, &[rows.schema()]).is_empty());
        let values = match value {
            Some(df::Expr::ScalarFunction(row)) if row.name() == "struct" && results.len() > 1 => &row.args[..],
            value => value.map_or(&[][..], std::slice::from_ref),
        };
        if !free(rows).is_empty()
            || outer.iter().copied().chain(value).any(has_subquery)
            || (value.is_some() && results.len() != values.len())
        {
            return Ok(None);
        }
        let right = self.apart(|this| this.filter(rows, &own))?;
        let (columns, references) = ([&left.columns[..], &right.columns].concat(), self.references(subquery, schema)?);
        let both =
            Scope { first: left.columns.len(), outer: references, ..Scope::new(rows.schema(), &columns, self.context) };
        let mut terms = outer.into_iter().map(|term| both.lower(term)?.condition()).collect::<Result<Vec<_>>>()?;
        let kind = if negated { JoinKind::Anti } else { JoinKind::Semi };
        let join = |left: Plan, terms: &[Expr]| {
            left.join(right.clone(), kind, Expr::connect(Op::And, terms.to_vec()), &[], self.settings)
        };
        let mut pairs = vec![];
        for (value, found) in values.iter().zip(&results) {
            let (value, found) = (self.scope(schema, left).lower(value)?, both.lower(found)?);
            pairs.push((Expr::binary(Op::Equal, value.clone(), found.clone())?, [value.is_null(), found.is_null()]));
        }
        let equal: Vec<Expr> = pairs.iter().map(|(equal, _)| equal.clone()).collect();
        let mut plan = join(left.clone(), &[&equal[..], &terms].concat())?;
        // NOT IN is not true either where one of the two has a NULL, and no other value tells them apart.
        let may_be_equal = |(equal, [a, b]): &(Expr, [Expr; 2])| Expr::connect(Op::Or, [equal, a, b].map(Expr::clone));
        terms.extend(pairs.iter().filter(|_| pairs.len() > 1).map(may_be_equal));
        for side in (0..2).filter(|_| negated && value.is_some()) {
            let unknown = Expr::connect(Op::Or, pairs.iter().map(|(_, nulls)| nulls[side].clone()));
            plan = join(plan, &[&[unknown][..], &terms].concat())?;
        }
        Ok(Some(plan))
    }
}
