//! The server's certificate and its TLS settings.

use std::path::Path;

use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::ssl::{AlpnError, SslAcceptor, SslContext, SslMethod, SslOptions, select_next_proto};
use openssl::x509::X509;
use tailrace::{Error, Result};

/// What the server needs to accept TLS on its two ports.
pub struct Tls {
    pub postgres: SslContext,
    pub http: SslContext,
    /// The hash of the certificate, with which SCRAM binds a login to its TLS connection.
    pub(super) certificate_hash: Vec<u8>,
}

impl Tls {
    /// Loads the PEM files of a certificate chain and of its private key.
    pub fn load(certificate_path: &Path, key_path: &Path) -> Result<Tls> {
        let unreadable = |path: &Path, cause: String| Error::io(format!("read {path:?}"), cause);
        let read = |path| std::fs::read(path).map_err(|error| unreadable(path, error.to_string()));
        let chain = X509::stack_from_pem(&read(certificate_path)?).unwrap_or_default();
        let (certificate, issuers) =
            chain.split_first().ok_or_else(|| unreadable(certificate_path, "it is no certificate in PEM".into()))?;
        // Without a callback, OpenSSL would ask on the terminal for the passphrase of an encrypted key.
        let key = PKey::private_key_from_pem_callback(&read(key_path)?, |_| Ok(0))
            .map_err(|_| unreadable(key_path, "it is no unencrypted private key in PEM".into()))?;
        let unusable = |errors: ErrorStack| {
            let reason = errors.errors().first().and_then(|error| error.reason());
            Error::io("use the certificate with the key", reason.unwrap_or("OpenSSL refuses them"))
        };
        Ok(Tls {
            postgres: context(certificate, issuers, &key, b"\x0apostgresql").map_err(unusable)?,
            http: context(certificate, issuers, &key, b"\x08http/1.1").map_err(unusable)?,
            certificate_hash: end_point_hash(certificate).map_err(unusable)?,
        })
    }
}

/// Returns a context for TLS 1.2 and 1.3. A client that names application protocols must name `protocol`, which starts
/// with its length.
fn context(
    certificate: &X509,
    issuers: &[X509],
    key: &PKey<Private>,
    protocol: &'static [u8],
) -> Result<SslContext, ErrorStack> {
    let mut builder = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server())?;
    builder.set_options(SslOptions::NO_RENEGOTIATION);
    builder.set_certificate(certificate)?;
    for issuer in issuers {
        builder.add_extra_chain_cert(issuer.clone())?;
    }
    builder.set_private_key(key)?;
    builder.check_private_key()?;
    builder
        .set_alpn_select_callback(move |_, offered| select_next_proto(protocol, offered).ok_or(AlpnError::ALERT_FATAL));
    Ok(builder.build().into_context())
}

/// Returns the channel binding `tls-server-end-point` of RFC 5929: a certificate's hash by the function that it is
/// signed with, or by SHA-256 if that is MD5, SHA-1 or none.
fn end_point_hash(certificate: &X509) -> Result<Vec<u8>, ErrorStack> {
    let signed_with = certificate.signature_algorithm().object().nid().signature_algorithms().map(|both| both.digest);
    let digest = signed_with.filter(|nid| ![Nid::MD5, Nid::SHA1].contains(nid)).and_then(MessageDigest::from_nid);
    Ok(certificate.digest(digest.unwrap_or_else(MessageDigest::sha256))?.to_vec())
}
