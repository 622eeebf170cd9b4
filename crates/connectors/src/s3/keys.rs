//! Converts between S3's keys, which may be any text, and the paths of `object_store`, which may not.
//!
//! A single key such as `logs//a.csv` would fail the listing of its whole folder. So each key of a listing is escaped
//! before the library sees it, and is restored afterwards.

use std::io;
use std::sync::LazyLock;

use futures::future::BoxFuture;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::path::{Path, PathPart};
use percent_encoding::percent_decode_str;
use regex::bytes::{Captures, Regex};

/// Returns the path with which to request a key or a folder.
pub fn path(key: &str) -> io::Result<Path> {
    let path = key.split('/').try_fold(Path::default(), |path, name| PathPart::parse(name).map(|name| path.join(name)));
    path.ok().filter(|path| path.as_ref() == key).ok_or_else(|| {
        io::Error::other("its key starts with a slash, or has a control character or a folder named . or ..")
    })
}

/// Returns the key that a path in a listing stands for.
pub fn listed(path: &Path) -> String {
    percent_decode_str(path.as_ref()).decode_utf8_lossy().into_owned()
}

/// Escapes the keys in the XML of a listing, so that each is a path of one name.
fn escape_keys(xml: &[u8]) -> Vec<u8> {
    static KEY: LazyLock<Regex> = LazyLock::new(|| Regex::new("<Key>([^<]*)</Key>").expect("the pattern is valid"));
    // A character reference is escaped as the character, since that may be a control character.
    static NEEDS_ESCAPE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[%/.\x00-\x1f\x7f]|&#(x?)([0-9a-fA-F]+);").expect("the pattern is valid"));
    let escape = |found: &Captures| {
        let code = found.get(2).map_or(Some(found[0][0]), |digits| {
            u8::from_str_radix(&String::from_utf8_lossy(digits.as_bytes()), if found[1].is_empty() { 10 } else { 16 })
                .ok()
        });
        code.filter(u8::is_ascii).map_or_else(|| found[0].to_vec(), |code| format!("%{code:02X}").into_bytes())
    };
    KEY.replace_all(xml, |key: &Captures| [b"<Key>", &*NEEDS_ESCAPE.replace_all(&key[1], escape), b"</Key>"].concat())
        .into()
}

/// The library's HTTP connector, wrapped so that it escapes the keys in listings.
#[derive(Debug)]
pub struct EscapingConnector;

impl HttpConnector for EscapingConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(EscapingClient(ReqwestConnector::default().connect(options)?)))
    }
}

#[derive(Debug)]
struct EscapingClient(HttpClient);

impl HttpService for EscapingClient {
    fn call<'a, 'b>(&'a self, request: HttpRequest) -> BoxFuture<'b, Result<HttpResponse, HttpError>>
    where
        'a: 'b,
    {
        Box::pin(async move {
            let is_listing =
                request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "list-type=2"));
            let response = self.0.execute(request).await?;
            if !(is_listing && response.status().is_success()) {
                return Ok(response);
            }
            let (head, body) = response.into_parts();
            Ok(HttpResponse::from_parts(head, escape_keys(&body.bytes().await?).into()))
        })
    }
}
