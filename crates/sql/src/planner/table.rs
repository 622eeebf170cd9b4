//! Plans `CREATE TABLE`: its stored columns, its computed columns and its watermark.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{Field, Fields};
use sqlparser::ast::{self, BinaryOperator};
use tailrace_common::{Error, Result};
use tailrace_expr::Expr;
use tailrace_optimizer::event_time;
use tailrace_plan::node::Plan;
use tailrace_plan::source::{Table, Watermark};
use tailrace_plan::{keyed, window};

use super::Planner;
use crate::bind::{Binder, ScopeColumn};
use crate::parameters::Parameters;
use crate::statement::{ColumnDefinition, TableDefinition};
use crate::syntax::types as sql_types;

impl Planner<'_> {
    /// Returns the stored columns that a table declares, or `None` if they are to be inferred.
    pub fn stored_fields(&self, definition: &TableDefinition) -> Result<Option<Fields>> {
        let mut fields = vec![];
        let mut names = HashSet::new();
        for (name, column) in &definition.columns {
            if !names.insert(if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() }) {
                return Err(Error::query(format!("there are two columns \"{}\"", name.value)).near(&name.value));
            }
            if let ColumnDefinition::Stored(ty) = column {
                fields.push(Field::new(&name.value, sql_types::convert(ty, self.settings.zone)?, true));
            }
        }
        Ok((!fields.is_empty()).then(|| fields.into()))
    }

    /// Returns the plan that reads `table`, which has the stored columns, and adds the computed ones.
    pub fn table(&self, definition: &TableDefinition, table: Table) -> Result<Plan> {
        let (table, columns) = self.columns(definition, table)?;
        Plan::scan(Arc::new(table)).project(columns).within_limits()
    }

    /// Returns the plan that gives the latest row of each key in a table of changes, with its computed columns. The
    /// last columns of `changes` are [`keyed::change_fields`].
    pub fn changelog(&self, definition: &TableDefinition, mut changes: Table) -> Result<Plan> {
        let width = keyed::own_columns(&changes.fields);
        changes.not_null.unless = Some(width).filter(|_| !changes.not_null.columns.is_empty());
        let (Table { key, watermark, .. }, columns) =
            self.columns(definition, Table { fields: changes.fields[..width].into(), ..changes.clone() })?;
        if watermark.is_some() {
            (self.notify)(format!("the watermark of {} has no effect, since its rows update", changes.name));
        }
        let others = Vec::from_iter((0..=width).filter(|column| !key.contains(column)));
        let rows = Plan::scan(changes.into()).latest(&key, &others)?;
        let order = [key, others].concat();
        let stored = |column: usize| rows.column(order.iter().position(|stored| *stored == column).unwrap_or(column));
        let columns = columns.into_iter().map(|(name, value)| (name, value.substitute(&|column, _| stored(column))));
        rows.clone().filter(stored(width).negated())?.project(columns.collect()).within_limits()
    }

    /// Sets the table's watermark and key. Also returns each column as an expression over the stored columns.
    fn columns(&self, definition: &TableDefinition, mut table: Table) -> Result<(Table, Vec<(String, Expr)>)> {
        let stored = table
            .fields
            .iter()
            .enumerate()
            .map(|(index, field)| (field.name().clone(), Expr::column(index, field.data_type().clone())));
        let mut columns: Vec<(String, Expr)> = stored.collect();
        for (name, column) in &definition.columns {
            if let ColumnDefinition::Computed(expr) = column {
                let value = self.over_columns(expr, &columns)?;
                // A computed column replaces an inferred one with the same name.
                columns.retain(|(known, _)| known.to_lowercase() != name.value.to_lowercase());
                columns.push((name.value.clone(), value));
            }
        }
        if let Some((column, strategy)) = &definition.watermark {
            let time = self.over_columns(&ast::Expr::Identifier(column.clone()), &columns)?;
            let stored = Plan::scan(Arc::new(table.clone()));
            let sampled = || stored.sampled(&time);
            let time = event_time(time.clone(), &column.value, sampled, self.notify)
                .map_err(|error| sampled().into_iter().filter_map(|sampled| sampled.remark).fold(error, Error::hint))?;
            table.watermark = Some(Watermark { delay: self.delay(column, strategy, &time)?, time });
        }
        for name in &definition.key {
            let unknown = || Error::query("a PRIMARY KEY takes stored columns").near(name);
            table.key.push(
                self.over_columns(&ast::Expr::Identifier(name.as_str().into()), &columns)?
                    .as_column()
                    .ok_or_else(unknown)?,
            );
        }
        // Inferred columns are not in the definition, and come first.
        columns.sort_by_cached_key(|(name, _)| {
            definition.columns.iter().position(|(declared, _)| declared.value == *name)
        });
        Ok((table, columns))
    }

    /// Returns the delay in `column - INTERVAL delay`, in ticks of `time`.
    fn delay(&self, column: &ast::Ident, strategy: &ast::Expr, time: &Expr) -> Result<i64> {
        let is_column = |expr: &ast::Expr| matches!(expr, ast::Expr::Identifier(name) if name.value.to_lowercase() == column.value.to_lowercase());
        let delay = match strategy {
            ast::Expr::Nested(inner) => return self.delay(column, inner, time),
            _ if is_column(strategy) => Some(0),
            ast::Expr::BinaryOp { left, op: BinaryOperator::Minus, right } if is_column(left) => Some(
                window::ticks(&self.over_columns(right, &[])?, &time.ty, "watermark's delay")
                    .map_err(|error| error.near("watermark"))?,
            ),
            _ => None,
        };
        delay.filter(|delay| *delay >= 0).ok_or_else(|| {
            Error::query("a watermark is its column, less a delay")
                .hint(format!("write WATERMARK FOR {column} AS {column} - INTERVAL '5' SECOND"))
                .near("watermark")
        })
    }

    /// Returns the value that a column gets when an `INSERT` gives it none.
    pub fn default(&self, definition: &TableDefinition, field: &Field) -> Result<Expr> {
        let found = definition.defaults.iter().find(|(name, _)| name == field.name());
        found.map_or(Ok(Expr::null(field.data_type())), |(_, value)| {
            self.over_columns(value, &[])?.cast(field.data_type())
        })
    }

    /// Binds an expression that names `columns`, and replaces each of those with its definition.
    pub(super) fn over_columns(&self, expr: &ast::Expr, columns: &[(String, Expr)]) -> Result<Expr> {
        let entries = columns.iter().enumerate().map(|(id, (name, _))| ScopeColumn::new(None, name, id));
        // A table's definition is planned again by later statements, whose parameters are not its own.
        Planner { parameters: &Parameters::default(), ..*self }.over_entries(expr, entries.collect(), columns, None)
    }

    /// Is like [`Planner::over_columns`], but the columns go by the names in `entries`, whose ids are positions in
    /// `columns`.
    pub(super) fn over_entries(
        &self,
        expr: &ast::Expr,
        entries: Vec<ScopeColumn>,
        columns: &[(String, Expr)],
        now: Option<i64>,
    ) -> Result<Expr> {
        const MAX_NODES: usize = 100_000;
        let context = self.settings.context(now);
        let tables = HashMap::new();
        let counted = HashSet::new();
        let mut binder = Binder::new(&context, &tables, &counted, self.parameters, None);
        for (name, value) in columns {
            binder.definitions.add(name, value.ty.clone());
        }
        let scope = binder.scope(entries, None);
        let bound = binder.lone_expr(expr, &scope)?;
        if bound.columns().iter().map(|column| columns[*column].1.size()).sum::<usize>() > MAX_NODES {
            return Err(Error::query(format!("a computed column has more than {MAX_NODES} parts, which is the limit")));
        }
        Ok(bound.substitute(&|column, _| columns[column].1.clone()))
    }
}
