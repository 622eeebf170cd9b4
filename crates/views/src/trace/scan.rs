//! Reads several batches as one sorted collection of rows.

use differential_dataflow::trace::implementations::BatchContainer;

use super::merge::MergeCursor;
use super::{Batch, Bytes};
use crate::Diff;

/// About the most bytes of rows that are read at a time.
const MAX_BYTES: usize = 4 << 20;
/// The most copies of a row in a part of a scan that is split off.
const MAX_PART_COPIES: Diff = 8;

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

    pub(crate) fn between<'a>(batches: impl Iterator<Item = &'a Batch>, first: &[u8], past: &[u8]) -> Scan {
        Scan { merge: MergeCursor::between(batches, first, past), sign: 1, row: vec![], copies: 0 }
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
        let [front, rest] = self.merge.split(rows, MAX_BYTES);
        if front.is_empty() || self.copies > MAX_PART_COPIES || front.has_more_copies_than(MAX_PART_COPIES) {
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
