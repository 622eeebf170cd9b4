//! Who may connect, and how: a SCRAM password and TLS.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pgwire::api::auth::sasl::scram::{SCRAM_ITERATIONS, ScramSecret, ScramServerAuth, gen_salted_password};
use pgwire::api::auth::sasl::{SCRAM_SHA_256_METHOD, SCRAM_SHA_256_PLUS_METHOD};
use pgwire::error::PgWireError;
use pgwire::messages::PgWireFrontendMessage;
use pgwire::messages::startup::{Authentication, PasswordMessageFamily};
use pgwire::tokio::tokio_rustls::rustls::ServerConfig;
use pgwire::tokio::tokio_rustls::rustls::crypto::ring;
use pgwire::tokio::tokio_rustls::rustls::pki_types::pem::PemObject;
use pgwire::tokio::tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use subtle::ConstantTimeEq;
use tailrace::Error;

use crate::error::{ClientError, Result, code};
use crate::wire::Wire;

pub struct Security {
    password: Option<String>,
    pub tls: Option<Arc<ServerConfig>>,
    scram: ScramServerAuth,
    salt: Vec<u8>,
    salted_password: Option<Vec<u8>>,
}

impl Security {
    pub fn new(password: Option<String>, tls: Option<&(PathBuf, PathBuf)>) -> tailrace::Result<Security> {
        let salt = rand::random::<[u8; 16]>().to_vec();
        let salted = |password: &String| gen_salted_password(password, &salt, SCRAM_ITERATIONS);
        let salted_password = password.as_ref().map(salted);
        let mut security = Security { password, tls: None, scram: ScramServerAuth::new(), salt, salted_password };
        if let Some((certificate, key)) = tls {
            security.use_tls(certificate, key)?;
        }
        Ok(security)
    }

    fn use_tls(&mut self, certificate: &Path, key: &Path) -> tailrace::Result<()> {
        let unreadable = |path: &Path, cause: String| Error::io(format!("read {path:?}"), cause);
        let read = |path| std::fs::read(path).map_err(|error| unreadable(path, error.to_string()));
        let pem = read(certificate)?;
        let chain = CertificateDer::pem_slice_iter(&pem).collect::<std::result::Result<Vec<_>, _>>().ok();
        let chain = chain
            .filter(|_| self.scram.configure_certificate(&pem).is_ok())
            .ok_or_else(|| unreadable(certificate, "it is no certificate in PEM".into()))?;
        // The parser's own message may quote the key.
        let key = PrivateKeyDer::from_pem_slice(&read(key)?)
            .map_err(|_| unreadable(key, "it is no unencrypted private key in PEM".into()))?;
        #[allow(deprecated, reason = "the notice only says that ring has no post-quantum key exchange")]
        let builder = ServerConfig::builder_with_provider(ring::default_provider().into());
        let tls = builder
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
        let mut tls = tls.map_err(|error| Error::io("use the certificate with the key", error))?;
        tls.alpn_protocols = vec![b"postgresql".to_vec()];
        self.tls = Some(tls.into());
        Ok(())
    }

    pub fn has_password(&self) -> bool {
        self.password.is_some()
    }

    /// Whether a client that gives this may come in.
    pub fn admits(&self, password: Option<&[u8]>) -> bool {
        self.password.as_ref().is_none_or(|own| password.is_some_and(|given| own.as_bytes().ct_eq(given).into()))
    }

    /// Has the client prove that it knows the password, if there is one.
    pub fn authenticate(&self, wire: &mut Wire, user: &str) -> Result<()> {
        if self.tls.is_some() && !wire.is_encrypted() {
            let error = ClientError::fatal(code::NOT_AUTHORIZED, "this server takes only connections with TLS");
            return Err(error.hint("connect with sslmode=require"));
        }
        if let Some(salted) = &self.salted_password {
            let bound = wire.is_encrypted().then_some(SCRAM_SHA_256_PLUS_METHOD);
            let methods: Vec<String> = bound.into_iter().chain([SCRAM_SHA_256_METHOD]).map(String::from).collect();
            let first = ask(wire, Authentication::SASL(methods.clone()))?.into_sasl_initial_response()?;
            if !methods.contains(&first.auth_method) {
                return Err(PgWireError::UnsupportedSASLAuthMethod(first.auth_method).into());
            }
            let secret =
                ScramSecret::verifier_from_salted_password(self.salt.clone(), salted.clone(), SCRAM_ITERATIONS);
            let (challenge, exchange) =
                self.scram.on_client_first_message_with_secret(&first.data.unwrap_or_default(), secret)?;
            let proof = ask(wire, Authentication::SASLContinue(challenge.into()))?.into_sasl_response()?;
            let signature = exchange.on_client_final_message(&proof.data).map_err(|_| {
                ClientError::fatal(code::BAD_PASSWORD, format!("password authentication failed for user \"{user}\""))
            })?;
            wire.send(Authentication::SASLFinal(signature.into()))?;
        }
        wire.send(Authentication::Ok)
    }
}

fn ask(wire: &mut Wire, question: Authentication) -> Result<PasswordMessageFamily> {
    wire.send(question)?;
    match wire.receive()? {
        PgWireFrontendMessage::PasswordMessageFamily(answer) => Ok(answer),
        _ => Err(ClientError::fatal(code::PROTOCOL_VIOLATION, "expected a password")),
    }
}
