//! What the dataflow asks of an operator, and what an operator's workers share.

pub mod aggregate;
pub mod join;
pub mod over;
pub mod session_rows;
pub mod sort;
pub mod top_n;

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::{DataType, Int64Type};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_common::{Error, Result, types};
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::{Consumer, Spillable};
use tailrace_exec::stages::{StageContext, Stages};
use tailrace_jit::KeyCode;
use tailrace_kernels::has_fast_tier;
use tailrace_plan::job::{self, EmitMode, Metrics, OperatorKind, Side, Slot};
use tailrace_plan::join::TimeBound;
use tailrace_plan::settings::Strategy;
use tailrace_plan::window::{FINAL_WATERMARK, NO_WATERMARK};

use crate::checkpoint::Ledger;
use crate::execution::Execution;
use crate::operators::aggregate::count_sliding::Counts;
use crate::operators::aggregate::count_tumbling::Tumbles;
use crate::operators::aggregate::merge::Merging;
use crate::operators::aggregate::sessions::Sessions;
use crate::operators::aggregate::windows::Groups;
use crate::operators::join::asof::Asof;
use crate::operators::join::symmetric::Join;
use crate::operators::over::general::Over;
use crate::operators::over::lag::Lags;
use crate::operators::over::single_key::Sliding;
use crate::operators::session_rows::SessionRows;
use crate::pipeline::{Pipeline, Site};
use crate::state::disk::Disk;
use crate::state::partitions::Buckets;
use crate::state::portable::{Partials, Saved};

/// How far event time has come at the end of an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reached {
    pub watermark: i64,
    /// The greatest time that has been seen.
    pub latest: i64,
    /// The greatest time that waits to be confirmed. Unlike `latest`, it is forgotten if it proves to be a stray.
    #[serde(default)]
    pub jump: Option<i64>,
}

impl Reached {
    /// What [`Reached::and`] leaves any other as.
    pub const ANY: Reached = Reached { watermark: FINAL_WATERMARK, latest: NO_WATERMARK, jump: None };

    /// Where an input starts.
    pub const NOWHERE: Reached = Reached { watermark: NO_WATERMARK, latest: NO_WATERMARK, jump: None };

    /// That of two inputs together.
    pub fn and(self, other: Reached) -> Reached {
        Reached {
            watermark: self.watermark.min(other.watermark),
            latest: self.latest.max(other.latest),
            jump: self.jump.max(other.jump),
        }
    }
}

/// One worker's share of an operator's state. It gets all of an epoch's input, then gives that epoch's results.
pub trait Operator: Spillable {
    /// Takes groups, or rows of one of its sides.
    fn accept(&mut self, side: usize, partials: Partials) -> Result<()>;

    /// The next results, of which there may be no rows; `None` once it has given all that are due.
    fn next(&mut self, reached: Reached, pass: &mut StageContext) -> Result<Option<Batch>>;

    /// Whether a window that ends at the watermark is still open, as a session is.
    fn is_behind(&self) -> bool {
        false
    }

    /// Between epochs, a copy of all that it holds.
    fn export(&mut self) -> Result<Vec<Saved>>;

    /// Before anything else, takes all that any worker had kept of a side, for the keys that are now its own.
    fn restore(&mut self, _side: usize, _kept: Batch) -> Result<()> {
        Err(Error::internal("an operator got state that it does not export"))
    }
}

/// The rest of a join's condition.
pub struct Rest {
    pub needs: Vec<Slot>,
    pub stages: Stages,
}

/// An operator, ready to run.
pub struct Station {
    pub task: OperatorKind,
    pub sides: Vec<Side>,
    pub results: Vec<Slot>,
    pub at: Option<Slot>,
    /// Whether its state grows without end.
    pub hoards: bool,
    /// Whether it joins a closed window by sorting, and not by hashing.
    pub sorts: bool,
    /// The workers that its rows are dealt to. Rows that each of them needs stay in one process, where they are shared.
    pub workers: usize,
    /// The code for its keys, and for those and then a time.
    pub code: KeyCode,
    pub code_with_time: KeyCode,
    pub rest: Option<Rest>,
    pub pipeline: Arc<Pipeline>,
    pub consumer: Arc<Consumer>,
    /// How the latest of its groups are best merged.
    pub merging: Mutex<Merging>,
    pub ledger: Arc<Ledger>,
}

impl Station {
    pub fn new(operator: job::Operator, site: &mut Site) -> Result<Arc<Station>> {
        let (job::Operator { mut task, sides, results, at, unbounded_state, pipeline, metrics }, scope) =
            (operator, &site.compile_context.scope);
        let (keys, time) = match &task {
            OperatorKind::Groups(aggregation) => (&results[..aggregation.keys], None),
            _ => (&sides[0].keys[..], sides[0].time),
        };
        let consumer = consumer(
            &task,
            Vec::from_iter(keys.iter().map(|key| scope.slots[*key].name.as_str())),
            unbounded_state.as_deref(),
            site,
            &metrics,
        );
        let code = |time: Option<Slot>| {
            KeyCode::new(keys.iter().chain(&time).map(|slot| scope.slots[*slot].ty.clone()).collect())
        };
        let (code, code_with_time) = (code(None), code(time));
        let rest = if let OperatorKind::Join(_, rest) = &mut task { rest.take() } else { None };
        let rest = rest.map(|rest| Rest { needs: rest.needs, stages: Stages::new(rest.stages, &site.compile_context) });
        // When these forget a key depends on how the input was cut up, so their input would not bring them back.
        let is_always_whole = match &task {
            OperatorKind::Groups(aggregation) => {
                matches!(aggregation.closing, EmitMode::Updates(Some(_))) && !aggregation.open
            }
            OperatorKind::Join(join, _) => {
                matches!(join.time_bound, TimeBound::Nearest { forward: true, ttl: Some(_), .. })
            }
            _ => false,
        };
        let (pipeline, ledger) =
            (Pipeline::new(pipeline, site)?, Arc::new(Ledger::new(&metrics, is_always_whole, site.follows)));
        let workers = if sides.iter().any(|side| side.broadcast) { site.threads } else { site.workers };
        Ok(Arc::new(Station {
            task,
            sides,
            results,
            at,
            hoards: unbounded_state.is_some(),
            sorts: site.forced.map_or_else(has_fast_tier, |forced| forced == Strategy::Sort),
            workers,
            ledger,
            consumer,
            merging: Merging::Whole.into(),
            code,
            code_with_time,
            rest,
            pipeline,
        }))
    }

    /// How one worker splits rows by the keys in these slots.
    pub fn buckets(&self, keys: Vec<Slot>) -> Buckets {
        Buckets { keys, workers: self.workers, disk: Disk::new(&self.consumer) }
    }

    /// How its groups end, if it takes groups.
    pub fn closing(&self) -> Option<EmitMode> {
        if let OperatorKind::Groups(aggregation) = &self.task { Some(aggregation.closing) } else { None }
    }

    /// The slots of a side that its results must have, ascending.
    pub fn needed(&self, side: usize) -> Vec<Slot> {
        self.pipeline.needs.iter().copied().filter(|slot| self.sides[side].slots.contains(slot)).collect()
    }

    /// If its groups leave it by window: the first that a watermark leaves open, and the least `last` of a pane that counts then.
    pub fn open_panes(&self, watermark: i64) -> Option<(i64, i64)> {
        let Some(EmitMode::Windows(windows)) = self.closing() else { return None };
        Some((windows.first_open(watermark), windows.first_open(watermark).saturating_sub(windows.fill)))
    }

    /// One worker's state, with nothing in it. `has_ended` says that an earlier run has given all its results.
    pub fn start(self: &Arc<Self>, execution: &Execution, worker: usize, has_ended: bool) -> Result<Box<dyn Operator>> {
        let (scope, simd) = (&execution.scope, execution.simd);
        Ok(match &self.task {
            OperatorKind::Groups(aggregation) => {
                let time_type = self.at.map_or(DataType::Null, |at| scope.slots[at].ty.clone());
                match aggregation.closing {
                    EmitMode::Sessions(gap) => Box::new(Sessions::new(self, aggregation, gap, time_type, simd)),
                    _ => Box::new(Groups::new(self, aggregation, time_type, worker == 0 && !has_ended, simd)?),
                }
            }
            OperatorKind::Sessions(gap) => Box::new(SessionRows::new(self, *gap, scope, simd)),
            OperatorKind::Over(over) if self.sides[0].broadcast => Box::new(Sliding::new(self, over, worker, simd)),
            OperatorKind::Over(over) if Lags::suits(over) => Box::new(Lags::new(self, over, simd)),
            OperatorKind::Over(over) => Box::new(Over::new(self, over, simd)),
            OperatorKind::Counts(over, windows) if Tumbles::suits(over, windows) => {
                Box::new(Tumbles::new(self, over, windows, simd))
            }
            OperatorKind::Counts(over, windows) => Box::new(Counts::new(self, over, *windows, scope, simd)),
            OperatorKind::Join(join, _) => match join.time_bound {
                TimeBound::Nearest { forward, strict, ttl } => {
                    Box::new(Asof::new(self, join.kind, (forward, strict, ttl), scope, simd))
                }
                _ => Box::new(Join::new(self, join, scope, simd)),
            },
        })
    }
}

/// What an error calls the state of an operator with these keys.
fn consumer(
    task: &OperatorKind,
    keys: Vec<&str>,
    unbounded_state: Option<&str>,
    site: &Site,
    metrics: &Arc<Metrics>,
) -> Arc<Consumer> {
    let (what, cure) = match task {
        OperatorKind::Groups(aggregation) => match aggregation.closing {
            EmitMode::Updates(_) => {
                ("the groups without a window", "forget silent keys with SET state_ttl, or group by a window")
            }
            EmitMode::Sessions(_) => ("the open sessions", "use a shorter gap"),
            _ => ("the groups of one window", "use a shorter window, or an APPROX_ aggregate"),
        },
        OperatorKind::Sessions(_) => ("the rows of open sessions", "use a shorter gap"),
        OperatorKind::Counts(..) => ("the open count windows", "use fewer keys, or shorter windows"),
        OperatorKind::Over(_) if unbounded_state.is_some() => {
            ("the keys of OVER", "forget silent keys with SET state_ttl")
        }
        OperatorKind::Over(_) => ("the rows of OVER", "split them with PARTITION BY, or use a shorter frame"),
        OperatorKind::Join(..) if unbounded_state.is_some() => {
            ("the rows of the join", "bound it in time, or SET state_ttl")
        }
        OperatorKind::Join(..) => ("the rows of the join", "join within a shorter time"),
    };
    let by = if keys.is_empty() { String::new() } else { format!(" by ({})", keys.join(", ")) };
    site.budget.holder(format!("{what}{by}"), cure, metrics)
}

/// The three bounds of sessions or count windows, as values of type `ty`.
pub fn window_bounds(starts: Int64Array, ends: Int64Array, ty: &DataType) -> Result<Vec<ArrayRef>> {
    let lasts = ends.unary::<_, Int64Type>(|end| end - 1);
    [starts, ends, lasts].into_iter().map(|ticks| types::recast(&(Arc::new(ticks) as ArrayRef), ty)).collect()
}
