//! What `SET` and `--set` change.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tailrace_common::text::{interval, parse_bool, size};
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result};
use tailrace_expr::functions::{ClockUse, Context};
use tailrace_expr::user::Functions;

/// The settings of a session.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Settings {
    /// The watermark delay of inputs that declare none.
    pub watermark_delay_nanos: Option<i128>,
    /// Whether a bad row is counted and set aside. Otherwise it fails the query.
    pub skip_errors: bool,
    /// The time zone in which TIMESTAMPTZ values are read, printed and put in windows.
    #[serde(with = "tailrace_common::wire")]
    pub zone: Zone,
    /// How long a silent key of an unbounded aggregate, join or deduplication is kept.
    pub state_ttl_nanos: Option<i128>,
    /// `idle_timeout`, for tables that give none.
    pub idle_timeout_nanos: Option<i128>,
    /// The most rounds of a recursion.
    pub recursion_limit: u32,
    /// Whether queries share their panes and indexes.
    pub share_state: bool,
    /// The most rows in a morsel.
    pub batch_rows: Option<usize>,
    /// The instruction set to use, if not the best.
    pub simd: Option<String>,
    /// The most bytes of state, if not a share of what the process may use.
    pub memory_limit_bytes: Option<u64>,
    /// Whether running queries are profiled and compiled again.
    pub adaptive: bool,
    /// How rows are grouped, if that is not left to the profile.
    pub grouping: Option<Strategy>,
    /// The time from one checkpoint to the next.
    pub checkpoint_interval: Duration,
    /// The longest wait for a lock.
    pub lock_timeout: Option<Duration>,
    /// The functions that users have registered, which `SET` does not change.
    #[serde(skip)]
    pub functions: Functions,
    /// When the statement began, which is the value of `now()` wherever that stands still.
    pub now_micros: Option<i64>,
    /// Records whether planning the statement has used that time.
    #[serde(skip)]
    pub clock_use: ClockUse,
    /// The revision of SQL's rules under which the statement was first run. See [`Settings::is_legacy`].
    pub revision: u32,
}

/// The prefixes of Flink's settings that change a job's rows or where it starts. Flink's other settings only tune a
/// job.
const RESULT_SETTINGS: [&str; 9] = [
    "table.exec.emit.",
    "table.exec.sink.not-null-enforcer",
    "table.exec.sink.type-length-enforcer",
    "table.exec.sink.nested-constraint-enforcer",
    "table.exec.legacy-cast-behaviour",
    "table.exec.sort.default-limit",
    "table.exec.source.cdc-events-duplicate",
    "execution.savepoint.path",
    "execution.state-recovery.path",
];

/// The revision of SQL's rules that new statements get.
const REVISION: u32 = 1;

/// A way to bring the rows of each key together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Strategy {
    /// Each worker has groups of its own, which are merged late.
    Local,
    /// Rows go to their key's owner, which hashes them a partition at a time.
    Partitioned,
    /// The workers add to one table, with atomic instructions.
    Shared,
    /// Rows go to their key's owner, which sorts key/pointer arrays.
    Sort,
}

impl Strategy {
    /// Every strategy.
    pub const ALL: [Strategy; 4] = [Strategy::Local, Strategy::Partitioned, Strategy::Shared, Strategy::Sort];

    /// Returns the strategy's name, as the `grouping` setting and hint take it.
    pub fn name(self) -> &'static str {
        ["local", "partitioned", "shared", "sort"][self as usize]
    }
}

const NAMES: &[&str] = &[
    "watermark_delay",
    "on_error",
    "state_ttl",
    "time_zone",
    "memory_limit",
    "checkpoint_interval",
    "lock_timeout",
    "recursion_limit",
    "batch_rows",
    "adaptive",
    "grouping",
    "simd",
    "share_state",
];

/// Reads a timeout of PostgreSQL's, where a bare number is milliseconds and zero is none.
pub fn wait_limit(name: &str, value: &str) -> Result<Option<Duration>> {
    let unit = if value.parse::<u64>().is_ok() { " ms" } else { "" };
    Ok(timeout(name, &format!("{value}{unit}"))?.and_then(|nanos| nanos.try_into().ok()).map(Duration::from_nanos))
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            watermark_delay_nanos: None,
            skip_errors: false,
            zone: Zone::UTC,
            state_ttl_nanos: None,
            idle_timeout_nanos: None,
            recursion_limit: 10_000,
            share_state: true,
            batch_rows: None,
            simd: None,
            memory_limit_bytes: None,
            adaptive: true,
            grouping: None,
            checkpoint_interval: Duration::from_secs(5),
            lock_timeout: None,
            functions: Functions::default(),
            now_micros: None,
            clock_use: ClockUse::default(),
            revision: REVISION,
        }
    }
}

impl Settings {
    /// Returns what the functions of a statement may depend on. `now` is the value of `now()`, if that stands still.
    pub fn context(&self, now: Option<i64>) -> Context {
        Context {
            zone: self.zone,
            now,
            clock_use: self.clock_use.clone(),
            functions: self.functions.clone(),
            is_legacy: self.is_legacy(),
        }
    }

    /// Returns true for a statement that a state folder has kept from revision 0. It is planned by the rules of that
    /// revision, since its stored state and rows were made by them. docs/format.md lists the differences.
    pub fn is_legacy(&self) -> bool {
        self.revision == 0
    }

    /// Changes a setting. Returns a warning if it is one of Flink's that has no meaning here.
    pub fn set(&mut self, name: &str, value: &str) -> Result<Option<String>> {
        match name.to_lowercase().as_str() {
            "watermark_delay" => self.watermark_delay_nanos = optional_duration(name, value)?,
            "state_ttl" | "table.exec.state.ttl" => self.state_ttl_nanos = timeout(name, value)?,
            "table.exec.source.idle-timeout" => self.idle_timeout_nanos = timeout(name, value)?,
            "lock_timeout" => self.lock_timeout = wait_limit(name, value)?,
            "share_state" => self.share_state = flag(name, value)?,
            "on_error" => self.skip_errors = skips_errors(value)?,
            "time_zone" | "table.local-time-zone" => self.zone = Zone::parse(value)?,
            "timezone" => self.zone = Zone::parse_postgres_setting(value)?,
            "batch_rows" => {
                let rows = value.parse().ok().filter(|rows| *rows > 0);
                self.batch_rows = Some(rows.ok_or_else(|| bad_value(name, value).hint("give a whole number above 0"))?);
            }
            "recursion_limit" => {
                let rounds = value.parse().ok().filter(|rounds| (1..=1_000_000_000).contains(rounds));
                self.recursion_limit = rounds.ok_or_else(|| bad_value(name, value).hint("give 1 to 1000000000"))?;
            }
            "simd" => {
                let level = choice(name, value, &["auto", "avx512", "avx2", "neon", "scalar"])?;
                self.simd = (level != "auto").then(|| level.into());
            }
            "grouping" => {
                let chosen = choice(name, value, &[&["auto"], &Strategy::ALL.map(Strategy::name)[..]].concat())?;
                self.grouping = Strategy::ALL.into_iter().find(|strategy| strategy.name() == chosen);
            }
            "adaptive" => self.adaptive = flag(name, value)?,
            "memory_limit" if value.eq_ignore_ascii_case("auto") => self.memory_limit_bytes = None,
            "memory_limit" => {
                let bytes = size::parse_bytes(value).filter(|bytes| *bytes > 0);
                let refusal = || bad_value(name, value).hint("write an amount with its unit, like '500MB', or 'auto'");
                self.memory_limit_bytes = Some(bytes.ok_or_else(refusal)?);
            }
            "checkpoint_interval" | "execution.checkpointing.interval" => {
                let refusal = || bad_value(name, value).hint("write a length of time above zero, like '5 seconds'");
                self.checkpoint_interval = std_duration(timeout(name, value)?.ok_or_else(refusal)?);
            }
            dotted if RESULT_SETTINGS.iter().any(|start| dotted.starts_with(start)) => {
                let cure = "Tailrace cannot honour it, and it could change a result; remove it to do without";
                return Err(Error::unsupported(format!("the setting '{name}'")).hint(cure).near(name));
            }
            dotted if dotted.contains('.') => {
                return Ok(Some(format!("the setting '{name}' has no effect in Tailrace")));
            }
            _ => return Err(Error::query(format!("unknown setting \"{name}\"")).suggest(name, NAMES).near(name)),
        }
        Ok(None)
    }
}

/// Returns the error for a value that a setting or an option does not take.
pub fn bad_value(name: &str, value: &str) -> Error {
    Error::query(format!("'{value}' is not a value for {name}")).near(value)
}

/// Returns the one of `choices` that `value` is, in any letter case.
pub fn choice(name: &str, value: &str, choices: &[&'static str]) -> Result<&'static str> {
    let found = choices.iter().find(|choice| choice.eq_ignore_ascii_case(value));
    found.copied().ok_or_else(|| bad_value(name, value).hint(format!("choose from: {}", choices.join(", "))))
}

/// Parses `true` or `false`.
pub fn flag(name: &str, value: &str) -> Result<bool> {
    parse_bool(value.as_bytes()).ok_or_else(|| bad_value(name, value).hint("write true or false"))
}

/// Parses the value of `on_error`, and returns true for `skip`.
pub fn skips_errors(value: &str) -> Result<bool> {
    Ok(choice("on_error", value, &["fail", "skip"])? == "skip")
}

/// Parses a length of time, such as `5 seconds`, into nanoseconds.
pub fn duration(name: &str, value: &str) -> Result<i128> {
    let has_unit = value == "0" || value.contains(|c: char| c.is_alphabetic() || c == ':');
    let nanos = interval::parse(value).and_then(interval::fixed_nanos).filter(|nanos| has_unit && *nanos >= 0);
    nanos.ok_or_else(|| bad_value(name, value).hint("write a length of time, like '5 seconds'"))
}

/// Converts nanoseconds to a [`Duration`] of at most 146 years, which can be added to any instant.
pub fn std_duration(nanos: i128) -> Duration {
    Duration::from_nanos(nanos.clamp(0, 1 << 62) as u64)
}

fn optional_duration(name: &str, value: &str) -> Result<Option<i128>> {
    if value.eq_ignore_ascii_case("none") { Ok(None) } else { duration(name, value).map(Some) }
}

/// Parses a length of time, where zero means no limit, as in Flink.
pub fn timeout(name: &str, value: &str) -> Result<Option<i128>> {
    Ok(optional_duration(name, value)?.filter(|nanos| *nanos > 0))
}
