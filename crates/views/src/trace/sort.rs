//! Sorts changes into a batch, in steps that are each short.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use differential_dataflow::consolidation::consolidate;
use differential_dataflow::trace::Builder;
use differential_dataflow::trace::implementations::spine_fueled::SpineBatch;
use tailrace_common::{Error, Result};

use super::merge::MergeCursor;
use super::{Batch, BatchBuilder, ChangeSet};
use crate::row::{self, Row};
use crate::{Changes, Diff};

/// The most rows, and about the most bytes, that are sorted at once.
const RUN_ROWS: usize = 1 << 15;
const RUN_BYTES: usize = 4 << 20;
/// Runs are merged while rows still come, once there are this many.
const MOST_RUNS: usize = 256;

/// Sorts changes in runs as they come, and merges the runs at the end.
pub struct Sorter {
    /// The number of leading columns that form the key.
    keys: usize,
    epoch: u64,
    unsorted: Changes,
    unsorted_bytes: usize,
    runs: Vec<Batch>,
    runs_bytes: usize,
    /// A merge of the first runs that is under way, with their number. It frees the rows that cancel or repeat.
    early: Option<(usize, Merge)>,
}

impl Sorter {
    /// Returns a sorter for rows whose key is their first `keys` columns.
    pub fn new(keys: usize) -> Sorter {
        Sorter::of_epoch(keys, 0)
    }

    pub(crate) fn of_epoch(keys: usize, epoch: u64) -> Sorter {
        Sorter { keys, epoch, unsorted: vec![], unsorted_bytes: 0, runs: vec![], runs_bytes: 0, early: None }
    }

    /// Adds `diff` copies of a row, or removes them if that is negative.
    #[inline]
    pub fn push(&mut self, row: Row, diff: Diff) {
        self.unsorted_bytes += row.len();
        self.unsorted.push((row, diff));
        if self.unsorted.len() >= RUN_ROWS || self.unsorted_bytes >= RUN_BYTES {
            self.end_run();
            self.merge_early();
        }
    }

    /// Returns the memory that the rows take.
    pub fn size_bytes(&self) -> usize {
        self.runs_bytes + self.unsorted_bytes + self.unsorted.len() * size_of::<Diff>()
    }

    fn end_run(&mut self) {
        consolidate(&mut self.unsorted);
        let mut builder = BatchBuilder::default();
        for (row, diff) in self.unsorted.drain(..) {
            let (key, value) = row::split(&row, self.keys);
            builder.add(key, value, self.epoch, diff);
        }
        if let Some(run) = builder.done().map(Batch::from) {
            self.runs_bytes += run.size_bytes();
            self.runs.push(run);
        }
        self.unsorted_bytes = 0;
    }

    fn merge_early(&mut self) {
        let Some((count, merge)) = &mut self.early else {
            let later_rows = || self.runs[1..].iter().map(Batch::len).sum::<usize>();
            if self.runs.len() >= MOST_RUNS && later_rows() >= 2 * self.runs[0].len() {
                self.early = Some((self.runs.len(), Merge::new(self.runs.clone(), self.epoch)));
            }
            return;
        };
        if let Some(merged) = merge.work(2 * RUN_ROWS) {
            self.runs.splice(..*count, merged);
            (self.runs_bytes, self.early) = (self.runs.iter().map(Batch::size_bytes).sum(), None);
        }
    }

    /// Starts the last merge.
    pub(crate) fn into_merge(mut self) -> Merge {
        self.end_run();
        Merge::new(self.runs, self.epoch)
    }

    /// Returns the net changes.
    pub fn finish(self, interrupt: &AtomicBool) -> Result<ChangeSet> {
        self.into_merge().finish_unless(interrupt)
    }
}

impl Extend<(Row, Diff)> for Sorter {
    fn extend<I: IntoIterator<Item = (Row, Diff)>>(&mut self, changes: I) {
        changes.into_iter().for_each(|(row, diff)| self.push(row, diff));
    }
}

/// A merge of batches of one epoch that is under way.
pub(crate) enum Merge {
    /// There is at most one batch, which is the result.
    Trivial(Option<Batch>),
    Running(MergeCursor, Box<BatchBuilder<u64>>, u64),
}

impl Merge {
    pub fn new(mut batches: Vec<Batch>, epoch: u64) -> Merge {
        match batches.len() {
            0 | 1 => Merge::Trivial(batches.pop()),
            _ => Merge::Running(MergeCursor::new(&batches, &[]), Box::default(), epoch),
        }
    }

    /// Merges up to `rows` more rows. When none is left, returns the result, which is no batch if all rows cancel.
    pub fn work(&mut self, rows: usize) -> Option<Option<Batch>> {
        let (cursor, builder, epoch) = match self {
            Merge::Trivial(batch) => return Some(batch.take()),
            Merge::Running(cursor, builder, epoch) => (cursor, builder, *epoch),
        };
        let mut add = |key: &[u8], value: &[u8], count: Diff| {
            if count != 0 {
                builder.add(key, value, epoch, count);
            }
        };
        let has_more = (0..rows).all(|_| cursor.next(&mut add));
        (!has_more).then(|| std::mem::take(&mut **builder).done().map(Batch::from))
    }

    /// Merges all the rows that are left, unless it is interrupted.
    pub fn finish_unless(mut self, interrupt: &AtomicBool) -> Result<ChangeSet> {
        loop {
            match self.work(RUN_ROWS) {
                Some(batch) => return Ok(ChangeSet(Vec::from_iter(batch))),
                None if interrupt.load(Relaxed) => return Err(Error::interrupted()),
                None => {}
            }
        }
    }

    /// Merges all the rows that are left.
    pub fn finish(mut self) -> Option<Batch> {
        self.work(usize::MAX).flatten()
    }
}
