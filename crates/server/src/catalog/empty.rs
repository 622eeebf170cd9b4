//! Finds the `SELECT`s that cannot have a row, since they read a table that is always empty.
//!
//! Clients ask about policies, publications and the like in PostgreSQL's rarest syntax. Such a
//! `SELECT` is replaced whole, so nothing in it has to be understood.

use std::ops::ControlFlow;

use sqlparser::ast::*;
use tailrace_expr::aggregate;

use super::pg_catalog::NULL_ARRAYS;
use super::syntax::{base_name, table_named, verbatim};

pub fn is_empty(body: &SetExpr) -> bool {
    match body {
        SetExpr::Select(select) => has_no_rows(select),
        SetExpr::Query(query) => is_empty(&query.body),
        SetExpr::SetOperation { left, right, .. } => is_empty(left) && is_empty(right),
        _ => false,
    }
}

/// Makes a `SELECT` that has no rows one of NULLs from nowhere, if the names of its columns are in it.
pub fn fold(select: &mut Select) {
    let null = |item: &SelectItem| {
        let alias = match item {
            SelectItem::ExprWithAlias { alias, .. } | SelectItem::UnnamedExpr(Expr::Identifier(alias)) => alias,
            SelectItem::UnnamedExpr(Expr::CompoundIdentifier(parts)) => parts.last()?,
            _ => return None,
        };
        Some(SelectItem::ExprWithAlias { expr: verbatim("NULL"), alias: alias.clone() })
    };
    if has_no_rows(select)
        && let Some(nulls) = select.projection.iter().map(null).collect()
    {
        (select.projection, select.from, select.selection) = (nulls, vec![], Some(verbatim("false")));
        (select.distinct, select.group_by, select.having) = (None, GroupByExpr::Expressions(vec![], vec![]), None);
    }
}

fn has_no_rows(select: &Select) -> bool {
    let is_grouped = matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if !keys.is_empty());
    select.from.iter().any(joins_to_nothing)
        && (is_grouped || select.projection.visit(&mut Aggregates(0)).is_continue())
}

fn joins_to_nothing(from: &TableWithJoins) -> bool {
    from.joins.iter().fold(is_nothing(&from.relation), |so_far, join| match join.join_operator {
        JoinOperator::Join(_) | JoinOperator::Inner(_) | JoinOperator::CrossJoin(_) => {
            so_far || is_nothing(&join.relation)
        }
        JoinOperator::Left(_) | JoinOperator::LeftOuter(_) => so_far,
        _ => false,
    })
}

fn is_nothing(factor: &TableFactor) -> bool {
    let is_null = |array: String| array.rsplit('.').next().is_some_and(|column| NULL_ARRAYS.contains(&column));
    match factor {
        TableFactor::Table { name, args: Some(call), .. } if base_name(name) == "unnest" => {
            call.args.iter().all(|array| is_null(array.to_string()))
        }
        TableFactor::Table { name, .. } => table_named(name).is_some_and(|table| table.rows.is_none()),
        TableFactor::Derived { subquery, .. } => is_empty(&subquery.body),
        TableFactor::NestedJoin { table_with_joins, .. } => joins_to_nothing(table_with_joins),
        _ => false,
    }
}

/// Stops at an aggregate that is in no subquery. It counts the subqueries that it is in.
struct Aggregates(usize);

impl Visitor for Aggregates {
    type Break = ();

    fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.0 += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.0 -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        match expr {
            Expr::Function(call) if self.0 == 0 && aggregate::names().any(|name| name == base_name(&call.name)) => {
                ControlFlow::Break(())
            }
            _ => ControlFlow::Continue(()),
        }
    }
}
