//! The physical plan of an arrangement: a list of steps, each of which reads earlier ones. Rendering it cannot fail.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use tailrace_common::{Error, wire};
use tailrace_expr::Op;
use tailrace_plan::view::Folding;

use crate::mapper::{Mapper, Projection, RangeFilter};
use crate::row::Row;

/// The dataflow that maintains one arrangement.
#[derive(Serialize, Deserialize)]
pub struct Dataflow {
    pub id: u64,
    /// The arrangement's name in messages.
    pub name: String,
    /// The ids of the arrangements that it depends on, itself included, in ascending order.
    pub lineage: Vec<u64>,
    /// The steps. The last one outputs the arrangement's rows.
    pub steps: Vec<Step>,
    /// The number of leading columns that form the key.
    pub keys: usize,
    #[serde(skip)]
    pub status: Arc<DataflowStatus>,
}

/// Whether a dataflow still runs. All the workers of a process share it.
#[derive(Default)]
pub struct DataflowStatus {
    pub is_dropped: AtomicBool,
    /// The panic, or the lack of memory, that has ended the dataflow for good.
    pub failure: OnceLock<Error>,
}

impl DataflowStatus {
    /// Returns true if operators should do no more work.
    pub fn is_stopped(&self) -> bool {
        self.is_dropped.load(Relaxed) || self.failure.get().is_some()
    }
}

/// An arrangement that a step reads.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum ArrangementRef {
    /// The arrangement of another dataflow, by its id.
    Shared(u64),
    /// The arrangement that an earlier step of the same recursion makes.
    Local(usize),
}

#[derive(Serialize, Deserialize)]
pub enum Step {
    /// The changes to a table or a feed.
    Input(u64),
    /// One row with no columns.
    Unit,
    /// Reads an arrangement's updates.
    Read(ArrangementRef, ReadPlan),
    Map(usize, #[serde(with = "wire::shared")] Arc<Mapper>),
    Union(Vec<usize>),
    Negate(usize),
    /// Joins two arrangements by key. The output is projected from the key and the other columns of each side. NULL
    /// keys match only if `nulls_match`. Pairs that fail the `range` may be left out.
    Join {
        sides: [ArrangementRef; 2],
        projection: Projection,
        nulls_match: bool,
        range: Option<RangeFilter>,
    },
    /// A half join: joins the updates of step `rows`, whose key is their first `keys` columns, with arrangement `other`
    /// as it is `after` their commit, or else before it.
    Half {
        rows: usize,
        keys: usize,
        other: u64,
        after: bool,
        range: Option<RangeFilter>,
        projection: Projection,
    },
    /// Folds a step's rows, grouped by a number of leading columns. Inside a recursion it makes a
    /// [`ArrangementRef::Local`].
    Fold(usize, usize, #[serde(with = "wire::shared")] Arc<Folding>),
    /// See [`tailrace_plan::view::Op::Bounded`].
    Bounded {
        rows: usize,
        bound: usize,
        op: Op,
        rises: bool,
    },
    /// A recursion, with steps of its own. `definitions` are the steps that define its variables, and `result` is the
    /// step that it outputs.
    Loop {
        steps: Vec<Step>,
        definitions: Vec<usize>,
        result: usize,
        most_rounds: u32,
    },
    /// Inside a recursion: the rows of a step outside.
    Enter(usize),
    /// Inside a recursion: a definition's rows as of the previous round.
    Variable(usize),
    /// Inside a recursion: arranges a step's rows by a number of leading columns, as a [`ArrangementRef::Local`].
    Arrange(usize, usize),
}

/// What a [`Step::Read`] takes from an arrangement.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReadPlan {
    pub projection: Projection,
    /// The keys to read, in ascending order, or `None` for all.
    pub keys: Option<Vec<Row>>,
    /// True if the rows that existed when the dataflow began are skipped.
    pub only_changes: bool,
}
