//! The partition that finds others. A thread looks for them, so that no worker waits for a listing.

use std::sync::Arc;
use std::time::Duration;

use tailrace_common::Result;
use tailrace_plan::source::{Next, Partition, PartitionKind, ScanRequest};

use crate::fed::{self, Feeder};
use crate::halt::{Halt, Interest};

pub type Partitions = Vec<Box<dyn Partition>>;

/// One that is given [`Next::Found`]. `halt` is due once it is read no more.
pub fn new(halt: &Halt, request: &ScanRequest) -> (Box<dyn Partition>, Feeder) {
    holding(halt.interest().into(), request)
}

/// The same, with an interest that other partitions may share.
pub fn holding(interest: Arc<Interest>, request: &ScanRequest) -> (Box<dyn Partition>, Feeder) {
    fed::partition("the search for new partitions".into(), PartitionKind::Discovery, Some(interest), request)
}

/// One that calls `look` so often for the partitions that have appeared.
pub fn start(
    interval: Duration,
    request: &ScanRequest,
    mut look: impl FnMut() -> Result<Partitions> + Send + 'static,
) -> Result<Box<dyn Partition>> {
    let halt = Halt::default();
    let (scout, feeder) = new(&halt, request);
    fed::spawn("scout", move || {
        while halt.sleep(interval) {
            let found = look();
            if !found.as_ref().is_ok_and(Vec::is_empty) {
                let _ = feeder.give(found.map(Next::Found));
            }
        }
    })?;
    Ok(scout)
}
