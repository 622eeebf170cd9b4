//! The partition that finds others. A thread looks for them, so that no worker waits for a listing.

use std::sync::Arc;
use std::time::Duration;

use tailrace_common::Result;
use tailrace_plan::source::{Next, Partition, PartitionKind, ScanRequest};

use crate::runtime::background::{self, PartitionSender};
use crate::runtime::cancellation::{CancelOnDrop, Cancellation};

pub type Partitions = Vec<Box<dyn Partition>>;

/// One that is given [`Next::Found`]. `cancellation` is due once it is read no more.
pub fn new(cancellation: &Cancellation, request: &ScanRequest) -> (Box<dyn Partition>, PartitionSender) {
    holding(cancellation.cancel_on_drop().into(), request)
}

/// The same, with an interest that other partitions may share.
pub fn holding(cancel_on_drop: Arc<CancelOnDrop>, request: &ScanRequest) -> (Box<dyn Partition>, PartitionSender) {
    background::partition(
        "the search for new partitions".into(),
        PartitionKind::Discovery,
        Some(cancel_on_drop),
        request,
    )
}

/// One that calls `look` so often for the partitions that have appeared.
pub fn start(
    interval: Duration,
    request: &ScanRequest,
    mut look: impl FnMut() -> Result<Partitions> + Send + 'static,
) -> Result<Box<dyn Partition>> {
    let cancellation = Cancellation::default();
    let (discovery, feeder) = new(&cancellation, request);
    background::spawn("scout", move || {
        while cancellation.sleep(interval) {
            let found = look();
            if !found.as_ref().is_ok_and(Vec::is_empty) {
                let _ = feeder.give(found.map(Next::Found));
            }
        }
    })?;
    Ok(discovery)
}
