//! Moves rows and partial aggregates to the workers that own their keys, and control messages between processes.

pub mod message;
pub mod peers;
pub mod rows;
