//! A job as timely operators: one that reads, and one for each aggregation.
//!
//! An operator does a little work and yields. When it has ended or failed it drops its state and
//! its capabilities, and the dataflow winds down by itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, StringArray};
use tailrace_kernels::Selection;
use tailrace_plan::Result;
use tailrace_plan::job::Closing;
use tailrace_plan::window::FINAL_WATERMARK;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::channels::pushers::Output;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::dataflow::operators::{Capability, Concatenate};
use timely::dataflow::{Scope, Stream};
use timely::scheduling::Activator;
use timely::worker::Worker;

use crate::admit::bound_columns;
use crate::execution::{Execution, guarded};
use crate::feed::{POLL_TIME, Task};
use crate::frame::Frame;
use crate::morsel::Prepared;
use crate::outbox::Key;
use crate::pipeline::{Parcel, Pipeline, Running};
use crate::report::{Kind, Reason};
use crate::slide::{Groups, Slide};
use crate::stage::Pass;
use crate::wake::Sleeper;

/// How long an operator works before it lets the others have the worker.
const TURN: Duration = Duration::from_micros(500);

type Parcels = Vec<(usize, Parcel)>;
/// The streams into each aggregation.
type Feeders<'scope> = Vec<Vec<Stream<'scope, u64, Parcels>>>;

impl Execution {
    /// Builds this worker's part of the job. Every worker must build the same jobs in the same order.
    pub fn build(self: &Arc<Self>, worker: &mut Worker) {
        worker.dataflow::<u64, _, _>(|scope| {
            let mut feeders: Feeders = self.mergers.iter().map(|_| vec![]).collect();
            read(self, scope, &mut feeders);
            (0..self.mergers.len()).for_each(|index| merge(self, index, scope, &mut feeders));
        });
    }
}

/// What both operators have: pipelines, each with an output, and the means to yield.
struct Operator {
    execution: Arc<Execution>,
    worker: usize,
    pipelines: Vec<(Running, Output<u64, Parcels>)>,
    capabilities: Vec<Capability<u64>>,
    activator: Activator,
    sleeper: Sleeper,
    selection: Selection,
    /// The key of the rows in hand, at which a failure would stand.
    key: Key,
}

impl Operator {
    fn new<'a, 'scope>(
        execution: &Arc<Execution>,
        pipelines: impl Iterator<Item = &'a Arc<Pipeline>>,
        builder: &mut OperatorBuilder<'scope, u64>,
        scope: Scope<'scope, u64>,
        feeders: &mut Feeders<'scope>,
    ) -> Operator {
        let connect = |pipeline: &Arc<Pipeline>| {
            let (output, stream) = builder.new_output();
            if let Some(aggregation) = pipeline.aggregation() {
                feeders[aggregation].push(stream);
            }
            (Running::new(pipeline, execution, scope.index()), output)
        };
        let (pipelines, address) = (pipelines.map(connect).collect(), builder.operator_info().address);
        Operator {
            execution: execution.clone(),
            worker: scope.index(),
            pipelines,
            capabilities: vec![],
            sleeper: execution.sleepers.add(scope.worker().sync_activator_for(address.to_vec())),
            activator: scope.activator_for(address),
            selection: Selection::default(),
            key: (0, i64::MIN),
        }
    }

    /// Ends an epoch in each pipeline, given the watermark at its head.
    fn seal(&mut self, epoch: u64, watermark: impl Fn(usize) -> i64) -> Result<()> {
        for (index, ((pipeline, output), capability)) in
            self.pipelines.iter_mut().zip(&mut self.capabilities).enumerate()
        {
            let mut parcels = pipeline.seal(epoch, watermark(index))?;
            capability.downgrade(&epoch);
            if !parcels.is_empty() {
                output.activate().give(capability, &mut parcels);
            }
            capability.downgrade(&(epoch + 1));
        }
        Ok(())
    }

    fn export(&mut self) -> Result<()> {
        self.pipelines.iter_mut().try_for_each(|(pipeline, _)| pipeline.export())
    }
}

/// Gives an operator a turn. It is dropped once `turn` says that it has ended, or fails.
fn take_turn<S>(state: &mut Option<(Operator, S)>, turn: impl FnOnce(&mut Operator, &mut S) -> Result<bool>) {
    let Some((operator, own)) = state else { return };
    match guarded(|| turn(operator, own)) {
        Ok(false) => return,
        Ok(true) => {}
        Err(error) => operator.execution.fail(operator.key, error),
    }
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
    let mut operator =
        Operator::new(execution, pipelines().map(|(_, pipeline)| pipeline), &mut builder, scope, feeders);
    let inputs: Vec<usize> = pipelines().map(|(input, _)| input).collect();
    builder.build(move |capabilities| {
        operator.capabilities = capabilities;
        let mut state = Some((operator, Instant::now()));
        move |_| take_turn(&mut state, |operator, poll_at| read_turn(operator, &inputs, poll_at))
    });
}

/// `inputs` has the input of each pipeline.
fn read_turn(operator: &mut Operator, inputs: &[usize], poll_at: &mut Instant) -> Result<bool> {
    let (execution, began) = (operator.execution.clone(), Instant::now());
    while began.elapsed() < TURN {
        operator.sleeper.waiting(true);
        let task = execution.feed.next(operator.worker, &execution);
        operator.sleeper.waiting(matches!(task, Task::Wait { .. }));
        match task {
            Task::Decode { input, sequence, mut morsel, start } => {
                let prepare = || {
                    Prepared::new(
                        morsel.decode(start)?,
                        &execution.readers[input],
                        execution.simd,
                        &mut operator.selection,
                    )
                };
                let prepared = guarded(prepare);
                execution.feed.post(sequence, morsel, prepared, &execution);
            }
            Task::Process(ticket, prepared) => {
                operator.key = (ticket.epoch, ticket.sequence as i64);
                let mut readers =
                    operator.pipelines.iter_mut().zip(inputs).filter(|(_, input)| **input == ticket.input);
                prepared.process(&ticket, &execution, &mut operator.selection, |frame, pass| {
                    readers.try_for_each(|((pipeline, _), _)| pipeline.push(frame.clone(), operator.key, pass))
                })?;
            }
            Task::Seal(epoch, watermarks) => {
                operator.key = (epoch, i64::MAX);
                operator.seal(epoch, |pipeline| watermarks[inputs[pipeline]])?;
                break;
            }
            Task::Wait { polling } => {
                if polling && Instant::now() >= *poll_at {
                    *poll_at = Instant::now() + POLL_TIME;
                    operator.activator.activate_after(POLL_TIME);
                }
                return Ok(false);
            }
            Task::Done if execution.options.suspend_after.is_some() => return operator.export().map(|()| true),
            Task::Done => return Ok(true),
        }
    }
    operator.activator.activate();
    Ok(false)
}

/// An aggregation on one worker.
struct Merge {
    index: usize,
    slide: Option<Slide>,
    /// The epoch whose results are being given, and its watermark.
    current: Option<(u64, i64)>,
}

fn merge<'scope>(execution: &Arc<Execution>, index: usize, scope: Scope<'scope, u64>, feeders: &mut Feeders<'scope>) {
    let parcels = scope.concatenate(std::mem::take(&mut feeders[index]));
    let mut builder = OperatorBuilder::new("merge".into(), scope);
    let mut input = builder.new_input(parcels, Exchange::new(|(worker, _): &(usize, Parcel)| *worker as u64));
    let mut operator =
        Operator::new(execution, [&execution.mergers[index].pipeline].into_iter(), &mut builder, scope, feeders);
    builder.build(move |capabilities| {
        operator.capabilities = capabilities;
        let mut state = Some((operator, Merge { index, slide: None, current: None }));
        let mut epochs: BTreeMap<u64, Vec<Parcel>> = BTreeMap::new();
        move |frontiers| {
            input.for_each(|time, parcels| {
                if let Some(epoch) = time.least().filter(|_| state.is_some()) {
                    epochs.entry(*epoch).or_default().extend(parcels.drain(..).map(|(_, parcel)| parcel));
                }
            });
            let frontier = frontiers[0].frontier().first().copied();
            take_turn(&mut state, |operator, merge| merge.turn(operator, &mut epochs, frontier));
        }
    });
}

impl Merge {
    /// Applies the epochs before `frontier`, in order.
    fn turn(
        &mut self,
        operator: &mut Operator,
        epochs: &mut BTreeMap<u64, Vec<Parcel>>,
        frontier: Option<u64>,
    ) -> Result<bool> {
        let (execution, began) = (operator.execution.clone(), Instant::now());
        let merger = &execution.mergers[self.index];
        let slide = match &mut self.slide {
            Some(slide) => slide,
            None => self.slide.insert(execution.new_slide(self.index, operator.worker)?),
        };
        while began.elapsed() < TURN {
            let Some((epoch, watermark)) = self.current else {
                let Some(entry) =
                    epochs.first_entry().filter(|entry| frontier.is_none_or(|frontier| *entry.key() < frontier))
                else {
                    if let Some(slide) =
                        self.slide.take_if(|_| frontier.is_none() && execution.options.suspend_after.is_some())
                    {
                        execution.save(self.index, slide.export()?);
                        operator.export()?;
                    }
                    return Ok(frontier.is_none());
                };
                let (epoch, parcels) = entry.remove_entry();
                let mut watermark = FINAL_WATERMARK;
                for parcel in parcels {
                    match parcel {
                        Parcel::Partials(partials) => slide.accept(partials),
                        Parcel::Watermark(reached) => watermark = watermark.min(reached),
                    }
                }
                (self.current, operator.key) = (Some((epoch, watermark)), (epoch, i64::MIN));
                continue;
            };
            operator.sleeper.waiting(true);
            if execution.outbox.is_spoilt(epoch) {
                return Ok(true);
            }
            if !operator.pipelines[0].0.has_room() {
                return Ok(false);
            }
            operator.sleeper.waiting(false);
            let groups = match merger.closing {
                Closing::Windows(windows, _) => slide.next(windows.first_open(watermark))?,
                Closing::AtEnd => slide.next(if watermark == FINAL_WATERMARK { i64::MAX } else { i64::MIN })?,
                Closing::Updates(_) => Some(slide.update()?),
            };
            let ends_epoch = groups.is_none() || merger.updates();
            if let Some(groups) = groups {
                give(operator, self.index, groups)?;
            }
            if ends_epoch {
                self.current = None;
                operator.seal(epoch, |_| watermark)?;
            }
        }
        operator.activator.activate();
        Ok(false)
    }
}

/// Runs an aggregation's results through its pipeline.
fn give(operator: &mut Operator, index: usize, groups: Groups) -> Result<()> {
    let execution = &operator.execution;
    let merger = &execution.mergers[index];
    let rows = groups.windows.iter().map(|(_, rows)| rows).sum();
    let mut frame = Frame::new(merger.slots.iter().copied().zip(groups.columns), rows);
    match merger.closing {
        Closing::Windows(windows, bounds) => {
            let ty = &execution.scope.slots[bounds[0]].ty;
            frame.columns.extend(bound_columns(&windows, &groups.windows, ty, bounds, &merger.pipeline.needs)?);
            operator.key.1 = windows.end(groups.windows[0].0) - 1;
        }
        Closing::Updates(op) => {
            let signs = groups
                .windows
                .iter()
                .flat_map(|(sign, rows)| std::iter::repeat_n(Some(if *sign < 0 { "-" } else { "+" }), *rows));
            frame.columns.insert(op, Arc::new(signs.collect::<StringArray>()) as ArrayRef);
        }
        Closing::AtEnd => {}
    }
    let (simd, skips_errors) = (execution.simd, execution.options.settings.skip_errors);
    let mut pass = Pass {
        simd,
        selection: &mut operator.selection,
        watermarks: None,
        recent_times: None,
        skips_errors,
        rejected: vec![],
    };
    operator.pipelines[0].0.push(frame, (operator.key.0, 0), &mut pass)?;
    for (_, reason) in pass.rejected {
        match reason {
            Reason::Failed(error) if !skips_errors => return Err(error),
            Reason::Failed(error) => {
                execution.count(Kind::Skipped, (u64::MAX, 0), 0, || format!("a group's result: {}", error.message()))
            }
            other => execution.count(other.kind(), (u64::MAX, 0), 0, || "a group's result".into()),
        }
    }
    Ok(())
}
