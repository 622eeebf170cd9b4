//! Inserts a few rows of `VALUES` into a stored table as a [point query](crate::query::point), which is planned once.

use std::sync::atomic::Ordering::Relaxed;

use tailrace_common::{Error, Result, types};
use tailrace_plan::node::Plan;
use tailrace_sql::{Insert, ValuesItem};
use tailrace_views::row::{self, Row};
use tailrace_views::{Bytes, ChangeSet};

use super::buffer::check_row;
use super::values::{assign_parameters, column_count_error, converted};
use crate::query::resolver::Resolver;
use crate::transaction::Transaction;

/// The types of a statement's values are part of its plan, and among more values they seldom repeat.
const MOST_PARAMETERS: usize = 64;

pub fn may_be_point(insert: &Insert, tables: &Resolver) -> bool {
    insert.on_conflict.is_none() && tables.context.parameters.values().len() <= MOST_PARAMETERS
}

/// Plans one row that has all the new rows, one after another, as they are stored.
pub fn plan(insert: &Insert, tables: &mut Resolver) -> Result<Plan> {
    let context = tables.context;
    let entry = tables.names.entry(&insert.table)?;
    tables.used.push(entry.clone());
    let (table, declared) = (entry.table()?.0, entry.written(context)?);
    let given = declared.positions(&insert.columns)?;
    assign_parameters(&insert.query, &declared, &given, context);
    let rows = context.planner().values_rows(&insert.query)?.ok_or_else(|| Error::unsupported("a query as a point"))?;
    let mut outputs = vec![];
    for row in rows {
        if row.len() != given.len() {
            return Err(column_count_error(&entry.name, given.len(), row.len()));
        }
        let mut cells = declared.defaults.clone();
        for (item, column) in row.into_iter().zip(&given) {
            if let ValuesItem::Value(value) = item {
                cells[*column] = value;
            }
        }
        for column in &table.layout.order {
            outputs.push((String::new(), converted(cells[*column].clone(), &declared, *column)?));
        }
    }
    Ok(Plan::constant(types::batch(vec![], 1)?).project(outputs))
}

/// Writes the rows that such a plan has given, and returns their number.
pub fn write(insert: &Insert, results: &Bytes, tables: &Resolver, transaction: &Transaction) -> Result<u64> {
    let entry = tables.names.entry(&insert.table)?;
    let ((table, declared), mut changes) = (entry.table()?, vec![]);
    let mut rows = results.iter().next().unwrap_or_default();
    while !rows.is_empty() {
        let (row, rest) = row::split(rows, table.layout.order.len());
        check_row(table, declared, row)?;
        changes.push((Row::new(row), 1));
        rows = rest;
    }
    let count = changes.len() as u64;
    transaction.write(&entry, ChangeSet::new(changes, table.layout.keys), false, tables.context)?;
    tables.context.runtime.activity.rows_out.fetch_add(count, Relaxed);
    Ok(count)
}
