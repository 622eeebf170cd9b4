//! What comes before and after a connection's session: the negotiation of TLS, the login, and a final error.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pgwire::messages::response::{ErrorResponse, GssEncResponse, SslResponse};
use pgwire::messages::startup::{NegotiateProtocolVersion, Startup};
use pgwire::messages::{PgWireFrontendMessage as Request, ProtocolVersion, SslNegotiationMetaMessage as Negotiation};

use super::Connection;
use crate::clients::Client;
use crate::context::ServerContext;
use crate::error::{ClientError, Result, code};
use crate::wire::Wire;

/// Serves a client until it leaves, or until an error ends the connection.
pub fn serve(context: &ServerContext, client: &Client) {
    let mut wire = Wire::new(client.socket.clone());
    let ended = catch_unwind(AssertUnwindSafe(|| match log_in(&mut wire, context)? {
        Some(parameters) => Connection::open(&mut wire, context, client, parameters)?.run(),
        None => Ok(()),
    }));
    let bug = |_| Err(ClientError::fatal(code::INTERNAL, "internal error; please report it with the query"));
    let last_message = ended.unwrap_or_else(bug).or_else(|error| {
        let error = client.check().err().filter(|stop| stop.is_fatal).unwrap_or(error);
        wire.send(ErrorResponse::new(error.fields("FATAL")))
    });
    // The client may be gone, and then nobody is left to tell.
    let _ = last_message.and_then(|()| wire.close());
}

/// Returns the client's parameters, or nothing if it came only to cancel another's statement.
fn log_in(wire: &mut Wire, context: &ServerContext) -> Result<Option<BTreeMap<String, String>>> {
    negotiate(wire, context)?;
    wire.context.awaiting_frontend_ssl = false;
    let startup = match wire.receive()? {
        Request::Startup(startup) => startup,
        Request::CancelRequest(request) => {
            if let Some(secret) = request.secret_key.as_i32() {
                context.clients.cancel(request.pid, secret);
            }
            return Ok(None);
        }
        _ => return Err(ClientError::fatal(code::PROTOCOL_VIOLATION, "expected a startup message")),
    };
    wire.context.awaiting_frontend_startup = false;
    let Startup { protocol_number_minor: minor, parameters, .. } = startup;
    let (extensions, parameters): (BTreeMap<_, _>, BTreeMap<_, _>) =
        parameters.into_iter().partition(|(name, _)| name.starts_with("_pq_."));
    if minor > 0 || !extensions.is_empty() {
        let version = ProtocolVersion::PROTOCOL3_0.into();
        wire.send(NegotiateProtocolVersion::new(version, extensions.into_keys().collect()))?;
    }
    context.security.authenticate(wire, parameters.get("user").map_or("", String::as_str))?;
    wire.trust();
    Ok(Some(parameters))
}

/// Answers requests for encryption, of which a client makes one of each kind at most.
fn negotiate(wire: &mut Wire, context: &ServerContext) -> Result<()> {
    for _ in 0..2 {
        match (wire.receive()?, &context.security.tls) {
            (Request::SslNegotiation(Negotiation::PostgresSsl(_)), Some(tls)) => {
                wire.send(SslResponse::Accept)?;
                return wire.encrypt(&tls.postgres);
            }
            (Request::SslNegotiation(Negotiation::PostgresSsl(_)), None) => wire.send(SslResponse::Refuse)?,
            (Request::SslNegotiation(Negotiation::PostgresGss(_)), _) => wire.send(GssEncResponse::Refuse)?,
            _ => break,
        }
    }
    Ok(())
}
