//! What PostgreSQL's transactions have that the engine's lack: implicit blocks, savepoints, and modes that change.
//!
//! The statements of one simple query, or those up to one Sync, are a transaction. It is begun only
//! when a write has more behind it, since one statement is atomic by itself.

use tailrace::door::Transaction;

use super::Connection;
use super::execute::Execution;
use crate::command::Query;
use crate::error::{ClientError, Result, code};
use crate::settings::Mode;

const MAX_SAVEPOINTS: usize = 1000;

/// The open transaction.
#[derive(Default)]
pub struct Block {
    /// Whether the server began it, and so must end it.
    is_implicit: bool,
    /// The client's statement that began it, with its modes.
    opening: Option<String>,
    /// Without one, it has the session's.
    mode: Option<Mode>,
    /// The statements in it that may have written.
    writes: u64,
    /// Each with the count of writes, and the mode, before it.
    savepoints: Vec<(String, u64, Option<Mode>)>,
}

impl Connection<'_> {
    /// Opens a transaction until the round's end, unless one is open.
    pub fn begin_implicitly(&mut self) -> Result<()> {
        if self.session.transaction() == Transaction::None {
            self.session.execute("BEGIN", &[])?;
            self.block = Block { is_implicit: true, mode: self.block.mode, ..Block::default() };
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

    fn mode(&self) -> Mode {
        self.block.mode.unwrap_or_else(|| self.settings.default_mode())
    }

    /// Outside a transaction, the mode lasts until the round's end.
    pub fn set_mode(&mut self, mode: Mode, more_follow: bool) -> Result<()> {
        if !more_follow && self.session.transaction() == Transaction::None {
            let warning = ClientError::new(code::NO_TRANSACTION, "SET TRANSACTION has no effect outside a transaction");
            return self.warn(warning.hint("write BEGIN first"));
        }
        self.block.mode = Some(mode);
        Ok(())
    }

    pub fn refuse_if_read_only(&self) -> Result<()> {
        match self.mode() {
            Mode::ReadOnly => Err(ClientError::new(code::READ_ONLY, "the transaction is READ ONLY")
                .hint("write in one that is READ WRITE")),
            Mode::ReadWrite => Ok(()),
        }
    }

    pub fn begin(&mut self, query: &Query, mode: Option<Mode>) -> Result<Execution> {
        let mode = Some(mode.unwrap_or(self.mode()));
        match self.session.transaction() {
            Transaction::None => {
                self.block = Block { opening: Some(query.sql.clone()), mode, ..Block::default() };
                return self.run_query(query, &[]);
            }
            _ if std::mem::take(&mut self.block.is_implicit) => {}
            _ => self.warn(ClientError::new(code::IN_TRANSACTION, "there is already a transaction in progress"))?,
        }
        self.block.mode = mode;
        Ok(Execution::Done("BEGIN".into()))
    }

    pub fn end(&mut self, query: &Query) -> Result<Execution> {
        let ended = self.run_query(query, &[]);
        self.tidy().and(ended)
    }

    /// Ends a round. An implicit transaction commits, which rolls it back if it has failed.
    pub fn settle(&mut self) -> Result<()> {
        let ended = match std::mem::take(&mut self.block.is_implicit) {
            true => self.session.execute("COMMIT", &[]).map(drop).map_err(ClientError::from),
            false => Ok(()),
        };
        self.tidy().and(ended)
    }

    /// Drops what lasts only as long as a transaction, if none is open.
    fn tidy(&mut self) -> Result<()> {
        if self.session.transaction() != Transaction::None {
            return Ok(());
        }
        self.block = Block::default();
        self.portals.retain(|_, portal| portal.is_held);
        self.settings.uncover(&self.session)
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

    /// The engine undoes all of a transaction or nothing, so this works where one of those is right.
    pub fn rollback_to(&mut self, name: &str) -> Result<()> {
        let at = self.find_savepoint(name)?;
        let writes = self.block.savepoints[at].1;
        if writes == 0 {
            self.session.execute("ROLLBACK", &[])?;
            self.session.execute(self.block.opening.as_deref().unwrap_or("BEGIN"), &[])?;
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
