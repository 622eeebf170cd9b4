//! One version of a stored table, from one `ALTER TABLE` to the next.
//!
//! A statement or a view that still holds an earlier version goes on with it. Its writes are widened to the latest
//! version, and each commit is narrowed to its version. Added columns come last in a row, so only the row's end
//! changes.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tailrace_common::Result;
use tailrace_views::row::{self, Row};
use tailrace_views::{Arrangement, ChangeSet, Commit, KeySet, Sorter};

use crate::recovery::group_commit::LoggedChanges;
use crate::recovery::{Owner, diffs};
use crate::runtime::context::StatementContext;

#[derive(Clone)]
pub struct TableVersion {
    pub arrangement: Arc<Arrangement>,
    /// For each `ALTER TABLE` so far, the value that it appended to the rows before it.
    added: Arc<[Row]>,
    history: Arc<TableHistory>,
}

struct TableHistory {
    /// The id of the first version's arrangement, and the number of columns in its key.
    id: u64,
    keys: usize,
    /// The table's owner in the state folder, and the name of the collection that has its rows.
    owner: Option<(Owner, Arc<str>)>,
    versions: Mutex<Vec<CommittedVersion>>,
}

/// A version's arrangement and its added values.
type CommittedVersion = (Weak<Arrangement>, Arc<[Row]>);

impl std::ops::Deref for TableVersion {
    type Target = Arrangement;

    fn deref(&self) -> &Arrangement {
        &self.arrangement
    }
}

impl TableVersion {
    pub fn first(arrangement: Arc<Arrangement>, owner: Option<&Owner>) -> TableVersion {
        let versions = Mutex::new(vec![(Arc::downgrade(&arrangement), Arc::default())]);
        let owner = owner.map(|owner| (owner.clone(), owner.collection("rows").into()));
        let history = TableHistory { id: arrangement.id, keys: arrangement.layout.keys, owner, versions };
        TableVersion { arrangement, added: Arc::default(), history: history.into() }
    }

    /// Returns a version with one more column, in which older rows have `value`. No other transaction's write reaches
    /// it until it [succeeds](TableVersion::succeed) this one.
    pub fn next(&self, arrangement: Arc<Arrangement>, value: Row) -> TableVersion {
        TableVersion { arrangement, added: self.added.iter().cloned().chain([value]).collect(), ..self.clone() }
    }

    /// Makes this version the latest.
    pub fn succeed(&self) {
        self.history.versions.lock().push((Arc::downgrade(&self.arrangement), self.added.clone()));
    }

    /// Returns the value that older rows have in the column that this version adds.
    pub fn last_value(&self) -> &[u8] {
        self.added.last().map_or(&[], |value| value)
    }

    /// Returns an id that all versions of the table share.
    pub fn table(&self) -> u64 {
        self.history.id
    }

    /// Returns this version and the committed ones that are still in use, oldest first.
    pub fn all(&self) -> Vec<TableVersion> {
        let version = |(arrangement, added): &(Weak<Arrangement>, Arc<[Row]>)| {
            Some(TableVersion {
                arrangement: arrangement.upgrade()?,
                added: added.clone(),
                history: self.history.clone(),
            })
        };
        let mut all = Vec::from_iter(self.history.versions.lock().iter().filter_map(version));
        if all.iter().all(|version| version.id != self.id) {
            all.push(self.clone());
        }
        all
    }

    pub fn latest(&self) -> TableVersion {
        self.all().pop().unwrap_or_else(|| self.clone())
    }

    /// Returns true if this version has more columns than another.
    pub fn is_after(&self, other: &TableVersion) -> bool {
        self.added.len() > other.added.len()
    }

    /// Converts changes to this version into changes to `other`.
    pub fn convert(&self, changes: ChangeSet, other: &TableVersion) -> ChangeSet {
        if other.id == self.id || changes.is_empty() {
            return changes;
        }
        let added = Vec::from_iter(other.added.iter().skip(self.added.len()).flat_map(|value| value.to_vec()));
        let width = self.layout.types.len().min(other.layout.types.len());
        let convert = |(row, diff): (Row, i64)| (Row::joined(row::split(&row, width).0, &added), diff);
        ChangeSet::new(changes.changes().into_iter().map(convert).collect(), other.layout.keys)
    }

    /// Returns the keys to lock for some changes, which are the same in every version. A table with no primary key
    /// takes any row twice, so only the rows that leave it are locked.
    pub fn locked_keys(&self, changes: &ChangeSet) -> KeySet {
        if self.is_unique { changes.keys() } else { changes.removed_prefixes(self.history.keys) }
    }

    /// Returns changes as the state folder logs them, if the table is in one.
    pub fn logged(&self, changes: &ChangeSet) -> Option<LoggedChanges> {
        let (_, collection) = self.history.owner.as_ref()?;
        Some(LoggedChanges { collection: collection.clone(), layout: self.layout.clone(), changes: changes.clone() })
    }

    /// Commits the version's first rows to its arrangement, without logging them.
    pub fn fill(&self, rows: ChangeSet, context: &StatementContext) {
        let mut commit = Commit::default();
        commit.change_table(self.id, rows);
        context.runtime.views.commit(commit);
    }

    /// Fills the table with the rows that the log has.
    pub fn restore(&self, context: &StatementContext) -> Result<()> {
        let Some((owner, collection)) = &self.history.owner else { return Ok(()) };
        let mut rows = Sorter::new(self.layout.keys);
        diffs::extend(&mut rows, owner.take(collection)?.batches, &self.layout.order)?;
        // The stored rows can be taken only once, so an interruption must not lose them.
        rows.finish(&false.into()).map(|rows| self.fill(rows, context))
    }
}
