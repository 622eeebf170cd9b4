//! What a query means: plan nodes and the job that runs them.
//!
//! Nothing here does I/O. Every choice that can be made before running is made here, so that
//! building a dataflow from a [`job::Job`] is mechanical.

mod group;
pub mod instants;
pub mod job;
pub mod join;
pub mod keyed;
pub mod layer;
mod lookup;
pub mod node;
pub mod over;
pub mod settings;
pub mod source;
pub mod view;
mod watermark;
pub mod window;
