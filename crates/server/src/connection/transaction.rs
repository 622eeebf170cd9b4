//! Adds implicit transaction blocks, savepoints and changing access modes to the engine's transactions.
//!
//! The statements of one round, which is a simple query or all up to a Sync, are a transaction. That transaction is
//! begun only if more statements follow a write, since one statement is atomic by itself.

use tailrace::frontend::{Parsed, Transaction};
use tailrace_sql::AccessMode;

use super::Connection;
use super::execute::Execution;
use crate::error::{ClientError, Result, code};

const MAX_SAVEPOINTS: usize = 1000;

/// The server's state of the open transaction block.
#[derive(Default)]
pub struct TransactionBlock {
    /// Whether the server began the transaction, and so must end it.
    is_implicit: bool,
    /// The client's `BEGIN`, which is run again to roll back to a savepoint that precedes all writes.
    begin_statement: Option<Parsed>,
    /// The access mode. Without one, the transaction has the session's default.
    mode: Option<AccessMode>,
    /// The number of statements in the transaction that may have written.
    writes: u64,
    /// Each savepoint's name, with the number of writes and the access mode at the time that it was set.
    savepoints: Vec<(String, u64, Option<AccessMode>)>,
}

impl Connection<'_> {
    /// Opens a transaction until the round's end, unless one is open.
    pub fn begin_implicitly(&mut self) -> Result<()> {
        if self.session.transaction() == Transaction::None {
            self.session.execute("BEGIN", &[])?;
            self.block = TransactionBlock { is_implicit: true, mode: self.block.mode, ..TransactionBlock::default() };
        }
        Ok(())
    }

    pub fn before_write(&mut self, more_follow: bool) -> Result<()> {
        if more_follow {
            self.begin_implicitly()?;
        }
        self.block.writes += 1;
        Ok(())
    }

    fn mode(&self) -> AccessMode {
        self.block.mode.unwrap_or_else(|| self.settings.default_mode())
    }

    /// Sets the transaction's access mode. Outside a transaction, the mode lasts until the round's end.
    pub fn set_mode(&mut self, mode: AccessMode, more_follow: bool) -> Result<()> {
        if !more_follow && self.session.transaction() == Transaction::None {
            let warning = ClientError::new(code::NO_TRANSACTION, "SET TRANSACTION has no effect outside a transaction");
            return self.warn(warning.hint("write BEGIN first"));
        }
        self.block.mode = Some(mode);
        Ok(())
    }

    pub fn refuse_if_read_only(&self) -> Result<()> {
        match self.mode() {
            AccessMode::ReadOnly => Err(ClientError::new(code::READ_ONLY, "the transaction is READ ONLY")
                .hint("write in one that is READ WRITE")),
            AccessMode::ReadWrite => Ok(()),
        }
    }

    pub fn begin(&mut self, parsed: &Parsed, mode: Option<AccessMode>) -> Result<Execution> {
        let mode = Some(mode.unwrap_or(self.mode()));
        match self.session.transaction() {
            Transaction::None => {
                self.block =
                    TransactionBlock { begin_statement: Some(parsed.clone()), mode, ..TransactionBlock::default() };
                return self.run_in_engine(parsed);
            }
            _ if std::mem::take(&mut self.block.is_implicit) => {}
            _ => self.warn(ClientError::new(code::IN_TRANSACTION, "there is already a transaction in progress"))?,
        }
        self.block.mode = mode;
        Ok(Execution::Done("BEGIN".into()))
    }

    pub fn end(&mut self, parsed: &Parsed) -> Result<Execution> {
        let ended = self.run_in_engine(parsed);
        self.clear_after_transaction().and(ended)
    }

    /// Ends a round. An implicit transaction commits, which rolls it back if it has failed.
    pub fn end_round(&mut self) -> Result<()> {
        let ended = match std::mem::take(&mut self.block.is_implicit) {
            true => self.session.execute("COMMIT", &[]).map(drop).map_err(ClientError::from),
            false => Ok(()),
        };
        self.clear_after_transaction().and(ended)
    }

    /// Drops the cursors and the local settings of a transaction that has ended.
    fn clear_after_transaction(&mut self) -> Result<()> {
        if self.session.transaction() != Transaction::None {
            return Ok(());
        }
        self.block = TransactionBlock::default();
        self.portals.retain(|_, portal| portal.is_held);
        self.settings.undo_local(&self.session)
    }

    pub fn require_transaction(&self, what: &str) -> Result<()> {
        match self.session.transaction() {
            Transaction::None => {
                Err(ClientError::new(code::NO_TRANSACTION, format!("{what} needs a transaction"))
                    .hint("write BEGIN first"))
            }
            _ => Ok(()),
        }
    }

    pub fn refuse_if_failed(&self) -> Result<()> {
        let message = "current transaction is aborted, commands ignored until end of transaction block";
        match self.session.transaction() {
            Transaction::Failed => Err(ClientError::new(code::FAILED_TRANSACTION, message)),
            _ => Ok(()),
        }
    }

    pub fn savepoint(&mut self, name: &str) -> Result<()> {
        self.require_transaction("SAVEPOINT")?;
        if self.block.savepoints.len() >= MAX_SAVEPOINTS {
            return Err(ClientError::new(
                code::LIMIT,
                format!("a transaction has {MAX_SAVEPOINTS} savepoints at most"),
            ));
        }
        self.block.savepoints.push((name.into(), self.block.writes, self.block.mode));
        Ok(())
    }

    pub fn release(&mut self, name: &str) -> Result<()> {
        let at = self.find_savepoint(name)?;
        self.block.mode = self.block.savepoints[at].2;
        self.block.savepoints.truncate(at);
        Ok(())
    }

    /// Rolls back to a savepoint. The engine undoes all of a transaction or nothing, so this fails if neither is right.
    pub fn rollback_to(&mut self, name: &str) -> Result<()> {
        let at = self.find_savepoint(name)?;
        let writes = self.block.savepoints[at].1;
        if writes == 0 {
            self.session.execute("ROLLBACK", &[])?;
            match &self.block.begin_statement {
                Some(begin) => self.session.run(begin, None)?,
                None => self.session.execute("BEGIN", &[])?,
            };
        } else if writes != self.block.writes || self.session.transaction() == Transaction::Failed {
            return Err(ClientError::unsupported("undoing a part of a transaction's writes").hint("ROLLBACK all of it"));
        }
        (self.block.writes, self.block.mode) = (writes, self.block.savepoints[at].2);
        self.block.savepoints.truncate(at + 1);
        Ok(())
    }

    fn find_savepoint(&self, name: &str) -> Result<usize> {
        let found = self.block.savepoints.iter().rposition(|(known, ..)| known == name);
        found.ok_or_else(|| ClientError::new(code::NO_SAVEPOINT, format!("savepoint \"{name}\" does not exist")))
    }
}
