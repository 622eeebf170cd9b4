//! What a connector is, and the list of them all.

use arrow::datatypes::Fields;
use tailrace_common::{Error, Result};
pub use tailrace_plan::source::Readable;

use super::{Declaration, Options, Sink, Writing};

/// A kind of table whose rows are outside the engine.
pub trait Connector: Sync {
    /// The names of its own options. One that ends in a dot stands for all that start with it.
    fn options(&self) -> Vec<&'static str>;

    /// The names of Flink's options that only tune it, and could change neither a row nor a target. Each is a warning.
    /// Any other name that it does not know is an error.
    fn tuning_options(&self) -> &'static [&'static str] {
        &[]
    }

    /// Options that are taken with just one value, which says what Tailrace does anyway.
    fn fixed_options(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    /// If it reads or writes CSV or JSON, what may stand before the names of those formats' options.
    fn format_prefixes(&self) -> &'static [&'static str] {
        &[]
    }

    /// Refuses the options that it knows and would not honour as they are given. Returns warnings of those that only tune.
    fn check(&self, _: &Options) -> Result<Vec<String>> {
        Ok(vec![])
    }

    /// Checks a table's options. It is touched only if it neither declares its columns nor has had them `inferred`.
    fn source(&self, declaration: Declaration, inferred: Option<Fields>) -> Result<Readable>;

    /// Whether each row that is read replaces the one before with its key.
    fn is_changelog(&self, _: &Options) -> bool {
        false
    }

    /// Whether columns may be `METADATA`.
    fn has_metadata(&self) -> bool {
        false
    }

    /// The hosts that a client's table uses, each with its port. It fails on what a client may not ask for.
    fn hosts(&self, _: &Options) -> Result<Vec<String>> {
        Ok(vec![])
    }

    /// What is written, if anything can be.
    fn target<'a>(&self, _: &'a Options) -> Option<Destination<'a>> {
        None
    }

    /// Starts to write to its target. If a job carries on, this first completes what it had committed to.
    fn sink(&self, _: Writing) -> Result<Box<dyn Sink>> {
        Err(Error::query("the table cannot be written to"))
    }
}

/// What a sink writes.
pub struct Destination<'a> {
    /// Such as a path or a topic. Stored jobs know their sinks by it.
    pub name: &'a str,
    /// What it is in a message, as in "a file".
    pub noun: &'static str,
    /// Whether it takes a result that updates, or else what the user might do about that.
    pub updates: Result<(), Option<&'static str>>,
}

impl<'a> Destination<'a> {
    pub(crate) fn appended(name: &'a str, noun: &'static str) -> Option<Destination<'a>> {
        Some(Destination { name, noun, updates: Err(None) })
    }
}
