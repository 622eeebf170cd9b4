//! Runs a job, after the jobs that compute its shared results, its build sides and its subqueries.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use tailrace_common::wire::Wire;
use tailrace_common::{Error, Result, types};
use tailrace_exec::Evaluator;
use tailrace_exec::columns::column_bytes;
use tailrace_exec::memory::{Meter, Size};
use tailrace_expr::{Expr, ScalarValue};
use tailrace_optimizer::JobTarget;
use tailrace_plan::job::{BuildSide, EmitMode, Job, OperatorKind, Origin, SharedJob};
use tailrace_plan::node::Plan;
use tailrace_plan::source::memory::Batches;
use tailrace_storage::sync_folder;
use tailrace_stream::{Checkpoint, Event, Manifest, Options, Peers, PreparedJob, Results};
use tailrace_views::Arrangement;

use super::context::StatementContext;
use super::shared::TICK;
use crate::cluster::protocol::LookupRows;

/// How long results may still come after an interruption.
const GRACE: Duration = Duration::from_secs(1);

/// One step of reading a result.
pub enum Step {
    Rows(usize, RecordBatch),
    /// A checkpoint, with which all rows so far are to be committed. It has the job's state, and a changelog has none.
    Checkpoint(Option<Box<Checkpoint>>),
    Idle,
    End,
}

/// Optimises queries that run together, and plans their job. `is_durable` says whether it will take checkpoints.
pub fn plan_job(plans: &[Plan], is_durable: bool, context: &StatementContext) -> Result<Job> {
    let evaluate = |constants: &[Expr]| {
        let outputs = constants.iter().map(|constant| (String::from("constant"), constant.clone())).collect();
        let plan = Plan::constant(types::batch(vec![], 1).ok()?).project(outputs);
        let row = Evaluator::new(&plan, &context.settings).and_then(|evaluator| evaluator.run(vec![], 1)).ok()?;
        let value = |column| ScalarValue::try_from_array(column, 0).ok();
        row.failures.is_empty().then(|| row.columns.iter().map(|column| value(column)).collect())?
    };
    let target = JobTarget { is_durable, memory_bytes: context.budget.limit_bytes() as u64, evaluate: &evaluate };
    tailrace_optimizer::plan_job(plans, &context.settings, target)
}

/// A running job.
pub struct RunningJob {
    // The results are dropped first, which cancels the job. The other fields may hold the last handle of the workers,
    // and dropping that waits for them.
    pub results: Results,
    /// The views that the job looks rows up in.
    pub held: Vec<Box<dyn AsRef<Arrangement> + Send + Sync>>,
    pub context: StatementContext,
    rejects: HashMap<PathBuf, File>,
    interrupted: Option<Instant>,
    /// Whether the job would end by itself if it were not stopped.
    would_end: bool,
    /// The meters of the memory that the job's build sides and subqueries take.
    _kept: Vec<Meter>,
}

impl RunningJob {
    pub fn start(job: Job, options: &Options, context: &StatementContext) -> Result<RunningJob> {
        context.guard.query.steps.lock().extend(job.lines());
        RunningJob::launch(job, options, context)
    }

    fn launch(mut job: Job, options: &Options, context: &StatementContext) -> Result<RunningJob> {
        let collect = |job: Job, mut meter: Meter| {
            let fields = job.outputs[0].fields.clone();
            let mut batches = vec![];
            let options = Options { durability: None, has_sinks: false, ..options.clone() };
            RunningJob::launch(job, &options, context)?.drain(|_, batch| {
                let bytes = batch.columns().iter().map(|column| column_bytes(column)).sum();
                batches.push(batch);
                meter.set(meter.size() + Size::pinned(bytes))
            })?;
            Ok::<_, Error>((fields, batches, meter))
        };
        let meter = |what: &str, cure, metrics| Meter::new(&options.budget.consumer(what.into(), cure, &metrics));
        let would_end = would_end(&job);
        let origin = Manifest::of(&job, options.durability.as_ref(), &options.notify)?;
        job.warnings().into_iter().for_each(|warning| (options.notify)(warning));
        let leader = context.runtime.workers.leader.as_ref();
        let planned = std::mem::take(&mut job.build_sides);
        let mut lookups = vec![];
        let mut shipped = vec![];
        let mut kept = vec![];
        for SharedJob { job, result, metrics } in std::mem::take(&mut job.shared) {
            let cure = "filter the rows that are joined with a subquery";
            let (fields, batches, meter) = collect(job, meter("a shared result", cure, metrics.clone()))?;
            let rows = batches.iter().map(RecordBatch::num_rows).sum();
            metrics.count(rows, rows, Duration::ZERO);
            result.fill(Batches::new("a shared result", fields, batches))?;
            kept.push(meter);
        }
        for BuildSide { job, keys, payload, range, metrics } in planned {
            let cure = "filter that side of the join, or join within windows";
            let (fields, batches, mut meter) =
                collect(job, meter("the look-up table of a join", cure, metrics.clone()))?;
            let began = Instant::now();
            let rows = batches.iter().map(RecordBatch::num_rows).sum();
            let none = batches.is_empty().then(|| RecordBatch::new_empty(Schema::new(fields).into()));
            let build_rows =
                LookupRows { rows: batches.into_iter().chain(none).map(Wire).collect(), keys, payload, range };
            let table = lookups.push_mut(build_rows.table(&options.pool)?);
            shipped.extend(leader.map(|_| build_rows));
            metrics.count(rows, rows, began.elapsed());
            meter.set(Size::pinned(table.size_bytes()))?;
            kept.push(meter);
        }
        let mut staged = vec![];
        let mut rejects = HashMap::new();
        for input in &mut job.inputs {
            match &mut input.origin {
                Origin::Job(inner) => {
                    let subquery_meter = meter(
                        "the result of a subquery",
                        "give it a LIMIT, or leave its ORDER BY out",
                        input.metrics.clone(),
                    );
                    let (fields, batches, meter) = collect(std::mem::take(inner), subquery_meter)?;
                    kept.push(meter);
                    staged.push(Batches::new("a subquery", fields, batches).into_table());
                }
                Origin::Table(table) if let Some(path) = &table.policy.rejects => {
                    _ = rejects.insert(path.clone(), open_rejects(path, context)?)
                }
                Origin::Table(_) => {}
            }
        }
        let packed = leader.map(|leader| leader.package(&job, &shipped, &staged, options)).transpose()?;
        let peers = packed.as_ref().map_or_else(Peers::none, |packed| packed.peers.clone());
        let report = context.guard.query.report.clone();
        let results = Results::open(PreparedJob { job, lookups, staged }, origin, options.clone(), report, peers)?;
        context.runtime.workers.install(results.execution(), packed)?;
        *context.guard.query.execution.lock() = Arc::downgrade(results.execution());
        Ok(RunningJob {
            results,
            held: vec![],
            context: context.clone(),
            rejects,
            interrupted: None,
            would_end,
            _kept: kept,
        })
    }

    /// Returns true if the job was stopped before its input ended.
    pub fn is_stopped(&self) -> bool {
        self.interrupted.is_some()
    }

    /// Returns true if the job was stopped before an end that it would have reached, so that its result is incomplete.
    pub fn is_cut_short(&self) -> bool {
        self.is_stopped() && self.would_end
    }

    /// Passes every batch to `take`, with the index of its output. Fails if the job is interrupted.
    pub fn drain(&mut self, mut take: impl FnMut(usize, RecordBatch) -> Result<()>) -> Result<()> {
        loop {
            match self.step_until(Instant::now() + TICK)? {
                Step::Rows(output, batch) => take(output, batch)?,
                Step::Idle | Step::Checkpoint(_) => {}
                Step::End => return if self.is_stopped() { Err(Error::interrupted()) } else { Ok(()) },
            }
        }
    }

    /// Waits for the next step until `deadline`, and stops the job if its statement has been interrupted.
    pub fn step_until(&mut self, deadline: Instant) -> Result<Step> {
        if self.context.interrupt().load(Relaxed) {
            self.results.stop();
            if self.interrupted.get_or_insert_with(Instant::now).elapsed() > GRACE {
                return Ok(Step::End);
            }
        }
        self.next(deadline)
    }

    /// Stops the job after a last checkpoint, unless its input has ended already.
    pub fn suspend(&mut self) {
        self.interrupted = self.results.suspend().then(Instant::now);
    }

    /// Waits for the next step until `deadline`, whether or not the statement has been interrupted.
    pub fn next(&mut self, deadline: Instant) -> Result<Step> {
        Ok(match self.results.next(deadline)? {
            Event::Checkpoint(checkpoint) => Step::Checkpoint(Some(checkpoint)),
            Event::Rows(output, batch) => Step::Rows(output, batch),
            Event::Rejects(path, lines) => {
                let written = self.rejects.get_mut(&path).map_or(Ok(()), |file| append_whole(file, &lines));
                written.map(|()| Step::Idle).map_err(|error| Error::io(format!("write {}", path.display()), error))?
            }
            Event::Nothing => Step::Idle,
            Event::End => Step::End,
        })
    }
}

/// Returns true if a job ends by itself. A pipe may or may not end, so a job whose results follow the watermark of a
/// pipe is taken to go on until it is stopped.
fn would_end(job: &Job) -> bool {
    let is_pipe = |origin: &Origin| matches!(origin, Origin::Table(table) if table.source.is_pipe());
    let is_at_end =
        |task: &OperatorKind| matches!(task, OperatorKind::Groups(groups) if groups.emit_mode == EmitMode::AtEnd);
    let streams_from_pipe = job.inputs.iter().any(|input| is_pipe(&input.origin) && input.clock.is_some())
        && !job.operators.iter().any(|operator| is_at_end(&operator.kind))
        && job.outputs.iter().all(|output| output.order.is_empty() && output.limit.is_none());
    !(streams_from_pipe || job.outputs.iter().any(|output| output.unbounded))
}

/// Appends lines to a file. If that fails, as on a full disk, no partial line is left.
fn append_whole(file: &mut File, lines: &[u8]) -> std::io::Result<()> {
    let length = file.metadata()?.len();
    file.write_all(lines).inspect_err(|_| _ = file.set_len(length))
}

/// Opens a `rejects` file for appending. Its first use by an engine, or by any engine with the same state folder,
/// empties it.
fn open_rejects(path: &Path, context: &StatementContext) -> Result<File> {
    let failure = |error| Error::io(format!("write {}", path.display()), error);
    let is_kept = context.runtime.state.get().map_or(Ok(false), |state| state.has_rejects(path))?;
    if let Some(durable) = &context.durable {
        durable.note_rejects(path)?;
    }
    if context.runtime.rejects_files.lock().insert(path.into()) && !is_kept {
        let is_regular = File::create(path).and_then(|file| file.metadata()).map_err(failure)?.is_file();
        // A checkpoint counts on the file's rows, so the file's name must survive a crash of the machine too.
        if is_regular && context.runtime.state.get().is_some() {
            path.canonicalize().and_then(|real| real.parent().map_or(Ok(()), sync_folder)).map_err(failure)?;
        }
    }
    File::options().append(true).create(true).open(path).map_err(failure)
}
