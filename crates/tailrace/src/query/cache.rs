//! Keeps the parsed text and the logical plans of recent queries, so that one which is run again is not parsed or
//! bound again. The optimiser still runs each time, with fresh estimates, and machine code has a cache of its own.
//!
//! A plan is a function of the statement's text, its parameters, the settings, and the entries that its names mean. The
//! first three are the key, and the names are resolved again at each hit. So no change has to invalidate anything for
//! answers to be right. A plan is not kept if it depends on anything else, such as `now()` or the contents of a file
//! that it names by path. A plan has no rows: tables are read when it starts.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tailrace_common::Result;
use tailrace_plan::node::Plan;
use tailrace_plan::settings::Settings;
use tailrace_sql::{Located, Parameter, Placeholder, Query, Script, Statement, TableName};
use tailrace_views::row::Row;

use super::point::{PointQuery, values_of};
use super::resolver::Resolver;
use crate::catalog::{Entry, EntryStatus};
use crate::runtime::context::StatementContext;

/// The estimated memory that each cache may take.
const CACHE_BYTES: u64 = 16 << 20;
/// The estimated memory of a typical query in any cache.
const TYPICAL_BYTES: u64 = 32 << 10;
/// The estimated memory that each byte of a query's text takes as tokens and trees.
const BYTES_PER_TEXT_BYTE: usize = 128;
/// The estimated memory of one column of one node of a plan.
const BYTES_PER_COLUMN: usize = 256;
/// The most lists of types for which a statement keeps a generic plan.
const MOST_VARIANTS: usize = 32;

/// A script that is one `SELECT` or one statement with parameters, and that statement.
type ParsedQuery = (Arc<Script>, Arc<Located>);

/// The recent queries of all sessions of an engine.
pub struct QueryCache {
    /// Such scripts by their name and their text.
    scripts: Cache<(String, String), ParsedQuery, EstimatedBytes>,
    plans: Cache<PlanKey, Arc<CachedPlan>, EstimatedBytes>,
    /// The plans that serve all values of their parameters. Their keys have no values, only the declared types.
    generic: Cache<PlanKey, Arc<GenericPlans>, EstimatedBytes>,
}

/// All that a plan depends on, but for the entries that it names.
#[derive(Clone, PartialEq, Eq, Hash)]
struct PlanKey {
    sql: String,
    values: Arc<[Parameter]>,
    /// The statement's settings, with the users' functions, and without its time.
    settings: Settings,
    /// Whether the names of a front end's catalog were in scope.
    has_system_catalog: bool,
}

struct CachedPlan {
    plan: Plan,
    entries: Vec<NamedEntry>,
}

/// What has come of planning a statement for all values of its parameters.
struct GenericPlans {
    entries: Vec<NamedEntry>,
    /// One for each list of types that the values have had.
    variants: Vec<Arc<Variant>>,
}

/// A statement's placeholders, and the point query that it is with those, if it is one.
type Variant = (Vec<Placeholder>, Option<Arc<PointQuery>>);

/// An entry that a plan was made from. The cache does not keep it alive.
struct NamedEntry {
    name: String,
    entry: Weak<Entry>,
    status: Arc<EntryStatus>,
}

impl Default for QueryCache {
    fn default() -> QueryCache {
        let items = (CACHE_BYTES / TYPICAL_BYTES) as usize;
        QueryCache {
            scripts: Cache::with_weighter(items, CACHE_BYTES, EstimatedBytes),
            plans: Cache::with_weighter(items, CACHE_BYTES, EstimatedBytes),
            generic: Cache::with_weighter(items, CACHE_BYTES, EstimatedBytes),
        }
    }
}

impl QueryCache {
    /// Parses a script, which messages call `name`.
    pub fn parse(&self, name: &str, sql: &str) -> Result<(Arc<Script>, Vec<Located>)> {
        let key = (name.to_owned(), sql.to_owned());
        if let Some((script, query)) = self.scripts.get(&key) {
            return Ok((script, vec![Located::clone(&query)]));
        }
        let (script, statements) = Script::parse(name, sql)?;
        let script = Arc::new(script);
        if let [query @ Located { has_secret: false, .. }] = &statements[..]
            && (matches!(query.statement, Statement::Select(_)) || query.has_parameters)
        {
            self.scripts.insert(key, (script.clone(), query.clone().into()));
        }
        Ok((script, statements))
    }

    /// Plans a `SELECT`, and leaves the entries that it names in `tables`. `sql` must be its whole text, with no stars
    /// in the place of a secret.
    pub fn plan(&self, sql: &str, query: &Query, tables: &mut Resolver) -> Result<Plan> {
        let context = tables.context;
        // A query of a resumable script is planned against the tables as an earlier run saw them.
        if context.durable.as_ref().is_some_and(|durable| durable.is_in_script()) {
            return tables.plan_result(query);
        }
        let key = PlanKey::new(sql, context.parameters.values().into(), tables);
        if let Some(cached) = self.plans.get(&key)
            && let Some(used) = cached.entries.iter().map(|named| named.resolve(tables)).collect()
        {
            tables.used = used;
            return Ok(cached.plan.clone());
        }

        // A plan that comes with a warning is made again each time, so that the user gets the warning each time.
        let has_warned = Arc::new(AtomicBool::new(false));
        let (flag, notify) = (has_warned.clone(), context.notify.clone());
        let notify = Arc::new(move |warning| {
            flag.store(true, Relaxed);
            notify(warning)
        });
        let watched = StatementContext { notify, ..context.clone() };
        let mut resolver = Resolver::new(tables.names, &watched);
        resolver.system = tables.system;
        let plan = resolver.plan_result(query)?;
        if !(resolver.is_for_one_run() || has_warned.load(Relaxed) || plan.is_unbounded()) {
            let entries = resolver.used.iter().map(NamedEntry::new).collect();
            self.plans.insert(key, Arc::new(CachedPlan { plan: plan.clone(), entries }));
        }
        tables.used = resolver.used;
        Ok(plan)
    }

    /// Returns a statement as a point query with the values of its placeholders, if it is one. `plan` plans it, and
    /// `sql` is as for [`QueryCache::plan`].
    pub fn point(
        &self,
        (statement, sql): (&Statement, &str),
        tables: &Resolver,
        plan: impl FnOnce(&mut Resolver) -> Result<Plan>,
    ) -> Option<(Arc<PointQuery>, Vec<Row>)> {
        let context = tables.context;
        if context.parameters.values().is_empty() || context.durable.as_ref().is_some_and(|it| it.is_in_script()) {
            return None;
        }
        let declared = context.parameters.values().iter().map(|value| Parameter { text: None, ty: value.ty.clone() });
        let key = PlanKey::new(sql, declared.collect(), tables);
        let is_current = |known: &Arc<GenericPlans>| known.entries.iter().all(|named| named.resolve(tables).is_some());
        let known = self.generic.get(&key).filter(is_current);
        let variants = known.as_ref().map_or(&[][..], |known| &known.variants);
        if let Some((point, values)) = variants.iter().find_map(|it| Some((&it.1, values_of(&it.0, context)?))) {
            return Some((point.clone()?, values));
        }
        let has_warned = Arc::<AtomicBool>::default();
        let flag = has_warned.clone();
        let (parameters, notify) = (context.parameters.generic().into(), Arc::new(move |_| flag.store(true, Relaxed)));
        let settings = Settings { clock_use: Default::default(), ..context.settings.clone() };
        let generic = StatementContext { parameters, notify, settings, ..context.clone() };
        let mut resolver = Resolver::new(tables.names, &generic);
        resolver.system = tables.system;
        // Planning a query of files may take long, and cannot give a point query.
        let is_kept = |name: &TableName| match name {
            TableName::Named(name) => tables.names.entry(name).is_ok_and(|entry| entry.plan.changes()),
            TableName::Path(_) => false,
        };
        let plan =
            matches!(&statement.tables()[..], [only] if is_kept(only)).then(|| plan(&mut resolver).ok()).flatten();
        let placeholders = generic.parameters.placeholders();
        let are_stored = !matches!(statement, Statement::Select(_));
        let plan = plan.filter(|_| !has_warned.load(Relaxed) && !resolver.is_for_one_run());
        let compile = |plan: Plan| match statement {
            Statement::Insert(_) => PointQuery::of_values(&plan, &placeholders, context),
            _ => PointQuery::new(&plan, &placeholders, are_stored, context),
        };
        let point = plan.and_then(compile).map(Arc::new);
        let values = values_of(&placeholders, context)?;
        let earlier = variants.iter().take(MOST_VARIANTS - 1).cloned();
        let variants = [Arc::new((placeholders, point.clone()))].into_iter().chain(earlier).collect();
        let entries = resolver.used.iter().map(NamedEntry::new).collect();
        self.generic.insert(key, Arc::new(GenericPlans { entries, variants }));
        Some((point?, values))
    }

    /// Removes the plans that a change to the catalog has outdated. Those of dropped entries may hold a table's batches,
    /// and a new index may make a point query of a statement that was none.
    pub fn release_outdated(&self) {
        self.generic.clear();
        self.plans.retain(|_, cached| !cached.entries.iter().any(|named| named.status.dropped.load(Relaxed)));
    }

    /// Removes every plan, and so releases the tables and the users' functions that plans hold.
    pub fn release_all(&self) {
        self.plans.clear();
        self.generic.clear();
    }
}

impl PlanKey {
    fn new(sql: &str, values: Arc<[Parameter]>, tables: &Resolver) -> PlanKey {
        let settings = Settings { now_micros: None, ..tables.context.settings.clone() };
        PlanKey { sql: sql.into(), values, settings, has_system_catalog: tables.system.is_some() }
    }
}

impl NamedEntry {
    fn new(entry: &Arc<Entry>) -> NamedEntry {
        NamedEntry { name: entry.name.clone(), entry: Arc::downgrade(entry), status: entry.status.clone() }
    }

    /// Returns the entry, if its name still means this very version of it to a statement.
    fn resolve(&self, tables: &Resolver) -> Option<Arc<Entry>> {
        tables.names.entry(&self.name).ok().filter(|entry| Arc::as_ptr(entry) == self.entry.as_ptr())
    }
}

#[derive(Clone)]
struct EstimatedBytes;

impl<V> Weighter<(String, String), V> for EstimatedBytes {
    fn weight(&self, (name, sql): &(String, String), _: &V) -> u64 {
        (name.len() + sql.len() * BYTES_PER_TEXT_BYTE) as u64
    }
}

impl Weighter<PlanKey, Arc<GenericPlans>> for EstimatedBytes {
    fn weight(&self, key: &PlanKey, plans: &Arc<GenericPlans>) -> u64 {
        (key.sql.len() * BYTES_PER_TEXT_BYTE * plans.variants.len()) as u64
    }
}

impl Weighter<PlanKey, Arc<CachedPlan>> for EstimatedBytes {
    fn weight(&self, key: &PlanKey, cached: &Arc<CachedPlan>) -> u64 {
        fn columns(plan: &Plan) -> usize {
            plan.columns.len() + plan.inputs.iter().map(columns).sum::<usize>()
        }
        // A value is held as the key's text, and as a literal or a set in the plan.
        let values: usize = key.values.iter().filter_map(|value| value.text.as_ref()).map(|text| 8 * text.len()).sum();
        (key.sql.len() * BYTES_PER_TEXT_BYTE + values + columns(&cached.plan) * BYTES_PER_COLUMN) as u64
    }
}
