//! The rows of one arrangement as of one commit, which any thread can read.

use std::sync::Arc;

use differential_dataflow::consolidation::consolidate;
use tailrace_common::Result;

use crate::arrangement::Layout;
use crate::mapper::{BoundRow, RangeLookup};
use crate::trace::{Batch, BatchAccess, Bytes, ChangeSet, Scan};
use crate::{Changes, Diff, row};

/// One arrangement as of one commit.
#[derive(Clone)]
pub struct ArrangementSnapshot {
    /// The order of the columns in the stored rows.
    pub layout: Arc<Layout>,
    /// For a table, the number of commits that have changed it.
    pub commits: u64,
    /// Each worker's batches, and the batches of changes that no worker has.
    pub(crate) shards: Vec<Vec<Batch>>,
    pub(crate) pending: Vec<Batch>,
}

impl ArrangementSnapshot {
    /// Returns the snapshot with uncommitted changes applied on top.
    pub fn with(mut self, changes: &ChangeSet) -> ArrangementSnapshot {
        self.pending.extend_from_slice(&changes.0);
        self
    }

    /// Scans all the rows in order, which is the same for any number of workers.
    pub fn scan(&self) -> Scan {
        self.signed(1)
    }

    pub(crate) fn signed(&self, sign: Diff) -> Scan {
        Scan::new(self.shards.iter().flatten().chain(&self.pending), &[], sign)
    }

    /// Returns each distinct row with its count.
    pub fn changes(&self) -> Changes {
        ChangeSet(self.shards.iter().flatten().chain(&self.pending).cloned().collect()).changes()
    }

    /// Scans the rows whose key starts with `prefix`, in order.
    pub fn seek(&self, prefix: &[u8]) -> Scan {
        match row::values(prefix).count() == self.layout.keys {
            true => Scan::new(self.owner(prefix), prefix, 1),
            false => Scan::new(self.shards.iter().flatten().chain(&self.pending), prefix, 1),
        }
    }

    /// Scans the rows whose keys are in a range, in order.
    pub fn range(&self, keys: &std::ops::Range<row::Row>) -> Scan {
        match keys.end.strip_suffix(&[row::PAST]) {
            Some(prefix) if *prefix == *keys.start => self.seek(prefix),
            _ => Scan::between(self.shards.iter().flatten().chain(&self.pending), &keys.start, &keys.end),
        }
    }

    /// Fills `found` with the non-key columns of the rows that have `key`, and their counts.
    pub fn find<'a>(&'a self, key: &[u8], found: &mut Vec<(&'a [u8], Diff)>) {
        found.clear();
        for (batch, at) in self.batches_with(key) {
            found.extend(batch.values_of(at).map(|value| (batch.values().at(value), batch.count(value))));
        }
        keep_present(found);
    }

    /// Prepares searches by a range for some rows of a join's left side.
    pub fn search<'a, 'b>(
        &'a self,
        range: &'a RangeLookup,
        rows: impl Iterator<Item = &'b [u8]>,
    ) -> Result<SnapshotSearch<'a>> {
        let mut left = Bytes::default();
        rows.for_each(|row| left.push(&[row]));
        let batches = Vec::from_iter(self.shards.iter().flatten().chain(&self.pending));
        Ok(SnapshotSearch { snapshot: self, range, probes: range.prepare(&batches, &left)? })
    }

    /// Returns the batches that have a key, each with the key's position in it.
    fn batches_with<'a>(&'a self, key: &[u8]) -> impl Iterator<Item = (&'a Batch, usize)> {
        let sought = self.owner(key).map(move |batch| (batch, batch.keys().seek(0, key)));
        sought.filter(move |(batch, at)| batch.keys().try_at(*at) == Some(key))
    }

    /// Returns the batches that may have a key.
    fn owner<'a>(&'a self, key: &[u8]) -> impl Iterator<Item = &'a Batch> + use<'a> {
        self.shards[row::owner(key, self.shards.len())].iter().chain(&self.pending)
    }
}

/// Adds up the counts of equal rows from different batches, and keeps the rows that exist.
fn keep_present(found: &mut Vec<(&[u8], Diff)>) {
    consolidate(found);
    found.retain(|(_, count)| *count > 0);
}

/// The searches of one arrangement by a range, for some rows of a join's left side.
pub struct SnapshotSearch<'a> {
    snapshot: &'a ArrangementSnapshot,
    range: &'a RangeLookup,
    probes: Vec<BoundRow>,
}

impl<'a> SnapshotSearch<'a> {
    /// Does what [`ArrangementSnapshot::find`] does, but may leave out the rows that fail the range with left row
    /// number `left`.
    pub fn find(&self, key: &[u8], left: usize, found: &mut Vec<(&'a [u8], Diff)>) -> Result<()> {
        const MOST_SCANNED_ROWS: usize = 32;
        found.clear();
        let batches = Vec::from_iter(self.snapshot.batches_with(key));
        // A row and its deletion may be in different batches, so either all are searched or none is.
        let is_long = batches.iter().map(|(batch, at)| batch.values_of(*at).len()).sum::<usize>() > MOST_SCANNED_ROWS;
        for (batch, at) in batches {
            let take = |value: usize| found.push((batch.values().at(value), batch.count(value)));
            match is_long {
                true => self.range.search(batch, at, &self.probes[left], take)?,
                false => batch.values_of(at).for_each(take),
            }
        }
        keep_present(found);
        Ok(())
    }
}
