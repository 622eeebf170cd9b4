//! What the stream engine and the view engine share: evaluating expressions, accumulators, frame bounds and the memory
//! pool. Nothing here knows about workers, epochs or dataflows.

pub mod accumulators;
pub mod adaptive;
pub mod batch;
mod calls;
pub mod columns;
pub mod comparisons;
mod evaluator;
pub mod event_time;
pub mod faults;
pub mod frame_bounds;
pub mod memory;
pub mod ranks;
pub mod row_store;
pub mod stages;

pub use evaluator::{Evaluated, Evaluator};
