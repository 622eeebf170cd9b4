//! The state and the limits that the PostgreSQL front end and the HTTP front end share.

use std::time::Duration;

use socket2::TcpKeepalive;
use tailrace::Engine;
use tailrace::frontend::{self, Access};

use crate::clients::Clients;
use crate::security::Security;

/// The engine's limit on the length of a script. The server refuses longer SQL before it parses it.
pub const MAX_SQL_BYTES: usize = 4 << 20;
/// With these probes, a client whose machine has gone is noticed after about two minutes.
pub const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));

/// The state that all connections share.
pub struct ServerContext {
    /// The operator's engine. Each session starts with a copy of its settings.
    pub engine: Engine,
    pub time_zone: String,
    pub security: Security,
    pub access: Access,
    pub clients: Clients,
}

/// Returns a builder for a thread that runs statements. The extra megabyte of stack is for the server's frames.
pub fn session_thread(name: &str) -> std::thread::Builder {
    std::thread::Builder::new().name(name.into()).stack_size(frontend::STACK_BYTES + (1 << 20))
}
