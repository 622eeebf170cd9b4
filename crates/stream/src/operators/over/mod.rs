//! Window functions: ranks, value functions and aggregates over frames.

pub mod general;
pub mod lag;
pub mod partitioner;
pub mod single_key;
pub mod value_functions;
