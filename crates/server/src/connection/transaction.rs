//! Adds implicit transaction blocks and default modes to the engine's transactions.
//!
//! The statements of one round, which is a simple query or all up to a Sync, are a transaction. That transaction is
//! begun only if more statements follow one that needs it, since one statement is atomic by itself.

use tailrace::frontend::{Parsed, Transaction};
use tailrace_sql::{AccessMode, Isolation, TransactionControl, TransactionModes};

use super::Connection;
use super::execute::Execution;
use crate::error::{ClientError, Result, code};

impl Connection<'_> {
    /// Opens a transaction until the round's end, unless one is open.
    pub fn begin_implicitly(&mut self) -> Result<()> {
        if self.session.transaction() == Transaction::None {
            self.session.begin(self.settings.default_modes())?;
            self.is_implicit = true;
        }
        Ok(())
    }

    /// Returns the modes of the open transaction, or else those that a new one would have.
    pub fn modes(&self) -> TransactionModes {
        self.session.modes().unwrap_or_else(|| self.settings.default_modes())
    }

    /// Prepares for a statement that the engine runs. `more_follow` says that its round may have more statements.
    pub fn before_statement(&mut self, is_change: bool, more_follow: bool) -> Result<()> {
        if is_change && self.modes().access == Some(AccessMode::ReadOnly) {
            let error = ClientError::new(code::READ_ONLY, "the transaction is READ ONLY");
            return Err(error.hint("write in one that is READ WRITE"));
        }
        match more_follow && (is_change || self.modes().isolation == Some(Isolation::RepeatableRead)) {
            true => self.begin_implicitly(),
            false => Ok(()),
        }
    }

    /// Runs a statement that acts on the transaction. `control` is the syntax of `parsed`.
    pub fn control(&mut self, control: &TransactionControl, parsed: &Parsed, more_follow: bool) -> Result<Execution> {
        match control {
            TransactionControl::Begin(modes) if self.is_implicit || self.session.transaction() == Transaction::None => {
                self.refuse_if_failed()?;
                self.session.begin(modes.or(self.modes()))?;
                self.is_implicit = false;
                return Ok(Execution::Done("BEGIN".into()));
            }
            TransactionControl::SetModes(_) if more_follow => self.begin_implicitly()?,
            TransactionControl::Savepoint(_) if self.is_implicit => return Err(needs_transaction("SAVEPOINT")),
            _ => {}
        }
        let outcome = self.run_in_engine(parsed);
        self.clear_after_transaction().and(outcome)
    }

    /// Ends a round. An implicit transaction commits, which rolls it back if it has failed.
    pub fn end_round(&mut self) -> Result<()> {
        let ended = match self.is_implicit {
            true => self.session.execute("COMMIT", &[]).map(drop).map_err(ClientError::from),
            false => Ok(()),
        };
        // A COMMIT that is cancelled as it starts leaves the transaction open.
        if ended.is_err() {
            self.session.abandon();
        }
        self.clear_after_transaction().and(ended)
    }

    /// Drops the cursors and the local settings of a transaction that has ended.
    fn clear_after_transaction(&mut self) -> Result<()> {
        if self.session.transaction() != Transaction::None {
            return Ok(());
        }
        self.is_implicit = false;
        self.portals.retain(|_, portal| portal.is_held);
        self.settings.undo_local(&self.session)
    }

    pub fn require_transaction(&self, what: &str) -> Result<()> {
        if self.session.transaction() == Transaction::None { Err(needs_transaction(what)) } else { Ok(()) }
    }

    pub fn refuse_if_failed(&self) -> Result<()> {
        let message = "current transaction is aborted, commands ignored until end of transaction block";
        match self.session.transaction() {
            Transaction::Failed => Err(ClientError::new(code::FAILED_TRANSACTION, message)),
            _ => Ok(()),
        }
    }
}

fn needs_transaction(what: &str) -> ClientError {
    ClientError::new(code::NO_TRANSACTION, format!("{what} needs a transaction")).hint("write BEGIN first")
}
