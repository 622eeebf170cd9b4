//! What all of a process's links share: the counts of their bytes, and the action to take when one is lost.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use tailrace_common::{Error, ErrorKind};

/// A peer that sends nothing for this long is lost.
pub const SILENCE: Duration = Duration::from_secs(5);
/// How long a follower waits before it reports a lost link, since node 0 may be about to send the cause.
const FOLLOWER_GRACE: Duration = Duration::from_secs(1);

/// Counts the traffic of a process's links, and ends the process when one is lost.
pub struct LinkMonitor {
    /// The address of each node.
    pub addresses: Vec<String>,
    /// The number of this node.
    pub node: usize,
    pub(crate) sent_bytes: AtomicU64,
    pub(crate) received_bytes: AtomicU64,
    /// True once every node has joined.
    pub(crate) is_complete: AtomicBool,
    is_over: AtomicBool,
    on_loss: Box<dyn Fn(Error) + Send + Sync>,
}

impl LinkMonitor {
    /// Creates the monitor of node `node`. `on_loss` is called at most once, and must end the process.
    pub fn new(addresses: Vec<String>, node: usize, on_loss: impl Fn(Error) + Send + Sync + 'static) -> LinkMonitor {
        let (sent_bytes, received_bytes, is_complete, is_over) = Default::default();
        LinkMonitor { addresses, node, sent_bytes, received_bytes, is_complete, is_over, on_loss: Box::new(on_loss) }
    }

    /// Returns a node's name for messages.
    pub fn name(&self, node: usize) -> String {
        format!("node {node} ({})", self.addresses[node])
    }

    /// Returns the bytes that this process has sent, and those that it has received.
    pub fn traffic(&self) -> [u64; 2] {
        [self.sent_bytes.load(Relaxed), self.received_bytes.load(Relaxed)]
    }

    /// Stops reporting lost links, because the cluster is shutting down.
    pub fn leave(&self) {
        self.is_over.store(true, SeqCst);
    }

    /// Ends the process, unless it is ending already.
    pub fn fail(&self, error: Error) -> ! {
        if !self.is_over.swap(true, SeqCst) {
            (self.on_loss)(error);
        }
        loop {
            std::thread::park();
        }
    }

    pub(crate) fn lose(&self, node: usize, cause: std::io::Error) -> ! {
        use std::io::ErrorKind::*;
        let what = match cause.kind() {
            WouldBlock | TimedOut => format!("has been silent for {} seconds", SILENCE.as_secs()),
            UnexpectedEof | BrokenPipe | ConnectionReset => "has gone".into(),
            _ => format!("is cut off: {cause}"),
        };
        if self.node != 0 {
            std::thread::sleep(FOLLOWER_GRACE);
        }
        let error = Error::new(ErrorKind::Io, format!("{} {what}, so the cluster stops", self.name(node)));
        self.fail(error.hint("start every process again; with --state they carry on from the last checkpoint"))
    }
}
