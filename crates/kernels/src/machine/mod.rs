//! The machine's nodes and tiers of memory, and what is placed on them.
//!
//! Whole rows and state stay in the large tier, on their worker's node. Only key/pointer arrays go
//! to the fast tier. Placement is advice: where a file is unreadable or a call fails, the work goes
//! on in ordinary memory.

mod array;
mod calls;
#[cfg(test)]
mod described;
pub(crate) mod files;
mod limit;
pub(crate) mod nodes;
mod policy;
mod tiers;
mod topology;

pub(crate) use array::PairArray;
pub use calls::{node_of, start_writeback};
pub use limit::memory_bytes;
pub use policy::Urgency;
pub use tiers::{has_fast_tier, touched};
pub use topology::Topology;
