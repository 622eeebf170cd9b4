//! The `kafka` and `upsert-kafka` connectors, with Flink's options.

mod client;
mod decode;
mod offsets;
mod shape;
mod sink;
mod source;

use std::sync::Arc;

use arrow::datatypes::Fields;
use tailrace_plan::source::Source;
use tailrace_plan::{Error, Result};

pub use self::client::unknown_properties;
use self::shape::Shape;
pub use self::sink::open as open_sink;
use crate::{Declaration, Options, message};

pub const OPTIONS: &[&str] = &[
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
    "delimiter",
    "timestamp_format",
    "timestamp_unit",
];

/// Whether a name that [`OPTIONS`] lacks is that of an option all the same.
pub fn has_option(name: &str) -> bool {
    name.starts_with("properties.") || message::has_option(name)
}

pub fn is_changelog(options: &Options) -> bool {
    let is_debezium =
        message::name(options, "value").is_ok_and(|name| name.is_some_and(|name| name.starts_with("debezium")));
    options.takes_updates() || (options.is_kafka() && is_debezium)
}

/// Checks the options. No broker is asked anything until the table is used.
pub fn connect(declaration: Declaration) -> Result<(Fields, Arc<dyn Source>)> {
    let fields = declaration.fields.clone();
    let fields = fields.ok_or_else(|| Error::query("a Kafka table needs its columns declared").near("connector"))?;
    let shape = Shape::new(&declaration.options, fields)?;
    Ok((shape.fields.clone(), Arc::new(source::Topics::new(&declaration, shape)?)))
}

pub fn hosts_of_client(options: &Options) -> Result<Vec<String>> {
    client::refuse_properties_of_client(options)?;
    let with_port = |host: &str| if host.contains(':') { host.into() } else { format!("{host}:9092") };
    let brokers = client::brokers(options)?.split([',', ' ']).filter(|host| !host.is_empty()).map(with_port).map(Ok);
    let urls = options.names().filter(|name| message::has_option(name) && name.ends_with("url"));
    brokers.chain(urls.map(|name| crate::net::host_of(name, options.get(name).unwrap_or_default()))).collect()
}
