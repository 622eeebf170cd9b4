//! The partition that finds others. A thread looks for them, so that no worker waits for a listing.

use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;

use tailrace_plan::source::{Bookmark, Kind, Next, Partition, Request};
use tailrace_plan::{Error, Result};

pub type Partitions = Vec<Box<dyn Partition>>;

struct Scout {
    found: Receiver<Result<Partitions>>,
    /// Dropping it ends the thread.
    _stop: SyncSender<()>,
}

/// One that calls `look` so often for the partitions that have appeared.
pub fn start(
    interval: Duration,
    request: &Request,
    mut look: impl FnMut() -> Result<Partitions> + Send + 'static,
) -> Result<Box<dyn Partition>> {
    let ((sender, found), (stop, stopped), wake) = (sync_channel(1), sync_channel::<()>(0), request.wake.clone());
    let watch = move || {
        while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
            let found = look();
            if !found.as_ref().is_ok_and(Vec::is_empty) && sender.send(found).is_ok() {
                wake();
            }
        }
    };
    let thread = std::thread::Builder::new().name("tailrace-scout".into()).spawn(watch);
    thread.map_err(|error| Error::io("start a thread", error))?;
    Ok(Box::new(Scout { found, _stop: stop }))
}

impl Partition for Scout {
    fn name(&self) -> String {
        "the search for new partitions".into()
    }

    fn kind(&self) -> Kind {
        Kind::Scout
    }

    fn next(&mut self) -> Result<Next> {
        self.found.try_recv().map_or(Ok(Next::Pending), |found| found.map(Next::Found))
    }

    fn seek(&mut self, _: &Bookmark) -> Result<()> {
        Ok(())
    }
}
