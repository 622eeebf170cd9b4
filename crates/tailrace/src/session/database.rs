//! What all the sessions of an engine share.

use std::sync::Arc;

use tailrace_common::{Error, Result};
use tailrace_plan::node::Plan;
use tailrace_plan::source::Notify;

use crate::catalog::{Body, Entry, SessionId, SharedCatalog};
use crate::query::cache::QueryCache;
use crate::recovery::{EntryRecord, StateFolder};
use crate::runtime::Runtime;
use crate::runtime::background::BackgroundJobs;

/// An engine's catalog and background jobs, and the runtime under them.
pub struct Database {
    pub catalog: SharedCatalog,
    pub cache: QueryCache,
    pub jobs: BackgroundJobs,
    /// Receives the warnings of jobs and views, which outlast the session that began them.
    pub on_warning: Notify,
    pub runtime: Arc<Runtime>,
}

impl Database {
    pub fn new(runtime: Runtime) -> Database {
        Database {
            catalog: SharedCatalog::default(),
            cache: QueryCache::default(),
            jobs: BackgroundJobs::default(),
            on_warning: Arc::new(|warning| eprintln!("warning: {warning}")),
            runtime: runtime.into(),
        }
    }

    pub fn state(&self) -> Option<&Arc<StateFolder>> {
        self.runtime.state.get()
    }

    /// Makes a new engine keep its state in a folder.
    pub fn keep_state(&self, state: StateFolder) -> Result<()> {
        let mut catalog = self.catalog.lock();
        for id in state.jobs()?.iter().filter_map(|job| job.id) {
            self.runtime.activity.reserve(id);
        }
        if !catalog.entries().is_empty() || self.runtime.state.set(state.into()).is_err() {
            return Err(Error::query("only a new engine can be given a state folder"));
        }
        catalog.set_stored();
        Ok(())
    }

    /// Adds a plan to the catalog as an external table, in the place of any entry that has the name for `session`.
    pub fn register(&self, session: SessionId, name: &str, plan: Plan) -> Result<()> {
        if self.state().map_or(Ok(None), |state| state.store.get::<EntryRecord>(&EntryRecord::key(name)))?.is_some() {
            return Err(Error::query(format!("\"{name}\" is in the state folder"))
                .hint("DROP it first")
                .coded("42P07"));
        }
        let entry = Entry::new(name, plan, Body::External(None), "", &[]);
        let mut catalog = self.catalog.lock();
        let mut displaced = catalog.displaced(&entry, Some(true))?.unwrap_or_default();
        displaced.extend(catalog.conflicts(Some(session), name, Some(true))?.unwrap_or_default());
        let replaced = catalog.amend(&displaced, vec![entry.into()]);
        drop((catalog, displaced, replaced));
        self.cache.release_outdated();
        Ok(())
    }

    /// Drops the temporary entries of a session that has ended.
    pub fn drop_temporaries(&self, session: SessionId) {
        let mut catalog = self.catalog.lock();
        let temporaries = catalog.owned_by(Some(session));
        let dropped = catalog.amend(&temporaries, vec![]);
        drop(catalog);
        if !dropped.is_empty() {
            self.cache.release_outdated();
        }
    }

    /// Stops every job and drops every table and view, so that each reports the rows that it left out.
    pub fn close(&self) {
        self.jobs.stop_all();
        self.cache.release_all();
        let entries = self.catalog.lock().clear();
        drop(entries);
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.close();
    }
}
