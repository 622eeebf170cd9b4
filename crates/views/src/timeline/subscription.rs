//! Subscriptions, which deliver an arrangement's rows and then its changes. A commit never waits for a subscriber.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tailrace_common::{Error, Result};

use crate::arrangement::Arrangement;
use crate::snapshot::ArrangementSnapshot;
use crate::timeline::watch::Watch;
use crate::trace::{Batch, Bytes, ChangeSet, Scan};
use crate::{Changes, Diff};

/// A subscriber is cut off when this much is queued for it, not counting the largest commit.
const MOST_BYTES: usize = 16 << 20;

/// The commits that one subscriber has not read yet.
#[derive(Default)]
pub(crate) struct Queue {
    waiting: Mutex<Waiting>,
    changed: Condvar,
}

#[derive(Default)]
struct Waiting {
    commits: VecDeque<(Vec<Batch>, usize)>,
    bytes: usize,
    /// An upper bound on the size of the largest queued commit, which is at most `bytes`.
    largest: usize,
    failure: Option<Error>,
}

impl Queue {
    /// Returns the net changes of all the queued commits.
    pub fn changes(&self) -> Result<Changes> {
        let waiting = self.waiting.lock();
        waiting.failure.clone().map_or(Ok(()), Err)?;
        Ok(ChangeSet(waiting.commits.iter().flat_map(|(batches, _)| batches).cloned().collect()).changes())
    }

    /// Queues a commit's batches, or the error that ends the subscription. Returns false once the subscription has
    /// ended.
    pub fn push(&self, batches: Result<Vec<Batch>>) -> bool {
        let mut waiting = self.waiting.lock();
        match batches {
            Ok(batches) if batches.is_empty() => return true,
            Ok(_) if waiting.bytes - waiting.largest > MOST_BYTES => {
                let error = Error::new(
                    tailrace_common::ErrorKind::Io,
                    format!(
                        "the subscriber is too slow: it fell more than {} MB behind, and was cut off",
                        MOST_BYTES >> 20
                    ),
                );
                let error = error.hint("subscribe again, and read the changes as they come").coded("53000");
                *waiting = Waiting { failure: Some(error), ..Waiting::default() };
            }
            Ok(batches) => {
                let bytes = batches.iter().map(Batch::size_bytes).sum();
                waiting.commits.push_back((batches, bytes));
                (waiting.bytes, waiting.largest) = (waiting.bytes + bytes, waiting.largest.max(bytes));
            }
            Err(error) => waiting.failure = Some(error),
        }
        self.changed.notify_one();
        waiting.failure.is_none()
    }
}

/// The reader's end of a subscription.
pub struct Subscription {
    /// The arrangement that is subscribed to.
    pub arrangement: Arc<Arrangement>,
    pub(crate) queue: Arc<Queue>,
    _watch: Arc<Watch>,
    /// The unread rows of the current commit, as one scan for each sign. The last scan is read first.
    scans: Vec<(Diff, Scan)>,
}

impl Subscription {
    /// Returns a subscription that starts with the changes which turn the rows that its reader `had` into `rows`.
    pub(crate) fn new(
        arrangement: &Arc<Arrangement>,
        (queue, watch): (Arc<Queue>, Arc<Watch>),
        rows: ArrangementSnapshot,
        had: Changes,
    ) -> Subscription {
        let signs: &[Diff] = if had.is_empty() { &[1] } else { &[1, -1] };
        let gone = had.into_iter().map(|(row, count)| (row, -count)).collect();
        let rows = rows.with(&ChangeSet::new(gone, arrangement.layout.keys));
        let scans = signs.iter().map(|sign| (*sign, rows.signed(*sign))).collect();
        Subscription { arrangement: arrangement.clone(), queue, _watch: watch, scans }
    }

    /// Returns true if part of the current commit is still unread.
    pub fn has_rows(&self) -> bool {
        !self.scans.is_empty()
    }

    /// Waits up to `timeout` for a commit. Returns true if there is anything to read.
    pub fn wait(&self, timeout: Duration) -> bool {
        let mut waiting = self.queue.waiting.lock();
        let is_idle = |waiting: &mut Waiting| waiting.commits.is_empty() && waiting.failure.is_none();
        self.has_rows() || !self.queue.changed.wait_while_for(&mut waiting, is_idle, timeout).timed_out()
    }

    /// Returns some rows that are all inserted (1) or all deleted (-1). Within a commit, deletions come first.
    pub fn next(&mut self, most_rows: usize) -> Result<Option<(Diff, Bytes)>> {
        if self.scans.is_empty() {
            let mut waiting = self.queue.waiting.lock();
            let Some((batches, bytes)) = waiting.commits.pop_front() else {
                return waiting.failure.clone().map_or(Ok(None), Err);
            };
            waiting.bytes -= bytes;
            waiting.largest = waiting.largest.min(waiting.bytes);
            self.scans = [1, -1].map(|sign| (sign, Scan::new(batches.iter(), &[], sign))).into();
        }
        let mut rows = None;
        while let Some((sign, scan)) = self.scans.last_mut() {
            if !scan.has_more() {
                self.scans.pop();
            } else if rows.is_none() {
                rows = Some((*sign, scan.take(most_rows)));
            } else {
                break;
            }
        }
        Ok(rows)
    }
}
