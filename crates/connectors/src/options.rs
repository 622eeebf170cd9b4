//! A table's `WITH` clause.

use std::collections::BTreeMap;
use std::time::Duration;

use arrow::datatypes::Fields;
use serde::{Deserialize, Serialize};
use tailrace_plan::settings::{self, bad_value};
use tailrace_plan::source::Policy;
use tailrace_plan::{Error, Result};

/// The options of every connector.
const COMMON: &[&str] = &["connector", "on_error", "rejects", "max_time_jump", "idle_timeout"];
const FILESYSTEM: &[&str] = &[
    "path",
    "format",
    "follow",
    "scan.startup.mode",
    "encoding",
    "delimiter",
    "header",
    "skip_lines",
    "decimal_separator",
    "timestamp_format",
    "timestamp_unit",
    "source.monitor-interval",
    "sink.rolling-policy.file-size",
    "sink.rolling-policy.rollover-interval",
    "s3.access-key",
    "s3.secret-key",
    "s3.region",
    "s3.endpoint",
];
const GENERATOR: &[&str] = &["number-of-rows", "rows-per-second", "seed"];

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
}

impl Roles {
    /// Where those of `PARTITIONED BY` stand among some.
    pub(crate) fn partition_columns(&self, fields: &Fields) -> Result<Vec<usize>> {
        let position = |name: &String| {
            let unknown = || Error::query(format!("PARTITIONED BY names no stored column \"{name}\"")).near(name);
            crate::find_name(fields.iter().map(|field| field.name().as_str()), name).ok_or_else(unknown)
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
        let (own, has_own): (_, fn(&str) -> bool) = match options.get("connector") {
            None | Some("filesystem") => (FILESYSTEM, |_| false),
            Some("generator") => (GENERATOR, |name| name.starts_with("fields.")),
            _ if options.is_kafka() => (crate::kafka::OPTIONS, crate::kafka::has_option),
            Some(_) => return Ok((options, vec![])),
        };
        let known = || COMMON.iter().chain(own);
        let mut warnings = if options.is_kafka() { crate::kafka::unknown_properties(&options) } else { vec![] };
        for name in options.names().filter(|name| !(known().any(|known| known == name) || has_own(name))) {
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

    pub(crate) fn is_kafka(&self) -> bool {
        matches!(self.get("connector"), Some("kafka" | "upsert-kafka"))
    }

    /// Where it is written, if it can be: a path or a topic.
    pub fn target(&self) -> Option<&str> {
        self.get(if self.is_kafka() { "topic" } else { "path" })
    }

    /// Whether it can be written with a result that updates.
    pub fn takes_updates(&self) -> bool {
        self.get("connector") == Some("upsert-kafka")
    }

    /// Whether its path is on S3.
    pub fn is_remote(&self) -> bool {
        self.get("path").is_some_and(crate::s3::is_url)
    }

    /// The hosts that it connects to, each perhaps with a port. It fails on what a client may not ask for.
    pub fn hosts_of_client(&self) -> Result<Vec<String>> {
        match self.get("s3.endpoint") {
            _ if self.is_kafka() => crate::kafka::hosts_of_client(self),
            _ if !self.is_remote() => Ok(vec![]),
            Some(endpoint) => Ok(vec![crate::net::host_of("s3.endpoint", endpoint)?]),
            None => Err(Error::query("a client's table on S3 needs the option s3.endpoint").coded("42501")),
        }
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
        if let Some(column) = self.roles.metadata.first().filter(|_| !self.is_kafka()) {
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
