//! The partition that discovers other partitions. A thread looks for them, so that no worker waits for a listing.

use std::sync::Arc;
use std::time::Duration;

use tailrace_common::Result;
use tailrace_plan::source::{Next, Partition, PartitionKind, ScanRequest};

use crate::runtime::background::{self, PartitionSender};
use crate::runtime::cancellation::{CancelOnDrop, Cancellation};

pub type Partitions = Vec<Box<dyn Partition>>;

/// Returns a discovery partition, and the sender for its [`Next::Found`]. Dropping the partition triggers
/// `cancellation`.
pub fn new(cancellation: &Cancellation, request: &ScanRequest) -> (Box<dyn Partition>, PartitionSender) {
    holding(cancellation.cancel_on_drop().into(), request)
}

/// Returns a discovery partition that keeps `cancel_on_drop`, which other partitions may share.
pub fn holding(cancel_on_drop: Arc<CancelOnDrop>, request: &ScanRequest) -> (Box<dyn Partition>, PartitionSender) {
    background::partition(
        "the search for new partitions".into(),
        PartitionKind::Discovery,
        Some(cancel_on_drop),
        request,
    )
}

/// Returns a discovery partition whose thread calls `look` at each `interval`, for the partitions that have appeared.
pub fn start(
    interval: Duration,
    request: &ScanRequest,
    mut look: impl FnMut() -> Result<Partitions> + Send + 'static,
) -> Result<Box<dyn Partition>> {
    let cancellation = Cancellation::default();
    let (partition, sender) = new(&cancellation, request);
    background::spawn("discovery", move || {
        while cancellation.sleep(interval) {
            let found = look();
            if !found.as_ref().is_ok_and(Vec::is_empty) {
                let _ = sender.give(found.map(Next::Found));
            }
        }
    })?;
    Ok(partition)
}
