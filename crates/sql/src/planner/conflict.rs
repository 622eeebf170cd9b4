//! Binds `ON CONFLICT DO UPDATE`.
//!
//! Conflicts are resolved as the rows are committed, where no query can run. So the clause's subqueries are computed
//! beforehand, for each new row, and their values travel with it.

use std::collections::HashMap;
use std::ops::ControlFlow::{self, Continue};

use arrow::datatypes::DataType;
use sqlparser::ast::{self, Ident, Visit, VisitMut, VisitorMut};
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;
use tailrace_common::{Error, Result};
use tailrace_expr::Expr;
use tailrace_plan::node::Plan;

use super::Planner;
use crate::bind::{ScopeColumn, UNDEFINED_COLUMN};
use crate::catalog::{Catalog, OverlayCatalog};
use crate::statement::Upsert;
use crate::syntax::mentions::Mentions;
use crate::syntax::{INTERNAL_PREFIX, is_subquery};

/// The name by which the clause refers to the new row.
const EXCLUDED: &str = "excluded";

/// A bound `ON CONFLICT DO UPDATE`. Its expressions read the stored columns of the existing row, then those of the new
/// row, and then the values of its subqueries.
pub struct ConflictUpdate {
    /// The new rows. The values of the subqueries come first, and then the table's stored columns.
    pub rows: Plan,
    /// The columns that are set, and their values.
    pub values: Vec<(String, Expr)>,
    /// The condition after `WHERE`, or true.
    pub condition: Expr,
}

/// The table that an `INSERT ... ON CONFLICT` writes to.
pub struct ConflictTable<'a> {
    /// The table's name.
    pub name: &'a str,
    /// All its columns, as expressions over the stored ones.
    pub columns: &'a [(String, Expr)],
    /// The positions of its key among the stored columns.
    pub key: &'a [usize],
}

impl Planner<'_> {
    /// Binds `ON CONFLICT DO UPDATE` for new `rows`, which have the table's stored columns.
    pub fn conflict_update(
        &self,
        upsert: &Upsert,
        table: ConflictTable,
        rows: Plan,
        catalog: &mut dyn Catalog,
    ) -> Result<ConflictUpdate> {
        let ConflictTable { name, columns, key } = table;
        let Upsert { key: _, alias, with, mut values, mut condition } = upsert.clone();
        for (name, value) in &values {
            if let Some((_, column)) = columns.iter().find(|(known, _)| known.to_lowercase() == name.to_lowercase()) {
                self.assign_value(value, &column.ty);
            }
        }
        if let Some(condition) = &condition {
            self.assign_value(condition, &DataType::Boolean);
        }
        let mut subqueries = SubqueryExtractor(vec![]);
        for expr in values.iter_mut().map(|(_, value)| value).chain(&mut condition) {
            let _ = VisitMut::visit(expr, &mut subqueries);
        }
        let existing = alias.as_deref().unwrap_or(name);
        let width = rows.columns.len();
        let rows = self.with_subqueries(rows, subqueries.0, with, (existing, key), catalog)?;

        let new = columns.iter().map(|(name, value)| (name.clone(), value.renumber(|column| width + column)));
        let computed = rows.columns[..rows.columns.len() - width].iter().zip(2 * width..);
        let computed = computed.map(|(column, at)| (column.name.clone(), Expr::column(at, column.ty.clone())));
        let all = Vec::from_iter(columns.iter().cloned().chain(new).chain(computed));
        let entry = |(id, (name, _)): (usize, &(String, Expr))| match id < columns.len() {
            true => ScopeColumn::new(Some(existing), name, id),
            false => ScopeColumn::new(Some(EXCLUDED), name, id).qualified(),
        };
        let entries = Vec::from_iter(all.iter().enumerate().map(entry));
        let bind = |expr: &ast::Expr| self.over_entries(expr, entries.clone(), &all, self.settings.now_micros);
        let values = values.into_iter().map(|(name, value)| Ok((name, bind(&value)?))).collect::<Result<_>>()?;
        let condition = condition.map_or(Ok(Expr::literal(true)), |condition| bind(&condition)?.condition())?;
        Ok(ConflictUpdate { rows, values, condition })
    }

    /// Puts a column for each subquery before those of `rows`. A subquery may name the new row, and the `key` of the
    /// `existing` row, which is the new row's too.
    fn with_subqueries(
        &self,
        rows: Plan,
        subqueries: Vec<ast::SelectItem>,
        with: Option<ast::With>,
        (existing, key): (&str, &[usize]),
        catalog: &mut dyn Catalog,
    ) -> Result<Plan> {
        if subqueries.is_empty() {
            return Ok(rows);
        }
        let quoted = |name: &str| Ident::with_quote('"', name);
        let input = format!("{INTERNAL_PREFIX}new rows");
        let mut sql = format!("SELECT {EXCLUDED}.* FROM {} AS {EXCLUDED}", quoted(&input));
        let mut mentions = Mentions::default();
        let _ = Visit::visit(&subqueries, &mut mentions);
        if mentions.words.contains(&existing.to_lowercase()) {
            let key = Vec::from_iter(key.iter().map(|at| format!("{EXCLUDED}.{}", quoted(&rows.columns[*at].name))));
            sql += &format!(", LATERAL (SELECT {}) AS {}", key.join(", "), quoted(existing));
        }
        let parsed = Parser::new(&GenericDialect).try_with_sql(&sql).and_then(|mut parser| parser.parse_query());
        let mut query = parsed.map_err(Error::internal)?;
        query.with = with;
        if let ast::SetExpr::Select(select) = &mut *query.body {
            select.projection.splice(..0, subqueries);
        }
        let mut catalog = OverlayCatalog { below: catalog, tables: HashMap::from([(input, rows)]) };
        self.plan(&query, &mut catalog, true).map_err(|error| match error.sqlstate() {
            UNDEFINED_COLUMN => error.hint("of the existing row, a subquery in ON CONFLICT can name only the key"),
            _ => error,
        })
    }
}

/// Takes the outermost subqueries out of expressions, and leaves the name of a column of `excluded` in the place of
/// each.
struct SubqueryExtractor(Vec<ast::SelectItem>);

impl VisitorMut for SubqueryExtractor {
    type Break = ();

    fn pre_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<()> {
        if is_subquery(expr) {
            let alias = Ident::with_quote('"', format!("{INTERNAL_PREFIX}subquery {}", self.0.len()));
            let expr =
                std::mem::replace(expr, ast::Expr::CompoundIdentifier(vec![Ident::new(EXCLUDED), alias.clone()]));
            self.0.push(ast::SelectItem::ExprWithAlias { expr, alias });
        }
        Continue(())
    }
}
