//! PostgreSQL's own settings, which clients set and show. The engine's settings are kept by the session.

use std::collections::HashMap;
use std::time::Duration;

use tailrace::frontend::{Parsed, Session};
use tailrace_common::types;
use tailrace_common::zone::Zone;
use tailrace_plan::settings as engine_settings;
use tailrace_sql::{AccessMode, Isolation, TransactionModes};

use crate::error::{ClientError, Result, code};

/// The version that clients are told: the release of PostgreSQL that the server imitates, and then its own.
pub const VERSION: &str = concat!("15.0 (Tailrace ", env!("CARGO_PKG_VERSION"), ")");

/// Returns true for the engine's names for `TimeZone`. Under those names, an offset with `+` is east of UTC.
fn is_engine_time_zone(name: &str) -> bool {
    ["time_zone", "table.local-time-zone"].iter().any(|known| known.eq_ignore_ascii_case(name))
}

/// The settings that hold the modes of the open transaction. With `default_` before them, they hold those of new ones.
const READ_ONLY: &str = "transaction_read_only";
const ISOLATION: &str = "transaction_isolation";

/// Returns the mode that a value of one of those settings stands for, or `None` for any other setting.
pub fn modes_of(name: &str, value: &str) -> Result<Option<TransactionModes>> {
    let mut modes = TransactionModes::default();
    if name.eq_ignore_ascii_case(READ_ONLY) {
        modes.access =
            Some(if engine_settings::flag(name, value)? { AccessMode::ReadOnly } else { AccessMode::ReadWrite });
    } else if name.eq_ignore_ascii_case(ISOLATION) {
        modes.isolation = Some(match value.to_lowercase().as_str() {
            "repeatable read" => Isolation::RepeatableRead,
            "read committed" | "read uncommitted" => Isolation::ReadCommitted,
            _ => {
                let message = "the isolation level can only be 'read committed' or 'repeatable read'";
                return Err(ClientError::new(code::BAD_SETTING, message));
            }
        });
    }
    Ok(Some(modes).filter(|modes| *modes != TransactionModes::default()))
}

/// Returns the value that one of those settings has for some modes, if they name its mode.
pub fn mode_text(name: &str, modes: TransactionModes) -> Option<&'static str> {
    match name {
        READ_ONLY => modes.access.map(|access| if access == AccessMode::ReadOnly { "on" } else { "off" }),
        ISOLATION => modes.isolation.map(|isolation| match isolation {
            Isolation::ReadCommitted => "read committed",
            Isolation::RepeatableRead => "repeatable read",
        }),
        _ => None,
    }
}

/// The values that a setting may be given.
enum Takes {
    Nothing,
    Anything,
    /// The setting has a fixed value, and accepts only its spellings, which start with one of these texts.
    Only(&'static [&'static str]),
}

use Takes::{Anything, Nothing, Only};

/// Each setting's name, its default, the values that it takes, and whether clients are told when it changes.
const SETTINGS: &[(&str, &str, Takes, bool)] = &[
    ("application_name", "", Anything, true),
    ("bytea_output", "hex", Only(&["hex"]), false),
    ("client_encoding", "UTF8", Only(&["utf8", "utf-8", "unicode", "sql_ascii"]), true),
    ("client_min_messages", "notice", Anything, false),
    ("DateStyle", "ISO, MDY", Only(&["iso"]), true),
    ("default_table_access_method", "memory", Nothing, false),
    ("default_transaction_isolation", "read committed", Anything, false),
    ("default_transaction_read_only", "off", Anything, true),
    ("extra_float_digits", "1", Anything, false),
    ("idle_in_transaction_session_timeout", "0", Only(&["0"]), false),
    ("in_hot_standby", "off", Nothing, true),
    ("integer_datetimes", "on", Nothing, true),
    ("IntervalStyle", "postgres", Only(&["postgres"]), true),
    ("is_superuser", "off", Nothing, true),
    ("lock_timeout", "0", Anything, false),
    ("max_identifier_length", "63", Nothing, false),
    ("max_index_keys", "32", Nothing, false),
    ("search_path", "public", Anything, false),
    ("server_encoding", "UTF8", Nothing, true),
    ("server_version", VERSION, Nothing, true),
    ("server_version_num", "150000", Nothing, false),
    ("session_authorization", "", Nothing, true),
    ("standard_conforming_strings", "on", Only(&["on", "true"]), true),
    ("statement_timeout", "0", Anything, false),
    ("TimeZone", "UTC", Anything, true),
    (ISOLATION, "read committed", Anything, false),
    (READ_ONLY, "off", Anything, false),
];

fn position(name: &str) -> Result<usize> {
    let name = if is_engine_time_zone(name) { "TimeZone" } else { name };
    let found = SETTINGS.iter().position(|(known, ..)| known.eq_ignore_ascii_case(name));
    found.ok_or_else(|| {
        ClientError::new(code::NO_OBJECT, format!("\"{name}\" is no setting of PostgreSQL's that Tailrace has"))
    })
}

pub fn is_known(name: &str) -> bool {
    position(name).is_ok()
}

/// Returns PostgreSQL's name for a session's time zone.
pub fn time_zone_of(session: &Session) -> tailrace::Result<String> {
    let schema = session.describe(&Parsed::all("SELECT CAST(NULL AS TIMESTAMPTZ)")?[0], &[], None)?.schema;
    let zone = schema.and_then(|schema| types::zone_of(schema.field(0).data_type()));
    Ok(zone.unwrap_or(Zone::UTC).postgres_name())
}

/// One connection's settings. Their values are in the order of [`SETTINGS`].
pub struct Settings {
    pub user: String,
    pub database: String,
    pub statement_timeout: Option<Duration>,
    default_modes: TransactionModes,
    values: Vec<String>,
    initial: Vec<String>,
    /// The values that `SET LOCAL` has replaced, which come back when the transaction ends.
    replaced_locally: HashMap<usize, String>,
    /// The settings whose values the client has yet to be told.
    unreported: Vec<usize>,
}

impl Settings {
    pub fn new(user: String, database: String, time_zone: &str) -> Settings {
        let first = |(name, value, ..): &(&str, &str, Takes, bool)| match *name {
            "session_authorization" => user.clone(),
            "TimeZone" => time_zone.into(),
            _ => value.to_string(),
        };
        let values: Vec<String> = SETTINGS.iter().map(first).collect();
        Settings {
            user,
            database,
            statement_timeout: None,
            default_modes: TransactionModes::default(),
            initial: values.clone(),
            values,
            replaced_locally: HashMap::new(),
            unreported: (0..SETTINGS.len()).collect(),
        }
    }

    /// Makes the present values those that `RESET` goes back to.
    pub fn keep_as_initial(&mut self) {
        self.initial.clone_from(&self.values);
    }

    /// Returns a setting's name as PostgreSQL spells it, and its value.
    pub fn get(&self, name: &str) -> Result<(&'static str, &str)> {
        position(name).map(|at| (SETTINGS[at].0, self.values[at].as_str()))
    }

    pub fn all(&self) -> impl Iterator<Item = (&'static str, &str)> {
        SETTINGS.iter().zip(&self.values).map(|((name, ..), value)| (*name, value.as_str()))
    }

    /// Changes a setting. With no value, the setting goes back to what the connection began with.
    pub fn set(&mut self, name: &str, value: Option<&str>, is_local: bool, session: &Session) -> Result<()> {
        const MAX_VALUE_BYTES: usize = 1000;
        let at = position(name)?;
        let zone = value.filter(|_| is_engine_time_zone(name)).map(Zone::parse).transpose()?.map(Zone::postgres_name);
        let value = zone.as_deref().or(value);
        let (name, fixed, takes, _) = &SETTINGS[at];
        let value = match (takes, value) {
            (Nothing, _) => return Err(ClientError::new(code::FIXED_SETTING, format!("{name} cannot be changed"))),
            (_, None) => self.initial[at].clone(),
            (Anything, Some(value)) if value.len() <= MAX_VALUE_BYTES && !value.contains('\0') => value.into(),
            (Anything, _) => return Err(ClientError::new(code::BAD_SETTING, format!("that is no value for {name}"))),
            (Only(starts), Some(value)) if starts.iter().any(|start| value.to_lowercase().starts_with(start)) => {
                fixed.to_string()
            }
            (Only(_), _) => return Err(ClientError::new(code::BAD_SETTING, format!("{name} can only be '{fixed}'"))),
        };
        let old = self.apply(at, value, session)?;
        if is_local {
            self.replaced_locally.entry(at).or_insert(old);
        } else {
            self.replaced_locally.remove(&at);
        }
        Ok(())
    }

    /// Returns the modes of a transaction that names none.
    pub fn default_modes(&self) -> TransactionModes {
        self.default_modes
    }

    pub fn set_default_modes(&mut self, modes: TransactionModes, session: &Session) -> Result<()> {
        for name in [READ_ONLY, ISOLATION] {
            if let Some(value) = mode_text(name, modes) {
                self.set(&format!("default_{name}"), Some(value), false, session)?;
            }
        }
        Ok(())
    }

    pub fn reset_all(&mut self, session: &Session) -> Result<()> {
        self.replaced_locally.clear();
        (0..SETTINGS.len()).try_for_each(|at| self.apply(at, self.initial[at].clone(), session).map(drop))
    }

    /// Undoes every `SET LOCAL`.
    pub fn undo_local(&mut self, session: &Session) -> Result<()> {
        std::mem::take(&mut self.replaced_locally)
            .into_iter()
            .try_for_each(|(at, old)| self.apply(at, old, session).map(drop))
    }

    /// Gives a setting a value that has been checked, and returns its previous value.
    fn apply(&mut self, at: usize, mut value: String, session: &Session) -> Result<String> {
        match SETTINGS[at].0 {
            "TimeZone" => {
                value = Zone::parse_postgres_setting(&value)?.postgres_name();
                session.engine().set("timezone", &value)?;
            }
            name @ "statement_timeout" => self.statement_timeout = engine_settings::wait_limit(name, &value)?,
            name @ "lock_timeout" => session.engine().set(name, &value)?,
            name if let Some(mode) = name.strip_prefix("default_")
                && let Some(modes) = modes_of(mode, &value)? =>
            {
                self.default_modes = modes.or(self.default_modes);
                value = mode_text(mode, modes).unwrap_or_default().into();
            }
            _ => {}
        }
        if value != self.values[at] && !self.unreported.contains(&at) {
            self.unreported.push(at);
        }
        Ok(std::mem::replace(&mut self.values[at], value))
    }

    /// Returns the names and values of the changed settings that the client must be told, and forgets them.
    pub fn take_reports(&mut self) -> Vec<(String, String)> {
        let reported = self.unreported.drain(..).filter(|at| SETTINGS[*at].3);
        reported.map(|at| (SETTINGS[at].0.into(), self.values[at].clone())).collect()
    }
}
