//! Reads several batches as one sorted collection, and holds uncommitted changes as batches.

use differential_dataflow::consolidation::consolidate;
use differential_dataflow::trace::Builder;
use differential_dataflow::trace::implementations::BatchContainer;
use differential_dataflow::trace::implementations::spine_fueled::SpineBatch;

use super::{Batch, BatchAccess, BatchBuilder, Bytes};
use crate::row::{self, Row};
use crate::{Changes, Diff};

/// Changes to a table that are not committed yet, as batches that grow by doubling.
#[derive(Clone, Default)]
pub struct Pending(pub(crate) Vec<Batch>);

impl Pending {
    /// Adds changes whose key is their first `keys` columns.
    pub fn add(&mut self, mut changes: Changes, keys: usize) {
        while let Some(last) = self.0.pop_if(|last| last.len() < 2 * changes.len()) {
            changes.extend(Pending(vec![last]).changes());
        }
        consolidate(&mut changes);
        self.0.extend(build_batch(&changes, keys));
    }

    /// Returns the net changes, in order.
    pub fn changes(&self) -> Changes {
        let (mut merge, mut changes) = (MergeCursor::new(self.0.iter(), &[]), vec![]);
        while merge.next(|key, value, count| changes.push((Row::joined(key, value), count))) {}
        changes.retain(|(_, count)| *count != 0);
        changes
    }
}

/// Builds a batch of sorted changes whose key is their first `keys` columns.
pub(crate) fn build_batch(changes: &Changes, keys: usize) -> Option<Batch> {
    let mut builder = BatchBuilder::default();
    for (row, diff) in changes {
        let (key, value) = row::split(row, keys);
        builder.add(key, value, 0, *diff);
    }
    builder.done().map(Batch::from)
}

struct BatchCursor {
    batch: Batch,
    key: usize,
    value: usize,
    /// The index of the first key past the range that is read.
    end: usize,
}

impl BatchCursor {
    fn row(&self) -> (&[u8], &[u8]) {
        (self.batch.keys().at(self.key), self.batch.values().at(self.value))
    }

    fn compare(&self, other: &BatchCursor) -> std::cmp::Ordering {
        let ((key, value), (other_key, other_value)) = (self.row(), other.row());
        row::compare(key, other_key).then_with(|| row::compare(value, other_value))
    }
}

/// Merges several batches. Its cursors are sorted so that the least row is last.
struct MergeCursor(Vec<BatchCursor>);

impl MergeCursor {
    fn new<'a>(batches: impl Iterator<Item = &'a Batch>, prefix: &[u8]) -> MergeCursor {
        // No value starts with this byte.
        let past = [prefix, &[u8::MAX]].concat();
        let cursor = |batch: &Batch| {
            let key = batch.keys().seek(0, prefix);
            let end = batch.keys().seek(key, &past);
            (key < end).then(|| BatchCursor { batch: batch.clone(), key, value: batch.values_of(key).start, end })
        };
        let mut cursors: Vec<BatchCursor> = batches.filter_map(cursor).collect();
        cursors.sort_by(|a, b| b.compare(a));
        MergeCursor(cursors)
    }

    /// Calls `take` with the next row's key, other columns and count. Returns false if no row is left.
    fn next(&mut self, take: impl FnOnce(&[u8], &[u8], Diff)) -> bool {
        let Some(least) = self.0.last() else { return false };
        let first =
            self.0.len() - 1 - self.0.iter().rev().skip(1).take_while(|other| other.compare(least).is_eq()).count();
        let (key, value) = least.row();
        take(key, value, self.0[first..].iter().map(|cursor| cursor.batch.count(cursor.value)).sum());
        let mut at = first;
        while let Some(cursor) = self.0.get_mut(at) {
            cursor.value += 1;
            cursor.key += usize::from(cursor.value == cursor.batch.values_of(cursor.key).end);
            if cursor.key == cursor.end {
                self.0.remove(at);
                continue;
            }
            let passed = self.0[..at].iter().rev().take_while(|other| other.compare(&self.0[at]).is_lt()).count();
            self.0[at - passed..=at].rotate_right(1);
            at += 1;
        }
        true
    }
}

/// Reads rows in order, and repeats each as often as its count says.
pub struct Scan {
    merge: MergeCursor,
    /// Only rows whose count has this sign are read.
    sign: Diff,
    row: Vec<u8>,
    copies: Diff,
}

impl Scan {
    pub(crate) fn new<'a>(batches: impl Iterator<Item = &'a Batch>, prefix: &[u8], sign: Diff) -> Scan {
        Scan { merge: MergeCursor::new(batches, prefix), sign, row: vec![], copies: 0 }
    }

    /// Returns true if a row is left.
    pub fn has_more(&mut self) -> bool {
        while self.copies <= 0 {
            let hold = |key: &[u8], value: &[u8], count: Diff| {
                self.row.clear();
                [key, value].iter().for_each(|part| self.row.extend_from_slice(part));
                self.copies = self.sign * count;
            };
            if !self.merge.next(hold) {
                return false;
            }
        }
        true
    }

    /// Appends to `rows` until it has `most_rows` rows or some megabytes, or the scan ends.
    pub fn fill(&mut self, rows: &mut Bytes, most_rows: usize) {
        const MOST_BYTES: usize = 4 << 20;
        while rows.len() < most_rows && rows.size_bytes() < MOST_BYTES && self.has_more() {
            rows.push(&[&self.row]);
            self.copies -= 1;
        }
    }

    pub(crate) fn take(&mut self, most_rows: usize) -> Bytes {
        let mut rows = Bytes::default();
        self.fill(&mut rows, most_rows);
        rows
    }
}
