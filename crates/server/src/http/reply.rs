//! Runs a request on a thread of its own, which streams the response while it works.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::header::{HeaderName, HeaderValue};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tailrace::frontend::{Session, Transaction};
use tailrace::{Engine, Error, Result};
use tokio::sync::{mpsc, oneshot};

use super::Site;
use super::response::{JSON, Refusal, Response, describe, typed, whole};
use crate::context::session_thread;
use crate::warnings::Warnings;

const WARNING: HeaderName = HeaderName::from_static("tailrace-warning");
/// The most warnings that wait to be sent.
const MAX_WARNINGS: usize = 20;
/// The longest that an event stream stays silent, since a proxy would close an idle one.
const HEARTBEAT: Duration = Duration::from_secs(15);

/// Interrupts a request's statements when its client has gone.
struct InterruptOnDrop(Engine);

impl Drop for InterruptOnDrop {
    fn drop(&mut self) {
        self.0.interrupt();
    }
}

/// A response's content type, the warnings so far, and its body if all of that is known.
type Head = (&'static str, Vec<String>, Option<Vec<u8>>);

/// The end of a response that the request's thread writes to.
pub struct Reply {
    pub session: Session,
    /// Takes the response's head, until that has been sent.
    head: Option<oneshot::Sender<Result<Head>>>,
    body: mpsc::Sender<io::Result<Bytes>>,
    warnings: Arc<Mutex<Warnings>>,
    is_events: bool,
    sent_at: Instant,
}

fn panicked() -> Error {
    Error::internal("a request has panicked")
}

/// Runs `work` on a new thread with a new session, and returns the response as soon as its head is known.
pub async fn respond_on_thread(
    site: &Arc<Site>,
    work: impl FnOnce(&mut Reply) -> Result<()> + Send + 'static,
) -> Result<Response, Refusal> {
    let session = Session::open(&site.context.engine, site.context.access.clone());
    let warnings = Arc::new(Mutex::new(Warnings::new(MAX_WARNINGS)));
    let queue = warnings.clone();
    let interrupt_on_drop = InterruptOnDrop(session.engine().clone());
    session.engine().on_warning(move |warning| queue.lock().push(warning));
    let (head, head_receiver) = oneshot::channel();
    let (body, mut chunks) = mpsc::channel(2);
    let site = site.clone();
    let mut reply = Reply { session, head: Some(head), body, warnings, is_events: false, sent_at: Instant::now() };
    let run = move || {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut reply)));
        reply.end(outcome.unwrap_or_else(|_| Err(panicked())));
        drop(site);
    };
    session_thread("request").spawn(run).map_err(|error| Error::io("start a thread", error))?;
    let (content_type, warnings, body) = head_receiver.await.map_err(|_| panicked())??;
    let stream = futures::stream::poll_fn(move |context| -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let _held = &interrupt_on_drop;
        chunks.poll_recv(context).map(|chunk| chunk.map(|chunk| chunk.map(Frame::data)))
    });
    let mut response = body
        .map_or_else(|| typed(content_type, StreamBody::new(stream).boxed_unsync()), |body| whole(content_type, body));
    for warning in warnings {
        let ascii: String =
            warning.chars().take(500).map(|c| if c == ' ' || c.is_ascii_graphic() { c } else { '?' }).collect();
        response.headers_mut().extend(HeaderValue::try_from(ascii).map(|value| (WARNING, value)));
    }
    Ok(response)
}

impl Reply {
    fn send_head(&mut self, content_type: &'static str, body: Option<Vec<u8>>) {
        let warnings = if self.is_events { vec![] } else { self.warnings.lock().take() };
        if let Some(head) = self.head.take() {
            let _ = head.send(Ok((content_type, warnings, body)));
        }
    }

    /// Fails if the client has gone. An interruption alone would be missed between two statements.
    pub fn check(&self) -> Result<()> {
        if self.body.is_closed() { Err(Error::interrupted()) } else { Ok(()) }
    }

    /// Fails if the statements have left a transaction open, which is then undone.
    pub fn check_committed(&self) -> Result<()> {
        match self.session.transaction() {
            Transaction::None => Ok(()),
            _ => Err(Error::query("the request leaves a transaction open, so it is undone")
                .hint("end it with COMMIT")
                .coded("25000")),
        }
    }

    /// Sends some of the body. If nothing has been sent and it `is_last`, the response has a length and all its
    /// warnings.
    pub fn send(&mut self, content_type: &'static str, bytes: Vec<u8>, is_last: bool) -> Result<()> {
        if self.head.is_some() && is_last {
            self.send_head(content_type, Some(bytes));
            return Ok(());
        }
        if self.head.is_some() {
            self.send_head(content_type, None);
        }
        self.sent_at = Instant::now();
        if bytes.is_empty() {
            self.check()
        } else {
            self.body.blocking_send(Ok(bytes.into())).map_err(|_| Error::interrupted())
        }
    }

    pub fn send_json(&mut self, value: Value) -> Result<()> {
        self.send(JSON, format!("{value}\n").into(), true)
    }

    fn send_text(&mut self, text: String) -> Result<()> {
        self.is_events = true;
        self.send("text/event-stream", text.into(), false)
    }

    /// Makes the response a stream of events if it is not one yet, and sends the warnings that wait.
    pub fn send_pending_events(&mut self) -> Result<()> {
        let warnings = self.warnings.lock().take();
        let events =
            warnings.iter().map(|message| format!("event: warning\ndata: {}\n\n", json!({ "message": message })));
        match events.collect::<String>() {
            events if !events.is_empty() => self.send_text(events),
            _ if self.head.is_some() || self.sent_at.elapsed() > HEARTBEAT => self.send_text(":\n\n".into()),
            _ => self.check(),
        }
    }

    /// Sends an event, whose data is one line.
    pub fn event(&mut self, name: &str, data: impl std::fmt::Display) -> Result<()> {
        self.send_pending_events().and_then(|()| self.send_text(format!("event: {name}\ndata: {data}\n\n")))
    }

    /// Ends the response. If an error comes after the body has begun and its format cannot carry errors, the body is
    /// cut short, so that the client cannot take it for complete.
    fn end(mut self, outcome: Result<()>) {
        match (outcome, self.head.take()) {
            (Err(error), Some(head)) => _ = head.send(Err(error)),
            (Err(error), None) if self.is_events => _ = self.event("error", describe(&error)),
            (Err(error), None) => {
                if self.check().is_ok() {
                    eprintln!("warning: a response is cut short: {error}");
                }
                _ = self.body.blocking_send(Err(io::Error::other(error)))
            }
            (Ok(()), _) => {}
        }
        // The client can no longer be sent these warnings.
        let warnings = self.warnings.lock().take();
        warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    }
}
