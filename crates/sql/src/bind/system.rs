//! Binds the tables, functions and types of a [`SystemCatalog`].
//!
//! Some of its types are printed otherwise than they are computed with: a `regclass` is a number that prints as a name.
//! Expressions do not carry such a type, so the binder notes the columns that have one.

use sqlparser::ast;
use tailrace_common::Result;
use tailrace_expr::Expr;

use super::expr::ClauseBinder;
use super::{Binder, BoundRelation};
use crate::catalog::{SystemCatalog, SystemValue};
use crate::syntax::types::base_name;

impl<'a> Binder<'a> {
    /// Returns the rows of a system table, if there is one with this name in lower case.
    pub(super) fn system_table(&mut self, name: &str) -> Result<Option<BoundRelation>> {
        let Some(system) = self.system.filter(|system| system.has_table(name)) else { return Ok(None) };
        let rows = self.table(system.table(name)?);
        let typed = rows.entries.iter().filter_map(|entry| Some((entry.id, system.column_type(&entry.name)?)));
        self.system_types.extend(typed);
        Ok(Some(rows))
    }

    /// Returns the system catalog and the type of it that is `written`, if it is one.
    pub(super) fn system_type(&self, written: &ast::DataType) -> Option<(&'a dyn SystemCatalog, &'static str)> {
        let system = self.system?;
        let is_named = matches!(written, ast::DataType::Regclass | ast::DataType::Custom(..));
        Some((system, is_named.then(|| system.type_named(&base_name(written)))??))
    }

    /// Returns the system type of a value, if it has one. `written` is the value's syntax, unless it comes from a `*`.
    pub(super) fn system_type_of(&self, written: Option<&ast::Expr>, value: &Expr) -> Option<&'static str> {
        match written {
            Some(ast::Expr::Nested(inner)) => self.system_type_of(Some(inner), value),
            Some(ast::Expr::Cast { data_type, .. }) => Some(self.system_type(data_type)?.1),
            _ => self.system_types.get(&value.as_column()?).copied(),
        }
    }

    /// Returns a value as text if it has a system type, and otherwise as it is.
    pub(super) fn printed(&self, written: Option<&ast::Expr>, value: Expr) -> Result<Expr> {
        match self.system.zip(self.system_type_of(written, &value)) {
            Some((system, ty)) => system.print(value, ty, self.context),
            None => Ok(value),
        }
    }

    /// Prints and names a statement's results as PostgreSQL does, if the statement has used the system catalog.
    pub fn system_results(&mut self, rows: BoundRelation) -> Result<BoundRelation> {
        if !self.system.is_some_and(SystemCatalog::is_used) {
            return Ok(rows);
        }
        let mut outputs = vec![];
        for entry in &rows.entries {
            let name = entry.implicit_name.as_ref().unwrap_or(&entry.name);
            outputs.push((name.clone(), self.printed(None, self.definitions.column(entry.id))?));
        }
        Ok(self.project(rows.relation, outputs))
    }
}

impl ClauseBinder<'_, '_, '_> {
    /// Binds a name that no column has, if it is a function that SQL calls without brackets, such as `current_user`.
    pub fn session_value(&mut self, parts: &[ast::Ident]) -> Option<Result<Expr>> {
        const NAMES: [&str; 6] =
            ["current_catalog", "current_role", "current_schema", "current_user", "session_user", "user"];
        let [ast::Ident { value, quote_style: None, span: _ }] = parts else { return None };
        let name = NAMES.into_iter().find(|name| name.eq_ignore_ascii_case(value))?;
        let system = self.binder.system.filter(|system| system.has_function(name))?;
        Some(self.system_call(system, name, &[]))
    }

    /// Binds a call of one of the system catalog's functions.
    pub fn system_call(&mut self, system: &dyn SystemCatalog, name: &str, written: &[&ast::Expr]) -> Result<Expr> {
        let context = self.binder.context;
        let result_type =
            |args| system.call(name, args, context).map(|(SystemValue::One(value) | SystemValue::Set(value))| value.ty);
        let args = self.arguments_of(name, written, result_type)?;
        match system.call(name, args, context).map_err(|error| error.near(name))? {
            SystemValue::One(value) => Ok(value),
            SystemValue::Set(list) => self.unnest(list),
        }
    }
}
