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
mod together;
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
    /// The tables and subqueries that the job reads.
    pub inputs: Vec<Input>,
    /// The results that the job shares with its build sides. They are computed before anything else, in this order.
    #[serde(skip)]
    pub shared: Vec<SharedJob>,
    /// The build sides of the job's hash joins, which are built before it starts.
    pub build_sides: Vec<BuildSide>,
    /// The operators that keep state. An operator feeds only later ones.
    pub operators: Vec<Operator>,
    /// How many times the job's statements name an input. A row's sequence number starts with the branch that it came
    /// by.
    pub branches: usize,
    /// The results.
    pub outputs: Vec<Output>,
}

/// A job whose result several parts of a statement read.
pub struct SharedJob {
    /// The job that gives the rows.
    pub job: Job,
    /// The source that the rows are stored in.
    pub result: Arc<SharedResult>,
    /// The rows and the memory of the result.
    pub metrics: Arc<Metrics>,
}

/// An input of a job, and the pipelines that its rows go through.
#[derive(Serialize, Deserialize)]
pub struct Input {
    /// Where the rows come from.
    pub origin: Origin,
    /// The columns that are used, ascending, and their slots.
    pub columns: Vec<(usize, Slot)>,
    /// The input's event time and watermark, if an operator uses them.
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
    /// Whether the time is processing time.
    pub processing: bool,
}

/// The build side of a hash join: a table that is built once, and probed by every worker.
#[derive(Serialize, Deserialize)]
pub struct BuildSide {
    /// The job that gives the table's rows: the keys, and then the payload.
    pub job: Job,
    /// How many of the job's columns are keys.
    pub keys: usize,
    /// The slots of the other columns.
    pub payload: Vec<Slot>,
    /// How the rows of a key are searched.
    pub range: RangeSearch,
    /// The rows, the time and the memory that building the table took.
    #[serde(skip)]
    pub metrics: Arc<Metrics>,
}

/// How a probe searches the rows that a build side has for its key.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RangeSearch {
    /// At most two inequalities `probe op value`, which every match passes. Each value holds no call, and reads the
    /// columns that the build side's job gives after the payload, numbered from zero.
    pub bounds: Vec<(Op, Expr)>,
    /// True for a semi or an anti join, whose probe goes on with one match at most.
    pub stops_at_first_match: bool,
}

/// An operator with state, which is spread over the workers by key.
#[derive(Serialize, Deserialize)]
pub struct Operator {
    /// What the operator does.
    pub kind: OperatorKind,
    /// The operator's inputs, unless it takes groups.
    pub sides: Vec<Side>,
    /// The slots of the columns that it computes. Its results also have its sides' slots.
    pub results: Vec<Slot>,
    /// The slot of a time or a sequence number by which the results are in order.
    pub at: Option<Slot>,
    /// What the operator keeps without end, in words for a warning, if its input never ends.
    pub unbounded_state: Option<String>,
    /// The pipeline that takes its results.
    pub pipeline: Pipeline,
    /// What the operator has done.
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
    /// Computes ranks, value functions and the aggregates of frames.
    Over(Box<Over>),
    /// Aggregates count windows. Its results are the keys, the accumulators and the bounds.
    Counts(Box<Over>, Windows),
    /// Joins two sides. The pipeline keeps the pairs that meet the rest of the condition.
    Join(Box<Join>, Option<Pipeline>),
}

/// The rows of one input of an operator.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Side {
    /// The slots of the side's columns.
    pub slots: Vec<Slot>,
    /// The slots of the keys, which choose a row's worker.
    pub keys: Vec<Slot>,
    /// The slot of the time that the side's watermark is on. Without one, rows wait for the end of the input.
    pub time: Option<Slot>,
    /// The slot of each row's sequence number.
    pub sequence_number: Option<Slot>,
    /// Whether every worker gets every row.
    pub broadcast: bool,
}

/// An operator that merges the workers' groups, by window or not.
#[derive(Serialize, Deserialize)]
pub struct Aggregation {
    /// The number of keys.
    pub keys: usize,
    /// The accumulators. For sessions, the last two are the least and the greatest time.
    pub accumulators: Vec<Accumulator>,
    /// When the groups are given.
    pub emit_mode: EmitMode,
    /// Whether the groups that update are windows, as with `EMIT ON UPDATE`. No row comes for one of those once it may
    /// be forgotten.
    pub open: bool,
}

/// When an aggregation gives its results.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum EmitMode {
    /// As the watermark passes each window.
    Windows(Windows),
    /// As the watermark passes each session, with this gap.
    Sessions(i64),
    /// When its input ends.
    AtEnd,
    /// As the groups change. A key is forgotten when it has had no row for so many ticks.
    Updates(Option<i64>),
}

/// One result of a job.
#[derive(Serialize, Deserialize)]
pub struct Output {
    /// The result's columns.
    #[serde(with = "tailrace_common::wire")]
    pub fields: Fields,
    /// Whether the result is a changelog, whose first column is `op`.
    pub updates: bool,
    /// Whether the result never ends.
    pub unbounded: bool,
    /// Whether its rows come in the order of their input. Groups come in no fixed order.
    pub in_input_order: bool,
    /// `ORDER BY`, over the columns of the output's pipelines. The columns past `fields` are there only to be sorted
    /// by.
    pub order: Vec<SortKey>,
    /// `OFFSET`.
    pub offset: usize,
    /// `LIMIT`.
    pub limit: Option<usize>,
    /// What sorting and limiting the result has taken.
    #[serde(skip)]
    pub metrics: Arc<Metrics>,
}

/// Stages, and where their rows go.
#[derive(Default, Serialize, Deserialize)]
pub struct Pipeline {
    /// The slots that the pipeline reads from the input or the operator at its start, ascending.
    pub needs: Vec<Slot>,
    /// The stages, in order.
    pub stages: Vec<Stage>,
    /// Where the rows go.
    pub target: Target,
    /// What the pipeline's target has done.
    #[serde(skip)]
    pub metrics: Arc<Metrics>,
}

/// The end of a pipeline.
#[derive(Default, Serialize, Deserialize)]
pub enum Target {
    /// No target. A pipeline has none only while its job is being built.
    #[default]
    Unset,
    /// Into an output.
    Output {
        /// The index of the output.
        index: usize,
        /// The slots of its columns.
        columns: Vec<Slot>,
        /// For the results of an operator, the slot that they are in order of.
        end: Option<Slot>,
    },
    /// Into this worker's panes.
    Panes(Box<Grouping>),
    /// To the worker that owns each row's key.
    Rows {
        /// The index of the operator.
        index: usize,
        /// The index of the operator's side.
        side: usize,
        /// The pipeline's slot for each of that side's slots.
        columns: Vec<Slot>,
        /// Where the watermark of the rows comes from.
        watermark_source: WatermarkSource,
    },
}

/// The last loop of a pipeline, which adds rows to their groups.
#[derive(Clone, Serialize, Deserialize)]
pub struct Grouping {
    /// The operators that get the panes. There are several if windows share them.
    pub feeds: Vec<usize>,
    /// For each of those operators, the positions of its accumulators among this grouping's.
    pub positions: Vec<Vec<usize>>,
    /// The steps that the loop runs on a row before it adds that.
    pub body: Loop,
    /// The keys.
    pub keys: Vec<Expr>,
    /// The accumulators, as rows are added to them.
    pub accumulators: Vec<Accumulator>,
    /// The same accumulators as operators merge them, and as outlines describe them.
    pub portable: Vec<Accumulator>,
    /// How a row's pane is found. Without this, there is one pane.
    pub assigner: Option<WindowAssigner>,
    /// Where the watermark of the groups comes from.
    pub watermark_source: WatermarkSource,
}

impl Grouping {
    /// Returns true if a compiled loop adds rows to the accumulators. If not, the keys and the arguments are slots.
    pub fn is_compiled(&self) -> bool {
        self.accumulators.iter().all(|accumulator| accumulator.fold.is_compiled())
    }
}

/// How rows are put in windows.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct WindowAssigner {
    /// The slot of the event time.
    pub time: Slot,
    /// The windows.
    pub windows: Windows,
    /// Whether the row is for one window alone: the one whose last tick is its time.
    pub assigned: bool,
    /// Where the watermark on that time comes from.
    pub watermark_source: WatermarkSource,
}

/// Where a pipeline's watermark comes from.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum WatermarkSource {
    /// There is no watermark, so windows close when the input ends.
    None,
    /// The watermark is that of the pipeline's input. Only then can rows be late.
    Clock,
    /// The watermark is that of the operator at the pipeline's start, less so many ticks.
    Behind(i64),
    /// The watermark is how far the input has been read, as a sequence number of this branch.
    SequenceNumber(usize),
}

/// One step over a batch of rows.
#[derive(Serialize, Deserialize)]
pub struct Stage {
    /// What the stage does.
    pub kind: StageKind,
    /// The slots that later stages use, ascending.
    pub live: Vec<Slot>,
    /// What the stage has done.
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
    /// Takes out and reports the rows that are in no window. The list has the windows of all operators that share the
    /// panes.
    RejectUnwindowed(WindowAssigner, Vec<Windows>),
    /// Takes out and reports the rows that have no time, or one behind their watermark.
    RejectLate {
        /// The slot of the event time.
        time: Slot,
        /// Whether rows have watermarks.
        can_be_late: bool,
        /// If this is given, every row stays, and this slot gets the later of the row's time and its watermark.
        raised: Option<Slot>,
    },
    /// Fills a slot with each row's sequence number in this branch.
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
    /// Goes on once for each match in a build side, whose payload is then in its slots.
    Probe {
        /// The index of the build side.
        build_side: usize,
        /// The keys.
        keys: Vec<Expr>,
        /// The row's value in each bound of the table's [`RangeSearch`]. A failure to compute one is no error.
        bounds: Vec<Expr>,
        /// For a left join, the rest of its condition.
        outer: Option<Expr>,
    },
}

impl Step {
    /// Returns the expressions that the step evaluates.
    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        let (first, lists): (_, [&[Expr]; 2]) = match self {
            Step::Compute(_, expr) | Step::Filter(expr) => (Some(expr), [&[], &[]]),
            Step::Probe { keys, bounds, outer, .. } => (outer.as_ref(), [keys, bounds]),
        };
        first.into_iter().chain(lists.into_iter().flatten())
    }
}
