//! The threads on which HTTP clients wait.

use std::sync::LazyLock;

use tailrace_plan::settings::bad_value;
use tailrace_plan::{Error, Result};
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<std::io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).thread_name("tailrace-net").enable_all().build());

/// Waits for a request. It runs elsewhere, so the caller may be inside a runtime of its own.
pub fn wait<T: Send + 'static>(request: impl Future<Output = T> + Send + 'static) -> std::io::Result<T> {
    let runtime = RUNTIME.as_ref().map_err(|error| std::io::Error::other(error.to_string()))?;
    let (sender, answer) = std::sync::mpsc::sync_channel(1);
    runtime.spawn(async move { sender.send(request.await) });
    answer.recv().map_err(|_| std::io::Error::other("the request was given up"))
}

/// The URL in an option.
pub fn url(name: &str, value: &str) -> Result<reqwest::Url> {
    let url = reqwest::Url::parse(value).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let shown = if value.contains('@') { "***" } else { value };
    url.ok_or_else(|| bad_value(name, shown).hint("give a URL, such as 'https://host:8081'"))
}

/// The host and the port of such a URL.
pub fn host_of(name: &str, value: &str) -> Result<String, Error> {
    let url = url(name, value)?;
    Ok(format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default()))
}
