//! Runs `SELECT ... FOR UPDATE` and `FOR SHARE`: computes the rows, locks those of the tables that they come from, and
//! starts again if one of those has changed meanwhile.

use std::collections::BTreeSet;
use std::ops::Range;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use tailrace_common::{Error, Result};
use tailrace_plan::node::{Node, Plan, Sort};
use tailrace_sql::{LockWait, LockedTable, LockingQuery};
use tailrace_views::row::Row;
use tailrace_views::{ChangeSet, codec};

use super::{Launcher, Within};
use crate::tables::version::TableVersion;
use crate::transaction::Claim;

/// With `SKIP LOCKED` and a limit, this many more rows are computed at first, in case some are locked.
const SPARE_ROWS: usize = 16;

/// A table whose rows a query locks.
struct Target {
    version: TableVersion,
    /// The query's column for each position in the table's stored rows.
    columns: Vec<usize>,
    is_exclusive: bool,
}

impl Target {
    fn new(table: &LockedTable, within: Within) -> Result<Target> {
        let entry = within.catalog.with(within.transaction.overlay()).get(Some(within.session), &table.name)?;
        let (version, _) = entry.table().map_err(|_| {
            let message =
                format!("\"{}\" is {}, and only a stored table's rows can be locked", entry.name, entry.noun());
            Error::query(message).hint("name the tables to lock with FOR UPDATE OF").coded("42809").near(&entry.name)
        })?;
        let columns = entry.stored_columns()?.into_iter().map(|column| table.first_column + column).collect();
        Ok(Target { version: version.clone(), columns, is_exclusive: table.is_exclusive })
    }

    /// Returns the removal of the table's rows that some results come from.
    fn rows(&self, results: &RecordBatch) -> Result<ChangeSet> {
        let columns = Vec::from_iter(self.columns.iter().map(|column| results.column(*column).clone()));
        let mut rows = BTreeSet::new();
        codec::encode(&columns, results.num_rows(), |row| _ = rows.insert(Row::new(row)))?;
        Ok(ChangeSet::new(rows.into_iter().map(|row| (row, -1)).collect(), self.version.layout.keys))
    }
}

/// Returns a query's own `OFFSET` and `LIMIT`.
fn outer_limit(plan: &mut Plan) -> Option<&mut Sort> {
    match &mut plan.node {
        Node::Sort(sort) => Some(sort),
        Node::Project(_) => outer_limit(&mut plan.inputs[0]),
        _ => None,
    }
}

impl Launcher<'_> {
    /// Replaces each scan of a locking query with its rows.
    pub(super) fn lock_rows(&mut self, plan: &mut Plan) -> Result<()> {
        let Some(query) = LockingQuery::of(plan) else {
            return plan.inputs.iter_mut().try_for_each(|input| self.lock_rows(input));
        };
        if let Some(lines) = &mut self.lines {
            let names = Vec::from_iter(query.tables.iter().map(|table| table.name.as_str()));
            lines.push(format!("lock rows of {}", names.join(", ")));
            *plan =
                Plan { columns: plan.columns.clone(), ..query.plan.clone().project(query.plan.named(0..query.width)) };
            return self.lock_rows(plan);
        }
        let within =
            self.within.ok_or_else(|| Error::unsupported("FOR UPDATE or FOR SHARE in a job that never ends"))?;
        let rows = self.locked_rows(query, within)?.project(&Vec::from_iter(0..query.width))?;
        *plan = Plan { columns: plan.columns.clone(), ..Plan::constant(rows) };
        Ok(())
    }

    fn locked_rows(&self, query: &LockingQuery, within: Within) -> Result<RecordBatch> {
        let (transaction, context) = (within.transaction, self.context);
        let targets = query.tables.iter().map(|table| Target::new(table, within)).collect::<Result<Vec<_>>>()?;
        let skips = query.wait == LockWait::SkipLocked;
        let (held, mut spare_rows) = (transaction.locks.held(), SPARE_ROWS);
        loop {
            let mut plan = query.plan.clone();
            let (mut wanted, mut computed): (Range<usize>, _) = (0..usize::MAX, None);
            if let Some(Sort { offset, limit, .. }) = outer_limit(&mut plan).filter(|_| skips) {
                wanted = *offset..limit.map_or(usize::MAX, |limit| limit.saturating_add(*offset));
                computed = limit.map(|_| wanted.end.saturating_add(spare_rows));
                (*offset, *limit) = (0, computed);
            }
            let commits = targets.iter().map(|target| Ok(transaction.latest_rows(&target.version, context)?.commits));
            let commits = commits.collect::<Result<Vec<_>>>()?;
            let (mut cursor, mut batches) = (self.another().open(vec![plan], None)?, vec![]);
            cursor.drain(|_, batch| {
                batches.push(batch);
                Ok(())
            })?;
            let results = concat_batches(&cursor.schema(), &batches)?;
            let claim = |results: &RecordBatch| {
                for (target, commits) in targets.iter().zip(&commits) {
                    let mode = (target.is_exclusive, query.wait == LockWait::Wait);
                    match transaction.claim((&target.version, *commits), &target.rows(results)?, mode, context)? {
                        Claim::Current => {}
                        Claim::Busy if !skips => {
                            let message = format!("could not obtain lock on a row of \"{}\"", target.version.name);
                            return Err(Error::data(message).coded("55P03"));
                        }
                        other => return Ok(other),
                    }
                }
                Ok(Claim::Current)
            };
            if !skips {
                match claim(&results)? {
                    Claim::Current => return Ok(results),
                    _ => continue,
                }
            }
            let (mut locked, mut is_stale) = (vec![], false);
            for row in 0..results.num_rows() {
                if locked.len() == wanted.end || is_stale {
                    break;
                }
                let claimed = claim(&results.slice(row, 1))?;
                locked.extend((claimed == Claim::Current).then_some(row as u32));
                is_stale = claimed == Claim::Stale;
            }
            if !is_stale && (locked.len() == wanted.end || computed != Some(results.num_rows())) {
                let rows = UInt32Array::from_iter_values(locked.into_iter().skip(wanted.start));
                return Ok(take_record_batch(&results, &rows)?);
            }
            transaction.locks.release_since(held.clone());
            spare_rows = spare_rows.saturating_mul(if is_stale { 1 } else { 4 });
        }
    }
}
