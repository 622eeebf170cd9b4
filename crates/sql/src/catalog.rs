//! How a planner finds the tables and views that a statement names.

use std::collections::HashMap;

use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_plan::node::Plan;
use tailrace_plan::source::Coverage;

use crate::syntax::TableName;

/// Where a planner finds tables and views.
pub trait Catalog {
    /// The rows of a table, a view or a path.
    fn table(&mut self, name: &TableName) -> Result<Plan>;

    /// If a table's columns were inferred from a sample, returns it with all that it has, or else such that a row which
    /// has more than `coverage` allows is a bad one. `plan` is what [`Catalog::table`] has given.
    fn complete(
        &mut self,
        _: &TableName,
        _plan: &Plan,
        _: Coverage,
        _first_rows: Option<usize>,
    ) -> Result<Option<Plan>> {
        Ok(None)
    }

    /// Is told the type that a parameter with no value should have.
    fn expect(&mut self, _parameter: usize, _ty: DataType) {}
}

/// A catalog with more tables.
pub struct Overlay<'a> {
    pub below: &'a mut dyn Catalog,
    pub tables: HashMap<String, Plan>,
}

impl Catalog for Overlay<'_> {
    fn table(&mut self, name: &TableName) -> Result<Plan> {
        match name {
            TableName::Named(own) if let Some(plan) = self.tables.get(own) => Ok(plan.clone()),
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
