//! Binds the expressions of statements that write: the items of `VALUES`, and `ON CONFLICT`.

use sqlparser::ast::{self, Value};
use tailrace_common::Result;
use tailrace_expr::Expr;

use super::Planner;
use crate::bind::ScopeColumn;
use crate::statement::{Query, Upsert};
use crate::syntax::{has_subquery, parameter_position};

/// One item in a row of `INSERT ... VALUES`.
pub enum Accumulator {
    /// An expression that names no column.
    Value(Expr),
    /// The keyword `DEFAULT`.
    Default,
    /// The index of a parameter that has no value yet.
    Parameter(usize),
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
    /// Binds the rows of a query that is only `VALUES`, with no subquery, and returns `None` for any other query. The
    /// items keep their types, so that each can be converted to its column's type separately.
    pub fn accumulators(&self, query: &Query) -> Result<Option<Vec<Vec<Accumulator>>>> {
        let ast::Query { body, with: None, order_by: None, limit_clause: None, fetch: None, .. } = &*query.body else {
            return Ok(None);
        };
        let (ast::SetExpr::Values(values), false) = (&**body, has_subquery(body)) else { return Ok(None) };
        let now = self.settings.now_micros;
        let item = |expr: &ast::Expr| match expr {
            ast::Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default") => {
                Ok(Accumulator::Default)
            }
            ast::Expr::Value(ast::ValueWithSpan { value: Value::Placeholder(name), .. })
                if let Some(at) = parameter_position(name) =>
            {
                Ok(Accumulator::Parameter(at))
            }
            _ => self.over_columns(expr, &[], now).map(Accumulator::Value),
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
