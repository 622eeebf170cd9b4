//! Transactions. Every statement runs in one: the session's open transaction, or one of its own.
//!
//! A statement reads the latest commit, or under REPEATABLE READ the transaction's snapshot, and over it the
//! transaction's own writes. It then locks the rows that it changes, until the transaction ends, and checks them
//! against the latest commit. If another transaction has changed one since it was read, the statement runs again with
//! its locks, or under REPEATABLE READ fails.

mod catalog;
mod check;
mod commit;
mod work;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arrow::array::RecordBatch;
use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_exec::columns::column_bytes;
use tailrace_exec::memory::{Meter, Size};
use tailrace_sql::{AccessMode, Isolation, TransactionModes};
use tailrace_storage::Edit;
use tailrace_views::{ArrangementSnapshot, ChangeSet, KeySet, Snapshot};

pub use self::catalog::{CatalogChange, Undo};
pub use self::check::concurrent_update;
use self::check::{has_removed, refuse_duplicates};
use self::commit::{Committer, UNINTERRUPTED};
use self::work::{StreamWrites, Work, refuse_dropped};
use crate::catalog::{Body, Catalog, Entry, Overlay, SharedCatalog};
use crate::recovery::EntryRecord;
use crate::runtime::Runtime;
use crate::runtime::context::StatementContext;
use crate::runtime::locks::{Lock, LockOwner};
use crate::tables::version::TableVersion;

const MOST_SAVEPOINTS: usize = 1000;

/// The uncommitted changes to each table, by the id of its arrangement.
pub type Uncommitted = HashMap<u64, ChangeSet>;

/// What a transaction spans.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// The statements from `BEGIN` to `COMMIT`.
    Block,
    /// One statement outside a block.
    Statement,
    /// One commit of a job. An interruption asks a job for a last commit, so it does not stop that.
    Job,
}

/// What has come of trying to lock rows that a statement has read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    /// The rows are locked, and are as they were read.
    Current,
    /// The rows are locked, but another transaction has changed one since.
    Stale,
    /// Another transaction has locked one.
    Busy,
}

pub struct Transaction {
    pub scope: Scope,
    pub locks: LockOwner,
    /// This is never held while the transaction waits for a lock.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    work: Work,
    modes: TransactionModes,
    savepoints: Vec<Savepoint>,
    has_failed: bool,
    /// Whether a statement has read or written rows, and under REPEATABLE READ the snapshot of that moment.
    has_begun: bool,
    snapshot: Option<Arc<Snapshot>>,
    meter: Option<Meter>,
}

#[derive(Clone, Default)]
struct Savepoint {
    name: String,
    work: Work,
    locks: Vec<Lock>,
    access: Option<AccessMode>,
}

impl State {
    /// Counts the uncommitted rows against the memory limit.
    fn measure(&mut self, context: &StatementContext) -> Result<()> {
        const ALWAYS_ALLOWED_BYTES: usize = 64 << 10;
        match self.work.size_bytes() {
            bytes if bytes < ALWAYS_ALLOWED_BYTES && self.meter.is_none() => Ok(()),
            bytes => self.meter.get_or_insert_with(|| context.write_meter()).set(Size::pinned(bytes)),
        }
    }

    fn find_savepoint(&self, name: &str) -> Result<usize> {
        let missing = || Error::query(format!("savepoint \"{name}\" does not exist")).coded("3B001").near(name);
        self.savepoints.iter().rposition(|savepoint| savepoint.name == name).ok_or_else(missing)
    }
}

impl Transaction {
    pub fn new(runtime: &Runtime, scope: Scope) -> Transaction {
        Transaction { scope, locks: LockOwner::new(&runtime.locks, scope == Scope::Job), state: Mutex::default() }
    }

    /// Returns the flag that stops a statement's work in this transaction.
    pub fn interrupt<'a>(&self, context: &'a StatementContext) -> &'a AtomicBool {
        if self.scope == Scope::Job { &UNINTERRUPTED } else { context.interrupt() }
    }

    pub fn modes(&self) -> TransactionModes {
        self.state.lock().modes
    }

    /// Changes the modes that are named. As in PostgreSQL, they can only be narrowed once rows have been read.
    pub fn set_modes(&self, modes: TransactionModes) -> Result<()> {
        let mut state = self.state.lock();
        let (old, new) = (state.modes, modes.or(state.modes));
        let is_repeatable = |modes: TransactionModes| modes.isolation == Some(Isolation::RepeatableRead);
        let may_write_again = old.access == Some(AccessMode::ReadOnly) && new.access != old.access;
        if (state.has_begun || !state.savepoints.is_empty())
            && (is_repeatable(old) != is_repeatable(new) || may_write_again)
        {
            let message = "the isolation level and READ WRITE must be set before any query or savepoint";
            return Err(Error::query(message).hint("name them after BEGIN").coded("25001"));
        }
        state.modes = new;
        Ok(())
    }

    pub fn has_failed(&self) -> bool {
        self.state.lock().has_failed
    }

    pub fn has_work(&self) -> bool {
        !self.state.lock().work.is_empty()
    }

    pub fn changes_catalog(&self) -> bool {
        !self.state.lock().work.catalog.is_empty()
    }

    pub fn savepoint(&self, name: &str) -> Result<()> {
        let mut state = self.state.lock();
        if state.savepoints.len() >= MOST_SAVEPOINTS {
            return Err(Error::query(format!("a transaction has {MOST_SAVEPOINTS} savepoints at most")).coded("54000"));
        }
        let (work, access) = (state.work.clone(), state.modes.access);
        state.savepoints.push(Savepoint { name: name.into(), work, locks: self.locks.held(), access });
        Ok(())
    }

    /// Forgets a savepoint and those after it, and keeps what has been done since.
    pub fn release(&self, name: &str) -> Result<()> {
        let mut state = self.state.lock();
        let at = state.find_savepoint(name)?;
        state.modes.access = state.savepoints[at].access;
        state.savepoints.truncate(at);
        Ok(())
    }

    /// Undoes all that has been done since a savepoint, a failure included.
    pub fn rollback_to(&self, name: &str) -> Result<()> {
        let mut state = self.state.lock();
        let at = state.find_savepoint(name)?;
        let _later = state.savepoints.split_off(at + 1);
        (state.modes.access, state.has_failed) = (state.savepoints[at].access, false);
        drop(state);
        self.undo();
        Ok(())
    }

    /// Marks the transaction as failed. What it has done since its last savepoint is undone at once, so that nobody
    /// waits for those locks.
    pub fn fail(&self) {
        self.state.lock().has_failed = true;
        self.undo();
    }

    fn undo(&self) {
        let mut state = self.state.lock();
        let Savepoint { work, locks, .. } = state.savepoints.last().cloned().unwrap_or_default();
        let (bytes, undone) = (work.size_bytes(), std::mem::replace(&mut state.work, work));
        if let Some(meter) = &mut state.meter {
            meter.record(Size::pinned(bytes));
        }
        drop(state);
        self.locks.release_since(locks);
        drop(undone);
    }

    /// Notes that a statement reads rows. Under REPEATABLE READ, returns the snapshot that it must read.
    pub fn begin_reading(&self, context: &StatementContext) -> Result<Option<Arc<Snapshot>>> {
        let mut state = self.state.lock();
        if state.modes.isolation == Some(Isolation::RepeatableRead) && state.snapshot.is_none() {
            state.snapshot = Some(context.runtime.views.snapshot(None, context.interrupt())?.into());
        }
        state.has_begun = true;
        Ok(state.snapshot.clone())
    }

    pub fn uncommitted(&self) -> Uncommitted {
        let work = &self.state.lock().work;
        let versions = work.tables.values().flat_map(|writes| writes.version.all());
        versions.map(|version| (version.id, work.changes_to(&version))).collect()
    }

    /// Returns a table's rows as of the latest commit, with the transaction's writes.
    pub fn latest_rows(&self, table: &TableVersion, context: &StatementContext) -> Result<ArrangementSnapshot> {
        let rows = context.runtime.views.read(table.id, self.interrupt(context))?;
        Ok(rows.with(&self.state.lock().work.changes_to(table)))
    }

    /// Under REPEATABLE READ, returns a table's rows as the transaction sees them.
    pub fn seen_rows(&self, table: &TableVersion, context: &StatementContext) -> Result<Option<ArrangementSnapshot>> {
        let Some(snapshot) = self.begin_reading(context)?.filter(|snapshot| snapshot.has(table.id)) else {
            return Ok(None);
        };
        Ok(Some(snapshot.read(table.id, context.interrupt())?.with(&self.state.lock().work.changes_to(table))))
    }

    /// Waits until the transaction alone may change the rows that have some keys.
    pub fn lock_keys(&self, table: &TableVersion, keys: KeySet, context: &StatementContext) -> Result<()> {
        match keys.is_empty() {
            true => Ok(()),
            false => context.lock(&self.locks, Lock { relation: table.table(), rows: Some(keys), is_exclusive: true }),
        }
    }

    /// Locks rows that a statement has read, which are given as their removal. `commits` is the number of commits that
    /// the table had before they were read.
    pub fn claim(
        &self,
        (table, commits): (&TableVersion, u64),
        rows: &ChangeSet,
        (is_exclusive, may_wait): (bool, bool),
        context: &StatementContext,
    ) -> Result<Claim> {
        if rows.is_empty() {
            return Ok(Claim::Current);
        }
        let lock = Lock { relation: table.table(), rows: Some(table.locked_keys(rows)), is_exclusive };
        if may_wait {
            context.lock(&self.locks, lock)?;
        } else if !self.locks.try_lock(lock) {
            return Ok(Claim::Busy);
        }
        let (latest, is_repeatable) = (self.latest_rows(table, context)?, self.state.lock().snapshot.is_some());
        match (latest.commits == commits && !is_repeatable) || has_removed(&latest, rows, context.interrupt())? {
            true => Ok(Claim::Current),
            false if is_repeatable => Err(concurrent_update(&table.name)),
            false => Ok(Claim::Stale),
        }
    }

    /// Adds changes to a table, after locking and checking them. The rows that they remove may have been claimed.
    pub fn write(
        &self,
        entry: &Entry,
        changes: ChangeSet,
        are_claimed: bool,
        context: &StatementContext,
    ) -> Result<()> {
        let ((version, _), interrupt) = (entry.table()?, self.interrupt(context));
        refuse_dropped(&entry.name, &entry.status)?;
        self.begin_reading(context)?;
        if version.is_unique || !are_claimed {
            self.lock_keys(version, version.locked_keys(&changes), context)?;
        }
        let mut state = self.state.lock();
        let writes = state.work.table(entry)?;
        let changes = version.convert(changes, &writes.version);
        let rows = context.runtime.views.read(writes.version.id, interrupt)?.with(&writes.changes);
        let are_checked = are_claimed && version.id == writes.version.id;
        if !are_checked && !has_removed(&rows, &changes, interrupt)? {
            return Err(concurrent_update(&entry.name));
        }
        refuse_duplicates(&writes.version, &rows, &changes, interrupt)?;
        let only_removes = changes.total() < 0;
        writes.changes.add(changes);
        // Deleting is always allowed, so that there is a way back under the limit.
        state.measure(context).or_else(|error| if only_removes { Ok(()) } else { Err(error) })
    }

    /// Adds rows for a stream, which it gets at the commit.
    pub fn push(&self, entry: &Arc<Entry>, batches: Vec<RecordBatch>, context: &StatementContext) -> Result<()> {
        let Body::Stream(stream, _) = &entry.body else { return Err(Error::internal("rows are pushed to no stream")) };
        refuse_dropped(&entry.name, &entry.status)?;
        let mut state = self.state.lock();
        let columns = batches.iter().flat_map(RecordBatch::columns);
        state.work.pushed_bytes += columns.map(|column| column_bytes(column)).sum::<usize>();
        let new = || StreamWrites { entry: entry.clone(), stream: stream.clone(), batches: vec![] };
        state.work.streams.entry(stream.id).or_insert_with(new).batches.extend(batches);
        state.measure(context)
    }

    /// Returns the transaction's changes to the catalog.
    pub fn overlay(&self) -> Overlay {
        self.state.lock().work.catalog.overlay.clone()
    }

    /// Returns the record that the transaction has given the entry that has a number, if it has given it one.
    pub fn record(&self, number: u64) -> Option<(EntryRecord, Option<RecordBatch>)> {
        self.state.lock().work.catalog.record(number)
    }

    /// Adds a change that has been checked against `catalog`.
    pub fn change_catalog(&self, change: CatalogChange, catalog: Catalog) -> Result<()> {
        let dependents = change.dependents(&catalog);
        drop(catalog);
        let work = &mut self.state.lock().work;
        for entry in &change.dropped {
            match &entry.body {
                Body::Table(version, _) => _ = work.tables.remove(&version.table()),
                Body::Stream(stream, _) => _ = work.streams.remove(&stream.id),
                _ => {}
            }
        }
        // The transaction's earlier writes to a table move to its new version.
        if let Some(entry) = change.added.first().filter(|entry| entry.table().is_ok() && !change.succeeded.is_empty())
        {
            work.table(entry)?;
        }
        work.catalog.push(change, dependents);
        Ok(())
    }

    /// Commits the transaction with the statement's completion record, unless it spans more than the statement.
    pub fn end_statement(&self, catalog: Option<&SharedCatalog>, context: &StatementContext) -> Result<()> {
        if self.scope == Scope::Block { Ok(()) } else { self.commit(context.completion_edits()?, catalog, context) }
    }

    /// Commits the transaction together with `edits`, and ends it. It may change `catalog` if that is given.
    pub fn commit(&self, edits: Vec<Edit>, catalog: Option<&SharedCatalog>, context: &StatementContext) -> Result<()> {
        let State { work, meter, savepoints, .. } = std::mem::take(&mut *self.state.lock());
        drop((meter, savepoints));
        let outcome = match work.is_empty() && edits.is_empty() {
            true => Ok(()),
            false => Committer { work, locks: &self.locks, catalog, interrupt: self.interrupt(context), context }
                .commit(edits),
        };
        self.locks.release_since(vec![]);
        outcome
    }
}
