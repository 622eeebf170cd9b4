//! Buffers runs of rows that are sorted by time, and releases them in batches as the watermark passes them.
//!
//! An operator thus sees the same rows in the same order, however its input was cut up. To spill, the buffer merges its
//! runs and writes them in short pieces, each of which is read back when its time comes.

use std::collections::BTreeMap;

use arrow::buffer::ScalarBuffer;
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::values;
use tailrace_expr::SortKey;
use tailrace_kernels::Sorter;
use tailrace_plan::job::Side;
use tailrace_plan::window::FINAL_WATERMARK;

use crate::operators::context::OperatorContext;
use crate::operators::sort::order::{by, sorted};
use crate::state::disk::Run;
use crate::state::partitions::{BucketSplitter, SpillPartitions, joined};
use crate::state::portable::{Partials, StatePart};

/// The target size of a batch. All rows with one time are in one batch, however many they are.
pub const BATCH_ROWS: usize = 1 << 16;

/// The rows of one side that wait for the watermark. If the side has no time column, every row has the time 0.
pub struct TimeBuffer {
    pub side: Side,
    /// Each run with its last time, keyed by its first time and then by order of arrival.
    runs: BTreeMap<(i64, u64), (Run, i64)>,
    pub buckets: BucketSplitter,
    arrivals: u64,
    pub rows: usize,
}

/// Returns the last time for which a watermark promises that every row has arrived.
pub fn complete_through(watermark: i64) -> Option<i64> {
    if watermark == FINAL_WATERMARK { Some(watermark) } else { watermark.checked_sub(1) }
}

/// Returns the last time of the next batch of some sides' rows, or `None` if they have no rows up to `limit`.
pub fn next_batch(sides: &[&TimeBuffer], limit: Option<i64>) -> Option<i64> {
    let heads = sides.iter().filter_map(|side| side.runs.first_key_value().map(|((time, _), run)| (*time, *side, run)));
    let (first, side, run) = heads.min_by_key(|(time, ..)| *time).filter(|(time, ..)| Some(*time) <= limit)?;
    let mut last = match run {
        (Run::InMemory(batch), _) => side.time(batch, (batch.rows - 1).min(BATCH_ROWS - 1)),
        (_, last) => *last,
    };
    // Consecutive short runs make one batch.
    let mut rows = 0;
    for (_, (run, run_last)) in
        side.runs.range(..=(limit?, u64::MAX)).take_while(|(_, (run, _))| run.rows() < BATCH_ROWS / 8)
    {
        (last, rows) = (last.max(*run_last), rows + run.rows());
        if rows >= BATCH_ROWS {
            break;
        }
    }
    last = last.min(limit?);
    while last > first && sides.iter().map(|side| side.count_through(last)).sum::<usize>() > 2 * BATCH_ROWS {
        last = first.midpoint(last).min(last - 1);
    }
    Some(last)
}

impl TimeBuffer {
    pub fn new(context: &OperatorContext, side: usize) -> TimeBuffer {
        let side = context.sides[side].clone();
        TimeBuffer { buckets: context.buckets(side.keys.clone()), side, runs: BTreeMap::new(), arrivals: 0, rows: 0 }
    }

    pub fn accept(&mut self, rows: Partials) {
        let count = rows.rows();
        self.push(Batch::new(self.side.slots.iter().copied().zip(rows.columns), count));
    }

    /// Adds rows that are sorted by time.
    pub fn push(&mut self, run: Batch) {
        if run.rows > 0 {
            self.insert(self.span(&run), Run::InMemory(run));
        }
    }

    fn span(&self, run: &Batch) -> (i64, i64) {
        (self.time(run, 0), self.time(run, run.rows - 1))
    }

    fn insert(&mut self, (first, last): (i64, i64), run: Run) {
        (self.arrivals, self.rows) = (self.arrivals + 1, self.rows + run.rows());
        self.runs.insert((first, self.arrivals), (run, last));
    }

    /// Returns the memory of the runs that have not spilled.
    pub fn resident_bytes(&self) -> usize {
        self.runs.values().map(|(run, _)| run.resident_bytes()).sum()
    }

    pub fn spill(&mut self, sorter: &mut Sorter) -> Result<()> {
        const PIECES: usize = 64;
        let resident: Vec<Run> =
            self.runs.extract_if(.., |_, (run, _)| !run.is_spilled()).map(|(_, (run, _))| run).collect();
        self.rows -= resident.iter().map(Run::rows).sum::<usize>();
        for merged in joined(resident, 2 * self.buckets.disk.unit_bytes(), |_, _| true) {
            let merged = sorted(merged?, &Vec::from_iter(self.side.time.map(by)), None, sorter)?;
            let rows = merged.rows.div_ceil(PIECES).clamp(8, BATCH_ROWS);
            let pieces =
                Vec::from_iter((0..merged.rows).step_by(rows).map(|at| merged.slice(at..merged.rows.min(at + rows))));
            let spans = Vec::from_iter(pieces.iter().map(|piece| self.span(piece)));
            spans.into_iter().zip(self.buckets.disk.write(pieces)?).for_each(|(span, run)| self.insert(span, run));
        }
        Ok(())
    }

    /// Returns the time of each row of a batch of this side.
    pub fn times(&self, batch: &Batch) -> ScalarBuffer<i64> {
        self.side
            .time
            .and_then(|time| batch.columns.get(&time))
            .map_or_else(|| vec![0; batch.rows].into(), |times| values(times))
    }

    fn time(&self, run: &Batch, row: usize) -> i64 {
        self.side.time.map_or(0, |_| self.times(run)[row])
    }

    fn rows_through(&self, run: &Batch, last: i64) -> usize {
        self.side.time.map_or(run.rows, |_| self.times(run).partition_point(|time| *time <= last))
    }

    /// Estimates the number of rows up to a time. Rows on disk are assumed to be spread evenly in time.
    fn count_through(&self, last: i64) -> usize {
        let count = |((first, _), (run, run_last)): (&(i64, u64), &(Run, i64))| match run {
            Run::InMemory(batch) if *run_last > last => self.rows_through(batch, last),
            _ if *run_last > last => {
                (run.rows() as f64 * last.abs_diff(*first) as f64 / run_last.abs_diff(*first) as f64) as usize
            }
            _ => run.rows(),
        };
        self.runs.range(..=(last, u64::MAX)).map(count).sum()
    }

    /// Removes and returns the rows up to a time. Runs that have spilled may still be on disk.
    fn take_runs(&mut self, last: i64) -> Result<Vec<Run>> {
        let mut taken = vec![];
        while let Some(first) = self.runs.first_entry().filter(|first| first.key().0 <= last) {
            let ((first, arrival), (mut run, run_last)) = first.remove_entry();
            if run_last > last {
                let batch = run.load()?;
                let rows = self.rows_through(&batch, last);
                self.runs.insert(
                    (self.time(&batch, rows), arrival),
                    (Run::InMemory(batch.slice(rows..batch.rows)), run_last),
                );
                run = Run::InMemory(batch.slice(0..rows));
            }
            self.rows -= run.rows();
            // Sorting the runs by their first row usually leaves their concatenation in order already.
            let number = match (&run, self.side.sequence_number) {
                (Run::InMemory(batch), Some(number)) => Some(values::<i64>(batch.column(number)?)[0]),
                _ => None,
            };
            taken.push(((first, number, arrival), run));
        }
        taken.sort_by_key(|(start, _)| *start);
        Ok(taken.into_iter().map(|(_, run)| run).collect())
    }

    /// Removes and returns the rows up to a time, as loaded runs.
    pub fn take(&mut self, last: i64) -> Result<Vec<Batch>> {
        let runs = self.take_runs(last)?;
        self.buckets.disk.load(runs)
    }

    /// Returns true if some row has a time before `time`.
    pub fn has_before(&self, time: i64) -> bool {
        self.runs.keys().next().is_some_and(|(first, _)| *first < time)
    }

    /// Removes and returns the rows up to a time, ready to be split by key.
    pub fn take_partitions(&mut self, last: i64) -> Result<SpillPartitions> {
        self.take_runs(last).map(SpillPartitions::from_iter)
    }

    /// Returns the rows for a checkpoint, as those of the operator's side `side`.
    pub fn export(&self, side: usize) -> impl Iterator<Item = StatePart> {
        self.runs.values().map(move |(run, _)| StatePart::waiting(side, run.clone()))
    }

    /// Removes and returns the rows up to a time, sorted by time, then by `more`, then by sequence number.
    pub fn take_in_order(&mut self, last: i64, more: &[SortKey], sorter: &mut Sorter) -> Result<Batch> {
        let batch = Batch::concat(self.take(last)?)?;
        let keys: Vec<SortKey> = self.side.time.map(by).into_iter().chain(more.iter().cloned()).collect();
        if batch.rows == 0 { Ok(batch) } else { sorted(batch, &keys, self.side.sequence_number, sorter) }
    }
}
