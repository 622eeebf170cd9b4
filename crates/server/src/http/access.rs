//! Who may ask. Any site's page can have a browser send requests here, with a password that the browser remembers.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{AUTHORIZATION, HOST, ORIGIN};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::{Method, StatusCode};

use super::response::Refusal;
use crate::security::Security;

fn is_loopback(host: &str) -> bool {
    let address = host.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.to_canonical().is_loopback())
}

/// That of Basic authentication, whatever the user's name, or a bearer token.
fn password(authorization: &[u8]) -> Option<Vec<u8>> {
    let (scheme, rest) = authorization.split_at(authorization.iter().position(|byte| *byte == b' ')?);
    if scheme.eq_ignore_ascii_case(b"bearer") {
        return Some(rest[1..].to_vec());
    }
    let pair = BASE64_STANDARD.decode(rest.trim_ascii()).ok().filter(|_| scheme.eq_ignore_ascii_case(b"basic"))?;
    Some(pair[pair.iter().position(|byte| *byte == b':')? + 1..].to_vec())
}

pub fn check(request: &Parts, security: &Security) -> Result<(), Refusal> {
    let header = |name: &str| request.headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let forbidden = |message: &str| Err(Refusal::new(StatusCode::FORBIDDEN, "42501", message));
    let host = header(HOST.as_str()).unwrap_or_default();
    // Another site can have its own name lead here. Its pages then count as this server's, but know no password.
    if !security.has_password() && !host.parse::<Authority>().is_ok_and(|own| is_loopback(own.host())) {
        return forbidden("with no password, the server answers only to localhost and loopback addresses");
    }
    let is_own = |origin: &str| origin.split_once("://").is_some_and(|(_, own)| own.eq_ignore_ascii_case(host));
    let is_foreign = header("sec-fetch-site").is_some_and(|site| !["same-origin", "none"].contains(&site));
    // A link may lead to the console.
    let is_visit = request.method == Method::GET && request.uri.path() == "/";
    if !header(ORIGIN.as_str()).is_none_or(is_own) || (is_foreign && !is_visit) {
        return forbidden("another site's page may not use this server");
    }
    match security.admits(request.headers.get(AUTHORIZATION).and_then(|value| password(value.as_bytes())).as_deref()) {
        true => Ok(()),
        false => Err(Refusal::new(StatusCode::UNAUTHORIZED, "28P01", "the password is missing or wrong")),
    }
}
