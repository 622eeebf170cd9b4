//! The statements that act on a client's connection. Only the server runs them.

use super::{Pairs, Statement};

/// Whether a transaction may write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum AccessMode {
    ReadOnly,
    ReadWrite,
}

/// A statement that acts on a connection's savepoints, settings, cursors or data stream.
#[derive(Clone)]
#[allow(missing_docs)]
pub enum Command {
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    /// `SET LOCAL`, or a return to the setting's first value if there is no `value`.
    Set {
        name: String,
        value: Option<String>,
        is_local: bool,
    },
    /// Sets the mode of the open transaction, or with `is_default` the mode of those to come.
    SetTransaction {
        mode: Option<AccessMode>,
        is_default: bool,
    },
    ResetAll,
    /// Drops one prepared statement, or all of them.
    Deallocate(Option<String>),
    DiscardAll,
    Declare {
        name: String,
        is_binary: bool,
        is_held: bool,
        query: Box<Statement>,
    },
    /// `FETCH`, or `MOVE` if it `only_moves`.
    Fetch {
        name: String,
        count: u64,
        only_moves: bool,
    },
    /// Closes one cursor, or all of them.
    Close(Option<String>),
    /// `COPY ... FROM STDIN`. The names of its options are in lower case.
    CopyIn {
        table: String,
        columns: Vec<String>,
        options: Pairs,
    },
    /// `COPY ... TO STDOUT`, likewise.
    CopyOut {
        query: Box<Statement>,
        options: Pairs,
    },
}

impl Command {
    /// Returns the words that name the command in messages.
    pub fn words(&self) -> &'static str {
        match self {
            Command::Savepoint(_) => "SAVEPOINT",
            Command::Release(_) => "RELEASE",
            Command::RollbackTo(_) => "ROLLBACK TO a savepoint",
            Command::Set { is_local: true, .. } => "SET LOCAL",
            Command::Set { .. } | Command::ResetAll => "RESET",
            Command::SetTransaction { .. } => "SET TRANSACTION",
            Command::Deallocate(_) => "DEALLOCATE",
            Command::DiscardAll => "DISCARD",
            Command::Declare { .. } => "DECLARE",
            Command::Fetch { only_moves: true, .. } => "MOVE",
            Command::Fetch { .. } => "FETCH",
            Command::Close(_) => "CLOSE",
            Command::CopyIn { .. } => "COPY FROM STDIN",
            Command::CopyOut { .. } => "COPY TO STDOUT",
        }
    }
}
