//! Turns the logical plan of a query into the operators that run it.
//!
//! [`Lowering`] makes a plan that follows the query's text, with its subqueries as joins. [`plan_job`] then rewrites it
//! by estimates for the stream engine. The view engine orders its joins with the same [`JoinGraph`].

mod estimate;
mod join_graph;
mod lower;
mod predicates;
mod rewrite;

pub use join_graph::{JoinGraph, JoinInput, KeyClass};
pub use lower::{Lowering, event_time};
pub use rewrite::{JobTarget, plan_job};
