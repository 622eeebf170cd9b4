//! Subqueries in expressions, and `LATERAL`, as joins.
//!
//! A subquery that names outer columns is computed once, for all their values: each of its plans
//! has those columns after its own. They start as the outer rows' different values, the *domain*;
//! or, where `WHERE` equates each with a value of the subquery, as that value, which needs no domain.

use arrow::datatypes::DataType;
use datafusion_common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion_common::{Column, DFSchema};
use datafusion_expr::expr::SetQuantifier;
use datafusion_expr::{self as df, LogicalPlan, Operator};
use tailrace_plan::aggregate::Call;
use tailrace_plan::expr::{Expr, Op, Purity};
use tailrace_plan::functions::array;
use tailrace_plan::functions::order::Packing;
use tailrace_plan::join::JoinKind;
use tailrace_plan::node::Plan;
use tailrace_plan::{Error, Result, kernel, types};

use super::Lowering;
use super::expr::Scope;

/// The outer columns that the subquery in hand names.
pub struct Outer {
    pub columns: Vec<Column>,
    pub domain: Plan,
    /// Whether the domain is read. Only then can the columns be NULL.
    is_read: bool,
}

/// Outer columns, each with its position in the outer rows.
pub type References = Vec<(Column, usize)>;

/// Which of a subquery's results are for which outer row.
pub struct Belonging {
    positions: Vec<usize>,
    is_read: bool,
}

impl Belonging {
    /// As conditions over `rows` and, beside them, `results`.
    pub fn conditions(&self, rows: &Plan, results: &Plan) -> Result<Vec<Expr>> {
        let equal = |(own, position): (usize, &usize)| {
            let (left, right) = (rows.column(*position), results.column(own).renumber(|own| rows.columns.len() + own));
            if self.is_read { same(left, right) } else { Expr::binary(Op::Equal, left, right) }
        };
        (results.columns.len() - self.positions.len()..).zip(&self.positions).map(equal).collect()
    }
}

fn subquery_of(expr: &df::Expr) -> Option<&LogicalPlan> {
    match expr {
        df::Expr::Exists(exists) => Some(&exists.subquery.subquery),
        df::Expr::InSubquery(within) => Some(&within.subquery.subquery),
        df::Expr::SetComparison(comparison) => Some(&comparison.subquery.subquery),
        df::Expr::ScalarSubquery(scalar) => Some(&scalar.subquery),
        _ => None,
    }
}

/// Gives each part of an expression, the inner ones first.
fn each_part<'a>(expr: &'a df::Expr, take: &mut impl FnMut(&'a df::Expr)) {
    let _ = expr.apply_children(|child| {
        each_part(child, take);
        Ok(TreeNodeRecursion::Continue)
    });
    take(expr);
}

pub fn has_subquery(expr: &df::Expr) -> bool {
    expr.exists(|part| Ok(subquery_of(part).is_some())).unwrap_or(false)
}

/// The outer columns that an expression over `schemas` names.
pub fn free_in(expr: &df::Expr, schemas: &[&DFSchema]) -> Vec<Column> {
    let mut found = vec![];
    each_part(expr, &mut |part| match (part, subquery_of(part)) {
        (df::Expr::OuterReferenceColumn(_, column), _) => found.push(column.clone()),
        (_, Some(plan)) => {
            found.extend(free(plan).into_iter().filter(|own| !schemas.iter().any(|schema| schema.has_column(own))))
        }
        _ => {}
    });
    found
}

/// The outer columns that a plan names, each once.
pub fn free(plan: &LogicalPlan) -> Vec<Column> {
    let schemas: Vec<&DFSchema> = plan.inputs().into_iter().map(|input| &**input.schema()).collect();
    let mut found: Vec<Column> = match plan {
        LogicalPlan::Subquery(lateral) => free(&lateral.subquery),
        LogicalPlan::Join(join) => {
            let right = free(&join.right).into_iter().filter(|own| !join.left.schema().has_column(own));
            free(&join.left).into_iter().chain(right).collect()
        }
        _ => plan.inputs().into_iter().flat_map(free).collect(),
    };
    found.extend(plan.expressions().iter().flat_map(|expr| free_in(expr, &schemas)));
    found.sort();
    found.dedup();
    found
}

pub fn call(name: &str, arg: Expr) -> Call {
    Call { name: name.into(), args: vec![arg], ..Call::default() }
}

/// An equality, as a key of a join, by which NULL matches NULL.
pub fn same(left: Expr, right: Expr) -> Result<Expr> {
    Expr::binary(Op::Equal, Packing::new(&[], left)?.packed, Packing::new(&[], right)?.packed)
}

/// The result of an aggregate of no rows, in the place of the NULL that an outer join gives.
pub fn or_empty(name: &str, result: Expr) -> Result<Expr> {
    let counts = ["count", "count_if", "approx_count_distinct", "approx_distinct"].contains(&name);
    if counts { Expr::coalesce(vec![result, Expr::literal(0)]) } else { Ok(result) }
}

impl Lowering<'_> {
    /// How many outer columns each plan has after its own.
    pub(super) fn outer_width(&self) -> usize {
        self.outer.as_ref().map_or(0, |outer| outer.columns.len())
    }

    pub(super) fn domain(&mut self) -> Option<Plan> {
        let outer = self.outer.as_mut()?;
        outer.is_read = true;
        Some(outer.domain.clone())
    }

    /// Lowers something that names no outer column.
    pub(super) fn apart<T>(&mut self, lower: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = self.outer.take();
        let lowered = lower(self);
        self.outer = outer;
        lowered
    }

    /// Where the outer columns of a subquery stand in rows of `schema`.
    pub(super) fn references(&self, subquery: &LogicalPlan, schema: &DFSchema) -> Result<References> {
        let place = |column: Column| {
            let further =
                || Some(schema.fields().len() + self.outer.as_ref()?.columns.iter().position(|own| *own == column)?);
            let position = schema.maybe_index_of_column(&column).or_else(further);
            let unknown =
                || Error::unsupported(format!("naming \"{}\" in this subquery", column.name)).near(&column.name);
            Ok((column.clone(), position.ok_or_else(unknown)?))
        };
        free(subquery).into_iter().map(place).collect()
    }

    /// Lowers a subquery of `rows`.
    pub(super) fn inside(
        &mut self,
        rows: &Plan,
        references: &References,
        lower: impl FnOnce(&mut Self) -> Result<Plan>,
    ) -> Result<(Plan, Belonging)> {
        let (columns, positions): (Vec<_>, Vec<_>) = references.iter().cloned().unzip();
        let values = rows.named(positions.iter().copied());
        let outer = match values.iter().all(|(_, value)| types::is_scalar(&value.ty)) {
            _ if columns.is_empty() => None,
            true => {
                Some(Outer { columns, domain: rows.clone().aggregate(values, vec![], self.settings)?, is_read: false })
            }
            false => {
                return Err(
                    Error::unsupported("a subquery that names an outer ROW or ARRAY").hint("put its UNNEST in FROM")
                );
            }
        };
        let around = std::mem::replace(&mut self.outer, outer);
        let lowered = lower(self);
        let is_read = std::mem::replace(&mut self.outer, around).is_some_and(|outer| outer.is_read);
        Ok((lowered?.within_limits()?, Belonging { positions, is_read }))
    }

    /// Adds columns for the subqueries in some expressions, and gives each subquery's value.
    pub(super) fn with_subqueries<'e>(
        &mut self,
        mut rows: Plan,
        schema: &DFSchema,
        exprs: impl IntoIterator<Item = &'e df::Expr>,
    ) -> Result<(Plan, Vec<(df::Expr, Expr)>)> {
        let (mut found, mut values) = (vec![], Vec::<(df::Expr, Expr)>::new());
        exprs
            .into_iter()
            .for_each(|expr| each_part(expr, &mut |part| found.extend(subquery_of(part).map(|plan| (part, plan)))));
        for (expr, subquery) in found {
            if values.iter().any(|(known, _)| known == expr) {
                continue;
            }
            let references = self.references(subquery, schema)?;
            let lower = |value: &df::Expr| Scope { subqueries: &values, ..self.scope(schema, &rows) }.lower(value);
            let value = match expr {
                df::Expr::Exists(exists) => {
                    let (results, belongs) = self.inside(&rows, &references, |this| this.lower(subquery))?;
                    let found = self.mark(&mut rows, results, references.len(), None, &belongs)?;
                    if exists.negated { found.negated() } else { found }
                }
                df::Expr::InSubquery(within) => {
                    let value = lower(&within.expr)?;
                    let found = self.compare_any(&mut rows, subquery, &references, Op::Equal, value)?;
                    if within.negated { found.negated() } else { found }
                }
                df::Expr::SetComparison(comparison) => {
                    let is_any = comparison.quantifier == SetQuantifier::Any;
                    let operator = if is_any { Some(comparison.op) } else { comparison.op.negate() };
                    let (op, value) = (comparison_of(operator)?, lower(&comparison.expr)?);
                    let found = self.compare_any(&mut rows, subquery, &references, op, value)?;
                    if is_any { found } else { found.negated() }
                }
                _ => self.scalar(&mut rows, subquery, &references)?,
            };
            values.push((expr.clone(), value));
            rows = rows.within_limits()?;
        }
        Ok((rows, values))
    }

    /// Joins `rows` with at most one result each, and gives the results' columns.
    fn beside(&self, rows: &mut Plan, results: Plan, kind: JoinKind, conditions: Vec<Expr>) -> Result<Vec<Expr>> {
        let width = rows.columns.len();
        *rows = rows.clone().join(results, kind, Expr::connect(Op::And, conditions), &[], self.settings)?;
        Ok((width..rows.columns.len()).map(|column| rows.column(column)).collect())
    }

    /// Aggregates the results for each outer row. Gives the calls' results, and then the so many outer columns.
    fn summary(&self, results: Plan, outer: usize, keys: Vec<Expr>, calls: Vec<Call>) -> Result<Plan> {
        let (own, added) = (keys.len(), calls.len());
        let keys = keys.into_iter().map(|key| (String::from("key"), key));
        let keys = keys.chain(results.named(results.columns.len() - outer..results.columns.len())).collect();
        let grouped = results.aggregate(keys, calls, self.settings)?;
        let outputs = grouped.named((0..own).chain(own + outer..own + outer + added).chain(own..own + outer));
        Ok(grouped.project(outputs))
    }

    /// Whether a row has a result: any, or one whose first column is `value`.
    fn mark(
        &self,
        rows: &mut Plan,
        results: Plan,
        outer: usize,
        value: Option<Expr>,
        belongs: &Belonging,
    ) -> Result<Expr> {
        let mut keys = vec![Expr::literal(true)];
        if let Some(value) = &value {
            keys.push(
                results
                    .column(0)
                    .cast(&Expr::common_type(&[value.clone(), results.column(0)], "the operands of IN")?)?,
            );
        }
        let results = self.summary(results, outer, keys, vec![])?;
        let mut conditions = belongs.conditions(rows, &results)?;
        if let Some(value) = value {
            conditions.push(Expr::binary(
                Op::Equal,
                value,
                results.column(1).renumber(|own| rows.columns.len() + own),
            )?);
        }
        Ok(self.beside(rows, results, JoinKind::Left, conditions)?.remove(0).is_null().negated())
    }

    /// `value op ANY (subquery)`.
    fn compare_any(
        &mut self,
        rows: &mut Plan,
        subquery: &LogicalPlan,
        references: &References,
        op: Op,
        value: Expr,
    ) -> Result<Expr> {
        let (results, belongs) = self.inside(rows, references, |this| this.lower(subquery))?;
        let (outer, own) = (references.len(), one_column(&results, subquery)?);
        let mut calls = vec![call("count", Expr::literal(1)), call("count", own.clone())];
        calls.extend(["min", "max"].into_iter().filter(|_| op != Op::Equal).map(|name| call(name, own.clone())));
        let summary = self.summary(results.clone(), outer, vec![], calls)?;
        let conditions = belongs.conditions(rows, &summary)?;
        let summary = self.beside(rows, summary, JoinKind::Left, conditions)?;
        let found = match op {
            Op::Equal => self.mark(rows, results, outer, Some(value.clone()), &belongs)?,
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

    fn scalar(&mut self, rows: &mut Plan, subquery: &LogicalPlan, references: &References) -> Result<Expr> {
        // An aggregate with no keys has one row, and what is made of it can wait until after the join.
        if let LogicalPlan::Projection(projection) = subquery
            && let (LogicalPlan::Aggregate(aggregate), [value]) = (&*projection.input, &projection.expr[..])
            && aggregate.group_expr.is_empty()
            && !has_subquery(value)
            && free(&projection.input).len() == references.len()
        {
            let (results, belongs) = self.inside(rows, references, |this| this.groups(aggregate))?;
            let (kind, first) =
                (if references.is_empty() { JoinKind::Inner } else { JoinKind::Left }, rows.columns.len());
            let (names, conditions) = (results.columns.clone(), belongs.conditions(rows, &results)?);
            let results = self.beside(rows, results, kind, conditions)?;
            let results = names
                .iter()
                .zip(results)
                .map(|(call, result)| or_empty(&call.name, result))
                .collect::<Result<Vec<_>>>()?;
            let scope = Scope {
                first,
                outer: references.clone(),
                ..Scope::new(&aggregate.schema, &rows.columns, self.context)
            };
            let own = |column: usize, ty: &DataType| {
                column.checked_sub(first).map_or(Expr::column(column, ty.clone()), |own| results[own].clone())
            };
            return Ok(scope.lower(value)?.substitute(&own));
        }
        let (results, belongs) = self.inside(rows, references, |this| this.lower(subquery))?;
        let own = one_column(&results, subquery)?;
        let calls = vec![
            call(if types::is_scalar(&own.ty) { "min" } else { "any_value" }, own),
            call("count", Expr::literal(1)),
        ];
        let summary = self.summary(results, references.len(), vec![], calls)?;
        let conditions = belongs.conditions(rows, &summary)?;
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

fn one_column(results: &Plan, subquery: &LogicalPlan) -> Result<Expr> {
    match subquery.schema().fields().len() {
        1 => Ok(results.column(0)),
        count => Err(Error::query(format!("this subquery must have one column, not {count}"))),
    }
}

fn comparison_of(operator: Option<Operator>) -> Result<Op> {
    operator
        .and_then(super::expr::op_of)
        .filter(|op| op.compares())
        .ok_or_else(|| Error::query("ANY and ALL take a comparison"))
}
