//! The threads that send and receive control messages.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use tailrace_cluster::{Link, Watch};
use tailrace_common::{Error, Result, wire};

use super::protocol::ControlMessage;

/// Sends control messages in order, and never blocks. Its queue is bounded by those who send: results by the result
/// queue's credit, and the rest by the epochs and commits that may be under way.
#[derive(Clone)]
pub struct ControlSender(Sender<Vec<u8>>, Arc<Watch>);

impl ControlSender {
    pub fn new(link: &Link, watch: &Arc<Watch>) -> Result<ControlSender> {
        const MOST_AT_ONCE: usize = 64;
        let (sender, messages) = channel();
        let link = link.clone();
        spawn(watch, move || {
            messages
                .iter()
                .for_each(|first| link.send([first].into_iter().chain(messages.try_iter().take(MOST_AT_ONCE))));
            Ok(())
        })?;
        Ok(ControlSender(sender, watch.clone()))
    }

    pub fn send(&self, talk: &ControlMessage) {
        let _ = self.0.send(wire::pack(talk).unwrap_or_else(|error| self.1.fail(error)));
    }
}

/// Starts a thread that the cluster cannot do without. If the thread fails or panics, the process ends.
pub fn spawn(watch: &Arc<Watch>, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    let watch = watch.clone();
    let work = move || match std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)) {
        Ok(Ok(())) => {}
        Ok(Err(error)) => watch.fail(error),
        Err(_) => watch.fail(Error::internal("a thread of the cluster panicked")),
    };
    let thread = std::thread::Builder::new().name("tailrace-talk".into()).spawn(work);
    thread.map(drop).map_err(|error| Error::io("start a thread", error))
}
