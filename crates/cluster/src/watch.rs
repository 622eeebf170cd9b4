//! What all of a process's links share: the count of their bytes, and what is done when one is lost.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use tailrace_common::{Error, ErrorKind};

/// How long a loss waits to be told, if node 0 may be about to say what has caused it.
const HEARSAY: Duration = Duration::from_secs(1);

/// See the module.
pub struct Watch {
    /// The address of each node.
    pub addresses: Vec<String>,
    /// Which this is.
    pub node: usize,
    pub(crate) sent_bytes: AtomicU64,
    pub(crate) received_bytes: AtomicU64,
    /// Whether every node has come.
    pub(crate) is_whole: AtomicBool,
    is_over: AtomicBool,
    on_loss: Box<dyn Fn(Error) + Send + Sync>,
}

impl Watch {
    /// `on_loss` is called once at most, and must end the process.
    pub fn new(addresses: Vec<String>, node: usize, on_loss: impl Fn(Error) + Send + Sync + 'static) -> Watch {
        let (sent_bytes, received_bytes, is_whole, is_over) = Default::default();
        Watch { addresses, node, sent_bytes, received_bytes, is_whole, is_over, on_loss: Box::new(on_loss) }
    }

    /// A node, in a message.
    pub fn name(&self, node: usize) -> String {
        format!("node {node} ({})", self.addresses[node])
    }

    /// The bytes that this process has sent, and those that it has received.
    pub fn traffic(&self) -> [u64; 2] {
        [self.sent_bytes.load(Relaxed), self.received_bytes.load(Relaxed)]
    }

    /// From now on, no loss is told.
    pub fn part(&self) {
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
            WouldBlock | TimedOut => format!("has been silent for {} seconds", crate::link::SILENCE.as_secs()),
            UnexpectedEof | BrokenPipe | ConnectionReset => "has gone".into(),
            _ => format!("is cut off: {cause}"),
        };
        if self.node != 0 {
            std::thread::sleep(HEARSAY);
        }
        let error = Error::new(ErrorKind::Io, format!("{} {what}, so the cluster stops", self.name(node)));
        self.fail(error.hint("start every process again; with --state they carry on from the last checkpoint"))
    }
}
