//! Holds the rows that a statement writes to tables and streams, until it adds them to its transaction.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arrow::array::{ArrayRef, RecordBatch};
use tailrace_common::{Error, Result};
use tailrace_exec::columns::column_bytes;
use tailrace_exec::memory::{Meter, Size};
use tailrace_expr::constraints::null_violation;
use tailrace_views::row::{self, Row};
use tailrace_views::{Arrangement, ArrangementSnapshot, ChangeSet, Changes, Sorter, codec};

use super::target::{OnConflict, Target, TargetKind};
use crate::catalog::{Body, Columns, Entry};
use crate::interrupt::refuse_if_interrupted;
use crate::runtime::context::StatementContext;
use crate::transaction::{Transaction, concurrent_update};

pub struct WriteBuffer {
    targets: Arc<[Target]>,
    /// The rows for each target.
    rows: Vec<Rows>,
    /// The meter, once there are enough rows to matter.
    meter: Option<Meter>,
    pub bytes: usize,
}

enum Rows {
    /// The target is a sink, or has had no row.
    None,
    Table(Box<Sorter>),
    /// The rows for a table with `ON CONFLICT`, in the order in which they came.
    Upserts(Changes),
    Stream(Vec<RecordBatch>),
}

impl WriteBuffer {
    pub fn new(targets: &Arc<[Target]>) -> WriteBuffer {
        let rows = targets.iter().map(|_| Rows::None).collect();
        WriteBuffer { targets: targets.clone(), rows, meter: None, bytes: 0 }
    }

    pub fn add(&mut self, output: usize, batch: RecordBatch, context: &StatementContext) -> Result<()> {
        const UNMETERED_BYTES: usize = 64 << 10;
        let TargetKind::Stored(entry, on_conflict) = &self.targets[output].kind else {
            return Err(Error::internal("a target is not stored"));
        };
        let declared = entry.columns()?;
        let (leading, columns) = batch.columns().split_at(batch.num_columns() - declared.fields.len());
        let check =
            |(column, values): (usize, &ArrayRef)| refuse_null(&entry.name, declared, column, values.null_count() > 0);
        columns.iter().enumerate().try_for_each(check)?;
        let rows = &mut self.rows[output];
        if let Rows::None = rows {
            *rows = match (&entry.body, on_conflict) {
                (Body::Table(table, _), None) => Rows::Table(Sorter::new(table.layout.keys).into()),
                (Body::Table(..), Some(_)) => Rows::Upserts(vec![]),
                _ => Rows::Stream(vec![]),
            };
        }
        let ordered =
            || entry.table().map(|(table, _)| table.layout.order.iter().map(|column| columns[*column].clone()));
        match rows {
            Rows::Table(sorter) => {
                let mut ops = leading.iter().flat_map(|ops| arrow::array::as_string_array(ops).iter());
                codec::encode(&Vec::from_iter(ordered()?), batch.num_rows(), |row| {
                    self.bytes += row.len() + 8;
                    sorter.push(Row::new(row), if ops.next() == Some(Some("-")) { -1 } else { 1 })
                })?
            }
            // The leading columns are the values of the clause's subqueries.
            Rows::Upserts(rows) => {
                codec::encode(&Vec::from_iter(ordered()?.chain(leading.to_vec())), batch.num_rows(), |row| {
                    self.bytes += Row::size_bytes(row) + 8;
                    rows.push((Row::new(row), 1))
                })?
            }
            Rows::Stream(batches) => {
                self.bytes += columns.iter().map(|column| column_bytes(column)).sum::<usize>();
                batches.push(batch)
            }
            Rows::None => {}
        }
        match self.bytes < UNMETERED_BYTES {
            true => Ok(()),
            false => self.meter.get_or_insert_with(|| context.write_meter()).set(Size::pinned(self.bytes)),
        }
    }

    /// Adds the rows to a transaction. Returns the number of rows that `ON CONFLICT` has left out.
    pub fn write(self, transaction: &Transaction, context: &StatementContext) -> Result<u64> {
        let mut left_out = 0;
        drop(self.meter);
        for (target, rows) in self.targets.iter().zip(self.rows) {
            let TargetKind::Stored(entry, on_conflict) = &target.kind else { continue };
            match (rows, on_conflict) {
                (Rows::Table(sorter), _) => {
                    transaction.write(entry, sorter.finish(transaction.interrupt(context))?, false, context)?
                }
                (Rows::Upserts(rows), Some(on_conflict)) => {
                    left_out += upsert(entry, rows, on_conflict, transaction, context)?
                }
                (Rows::Stream(batches), _) => transaction.push(entry, batches, context)?,
                _ => {}
            }
        }
        Ok(left_out)
    }
}

/// Writes rows with `ON CONFLICT`, and returns how many it leaves out. Their keys are locked first, so the rows that
/// they meet stay as they are.
fn upsert(
    entry: &Entry,
    rows: Changes,
    on_conflict: &OnConflict,
    transaction: &Transaction,
    context: &StatementContext,
) -> Result<u64> {
    let (table, declared) = entry.table()?;
    let interrupt = transaction.interrupt(context);
    let key = |(row, _): &(Row, _)| (Row::new(row::split(row, table.layout.keys).0), 1);
    let keys = sorted(rows.iter().map(key), table, interrupt)?;
    let seen = transaction.seen_rows(table, context)?;
    transaction.lock_keys(table, keys.keys(), context)?;
    let latest = transaction.latest_rows(table, context)?;
    if let Some(seen) = &seen {
        let (mut before, mut now) = (vec![], vec![]);
        keys.try_for_each_key(|key, _| {
            refuse_if_interrupted(interrupt)?;
            seen.find(key, &mut before);
            latest.find(key, &mut now);
            if before == now { Ok(()) } else { Err(concurrent_update(&table.name)) }
        })?;
    }
    let given = rows.len();
    let changes = resolve(rows, &latest, on_conflict, interrupt, |row| check_row(table, declared, row))?;
    let left_out = given - changes.iter().filter(|(_, diff)| *diff > 0).count();
    transaction.write(entry, sorted(changes, table, interrupt)?, true, context).map(|()| left_out as u64)
}

fn sorted(
    changes: impl IntoIterator<Item = (Row, i64)>,
    table: &Arrangement,
    interrupt: &AtomicBool,
) -> Result<ChangeSet> {
    let mut sorter = Sorter::new(table.layout.keys);
    changes
        .into_iter()
        .try_for_each(|(row, diff)| refuse_if_interrupted(interrupt).map(|()| sorter.push(row, diff)))?;
    sorter.finish(interrupt)
}

fn refuse_null(table: &str, declared: &Columns, column: usize, has_null: bool) -> Result<()> {
    let field = &declared.fields[column];
    if has_null && !field.is_nullable() { Err(null_violation(table, field.name())) } else { Ok(()) }
}

/// Fails if a stored row has a NULL that the table does not allow.
pub fn check_row(table: &Arrangement, declared: &Columns, row: &[u8]) -> Result<()> {
    table
        .layout
        .order
        .iter()
        .zip(row::values(row))
        .try_for_each(|(column, value)| refuse_null(&table.name, declared, *column, row::is_null(value)))
}

/// Applies `ON CONFLICT` to new rows, one after the other, and returns the changes to the table. A new row ends
/// with the values of the clause's subqueries.
fn resolve(
    rows: Changes,
    table: &ArrangementSnapshot,
    on_conflict: &OnConflict,
    interrupt: &AtomicBool,
    check: impl Fn(&[u8]) -> Result<()>,
) -> Result<Changes> {
    const ROWS_AT_ONCE: usize = 8192;
    // For each distinct key, this has its current row, and how many new rows have that key.
    let mut keys: Vec<(Option<Row>, usize)> = vec![];
    // A round has at most one row of a key, so its updates can be computed together.
    let mut rounds: Vec<Vec<(usize, Row)>> = vec![];
    let mut numbers = HashMap::<Row, usize>::with_capacity(rows.len());
    let mut found = vec![];
    for (row, _) in rows {
        refuse_if_interrupted(interrupt)?;
        let key = row::split(&row, table.layout.keys).0;
        let number = *numbers.entry(Row::new(key)).or_insert_with(|| {
            table.find(key, &mut found);
            keys.push((found.first().map(|(value, _)| Row::joined(key, value)), 0));
            keys.len() - 1
        });
        let round = keys[number].1;
        keys[number].1 += 1;
        if round == rounds.len() {
            rounds.push(vec![]);
        }
        rounds[round].push((number, row));
    }

    let mut changes: Changes = vec![];
    for round in rounds.iter().flat_map(|round| round.chunks(ROWS_AT_ONCE)) {
        refuse_if_interrupted(interrupt)?;
        // Each conflict has the number of its key, the current row, and the current row followed by the new one.
        let mut conflicts: Vec<(usize, Row, Row)> = vec![];
        for &(number, ref row) in round {
            let current = &mut keys[number].0;
            match (&*current, on_conflict) {
                (None, _) => {
                    let stored = Row::new(row::split(row, table.layout.order.len()).0);
                    changes.push((current.insert(stored).clone(), 1));
                }
                (Some(_), OnConflict::Nothing) => {}
                (Some(old), _) => conflicts.push((number, old.clone(), Row::joined(old, row))),
            }
        }
        let (OnConflict::Update(mapper), false) = (on_conflict, conflicts.is_empty()) else { continue };
        let mut updates = vec![];
        mapper
            .run(conflicts.len(), |at| &conflicts[at].2, |at, row| updates.push((at, Row::new(row))))?
            .pop()
            .map_or(Ok(()), |(_, error)| Err(error))?;
        for (at, new) in updates {
            check(&new)?;
            let (number, old, _) = &conflicts[at];
            let key = row::split(old, table.layout.keys).0;
            keys[*number].0 = Some(new.clone()).filter(|new| new.starts_with(key));
            changes.extend([(old.clone(), -1), (new, 1)]);
        }
    }
    Ok(changes)
}
