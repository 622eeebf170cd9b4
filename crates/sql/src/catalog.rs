//! How a planner finds the tables and views that a statement names.

use std::collections::HashMap;

use tailrace_common::Result;
use tailrace_expr::Expr;
use tailrace_expr::functions::Context;
use tailrace_plan::node::Plan;
use tailrace_plan::source::Coverage;

use crate::syntax::TableName;

/// The tables and views that a planner can look up.
pub trait Catalog {
    /// Returns the plan that reads a table, a view or a path.
    fn table(&mut self, name: &TableName) -> Result<Plan>;

    /// Returns a fuller plan for a table whose columns were inferred from a sample, and `None` for any other table. The
    /// new plan either has every column of the table, or treats a row with more than `coverage` allows as a bad row.
    /// `plan` is the result of [`Catalog::table`].
    fn complete(
        &mut self,
        _: &TableName,
        _plan: &Plan,
        _: Coverage,
        _first_rows: Option<usize>,
    ) -> Result<Option<Plan>> {
        Ok(None)
    }
}

/// The tables, functions and types that a front end adds for its clients' queries, such as PostgreSQL's `pg_catalog`.
/// All names are in lower case.
pub trait SystemCatalog {
    /// Returns true once a table or a function has been used. The plan then holds only for the moment that it was made.
    fn is_used(&self) -> bool;

    /// Returns true if there is a table of this name, which may have its schema before it. It hides a user's table.
    fn has_table(&self, name: &str) -> bool;

    /// Returns the rows of one of its tables.
    fn table(&self, name: &str) -> Result<Plan>;

    /// Returns the type that the columns of this name are printed as, if it is not the type that they are computed
    /// with.
    fn column_type(&self, column: &str) -> Option<&'static str>;

    /// Returns true if there is a function of this name. The engine's functions and those of users hide it.
    fn has_function(&self, name: &str) -> bool;

    /// Binds a call of one of its functions.
    fn call(&self, name: &str, args: Vec<Expr>, context: &Context) -> Result<SystemValue>;

    /// Returns the type of this name, if it has one that a value can be cast to.
    fn type_named(&self, name: &str) -> Option<&'static str>;

    /// Binds a cast to one of its types.
    fn cast(&self, value: Expr, ty: &str) -> Result<Expr>;

    /// Converts a value of one of its types to text.
    fn print(&self, value: Expr, ty: &str, context: &Context) -> Result<Expr>;
}

/// What a call of a [`SystemCatalog`]'s function gives.
pub enum SystemValue {
    /// The call gives one value.
    One(Expr),
    /// The call gives a row for each element of this array.
    Set(Expr),
}

/// A catalog with extra tables, which hide those of the same name in the catalog below.
pub struct OverlayCatalog<'a> {
    pub below: &'a mut dyn Catalog,
    pub tables: HashMap<String, Plan>,
}

impl Catalog for OverlayCatalog<'_> {
    fn table(&mut self, name: &TableName) -> Result<Plan> {
        match name {
            TableName::Named(name) if let Some(plan) = self.tables.get(name) => Ok(plan.clone()),
            _ => self.below.table(name),
        }
    }

    fn complete(
        &mut self,
        name: &TableName,
        plan: &Plan,
        coverage: Coverage,
        first_rows: Option<usize>,
    ) -> Result<Option<Plan>> {
        match name {
            TableName::Named(name) if self.tables.contains_key(name) => Ok(None),
            _ => self.below.complete(name, plan, coverage, first_rows),
        }
    }
}
