//! Reads several batches as one sorted collection, and holds uncommitted changes as batches.

use differential_dataflow::consolidation::consolidate;
use differential_dataflow::trace::Builder;
use differential_dataflow::trace::implementations::BatchContainer;
use differential_dataflow::trace::implementations::spine_fueled::SpineBatch;

use super::{Batch, BatchAccess, BatchBuilder, Bytes};
use crate::row::{self, Row};
use crate::{Changes, Diff};

/// About the most bytes of rows that are read at a time.
const MAX_BYTES: usize = 4 << 20;
/// The most copies of a row in a part of a scan that is split off.
const MAX_PART_COPIES: Diff = 8;

/// Returns the first index of a range for which `holds` is true, given that it is true for all later ones.
fn first_where(mut range: std::ops::Range<usize>, holds: impl Fn(usize) -> bool) -> usize {
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        if holds(middle) { range.end = middle } else { range.start = middle + 1 }
    }
    range.start
}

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

#[derive(Clone)]
struct BatchCursor {
    batch: Batch,
    key: usize,
    value: usize,
    /// The index of the first value past the range that is read.
    end: usize,
}

impl BatchCursor {
    fn row(&self) -> (&[u8], &[u8]) {
        (self.batch.keys().at(self.key), self.batch.values().at(self.value))
    }

    /// Returns a cursor at a later value of the range.
    fn at(&self, value: usize) -> BatchCursor {
        let last_key = self.batch.keys().len().min(self.key + 1 + value - self.value);
        let key = first_where(self.key..last_key, |key| self.batch.values_of(key).end > value);
        BatchCursor { key, value, ..self.clone() }
    }

    /// Returns true if the next `rows` rows take at most `bytes` bytes.
    fn fits(&self, rows: usize, bytes: usize) -> bool {
        let last = self.at(self.value + rows - 1);
        let keys = self.batch.keys().bytes_of(self.key..last.key + 1);
        keys / (last.key + 1 - self.key) * rows + self.batch.values().bytes_of(self.value..last.value + 1) <= bytes
    }

    /// Returns true if a change to some row of the range counts more than `MAX_PART_COPIES` times.
    fn has_many_copies(&self) -> bool {
        let updates = &self.batch.sorted().storage.upds;
        let changes = updates.bounds(self.value).0..updates.bounds(self.end - 1).1;
        changes.into_iter().any(|at| updates.diffs[at].abs() > MAX_PART_COPIES)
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
            (key < end).then(|| BatchCursor {
                batch: batch.clone(),
                key,
                value: batch.values_of(key).start,
                end: batch.values_of(end - 1).end,
            })
        };
        MergeCursor::of(batches.filter_map(cursor).collect())
    }

    /// Splits off about `rows` rows from the front without merging them. Returns those, and then the others.
    fn split(&self, rows: usize) -> [MergeCursor; 2] {
        let total: usize = self.0.iter().map(|cursor| cursor.end - cursor.value).sum();
        let limit = |cursor: &BatchCursor| {
            let left = cursor.end - cursor.value;
            let share = |whole: usize| (whole as f64 * left as f64 / total as f64).ceil() as usize;
            let mut count = share(rows).max(rows / 16 / self.0.len()).clamp(1, left);
            while count > 1 && !cursor.fits(count, share(MAX_BYTES).max(MAX_BYTES / self.0.len())) {
                count /= 2;
            }
            (count < left).then(|| cursor.at(cursor.value + count))
        };
        let cut = self.0.iter().filter_map(limit).min_by(BatchCursor::compare);
        let (mut front, mut rest) = (vec![], vec![]);
        for cursor in &self.0 {
            let is_past = |value| cut.as_ref().is_some_and(|cut| cursor.at(value).compare(cut).is_ge());
            let end = first_where(cursor.value..cursor.end.min(cursor.value + rows + 1), is_past);
            front.extend((cursor.value < end).then(|| BatchCursor { end, ..cursor.clone() }));
            rest.extend((end < cursor.end).then(|| cursor.at(end)));
        }
        [front, rest].map(MergeCursor::of)
    }

    fn of(mut cursors: Vec<BatchCursor>) -> MergeCursor {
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
            if cursor.value == cursor.end {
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
        while rows.len() < most_rows && rows.size_bytes() < MAX_BYTES && self.has_more() {
            rows.push(&[&self.row]);
            self.copies -= 1;
        }
    }

    /// Splits off about `rows` rows, which another thread can then merge. Returns `None` if no row is left, or if some
    /// of the next repeat so often that only [`Scan::fill`] can bound them.
    pub fn split_off(&mut self, rows: usize) -> Option<Scan> {
        let [front, rest] = self.merge.split(rows);
        if front.0.is_empty() || self.copies > MAX_PART_COPIES || front.0.iter().any(BatchCursor::has_many_copies) {
            return None;
        }
        self.merge = rest;
        Some(Scan {
            merge: front,
            sign: self.sign,
            row: std::mem::take(&mut self.row),
            copies: std::mem::take(&mut self.copies),
        })
    }

    /// Appends all the rows that are left.
    pub fn drain_into(mut self, rows: &mut Bytes) {
        (0..self.copies).for_each(|_| rows.push(&[&self.row]));
        while self.merge.next(|key, value, count| (0..self.sign * count).for_each(|_| rows.push(&[key, value]))) {}
    }

    pub(crate) fn take(&mut self, most_rows: usize) -> Bytes {
        let mut rows = Bytes::default();
        self.fill(&mut rows, most_rows);
        rows
    }
}
