//! Runs one worker's part of every arrangement. All hosts get the same commands in the same order.

mod input;
mod trace;

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use differential_dataflow::trace::{ExertionLogic, Span};
use tailrace_exec::memory::Budget;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::worker::Worker;

use self::input::HostedInput;
use self::trace::{Arrived, HostedTrace};
use crate::dataflow::Dataflow;
use crate::protocol::{Action, Command, Epoch, Reply, Report};
use crate::render::{DataflowContext, Renderer, arrange};
use crate::trace::Batch;

/// The arrangements on one worker.
pub struct Host {
    traces: HashMap<u64, HostedTrace>,
    inputs: HashMap<u64, HostedInput>,
    /// The inputs that have changes to feed, or must advance.
    unfed: BTreeSet<u64>,
    /// The arrangements that may have something to report.
    stirred: Rc<RefCell<BTreeSet<u64>>>,
    /// The arrangements that may still be merging batches after their last report.
    merging: BTreeSet<u64>,
    reply: Option<Reply>,
    stopped: Arc<AtomicBool>,
    follows: bool,
}

impl Host {
    /// Creates a host, which sets `stopped` when it is dropped so that nothing waits for it. `follows` is true if its
    /// readers are in another process.
    pub fn new(stopped: Arc<AtomicBool>, follows: bool) -> Host {
        let (traces, inputs, unfed, stirred, merging) = Default::default();
        Host { traces, inputs, unfed, stirred, merging, reply: None, stopped, follows }
    }

    /// Makes idle traces keep merging until all their other batches are small beside the largest. That frees deleted
    /// rows when no more changes come.
    pub fn configure(config: &mut timely::WorkerConfig) {
        const SMALL_SHARE: usize = 8;
        const EFFORT: usize = 1 << 13;
        let logic: ExertionLogic = Arc::new(|layers| {
            let (total, largest) = layers.iter().fold((0, 0), |(total, largest), (_, batches, updates)| {
                (total + updates, if *batches == 1 { largest.max(*updates) } else { largest })
            });
            (total > EFFORT && (total - largest) * SMALL_SHARE > largest).then_some(EFFORT)
        });
        config.set("differential/default_exert_logic".into(), logic);
    }

    /// Carries out a command.
    pub fn execute(&mut self, Command(action): Command, worker: &mut Worker) {
        match action {
            Action::Install { dataflow, began, budget, reply } => {
                self.reply = Some(reply);
                self.install(dataflow, began, &budget, worker)
            }
            Action::Epoch(epoch) => self.begin(&epoch, worker),
            Action::Close(id) => self.change_input(id, |input| input.is_closed = true),
            Action::Copy(id) => {
                if let Some(hosted) = self.traces.get_mut(&id) {
                    hosted.is_copied = true;
                }
            }
            Action::Drop(id) => self.uninstall(id),
        }
    }

    fn change_input(&mut self, id: u64, change: impl FnOnce(&mut HostedInput)) {
        if let Some(input) = self.inputs.get_mut(&id) {
            change(input);
            self.unfed.insert(id);
        }
    }

    fn begin(&mut self, Epoch { epoch, changes, advanced, reported }: &Epoch, worker: &Worker) {
        for (id, shares) in changes {
            self.change_input(*id, |input| input.push(*epoch, shares, worker.index(), worker.peers()));
        }
        for id in advanced {
            self.change_input(*id, |input| input.upper = epoch + 1);
        }
        for id in reported {
            if let Some(hosted) = self.traces.get_mut(id) {
                hosted.requests.push_back((*epoch, hosted.is_copied));
                self.stirred.borrow_mut().insert(*id);
            }
        }
    }

    fn install(&mut self, dataflow: Arc<Dataflow>, began: u64, budget: &Budget, worker: &mut Worker) {
        let id = dataflow.id;
        let context = Rc::new(DataflowContext::new(&dataflow, began, budget));
        let arrived = Rc::new(RefCell::new(Arrived { fresh: VecDeque::new(), frontier: Some(0) }));
        let traces = |id: u64| self.traces[&id].trace.clone();
        let (trace, buttons, senders) = worker.dataflow::<u64, _, _>(|scope| {
            let mut renderer = Renderer {
                scope,
                context: context.clone(),
                traces: &traces,
                imports: HashMap::new(),
                buttons: vec![],
                inputs: vec![],
            };
            let arranged = arrange::by_epoch(renderer.render(&dataflow.steps), dataflow.keys, &context);
            let (arrived, stirred) = (arrived.clone(), self.stirred.clone());
            arranged.stream.sink(Pipeline, "arrived", move |(input, frontier)| {
                let mut arrived = arrived.borrow_mut();
                input.for_each(|_, spans: &mut Vec<Span<u64, Batch>>| {
                    arrived.fresh.extend(spans.drain(..).filter_map(|span| Some((span.lower()[0], span.inner?))))
                });
                arrived.frontier = frontier.frontier().first().copied();
                stirred.borrow_mut().insert(id);
            });
            (arranged.trace, renderer.buttons, renderer.inputs)
        });
        let inputs = Vec::from_iter(senders.iter().map(|(input, _)| *input));
        for (input, mut sender) in senders {
            sender.advance_to(began);
            self.inputs.entry(input).or_default().senders.push((id, sender));
        }
        let (requests, is_copied, has_sent_rows) = Default::default();
        let reported = Weak::new();
        let hosted = HostedTrace {
            dataflow,
            trace,
            arrived,
            context,
            buttons,
            inputs,
            requests,
            is_copied,
            has_sent_rows,
            reported,
        };
        self.traces.insert(id, hosted);
    }

    fn uninstall(&mut self, id: u64) {
        let Some(hosted) = self.traces.remove(&id) else { return };
        hosted.dataflow.status.is_dropped.store(true, Relaxed);
        hosted.buttons.into_iter().for_each(|mut button| button.press());
        for input_id in hosted.inputs {
            if let Some(input) = self.inputs.get_mut(&input_id) {
                input.senders.retain(|(reader, _)| *reader != id);
                if input.senders.is_empty() {
                    self.inputs.remove(&input_id);
                }
            }
        }
    }

    /// Feeds each input a turn's rows. Call it before each step of the worker. Returns true if rows are left.
    pub fn feed(&mut self) -> bool {
        self.unfed.retain(|id| self.inputs.get_mut(id).is_some_and(HostedInput::feed));
        !self.unfed.is_empty()
    }

    /// Reports the epochs that are complete. Call it after each step of the worker.
    pub fn report(&mut self, worker: &Worker) {
        let mut reports = vec![];
        for id in self.stirred.take() {
            let Some(hosted) = self.traces.get_mut(&id) else { continue };
            reports.extend(std::iter::from_fn(|| hosted.next_report(self.follows)));
            hosted.allow_merges();
        }
        if let Some(reply) = self.reply.as_ref().filter(|_| !reports.is_empty()) {
            reports.iter_mut().for_each(|report| self.add_errors(report));
            self.merging.extend(reports.iter().filter(|report| !report.fresh.is_empty()).map(|report| report.id));
            self.settle_errors(&reports);
            reply(worker.index(), reports);
        }
        if !self.merging.is_empty() && worker.activations().borrow().empty_for() != Some(Duration::ZERO) {
            std::mem::take(&mut self.merging)
                .iter()
                .filter_map(|id| self.traces.get(id))
                .for_each(HostedTrace::refresh);
        }
    }

    /// Gives a report the errors of its arrangement, and of those that it depends on, as of its epoch.
    fn add_errors(&self, report: &mut Report) {
        for part in self.traces[&report.id].dataflow.lineage.iter().filter_map(|id| self.traces.get(id)) {
            let errors = part.context.errors_through(report.epoch);
            report.errors.extend(errors.into_iter().map(|(error, count)| (part.dataflow.id, error, count)));
            report.failure = report.failure.take().or_else(|| part.dataflow.status.failure.get().cloned());
        }
    }

    /// Adds up the errors of the epochs that no report needs apart any more.
    fn settle_errors(&self, reports: &[Report]) {
        let ids = BTreeSet::from_iter(reports.iter().map(|report| report.id));
        for hosted in ids.iter().map(|id| &self.traces[id]).filter(|hosted| hosted.context.has_unsettled_errors()) {
            let id = hosted.dataflow.id;
            let dependents = self.traces.values().filter(|other| other.dataflow.lineage.binary_search(&id).is_ok());
            let first_request = dependents.filter_map(|other| Some(other.requests.front()?.0)).min();
            hosted.context.settle_errors(first_request.unwrap_or(u64::MAX));
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.stopped.store(true, Relaxed);
    }
}
