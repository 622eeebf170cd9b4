//! Builds the parts of an [`Execution`] from a job's plan, and opens its inputs.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};

use tailrace_common::{Error, Result};
use tailrace_exec::adaptive::CompileContext;
use tailrace_exec::stages::SequenceLayout;
use tailrace_jit::Scope;
use tailrace_plan::job::{self, EmitMode, Input, OperatorKind, Origin, StageKind, Step, WatermarkSource};
use tailrace_plan::settings::std_duration;
use tailrace_plan::source::{PartitionKind, ScanRequest, Table};

use super::{Execution, Options, PreparedJob};
use crate::checkpoint::{CheckpointWriter, Manifest};
use crate::exchange::message::FlowControl;
use crate::exchange::peers::Peers;
use crate::operators::context::{BuildContext, OperatorContext};
use crate::pipeline::{Pipeline, PipelineBuilder, PipelineContext};
use crate::report::Report;
use crate::sink::counters::Counters;
use crate::sink::queue::ResultQueue;
use crate::source::assignment::{Assignment, open_assigned};
use crate::source::cut::PendingCut;
use crate::source::partition::{InputOpener, TrackedPartition};
use crate::source::scan::{Clock, ScanContext, refuse_unbounded_order};
use crate::source::scheduler::{Scheduler, SchedulerContext};
use crate::wake::Sleepers;
use crate::workers::WorkerLayout;

/// The rows in a morsel, unless a setting or the source says fewer.
const MORSEL_ROWS: usize = 1 << 18;
/// The rows that a morsel may grow to by joins, and by repeating rows for their windows.
const MAX_EXPANDED_ROWS: usize = 1 << 20;
/// The bytes of the memory limit that each row of a morsel needs on each worker, since several morsels are in flight.
const LIMIT_BYTES_PER_ROW: usize = 2048;
/// The number of partitions that sequence numbers have room for, if more may appear.
const GROWING_PARTITIONS: usize = 1 << 18;

impl Execution {
    /// Builds a job in this process, and also returns its outputs. The leader opens the inputs where `origin` has them.
    /// A follower is given the leader's `assignments` instead.
    pub(crate) fn assemble(
        PreparedJob { mut job, lookups, staged }: PreparedJob,
        mut origin: Manifest,
        assignments: Option<Vec<Assignment>>,
        options: Options,
        report: Arc<Report>,
        peers: Arc<Peers>,
    ) -> Result<(Arc<Execution>, Vec<job::Output>)> {
        let workers = WorkerLayout { homes: options.homes.clone(), process: peers.process, processes: peers.processes };
        let shared_metrics = if peers.is_alone() { vec![] } else { job.all_metrics() };
        peers.share_kernels(&mut job);
        let is_unbounded = |input: &Input| matches!(&input.origin, Origin::Table(table) if table.source.is_unbounded());
        let is_unbounded = job.inputs.iter().any(is_unbounded);
        let one_by_one = !is_unbounded && job.outputs.iter().any(|output| output.in_input_order);
        let scope = Scope { slots: job.slots, lookups };
        let build = BuildContext {
            compile_context: CompileContext::new(scope, &options.settings, options.budget.faults.clone()),
            report: report.clone(),
            budget: options.budget.clone(),
            workers: workers.clone(),
            forced: options.settings.grouping,
            merges_panes: job.operators.iter().map(merges_panes).collect(),
        };
        let sleepers = Arc::new(Sleepers::default());
        let arrived = Arc::new(AtomicBool::new(false));
        let mut pipelines = PipelineBuilder::new(&build, &job.outputs);

        let mut staged = staged.into_iter();
        let may_share = !(peers.is_alone() || one_by_one);
        let (mut scans, mut partitions, mut input_pipelines) = (vec![], vec![], vec![]);
        for (index, input) in job.inputs.into_iter().enumerate() {
            let table = match &input.origin {
                Origin::Table(table) => table.clone(),
                Origin::Job(_) => staged.next().ok_or_else(|| Error::internal("an input's job has not run"))?,
            };
            let is_shared = may_share && table.source.description().is_some();
            let request = ScanRequest {
                columns: input.columns.iter().map(|(column, _)| *column).collect(),
                coverage: table.policy.coverage,
                filter: input.filter(),
                used_fields: input.used_fields(),
                morsel_rows: morsel_rows(&input, &build.compile_context.scope, &options),
                wake: Arc::new(waker(arrived.clone(), sleepers.clone())),
                may_be_cut_off: options.may_be_cut_off,
                notify: options.notify.clone(),
                // Another process finds a partition's start as a later run would.
                is_durable: options.durability.is_some() || is_shared,
                known: None,
            };
            if assignments.is_none() {
                let opener = InputOpener {
                    input: index,
                    source: &*table.source,
                    request: request.clone(),
                    delay: input.clock.as_ref().map(|clock| clock.delay),
                    snapshots: origin.take_snapshots(index),
                    may_drop: options.durability.as_ref().is_some_and(|durability| durability.may_drop),
                };
                partitions.extend(opener.open()?);
            }
            count_size(&table, &report);
            let built = input.pipelines.into_iter().map(|pipeline| pipelines.build(pipeline));
            let built: Vec<Arc<Pipeline>> = built.collect::<Result<_>>()?;
            let is_ordered =
                |pipeline: &&Arc<Pipeline>| matches!(pipeline.watermark_source, WatermarkSource::SequenceNumber(_));
            scans.push(ScanContext {
                request,
                is_shared,
                columns: input.columns,
                clock: input.clock.map(|clock| Clock::new(clock, &table, &build.compile_context)),
                ordered_targets: built.iter().filter(is_ordered).map(|pipeline| pipeline.feeds[0]).collect(),
                skips_errors: table.policy.skip_errors.unwrap_or(options.settings.skip_errors),
                idle_timeout: table.policy.idle_timeout_nanos.or(options.settings.idle_timeout_nanos).map(std_duration),
                counts_rows: matches!(input.origin, Origin::Table(_)),
                metrics: input.metrics,
                simd: build.compile_context.simd,
                table,
            });
            input_pipelines.extend(built.into_iter().map(|pipeline| (index, pipeline)));
        }
        let scans: Arc<[ScanContext]> = scans.into();

        let (operators, operator_pipelines): (Vec<_>, Vec<_>) =
            job.operators.into_iter().map(|operator| OperatorContext::new(operator, &build)).unzip();
        let operator_pipelines =
            operator_pipelines.into_iter().map(|pipeline| pipelines.build(pipeline)).collect::<Result<_>>()?;
        let operators: Arc<[Arc<OperatorContext>]> = operators.into();
        let journals = Vec::from_iter(operators.iter().map(|operator| operator.journals.clone()));

        match assignments {
            Some(assignments) => partitions = open_assigned(assignments, &scans, &peers)?,
            None => assign_in_turn(&mut partitions, &scans, peers.processes),
        }
        let sequence_layout = origin.begin(sequence_layout(job.branches, &partitions, &scans)?, &partitions, &report);

        let notify_first = is_unbounded.then(|| options.notify.clone());
        let counters = Arc::new(Counters::new(report, notify_first, peers.clone(), shared_metrics, journals.clone()));
        let lane_outputs =
            pipelines.lane_outputs.into_iter().flat_map(|output| std::iter::repeat_n(output, workers.count()));
        let results = Arc::new(ResultQueue::new(
            lane_outputs,
            job.outputs.len(),
            workers.threads(),
            sleepers.clone(),
            counters.clone(),
            peers.clone(),
        ));
        let cut = Arc::new(PendingCut::default());
        let scheduler_context = SchedulerContext {
            scans: scans.clone(),
            workers: workers.clone(),
            budget: options.budget.clone(),
            sequence_layout,
            peers: peers.clone(),
            results: results.clone(),
            sleepers: sleepers.clone(),
            arrived,
            cut: cut.clone(),
            counters: counters.clone(),
            journals,
        };
        let pipeline_context = PipelineContext {
            workers,
            operators: operators.clone(),
            results: results.clone(),
            flow_control: FlowControl::new(peers.process, sleepers.clone()),
            sequence_layout,
            durable_cut: options.durability.is_some().then(|| cut.clone()),
        };
        let execution = Execution {
            options,
            origin,
            simd: build.compile_context.simd,
            scans,
            scheduler: Scheduler::new(partitions, one_by_one, scheduler_context),
            results,
            counters,
            cut,
            checkpoints: CheckpointWriter { operators: operators.clone(), peers: peers.clone() },
            sleepers,
            operators,
            input_pipelines,
            operator_pipelines,
            pipeline_context: Arc::new(pipeline_context),
            delegate: OnceLock::new(),
            peers,
        };
        Ok((Arc::new(execution), job.outputs))
    }
}

/// Returns true if an operator merges each pane's groups just once, when the pane closes.
fn merges_panes(operator: &job::Operator) -> bool {
    let OperatorKind::Groups(aggregation) = &operator.kind else { return false };
    matches!(aggregation.emit_mode, EmitMode::Windows(_) | EmitMode::AtEnd)
}

/// Returns the function that a source calls when a partition that had no rows has more.
fn waker(arrived: Arc<AtomicBool>, sleepers: Arc<Sleepers>) -> impl Fn() + Send + Sync {
    move || {
        arrived.store(true, SeqCst);
        sleepers.wake();
    }
}

/// Adds a table's size to the total that progress is measured against.
fn count_size(table: &Table, report: &Report) {
    match table.source.size_bytes() {
        Some(bytes) => _ = report.total_bytes.fetch_add(bytes, Relaxed),
        None => report.open_ended.store(true, Relaxed),
    }
}

/// Assigns the partitions that any process can read to the processes, round robin.
fn assign_in_turn(partitions: &mut [TrackedPartition], scans: &[ScanContext], processes: usize) {
    let mut turn = 0;
    for partition in partitions {
        turn += usize::from(partition.assign(turn, scans[partition.input].is_shared, processes));
    }
}

/// Returns a layout of sequence numbers with room for a job's partitions. Fails if those have no input order, and an
/// operator needs one.
fn sequence_layout(branches: usize, partitions: &[TrackedPartition], scans: &[ScanContext]) -> Result<SequenceLayout> {
    let is_discovery = |partition: &TrackedPartition| partition.kind == PartitionKind::Discovery;
    let with_rows =
        partitions.iter().filter(|partition| !is_discovery(partition)).map(|partition| &scans[partition.input]);
    refuse_unbounded_order(with_rows.filter(|scan| scan.table.source.is_unbounded()))?;
    let room =
        |partition: &TrackedPartition| if is_discovery(partition) { GROWING_PARTITIONS } else { partition.number + 1 };
    Ok(SequenceLayout::new(branches, partitions.iter().map(room).max().unwrap_or(1)))
}

/// Returns the rows in a morsel of an input. They are fewer if its pipelines multiply them, and under a low memory
/// limit.
fn morsel_rows(input: &Input, scope: &Scope, options: &Options) -> usize {
    let matches = |step: &Step| {
        if let Step::Probe { build_side, .. } = step { scope.lookups[*build_side].most_matches().max(1) } else { 1 }
    };
    let growth = |work: &StageKind| match work {
        StageKind::Expand(assigner, _) => assigner.windows.per_row() as usize,
        StageKind::Loop(body) => body.steps.iter().map(matches).fold(1, usize::saturating_mul),
        _ => 1,
    };
    let growths = input
        .pipelines
        .iter()
        .map(|pipeline| pipeline.stages.iter().map(|stage| growth(&stage.kind)).fold(1, usize::saturating_mul));
    let max_rows =
        (options.budget.limit_bytes() / options.homes.len() / LIMIT_BYTES_PER_ROW).clamp(1024, MAX_EXPANDED_ROWS);
    (max_rows / growths.max().unwrap_or(1)).clamp(1, options.settings.batch_rows.unwrap_or(MORSEL_ROWS))
}
