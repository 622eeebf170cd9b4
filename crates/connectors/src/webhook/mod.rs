//! The `webhook` connector, which posts rows as JSON, in order, and repeats each request until it is accepted.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Fields;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, StatusCode, Url};
use tailrace_common::{Error, Result, types};
use tailrace_plan::source::{Notify, Partition, ScanRequest, Source};

use crate::api::{Connector, Declaration, Destination, Options, Readable, Sink, Writing, random_number};
use crate::formats::write::print::json_row;
use crate::runtime::cancellation::{Cancellation, backoff};
use crate::runtime::delivery::{self, DeliveryClient};
use crate::runtime::net;

const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A receiver that asks for a longer pause than this has failed.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// The user is told when a request has failed so many times.
const RETRIES_IN_SILENCE: usize = 10;

pub struct Webhook;

impl Connector for Webhook {
    fn options(&self) -> Vec<&'static str> {
        vec!["url", "format", "batch-size", "timeout", "max-retries", "headers."]
    }

    fn source(&self, declaration: Declaration, _: Option<Fields>) -> Result<Readable> {
        WebhookOptions::new(&declaration.options)?;
        Ok((declaration.declared()?, Arc::new(Webhook)))
    }

    fn hosts(&self, options: &Options) -> Result<Vec<String>> {
        Ok(vec![net::host_of("url", options.required("url")?)?])
    }

    fn target<'a>(&self, _: &'a Options) -> Option<Destination<'a>> {
        Destination::appended("webhook", "a webhook")
    }

    fn sink(&self, writing: Writing) -> Result<Box<dyn Sink>> {
        let settings = WebhookOptions::new(writing.options)?;
        let cancellation = Cancellation::after(&writing.interrupt);
        let schema = writing.schema.clone();
        // A redirect could lead to a host that the operator has not named.
        let client = Client::builder().redirect(reqwest::redirect::Policy::none()).timeout(settings.timeout).build();
        let client = client.map_err(|error| Error::io("start an HTTP client", net::causes(&error)))?;
        let encode = move |batch: &RecordBatch| {
            types::batch(vec![delivery::column(batch.num_rows(), json_row(batch, &schema, false))?], batch.num_rows())
        };
        let poster = WebhookClient {
            settings,
            client,
            id: writing.id(),
            cancellation: cancellation.clone(),
            notify: writing.notify.clone(),
        };
        delivery::open(&writing, Box::new(encode), poster, &cancellation)
    }
}

impl Source for Webhook {
    fn open(&self, _: &ScanRequest) -> Result<Vec<Box<dyn Partition>>> {
        Err(Error::query("a webhook can only be written to").hint("to take rows over HTTP, push them into a stream"))
    }

    fn size_bytes(&self) -> Option<u64> {
        None
    }
}

struct WebhookOptions {
    url: Url,
    headers: HeaderMap,
    /// The number of rows in a request's array. Without this, each row is posted as an object by itself.
    batch_rows: Option<usize>,
    timeout: Duration,
    retries: usize,
}

impl WebhookOptions {
    fn new(options: &Options) -> Result<WebhookOptions> {
        options.choice("format", &["json"])?;
        let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        for (option, name) in options.names().filter_map(|option| Some((option, option.strip_prefix("headers.")?))) {
            let is_ours =
                ["host", "content-length", "transfer-encoding", "connection", "idempotency-key"].contains(&name);
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(options.required(option)?).ok());
            let unfit = || Error::query(format!("the option '{option}' is no header that can be set")).near(option);
            let (name, value) = header.filter(|_| !is_ours).ok_or_else(unfit)?;
            headers.insert(name, value);
        }
        let positive = |value: &str| value.parse().ok().filter(|rows| *rows > 0);
        Ok(WebhookOptions {
            url: net::url("url", options.required("url")?)?,
            headers,
            batch_rows: options.parsed("batch-size", "give a number of rows, from 1", positive)?,
            timeout: options.duration("timeout")?.unwrap_or(Duration::from_secs(10)),
            retries: options.count("max-retries")?.map_or(30, |count| count as usize),
        })
    }
}

struct WebhookClient {
    settings: WebhookOptions,
    client: Client,
    id: String,
    cancellation: Cancellation,
    notify: Notify,
}

/// Why a request was not accepted. If it may be sent again, this also has the least pause before that.
struct Refusal(String, Option<Duration>);

impl WebhookClient {
    fn attempt(&self, key: &str, body: bytes::Bytes) -> Result<(), Refusal> {
        let request = self.client.post(self.settings.url.clone()).headers(self.settings.headers.clone());
        let request = request.header("Idempotency-Key", key).body(body);
        let answer = net::wait_unless(&self.cancellation, async move {
            let mut answer = request.send().await?;
            // A connection can be used again only if its answer has been read.
            let mut left = 64usize << 10;
            while let Some(rest) = answer.chunk().await.ok().flatten().and_then(|chunk| left.checked_sub(chunk.len())) {
                left = rest;
            }
            Ok::<_, reqwest::Error>((answer.status(), net::retry_after(answer.headers())))
        });
        let answer = answer.map_err(|error| Refusal(error.to_string(), None))?;
        let (status, pause) =
            answer.map_err(|error| Refusal(net::causes(&error.without_url()), Some(Duration::ZERO)))?;
        // A receiver answers 409 while it still works on an earlier request with the same key.
        let passing =
            [StatusCode::REQUEST_TIMEOUT, StatusCode::CONFLICT, StatusCode::TOO_EARLY, StatusCode::TOO_MANY_REQUESTS];
        let may_pass = status.is_server_error() || passing.contains(&status);
        let pause = Some(pause.unwrap_or_default()).filter(|pause| may_pass && *pause <= LONGEST_RETRY_AFTER);
        if status.is_success() { Ok(()) } else { Err(Refusal(format!("it answers {status}"), pause)) }
    }

    fn post(&self, key: &str, body: Vec<u8>) -> Result<()> {
        // Messages show only the URL's origin, since the rest may be a secret.
        let body = bytes::Bytes::from(body);
        let origin = self.settings.url.origin().ascii_serialization();
        for (retries, pause) in backoff(LONGEST_PAUSE).enumerate() {
            let Err(Refusal(cause, asked)) = self.attempt(key, body.clone()) else { break };
            if retries == RETRIES_IN_SILENCE {
                (self.notify)(format!("the webhook at {origin} is failing, and results wait for it: {cause}"));
            }
            if !asked.is_some_and(|asked| retries < self.settings.retries && self.cancellation.sleep(asked.max(pause)))
            {
                let tries = tailrace_common::error::counted(retries as u64 + 1, "attempt");
                return Err(Error::io(format!("post to the webhook at {origin}"), format!("{cause}, after {tries}")));
            }
        }
        Ok(())
    }
}

impl DeliveryClient for WebhookClient {
    /// A receiver cannot be asked which keys it has had, so each run counts on from a random number.
    fn resume(&mut self, last: u64, writing: &Writing) -> Result<u64> {
        self.deliver(last, writing.pending())?;
        Ok(random_number() >> 2)
    }

    fn deliver(&mut self, number: u64, batches: &[RecordBatch]) -> Result<()> {
        let rows = Vec::from_iter(batches.iter().flat_map(|batch| batch.column(0).as_binary::<i64>()).flatten());
        let step = self.settings.batch_rows.unwrap_or(1);
        for (rows, first) in rows.chunks(step).zip((0..).step_by(step)) {
            let body = match self.settings.batch_rows {
                Some(_) => [b"[", &rows.join(&b',')[..], b"]"].concat(),
                None => rows.concat(),
            };
            self.post(&format!("{}-{number}-{first}-{}", self.id, rows.len()), body)?;
        }
        Ok(())
    }
}
