//! What a query means: types, expressions, aggregates, plan nodes and the job that runs them.
//!
//! Nothing here does I/O. Every choice that can be made before running is made here, so that
//! building a dataflow from a [`job::Job`] is mechanical.

pub mod aggregate;
pub mod constraints;
pub mod error;
pub mod expr;
pub mod functions;
mod group;
pub mod instants;
pub mod job;
pub mod join;
pub mod kernel;
pub mod keyed;
pub mod layer;
mod list;
mod local_clock;
mod lookup;
pub mod memory;
pub mod names;
pub mod node;
pub mod over;
pub mod settings;
pub mod source;
pub mod text;
pub mod types;
mod typing;
pub mod user;
pub mod view;
mod watermark;
pub mod window;
pub mod wire;
pub mod zone;

pub use error::{Error, ErrorKind, Result};
pub use list::find_or_push;
