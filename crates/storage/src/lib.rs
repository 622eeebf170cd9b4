//! A state folder: a log of commits, which is compacted in the background, and segments of operators' state.
//!
//! The store knows nothing about what it keeps. A commit changes *values*, which are small and are all held in memory,
//! and *collections* of rows, which are read only at the start. `docs/format.md` describes the bytes.

mod compact;
mod contents;
mod folder;
mod frame;
mod log;
mod object_log;
mod objects;
mod segment;
mod store;
mod tail;
#[cfg(test)]
mod tests;

pub use contents::{Collection, Edit};
pub use folder::{Location, sync_folder};
pub use objects::Objects;
pub use segment::{SegmentReader, SegmentWriter, Segments};
pub use store::{Store, Ticket};
