//! An engine on several processes, for the command. It is no part of the public API.
//!
//! Node 0 *leads*: it alone has sessions, a catalog, sinks and the state's log. It sends each job and each command for
//! the views to the others as an *order*, in the order in which its own workers get them. The others *follow*, and are
//! workers and no more. All else is *talk*, which never waits.

mod control;
mod follower;
mod leader;
pub(crate) mod workers;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
pub use tailrace_cluster::Terms;
use tailrace_cluster::{Mesh, Watch};
use tailrace_common::wire::{self, Blob};
use tailrace_common::{Error, Result};
use tailrace_plan::job::Slot;
use tailrace_plan::source::Notify;
use tailrace_stream::{LookupTable, Memory, Simd};

pub use self::NodeStatus as Vitals;
pub(crate) use self::leader::{Leader, PackedJob};
use crate::Engine;
use crate::cluster::workers::Workers;
use crate::session::Session;

/// A process that has joined all the others.
pub struct Member {
    mesh: Mesh,
    watch: Arc<Watch>,
}

impl Member {
    /// Waits for every node at `addresses`. If one is lost afterwards, `on_loss` must end the process.
    pub fn join(
        addresses: Vec<String>,
        node: usize,
        terms: &Terms,
        notify: Notify,
        on_loss: impl Fn(Error) + Send + Sync + 'static,
    ) -> Result<Member> {
        let watch = Arc::new(Watch::new(addresses, node, on_loss));
        Ok(Member { mesh: Mesh::join(terms, &watch, &notify)?, watch })
    }

    /// For node 0: the cluster's engine. Its process must [`part`] before it ends.
    pub fn lead(self) -> Result<Engine> {
        let Mesh { exchange, lines, threads } = self.mesh;
        let leader = Leader::start(lines, self.watch.clone(), threads)?;
        Ok(Engine(Session::start(Workers::start(threads, Some((exchange, self.watch)), Some(leader))?).into()))
    }
}

/// Ends the other processes of an engine's cluster, if it has any. They fail too if this has a `failure`.
pub fn part(engine: &Engine, failure: Option<&str>) {
    engine.0.shared.runtime.workers.leader.iter().for_each(|leader| leader.part(failure));
}

/// Calls `stop` when another node is told to stop, or now if one has been.
pub fn on_stop(engine: &Engine, stop: impl FnOnce() + Send + 'static) {
    if let Some(leader) = &engine.0.shared.runtime.workers.leader {
        leader.on_stop(Box::new(stop));
    }
}

#[derive(Serialize, Deserialize)]
enum Instruction {
    /// A job's number, its [`JobPackage`](follower::Commission) and its briefing.
    Job(u64, Blob, Blob),
    Views(Blob),
}

#[derive(Serialize, Deserialize)]
enum ControlMessage {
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
pub(crate) struct LookupRows {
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
