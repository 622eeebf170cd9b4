//! Joins with `USING`, which DataFusion gets wrong when they are outer joins.
//!
//! Each becomes a join with `ON`, whose result has the shared columns first, once, from the side that
//! keeps its rows, or from either in a full join. The other side's copy stays only if the query names it, as in `WHERE b.k IS NULL`.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion_common::{Column, Result};
use datafusion_expr::planner::RelationPlannerContext;
use datafusion_expr::{Expr, JoinType, LogicalPlan, LogicalPlanBuilder};
use datafusion_sql::sqlparser::ast::{
    self, Ident, JoinConstraint, JoinOperator, ObjectName, TableFactor, TableWithJoins,
};

use crate::names::{MADE_UP, factor_alias};
use crate::rewrite::call;
use crate::tokens::ASOF;

fn parts(operator: &JoinOperator) -> Option<(JoinType, &[ObjectName])> {
    use JoinOperator::*;
    match operator {
        Join(JoinConstraint::Using(names)) | Inner(JoinConstraint::Using(names)) => Some((JoinType::Inner, names)),
        Left(JoinConstraint::Using(names)) | LeftOuter(JoinConstraint::Using(names)) => Some((JoinType::Left, names)),
        Right(JoinConstraint::Using(names)) | RightOuter(JoinConstraint::Using(names)) => {
            Some((JoinType::Right, names))
        }
        FullOuter(JoinConstraint::Using(names)) => Some((JoinType::Full, names)),
        _ => None,
    }
}

fn name_of(name: &ObjectName) -> &str {
    name.0.last().and_then(|part| part.as_ident()).map_or("", |ident| &ident.value)
}

fn name_in_sql(column: &Column) -> ast::Expr {
    let name = Ident::new(&column.name);
    match &column.relation {
        Some(table) => ast::Expr::CompoundIdentifier(vec![Ident::new(table.table()), name]),
        None => ast::Expr::Identifier(name),
    }
}

/// The name under which the other side's copy of a shared column stays.
fn copy_name(name: &str) -> String {
    format!("{MADE_UP}:{name}")
}

/// Puts each `USING` join in brackets of its own, so that [`plan`] is asked about it.
/// Returns the tables and columns that are then known only by their copy's name.
pub fn enclose(from: &mut TableWithJoins) -> HashSet<(String, String)> {
    let (mut hidden, mut left): (HashSet<_>, Vec<String>) =
        (HashSet::new(), factor_alias(&from.relation).into_iter().collect());
    for join in std::mem::take(&mut from.joins) {
        let right = factor_alias(&join.relation);
        let shared = parts(&join.join_operator).map(|(kind, names)| {
            let losers = match kind {
                JoinType::Right => left.clone(),
                JoinType::Full => [&left[..], right.as_slice()].concat(),
                _ => right.as_slice().to_vec(),
            };
            hidden.extend(
                losers.iter().flat_map(|table| names.iter().map(|name| (table.clone(), name_of(name).to_owned()))),
            );
        });
        left.extend(right);
        from.joins.push(join);
        if shared.is_some() {
            let relation = TableFactor::NestedJoin { table_with_joins: Box::new(from.clone()), alias: None };
            *from = TableWithJoins { relation, joins: vec![] };
        }
    }
    hidden
}

/// Makes mentions of hidden columns name their copies, and notes those in `wanted`.
pub fn redirect(
    syntax: &mut impl ast::VisitMut,
    hidden: &HashSet<(String, String)>,
    wanted: &mut HashSet<(String, String)>,
) {
    let _ = ast::visit_expressions_mut(syntax, |expr| {
        if let ast::Expr::CompoundIdentifier(parts) = expr
            && let Some(found) = hidden.get(&(parts[0].value.clone(), parts[1].value.clone()))
        {
            parts[1] = Ident::new(copy_name(&found.1));
            wanted.insert(found.clone());
        }
        ControlFlow::<()>::Continue(())
    });
}

/// Plans joins whose last has `USING`; `None` for any others.
pub fn plan(
    from: &TableWithJoins,
    wanted: &HashSet<(String, String)>,
    context: &mut dyn RelationPlannerContext,
) -> Result<Option<LogicalPlan>> {
    let Some((last, earlier)) = from.joins.split_last() else { return Ok(None) };
    let Some((kind, names)) = parts(&last.join_operator) else { return Ok(None) };
    let is_asof = name_of(&names[0]) == ASOF;
    let names = &names[usize::from(is_asof)..];
    let left = TableWithJoins { relation: from.relation.clone(), joins: earlier.to_vec() };
    let left = context.plan(TableFactor::NestedJoin { table_with_joins: Box::new(left), alias: None })?;
    let right = context.plan(last.relation.clone())?;
    let find =
        |side: &LogicalPlan, name| side.schema().qualified_field_with_unqualified_name(name_of(name)).map(Column::from);
    let pairs = names.iter().map(|name| Ok((find(&left, name)?, find(&right, name)?))).collect::<Result<Vec<_>>>()?;
    let (kept, mut copies): (Vec<Column>, Vec<Column>) =
        pairs.iter().cloned().map(|(a, b)| if kind == JoinType::Right { (b, a) } else { (a, b) }).unzip();
    let others = left
        .schema()
        .columns()
        .into_iter()
        .chain(right.schema().columns())
        .filter(|column| !kept.contains(column) && !copies.contains(column));
    let mut outputs: Vec<Expr> = kept.iter().cloned().chain(others).map(Expr::Column).collect();
    if kind == JoinType::Full {
        for (output, (a, b)) in outputs.iter_mut().zip(&pairs) {
            let either = call("coalesce", [a, b].map(name_in_sql).into());
            *output = context.sql_to_expr(either, &left.schema().join(right.schema())?)?.alias(&a.name);
        }
        copies.extend(kept);
    }
    for copy in copies {
        if copy.relation.as_ref().is_some_and(|table| wanted.contains(&(table.table().into(), copy.name.clone()))) {
            outputs.push(Expr::Column(copy.clone()).alias_qualified(copy.relation, copy_name(&copy.name)));
        }
    }
    let mut conditions: Vec<Expr> = pairs.iter().map(|(a, b)| Expr::from(a.clone()).eq(b.clone().into())).collect();
    // As in DuckDB, the last column of an ASOF join is its time.
    if let Some((a, b)) = pairs.last().filter(|_| is_asof) {
        conditions[pairs.len() - 1] = Expr::from(a.clone()).gt_eq(b.clone().into());
        conditions.insert(0, context.sql_to_expr(call(ASOF, vec![]), left.schema())?);
    }
    LogicalPlanBuilder::from(left).join_on(right, kind, conditions)?.project(outputs)?.build().map(Some)
}
