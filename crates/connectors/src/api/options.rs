//! A table's `WITH` clause.

use std::collections::BTreeMap;
use std::time::Duration;

use arrow::datatypes::Fields;
use serde::{Deserialize, Serialize};
use tailrace_common::{Error, Result};
use tailrace_plan::settings::{self, bad_value};
use tailrace_plan::source::InputPolicy;

use super::Connector;

/// The options of every connector.
const COMMON: &[&str] = &["connector", "on_error", "rejects", "max_time_jump", "idle_timeout"];

/// The options of CSV and JSON, under our names and Flink's.
const FORMAT_OPTIONS: &[&str] = &[
    "delimiter",
    "quote",
    "escape",
    "comment",
    "null",
    "skip_empty_rows",
    "csv.field-delimiter",
    "csv.quote-character",
    "csv.disable-quote-character",
    "csv.escape-character",
    "csv.allow-comments",
    "csv.null-literal",
    "json.timestamp-format.standard",
];

/// Flink's options of formats that are accepted with just one value, which says what Tailrace does anyway.
const FIXED_FORMAT_OPTIONS: &[(&str, &str)] = &[
    ("csv.trim-spaces", "true"),
    ("csv.allow-trailing-comma", "true"),
    ("csv.fail-on-missing-columns", "true"),
    ("csv.ignore-trailing-unmappable", "false"),
    ("csv.write-bigdecimal-in-scientific-notation", "false"),
    ("json.fail-on-missing-field", "false"),
    ("json.encode.decimal-as-plain-number", "true"),
    ("json.encode.ignore-null-fields", "false"),
];

/// Flink's options that only tune a table of any connector, or bear on nothing that Tailrace has.
const TUNING: &[&str] = &[
    "scan.parallelism",
    "sink.parallelism",
    "scan.watermark.emit.strategy",
    "scan.watermark.alignment.group",
    "scan.watermark.alignment.max-drift",
    "scan.watermark.alignment.update-interval",
    "json.decode.json-parser.enabled",
    "json.map-null-key.mode",
    "json.map-null-key.literal",
];

/// The end of the name of Flink's option, which starts with the name of any format.
const IGNORE_PARSE_ERRORS: &str = ".ignore-parse-errors";

/// A table's options, by their lower-case names. They may hold secrets.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Options {
    values: BTreeMap<String, String>,
    /// What the table's definition says of its columns.
    pub roles: Roles,
    /// True if a client of the server gave the options. Nothing is then taken from the server's environment.
    pub is_clients: bool,
    /// True if a state folder has kept the options from revision 0 of SQL's rules. Columns are then inferred as they
    /// were in that revision, since the stored state has those types.
    pub is_legacy: bool,
}

/// The columns that a table's definition gives a special role, by name.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Roles {
    /// The columns of `PRIMARY KEY`.
    pub key: Vec<String>,
    /// The columns of `PARTITIONED BY`.
    pub partitions: Vec<String>,
    /// The `METADATA` columns.
    pub metadata: Vec<Metadata>,
    /// The times that are declared with at most three digits after the second. Each is a path through ROW fields.
    pub millisecond_times: Vec<Vec<String>>,
}

impl Roles {
    /// Returns the positions in `fields` of the columns of `PARTITIONED BY`.
    pub(crate) fn partition_columns(&self, fields: &Fields) -> Result<Vec<usize>> {
        let position = |name: &String| {
            let unknown = || Error::query(format!("PARTITIONED BY names no stored column \"{name}\"")).near(name);
            crate::api::find_field(fields, name).ok_or_else(unknown)
        };
        self.partitions.iter().map(position).collect()
    }
}

/// A column that holds a fact about a row, such as its offset, and is not part of the row's data.
#[derive(Clone, Serialize, Deserialize)]
pub struct Metadata {
    /// The name of the column.
    pub column: String,
    /// The name of the fact that the column holds.
    pub key: String,
    /// True if the column is left out of writes.
    pub is_virtual: bool,
}

/// Returns true if a path is on S3.
pub fn is_s3_url(path: &str) -> bool {
    path.starts_with("s3://") || path.starts_with("s3a://")
}

fn unknown(name: &str, known: &[&str]) -> Error {
    let error = Error::query(format!("unknown option \"{name}\"")).suggest(name, known).near(name);
    match name.contains('.') {
        true => error.hint("an option of Flink's that Tailrace cannot honour is refused; remove it to do without"),
        false => error,
    }
}

impl Options {
    /// Takes the pairs of a `WITH` clause, whose names [`Options::check`] then checks.
    pub fn new(pairs: impl IntoIterator<Item = (String, String)>) -> Result<Options> {
        let mut values = BTreeMap::new();
        for (written, value) in pairs {
            let name = match written.to_lowercase().as_str() {
                "scan.watermark.idle-timeout" => "idle_timeout".into(),
                "raw.charset" => "encoding".into(),
                name => name.to_owned(),
            };
            if values.insert(name, value).is_some() {
                return Err(Error::query(format!("the option '{written}' is given twice")).near(written));
            }
        }
        Ok(Options { values, ..Options::default() })
    }

    /// Refuses each option that the connector would not honour. Returns a warning for each that only tunes Flink.
    pub(crate) fn check_for(&self, connector: &dyn Connector) -> Result<Vec<String>> {
        let (starts, mut known): (Vec<_>, Vec<_>) =
            connector.options().into_iter().partition(|name| name.ends_with('.'));
        known.extend(COMMON);
        let prefixes = connector.format_prefixes();
        let mut warnings = connector.check(self)?;
        for (name, value) in &self.values {
            let bare = prefixes.iter().filter_map(|prefix| name.strip_prefix(prefix)).min_by_key(|bare| bare.len());
            let is_formats =
                bare.is_some_and(|bare| FORMAT_OPTIONS.contains(&bare) || bare.ends_with(IGNORE_PARSE_ERRORS));
            if is_formats || known.contains(&name.as_str()) || starts.iter().any(|start| name.starts_with(start)) {
                continue;
            }
            let fixed = connector.fixed_options().iter().find(|(fixed, _)| fixed == name);
            if let Some((_, only)) = fixed.or(FIXED_FORMAT_OPTIONS.iter().find(|(fixed, _)| Some(*fixed) == bare)) {
                if !only.eq_ignore_ascii_case(value) {
                    let error = Error::unsupported(format!("the option '{name}' = '{value}'"));
                    return Err(error.hint(format!("Tailrace always does what '{only}' says")).near(name));
                }
            } else if TUNING.contains(&bare.unwrap_or(name)) || connector.tuning_options().contains(&name.as_str()) {
                warnings.push(format!("the option '{name}' has no effect in Tailrace"));
            } else {
                known.extend(FORMAT_OPTIONS.iter().filter(|_| !prefixes.is_empty()));
                return Err(unknown(name, &known));
            }
        }
        Ok(warnings)
    }

    /// Refuses each option that a pushed stream cannot have, since it has no connector and no format.
    pub(crate) fn refuse_connector_options(&self) -> Result<()> {
        match self.names().find(|name| !COMMON[1..].contains(name) && !TUNING.contains(name)) {
            Some(name) => {
                Err(Error::query(format!("a stream has no option \"{name}\"")).suggest(name, &COMMON[1..]).near(name))
            }
            None => Ok(()),
        }
    }

    /// Returns the error for the first option among `names`, none of which applies to what is read.
    pub(crate) fn misplaced(&self, names: &[&str], format: &str) -> Option<Error> {
        let name = names.iter().find(|name| self.get(name).is_some() && !self.is_legacy)?;
        Some(
            Error::query(format!("the option '{name}' does not apply to {format}"))
                .hint("remove it, or set the option format"),
        )
    }

    /// Returns the name under which one option with several `names` is given, or else the first of them.
    /// A name with the `prefix` before it counts ahead of one without.
    pub(crate) fn given_as(&self, prefix: &str, names: &[&str]) -> Result<String> {
        for prefix in [prefix, ""] {
            let mut given = names.iter().map(|name| format!("{prefix}{name}")).filter(|name| self.get(name).is_some());
            match (given.next(), given.next()) {
                (Some(first), Some(second)) => {
                    return Err(
                        Error::query(format!("the option '{first}' is given twice, once as '{second}'")).near(second)
                    );
                }
                (Some(name), None) => return Ok(name),
                _ => {}
            }
        }
        Ok(names[0].into())
    }

    /// Returns what Flink's `ignore-parse-errors` says, for whichever format it is given.
    fn parse_errors_flag(&self) -> Result<Option<bool>> {
        let mut names = self.names().filter(|name| name.ends_with(IGNORE_PARSE_ERRORS));
        names.try_fold(None, |ignores, name| Ok(ignores.max(self.flag(name)?)))
    }

    /// Returns true if a value that cannot be read is NULL.
    pub(crate) fn ignores_parse_errors(&self) -> Result<bool> {
        Ok(self.parse_errors_flag()? == Some(true))
    }

    /// Returns true if JSON is written with the times of ISO 8601. Both spellings are always read.
    pub(crate) fn writes_iso_times(&self, prefix: &str) -> Result<bool> {
        let name = self.given_as(prefix, &["json.timestamp-format.standard"])?;
        Ok(self.choice(&name, &["SQL", "ISO-8601"])? == Some("ISO-8601"))
    }

    /// Returns options that have only a path.
    pub fn path(path: &str) -> Options {
        Options { values: [("path".into(), path.into())].into(), ..Options::default() }
    }

    /// Returns an option's value.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    pub(crate) fn without(mut self, names: &[&str]) -> Options {
        self.values.retain(|name, _| !names.contains(&name.as_str()));
        self
    }

    /// Returns the value of an option that the table cannot do without.
    pub(crate) fn required(&self, name: &str) -> Result<&str> {
        self.get(name).ok_or_else(|| Error::query(format!("the table needs the option '{name}'")).near("connector"))
    }

    /// Returns true if the table's path is on S3.
    pub fn is_remote(&self) -> bool {
        self.get("path").is_some_and(is_s3_url)
    }

    pub(crate) fn duration(&self, name: &str) -> Result<Option<Duration>> {
        self.get(name).map(|value| settings::duration(name, value).map(settings::std_duration)).transpose()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// Returns an option's value as `parse` reads it. If that fails, `cure` tells the user what the option takes.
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

    /// Returns what becomes of the rows of a connector's table that cannot be used.
    pub(crate) fn policy_for(&self, connector: &dyn Connector) -> Result<InputPolicy> {
        let real = |name| self.get(name).and_then(|path| std::fs::canonicalize(path).ok());
        if real("rejects").zip(real("path")).is_some_and(|(rejects, path)| rejects.starts_with(path)) {
            return Err(Error::query("the rejects file would be among the table's own files").near("rejects"));
        }
        if let Some(column) = self.roles.metadata.first().filter(|_| !connector.has_metadata()) {
            return Err(Error::unsupported("a METADATA column outside Kafka").near(&column.column));
        }
        Ok(InputPolicy {
            max_drift_nanos: self.duration("scan.watermark.alignment.max-drift")?.map(|drift| drift.as_nanos() as i128),
            skip_errors: self.get("on_error").map(settings::skips_errors).transpose()?.or(self.parse_errors_flag()?),
            rejects: self.get("rejects").map(Into::into),
            idle_timeout_nanos: self
                .get("idle_timeout")
                .map_or(Ok(None), |value| settings::timeout("idle_timeout", value))?,
            max_time_jump_nanos: self
                .get("max_time_jump")
                .map(|value| settings::duration("max_time_jump", value))
                .transpose()?,
            ..InputPolicy::default()
        })
    }
}
