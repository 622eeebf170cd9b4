//! Runs the statements of a script, one after the other.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::datatypes::DataType;
use tailrace_common::error::counted;
use tailrace_common::{Error, Result};
use tailrace_plan::source::Notify;
use tailrace_sql::{Located, Parameter, Parameters, Statement, SystemCatalog, TransactionControl};

use super::parsed::Parsed;
use super::state::SessionState;
use super::statement::{self, Description};
use crate::access::Access;
use crate::catalog::Body;
use crate::query::resolver::Namespace;
use crate::query::rows::{Outcome, Rows};
use crate::recovery::{DurableStatement, ScriptProgress};
use crate::runtime::context::StatementContext;
use crate::stack::with_large_stack;

/// The statements of a script that have not run. Each step runs those up to the next that has a
/// result, and gives that; read it before the next step. An error ends the script.
pub struct Script {
    session: Arc<SessionState>,
    text: Arc<tailrace_sql::Script>,
    /// The values of the script's parameters.
    values: Arc<[Parameter]>,
    /// The statements that have not run, each with its id in the state folder.
    statements: VecDeque<(Located, Option<String>)>,
    notify: Notify,
    progress: Option<Arc<ScriptProgress>>,
    /// The stored statement of the background job that this script restarts, if it does.
    restored: Option<DurableStatement>,
}

impl Script {
    /// Returns a script with no statements yet, and clears the session's interrupt.
    fn new(session: &Arc<SessionState>, text: Arc<tailrace_sql::Script>, values: Arc<[Parameter]>) -> Script {
        session.interrupt().store(false, Relaxed);
        Script {
            session: session.clone(),
            text,
            values,
            statements: VecDeque::new(),
            notify: session.notifier(),
            progress: None,
            restored: None,
        }
    }

    pub(crate) fn parse(session: &Arc<SessionState>, name: &str, sql: &str, values: &[Parameter]) -> Result<Script> {
        let values = Arc::<[Parameter]>::from(values);
        let parse = || {
            let (text, statements) = session.database.cache.parse(name, sql)?;
            text.check_parameters(values.len())?;
            let parameters = Parameters::new(values.clone());
            let complete = |located| Ok((text.with_literals(&located, &parameters)?.unwrap_or(located), None));
            let statements = statements.into_iter().map(complete).collect::<Result<_>>()?;
            Ok::<_, Error>((text, statements))
        };
        let (text, statements) = with_large_stack(parse).inspect_err(|_| session.fail())?;
        let script = Script { statements, ..Script::new(session, text, values) };
        if session.database.state().is_some_and(|state| state.is_embedded) {
            script.resumable(None)
        } else {
            Ok(script)
        }
    }

    /// Makes the script resume where an earlier run stopped, if the engine has a state folder. `path` is the script's
    /// file, if it has one.
    pub(crate) fn resumable(mut self, path: Option<&Path>) -> Result<Script> {
        let Some(state) = self.session.database.state() else { return Ok(self) };
        let statements = Vec::from_iter(self.statements.iter().map(|(located, _)| located));
        let (progress, ids) =
            with_large_stack(|| ScriptProgress::new(state, path, &self.text, &statements, &self.notify))?;
        for ((located, stored_id), id) in self.statements.iter_mut().zip(ids) {
            *stored_id = Some(id).filter(|_| match &located.statement {
                Statement::Set(..) | Statement::Transaction(_) => false,
                // A program that replaces a table means to lose its rows.
                Statement::Create { replace: Some(true), what, .. } if state.is_embedded => !what.has_rows(),
                _ => true,
            });
        }
        self.progress = Some(progress.into());
        Ok(self)
    }

    /// Restarts the background job whose stored text this script is.
    pub(crate) fn restore(mut self, durable: DurableStatement) -> Result<()> {
        self.restored = Some(durable);
        self.step().transpose().map(drop)
    }

    #[doc(hidden)]
    pub fn is_done(&self) -> bool {
        self.statements.is_empty()
    }

    /// Tells the state folder that the script has run to its end, unless it was interrupted.
    #[doc(hidden)]
    pub fn end(&self) -> Result<()> {
        let progress = self.progress.as_ref().filter(|_| !self.session.interrupt().load(Relaxed));
        progress.map_or(Ok(()), |progress| progress.end())
    }

    /// Returns true for a lone `INSERT` into an external table. Such statements run together if they follow each other.
    fn fills_file(&self, located: &Located) -> bool {
        let Statement::Insert(inserts) = &located.statement else { return false };
        located.is_insert
            && self.session.entry(&inserts[0].table).is_ok_and(|entry| matches!(entry.body, Body::External(_)))
    }

    /// Skips the next statements, as far as an earlier run has finished them.
    fn skip_done(&mut self) -> Result<()> {
        let mut skipped = 0;
        while let (Some(progress), Some((located, Some(id)))) = (&self.progress, self.statements.front())
            && !matches!(&located.statement, Statement::Create { name, .. } if self.session.overlay().has_changed(name))
            && progress.has_done(id, &located.statement, self.session.detaches)?
        {
            skipped += u64::from(!matches!(located.statement, Statement::Create { .. }));
            self.statements.pop_front();
        }
        if skipped > 0 {
            let statements = counted(skipped, "statement");
            (self.notify)(format!(
                "passing over {statements} that an earlier run has done; to start afresh, remove the state folder"
            ));
        }
        Ok(())
    }

    /// Takes the next statements that run as one, and their ids.
    fn take(&mut self) -> Result<Option<(Located, Vec<String>)>> {
        self.skip_done()?;
        let Some((mut located, id)) = self.statements.pop_front() else { return Ok(None) };
        let mut ids = Vec::from_iter(id);
        while self.fills_file(&located) {
            self.skip_done()?;
            if !self.statements.front().is_some_and(|(next, _)| self.fills_file(next)) {
                break;
            }
            if let Some((next, id)) = self.statements.pop_front() {
                located.join(next);
                ids.extend(id);
            }
        }
        Ok(Some((located, ids)))
    }

    fn durable(&mut self, located: &Located, ids: Vec<String>) -> Result<Option<DurableStatement>> {
        let session = &self.session;
        let sql = self.text.text(located);
        let Some(state) = session.database.state().filter(|_| self.restored.is_none()) else {
            return Ok(self.restored.take());
        };
        let durable = DurableStatement::new(
            state,
            sql,
            located,
            &session.settings.lock(),
            !matches!(*session.access, Access::Operator),
        );
        let commits = matches!(located.statement, Statement::Transaction(TransactionControl::Commit));
        let is_in_transaction = session.open_transaction().is_some() && !commits;
        match &self.progress {
            Some(progress) => durable.within(progress, ids, is_in_transaction).map(Some),
            None => Ok(Some(durable)),
        }
    }

    fn run(&mut self, located: &Located, ids: Vec<String>, system: Option<&dyn SystemCatalog>) -> Result<Outcome> {
        if self.session.interrupt().load(Relaxed) {
            return Err(Error::interrupted());
        }
        let durable = self.durable(located, ids)?.map(Arc::new);
        let parameters = Parameters::new(self.values.clone()).into();
        let mut context =
            StatementContext { durable, parameters, ..self.session.context(self.text.text(located), &self.notify) };
        if let Some(durable) = &context.durable {
            context.settings.revision = durable.definition().settings.revision;
        }
        if let Some(refusal) = &located.refused_hint {
            context.refuse(refusal.clone())?;
        }
        let was_recorded = context.durable.as_ref().is_some_and(|durable| durable.is_recorded());
        // Statements that differ only in a secret have the same text, so that cannot be their key.
        let cache_key = (!located.has_secret).then(|| self.text.text(located));
        let changes_catalog = match &located.statement {
            Statement::Transaction(_) => self.session.open_transaction().is_some_and(|open| open.changes_catalog()),
            statement => matches!(statement, Statement::Create { .. } | Statement::Drop { .. }),
        };
        let outcome = with_large_stack(|| {
            let legacy = context.settings.is_legacy().then(|| self.text.legacy_statement(located)).transpose()?;
            statement::run(&self.session, legacy.as_ref().unwrap_or(&located.statement), cache_key, system, &context)
        })?;
        if let Some(durable) = &context.durable {
            durable.conclude(was_recorded);
        }
        if changes_catalog {
            self.session.database.cache.release_outdated();
            self.session.database.state().map_or(Ok(()), |state| state.purge_secrets())?;
        }
        Ok(outcome)
    }

    /// Runs the next statement. This is for front ends, and no part of the public API.
    #[doc(hidden)]
    pub fn step(&mut self) -> Option<Result<Outcome>> {
        let next = self.take().inspect_err(|_| self.statements.clear()).transpose()?;
        Some(
            next.and_then(|(located, ids)| {
                self.run(&located, ids, None).map_err(|error| self.failure(error, &located))
            }),
        )
    }

    /// Runs a parsed statement on its own.
    pub(crate) fn run_one(
        session: &Arc<SessionState>,
        parsed: &Parsed,
        system: Option<&dyn SystemCatalog>,
    ) -> Result<Outcome> {
        let mut script = Script::new(session, parsed.text.clone(), parsed.values.clone());
        script.run(&parsed.located, vec![], system).map_err(|error| script.failure(error, &parsed.located))
    }

    /// Returns the parameters and the columns of a parsed statement, given the types that are `declared` for the
    /// former.
    pub(crate) fn describe(
        session: &Arc<SessionState>,
        parsed: &Parsed,
        declared: &[Option<DataType>],
        system: Option<&dyn SystemCatalog>,
    ) -> Result<Description> {
        let Parsed { text, located, values: _ } = parsed;
        let mut script = Script::new(session, text.clone(), Arc::default());
        let parameters = Parameters::described(declared).into();
        let context = StatementContext { parameters, ..session.context(text.text(located), &script.notify) };
        let describe = || {
            // A query cannot be planned while a path in it is a parameter, which has no value here.
            if !located.statement.tables().is_empty() {
                text.with_literals(located, &context.parameters)?;
            }
            statement::describe(session, &located.statement, system, &context)
        };
        with_large_stack(describe).map_err(|error| script.failure(error, located))
    }

    fn failure(&mut self, error: Error, located: &Located) -> Error {
        self.statements.clear();
        self.session.fail();
        self.text.locate(error, located)
    }
}

impl Iterator for Script {
    type Item = Result<Rows>;

    fn next(&mut self) -> Option<Result<Rows>> {
        loop {
            match self.step()? {
                Ok(Outcome::Done { .. }) => {}
                Ok(Outcome::Rows(rows)) => return Some(Ok(rows)),
                Err(error) => return Some(Err(error)),
            }
        }
    }
}
