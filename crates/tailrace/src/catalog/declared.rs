//! A catalog entry as one statement sees it: with its TIMESTAMPTZ columns in the time zone of that statement's session.
//!
//! A table is planned again from its definition for each zone, so its computed columns, its defaults and the times in
//! its files follow the session. A view's query stays as it was planned, and only its results move to the other zone.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tailrace_common::Result;
use tailrace_common::zone::Zone;
use tailrace_connectors::Options;
use tailrace_plan::instants::{fields_in_zone, has_instants};
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::source::{Notify, Table};
use tailrace_sql::{Planner, TableDefinition};

use crate::runtime::context::StatementContext;
use crate::tables::external::open;

/// The definition that a table or a stream was created from.
pub struct Declared {
    pub definition: TableDefinition,
    /// The time zone of the session that created the table, which the entry's plan has.
    pub zone: Zone,
    /// The options of an external table, and whether its rows are a changelog.
    external: Option<(Options, bool)>,
    /// The table's plan for each zone. Statements that run together share a source only if they get the same one, so
    /// each zone is planned once.
    plans: Mutex<HashMap<Zone, Plan>>,
}

impl Declared {
    pub fn new(definition: TableDefinition, zone: Zone, external: Option<(Options, bool)>) -> Arc<Declared> {
        Arc::new(Declared { definition, zone, external, plans: Mutex::default() })
    }

    pub fn is_external(&self) -> bool {
        self.external.is_some()
    }

    /// Returns the table's plan for the statement's time zone. `created` is the plan that the table was created with.
    pub fn in_zone(&self, created: &Plan, context: &StatementContext) -> Result<Plan> {
        let zone = context.settings.zone;
        let mut plans = self.plans.lock();
        if let Some(plan) = plans.get(&zone) {
            return Ok(plan.clone());
        }
        // Two sources on one pipe would each get a part of its rows, so the first one that is used serves every zone.
        let plan = match plans.values().map(stored_table).find(|table| !table.source.is_repeatable()) {
            Some(pipe) => self.with_source(pipe, context)?,
            None if zone == self.zone => created.clone().in_zone(zone)?,
            None => self.plan(stored_table(created), context)?,
        };
        Ok(plans.entry(zone).or_insert(plan).clone())
    }

    /// Plans the table in the statement's time zone. `stored` has its stored columns, in any zone.
    pub fn plan(&self, stored: &Table, context: &StatementContext) -> Result<Plan> {
        // A source reads text with no offset in the zone that it was opened in. Inferred instants have offsets.
        let fields = context.planner().stored_fields(&self.definition)?;
        let mut table = stored.clone();
        if let Some((options, _)) = &self.external
            && fields.iter().flatten().any(|field| has_instants(field.data_type()))
        {
            table.source = open(&table.name, fields, options.clone(), context)?.0.source;
        }
        self.with_source(&table, context)
    }

    /// Plans the table in the statement's time zone, without opening the source of `stored` again.
    fn with_source(&self, stored: &Table, context: &StatementContext) -> Result<Plan> {
        // The user was told what was inferred when the table was created.
        let silent: Notify = Arc::new(|_| {});
        let planner = Planner { notify: &silent, ..context.planner() };
        let fields = fields_in_zone(&stored.fields, context.settings.zone);
        let table = Table { fields, watermark: None, key: vec![], ..stored.clone() };
        match self.external {
            Some((_, true)) => planner.changelog(&self.definition, table),
            _ => planner.table(&self.definition, table),
        }
    }
}

/// Returns the table that the plan of a table or a stream scans, below its computed columns.
pub fn stored_table(plan: &Plan) -> &Table {
    match &plan.node {
        Node::Scan(table, _) => table,
        _ => stored_table(&plan.inputs[0]),
    }
}
