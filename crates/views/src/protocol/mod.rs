//! The commands that sessions send to the host on each worker, and the reports that come back.

mod relay;

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_common::Error;
use tailrace_exec::memory::Budget;

pub use self::relay::Relay;
use crate::dataflow::Dataflow;
use crate::trace::{Batch, ChangeSet};
use crate::{Changes, Diff};

/// A command for every host.
#[derive(Clone)]
pub struct Command(pub(crate) Action);

/// Receives a worker's index and some of its reports.
pub(crate) type Reply = Arc<dyn Fn(usize, Vec<Report>) + Send + Sync>;

#[derive(Clone)]
pub(crate) enum Action {
    /// Builds a dataflow that begins at an epoch.
    Install {
        dataflow: Arc<Dataflow>,
        began: u64,
        budget: Budget,
        reply: Reply,
    },
    Epoch(Arc<Epoch>),
    /// Closes an input, after the changes that it has been given.
    Close(u64),
    /// Makes followers report an arrangement's rows from now on, because sessions will read them.
    Copy(u64),
    Drop(u64),
}

/// The changes of one epoch.
pub(crate) struct Epoch {
    pub epoch: u64,
    pub changes: Vec<(u64, Shares)>,
    /// The inputs that have no further changes in this epoch.
    pub advanced: Vec<u64>,
    /// The arrangements that report what they hold once they have processed the epoch.
    pub reported: Vec<u64>,
}

/// Changes to one input, of which each worker feeds a share.
pub(crate) enum Shares {
    /// Changes to a table. Each worker takes the keys that it owns.
    ByKey(ChangeSet),
    /// A list for each worker. A follower receives only the lists of its own workers.
    Listed(Vec<Mutex<Changes>>),
}

impl Shares {
    /// Deals changes out evenly.
    pub fn even(mut changes: Changes, workers: usize) -> Shares {
        let rows = changes.len() / workers;
        let mut shares = Vec::from_iter((1..workers).map(|_| changes.split_off(changes.len() - rows)));
        shares.insert(0, changes);
        Shares::Listed(shares.into_iter().map(Mutex::new).collect())
    }
}

/// An arrangement's batches on one worker. After a merge, the merged batches replace them with the same rows.
pub(crate) type Shard = Arc<Mutex<Vec<Batch>>>;

/// What one worker holds of an arrangement after an epoch.
#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub id: u64,
    pub epoch: u64,
    #[serde(skip)]
    pub shard: Shard,
    /// The batches that are new since the last report.
    #[serde(skip)]
    pub fresh: Vec<Batch>,
    /// The net number of rows that the new batches add.
    pub added: Diff,
    /// The errors of rows in this arrangement and in those that it depends on. Each has the id of the arrangement in
    /// which it arises, and the number of rows that cause it.
    pub errors: Vec<(u64, Error, Diff)>,
    /// What has ended the dataflow of one of those arrangements.
    pub failure: Option<Error>,
    /// What a follower reports instead of its batches.
    pub remote: Option<RemoteReport>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RemoteReport {
    pub bytes: u64,
    /// The changes that the leader's copy lacks, if the leader keeps one.
    pub changes: Option<Changes>,
}
