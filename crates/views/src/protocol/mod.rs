//! The commands that sessions send to the host on each worker, and the reports that come back.

mod relay;
mod sender;

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_common::Error;

pub use self::relay::Relay;
pub(crate) use self::sender::{CommandSender, POLL_INTERVAL};
use crate::dataflow::Dataflow;
use crate::trace::Batch;
use crate::{Changes, Diff};

/// A command for every host.
#[derive(Clone)]
pub struct Command(pub(crate) Action);

#[derive(Clone)]
pub(crate) enum Action {
    /// Builds a dataflow that begins at the given epoch.
    Install(Arc<Dataflow>, u64),
    /// Feeds changes to an input at an epoch, as one share for each worker. A follower receives only its own workers'
    /// shares.
    Change(u64, u64, Arc<[Mutex<Changes>]>),
    Finish(Arc<Finish>),
    /// Closes an input.
    Close(u64),
    /// Makes followers report an arrangement's rows from now on, because sessions will read them.
    Copy(u64),
    Drop(u64),
}

/// Ends an epoch of some inputs, and waits until some arrangements have processed it.
pub(crate) struct Finish {
    pub epoch: u64,
    /// The inputs that advance, in ascending order.
    pub inputs: Vec<u64>,
    pub awaited: Vec<u64>,
    /// True if the reply should report what the awaited arrangements hold.
    pub reports: bool,
    /// Receives each worker's index and reports.
    pub reply: Box<dyn Fn(usize, Vec<Report>) + Send + Sync>,
}

/// An arrangement's batches on one worker. After a merge, the merged batches replace them with the same rows.
pub(crate) type Shard = Arc<Mutex<Vec<Batch>>>;

/// What one worker holds of an arrangement after an epoch.
#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub id: u64,
    #[serde(skip)]
    pub shard: Shard,
    /// The batches that are new since the last report.
    #[serde(skip)]
    pub fresh: Vec<Batch>,
    /// The net number of rows that the new batches add.
    pub added: Diff,
    pub errors: Vec<(Error, Diff)>,
    /// What a follower reports instead of its batches.
    pub remote: Option<RemoteReport>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RemoteReport {
    pub bytes: u64,
    /// The changes that the leader's copy lacks, if the leader keeps one.
    pub changes: Option<Changes>,
}
