//! The list of all connectors, and the functions that pick one by a table's options.

use std::sync::Arc;

use arrow::datatypes::Fields;
use tailrace_common::{Error, Result, wire};
use tailrace_plan::source::{InputPolicy, Source};

use crate::api::{Connector, Declaration, Description, Options, Sink, Writing};
use crate::network::{Rdma, Socket, ZeroMq};
use crate::{filesystem, generator, kafka, postgres, webhook};

/// By the values of the option `connector`. The first is the default.
const CONNECTORS: [(&str, &dyn Connector); 9] = [
    ("filesystem", &filesystem::Filesystem),
    ("generator", &generator::Generated),
    ("kafka", &kafka::Kafka),
    ("upsert-kafka", &kafka::Kafka),
    ("socket", &Socket),
    ("zeromq", &ZeroMq),
    ("rdma", &Rdma),
    ("jdbc", &postgres::Postgres),
    ("webhook", &webhook::Webhook),
];

fn named(name: Option<&str>) -> Result<&'static dyn Connector> {
    let name = name.unwrap_or(CONNECTORS[0].0);
    let unknown = || Error::unsupported(format!("the connector '{name}'")).suggest(name, CONNECTORS.map(|own| own.0));
    CONNECTORS.iter().find(|own| own.0 == name).map(|own| own.1).ok_or_else(|| unknown().near(name))
}

impl Options {
    pub(crate) fn connector(&self) -> Result<&'static dyn Connector> {
        named(self.get("connector"))
    }
}

/// A table, ready to be read.
pub struct Connection {
    /// Its columns.
    pub fields: Fields,
    /// Its rows.
    pub source: Arc<dyn Source>,
    /// What becomes of rows that cannot be used.
    pub policy: InputPolicy,
    /// Whether each row replaces the one before with its key. A last column then says whether it only removes that.
    pub is_changelog: bool,
}

/// Checks a table's options, and infers its columns if it declares none. A table that declares them
/// is not touched until it is read, since it may be a sink.
pub fn connect(declaration: Declaration) -> Result<Connection> {
    let (options, connector) = (&declaration.options, declaration.options.connector()?);
    let (policy, is_changelog) = (options.policy()?, connector.is_changelog(options));
    let (fields, source) = connector.source(declaration, None)?;
    Ok(Connection { fields, source, policy, is_changelog })
}

/// Starts to write to a table. If a job carries on, this first completes what it had committed to.
pub fn open_sink(writing: Writing) -> Result<Box<dyn Sink>> {
    writing.options.connector()?.sink(writing)
}

/// The source that has a description. Whoever gave that names the partitions to read, and has checked that they may be.
pub fn connect_again(description: &[u8]) -> Result<Arc<dyn Source>> {
    let Description { declared, inferred, options, zone } = wire::unpack(description)?;
    let (interrupt, allows) = (Arc::default(), Arc::new(|_: &std::path::Path| true));
    let (connector, notify) = (options.connector()?, Arc::new(drop));
    Ok(connector.source(Declaration { fields: declared, options, zone, interrupt, notify, allows }, inferred)?.1)
}
