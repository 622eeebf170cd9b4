//! The `kafka` and `upsert-kafka` connectors, with Flink's options.

mod batch;
mod client;
mod debezium;
mod decode;
mod fetch;
mod layout;
mod offsets;
mod rows;
mod sharing;
mod sink;
mod source;

use std::sync::Arc;

use arrow::datatypes::Fields;
use tailrace_common::{Error, Result};

pub use self::client::await_kafka_clients;
use self::layout::MessageLayout;
use crate::api::{Connector, Declaration, Destination, Options, Readable, Sink, Writing};
use crate::formats::message;

const OPTIONS: &[&str] = &[
    "topic",
    "topic-pattern",
    "format",
    "value.format",
    "value.fields-include",
    "key.format",
    "key.fields",
    "key.fields-prefix",
    "scan.startup.mode",
    "scan.startup.timestamp-millis",
    "scan.startup.specific-offsets",
    "scan.bounded.mode",
    "scan.bounded.timestamp-millis",
    "scan.bounded.specific-offsets",
    "scan.topic-partition-discovery.interval",
    "scan.watermark.alignment.max-drift",
    "sink.delivery-guarantee",
    "sink.transactional-id-prefix",
    "timestamp_format",
    "timestamp_unit",
    "properties.",
];

fn is_upsert(options: &Options) -> bool {
    options.get("connector") == Some("upsert-kafka")
}

pub struct Kafka;

impl Connector for Kafka {
    fn options(&self) -> Vec<&'static str> {
        OPTIONS.iter().copied().chain(message::OPTIONS.iter().map(String::as_str)).collect()
    }

    fn format_prefixes(&self) -> &'static [&'static str] {
        &["", "key.", "value."]
    }

    fn tuning_options(&self) -> &'static [&'static str] {
        &["sink.buffer-flush.interval", "sink.buffer-flush.max-rows", "sink.transaction-naming-strategy"]
    }

    fn fixed_options(&self) -> &'static [(&'static str, &'static str)] {
        &[("sink.partitioner", "default")]
    }

    fn check(&self, options: &Options) -> Result<Vec<String>> {
        if is_upsert(options) && options.get("key.fields").is_some() {
            let error = Error::query("the key of upsert-kafka is its PRIMARY KEY");
            return Err(error.hint("leave 'key.fields' out").near("key.fields"));
        }
        message::check(options)?;
        offsets::check(options)?;
        client::check(options)
    }

    /// Checks the declaration. No broker is contacted until the table is read.
    fn source(&self, declaration: Declaration, _: Option<Fields>) -> Result<Readable> {
        let layout = MessageLayout::new(&declaration.options, declaration.declared()?)?;
        Ok((layout.fields.clone(), Arc::new(source::KafkaSource::new(&declaration, layout)?)))
    }

    fn is_changelog(&self, options: &Options) -> bool {
        is_upsert(options)
            || message::name(options, "value").is_ok_and(|name| name.is_some_and(|name| name.starts_with("debezium")))
    }

    fn has_metadata(&self) -> bool {
        true
    }

    fn hosts(&self, options: &Options) -> Result<Vec<String>> {
        client::refuse_properties_of_client(options)?;
        let with_port = |host: &str| if host.contains(':') { host.into() } else { format!("{host}:9092") };
        let brokers =
            client::brokers(options)?.split([',', ' ']).filter(|host| !host.is_empty()).map(with_port).map(Ok);
        let urls = message::OPTIONS.iter().filter(|name| name.ends_with("url"));
        brokers.chain(urls.filter_map(|name| Some(crate::runtime::net::host_of(name, options.get(name)?)))).collect()
    }

    fn target<'a>(&self, options: &'a Options) -> Option<Destination<'a>> {
        let updates = if is_upsert(options) { Ok(()) } else { Err(Some("or use upsert-kafka")) };
        Some(Destination { name: options.get("topic")?, noun: "a topic", updates })
    }

    fn sink(&self, writing: Writing) -> Result<Box<dyn Sink>> {
        sink::open(writing)
    }
}
