//! Lowers joins, and what is made of them: `WHERE` across tables, `EXISTS`, `IN`, `EXCEPT` and `INTERSECT`.

use tailrace_common::{Error, Result};
use tailrace_expr::{Expr, Kind, Op, functions};
use tailrace_plan::join::{JoinKind, into_key};
use tailrace_plan::logical::{ColumnId, Join, Operator, Pairing, Relation, SetOperation, Subquery, Test};
use tailrace_plan::node::{MAX_NODES, Plan};

use super::order::Tables;
use super::subquery::{call, same};
use super::{Layout, Lowering, guards};

/// Returns true if an expression only adds, subtracts and multiplies values that cannot fail.
fn fails_only_by_overflow(expr: &Expr) -> bool {
    let is_arithmetic = matches!(expr.kind, Kind::Op(Op::Add | Op::Subtract | Op::Multiply | Op::Negate));
    expr.is_safe() || ((is_arithmetic || expr.unwidened() != expr) && expr.args.iter().all(fails_only_by_overflow))
}

impl Layout<'_> {
    fn all(&self, terms: &[&Expr]) -> Result<Expr> {
        Ok(Expr::connect(Op::And, self.place_all(terms.iter().copied())?))
    }
}

impl<'a> Lowering<'a> {
    /// Returns true if a term names no columns other than these.
    fn is_within(&self, term: &Expr, columns: &[ColumnId]) -> bool {
        self.definitions.named_by([term]).iter().all(|id| columns.contains(id))
    }

    /// If a term is an `EXISTS` or an `IN`, returns its subquery, the values that are looked for, and whether it is
    /// negated.
    fn as_membership(&self, term: &Expr) -> Option<(&'a Relation, &'a [Expr], bool)> {
        if term.kind == Kind::Op(Op::Not) {
            return self.as_membership(&term.args[0]).map(|(rows, values, is_negated)| (rows, values, !is_negated));
        }
        match self.definitions.subqueries.get(&term.as_column()?)? {
            Subquery { rows, test: Test::Exists, .. } => Some((rows, &[], false)),
            Subquery { rows, test: Test::Any(Op::Equal, values), may_join: true } => Some((rows, values, false)),
            _ => None,
        }
    }

    pub(super) fn filter(&mut self, input: &Relation, mut terms: Vec<&Expr>) -> Result<Plan> {
        let (definitions, mut tables) = (self.definitions, Tables::default());
        tables.add(input, definitions);
        // A term that could fail stays behind any subquery before it, which may be its guard.
        let is_column = |side: &Expr| side.unwidened().as_column().is_some() && !definitions.has_subquery(side);
        let is_equality =
            |term: &Expr| matches!(term.kind, Kind::Op(op) if op.compares()) && term.args.iter().all(is_column);
        let first_subquery = terms.iter().position(|term| definitions.has_subquery(term)).unwrap_or(terms.len());
        let (early, late): (Vec<_>, Vec<_>) =
            terms.iter().enumerate().partition(|(at, term)| *at < first_subquery || is_equality(term));
        tables.terms.extend(early.into_iter().map(|(_, term)| *term));
        let mut plan = if self.is_uncorrelated(input) {
            let is_guarded = self.outer.as_ref().is_some_and(|outer| outer.is_guarded);
            let may_run_apart = |term: &Expr| !is_guarded || guards::is_safe(term, definitions);
            let local =
                terms.extract_if(.., |term| self.is_within(term, &input.columns) && may_run_apart(term)).collect();
            let rows = self.apart(|this| this.filter(input, local))?;
            self.with_outer(rows, &input.columns, &mut terms)?
        } else if self.reorders(&tables) {
            terms = late.into_iter().map(|(_, term)| *term).collect();
            self.reordered(input, &tables)?
        } else if let Operator::Join(join) = &input.operator {
            self.join(join, &terms)?
        } else {
            self.lower(input)?
        };
        // A subquery's domain is a copy of the rows that have met the terms before it, which may be its guards. That
        // doubles the plan, so past a size the later subqueries all take their domains from the same rows. The more of
        // them there are, the smaller that size, since each still has a copy.
        const MOST_COPIED_OPERATORS: usize = 256;
        let subqueries = terms.iter().filter(|term| definitions.has_subquery(term)).count();
        let most_copied = MOST_COPIED_OPERATORS.min(MAX_NODES / 4 / subqueries.max(1));
        let mut origin = None;
        for terms in terms.chunk_by(|a, b| !definitions.has_subquery(a) && !definitions.has_subquery(b)) {
            if let Some((subquery, values, is_negated)) = self.as_membership(terms[0])
                && let Some(joined) = self.semi_join(&plan, &input.columns, subquery, values, is_negated)?
            {
                plan = joined;
                continue;
            }
            if origin.is_none() && !self.settings.is_legacy() && plan.operator_count() > most_copied {
                origin = Some(plan.clone());
            }
            let outputs = plan.named(0..plan.columns.len());
            let (rows, layout) = self.join_subqueries(plan, origin.as_ref(), self.layout(&input.columns), terms)?;
            plan = rows.filter(layout.all(terms)?)?.project(outputs);
        }
        Ok(plan)
    }

    /// Returns the rows that meet some terms, without the columns that the terms' subqueries add.
    fn keep(&mut self, rows: Plan, layout: Layout<'a>, terms: &[&Expr]) -> Result<Plan> {
        let outputs = rows.named(0..rows.columns.len());
        let (rows, layout) = self.with_subqueries(rows, layout, terms.iter().copied())?;
        Ok(rows.filter(layout.all(terms)?)?.project(outputs))
    }

    /// Adds the outer columns to rows that lack them, by a join with the domain. If `terms` equate each outer column
    /// with a value of the rows, that value serves instead, and those terms are taken out.
    pub(super) fn with_outer(&mut self, rows: Plan, columns: &[ColumnId], terms: &mut Vec<&Expr>) -> Result<Plan> {
        let (width, Some(outer)) = (rows.columns.len(), &self.outer) else { return Ok(rows) };
        let (both, layout) = ([&rows.columns[..], &outer.domain.columns].concat(), self.layout(columns));
        let equated = |column: usize| {
            terms.iter().enumerate().filter(|_| !outer.is_guarded).find_map(|(at, term)| {
                let term = layout.place(term).ok()?;
                let (a, b) = term.as_equality()?;
                let fits = |(side, value): &(&Expr, &Expr)| {
                    side.unwidened().as_column() == Some(column)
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
            // Without its keys this join would pair every row with every row. No one guards a sum against overflow.
            let is_key = |term: &Expr| into_key(term, width).is_some() && term.args.iter().all(fails_only_by_overflow);
            let keys = terms.iter().filter_map(|term| layout.place(term).ok());
            let keys = keys.filter(|term| is_key(term) && !term.is_safe() && !self.settings.is_legacy());
            return rows.join(domain, JoinKind::Inner, Expr::connect(Op::And, keys), &[], self.settings);
        };
        *terms = (0..).zip(terms.iter()).filter(|(at, _)| !used.contains(at)).map(|(_, term)| *term).collect();
        let present = Expr::connect(Op::And, values.iter().map(|(_, value)| value.clone().is_null().negated()));
        let outputs = [rows.named(0..width), values].concat();
        Ok(rows.filter(present)?.project(outputs))
    }

    /// Lowers one join. `later` has the terms of the `WHERE` above it, which may say how tables between commas join.
    fn join(&mut self, join: &Join, later: &[&Expr]) -> Result<Plan> {
        let Join { left: first, right: second, kind, pairing, conditions: terms } = join;
        let (kind, definitions, mut terms) = (*kind, self.definitions, Vec::from_iter(terms));
        let later = if kind == JoinKind::Inner && self.outer.is_none() { later } else { &[] };
        let left = match &first.operator {
            Operator::Join(inner) if !later.is_empty() => self.join(inner, later)?,
            _ => self.lower(first)?,
        };
        let columns = [&first.columns[..], &second.columns].concat();
        let (left_width, outer, added) = (first.columns.len(), self.outer_width(), second.columns.len());
        if let Operator::Unnest { .. } = second.operator {
            if kind != JoinKind::Inner
                && !(kind == JoinKind::Left && terms.iter().all(|term| **term == Expr::literal(true)))
            {
                return Err(Error::unsupported("this outer join with UNNEST")
                    .hint("write LEFT JOIN UNNEST(...) ON TRUE")
                    .near("unnest"));
            }
            let joined = self.unnest(left, &first.columns, second, kind == JoinKind::Left)?;
            let outputs = joined.named(
                (0..left_width)
                    .chain(left_width + outer..left_width + outer + added)
                    .chain(left_width..left_width + outer),
            );
            return self.keep(joined.project(outputs), self.layout(&columns), &terms);
        }
        // An inner join's subqueries filter its result. Any other join needs them first, beside the side that they
        // name.
        let nested =
            Vec::from_iter(terms.extract_if(.., |term| kind == JoinKind::Inner && definitions.has_subquery(term)));
        let subqueries =
            terms.iter().flat_map(|term| term.columns()).filter(|id| definitions.subqueries.contains_key(id));
        let names = |subquery: &Expr, side: &Relation| {
            definitions.named_by([subquery]).iter().any(|id| side.columns.contains(id))
        };
        let (on_right, on_left): (Vec<_>, Vec<_>) =
            subqueries.map(|id| definitions.column(id)).partition(|subquery| names(subquery, second));
        let (left, mut layout) = self.with_subqueries(left, self.layout(&first.columns), &on_left)?;
        let width = left.columns.len();
        let (right, mut conditions) = if kind.keeps(1) {
            if on_right.iter().any(|subquery| names(subquery, first)) {
                return Err(Error::unsupported(
                    "a subquery that names both sides of a RIGHT or FULL join, in its condition,",
                ));
            }
            let right = self.lower(second)?;
            let (right, theirs) = self.with_subqueries(right, self.layout(&second.columns), &on_right)?;
            let values = on_right
                .iter()
                .filter_map(Expr::as_column)
                .map(|id| (id, theirs.values[&id].renumber(|column| width + column)));
            layout.values.extend(values);
            let correlation = |at: usize| {
                same(
                    left.column(left_width + at),
                    right.column(added + at).renumber(|column| width + column),
                    self.settings.is_legacy(),
                )
            };
            let conditions = (0..outer).map(correlation).collect::<Result<_>>()?;
            (right, conditions)
        } else {
            // Terms with subqueries of the right side filter that side, which may then name the left as if it were
            // LATERAL.
            let inner = Vec::from_iter(
                terms.extract_if(.., |term| on_right.iter().any(|subquery| term.any(&mut |part| part == subquery))),
            );
            let mut free = definitions.named_by(inner.iter().copied());
            free.retain(|id| !second.columns.contains(id));
            free.extend(&second.free);
            let lower =
                |this: &mut Self| if inner.is_empty() { this.lower(second) } else { this.filter(second, inner) };
            let (right, correlation) = self.inside(&left, &layout, &free, None, lower)?;
            let conditions: Vec<Expr> = correlation.conditions(&left, &right)?;
            (right, conditions)
        };
        let layout = layout.with(second.columns.iter().copied(), width);
        conditions.push(layout.all(&terms)?);
        let condition = Expr::connect(Op::And, conditions);
        let joined = match pairing {
            Pairing::Version(time) => left.temporal_join(right, kind, layout.place(time)?, condition, self.settings),
            Pairing::Nearest => left.asof_join(right, kind, condition, self.settings),
            Pairing::All => {
                let later = Vec::from_iter(later.iter().filter_map(|term| layout.place(term).ok()));
                left.join(right, kind, condition, &later, self.settings)
            }
        }?;
        // The left side's outer columns stand between the two sides until they are joined.
        let mut outputs = joined.named(
            (0..left_width)
                .chain((width..width + added).filter(|_| kind.pairs()))
                .chain(left_width..left_width + outer),
        );
        if !kind.pairs() {
            return Ok(joined.project(outputs));
        }
        for (at, (_, value)) in outputs[left_width + added..].iter_mut().enumerate().filter(|_| kind.keeps(1)) {
            *value = Expr::coalesce(vec![value.clone(), joined.column(width + added + at)])?;
        }
        self.keep(joined.project(outputs), self.layout(&columns), &nested)
    }

    /// Lowers `EXCEPT` or `INTERSECT`: each row is counted on both sides, and given as often as the two counts call
    /// for.
    pub(super) fn set_operation(&mut self, operation: &SetOperation) -> Result<Plan> {
        let mut sides = vec![];
        for (side, is_left) in [(&operation.left, true), (&operation.right, false)] {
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
        let copies = match operation.is_except {
            true if operation.keeps_duplicates => Expr::binary(Op::Subtract, left, right)?,
            // The left's rows may have become equal when they were converted to the right's types.
            true => Expr::binary(Op::Subtract, Expr::literal(1), right)?,
            false => Expr::case(vec![Expr::binary(Op::Less, left.clone(), right.clone())?], vec![left, right])?,
        };
        let kept = counted.filter(Expr::binary(Op::Greater, copies.clone(), Expr::literal(0))?)?;
        if !operation.keeps_duplicates {
            return Ok(kept.project(outputs));
        }
        Ok(kept.unnest("copy", functions::call("range", vec![copies], self.context)?, false)?.project(outputs))
    }

    /// Lowers `[NOT] EXISTS (subquery)` or `values [NOT] IN (subquery)` to semi or anti joins. Returns `None` if the
    /// subquery is better computed as a value, since it names outer columns elsewhere than in its `WHERE` and its
    /// results.
    fn semi_join(
        &mut self,
        left: &Plan,
        columns: &[ColumnId],
        subquery: &Relation,
        values: &[Expr],
        is_negated: bool,
    ) -> Result<Option<Plan>> {
        let definitions = self.definitions;
        let (outputs, rows): (Vec<Expr>, _) = match &subquery.operator {
            Operator::Project(input, outputs) if !outputs.iter().any(|(_, value)| definitions.has_subquery(value)) => {
                (outputs.iter().map(|(_, value)| value.clone()).collect(), &**input)
            }
            _ => (subquery.columns.iter().map(|id| definitions.column(*id)).collect(), subquery),
        };
        let (terms, rows) = match &rows.operator {
            Operator::Filter(input, terms) => (&terms[..], &**input),
            _ => (&[][..], rows),
        };
        let (local, outer): (Vec<&Expr>, Vec<&Expr>) =
            terms.iter().partition(|term| self.is_within(term, &rows.columns));
        if values.iter().any(|value| definitions.has_subquery(value)) {
            return Ok(None);
        }
        let width = left.columns.len();
        let (right, both, mut terms, results);
        if rows.free.is_empty() && !outer.iter().any(|term| definitions.has_subquery(term)) {
            right = self.apart(|this| this.filter(rows, local))?;
            both = self.layout(columns).with(rows.columns.iter().copied(), width);
            (terms, results) = (both.place_all(outer)?, outputs);
        } else if values.len() > 1 {
            let correlation;
            (right, correlation) =
                self.inside(left, &self.layout(columns), &subquery.free, None, |this| this.lower(subquery))?;
            both = self.layout(columns).with(subquery.columns.iter().copied(), width);
            terms = correlation.conditions(left, &right)?;
            results = subquery.columns.iter().map(|id| definitions.column(*id)).collect();
        } else {
            return Ok(None);
        }
        let kind = if is_negated { JoinKind::Anti } else { JoinKind::Semi };
        let join = |left: Plan, terms: &[Expr]| {
            left.join(right.clone(), kind, Expr::connect(Op::And, terms.to_vec()), &[], self.settings)
        };
        let mut pairs = vec![];
        for (value, found) in values.iter().zip(&results) {
            let (value, found) = (both.place(value)?, both.place(found)?);
            pairs.push((Expr::binary(Op::Equal, value.clone(), found.clone())?, [value.is_null(), found.is_null()]));
        }
        let equal: Vec<Expr> = pairs.iter().map(|(equal, _)| equal.clone()).collect();
        let mut plan = join(left.clone(), &[&equal[..], &terms].concat())?;
        // `NOT IN` is not true either if one of two rows has a NULL, and no other value tells them apart.
        let may_be_equal = |(equal, [a, b]): &(Expr, [Expr; 2])| Expr::connect(Op::Or, [equal, a, b].map(Expr::clone));
        terms.extend(pairs.iter().filter(|_| pairs.len() > 1).map(may_be_equal));
        for side in (0..2).filter(|_| is_negated && !values.is_empty()) {
            let unknown = Expr::connect(Op::Or, pairs.iter().map(|(_, nulls)| nulls[side].clone()));
            plan = join(plan, &[&[unknown][..], &terms].concat())?;
        }
        Ok(Some(plan))
    }
}
