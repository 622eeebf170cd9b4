//! One version of a stored table, from one `ALTER TABLE` to the next.
//!
//! A statement or a view that still holds an earlier version goes on with it. Its writes are widened to the latest
//! version, and each commit is narrowed to its version. Added columns come last in a row, so only the row's end
//! changes.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tailrace_common::Result;
use tailrace_storage::Edit;
use tailrace_views::row::{self, Row};
use tailrace_views::{Arrangement, Changes, consolidate};

use crate::recovery::Owner;
use crate::runtime::context::StatementContext;
use crate::tables::diffs;

#[derive(Clone)]
pub struct TableVersion {
    pub arrangement: Arc<Arrangement>,
    index: usize,
    history: Arc<TableHistory>,
}

struct TableHistory {
    /// The id of the first version's arrangement.
    id: u64,
    /// The table's owner in the state folder, and the name of the collection that has its rows.
    owner: Option<(Owner, String)>,
    /// Each version's arrangement, with the value that it appends to the rows of the version before.
    versions: Mutex<Vec<(Weak<Arrangement>, Row)>>,
}

impl std::ops::Deref for TableVersion {
    type Target = Arrangement;

    fn deref(&self) -> &Arrangement {
        &self.arrangement
    }
}

impl TableVersion {
    pub fn first(arrangement: Arc<Arrangement>, owner: Option<&Owner>) -> TableVersion {
        let versions = Mutex::new(vec![(Arc::downgrade(&arrangement), Row::new(&[]))]);
        let id = arrangement.id;
        let owner = owner.map(|owner| (owner.clone(), owner.collection("rows")));
        TableVersion { arrangement, index: 0, history: TableHistory { id, owner, versions }.into() }
    }

    /// Returns a version with one more column. No write reaches it until it [succeeds](TableVersion::succeed) this one.
    pub fn next(&self, arrangement: Arc<Arrangement>) -> TableVersion {
        TableVersion { arrangement, index: self.index + 1, ..self.clone() }
    }

    /// Makes this version the latest. `value` is what older rows have in its last column.
    pub fn succeed(&self, value: Row) {
        self.history.versions.lock().push((Arc::downgrade(&self.arrangement), value));
    }

    /// Returns an id that all versions of the table share.
    pub fn table(&self) -> u64 {
        self.history.id
    }

    /// Returns the versions that are still in use, oldest first.
    pub fn all(&self) -> Vec<TableVersion> {
        let version = |(index, (arrangement, _)): (usize, &(Weak<Arrangement>, Row))| {
            Some(TableVersion { arrangement: arrangement.upgrade()?, index, history: self.history.clone() })
        };
        self.history.versions.lock().iter().enumerate().filter_map(version).collect()
    }

    pub fn latest(&self) -> TableVersion {
        self.all().pop().unwrap_or_else(|| self.clone())
    }

    /// Converts changes to this version into changes to `other`.
    pub fn convert(&self, mut changes: Changes, other: &TableVersion) -> Changes {
        if other.index == self.index {
            return changes;
        }
        let versions = self.history.versions.lock();
        let added = Vec::from_iter(
            versions.iter().take(other.index + 1).skip(self.index + 1).flat_map(|(_, value)| value.to_vec()),
        );
        let width = self.layout.types.len().min(other.layout.types.len());
        changes.iter_mut().for_each(|(row, _)| *row = Row::joined(row::split(row, width).0, &added));
        consolidate(&mut changes);
        changes
    }

    /// Returns the edits that log `changes`. If they `are_all` the table's rows, they replace what the log has.
    pub fn edits(&self, changes: &Changes, are_all: bool) -> Result<Vec<Edit>> {
        let Some((_, collection)) = &self.history.owner else { return Ok(vec![]) };
        let batches = diffs::batches(changes, &self.layout.positions())?;
        let changes = batches.into_iter().map(|batch| Edit::change(collection, batch));
        Ok(are_all.then(|| Edit::clear(collection)).into_iter().chain(changes).collect())
    }

    /// Commits the version's first rows to its arrangement, without logging them.
    pub fn fill(&self, mut rows: Changes, context: &StatementContext) -> Result<()> {
        consolidate(&mut rows);
        let mut committer = context.runtime.views.committer(context.interrupt())?;
        committer.change(self.id, rows, Some(self.layout.keys));
        committer.commit()
    }

    /// Fills the table with the rows that the log has.
    pub fn restore(&self, context: &StatementContext) -> Result<()> {
        let Some((owner, collection)) = &self.history.owner else { return Ok(()) };
        self.fill(diffs::changes(owner.take(collection)?.batches, &self.layout.order)?, context)
    }
}
