//! One run of a job: what its workers share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use arrow::datatypes::DataType;
use parking_lot::Mutex;
use tailrace_common::{Error, Result, types, wire};
use tailrace_exec::adaptive::CompileContext;
use tailrace_exec::memory::Budget;
use tailrace_exec::stages::{SequenceLayout, Stages};
use tailrace_jit::{LookupTable, Scope};
use tailrace_kernels::{Simd, node_of};
use tailrace_plan::job::{
    self, EmitMode, Input, Job, Metrics, OperatorKind, Origin, Slot, StageKind, Step, WatermarkSource,
};
use tailrace_plan::settings::{Settings, std_duration};
use tailrace_plan::source::{self, Morsel, Notify, ScanRequest, Table};

use crate::checkpoint::{Cuts, Durability, Manifest};
use crate::exchange::message::Debts;
use crate::exchange::peers::{Allotted, Crew, Unsent, adopt};
use crate::operators::Station;
use crate::pipeline::{Pipeline, Site};
use crate::report::{Kind, Report, Tally};
use crate::sink::finish::Finish;
use crate::sink::queue::{Key, Outbox};
use crate::sink::results::Results;
use crate::source::morsel::JumpRule;
use crate::source::partition::{Opening, Part};
use crate::source::scheduler::Feed;
use crate::wake::Sleepers;

/// The rows in a morsel, unless a hint or the source says fewer.
const MORSEL_ROWS: usize = 1 << 18;
/// The rows that a morsel may grow to by joins and by repeating for windows.
const MOST_EXPANDED_ROWS: usize = 1 << 20;
/// The limit has so many bytes for each row of a morsel on each worker, since several are under way.
const LIMIT_BYTES_PER_ROW: usize = 2048;
/// The partitions that places have room for, if more may appear.
const GROWING_PARTITIONS: usize = 1 << 18;
/// How far a partition is read ahead of one whose rows are on their way, unless its table says.
const DRIFT_NANOS: i128 = 60_000_000_000;

/// How a job is run.
#[derive(Clone)]
pub struct Options {
    /// The memory node of each of this process's workers.
    pub homes: Arc<[usize]>,
    /// What its state counts against.
    pub budget: Budget,
    /// The session's settings.
    pub settings: Settings,
    /// Where warnings go.
    pub notify: Notify,
    /// Whether a source may fail the job if its reader is slow, and not wait for it.
    pub may_be_cut_off: bool,
    /// Where its checkpoints go, if they are to hold its state.
    pub durability: Option<Durability>,
}

/// What a job is run from.
pub struct Materials {
    /// The job, less its look-up tables.
    pub job: Job,
    /// Those tables.
    pub lookups: Vec<LookupTable>,
    /// The results of the jobs among its inputs, in order.
    pub staged: Vec<Arc<Table>>,
}

/// An input, ready to run.
pub(crate) struct Reader {
    pub table: Arc<Table>,
    pub request: ScanRequest,
    /// Whether other processes read some of its partitions.
    pub is_shared: bool,
    pub columns: Vec<(usize, Slot)>,
    pub clock: Option<Clock>,
    pub pipelines: Vec<Arc<Pipeline>>,
    pub skips_errors: bool,
    pub idle_timeout: Option<Duration>,
    /// Whether its rows count as read: not if an earlier job gave them.
    pub counts_rows: bool,
    pub metrics: Arc<Metrics>,
}

impl Reader {
    /// Whether its watermark moves with the clock.
    pub fn has_timer(&self) -> bool {
        self.clock.as_ref().is_some_and(|clock| clock.processing || self.idle_timeout.is_some())
    }

    /// Fails if it is taken in input order, in which a partition that appears has no place.
    pub fn refuse_input_order(&self) -> Result<()> {
        refuse_unbounded_order([self, self].into_iter())
    }
}

pub(crate) struct Clock {
    pub stages: Stages,
    pub time: Slot,
    pub ty: DataType,
    pub delay: i64,
    pub processing: bool,
    /// In ticks, how far a partition is read ahead of one whose rows are on their way.
    pub drift: i64,
    pub jumps: JumpRule,
    /// Whether the user has been told of a stray time.
    pub has_warned: AtomicBool,
}

/// What the workers of a running job share.
pub struct Execution {
    pub(crate) options: Options,
    pub(crate) simd: Simd,
    pub(crate) scope: Arc<Scope>,
    pub(crate) readers: Vec<Reader>,
    pub(crate) stations: Vec<Arc<Station>>,
    pub(crate) places: SequenceLayout,
    pub(crate) feed: Feed,
    pub(crate) outbox: Outbox,
    pub(crate) sleepers: Arc<Sleepers>,
    pub(crate) report: Arc<Report>,
    /// Set by a source when a partition that had nothing has more.
    arrived: Arc<AtomicBool>,
    /// The checkpoint that it starts from, with a place for each of its steps.
    pub(crate) origin: Manifest,
    pub(crate) cuts: Cuts,
    pub(crate) crew: Arc<Crew>,
    /// If there are other processes: the job's gauges, what this one has not told the leader of, and its parcels to them.
    pub(crate) gauges: Vec<Arc<Metrics>>,
    pub(crate) unsent: Mutex<Unsent>,
    pub(crate) debts: Debts,
    unbounded: bool,
}

impl Execution {
    /// Opens a job's inputs where `origin` has them. Nothing runs until each worker has built it.
    pub fn open(
        materials: Materials,
        origin: Manifest,
        options: Options,
        report: Arc<Report>,
        crew: Arc<Crew>,
    ) -> Result<Results> {
        let (execution, outputs) = Execution::new(materials, origin, None, options, report, crew)?;
        let (budget, is_durable) = (&execution.options.budget, execution.options.durability.is_some());
        let finishes = outputs.into_iter().map(|own| Finish::new(own, budget, is_durable)).collect();
        Results::new(execution.into(), finishes)
    }

    /// What the followers need to [`join`](Execution::join) it, beyond its materials. It must not have begun.
    pub fn briefing(&self) -> Result<Vec<u8>> {
        wire::pack(&(serde_json::to_string(&self.origin).map_err(Error::internal)?, self.feed.allotment()))
    }

    /// A follower's part in a job that the leader has opened.
    pub fn join(
        materials: Materials,
        briefing: &[u8],
        options: Options,
        report: Arc<Report>,
        crew: Arc<Crew>,
    ) -> Result<Arc<Execution>> {
        let (origin, allotted): (String, _) = wire::unpack(briefing)?;
        let origin = serde_json::from_str(&origin).map_err(Error::internal)?;
        Ok(Execution::new(materials, origin, Some(allotted), options, report, crew)?.0.into())
    }

    fn new(
        Materials { mut job, lookups, staged }: Materials,
        mut origin: Manifest,
        allotted: Option<Vec<Allotted>>,
        options: Options,
        report: Arc<Report>,
        crew: Arc<Crew>,
    ) -> Result<(Execution, Vec<job::Output>)> {
        let (threads, budget) = (options.homes.len(), &options.budget);
        let (workers, gauges) = (threads * crew.processes, if crew.is_alone() { vec![] } else { job.gauges() });
        crew.share_kernels(&mut job);
        let is_unbounded = |input: &Input| matches!(&input.origin, Origin::Table(table) if table.source.is_unbounded());
        let unbounded = job.inputs.iter().any(is_unbounded);
        let one_by_one = !unbounded && job.outputs.iter().any(|output| output.in_input_order);
        let merges_panes = |operator: &job::Operator| matches!(&operator.task, OperatorKind::Groups(own) if matches!(own.closing, EmitMode::Windows(_) | EmitMode::AtEnd));
        let mut site = Site {
            compile_context: CompileContext::new(
                Scope { slots: job.slots, lookups },
                &options.settings,
                budget.faults.clone(),
            ),
            report: report.clone(),
            budget,
            threads,
            workers,
            follows: crew.follows(),
            forced: options.settings.grouping,
            outputs: &job.outputs,
            merges_panes: job.operators.iter().map(merges_panes).collect(),
            lanes: vec![],
        };
        let (scope, simd) = (site.compile_context.scope.clone(), site.compile_context.simd);
        let (sleepers, arrived) = (Arc::new(Sleepers::default()), Arc::new(AtomicBool::new(false)));
        let wake = {
            let (sleepers, arrived) = (sleepers.clone(), arrived.clone());
            Arc::new(move || {
                arrived.store(true, SeqCst);
                sleepers.wake();
            })
        };
        let (mut readers, mut parts, mut staged) = (vec![], Vec::<Part>::new(), staged.into_iter());
        let (is_durable, may_drop) =
            (options.durability.is_some(), options.durability.as_ref().is_some_and(|own| own.may_drop));
        for (index, input) in job.inputs.into_iter().enumerate() {
            let (morsel_rows, tests) = (morsel_rows(&input, &scope, &options), input.tests());
            let counts_rows = matches!(input.origin, Origin::Table(_));
            let table = match input.origin {
                Origin::Table(table) => table,
                Origin::Job(_) => staged.next().ok_or_else(|| Error::internal("an input's job has not run"))?,
            };
            let columns = input.columns.iter().map(|(column, _)| *column).collect();
            let (wake, notify, may_be_cut_off) = (wake.clone(), options.notify.clone(), options.may_be_cut_off);
            let is_shared = !(crew.is_alone() || one_by_one) && table.source.description().is_some();
            // Another process finds a partition's start as a later run would.
            let is_durable = is_durable || is_shared;
            let request = ScanRequest {
                columns,
                coverage: table.policy.coverage,
                tests,
                morsel_rows,
                wake,
                may_be_cut_off,
                notify,
                is_durable,
                known: None,
            };
            if allotted.is_none() {
                let (delay, readings) = (input.clock.as_ref().map(|clock| clock.delay), origin.take_readings(index));
                let (source, request) = (&*table.source, request.clone());
                parts.extend(Opening { input: index, source, request, delay, readings, may_drop }.open()?);
            }
            let drift_nanos = table.policy.max_drift_nanos.unwrap_or(DRIFT_NANOS);
            match table.source.size_bytes() {
                Some(bytes) => _ = report.total_bytes.fetch_add(bytes, Relaxed),
                None => report.open_ended.store(true, Relaxed),
            }
            let clock = input.clock.map(|clock| Clock {
                stages: Stages::new(clock.stages, &site.compile_context),
                time: clock.time,
                ty: scope.slots[clock.time].ty.clone(),
                delay: clock.delay,
                processing: clock.processing,
                drift: (drift_nanos / i128::from(types::tick_nanos(&scope.slots[clock.time].ty))).min(1 << 62) as i64,
                jumps: JumpRule::new(
                    table.policy.max_time_jump_nanos,
                    clock.delay,
                    types::tick_nanos(&scope.slots[clock.time].ty),
                ),
                has_warned: AtomicBool::new(false),
            });
            let pipelines = input.pipelines.into_iter().map(|pipeline| Pipeline::new(pipeline, &mut site));
            let (pipelines, skips_errors) =
                (pipelines.collect::<Result<_>>()?, table.policy.skip_errors.unwrap_or(options.settings.skip_errors));
            let idle_timeout =
                table.policy.idle_timeout_nanos.or(options.settings.idle_timeout_nanos).map(std_duration);
            readers.push(Reader {
                table,
                request,
                is_shared,
                columns: input.columns,
                clock,
                pipelines,
                skips_errors,
                idle_timeout,
                counts_rows,
                metrics: input.metrics,
            });
        }
        let station = |operator| Station::new(operator, &mut site);
        let stations = job.operators.into_iter().map(station).collect::<Result<Vec<_>>>()?;
        match allotted {
            Some(allotted) => parts = adopt(allotted, &readers, &crew)?,
            None => {
                _ = parts
                    .iter_mut()
                    .fold(0, |work, part| work + usize::from(part.allot(work, &readers[part.input], &crew)))
            }
        }
        let is_scout = |part: &&Part| part.kind == source::PartitionKind::Discovery;
        let of_rows = parts.iter().filter(|part| !is_scout(part)).map(|part| &readers[part.input]);
        refuse_unbounded_order(of_rows.filter(|reader| reader.table.source.is_unbounded()))?;
        let most_partitions =
            parts.iter().map(|part| if is_scout(&part) { GROWING_PARTITIONS } else { part.number + 1 });
        let places =
            origin.begin(SequenceLayout::new(job.branches, most_partitions.max().unwrap_or(1)), &parts, &report);

        let lane_outputs = site.lanes.into_iter().flat_map(|output| std::iter::repeat_n(output, workers));
        let execution = Execution {
            feed: Feed::new(parts, threads, one_by_one, readers.iter().any(|reader| reader.table.source.is_pushed())),
            outbox: Outbox::new(lane_outputs, job.outputs.len(), threads, sleepers.clone(), crew.clone()),
            simd,
            origin,
            cuts: Cuts::default(),
            crew,
            gauges,
            unsent: Mutex::default(),
            debts: Debts::default(),
            options,
            scope,
            readers,
            stations,
            places,
            sleepers,
            report,
            arrived,
            unbounded,
        };
        Ok((execution, job.outputs))
    }

    /// The workers of this process, which has as many as each other.
    pub(crate) fn threads(&self) -> usize {
        self.options.homes.len()
    }

    pub(crate) fn workers(&self) -> usize {
        self.threads() * self.crew.processes
    }

    pub(crate) fn is_here(&self, worker: usize) -> bool {
        worker / self.threads() == self.crew.process
    }

    /// The node that holds a morsel's rows, if there are several and it has workers.
    pub(crate) fn home_of(&self, morsel: &dyn Morsel) -> Option<usize> {
        let homes = &self.options.homes;
        let column = morsel.resident().filter(|_| homes.first() != homes.last())?.to_data();
        let by_chance = self.options.budget.faults.pick(&homes);
        by_chance.or_else(|| node_of(column.buffers().first()?)).filter(|node| homes.contains(node))
    }

    /// Whether every input that never ends is pushed to.
    pub fn is_pushed(&self) -> bool {
        self.readers.iter().all(|reader| reader.table.source.is_pushed() || !reader.table.source.is_unbounded())
    }

    /// Whether it may have results with no push.
    pub fn moves_unasked(&self) -> bool {
        !self.is_pushed() || self.readers.iter().any(Reader::has_timer)
    }

    /// The first epoch whose results are not all there.
    pub fn epoch(&self) -> u64 {
        self.outbox.slowest_epoch()
    }

    /// Whether all results of the rows that have come are there for the reader.
    pub fn is_settled(&self) -> bool {
        self.feed.at_rest(|| self.arrived.load(SeqCst)).is_some_and(|epoch| self.epoch() >= epoch)
    }

    /// Whether the reader has something to take.
    pub fn has_results(&self) -> bool {
        self.outbox.has_results()
    }

    /// Unless something holds already, waits for the end of an epoch, or so long.
    pub fn wait(&self, patience: Duration, holds: impl Fn() -> bool) {
        let marks = self.outbox.marks();
        if !holds() {
            self.outbox.wait_for_mark(marks, patience);
        }
    }

    /// The least watermark of its inputs that have one and have not ended.
    pub fn watermark_nanos(&self) -> Option<i128> {
        self.feed.watermark_nanos(self)
    }

    pub(crate) fn take_arrival(&self) -> bool {
        self.arrived.swap(false, SeqCst)
    }

    pub(crate) fn fail(&self, key: Key, error: Error) {
        self.outbox.fail(key, error);
        self.feed.heed_failure(self);
    }

    /// As [`Outbox::mark`].
    pub(crate) fn mark(&self, lane: usize, epoch: Option<u64>) {
        self.outbox.mark(lane, epoch, || self.send_counts());
    }

    /// Counts a row that was not used in full.
    pub(crate) fn count(
        &self,
        kind: Kind,
        (epoch, position): (u64, (u64, usize)),
        behind_nanos: i128,
        describe: impl FnOnce() -> String,
    ) {
        let count = |tally: &mut Tally| tally.count(position, behind_nanos, describe);
        match self.crew.follows() {
            true => count(self.unsent.lock().tallies.entry((epoch, kind)).or_default()),
            false => self.tally(kind, epoch, 1, count),
        }
    }

    /// Has `add` count so many rows of an epoch. A job that never ends tells of the first at once.
    pub(crate) fn tally(&self, kind: Kind, epoch: u64, rows: u64, add: impl FnOnce(&mut Tally)) {
        let first = self.cuts.count(epoch, kind, rows, || self.report.tally(kind, add));
        if let Some(first) = first.filter(|_| self.unbounded) {
            let what = ["is late", "missed some of its windows", "is in no window", "was skipped"][kind as usize];
            (self.options.notify)(format!("a row {what}, {first}. Others like it are counted until the query stops"));
        }
    }
}

/// In input order, one partition that never ends would hold back those after it for ever.
fn refuse_unbounded_order<'a>(partitions: impl Iterator<Item = &'a Reader>) -> Result<()> {
    let mut fed = std::collections::HashSet::new();
    let mut ordered = partitions
        .flat_map(|reader| &reader.pipelines)
        .filter(|pipeline| matches!(pipeline.progress, WatermarkSource::SequenceNumber(_)));
    if ordered.all(|pipeline| fed.insert(pipeline.feeds[0])) {
        return Ok(());
    }
    Err(Error::query("several inputs that never end have no input order")
        .hint("give them a watermark, as in WATERMARK FOR ts AS ts - INTERVAL '5' SECOND; or order by PROCTIME()"))
}

/// Fewer rows for an input whose pipelines multiply them, and under a low limit.
fn morsel_rows(input: &Input, scope: &Scope, options: &Options) -> usize {
    let matches = |step: &Step| {
        if let Step::Probe { lookup, .. } = step { scope.lookups[*lookup].most_matches().max(1) } else { 1 }
    };
    let growth = |work: &StageKind| match work {
        StageKind::Expand(timing, _) => timing.windows.per_row() as usize,
        StageKind::Loop(body) => body.steps.iter().map(matches).fold(1, usize::saturating_mul),
        _ => 1,
    };
    let growths = input
        .pipelines
        .iter()
        .map(|pipeline| pipeline.stages.iter().map(|stage| growth(&stage.work)).fold(1, usize::saturating_mul));
    let most_rows =
        (options.budget.limit_bytes() / options.homes.len() / LIMIT_BYTES_PER_ROW).clamp(1024, MOST_EXPANDED_ROWS);
    (most_rows / growths.max().unwrap_or(1)).clamp(1, options.settings.batch_rows.unwrap_or(MORSEL_ROWS))
}
