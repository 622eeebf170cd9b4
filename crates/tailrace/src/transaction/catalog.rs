//! A transaction's changes to the catalog. Only it sees them until it commits, and they are checked again then.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::RecordBatch;
use parking_lot::Mutex;
use tailrace_common::Result;
use tailrace_storage::Edit;

use crate::catalog::{Body, Catalog, Entry, Overlay, SharedCatalog, changed_meanwhile};
use crate::recovery::EntryRecord;

/// What one `CREATE`, `ALTER` or `DROP` does.
#[derive(Default)]
pub struct CatalogChange {
    pub dropped: Vec<Arc<Entry>>,
    /// The new entries. The first is the one that the statement names.
    pub added: Vec<Arc<Entry>>,
    /// The entries that those succeed. The first is the one that the statement names.
    pub succeeded: Vec<Arc<Entry>>,
    /// The record of the first new entry, with the columns of a `CREATE TABLE AS`.
    pub record: Option<(EntryRecord, Option<RecordBatch>)>,
    /// The numbers whose values and collections leave the state folder, and the other edits to it.
    pub forgotten: Vec<u64>,
    pub edits: Vec<Edit>,
    pub undo: Undo,
}

/// Takes back what a statement has done outside the catalog, when this is dropped, unless it has been committed.
#[derive(Default)]
pub struct Undo(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Undo {
    pub fn new(undo: impl FnOnce() + Send + 'static) -> Undo {
        Undo(Mutex::new(Some(Box::new(undo))))
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        if let Some(undo) = self.0.get_mut().take() {
            undo();
        }
    }
}

/// A change, with the entries that depended on those that it removes when it was made.
struct CheckedChange {
    change: CatalogChange,
    dependents: Vec<Arc<Entry>>,
    is_kept: AtomicBool,
}

/// An entry that is rolled back counts as dropped, for the jobs and the subscribers that have it.
impl Drop for CheckedChange {
    fn drop(&mut self) {
        if !self.is_kept.load(Relaxed) && self.change.succeeded.is_empty() {
            self.change.added.iter().for_each(|entry| entry.mark_dropped());
        }
    }
}

impl CatalogChange {
    fn removed(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.dropped.iter().chain(&self.succeeded)
    }

    /// Returns the entries that depend on those which the change removes.
    pub fn dependents(&self, catalog: &Catalog) -> Vec<Arc<Entry>> {
        self.removed().flat_map(|entry| catalog.dependents(entry)).collect()
    }
}

impl CheckedChange {
    /// Fails if another transaction has changed what the change depends on.
    fn check(&self, catalog: &Catalog) -> Result<()> {
        let CheckedChange { change, dependents, .. } = self;
        let used = change.added.first().into_iter().flat_map(|entry| &entry.uses);
        let gone = change.removed().chain(used).find(|entry| !catalog.has(entry));
        let mut holders = change.added.iter().filter_map(|entry| catalog.find(entry.session, &entry.name));
        let now = change.dependents(catalog);
        let new_dependent = now.iter().find(|entry| !dependents.iter().any(|known| Arc::ptr_eq(known, entry)));
        let lost_dependent = dependents.iter().find(|entry| !change.succeeded.is_empty() && !catalog.has(entry));
        let holder = holders.find(|holder| !change.removed().any(|removed| Arc::ptr_eq(removed, holder)));
        gone.or(holder).or(new_dependent).or(lost_dependent).map_or(Ok(()), |entry| Err(changed_meanwhile(&entry.name)))
    }
}

/// The changes of one transaction, in order.
#[derive(Clone, Default)]
pub struct CatalogDraft {
    changes: Vec<Arc<CheckedChange>>,
    pub overlay: Overlay,
}

impl CatalogDraft {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    fn changes(&self) -> impl Iterator<Item = &CatalogChange> {
        self.changes.iter().map(|checked| &checked.change)
    }

    /// Adds a change, which was made with the catalog in which its entries had these `dependents`.
    pub fn push(&mut self, change: CatalogChange, dependents: Vec<Arc<Entry>>) {
        self.overlay.amend(&change.dropped, &change.added);
        self.changes.push(Arc::new(CheckedChange { change, dependents, is_kept: false.into() }));
    }

    /// Returns the record that the transaction has last given the entry that has a number.
    pub fn record(&self, number: u64) -> Option<(EntryRecord, Option<RecordBatch>)> {
        let records = self.changes().filter_map(|change| change.record.as_ref());
        records.filter(|(record, _)| record.number == number).last().cloned()
    }

    /// Returns the entries that are dropped or succeeded.
    pub fn removed(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.changes().flat_map(CatalogChange::removed)
    }

    /// Fails if the changes no longer fit the committed catalog.
    pub fn check(&self, catalog: &SharedCatalog) -> Result<()> {
        let mut catalog = catalog.lock();
        self.changes.iter().try_for_each(|checked| {
            checked.check(&catalog)?;
            catalog.overlay.amend(&checked.change.dropped, &checked.change.added);
            Ok(())
        })
    }

    /// Returns the numbers that the state folder forgets, and the edits that it makes after that.
    pub fn edits(&self) -> Result<(Vec<u64>, Vec<Edit>)> {
        let (mut forgotten, mut edits) = (vec![], vec![]);
        for change in self.changes() {
            forgotten.extend(change.dropped.iter().filter_map(|entry| entry.number).chain(change.forgotten.clone()));
            let stored = change.dropped.iter().filter(|entry| entry.session.is_none());
            edits.extend(stored.map(|entry| Edit::remove(&EntryRecord::key(&entry.name))));
            edits.extend(change.edits.iter().cloned());
            if let Some((record, columns)) = &change.record {
                edits.push(Edit::put(&EntryRecord::key(&record.name), record, vec![])?.with(columns.clone()));
            }
        }
        Ok((forgotten, edits))
    }

    /// Keeps what the statements have done outside the catalog, since the changes are in the log.
    pub fn keep(&self) {
        for checked in &self.changes {
            checked.is_kept.store(true, Relaxed);
            *checked.change.undo.0.lock() = None;
        }
    }

    /// Makes the changes in the committed catalog.
    pub fn apply(&self, catalog: &SharedCatalog) {
        let mut catalog = catalog.lock();
        let mut replaced = vec![];
        for CatalogChange { dropped, added, succeeded, .. } in self.changes() {
            match (succeeded.first(), added.first().map(|entry| &entry.body)) {
                // The subscribers of a table stay with its earlier version, and so get every commit.
                (Some(_), Some(Body::Table(table, _))) => table.succeed(),
                (Some(_), _) => added.iter().for_each(|new| *new.status.successor.lock() = new.scanned().cloned()),
                (None, _) => {}
            }
            replaced.extend(catalog.amend(dropped, added.clone()));
        }
        drop((catalog, replaced));
    }
}
