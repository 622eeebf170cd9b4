//! Resolves the table names of a statement to plans.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_connectors::Options;
use tailrace_expr::Expr;
use tailrace_plan::job::Job;
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::source::{Coverage, ScanFilter, Source};
use tailrace_sql::{Object, Planner, Query, SystemCatalog, TableName};

use crate::catalog::declared::stored_table;
use crate::catalog::{Entry, SessionId};
use crate::runtime::context::StatementContext;
use crate::tables::external::{completed_within, open};

/// The names that a statement can use.
pub trait Namespace {
    /// Returns the session whose temporary entries are among the names, if any.
    fn session(&self) -> Option<SessionId>;

    /// Returns the entry of a name, after restoring it from the state folder if need be.
    fn entry(&self, name: &str) -> Result<Arc<Entry>>;

    /// Restores an entry and all that depends on it, for a statement that is about to change or drop it.
    fn restore_with_dependents(&self, name: &str);

    /// Returns a table that is not in the catalog, such as a system table, if there is one of that name.
    fn virtual_table(&self, name: &str) -> Option<Result<Plan>>;

    /// Returns where the plan of standard input is kept once its columns have been inferred.
    fn stdin(&self) -> &Mutex<Option<Plan>>;
}

/// The catalog as one statement sees it. A path that the statement names twice is opened once.
pub struct Resolver<'a> {
    pub names: &'a dyn Namespace,
    pub context: &'a StatementContext,
    paths: HashMap<String, Plan>,
    /// The entries that the statement has named so far.
    pub used: Vec<Arc<Entry>>,
    /// Whether the statement has named a table that is not in the catalog, or has searched a table's files for columns.
    has_looked_outside: bool,
    /// The front end's tables and functions, which [`Resolver::plan_result`] lets a query use.
    pub system: Option<&'a dyn SystemCatalog>,
    /// While a query's filters are not known yet, the partitioned sources whose search for columns has been put off.
    put_off: Option<Vec<Arc<dyn Source>>>,
    /// The filters that the query has on those sources.
    filters: Vec<(Arc<dyn Source>, ScanFilter)>,
}

impl<'a> Resolver<'a> {
    pub fn new(names: &'a dyn Namespace, context: &'a StatementContext) -> Resolver<'a> {
        Resolver {
            names,
            context,
            paths: HashMap::new(),
            used: vec![],
            has_looked_outside: false,
            system: None,
            put_off: None,
            filters: vec![],
        }
    }

    /// Plans a query that runs now, and whose result a user sees.
    ///
    /// A `*` has a table's files searched for the columns that its sample missed. So that only the partition folders
    /// which the query reads are searched, such a query is first planned with the sampled columns, to learn its
    /// filters.
    pub fn plan_result(&mut self, query: &Query) -> Result<Plan> {
        let context = self.context;
        let planner = Planner { system: self.system, ..context.planner() };
        let used_before = self.used.len();
        self.put_off = Some(vec![]);
        let first = planner.query(query, self);
        let put_off = self.put_off.take().unwrap_or_default();
        if put_off.is_empty() {
            return typed(first?);
        }
        // A query that cannot be planned so, as when it names a column that the sample missed, has all the files
        // searched.
        if let Ok(job) = first.and_then(|plan| Job::new(&[plan], &context.settings)) {
            self.filters = put_off.into_iter().map(|source| (source.clone(), job.filter_of(&source))).collect();
        }
        self.used.truncate(used_before);
        let second = planner.query(query, self);
        self.filters.clear();
        typed(second?)
    }

    /// Returns true if what has been planned depends on more than its text, its settings and the entries that it names.
    pub fn is_for_one_run(&self) -> bool {
        self.has_looked_outside
            || self.context.settings.clock_use.is_recorded()
            || self.system.is_some_and(|system| system.is_used())
    }

    fn path(&self, name: &str, path: &str) -> Result<Plan> {
        self.context.access.check(path)?;
        let mut options = Options::path(path);
        options.is_legacy = self.context.settings.is_legacy();
        Ok(Plan::scan(Arc::new(open(name, None, options, self.context)?.0)))
    }

    /// Returns the plan of standard input. Its columns are inferred only once, since the sample cannot be read again.
    fn stdin(&self) -> Result<Plan> {
        let mut stdin = self.names.stdin().lock();
        match &*stdin {
            Some(plan) => plan.clone().in_zone(self.context.settings.zone),
            None => Ok(stdin.insert(self.path("stdin", "-")?).clone()),
        }
    }
}

impl tailrace_sql::Catalog for Resolver<'_> {
    fn table(&mut self, name: &TableName) -> Result<Plan> {
        self.has_looked_outside |= matches!(name, TableName::Path(_));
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
        match self.names.entry(name) {
            Ok(entry) if entry.object() == Object::Index => {
                Err(Error::query(format!("\"{name}\" is an index")).coded("42809").near(name))
            }
            Ok(entry) if entry.is_plain() => self.used.push_mut(entry).rows(self.context),
            Ok(entry) => {
                let plan = self.used.push_mut(entry).rows(self.context)?;
                let columns = plan.named(0..self.context.width(name, plan.columns.len()));
                Ok(plan.project(columns))
            }
            Err(error) => {
                let table = if name == "stdin" { Some(self.stdin()) } else { self.names.virtual_table(name) };
                self.has_looked_outside |= table.is_some();
                table.unwrap_or(Err(error))?.in_zone(self.context.settings.zone)
            }
        }
    }

    fn complete(
        &mut self,
        name: &TableName,
        plan: &Plan,
        coverage: Coverage,
        first_rows: Option<usize>,
    ) -> Result<Option<Plan>> {
        let entry = if let TableName::Named(name) = name { self.names.entry(name).ok() } else { None };
        let declared =
            entry.as_ref().and_then(|entry| entry.declared.as_ref()).filter(|declared| declared.is_external());
        let is_input = declared.is_some() || (entry.is_none() && matches!(plan.node, Node::Scan(..)));
        if !is_input || !stored_table(plan).source.is_sampled() || self.context.settings.is_legacy() {
            return Ok(None);
        }
        self.has_looked_outside = true;
        let source = &stored_table(plan).source;
        if let Some(put_off) = self.put_off.as_mut().filter(|_| source.is_partitioned()) {
            put_off.push(source.clone());
            return Ok(None);
        }
        let filter =
            self.filters.iter().find(|(known, _)| Arc::ptr_eq(known, source)).map(|(_, filter)| filter.clone());
        let mut table = completed_within(stored_table(plan), first_rows, &filter.unwrap_or_default(), self.context)?;
        // Rows past those that have been searched may have any field, and are in no result.
        if first_rows.is_none() || table.source.is_unbounded() || !table.source.is_repeatable() {
            table.policy.coverage = coverage;
        }
        Ok(Some(match declared {
            Some(declared) => declared.plan(&table, self.context)?,
            None => Plan::scan(table.into()).in_zone(self.context.settings.zone)?,
        }))
    }
}

/// Gives each column of bare NULLs the type TEXT, and fails if the result has no column.
pub fn typed(plan: Plan) -> Result<Plan> {
    if plan.columns.is_empty() {
        return Err(Error::query("the query selects no column"));
    }
    let with_type = |(name, value): (String, Expr)| {
        (name, if value.ty == DataType::Null { Expr::null(&DataType::Utf8) } else { value })
    };
    let outputs = plan.named(0..plan.columns.len()).into_iter().map(with_type).collect();
    Ok(plan.project(outputs))
}
