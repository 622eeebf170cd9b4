//! The list of all connectors, and the functions that pick one by a table's options.

use std::sync::Arc;

use arrow::datatypes::Fields;
use tailrace_common::{Error, Result, wire};
use tailrace_plan::source::{InputPolicy, Source};

use crate::api::{Connector, Declaration, Description, Destination, Options, Sink, Writing};
use crate::network::{Rdma, Socket, ZeroMq};
use crate::{filesystem, generator, kafka, postgres, webhook};

/// The connectors, by the values of the option `connector`. The first is the default.
const CONNECTORS: [(&str, &dyn Connector); 9] = [
    ("filesystem", &filesystem::Filesystem),
    ("generator", &generator::GeneratorConnector),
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
    let unknown =
        || Error::unsupported(format!("the connector '{name}'")).suggest(name, CONNECTORS.map(|(name, _)| name));
    CONNECTORS
        .iter()
        .find(|(known, _)| *known == name)
        .map(|(_, connector)| *connector)
        .ok_or_else(|| unknown().near(name))
}

/// These methods depend on which connector the options name, which only the registry knows.
impl Options {
    fn connector(&self) -> Result<&'static dyn Connector> {
        named(self.get("connector"))
    }

    /// Refuses each option that the table's connector would not honour. Returns a warning for each that only tunes
    /// Flink.
    pub fn check(&self) -> Result<Vec<String>> {
        self.check_for(self.connector()?)
    }

    /// Checks the options of a pushed stream, as [`Options::check`] does those of a table.
    pub fn check_for_stream(&self) -> Result<Vec<String>> {
        self.refuse_connector_options()?;
        self.check()
    }

    /// Returns what the table writes to, or `None` if it cannot be written to.
    pub fn target(&self) -> Option<Destination<'_>> {
        self.connector().ok()?.target(self)
    }

    /// Returns the hosts that the table connects to, each perhaps with a port. Fails on options that a client of the
    /// server may not give.
    pub fn hosts_of_client(&self) -> Result<Vec<String>> {
        self.connector()?.hosts(self)
    }

    /// Returns what becomes of the table's rows that cannot be used.
    pub fn policy(&self) -> Result<InputPolicy> {
        self.policy_for(self.connector()?)
    }
}

/// A table, ready to be read.
pub struct Connection {
    /// The table's columns.
    pub fields: Fields,
    /// The source of the table's rows.
    pub source: Arc<dyn Source>,
    /// What becomes of rows that cannot be used.
    pub policy: InputPolicy,
    /// True if each row replaces the previous row with the same key. A last column then says whether it only removes
    /// that row.
    pub is_changelog: bool,
}

/// Checks a table's options, and infers its columns if it declares none. A table that declares them
/// is not touched until it is read, since it may be a sink.
pub fn connect(declaration: Declaration) -> Result<Connection> {
    let options = &declaration.options;
    let connector = declaration.options.connector()?;
    let policy = options.policy()?;
    let is_changelog = connector.is_changelog(options);
    let (fields, source) = connector.source(declaration, None)?;
    Ok(Connection { fields, source, policy, is_changelog })
}

/// Starts to write to a table. If the job resumes, this first completes the commit that its checkpoint has.
pub fn open_sink(writing: Writing) -> Result<Box<dyn Sink>> {
    writing.options.connector()?.sink(writing)
}

/// Opens the source that another process has described. That process names the partitions to read, and has checked that
/// they may be read.
pub fn connect_again(description: &[u8]) -> Result<Arc<dyn Source>> {
    let Description { declared, inferred, options, zone } = wire::unpack(description)?;
    let interrupt = Arc::default();
    let allows = Arc::new(|_: &std::path::Path| true);
    let connector = options.connector()?;
    let notify = Arc::new(drop);
    Ok(connector.source(Declaration { fields: declared, options, zone, interrupt, notify, allows }, inferred)?.1)
}
