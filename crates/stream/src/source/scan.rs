//! What all workers share of one input of a job.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use arrow::datatypes::{DataType, Field};
use tailrace_common::{Error, Result, types};
use tailrace_exec::adaptive::CompileContext;
use tailrace_exec::stages::Stages;
use tailrace_kernels::Simd;
use tailrace_plan::job::{self, Metrics, Slot};
use tailrace_plan::source::{ScanRequest, Table};

use super::jumps::JumpRule;

/// How far a partition is read ahead of one whose rows are being fetched, unless its table sets `max_drift_nanos`.
const DRIFT_NANOS: i128 = 60_000_000_000;

/// The scan of one input, ready to run.
pub struct ScanContext {
    pub table: Arc<Table>,
    pub request: ScanRequest,
    /// Whether other processes read some of the partitions.
    pub is_shared: bool,
    /// The columns that are decoded, each as its index in the table and its slot.
    pub columns: Vec<(usize, Slot)>,
    pub clock: Option<Clock>,
    /// The operators that take the rows in input order.
    pub ordered_targets: Vec<usize>,
    pub skips_errors: bool,
    pub idle_timeout: Option<Duration>,
    /// Whether the rows count as read. They do not if an earlier job produced them.
    pub counts_rows: bool,
    pub metrics: Arc<Metrics>,
    pub simd: Simd,
}

impl ScanContext {
    /// Returns the fields of the columns that are decoded.
    pub fn fields(&self) -> Vec<&Field> {
        self.columns.iter().map(|(column, _)| self.table.fields[*column].as_ref()).collect()
    }

    /// Returns true if the input's watermark moves with the wall clock.
    pub fn has_timer(&self) -> bool {
        self.clock.as_ref().is_some_and(|clock| clock.processing || self.idle_timeout.is_some())
    }

    /// Fails if an operator takes the rows in input order, in which a partition that appears later has no place.
    pub fn refuse_input_order(&self) -> Result<()> {
        refuse_unbounded_order([self, self].into_iter())
    }
}

/// Fails if an operator takes several unbounded partitions in input order, since the first would hold back the others
/// for ever. `partitions` has the scan of each unbounded partition.
pub fn refuse_unbounded_order<'a>(partitions: impl Iterator<Item = &'a ScanContext>) -> Result<()> {
    let mut operators = HashSet::new();
    if partitions.flat_map(|scan| &scan.ordered_targets).all(|operator| operators.insert(*operator)) {
        return Ok(());
    }
    Err(Error::query("several inputs that never end have no input order")
        .hint("give them a watermark, as in WATERMARK FOR ts AS ts - INTERVAL '5' SECOND; or order by PROCTIME()"))
}

/// How an input's event times and watermarks are computed.
pub struct Clock {
    /// The stages that compute the time, its slot and its type.
    pub stages: Stages,
    pub time: Slot,
    pub ty: DataType,
    /// How far the watermark stays behind the greatest time, in ticks.
    pub delay: i64,
    /// Whether the time is processing time.
    pub processing: bool,
    /// How far a partition is read ahead of one whose rows are being fetched, in ticks.
    pub drift: i64,
    pub jumps: JumpRule,
    /// Whether the user has been told of a stray time.
    pub has_warned: AtomicBool,
}

impl Clock {
    pub fn new(clock: job::Clock, table: &Table, compile_context: &CompileContext) -> Clock {
        let ty = compile_context.scope.slots[clock.time].ty.clone();
        let tick_nanos = types::tick_nanos(&ty);
        let drift_nanos = table.policy.max_drift_nanos.unwrap_or(DRIFT_NANOS);
        Clock {
            stages: Stages::new(clock.stages, compile_context),
            time: clock.time,
            ty,
            delay: clock.delay,
            processing: clock.processing,
            drift: (drift_nanos / i128::from(tick_nanos)).min(1 << 62) as i64,
            jumps: JumpRule::new(table.policy.max_time_jump_nanos, clock.delay, tick_nanos),
            has_warned: AtomicBool::new(false),
        }
    }
}
