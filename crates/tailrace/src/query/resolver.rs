//! How a statement finds its tables.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Fields};
use tailrace_common::{Error, Result};
use tailrace_connectors::{Declaration, Options, connect};
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::settings::Settings;
use tailrace_plan::source::{ColumnSearch, Coverage, Table};
use tailrace_sql::{Object, TableName};

use crate::catalog::Entry;
use crate::catalog::declared::stored_table;
use crate::runtime::context::StatementContext;
use crate::session::{Session, system};

/// Opens the table that a declaration describes, and says whether its rows are changes.
pub fn open(
    name: &str,
    fields: Option<Fields>,
    options: Options,
    settings: &Settings,
    session: &Session,
) -> Result<(Table, bool)> {
    let (access, interrupt, notify) = (session.access.clone(), session.interrupt(), session.notifier());
    let allows = Arc::new(move |path: &std::path::Path| access.allows(path));
    let connection = connect(Declaration { fields, options, zone: settings.zone, interrupt, notify, allows })?;
    Ok((
        Table { policy: connection.policy, ..Table::new(name, connection.fields, connection.source) },
        connection.is_changelog,
    ))
}

/// Returns a table whose columns were inferred with all that its files have, if it ends and can be read twice.
pub fn completed(table: &Table, first_rows: Option<usize>, context: &StatementContext) -> Result<Table> {
    let census =
        ColumnSearch { threads: context.runtime.workers.threads(), first_rows, interrupt: context.interrupt() };
    let can_search = table.source.is_repeatable() && !table.source.is_unbounded();
    Ok(match can_search.then(|| table.source.with_all_columns(&census)).transpose()?.flatten() {
        Some((fields, source)) => Table { fields, source, ..table.clone() },
        None => table.clone(),
    })
}

/// The catalog as one statement sees it. A path that it names twice is one table.
pub struct Resolver<'a> {
    session: &'a Session,
    context: &'a StatementContext,
    paths: HashMap<String, Plan>,
    /// The entries that it has named.
    pub used: Vec<Arc<Entry>>,
    /// The types that its parameters should have.
    pub parameters: HashMap<usize, DataType>,
}

impl<'a> Resolver<'a> {
    pub fn new(session: &'a Session, context: &'a StatementContext) -> Resolver<'a> {
        Resolver { session, context, paths: HashMap::new(), used: vec![], parameters: HashMap::new() }
    }

    fn path(&self, name: &str, path: &str) -> Result<Plan> {
        self.session.access.check(path)?;
        let mut options = Options::path(path);
        options.is_legacy = self.context.settings.is_legacy();
        Ok(Plan::scan(Arc::new(open(name, None, options, &self.context.settings, self.session)?.0)))
    }

    /// Standard input has columns only as long as it is not read twice.
    fn stdin(&self) -> Result<Plan> {
        let mut stdin = self.session.stdin.lock();
        match &*stdin {
            Some(plan) => plan.clone().in_zone(self.context.settings.zone),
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
        match self.session.entry(name) {
            Ok(entry) if entry.object() == Object::Index => {
                Err(Error::query(format!("\"{name}\" is an index")).coded("42809").near(name))
            }
            Ok(entry) if entry.is_plain() => self.used.push_mut(entry).rows(self.session, self.context),
            Ok(entry) => {
                let plan = self.used.push_mut(entry).rows(self.session, self.context)?;
                let columns = plan.named(0..self.context.width(name, plan.columns.len()));
                Ok(plan.project(columns))
            }
            Err(_) if name == "stdin" => self.stdin(),
            Err(error) => match self.session.attached.lock().get(name) {
                Some(plan) => plan.clone().in_zone(self.context.settings.zone),
                None => {
                    system::table(name, &self.session.shared).unwrap_or(Err(error))?.in_zone(self.context.settings.zone)
                }
            },
        }
    }

    fn complete(
        &mut self,
        name: &TableName,
        plan: &Plan,
        coverage: Coverage,
        first_rows: Option<usize>,
    ) -> Result<Option<Plan>> {
        let entry = if let TableName::Named(name) = name { self.session.entry(name).ok() } else { None };
        let declared =
            entry.as_ref().and_then(|entry| entry.declared.as_ref()).filter(|declared| declared.is_external());
        let is_input = declared.is_some() || (entry.is_none() && matches!(plan.node, Node::Scan(..)));
        if !is_input || !stored_table(plan).source.is_sampled() || self.context.settings.is_legacy() {
            return Ok(None);
        }
        let mut table = completed(stored_table(plan), first_rows, self.context)?;
        // Rows past those that have been searched may have any field, and are in no result.
        if first_rows.is_none() || table.source.is_unbounded() || !table.source.is_repeatable() {
            table.policy.coverage = coverage;
        }
        Ok(Some(match declared {
            Some(declared) => declared.plan(&table, self.session, self.context)?,
            None => Plan::scan(table.into()).in_zone(self.context.settings.zone)?,
        }))
    }

    fn expect(&mut self, parameter: usize, ty: DataType) {
        self.parameters.insert(parameter, ty);
    }
}
