//! Delivers a job's results to its reader in order, with the count of the rows that it could not use.

pub mod batch;
mod changes;
pub mod counters;
pub mod delegation;
pub mod finisher;
pub mod merge;
pub mod queue;
