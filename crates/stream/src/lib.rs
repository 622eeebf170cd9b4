//! Runs a job over append-only input.
//!
//! ```text
//! scheduler -> morsel -> stages -> panes or rows -> exchange -> operator -> stages -> result queue -> finisher
//!              (any worker)        (per worker)     (by key)                          (in order)      (the reader)
//! ```
//!
//! Timely's timestamp is the epoch: a run of morsels, with the watermarks that hold after them.
//!
//! The modules form layers, and each uses only those before it: `state`, `adaptive`, `operators`, `exchange`, `sink`,
//! `source`, `checkpoint`, `pipeline`, `execution`, `results`.

mod adaptive;
mod checkpoint;
mod exchange;
mod execution;
mod operators;
mod oversize;
mod pipeline;
mod progress;
mod report;
mod results;
mod sink;
mod source;
mod state;
mod wake;
mod workers;

pub use checkpoint::{Durability, Manifest};
pub use exchange::peers::Peers;
pub use execution::{Execution, Options, PreparedJob};
pub use operators::top_n::rank::Ranker;
pub use report::Report;
pub use results::{Checkpoint, Event, Results};
pub use sink::delegation::{Handovers, SinkOffer};
pub use tailrace_jit::{LookupTable, build_lookup_table};
pub use tailrace_kernels::{Simd, Topology};
