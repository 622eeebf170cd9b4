//! Reads a job's inputs: schedules the morsels of their partitions, decodes them, and groups them into epochs.

pub mod assignment;
pub mod carry;
pub mod cut;
mod held;
pub mod jumps;
pub mod morsel;
pub mod partition;
pub mod scan;
pub mod scheduler;
