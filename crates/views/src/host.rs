//! Runs one worker's part of every arrangement. All hosts get the same commands in the same order.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use differential_dataflow::operators::arrange::ShutdownButton;
use differential_dataflow::trace::implementations::spine_fueled::Spine;
use differential_dataflow::trace::{ExertionLogic, Span, TraceReader};
use parking_lot::Mutex;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::{CapabilitySet, Operator};
use timely::progress::Antichain;
use timely::worker::Worker;

use crate::Diff;
use crate::dataflow::Dataflow;
use crate::protocol::{Action, Command, Finish, RemoteReport, Report};
use crate::render::{CHUNK_ROWS, DataflowContext, InputSender, Renderer, arrange};
use crate::trace::{Batch, Pending, SharedTrace};

/// One arrangement's dataflow on this worker.
struct Hosted {
    trace: SharedTrace,
    arrived: Rc<RefCell<Arrived>>,
    context: Rc<DataflowContext>,
    buttons: Vec<ShutdownButton<CapabilitySet<u64>>>,
    inputs: Vec<(u64, InputSender)>,
    /// `None` unless the leader keeps a copy; then true once the copy has had its first rows.
    copy: Option<bool>,
    /// The shard of the last report, and the trace's upper frontier at that time.
    reported: Option<(WeakShard, Antichain<u64>)>,
}

type WeakShard = Weak<Mutex<Vec<Batch>>>;

struct Arrived {
    /// The batches that are new since the last report.
    fresh: Vec<Batch>,
    /// The earliest epoch for which more batches may arrive.
    frontier: Option<u64>,
}

/// The arrangements on one worker.
pub struct Host {
    hosted: HashMap<u64, Hosted>,
    waiting: Vec<Arc<Finish>>,
    /// The arrangements that may still be merging batches after their last report.
    merging: Vec<u64>,
    stopped: Arc<AtomicBool>,
    follows: bool,
}

impl Host {
    /// Creates a host, which sets `stopped` when it is dropped so that nothing waits for it. `follows` is true if its
    /// readers are in another process.
    pub fn new(stopped: Arc<AtomicBool>, follows: bool) -> Host {
        Host { hosted: HashMap::new(), waiting: vec![], merging: vec![], stopped, follows }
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
            Action::Install(dataflow, began) => self.install(&dataflow, began, worker),
            Action::Change(id, epoch, shares) => {
                let mut changes = std::mem::take(&mut *shares[worker.index() % shares.len()].lock()).into_iter();
                let inputs = self.hosted.values_mut().flat_map(|hosted| &mut hosted.inputs);
                let mut inputs: Vec<&mut InputSender> =
                    inputs.filter(|(input_id, _)| *input_id == id).map(|(_, input)| input).collect();
                let Some((last, others)) = inputs.split_last_mut() else { return };
                while changes.len() > 0 {
                    let mut chunk: Vec<_> =
                        changes.by_ref().take(CHUNK_ROWS).map(|(row, diff)| (row, epoch, diff)).collect();
                    others.iter_mut().for_each(|input| input.send_batch(&mut chunk.clone()));
                    last.send_batch(&mut chunk);
                }
            }
            Action::Finish(finish) => {
                let inputs = self.hosted.values_mut().flat_map(|hosted| &mut hosted.inputs);
                inputs
                    .filter(|(id, _)| finish.inputs.binary_search(id).is_ok())
                    .for_each(|(_, input)| input.advance_to(finish.epoch + 1));
                self.waiting.push(finish);
            }
            Action::Close(id) => {
                self.hosted.values_mut().for_each(|hosted| hosted.inputs.retain(|(input_id, _)| *input_id != id))
            }
            Action::Copy(id) => {
                if let Some(hosted) = self.hosted.get_mut(&id) {
                    hosted.copy.get_or_insert(false);
                }
            }
            Action::Drop(id) => {
                let Some(hosted) = self.hosted.remove(&id) else { return };
                hosted.context.dropped.store(true, Relaxed);
                hosted.buttons.into_iter().for_each(|mut button| button.press());
            }
        }
    }

    fn install(&mut self, dataflow: &Dataflow, began: u64, worker: &mut Worker) {
        let context = Rc::new(DataflowContext { began, dropped: dataflow.dropped.clone(), errors: RefCell::default() });
        let arrived = Rc::new(RefCell::new(Arrived { fresh: vec![], frontier: Some(0) }));
        let traces = |id: u64| self.hosted[&id].trace.clone();
        let (trace, buttons, mut inputs) = worker.dataflow::<u64, _, _>(|scope| {
            let mut renderer = Renderer {
                scope,
                context: context.clone(),
                traces: &traces,
                imports: HashMap::new(),
                buttons: vec![],
                inputs: vec![],
            };
            let arranged = arrange::<_, Spine<Batch>>(renderer.render(&dataflow.steps), dataflow.keys);
            let arrived = arrived.clone();
            arranged.stream.sink(Pipeline, "arrived", move |(input, frontier)| {
                let mut arrived = arrived.borrow_mut();
                input.for_each(|_, spans: &mut Vec<Span<u64, Batch>>| {
                    arrived.fresh.extend(spans.drain(..).filter_map(|span| span.inner))
                });
                arrived.frontier = frontier.frontier().first().copied();
            });
            (arranged.trace, renderer.buttons, renderer.inputs)
        });
        inputs.iter_mut().for_each(|(_, input)| input.advance_to(began));
        self.hosted
            .insert(dataflow.id, Hosted { trace, arrived, context, buttons, inputs, copy: None, reported: None });
    }

    /// Replies to the commands whose epochs are complete. Call it after each step of the worker.
    pub fn reply_when_ready(&mut self, worker: &Worker) {
        let has = |id: &u64, epoch: u64| {
            self.hosted.get(id).and_then(|hosted| hosted.arrived.borrow().frontier).is_none_or(|next| next > epoch)
        };
        let done: Vec<_> =
            self.waiting.extract_if(.., |finish| finish.awaited.iter().all(|id| has(id, finish.epoch))).collect();
        for finish in done {
            let reported = finish.awaited.iter().filter(|_| finish.reports);
            let reports: Vec<Report> = reported
                .filter_map(|id| Some(self.hosted.get_mut(id)?.report(*id, finish.epoch, self.follows)))
                .collect();
            self.merging.extend(reports.iter().filter(|report| !report.fresh.is_empty()).map(|report| report.id));
            (finish.reply)(worker.index(), reports);
        }
        let is_idle = worker.activations().borrow().empty_for() != Some(std::time::Duration::ZERO);
        if is_idle && self.waiting.is_empty() {
            self.merging.drain(..).filter_map(|id| self.hosted.get(&id)).for_each(Hosted::refresh);
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.stopped.store(true, Relaxed);
    }
}

impl Hosted {
    /// Returns the trace's batches and its upper frontier.
    fn batches(&self) -> (Vec<Batch>, Antichain<u64>) {
        let (mut batches, mut upper) = (vec![], Antichain::from_elem(0));
        self.trace.map_spans(|span| {
            batches.extend(span.inner.clone());
            upper.clone_from(span.upper());
        });
        (batches, upper)
    }

    fn report(&mut self, id: u64, epoch: u64, follows: bool) -> Report {
        self.trace.set_logical_compaction(Antichain::from_elem(epoch + 1).borrow());
        let mut upper = Antichain::new();
        self.trace.read_upper(&mut upper);
        self.trace.set_physical_compaction(upper.borrow());
        let shard = Arc::new(Mutex::new(self.batches().0));
        let fresh = std::mem::take(&mut self.arrived.borrow_mut().fresh);
        self.reported = Some((Arc::downgrade(&shard), upper));
        let added = fresh.iter().fold(0, |added: Diff, batch| added.wrapping_add(batch.total()));
        let remote = follows.then(|| {
            let all = shard.lock();
            let lacking =
                self.copy.as_mut().map(|has_begun| if std::mem::replace(has_begun, true) { &fresh } else { &*all });
            let changes = lacking.map(|batches| Pending(batches.clone()).changes());
            RemoteReport { bytes: all.iter().map(Batch::size_bytes).sum::<usize>() as u64, changes }
        });
        Report { id, shard, added, fresh, remote, errors: self.context.errors.borrow().values().cloned().collect() }
    }

    /// Replaces the last report's batches with their merged form, so that readers release the old ones.
    fn refresh(&self) {
        let (batches, upper) = self.batches();
        if let Some(shard) =
            self.reported.as_ref().filter(|(_, reported)| *reported == upper).and_then(|(shard, _)| shard.upgrade())
        {
            *shard.lock() = batches;
        }
    }
}
