//! What a statement runs with, and the jobs that it starts.

pub mod activity;
pub mod context;
pub mod coordinator;
pub mod job;
