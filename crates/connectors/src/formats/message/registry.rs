//! A schema registry with Confluent's protocol. A message starts with a zero and the number of its schema.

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
const PATIENCE: Duration = Duration::from_secs(15);
/// The registry's code for a number that no schema has. Any other "not found" is of a wrong URL, or of a lost reference.
const NO_SUCH_SCHEMA: u64 = 40403;
const MOST_BYTES: usize = 16 << 20;
const MOST_REFERENCES: usize = 256;
const MOST_CACHED: usize = 4096;

/// A schema, and all that it refers to by name, each after those that it needs.
pub struct Schema {
    pub text: String,
    pub references: Vec<(String, String)>,
}

/// What reads the messages of one schema.
pub trait Decoder: Sized {
    /// The `schemaType` of the schemas that it takes.
    const KIND: &str;

    fn new(schema: Schema) -> Result<Self>;
}

#[derive(Deserialize)]
struct Entry {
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
    /// Made for the first request.
    client: OnceLock<reqwest::Result<Client>>,
    /// An error here is that of every message with the number.
    decoders: RwLock<HashMap<u32, Result<Arc<D>>>>,
}

impl<D: Decoder> Registry<D> {
    /// It is not asked anything yet. `login` is `user:password`.
    pub fn new(url: &str, login: Option<&str>) -> Result<Registry<D>> {
        let login = login.map(|login| login.split_once(':').unwrap_or((login, "")));
        let login = login.map(|(user, password)| (user.into(), password.into()));
        let url = net::url("the registry's url", url)?;
        Ok(Registry { url, login, client: OnceLock::new(), decoders: RwLock::default() })
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Error {
        Error::io(format!("use the schema registry at {}", self.url.origin().ascii_serialization()), cause)
    }

    /// `None` if it has no schema with the number that is asked for.
    fn ask(&self, path: &[&str], body: Option<Value>) -> Result<Option<Value>> {
        let mut url = self.url.clone();
        url.path_segments_mut().iter_mut().for_each(|segments| _ = segments.pop_if_empty().extend(path));
        if body.is_none() && path[0] == "subjects" {
            // Messages outlive the versions that their schemas refer to, which are then only marked as deleted.
            url.query_pairs_mut().append_pair("deleted", "true");
        }
        let build = || Client::builder().redirect(reqwest::redirect::Policy::none()).timeout(PATIENCE).build();
        let client = self.client.get_or_init(build).as_ref().map_err(|error| self.failure(error))?;
        let (began, mut pauses) = (Instant::now(), backoff(Duration::from_secs(2)));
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
                let (mut response, mut bytes) = (request.send().await?, vec![]);
                while let Some(more) = response.chunk().await?.filter(|_| bytes.len() < MOST_BYTES) {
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
                    let said = value.as_ref().and_then(|value| value["message"].as_str()).unwrap_or("with no message");
                    let error = self.failure(format!("it answered {status}: {said}"));
                    if !(status.is_server_error()
                        || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS))
                    {
                        return Err(error);
                    }
                    pause = pause.max(asked.unwrap_or_default()).min(PATIENCE);
                    error
                }
                Err(error) => {
                    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |own| own.source());
                    self.failure(causes.skip(1).last().map_or("no answer".into(), ToString::to_string))
                }
            };
            if began.elapsed() > PATIENCE {
                return Err(cause);
            }
            std::thread::sleep(pause);
        }
    }

    fn entry(&self, path: &[&str]) -> Result<Option<Entry>> {
        self.ask(path, None)?.map(|value| Entry::deserialize(value).map_err(|error| self.failure(error))).transpose()
    }

    fn gather(&self, entry: &Entry, seen: &mut Vec<String>, all: &mut Vec<(String, String)>) -> Result<()> {
        for Reference { name, subject, version } in entry.references.iter().flatten() {
            if seen.len() >= MOST_REFERENCES {
                return Err(self.failure(format!("a schema refers to more than {MOST_REFERENCES} others")));
            }
            if !seen.contains(name) {
                seen.push(name.clone());
                let own = self.entry(&["subjects", subject, "versions", &version.to_string()])?;
                let own = own.ok_or_else(|| self.failure(format!("it lacks version {version} of {subject}")))?;
                self.gather(&own, seen, all)?;
                all.push((name.clone(), own.schema));
            }
        }
        Ok(())
    }

    /// The decoder of a message's schema, and the rest of the message.
    pub fn open<'a>(&self, message: &'a [u8]) -> Result<(Arc<D>, &'a [u8])> {
        let [0, a, b, c, d, rest @ ..] = message else {
            return Err(Error::data("the message does not start with the number of a schema"));
        };
        let number = u32::from_be_bytes([*a, *b, *c, *d]);
        if let Some(decoder) = self.decoders.read().get(&number) {
            return Ok((decoder.clone()?, rest));
        }
        let decoder = match self.entry(&["schemas", "ids", &number.to_string()])? {
            // It may be registered later, so that is not remembered.
            None => return Err(Error::data(format!("the registry has no schema {number}"))),
            Some(entry) => match entry.kind.as_deref().unwrap_or("AVRO") {
                kind if kind != D::KIND => Err(Error::data(format!("schema {number} is {kind}, and not {}", D::KIND))),
                _ => {
                    let mut references = vec![];
                    self.gather(&entry, &mut vec![], &mut references)?;
                    // That is no fault of a message, and skipping it would skip all that have the schema.
                    let unfit =
                        |error: Error| self.failure(format!("schema {number} cannot be used: {}", error.message()));
                    Ok(Arc::new(D::new(Schema { text: entry.schema, references }).map_err(unfit)?))
                }
            },
        };
        let mut decoders = self.decoders.write();
        if decoders.len() >= MOST_CACHED {
            decoders.clear();
        }
        Ok((decoders.entry(number).or_insert(decoder).clone()?, rest))
    }

    /// Registers a schema, and gives what its messages start with.
    pub fn register(&self, subject: &str, text: &str) -> Result<Vec<u8>> {
        let answer =
            self.ask(&["subjects", subject, "versions"], Some(json!({ "schemaType": D::KIND, "schema": text })))?;
        let number = answer.and_then(|answer| u32::try_from(answer["id"].as_u64()?).ok());
        Ok([&[0][..], &number.ok_or_else(|| self.failure("it gave the schema no number"))?.to_be_bytes()].concat())
    }
}
