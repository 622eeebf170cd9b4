//! The statements that begin and end a session's transaction, and its savepoints.

use std::sync::Arc;

use tailrace_common::{Error, Result};
use tailrace_sql::{TransactionControl, TransactionModes};

use super::state::SessionState;
use crate::runtime::context::StatementContext;
use crate::transaction::{Scope, Transaction};

/// Opens a transaction with some modes, or gives them to the open one. Returns true if one was open.
pub fn begin(session: &SessionState, modes: TransactionModes) -> Result<bool> {
    let mut block = session.block.lock();
    let was_open = block.is_some();
    let new = || Arc::new(Transaction::new(&session.database.runtime, Scope::Block));
    block.get_or_insert_with(new).set_modes(modes).map(|()| was_open)
}

/// Runs a statement, and returns its name.
pub fn run(session: &SessionState, control: &TransactionControl, context: &StatementContext) -> Result<&'static str> {
    let open = |what: &str| {
        let missing = || Error::query(format!("{what} needs a transaction")).hint("write BEGIN first").coded("25P01");
        session.open_transaction().ok_or_else(missing)
    };
    let recovers = matches!(
        control,
        TransactionControl::Commit | TransactionControl::Rollback | TransactionControl::RollbackTo(_)
    );
    if !recovers {
        session.admit(false)?;
    }
    match control {
        TransactionControl::Begin(modes) => {
            if begin(session, *modes)? {
                (context.notify)("there is already a transaction in progress".into());
            }
            Ok("BEGIN")
        }
        TransactionControl::SetModes(modes) => {
            match session.open_transaction() {
                Some(transaction) => transaction.set_modes(*modes)?,
                None => (context.notify)("SET TRANSACTION has no effect outside a transaction".into()),
            }
            Ok("SET")
        }
        TransactionControl::Commit => {
            let ended = session.block.lock().take();
            match ended {
                Some(transaction) if transaction.has_failed() => Ok("ROLLBACK"),
                Some(transaction) if transaction.has_work() => {
                    let catalog = Some(&session.database.catalog);
                    transaction.commit(context.completion_edits()?, catalog, context).map(|()| "COMMIT")
                }
                _ => Ok("COMMIT"),
            }
        }
        TransactionControl::Rollback => {
            let _ended = session.block.lock().take();
            Ok("ROLLBACK")
        }
        TransactionControl::Savepoint(name) => open("SAVEPOINT")?.savepoint(name).map(|()| "SAVEPOINT"),
        TransactionControl::Release(name) => open("RELEASE")?.release(name).map(|()| "RELEASE"),
        TransactionControl::RollbackTo(name) => open("ROLLBACK TO")?.rollback_to(name).map(|()| "ROLLBACK"),
    }
}
