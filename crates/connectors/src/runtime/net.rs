//! The runtime on which the clients of HTTP and of PostgreSQL wait, and helpers for HTTP.

use std::sync::LazyLock;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, SystemTime};

use reqwest::header::{HeaderMap, RETRY_AFTER};
use tailrace_common::{Error, Result};
use tailrace_plan::settings::bad_value;
use tokio::runtime::{Builder, Runtime};

use crate::runtime::cancellation::{Cancellation, POLL_INTERVAL};

static RUNTIME: LazyLock<std::io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).thread_name("tailrace-net").enable_all().build());

/// Waits for a request. The request runs on another thread, so the caller may be inside a runtime of its own.
pub fn wait<T: Send + 'static>(request: impl Future<Output = T> + Send + 'static) -> std::io::Result<T> {
    wait_unless(&Cancellation::default(), request)
}

/// Waits for a request as [`wait`] does, but gives it up when `cancellation` is due.
pub fn wait_unless<T: Send + 'static>(
    cancellation: &Cancellation,
    request: impl Future<Output = T> + Send + 'static,
) -> std::io::Result<T> {
    let runtime = RUNTIME.as_ref().map_err(|error| std::io::Error::other(error.to_string()))?;
    let (sender, answer) = std::sync::mpsc::sync_channel(1);
    let task = runtime.spawn(async move { sender.send(request.await) });
    loop {
        match answer.recv_timeout(POLL_INTERVAL) {
            Err(RecvTimeoutError::Timeout) => cancellation.check().inspect_err(|_| task.abort())?,
            answer => return answer.map_err(|_| std::io::Error::other("the request was given up")),
        }
    }
}

/// Returns the message of an error, followed by those of all its causes.
pub fn causes(error: &dyn std::error::Error) -> String {
    Vec::from_iter(std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string)).join(": ")
}

/// Returns how long an answer asks its client to wait before it tries again.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let date = || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
    value.parse().ok().map(Duration::from_secs).or_else(date)
}

/// Parses the HTTP URL in an option. An error does not show a URL that may hold a secret.
pub fn url(name: &str, value: &str) -> Result<reqwest::Url> {
    let url = reqwest::Url::parse(value).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let shown = if value.contains(['@', '?']) { "***" } else { value };
    url.ok_or_else(|| bad_value(name, shown).hint("give a URL, such as 'https://host:8081'"))
}

/// Returns the host and the port of the HTTP URL in an option.
pub fn host_of(name: &str, value: &str) -> Result<String, Error> {
    let url = url(name, value)?;
    Ok(format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default()))
}
