//! Restores the entries that an earlier process has stored. An entry is restored only when something names it. So a
//! script can first give it its secrets or a new definition, and a short command starts no view that it does not need.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_plan::node::Plan;
use tailrace_plan::settings::Settings;
use tailrace_plan::source::Notify;
use tailrace_sql::Statement;

use super::database::Database;
use super::system;
use crate::access::Access;
use crate::catalog::{Body, Entry, SessionId};
use crate::ddl::alter::widened;
use crate::ddl::build::build;
use crate::query::resolver::{Namespace, Resolver};
use crate::recovery::{DurableStatement, EntryRecord, StateFolder, StoredStatement};
use crate::runtime::TICK;
use crate::runtime::context::{Caller, StatementContext, deduplicated};
use crate::stack::with_large_stack;

/// Restores entries from the state folder. It is also the namespace of their definitions.
pub struct Restorer<'a> {
    database: &'a Arc<Database>,
    /// The settings of the session that needs the entries. Their hints hold for the stored statements too.
    settings: &'a Mutex<Settings>,
    interrupt: Arc<AtomicBool>,
    on_warning: Notify,
    stdin: Mutex<Option<Plan>>,
}

impl Namespace for Restorer<'_> {
    fn session(&self) -> Option<SessionId> {
        None
    }

    fn entry(&self, name: &str) -> Result<Arc<Entry>> {
        self.restore(name)?;
        self.database.catalog.lock().get(None, name)
    }

    fn restore_with_dependents(&self, name: &str) {
        let Some(state) = self.database.state() else { return };
        let _restoring = state.restoring.lock();
        let mut names = BTreeSet::from([name.to_lowercase()]);
        let catalog = self.database.catalog.lock();
        names.extend(
            catalog
                .find(None, name)
                .into_iter()
                .flat_map(|entry| catalog.dependents(entry))
                .map(|entry| entry.name.to_lowercase()),
        );
        drop(catalog);
        let mut others = state.unrestored.lock().clone();
        let is_untried =
            |name: &String| state.unrestored.lock().get(name).is_some_and(|(_, failure)| failure.is_none());
        while let Some(found) =
            others.iter().find(|(_, (record, _))| record.uses.iter().any(|used| names.contains(used)))
        {
            let found = found.0.clone();
            others.remove(&found);
            names.insert(found);
        }
        names.iter().filter(|name| is_untried(name)).for_each(|name| self.restore_or_warn(name));
    }

    fn virtual_table(&self, name: &str) -> Option<Result<Plan>> {
        system::table(name, self.database)
    }

    fn stdin(&self) -> &Mutex<Option<Plan>> {
        &self.stdin
    }
}

impl<'a> Restorer<'a> {
    pub fn new(
        database: &'a Arc<Database>,
        settings: &'a Mutex<Settings>,
        interrupt: Arc<AtomicBool>,
        on_warning: Notify,
    ) -> Self {
        Restorer { database, settings, interrupt, on_warning, stdin: Mutex::default() }
    }

    /// Restores an entry and its indexes to the catalog, unless that has been done.
    pub fn restore(&self, name: &str) -> Result<()> {
        let (Some(state), key) = (self.database.state(), name.to_lowercase()) else { return Ok(()) };
        if !state.unrestored.lock().contains_key(&key) {
            return Ok(());
        }
        let _restoring = loop {
            match state.restoring.try_lock_for(TICK) {
                Some(guard) => break guard,
                None if self.interrupt.load(Relaxed) => return Err(Error::interrupted()),
                None => {}
            }
        };
        let record = match state.unrestored.lock().get_mut(&key) {
            None => return Ok(()),
            Some((_, Some(failure))) => return Err(failure.clone()),
            Some((record, failure)) => {
                *failure = Some(Error::query(format!("\"{name}\" is defined by itself")));
                record.clone()
            }
        };
        let built = with_large_stack(|| self.rebuild(&record, state))
            .map_err(|error| not_restored(&format!("\"{name}\""), error));
        let entry = built.inspect_err(|error| {
            // An embedding program may yet register the frame or the function that the entry lacks, so its failure is
            // not remembered.
            state.unrestored.lock().insert(key.clone(), (record, Some(error.clone()).filter(|_| !state.is_embedded)));
        })?;
        // The entry is added to the catalog first, so that other threads always find it there or among the unrestored.
        self.database.catalog.lock().amend(&[], vec![entry.into()]);
        let mut unrestored = state.unrestored.lock();
        unrestored.remove(&key);
        let indexes =
            unrestored.values().filter(|(record, failure)| record.index_of.as_ref() == Some(&key) && failure.is_none());
        let indexes = Vec::from_iter(indexes.map(|(record, _)| record.name.clone()));
        drop(unrestored);
        indexes.iter().for_each(|index| self.restore_or_warn(index));
        Ok(())
    }

    fn restore_or_warn(&self, name: &str) {
        if let Err(error) = self.restore(name) {
            deduplicated(self.on_warning.clone())(error.message().into());
        }
    }

    /// Restores every entry that has not failed before, for a statement that lists the catalog.
    pub fn restore_all(&self) {
        let Some(state) = self.database.state() else { return };
        let _restoring = state.restoring.lock();
        let untried = Vec::from_iter(
            state.unrestored.lock().iter().filter(|(_, (_, failure))| failure.is_none()).map(|(name, _)| name.clone()),
        );
        untried.iter().for_each(|name| self.restore_or_warn(name));
    }

    /// Restores every entry, including those that have failed before.
    pub fn retry_all(&self) {
        let Some(state) = self.database.state() else { return };
        let restoring = state.restoring.lock();
        for (_, failure) in state.unrestored.lock().values_mut() {
            *failure = None;
        }
        drop(restoring);
        self.restore_all();
    }

    /// Returns the settings and the rights that a stored statement runs with.
    pub fn environment(&self, stored: &StoredStatement, state: &StateFolder) -> Result<(Settings, Access)> {
        if stored.has_secret {
            return Err(Error::query("its secret is only in the script that made it"));
        }
        if stored.uses_temporary {
            return Err(Error::query("it uses a temporary table or view, which only the script that made it has"));
        }
        let access = if stored.is_clients { state.clients.clone() } else { Access::Operator };
        Ok((stored.settings.over(self.settings.lock().clone())?, access))
    }

    /// Parses a stored statement of an entry, and returns it with a context like the one that it first ran in.
    fn reread(
        &self,
        stored: &StoredStatement,
        record: &EntryRecord,
        state: &Arc<StateFolder>,
    ) -> Result<(Statement, StatementContext)> {
        let (settings, access) = self.environment(stored, state)?;
        let (text, mut statements) = tailrace_sql::Script::parse(&record.name, &stored.sql)?;
        let located = statements.pop().ok_or_else(mismatch)?;
        let caller = Caller {
            settings,
            access: access.into(),
            interrupt: self.interrupt.clone(),
            on_warning: self.database.on_warning.clone(),
            on_background_warning: self.database.on_warning.clone(),
        };
        let notify = deduplicated(self.on_warning.clone());
        let mut context = StatementContext::new(&self.database.runtime, text.text(&located), caller, notify);
        context.durable = Some(DurableStatement::of(state, stored.clone(), Some(record.number)).into());
        let statement = if context.settings.is_legacy() { text.legacy_statement(&located)? } else { located.statement };
        Ok((statement, context))
    }

    /// Builds an entry from its `CREATE` and each `ALTER TABLE` since, and gives a table its rows.
    fn rebuild(&self, record: &EntryRecord, state: &Arc<StateFolder>) -> Result<Entry> {
        let (Statement::Create { what, .. }, context) = self.reread(&record.definition, record, state)? else {
            return Err(mismatch());
        };
        let owner = state.owner(Some(record.number));
        let tables = &mut Resolver::new(self, &context);
        let mut entry = build(&record.name, &what, Some(&owner), None, tables)?.0;
        for addition in &record.additions {
            let (Statement::AddColumn { column, .. }, context) = self.reread(addition, record, state)? else {
                return Err(mismatch());
            };
            entry = widened(&entry, &column, &context)?;
            entry.table()?.0.succeed();
        }
        if let Body::Table(table, _) = &entry.body {
            table.restore(&context)?;
        }
        Ok(entry)
    }
}

fn mismatch() -> Error {
    Error::data("its stored statement is of another kind")
}

/// Returns the error for an entry or a job, `what`, that could not be restored.
pub fn not_restored(what: &str, cause: Error) -> Error {
    let cures = cause.hints().iter().map(|hint| format!("; {hint}")).collect::<String>();
    let error = Error::new(cause.kind(), format!("{what} cannot be restored: {}{cures}", cause.message()));
    error.hint("mend the cause and start Tailrace again, or drop it").coded("55000")
}
