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

mod access;
mod api;
mod catalog;
mod cluster;
mod ddl;
mod dml;
mod ingest;
mod interrupt;
#[cfg(test)]
mod model;
mod query;
mod recovery;
mod runtime;
mod session;
mod stack;
mod tables;
mod transaction;

pub use api::engine::Engine;
#[doc(hidden)]
pub use api::frontend;

pub use api::functions::Aggregate;
/// The version of Arrow that batches are in.
pub use arrow;
pub use query::rows::Rows;
pub use runtime::activity::Progress;
pub use session::script::Script;
pub use tailrace_common::{Error, ErrorKind, Result};
pub use tailrace_connectors::Format;
