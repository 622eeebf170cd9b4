//! Runs a job over append-only input.
//!
//! ```text
//! feed -> morsel -> stages -> panes -> exchange -> slide -> stages -> outbox -> finish
//!         (any worker)     (per worker)  (by key)                   (in order)  (the reader)
//! ```
//!
//! Timely's timestamp is the epoch: a run of morsels, with the watermarks that hold after them.

mod admit;
mod clock;
mod dataflow;
mod execution;
mod feed;
mod finish;
mod frame;
mod morsel;
mod outbox;
mod panes;
mod pipeline;
mod portable;
mod report;
mod select;
mod slide;
mod stage;
mod wake;

pub use execution::{Event, Execution, Options, Results};
pub use portable::Snapshot;
pub use report::Report;
pub use tailrace_jit::LookupTable;
