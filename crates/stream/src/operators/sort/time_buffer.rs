//! Holds sorted runs of rows, and lets them go in batches as the watermark passes them.
//!
//! To spill, it merges runs and writes them in short pieces, each of which is read when its time comes.

use std::collections::BTreeMap;

use arrow::buffer::ScalarBuffer;
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::values;
use tailrace_expr::SortKey;
use tailrace_kernels::Sorter;
use tailrace_plan::job::Side;
use tailrace_plan::window::FINAL_WATERMARK;

use crate::operators::Station;
use crate::operators::sort::order::{by, sorted};
use crate::state::disk::Run;
use crate::state::partitions::{Buckets, Pile, joined};
use crate::state::portable::{Partials, Saved};

/// The rows that a batch should have. All rows of one time are in one batch, however many they are.
pub const BATCH_ROWS: usize = 1 << 16;

/// The rows of one side that wait for the watermark. With no time, all have the time 0.
pub struct Sequencer {
    pub side: Side,
    /// Runs with their last time, by their first and then as they came.
    runs: BTreeMap<(i64, u64), (Run, i64)>,
    pub buckets: Buckets,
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
    let mut last = match run {
        (Run::Hot(frame), _) => side.time(frame, (frame.rows - 1).min(BATCH_ROWS - 1)),
        (_, last) => *last,
    };
    // Short runs, one after the other, make one batch.
    let mut rows = 0;
    for (_, (run, own)) in
        side.runs.range(..=(limit?, u64::MAX)).take_while(|(_, (run, _))| run.rows() < BATCH_ROWS / 8)
    {
        (last, rows) = (last.max(*own), rows + run.rows());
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
    pub fn new(station: &Station, side: usize) -> Sequencer {
        let side = station.sides[side].clone();
        Sequencer { buckets: station.buckets(side.keys.clone()), side, runs: BTreeMap::new(), arrivals: 0, rows: 0 }
    }

    pub fn accept(&mut self, rows: Partials) {
        let count = rows.rows();
        self.push(Batch::new(self.side.slots.iter().copied().zip(rows.columns), count));
    }

    /// Takes rows that are sorted by time.
    pub fn push(&mut self, run: Batch) {
        if run.rows > 0 {
            self.insert(self.span(&run), Run::Hot(run));
        }
    }

    fn span(&self, run: &Batch) -> (i64, i64) {
        (self.time(run, 0), self.time(run, run.rows - 1))
    }

    fn insert(&mut self, (first, last): (i64, i64), run: Run) {
        (self.arrivals, self.rows) = (self.arrivals + 1, self.rows + run.rows());
        self.runs.insert((first, self.arrivals), (run, last));
    }

    /// The memory of the runs that have not spilled.
    pub fn hot_bytes(&self) -> usize {
        self.runs.values().map(|(run, _)| run.hot_bytes()).sum()
    }

    pub fn spill(&mut self, sorter: &mut Sorter) -> Result<()> {
        const PIECES: usize = 64;
        let hot: Vec<Run> = self.runs.extract_if(.., |_, (run, _)| !run.is_cold()).map(|(_, (run, _))| run).collect();
        self.rows -= hot.iter().map(Run::rows).sum::<usize>();
        for merged in joined(hot, 2 * self.buckets.disk.unit_bytes(), |_, _| true) {
            let merged = sorted(merged?, &Vec::from_iter(self.side.time.map(by)), None, sorter)?;
            let rows = merged.rows.div_ceil(PIECES).clamp(8, BATCH_ROWS);
            let pieces =
                Vec::from_iter((0..merged.rows).step_by(rows).map(|at| merged.slice(at..merged.rows.min(at + rows))));
            let spans = Vec::from_iter(pieces.iter().map(|piece| self.span(piece)));
            spans.into_iter().zip(self.buckets.disk.write(pieces)?).for_each(|(span, run)| self.insert(span, run));
        }
        Ok(())
    }

    /// The time of each row of a frame of its rows.
    pub fn times(&self, frame: &Batch) -> ScalarBuffer<i64> {
        self.side
            .time
            .and_then(|time| frame.columns.get(&time))
            .map_or_else(|| vec![0; frame.rows].into(), |times| values(times))
    }

    fn time(&self, run: &Batch, row: usize) -> i64 {
        self.side.time.map_or(0, |_| self.times(run)[row])
    }

    fn rows_through(&self, run: &Batch, last: i64) -> usize {
        self.side.time.map_or(run.rows, |_| self.times(run).partition_point(|time| *time <= last))
    }

    /// Rows on disk are taken to be evenly spread in time.
    fn count_through(&self, last: i64) -> usize {
        let count = |((first, _), (run, own)): (&(i64, u64), &(Run, i64))| match run {
            Run::Hot(frame) if *own > last => self.rows_through(frame, last),
            _ if *own > last => {
                (run.rows() as f64 * last.abs_diff(*first) as f64 / own.abs_diff(*first) as f64) as usize
            }
            _ => run.rows(),
        };
        self.runs.range(..=(last, u64::MAX)).map(count).sum()
    }

    /// Gives up the rows through a time. Those that have spilled may still be on disk.
    fn take_runs(&mut self, last: i64) -> Result<Vec<Run>> {
        let mut taken = vec![];
        while let Some(first) = self.runs.first_entry().filter(|first| first.key().0 <= last) {
            let ((first, arrival), (mut run, own)) = first.remove_entry();
            if own > last {
                let frame = run.load()?;
                let rows = self.rows_through(&frame, last);
                self.runs.insert((self.time(&frame, rows), arrival), (Run::Hot(frame.slice(rows..frame.rows)), own));
                run = Run::Hot(frame.slice(0..rows));
            }
            self.rows -= run.rows();
            // Runs that are all at one time, or at different ones, are then most likely in order already.
            let place = match (&run, self.side.place) {
                (Run::Hot(frame), Some(place)) => Some(values::<i64>(frame.column(place)?)[0]),
                _ => None,
            };
            taken.push(((first, place, arrival), run));
        }
        taken.sort_by_key(|(start, _)| *start);
        Ok(taken.into_iter().map(|(_, run)| run).collect())
    }

    /// Gives up the rows through a time, as runs.
    pub fn take(&mut self, last: i64) -> Result<Vec<Batch>> {
        let runs = self.take_runs(last)?;
        self.buckets.disk.load(runs)
    }

    /// Whether it has rows from before a time.
    pub fn has_before(&self, time: i64) -> bool {
        self.runs.keys().next().is_some_and(|(first, _)| *first < time)
    }

    /// Gives up the rows through a time, to be split by key.
    pub fn take_pile(&mut self, last: i64) -> Result<Pile> {
        self.take_runs(last).map(Pile::from_iter)
    }

    /// Its rows, as those of this side of their operator.
    pub fn export(&self, side: usize) -> impl Iterator<Item = Saved> {
        self.runs.values().map(move |(run, _)| Saved::waiting(side, run.clone()))
    }

    /// Gives up the rows through a time, in order of time, then of `more`, then of place.
    pub fn take_in_order(&mut self, last: i64, more: &[SortKey], sorter: &mut Sorter) -> Result<Batch> {
        let frame = Batch::concat(self.take(last)?)?;
        let keys: Vec<SortKey> = self.side.time.map(by).into_iter().chain(more.iter().cloned()).collect();
        if frame.rows == 0 { Ok(frame) } else { sorted(frame, &keys, self.side.place, sorter) }
    }
}
