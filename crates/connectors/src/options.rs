//! A table's `WITH` clause.

use std::collections::BTreeMap;
use std::time::Duration;

use arrow::datatypes::Fields;
use serde::{Deserialize, Serialize};
use tailrace_plan::settings::{self, bad_value};
use tailrace_plan::source::Policy;
use tailrace_plan::{Error, Result};

use crate::connector::{self, Connector, Destination};

/// The options of every connector.
const COMMON: &[&str] = &["connector", "on_error", "rejects", "max_time_jump", "idle_timeout"];

/// Options by their lower-case names. They may hold secrets.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Options {
    values: BTreeMap<String, String>,
    /// What the table's definition says of its columns.
    pub roles: Roles,
    /// Whether a client of the server gave them. The environment is then not read for it.
    pub is_clients: bool,
}

/// Some of a table's columns, by name.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Roles {
    /// `PRIMARY KEY`.
    pub key: Vec<String>,
    /// `PARTITIONED BY`.
    pub partitions: Vec<String>,
    /// Those that are `METADATA`.
    pub metadata: Vec<Metadata>,
    /// The times that are declared with at most three digits after the second. Each is a path through ROW fields.
    pub millisecond_times: Vec<Vec<String>>,
}

impl Roles {
    /// Where those of `PARTITIONED BY` stand among some.
    pub(crate) fn partition_columns(&self, fields: &Fields) -> Result<Vec<usize>> {
        let position = |name: &String| {
            let unknown = || Error::query(format!("PARTITIONED BY names no stored column \"{name}\"")).near(name);
            crate::find_field(fields, name).ok_or_else(unknown)
        };
        self.partitions.iter().map(position).collect()
    }
}

/// A column that is something said of a row, and no part of it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Metadata {
    /// Its name.
    pub column: String,
    /// What it holds.
    pub key: String,
    /// Whether it is left out of writes.
    pub is_virtual: bool,
}

impl Options {
    /// Checks the names. Also returns a warning for each of Flink's that has no meaning here.
    pub fn new(pairs: impl IntoIterator<Item = (String, String)>) -> Result<(Options, Vec<String>)> {
        let mut options = BTreeMap::new();
        for (written, value) in pairs {
            let (name, value) = match written.to_lowercase().as_str() {
                "csv.field-delimiter" => ("delimiter".into(), value),
                "scan.watermark.idle-timeout" => ("idle_timeout".into(), value),
                "raw.charset" => ("encoding".into(), value),
                name if name.ends_with(".ignore-parse-errors") => {
                    ("on_error".into(), if settings::flag(&written, &value)? { "skip" } else { "fail" }.into())
                }
                name => (name.to_owned(), value),
            };
            if options.insert(name, value).is_some() {
                return Err(Error::query(format!("the option '{written}' is given twice")).near(written));
            }
        }
        let options = Options { values: options, ..Options::default() };
        let connector = options.connector()?;
        let (starts, own): (Vec<_>, Vec<_>) = connector.options().into_iter().partition(|own| own.ends_with('.'));
        let (known, mut warnings) = (|| COMMON.iter().chain(&own), connector.warnings(&options));
        let is_known =
            |name: &&str| known().any(|own| own == name) || starts.iter().any(|start| name.starts_with(start));
        for name in options.names().filter(|name| !is_known(name)) {
            if !name.contains('.') {
                return Err(Error::query(format!("unknown option \"{name}\"")).suggest(name, known()).near(name));
            }
            warnings.push(format!("the option '{name}' has no effect in Tailrace"));
        }
        Ok((options, warnings))
    }

    /// Only a path.
    pub fn path(path: &str) -> Options {
        Options { values: [("path".into(), path.into())].into(), ..Options::default() }
    }

    /// An option's value.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    pub(crate) fn without(mut self, names: &[&str]) -> Options {
        self.values.retain(|name, _| !names.contains(&name.as_str()));
        self
    }

    pub(crate) fn connector(&self) -> Result<&'static dyn Connector> {
        connector::named(self.get("connector"))
    }

    /// The value of an option that the table cannot do without.
    pub(crate) fn required(&self, name: &str) -> Result<&str> {
        self.get(name).ok_or_else(|| Error::query(format!("the table needs the option '{name}'")).near("connector"))
    }

    /// Where it is written, if it can be.
    pub fn target(&self) -> Option<Destination<'_>> {
        self.connector().ok()?.target(self)
    }

    /// Whether its path is on S3.
    pub fn is_remote(&self) -> bool {
        self.get("path").is_some_and(crate::s3::is_url)
    }

    /// The hosts that it connects to, each perhaps with a port. It fails on what a client may not ask for.
    pub fn hosts_of_client(&self) -> Result<Vec<String>> {
        self.connector()?.hosts(self)
    }

    pub(crate) fn duration(&self, name: &str) -> Result<Option<Duration>> {
        self.get(name).map(|value| settings::duration(name, value).map(settings::std_duration)).transpose()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// An option's value as `parse` reads it; `cure` says what it takes.
    pub(crate) fn parsed<T>(&self, name: &str, cure: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        self.get(name).map(|value| parse(value).ok_or_else(|| bad_value(name, value).hint(cure))).transpose()
    }

    pub(crate) fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.get(name).map(|value| settings::flag(name, value)).transpose()
    }

    pub(crate) fn choice(&self, name: &str, choices: &[&'static str]) -> Result<Option<&'static str>> {
        self.get(name).map(|value| settings::choice(name, value, choices)).transpose()
    }

    pub(crate) fn count(&self, name: &str) -> Result<Option<u64>> {
        self.parsed(name, "give a whole number", |value| value.parse().ok())
    }

    pub(crate) fn delimiter(&self, name: &str) -> Result<Option<u8>> {
        self.parsed(name, "give one ASCII character, or '\\t'", |value| match value.as_bytes() {
            b"\\t" | b"tab" => Some(b'\t'),
            [byte] if !b"\"\r\n".contains(byte) => Some(*byte),
            _ => None,
        })
    }

    /// The policy of a stream that is pushed to, which has no other options.
    pub fn of_stream(&self) -> Result<Policy> {
        match self.names().find(|name| !COMMON[1..].contains(name) && !name.contains('.')) {
            Some(name) => {
                Err(Error::query(format!("a stream has no option \"{name}\"")).suggest(name, &COMMON[1..]).near(name))
            }
            None => self.policy(),
        }
    }

    pub(crate) fn policy(&self) -> Result<Policy> {
        let real = |name| self.get(name).and_then(|path| std::fs::canonicalize(path).ok());
        if real("rejects").zip(real("path")).is_some_and(|(rejects, path)| rejects.starts_with(path)) {
            return Err(Error::query("the rejects file would be among the table's own files").near("rejects"));
        }
        if let Some(column) =
            self.roles.metadata.first().filter(|_| !self.connector().is_ok_and(|own| own.has_metadata()))
        {
            return Err(Error::unsupported("a METADATA column outside Kafka").near(&column.column));
        }
        Ok(Policy {
            max_drift_nanos: self.duration("scan.watermark.alignment.max-drift")?.map(|own| own.as_nanos() as i128),
            skip_errors: self.get("on_error").map(settings::skips_errors).transpose()?,
            rejects: self.get("rejects").map(Into::into),
            idle_timeout_nanos: self
                .get("idle_timeout")
                .map_or(Ok(None), |value| settings::timeout("idle_timeout", value))?,
            max_time_jump_nanos: self
                .get("max_time_jump")
                .map(|value| settings::duration("max_time_jump", value))
                .transpose()?,
        })
    }
}
