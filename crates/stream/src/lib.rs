//! Runs a job over append-only input.
//!
//! ```text
//! feed -> morsel -> stages -> panes or rows -> exchange -> operator -> stages -> outbox -> finish
//!         (any worker)        (per worker)     (by key)                        (in order)  (the reader)
//! ```
//!
//! Timely's timestamp is the epoch: a run of morsels, with the watermarks that hold after them.

mod adaptive;
mod checkpoint;
mod dataflow;
mod exchange;
mod execution;
mod operators;
mod oversize;
mod pipeline;
mod report;
mod sink;
mod source;
mod state;
mod wake;

pub use checkpoint::{Checkpoint, Durability, Manifest};
pub use exchange::peers::Crew;
pub use execution::{Execution, Materials, Options};
pub use operators::top_n::rank::Ranker;
pub use report::Report;
pub use sink::results::{Event, Results};
pub use tailrace_exec::Evaluator;
pub use tailrace_exec::columns::column_bytes;
pub use tailrace_exec::faults::FaultInjector as Dice;
pub use tailrace_exec::memory::{Budget, Memory, Meter, Size};
pub use tailrace_jit::LookupTable;
pub use tailrace_kernels::{Simd, Topology};
