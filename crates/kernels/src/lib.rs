//! Kernels that gain from SIMD or from a fixed memory layout, and so are compiled ahead of time.
#![allow(unsafe_code)]

pub mod gather;
#[cfg(all(test, target_os = "linux"))]
mod guest;
mod join;
mod machine;
mod pairs;
mod selection;
mod simd;
mod table;
#[cfg(feature = "rdma")]
pub mod verbs;

pub use join::{HashJoin, MergeJoin};
pub use machine::{Topology, Urgency, has_fast_tier, memory_bytes, node_of, start_writeback, touched};
pub use pairs::{Parts, Sorter};
pub use selection::{CHUNK_ROWS, Mask, Selection};
pub use simd::{Lane, Simd, prefetch, prefetch_line, scan};
pub use table::{HashTable, Room, WARMED_ROWS};
