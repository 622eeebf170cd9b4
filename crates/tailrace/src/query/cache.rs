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
use tailrace_sql::{Located, Parameter, Query, Script, Statement};

use super::resolver::Resolver;
use crate::catalog::{Entry, EntryStatus};
use crate::runtime::context::StatementContext;

/// The estimated memory that each of the two caches may take.
const CACHE_BYTES: u64 = 16 << 20;
/// The estimated memory of a typical query in either cache.
const TYPICAL_BYTES: u64 = 32 << 10;
/// The estimated memory that each byte of a query's text takes as tokens and trees.
const BYTES_PER_TEXT_BYTE: usize = 128;
/// The estimated memory of one column of one node of a plan.
const BYTES_PER_COLUMN: usize = 256;

/// A script that is one `SELECT`, and that statement.
type ParsedQuery = (Arc<Script>, Arc<Located>);

/// The recent queries of all sessions of an engine.
pub struct QueryCache {
    /// Scripts that are one `SELECT`, by their name and their text.
    scripts: Cache<(String, String), ParsedQuery, EstimatedBytes>,
    plans: Cache<PlanKey, Arc<CachedPlan>, EstimatedBytes>,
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
        if let [query @ Located { statement: Statement::Select(_), has_secret: false, .. }] = &statements[..] {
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
        let key = PlanKey {
            sql: sql.into(),
            values: context.parameters.values().into(),
            settings: Settings { now_micros: None, ..context.settings.clone() },
            has_system_catalog: tables.system.is_some(),
        };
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
        let is_for_one_run = resolver.has_looked_outside
            || has_warned.load(Relaxed)
            || context.settings.clock_use.is_recorded()
            || tables.system.is_some_and(|system| system.is_used())
            || plan.is_unbounded();
        if !is_for_one_run {
            let entries = resolver.used.iter().map(NamedEntry::new).collect();
            self.plans.insert(key, Arc::new(CachedPlan { plan: plan.clone(), entries }));
        }
        tables.used = resolver.used;
        Ok(plan)
    }

    /// Removes the plans of entries that have been dropped. They are never used again, and may hold a table's batches.
    pub fn release_dropped(&self) {
        self.plans.retain(|_, cached| !cached.entries.iter().any(|named| named.status.dropped.load(Relaxed)));
    }

    /// Removes every plan, and so releases the tables and the users' functions that plans hold.
    pub fn release_all(&self) {
        self.plans.clear();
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
