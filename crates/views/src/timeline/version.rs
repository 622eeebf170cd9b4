//! Versions: what an arrangement holds as of one epoch. A reader may have a version before the workers have made it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tailrace_common::{Error, Result};

use crate::Diff;
use crate::arrangement::Layout;
use crate::protocol::{Report, Shard};
use crate::snapshot::ArrangementSnapshot;
use crate::trace::Batch;

/// How often a blocked call checks whether it has been interrupted.
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// One arrangement's batches and errors, as all workers have reported them for one epoch.
pub(crate) struct Contents {
    layout: Arc<Layout>,
    shards: Vec<Shard>,
    /// True if `shards` include the rows of other processes.
    pub is_whole: bool,
    /// The memory that the arrangement takes in other processes.
    pub remote_bytes: u64,
    pub rows: Diff,
    /// The error that reading the arrangement meets.
    pub error: Option<Error>,
}

impl Contents {
    /// Combines the workers' reports. The arrangement had `rows_before` rows at its previous report.
    pub fn new(layout: Arc<Layout>, rows_before: Diff, reports: &[Report], feed_failure: Option<Error>) -> Contents {
        let remote = || reports.iter().flat_map(|report| &report.remote);
        let failure = || reports.iter().find_map(|report| report.failure.clone());
        Contents {
            layout,
            shards: reports.iter().map(|report| report.shard.clone()).collect(),
            is_whole: remote().all(|remote| remote.changes.is_some()),
            remote_bytes: remote().map(|remote| remote.bytes).sum(),
            rows: reports.iter().fold(rows_before, |rows, report| rows.wrapping_add(report.added)),
            error: failure().or_else(|| error_of_rows(reports)).or(feed_failure),
        }
    }

    /// Returns the memory that the batches take in this process.
    pub fn held_bytes(&self) -> usize {
        self.shards.iter().map(|shard| shard.lock().iter().map(Batch::size_bytes).sum::<usize>()).sum()
    }

    /// Returns the rows with a table's `recent` commits on top, or the error that reading them meets.
    pub fn read(&self, recent: Recent) -> Result<ArrangementSnapshot> {
        self.error.clone().map_or(Ok(()), Err)?;
        if !self.is_whole {
            return Err(Error::internal("some rows are in other processes"));
        }
        let shards = self.shards.iter().map(|shard| shard.lock().clone()).collect();
        Ok(ArrangementSnapshot {
            layout: self.layout.clone(),
            commits: recent.commits,
            shards,
            pending: recent.batches,
        })
    }
}

/// Returns the most frequent error of the first arrangement in which some row has one.
fn error_of_rows(reports: &[Report]) -> Option<Error> {
    let mut errors = Vec::from_iter(reports.iter().flat_map(|report| &report.errors));
    errors.sort_by_key(|(origin, error, _)| (*origin, error.message()));
    let total = |errors: &[&(u64, Error, Diff)]| errors.iter().fold(0, |sum: Diff, (.., n)| sum.wrapping_add(*n));
    // A row may be inserted by one path of a join and deleted by another, whose error has different words, so only the
    // total count decides whether there is an error.
    let failing = errors.chunk_by(|a, b| a.0 == b.0).find(|errors| total(errors) != 0)?;
    let most = failing.chunk_by(|a, b| a.1.message() == b.1.message()).max_by_key(|same| total(same))?;
    Some(most[0].1.clone())
}

/// A table's commits that the workers have not reported yet, and the number of all its commits.
#[derive(Clone, Default)]
pub(crate) struct Recent {
    pub batches: Vec<Batch>,
    pub commits: u64,
}

/// An arrangement as of one epoch.
#[derive(Default)]
pub(crate) struct Version {
    /// The contents once they are known, or an error if the arrangement was dropped first.
    contents: Mutex<Option<Result<Arc<Contents>>>>,
    is_known: Condvar,
}

impl Version {
    pub fn set(&self, contents: Result<Arc<Contents>>) {
        *self.contents.lock() = Some(contents);
        self.is_known.notify_all();
    }

    /// Waits for the contents. `stopped` is set if a worker has ended.
    pub fn wait(&self, stopped: &AtomicBool, interrupt: &AtomicBool) -> Result<Arc<Contents>> {
        let mut contents = self.contents.lock();
        loop {
            self.is_known.wait_while_for(&mut contents, |contents| contents.is_none(), POLL_INTERVAL);
            match &*contents {
                Some(contents) => return contents.clone(),
                None if interrupt.load(Relaxed) => return Err(Error::interrupted()),
                None if stopped.load(Relaxed) => return Err(Error::internal("a worker has stopped")),
                None => {}
            }
        }
    }
}

pub(crate) fn dropped() -> Error {
    Error::query("a table or view was dropped while it was read").coded("42P01")
}

/// Some arrangements as of one instant, between two commits.
pub struct Snapshot {
    /// The versions by id, in ascending order.
    pub(crate) versions: Vec<(u64, Arc<Version>, Recent)>,
    pub(crate) stopped: Arc<AtomicBool>,
}

impl Snapshot {
    fn find(&self, id: u64) -> Option<&(u64, Arc<Version>, Recent)> {
        self.versions.binary_search_by_key(&id, |(id, ..)| *id).ok().map(|at| &self.versions[at])
    }

    /// Returns true if the snapshot includes an arrangement.
    pub fn has(&self, id: u64) -> bool {
        self.find(id).is_some()
    }

    /// Returns one arrangement's rows, or the error that reading them meets. This waits until the arrangement has
    /// reached the snapshot's instant, which a table always has.
    pub fn read(&self, id: u64, interrupt: &AtomicBool) -> Result<ArrangementSnapshot> {
        let (_, version, recent) = self.find(id).ok_or_else(dropped)?;
        version.wait(&self.stopped, interrupt)?.read(recent.clone())
    }

    /// Waits until an arrangement has reached the snapshot's instant, whether or not its rows have errors.
    pub fn reach(&self, id: u64, interrupt: &AtomicBool) -> Result<()> {
        self.find(id).ok_or_else(dropped)?.1.wait(&self.stopped, interrupt).map(drop)
    }
}
