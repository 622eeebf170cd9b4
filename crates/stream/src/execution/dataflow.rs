//! Runs a job as timely operators: one that reads the inputs, and one for each of the job's operators.
//!
//! A timely operator does a little work and then yields. When it has ended or failed, it drops its state and its
//! capabilities, and the dataflow winds down by itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace_common::Result;
use tailrace_common::panics::catch_panic;
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::values;
use tailrace_exec::event_time::Watermarks;
use tailrace_exec::memory::Meter;
use tailrace_exec::stages::{Rejection, StageContext};
use tailrace_kernels::Selection;
use tailrace_plan::job::WatermarkSource;
use tailrace_plan::window::FINAL_WATERMARK;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::channels::pushers::Output;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::dataflow::operators::{Capability, Concatenate};
use timely::dataflow::{Scope, Stream};
use timely::scheduling::Activator;
use timely::worker::Worker;

use super::Execution;
use crate::checkpoint::restore;
use crate::exchange::message::{ExchangeMessage, ExchangeMessages};
use crate::operators::Operator;
use crate::pipeline::{Pipeline, WorkerPipeline};
use crate::progress::{FIRST_POSITION, Position, Progress};
use crate::report::RejectionKind;
use crate::sink::counters::RowPosition;
use crate::source::morsel::PreparedMorsel;
use crate::source::scheduler::{POLL_TIME, Task};
use crate::state::journal::Journal;
use crate::wake::Sleeper;

/// How long a timely operator works before it yields the worker to the others.
const TURN: Duration = Duration::from_micros(500);

/// For each operator of the job, the streams that lead into it.
type OperatorInputs<'scope> = Vec<Vec<Stream<'scope, u64, ExchangeMessages>>>;

impl Execution {
    /// Builds this worker's part of the job. Every worker must build the same jobs in the same order.
    pub fn build(self: &Arc<Self>, worker: &mut Worker) {
        worker.dataflow::<u64, _, _>(|scope| {
            let mut operator_inputs: OperatorInputs = self.operators.iter().map(|_| vec![]).collect();
            build_source(self, scope, &mut operator_inputs);
            (0..self.operators.len()).for_each(|index| build_operator(self, index, scope, &mut operator_inputs));
        });
    }
}

/// What each timely operator has: pipelines, an output for each operator that those feed, and the means to yield.
struct Host {
    execution: Arc<Execution>,
    worker: usize,
    pipelines: Vec<WorkerPipeline>,
    outputs: Vec<Output<u64, ExchangeMessages>>,
    capabilities: Vec<Capability<u64>>,
    activator: Activator,
    sleeper: Sleeper,
    selection: Selection,
    /// The position of the rows that are being processed, which a failure would get.
    position: Position,
}

impl Host {
    fn new<'a, 'scope>(
        execution: &Arc<Execution>,
        pipelines: impl Iterator<Item = &'a Arc<Pipeline>>,
        builder: &mut OperatorBuilder<'scope, u64>,
        scope: Scope<'scope, u64>,
        operator_inputs: &mut OperatorInputs<'scope>,
    ) -> Host {
        let address = builder.operator_info().address;
        let mut outputs = vec![];
        let connect = |pipeline: &Arc<Pipeline>| {
            for fed in &pipeline.feeds {
                let (output, stream) = builder.new_output();
                outputs.push(output);
                operator_inputs[*fed].push(stream);
            }
            WorkerPipeline::new(pipeline, &execution.pipeline_context, scope.index())
        };
        let pipelines = pipelines.map(connect).collect();
        // With no output, timely would conclude that the operator has nothing left to do.
        outputs.push(builder.new_output().0);
        Host {
            execution: execution.clone(),
            worker: scope.index(),
            pipelines,
            outputs,
            capabilities: vec![],
            sleeper: execution.sleepers.add(scope.worker().sync_activator_for(address.to_vec())),
            activator: scope.activator_for(address),
            selection: Selection::default(),
            position: FIRST_POSITION,
        }
    }

    /// Ends an epoch in each pipeline. `head` gives the progress of a pipeline's head, and `is_input` says whether the
    /// heads are inputs.
    fn seal(&mut self, epoch: u64, is_input: bool, head: impl Fn(usize) -> (Progress, i64)) -> Result<()> {
        let mut outputs = self.outputs.iter_mut().zip(&mut self.capabilities);
        for (index, pipeline) in self.pipelines.iter_mut().enumerate() {
            for (mut messages, (output, capability)) in
                pipeline.seal(epoch, head(index), is_input)?.into_iter().zip(&mut outputs)
            {
                capability.downgrade(&epoch);
                output.activate().give(capability, &mut messages);
                capability.downgrade(&(epoch + 1));
            }
        }
        Ok(())
    }

    /// Sends what an operator's pipeline has ready in the middle of an epoch, since one epoch may have any amount of
    /// results.
    fn send(&mut self, epoch: u64) -> Result<()> {
        let outputs = self.outputs.iter_mut().zip(&mut self.capabilities);
        for (mut messages, (output, capability)) in self.pipelines[0].send(None)?.into_iter().zip(outputs) {
            capability.downgrade(&epoch);
            if !messages.is_empty() {
                output.activate().give(capability, &mut messages);
            }
        }
        Ok(())
    }

    /// If the job has failed, tells the workers of other processes, which would otherwise take its epochs to be
    /// complete.
    fn leave(&mut self) {
        let execution = &self.execution;
        let Some((position, error)) = execution.results.failure().filter(|_| !execution.peers.is_alone()) else {
            return;
        };
        let workers = &execution.pipeline_context.workers;
        let others = (0..workers.count()).filter(|worker| !workers.is_local(*worker));
        for (output, capability) in self.outputs.iter_mut().zip(&self.capabilities) {
            let mut messages =
                others.clone().map(|worker| (worker, ExchangeMessage::Failed(position, error.clone()))).collect();
            output.activate().give(capability, &mut messages);
        }
    }
}

/// Lets a timely operator work. Its state is dropped once `work` returns true, for its end, or fails.
fn take_turn<S>(state: &mut Option<(Host, S)>, work: impl FnOnce(&mut Host, &mut S) -> Result<bool>) {
    let Some((host, inner)) = state else { return };
    match catch_panic(|| work(host, inner)) {
        Ok(false) => return,
        Ok(true) => {}
        Err(error) => host.execution.fail(host.position, error),
    }
    host.leave();
    *state = None;
}

/// Builds the timely operator that reads all inputs, and runs their pipelines.
fn build_source<'scope>(
    execution: &Arc<Execution>,
    scope: Scope<'scope, u64>,
    operator_inputs: &mut OperatorInputs<'scope>,
) {
    let mut builder = OperatorBuilder::new("read".into(), scope);
    let pipelines = || execution.input_pipelines.iter();
    let mut host =
        Host::new(execution, pipelines().map(|(_, pipeline)| pipeline), &mut builder, scope, operator_inputs);
    let inputs: Vec<usize> = pipelines().map(|(input, _)| *input).collect();
    builder.build(move |capabilities| {
        host.capabilities = capabilities;
        let mut state = Some((host, Instant::now()));
        move |_| take_turn(&mut state, |host, poll_at| read_turn(host, &inputs, poll_at))
    });
}

/// Does the scheduler's tasks for one turn, and returns true after the last. `inputs` has the input of each pipeline.
fn read_turn(host: &mut Host, inputs: &[usize], poll_at: &mut Instant) -> Result<bool> {
    let execution = host.execution.clone();
    let began = Instant::now();
    while began.elapsed() < TURN {
        host.sleeper.waiting(true);
        let task = execution.scheduler.next(host.worker % execution.pipeline_context.workers.threads());
        host.sleeper.waiting(matches!(task, Task::Wait { .. }));
        match task {
            Task::Decode { input, sequence, mut morsel, start } => {
                let prepare =
                    || PreparedMorsel::new(morsel.decode(start)?, &execution.scans[input], &mut host.selection);
                let began = Instant::now();
                let prepared = catch_panic(prepare);
                execution.scans[input].metrics.count(0, 0, began.elapsed());
                execution.scheduler.finish_decoding(sequence, morsel, prepared);
            }
            Task::Process(header, prepared) => {
                host.position = (header.epoch, header.sequence as i64);
                let mut pipelines = host.pipelines.iter_mut().zip(inputs).filter(|(_, input)| **input == header.input);
                let push = |batch: &Batch, stage_context: &mut StageContext| {
                    pipelines.try_for_each(|(pipeline, _)| pipeline.push(batch.clone(), host.position, stage_context))
                };
                let scan = &execution.scans[header.input];
                prepared.process(&header, scan, &execution.counters, &execution.results, &mut host.selection, push)?;
            }
            Task::Seal(epoch, heads) => {
                host.position = (epoch, i64::MAX);
                host.seal(epoch, true, |pipeline| heads[inputs[pipeline]])?;
                break;
            }
            Task::Wait { polling } => {
                if polling && Instant::now() >= *poll_at {
                    *poll_at = Instant::now() + POLL_TIME;
                    host.activator.activate_after(POLL_TIME);
                }
                return Ok(false);
            }
            Task::Done => return Ok(true),
        }
    }
    host.activator.activate();
    Ok(false)
}

/// One worker's share of an operator of the job.
struct WorkerOperator {
    index: usize,
    operator: Option<Box<dyn Operator>>,
    /// The epoch whose results are being emitted, and how far the operator's inputs have come.
    current: Option<u64>,
    progress: Progress,
    meter: Meter,
    /// The input since the last checkpoint, if checkpoints store state.
    journal: Option<Journal>,
}

/// Builds the timely operator for one operator of the job, and the pipeline after it.
fn build_operator<'scope>(
    execution: &Arc<Execution>,
    index: usize,
    scope: Scope<'scope, u64>,
    operator_inputs: &mut OperatorInputs<'scope>,
) {
    let messages = scope.concatenate(std::mem::take(&mut operator_inputs[index]));
    let mut builder = OperatorBuilder::new("operate".into(), scope);
    let mut input = builder.new_input(messages, Exchange::new(|(worker, _): &(usize, ExchangeMessage)| *worker as u64));
    let mut host =
        Host::new(execution, [&execution.operator_pipelines[index]].into_iter(), &mut builder, scope, operator_inputs);
    builder.build(move |capabilities| {
        host.capabilities = capabilities;
        let context = &host.execution.operators[index];
        let meter = Meter::new(&context.consumer);
        // If every worker gets every row, only the first journals them.
        let is_duplicate = host.worker > 0 && context.sides.iter().any(|side| side.broadcast);
        let is_journaled = host.execution.options.durability.is_some() && !is_duplicate;
        let journal = is_journaled.then(|| Journal::new(&context.journals, &host.execution.options.budget));
        let worker_operator =
            WorkerOperator { index, operator: None, current: None, progress: Progress::ANY, meter, journal };
        let mut state = Some((host, worker_operator));
        let mut epochs: BTreeMap<u64, Vec<ExchangeMessage>> = BTreeMap::new();
        move |frontiers| {
            input.for_each(|time, messages| {
                let Some((epoch, (host, _))) = time.least().zip(state.as_ref()) else { return };
                for (_, message) in messages.drain(..) {
                    match message {
                        ExchangeMessage::Failed(position, error) => host.execution.fail(position, error),
                        message => epochs.entry(*epoch).or_default().push(message),
                    }
                }
            });
            let frontier = frontiers[0].frontier().first().copied();
            take_turn(&mut state, |host, worker_operator| worker_operator.work(host, &mut epochs, frontier));
            if state.is_none() {
                epochs.clear();
            }
        }
    });
}

impl WorkerOperator {
    /// Applies the epochs before `frontier`, in order, for one turn. Returns true once the operator has ended.
    fn work(
        &mut self,
        host: &mut Host,
        epochs: &mut BTreeMap<u64, Vec<ExchangeMessage>>,
        frontier: Option<u64>,
    ) -> Result<bool> {
        let execution = host.execution.clone();
        let began = Instant::now();
        let context = &execution.operators[self.index];
        let operator = match &mut self.operator {
            Some(operator) => operator,
            None => {
                let mut stage_context = StageContext::new(context.simd, &mut host.selection, true);
                let step = &execution.origin.operators[self.index];
                let (operator, latest) = restore(
                    context,
                    step,
                    execution.options.segments(),
                    host.worker,
                    &mut self.meter,
                    &mut stage_context,
                )?;
                self.progress.latest = latest;
                self.operator.insert(operator)
            }
        };
        while began.elapsed() < TURN {
            let Some(epoch) = self.current else {
                // The first epoch that is not complete may be long, so its input is taken as it comes.
                let is_due = |epoch: u64| frontier.is_none_or(|frontier| epoch <= frontier);
                let Some(mut entry) = epochs.first_entry().filter(|entry| is_due(*entry.key())) else {
                    return Ok(frontier.is_none());
                };
                let epoch = *entry.key();
                let began = Instant::now();
                let mut rows = 0;
                host.position = (epoch, i64::MIN);
                for message in entry.get_mut().extract_if(.., |message| message.has_rows()) {
                    let (side, partials) = message.open(&execution.peers)?;
                    rows += partials.rows();
                    self.meter.note_input(partials.size_bytes());
                    if let Some(journal) = &mut self.journal {
                        journal.note_input(epoch, &context.sides, side, &partials)?;
                    }
                    operator.accept(side, partials)?;
                    self.meter.enforce(operator.as_mut(), true)?;
                }
                context.consumer.metrics.count(rows, 0, began.elapsed());
                if Some(epoch) == frontier {
                    return Ok(false);
                }
                self.progress = Progress { latest: self.progress.latest, ..Progress::ANY };
                for message in entry.remove() {
                    if let ExchangeMessage::Progress(progress) = message {
                        self.progress = self.progress.and(progress);
                    }
                }
                self.current = Some(epoch);
                continue;
            };
            host.sleeper.waiting(true);
            if execution.results.has_failed_by(epoch) {
                return Ok(true);
            }
            if !host.pipelines[0].has_room() {
                return Ok(false);
            }
            host.sleeper.waiting(false);
            let has_more = emit_next(host, self.index, operator.as_mut(), self.progress)?;
            self.meter.enforce(operator.as_mut(), has_more)?;
            if has_more {
                host.send(epoch)?;
            } else {
                let is_behind = operator.is_behind() && self.progress.watermark != FINAL_WATERMARK;
                let watermark = self.progress.watermark.saturating_sub(is_behind.into());
                self.current = None;
                if let Some(journal) = &mut self.journal {
                    journal.expire(context.open_panes(self.progress.watermark));
                    journal.end_epoch(epoch, self.progress, || operator.export())?;
                }
                host.seal(epoch, false, |_| (Progress { watermark, ..self.progress }, 0))?;
            }
        }
        host.activator.activate();
        Ok(false)
    }
}

/// Runs an operator's next results through its pipeline. Returns true if the operator had any.
fn emit_next(host: &mut Host, index: usize, operator: &mut dyn Operator, progress: Progress) -> Result<bool> {
    let execution = &host.execution;
    let context = &execution.operators[index];
    let skips_errors = execution.options.settings.skip_errors;
    let watermarks = std::cell::OnceCell::new();
    let mut stage_context = StageContext::new(context.simd, &mut host.selection, skips_errors);
    let began = Instant::now();
    let results = operator.next(progress, &mut stage_context)?;
    context.consumer.metrics.count(0, results.as_ref().map_or(0, |batch| batch.rows), began.elapsed());
    let had_any = results.is_some();
    if let Some(batch) = results.filter(|batch| batch.rows > 0 && stage_context.fatal_row().is_none()) {
        if let Some(at) = context.at.and_then(|at| batch.columns.get(&at)) {
            host.position.1 = values::<i64>(at)[0].saturating_sub(1);
            // A deduplication lets late rows through, each at its watermark.
            if execution.operator_pipelines[index].watermark_source == WatermarkSource::Clock {
                stage_context.watermarks = Some(Watermarks::given(watermarks.get_or_init(|| stage_context.times(at))));
            }
        }
        host.pipelines[0].push(batch, (host.position.0, 0), &mut stage_context)?;
    }
    let position = RowPosition::of_result(host.position.0);
    for (_, reason) in stage_context.rejected {
        match reason {
            Rejection::Failed(error) if !skips_errors => return Err(error),
            Rejection::Failed(error) => execution
                .counters
                .count(RejectionKind::Skipped, position, 0, || format!("in a result: {}", error.message())),
            other => execution
                .counters
                .count(RejectionKind::of(&other), position, 0, || "in the result of an earlier step".into()),
        }
    }
    Ok(had_any)
}
