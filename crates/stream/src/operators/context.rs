//! What all workers share of one operator.

use std::sync::Arc;

use foldhash::HashSet;
use parking_lot::Mutex;
use tailrace_exec::adaptive::CompileContext;
use tailrace_exec::memory::{Budget, Consumer};
use tailrace_exec::stages::Stages;
use tailrace_jit::{KeyCode, Scope};
use tailrace_kernels::{Simd, has_fast_tier};
use tailrace_plan::job::{self, EmitMode, OperatorKind, Side, Slot};
use tailrace_plan::join::TimeBound;
use tailrace_plan::settings::Strategy;

use crate::adaptive::MergeStrategy;
use crate::report::Report;
use crate::state::disk::Disk;
use crate::state::journal::JournalGroup;
use crate::state::partitions::BucketSplitter;
use crate::workers::WorkerLayout;

/// What a job's pipelines and operators are built with.
pub struct BuildContext {
    pub compile_context: CompileContext,
    pub report: Arc<Report>,
    pub budget: Budget,
    pub workers: WorkerLayout,
    /// The strategy that the `grouping` setting demands.
    pub forced: Option<Strategy>,
    /// For each operator, whether it merges each pane's groups just once, when the pane closes.
    pub merges_panes: Vec<bool>,
}

/// The part of a join's condition that is not an equality of keys or a time bound.
pub struct ResidualCondition {
    /// The slots that the condition reads.
    pub needs: Vec<Slot>,
    pub stages: Stages,
}

/// An operator's plan, with its compiled code and the state that its workers share.
pub struct OperatorContext {
    pub kind: OperatorKind,
    pub sides: Vec<Side>,
    /// The slots that the operator fills.
    pub results: Vec<Slot>,
    /// The slot of each result's time, if results have one.
    pub at: Option<Slot>,
    /// The slots that the pipeline after the operator reads, in ascending order.
    pub needs: Vec<Slot>,
    pub has_unbounded_state: bool,
    /// Whether a closed window is joined by sorting, and not by hashing.
    pub sorts: bool,
    /// The number of workers that the input is split among. Rows that every worker needs stay in one process, where
    /// they are shared.
    pub workers: usize,
    /// The code for the operator's keys, and for those keys followed by a time.
    pub code: KeyCode,
    pub code_with_time: KeyCode,
    pub rest: Option<ResidualCondition>,
    pub scope: Arc<Scope>,
    pub simd: Simd,
    pub consumer: Arc<Consumer>,
    /// How the groups that have arrived most recently are best merged.
    pub merge_strategy: Mutex<MergeStrategy>,
    pub journals: Arc<JournalGroup>,
}

impl OperatorContext {
    /// Prepares an operator. Also returns the pipeline that its results go through.
    pub fn new(operator: job::Operator, build: &BuildContext) -> (Arc<OperatorContext>, job::Pipeline) {
        let job::Operator { mut kind, sides, results, at, unbounded_state, pipeline, metrics } = operator;
        let scope = &build.compile_context.scope;
        let (keys, time) = match &kind {
            OperatorKind::Groups(aggregation) => (&results[..aggregation.keys], None),
            _ => (&sides[0].keys[..], sides[0].time),
        };
        let key_names = Vec::from_iter(keys.iter().map(|key| scope.slots[*key].name.as_str()));
        let (what, cure) = describe_state(&kind, &key_names, unbounded_state.is_some());
        let key_code = |time: Option<Slot>| {
            KeyCode::new(keys.iter().chain(&time).map(|slot| scope.slots[*slot].ty.clone()).collect())
        };
        let code = key_code(None);
        let code_with_time = key_code(time);
        let rest = if let OperatorKind::Join(_, rest) = &mut kind { rest.take() } else { None };
        let rest = rest.map(|rest| ResidualCondition {
            needs: rest.needs,
            stages: Stages::new(rest.stages, &build.compile_context),
        });
        // When these operators forget a key depends on how the input was cut up, so replaying it would not restore
        // them.
        let is_always_full = match &kind {
            OperatorKind::Groups(aggregation) => {
                matches!(aggregation.emit_mode, EmitMode::Updates(Some(_))) && !aggregation.open
            }
            OperatorKind::Join(join, _) => {
                matches!(join.time_bound, TimeBound::Nearest { forward: true, ttl: Some(_), .. })
            }
            _ => false,
        };
        let is_broadcast = sides.iter().any(|side| side.broadcast);
        let context = OperatorContext {
            kind,
            sides,
            results,
            at,
            needs: pipeline.needs.clone(),
            has_unbounded_state: unbounded_state.is_some(),
            sorts: build.forced.map_or_else(has_fast_tier, |forced| forced == Strategy::Sort),
            workers: if is_broadcast { build.workers.threads() } else { build.workers.count() },
            code,
            code_with_time,
            rest,
            scope: scope.clone(),
            simd: build.compile_context.simd,
            consumer: build.budget.consumer(what, cure, &metrics),
            merge_strategy: MergeStrategy::Whole.into(),
            journals: Arc::new(JournalGroup::new(&metrics, is_always_full, build.workers.process > 0)),
        };
        (Arc::new(context), pipeline)
    }

    /// Returns a splitter for one worker's rows, by the keys in the given slots.
    pub fn buckets(&self, keys: Vec<Slot>) -> BucketSplitter {
        BucketSplitter { keys, workers: self.workers, disk: Disk::new(&self.consumer) }
    }

    /// Returns when the operator emits its groups, if it is an aggregation.
    pub fn emit_mode(&self) -> Option<EmitMode> {
        if let OperatorKind::Groups(aggregation) = &self.kind { Some(aggregation.emit_mode) } else { None }
    }

    /// Returns those of some slots that belong to a side.
    pub fn slots_of_side(&self, side: usize, slots: &[Slot]) -> Vec<Slot> {
        let of_side: HashSet<&Slot> = self.sides[side].slots.iter().collect();
        slots.iter().copied().filter(|slot| of_side.contains(slot)).collect()
    }

    /// Returns the slots of a side that the results must have, in ascending order.
    pub fn needed(&self, side: usize) -> Vec<Slot> {
        self.slots_of_side(side, &self.needs)
    }

    /// For an aggregation by window, returns the first window that a watermark leaves open, and the earliest last
    /// window of a pane that still counts then.
    pub fn open_panes(&self, watermark: i64) -> Option<(i64, i64)> {
        let Some(EmitMode::Windows(windows)) = self.emit_mode() else { return None };
        Some((windows.first_open(watermark), windows.first_open(watermark).saturating_sub(windows.fill)))
    }
}

/// Returns what an out-of-memory error calls the state of an operator with these keys, and the cure that it suggests.
fn describe_state(kind: &OperatorKind, keys: &[&str], is_unbounded: bool) -> (String, &'static str) {
    let (what, cure) = match kind {
        OperatorKind::Groups(aggregation) => match aggregation.emit_mode {
            EmitMode::Updates(_) => {
                ("the groups without a window", "forget silent keys with SET state_ttl, or group by a window")
            }
            EmitMode::Sessions(_) => ("the open sessions", "use a shorter gap"),
            _ => ("the groups of one window", "use a shorter window, or an APPROX_ aggregate"),
        },
        OperatorKind::Sessions(_) => ("the rows of open sessions", "use a shorter gap"),
        OperatorKind::Counts(..) => ("the open count windows", "use fewer keys, or shorter windows"),
        OperatorKind::Over(_) if is_unbounded => ("the keys of OVER", "forget silent keys with SET state_ttl"),
        OperatorKind::Over(_) => ("the rows of OVER", "split them with PARTITION BY, or use a shorter frame"),
        OperatorKind::Join(..) if is_unbounded => ("the rows of the join", "bound it in time, or SET state_ttl"),
        OperatorKind::Join(..) => ("the rows of the join", "join within a shorter time"),
    };
    let by = if keys.is_empty() { String::new() } else { format!(" by ({})", keys.join(", ")) };
    (format!("{what}{by}"), cure)
}
