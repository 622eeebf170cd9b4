//! The tables, streams, views and indexes of an engine.
//!
//! A temporary entry belongs to one session, for which it hides any permanent entry of the same name. It may depend on
//! permanent entries, but none of those may depend on it.

mod columns;
pub mod declared;
mod entry;
pub mod succession;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tailrace_common::{Error, Result};
use tailrace_sql::Object;

pub use self::columns::Columns;
pub use self::entry::{Body, Entry, EntryStatus, Kind, SessionId};

/// The tables through which the engine describes itself.
pub const SYSTEM_TABLES: [&str; 5] =
    ["system.arrangements", "system.nodes", "system.queries", "system.rejects", "system.sources"];

/// The entries of an engine. Methods return the entries that they take out, so that the caller can drop them after it
/// has unlocked the catalog.
#[derive(Default)]
pub struct Catalog {
    /// The entries by their session, which is `None` for the permanent ones, and by their lower-case name.
    entries: BTreeMap<(Option<SessionId>, String), Arc<Entry>>,
    /// Whether the catalog is stored, as SQL. An entry then cannot be dropped while any other refers to it.
    pub is_stored: bool,
}

impl Catalog {
    /// Returns the temporary entries of a session, or the permanent entries for `None`.
    pub fn owned_by(&self, session: Option<SessionId>) -> Vec<Arc<Entry>> {
        let entries = self.entries.range((session, String::new())..).map(|(_, entry)| entry);
        entries.take_while(|entry| entry.session == session).cloned().collect()
    }

    /// Returns the permanent entries.
    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.owned_by(None)
    }

    /// Returns the entries that a session can name, in the order of their names.
    pub fn visible_to(&self, session: Option<SessionId>) -> Vec<Arc<Entry>> {
        let entries = self.entries().into_iter().chain(self.owned_by(session));
        BTreeMap::from_iter(entries.map(|entry| (entry.name.to_lowercase(), entry))).into_values().collect()
    }

    /// Returns a temporary entry of a session, or a permanent entry for `None`.
    pub fn find(&self, session: Option<SessionId>, name: &str) -> Option<&Arc<Entry>> {
        self.entries.get(&(session, name.to_lowercase()))
    }

    /// Returns the entry that a name means to a session: its temporary one, or else the permanent one.
    pub fn get(&self, session: Option<SessionId>, name: &str) -> Result<Arc<Entry>> {
        self.find(session, name).or_else(|| self.find(None, name)).cloned().ok_or_else(|| {
            let error = Error::query(format!("table \"{name}\" does not exist")).coded("42P01");
            match name.split_once('.') {
                Some(("system", _)) => error.suggest(name, SYSTEM_TABLES),
                _ if name.contains(['.', '/']) => error.hint("to read a file, put its path in single quotes"),
                _ => error.suggest(name, self.visible_to(session).iter().map(|entry| entry.name.to_lowercase())),
            }
            .near(name)
        })
    }

    /// Returns true if this very entry, and not another version of it, is in the catalog.
    pub fn has(&self, entry: &Arc<Entry>) -> bool {
        self.find(entry.session, &entry.name).is_some_and(|found| Arc::ptr_eq(found, entry))
    }

    pub fn dependents(&self, entry: &Entry) -> Vec<Arc<Entry>> {
        self.entries.values().filter(|other| other.needs.contains(&entry.id)).cloned().collect()
    }

    /// Returns the entries that a `CREATE` of `name` would drop, or `None` if it should do nothing. `replace` is true
    /// for `OR REPLACE`, and false for `IF NOT EXISTS`.
    pub fn conflicts(
        &self,
        session: Option<SessionId>,
        name: &str,
        replace: Option<bool>,
    ) -> Result<Option<Vec<Arc<Entry>>>> {
        let Some(entry) = self.find(session, name) else { return Ok(Some(vec![])) };
        let replaces = replace.ok_or_else(|| taken(name))?;
        replaces.then(|| self.with_dependents(std::slice::from_ref(entry), false)).transpose()
    }

    /// Does what [`Catalog::conflicts`] does for an entry that has been built, and checks that all it uses will still
    /// be there.
    pub fn displaced(&self, entry: &Entry, replace: Option<bool>) -> Result<Option<Vec<Arc<Entry>>>> {
        let Some(all) = self.conflicts(entry.session, &entry.name, replace)? else { return Ok(None) };
        for used in &entry.uses {
            let is_displaced = all.iter().any(|displaced| displaced.id == used.id);
            if used.is_dropped() || (is_displaced && (self.is_stored || !used.is_plain())) {
                let message = format!("\"{}\" needs \"{}\", which would be gone", entry.name, used.name);
                return Err(Error::query(message).coded("2BP01"));
            }
            if !self.has(used) {
                return Err(changed_meanwhile(&used.name));
            }
        }
        Ok(Some(all))
    }

    /// Drops some entries, and then adds others, which replace any of the same names. Returns all that it has taken
    /// out.
    pub fn amend(&mut self, dropped: &[Arc<Entry>], added: Vec<Arc<Entry>>) -> Vec<Arc<Entry>> {
        let mut out = vec![];
        for entry in dropped {
            out.extend(self.entries.remove(&(entry.session, entry.name.to_lowercase())));
            entry.status.dropped.store(true, Relaxed);
            if let Body::Stream(stream, _) = &entry.body {
                stream.close();
            }
        }
        out.extend(
            added
                .into_iter()
                .filter_map(|entry| self.entries.insert((entry.session, entry.name.to_lowercase()), entry)),
        );
        out
    }

    /// Returns `entries` and their indexes, and with `cascade` all else that depends on them. Without `cascade`, it
    /// fails if something else does.
    pub fn with_dependents(&self, entries: &[Arc<Entry>], cascade: bool) -> Result<Vec<Arc<Entry>>> {
        let mut all = entries.to_vec();
        for other in self.entries.values().filter(|other| !entries.iter().any(|entry| entry.id == other.id)) {
            let binds = |entry: &&Arc<Entry>| {
                other.needs.contains(&entry.id)
                    && (cascade || self.is_stored || !(entry.is_plain() && other.is_plain()))
            };
            match entries.iter().find(binds) {
                Some(entry) if !cascade && other.object() != Object::Index => {
                    return Err(Error::query(format!(
                        "\"{}\" cannot be dropped, since \"{}\" depends on it",
                        entry.name, other.name
                    ))
                    .hint("drop that first, or write DROP ... CASCADE")
                    .coded("2BP01")
                    .near(&entry.name));
                }
                found => all.extend(found.map(|_| other.clone())),
            }
        }
        Ok(all)
    }
}

pub fn taken(name: &str) -> Error {
    let error = Error::query(format!("\"{name}\" already exists"));
    error.hint("write CREATE OR REPLACE, or DROP it first").coded("42P07").near(name)
}

pub fn changed_meanwhile(name: &str) -> Error {
    Error::query(format!("another session has changed \"{name}\" meanwhile"))
        .hint("run the statement again")
        .coded("40001")
}
