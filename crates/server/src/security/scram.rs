//! The server's side of SCRAM-SHA-256, as in RFC 5802 and RFC 7677, with channel binding.
//!
//! pgwire has this too, but only together with rustls, which would be a second TLS library beside librdkafka's OpenSSL.

use std::num::NonZeroU32;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::digest::{self, SHA256};
use ring::{hmac, pbkdf2};
use subtle::ConstantTimeEq;

pub const MECHANISM: &str = "SCRAM-SHA-256";
/// The mechanism that also proves that the client has this server's certificate, and not that of a relay.
pub const BOUND_MECHANISM: &str = "SCRAM-SHA-256-PLUS";
const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();

/// What the server keeps of a password to check logins.
pub struct Verifier {
    salt: Vec<u8>,
    stored_key: digest::Digest,
    server_key: hmac::Tag,
}

/// A login that awaits the client's proof.
pub struct Exchange<'a> {
    verifier: &'a Verifier,
    /// The server's first message.
    pub challenge: String,
    /// The client's first message, without its header.
    client_first: String,
    /// The attributes with which the client's final message must start: the channel binding and the nonce.
    final_start: String,
}

fn sign(key: &[u8], message: &[u8]) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), message)
}

impl Verifier {
    pub fn new(password: &str, salt: &[u8]) -> Verifier {
        // As in PostgreSQL, a password that SASLprep refuses is used as it is.
        let password = stringprep::saslprep(password).unwrap_or(password.into());
        let mut salted = [0; digest::SHA256_OUTPUT_LEN];
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ITERATIONS, salt, password.as_bytes(), &mut salted);
        let stored_key = digest::digest(&SHA256, sign(&salted, b"Client Key").as_ref());
        Verifier { salt: salt.into(), stored_key, server_key: sign(&salted, b"Server Key") }
    }

    /// Starts a login from the client's first message, unless that is malformed or does not fit the mechanism.
    /// `certificate_hash` is present if the connection has TLS, and `server_nonce` must be random and printable.
    pub fn start(
        &self,
        mechanism: &str,
        message: &[u8],
        certificate_hash: Option<&[u8]>,
        server_nonce: &str,
    ) -> Option<Exchange<'_>> {
        let (binding, rest) = str::from_utf8(message).ok()?.split_once(',')?;
        let bound_to = match (mechanism, binding, certificate_hash) {
            (BOUND_MECHANISM, "p=tls-server-end-point", Some(hash)) => hash,
            // A client says `y` if it was offered no binding. With TLS, that shows that someone has removed the offer.
            (MECHANISM, "n", _) | (MECHANISM, "y", None) => &[],
            _ => return None,
        };
        // No other identity may be asked for, and the user is the one in the startup message.
        let client_first = rest.strip_prefix(',').filter(|attributes| attributes.starts_with("n="))?;
        let client_nonce = client_first.split(',').nth(1)?.strip_prefix("r=")?;
        let nonce = format!("{client_nonce}{server_nonce}");
        Some(Exchange {
            verifier: self,
            challenge: format!("r={nonce},s={},i={ITERATIONS}", STANDARD.encode(&self.salt)),
            client_first: client_first.into(),
            final_start: format!("c={},r={nonce},", STANDARD.encode([binding.as_bytes(), b",,", bound_to].concat())),
        })
    }
}

impl Exchange<'_> {
    /// Returns the server's final message if the client's proves that it knows the password.
    pub fn finish(self, message: &[u8]) -> Option<String> {
        let message = str::from_utf8(message).ok().filter(|message| message.starts_with(&self.final_start))?;
        let (client_final, proof) = message.rsplit_once(",p=")?;
        let proof = STANDARD.decode(proof).ok().filter(|proof| proof.len() == digest::SHA256_OUTPUT_LEN)?;
        let transcript = format!("{},{},{client_final}", self.client_first, self.challenge);
        let Verifier { stored_key, server_key, .. } = self.verifier;
        let signature = sign(stored_key.as_ref(), transcript.as_bytes());
        let client_key =
            Vec::from_iter(proof.iter().zip(signature.as_ref()).map(|(proof, signature)| proof ^ signature));
        let is_right = bool::from(digest::digest(&SHA256, &client_key).as_ref().ct_eq(stored_key.as_ref()));
        is_right.then(|| format!("v={}", STANDARD.encode(sign(server_key.as_ref(), transcript.as_bytes()))))
    }
}
