//! The files that the console's page is made of.

use hyper::StatusCode;

use super::response::{Refusal, Response, whole};

const SCRIPT: &str = include_str!(concat!(env!("OUT_DIR"), "/console.js"));
const STYLES: &str = include_str!(concat!(env!("OUT_DIR"), "/console.css"));
const PAGE: &str = include_str!("../../console/index.html");

pub fn file(name: &str) -> Option<Result<Response, Refusal>> {
    let (content_type, content) = match name {
        "" => ("text/html; charset=utf-8", PAGE),
        "console.js" => ("text/javascript; charset=utf-8", SCRIPT),
        "console.css" => ("text/css; charset=utf-8", STYLES),
        _ => return None,
    };
    let message = "this Tailrace was built without npm, so it has no console; install Node.js, and build it again";
    Some(
        (!SCRIPT.is_empty())
            .then(|| whole(content_type, content))
            .ok_or_else(|| Refusal::new(StatusCode::NOT_IMPLEMENTED, "0A000", message)),
    )
}
