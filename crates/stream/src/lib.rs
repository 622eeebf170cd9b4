//! Runs a job over append-only input.
//!
//! ```text
//! feed -> morsel -> stages -> panes or rows -> exchange -> operator -> stages -> outbox -> finish
//!         (any worker)        (per worker)     (by key)                        (in order)  (the reader)
//! ```
//!
//! Timely's timestamp is the epoch: a run of morsels, with the watermarks that hold after them.

mod accumulators;
mod adapt;
mod admit;
mod checkpoint;
mod clock;
mod crew;
mod dataflow;
mod dice;
mod evaluate;
mod execution;
mod feed;
mod finish;
mod frame;
mod gathered;
mod groups;
mod keyed;
mod memory;
mod morsel;
mod operator;
mod outbox;
mod oversize;
mod panes;
mod parcel;
mod part;
mod pipeline;
mod portable;
mod report;
mod results;
mod rows;
mod select;
mod sessions;
mod sort;
mod split;
mod stage;
mod wake;

pub use checkpoint::{Checkpoint, Durability, Manifest};
pub use crew::Crew;
pub use dice::Dice;
pub use evaluate::{Evaluated, Evaluator};
pub use execution::{Execution, Materials, Options};
pub use frame::column_bytes;
pub use memory::{Budget, Memory, Meter, Size};
pub use report::Report;
pub use results::{Event, Results};
pub use rows::Ranker;
pub use tailrace_jit::LookupTable;
pub use tailrace_kernels::{Simd, Topology};
