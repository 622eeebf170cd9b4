//! A session's tables and views.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arrow::datatypes::Fields;
use tailrace_connectors::{Declaration, Options, connect};
use tailrace_plan::node::Plan;
use tailrace_plan::settings::Settings;
use tailrace_plan::source::Table;
use tailrace_plan::{Error, Result};
use tailrace_sql::TableName;

/// A table or a view.
pub struct Entry {
    pub plan: Plan,
    /// For a table that can be written to, its options and its stored columns.
    pub sink: Option<(Options, Fields)>,
}

#[derive(Default)]
pub struct Catalog {
    /// By lower-case name.
    entries: BTreeMap<String, Entry>,
    /// Standard input, once a query has named it: it has columns only as long as it is not read twice.
    stdin: Option<Plan>,
}

impl Catalog {
    /// Whether a `CREATE` should go ahead. `replace` is what it says to do if the name is taken.
    pub fn may_create(&self, name: &str, replace: Option<bool>) -> Result<bool> {
        let taken = || {
            Error::query(format!("\"{name}\" already exists"))
                .hint("write CREATE OR REPLACE, or DROP it first")
                .near(name)
        };
        if self.entries.contains_key(&name.to_lowercase()) { replace.ok_or_else(taken) } else { Ok(true) }
    }

    pub fn insert(&mut self, name: &str, entry: Entry) {
        self.entries.insert(name.to_lowercase(), entry);
    }

    pub fn remove(&mut self, name: &str) -> Result<()> {
        self.get(name)?;
        self.entries.remove(&name.to_lowercase());
        Ok(())
    }

    pub fn get(&self, name: &str) -> Result<&Entry> {
        self.entries.get(&name.to_lowercase()).ok_or_else(|| {
            let error =
                Error::query(format!("table \"{name}\" does not exist")).suggest(name, self.entries.keys()).near(name);
            if name.contains(['.', '/']) { error.hint("to read a file, put its path in single quotes") } else { error }
        })
    }
}

/// Opens the table that a declaration describes.
pub fn open(
    name: &str,
    fields: Option<Fields>,
    options: Options,
    settings: &Settings,
    interrupt: &Arc<AtomicBool>,
) -> Result<Table> {
    let connection = connect(Declaration { fields, options, zone: settings.zone, interrupt: interrupt.clone() })?;
    Ok(Table {
        name: name.into(),
        fields: connection.fields,
        source: connection.source,
        watermark: None,
        key: vec![],
        policy: connection.policy,
    })
}

/// The catalog as one statement sees it. A path that it names twice is one table.
pub struct Resolver<'a> {
    pub catalog: &'a mut Catalog,
    pub settings: &'a Settings,
    pub interrupt: &'a Arc<AtomicBool>,
    pub paths: HashMap<String, Plan>,
}

impl Resolver<'_> {
    fn path(&self, name: &str, path: &str) -> Result<Plan> {
        Ok(Plan::scan(Arc::new(open(name, None, Options::path(path), self.settings, self.interrupt)?)))
    }
}

impl tailrace_sql::Catalog for Resolver<'_> {
    fn table(&mut self, name: &TableName) -> Result<Plan> {
        match name {
            TableName::Named(name) if name != "stdin" || self.catalog.entries.contains_key(name) => {
                Ok(self.catalog.get(name)?.plan.clone())
            }
            TableName::Path(path) if path != "-" => {
                if !self.paths.contains_key(path) {
                    self.paths.insert(path.clone(), self.path(path, path)?);
                }
                Ok(self.paths[path].clone())
            }
            _ => match &self.catalog.stdin {
                Some(plan) => Ok(plan.clone()),
                None => Ok(self.catalog.stdin.insert(self.path("stdin", "-")?).clone()),
            },
        }
    }
}
