//! A table's `WITH` clause.

use std::collections::BTreeMap;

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
];
const GENERATOR: &[&str] = &["number-of-rows", "rows-per-second", "seed"];

/// Options by their lower-case names.
#[derive(Clone, Debug, Default)]
pub struct Options(BTreeMap<String, String>);

impl Options {
    /// Checks the names. Also returns a warning for each of Flink's that has no meaning here.
    pub fn new(pairs: impl IntoIterator<Item = (String, String)>) -> Result<(Options, Vec<String>)> {
        let mut options = BTreeMap::new();
        for (written, value) in pairs {
            let (name, value) = match written.to_lowercase().as_str() {
                "csv.field-delimiter" => ("delimiter".into(), value),
                "scan.watermark.idle-timeout" => ("idle_timeout".into(), value),
                "raw.charset" => ("encoding".into(), value),
                "csv.ignore-parse-errors" | "json.ignore-parse-errors" => {
                    ("on_error".into(), if settings::flag(&written, &value)? { "skip" } else { "fail" }.into())
                }
                name => (name.to_owned(), value),
            };
            if options.insert(name, value).is_some() {
                return Err(Error::query(format!("the option '{written}' is given twice")).near(written));
            }
        }
        let (own, is_generator) = match options.get("connector").map(String::as_str) {
            None | Some("filesystem") => (FILESYSTEM, false),
            Some("generator") => (GENERATOR, true),
            Some(_) => return Ok((Options(options), vec![])),
        };
        let known = || COMMON.iter().chain(own);
        let mut warnings = vec![];
        for name in
            options.keys().filter(|name| !(known().any(|k| k == name) || is_generator && name.starts_with("fields.")))
        {
            if !name.contains('.') {
                return Err(Error::query(format!("unknown option \"{name}\"")).suggest(name, known()).near(name));
            }
            warnings.push(format!("the option '{name}' has no effect in Tailrace"));
        }
        Ok((Options(options), warnings))
    }

    /// Only a path.
    pub fn path(path: &str) -> Options {
        Options([("path".into(), path.into())].into())
    }

    /// An option's value.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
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

    pub(crate) fn delimiter(&self) -> Result<Option<u8>> {
        self.parsed("delimiter", "give one ASCII character, or '\\t'", |value| match value.as_bytes() {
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
        Ok(Policy {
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
