//! A connection's life around its session: TLS, the login, and the last word.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pgwire::messages::response::{ErrorResponse, GssEncResponse, SslResponse};
use pgwire::messages::startup::{NegotiateProtocolVersion, Startup};
use pgwire::messages::{PgWireFrontendMessage as Request, ProtocolVersion, SslNegotiationMetaMessage as Negotiation};

use crate::connection::Connection;
use crate::failure::{Failure, Result, code};
use crate::listener::Shared;
use crate::peers::Peer;
use crate::wire::Wire;

/// Talks with a client until one side has had enough.
pub fn serve(shared: &Shared, peer: &Peer) {
    let mut wire = Wire::new(peer.socket.clone());
    let ended = catch_unwind(AssertUnwindSafe(|| match log_in(&mut wire, shared)? {
        Some(parameters) => Connection::open(&mut wire, shared, peer, parameters)?.run(),
        None => Ok(()),
    }));
    let bug = |_| Err(Failure::fatal(code::INTERNAL, "internal error; please report it with the query"));
    let farewell = ended.unwrap_or_else(bug).or_else(|failure| {
        let failure = peer.check().err().filter(|stop| stop.is_fatal).unwrap_or(failure);
        wire.send(ErrorResponse::new(failure.fields("FATAL")))
    });
    // The client may be gone, and then nobody is left to tell.
    let _ = farewell.and_then(|()| wire.close());
}

/// Returns the client's parameters, or nothing if it came only to cancel another's statement.
fn log_in(wire: &mut Wire, shared: &Shared) -> Result<Option<BTreeMap<String, String>>> {
    negotiate(wire, shared)?;
    wire.context.awaiting_frontend_ssl = false;
    let startup = match wire.receive()? {
        Request::Startup(startup) => startup,
        Request::CancelRequest(request) => {
            request.secret_key.as_i32().into_iter().for_each(|secret| shared.peers.cancel(request.pid, secret));
            return Ok(None);
        }
        _ => return Err(Failure::fatal(code::PROTOCOL_VIOLATION, "expected a startup message")),
    };
    wire.context.awaiting_frontend_startup = false;
    let Startup { protocol_number_minor: minor, parameters, .. } = startup;
    let (extensions, parameters): (BTreeMap<_, _>, BTreeMap<_, _>) =
        parameters.into_iter().partition(|(name, _)| name.starts_with("_pq_."));
    if minor > 0 || !extensions.is_empty() {
        let version = ProtocolVersion::PROTOCOL3_0.into();
        wire.send(NegotiateProtocolVersion::new(version, extensions.into_keys().collect()))?;
    }
    shared.security.authenticate(wire, parameters.get("user").map_or("", String::as_str))?;
    wire.trust();
    Ok(Some(parameters))
}

/// Answers requests for encryption, of which a client makes one of each kind at most.
fn negotiate(wire: &mut Wire, shared: &Shared) -> Result<()> {
    for _ in 0..2 {
        match (wire.receive()?, &shared.security.tls) {
            (Request::SslNegotiation(Negotiation::PostgresSsl(_)), Some(tls)) => {
                wire.send(SslResponse::Accept)?;
                return wire.encrypt(tls.clone());
            }
            (Request::SslNegotiation(Negotiation::PostgresSsl(_)), None) => wire.send(SslResponse::Refuse)?,
            (Request::SslNegotiation(Negotiation::PostgresGss(_)), _) => wire.send(GssEncResponse::Refuse)?,
            _ => break,
        }
    }
    Ok(())
}
