//! The tables, streams, views and indexes that all sessions share.

pub mod declared;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use arrow::datatypes::Fields;
use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_connectors::Options;
use tailrace_expr::Expr;
use tailrace_expr::constraints::Length;
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::settings::Settings;
use tailrace_plan::source::Table;
use tailrace_sql::Object;
use tailrace_views::Arrangement;

use crate::catalog::declared::Declared;
use crate::query::maintain::MaintainedView;
use crate::session::system;
use crate::tables::stream::Stream;
use crate::tables::version::TableVersion;

/// Something with a name.
pub struct Entry {
    pub id: u32,
    pub name: String,
    /// Its rows; for an index, its table's.
    pub plan: Plan,
    pub body: Body,
    /// For a table or a stream, what it was created from.
    pub declared: Option<Arc<Declared>>,
    pub sql: String,
    /// What it is known by in the state folder.
    pub number: Option<u64>,
    /// What its definition names, and the ids of all that it is defined by, directly or not.
    pub uses: Vec<Arc<Entry>>,
    pub needs: BTreeSet<u32>,
    pub status: Arc<EntryStatus>,
}

/// What an entry shares with those that succeed it, and with its subscribers.
#[derive(Default)]
pub struct EntryStatus {
    /// Set when it leaves the catalog.
    pub dropped: AtomicBool,
    /// Once it or a view under it has been replaced, what it is now scanned as.
    pub successor: Mutex<Option<Arc<Table>>>,
}

pub enum Body {
    /// Batches, a file or the like. One with a path or a topic can be written to.
    External(Option<(Options, Columns)>),
    Table(TableVersion, Columns),
    Stream(Arc<Stream>, Columns),
    View,
    /// With the plan of its query, and the settings that it was made with.
    MaterializedView(MaintainedView, Box<(Plan, Settings)>),
    /// With the entry that it is of.
    Index(Arc<Arrangement>, u32),
}

/// The columns that can be written. Those that must have a value are not nullable.
#[derive(Clone)]
pub struct Columns {
    pub fields: Fields,
    pub defaults: Vec<Expr>,
    pub lengths: Vec<Length>,
}

impl Columns {
    pub fn plain(fields: Fields) -> Columns {
        let defaults = fields.iter().map(|field| Expr::null(field.data_type())).collect();
        Columns { defaults, lengths: vec![Length::Any; fields.len()], fields }
    }

    /// The same columns with no declared length, and with NULL allowed.
    pub fn unconstrained(&self) -> Columns {
        let fields = self.fields.iter().map(|field| field.as_ref().clone().with_nullable(true)).collect();
        Columns { defaults: self.defaults.clone(), ..Columns::plain(fields) }
    }

    /// The positions of some, or with no names of all.
    pub fn positions(&self, names: &[String]) -> Result<Vec<usize>> {
        let known: Vec<String> = self.fields.iter().map(|field| field.name().clone()).collect();
        if names.is_empty() { Ok(Vec::from_iter(0..known.len())) } else { positions(names, &known) }
    }
}

/// Where some names, none of them twice, stand among those `known`.
fn positions(names: &[String], known: &[String]) -> Result<Vec<usize>> {
    let mut found = vec![];
    for name in names {
        let position = known
            .iter()
            .position(|own| own == name)
            .or_else(|| known.iter().position(|own| own.to_lowercase() == name.to_lowercase()));
        let unknown =
            || Error::query(format!("column \"{name}\" does not exist")).coded("42703").suggest(name, known).near(name);
        if found.contains(&position.ok_or_else(unknown)?) {
            return Err(Error::query(format!("column \"{name}\" is named twice")).coded("42701").near(name));
        }
        found.extend(position);
    }
    Ok(found)
}

impl Entry {
    pub fn new(name: &str, plan: Plan, body: Body, sql: &str, uses: &[Arc<Entry>]) -> Entry {
        static NEXT_ID: AtomicU32 = AtomicU32::new(1);
        let needs = uses.iter().flat_map(|used| used.needs.iter().copied().chain([used.id])).collect();
        Entry {
            id: NEXT_ID.fetch_add(1, Relaxed),
            name: name.into(),
            plan,
            body,
            declared: None,
            sql: sql.into(),
            number: None,
            uses: uses.to_vec(),
            needs,
            status: Arc::default(),
        }
    }

    /// As the same thing as an earlier one, to all that is defined by that.
    pub fn succeeding(self, old: &Entry) -> Entry {
        Entry { id: old.id, status: old.status.clone(), ..self }
    }

    pub fn is_dropped(&self) -> bool {
        self.status.dropped.load(Relaxed)
    }

    /// What plans scan it as, if it keeps rows.
    pub fn scanned(&self) -> Option<&Arc<Table>> {
        match (&self.body, &self.plan.inputs.first().unwrap_or(&self.plan).node) {
            (Body::Table(..) | Body::MaterializedView(..), Node::Scan(table, _)) => Some(table),
            _ => None,
        }
    }

    pub fn table(&self) -> Result<(&TableVersion, &Columns)> {
        let Body::Table(table, columns) = &self.body else {
            let message = format!("\"{}\" is {}, and only a stored table can be changed", self.name, self.noun());
            return Err(Error::query(message).coded("42809").near(&self.name));
        };
        Ok((table, columns))
    }

    pub fn object(&self) -> Object {
        match self.body {
            Body::External(_) | Body::Table(..) => Object::Table,
            Body::Stream(..) => Object::Stream,
            Body::View => Object::View,
            Body::MaterializedView(..) => Object::MaterializedView,
            Body::Index(..) => Object::Index,
        }
    }

    /// What it is, in a message.
    pub fn noun(&self) -> &'static str {
        match self.body {
            Body::External(_) => "a table outside Tailrace",
            Body::Table(..) => "a table",
            Body::Stream(..) => "a stream",
            Body::View => "a view",
            Body::MaterializedView(..) => "a materialized view",
            Body::Index(..) => "an index",
        }
    }

    /// Whether it is only a definition, which what is defined by it can do without.
    pub fn is_plain(&self) -> bool {
        matches!(self.body, Body::External(_) | Body::View)
    }

    pub fn arrangement(&self) -> Option<&Arc<Arrangement>> {
        match &self.body {
            Body::Table(TableVersion { arrangement, .. }, _) | Body::Index(arrangement, _) => Some(arrangement),
            Body::MaterializedView(maintained, _) => Some(&maintained.arrangement),
            _ => None,
        }
    }

    pub fn columns(&self) -> Result<&Columns> {
        match &self.body {
            Body::External(Some((_, columns))) | Body::Table(_, columns) | Body::Stream(_, columns) => Ok(columns),
            _ => Err(Error::query(format!("\"{}\" cannot be written to", self.name))
                .hint("only a stored table, a stream, or a table with a path or a topic can")
                .coded("42809")
                .near(&self.name)),
        }
    }
}

/// By lower-case name. What is taken out is returned, to be dropped once the catalog is unlocked.
#[derive(Default)]
pub struct Catalog {
    entries: BTreeMap<String, Arc<Entry>>,
    /// Whether it is stored, as SQL. Every definition then needs all that it names.
    pub is_stored: bool,
}

impl Catalog {
    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.entries.values().cloned().collect()
    }

    pub fn find(&self, name: &str) -> Option<&Arc<Entry>> {
        self.entries.get(&name.to_lowercase())
    }

    pub fn get(&self, name: &str) -> Result<Arc<Entry>> {
        self.find(name).cloned().ok_or_else(|| {
            let error = Error::query(format!("table \"{name}\" does not exist")).coded("42P01");
            match name.split_once('.') {
                Some(("system", _)) => error.suggest(name, system::NAMES),
                _ if name.contains(['.', '/']) => error.hint("to read a file, put its path in single quotes"),
                _ => error.suggest(name, self.entries.keys()),
            }
            .near(name)
        })
    }

    /// Whether it has that very entry.
    pub fn has(&self, entry: &Arc<Entry>) -> bool {
        self.find(&entry.name).is_some_and(|own| Arc::ptr_eq(own, entry))
    }

    pub fn dependents(&self, entry: &Entry) -> Vec<Arc<Entry>> {
        self.entries.values().filter(|other| other.needs.contains(&entry.id)).cloned().collect()
    }

    /// What a `CREATE` would take away, unless it is not to go ahead. `replace` is what it says to do if the name is taken.
    pub fn in_the_way(&self, name: &str, replace: Option<bool>) -> Result<Option<Vec<Arc<Entry>>>> {
        let Some(entry) = self.find(name) else { return Ok(Some(vec![])) };
        let replaces = replace.ok_or_else(|| taken(name))?;
        replaces.then(|| self.with_dependents(std::slice::from_ref(entry), false)).transpose()
    }

    /// The same for an entry that has been built.
    pub fn displaced(&self, entry: &Entry, replace: Option<bool>) -> Result<Option<Vec<Arc<Entry>>>> {
        let Some(all) = self.in_the_way(&entry.name, replace)? else { return Ok(None) };
        for used in &entry.uses {
            let is_displaced = all.iter().any(|own| own.id == used.id);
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

    /// Drops some entries, and then adds others, which may succeed those of their names.
    pub fn amend(&mut self, dropped: &[Arc<Entry>], added: Vec<Arc<Entry>>) -> Vec<Arc<Entry>> {
        let mut out = vec![];
        for entry in dropped {
            out.extend(self.entries.remove(&entry.name.to_lowercase()));
            entry.status.dropped.store(true, Relaxed);
            if let Body::Stream(stream, _) = &entry.body {
                stream.close();
            }
        }
        out.extend(added.into_iter().filter_map(|entry| self.entries.insert(entry.name.to_lowercase(), entry)));
        out
    }

    /// Some entries and their indexes, and with `cascade` all else that is defined by them.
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
