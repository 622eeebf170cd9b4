//! How far one arrangement has got, and who waits for its next epochs.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tailrace_common::Error;
use tailrace_exec::memory::{Meter, Size};

use super::input::Backlog;
use crate::arrangement::{Arrangement, Layout};
use crate::protocol::Report;
use crate::timeline::subscription::Queue;
use crate::timeline::version::{Contents, Version, dropped};

pub struct Progress {
    layout: Arc<Layout>,
    pub inputs: Arc<[u64]>,
    pub is_table: bool,
    /// Whether followers have been told to report its rows.
    pub is_copied: bool,
    meter: Arc<Mutex<Option<Meter>>>,
    /// The last version that all workers have reported, with its contents and the memory of those.
    pub reported: Option<(Arc<Version>, Arc<Contents>)>,
    reported_bytes: usize,
    awaited: VecDeque<AwaitedEpoch>,
    /// Each subscriber's queue, with the last epoch that it does not need.
    subscribers: Vec<(Weak<Queue>, u64)>,
}

/// An epoch that some worker has not reported yet.
struct AwaitedEpoch {
    epoch: u64,
    version: Arc<Version>,
    reports: Vec<Option<Report>>,
    feed_failure: Option<Error>,
    _backlogs: Vec<Arc<Backlog>>,
}

impl Progress {
    pub fn new(arrangement: &Arrangement) -> Progress {
        Progress {
            layout: arrangement.layout.clone(),
            inputs: arrangement.inputs.clone(),
            is_table: arrangement.is_table(),
            is_copied: false,
            meter: arrangement.meter.clone(),
            reported: None,
            reported_bytes: 0,
            awaited: VecDeque::new(),
            subscribers: vec![],
        }
    }

    /// Starts to wait for each worker's report of an epoch.
    pub fn expect(&mut self, epoch: u64, workers: usize, feed_failure: Option<Error>, backlogs: Vec<Arc<Backlog>>) {
        let reports = Vec::from_iter((0..workers).map(|_| None));
        self.awaited.push_back(AwaitedEpoch {
            epoch,
            version: Arc::default(),
            reports,
            feed_failure,
            _backlogs: backlogs,
        });
    }

    /// Returns true if an epoch has not been reported.
    pub fn is_behind(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// Returns the version of the last epoch that the arrangement has been given.
    pub fn latest(&self) -> Option<Arc<Version>> {
        let reported = self.reported.as_ref().map(|(version, _)| version);
        self.awaited.back().map(|awaited| &awaited.version).or(reported).cloned()
    }

    /// Passes the changes of the epochs after `epoch` to a queue.
    pub fn subscribe(&mut self, queue: &Arc<Queue>, epoch: u64) {
        self.subscribers.push((Arc::downgrade(queue), epoch));
    }

    /// Takes a worker's report. If that completes an epoch, returns the version that it replaces, so that the caller
    /// can free it.
    pub fn take(&mut self, worker: usize, report: Report) -> Option<Option<Arc<Contents>>> {
        let at = self.awaited.binary_search_by_key(&report.epoch, |awaited| awaited.epoch).ok()?;
        self.awaited[at].reports[worker] = Some(report);
        // Each worker reports its epochs in order, so they are completed in order.
        let complete = self.awaited.pop_front_if(|awaited| awaited.reports.iter().all(Option::is_some))?;
        let reports = Vec::from_iter(complete.reports.into_iter().flatten());
        let rows_before = self.reported.as_ref().map_or(0, |(_, contents)| contents.rows);
        let contents = Arc::new(Contents::new(self.layout.clone(), rows_before, &reports, complete.feed_failure));
        self.subscribers.retain(|(queue, first)| {
            let fresh = || Ok(reports.iter().flat_map(|report| &report.fresh).cloned().collect());
            let give = |queue: Arc<Queue>| {
                complete.epoch <= *first || queue.push(contents.error.clone().map_or_else(fresh, Err))
            };
            queue.upgrade().is_some_and(give)
        });
        complete.version.set(Ok(contents.clone()));
        Some(self.reported.replace((complete.version, contents)).map(|(_, earlier)| earlier))
    }

    /// Measures the reported batches again, since merging may have shrunk them.
    pub fn measure(&mut self) {
        self.reported_bytes = self.reported.as_ref().map_or(0, |(_, contents)| contents.held_bytes());
    }

    /// Records the arrangement's memory, given that of a table's recent commits.
    pub fn record(&self, recent_bytes: usize) {
        if let Some(meter) = self.meter.lock().as_mut() {
            meter.record(Size::pinned(self.reported_bytes + recent_bytes));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.awaited.iter().for_each(|awaited| awaited.version.set(Err(dropped())));
    }
}
