//! Lowers subqueries in expressions, and `LATERAL`, to joins.
//!
//! A correlated subquery is computed once, for all the values of the outer columns that it names: each of its plans has
//! those columns after its own. They come from the *domain*, which is the distinct values among the outer rows. If
//! `WHERE` equates each outer column with a value of the subquery, that value serves, and no domain is needed.

use std::collections::BTreeSet;

use arrow::datatypes::DataType;
use tailrace_common::{Error, Result, types};
use tailrace_expr::aggregate::Call;
use tailrace_expr::functions::array;
use tailrace_expr::functions::order::Packing;
use tailrace_expr::{Expr, Op, Purity, SortKey, kernel};
use tailrace_plan::join::JoinKind;
use tailrace_plan::logical::{ColumnId, Definitions, Operator, Relation, Subquery, Test};
use tailrace_plan::node::Plan;

use super::{Layout, Lowering, conform, guards};

/// The outer rows of the subquery that is being lowered.
pub struct Outer {
    /// The outer columns that the subquery names.
    pub columns: Vec<ColumnId>,
    /// The distinct values of those columns. A guarded subquery that names none has a constant here instead, so that
    /// the domain says whether any row reaches it.
    pub domain: Plan,
    /// What unpacks each of those columns that is a ROW or an ARRAY.
    pub packings: Vec<(ColumnId, Packing)>,
    /// Whether only some rows reach the subquery. What can fail in it must then be computed for the domain alone.
    pub is_guarded: bool,
    /// Whether the domain is read. Only then can the outer columns be NULL in the subquery's results.
    is_read: bool,
}

/// Says which of a subquery's results belong to which outer row.
pub struct Correlation {
    /// The positions of the outer columns in the outer rows.
    positions: Vec<usize>,
    /// How many columns of the domain stand at the end of each result.
    width: usize,
    is_read: bool,
    is_legacy: bool,
}

impl Correlation {
    /// Returns the conditions that join `rows` with their `results`.
    pub fn conditions(&self, rows: &Plan, results: &Plan) -> Result<Vec<Expr>> {
        let equal = |(column, position): (usize, &usize)| {
            let left = carried(rows.column(*position))?;
            let right = results.column(column).renumber(|column| rows.columns.len() + column);
            if self.is_read { same(left, right, self.is_legacy) } else { Expr::binary(Op::Equal, left, right) }
        };
        (results.columns.len() - self.width..).zip(&self.positions).map(equal).collect()
    }
}

/// Returns an outer column as a subquery's plans carry it. They group and join by it, so a ROW or an ARRAY is packed.
fn carried(column: Expr) -> Result<Expr> {
    Ok(if column.ty.is_nested() { Packing::new(&[], column)?.packed } else { column })
}

pub fn call(name: &str, arg: Expr) -> Call {
    Call { name: name.into(), args: vec![arg], ..Call::default() }
}

/// Returns an equality that can be the key of a join, and by which NULL matches NULL. Values that make one group of a
/// domain, such as 0.0 and -0.0, match too. In revision 0 they did not, and the key may be part of stored state.
pub fn same(left: Expr, right: Expr, is_legacy: bool) -> Result<Expr> {
    let packed = |value: Expr| match value.ty {
        DataType::Float32 | DataType::Float64 | DataType::Interval(_) if !is_legacy => {
            Ok(Packing::new(&[SortKey::ascending(value).comparable()?], Expr::literal(true))?.packed)
        }
        _ => Packing::new(&[], value).map(|packing| packing.packed),
    };
    Expr::binary(Op::Equal, packed(left)?, packed(right)?)
}

/// Replaces the NULL that an outer join gives for a missing group by what the aggregate `name` gives for no rows.
pub fn or_empty(name: &str, result: Expr) -> Result<Expr> {
    let counts = ["count", "count_if", "approx_count_distinct", "approx_distinct"].contains(&name);
    if counts { Expr::coalesce(vec![result, Expr::literal(0)]) } else { Ok(result) }
}

impl<'a> Lowering<'a> {
    /// Returns how many outer columns each plan has after its own.
    pub(super) fn outer_width(&self) -> usize {
        self.outer.as_ref().map_or(0, |outer| outer.domain.columns.len())
    }

    pub(super) fn domain(&mut self) -> Option<Plan> {
        let outer = self.outer.as_mut()?;
        outer.is_read = true;
        Some(outer.domain.clone())
    }

    /// Returns true if a relation is part of a subquery, and may be computed once without regard to the outer rows.
    pub(super) fn is_uncorrelated(&self, relation: &Relation) -> bool {
        let needs_domain = |outer: &Outer| outer.is_guarded && guards::can_fail(relation, self.definitions);
        relation.free.is_empty() && self.outer.as_ref().is_some_and(|outer| !needs_domain(outer))
    }

    /// Runs `lower` as if outside any subquery, for something that names no outer column.
    pub(super) fn apart<T>(&mut self, lower: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = self.outer.take();
        let lowered = lower(self);
        self.outer = outer;
        lowered
    }

    /// Lowers a subquery of `rows` that names the columns `free`. If it has a `guard`, only the rows that meet that
    /// need it.
    pub(super) fn inside(
        &mut self,
        rows: &Plan,
        layout: &Layout,
        free: &BTreeSet<ColumnId>,
        guard: Option<Expr>,
        lower: impl FnOnce(&mut Self) -> Result<Plan>,
    ) -> Result<(Plan, Correlation)> {
        let mut columns = Vec::from_iter(free.iter().copied());
        // The columns may become the keys of stored state, so their order must not change.
        let Definitions { columns: all, tables, .. } = self.definitions;
        columns.sort_by_cached_key(|id| (tables.get(id), all[*id].name.to_lowercase()));
        let position = |id: &ColumnId| {
            // An ARRAY of a query further out is unpacked from the one column that carries it.
            match layout.place(&self.definitions.column(*id))?.columns()[..] {
                [position] if !self.definitions.subqueries.contains_key(id) => Ok(position),
                _ => Err(Error::internal("an outer column is computed")),
            }
        };
        let positions = columns.iter().map(position).collect::<Result<Vec<_>>>()?;
        let values = rows.named(positions.iter().copied()).into_iter();
        let mut values = values.map(|(name, column)| Ok((name, carried(column)?))).collect::<Result<Vec<_>>>()?;
        let is_guarded = guard.is_some();
        if is_guarded && values.is_empty() {
            values.push(("reached".into(), Expr::literal(true)));
        }
        let width = values.len();
        let mut outer = None;
        if width > 0 {
            let reaching = guard.into_iter().try_fold(rows.clone(), Plan::filter)?;
            let domain = reaching.aggregate(values, vec![], self.settings)?;
            let nested = columns
                .iter()
                .map(|id| (*id, self.definitions.column(*id)))
                .filter(|(_, column)| column.ty.is_nested());
            let packings = nested.map(|(id, column)| Ok((id, Packing::new(&[], column)?))).collect::<Result<_>>()?;
            outer = Some(Outer { columns, packings, domain, is_guarded, is_read: false });
        }
        let around = std::mem::replace(&mut self.outer, outer);
        let lowered = lower(self);
        let is_read = std::mem::replace(&mut self.outer, around).is_some_and(|outer| outer.is_read);
        Ok((lowered?.within_limits()?, Correlation { positions, width, is_read, is_legacy: self.settings.is_legacy() }))
    }

    /// Adds columns for the subqueries in some expressions, and adds each subquery's value to the layout.
    pub(super) fn with_subqueries<'e>(
        &mut self,
        rows: Plan,
        layout: Layout<'a>,
        exprs: impl IntoIterator<Item = &'e Expr>,
    ) -> Result<(Plan, Layout<'a>)> {
        self.join_subqueries(rows, None, layout, &Vec::from_iter(exprs))
    }

    /// Does the same, and takes the subqueries' domains from `origin` if that is given. It must have the columns of
    /// `rows`, and all their rows.
    pub(super) fn join_subqueries(
        &mut self,
        mut rows: Plan,
        origin: Option<&Plan>,
        mut layout: Layout<'a>,
        exprs: &[&Expr],
    ) -> Result<(Plan, Layout<'a>)> {
        let definitions = self.definitions;
        let mut found = vec![];
        for expr in exprs {
            definitions.list_subqueries(expr, &mut found);
        }
        // Each domain is taken from the rows as they came. From the rows so far, the plan would double with each
        // subquery.
        let copy = (origin.is_none() && found.len() > 1 && !self.settings.is_legacy()).then(|| rows.clone());
        let first = origin.or(copy.as_ref());
        for id in found {
            if layout.values.contains_key(&id) {
                continue;
            }
            let Subquery { rows: subquery, test, .. } = &definitions.subqueries[&id];
            let as_aggregate = if let Test::Scalar = test { self.as_aggregate(subquery) } else { None };
            let mut guard = self.guard(id, as_aggregate.map_or(subquery, |(groups, _)| groups), exprs, &rows, &layout);
            // A guard may read the values of earlier subqueries, which the rows did not come with. Its domain then
            // doubles the plan, so past a size only the terms before those values guard the subquery.
            const MOST_COPIED_OPERATORS: usize = 64;
            let is_within = |term: &Expr, rows: &Plan| term.columns().into_iter().all(|at| at < rows.columns.len());
            if let Some(first) =
                first.filter(|first| rows.operator_count() > first.operator_count() + MOST_COPIED_OPERATORS)
            {
                let terms = guard.into_iter().flat_map(Expr::conjuncts).take_while(|term| is_within(term, first));
                guard = terms.reduce(|a, b| Expr::connect(Op::And, [a, b]));
            }
            let origin = first.filter(|first| guard.iter().all(|guard| is_within(guard, first))).unwrap_or(&rows);
            let (results, correlation) =
                self.inside(origin, &layout, &subquery.free, guard, |this| match as_aggregate {
                    Some((groups @ Relation { operator: Operator::Aggregate(aggregate), .. }, _)) => {
                        this.groups(groups, aggregate)
                    }
                    _ => this.lower(subquery),
                })?;
            let value = match (test, as_aggregate) {
                (Test::Scalar, Some((groups, value))) => {
                    self.of_aggregate(&mut rows, results, &correlation, (&groups.columns, &layout), value)?
                }
                (Test::Scalar, None) => self.scalar(&mut rows, results, &correlation)?,
                (Test::Exists, _) => self.mark(&mut rows, results, None, &correlation)?,
                (Test::Any(op, values), _) => match &values[..] {
                    [value] => self.compare_any(&mut rows, results, &correlation, *op, layout.place(value)?)?,
                    _ => {
                        let error = Error::unsupported("comparing several values with a subquery in this place");
                        return Err(error.hint("make (a, b) IN (SELECT ...) a term of WHERE on its own"));
                    }
                },
            };
            layout.values.insert(id, conform(value, &definitions.columns[id].ty)?);
            rows = rows.within_limits()?;
        }
        Ok((rows, layout))
    }

    /// Returns the condition under which `exprs` need a subquery for one of `rows`, if `computed`, the part of it that
    /// is computed ahead of them, could fail for the other rows.
    fn guard(&self, id: ColumnId, computed: &Relation, exprs: &[&Expr], rows: &Plan, layout: &Layout) -> Option<Expr> {
        // The domain of a stream updates, which would take the stream's watermark away.
        let has_domain = || !self.settings.is_legacy() && !rows.is_unbounded() && !guards::has_event_time(computed);
        let guard =
            (guards::can_fail(computed, self.definitions) && has_domain()).then(|| guards::guard_of(id, exprs))??;
        layout.place(&guard).ok().filter(|_| !rows.is_volatile())
    }

    /// Joins each of `rows` with at most one of `results`, and returns the columns of the results.
    fn beside(&self, rows: &mut Plan, results: Plan, kind: JoinKind, conditions: Vec<Expr>) -> Result<Vec<Expr>> {
        let width = rows.columns.len();
        *rows = rows.clone().join(results, kind, Expr::connect(Op::And, conditions), &[], self.settings)?;
        Ok((width..rows.columns.len()).map(|column| rows.column(column)).collect())
    }

    /// Aggregates a subquery's results for each outer row. The columns are the keys, the calls' results, and then the
    /// `outer` columns of the domain.
    fn summary(&self, results: Plan, outer: usize, keys: Vec<Expr>, calls: Vec<Call>) -> Result<Plan> {
        let (width, added) = (keys.len(), calls.len());
        let keys = keys.into_iter().map(|key| (String::from("key"), key));
        let keys = keys.chain(results.named(results.columns.len() - outer..results.columns.len())).collect();
        let grouped = results.aggregate(keys, calls, self.settings)?;
        let outputs = grouped.named((0..width).chain(width + outer..width + outer + added).chain(width..width + outer));
        Ok(grouped.project(outputs))
    }

    /// A mark join: returns a condition that is true if a row has a result. With a `value`, the result's first column
    /// must equal it.
    fn mark(&self, rows: &mut Plan, results: Plan, value: Option<Expr>, correlation: &Correlation) -> Result<Expr> {
        let mut keys = vec![Expr::literal(true)];
        if let Some(value) = &value {
            keys.push(
                results
                    .column(0)
                    .cast(&Expr::common_type(&[value.clone(), results.column(0)], "the operands of IN")?)?,
            );
        }
        let results = self.summary(results, correlation.width, keys, vec![])?;
        let mut conditions = correlation.conditions(rows, &results)?;
        if let Some(value) = value {
            conditions.push(Expr::binary(
                Op::Equal,
                value,
                results.column(1).renumber(|column| rows.columns.len() + column),
            )?);
        }
        Ok(self.beside(rows, results, JoinKind::Left, conditions)?.remove(0).is_null().negated())
    }

    /// Returns the value of `value op ANY (subquery)`.
    fn compare_any(
        &self,
        rows: &mut Plan,
        results: Plan,
        correlation: &Correlation,
        op: Op,
        value: Expr,
    ) -> Result<Expr> {
        let (outer, result) = (correlation.width, results.column(0));
        let mut calls = vec![call("count", Expr::literal(1)), call("count", result.clone())];
        calls.extend(["min", "max"].into_iter().filter(|_| op != Op::Equal).map(|name| call(name, result.clone())));
        let summary = self.summary(results.clone(), outer, vec![], calls)?;
        let conditions = correlation.conditions(rows, &summary)?;
        let summary = self.beside(rows, summary, JoinKind::Left, conditions)?;
        let found = match op {
            Op::Equal => self.mark(rows, results, Some(value.clone()), correlation)?,
            _ => {
                let with = |extreme: &Expr| Expr::binary(op, value.clone(), extreme.clone());
                Expr::connect(Op::Or, [with(&summary[2])?, with(&summary[3])?])
            }
        };
        let has_rows = Expr::binary(Op::Greater, summary[0].clone(), Expr::literal(0))?;
        let has_null =
            Expr::connect(Op::Or, [value.is_null(), Expr::binary(Op::Less, summary[1].clone(), summary[0].clone())?]);
        let answers = vec![Expr::literal(true), Expr::null(&DataType::Boolean), Expr::literal(false)];
        Expr::case(vec![found, Expr::connect(Op::And, [has_rows, has_null])], answers)
    }

    /// If a subquery computes something of an aggregate with no keys, returns that aggregate and that expression. The
    /// aggregate has one row, so the expression can wait until after the join.
    fn as_aggregate<'r>(&self, subquery: &'r Relation) -> Option<(&'r Relation, &'r Expr)> {
        let Operator::Project(groups, outputs) = &subquery.operator else { return None };
        let (Operator::Aggregate(aggregate), [(_, value)]) = (&groups.operator, &outputs[..]) else { return None };
        (aggregate.keys.is_empty() && !self.definitions.has_subquery(value) && groups.free == subquery.free)
            .then_some((groups, value))
    }

    /// Returns the value of such a subquery, given its groups, their identities and the layout of `rows`.
    fn of_aggregate(
        &self,
        rows: &mut Plan,
        groups: Plan,
        correlation: &Correlation,
        (ids, layout): (&[ColumnId], &Layout),
        value: &Expr,
    ) -> Result<Expr> {
        let kind = if correlation.width == 0 { JoinKind::Inner } else { JoinKind::Left };
        let (conditions, mut layout) = (correlation.conditions(rows, &groups)?, layout.clone());
        for (id, result) in ids.iter().zip(self.beside(rows, groups, kind, conditions)?) {
            layout.values.insert(*id, or_empty(&self.definitions.columns[*id].name, result)?);
        }
        layout.place(value)
    }

    fn scalar(&self, rows: &mut Plan, results: Plan, correlation: &Correlation) -> Result<Expr> {
        let result = results.column(0);
        let calls = vec![
            call(if types::is_scalar(&result.ty) { "min" } else { "any_value" }, result),
            call("count", Expr::literal(1)),
        ];
        let summary = self.summary(results, correlation.width, vec![], calls)?;
        let conditions = correlation.conditions(rows, &summary)?;
        let summary = self.beside(rows, summary, JoinKind::Left, conditions)?;
        let args = [summary[0].clone(), Expr::binary(Op::Greater, summary[1].clone(), Expr::literal(1))?];
        Ok(Expr::call(
            "only_row",
            Purity::Fallible,
            args,
            summary[0].ty.clone(),
            kernel!(|args, rows| {
                let [value, many] = [array(&args[0], rows)?, array(&args[1], rows)?];
                if arrow::array::as_boolean_array(&many).true_count() == 0 {
                    return Ok(value);
                }
                Err(Error::data("a subquery that stands for a value has more than one row")
                    .hint("aggregate it, or add LIMIT 1")
                    .coded("21000"))
            }),
        ))
    }
}
