//! Takes a query from its syntax to its plan: finds its tables, binds it and optimises it.

mod conflict;
mod table;
mod write;

use std::collections::HashMap;

use sqlparser::ast::{self, Visit};
use tailrace_common::error::Anchor;
use tailrace_common::{Error, Result};
use tailrace_optimizer::Lowering;
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::settings::Settings;
use tailrace_plan::source::{Coverage, Notify};

pub use self::conflict::{ConflictTable, ConflictUpdate};
pub use self::write::ValuesItem;
use crate::bind::{Binder, UNDEFINED_COLUMN};
use crate::catalog::{Catalog, OverlayCatalog, SystemCatalog};
use crate::parameters::Parameters;
use crate::statement::Query;
use crate::syntax::TableName;
use crate::syntax::coverage::ColumnUsage;
use crate::syntax::mentions::Mentions;
use crate::{locking, recursion};

/// Plans statements under a session's settings.
pub struct Planner<'a> {
    /// The session's settings.
    pub settings: &'a Settings,
    /// Receives notices for the user, such as what was inferred about a column.
    pub notify: &'a Notify,
    /// The statement's parameters. Planning infers the types of those that have none.
    pub parameters: &'a Parameters,
    /// The front end's tables, functions and types, if the statement may use them.
    pub system: Option<&'a dyn SystemCatalog>,
}

impl Planner<'_> {
    /// Plans a query that runs now. If its inputs are bounded, `now()` is a constant in it.
    pub fn query(&self, query: &Query, catalog: &mut dyn Catalog) -> Result<Plan> {
        self.plan_statement(query, catalog, true)
    }

    /// Plans the query of a view, which runs later, so `now()` is no constant in it.
    pub fn view(&self, query: &Query, catalog: &mut dyn Catalog) -> Result<Plan> {
        self.plan_statement(query, catalog, false)
    }

    fn plan_statement(&self, query: &Query, catalog: &mut dyn Catalog, runs_now: bool) -> Result<Plan> {
        let plan = self.plan(&query.body, catalog, runs_now)?;
        if query.emits_on_update { plan.emit_on_update() } else { Ok(plan) }
    }

    /// Finds a query's tables and plans it. A sampled table is inferred in full if the query may need more of its
    /// columns.
    fn plan(&self, query: &ast::Query, catalog: &mut dyn Catalog, runs_now: bool) -> Result<Plan> {
        let mut query = Box::new(query.clone());
        let mut catalog = OverlayCatalog { below: catalog, tables: HashMap::new() };
        let plan = |query: &ast::Query, catalog: &mut dyn Catalog| self.plan(query, catalog, runs_now);
        recursion::plan_all(&mut query, &mut catalog, self.settings, &plan)?;
        if runs_now && !self.settings.is_legacy() {
            locking::plan_all(&mut query, &mut catalog, &plan)?;
        }
        let mut mentions = Mentions::default();
        let _ = query.visit(&mut mentions);
        let mut tables = HashMap::new();
        let is_system = |name: &TableName| match (name, self.system) {
            (TableName::Named(name), Some(system)) => system.has_table(name),
            _ => false,
        };
        for (name, span) in mentions.tables.iter().filter(|(name, _)| !is_system(name)) {
            match catalog.table(name) {
                Ok(plan) => _ = tables.insert(name.clone(), plan),
                Err(_) if matches!(name, TableName::Named(name) if mentions.defined.contains(name)) => {}
                Err(error) => return Err(error.anchored(Anchor::At(span.start.line, span.start.column))),
            }
        }
        if !tables.values().any(|plan| plan.any(&is_sampled)) {
            return self.plan_over(&query, &tables, &mentions, runs_now);
        }
        let usage = ColumnUsage::of(&query);
        let complete = |tables: &mut HashMap<TableName, Plan>, catalog: &mut OverlayCatalog, is_name_missing: bool| {
            for (name, plan) in tables {
                let coverage = usage.coverage(plan);
                if (is_name_missing || coverage > Coverage::Named || usage.misspells(plan))
                    && let Some(completed) = catalog.complete(name, plan, coverage, usage.first_rows)?
                {
                    *plan = completed;
                }
            }
            Ok::<_, Error>(())
        };
        complete(&mut tables, &mut catalog, false)?;
        match self.plan_over(&query, &tables, &mentions, runs_now) {
            Err(error) if error.sqlstate() == UNDEFINED_COLUMN => {
                complete(&mut tables, &mut catalog, true)?;
                self.plan_over(&query, &tables, &mentions, runs_now)
            }
            planned => planned,
        }
    }

    /// Plans a query whose tables have been found.
    fn plan_over(
        &self,
        query: &ast::Query,
        tables: &HashMap<TableName, Plan>,
        mentions: &Mentions,
        runs_now: bool,
    ) -> Result<Plan> {
        let now = self.settings.now_micros.filter(|_| runs_now && !tables.values().any(Plan::is_unbounded));
        let context = self.settings.context(now);
        let mut binder = Binder::new(&context, tables, &mentions.counted, self.parameters, self.system);
        let bound = binder.query(query, None).and_then(|rows| binder.system_results(rows));
        let mut lowering = Lowering::new(&binder.definitions, &context, self.settings, self.notify);
        let plan = bound.and_then(|bound| lowering.lower(&bound.relation)).and_then(Plan::within_limits);
        plan.map_err(|error| explain_text(error, tables, mentions))
    }
}

fn is_sampled(plan: &Plan) -> bool {
    matches!(&plan.node, Node::Scan(table, _) if table.source.is_sampled())
}

/// Adds hints to an error about TEXT, if a column was inferred as text only because of one odd value.
fn explain_text(error: Error, tables: &HashMap<TableName, Plan>, mentions: &Mentions) -> Error {
    const MAX_REMARKS: usize = 3;
    if !error.to_string().contains("TEXT") {
        return error;
    }
    let remarks = tables.values().flat_map(|plan| {
        let mentioned =
            plan.columns.iter().enumerate().filter(|(_, column)| mentions.words.contains(&column.name.to_lowercase()));
        mentioned.flat_map(|(index, _)| plan.sampled(&plan.column(index))).filter_map(|sampled| sampled.remark)
    });
    remarks.collect::<std::collections::BTreeSet<_>>().into_iter().take(MAX_REMARKS).fold(error, Error::hint)
}
