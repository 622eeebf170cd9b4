//! What every statement of an engine runs on, and the jobs that statements start.

pub mod activity;
pub mod background;
pub mod context;
pub mod coordinator;
pub mod job;
pub mod locks;
mod shared;

pub use self::shared::{Ingestion, PushedJob, Runtime, TICK};
