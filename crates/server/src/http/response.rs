//! Builds responses whose body is complete, and those that report an error.

use std::io;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use serde_json::{Value, json};
use tailrace::{Error, ErrorKind};

pub type Response = hyper::Response<UnsyncBoxBody<Bytes, io::Error>>;

pub const JSON: &str = "application/json";

pub fn whole(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    typed(content_type, Full::new(body.into()).map_err(|never| match never {}).boxed_unsync())
}

pub fn typed(content_type: &'static str, body: UnsyncBoxBody<Bytes, io::Error>) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn describe(error: &Error) -> Value {
    let [line, column, length] = error.span().map_or([None; 3], |span| span.map(Some));
    json!({
        "message": error.message(), "sqlstate": error.sqlstate(), "hints": error.hints(), "place": error.place(),
        "line": line, "column": column, "length": length,
    })
}

pub struct Refusal(StatusCode, Error);

impl Refusal {
    pub fn new(status: StatusCode, sqlstate: &'static str, message: impl Into<String>) -> Refusal {
        Refusal(status, Error::query(message).coded(sqlstate))
    }

    pub fn response(self) -> Response {
        let mut response = whole(JSON, format!("{}\n", describe(&self.1)));
        *response.status_mut() = self.0;
        response
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Refusal {
        let status = match (error.sqlstate(), error.kind()) {
            ("42P01", _) => StatusCode::NOT_FOUND,
            ("42501", _) => StatusCode::FORBIDDEN,
            ("23505" | "40001", _) => StatusCode::CONFLICT,
            (_, ErrorKind::Io | ErrorKind::Internal) => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_REQUEST,
        };
        Refusal(status, error)
    }
}
