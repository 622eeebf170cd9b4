//! One worker's part of every arrangement. All hosts get the same commands in the same order.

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
use serde::{Deserialize, Serialize};
use tailrace_common::Error;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::{CapabilitySet, Operator};
use timely::progress::Antichain;
use timely::worker::Worker;

use crate::flow::Dataflow;
use crate::render::{CHUNK_ROWS, Context, Input, Renderer, arrange};
use crate::snapshot::Pending;
use crate::trace::{Batch, Shared};
use crate::{Changes, Diff};

/// Something for every host to do.
#[derive(Clone)]
pub struct Command(pub(crate) Order);

#[derive(Clone)]
pub(crate) enum Order {
    /// Builds a dataflow that begins at an epoch.
    Install(Arc<Dataflow>, u64),
    /// Gives an input each worker's share of some changes, at an epoch. A follower has only the shares of its own.
    Change(u64, u64, Arc<[Mutex<Changes>]>),
    Finish(Arc<Finish>),
    /// Ends an input.
    Close(u64),
    /// Has other processes report an arrangement's rows from now on, since they are to be read.
    Copy(u64),
    Drop(u64),
}

/// Ends an epoch of some inputs, and waits for some arrangements to have it.
pub(crate) struct Finish {
    pub epoch: u64,
    /// Ascending.
    pub inputs: Vec<u64>,
    pub awaited: Vec<u64>,
    /// Whether to say what they then hold.
    pub reports: bool,
    /// Takes each worker's reports.
    pub reply: Box<dyn Fn(usize, Vec<Report>) + Send + Sync>,
}

/// An arrangement's batches on one worker. When they are merged, the same rows take their place.
pub(crate) type Shard = Arc<Mutex<Vec<Batch>>>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub id: u64,
    #[serde(skip)]
    pub shard: Shard,
    /// The batches that are new since the last report.
    #[serde(skip)]
    pub fresh: Vec<Batch>,
    /// The rows that those add.
    pub added: Diff,
    pub errors: Vec<(Error, Diff)>,
    /// From a follower, in the place of its batches.
    pub abroad: Option<Abroad>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Abroad {
    pub bytes: u64,
    /// If the leader keeps a copy, what that lacks.
    pub changes: Option<Changes>,
}

struct Hosted {
    trace: Shared,
    arrived: Rc<RefCell<Arrived>>,
    context: Rc<Context>,
    buttons: Vec<ShutdownButton<CapabilitySet<u64>>>,
    inputs: Vec<(u64, Input)>,
    /// If the leader keeps a copy, whether that has had its first rows.
    copy: Option<bool>,
    /// The last report's, and where the trace ended then.
    reported: Option<(WeakShard, Antichain<u64>)>,
}

type WeakShard = Weak<Mutex<Vec<Batch>>>;

struct Arrived {
    /// The batches that are new since the last report.
    fresh: Vec<Batch>,
    /// The first epoch that may have more.
    frontier: Option<u64>,
}

/// The arrangements on one worker.
pub struct Host {
    hosted: HashMap<u64, Hosted>,
    waiting: Vec<Arc<Finish>>,
    /// Those that may still be merging after their last report.
    merging: Vec<u64>,
    stopped: Arc<AtomicBool>,
    follows: bool,
}

impl Host {
    /// `stopped` is set when it is gone, so that nothing waits for it. It `follows` if its readers are in another process.
    pub fn new(stopped: Arc<AtomicBool>, follows: bool) -> Host {
        Host { hosted: HashMap::new(), waiting: vec![], merging: vec![], stopped, follows }
    }

    /// Has traces merge, unasked, until all their other batches are small beside the largest. That is
    /// what frees deleted rows when no more changes come.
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
    pub fn obey(&mut self, Command(order): Command, worker: &mut Worker) {
        match order {
            Order::Install(dataflow, began) => self.install(&dataflow, began, worker),
            Order::Change(id, epoch, shares) => {
                let mut changes = std::mem::take(&mut *shares[worker.index() % shares.len()].lock()).into_iter();
                let inputs = self.hosted.values_mut().flat_map(|hosted| &mut hosted.inputs);
                let mut inputs: Vec<&mut Input> =
                    inputs.filter(|(own, _)| *own == id).map(|(_, input)| input).collect();
                let Some((last, others)) = inputs.split_last_mut() else { return };
                while changes.len() > 0 {
                    let mut chunk: Vec<_> =
                        changes.by_ref().take(CHUNK_ROWS).map(|(row, diff)| (row, epoch, diff)).collect();
                    others.iter_mut().for_each(|input| input.send_batch(&mut chunk.clone()));
                    last.send_batch(&mut chunk);
                }
            }
            Order::Finish(finish) => {
                let inputs = self.hosted.values_mut().flat_map(|hosted| &mut hosted.inputs);
                inputs
                    .filter(|(id, _)| finish.inputs.binary_search(id).is_ok())
                    .for_each(|(_, input)| input.advance_to(finish.epoch + 1));
                self.waiting.push(finish);
            }
            Order::Close(id) => self.hosted.values_mut().for_each(|hosted| hosted.inputs.retain(|(own, _)| *own != id)),
            Order::Copy(id) => {
                self.hosted.get_mut(&id).into_iter().for_each(|hosted| _ = hosted.copy.get_or_insert(false))
            }
            Order::Drop(id) => {
                let Some(hosted) = self.hosted.remove(&id) else { return };
                hosted.context.dropped.store(true, Relaxed);
                hosted.buttons.into_iter().for_each(|mut button| button.press());
            }
        }
    }

    fn install(&mut self, dataflow: &Dataflow, began: u64, worker: &mut Worker) {
        let context = Rc::new(Context { began, dropped: dataflow.dropped.clone(), errors: RefCell::default() });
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
            let (arranged, arrived) =
                (arrange::<_, Spine<Batch>>(renderer.render(&dataflow.steps), dataflow.keys), arrived.clone());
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

    /// To be called after each step of the worker: answers what has been waited for.
    pub fn answer(&mut self, worker: &Worker) {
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
    /// The trace's batches, and where it ends.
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
        let (shard, fresh) =
            (Arc::new(Mutex::new(self.batches().0)), std::mem::take(&mut self.arrived.borrow_mut().fresh));
        self.reported = Some((Arc::downgrade(&shard), upper));
        let added = fresh.iter().fold(0, |added: Diff, batch| added.wrapping_add(batch.total()));
        let abroad = follows.then(|| {
            let all = shard.lock();
            let lacking =
                self.copy.as_mut().map(|has_begun| if std::mem::replace(has_begun, true) { &fresh } else { &*all });
            let changes = lacking.map(|batches| Pending(batches.clone()).changes());
            Abroad { bytes: all.iter().map(Batch::size_bytes).sum::<usize>() as u64, changes }
        });
        Report { id, shard, added, fresh, abroad, errors: self.context.errors.borrow().values().cloned().collect() }
    }

    /// Lets readers give up the batches that have been merged.
    fn refresh(&self) {
        let (batches, upper) = self.batches();
        if let Some(shard) =
            self.reported.as_ref().filter(|(_, reported)| *reported == upper).and_then(|(shard, _)| shard.upgrade())
        {
            *shard.lock() = batches;
        }
    }
}
