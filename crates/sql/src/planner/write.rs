//! Binds the values that a statement writes to a table.

use arrow::datatypes::DataType;
use sqlparser::ast;
use tailrace_common::Result;
use tailrace_expr::Expr;

use super::Planner;
use crate::statement::Query;
use crate::syntax::{as_parameter, bare_body, has_subquery};

/// One item in a row of `INSERT ... VALUES`.
pub enum ValuesItem {
    /// An expression that names no column.
    Value(Expr),
    /// The keyword `DEFAULT`.
    Default,
}

impl Planner<'_> {
    /// Gives the parameters among a query's last results the `types` of the columns that those results are stored in.
    pub fn assign(&self, query: &Query, types: &[DataType]) {
        let assign_row = |results: &mut dyn Iterator<Item = &ast::Expr>| {
            results.zip(types.iter().rev()).for_each(|(result, ty)| self.assign_value(result, ty));
        };
        match &*query.body.body {
            ast::SetExpr::Values(values) => values.rows.iter().for_each(|row| assign_row(&mut row.iter().rev())),
            // Before a `*`, the positions of results are not known yet.
            ast::SetExpr::Select(select) => {
                assign_row(&mut select.projection.iter().rev().map_while(|item| match item {
                    ast::SelectItem::UnnamedExpr(expr) | ast::SelectItem::ExprWithAlias { expr, alias: _ } => {
                        Some(expr)
                    }
                    _ => None,
                }))
            }
            _ => {}
        }
    }

    /// Gives `value` the type `ty`, if it is a parameter.
    pub(super) fn assign_value(&self, value: &ast::Expr, ty: &DataType) {
        if let Some(position) = as_parameter(value) {
            self.parameters.infer(position, ty);
        }
    }

    /// Binds the rows of a query that is only `VALUES`, with no subquery, and returns `None` for any other query. The
    /// items keep their types, so that each can be converted to its column's type separately.
    pub fn values_rows(&self, query: &Query) -> Result<Option<Vec<Vec<ValuesItem>>>> {
        let Some(ast::SetExpr::Values(values)) = bare_body(&query.body).filter(|body| !has_subquery(*body)) else {
            return Ok(None);
        };
        let now = self.settings.now_micros;
        let item = |expr: &ast::Expr| match expr {
            ast::Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default") => {
                Ok(ValuesItem::Default)
            }
            _ => self.over_entries(expr, vec![], &[], now).map(ValuesItem::Value),
        };
        values.rows.iter().map(|row| row.iter().map(item).collect()).collect::<Result<_>>().map(Some)
    }
}
