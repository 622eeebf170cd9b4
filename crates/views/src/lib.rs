//! Keeps views up to date over arrangements that they share, on differential dataflow.
//!
//! ```text
//! relation -> planner -> a dataflow for each new arrangement -> hosts, one on each worker
//! commit -> timeline -> epoch -> dataflows -> batches -> snapshots and subscriptions, on any thread
//! ```
//!
//! An arrangement is a relation's rows, sorted by a key and spread over the workers by the key's hash. Its batches
//! never change, so a reader takes a list of them and needs no worker.

mod arrangement;
pub mod codec;
mod dataflow;
mod fold;
mod host;
mod mapper;
mod planner;
mod protocol;
mod registry;
mod render;
pub mod row;
mod snapshot;
mod timeline;
mod trace;
mod views;

pub use arrangement::{Arrangement, Layout};
pub use differential_dataflow::consolidation::consolidate;
pub use host::Host;
pub use mapper::{Mapper, RangeFilter, RangeLookup};
pub use planner::{Blueprint, chosen_keys};
pub use protocol::{Command, Relay};
pub use snapshot::{ArrangementSnapshot, SnapshotSearch};
pub use timeline::Commit;
pub use timeline::subscription::Subscription;
pub use timeline::version::Snapshot;
pub use trace::{Bytes, ChangeSet, KeySet, Scan, Sorter};
pub use views::Views;

/// The number of copies of a row that are inserted or, if negative, deleted.
pub type Diff = i64;
/// Rows with their counts.
pub type Changes = Vec<(row::Row, Diff)>;
