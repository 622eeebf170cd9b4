//! Binds the expressions of statements that write: the items of `VALUES`, and `ON CONFLICT`.

use arrow::datatypes::DataType;
use sqlparser::ast;
use tailrace_common::Result;
use tailrace_expr::Expr;

use super::Planner;
use crate::bind::ScopeColumn;
use crate::statement::{Query, Upsert};
use crate::syntax::{as_parameter, has_subquery};

/// One item in a row of `INSERT ... VALUES`.
pub enum ValuesItem {
    /// An expression that names no column.
    Value(Expr),
    /// The keyword `DEFAULT`.
    Default,
}

/// A bound `ON CONFLICT DO UPDATE`. Its expressions read the columns of the existing row, and then those of the new
/// row.
pub struct Resolution {
    /// The columns that are set, and their values.
    pub values: Vec<(String, Expr)>,
    /// The condition after `WHERE`, or true.
    pub condition: Expr,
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

    fn assign_value(&self, value: &ast::Expr, ty: &DataType) {
        if let Some(position) = as_parameter(value) {
            self.parameters.infer(position, ty);
        }
    }

    /// Binds the rows of a query that is only `VALUES`, with no subquery, and returns `None` for any other query. The
    /// items keep their types, so that each can be converted to its column's type separately.
    pub fn values_rows(&self, query: &Query) -> Result<Option<Vec<Vec<ValuesItem>>>> {
        let ast::Query { body, with: None, order_by: None, limit_clause: None, fetch: None, .. } = &*query.body else {
            return Ok(None);
        };
        let (ast::SetExpr::Values(values), false) = (&**body, has_subquery(body)) else { return Ok(None) };
        let now = self.settings.now_micros;
        let item = |expr: &ast::Expr| match expr {
            ast::Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default") => {
                Ok(ValuesItem::Default)
            }
            _ => self.over_entries(expr, vec![], &[], now).map(ValuesItem::Value),
        };
        values.rows.iter().map(|row| row.iter().map(item).collect()).collect::<Result<_>>().map(Some)
    }

    /// Binds `ON CONFLICT DO UPDATE`. `columns` are the table's columns, as expressions over its `width` stored ones.
    pub fn resolution(
        &self,
        upsert: &Upsert,
        table: &str,
        columns: &[(String, Expr)],
        width: usize,
    ) -> Result<Resolution> {
        for (name, value) in &upsert.values {
            if let Some((_, column)) = columns.iter().find(|(known, _)| known.to_lowercase() == name.to_lowercase()) {
                self.assign_value(value, &column.ty);
            }
        }
        if let Some(condition) = &upsert.condition {
            self.assign_value(condition, &DataType::Boolean);
        }
        let new = columns.iter().map(|(name, value)| (name.clone(), value.renumber(|column| width + column)));
        let both: Vec<(String, Expr)> = columns.iter().cloned().chain(new).collect();
        let entry = |(id, (name, _)): (usize, &(String, Expr))| match id < columns.len() {
            true => ScopeColumn::new(Some(table), name, id),
            false => ScopeColumn::new(Some("excluded"), name, id).qualified(),
        };
        let entries = Vec::from_iter(both.iter().enumerate().map(entry));
        let lower = |expr: &ast::Expr| self.over_entries(expr, entries.clone(), &both, self.settings.now_micros);
        Ok(Resolution {
            values: upsert
                .values
                .iter()
                .map(|(name, value)| Ok((name.clone(), lower(value)?)))
                .collect::<Result<_>>()?,
            condition: upsert
                .condition
                .as_ref()
                .map_or(Ok(Expr::literal(true)), |condition| lower(condition)?.condition())?,
        })
    }
}
