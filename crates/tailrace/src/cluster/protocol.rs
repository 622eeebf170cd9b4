//! The messages between the processes of a cluster.

use serde::{Deserialize, Serialize};
use tailrace_cluster::Watch;
use tailrace_common::Result;
use tailrace_common::wire::{self, Blob};
use tailrace_plan::job::Slot;
use tailrace_stream::{LookupTable, Memory, Simd};

#[derive(Serialize, Deserialize)]
pub enum Instruction {
    /// A job's number, its [`JobPackage`](follower::Commission) and its briefing.
    Job(u64, Blob, Blob),
    Views(Blob),
}

#[derive(Serialize, Deserialize)]
pub enum ControlMessage {
    /// Within a job. Between followers it goes by way of the leader.
    Peer {
        job: u64,
        from: usize,
        to: usize,
        bytes: Blob,
    },
    /// The leader has no more use for a job.
    Release(u64),
    Reports(Blob),
    /// The leader asks with none, and a follower answers.
    NodeStatus(Option<NodeStatus>),
    /// A follower has been told to stop.
    Stop,
    /// From the leader with its failure, and in answer. A follower then ends when the leader has.
    Shutdown(Option<String>),
}

/// The rows of a look-up table, of which each process builds its own.
#[derive(Serialize, Deserialize)]
pub struct LookupRows {
    #[serde(with = "wire")]
    pub rows: arrow::array::RecordBatch,
    /// How many of the columns are keys, and the slots of the others.
    pub keys: usize,
    pub payload: Vec<Slot>,
}

impl LookupRows {
    pub fn table(&self) -> Result<LookupTable> {
        let (keys, others) = self.rows.columns().split_at(self.keys);
        LookupTable::new(keys, others, self.rows.num_rows(), self.payload.clone())
    }
}

/// What a process is and has done.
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
    pub(crate) fn new(watch: Option<&Watch>, threads: usize, rows_in: u64, memory: &Memory) -> NodeStatus {
        let (node, [sent_bytes, received_bytes]) = watch.map_or((0, [0; 2]), |own| (own.node, own.traffic()));
        let (address, simd) = (watch.map(|own| own.addresses[node].clone()), Simd::choose(None).name());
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
