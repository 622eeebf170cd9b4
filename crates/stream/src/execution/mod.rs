//! One run of a job in one process. [`Execution`] owns the job's parts, and none of them refers back to it.

mod assemble;
mod dataflow;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tailrace_common::panics::catch_panic;
use tailrace_common::tasks::TaskPool;
use tailrace_common::{Error, Result, wire};
use tailrace_exec::memory::Budget;
use tailrace_jit::LookupTable;
use tailrace_plan::job::Job;
use tailrace_plan::settings::Settings;
use tailrace_plan::sink::OpenPartWriter;
use tailrace_plan::source::{Notify, Table};
use tailrace_storage::Segments;

use crate::checkpoint::{CheckpointWriter, Durability, Manifest};
use crate::exchange::peers::{Failure, JobMessage, Peers, Topic};
use crate::operators::context::OperatorContext;
use crate::pipeline::{Pipeline, PipelineContext};
use crate::progress::{FIRST_POSITION, Position};
use crate::report::Report;
use crate::sink::counters::Counters;
use crate::sink::delegation::Delegate;
use crate::sink::finisher::OutputFinisher;
use crate::sink::queue::ResultQueue;
use crate::source::cut::PendingCut;
use crate::source::scan::ScanContext;
use crate::source::scheduler::Scheduler;
use crate::wake::Sleepers;

/// How a job is run.
#[derive(Clone)]
pub struct Options {
    /// The NUMA node of each of this process's workers.
    pub homes: Arc<[usize]>,
    /// The workers, which sort the job's results.
    pub pool: TaskPool,
    /// The budget that the job's state counts against.
    pub budget: Budget,
    /// The session's settings.
    pub settings: Settings,
    /// Where warnings go.
    pub notify: Notify,
    /// Whether a source may fail the job if its reader is slow, instead of waiting for it.
    pub may_be_cut_off: bool,
    /// Whether the results go to sinks. Followers then make none until the reader has called
    /// [`Results::offer`](crate::Results::offer).
    pub has_sinks: bool,
    /// Where the job's checkpoints go, if they are to hold its state.
    pub durability: Option<Durability>,
}

impl Options {
    /// Returns the segments that the job's state is stored in, if it is stored.
    pub(crate) fn segments(&self) -> Option<&Segments> {
        self.durability.as_ref().map(|durability| &durability.segments)
    }
}

/// A job together with the results of the jobs that had to run before it.
pub struct PreparedJob {
    /// The job, without its build sides.
    pub job: Job,
    /// The build sides of the job's joins.
    pub lookups: Vec<LookupTable>,
    /// The results of the jobs among its inputs, in order.
    pub staged: Vec<Arc<Table>>,
}

/// What the workers of a running job share.
pub struct Execution {
    pub(crate) options: Options,
    /// The checkpoint that the job starts from, with an entry for each of its steps.
    pub(crate) origin: Manifest,
    pub(crate) simd: tailrace_kernels::Simd,
    pub(crate) scans: Arc<[ScanContext]>,
    pub(crate) scheduler: Scheduler,
    pub(crate) results: Arc<ResultQueue>,
    pub(crate) counters: Arc<Counters>,
    pub(crate) cut: Arc<PendingCut>,
    pub(crate) checkpoints: CheckpointWriter,
    pub(crate) sleepers: Arc<Sleepers>,
    operators: Arc<[Arc<OperatorContext>]>,
    /// The pipelines that start at an input, each with its input's index, and the pipeline after each operator.
    input_pipelines: Vec<(usize, Arc<Pipeline>)>,
    operator_pipelines: Vec<Arc<Pipeline>>,
    pipeline_context: Arc<PipelineContext>,
    /// On a follower of a job with sinks, what writes its own parts.
    delegate: OnceLock<Delegate>,
    peers: Arc<Peers>,
}

impl Execution {
    /// Returns what followers need to [`join`](Execution::join) the job, besides the job itself. It must not have
    /// begun.
    pub fn start_state(&self) -> Result<Vec<u8>> {
        wire::pack(&(serde_json::to_string(&self.origin).map_err(Error::internal)?, self.scheduler.assignments()))
    }

    /// Prepares a follower's part in a job that the leader has opened.
    pub fn join(
        job: PreparedJob,
        start_state: &[u8],
        options: Options,
        report: Arc<Report>,
        peers: Arc<Peers>,
        open_part_writer: OpenPartWriter,
    ) -> Result<Arc<Execution>> {
        let (origin, assignments): (String, _) = wire::unpack(start_state)?;
        let origin = serde_json::from_str(&origin).map_err(Error::internal)?;
        let (execution, outputs) = Execution::assemble(job, origin, Some(assignments), options, report, peers)?;
        if execution.options.has_sinks {
            let Options { budget, pool, .. } = &execution.options;
            let finisher = |output| OutputFinisher::new(output, budget, pool, execution.simd, false);
            let delegate = Delegate::start(
                open_part_writer,
                outputs.into_iter().map(finisher).collect(),
                pool.clone(),
                execution.results.clone(),
                execution.counters.clone(),
                execution.peers.clone(),
            )?;
            execution.delegate.get_or_init(|| delegate);
        }
        Ok(execution)
    }

    /// Handles a control message from another process. It never waits for a worker or for the disk.
    pub fn receive(&self, from: usize, bytes: &[u8]) {
        if let Err(error) = catch_panic(|| self.dispatch(from, bytes)) {
            self.fail(FIRST_POSITION, error);
        }
        self.sleepers.wake();
    }

    fn dispatch(&self, from: usize, bytes: &[u8]) -> Result<()> {
        match Topic::of(bytes)? {
            Topic::Peers => self.peers.receive(from, JobMessage::unpack(bytes)?, &self.options.notify),
            Topic::Failure => Failure::unpack(bytes).map(|Failure(position, error)| self.fail(position, error))?,
            Topic::Scheduler => self.scheduler.receive(JobMessage::unpack(bytes)?)?,
            Topic::Results => self.results.receive(from, JobMessage::unpack(bytes)?),
            Topic::Counters => self.counters.receive(JobMessage::unpack(bytes)?),
            Topic::Exchange => self.pipeline_context.flow_control.receive(JobMessage::unpack(bytes)?),
            Topic::Checkpoint => {
                self.checkpoints.receive(from, JobMessage::unpack(bytes)?, self.options.segments().cloned())
            }
            Topic::Delegation => {
                let delegate = self.delegate.get().ok_or_else(|| Error::internal("a job has no sinks"))?;
                delegate.receive(JobMessage::unpack(bytes)?)
            }
        }
        Ok(())
    }

    /// Returns true if every unbounded input is pushed to.
    pub fn is_pushed(&self) -> bool {
        self.scans.iter().all(|scan| scan.table.source.pushed().is_some() || !scan.table.source.is_unbounded())
    }

    /// Returns true if the job may produce results without being pushed to.
    pub fn runs_without_push(&self) -> bool {
        !self.is_pushed() || self.scans.iter().any(ScanContext::has_timer)
    }

    /// Returns the first epoch whose results are not all in the result queue.
    pub fn epoch(&self) -> u64 {
        self.results.slowest_epoch()
    }

    /// Returns true if all results of the rows that have arrived are there for the reader.
    pub fn is_settled(&self) -> bool {
        self.scheduler.at_rest().is_some_and(|epoch| self.epoch() >= epoch)
    }

    /// Returns true if the reader has something to take.
    pub fn has_results(&self) -> bool {
        self.results.has_results()
    }

    /// Waits for the end of an epoch, or for `longest_wait`, unless `holds` returns true already.
    pub fn wait(&self, longest_wait: Duration, holds: impl Fn() -> bool) {
        let advances = self.results.advances();
        if !holds() {
            self.results.wait_for_advance(advances, longest_wait);
        }
    }

    /// Returns the least watermark of the inputs that have one and have not ended.
    pub fn watermark_nanos(&self) -> Option<i128> {
        self.scheduler.watermark_nanos()
    }

    /// Returns the number of rows that this run of the job has read.
    pub fn rows_read(&self) -> u64 {
        self.counters.report.rows_read.load(Relaxed)
    }

    /// Stops journaling input for the next checkpoint, which may never come. If it does, it takes full snapshots.
    pub fn skip_journals(&self) {
        for operator in self.operators.iter() {
            operator.journals.force_full_snapshot();
        }
    }

    /// Ends the job with an error, after the results up to `position`.
    pub(crate) fn fail(&self, position: Position, error: Error) {
        self.results.fail(position, error);
        self.scheduler.check_failure();
    }
}
