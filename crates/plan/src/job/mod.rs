//! The physical plan: what each worker does to each batch of rows.
//!
//! A job is pipelines. Each starts at an input or at an [`Operator`]'s results, runs [`Stage`]s
//! that are vector kernels or compiled loops, and ends in an operator or an output. Columns live
//! in numbered *slots*; in a job, `Expr::column(n, _)` is slot `n`.

mod build;
mod explain;
mod metrics;
mod operators;
mod outline;
mod pushdown;
mod range;
mod share;
mod slots;
mod stages;
mod walk;

use std::sync::Arc;

use arrow::datatypes::{DataType, Fields};
use serde::{Deserialize, Serialize};
use tailrace_expr::aggregate::Accumulator;
use tailrace_expr::{Expr, Kernel, Op, SortKey};

pub use self::metrics::{Metrics, PlanLine};
pub use self::outline::{Outline, Outlines};
use crate::join::Join;
use crate::over::Over;
use crate::source::{Column, SharedResult, Table};
use crate::window::Windows;

/// The number of a column within a job.
pub type Slot = usize;

/// Queries that run together, over one read of their tables.
#[derive(Default, Serialize, Deserialize)]
pub struct Job {
    /// The name and type of each slot.
    pub slots: Vec<Column>,
    /// What is read.
    pub inputs: Vec<Input>,
    /// The results that it shares with its build sides. They are computed before anything else, in this order.
    #[serde(skip)]
    pub shared: Vec<SharedJob>,
    /// Look-up tables, which are built first. Each job's output is the keys, then the payload.
    pub build_sides: Vec<BuildSide>,
    /// What keeps state. An operator feeds only later ones.
    pub operators: Vec<Operator>,
    /// How many times its statements name an input. A row's place starts with which of those it came by.
    pub branches: usize,
    /// The results.
    pub outputs: Vec<Output>,
}

/// A job whose result several parts of a statement read.
pub struct SharedJob {
    /// The job that gives the rows.
    pub job: Job,
    /// Where they go.
    pub result: Arc<SharedResult>,
    /// What keeping them takes.
    pub metrics: Arc<Metrics>,
}

/// Rows to read, and what is done with them.
#[derive(Serialize, Deserialize)]
pub struct Input {
    /// Where they come from.
    pub origin: Origin,
    /// The columns that are used, ascending, and their slots.
    pub columns: Vec<(usize, Slot)>,
    /// The event time, if a window uses its watermark.
    pub clock: Option<Clock>,
    /// The pipelines that take each morsel.
    pub pipelines: Vec<Pipeline>,
    /// What has been read.
    #[serde(skip)]
    pub metrics: Arc<Metrics>,
}

/// Where an input's rows come from.
#[derive(Serialize, Deserialize)]
pub enum Origin {
    /// A table.
    Table(#[serde(with = "tailrace_common::wire")] Arc<Table>),
    /// A job that runs to its end first, since its rows are sorted or limited.
    Job(Box<Job>),
}

/// How an input's watermark is found, before any filter.
#[derive(Serialize, Deserialize)]
pub struct Clock {
    /// The stages that compute the time.
    pub stages: Vec<Stage>,
    /// The event time.
    pub time: Slot,
    /// The watermark's delay, in ticks of the time.
    pub delay: i64,
    /// Whether it is processing time.
    pub processing: bool,
}

/// A table that is built once and probed by every worker.
#[derive(Serialize, Deserialize)]
pub struct BuildSide {
    /// The job that gives its rows.
    pub job: Job,
    /// How many of the job's columns are keys.
    pub keys: usize,
    /// The slots of the other columns.
    pub payload: Vec<Slot>,
    /// How the rows of a key are searched.
    pub range: RangeSearch,
    /// What building it took.
    #[serde(skip)]
    pub metrics: Arc<Metrics>,
}

/// How a probe searches the rows that a build side has for its key.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RangeSearch {
    /// At most two inequalities `probe op value`, which every match passes. Each value holds no call, and reads the columns
    /// that the build side's job gives after the payload, numbered from zero.
    pub bounds: Vec<(Op, Expr)>,
    /// True for a semi or an anti join, whose probe goes on with one match at most.
    pub stops_at_first_match: bool,
}

/// State that is spread over the workers by key.
#[derive(Serialize, Deserialize)]
pub struct Operator {
    /// What it does.
    pub task: OperatorKind,
    /// The rows that it takes, unless it takes groups.
    pub sides: Vec<Side>,
    /// The slots of the columns that it computes. Its results also have its sides' slots.
    pub results: Vec<Slot>,
    /// A time or a place by which its results are in order.
    pub at: Option<Slot>,
    /// What it keeps without end, if its input never ends.
    pub unbounded_state: Option<String>,
    /// The pipeline that takes its results.
    pub pipeline: Pipeline,
    /// What it has done.
    #[serde(skip)]
    pub metrics: Arc<Metrics>,
}

/// What an operator does. Its expressions are slots of its sides.
#[derive(Serialize, Deserialize)]
pub enum OperatorKind {
    /// Merges groups. Its results are the keys, the accumulators, and then the bounds or the sign.
    Groups(Aggregation),
    /// Keeps rows until their session, with this gap, ends. Its results are the bounds.
    Sessions(i64),
    /// Computes ranks, picks and frames.
    Over(Box<Over>),
    /// Aggregates count windows. Its results are the keys, the accumulators and the bounds.
    Counts(Box<Over>, Windows),
    /// Joins. The pipeline keeps the pairs that meet the rest of the condition.
    Join(Box<Join>, Option<Pipeline>),
}

/// The rows of one input of an operator.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Side {
    /// Its columns.
    pub slots: Vec<Slot>,
    /// Those that choose a row's worker.
    pub keys: Vec<Slot>,
    /// The one that its watermark is on. Without it, rows wait for the end of the input.
    pub time: Option<Slot>,
    /// The one that has each row's place in the input.
    pub place: Option<Slot>,
    /// Whether every worker gets every row.
    pub broadcast: bool,
}

/// Groups, by window or not.
#[derive(Serialize, Deserialize)]
pub struct Aggregation {
    /// The number of keys.
    pub keys: usize,
    /// The accumulators. For sessions, the last two are the least and the greatest time.
    pub accumulators: Vec<Accumulator>,
    /// How its groups end.
    pub closing: EmitMode,
    /// Whether its groups that update are windows. No row comes for one of those once it may be forgotten.
    pub open: bool,
}

/// When an aggregation gives its results.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum EmitMode {
    /// As the watermark passes each window.
    Windows(Windows),
    /// As it passes each session, with this gap.
    Sessions(i64),
    /// When its input ends.
    AtEnd,
    /// As they change. A key is forgotten after so many ticks of silence.
    Updates(Option<i64>),
}

/// One result.
#[derive(Serialize, Deserialize)]
pub struct Output {
    /// Its columns.
    #[serde(with = "tailrace_common::wire")]
    pub fields: Fields,
    /// Whether it is a changelog, whose first column is `op`.
    pub updates: bool,
    /// Whether it never ends.
    pub unbounded: bool,
    /// Whether its rows come in the order of their input. Groups come in no fixed order.
    pub in_input_order: bool,
    /// `ORDER BY`, over the columns of its pipelines; those past `fields` are only for this.
    pub order: Vec<SortKey>,
    /// `OFFSET`.
    pub offset: usize,
    /// `LIMIT`.
    pub limit: Option<usize>,
    /// What sorting and limiting it has taken.
    #[serde(skip)]
    pub metrics: Arc<Metrics>,
}

/// Stages, and where their rows go.
#[derive(Default, Serialize, Deserialize)]
pub struct Pipeline {
    /// The slots that it reads from its head, ascending.
    pub needs: Vec<Slot>,
    /// The stages, in order.
    pub stages: Vec<Stage>,
    /// Where the rows go.
    pub target: Target,
    /// What its target has done.
    #[serde(skip)]
    pub metrics: Arc<Metrics>,
}

/// The end of a pipeline.
#[derive(Default, Serialize, Deserialize)]
pub enum Target {
    /// Nowhere yet: only while a job is being built.
    #[default]
    Unset,
    /// Into an output.
    Output {
        /// Which.
        index: usize,
        /// The slots of its columns.
        columns: Vec<Slot>,
        /// For the results of an operator, what they are in order of.
        end: Option<Slot>,
    },
    /// Into this worker's panes.
    Panes(Box<Grouping>),
    /// To the worker that owns each row's key.
    Rows {
        /// Which operator.
        index: usize,
        /// Which of its sides.
        side: usize,
        /// The slot for each of that side's.
        columns: Vec<Slot>,
        /// What says that no earlier row will come.
        progress: WatermarkSource,
    },
}

/// The last loop of a pipeline, which adds rows to their groups.
#[derive(Clone, Serialize, Deserialize)]
pub struct Grouping {
    /// The operators that get its panes. There are several if windows share them.
    pub feeds: Vec<usize>,
    /// What the loop does first.
    pub body: Loop,
    /// The keys.
    pub keys: Vec<Expr>,
    /// The accumulators.
    pub accumulators: Vec<Accumulator>,
    /// How a row's pane is found. With none, there is one pane.
    pub timing: Option<WindowAssigner>,
    /// What says that no earlier row will come.
    pub progress: WatermarkSource,
}

impl Grouping {
    /// Whether a compiled loop adds rows to its accumulators. If not, its keys and arguments are slots.
    pub fn is_compiled(&self) -> bool {
        self.accumulators.iter().all(|accumulator| accumulator.fold.is_compiled())
    }
}

/// How rows are put in windows.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct WindowAssigner {
    /// The time.
    pub time: Slot,
    /// The windows.
    pub windows: Windows,
    /// Whether the row is for one window alone: the one whose last tick is its time.
    pub assigned: bool,
    /// What says that no earlier time will come.
    pub progress: WatermarkSource,
}

/// Where a pipeline's watermark comes from.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum WatermarkSource {
    /// Nowhere: its windows close when it ends.
    None,
    /// From its input's clock. Only then can rows be late.
    Clock,
    /// From the operator at its start, less so many ticks.
    Behind(i64),
    /// From how far its input has been read, as a place of this branch.
    SequenceNumber(usize),
}

/// One step over a batch of rows.
#[derive(Serialize, Deserialize)]
pub struct Stage {
    /// What it does.
    pub work: StageKind,
    /// The slots that later stages use, ascending.
    pub live: Vec<Slot>,
    /// What it has done.
    #[serde(skip)]
    pub metrics: Arc<Metrics>,
}

/// What a stage does.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum StageKind {
    /// Runs a compiled loop.
    Loop(Loop),
    /// Runs a vector kernel.
    Call(Slot, Call),
    /// Repeats each row for each element of an array.
    Unnest {
        /// The array.
        list: Slot,
        /// The element.
        element: Slot,
        /// Whether a row with no elements stays, with NULL.
        outer: bool,
    },
    /// Takes out and reports the rows that are in no window. With shared panes, it lists their windows.
    RejectUnwindowed(WindowAssigner, Vec<Windows>),
    /// Takes out and reports the rows that have no time, or one behind their watermark.
    RejectLate {
        /// The time.
        time: Slot,
        /// Whether rows have watermarks.
        can_be_late: bool,
        /// With this, every row stays, and it gets the later of the row's time and its watermark.
        raised: Option<Slot>,
    },
    /// Fills a slot with each row's place, in this branch.
    SequenceNumber(Slot, usize),
    /// Repeats each row for each of its windows, with the bounds in these slots.
    Expand(WindowAssigner, [Slot; 3]),
}

/// A call of a vector kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Call {
    /// The kernel.
    pub kernel: Kernel,
    /// Slots and constants.
    pub args: Vec<Expr>,
    /// A condition. Where it is not true the kernel does not run, and the result is NULL.
    pub guard: Option<Slot>,
    /// The type of the result.
    #[serde(with = "tailrace_common::wire")]
    pub ty: DataType,
}

/// SIMD selection, then machine code for each selected row.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Loop {
    /// Comparisons of a slot with a constant, in that order, which SIMD kernels apply first.
    pub tests: Vec<Expr>,
    /// What is done to each row.
    pub steps: Vec<Step>,
}

/// One step of a compiled loop. Its expressions hold no calls.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// Fills a slot.
    Compute(Slot, Expr),
    /// Passes over the row unless a condition is true.
    Filter(Expr),
    /// Goes on once for each match in a look-up table, whose payload is then in its slots.
    Probe {
        /// Which table.
        lookup: usize,
        /// The keys.
        keys: Vec<Expr>,
        /// The row's value in each bound of the table's [`RangeSearch`]. A failure to compute one is no error.
        bounds: Vec<Expr>,
        /// For a left join, the rest of its condition.
        outer: Option<Expr>,
    },
}

impl Step {
    /// The expressions that it evaluates.
    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        let (first, lists): (_, [&[Expr]; 2]) = match self {
            Step::Compute(_, expr) | Step::Filter(expr) => (Some(expr), [&[], &[]]),
            Step::Probe { keys, bounds, outer, .. } => (outer.as_ref(), [keys, bounds]),
        };
        first.into_iter().chain(lists.into_iter().flatten())
    }
}
