//! The statements that act on a transaction, and those that act on a client's connection, which only the server runs.

use super::{Pairs, Statement};

/// Whether a transaction may write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum AccessMode {
    ReadOnly,
    ReadWrite,
}

/// What a transaction sees of the commits of others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// Each statement sees those before it.
    ReadCommitted,
    /// All statements see those before the first.
    RepeatableRead,
}

/// The modes that a statement names for a transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct TransactionModes {
    pub access: Option<AccessMode>,
    pub isolation: Option<Isolation>,
}

impl TransactionModes {
    /// Returns these modes, with those of `others` where these name none.
    pub fn or(self, others: TransactionModes) -> TransactionModes {
        TransactionModes { access: self.access.or(others.access), isolation: self.isolation.or(others.isolation) }
    }
}

/// A statement that begins or ends a transaction, or a part of one.
#[derive(Clone)]
#[allow(missing_docs)]
pub enum TransactionControl {
    Begin(TransactionModes),
    SetModes(TransactionModes),
    Commit,
    Rollback,
    Savepoint(String),
    Release(String),
    RollbackTo(String),
}

/// A statement that acts on a connection's settings, cursors or data stream.
#[derive(Clone)]
#[allow(missing_docs)]
pub enum Command {
    /// `SET LOCAL`, or a return to the setting's first value if there is no `value`.
    Set {
        name: String,
        value: Option<String>,
        is_local: bool,
    },
    /// Sets the modes of the transactions to come.
    SetDefaultModes(TransactionModes),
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
            Command::Set { is_local: true, .. } => "SET LOCAL",
            Command::Set { .. } | Command::ResetAll => "RESET",
            Command::SetDefaultModes(_) => "SET SESSION CHARACTERISTICS",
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
