//! A client of a schema registry with Confluent's protocol. Each message starts with a zero byte and its schema's id.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use reqwest::{Client, Method, StatusCode, Url};
use serde::Deserialize;
use serde_json::{Value, json};
use tailrace_common::{Error, Result};

use crate::runtime::cancellation::backoff;
use crate::runtime::net;

/// How long a registry that does not answer is waited for.
const TIMEOUT: Duration = Duration::from_secs(15);
/// The registry's error code for an unknown schema id. Any other "not found" means a wrong URL or a lost reference.
const NO_SUCH_SCHEMA: u64 = 40403;
const MAX_BYTES: usize = 16 << 20;
const MAX_REFERENCES: usize = 256;
const MAX_CACHED: usize = 4096;

/// The text of a schema, and the names and texts of the schemas that it refers to, each after its referenced
/// dependencies.
pub struct RegisteredSchema {
    pub text: String,
    pub references: Vec<(String, String)>,
}

/// A parsed schema, with which messages can be decoded.
pub trait MessageSchema: Sized {
    /// The registry's `schemaType` for this kind of schema.
    const KIND: &str;

    fn new(schema: RegisteredSchema) -> Result<Self>;
}

#[derive(Deserialize)]
struct SchemaResponse {
    schema: String,
    #[serde(rename = "schemaType")]
    kind: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    subject: String,
    version: i64,
}

pub struct Registry<D> {
    url: Url,
    login: Option<(String, String)>,
    /// The HTTP client, which is created for the first request.
    client: OnceLock<reqwest::Result<Client>>,
    /// The parsed schemas by id. A cached error applies to every message with that id.
    schemas: RwLock<HashMap<u32, Result<Arc<D>>>>,
}

impl<D: MessageSchema> Registry<D> {
    /// Creates a client without contacting the registry. `login` is `user:password`.
    pub fn new(url: &str, login: Option<&str>) -> Result<Registry<D>> {
        let login = login.map(|login| login.split_once(':').unwrap_or((login, "")));
        let login = login.map(|(user, password)| (user.into(), password.into()));
        let url = net::url("the registry's url", url)?;
        Ok(Registry { url, login, client: OnceLock::new(), schemas: RwLock::default() })
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Error {
        Error::io(format!("use the schema registry at {}", self.url.origin().ascii_serialization()), cause)
    }

    /// Sends a GET, or a POST if there is a body. Returns `None` if the registry has no schema with the requested id.
    fn request(&self, path: &[&str], body: Option<Value>) -> Result<Option<Value>> {
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        if body.is_none() && path[0] == "subjects" {
            // Messages outlive the versions that their schemas refer to, which are then only marked as deleted.
            url.query_pairs_mut().append_pair("deleted", "true");
        }
        let build = || Client::builder().redirect(reqwest::redirect::Policy::none()).timeout(TIMEOUT).build();
        let client = self.client.get_or_init(build).as_ref().map_err(|error| self.failure(error))?;
        let began = Instant::now();
        let mut pauses = backoff(Duration::from_secs(2));
        loop {
            let mut request = client.request(if body.is_some() { Method::POST } else { Method::GET }, url.clone());
            if let Some((user, password)) = &self.login {
                request = request.basic_auth(user, Some(password));
            }
            if let Some(body) = &body {
                request =
                    request.header("content-type", "application/vnd.schemaregistry.v1+json").body(body.to_string());
            }
            let answer = net::wait(async move {
                let mut response = request.send().await?;
                let mut bytes = vec![];
                while let Some(more) = response.chunk().await?.filter(|_| bytes.len() < MAX_BYTES) {
                    bytes.extend(more);
                }
                let pause = net::retry_after(response.headers());
                Ok::<_, reqwest::Error>((response.status(), serde_json::from_slice::<Value>(&bytes).ok(), pause))
            });
            let mut pause = pauses.next().unwrap_or_default();
            let cause = match answer.map_err(|error| self.failure(error))? {
                Ok((_, Some(value), _)) if body.is_none() && value["error_code"] == NO_SUCH_SCHEMA => return Ok(None),
                Ok((status, Some(value), _)) if status.is_success() => return Ok(Some(value)),
                Ok((status, value, asked)) => {
                    let description =
                        value.as_ref().and_then(|value| value["message"].as_str()).unwrap_or("with no message");
                    let error = self.failure(format!("it answered {status}: {description}"));
                    if !(status.is_server_error()
                        || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS))
                    {
                        return Err(error);
                    }
                    pause = pause.max(asked.unwrap_or_default()).min(TIMEOUT);
                    error
                }
                Err(error) => {
                    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
                    self.failure(causes.skip(1).last().map_or("no answer".into(), ToString::to_string))
                }
            };
            if began.elapsed() > TIMEOUT {
                return Err(cause);
            }
            std::thread::sleep(pause);
        }
    }

    fn entry(&self, path: &[&str]) -> Result<Option<SchemaResponse>> {
        self.request(path, None)?
            .map(|value| SchemaResponse::deserialize(value).map_err(|error| self.failure(error)))
            .transpose()
    }

    fn fetch_references(
        &self,
        entry: &SchemaResponse,
        seen: &mut Vec<String>,
        all: &mut Vec<(String, String)>,
    ) -> Result<()> {
        for Reference { name, subject, version } in entry.references.iter().flatten() {
            if seen.len() >= MAX_REFERENCES {
                return Err(self.failure(format!("a schema refers to more than {MAX_REFERENCES} others")));
            }
            if !seen.contains(name) {
                seen.push(name.clone());
                let referenced = self.entry(&["subjects", subject, "versions", &version.to_string()])?;
                let referenced =
                    referenced.ok_or_else(|| self.failure(format!("it lacks version {version} of {subject}")))?;
                self.fetch_references(&referenced, seen, all)?;
                all.push((name.clone(), referenced.schema));
            }
        }
        Ok(())
    }

    /// Returns a message's schema, and the message's bytes after the schema's id.
    pub fn open<'a>(&self, message: &'a [u8]) -> Result<(Arc<D>, &'a [u8])> {
        let [0, a, b, c, d, rest @ ..] = message else {
            return Err(Error::data("the message does not start with the number of a schema"));
        };
        let number = u32::from_be_bytes([*a, *b, *c, *d]);
        if let Some(schema) = self.schemas.read().get(&number) {
            return Ok((schema.clone()?, rest));
        }
        let schema = match self.entry(&["schemas", "ids", &number.to_string()])? {
            // The id may be registered later, so its absence is not cached.
            None => return Err(Error::data(format!("the registry has no schema {number}"))),
            Some(entry) => match entry.kind.as_deref().unwrap_or("AVRO") {
                kind if kind != D::KIND => Err(Error::data(format!("schema {number} is {kind}, and not {}", D::KIND))),
                _ => {
                    let mut references = vec![];
                    self.fetch_references(&entry, &mut vec![], &mut references)?;
                    // An unusable schema ends the query, since skipping the message would skip every message with the
                    // schema.
                    let unfit =
                        |error: Error| self.failure(format!("schema {number} cannot be used: {}", error.message()));
                    Ok(Arc::new(D::new(RegisteredSchema { text: entry.schema, references }).map_err(unfit)?))
                }
            },
        };
        let mut schemas = self.schemas.write();
        if schemas.len() >= MAX_CACHED {
            schemas.clear();
        }
        Ok((schemas.entry(number).or_insert(schema).clone()?, rest))
    }

    /// Registers a schema, and returns the bytes with which its messages start.
    pub fn register(&self, subject: &str, text: &str) -> Result<Vec<u8>> {
        let answer =
            self.request(&["subjects", subject, "versions"], Some(json!({ "schemaType": D::KIND, "schema": text })))?;
        let number = answer.and_then(|answer| u32::try_from(answer["id"].as_u64()?).ok());
        Ok([&[0][..], &number.ok_or_else(|| self.failure("it gave the schema no number"))?.to_be_bytes()].concat())
    }
}

/// Refuses a field name that a schema in `format` cannot have.
pub fn check_name(name: &str, format: &str) -> Result<()> {
    let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if is_word && name.starts_with(|first: char| !first.is_ascii_digit()) {
        return Ok(());
    }
    Err(Error::query(format!("\"{name}\" cannot be the name of a field in {format}")).hint("use letters, digits and _"))
}
