//! A statement's settings, its share of memory, its account and its place in the state folder.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tailrace_common::{Error, Result};
use tailrace_plan::settings::Settings;
use tailrace_plan::source::Notify;
use tailrace_sql::Planner;
use tailrace_storage::{Edit, Ticket};
use tailrace_stream::{Budget, Options};

use crate::recovery::DurableStatement;
use crate::runtime::activity::{QueryGuard, QueryKind};
use crate::session::{Runtime, once};

/// What a statement runs with.
#[derive(Clone)]
pub struct StatementContext {
    pub settings: Settings,
    pub budget: Budget,
    pub notify: Notify,
    /// Where the warnings go of what outlasts the statement.
    pub lasting: Notify,
    pub guard: Arc<QueryGuard>,
    pub runtime: Arc<Runtime>,
    /// If the engine has a state folder.
    pub durable: Option<Arc<DurableStatement>>,
}

impl StatementContext {
    pub fn planner(&self) -> Planner<'_> {
        Planner { settings: &self.settings, notify: &self.notify }
    }

    /// Fails with the refusal of an option or a hint. A statement that was stored when those were passed over must
    /// still be restored, and so it only gets a warning.
    pub fn refuse(&self, refusal: Error) -> Result<()> {
        if !self.settings.is_legacy() {
            return Err(refusal);
        }
        (self.notify)(format!("{}; a stored statement goes on without it", refusal.message()));
        Ok(())
    }

    pub fn interrupt(&self) -> &Arc<AtomicBool> {
        &self.guard.query.interrupt
    }

    pub fn options(&self) -> Options {
        let (homes, settings, notify) =
            (self.runtime.workers.homes.clone(), self.settings.clone(), self.notify.clone());
        Options { homes, budget: self.budget.clone(), settings, notify, may_be_cut_off: false, durability: None }
    }

    /// As [`DurableStatement::width`].
    pub fn width(&self, name: &str, now: usize) -> usize {
        self.durable.as_ref().map_or(now, |durable| durable.width(name, now))
    }

    /// What is committed with the statement's effect.
    pub fn completion_edits(&self) -> Result<Vec<Edit>> {
        self.durable.as_ref().map_or(Ok(vec![]), |durable| durable.completion_edits())
    }

    /// Has the state folder, if there is one, forget some numbers, and then make some edits and the statement's marks.
    pub fn log(&self, forgotten: &[u64], edits: Vec<Edit>) -> Result<Option<Ticket>> {
        self.runtime
            .state
            .get()
            .map(|state| state.forget(forgotten, [edits, self.completion_edits()?].concat()))
            .transpose()
    }

    /// Returns when a commit is on the disk.
    pub fn sync(&self, ticket: Option<Ticket>) -> Result<()> {
        self.runtime.state.get().zip(ticket).map_or(Ok(()), |(state, ticket)| state.store.sync(ticket))
    }

    /// For what the statement leaves running, which may have had an id before.
    pub fn lasting(&self, kind: QueryKind, id: Option<u64>) -> StatementContext {
        let guard = self.runtime.activity.open(kind, id, &self.guard.query.sql, Arc::default(), self.lasting.clone());
        let budget = self.runtime.memory.budget(&self.settings, self.runtime.workers.threads());
        StatementContext { budget, notify: once(self.lasting.clone()), guard: guard.into(), ..self.clone() }
    }
}
