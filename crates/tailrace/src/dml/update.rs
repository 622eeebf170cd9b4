//! `UPDATE` and `DELETE`. A query gives each row to remove, and for an `UPDATE` its replacement beside it.

use tailrace_common::{Error, Result};
use tailrace_exec::memory::Size;
use tailrace_expr::Expr;
use tailrace_plan::node::Plan;
use tailrace_sql::Query;
use tailrace_views::row::{self, Row};
use tailrace_views::{Sorter, codec};

use super::buffer::check_row;
use super::values::{assign_parameters, converted};
use crate::query::launcher::Launcher;
use crate::query::point::PointQuery;
use crate::query::resolver::Resolver;
use crate::transaction::{Claim, Transaction};

/// An `UPDATE` of the columns `set`, or a `DELETE` if that is `None`.
#[derive(Clone, Copy)]
pub struct Update<'a> {
    pub table: &'a str,
    pub set: Option<&'a [String]>,
    pub query: &'a Query,
}

impl Update<'_> {
    /// Plans the query. Each of its rows is one that is removed, and for an `UPDATE` the one that is added after it, both
    /// as they are stored.
    pub fn plan(self, tables: &mut Resolver) -> Result<Plan> {
        let context = tables.context;
        let entry = tables.names.entry(self.table)?;
        let (table, declared) = entry.table()?;
        let written = entry.written(context)?;
        let assigned = self.set.map_or(Ok(vec![]), |names| declared.positions(names))?;
        assign_parameters(self.query, &written, &assigned, context);
        let plan = context.planner().query(self.query, tables)?;
        if plan.is_unbounded() {
            return Err(Error::query("UPDATE and DELETE cannot read an input that never ends"));
        }
        let old = Vec::from_iter(entry.stored_columns()?.into_iter().map(|column| plan.column(column)));
        let mut new = if self.set.is_some() { old.clone() } else { vec![] };
        let positions = table.layout.positions();
        for (column, value) in assigned.into_iter().zip(entry.plan.columns.len()..) {
            new[positions[column].0] = converted(plan.column(value), &written, column)?;
        }
        Ok(plan.project(old.into_iter().chain(new).map(|value: Expr| (String::new(), value)).collect()))
    }

    /// Runs the statement, as a `point` query with its values if it is one. Returns the number of rows.
    pub fn run(
        self,
        point: Option<(&PointQuery, &[Row])>,
        tables: &mut Resolver,
        launcher: Launcher,
        transaction: &Transaction,
    ) -> Result<u64> {
        let (context, interrupt) = (tables.context, tables.context.interrupt());
        let entry = tables.names.entry(self.table)?;
        let (table, declared) = entry.table()?;
        let mut plan = None;
        loop {
            let commits = transaction.latest_rows(table, context)?.commits;
            let [mut removed, mut added] = [(); 2].map(|()| Sorter::new(table.layout.keys));
            let (mut count, mut checked) = (0, Ok(()));
            let mut take = |both: &[u8], removed: &mut Sorter, added: &mut Sorter| {
                let (old, new) = row::split(both, table.layout.order.len());
                removed.push(Row::new(old), -1);
                if self.set.is_some() {
                    checked = std::mem::replace(&mut checked, Ok(())).and_then(|()| check_row(table, declared, new));
                    added.push(Row::new(new), 1);
                }
                count += 1;
            };
            if let Some(rows) = point.map_or(Ok(None), |(point, values)| point.run(values, &launcher))? {
                rows.iter().for_each(|both| take(both, &mut removed, &mut added));
            } else {
                let planned = plan.take().map_or_else(|| self.plan(tables), Ok)?;
                let plan: &Plan = plan.insert(planned);
                let mut meter = context.write_meter();
                launcher.another().open(vec![plan.clone()], None)?.drain(|_, batch| {
                    codec::encode(batch.columns(), batch.num_rows(), |both| take(both, &mut removed, &mut added))?;
                    // A `DELETE` is always taken, so that there is a way back under the limit.
                    meter.set(Size::pinned(added.size_bytes()))
                })?;
            }
            checked?;
            let removed = removed.finish(interrupt)?;
            if transaction.claim((table, commits), &removed, (true, true), context)? == Claim::Current {
                let changes = removed.merged(added.finish(interrupt)?, interrupt)?;
                return transaction.write(&entry, changes, true, context).map(|()| count);
            }
        }
    }
}
