//! Decides who may connect, with a password that is checked by SCRAM, and with TLS.

mod scram;
mod tls;

use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pgwire::messages::PgWireFrontendMessage;
use pgwire::messages::startup::{Authentication, PasswordMessageFamily};
use subtle::ConstantTimeEq;

use self::scram::{BOUND_MECHANISM, MECHANISM, Verifier};
use self::tls::Tls;
use crate::error::{ClientError, Result, code};
use crate::wire::Wire;

pub struct Security {
    password: Option<String>,
    verifier: Option<Verifier>,
    pub tls: Option<Tls>,
}

impl Security {
    /// `tls` has the paths of a certificate chain and of its private key.
    pub fn new(password: Option<String>, tls: Option<&(PathBuf, PathBuf)>) -> tailrace::Result<Security> {
        let verifier = password.as_ref().map(|password| Verifier::new(password, &rand::random::<[u8; 16]>()));
        let tls = tls.map(|(certificate, key)| Tls::load(certificate, key)).transpose()?;
        Ok(Security { password, verifier, tls })
    }

    pub fn has_password(&self) -> bool {
        self.password.is_some()
    }

    /// Returns true if an HTTP client that gives this password may connect.
    pub fn admits(&self, given: Option<&[u8]>) -> bool {
        self.password.as_ref().is_none_or(|password| given.is_some_and(|given| password.as_bytes().ct_eq(given).into()))
    }

    /// Makes a PostgreSQL client prove that it knows the password, if there is one.
    pub fn authenticate(&self, wire: &mut Wire, user: &str) -> Result<()> {
        if self.tls.is_some() && !wire.is_encrypted() {
            let error = ClientError::fatal(code::NOT_AUTHORIZED, "this server takes only connections with TLS");
            return Err(error.hint("connect with sslmode=require"));
        }
        if let Some(verifier) = &self.verifier {
            let certificate_hash = self.tls.as_ref().map(|tls| &tls.certificate_hash[..]);
            let mechanisms = certificate_hash.map(|_| BOUND_MECHANISM).into_iter().chain([MECHANISM]);
            let first = ask(wire, Authentication::SASL(mechanisms.map(String::from).collect()))?
                .into_sasl_initial_response()?;
            let nonce = STANDARD.encode(rand::random::<[u8; 18]>());
            let exchange =
                verifier.start(&first.auth_method, &first.data.unwrap_or_default(), certificate_hash, &nonce);
            let exchange = exchange.ok_or_else(|| {
                ClientError::fatal(
                    code::PROTOCOL_VIOLATION,
                    "the SCRAM message is malformed, or has another channel binding than was offered",
                )
            })?;
            let last =
                ask(wire, Authentication::SASLContinue(exchange.challenge.clone().into()))?.into_sasl_response()?;
            let signature = exchange.finish(&last.data).ok_or_else(|| {
                ClientError::fatal(code::BAD_PASSWORD, format!("password authentication failed for user \"{user}\""))
            })?;
            wire.send(Authentication::SASLFinal(signature.into()))?;
        }
        wire.send(Authentication::Ok)
    }
}

/// Sends a step of the login, and waits for the client's answer.
fn ask(wire: &mut Wire, question: Authentication) -> Result<PasswordMessageFamily> {
    wire.send(question)?;
    match wire.receive()? {
        PgWireFrontendMessage::PasswordMessageFamily(answer) => Ok(answer),
        _ => Err(ClientError::fatal(code::PROTOCOL_VIOLATION, "expected a password")),
    }
}
