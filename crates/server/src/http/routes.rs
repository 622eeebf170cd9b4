//! Maps each request's path and method to its handler.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::json;
use tailrace::Error;

use super::queries::{self, ResultFormat};
use super::reply::respond_on_thread;
use super::response::{Refusal, Response, whole};
use super::{Site, access, assets, console, metrics};
use crate::context::MAX_SQL_BYTES;

const MAX_UPLOAD_BYTES: usize = 64 << 20;
/// How long a client has to send a body.
const BODY_TIMEOUT: Duration = Duration::from_secs(120);
const POLICY: &str =
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'";
/// The media types that are understood, each with the name of its format.
const FORMATS: [(&str, &str); 8] = [
    ("application/json", "json"),
    ("application/x-ndjson", "json"),
    ("application/jsonl", "json"),
    ("text/csv", "csv"),
    ("application/vnd.apache.arrow.stream", "arrow"),
    ("application/vnd.apache.arrow.file", "arrow"),
    ("application/vnd.apache.parquet", "parquet"),
    ("text/event-stream", "events"),
];

pub async fn answer(request: Request<Incoming>, site: Arc<Site>) -> Response {
    let (request, body) = request.into_parts();
    let mut response = route(&request, body, &site).await.unwrap_or_else(Refusal::response);
    let challenge = (response.status() == StatusCode::UNAUTHORIZED)
        .then_some((header::WWW_AUTHENTICATE, "Basic realm=\"Tailrace\", charset=\"UTF-8\""));
    let always = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response
        .headers_mut()
        .extend(always.into_iter().chain(challenge).map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

async fn route(request: &Parts, body: Incoming, site: &Arc<Site>) -> Result<Response, Refusal> {
    let path = request.uri.path();
    if path != "/healthz" {
        access::check(request, &site.context.security)?;
    }
    let only =
        |method: Method| match request.method == method || (request.method == Method::HEAD && method == Method::GET) {
            true => Ok(()),
            false => Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "42000", format!("{path} takes {method}"))),
        };
    match Vec::from_iter(path.split('/').skip(1))[..] {
        ["healthz"] => only(Method::GET).map(|()| whole("text/plain", "ok\n")),
        [name] if let Some(file) = assets::file(name) => only(Method::GET).and(file),
        ["sql"] => {
            let shape =
                only(Method::POST).and_then(|()| ResultFormat::of(format(request, header::ACCEPT)?.as_deref()))?;
            let sql = text(body).await?;
            respond_on_thread(site, move |reply| queries::run(&sql, shape, reply)).await
        }
        ["subscribe", name] => {
            let name = only(Method::GET).and_then(|()| decoded(name))?;
            respond_on_thread(site, move |reply| {
                queries::send(reply.session.engine().subscribe(&name)?, ResultFormat::Events, reply)
            })
            .await
        }
        ["tables", name] => {
            let name = only(Method::POST).and_then(|()| decoded(name))?;
            let format = format(request, header::CONTENT_TYPE)?;
            let is_plain = request
                .headers
                .get(header::CONTENT_ENCODING)
                .is_none_or(|coding| coding == "identity" || coding == "gzip");
            let Some(format) = format.filter(|format| is_plain && format != "events") else {
                let message = "give the body's format as its Content-Type, or as ?format=json, csv, arrow or parquet";
                return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "42000", message));
            };
            let permit = site.uploads.clone().acquire_owned().await;
            let bytes = read(body, MAX_UPLOAD_BYTES).await?;
            respond_on_thread(site, move |reply| {
                let rows = reply.session.upload(&name, &format, &bytes);
                drop((bytes, permit));
                reply.send_json(json!({ "rows": rows? }))
            })
            .await
        }
        ["metrics"] => {
            only(Method::GET)?;
            respond_on_thread(site, |reply| {
                reply.send("text/plain; version=0.0.4", metrics::page(&reply.session).into(), true)
            })
            .await
        }
        ["console", what @ ("run" | "check")] => {
            only(Method::POST)?;
            let sql = text(body).await?;
            let work = if what == "run" { console::run } else { console::check };
            respond_on_thread(site, move |reply| work(&sql, reply)).await
        }
        ["console", "catalog"] => respond_on_thread(only(Method::GET).map(|()| site)?, console::catalog).await,
        ["console", "activity"] => {
            let began = only(Method::GET).map(|()| site.began)?;
            respond_on_thread(site, move |reply| console::activity(began, reply)).await
        }
        _ => Err(Refusal::new(StatusCode::NOT_FOUND, "42704", format!("there is nothing at {path}"))),
    }
}

fn decoded(name: &str) -> Result<String, Refusal> {
    Ok(percent_decode_str(name).decode_utf8().map_err(|_| Error::query("the name is not UTF-8"))?.into())
}

/// Returns the format that the query parameter `format` names, or else the first known one in a header.
fn format(request: &Parts, header: HeaderName) -> Result<Option<String>, Refusal> {
    let mut given = None;
    for (name, value) in form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes()) {
        if name != "format" || !FORMATS.iter().any(|(_, format)| *format == value) {
            return Err(Error::query(format!("unknown parameter {name}={value}"))
                .hint("the only one is format")
                .into());
        }
        given = Some(value.into_owned());
    }
    let types = request.headers.get(header).and_then(|value| value.to_str().ok()).unwrap_or_default().split([',', ';']);
    let mut named =
        types.filter_map(|name| FORMATS.iter().find(|(media_type, _)| media_type.eq_ignore_ascii_case(name.trim())));
    Ok(given.or_else(|| Some(named.next()?.1.into())))
}

async fn read(body: Incoming, max_bytes: usize) -> Result<Bytes, Refusal> {
    let too_large = || {
        Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "54000",
            format!("the body is larger than the limit of {} MB", max_bytes >> 20),
        )
    };
    if body.size_hint().lower() > max_bytes as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, max_bytes).collect()).await {
        Ok(Ok(all)) => Ok(all.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => Err(Error::data(format!("the body cannot be read: {error}")).into()),
        Err(_) => Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "57014", "the body has not come in time")),
    }
}

async fn text(body: Incoming) -> Result<String, Refusal> {
    Ok(String::from_utf8(read(body, MAX_SQL_BYTES).await?.into()).map_err(|_| Error::query("the SQL is not UTF-8"))?)
}
