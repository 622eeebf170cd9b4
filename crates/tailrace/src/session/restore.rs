//! Brings back what an earlier process has stored. An entry is *dormant* until something names it, so a
//! script can give it its secrets or a new definition first, and a short command starts no view that it does not need.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tailrace_common::{Error, Result};
use tailrace_sql::Statement;

use crate::access::Access;
use crate::catalog::{Body, Entry};
use crate::ddl::alter::widened;
use crate::query::resolver::Resolver;
use crate::recovery::{DurableStatement, EntryRecord, StateFolder, StoredStatement};
use crate::runtime::context::StatementContext;
use crate::runtime::job::TICK;
use crate::session::Session;
use crate::session::script::{Script, with_large_stack};

impl Session {
    pub fn state(&self) -> Option<&Arc<StateFolder>> {
        self.shared.runtime.state.get()
    }

    pub fn entry(&self, name: &str) -> Result<Arc<Entry>> {
        self.restore(name)?;
        self.shared.catalog.lock().get(name)
    }

    /// Puts an entry in the catalog, with its indexes, if it is dormant.
    pub fn restore(&self, name: &str) -> Result<()> {
        let (Some(state), key) = (self.state(), name.to_lowercase()) else { return Ok(()) };
        if !state.unrestored.lock().contains_key(&key) {
            return Ok(());
        }
        let _restoring = loop {
            match state.restoring.try_lock_for(TICK) {
                Some(guard) => break guard,
                None if self.interrupt().load(Relaxed) => return Err(Error::interrupted()),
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
            // A program may yet register the frame or the function that it lacks.
            state.unrestored.lock().insert(key.clone(), (record, Some(error.clone()).filter(|_| !state.is_embedded)));
        })?;
        // In this order, other threads always find it in one place or the other.
        self.shared.catalog.lock().amend(&[], vec![entry.into()]);
        let mut unrestored = state.unrestored.lock();
        unrestored.remove(&key);
        let indexes =
            unrestored.values().filter(|(own, failure)| own.index_of.as_ref() == Some(&key) && failure.is_none());
        let indexes = Vec::from_iter(indexes.map(|(own, _)| own.name.clone()));
        drop(unrestored);
        indexes.iter().for_each(|index| self.restore_or_warn(index));
        Ok(())
    }

    fn restore_or_warn(&self, name: &str) {
        self.restore(name).err().into_iter().for_each(|error| self.notifier()(error.message().into()));
    }

    /// For a statement that changes an entry, or drops it.
    pub fn restore_with_dependents(&self, name: &str) {
        let Some(state) = self.state() else { return };
        let _restoring = state.restoring.lock();
        let (mut names, catalog) = (BTreeSet::from([name.to_lowercase()]), self.shared.catalog.lock());
        names.extend(
            catalog
                .find(name)
                .into_iter()
                .flat_map(|entry| catalog.dependents(entry))
                .map(|own| own.name.to_lowercase()),
        );
        drop(catalog);
        let mut others = state.unrestored.lock().clone();
        let is_untried =
            |name: &String| state.unrestored.lock().get(name).is_some_and(|(_, failure)| failure.is_none());
        while let Some(found) = others.iter().find(|(_, (own, _))| own.uses.iter().any(|used| names.contains(used))) {
            let found = found.0.clone();
            others.remove(&found);
            names.insert(found);
        }
        names.iter().filter(|name| is_untried(name)).for_each(|name| self.restore_or_warn(name));
    }

    /// For a statement that must know of every entry.
    pub fn restore_all(&self) {
        let Some(state) = self.state() else { return };
        let _restoring = state.restoring.lock();
        let untried = Vec::from_iter(
            state.unrestored.lock().iter().filter(|(_, (_, failure))| failure.is_none()).map(|(name, _)| name.clone()),
        );
        untried.iter().for_each(|name| self.restore_or_warn(name));
    }

    /// Brings back every entry, and every job that runs on by itself.
    pub fn resume(&self) -> Result<()> {
        let Some(state) = self.state() else { return Ok(()) };
        let restoring = state.restoring.lock();
        state.unrestored.lock().values_mut().for_each(|(_, failure)| *failure = None);
        drop(restoring);
        self.restore_all();
        let queries = self.shared.runtime.activity.queries().concat();
        for job in state.jobs()? {
            let Some(id) = job.id.filter(|id| !queries.iter().any(|query| query.id == *id)) else { continue };
            let started = self.original_session(&job.definition, state).and_then(|session| {
                let durable = DurableStatement::of(state, job.definition.clone(), Some(job.number));
                Script::parse(&session.into(), "the job", &job.definition.sql, Some(&[]))?.restore(durable)
            });
            started
                .err()
                .into_iter()
                .for_each(|error| self.notifier()(not_restored(&format!("job {id}"), error).message().into()));
        }
        Ok(())
    }

    /// A session like the one that a definition was given in.
    fn original_session(&self, definition: &StoredStatement, state: &StateFolder) -> Result<Session> {
        if definition.has_secret {
            return Err(Error::query("its secret is only in the script that made it"));
        }
        let access = if definition.is_clients { state.clients.clone() } else { Access::Operator };
        let settings = definition.settings.over(self.settings.lock().clone())?;
        let session = Session::new(self.shared.clone(), settings, access, true);
        *session.interrupt.lock() = self.interrupt();
        Ok(session)
    }

    fn reread(
        &self,
        definition: &StoredStatement,
        record: &EntryRecord,
        state: &Arc<StateFolder>,
    ) -> Result<(Session, Statement, StatementContext)> {
        let session = self.original_session(definition, state)?;
        let (text, mut statements) = tailrace_sql::Script::parse(&record.name, &definition.sql, Some(&[]))?;
        let located = statements.pop().ok_or_else(mismatch)?;
        let durable = Some(DurableStatement::of(state, definition.clone(), Some(record.number)).into());
        let context = StatementContext { durable, ..session.context(text.text(&located), &self.notifier()) };
        Ok((session, located.statement, context))
    }

    fn rebuild(&self, record: &EntryRecord, state: &Arc<StateFolder>) -> Result<Entry> {
        let (session, Statement::Create { what, .. }, context) = self.reread(&record.definition, record, state)? else {
            return Err(mismatch());
        };
        let (owner, tables) = (state.owner(Some(record.number)), &mut Resolver::new(&session, &context));
        let mut entry = session.build(&record.name, &what, Some(&owner), tables, &context)?.0;
        for addition in &record.additions {
            let (_, Statement::AddColumn { column, .. }, context) = self.reread(addition, record, state)? else {
                return Err(mismatch());
            };
            let (wider, value) = widened(&entry, &column, &context)?;
            wider.table()?.0.succeed(value);
            entry = wider;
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

fn not_restored(what: &str, cause: Error) -> Error {
    let cures = cause.hints().iter().map(|hint| format!("; {hint}")).collect::<String>();
    let error = Error::new(cause.kind(), format!("{what} cannot be restored: {}{cures}", cause.message()));
    error.hint("mend the cause and start Tailrace again, or drop it").coded("55000")
}
