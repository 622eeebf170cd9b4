//! The forms that a query takes on its way from the binder to the workers. Nothing here does I/O.
//!
//! 1. [`logical`] is what the binder makes. Columns have identities, and subqueries are still expressions.
//! 2. [`node::Plan`] is a tree of operators over columns by position. The optimiser makes it, and rewrites it.
//! 3. A [`job::Job`] is what the stream engine runs, and a [`view::Relation`] is what the view engine keeps up to date.

pub mod job;
pub mod logical;
mod operators;
pub mod settings;
pub mod sink;
pub mod source;
pub mod view;
pub mod window;

pub use operators::{instants, join, keyed, layer, node, over, substitute};
