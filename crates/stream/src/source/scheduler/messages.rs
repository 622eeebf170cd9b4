//! What the schedulers of a job's processes tell each other.

use serde::{Deserialize, Serialize};
use tailrace_common::wire;

use crate::exchange::peers::{JobMessage, Topic};
use crate::source::assignment::Assignment;
use crate::source::partition::{PartitionSnapshot, PartitionStatus};

/// A message between schedulers. Each partition in one comes with its index.
#[derive(Serialize, Deserialize)]
pub enum SchedulerMessage {
    /// From the leader: the current epoch has ended.
    Seal(Seal),
    /// From the leader: partitions have appeared.
    Assign(Vec<(usize, Assignment)>),
    /// From the leader: read no more.
    Stop,
    /// From a follower: a request to end the given epoch.
    EndEpoch(u64),
    /// From a follower: it has stopped reading.
    Stopped,
    /// From a follower: where its partitions stand at a cut.
    Cut(#[serde(with = "wire::json")] Vec<(usize, PartitionSnapshot)>),
    /// From either: partitions that have moved.
    Status(Vec<(usize, PartitionStatus)>),
}

impl JobMessage for SchedulerMessage {
    const TOPIC: Topic = Topic::Scheduler;
}

/// The end of an epoch.
#[derive(Serialize, Deserialize)]
pub struct Seal {
    /// Whether a checkpoint is cut here.
    pub is_cut: bool,
    pub is_last: bool,
    /// The operators that take a full snapshot at this cut, or at the next.
    pub full_snapshots: Vec<usize>,
}
