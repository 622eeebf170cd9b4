//! The expressions of statements that write: the cells of `VALUES`, defaults, and `ON CONFLICT`.

use std::ops::ControlFlow::Continue;

use arrow::datatypes::DataType;
use datafusion_sql::sqlparser::ast::{self, CastKind, UnaryOperator, Value, visit_expressions_mut};
use tailrace_plan::expr::{Expr, Op, ScalarValue};
use tailrace_plan::text::number;
use tailrace_plan::{Result, types};

use crate::names::MADE_UP;
use crate::rewrite::{casts, has_subquery};
use crate::statement::Upsert;
use crate::{Planner, Query, parameters, sql_types};

/// A cell of `VALUES`.
pub enum Cell {
    /// Its value.
    Value(Expr),
    /// `DEFAULT`.
    Default,
    /// A parameter that has no value yet, by its position.
    Parameter(usize),
}

/// `DO UPDATE`, over the columns of the row that is there and then those of the row that is new.
pub struct Resolution {
    /// The columns that are set, and their values.
    pub values: Vec<(String, Expr)>,
    /// Its `WHERE`.
    pub condition: Expr,
}

impl Planner<'_> {
    /// The rows of a query that is only `VALUES`, with no subquery. Each cell then takes its column's type on its own.
    pub fn cells(&self, query: &Query) -> Result<Option<Vec<Vec<Cell>>>> {
        let ast::Query { body, with: None, order_by: None, limit_clause: None, fetch: None, .. } = &*query.body else {
            return Ok(None);
        };
        let (ast::SetExpr::Values(values), false) = (&**body, has_subquery(body)) else { return Ok(None) };
        let now = self.settings.now_micros;
        let cell = |expr: &ast::Expr| match expr {
            ast::Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default") => {
                Ok(Cell::Default)
            }
            ast::Expr::Value(ast::ValueWithSpan { value: Value::Placeholder(name), .. })
                if let Some(at) = parameters::position(name) =>
            {
                Ok(Cell::Parameter(at))
            }
            _ => self.constant(expr).map_or_else(|| self.over_columns(expr, &[], now), Ok).map(Cell::Value),
        };
        values.rows.iter().map(|row| row.iter().map(cell).collect()).collect::<Result<_>>().map(Some)
    }

    /// A plain constant, which needs no planner.
    fn constant(&self, expr: &ast::Expr) -> Option<Expr> {
        let cast = |value: Expr, ty: &ast::DataType| value.cast(&sql_types::convert(ty, self.settings.zone).ok()?).ok();
        match expr {
            ast::Expr::Value(value) => constant(&value.value),
            ast::Expr::UnaryOp { op: UnaryOperator::Minus, expr } => self.constant(expr)?.signed(Op::Negate).ok(),
            // The rewriter sees to a declared length or precision.
            ast::Expr::Cast { data_type, .. } | ast::Expr::TypedString(ast::TypedString { data_type, .. })
                if casts::does_more(data_type) =>
            {
                None
            }
            ast::Expr::TypedString(typed) => cast(constant(&typed.value.value)?, &typed.data_type),
            ast::Expr::Cast { kind: CastKind::Cast | CastKind::DoubleColon, expr, data_type, .. } => {
                cast(self.constant(expr)?, data_type)
            }
            _ => None,
        }
    }

    /// `columns` are the table's, as expressions over its so many stored ones.
    pub fn resolution(
        &self,
        upsert: &Upsert,
        table: &str,
        columns: &[(String, Expr)],
        width: usize,
    ) -> Result<Resolution> {
        let excluded = |name: &str| format!("{MADE_UP}excluded.{name}");
        let new = columns.iter().map(|(name, value)| (excluded(name), value.renumber(|column| width + column)));
        let both: Vec<(String, Expr)> = columns.iter().cloned().chain(new).collect();
        let lower = |expr: &ast::Expr| {
            let mut expr = expr.clone();
            let _ = visit_expressions_mut(&mut expr, |expr| {
                if let ast::Expr::CompoundIdentifier(parts) = expr {
                    if parts[0].value.eq_ignore_ascii_case("excluded") {
                        parts[1].value = excluded(&parts[1].value);
                        parts.remove(0);
                    } else if parts[0].value.to_lowercase() == table.to_lowercase() {
                        parts.remove(0);
                    }
                    if let [name] = &parts[..] {
                        *expr = ast::Expr::Identifier(name.clone());
                    }
                }
                Continue::<()>(())
            });
            self.over_columns(&expr, &both, self.settings.now_micros)
        };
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

fn constant(value: &Value) -> Option<Expr> {
    Some(match value {
        Value::Null => Expr::null(&DataType::Null),
        Value::Boolean(value) => Expr::literal(*value),
        Value::SingleQuotedString(text) => Expr::literal(text.as_str()),
        Value::Number(digits, _) if let Ok(whole) = digits.parse::<i64>() => {
            i32::try_from(whole).map_or(Expr::literal(whole), Expr::literal)
        }
        Value::Number(digits, _) if digits.contains(['e', 'E']) => {
            Expr::literal(digits.parse::<f64>().ok().filter(|value| value.is_finite())?)
        }
        Value::Number(digits, _) => {
            let precision = u8::try_from(digits.len()).ok().filter(|precision| *precision <= types::MAX_DIGITS)?;
            let scale = digits.split_once('.').map_or(0, |(_, places)| places.len() as u8);
            Expr::literal(ScalarValue::Decimal128(
                Some(number::scaled(digits.as_bytes(), scale)?.0),
                precision,
                scale as i8,
            ))
        }
        _ => return None,
    })
}
