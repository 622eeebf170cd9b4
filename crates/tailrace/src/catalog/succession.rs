//! Points a plan at the tables that have succeeded those it reads, after `ALTER TABLE` or `CREATE OR REPLACE`.

use std::sync::Arc;

use tailrace_plan::node::{Node, Plan};
use tailrace_plan::source::Table;

/// Returns the successor among `tables` of the table that `plan` scans, if `plan` is such a scan.
fn successor<'a>(plan: &Plan, tables: &'a [Arc<Table>]) -> Option<&'a Arc<Table>> {
    let Node::Scan(old, _) = &plan.node else { return None };
    old.source.stored()?;
    tables.iter().find(|new| new.name.to_lowercase() == old.name.to_lowercase() && *new != old)
}

/// Returns true if a plan reads a table that one of `tables` has succeeded.
pub fn is_outdated(plan: &Plan, tables: &[Arc<Table>]) -> bool {
    plan.any(&|plan| successor(plan, tables).is_some())
}

/// Rewrites a plan to read `tables` in the place of those that they have succeeded.
pub fn renew(plan: Plan, tables: &[Arc<Table>]) -> Plan {
    let (Some(new), Node::Scan(old, watermark)) = (successor(&plan, tables), &plan.node) else {
        return Plan { inputs: plan.inputs.into_iter().map(|input| renew(input, tables)).collect(), ..plan };
    };
    // The plan goes on reading its instants in its own time zone.
    let fields = old.fields.iter().chain(new.fields.iter().skip(old.fields.len())).cloned().collect();
    let new = Arc::new(Table { fields, watermark: old.watermark.clone(), ..(**new).clone() });
    let scan = Plan { node: Node::Scan(new.clone(), watermark.clone()), ..Plan::scan(new) };
    let columns = scan.named(0..plan.columns.len());
    Plan { columns: plan.columns, ..scan.project(columns) }
}
