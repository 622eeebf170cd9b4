//! Sets of changes and of keys that no worker holds: a transaction's writes and locks, and a table's latest commits.
//!
//! Both are short lists of batches, so adding is cheap, and a copy shares the batches.

use std::sync::atomic::AtomicBool;

use differential_dataflow::trace::Builder;
use differential_dataflow::trace::implementations::spine_fueled::SpineBatch;

use super::merge::MergeCursor;
use super::sort::{Merge, Sorter};
use super::{Batch, BatchAccess, BatchBuilder};
use crate::row::{self, Row};
use crate::{Changes, Diff};

/// Changes to the rows of one arrangement.
#[derive(Clone, Default)]
pub struct ChangeSet(pub(crate) Vec<Batch>);

/// Adds a batch to a list, after `merge` has joined it with those at the list's end that are not much larger. A merge
/// copies its batches, so a large one takes only a small part of the list.
fn push_merging(batches: &mut Vec<Batch>, batch: Batch, merge: impl FnOnce(Vec<Batch>) -> Option<Batch>) {
    const SMALL_BYTES: usize = 16 << 20;
    let most_bytes = SMALL_BYTES.max(batches.iter().map(Batch::size_bytes).sum::<usize>() / 8);
    let (mut rows, mut bytes) = (batch.len(), batch.size_bytes());
    let mut merged = vec![batch];
    while let Some(last) = batches.pop_if(|last| last.len() < 2 * rows && bytes + last.size_bytes() <= most_bytes) {
        (rows, bytes) = (rows + last.len(), bytes + last.size_bytes());
        merged.push(last);
    }
    batches.extend(if merged.len() == 1 { merged.pop() } else { merge(merged) });
}

impl ChangeSet {
    /// Sorts changes to rows whose key is their first `keys` columns.
    pub fn new(changes: Changes, keys: usize) -> ChangeSet {
        let mut sorter = Sorter::new(keys);
        sorter.extend(changes);
        ChangeSet(Vec::from_iter(sorter.into_merge().finish()))
    }

    /// Adds later changes.
    pub fn add(&mut self, later: ChangeSet) {
        for batch in later.0 {
            push_merging(&mut self.0, batch, |batches| Merge::new(batches, 0).finish());
        }
    }

    /// Returns the net effect of these changes and some `others`, as one batch.
    pub fn merged(self, others: ChangeSet, interrupt: &AtomicBool) -> tailrace_common::Result<ChangeSet> {
        Merge::new([self.0, others.0].concat(), 0).finish_unless(interrupt)
    }

    /// Returns the number of changes, counting those that cancel each other.
    pub fn len(&self) -> usize {
        self.0.iter().map(Batch::len).sum()
    }

    /// Returns true if there is no change.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the net number of rows that are added.
    pub fn total(&self) -> Diff {
        self.0.iter().map(Batch::total).sum()
    }

    /// Returns the memory that the changes take.
    pub fn size_bytes(&self) -> usize {
        self.0.iter().map(Batch::size_bytes).sum()
    }

    /// Calls `take` with the key, the other columns and the net count of each changed row, in order, until it fails.
    pub fn try_for_each<E>(&self, mut take: impl FnMut(&[u8], &[u8], Diff) -> Result<(), E>) -> Result<(), E> {
        let (mut merge, mut outcome) = (MergeCursor::new(&self.0, &[]), Ok(()));
        while outcome.is_ok()
            && merge.next(|key, value, count| outcome = if count == 0 { Ok(()) } else { take(key, value, count) })
        {
        }
        outcome
    }

    /// Returns the net changes, in order.
    pub fn changes(&self) -> Changes {
        let (mut merge, mut changes) = (MergeCursor::new(&self.0, &[]), vec![]);
        while merge.next(|key, value, count| changes.extend((count != 0).then(|| (Row::joined(key, value), count)))) {}
        changes
    }

    /// Calls `take` with each changed key and the changes to its rows, in order, until it fails.
    pub fn try_for_each_key<E>(&self, mut take: impl FnMut(&[u8], &[(&[u8], Diff)]) -> Result<(), E>) -> Result<(), E> {
        let Some(batch) = Merge::new(self.0.clone(), 0).finish() else { return Ok(()) };
        let mut changes = vec![];
        batch.keys().iter().enumerate().try_for_each(|(at, key)| {
            changes.clear();
            changes.extend(batch.values_of(at).map(|value| (batch.values().at(value), batch.count(value))));
            take(key, &changes)
        })
    }

    /// Returns the keys of the changed rows.
    pub fn keys(&self) -> KeySet {
        KeySet(self.0.clone())
    }

    /// Returns the first `columns` columns of the rows that are removed. Those must be within the key.
    pub fn removed_prefixes(&self, columns: usize) -> KeySet {
        let (mut merge, mut prefixes) = (MergeCursor::new(&self.0, &[]), BatchBuilder::default());
        let mut add = |key: &[u8], _: &[u8], count: Diff| {
            if count < 0 {
                prefixes.add(row::split(key, columns).0, &[], 0, 1);
            }
        };
        while merge.next(&mut add) {}
        KeySet(Vec::from_iter(prefixes.done().map(Batch::from)))
    }
}

/// A set of keys. They are those of some batches, whose other columns and counts mean nothing.
#[derive(Clone, Default)]
pub struct KeySet(Vec<Batch>);

impl KeySet {
    /// Adds the keys of another set.
    pub fn add(&mut self, other: &KeySet) {
        let merge = |batches: Vec<Batch>| {
            let (mut merge, mut keys) = (MergeCursor::new(&batches, &[]), BatchBuilder::default());
            while merge.next(|key, _, _| keys.add(key, &[], 0, 1)) {}
            keys.done().map(Batch::from)
        };
        other.0.iter().for_each(|batch| push_merging(&mut self.0, batch.clone(), merge));
    }

    /// Returns at least the number of keys.
    pub fn bound(&self) -> usize {
        self.0.iter().map(Batch::len).sum()
    }

    /// Returns true if there is no key.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns true if the sets have a key in common.
    pub fn intersects(&self, other: &KeySet) -> bool {
        self.0.iter().any(|ours| other.0.iter().any(|theirs| share_a_key(ours, theirs)))
    }
}

/// Seeks each batch's next key in the other, so the work is proportional to the smaller.
fn share_a_key(first: &Batch, second: &Batch) -> bool {
    let (mut leading, mut seeking) = ((first.keys(), 0), (second.keys(), 0));
    while let Some(key) = leading.0.try_at(leading.1) {
        seeking.1 = seeking.0.seek(seeking.1, key);
        if seeking.0.try_at(seeking.1) == Some(key) {
            return true;
        }
        std::mem::swap(&mut leading, &mut seeking);
    }
    false
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// Returns seeded changes to rows of two integers, the first of which is below `keys`.
    fn changes(seed: u64, rows: u64, keys: u64) -> Changes {
        let random = |at: u64| row::hash(&(seed << 32 | at).to_be_bytes());
        let change = |at: u64| {
            let [key, value] = [random(3 * at) % keys, random(3 * at + 1) % 3].map(|n| Row::integer(n.into()));
            (Row::joined(&key, &value), (random(3 * at + 2) % 5) as Diff - 2)
        };
        (0..rows).map(change).collect()
    }

    fn net(changes: impl IntoIterator<Item = (Row, Diff)>) -> Changes {
        let mut counts = BTreeMap::new();
        changes.into_iter().for_each(|(row, diff)| *counts.entry(row).or_default() += diff);
        counts.into_iter().filter(|(_, count)| *count != 0).collect()
    }

    #[test]
    fn changes_add_up_however_they_are_cut() {
        let parts = Vec::from_iter((0..60).map(|seed| changes(seed, seed * seed % 97, 50)));
        let mut all = ChangeSet::default();
        parts.iter().for_each(|part| all.add(ChangeSet::new(part.clone(), 1)));
        assert_eq!(all.changes(), net(parts.concat()));
    }

    #[test]
    fn many_runs_sort_as_one() {
        let (all, mut sorter) = (changes(1, 9_000_000, 1000), Sorter::new(1));
        sorter.extend(all.iter().cloned());
        assert_eq!(sorter.finish(&AtomicBool::new(false)).unwrap().changes(), net(all));
    }

    #[test]
    fn a_key_stays_in_a_set_when_its_changes_cancel() {
        let keys = |key: i128, diff| ChangeSet::new(vec![(Row::integer(key), diff)], 1).keys();
        let mut held = keys(7, 1);
        held.add(&keys(7, -1));
        (100..200).for_each(|key| held.add(&keys(key, 1)));
        let found = Vec::from_iter((0..300).filter(|key| held.intersects(&keys(*key, 1))));
        assert_eq!(found, Vec::from_iter([7].into_iter().chain(100..200)));
    }
}
