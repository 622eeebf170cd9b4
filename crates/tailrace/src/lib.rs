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
mod activity;
mod alter;
mod bind;
mod catalog;
mod changelog;
#[doc(hidden)]
pub mod cluster;
mod counted;
mod declared;
mod define;
#[doc(hidden)]
pub mod door;
mod durable;
mod engine;
mod feeder;
mod functions;
mod insert;
mod keeper;
mod load;
mod look_up;
mod maintained;
#[cfg(test)]
mod model;
mod monitor;
mod pull;
mod pump;
mod resolver;
mod rows;
mod run;
mod runner;
mod script;
mod session;
mod statement;
mod stored;
mod stream;
mod system;
mod transaction;
mod update;
mod upload;
mod upserts;
mod version;
mod workers;
mod write;

pub use activity::Progress;
/// The version of Arrow that batches are in.
pub use arrow;
pub use engine::Engine;
pub use functions::Aggregate;
pub use rows::Rows;
pub use script::Script;
pub use tailrace_common::{Error, ErrorKind, Result};
pub use tailrace_connectors::Format;
