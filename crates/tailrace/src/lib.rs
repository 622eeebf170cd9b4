//! Tailrace is a streaming SQL engine. It compiles a query to machine code and runs it on every
//! core, over files, pipes or Arrow batches.
//!
//! ```
//! let engine = tailrace::Engine::new()?;
//! let rows = engine.sql(
//!     "CREATE TABLE clicks (ts TIMESTAMP, page INT, WATERMARK FOR ts AS ts)
//!      WITH (connector = 'generator', 'number-of-rows' = 30000, 'rows-per-second' = 1000);
//!      SELECT window_start, count(*) FROM TUMBLE(clicks, ts, INTERVAL '10 seconds') GROUP BY window_start",
//! )?;
//! let batches = rows.collect::<tailrace::Result<Vec<_>>>()?;
//! assert_eq!(batches.iter().map(|batch| batch.num_rows()).sum::<usize>(), 3);
//! # Ok::<(), tailrace::Error>(())
//! ```

mod catalog;
mod engine;
#[cfg(test)]
mod model;
mod rows;
mod run;
mod statement;
mod workers;

/// The version of Arrow that batches are in.
pub use arrow;
pub use engine::{Engine, Progress, Script};
pub use rows::Rows;
pub use tailrace_connectors::Format;
pub use tailrace_plan::{Error, ErrorKind, Result};
