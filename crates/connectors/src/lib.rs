//! Where rows come from and where they go: files, S3, Kafka, sockets, PostgreSQL and more. See `connector.rs`.

mod bytes;
mod columnar;
mod connector;
mod described;
mod fed;
mod files;
mod follow;
mod format;
mod generator;
mod halt;
mod infer;
mod kafka;
mod listing;
mod message;
mod net;
mod network;
mod options;
mod postgres;
mod s3;
mod schema;
mod scout;
mod sink;
mod state;
mod stdin;
mod text;
mod webhook;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arrow::datatypes::Fields;
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result};
use tailrace_plan::source::{InputPolicy, Notify, Source};

pub use self::connector::Destination;
pub use self::described::connect_again;
pub use self::kafka::await_kafka_clients;
pub use self::options::{Metadata, Options, Roles};
pub use self::sink::{Format, Moment, Prepared, Printer, Resumable, Saved, Sink, WriteMode, Writing};
pub use self::state::locate_state;
pub use self::stdin::IS_SIGNALLED;

/// What a connector is told of a table.
#[derive(Clone)]
pub struct Declaration {
    /// The columns that it stores, unless they are to be inferred.
    pub fields: Option<Fields>,
    /// Its `WITH` clause.
    pub options: Options,
    /// The zone of TIMESTAMPTZ columns.
    pub zone: Zone,
    /// Ends a wait for the first rows of a live input.
    pub interrupt: Arc<AtomicBool>,
    /// Tells the user what that wait is for.
    pub notify: Notify,
    /// Whether a file that its path leads to may be read.
    pub allows: listing::Allows,
}

impl Declaration {
    /// The columns of a table that cannot infer them.
    pub(crate) fn declared(&self) -> Result<Fields> {
        let name = self.options.get("connector").unwrap_or_default();
        let lack = || Error::query(format!("a table of the connector '{name}' needs its columns declared")).near(name);
        self.fields.clone().ok_or_else(lack)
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

/// Whether two names are the same but for letter case and padding.
fn same_name(a: &str, b: &str) -> bool {
    a.trim().chars().flat_map(char::to_lowercase).eq(b.trim().chars().flat_map(char::to_lowercase))
}

/// The position of a name: of the same spelling if that is there, or else of the same but for case.
fn find_name<'a>(names: impl Iterator<Item = &'a str> + Clone, wanted: &str) -> Option<usize> {
    names.clone().position(|name| name == wanted).or_else(|| names.clone().position(|name| same_name(name, wanted)))
}

/// The same for a column among some.
fn find_field(fields: &Fields, wanted: &str) -> Option<usize> {
    find_name(fields.iter().map(|field| field.name().as_str()), wanted)
}
