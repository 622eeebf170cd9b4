//! The records of tables, views and jobs in the state folder. Each is stored as the SQL that makes it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tailrace_common::Result;
use tailrace_common::zone::Zone;
use tailrace_plan::settings::Settings;
use tailrace_sql::{Creation, Located, Script, Statement};

use super::progress::is_plain;
use super::resolution::Resolution;

/// A statement's text, with all else that its meaning depends on.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredStatement {
    pub sql: String,
    /// Whether the text has stars in the place of a secret.
    pub has_secret: bool,
    /// Whether the statement is a job that uses a temporary entry, so that only its script can restart it.
    #[serde(default)]
    pub uses_temporary: bool,
    pub is_clients: bool,
    pub settings: StoredSettings,
    /// The number of columns that each table had when the statement first named it.
    pub widths: BTreeMap<String, usize>,
    /// The statement's id in the operator's script. There are several if statements run together.
    pub ids: Vec<String>,
    /// The key of that script, and what the statement resolved to there.
    #[serde(default)]
    pub script: Option<String>,
    #[serde(default)]
    pub resolution: Resolution,
}

/// Returns true if `sql` is a `CREATE TEMPORARY`.
pub fn creates_temporary(sql: &str) -> bool {
    let is_temporary = |located: &Located| matches!(located.statement, Statement::Create { is_temporary: true, .. });
    Script::parse("", sql).is_ok_and(|(_, statements)| statements.iter().any(is_temporary))
}

/// Parses `sql`, and returns what it creates if it is a `CREATE`.
pub fn creation_in(sql: &str) -> Option<Box<Creation>> {
    match Script::parse("", sql).ok()?.1.pop()?.statement {
        Statement::Create { what, .. } => Some(what),
        _ => None,
    }
}

/// The settings that are stored with a statement, which are all but the hints. Times are in nanoseconds.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredSettings {
    time_zone: String,
    skips_errors: bool,
    watermark_delay: Option<u64>,
    state_ttl: Option<u64>,
    idle_timeout: Option<u64>,
    recursion_limit: u32,
    memory_limit: Option<u64>,
    checkpoint_interval: u64,
    #[serde(default)]
    pub revision: u32,
}

impl StoredSettings {
    pub fn of(settings: &Settings) -> StoredSettings {
        let nanos = |nanos: i128| u64::try_from(nanos).unwrap_or(u64::MAX);
        StoredSettings {
            time_zone: settings.zone.name(),
            skips_errors: settings.skip_errors,
            watermark_delay: settings.watermark_delay_nanos.map(nanos),
            state_ttl: settings.state_ttl_nanos.map(nanos),
            idle_timeout: settings.idle_timeout_nanos.map(nanos),
            recursion_limit: settings.recursion_limit,
            memory_limit: settings.memory_limit_bytes,
            checkpoint_interval: nanos(settings.checkpoint_interval.as_nanos() as i128),
            revision: settings.revision,
        }
    }

    /// Returns the stored settings over `today`, which supplies the hints. It also supplies the memory limit and the
    /// checkpoint interval, if those have been set.
    pub fn over(&self, today: Settings) -> Result<Settings> {
        let interval =
            Some(today.checkpoint_interval).filter(|interval| *interval != Settings::default().checkpoint_interval);
        Ok(Settings {
            zone: Zone::parse(&self.time_zone)?,
            skip_errors: self.skips_errors,
            watermark_delay_nanos: self.watermark_delay.map(i128::from),
            state_ttl_nanos: self.state_ttl.map(i128::from),
            idle_timeout_nanos: self.idle_timeout.map(i128::from),
            recursion_limit: self.recursion_limit,
            memory_limit_bytes: today.memory_limit_bytes.or(self.memory_limit),
            checkpoint_interval: interval.unwrap_or(Duration::from_nanos(self.checkpoint_interval)),
            revision: self.revision,
            ..today
        })
    }
}

/// The record of an entry of the catalog.
#[derive(Clone, Serialize, Deserialize)]
pub struct EntryRecord {
    pub name: String,
    pub number: u64,
    /// Whether the entry is a stored table or a stream, whose rows no query can give again.
    pub has_rows: bool,
    /// For an index, the lower-case name of its table.
    pub index_of: Option<String>,
    /// The lower-case names of the entries that its definition names.
    pub uses: Vec<String>,
    pub definition: StoredStatement,
    /// Each `ALTER TABLE` since the entry was created.
    pub additions: Vec<StoredStatement>,
}

impl EntryRecord {
    pub const PREFIX: &str = "entry/";

    pub fn key(name: &str) -> String {
        format!("{}{}", EntryRecord::PREFIX, name.to_lowercase())
    }

    /// Returns true for a plain view or a table outside the engine.
    pub fn is_plain(&self) -> bool {
        creation_in(&self.definition.sql).is_some_and(|what| is_plain(&what))
    }
}

/// The record of a statement that has checkpoints, and has not finished.
#[derive(Clone, Serialize, Deserialize)]
pub struct JobRecord {
    pub number: u64,
    /// The job's id, if it is a background job.
    pub id: Option<u64>,
    /// The names of the job's targets.
    pub targets: Vec<String>,
    pub definition: StoredStatement,
}

impl JobRecord {
    pub const PREFIX: &str = "job/";

    pub fn key(number: u64) -> String {
        format!("{}{number}", JobRecord::PREFIX)
    }
}
