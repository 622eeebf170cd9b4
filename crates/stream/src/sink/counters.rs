//! Counts a job's rejected rows into its report, and sends all that a follower has counted to the leader.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_plan::job::Metrics;
use tailrace_plan::source::Notify;

use crate::exchange::peers::{JobMessage, Peers, Topic};
use crate::report::{RejectionKind, Report, Tally};
use crate::state::journal::JournalGroup;

/// Where a rejected row is in a job's input.
#[derive(Clone, Copy)]
pub struct RowPosition {
    pub epoch: u64,
    /// The number of the row's morsel, and the row's line within it.
    pub morsel: u64,
    pub line: usize,
}

impl RowPosition {
    /// Returns the position of a row that an operator has produced, which is after all the epoch's input.
    pub fn of_result(epoch: u64) -> RowPosition {
        RowPosition { epoch, morsel: u64::MAX, line: 0 }
    }
}

/// What a follower has counted since its last update.
#[derive(Serialize, Deserialize)]
pub struct CounterUpdate {
    rows_read: u64,
    bytes_read: u64,
    /// The counts of the metrics that have changed, by their index.
    metrics: Vec<(usize, [u64; 5])>,
    tallies: BTreeMap<(u64, RejectionKind), Tally>,
    /// The operators whose journal has grown too long to keep.
    overlong_journals: Vec<usize>,
}

impl JobMessage for CounterUpdate {
    const TOPIC: Topic = Topic::Counters;
}

/// What a follower needs to make its next update.
#[derive(Default)]
struct Unsent {
    /// The rejected rows that have not been sent, by epoch and kind.
    tallies: BTreeMap<(u64, RejectionKind), Tally>,
    /// What the other counts were when they were last sent.
    rows_read: u64,
    bytes_read: u64,
    metrics: Vec<[u64; 5]>,
}

/// The counts of one job in one process.
pub struct Counters {
    pub report: Arc<Report>,
    /// Where the first rejected row of each kind is announced at once. Only a job that never ends does so.
    notify_first: Option<Notify>,
    peers: Arc<Peers>,
    /// All the job's metrics, if there are other processes.
    metrics: Vec<Arc<Metrics>>,
    journals: Vec<Arc<JournalGroup>>,
    unsent: Mutex<Unsent>,
    /// While a checkpoint is in progress: its epoch, and the rejected rows of each kind in later epochs.
    after_cut: Mutex<Option<(u64, [u64; 4])>>,
}

impl Counters {
    pub fn new(
        report: Arc<Report>,
        notify_first: Option<Notify>,
        peers: Arc<Peers>,
        metrics: Vec<Arc<Metrics>>,
        journals: Vec<Arc<JournalGroup>>,
    ) -> Counters {
        Counters {
            report,
            notify_first,
            peers,
            metrics,
            journals,
            unsent: Mutex::default(),
            after_cut: Mutex::default(),
        }
    }

    /// Counts a row that was not used in full, as [`Tally::count`] does.
    pub fn count(&self, kind: RejectionKind, at: RowPosition, behind_nanos: i128, describe: impl FnOnce() -> String) {
        let count = |tally: &mut Tally| tally.count((at.morsel, at.line), behind_nanos, describe);
        match self.peers.is_follower() {
            true => count(self.unsent.lock().tallies.entry((at.epoch, kind)).or_default()),
            false => self.add_to_report(kind, at.epoch, 1, count),
        }
    }

    /// Lets `add` count `rows` rejected rows of an epoch in the report.
    fn add_to_report(&self, kind: RejectionKind, epoch: u64, rows: u64, add: impl FnOnce(&mut Tally)) {
        // The lock is held while the report changes, so that `end_cut` sees both changes or neither.
        let mut after_cut = self.after_cut.lock();
        if let Some((_, later)) = after_cut.as_mut().filter(|(cut_epoch, _)| epoch > *cut_epoch) {
            later[kind as usize] += rows;
        }
        let first = self.report.tally(kind, add);
        drop(after_cut);
        if let Some((first, notify)) = first.zip(self.notify_first.as_ref()) {
            let what = ["is late", "missed some of its windows", "is in no window", "was skipped"][kind as usize];
            notify(format!("a row {what}, {first}. Others like it are counted until the query stops"));
        }
    }

    /// Starts to count the rows of the epochs after `epoch` separately, since a checkpoint is cut there.
    pub fn begin_cut(&self, epoch: u64) {
        *self.after_cut.lock() = Some((epoch, [0; 4]));
    }

    /// Returns the tallies of the epochs up to the cut, for its checkpoint.
    pub fn end_cut(&self) -> [Tally; 4] {
        let mut after_cut = self.after_cut.lock();
        self.report.save(after_cut.take().map_or([0; 4], |(_, later)| later))
    }

    /// On a follower, sends the leader all that has been counted since the last call.
    pub fn send_to_leader(&self) {
        let since = |sent: &mut u64, now: u64| now.wrapping_sub(std::mem::replace(sent, now));
        let unsent = &mut *self.unsent.lock();
        unsent.metrics.resize(self.metrics.len(), [0; 5]);
        let changes = unsent.metrics.iter_mut().zip(self.metrics.iter().map(|metrics| metrics.counts()));
        let changes = changes.map(|(sent, now)| std::array::from_fn(|at| since(&mut sent[at], now[at])));
        self.peers.announce(&CounterUpdate {
            metrics: changes.enumerate().filter(|(_, counts)| *counts != [0; 5]).collect(),
            rows_read: since(&mut unsent.rows_read, self.report.rows_read.load(Relaxed)),
            bytes_read: since(&mut unsent.bytes_read, self.report.bytes_read.load(Relaxed)),
            tallies: std::mem::take(&mut unsent.tallies),
            overlong_journals: (0..self.journals.len()).filter(|index| self.journals[*index].is_overlong()).collect(),
        });
    }

    /// On the leader, adds what a follower has counted.
    pub fn receive(&self, CounterUpdate { rows_read, bytes_read, metrics, tallies, overlong_journals }: CounterUpdate) {
        self.report.rows_read.fetch_add(rows_read, Relaxed);
        self.report.bytes_read.fetch_add(bytes_read, Relaxed);
        for (index, counts) in metrics {
            self.metrics[index].add(counts);
        }
        for index in overlong_journals {
            self.journals[index].force_full_snapshot();
        }
        for ((epoch, kind), tally) in tallies {
            self.add_to_report(kind, epoch, tally.rows, |total| total.merge(tally));
        }
    }
}
