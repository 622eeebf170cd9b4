//! A script's statements, run one after the other.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tailrace_plan::source::Notify;
use tailrace_plan::{Error, Result};
use tailrace_sql::{Located, Parameter, Statement};

use crate::catalog::Body;
use crate::door::{Description, Outcome, STACK_BYTES};
use crate::rows::Rows;
use crate::session::Session;

/// Runs `work` on a stack that is large enough for SQL that nests as deeply as the limits allow.
pub fn with_large_stack<T>(work: impl FnOnce() -> T) -> T {
    const SLACK_BYTES: usize = 4 << 20;
    stacker::maybe_grow(STACK_BYTES - SLACK_BYTES, STACK_BYTES, work)
}

/// The statements of a script that have not run. Each step runs those up to the next that has a
/// result, and gives that; read it before the next step. An error ends the script.
pub struct Script {
    session: Arc<Session>,
    text: tailrace_sql::Script,
    statements: VecDeque<Located>,
    notify: Notify,
}

impl Script {
    pub(crate) fn parse(
        session: &Arc<Session>,
        name: &str,
        sql: &str,
        parameters: Option<&[Parameter]>,
    ) -> Result<Script> {
        let (text, statements) =
            with_large_stack(|| tailrace_sql::Script::parse(name, sql, parameters)).inspect_err(|_| session.fail())?;
        session.interrupt.store(false, Relaxed);
        Ok(Script { session: session.clone(), text, statements: statements.into(), notify: session.notifier() })
    }

    pub(crate) fn is_done(&self) -> bool {
        self.statements.is_empty()
    }

    /// Whether a statement is a lone `INSERT` into a file. Those that follow each other run together.
    fn fills_file(&self, located: &Located) -> bool {
        let Statement::Insert(inserts) = &located.statement else { return false };
        let catalog = self.session.shared.catalog.lock();
        located.is_insert
            && catalog.find(&inserts[0].table).is_some_and(|entry| matches!(entry.body, Body::External(_)))
    }

    /// Runs the next statement.
    pub(crate) fn step(&mut self) -> Option<Result<Outcome>> {
        let mut located = self.statements.pop_front()?;
        while self.fills_file(&located) && self.statements.front().is_some_and(|next| self.fills_file(next)) {
            self.statements.pop_front().into_iter().for_each(|next| located.join(next));
        }
        let outcome = match self.session.interrupt.load(Relaxed) {
            true => Err(Error::interrupted()),
            false => with_large_stack(|| {
                self.session.run(&located.statement, &self.session.runner(self.text.text(&located), &self.notify))
            }),
        };
        Some(outcome.map_err(|error| self.failure(error, &located)))
    }

    /// What its first statement takes and gives.
    pub(crate) fn describe(&mut self) -> Result<Description> {
        let Some(located) = self.statements.pop_front() else {
            return Ok(Description { parameters: vec![], schema: None });
        };
        let runner = self.session.runner(self.text.text(&located), &self.notify);
        let description =
            with_large_stack(|| self.session.describe(&located.statement, self.text.parameters(), &runner));
        description.map_err(|error| self.failure(error, &located))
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
