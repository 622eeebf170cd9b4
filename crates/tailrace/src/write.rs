//! Runs queries into their targets. Rows that end are one write; those that never do are committed as they come.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{ArrayRef, RecordBatch};
use tailrace_connectors::FileSink;
use tailrace_plan::node::Plan;
use tailrace_plan::{Error, Result};
use tailrace_stream::{Meter, Size, column_bytes};
use tailrace_views::row::{self, Row};
use tailrace_views::{Arrangement, Changes, Diff, Snapshot, codec};

use crate::activity::Purpose;
use crate::bind::Binder;
use crate::catalog::{Body, Columns};
use crate::door::Outcome;
use crate::feeder::changes_bytes;
use crate::insert::{OnConflict, Target};
use crate::rows::Rows;
use crate::run::{Reading, Runner, Step};
use crate::session::Session;
use crate::statement::done;
use crate::system;
use crate::transaction::{Transaction, Writes};

impl Session {
    /// `INSERT` or `COPY TO`, which may run on by itself.
    pub fn insert(
        &self,
        plans: Vec<Plan>,
        targets: Vec<Target>,
        command: &'static str,
        runner: &Runner,
    ) -> Result<Outcome> {
        if !(self.detaches && plans.iter().any(Plan::is_endless)) {
            return done(command, Some(self.write(plans, targets, runner)?));
        }
        let own = runner.lasting(Purpose::Job);
        let (writer, query) = (Writer::open(Binder::new(&own), plans, targets)?, own.account.query.clone());
        let job = move || {
            if let Err(error) = writer.run(None, &own) {
                (own.lasting)(format!("job {} has failed: {error}", own.account.query.id));
                *own.account.query.failure.lock() = Some(error);
            }
        };
        let thread = std::thread::Builder::new().spawn(job).map_err(|error| Error::io("start a thread", error))?;
        let mut jobs = self.shared.jobs.lock();
        jobs.retain(|(thread, _)| !thread.is_finished());
        jobs.push((thread, query.interrupt.clone()));
        Ok(Outcome::Rows(Rows::known(system::job_id(query.id)?)))
    }

    /// Returns the number of rows that were written.
    pub fn write(&self, plans: Vec<Plan>, targets: Vec<Target>, runner: &Runner) -> Result<u64> {
        let writer = Writer::open(self.binder(runner), plans, targets)?;
        let Some(mut transaction) = self.transaction.lock().take_if(|_| !writer.is_endless) else {
            return writer.run(None, runner);
        };
        let written = writer.run(Some(&mut transaction), runner);
        *self.transaction.lock() = Some(transaction);
        written
    }

    /// Fills a new table, whatever becomes of the transaction.
    pub fn fill(&self, rows: Plan, target: Target, runner: &Runner) -> Result<u64> {
        Writer::open(self.binder(runner), vec![rows], vec![target])?.run(None, runner)
    }
}

struct Writer {
    reading: Reading,
    is_endless: bool,
    targets: Vec<Target>,
    /// By the first output with their path.
    files: BTreeMap<usize, FileSink>,
    /// For each table, the rows that are not committed yet.
    changes: Vec<Changes>,
    writes: Writes,
    meter: Meter,
    count: u64,
}

/// The first of the targets with the path of one.
fn file_of(targets: &[Target], output: usize) -> usize {
    let path = |target: &Target| {
        if let Target::File(options, _) = target { options.get("path").map(String::from) } else { None }
    };
    targets.iter().position(|target| path(target) == path(&targets[output])).unwrap_or(output)
}

impl Writer {
    fn open(binder: Binder, plans: Vec<Plan>, targets: Vec<Target>) -> Result<Writer> {
        let (is_endless, mut files) = (plans.iter().any(Plan::is_endless), BTreeMap::new());
        for (output, (target, plan)) in
            targets.iter().zip(&plans).enumerate().filter(|(output, _)| file_of(&targets, *output) == *output)
        {
            if let Target::File(options, mode) = target {
                files.insert(
                    output,
                    FileSink::create(
                        options,
                        Arc::new(arrow::datatypes::Schema::new(plan.fields())),
                        *mode,
                        is_endless,
                    )?,
                );
            }
        }
        let (changes, writes) = (vec![vec![]; targets.len()], Writes::default());
        let meter = binder.runner.write_meter();
        Ok(Writer { reading: binder.open(plans)?, is_endless, targets, files, changes, writes, meter, count: 0 })
    }

    fn run(mut self, transaction: Option<&mut Transaction>, runner: &Runner) -> Result<u64> {
        loop {
            match self.reading.step()? {
                Step::Rows(output, batch) => self.take(output, batch, runner)?,
                Step::Idle => continue,
                Step::End => break,
            }
            if self.is_endless && !self.reading.has_rows() {
                self.commit(None, runner)?;
            }
        }
        // Stopping is the only end that an endless job has. Any other would leave a result that only looks whole.
        if !self.is_endless {
            self.reading.refuse_if_stopped()?;
            self.commit(transaction, runner)?;
        }
        self.files.into_values().try_for_each(FileSink::finish).map(|()| self.count)
    }

    fn take(&mut self, output: usize, batch: RecordBatch, runner: &Runner) -> Result<()> {
        runner.runtime.activity.rows_out.fetch_add(batch.num_rows() as u64, Relaxed);
        self.count += batch.num_rows() as u64;
        let Target::Stored(entry, _) = &self.targets[output] else {
            return self.files.get_mut(&file_of(&self.targets, output)).map_or(Ok(()), |file| file.write(&batch));
        };
        let own = entry.columns()?;
        let (ops, columns) = batch.columns().split_at(batch.num_columns() - own.fields.len());
        let bytes = match &entry.body {
            Body::Table(table, _) => {
                let mut rows = rows_of(
                    table,
                    own,
                    &Vec::from_iter(table.layout.order.iter().map(|column| columns[*column].clone())),
                    1,
                )?;
                let ops = ops.iter().flat_map(|ops| arrow::array::as_string_array(ops).iter());
                rows.iter_mut().zip(ops).filter(|(_, op)| *op == Some("-")).for_each(|((_, diff), _)| *diff = -1);
                let bytes = changes_bytes(&rows);
                self.changes[output].append(&mut rows);
                bytes
            }
            Body::Stream(stream, _) => {
                columns
                    .iter()
                    .enumerate()
                    .try_for_each(|(column, values)| refuse_null(&entry.name, own, column, values.null_count() > 0))?;
                let bytes = batch.columns().iter().map(|column| column_bytes(column)).sum();
                self.writes.push(stream, [batch]);
                bytes
            }
            _ => return Err(Error::internal("a target is not stored")),
        };
        self.meter.set(self.meter.size() + Size::pinned(bytes))
    }

    fn commit(&mut self, transaction: Option<&mut Transaction>, runner: &Runner) -> Result<()> {
        if self.targets.iter().all(|target| matches!(target, Target::File(..))) {
            return Ok(());
        }
        let mut writes = std::mem::take(&mut self.writes);
        let locked = transaction
            .is_none()
            .then(|| writes.wait_for_room(runner).and_then(|()| runner.lock_writes()))
            .transpose()?;
        for (target, changes) in self.targets.iter().zip(&mut self.changes) {
            let (Target::Stored(entry, on_conflict), mut changes) = (target, std::mem::take(changes)) else { continue };
            if entry.dropped.load(Relaxed) {
                return Err(Error::query(format!("\"{}\" has been dropped", entry.name)).coded("42P01"));
            }
            let Body::Table(table, own) = &entry.body else { continue };
            if let Some(on_conflict) = on_conflict {
                let pending =
                    transaction.as_ref().and_then(|own| own.uncommitted().remove(&table.id)).unwrap_or_default();
                let (rows, given) = (runner.runtime.views.world().snapshot(table.id)?.with(&pending), changes.len());
                changes = resolve(changes, &rows, on_conflict, |row| check_row(table, own, row))?;
                self.count -= (given - changes.iter().filter(|(_, diff)| *diff > 0).count()) as u64;
            }
            writes.change(table, changes);
        }
        match (transaction, locked) {
            (Some(transaction), _) => transaction.add(writes, runner)?,
            (None, locked) => locked.map_or(Ok(()), |locked| writes.commit(runner, &locked))?,
        }
        self.meter.set(Size::default())
    }
}

fn refuse_null(table: &str, own: &Columns, column: usize, has_null: bool) -> Result<()> {
    let refusal = || {
        Error::data(format!("column \"{}\" of \"{table}\" cannot be NULL", own.fields[column].name())).coded("23502")
    };
    if has_null && !own.fields[column].is_nullable() { Err(refusal()) } else { Ok(()) }
}

fn check_row(table: &Arrangement, own: &Columns, row: &[u8]) -> Result<()> {
    table
        .layout
        .order
        .iter()
        .zip(row::values(row))
        .try_for_each(|(column, value)| refuse_null(&table.name, own, *column, row::is_null(value)))
}

/// The rows of a table, given in the order of its layout.
pub fn rows_of(table: &Arrangement, own: &Columns, columns: &[ArrayRef], diff: Diff) -> Result<Changes> {
    table
        .layout
        .order
        .iter()
        .zip(columns)
        .try_for_each(|(column, values)| refuse_null(&table.name, own, *column, values.null_count() > 0))?;
    let mut changes = Changes::with_capacity(columns[0].len());
    codec::encode(columns, columns[0].len(), |row| changes.push((Row::new(row), diff)))?;
    Ok(changes)
}

/// The changes that new rows make, each in turn, where their keys may be taken.
fn resolve(
    mut rows: Changes,
    table: &Snapshot,
    on_conflict: &OnConflict,
    check: impl Fn(&[u8]) -> Result<()>,
) -> Result<Changes> {
    let (mut changes, mut found) = (vec![], vec![]);
    // The row that each key has been given, and the last round that it was in.
    let mut written: HashMap<Row, (Option<Row>, usize)> = HashMap::new();
    for round in 1.. {
        let mut conflicts: Vec<(Row, Row)> = vec![];
        for (row, _) in std::mem::take(&mut rows) {
            let key = row::split(&row, table.layout.keys).0;
            let (current, last) = written.entry(Row::new(key)).or_insert_with(|| {
                table.find(key, &mut found);
                (found.first().map(|(value, _)| Row::joined(key, value)), 0)
            });
            match (&*current, on_conflict) {
                (None, _) => changes.push((current.insert(row).clone(), 1)),
                (Some(_), OnConflict::Nothing) => {}
                _ if std::mem::replace(last, round) == round => rows.push((row, 1)),
                (Some(old), _) => conflicts.push((old.clone(), Row::joined(old, &row))),
            }
        }
        let (OnConflict::Update(mapper), false) = (on_conflict, conflicts.is_empty()) else { break };
        let mut updates = vec![];
        mapper
            .run(conflicts.len(), |at| &conflicts[at].1, |at, row| updates.push((at, Row::new(row))))?
            .pop()
            .map_or(Ok(()), |(_, error)| Err(error))?;
        for (at, new) in updates {
            check(&new)?;
            let (old, key) = (&conflicts[at].0, row::split(&conflicts[at].0, table.layout.keys).0);
            written.entry(Row::new(key)).or_default().0 = Some(new.clone()).filter(|new| new.starts_with(key));
            changes.extend([(old.clone(), -1), (new, 1)]);
        }
    }
    Ok(changes)
}
