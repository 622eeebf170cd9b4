//! How a planner finds the tables and views that a statement names.

use std::collections::HashMap;

use arrow::datatypes::DataType;
use tailrace_common::Result;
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

    /// Receives the type that was inferred for a parameter that has no value yet.
    fn expect(&mut self, _parameter: usize, _ty: DataType) {}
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

    fn expect(&mut self, parameter: usize, ty: DataType) {
        self.below.expect(parameter, ty);
    }
}
