//! What every statement of an engine runs on, and the jobs that statements start.

pub mod activity;
pub mod background;
pub mod context;
pub mod coordinator;
pub mod job;
mod shared;

pub use self::shared::{Ingestion, Runtime, TICK};
