//! Delivers a job's results to its reader, in order.

pub mod finish;
pub mod merge;
pub mod queue;
pub mod results;
