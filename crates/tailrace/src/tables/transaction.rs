//! Writes that are committed together.
//!
//! Each statement reads the latest commit, and over it the transaction's own writes. Nothing is
//! locked between statements: the commit fails if another has since changed one of the same rows.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::RecordBatch;
use parking_lot::MutexGuard;
use tailrace_common::{Error, Result, text};
use tailrace_storage::Edit;
use tailrace_views::{Arrangement, ArrangementSnapshot, Changes, Pending, codec, consolidate, row};

use super::stream::Stream;
use super::version::TableVersion;
use crate::runtime::context::StatementContext;

/// The uncommitted changes to each table, by the id of its arrangement.
pub type Uncommitted = HashMap<u64, Pending>;

/// The changes to tables, and the rows for streams, of one statement.
#[derive(Default)]
pub struct Writes {
    tables: BTreeMap<u64, (TableVersion, Changes)>,
    streams: Vec<(Arc<Stream>, Vec<RecordBatch>)>,
}

#[derive(Default)]
pub struct Transaction {
    tables: BTreeMap<u64, (TableVersion, Pending)>,
    pushed: Writes,
    pub has_failed: bool,
    pub is_read_only: bool,
}

impl Writes {
    /// Adds changes to a table. Their columns are in the order of its layout.
    pub fn change(&mut self, table: &TableVersion, changes: Changes) {
        let latest = table.latest();
        let (version, all) = self.tables.entry(table.table()).or_insert_with(|| (latest.clone(), vec![]));
        let earlier = version.convert(std::mem::take(all), &latest);
        let mut changes = table.convert(changes, &latest);
        (*version, *all) = (latest, earlier);
        if all.is_empty() { *all = changes } else { all.append(&mut changes) }
    }

    pub fn push(&mut self, stream: &Arc<Stream>, batches: impl IntoIterator<Item = RecordBatch>) {
        match self.streams.iter_mut().find(|(known, _)| Arc::ptr_eq(known, stream)) {
            Some((_, all)) => all.extend(batches),
            None => self.streams.push((stream.clone(), batches.into_iter().collect())),
        }
    }

    /// Waits until the streams' readers have room. Call this before taking the write lock, since those readers may be
    /// writers too.
    pub fn wait_for_room(&self, context: &StatementContext) -> Result<()> {
        self.streams.iter().try_for_each(|(stream, _)| stream.wait_for_room(context.interrupt()))
    }

    /// Commits the writes together with `edits`. They go to the log first. Tables change next, so that the streams'
    /// rows find them changed, and readers see both at once. Other writers go on while this waits for the disk.
    pub fn commit(mut self, mut edits: Vec<Edit>, context: &StatementContext, locked: MutexGuard<()>) -> Result<()> {
        let snapshot = context.runtime.views.snapshot();
        for (table, changes) in self.tables.values_mut() {
            let latest = table.latest();
            (*changes, *table) = (table.convert(std::mem::take(changes), &latest), latest);
            consolidate(changes);
            check(table, &snapshot.arrangement(table.id)?, changes)?;
            // A write that adds no rows is always taken, so that there is a way back under the limit.
            if changes.iter().map(|(_, diff)| diff).sum::<i64>() > 0 {
                for arrangement in
                    context.runtime.views.arrangements().into_iter().filter(|arrangement| arrangement.reads(table.id))
                {
                    // A writer's low memory limit applies to its table only, and must not fail the views of others.
                    let old = arrangement.limit_bytes();
                    let new = context.budget.limit_bytes();
                    if new > old || (new < old && arrangement.id == table.id) {
                        arrangement.charge(&context.budget);
                    }
                    arrangement.check_memory()?;
                }
            }
            edits.extend(table.edits(changes, false)?);
        }
        drop(snapshot);
        edits.extend(self.streams.iter().flat_map(|(stream, batches)| stream.edits(batches)));
        // These are declared before the committer, so that they are dropped after it. Dropping the last handle of a
        // view's job while holding the committer would deadlock.
        let mut ingestions = vec![];
        let mut committer = context.runtime.views.committer(context.interrupt())?;
        let is_durable = context.runtime.state.get().is_some();
        if is_durable || !self.streams.is_empty() {
            ingestions.extend(context.runtime.ingestions.lock().iter().filter_map(std::sync::Weak::upgrade));
        }
        if is_durable && !self.tables.is_empty() {
            let tables =
                Vec::from_iter(self.tables.values().flat_map(|(table, _)| table.all()).map(|version| version.id));
            ingestions.iter().for_each(|ingestion| ingestion.lock().save_before(&tables, &mut committer));
        }
        let ticket = context.runtime.state.get().map(|state| state.store.append(edits)).transpose()?;
        for (table, changes) in self.tables.values_mut() {
            for older in table.all().iter().filter(|version| version.id != table.id) {
                committer.change(older.id, table.convert(changes.clone(), older), Some(older.layout.keys));
            }
            committer.change(table.id, std::mem::take(changes), Some(table.layout.keys));
        }
        committer.commit()?;
        self.streams.iter().for_each(|(stream, batches)| stream.push(batches));
        ingestions
            .iter()
            .filter(|_| !self.streams.is_empty())
            .map(|ingestion| ingestion.lock())
            .filter(|ingestion| ingestion.is_pushed())
            .for_each(|mut ingestion| ingestion.drain(&mut committer));
        committer.commit()?;
        drop((committer, locked));
        context.sync(ticket)
    }
}

impl Transaction {
    pub fn failed() -> Transaction {
        Transaction { has_failed: true, ..Transaction::default() }
    }

    pub fn has_writes(&self) -> bool {
        !(self.tables.is_empty() && self.pushed.streams.is_empty())
    }

    pub fn uncommitted(&self) -> Uncommitted {
        let versions = self
            .tables
            .values()
            .flat_map(|(table, pending)| table.all().into_iter().map(move |version| (table, pending, version)));
        versions.map(|(table, pending, version)| (version.id, converted(pending, table, &version))).collect()
    }

    /// Adds a statement's writes to the transaction. Fails if they conflict with the table's rows.
    pub fn add(&mut self, writes: Writes, context: &StatementContext) -> Result<()> {
        let snapshot = context.runtime.views.snapshot();
        for (id, (latest, mut changes)) in writes.tables {
            let (table, pending) = self.tables.entry(id).or_insert((latest.clone(), Pending::default()));
            (*pending, *table) = (converted(pending, table, &latest), latest);
            consolidate(&mut changes);
            check(table, &snapshot.arrangement(table.id)?.with(pending), &changes)?;
            pending.add(changes, table.layout.keys);
        }
        writes.streams.into_iter().for_each(|(stream, batches)| self.pushed.push(&stream, batches));
        Ok(())
    }

    pub fn commit(self, context: &StatementContext) -> Result<()> {
        if !self.has_writes() {
            return Ok(());
        }
        let mut writes = self.pushed;
        self.tables.into_values().for_each(|(table, pending)| writes.change(&table, pending.changes()));
        writes.wait_for_room(context)?;
        writes.commit(context.completion_edits()?, context, context.lock_writes()?)
    }
}

fn converted(pending: &Pending, from: &TableVersion, to: &TableVersion) -> Pending {
    if from.id == to.id {
        return pending.clone();
    }
    let mut converted = Pending::default();
    converted.add(from.convert(pending.changes(), to), to.layout.keys);
    converted
}

/// Fails if `changes`, which are sorted, remove a row that is not there or give a key two rows.
fn check(table: &Arrangement, rows: &ArrangementSnapshot, changes: &Changes) -> Result<()> {
    let (key_of, mut found) = (|(row, _): &'_ (row::Row, i64)| row::split(row, table.layout.keys).0.len(), vec![]);
    for same in changes.chunk_by(|a, b| b.0.starts_with(&a.0[..key_of(a)])) {
        if !table.is_unique && same[0].1 > 0 {
            continue;
        }
        let key = &same[0].0[..key_of(&same[0])];
        rows.find(key, &mut found);
        let count =
            |row: &[u8]| found.iter().find(|(value, _)| **value == row[key.len()..]).map_or(0, |(_, count)| *count);
        if same.iter().any(|(row, diff)| count(row) + diff < 0) {
            let message = format!("another transaction has changed a row of \"{}\" that this one changes", table.name);
            return Err(Error::data(message).hint("run the transaction again").coded("40001"));
        }
        if table.is_unique
            && found.iter().map(|(_, count)| count).chain(same.iter().map(|(_, diff)| diff)).sum::<i64>() > 1
        {
            let types = Vec::from_iter(table.layout.stored_types().into_iter().take(table.layout.keys).enumerate());
            let show = |column: &arrow::array::ArrayRef| {
                let mut shown = vec![];
                text::show(column)(0, &mut shown);
                String::from_utf8_lossy(&shown).into_owned()
            };
            let values: Vec<String> = codec::decode([key].into_iter(), &types)?.iter().map(show).collect();
            let message = format!(
                "duplicate key: \"{}\" would have two rows with ({}) = ({})",
                table.name,
                table.key_names(),
                values.join(", ")
            );
            return Err(Error::data(message).hint("to keep one of them, write INSERT ... ON CONFLICT").coded("23505"));
        }
    }
    Ok(())
}
