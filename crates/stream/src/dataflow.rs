//! A job as timely operators: one that reads, and one for each of its own.
//!
//! An operator does a little work and yields. When it has ended or failed it drops its state and
//! its capabilities, and the dataflow winds down by itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace_common::Result;
use tailrace_exec::columns::values;
use tailrace_exec::event_time::Watermarks;
use tailrace_exec::memory::Meter;
use tailrace_exec::panics::catch_panic;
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

use crate::checkpoint::{Journal, restore};
use crate::exchange::message::{Parcel, Parcels};
use crate::execution::Execution;
use crate::operators::{Operator, Reached};
use crate::pipeline::{Pipeline, Running};
use crate::report::Kind;
use crate::sink::queue::Key;
use crate::source::morsel::Prepared;
use crate::source::scheduler::{POLL_TIME, Task};
use crate::wake::Sleeper;

/// How long an operator works before it lets the others have the worker.
const TURN: Duration = Duration::from_micros(500);

/// The streams into each operator.
type Feeders<'scope> = Vec<Vec<Stream<'scope, u64, Parcels>>>;

impl Execution {
    /// Builds this worker's part of the job. Every worker must build the same jobs in the same order.
    pub fn build(self: &Arc<Self>, worker: &mut Worker) {
        worker.dataflow::<u64, _, _>(|scope| {
            let mut feeders: Feeders = self.stations.iter().map(|_| vec![]).collect();
            read(self, scope, &mut feeders);
            (0..self.stations.len()).for_each(|index| operate(self, index, scope, &mut feeders));
        });
    }
}

/// What every timely operator has: pipelines, an output for each operator that they feed, and the means to yield.
struct Host {
    execution: Arc<Execution>,
    worker: usize,
    pipelines: Vec<Running>,
    outputs: Vec<Output<u64, Parcels>>,
    capabilities: Vec<Capability<u64>>,
    activator: Activator,
    sleeper: Sleeper,
    selection: Selection,
    /// The key of the rows in hand, at which a failure would stand.
    key: Key,
}

impl Host {
    fn new<'a, 'scope>(
        execution: &Arc<Execution>,
        pipelines: impl Iterator<Item = &'a Arc<Pipeline>>,
        builder: &mut OperatorBuilder<'scope, u64>,
        scope: Scope<'scope, u64>,
        feeders: &mut Feeders<'scope>,
    ) -> Host {
        let (mut outputs, address) = (vec![], builder.operator_info().address);
        let connect = |pipeline: &Arc<Pipeline>| {
            for fed in &pipeline.feeds {
                let (output, stream) = builder.new_output();
                outputs.push(output);
                feeders[*fed].push(stream);
            }
            Running::new(pipeline, execution, scope.index())
        };
        let pipelines = pipelines.map(connect).collect();
        // With no output, timely would take the operator to have nothing left to do.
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
            key: (0, i64::MIN),
        }
    }

    /// Ends an epoch in each pipeline, given how far its head has come, and whether that is an input.
    fn seal(&mut self, epoch: u64, is_input: bool, head: impl Fn(usize) -> (Reached, i64)) -> Result<()> {
        let mut outputs = self.outputs.iter_mut().zip(&mut self.capabilities);
        for (index, pipeline) in self.pipelines.iter_mut().enumerate() {
            for (mut parcels, (output, capability)) in
                pipeline.seal(epoch, head(index), is_input)?.into_iter().zip(&mut outputs)
            {
                capability.downgrade(&epoch);
                output.activate().give(capability, &mut parcels);
                capability.downgrade(&(epoch + 1));
            }
        }
        Ok(())
    }

    /// Sends what an operator's pipeline has ready in the middle of an epoch, which may have any amount of results.
    fn send(&mut self, epoch: u64) -> Result<()> {
        let outputs = self.outputs.iter_mut().zip(&mut self.capabilities);
        for (mut parcels, (output, capability)) in self.pipelines[0].send(None)?.into_iter().zip(outputs) {
            capability.downgrade(&epoch);
            if !parcels.is_empty() {
                output.activate().give(capability, &mut parcels);
            }
        }
        Ok(())
    }

    /// If the job has failed, tells the workers of other processes, which would take its epochs to be whole.
    fn leave(&mut self) {
        let execution = &self.execution;
        let Some((key, error)) = execution.outbox.failure().filter(|_| !execution.crew.is_alone()) else { return };
        let others = (0..execution.workers()).filter(|worker| !execution.is_here(*worker));
        for (output, capability) in self.outputs.iter_mut().zip(&self.capabilities) {
            let mut parcels = others.clone().map(|worker| (worker, Parcel::Failed(key, error.clone()))).collect();
            output.activate().give(capability, &mut parcels);
        }
    }
}

/// Gives an operator a turn. It is dropped once `work` says that it has ended, or fails.
fn take_turn<S>(state: &mut Option<(Host, S)>, work: impl FnOnce(&mut Host, &mut S) -> Result<bool>) {
    let Some((host, own)) = state else { return };
    match catch_panic(|| work(host, own)) {
        Ok(false) => return,
        Ok(true) => {}
        Err(error) => host.execution.fail(host.key, error),
    }
    host.leave();
    *state = None;
}

fn read<'scope>(execution: &Arc<Execution>, scope: Scope<'scope, u64>, feeders: &mut Feeders<'scope>) {
    let mut builder = OperatorBuilder::new("read".into(), scope);
    let pipelines = || {
        execution
            .readers
            .iter()
            .enumerate()
            .flat_map(|(input, reader)| reader.pipelines.iter().map(move |p| (input, p)))
    };
    let mut host = Host::new(execution, pipelines().map(|(_, pipeline)| pipeline), &mut builder, scope, feeders);
    let inputs: Vec<usize> = pipelines().map(|(input, _)| input).collect();
    builder.build(move |capabilities| {
        host.capabilities = capabilities;
        let mut state = Some((host, Instant::now()));
        move |_| take_turn(&mut state, |host, poll_at| read_turn(host, &inputs, poll_at))
    });
}

/// `inputs` has the input of each pipeline.
fn read_turn(host: &mut Host, inputs: &[usize], poll_at: &mut Instant) -> Result<bool> {
    let (execution, began) = (host.execution.clone(), Instant::now());
    while began.elapsed() < TURN {
        host.sleeper.waiting(true);
        let task = execution.feed.next(host.worker % execution.threads(), &execution);
        host.sleeper.waiting(matches!(task, Task::Wait { .. }));
        match task {
            Task::Decode { input, sequence, mut morsel, start } => {
                let prepare = || {
                    Prepared::new(morsel.decode(start)?, &execution.readers[input], execution.simd, &mut host.selection)
                };
                let began = Instant::now();
                let prepared = catch_panic(prepare);
                execution.readers[input].metrics.count(0, 0, began.elapsed());
                execution.feed.post(sequence, morsel, prepared, &execution);
            }
            Task::Process(ticket, prepared) => {
                host.key = (ticket.epoch, ticket.sequence as i64);
                let mut readers = host.pipelines.iter_mut().zip(inputs).filter(|(_, input)| **input == ticket.input);
                prepared.process(&ticket, &execution, &mut host.selection, |frame, pass| {
                    readers.try_for_each(|(pipeline, _)| pipeline.push(frame.clone(), host.key, pass))
                })?;
            }
            Task::Seal(epoch, heads) => {
                host.key = (epoch, i64::MAX);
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

/// An operator on one worker.
struct Hosted {
    index: usize,
    operator: Option<Box<dyn Operator>>,
    /// The epoch whose results are being given, and how far its inputs have come.
    current: Option<u64>,
    reached: Reached,
    meter: Meter,
    /// What it has taken since the last checkpoint, if state is kept.
    journal: Option<Journal>,
}

fn operate<'scope>(execution: &Arc<Execution>, index: usize, scope: Scope<'scope, u64>, feeders: &mut Feeders<'scope>) {
    let parcels = scope.concatenate(std::mem::take(&mut feeders[index]));
    let mut builder = OperatorBuilder::new("operate".into(), scope);
    let mut input = builder.new_input(parcels, Exchange::new(|(worker, _): &(usize, Parcel)| *worker as u64));
    let mut host =
        Host::new(execution, [&execution.stations[index].pipeline].into_iter(), &mut builder, scope, feeders);
    builder.build(move |capabilities| {
        host.capabilities = capabilities;
        let meter = Meter::new(&host.execution.stations[index].consumer);
        let (station, budget) = (&host.execution.stations[index], &host.execution.options.budget);
        // Where every worker gets every row, the first speaks for all.
        let is_echo = host.worker > 0 && station.sides.iter().any(|side| side.broadcast);
        let is_kept = host.execution.options.durability.is_some() && !is_echo;
        let journal = is_kept.then(|| Journal::new(&station.ledger, budget));
        let hosted = Hosted { index, operator: None, current: None, reached: Reached::ANY, meter, journal };
        let mut state = Some((host, hosted));
        let mut epochs: BTreeMap<u64, Vec<Parcel>> = BTreeMap::new();
        move |frontiers| {
            input.for_each(|time, parcels| {
                let Some((epoch, (host, _))) = time.least().zip(state.as_ref()) else { return };
                for (_, parcel) in parcels.drain(..) {
                    match parcel {
                        Parcel::Failed(key, error) => host.execution.fail(key, error),
                        parcel => epochs.entry(*epoch).or_default().push(parcel),
                    }
                }
            });
            let frontier = frontiers[0].frontier().first().copied();
            take_turn(&mut state, |host, hosted| hosted.work(host, &mut epochs, frontier));
            if state.is_none() {
                epochs.clear();
            }
        }
    });
}

impl Hosted {
    /// Applies the epochs before `frontier`, in order.
    fn work(
        &mut self,
        host: &mut Host,
        epochs: &mut BTreeMap<u64, Vec<Parcel>>,
        frontier: Option<u64>,
    ) -> Result<bool> {
        let (execution, began) = (host.execution.clone(), Instant::now());
        let station = &execution.stations[self.index];
        let operator = match &mut self.operator {
            Some(operator) => operator,
            None => {
                let mut pass = StageContext::new(execution.simd, &mut host.selection, true);
                let (operator, latest) = restore(&execution, self.index, host.worker, &mut self.meter, &mut pass)?;
                self.reached.latest = latest;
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
                let (epoch, began, mut rows) = (*entry.key(), Instant::now(), 0);
                host.key = (epoch, i64::MIN);
                for parcel in entry.get_mut().extract_if(.., |parcel| parcel.has_rows()) {
                    let (side, partials) = parcel.open(&execution)?;
                    rows += partials.rows();
                    self.meter.note_input(partials.size_bytes());
                    self.journal.iter_mut().try_for_each(|own| own.note_input(epoch, station, side, &partials))?;
                    operator.accept(side, partials)?;
                    self.meter.enforce(operator.as_mut(), true)?;
                }
                station.consumer.metrics.count(rows, 0, began.elapsed());
                if Some(epoch) == frontier {
                    return Ok(false);
                }
                self.reached = Reached { latest: self.reached.latest, ..Reached::ANY };
                for parcel in entry.remove() {
                    if let Parcel::Reached(reached) = parcel {
                        self.reached = self.reached.and(reached);
                    }
                }
                self.current = Some(epoch);
                continue;
            };
            host.sleeper.waiting(true);
            if execution.outbox.is_spoilt(epoch) {
                return Ok(true);
            }
            if !host.pipelines[0].has_room() {
                return Ok(false);
            }
            host.sleeper.waiting(false);
            let has_more = give(host, self.index, operator.as_mut(), self.reached)?;
            self.meter.enforce(operator.as_mut(), has_more)?;
            if has_more {
                host.send(epoch)?;
            } else {
                let is_behind = operator.is_behind() && self.reached.watermark != FINAL_WATERMARK;
                let watermark = self.reached.watermark.saturating_sub(is_behind.into());
                self.current = None;
                if let Some(journal) = &mut self.journal {
                    journal.expire(station.open_panes(self.reached.watermark));
                    journal.end_epoch(epoch, self.reached, || operator.export())?;
                }
                host.seal(epoch, false, |_| (Reached { watermark, ..self.reached }, 0))?;
            }
        }
        host.activator.activate();
        Ok(false)
    }
}

/// Runs an operator's next results through its pipeline. Says whether it had any.
fn give(host: &mut Host, index: usize, operator: &mut dyn Operator, reached: Reached) -> Result<bool> {
    let execution = &host.execution;
    let (station, skips_errors) = (&execution.stations[index], execution.options.settings.skip_errors);
    let (watermarks, mut pass) =
        (std::cell::OnceCell::new(), StageContext::new(execution.simd, &mut host.selection, skips_errors));
    let began = Instant::now();
    let results = operator.next(reached, &mut pass)?;
    station.consumer.metrics.count(0, results.as_ref().map_or(0, |frame| frame.rows), began.elapsed());
    let had_any = results.is_some();
    if let Some(frame) = results.filter(|frame| frame.rows > 0 && pass.fatal_row().is_none()) {
        if let Some(at) = station.at.and_then(|at| frame.columns.get(&at)) {
            host.key.1 = values::<i64>(at)[0].saturating_sub(1);
            // A deduplication lets late rows through, each at its watermark.
            if station.pipeline.progress == WatermarkSource::Clock {
                pass.watermarks = Some(Watermarks::given(watermarks.get_or_init(|| pass.times(at))));
            }
        }
        host.pipelines[0].push(frame, (host.key.0, 0), &mut pass)?;
    }
    for (_, reason) in pass.rejected {
        match reason {
            Rejection::Failed(error) if !skips_errors => return Err(error),
            Rejection::Failed(error) => execution
                .count(Kind::Skipped, (host.key.0, (u64::MAX, 0)), 0, || format!("in a result: {}", error.message())),
            other => execution
                .count(Kind::of(&other), (host.key.0, (u64::MAX, 0)), 0, || "in the result of an earlier step".into()),
        }
    }
    Ok(had_any)
}
