//! Reads a job's inputs: schedules the morsels of their partitions, decodes them, and groups them into epochs.

pub mod morsel;
pub mod partition;
pub mod scheduler;
