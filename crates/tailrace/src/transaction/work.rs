//! What a transaction has done and not committed. A copy shares the rows, so a savepoint is cheap.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::RecordBatch;
use tailrace_common::{Error, Result};
use tailrace_views::ChangeSet;

use super::catalog::CatalogDraft;
use crate::catalog::{Entry, EntryStatus};
use crate::tables::stream::Stream;
use crate::tables::version::TableVersion;

#[derive(Clone, Default)]
pub struct Work {
    /// The changes to each table, by the id that its versions share.
    pub tables: BTreeMap<u64, TableWrites>,
    /// The rows for each stream, by its id.
    pub streams: BTreeMap<u64, StreamWrites>,
    /// The memory of those rows.
    pub pushed_bytes: usize,
    pub catalog: CatalogDraft,
}

#[derive(Clone)]
pub struct TableWrites {
    pub version: TableVersion,
    pub status: Arc<EntryStatus>,
    pub changes: ChangeSet,
}

#[derive(Clone)]
pub struct StreamWrites {
    pub entry: Arc<Entry>,
    pub stream: Arc<Stream>,
    pub batches: Vec<RecordBatch>,
}

impl TableWrites {
    /// Widens the changes to the later of `version` and the latest committed one. Returns true if that is a new one.
    pub fn upgrade(&mut self, version: &TableVersion) -> bool {
        let latest = version.latest();
        let is_new = latest.is_after(&self.version);
        if is_new {
            self.changes = self.version.convert(std::mem::take(&mut self.changes), &latest);
            self.version = latest;
        }
        is_new
    }
}

/// Fails if another transaction has dropped a table or a stream that this one writes to.
pub fn refuse_dropped(name: &str, status: &EntryStatus) -> Result<()> {
    match status.dropped.load(Relaxed) {
        true => Err(Error::query(format!("\"{name}\" has been dropped")).coded("42P01")),
        false => Ok(()),
    }
}

impl Work {
    pub fn is_empty(&self) -> bool {
        self.tables.is_empty() && self.streams.is_empty() && self.catalog.is_empty()
    }

    pub fn size_bytes(&self) -> usize {
        self.pushed_bytes + self.tables.values().map(|table| table.changes.size_bytes()).sum::<usize>()
    }

    /// Returns the changes to an entry's table, in its latest version.
    pub fn table(&mut self, entry: &Entry) -> Result<&mut TableWrites> {
        let (version, _) = entry.table()?;
        let new =
            || TableWrites { version: version.clone(), status: entry.status.clone(), changes: ChangeSet::default() };
        let writes = self.tables.entry(version.table()).or_insert_with(new);
        writes.upgrade(version);
        Ok(writes)
    }

    /// Returns the changes to a table, in the layout of one of its versions.
    pub fn changes_to(&self, version: &TableVersion) -> ChangeSet {
        let writes = self.tables.get(&version.table());
        writes.map(|writes| writes.version.convert(writes.changes.clone(), version)).unwrap_or_default()
    }
}
