//! Compiles the loops of a job to machine code, and owns the memory that they work on.
//!
//! A loop is compiled when it first meets a batch, for that batch's layout: which columns have NULLs, and which text is
//! dictionary-encoded. It may also be compiled ahead, on another thread. Hashing, probing and accumulating are inline;
//! Rust is called only for rare or long work, such as inserting a key, growing a buffer or dividing decimals. Compiled
//! code never traps: it records the failure against the row and goes on. Results leave this crate as Arrow arrays.
#![allow(unsafe_code)]

mod build;
mod codegen;
mod column;
mod compiled;
mod emit;
mod finder;
mod groups;
mod keys;
mod lookup;
mod machine;
mod program;
mod range;
mod runtime;
mod words;

pub use build::build_lookup_table;
pub use column::Columns;
pub use compiled::BoundLoop;
pub use emit::{Emitted, Emitter};
pub use finder::{Finder, are_narrow, is_axis, slots};
pub use groups::{Grouper, GroupingLoop, Groups, MAX_CODED_VALUES, Method};
pub use keys::{KeyCode, KeyTable};
pub use lookup::LookupTable;
pub use program::Scope;
pub use range::{BoundEncoder, BoundValues, NULL_LIMIT, RangeCursor, RangeIndex, UNBOUNDED};
pub use runtime::{Axis, MAX_AXES};
