//! The trait that each connector implements.

use arrow::datatypes::Fields;
use tailrace_common::{Error, Result};
pub use tailrace_plan::source::Readable;

use super::{Declaration, Options, Sink, Writing};

/// A kind of table whose rows are outside the engine.
pub trait Connector: Sync {
    /// Returns the names of the connector's options. A name that ends in a dot stands for all that start with it.
    fn options(&self) -> Vec<&'static str>;

    /// Returns the names of Flink's options that only tune the connector, and could change neither a row nor a target.
    /// Each of them gets a warning. Any other unknown name is an error.
    fn tuning_options(&self) -> &'static [&'static str] {
        &[]
    }

    /// Returns the options that are accepted with just one value, which says what Tailrace does anyway.
    fn fixed_options(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    /// Returns the prefixes that the options of CSV and JSON may have. A connector that uses neither format has none.
    fn format_prefixes(&self) -> &'static [&'static str] {
        &[]
    }

    /// Refuses known options whose values would not be honoured. Returns a warning for each that only tunes Flink.
    fn check(&self, _: &Options) -> Result<Vec<String>> {
        Ok(vec![])
    }

    /// Checks a table's options, and returns its source. The table's data is touched only if its columns are neither
    /// declared nor `inferred` already.
    fn source(&self, declaration: Declaration, inferred: Option<Fields>) -> Result<Readable>;

    /// Returns true if each row that is read replaces the previous row with the same key.
    fn is_changelog(&self, _: &Options) -> bool {
        false
    }

    /// Returns true if a table may have `METADATA` columns.
    fn has_metadata(&self) -> bool {
        false
    }

    /// Returns the hosts that a server client's table uses, each with its port. Fails on options that a client may not
    /// give.
    fn hosts(&self, _: &Options) -> Result<Vec<String>> {
        Ok(vec![])
    }

    /// Returns what a table writes to, or `None` if it cannot be written to.
    fn target<'a>(&self, _: &'a Options) -> Option<Destination<'a>> {
        None
    }

    /// Starts to write to a table. If the job resumes, this first completes the commit that its checkpoint has.
    fn sink(&self, _: Writing) -> Result<Box<dyn Sink>> {
        Err(Error::query("the table cannot be written to"))
    }
}

/// What a sink writes.
pub struct Destination<'a> {
    /// The name of the target, such as a path or a topic. Stored jobs know their sinks by this name.
    pub name: &'a str,
    /// What messages call the target, such as "a file".
    pub noun: &'static str,
    /// `Ok` if the target takes a result that updates. Otherwise this may hold a hint for the user.
    pub updates: Result<(), Option<&'static str>>,
}

impl<'a> Destination<'a> {
    pub(crate) fn appended(name: &'a str, noun: &'static str) -> Option<Destination<'a>> {
        Some(Destination { name, noun, updates: Err(None) })
    }
}
