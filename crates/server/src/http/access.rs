//! Decides which requests are allowed. A page of any site can make a browser send requests here, with a password that
//! the browser remembers, so their origin is checked too.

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

/// Returns the password in an `Authorization` header: a bearer token, or that of Basic authentication for any user.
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
    // Another site can make its own name resolve to this address. Its pages then have this origin, but no password.
    if !security.has_password() && !host.parse::<Authority>().is_ok_and(|authority| is_loopback(authority.host())) {
        return forbidden("with no password, the server answers only to localhost and loopback addresses");
    }
    let is_same_origin =
        |origin: &str| origin.split_once("://").is_some_and(|(_, authority)| authority.eq_ignore_ascii_case(host));
    let is_foreign = header("sec-fetch-site").is_some_and(|site| !["same-origin", "none"].contains(&site));
    // A link on another site may open the console.
    let is_visit = request.method == Method::GET && request.uri.path() == "/";
    if !header(ORIGIN.as_str()).is_none_or(is_same_origin) || (is_foreign && !is_visit) {
        return forbidden("another site's page may not use this server");
    }
    match security.admits(request.headers.get(AUTHORIZATION).and_then(|value| password(value.as_bytes())).as_deref()) {
        true => Ok(()),
        false => Err(Refusal::new(StatusCode::UNAUTHORIZED, "28P01", "the password is missing or wrong")),
    }
}
