//! Holds sorted runs of rows, and lets them go in batches as the watermark passes them.

use std::collections::BTreeMap;

use arrow::buffer::ScalarBuffer;
use tailrace_kernels::Sorter;
use tailrace_plan::Result;
use tailrace_plan::job::{Side, Slot};
use tailrace_plan::node::SortKey;
use tailrace_plan::window::FINAL_WATERMARK;

use super::order::{by, hashes, sorted, split};
use crate::frame::Frame;
use crate::portable::{Partials, Saved};
use crate::select::values;

/// The rows that a batch should have. All rows of one time are in one batch, however many they are.
pub const BATCH_ROWS: usize = 1 << 16;

/// The most buckets that one worker splits a window into.
pub const MOST_BUCKETS: usize = 512;

/// The rows of one side that wait for the watermark. With no time, all have the time 0.
pub struct Sequencer {
    pub side: Side,
    /// Runs, by their first time and then as they came.
    runs: BTreeMap<(i64, u64), Frame>,
    arrivals: u64,
    pub rows: usize,
}

/// The last time of which a watermark says that every row has come.
pub fn complete_through(watermark: i64) -> Option<i64> {
    if watermark == FINAL_WATERMARK { Some(watermark) } else { watermark.checked_sub(1) }
}

/// The last time of the next batch of some sides' rows, if they have any through `limit`.
pub fn next_batch(sides: &[&Sequencer], limit: Option<i64>) -> Option<i64> {
    let heads = sides.iter().filter_map(|side| side.runs.first_key_value().map(|((time, _), run)| (*time, *side, run)));
    let (first, side, run) = heads.min_by_key(|(time, ..)| *time).filter(|(time, ..)| Some(*time) <= limit)?;
    let mut last = side.time(run, (run.rows - 1).min(BATCH_ROWS - 1));
    // Short runs, one after the other, make one batch.
    let mut rows = 0;
    for ((_, _), run) in side.runs.range(..=(limit?, u64::MAX)).take_while(|(_, run)| run.rows < BATCH_ROWS / 8) {
        (last, rows) = (last.max(side.time(run, run.rows - 1)), rows + run.rows);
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

impl Sequencer {
    pub fn new(side: &Side) -> Sequencer {
        Sequencer { side: side.clone(), runs: BTreeMap::new(), arrivals: 0, rows: 0 }
    }

    pub fn accept(&mut self, rows: Partials) {
        let count = rows.rows();
        self.push(Frame::new(self.side.slots.iter().copied().zip(rows.columns), count));
    }

    /// Takes rows that are sorted by time.
    pub fn push(&mut self, run: Frame) {
        if run.rows > 0 {
            (self.arrivals, self.rows) = (self.arrivals + 1, self.rows + run.rows);
            self.runs.insert((self.time(&run, 0), self.arrivals), run);
        }
    }

    /// The time of each row of a frame of its rows.
    pub fn times(&self, frame: &Frame) -> ScalarBuffer<i64> {
        self.side
            .time
            .and_then(|time| frame.columns.get(&time))
            .map_or_else(|| vec![0; frame.rows].into(), |times| values(times))
    }

    fn time(&self, run: &Frame, row: usize) -> i64 {
        self.side.time.map_or(0, |_| self.times(run)[row])
    }

    fn rows_through(&self, run: &Frame, last: i64) -> usize {
        self.side.time.map_or(run.rows, |_| self.times(run).partition_point(|time| *time <= last))
    }

    fn count_through(&self, last: i64) -> usize {
        self.runs.range(..=(last, u64::MAX)).map(|(_, run)| self.rows_through(run, last)).sum()
    }

    /// Gives up the rows through a time, as runs in the order that they came.
    pub fn take(&mut self, last: i64) -> Vec<Frame> {
        let mut taken = vec![];
        while let Some(first) = self.runs.first_entry().filter(|first| first.key().0 <= last) {
            let ((_, arrival), run) = first.remove_entry();
            let rows = self.rows_through(&run, last);
            if rows < run.rows {
                self.runs.insert((self.time(&run, rows), arrival), run.slice(rows..run.rows));
            }
            self.rows -= rows;
            taken.push((arrival, run.slice(0..rows)));
        }
        // Runs that are all at one time, or at different ones, are then most likely in order already.
        let start =
            |run: &Frame| (self.time(run, 0), self.side.place.map(|place| values::<i64>(&run.columns[&place])[0]));
        taken.sort_by_cached_key(|(arrival, run)| (start(run), *arrival));
        taken.into_iter().map(|(_, run)| run).collect()
    }

    /// Its rows, as those of this side of their operator.
    pub fn export(&mut self, side: usize) -> impl Iterator<Item = Saved> + use<> {
        self.take(i64::MAX).into_iter().map(move |run| Saved::Waiting(side, run))
    }

    /// Rows that were taken, to be taken again.
    pub fn export_again(&self, side: usize, rows: Frame, sorter: &mut Sorter) -> Result<Option<Saved>> {
        let keys: Vec<SortKey> = self.side.time.map(by).into_iter().collect();
        (rows.rows > 0).then(|| Ok(Saved::Waiting(side, sorted(rows, &keys, self.side.place, sorter)?))).transpose()
    }

    /// Gives up the rows through a time, in order of time, then of `more`, then of place.
    pub fn take_in_order(&mut self, last: i64, more: &[SortKey], sorter: &mut Sorter) -> Result<Frame> {
        let frame = Frame::concat(self.take(last))?;
        let keys: Vec<SortKey> = self.side.time.map(by).into_iter().chain(more.iter().cloned()).collect();
        if frame.rows == 0 { Ok(frame) } else { sorted(frame, &keys, self.side.place, sorter) }
    }
}

/// How many buckets so many rows should be split into, for each to fit the cache.
pub fn bucket_count(rows: usize, keys: &[Slot]) -> usize {
    const BUCKET_ROWS: usize = 1 << 14;

    if rows <= 2 * BATCH_ROWS || keys.is_empty() {
        1
    } else {
        (rows / BUCKET_ROWS).next_power_of_two().min(MOST_BUCKETS)
    }
}

/// Splits runs by key, within the range of hashes that one of so many workers has.
pub fn buckets(runs: Vec<Frame>, keys: &[Slot], count: usize, workers: usize) -> Result<Vec<Vec<Frame>>> {
    if count == 1 {
        return Ok(vec![runs]);
    }
    let mut buckets = vec![vec![]; count];
    let mut runs = runs.into_iter().peekable();
    while runs.peek().is_some() {
        let mut rows = 0;
        let some = std::iter::from_fn(|| {
            runs.next_if(|run| rows == 0 || rows + run.rows < BATCH_ROWS).inspect(|run| rows += run.rows)
        });
        let run = Frame::concat(some.collect())?;
        let parts = split(
            &run,
            hashes(&run, keys)?.into_iter().map(|hash| hash.wrapping_mul(workers as u32)).collect(),
            count,
            1,
        )?;
        buckets.iter_mut().zip(parts).for_each(|(bucket, part)| bucket.push(part));
    }
    Ok(buckets)
}
