//! librdkafka's configuration from Flink's `properties.*`, and the first word with a broker.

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
pub const PATIENCE: Duration = Duration::from_secs(15);

/// What Tailrace sets itself, since its guarantees depend on them.
const OWN: [&str; 5] = ["enable.auto.commit", "enable.partition.eof", "enable.idempotence", "transactional.id", "acks"];
/// librdkafka's other names for some properties. It takes them in no set order, so each is given under only one.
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
/// Java's names, which are read here.
const JAVAS: [&str; 9] = [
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
/// Those that reach nothing but the broker.
const OF_CLIENTS: [&str; 16] = [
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

/// Each property's name as it is written, and its value.
fn properties(options: &Options) -> impl Iterator<Item = (&str, &str)> {
    options.names().filter_map(|name| Some((name.strip_prefix("properties.")?, options.get(name)?)))
}

fn usual_name(name: &str) -> &str {
    ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, usual)| usual)
}

/// The properties under their usual names.
fn usual_properties(options: &Options) -> Result<BTreeMap<&str, &str>> {
    let mut all = BTreeMap::new();
    for (name, value) in properties(options) {
        let (usual, option) = (usual_name(name), format!("properties.{name}"));
        if all.insert(usual, value).is_some_and(|other| !other.eq_ignore_ascii_case(value)) {
            return Err(Error::query(format!("the Kafka property {usual} is given under two names")).near(option));
        }
    }
    Ok(all)
}

/// Whether a consumer gets over an error by itself.
pub fn is_passing(code: Code) -> bool {
    matches!(code, Code::BrokerTransportFailure | Code::AllBrokersDown | Code::OperationTimedOut)
}

fn is_passed(name: &str, value: &str) -> bool {
    let is_unknown = |error| matches!(error, KafkaError::ClientConfig(_, said, ..) if said.contains("No such") || said.contains("Java"));
    !OWN.contains(&usual_name(name))
        && !JAVAS.contains(&name)
        && !name.starts_with("plugin.")
        && !ClientConfig::new().set(name, value).create_native_config().is_err_and(is_unknown)
}

/// Refuses the properties that would change messages, and that only Java can honour. Warns of others that are left out.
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
    let unknown = properties(options).filter(|(name, value)| !JAVAS.contains(name) && !is_passed(name, value));
    Ok(unknown.map(|(name, _)| format!("the option 'properties.{name}' has no effect in Tailrace")).collect())
}

pub fn refuse_properties_of_client(options: &Options) -> Result<()> {
    let Some((name, _)) = properties(options).find(|(name, _)| !OF_CLIENTS.contains(name)) else { return Ok(()) };
    let error = Error::query(format!("clients may not give the option 'properties.{name}'")).coded("42501");
    Err(error.hint("the operator may, in the server's script").near(format!("properties.{name}")))
}

pub fn brokers(options: &Options) -> Result<&str> {
    options.get("properties.bootstrap.servers").filter(|own| !own.trim().is_empty()).ok_or_else(|| {
        Error::query("the table names no broker")
            .hint("add 'properties.bootstrap.servers' = 'host:9092'")
            .near("connector")
    })
}

/// The value after `name=` in a JAAS entry, with or without quotes.
fn jaas_value(entry: &str, name: &str) -> Option<String> {
    let pattern = r#"(\w+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^\s;]+))"#;
    let found = regex::Regex::new(pattern).ok()?.captures_iter(entry).find(|found| &found[1] == name)?;
    let escaped = found.get(2).map(|value| value.as_str().replace("\\\"", "\"").replace("\\\\", "\\"));
    escaped.or_else(|| Some(found.get(3).or(found.get(4))?.as_str().into()))
}

/// `defaults` give way to the table's properties.
pub fn config(options: &Options, defaults: &[(&str, &str)]) -> Result<ClientConfig> {
    let (mut config, given) = (ClientConfig::new(), usual_properties(options)?);
    let get = |name: &str| given.get(name).copied();
    config
        .set("bootstrap.servers", brokers(options)?)
        .set("client.id", "tailrace")
        .set("reconnect.backoff.max.ms", "1000");
    config.set("socket.nagle.disable", "true").set("enable.metrics.push", "false");
    defaults.iter().for_each(|(name, value)| _ = config.set(*name, *value));
    for (name, value) in given.iter().filter(|(name, value)| is_passed(name, value)) {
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
    renamed
        .into_iter()
        .filter_map(|(java, own)| Some((own, get(java)?)))
        .for_each(|(own, value)| _ = config.set(own, value));
    if get("ssl.endpoint.identification.algorithm") == Some("") {
        config.set("ssl.endpoint.identification.algorithm", "none");
    }
    config.create_native_config().map(|_| config.clone()).map_err(unusable)
}

/// The library's own text would have the value in it.
pub fn unusable(error: KafkaError) -> Error {
    match error {
        KafkaError::ClientConfig(_, said, name, _) => {
            Error::query(format!("the Kafka property {name} is refused: {said}"))
        }
        other => Error::query(format!("the Kafka properties are refused: {other}")),
    }
}

/// The clients whose threads may still run.
static CLIENTS: AtomicUsize = AtomicUsize::new(0);

/// Gives Kafka's clients, which close in the background, two seconds to do so.
///
/// OpenSSL frees its state at exit, under any thread that still uses it, unless its first user says not to. We say so,
/// but in a host such as Python another may have been first, and so the host calls this before it exits.
pub fn await_kafka_clients() {
    let deadline = Instant::now() + Duration::from_secs(2);
    while CLIENTS.load(Relaxed) > 0 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// What a client hears of its brokers. It is made before the client, and dropped after it.
pub struct Contact {
    brokers: String,
    notify: Notify,
    /// The latest complaint, and whether it is one that waiting does not cure.
    complaint: Mutex<(String, bool)>,
    is_started: AtomicBool,
}

impl ClientContext for Contact {
    fn error(&self, error: KafkaError, reason: &str) {
        let (code, mut complaint) = (error.rdkafka_error_code(), self.complaint.lock());
        match code {
            Some(Code::AllBrokersDown) if self.is_started.load(Relaxed) => {
                (self.notify)(format!("Kafka at {} cannot be reached, and is waited for", self.brokers))
            }
            Some(Code::AllBrokersDown | Code::PartitionEOF) => {}
            _ if complaint.1 => {}
            _ => *complaint = (reason.into(), matches!(code, Some(Code::Authentication | Code::SSL))),
        }
    }
}

impl Drop for Contact {
    fn drop(&mut self) {
        CLIENTS.fetch_sub(1, Relaxed);
    }
}

impl Contact {
    pub fn new(options: &Options, notify: &Notify) -> Result<Contact> {
        let (brokers, (complaint, is_started)) = (brokers(options)?.into(), Default::default());
        // Unlike librdkafka's own start of OpenSSL, this one leaves nothing to be done at exit.
        openssl_sys::init();
        CLIENTS.fetch_add(1, Relaxed);
        Ok(Contact { brokers, notify: notify.clone(), complaint, is_started })
    }

    pub fn failure(&self, action: &str, cause: impl std::fmt::Display) -> Error {
        Error::io(format!("{action} Kafka at {}", self.brokers), cause)
    }

    /// Waits for what the brokers know of a topic, or of all. `listen` lets the client hear its errors.
    pub fn metadata(
        &self,
        client: &Client<impl ClientContext>,
        topic: Option<&str>,
        listen: impl Fn(),
    ) -> Result<Metadata> {
        let (began, mut patience) = (Instant::now(), Duration::from_millis(500));
        loop {
            let fetched = client.fetch_metadata(topic, patience);
            listen();
            let (complaint, is_final) = self.complaint.lock().clone();
            match fetched {
                Ok(metadata) => return Ok(metadata).inspect(|_| self.is_started.store(true, Relaxed)),
                Err(_) if !is_final && began.elapsed() < PATIENCE => patience = (2 * patience).min(PATIENCE / 5),
                Err(error) => {
                    return Err(self.failure("reach", if complaint.is_empty() { error.to_string() } else { complaint }));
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
