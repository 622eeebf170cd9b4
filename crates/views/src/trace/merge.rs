//! Merges several batches into one sequence of rows in order.

use std::cmp::Ordering;

use differential_dataflow::trace::implementations::BatchContainer;

use super::{Batch, BatchAccess};
use crate::Diff;
use crate::row::{self, Row};

/// Returns the first index of a range for which `holds` is true, given that it is true for all later ones.
fn first_where(mut range: std::ops::Range<usize>, holds: impl Fn(usize) -> bool) -> usize {
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        if holds(middle) { range.end = middle } else { range.start = middle + 1 }
    }
    range.start
}

/// A position in a range of a batch's rows.
#[derive(Clone)]
struct BatchCursor {
    batch: Batch,
    key: usize,
    value: usize,
    /// The index of the first value past the current key, and past the range that is read.
    key_end: usize,
    end: usize,
    /// The first eight bytes of the current key, which decide most comparisons.
    head: u64,
}

impl BatchCursor {
    fn new(batch: Batch, key: usize, value: usize, end: usize) -> BatchCursor {
        BatchCursor { key, value, key_end: batch.values_of(key).end, end, head: batch.keys().head_at(key), batch }
    }

    #[inline]
    fn row(&self) -> (&[u8], &[u8]) {
        (self.batch.keys().at(self.key), self.batch.values().at(self.value))
    }

    /// Moves to the next row, and returns false if there is none.
    #[inline]
    fn advance(&mut self) -> bool {
        self.value += 1;
        if self.value == self.key_end && self.value < self.end {
            self.key += 1;
            (self.key_end, self.head) = (self.batch.values_of(self.key).end, self.batch.keys().head_at(self.key));
        }
        self.value < self.end
    }

    /// Returns a cursor at a later value of the range.
    fn at(&self, value: usize) -> BatchCursor {
        let last_key = self.batch.keys().len().min(self.key + 1 + value - self.value);
        let key = first_where(self.key..last_key, |key| self.batch.values_of(key).end > value);
        BatchCursor::new(self.batch.clone(), key, value, self.end)
    }

    /// Returns true if the next `rows` rows take at most `bytes` bytes.
    fn fits(&self, rows: usize, bytes: usize) -> bool {
        let last = self.at(self.value + rows - 1);
        let keys = self.batch.keys().bytes_of(self.key..last.key + 1);
        keys / (last.key + 1 - self.key) * rows + self.batch.values().bytes_of(self.value..last.value + 1) <= bytes
    }

    #[inline]
    fn compare(&self, other: &BatchCursor) -> Ordering {
        self.head.cmp(&other.head).then_with(|| {
            let ((key, value), (other_key, other_value)) = (self.row(), other.row());
            row::compare(key, other_key).then_with(|| row::compare(value, other_value))
        })
    }
}

/// Reads several batches as one. Its cursors form a binary heap, with the least row first.
pub(crate) struct MergeCursor(Vec<BatchCursor>);

impl MergeCursor {
    /// Starts at the first row whose key begins with `prefix`, and ends after the last.
    pub fn new<'a>(batches: impl IntoIterator<Item = &'a Batch>, prefix: &[u8]) -> MergeCursor {
        MergeCursor::between(batches, prefix, &Row::joined(prefix, &[row::PAST]))
    }

    /// Reads the rows whose keys are from `first` up to `past`.
    pub fn between<'a>(batches: impl IntoIterator<Item = &'a Batch>, first: &[u8], past: &[u8]) -> MergeCursor {
        let cursor = |batch: &Batch| {
            let key = batch.keys().seek(0, first);
            batch.keys().try_at(key).filter(|found| *found < past)?;
            let end = batch.values_of(batch.keys().seek(key + 1, past) - 1).end;
            Some(BatchCursor::new(batch.clone(), key, batch.values_of(key).start, end))
        };
        MergeCursor::of(batches.into_iter().filter_map(cursor).collect())
    }

    fn of(mut cursors: Vec<BatchCursor>) -> MergeCursor {
        cursors.sort_by(BatchCursor::compare);
        MergeCursor(cursors)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns true if a change to some row that is left counts more than `most` times.
    pub fn has_more_copies_than(&self, most: Diff) -> bool {
        self.0.iter().any(|cursor| {
            let updates = &cursor.batch.sorted().storage.upds;
            let changes = updates.bounds(cursor.value).0..updates.bounds(cursor.end - 1).1;
            updates.diffs[changes].iter().any(|diff| diff.abs() > most)
        })
    }

    /// Splits off about `rows` rows from the front without merging them, or fewer if those take more than `bytes`.
    /// Returns those, and then the others.
    pub fn split(&self, rows: usize, bytes: usize) -> [MergeCursor; 2] {
        let total: usize = self.0.iter().map(|cursor| cursor.end - cursor.value).sum();
        let limit = |cursor: &BatchCursor| {
            let left = cursor.end - cursor.value;
            let share = |whole: usize| (whole as f64 * left as f64 / total as f64).ceil() as usize;
            let mut count = share(rows).max(rows / 16 / self.0.len()).clamp(1, left);
            while count > 1 && !cursor.fits(count, share(bytes).max(bytes / self.0.len())) {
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

    /// Calls `take` with the next row's key, other columns and count, which may be zero. Returns false if no row is
    /// left.
    #[inline]
    pub fn next(&mut self, take: impl FnOnce(&[u8], &[u8], Diff)) -> bool {
        let mut count = 0;
        while let Some((least, others)) = self.0.split_first() {
            count += least.batch.count(least.value);
            if others.iter().take(2).all(|other| other.compare(least).is_ne()) {
                let (key, value) = least.row();
                take(key, value, count);
                self.advance();
                return true;
            }
            self.advance();
        }
        false
    }

    /// Moves the least cursor on, and restores the heap.
    #[inline]
    fn advance(&mut self) {
        if !self.0[0].advance() {
            self.0.swap_remove(0);
        }
        let mut at = 0;
        while let Some(left) = self.0.get(2 * at + 1) {
            let is_right = self.0.get(2 * at + 2).is_some_and(|right| right.compare(left).is_lt());
            let child = 2 * at + 1 + usize::from(is_right);
            if self.0[at].compare(&self.0[child]).is_le() {
                break;
            }
            self.0.swap(at, child);
            at = child;
        }
    }
}
