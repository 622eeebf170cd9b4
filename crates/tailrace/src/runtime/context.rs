//! What one statement runs with: its settings, its rights, its memory budget and its record in the state folder.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use tailrace_common::error::Printable;
use tailrace_common::{Error, Result};
use tailrace_connectors::Options;
use tailrace_exec::memory::{Budget, Meter};
use tailrace_plan::settings::Settings;
use tailrace_plan::source::Notify;
use tailrace_sql::{Parameters, Planner};
use tailrace_storage::Edit;

use super::activity::{QueryGuard, QueryKind};
use super::locks::{Lock, LockOwner};
use super::shared::Runtime;
use crate::access::Access;
use crate::recovery::{DurableStatement, StateFolder};

/// What a statement inherits from the session that runs it.
pub struct Caller {
    pub settings: Settings,
    pub access: Arc<Access>,
    /// The flag that stops the statement.
    pub interrupt: Arc<AtomicBool>,
    /// Receives the statement's warnings.
    pub on_warning: Notify,
    /// Receives the warnings of the jobs and views that outlast the statement.
    pub on_background_warning: Notify,
}

/// What a statement runs with.
#[derive(Clone)]
pub struct StatementContext {
    pub settings: Settings,
    pub access: Arc<Access>,
    pub budget: Budget,
    /// Passes on the statement's warnings, without repeats.
    pub notify: Notify,
    /// Receives the warnings of the jobs and views that outlast the statement.
    pub on_background_warning: Notify,
    pub guard: Arc<QueryGuard>,
    pub runtime: Arc<Runtime>,
    /// The statement as the state folder knows it, if the engine has one.
    pub durable: Option<Arc<DurableStatement>>,
    pub parameters: Arc<Parameters>,
}

impl StatementContext {
    /// Registers a statement that its caller waits for, and fixes its value of `now()`.
    pub fn new(runtime: &Arc<Runtime>, sql: &str, caller: Caller, notify: Notify) -> StatementContext {
        let Caller { mut settings, access, interrupt, on_warning, on_background_warning } = caller;
        settings.functions = runtime.functions.lock().clone();
        settings.clock_use = Default::default();
        settings.now_micros = SystemTime::now().duration_since(UNIX_EPOCH).ok().map(|since| since.as_micros() as i64);
        StatementContext {
            guard: runtime.activity.open(QueryKind::Query, None, sql, interrupt, on_warning).into(),
            budget: runtime.memory.budget(settings.memory_limit_bytes, runtime.workers.threads()),
            runtime: runtime.clone(),
            settings,
            access,
            notify,
            on_background_warning,
            durable: None,
            parameters: Arc::default(),
        }
    }

    /// Returns the context of a job that the statement leaves running. `id` is the job's id from an earlier process.
    pub fn for_background(&self, kind: QueryKind, id: Option<u64>) -> StatementContext {
        let on_warning = self.on_background_warning.clone();
        let guard = self.runtime.activity.open(kind, id, &self.guard.query.sql, Arc::default(), on_warning.clone());
        let budget = self.runtime.memory.budget(self.settings.memory_limit_bytes, self.runtime.workers.threads());
        StatementContext { budget, notify: deduplicated(on_warning), guard: guard.into(), ..self.clone() }
    }

    pub fn planner(&self) -> Planner<'_> {
        Planner { settings: &self.settings, notify: &self.notify, parameters: &self.parameters, system: None }
    }

    pub fn interrupt(&self) -> &Arc<AtomicBool> {
        &self.guard.query.interrupt
    }

    pub fn state(&self) -> Option<&Arc<StateFolder>> {
        self.runtime.state.get()
    }

    /// Fails with the refusal of an option or a hint. The first release ignored those, and a statement that it stored
    /// must still be restored, so such a statement only gets a warning.
    pub fn refuse(&self, refusal: Error) -> Result<()> {
        if !self.settings.is_legacy() {
            return Err(refusal);
        }
        (self.notify)(format!("{}; a stored statement goes on without it", refusal.message()));
        Ok(())
    }

    /// Checks the options of an external table or a `COPY`, and that the statement may reach what they name.
    pub fn table_options(&self, pairs: &[(String, String)]) -> Result<Options> {
        self.checked_options(pairs, Options::check)
    }

    /// Checks the options of a stream, and that the statement may reach what they name.
    pub fn stream_options(&self, pairs: &[(String, String)]) -> Result<Options> {
        self.checked_options(pairs, Options::check_for_stream)
    }

    fn checked_options(
        &self,
        pairs: &[(String, String)],
        check: fn(&Options) -> Result<Vec<String>>,
    ) -> Result<Options> {
        let mut options = self.access.expand(pairs)?;
        options.is_legacy = self.settings.is_legacy();
        for warning in check(&options).or_else(|refusal| self.refuse(refusal).map(|()| vec![]))? {
            (self.notify)(warning);
        }
        self.access.authorize(options)
    }

    /// Returns the options for a job that has no checkpoints.
    pub fn job_options(&self) -> tailrace_stream::Options {
        tailrace_stream::Options {
            homes: self.runtime.workers.homes.clone(),
            pool: self.runtime.workers.pool.clone(),
            budget: self.budget.clone(),
            settings: self.settings.clone(),
            notify: self.notify.clone(),
            may_be_cut_off: false,
            has_sinks: false,
            durability: None,
        }
    }

    /// Returns a meter for the rows that the statement holds until it commits.
    pub fn write_meter(&self) -> Meter {
        Meter::alone(&self.budget, "the rows that are being written".into(), "write fewer at a time")
    }

    /// Waits for a lock, for as long as the statement's settings allow.
    pub fn lock(&self, owner: &LockOwner, lock: Lock) -> Result<()> {
        owner.lock(lock, self.settings.lock_timeout, self.interrupt())
    }

    /// Keeps rows from being pushed to some streams until the result is dropped.
    pub fn lock_streams(&self, streams: &BTreeSet<u64>) -> Result<LockOwner> {
        let owner = LockOwner::new(&self.runtime.locks, false);
        streams.iter().try_for_each(|stream| self.lock(&owner, Lock::on(*stream, true))).map(|()| owner)
    }

    /// Returns how many of a table's `current` columns the statement sees. See [`DurableStatement::width`].
    pub fn width(&self, table: &str, current: usize) -> usize {
        self.durable.as_ref().map_or(current, |durable| durable.width(table, current))
    }

    /// Fails if the statement is to be stored, and could not be run again from its stored text.
    pub fn refuse_unstorable(&self) -> Result<()> {
        self.durable.as_ref().map_or(Ok(()), |durable| durable.refuse_unstorable())
    }

    /// Returns the edits that record the statement as finished. They must be committed together with its effect.
    pub fn completion_edits(&self) -> Result<Vec<Edit>> {
        self.durable.as_ref().map_or(Ok(vec![]), |durable| durable.completion_edits())
    }
}

/// Wraps a warning handler so that it gets no repeat of a recent warning, and no control characters.
pub fn deduplicated(warn: Notify) -> Notify {
    const MOST_REMEMBERED: usize = 1000;
    let given = Mutex::new(HashSet::new());
    Arc::new(move |warning| {
        let mut given = given.lock();
        if given.len() == MOST_REMEMBERED {
            given.clear();
        }
        if given.insert(warning.clone()) {
            drop(given);
            warn(Printable(&warning).to_string());
        }
    })
}
