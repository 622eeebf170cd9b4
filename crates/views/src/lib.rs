//! Keeps views up to date over arrangements that they share, on differential dataflow.
//!
//! ```text
//! relation -> planner -> a dataflow for each new arrangement -> hosts, one on each worker
//! commit -> inputs -> dataflows -> batches -> world -> snapshots and subscriptions, on any thread
//! ```
//!
//! An arrangement is a relation's rows, sorted by a key and spread over the workers by its hash.
//! Its batches never change, so a reader takes a list of them and needs no worker.

mod arrangement;
pub mod codec;
mod commit;
mod flat;
mod flow;
mod fold;
mod host;
mod mapper;
mod planner;
mod registry;
mod relay;
mod render;
pub mod row;
mod snapshot;
mod subscription;
mod trace;

pub use arrangement::{Arrangement, Layout};
pub use commit::Committer;
pub use differential_dataflow::consolidation::consolidate;
pub use flat::Bytes;
pub use host::{Command, Host};
pub use mapper::Mapper;
pub use planner::{Blueprint, chosen_keys};
pub use registry::Views;
pub use relay::Relay;
pub use snapshot::{Pending, Scan, Snapshot, World};
pub use subscription::Subscription;

/// How many times a row is added, or taken away.
pub type Diff = i64;
/// Rows with their counts.
pub type Changes = Vec<(row::Row, Diff)>;
