//! Where rows come from and where they go: files, S3, Kafka, standard input and the generator.

mod bytes;
mod columnar;
mod described;
mod files;
mod follow;
mod format;
mod generator;
mod infer;
mod kafka;
mod listing;
mod message;
mod net;
mod options;
mod s3;
mod scout;
mod sink;
mod state;
mod text;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arrow::datatypes::Fields;
use chrono_tz::Tz;
use tailrace_plan::source::{Policy, Source};
use tailrace_plan::{Error, Result};

pub use self::described::connect_again;
pub use self::options::{Metadata, Options, Roles};
pub use self::sink::{Format, Moment, Prepared, Printer, Resumable, Saved, Sink, WriteMode, Writing};
pub use self::state::locate_state;

/// What a connector is told of a table.
#[derive(Clone)]
pub struct Declaration {
    /// The columns that it stores, unless they are to be inferred.
    pub fields: Option<Fields>,
    /// Its `WITH` clause.
    pub options: Options,
    /// The zone of TIMESTAMPTZ columns.
    pub zone: Tz,
    /// Ends a wait for the first rows of a live input.
    pub interrupt: Arc<AtomicBool>,
    /// Whether a file that its path leads to may be read.
    pub allows: Arc<dyn Fn(&std::path::Path) -> bool + Send + Sync>,
}

/// A table, ready to be read.
pub struct Connection {
    /// Its columns.
    pub fields: Fields,
    /// Its rows.
    pub source: Arc<dyn Source>,
    /// What becomes of rows that cannot be used.
    pub policy: Policy,
    /// Whether each row replaces the one before with its key. A last column then says whether it only removes that.
    pub is_changelog: bool,
}

/// Checks a table's options, and infers its columns if it declares none. A table that declares them
/// is not touched until it is read, since it may be a sink.
pub fn connect(declaration: Declaration) -> Result<Connection> {
    let (policy, is_changelog) = (declaration.options.policy()?, kafka::is_changelog(&declaration.options));
    let (fields, source) = source(declaration, None)?;
    Ok(Connection { fields, source, policy, is_changelog })
}

/// With the columns that have been `inferred`, if any have.
fn source(declaration: Declaration, inferred: Option<Fields>) -> Result<(Fields, Arc<dyn Source>)> {
    match declaration.options.get("connector").unwrap_or("filesystem") {
        "filesystem" => files::connect(declaration, inferred),
        "generator" => generator::connect(declaration),
        "kafka" | "upsert-kafka" => kafka::connect(declaration),
        other => Err(Error::unsupported(format!("the connector '{other}'"))
            .suggest(other, ["filesystem", "generator", "kafka", "upsert-kafka"])
            .near(other)),
    }
}

/// Starts to write to a table. If a job carries on, this first completes what it had committed to.
pub fn open_sink(writing: Writing) -> Result<Box<dyn Sink>> {
    if writing.options.is_kafka() { kafka::open_sink(writing) } else { sink::open_files(writing) }
}

/// Whether two names are the same but for letter case and padding.
fn same_name(a: &str, b: &str) -> bool {
    a.trim().chars().flat_map(char::to_lowercase).eq(b.trim().chars().flat_map(char::to_lowercase))
}

/// The position of a name: of the same spelling if that is there, or else of the same but for case.
fn find_name<'a>(names: impl Iterator<Item = &'a str> + Clone, wanted: &str) -> Option<usize> {
    names.clone().position(|name| name == wanted).or_else(|| names.clone().position(|name| same_name(name, wanted)))
}
