//! A table or a feed as commits see it: the changes that have not reached every arrangement yet.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use tailrace_common::Error;

use crate::Changes;
use crate::protocol::Shares;
use crate::row::Row;
use crate::timeline::version::Recent;
use crate::timeline::watch::Watch;
use crate::trace::ChangeSet;

/// Changes go to the workers once there are this many, if nobody has asked for them before.
const EPOCH_ROWS: usize = 1024;
/// Writers wait while the slowest arrangement is this far behind their input.
const MOST_BACKLOG_BYTES: usize = 64 << 20;
/// What an epoch adds to a backlog beside its rows.
const EPOCH_BYTES: usize = 1 << 10;

#[derive(Default)]
pub struct Input {
    /// The arrangements whose rows depend on the input.
    pub readers: BTreeSet<u64>,
    /// Whether the input has changed since the last epoch, and the changes if it is a table or a feed.
    pub is_changed: bool,
    table_changes: ChangeSet,
    feed_changes: Changes,
    /// A table's changes in the epochs that its own arrangement has not reported.
    unreported: VecDeque<(u64, ChangeSet)>,
    unreported_bytes: usize,
    commits: u64,
    /// Whether a feed's first rows are still arriving. It stays at its first epoch meanwhile.
    pub is_loading: bool,
    pub failure: Option<Error>,
    pub watches: Vec<Weak<Watch>>,
    backlog_bytes: Arc<AtomicUsize>,
}

/// One epoch's part of an input's backlog, which lasts until every arrangement has processed the epoch.
pub struct Backlog(Arc<AtomicUsize>, usize);

impl Drop for Backlog {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl Input {
    pub fn change_table(&mut self, changes: ChangeSet) {
        // Many changes end the epoch at once, so merging them with the earlier ones would gain nothing.
        match changes.len() >= EPOCH_ROWS {
            true => self.table_changes.0.extend(changes.0),
            false => self.table_changes.add(changes),
        }
        self.commits += 1;
    }

    pub fn change_feed(&mut self, mut changes: Changes) {
        if self.feed_changes.is_empty() { self.feed_changes = changes } else { self.feed_changes.append(&mut changes) }
    }

    /// Returns true if enough changes wait to make an epoch.
    pub fn is_due(&self) -> bool {
        self.table_changes.len() + self.feed_changes.len() >= EPOCH_ROWS
            || self.table_changes.size_bytes() >= MOST_BACKLOG_BYTES / 16
    }

    /// Returns true if writers should wait for the input's readers.
    pub fn is_backlogged(&self) -> bool {
        self.backlog_bytes.load(Relaxed) > MOST_BACKLOG_BYTES
    }

    /// Takes the changes for an epoch.
    pub fn take(&mut self, epoch: u64, workers: usize) -> (Shares, Backlog) {
        self.is_changed = false;
        let (table_changes, feed_changes) =
            (std::mem::take(&mut self.table_changes), std::mem::take(&mut self.feed_changes));
        let feed_bytes = feed_changes.first().map_or(0, |(row, _)| Row::size_bytes(row) * feed_changes.len());
        // One huge commit does not make the next small one wait.
        let bytes = (EPOCH_BYTES + table_changes.size_bytes() + feed_bytes).min(MOST_BACKLOG_BYTES / 3);
        self.backlog_bytes.fetch_add(bytes, Relaxed);
        let backlog = Backlog(self.backlog_bytes.clone(), bytes);
        if table_changes.is_empty() {
            return (Shares::even(feed_changes, workers), backlog);
        }
        self.unreported_bytes += table_changes.size_bytes();
        self.unreported.push_back((epoch, table_changes.clone()));
        (Shares::ByKey(table_changes), backlog)
    }

    /// Forgets a table's changes through an epoch, which the workers now hold.
    pub fn forget_through(&mut self, epoch: u64) {
        while let Some((_, changes)) = self.unreported.pop_front_if(|(of, _)| *of <= epoch) {
            self.unreported_bytes -= changes.size_bytes();
        }
    }

    /// Returns a table's commits that the workers have not reported.
    pub fn recent(&self) -> Recent {
        let changes = self.unreported.iter().map(|(_, changes)| changes).chain([&self.table_changes]);
        Recent { batches: changes.flat_map(|changes| &changes.0).cloned().collect(), commits: self.commits }
    }

    /// Returns the memory of a table's commits that the workers have not reported.
    pub fn recent_bytes(&self) -> usize {
        self.unreported_bytes + self.table_changes.size_bytes()
    }
}
