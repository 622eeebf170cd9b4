//! Turns the logical plan of a query into the operators that run it.

mod lower;

pub use lower::{Lowering, event_time};
