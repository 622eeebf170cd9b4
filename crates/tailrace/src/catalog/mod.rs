//! The tables, streams, views and indexes of an engine.
//!
//! A temporary entry belongs to one session, for which it hides any permanent entry of the same name. It may depend on
//! permanent entries, but none of those may depend on it.

mod columns;
pub mod declared;
mod entry;
pub mod succession;

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tailrace_common::{Error, Result};
use tailrace_sql::Object;

pub use self::columns::Columns;
pub use self::entry::{Body, Entry, EntryStatus, Kind, SessionId};

/// The tables through which the engine describes itself.
pub const SYSTEM_TABLES: [&str; 5] =
    ["system.arrangements", "system.nodes", "system.queries", "system.rejects", "system.sources"];

/// An entry's session, which is `None` for a permanent one, and its lower-case name.
type Key = (Option<SessionId>, String);

fn key(entry: &Entry) -> Key {
    (entry.session, entry.name.to_lowercase())
}

/// The committed entries of an engine.
#[derive(Default)]
pub struct SharedCatalog(Mutex<Committed>);

#[derive(Default)]
struct Committed {
    entries: BTreeMap<Key, Arc<Entry>>,
    /// Whether the catalog is stored, as SQL. An entry then cannot be dropped while any other refers to it.
    is_stored: bool,
}

/// The entries that a transaction has added, and `None` for those that it has dropped.
#[derive(Clone, Default)]
pub struct Overlay(Option<Arc<BTreeMap<Key, Option<Arc<Entry>>>>>);

impl Overlay {
    /// Drops some entries, and then adds others, which replace any of the same names.
    pub fn amend(&mut self, dropped: &[Arc<Entry>], added: &[Arc<Entry>]) {
        let entries = Arc::make_mut(self.0.get_or_insert_default());
        entries.extend(dropped.iter().map(|entry| (key(entry), None)));
        entries.extend(added.iter().map(|entry| (key(entry), Some(entry.clone()))));
    }

    /// Returns true if the transaction has added or dropped the permanent entry of this name.
    pub fn has_changed(&self, name: &str) -> bool {
        self.0.as_ref().is_some_and(|entries| entries.contains_key(&(None, name.to_lowercase())))
    }
}

impl SharedCatalog {
    /// Locks the catalog as it has been committed.
    pub fn lock(&self) -> Catalog<'_> {
        self.with(Overlay::default())
    }

    /// Locks the catalog as a transaction sees it.
    pub fn with(&self, overlay: Overlay) -> Catalog<'_> {
        Catalog { committed: self.0.lock(), overlay }
    }
}

/// The locked catalog. Methods return the entries that they take out, so that the caller can drop them after it has
/// unlocked the catalog.
pub struct Catalog<'a> {
    committed: MutexGuard<'a, Committed>,
    pub overlay: Overlay,
}

impl Catalog<'_> {
    /// Notes that the catalog is stored from now on.
    pub fn set_stored(&mut self) {
        self.committed.is_stored = true;
    }

    /// Iterates over the entries whose keys are in a range.
    fn range(&self, keys: impl RangeBounds<Key> + Clone) -> impl Iterator<Item = &Arc<Entry>> {
        let overlay = self.overlay.0.as_deref();
        let committed = self.committed.entries.range(keys.clone());
        let kept = committed.filter(move |(key, _)| overlay.is_none_or(|overlay| !overlay.contains_key(key)));
        let added = overlay.map(|overlay| overlay.range(keys)).into_iter().flatten();
        kept.map(|(_, entry)| entry).chain(added.filter_map(|(_, entry)| entry.as_ref()))
    }

    /// Returns the temporary entries of a session, or the permanent entries for `None`.
    pub fn owned_by(&self, session: Option<SessionId>) -> Vec<Arc<Entry>> {
        self.range((session, String::new())..=(session, char::MAX.into())).cloned().collect()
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
        let key = (session, name.to_lowercase());
        let changed = self.overlay.0.as_ref().and_then(|overlay| overlay.get(&key));
        changed.map_or_else(|| self.committed.entries.get(&key), Option::as_ref)
    }

    /// Returns the entry that a name means to a session: its temporary one, or else the permanent one.
    pub fn lookup(&self, session: Option<SessionId>, name: &str) -> Option<Arc<Entry>> {
        self.find(session, name).or_else(|| self.find(None, name)).cloned()
    }

    /// Does what [`Catalog::lookup`] does, and fails if there is no such entry.
    pub fn get(&self, session: Option<SessionId>, name: &str) -> Result<Arc<Entry>> {
        self.lookup(session, name).ok_or_else(|| {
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
        self.range(..).filter(|other| other.needs.contains(&entry.id)).cloned().collect()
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
            if used.is_dropped() || (is_displaced && (self.committed.is_stored || !used.is_plain())) {
                let message = format!("\"{}\" needs \"{}\", which would be gone", entry.name, used.name);
                return Err(Error::query(message).coded("2BP01"));
            }
            if !self.has(used) {
                return Err(changed_meanwhile(&used.name));
            }
        }
        Ok(Some(all))
    }

    /// Takes out every committed entry.
    pub fn clear(&mut self) -> Vec<Arc<Entry>> {
        std::mem::take(&mut self.committed.entries).into_values().collect()
    }

    /// Drops some entries for good, and then adds others, which replace any of the same names. Returns all that it has
    /// taken out.
    pub fn amend(&mut self, dropped: &[Arc<Entry>], added: Vec<Arc<Entry>>) -> Vec<Arc<Entry>> {
        let mut out = vec![];
        for entry in dropped {
            out.extend(self.committed.entries.remove(&key(entry)));
            entry.mark_dropped();
        }
        out.extend(added.into_iter().filter_map(|entry| self.committed.entries.insert(key(&entry), entry)));
        out
    }

    /// Returns `entries` and their indexes, and with `cascade` all else that depends on them. Without `cascade`, it
    /// fails if something else does.
    pub fn with_dependents(&self, entries: &[Arc<Entry>], cascade: bool) -> Result<Vec<Arc<Entry>>> {
        let mut all = entries.to_vec();
        for other in self.range(..).filter(|other| !entries.iter().any(|entry| entry.id == other.id)) {
            let binds = |entry: &&Arc<Entry>| {
                other.needs.contains(&entry.id)
                    && (cascade || self.committed.is_stored || !(entry.is_plain() && other.is_plain()))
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
