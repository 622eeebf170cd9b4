//! Checkpoints, which hold all that a job needs to resume after an epoch, with any number of workers.
//!
//! At the epoch's seal, the scheduler records where each partition stands. Every worker then sends its open panes to
//! their owners, so that all state is in operators. Each of those hands in its
//! [`Journal`](crate::state::journal::Journal), and a barrier in the result queue tells the reader when all have. No
//! worker waits for another, or for the disk. On a cluster, each process writes its own segments when the leader asks,
//! and the leader's manifest names them all.

mod manifest;
mod restore;
mod rewind;
mod segment;
mod writer;

pub use self::manifest::{Durability, Manifest};
pub use self::restore::{restore, restore_output};
pub use self::writer::{CheckpointWriter, JobSnapshot};
