//! Brings back what an earlier process has stored. An entry is *dormant* until something names it, so a
//! script can give it its secrets or a new definition first, and a short command starts no view that it does not need.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tailrace_common::{Error, Result};
use tailrace_sql::Statement;

use super::{Definition, Occasion, Record, State};
use crate::access::Access;
use crate::alter::widened;
use crate::catalog::{Body, Entry};
use crate::resolver::Resolver;
use crate::run::TICK;
use crate::runner::Runner;
use crate::script::{Script, with_large_stack};
use crate::session::Session;

impl Session {
    pub fn state(&self) -> Option<&Arc<State>> {
        self.shared.runtime.state.get()
    }

    pub fn entry(&self, name: &str) -> Result<Arc<Entry>> {
        self.revive(name)?;
        self.shared.catalog.lock().get(name)
    }

    /// Puts an entry in the catalog, with its indexes, if it is dormant.
    pub fn revive(&self, name: &str) -> Result<()> {
        let (Some(state), key) = (self.state(), name.to_lowercase()) else { return Ok(()) };
        if !state.dormant.lock().contains_key(&key) {
            return Ok(());
        }
        let _reviving = loop {
            match state.reviving.try_lock_for(TICK) {
                Some(guard) => break guard,
                None if self.interrupt().load(Relaxed) => return Err(Error::interrupted()),
                None => {}
            }
        };
        let record = match state.dormant.lock().get_mut(&key) {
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
            state.dormant.lock().insert(key.clone(), (record, Some(error.clone()).filter(|_| !state.is_programs)));
        })?;
        // In this order, other threads always find it in one place or the other.
        self.shared.catalog.lock().amend(&[], vec![entry.into()]);
        let mut dormant = state.dormant.lock();
        dormant.remove(&key);
        let indexes =
            dormant.values().filter(|(own, failure)| own.index_of.as_ref() == Some(&key) && failure.is_none());
        let indexes = Vec::from_iter(indexes.map(|(own, _)| own.name.clone()));
        drop(dormant);
        indexes.iter().for_each(|index| self.revive_or_warn(index));
        Ok(())
    }

    fn revive_or_warn(&self, name: &str) {
        self.revive(name).err().into_iter().for_each(|error| self.notifier()(error.message().into()));
    }

    /// For a statement that changes an entry, or drops it.
    pub fn revive_with_dependents(&self, name: &str) {
        let Some(state) = self.state() else { return };
        let _reviving = state.reviving.lock();
        let (mut names, catalog) = (BTreeSet::from([name.to_lowercase()]), self.shared.catalog.lock());
        names.extend(
            catalog
                .find(name)
                .into_iter()
                .flat_map(|entry| catalog.dependents(entry))
                .map(|own| own.name.to_lowercase()),
        );
        drop(catalog);
        let mut others = state.dormant.lock().clone();
        let is_untried = |name: &String| state.dormant.lock().get(name).is_some_and(|(_, failure)| failure.is_none());
        while let Some(found) = others.iter().find(|(_, (own, _))| own.uses.iter().any(|used| names.contains(used))) {
            let found = found.0.clone();
            others.remove(&found);
            names.insert(found);
        }
        names.iter().filter(|name| is_untried(name)).for_each(|name| self.revive_or_warn(name));
    }

    /// For a statement that must know of every entry.
    pub fn revive_all(&self) {
        let Some(state) = self.state() else { return };
        let _reviving = state.reviving.lock();
        let untried = Vec::from_iter(
            state.dormant.lock().iter().filter(|(_, (_, failure))| failure.is_none()).map(|(name, _)| name.clone()),
        );
        untried.iter().for_each(|name| self.revive_or_warn(name));
    }

    /// Brings back every entry, and every job that runs on by itself.
    pub fn resume(&self) -> Result<()> {
        let Some(state) = self.state() else { return Ok(()) };
        let reviving = state.reviving.lock();
        state.dormant.lock().values_mut().for_each(|(_, failure)| *failure = None);
        drop(reviving);
        self.revive_all();
        let queries = self.shared.runtime.activity.queries().concat();
        for job in state.jobs()? {
            let Some(id) = job.id.filter(|id| !queries.iter().any(|query| query.id == *id)) else { continue };
            let started = self.reenact(&job.definition, state).and_then(|session| {
                let occasion = Occasion::of(state, job.definition.clone(), Some(job.number));
                Script::parse(&session.into(), "the job", &job.definition.sql, Some(&[]))?.revive(occasion)
            });
            started
                .err()
                .into_iter()
                .for_each(|error| self.notifier()(not_restored(&format!("job {id}"), error).message().into()));
        }
        Ok(())
    }

    /// A session like the one that a definition was given in.
    fn reenact(&self, definition: &Definition, state: &State) -> Result<Session> {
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
        definition: &Definition,
        record: &Record,
        state: &Arc<State>,
    ) -> Result<(Session, Statement, Runner)> {
        let session = self.reenact(definition, state)?;
        let (text, mut statements) = tailrace_sql::Script::parse(&record.name, &definition.sql, Some(&[]))?;
        let located = statements.pop().ok_or_else(misfit)?;
        let occasion = Some(Occasion::of(state, definition.clone(), Some(record.number)).into());
        let runner = Runner { occasion, ..session.runner(text.text(&located), &self.notifier()) };
        Ok((session, located.statement, runner))
    }

    fn rebuild(&self, record: &Record, state: &Arc<State>) -> Result<Entry> {
        let (session, Statement::Create { what, .. }, runner) = self.reread(&record.definition, record, state)? else {
            return Err(misfit());
        };
        let (owner, tables) = (state.owner(Some(record.number)), &mut Resolver::new(&session, &runner));
        let mut entry = session.build(&record.name, &what, Some(&owner), tables, &runner)?.0;
        for addition in &record.additions {
            let (_, Statement::AddColumn { column, .. }, runner) = self.reread(addition, record, state)? else {
                return Err(misfit());
            };
            let (wider, value) = widened(&entry, &column, &runner)?;
            wider.table()?.0.succeed(value);
            entry = wider;
        }
        if let Body::Table(table, _) = &entry.body {
            table.restore(&runner)?;
        }
        Ok(entry)
    }
}

fn misfit() -> Error {
    Error::data("its stored statement is of another kind")
}

fn not_restored(what: &str, cause: Error) -> Error {
    let cures = cause.hints().iter().map(|hint| format!("; {hint}")).collect::<String>();
    let error = Error::new(cause.kind(), format!("{what} cannot be restored: {}{cures}", cause.message()));
    error.hint("mend the cause and start Tailrace again, or drop it").coded("55000")
}
