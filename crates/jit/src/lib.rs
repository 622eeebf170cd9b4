//! Compiles the loops of a job to machine code, and owns the memory that they work on.
//!
//! A loop is compiled when it first meets a batch, for that batch's layout: which columns have
//! NULLs, and which text is dictionary-encoded. It may also be compiled ahead, on another thread.
//! Hashing, probing and accumulating are inline; Rust
//! is called only to insert a key, grow a buffer or divide decimals. Compiled code never traps: it
//! notes the failure against the row and goes on. What leaves this crate is Arrow arrays.
#![allow(unsafe_code)]

mod codegen;
mod column;
mod emit;
mod groups;
mod keys;
mod lookup;
mod places;
mod program;
mod runtime;
mod totals;
mod words;

pub use column::Columns;
pub use emit::{Emitted, Emitter};
pub use groups::{Accumulator, Finder, Grouper, Groups, Method, are_narrow, is_axis, slots};
pub use keys::{KeyCode, KeyTable};
pub use lookup::LookupTable;
pub use program::{Bound, Scope};
pub use runtime::{Axis, MAX_AXES};
