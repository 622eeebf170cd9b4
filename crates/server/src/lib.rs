//! Serves an engine over PostgreSQL's protocol, and in `http` over the HTTP API and the web console.
//!
//! Each connection has a thread and a session of its own. The thread blocks on its socket and in the engine, so a
//! statement crosses no queue on its way, and a slow client holds up only itself. The listener's thread watches the
//! others, and interrupts a statement whose client has gone.
//!
//! The engine's parser reads all SQL. `connection` runs the statements that act on a connection, such as `FETCH`, and
//! passes the others to the engine, with `catalog` as the system catalog that their names may resolve to.

mod catalog;
mod clients;
mod connection;
mod context;
mod copy;
mod error;
mod http;
mod listener;
mod materialized;
mod security;
mod settings;
mod values;
mod warnings;
mod wire;

pub use listener::{Config, Server};
pub use materialized::MaterializedResult;
