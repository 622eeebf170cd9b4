//! The threads that send and receive control messages.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use tailrace_cluster::{Link, LinkMonitor};
use tailrace_common::{Error, Result, wire};

use super::protocol::ControlMessage;

/// Sends control messages in order, and never blocks. Its queue is bounded by those who send: results by the result
/// queue's credit, and the rest by the epochs and commits that may be under way.
#[derive(Clone)]
pub struct ControlSender(Sender<Vec<u8>>, Arc<LinkMonitor>);

impl ControlSender {
    pub fn new(link: &Link, monitor: &Arc<LinkMonitor>) -> Result<ControlSender> {
        const MOST_AT_ONCE: usize = 64;
        let (sender, messages) = channel();
        let link = link.clone();
        spawn(monitor, move || {
            messages
                .iter()
                .for_each(|first| link.send([first].into_iter().chain(messages.try_iter().take(MOST_AT_ONCE))));
            Ok(())
        })?;
        Ok(ControlSender(sender, monitor.clone()))
    }

    pub fn send(&self, control: &ControlMessage) {
        let _ = self.0.send(wire::pack(control).unwrap_or_else(|error| self.1.fail(error)));
    }
}

/// Starts a thread that the cluster cannot do without. If the thread fails or panics, the process ends.
pub fn spawn(monitor: &Arc<LinkMonitor>, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    let monitor = monitor.clone();
    let work = move || match std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)) {
        Ok(Ok(())) => {}
        Ok(Err(error)) => monitor.fail(error),
        Err(_) => monitor.fail(Error::internal("a thread of the cluster panicked")),
    };
    let thread = std::thread::Builder::new().name("tailrace-talk".into()).spawn(work);
    thread.map(drop).map_err(|error| Error::io("start a thread", error))
}
