//! Logs the changes to tables of all the writers that wait, as one commit with one sync.
//!
//! The first writer to come after a sync has begun leads the next group: it waits for its turn, and writes for all.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tailrace_common::Result;
use tailrace_common::panics::catch_panic;
use tailrace_storage::{Edit, Store};
use tailrace_views::{ChangeSet, Layout};

use super::diffs::DiffEncoder;
use crate::interrupt::refuse_if_interrupted;

/// Changes to a table that is in the state folder.
pub struct LoggedChanges {
    pub collection: Arc<str>,
    pub layout: Arc<Layout>,
    pub changes: ChangeSet,
}

/// Returns the edits that log some changes, unless the caller is interrupted first.
pub fn edits_of(mut all: Vec<LoggedChanges>, interrupt: &AtomicBool) -> Result<Vec<Edit>> {
    let mut edits = vec![];
    all.sort_by_key(|logged| Arc::as_ptr(&logged.layout));
    for same in all.chunk_by(|a, b| Arc::ptr_eq(&a.layout, &b.layout)) {
        let columns = same[0].layout.positions();
        let mut encoder = DiffEncoder::new(&columns);
        let mut push = |key: &[u8], value: &[u8], diff| {
            refuse_if_interrupted(interrupt).and_then(|()| encoder.push(&[key, value], diff))
        };
        same.iter().try_for_each(|logged| logged.changes.try_for_each(&mut push))?;
        edits.extend(encoder.finish()?.into_iter().map(|batch| Edit::change(&same[0].collection, batch)));
    }
    Ok(edits)
}

#[derive(Default)]
pub struct GroupCommit {
    /// The group that writers join. There is none until a writer comes to lead it.
    next: Mutex<Option<Group>>,
    /// Held by the leader that is writing.
    turn: Mutex<()>,
}

#[derive(Default)]
struct Group {
    changes: Vec<LoggedChanges>,
    outcome: Arc<OnceLock<Result<()>>>,
}

impl GroupCommit {
    /// Returns once some changes are on the disk.
    pub fn commit(&self, changes: Vec<LoggedChanges>, store: &Store) -> Result<()> {
        let mut next = self.next.lock();
        let leads = next.is_none();
        let group = next.get_or_insert_default();
        group.changes.extend(changes);
        let outcome = group.outcome.clone();
        drop(next);
        if leads {
            // The turn ends first, so that the next leader need not compete with this group for a core.
            outcome.get_or_init(|| self.write_next(store));
        }
        outcome.wait().clone()
    }

    fn write_next(&self, store: &Store) -> Result<()> {
        let _turn = self.turn.lock();
        let changes = self.next.lock().take().unwrap_or_default().changes;
        catch_panic(|| store.commit(edits_of(changes, &AtomicBool::new(false))?))
    }
}
