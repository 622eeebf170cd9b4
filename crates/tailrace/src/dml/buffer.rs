//! Holds the rows that a statement writes to tables and streams, until they are committed.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use tailrace_common::{Error, Result};
use tailrace_exec::columns::column_bytes;
use tailrace_exec::memory::{Meter, Size};
use tailrace_expr::constraints::null_violation;
use tailrace_storage::Edit;
use tailrace_views::row::{self, Row};
use tailrace_views::{Arrangement, ArrangementSnapshot, Changes, Diff, codec};

use super::target::{OnConflict, Target, TargetKind};
use crate::catalog::{Body, Columns};
use crate::runtime::context::StatementContext;
use crate::tables::diffs::changes_bytes;
use crate::tables::transaction::{Transaction, Writes};

pub struct WriteBuffer {
    targets: Arc<[Target]>,
    /// The changes for each target that is a table, in the order in which they came.
    changes: Vec<Changes>,
    writes: Writes,
    meter: Meter,
    pub bytes: usize,
}

impl WriteBuffer {
    pub fn new(targets: &Arc<[Target]>, context: &StatementContext) -> WriteBuffer {
        let changes = vec![vec![]; targets.len()];
        let meter = context.write_meter();
        WriteBuffer { targets: targets.clone(), changes, writes: Writes::default(), meter, bytes: 0 }
    }

    pub fn add(&mut self, output: usize, batch: RecordBatch) -> Result<()> {
        let TargetKind::Stored(entry, on_conflict) = &self.targets[output].kind else {
            return Err(Error::internal("a target is not stored"));
        };
        let declared = entry.columns()?;
        let (leading, columns) = batch.columns().split_at(batch.num_columns() - declared.fields.len());
        let (ops, subqueries) = if on_conflict.is_some() { (&[][..], leading) } else { (leading, &[][..]) };
        if let Body::Stream(stream, _) = &entry.body {
            let check = |(column, values): (usize, &ArrayRef)| {
                refuse_null(&entry.name, declared, column, values.null_count() > 0)
            };
            columns.iter().enumerate().try_for_each(check)?;
            self.bytes += columns.iter().map(|column| column_bytes(column)).sum::<usize>();
            self.writes.push(stream, [batch]);
        } else {
            let table = entry.table()?.0;
            let ordered = table.layout.order.iter().map(|column| &columns[*column]);
            let mut rows = rows_of(table, declared, &Vec::from_iter(ordered.chain(subqueries).cloned()), 1)?;
            let ops = ops.iter().flat_map(|ops| arrow::array::as_string_array(ops).iter());
            rows.iter_mut().zip(ops).filter(|(_, op)| *op == Some("-")).for_each(|((_, diff), _)| *diff = -1);
            self.bytes += changes_bytes(&rows);
            self.changes[output].append(&mut rows);
        }
        self.meter.set(Size::pinned(self.bytes))
    }

    /// Commits the rows together with `edits`, or adds them to `transaction` if there is one. Returns the number of
    /// rows that `ON CONFLICT` has left out.
    pub fn commit(
        mut self,
        transaction: Option<&mut Transaction>,
        edits: Vec<Edit>,
        context: &StatementContext,
    ) -> Result<u64> {
        let mut writes = self.writes;
        let mut left_out = 0;
        let lock = || writes.wait_for_room(context).and_then(|()| context.lock_writes());
        let locked = transaction.is_none().then(lock).transpose()?;
        for (target, changes) in self.targets.iter().zip(&mut self.changes) {
            let (TargetKind::Stored(entry, on_conflict), mut changes) = (&target.kind, std::mem::take(changes)) else {
                continue;
            };
            if entry.is_dropped() {
                return Err(Error::query(format!("\"{}\" has been dropped", entry.name)).coded("42P01"));
            }
            let Body::Table(table, declared) = &entry.body else { continue };
            if let Some(on_conflict) = on_conflict {
                let pending = transaction
                    .as_ref()
                    .and_then(|transaction| transaction.uncommitted().remove(&table.id))
                    .unwrap_or_default();
                let rows = context.runtime.views.snapshot().arrangement(table.id)?.with(&pending);
                let delivered = changes.len();
                changes = resolve(changes, &rows, on_conflict, |row| check_row(table, declared, row))?;
                left_out += (delivered - changes.iter().filter(|(_, diff)| *diff > 0).count()) as u64;
            }
            writes.change(table, changes);
        }
        match (transaction, locked) {
            (Some(transaction), _) => transaction.add(writes, context)?,
            (None, locked) => locked.map_or(Ok(()), |locked| writes.commit(edits, context, locked))?,
        }
        Ok(left_out)
    }
}

fn refuse_null(table: &str, declared: &Columns, column: usize, has_null: bool) -> Result<()> {
    let field = &declared.fields[column];
    if has_null && !field.is_nullable() { Err(null_violation(table, field.name())) } else { Ok(()) }
}

fn check_row(table: &Arrangement, declared: &Columns, row: &[u8]) -> Result<()> {
    table
        .layout
        .order
        .iter()
        .zip(row::values(row))
        .try_for_each(|(column, value)| refuse_null(&table.name, declared, *column, row::is_null(value)))
}

/// Encodes columns, which are in the order of the table's layout, as changes to it. Fails on a NULL that the table does
/// not allow.
pub fn rows_of(table: &Arrangement, declared: &Columns, columns: &[ArrayRef], diff: Diff) -> Result<Changes> {
    table
        .layout
        .order
        .iter()
        .zip(columns)
        .try_for_each(|(column, values)| refuse_null(&table.name, declared, *column, values.null_count() > 0))?;
    let mut changes = Changes::with_capacity(columns[0].len());
    codec::encode(columns, columns[0].len(), |row| changes.push((Row::new(row), diff)))?;
    Ok(changes)
}

/// Applies `ON CONFLICT` to new rows, one after the other, and returns the changes to the table. A new row ends
/// with the values of the clause's subqueries.
fn resolve(
    rows: Changes,
    table: &ArrangementSnapshot,
    on_conflict: &OnConflict,
    check: impl Fn(&[u8]) -> Result<()>,
) -> Result<Changes> {
    // For each distinct key, this has its current row, and how many new rows have that key.
    let mut keys: Vec<(Option<Row>, usize)> = vec![];
    // A round has at most one row of a key, so its updates can be computed together.
    let mut rounds: Vec<Vec<(usize, Row)>> = vec![];
    let mut numbers = HashMap::<Row, usize>::new();
    let mut found = vec![];
    for (row, _) in rows {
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
    for round in rounds {
        // Each conflict has the number of its key, the current row, and the current row followed by the new one.
        let mut conflicts: Vec<(usize, Row, Row)> = vec![];
        for (number, row) in round {
            let current = &mut keys[number].0;
            match (&*current, on_conflict) {
                (None, _) => {
                    let stored = Row::new(row::split(&row, table.layout.order.len()).0);
                    changes.push((current.insert(stored).clone(), 1));
                }
                (Some(_), OnConflict::Nothing) => {}
                (Some(old), _) => conflicts.push((number, old.clone(), Row::joined(old, &row))),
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
