//! The tables, streams, views and indexes that all sessions share, and how a statement finds them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use arrow::datatypes::{DataType, Fields};
use tailrace_connectors::{Declaration, Options, connect};
use tailrace_plan::expr::Expr;
use tailrace_plan::node::Plan;
use tailrace_plan::settings::Settings;
use tailrace_plan::source::Table;
use tailrace_plan::{Error, Result};
use tailrace_sql::{Object, TableName};
use tailrace_views::Arrangement;

use crate::maintained::Maintained;
use crate::session::Session;
use crate::stream::Stream;
use crate::system;

/// Something with a name.
pub struct Entry {
    pub id: u32,
    pub name: String,
    /// Its rows; for an index, its table's.
    pub plan: Plan,
    pub body: Body,
    pub sql: String,
    /// All that it is defined by, directly or not.
    needs: BTreeSet<u32>,
    /// Set when it leaves the catalog, so that its subscribers end.
    pub dropped: Arc<AtomicBool>,
}

pub enum Body {
    /// Batches, a file or the like. One with a path can be written to.
    External(Option<(Options, Columns)>),
    Table(Arc<Arrangement>, Columns),
    Stream(Arc<Stream>, Columns),
    View,
    /// With the plan of its query.
    MaterializedView(Maintained, Box<Plan>),
    /// With the entry that it is of.
    Index(Arc<Arrangement>, u32),
}

/// The columns that can be written. Those that must have a value are not nullable.
#[derive(Clone)]
pub struct Columns {
    pub fields: Fields,
    pub defaults: Vec<Expr>,
}

impl Columns {
    pub fn plain(fields: Fields) -> Columns {
        Columns { defaults: fields.iter().map(|field| Expr::null(field.data_type())).collect(), fields }
    }

    /// The positions of some, or with no names of all.
    pub fn positions(&self, names: &[String]) -> Result<Vec<usize>> {
        let known: Vec<String> = self.fields.iter().map(|field| field.name().clone()).collect();
        if names.is_empty() { Ok(Vec::from_iter(0..known.len())) } else { positions(names, &known) }
    }
}

/// Where some names, none of them twice, stand among those `known`.
pub fn positions(names: &[String], known: &[String]) -> Result<Vec<usize>> {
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
            sql: sql.into(),
            needs,
            dropped: Arc::default(),
        }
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
            Body::Table(arrangement, _) | Body::Index(arrangement, _) => Some(arrangement),
            Body::MaterializedView(maintained, _) => Some(&maintained.arrangement),
            _ => None,
        }
    }

    pub fn columns(&self) -> Result<&Columns> {
        match &self.body {
            Body::External(Some((_, columns))) | Body::Table(_, columns) | Body::Stream(_, columns) => Ok(columns),
            _ => Err(Error::query(format!("\"{}\" cannot be written to", self.name))
                .hint("only a stored table, a stream or a table with a path can")
                .coded("42809")
                .near(&self.name)),
        }
    }
}

/// By lower-case name. What is taken out is returned, to be dropped once the catalog is unlocked.
#[derive(Default)]
pub struct Catalog(BTreeMap<String, Arc<Entry>>);

impl Catalog {
    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.0.values().cloned().collect()
    }

    pub fn find(&self, name: &str) -> Option<&Arc<Entry>> {
        self.0.get(&name.to_lowercase())
    }

    pub fn get(&self, name: &str) -> Result<Arc<Entry>> {
        self.find(name).cloned().ok_or_else(|| {
            let error = Error::query(format!("table \"{name}\" does not exist")).coded("42P01");
            match name.split_once('.') {
                Some(("system", _)) => error.suggest(name, system::NAMES),
                _ if name.contains(['.', '/']) => error.hint("to read a file, put its path in single quotes"),
                _ => error.suggest(name, self.0.keys()),
            }
            .near(name)
        })
    }

    /// Whether a `CREATE` should go ahead. `replace` is what it says to do if the name is taken.
    pub fn may_create(&self, name: &str, replace: Option<bool>) -> Result<bool> {
        let taken = || {
            Error::query(format!("\"{name}\" already exists"))
                .hint("write CREATE OR REPLACE, or DROP it first")
                .coded("42P07")
                .near(name)
        };
        let Some(entry) = self.find(name) else { return Ok(true) };
        if replace.ok_or_else(taken)? {
            self.with_dependents(std::slice::from_ref(entry), false).map(|_| true)
        } else {
            Ok(false)
        }
    }

    pub fn insert(&mut self, entry: Arc<Entry>, replace: Option<bool>, uses: &[Arc<Entry>]) -> Result<Vec<Arc<Entry>>> {
        if !self.may_create(&entry.name, replace)? {
            return Ok(vec![entry]);
        }
        let is_lost = |used: &&Arc<Entry>| {
            used.dropped.load(Relaxed) || (used.name.eq_ignore_ascii_case(&entry.name) && !used.is_plain())
        };
        if let Some(lost) = uses.iter().find(is_lost).filter(|_| !matches!(entry.body, Body::Table(..))) {
            return Err(
                Error::query(format!("\"{}\" needs \"{}\", which would be gone", entry.name, lost.name)).coded("2BP01")
            );
        }
        let replaced = self.remove(&Vec::from_iter(self.find(&entry.name).cloned()), false)?;
        self.0.insert(entry.name.to_lowercase(), entry);
        Ok(replaced)
    }

    pub fn remove(&mut self, entries: &[Arc<Entry>], cascade: bool) -> Result<Vec<Arc<Entry>>> {
        let all = self.with_dependents(entries, cascade)?;
        for entry in &all {
            self.0.remove(&entry.name.to_lowercase());
            entry.dropped.store(true, Relaxed);
            if let Body::Stream(stream, _) = &entry.body {
                stream.close();
            }
        }
        Ok(all)
    }

    /// Some entries and their indexes, and with `cascade` all else that is defined by them.
    fn with_dependents(&self, entries: &[Arc<Entry>], cascade: bool) -> Result<Vec<Arc<Entry>>> {
        let mut all = entries.to_vec();
        for other in self.0.values().filter(|other| !entries.iter().any(|entry| entry.id == other.id)) {
            let binds = |entry: &&Arc<Entry>| {
                other.needs.contains(&entry.id) && (cascade || !(entry.is_plain() && other.is_plain()))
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

/// Opens the table that a declaration describes.
pub fn open(
    name: &str,
    fields: Option<Fields>,
    options: Options,
    settings: &Settings,
    session: &Session,
) -> Result<Table> {
    let (access, interrupt) = (session.access.clone(), session.interrupt.clone());
    let allows = Arc::new(move |path: &std::path::Path| access.allows(path));
    let connection = connect(Declaration { fields, options, zone: settings.zone, interrupt, allows })?;
    Ok(Table { policy: connection.policy, ..Table::new(name, connection.fields, connection.source) })
}

/// The catalog as one statement sees it. A path that it names twice is one table.
pub struct Resolver<'a> {
    session: &'a Session,
    settings: &'a Settings,
    paths: HashMap<String, Plan>,
    /// The entries that it has named.
    pub used: Vec<Arc<Entry>>,
    /// The types that its parameters should have.
    pub parameters: HashMap<usize, DataType>,
}

impl<'a> Resolver<'a> {
    pub fn new(session: &'a Session, settings: &'a Settings) -> Resolver<'a> {
        Resolver { session, settings, paths: HashMap::new(), used: vec![], parameters: HashMap::new() }
    }

    fn path(&self, name: &str, path: &str) -> Result<Plan> {
        self.session.access.check(path)?;
        Ok(Plan::scan(Arc::new(open(name, None, Options::path(path), self.settings, self.session)?)))
    }

    /// Standard input has columns only as long as it is not read twice.
    fn stdin(&self) -> Result<Plan> {
        let mut stdin = self.session.stdin.lock();
        match &*stdin {
            Some(plan) => Ok(plan.clone()),
            None => Ok(stdin.insert(self.path("stdin", "-")?).clone()),
        }
    }
}

impl tailrace_sql::Catalog for Resolver<'_> {
    fn table(&mut self, name: &TableName) -> Result<Plan> {
        let name = match name {
            TableName::Named(name) => name,
            TableName::Path(path) if path == "-" => return self.stdin(),
            TableName::Path(path) => {
                if !self.paths.contains_key(path) {
                    self.paths.insert(path.clone(), self.path(path, path)?);
                }
                return Ok(self.paths[path].clone());
            }
        };
        let found = self.session.shared.catalog.lock().get(name);
        match found {
            Ok(entry) if entry.object() == Object::Index => {
                Err(Error::query(format!("\"{name}\" is an index")).coded("42809").near(name))
            }
            Ok(entry) => Ok(self.used.push_mut(entry).plan.clone()),
            Err(_) if name == "stdin" => self.stdin(),
            Err(error) => match self.session.attached.lock().get(name) {
                Some(plan) => Ok(plan.clone()),
                None => system::table(name, &self.session.shared).unwrap_or(Err(error)),
            },
        }
    }

    fn expect(&mut self, parameter: usize, ty: DataType) {
        self.parameters.insert(parameter, ty);
    }
}
