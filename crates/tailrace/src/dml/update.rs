//! `UPDATE` and `DELETE`. A query gives each row to remove, and for an `UPDATE` its replacement beside it.

use std::sync::Arc;

use arrow::datatypes::Field;
use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_exec::memory::Size;
use tailrace_expr::Expr;
use tailrace_plan::node::Plan;
use tailrace_sql::Query;

use super::buffer::rows_of;
use super::values::{assign_parameters, converted};
use crate::query::launcher::Launcher;
use crate::query::resolver::Resolver;
use crate::tables::diffs::changes_bytes;
use crate::tables::transaction::{Transaction, Writes};

/// Plans the query of an `UPDATE` of the columns `set`, or of a `DELETE` if that is `None`.
pub fn plan_update(table: &str, set: Option<&[String]>, query: &Query, tables: &mut Resolver) -> Result<Plan> {
    let context = tables.context;
    if let Some(names) = set {
        let written = tables.names.entry(table)?.written(context)?;
        assign_parameters(query, &written, &written.positions(names)?, context);
    }
    context.planner().query(query, tables)
}

/// Runs an `UPDATE` of the columns `set`, or a `DELETE` if that is `None`. Returns the number of rows.
pub fn update(
    table: &str,
    set: Option<&[String]>,
    query: &Query,
    tables: &mut Resolver,
    launcher: Launcher,
    transaction: &Mutex<Option<Transaction>>,
) -> Result<u64> {
    let context = tables.context;
    let entry = tables.names.entry(table)?;
    let (arrangement, declared) = entry.table()?;
    let written = entry.written(context)?;
    let plan = plan_update(table, set, query, tables)?;
    if plan.is_unbounded() {
        return Err(Error::query("UPDATE and DELETE cannot read an input that never ends"));
    }
    let position = |field: &Arc<Field>| entry.plan.columns.iter().position(|column| column.name == *field.name());
    let old: Vec<Expr> = declared.fields.iter().filter_map(position).map(|column| plan.column(column)).collect();
    let mut new = old.clone();
    for (column, value) in
        set.map_or(Ok(vec![]), |names| declared.positions(names))?.into_iter().zip(entry.plan.columns.len()..)
    {
        new[column] = converted(plan.column(value), &written, column)?;
    }
    let stored = |row: &[Expr]| {
        Vec::from_iter(arrangement.layout.order.iter().map(|column| (String::new(), row[*column].clone())))
    };
    let outputs = [stored(&old), if set.is_some() { stored(&new) } else { vec![] }].concat();

    let commits = transaction.lock().is_none();
    let locked = commits.then(|| context.lock_writes()).transpose()?;
    let mut writes = Writes::default();
    let mut count = 0;
    let mut meter = context.write_meter();
    launcher.open(vec![plan.project(outputs)], None)?.drain(|_, batch| {
        count += batch.num_rows() as u64;
        for (columns, diff) in batch.columns().chunks(old.len()).zip([-1, 1]) {
            let rows = rows_of(arrangement, declared, columns, diff)?;
            // The rows that are removed are already counted as part of the table.
            meter.set(meter.size() + Size::pinned(if diff > 0 { changes_bytes(&rows) } else { 0 }))?;
            writes.change(arrangement, rows);
        }
        Ok(())
    })?;
    match locked {
        Some(locked) => writes.commit(context.completion_edits()?, context, locked)?,
        None => transaction.lock().get_or_insert_default().add(writes, context)?,
    }
    Ok(count)
}
