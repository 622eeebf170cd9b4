//! PostgreSQL's protocol, in front of an engine; and in `http`, the HTTP API and the web console.
//!
//! Each connection has a thread and a session of its own. The thread blocks on its socket and in the
//! engine, so a statement crosses no queue on its way, and a slow client holds up only itself. The
//! listener's thread watches the others, and interrupts a statement whose client has gone.
//!
//! Most statements go to the engine as they are. `command` picks out those that exist only in
//! PostgreSQL's sessions, and `catalog` rewrites the queries that clients ask of its system tables.

mod catalog;
mod clients;
mod command;
mod connection;
mod context;
mod copy;
mod error;
mod http;
mod lexer;
mod listener;
mod materialized;
mod security;
mod settings;
mod values;
mod warnings;
mod wire;

pub use lexer::{is_complete, split};
pub use listener::{Config, Server};
pub use materialized::Picture;
