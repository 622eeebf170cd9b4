//! The physical plan of an arrangement: steps, each over earlier ones. Rendering it cannot fail.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use serde::{Deserialize, Serialize};
use tailrace_common::wire;
use tailrace_expr::Op;
use tailrace_plan::view::Folding;

use crate::mapper::{Mapper, Picks};
use crate::row::Row;

/// Keeps one arrangement.
#[derive(Serialize, Deserialize)]
pub struct Dataflow {
    pub id: u64,
    /// The last gives its rows.
    pub steps: Vec<Step>,
    /// How many of their first columns are its key.
    pub keys: usize,
    /// Once this is set, operators do no more work.
    #[serde(skip)]
    pub dropped: Arc<AtomicBool>,
}

/// An arrangement that a step reads.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Source {
    /// That of another dataflow.
    Shared(u64),
    /// Inside a recursion, that of an earlier step.
    Local(usize),
}

#[derive(Serialize, Deserialize)]
pub enum Step {
    /// The changes to a table or a feed.
    Input(u64),
    /// One row with no columns.
    Unit,
    /// An arrangement's updates, picked from their key and the rest.
    Read(Source, Reading),
    Map(usize, #[serde(with = "wire::shared")] Arc<Mapper>),
    Union(Vec<usize>),
    Negate(usize),
    /// Pairs with equal keys, picked from the key and the rest of each. NULL matches NULL only if it says so.
    Join {
        sides: [Source; 2],
        picks: Picks,
        nulls_match: bool,
    },
    /// The same for rows, keyed by so many columns, with an arrangement as it is after their commit or else before.
    Half {
        rows: usize,
        keys: usize,
        other: u64,
        after: bool,
        picks: Picks,
    },
    /// Folds rows by so many first columns. Inside a recursion it gives a [`Source::Local`].
    Fold(usize, usize, #[serde(with = "wire::shared")] Arc<Folding>),
    /// See [`tailrace_plan::view::Op::Bounded`].
    Bounded {
        rows: usize,
        bound: usize,
        op: Op,
        rises: bool,
    },
    /// A recursion, with steps of its own: those that define its variables, and the one that it gives.
    Loop {
        steps: Vec<Step>,
        definitions: Vec<usize>,
        result: usize,
        most_rounds: u32,
    },
    /// Inside a recursion: the rows of a step outside.
    Enter(usize),
    /// Inside a recursion: a definition as of the round before.
    Variable(usize),
    /// Inside a recursion: rows arranged by so many first columns, as a [`Source::Local`].
    Arrange(usize, usize),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Reading {
    pub picks: Picks,
    /// The keys to read, ascending, if not all.
    pub keys: Option<Vec<Row>>,
    /// Whether to pass over the rows that were there when the dataflow began.
    pub only_changes: bool,
}
