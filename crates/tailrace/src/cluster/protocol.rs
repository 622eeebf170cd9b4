//! The messages between the processes of a cluster.

use serde::{Deserialize, Serialize};
use tailrace_cluster::LinkMonitor;
use tailrace_common::Result;
use tailrace_common::tasks::TaskPool;
use tailrace_common::wire::{self, Blob};
use tailrace_exec::memory::Memory;
use tailrace_plan::job::{RangeSearch, Slot};
use tailrace_stream::{LookupTable, Simd, build_lookup_table};

#[derive(Serialize, Deserialize)]
pub enum Instruction {
    /// A job's number, its [`JobPackage`](super::follower::JobPackage), and what the leader learnt when it opened the
    /// job.
    Job(u64, Blob, Blob),
    Views(Blob),
}

#[derive(Serialize, Deserialize)]
pub enum ControlMessage {
    /// A message between the parts of one job. Between followers it goes by way of the leader.
    Peer {
        job: u64,
        from: usize,
        to: usize,
        bytes: Blob,
    },
    /// The leader has finished with a job, so the followers may drop it.
    Release(u64),
    Reports(Blob),
    /// The leader asks with `None`, and a follower answers with its status.
    NodeStatus(Option<NodeStatus>),
    /// A follower has been told to stop.
    Stop,
    /// The leader sends this with its failure, if any, and each follower answers with it. A follower then ends when the
    /// leader has.
    Shutdown(Option<String>),
}

/// The rows of a join's build side, from which each process builds its own hash table.
#[derive(Serialize, Deserialize)]
pub struct LookupRows {
    pub rows: Vec<wire::Wire<arrow::array::RecordBatch>>,
    /// The first `keys` columns are the keys. `payload` has the slots of the next ones, and `range` reads the rest.
    pub keys: usize,
    pub payload: Vec<Slot>,
    pub range: RangeSearch,
}

impl LookupRows {
    pub fn table(&self, pool: &TaskPool) -> Result<LookupTable> {
        let batches = Vec::from_iter(self.rows.iter().map(|batch| batch.0.clone()));
        build_lookup_table(&batches, self.keys, self.payload.clone(), &self.range, pool)
    }
}

/// The address, the resources and the traffic of one process.
#[derive(Clone, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct NodeStatus {
    pub node: usize,
    pub address: Option<String>,
    pub threads: usize,
    pub simd: String,
    pub rows_in: u64,
    pub memory_bytes: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

impl NodeStatus {
    pub(crate) fn new(monitor: Option<&LinkMonitor>, threads: usize, rows_in: u64, memory: &Memory) -> NodeStatus {
        let (node, [sent_bytes, received_bytes]) =
            monitor.map_or((0, [0; 2]), |monitor| (monitor.node, monitor.traffic()));
        let address = monitor.map(|monitor| monitor.addresses[node].clone());
        let simd = Simd::choose(None).name();
        NodeStatus {
            node,
            address,
            threads,
            simd,
            rows_in,
            memory_bytes: memory.bytes() as u64,
            sent_bytes,
            received_bytes,
        }
    }
}
