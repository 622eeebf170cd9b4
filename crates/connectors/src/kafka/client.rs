//! Configures librdkafka from Flink's `properties.*` options, and makes the first contact with the brokers.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::client::Client;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::metadata::Metadata;
use rdkafka::{ClientConfig, ClientContext};
use tailrace_common::{Error, Result};
use tailrace_plan::settings::choice;
use tailrace_plan::source::Notify;

use crate::api::Options;

/// How long a broker is waited for at the start.
pub const BROKER_TIMEOUT: Duration = Duration::from_secs(15);

/// The properties that Tailrace sets itself, since its guarantees depend on them.
const RESERVED_PROPERTIES: [&str; 5] =
    ["enable.auto.commit", "enable.partition.eof", "enable.idempotence", "transactional.id", "acks"];
/// librdkafka's aliases of some properties. It applies properties in no fixed order, so each is passed under one name.
const ALIASES: [(&str, &str); 12] = [
    ("metadata.broker.list", "bootstrap.servers"),
    ("max.in.flight", "max.in.flight.requests.per.connection"),
    ("sasl.mechanisms", "sasl.mechanism"),
    ("fetch.message.max.bytes", "max.partition.fetch.bytes"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("message.send.max.retries", "retries"),
    ("compression.codec", "compression.type"),
    ("request.required.acks", "acks"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("auto.commit.enable", "enable.auto.commit"),
    ("topic.partitioner", "partitioner"),
    ("topic.auto.offset.reset", "auto.offset.reset"),
];
/// The properties of Java's client that are translated here.
const JAVA_PROPERTIES: [&str; 9] = [
    "exclude.internal.topics",
    "sasl.jaas.config",
    "ssl.truststore.type",
    "ssl.truststore.location",
    "ssl.truststore.certificates",
    "ssl.keystore.type",
    "ssl.keystore.key",
    "ssl.keystore.certificate.chain",
    "max.request.size",
];
/// The properties that a client of the server may set, since they reach nothing but the broker.
const CLIENT_PROPERTIES: [&str; 16] = [
    "bootstrap.servers",
    "group.id",
    "client.id",
    "auto.offset.reset",
    "isolation.level",
    "compression.type",
    "linger.ms",
    "security.protocol",
    "sasl.mechanism",
    "sasl.jaas.config",
    "sasl.username",
    "sasl.password",
    "ssl.truststore.type",
    "ssl.truststore.certificates",
    "ssl.ca.pem",
    "ssl.endpoint.identification.algorithm",
];

/// Returns each property's name, as the user wrote it, and its value.
fn properties(options: &Options) -> impl Iterator<Item = (&str, &str)> {
    options.names().filter_map(|name| Some((name.strip_prefix("properties.")?, options.get(name)?)))
}

fn canonical_name(name: &str) -> &str {
    ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, canonical)| canonical)
}

/// Returns the properties by their canonical names.
fn canonical_properties(options: &Options) -> Result<BTreeMap<&str, &str>> {
    let mut all = BTreeMap::new();
    for (name, value) in properties(options) {
        let canonical = canonical_name(name);
        let option = format!("properties.{name}");
        if all.insert(canonical, value).is_some_and(|other| !other.eq_ignore_ascii_case(value)) {
            return Err(Error::query(format!("the Kafka property {canonical} is given under two names")).near(option));
        }
    }
    Ok(all)
}

/// Returns true if a consumer recovers from an error by itself.
pub fn is_transient(code: Code) -> bool {
    matches!(code, Code::BrokerTransportFailure | Code::AllBrokersDown | Code::OperationTimedOut)
}

/// Returns true if a property is passed to librdkafka as it is.
fn is_forwarded(name: &str, value: &str) -> bool {
    let is_unknown = |error| matches!(error, KafkaError::ClientConfig(_, description, ..) if description.contains("No such") || description.contains("Java"));
    !RESERVED_PROPERTIES.contains(&canonical_name(name))
        && !JAVA_PROPERTIES.contains(&name)
        && !name.starts_with("plugin.")
        && !ClientConfig::new().set(name, value).create_native_config().is_err_and(is_unknown)
}

/// Refuses the properties that would change messages and that only Java's client can honour. Returns a warning for each
/// other property that has no effect.
pub fn check(options: &Options) -> Result<Vec<String>> {
    let changes_messages = |(name, value): &(&str, &str)| match *name {
        "partitioner.class" | "interceptor.classes" => !value.is_empty(),
        "partitioner.ignore.keys" => value.eq_ignore_ascii_case("true"),
        _ => name.ends_with("serializer") && !value.contains("ByteArray"),
    };
    if let Some((name, _)) = properties(options).find(changes_messages) {
        let option = format!("properties.{name}");
        return Err(Error::unsupported(format!("the option '{option}'")).hint("leave it out").near(option));
    }
    let unknown =
        properties(options).filter(|(name, value)| !JAVA_PROPERTIES.contains(name) && !is_forwarded(name, value));
    Ok(unknown.map(|(name, _)| format!("the option 'properties.{name}' has no effect in Tailrace")).collect())
}

/// Refuses the properties that a client of the server may not set.
pub fn refuse_properties_of_client(options: &Options) -> Result<()> {
    let Some((name, _)) = properties(options).find(|(name, _)| !CLIENT_PROPERTIES.contains(name)) else {
        return Ok(());
    };
    let error = Error::query(format!("clients may not give the option 'properties.{name}'")).coded("42501");
    Err(error.hint("the operator may, in the server's script").near(format!("properties.{name}")))
}

pub fn brokers(options: &Options) -> Result<&str> {
    options.get("properties.bootstrap.servers").filter(|brokers| !brokers.trim().is_empty()).ok_or_else(|| {
        Error::query("the table names no broker")
            .hint("add 'properties.bootstrap.servers' = 'host:9092'")
            .near("connector")
    })
}

/// Returns the value after `name=` in a JAAS entry, with or without quotes.
fn jaas_value(entry: &str, name: &str) -> Option<String> {
    let pattern = r#"(\w+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^\s;]+))"#;
    let found = regex::Regex::new(pattern).ok()?.captures_iter(entry).find(|found| &found[1] == name)?;
    let escaped = found.get(2).map(|value| value.as_str().replace("\\\"", "\"").replace("\\\\", "\\"));
    escaped.or_else(|| Some(found.get(3).or(found.get(4))?.as_str().into()))
}

/// Returns the configuration of a client. The table's properties override `defaults`.
pub fn config(options: &Options, defaults: &[(&str, &str)]) -> Result<ClientConfig> {
    let mut config = ClientConfig::new();
    let given = canonical_properties(options)?;
    let get = |name: &str| given.get(name).copied();
    config
        .set("bootstrap.servers", brokers(options)?)
        .set("client.id", "tailrace")
        .set("reconnect.backoff.max.ms", "1000");
    config.set("socket.nagle.disable", "true").set("enable.metrics.push", "false");
    for (name, value) in defaults {
        config.set(*name, *value);
    }
    for (name, value) in given.iter().filter(|(name, value)| is_forwarded(name, value)) {
        config.set(*name, *value);
    }
    if get("security.protocol").is_some_and(|protocol| protocol.to_lowercase().starts_with("sasl")) {
        // PLAIN sends the password itself, which a login that is meant for SCRAM must not do.
        let mechanism = match get("sasl.mechanism") {
            Some(name) => choice("properties.sasl.mechanism", name, &["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])?,
            None if get("sasl.jaas.config").is_some_and(|entry| entry.contains("ScramLoginModule")) => {
                return Err(Error::query("the login is for SCRAM, and the table names no mechanism")
                    .hint("add 'properties.sasl.mechanism' = 'SCRAM-SHA-256' or 'SCRAM-SHA-512'"));
            }
            None => "PLAIN",
        };
        config.set("sasl.mechanism", mechanism);
    }
    if let Some(entry) = get("sasl.jaas.config") {
        let (user, password) = jaas_value(entry, "username").zip(jaas_value(entry, "password")).ok_or_else(|| {
            Error::query("sasl.jaas.config needs a username and a password").near("properties.sasl.jaas.config")
        })?;
        config.set("sasl.username", user).set("sasl.password", password);
    }
    let is_pem = |name: &str| get(name).is_some_and(|kind| kind.eq_ignore_ascii_case("pem"));
    if get("ssl.truststore.location").is_some_and(|path| !is_pem("ssl.truststore.type") && !path.ends_with(".pem")) {
        return Err(Error::unsupported("a trust store that is not PEM")
            .hint("export its certificates with keytool -exportcert -rfc, and give 'properties.ssl.ca.location'"));
    }
    if let Some(path) = get("ssl.keystore.location").filter(|_| is_pem("ssl.keystore.type")) {
        config.remove("ssl.keystore.location").set("ssl.certificate.location", path).set("ssl.key.location", path);
    }
    let renamed = [
        ("ssl.truststore.location", "ssl.ca.location"),
        ("ssl.truststore.certificates", "ssl.ca.pem"),
        ("ssl.keystore.key", "ssl.key.pem"),
        ("ssl.keystore.certificate.chain", "ssl.certificate.pem"),
        ("max.request.size", "message.max.bytes"),
    ];
    for (java_name, name) in renamed {
        if let Some(value) = get(java_name) {
            config.set(name, value);
        }
    }
    if get("ssl.endpoint.identification.algorithm") == Some("") {
        config.set("ssl.endpoint.identification.algorithm", "none");
    }
    config.create_native_config().map(|_| config.clone()).map_err(config_error)
}

/// Returns the error for a refused configuration. The library's own message would show the value, which may be secret.
pub fn config_error(error: KafkaError) -> Error {
    match error {
        KafkaError::ClientConfig(_, description, name, _) => {
            Error::query(format!("the Kafka property {name} is refused: {description}"))
        }
        other => Error::query(format!("the Kafka properties are refused: {other}")),
    }
}

/// The number of clients whose threads may still be running.
static CLIENTS: AtomicUsize = AtomicUsize::new(0);

/// Gives Kafka's clients, which close in the background, two seconds to do so.
///
/// OpenSSL frees its state at exit, even under threads that still use it, unless its first user opts out. We opt out,
/// but in a host such as Python another library may have been first. So the host calls this before it exits.
pub fn await_kafka_clients() {
    let deadline = Instant::now() + Duration::from_secs(2);
    while CLIENTS.load(Relaxed) > 0 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Collects a client's errors about its brokers. It is created before the client, and dropped after it.
pub struct BrokerContext {
    brokers: String,
    notify: Notify,
    /// The latest error, and whether it is permanent, as a failed login is.
    last_error: Mutex<(String, bool)>,
    is_started: AtomicBool,
}

impl ClientContext for BrokerContext {
    fn error(&self, error: KafkaError, reason: &str) {
        let code = error.rdkafka_error_code();
        let mut last_error = self.last_error.lock();
        match code {
            Some(Code::AllBrokersDown) if self.is_started.load(Relaxed) => {
                (self.notify)(format!("Kafka at {} cannot be reached, and is waited for", self.brokers))
            }
            Some(Code::AllBrokersDown | Code::PartitionEOF) => {}
            _ if last_error.1 => {}
            _ => *last_error = (reason.into(), matches!(code, Some(Code::Authentication | Code::SSL))),
        }
    }
}

impl Drop for BrokerContext {
    fn drop(&mut self) {
        CLIENTS.fetch_sub(1, Relaxed);
    }
}

impl BrokerContext {
    pub fn new(options: &Options, notify: &Notify) -> Result<BrokerContext> {
        let brokers = brokers(options)?.into();
        // Unlike librdkafka, this initialises OpenSSL without a handler that frees its state at exit.
        openssl_sys::init();
        CLIENTS.fetch_add(1, Relaxed);
        Ok(BrokerContext { brokers, notify: notify.clone(), last_error: Mutex::default(), is_started: false.into() })
    }

    pub fn failure(&self, action: &str, cause: impl std::fmt::Display) -> Error {
        Error::io(format!("{action} Kafka at {}", self.brokers), cause)
    }

    /// Waits for the metadata of a topic, or of all topics. `poll_errors` must make the client deliver its errors.
    pub fn metadata(
        &self,
        client: &Client<impl ClientContext>,
        topic: Option<&str>,
        poll_errors: impl Fn(),
    ) -> Result<Metadata> {
        let began = Instant::now();
        let mut timeout = Duration::from_millis(500);
        loop {
            let fetched = client.fetch_metadata(topic, timeout);
            poll_errors();
            let (last_error, is_final) = self.last_error.lock().clone();
            match fetched {
                Ok(metadata) => return Ok(metadata).inspect(|_| self.is_started.store(true, Relaxed)),
                Err(_) if !is_final && began.elapsed() < BROKER_TIMEOUT => {
                    timeout = (2 * timeout).min(BROKER_TIMEOUT / 5)
                }
                Err(error) => {
                    return Err(
                        self.failure("reach", if last_error.is_empty() { error.to_string() } else { last_error })
                    );
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jaas_values_may_hold_what_looks_like_others() {
        let entry = r#"a.PlainLoginModule required username = "x password=y" password="p\"w\\;";"#;
        assert_eq!(jaas_value(entry, "username").as_deref(), Some("x password=y"));
        assert_eq!(jaas_value(entry, "password").as_deref(), Some("p\"w\\;"));
        assert_eq!(jaas_value("m required username='a' password=b;", "password").as_deref(), Some("b"));
    }
}
