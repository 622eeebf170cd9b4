//! A partition whose morsels come from a background thread, so that no worker waits for input. The thread waits while
//! the workers are behind.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};

use tailrace_common::{Error, Result};
use tailrace_plan::source::{Bookmark, Next, Partition, PartitionKind, ScanRequest};

use crate::runtime::cancellation::CancelOnDrop;

const MOST_WAITING: usize = 2;

struct BackgroundPartition {
    name: String,
    kind: PartitionKind,
    receiver: Receiver<Result<Next>>,
    _cancel_on_drop: Option<Arc<CancelOnDrop>>,
}

#[derive(Clone)]
pub struct PartitionSender {
    sender: SyncSender<Result<Next>>,
    wake: Arc<dyn Fn() + Send + Sync>,
}

/// Returns a partition, and the sender through which a thread fills it. The partition keeps `cancel_on_drop` until it
/// is dropped.
pub fn partition(
    name: String,
    kind: PartitionKind,
    cancel_on_drop: Option<Arc<CancelOnDrop>>,
    request: &ScanRequest,
) -> (Box<dyn Partition>, PartitionSender) {
    let (sender, receiver) = sync_channel(MOST_WAITING);
    (
        Box::new(BackgroundPartition { name, kind, receiver, _cancel_on_drop: cancel_on_drop }),
        PartitionSender { sender, wake: request.wake.clone() },
    )
}

impl PartitionSender {
    /// Queues the partition's next answer, and waits if the queue is full. Fails if the partition has been dropped.
    pub fn give(&self, next: Result<Next>) -> Result<()> {
        self.sender.send(next).map_err(|_| Error::interrupted())?;
        (self.wake)();
        Ok(())
    }

    pub fn end(&self, outcome: Result<()>) {
        let _ = self.give(outcome.map(|()| Next::End));
    }
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(format!("tailrace-{name}")).spawn(work);
    thread.map(drop).map_err(|error| Error::io("start a thread", error))
}

impl Partition for BackgroundPartition {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn kind(&self) -> PartitionKind {
        self.kind
    }

    fn next(&mut self) -> Result<Next> {
        match self.receiver.try_recv() {
            Ok(next) => next,
            Err(TryRecvError::Empty) => Ok(Next::Pending),
            Err(TryRecvError::Disconnected) => Err(Error::internal("the thread that reads it has ended")),
        }
    }

    /// A thread cannot go back, so whatever it sends is taken to follow the bookmark.
    fn seek(&mut self, _: &Bookmark) -> Result<()> {
        Ok(())
    }
}
