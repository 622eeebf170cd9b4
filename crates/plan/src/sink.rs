//! The interface through which a follower writes its own rows for a sink, as parts that the leader then commits.

use arrow::array::RecordBatch;
use tailrace_common::Result;
use tailrace_common::tasks::TaskPool;

/// Returns once some parts are sure to survive a crash. It may run on another thread while more rows are written.
pub type Secure = Box<dyn FnOnce() -> Result<()> + Send>;

/// Parts that a follower has finished. No reader sees them until the leader's sink has committed them.
pub struct Handover {
    /// The list of the parts, in a form that only their connector reads.
    pub parts: Vec<u8>,
    /// This must succeed before a checkpoint that names the parts is stored.
    pub secure: Secure,
}

/// Writes a follower's rows for one sink. Rows that have not been handed over when it is dropped are discarded.
pub trait PartWriter: Send {
    /// Adds rows.
    fn write(&mut self, batch: &RecordBatch) -> Result<()>;

    /// Finishes the parts that have the rows since the last call.
    fn hand_over(&mut self) -> Result<Handover>;
}

/// Opens a writer from the description that the leader's sink has made. It fails unless this process can write where
/// the leader will find the parts.
pub type OpenPartWriter = fn(&[u8], &TaskPool) -> Result<Box<dyn PartWriter>>;
