//! Commits a transaction's work: to the log, then to tables and the catalog, and then to streams.
//!
//! Nothing is visible before it is on the disk. Row locks keep writers of the same rows apart until then, and changes to
//! other rows commute, so commits to tables need no order among themselves. No lock is held for all writers.
//!
//! A commit that pushes rows also takes their results into the views that read only pushed streams, as one more commit
//! of the view layer. It holds those views' jobs meanwhile, so that each has all of a commit's rows or none.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tailrace_common::Result;
use tailrace_storage::Edit;
use tailrace_views::Commit;

use super::check::{concurrent_update, has_removed, refuse_duplicates};
use super::work::{TableWrites, Work, refuse_dropped};
use crate::catalog::{Body, SharedCatalog};
use crate::interrupt::refuse_if_interrupted;
use crate::recovery::group_commit::edits_of;
use crate::runtime::context::StatementContext;
use crate::runtime::locks::{Lock, LockOwner};
use crate::runtime::{Ingestion, PushedJob};

/// A commit with more changes than this encodes them itself, so that it does not hold up its group.
const MOST_GROUPED_ROWS: usize = 1024;

/// The flag of a step that must not be interrupted.
pub static UNINTERRUPTED: AtomicBool = AtomicBool::new(false);

pub struct Committer<'a> {
    pub work: Work,
    pub locks: &'a LockOwner,
    /// The catalog, if the work may change it.
    pub catalog: Option<&'a SharedCatalog>,
    /// The flag that stops the commit, until it is logged.
    pub interrupt: &'a AtomicBool,
    pub context: &'a StatementContext,
}

impl Committer<'_> {
    /// Commits the work together with `edits`. If this fails, nothing has been committed, unless the disk has failed.
    pub fn commit(mut self, edits: Vec<Edit>) -> Result<()> {
        let views = &self.context.runtime.views;
        self.wait_for_room()?;
        let to_save = self.lock()?;
        self.check()?;
        let readers = self.readers();
        for lookup in readers.iter().flat_map(|job| &job.lookups) {
            // A view that has been dropped meanwhile is no longer looked up in.
            views.catch_up(*lookup, self.interrupt).or_else(|_| refuse_if_interrupted(self.interrupt))?;
        }
        let is_mixed = !readers.is_empty() && !self.work.tables.is_empty();
        let _gate = is_mixed.then(|| views.close_gate(self.interrupt)).transpose()?;
        self.take_results(&to_save, || {}, |ingestion, commit| ingestion.save(commit));
        let ends = self.log(edits)?;

        let mut commit = Commit::default();
        for TableWrites { version, changes, .. } in self.work.tables.values() {
            for other in version.all() {
                commit.change_table(other.id, version.convert(changes.clone(), &other));
            }
        }
        let looked_up = views.commit(commit);
        if let Some(catalog) = self.catalog.filter(|_| !self.work.catalog.is_empty()) {
            self.work.catalog.apply(catalog);
        }
        self.wait_for_lookups(looked_up, if is_mixed { &UNINTERRUPTED } else { self.context.interrupt() });
        if !ends.is_empty() {
            let deliver = || self.work.streams.values().zip(ends).for_each(|(writes, end)| writes.stream.deliver(end));
            let looked_up = self.take_results(&readers, deliver, |ingestion, commit| ingestion.drain(commit));
            self.wait_for_lookups(looked_up, self.context.interrupt());
        }
        Ok(())
    }

    /// Returns the jobs of views over pushed streams for which `holds` is true.
    fn jobs(&self, holds: impl Fn(&PushedJob) -> bool) -> Vec<Arc<PushedJob>> {
        let jobs = self.context.runtime.pushed_jobs.lock();
        jobs.iter().filter(|job| job.ingestion.strong_count() > 0 && holds(job)).cloned().collect()
    }

    /// Returns those of them that read a stream which the commit pushes to.
    fn readers(&self) -> Vec<Arc<PushedJob>> {
        self.jobs(|job| job.streams.iter().any(|stream| self.work.streams.contains_key(stream)))
    }

    /// Waits until the readers of all that is written have room for more. It holds no relation's lock meanwhile, since
    /// those readers may be writers too.
    fn wait_for_room(&self) -> Result<()> {
        let (views, interrupt) = (&self.context.runtime.views, self.context.interrupt());
        self.work.streams.values().try_for_each(|writes| writes.stream.wait_for_room(interrupt))?;
        let readers = self.readers();
        let tables = self.work.tables.values().flat_map(|writes| writes.version.all()).map(|version| version.id);
        let mut inputs = tables.chain(readers.iter().flat_map(|job| job.feeds.iter().copied()));
        inputs.try_for_each(|input| views.wait_for_room(input, interrupt))
    }

    /// Locks the relations that the commit changes: tables, then streams, and then the catalog. Returns the jobs that
    /// must take a checkpoint before the tables change.
    fn lock(&self) -> Result<Vec<Arc<PushedJob>>> {
        let (mut tables, mut streams) = (BTreeSet::new(), BTreeSet::new());
        for entry in self.work.catalog.removed() {
            match &entry.body {
                Body::Table(version, _) => _ = tables.insert(version.table()),
                Body::Stream(stream, _) => _ = streams.insert(stream.id),
                _ => {}
            }
        }
        let looks_up = |job: &PushedJob| {
            let mut versions = self.work.tables.values().flat_map(|writes| writes.version.all());
            !job.lookups.is_empty() && versions.any(|version| job.looked_up_inputs.contains(&version.id))
        };
        let to_save = if self.context.state().is_some() { self.jobs(looks_up) } else { vec![] };
        streams.extend(to_save.iter().flat_map(|job| &job.streams));
        // Another writer may deliver the rows for a stream, and that is right only if they are the whole commit.
        if self.work.streams.len() + self.work.tables.len() > 1 {
            streams.extend(self.work.streams.keys());
        }
        let written = [Vec::from_iter(self.work.tables.keys()), Vec::from_iter(self.work.streams.keys())];
        for (exclusive, written) in [tables, streams].iter().zip(written) {
            for relation in BTreeSet::from_iter(exclusive.iter().chain(written)) {
                self.context.lock(self.locks, Lock::on(*relation, exclusive.contains(relation)))?;
            }
        }
        if !self.work.catalog.is_empty() {
            self.context.lock(self.locks, Lock::on(Lock::CATALOG, true))?;
        }
        Ok(to_save)
    }

    /// Fails if the work no longer fits what others have committed, or the memory limit.
    fn check(&mut self) -> Result<()> {
        let runtime = &self.context.runtime;
        if let Some(catalog) = self.catalog.filter(|_| !self.work.catalog.is_empty()) {
            self.work.catalog.check(catalog)?;
        }
        self.work.streams.values().try_for_each(|writes| refuse_dropped(&writes.entry.name, &writes.entry.status))?;
        for writes in self.work.tables.values_mut() {
            refuse_dropped(&writes.version.name, &writes.status)?;
            if writes.upgrade(&writes.version.clone()) {
                let rows = runtime.views.read(writes.version.id, self.interrupt)?;
                if !has_removed(&rows, &writes.changes, self.interrupt)? {
                    return Err(concurrent_update(&writes.version.name));
                }
                refuse_duplicates(&writes.version, &rows, &writes.changes, self.interrupt)?;
            }
            // A write that adds no rows is always taken, so that there is a way back under the limit.
            if runtime.memory.is_full() && writes.changes.total() > 0 {
                let mut readers = runtime.views.arrangements();
                readers.retain(|arrangement| arrangement.reads(writes.version.id));
                readers.iter().for_each(|arrangement| _ = runtime.views.measure(arrangement.id));
                readers.iter().try_for_each(|arrangement| arrangement.check_memory())?;
            }
        }
        Ok(())
    }

    /// Logs the work, and waits for the disk. Returns the position after the new rows of each stream.
    fn log(&self, extra: Vec<Edit>) -> Result<Vec<u64>> {
        let Work { tables, streams, catalog, .. } = &self.work;
        let changed = tables.values().filter(|writes| !writes.changes.is_empty());
        let rows = Vec::from_iter(changed.filter_map(|writes| writes.version.logged(&writes.changes)));
        let is_small = rows.iter().map(|logged| logged.changes.len()).sum::<usize>() <= MOST_GROUPED_ROWS;
        let state = self.context.state();
        refuse_if_interrupted(self.interrupt)?;
        if is_small && streams.is_empty() && catalog.is_empty() && extra.is_empty() {
            let state = state.filter(|_| !rows.is_empty());
            return state.map_or(Ok(()), |state| state.group_commit.commit(rows, &state.store)).map(|()| vec![]);
        }
        let (forgotten, mut edits) = catalog.edits()?;
        edits.extend(edits_of(rows, self.interrupt)?.into_iter().chain(extra));
        let mut tails = Vec::from_iter(streams.values().map(|writes| writes.stream.tail()));
        edits
            .extend(streams.values().zip(&tails).flat_map(|(writes, tail)| writes.stream.edits(tail, &writes.batches)));
        let ticket = state.map(|state| match forgotten.is_empty() {
            true => state.store.append(edits),
            false => state.forget(&forgotten, edits),
        });
        let ticket = ticket.transpose()?;
        catalog.keep();
        let ends = streams.values().zip(&mut tails).map(|(writes, tail)| tail.append(writes.batches.clone())).collect();
        drop(tails);
        state.zip(ticket).map_or(Ok(()), |(state, ticket)| state.store.sync(ticket)).map(|()| ends)
    }

    /// Locks some jobs, calls `first`, and commits what `take` takes from each. Returns the arrangements that this
    /// changes and that jobs look rows up in.
    fn take_results(
        &self,
        jobs: &[Arc<PushedJob>],
        first: impl FnOnce(),
        take: impl Fn(&mut dyn Ingestion, &mut Commit),
    ) -> Vec<u64> {
        let ingestions = Vec::from_iter(jobs.iter().filter_map(|job| job.ingestion.upgrade()));
        let mut locked = Vec::from_iter(ingestions.iter().map(|ingestion| ingestion.lock()));
        first();
        let mut commit = Commit::default();
        locked.iter_mut().for_each(|ingestion| take(&mut **ingestion, &mut commit));
        if locked.is_empty() { vec![] } else { self.context.runtime.views.commit(commit) }
    }

    /// Waits until the arrangements that jobs look rows up in have the commit. It has been made whatever happens here.
    fn wait_for_lookups(&self, arrangements: Vec<u64>, interrupt: &AtomicBool) {
        arrangements.into_iter().for_each(|id| _ = self.context.runtime.views.catch_up(id, interrupt));
    }
}
