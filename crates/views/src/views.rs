//! The entry point of the crate: installs arrangements, takes commits, and hands out snapshots and subscriptions.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use tailrace_common::{Error, Result};
use tailrace_exec::memory::Budget;
use tailrace_plan::view::Relation;

use crate::Changes;
use crate::arrangement::{Arrangement, OnDrop};
use crate::dataflow::Dataflow;
use crate::protocol::{Action, Command, Epoch, Reply, Shares};
use crate::registry::Registry;
use crate::snapshot::ArrangementSnapshot;
use crate::timeline::subscription::Subscription;
use crate::timeline::version::{POLL_INTERVAL, Recent, Snapshot, dropped};
use crate::timeline::watch::Watch;
use crate::timeline::{Commit, Timeline};
use crate::trace::Batch;

/// The view layer of an engine.
pub struct Views {
    /// Passes a command to the host on each worker. Commands are sent under this lock, so that they keep their order.
    /// Sending may block, and workers lock the timeline, so that must not be locked meanwhile.
    broadcast: Mutex<Box<dyn Fn(Command) + Send>>,
    workers: usize,
    /// A host sets this when it ends.
    stopped: Arc<AtomicBool>,
    timeline: Arc<Mutex<Timeline>>,
    registry: Mutex<Registry>,
    /// Held by a write whose changes to tables and to feeds are two commits, so that no snapshot falls between them.
    gate: RwLock<()>,
}

/// Calls `attempt`, which waits for the time that it is given, until it succeeds or the caller is interrupted.
fn persist<T>(interrupt: &AtomicBool, attempt: impl Fn(Duration) -> Option<T>) -> Result<T> {
    loop {
        match attempt(POLL_INTERVAL) {
            Some(result) => return Ok(result),
            None if interrupt.load(Relaxed) => return Err(Error::interrupted()),
            None => {}
        }
    }
}

impl Views {
    /// Creates the view layer. `send` passes a command to the host on each worker, and a host sets `stopped` if it
    /// ends.
    pub fn new(workers: usize, stopped: Arc<AtomicBool>, send: impl Fn(Command) + Send + 'static) -> Arc<Views> {
        let timeline = Arc::new(Mutex::new(Timeline::new(workers)));
        let (registry, gate) = Default::default();
        Arc::new(Views { broadcast: Mutex::new(Box::new(send)), workers, stopped, timeline, registry, gate })
    }

    /// Works on the timeline, and then sends the commands that the work has made.
    fn with_timeline<T>(&self, work: impl FnOnce(&mut Timeline) -> T) -> T {
        let mut timeline = self.timeline.lock();
        let unsent = timeline.outbox.len();
        let result = work(&mut timeline);
        let must_send = timeline.outbox.len() > unsent;
        drop(timeline);
        if must_send {
            let broadcast = self.broadcast.lock();
            let actions = std::mem::take(&mut self.timeline.lock().outbox);
            actions.into_iter().for_each(|action| broadcast(Command(action)));
        }
        result
    }

    /// Makes a commit, which every later snapshot has. It waits for no arrangement, and returns those that it changes
    /// and that jobs look rows up in.
    pub fn commit(&self, commit: Commit) -> Vec<u64> {
        self.with_timeline(|timeline| timeline.commit(commit))
    }

    /// Waits while some arrangement is too far behind a table or a feed for that to take more changes.
    pub fn wait_for_room(&self, input: u64, interrupt: &AtomicBool) -> Result<()> {
        while self.timeline.lock().is_backlogged(input) && !self.stopped.load(Relaxed) {
            if interrupt.load(Relaxed) {
                return Err(Error::interrupted());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// Keeps snapshots of what depends on feeds from being taken until the result is dropped.
    pub fn close_gate(&self, interrupt: &AtomicBool) -> Result<RwLockWriteGuard<'_, ()>> {
        persist(interrupt, |wait| self.gate.try_write_for(wait))
    }

    /// Returns a snapshot of some arrangements, or of all, that has every commit so far.
    pub fn snapshot(&self, ids: Option<&[u64]>, interrupt: &AtomicBool) -> Result<Snapshot> {
        let mut ids = ids.map_or_else(|| self.timeline.lock().ids(), <[u64]>::to_vec);
        ids.sort_unstable();
        let is_fed = || {
            let timeline = self.timeline.lock();
            ids.iter().filter_map(|id| timeline.progress(*id)).any(|progress| timeline.is_fed(progress))
        };
        let _gate = match self.gate.try_read() {
            None if is_fed() => Some(persist(interrupt, |wait| self.gate.try_read_for(wait))?),
            gate => gate,
        };
        Ok(self.snapshot_now(&ids))
    }

    fn snapshot_now(&self, ids: &[u64]) -> Snapshot {
        Snapshot { versions: self.with_timeline(|timeline| timeline.versions(ids)), stopped: self.stopped.clone() }
    }

    /// Returns the rows of one arrangement with every commit so far.
    pub fn read(&self, id: u64, interrupt: &AtomicBool) -> Result<ArrangementSnapshot> {
        self.snapshot_now(&[id]).read(id, interrupt)
    }

    /// Waits until an arrangement has processed every commit so far.
    pub fn catch_up(&self, id: u64, interrupt: &AtomicBool) -> Result<()> {
        self.snapshot_now(&[id]).reach(id, interrupt)
    }

    /// Sends all commits to the workers. Returns true if an arrangement, or any, has not processed them all.
    pub fn is_behind(&self, id: Option<u64>) -> bool {
        self.with_timeline(|timeline| {
            timeline.begin_epoch(BTreeSet::new());
            let ids = id.map_or_else(|| timeline.ids(), |id| vec![id]);
            ids.iter().filter_map(|id| timeline.progress(*id)).any(|progress| progress.is_behind())
        })
    }

    /// Returns a function that gives an arrangement's latest rows without waiting, for a job that looks rows up in it.
    /// While the function is held, commits name the arrangement as one to wait for. It keeps no arrangement alive.
    pub fn lookup(&self, arrangement: &Arrangement) -> impl Fn() -> Result<ArrangementSnapshot> + Send + Sync + use<> {
        let (id, timeline) = (arrangement.id, self.timeline.clone());
        let watch: Option<Arc<Watch>> = (!arrangement.is_table()).then(|| timeline.lock().watch(id, true));
        move || {
            let _watched = &watch;
            let latest = timeline.lock().reported(id).map(|(contents, recent)| (contents.clone(), recent));
            latest.ok_or_else(dropped).and_then(|(contents, recent)| contents.read(recent))
        }
    }

    /// Subscribes to an arrangement. The subscription starts with the changes that turn the rows that the reader `had`
    /// into the current ones.
    pub fn subscribe(
        &self,
        arrangement: &Arc<Arrangement>,
        had: Changes,
        interrupt: &AtomicBool,
    ) -> Result<Subscription> {
        let (id, queue) = (arrangement.id, Arc::default());
        let (watch, version) =
            self.with_timeline(|timeline| (timeline.watch(id, false), timeline.subscribe(id, &queue)));
        let rows = version.ok_or_else(dropped)?.wait(&self.stopped, interrupt)?.read(Recent::default())?;
        Ok(Subscription::new(arrangement, (queue, watch), rows, had))
    }

    /// Returns the net rows that a subscription has delivered so far. It must not be in the middle of a commit.
    pub fn delivered(&self, subscription: &Subscription) -> Result<Changes> {
        let timeline = self.timeline.lock();
        let contents = timeline.reported(subscription.arrangement.id).ok_or_else(dropped)?.0.clone();
        let queued = subscription.queue.changes()?;
        drop(timeline);
        let mut rows = contents.read(Recent::default())?.changes();
        rows.extend(queued.into_iter().map(|(row, diff)| (row, -diff)));
        crate::consolidate(&mut rows);
        Ok(rows)
    }

    /// Returns true if an arrangement has been built, and this process has all its rows.
    pub fn is_readable(&self, id: u64) -> bool {
        let timeline = self.timeline.lock();
        timeline.progress(id).and_then(|progress| progress.reported.as_ref()).is_some_and(|(_, known)| known.is_whole)
    }

    /// Returns the number of a table's rows, or of another arrangement's as of the last epoch that it has processed.
    pub fn rows(&self, id: u64) -> Option<u64> {
        let (rows, recent) = self.timeline.lock().reported(id).map(|(contents, recent)| (contents.rows, recent))?;
        Some((rows + recent.batches.iter().map(Batch::total).sum::<i64>()).max(0) as u64)
    }

    /// Measures an arrangement, and returns the memory that it takes in all processes.
    pub fn measure(&self, id: u64) -> Option<u64> {
        let mut timeline = self.timeline.lock();
        timeline.measure(id);
        let (contents, recent) = timeline.reported(id)?;
        let recent_bytes: usize = recent.batches.iter().map(Batch::size_bytes).sum();
        Some(contents.remote_bytes + (contents.held_bytes() + recent_bytes) as u64)
    }

    /// Returns every arrangement.
    pub fn arrangements(&self) -> Vec<Arc<Arrangement>> {
        self.registry.lock().all()
    }

    /// Returns the arrangement that has this id.
    pub fn arrangement(&self, id: u64) -> Option<Arc<Arrangement>> {
        self.registry.lock().get(id)
    }

    /// Returns the arrangements of a relation that any query may use.
    pub fn arrangements_of(&self, relation: &Relation) -> Vec<Arc<Arrangement>> {
        self.registry.lock().of_relation(relation)
    }

    /// Starts the dataflows of some new arrangements, and returns the epoch at which they begin. Sessions will read the
    /// arrangement `result`. `loading` are the feeds that have initial rows.
    pub(crate) fn install(
        &self,
        new: &[(Arc<Arrangement>, Arc<Dataflow>)],
        is_shared: bool,
        result: u64,
        loading: &[u64],
        budget: &Budget,
    ) -> u64 {
        let timeline = Arc::downgrade(&self.timeline);
        let reply: Reply = Arc::new(move |worker, reports| {
            let _replaced = timeline.upgrade().map(|timeline| timeline.lock().take_reports(worker, reports));
        });
        let began = self.with_timeline(|timeline| {
            let began = timeline.epoch + 1;
            for (arrangement, dataflow) in new {
                arrangement.charge(budget);
                timeline.insert(arrangement, loading);
                let (dataflow, budget, reply) = (dataflow.clone(), budget.clone(), reply.clone());
                timeline.outbox.push(Action::Install { dataflow, began, budget, reply });
            }
            let copied = timeline.copy(result).then_some(result);
            timeline.begin_epoch(new.iter().map(|(arrangement, _)| arrangement.id).chain(copied).collect());
            began
        });
        new.iter().for_each(|(arrangement, _)| self.registry.lock().insert(arrangement, is_shared));
        began
    }

    /// Passes some of a loading feed's initial rows to its dataflows.
    pub fn load(&self, feed: u64, began: u64, changes: Changes) {
        let changes = vec![(feed, Shares::even(changes, self.workers))];
        let epoch = Epoch { epoch: began, changes, advanced: vec![], reported: vec![] };
        self.with_timeline(|timeline| timeline.outbox.push(Action::Epoch(epoch.into())));
    }

    /// Closes a loading feed, once all its rows have been passed.
    pub fn close(&self, feed: u64) {
        self.with_timeline(|timeline| timeline.close(feed));
    }

    /// Returns the function with which an arrangement removes itself when its last handle is dropped.
    pub(crate) fn remover(self: &Arc<Self>) -> OnDrop {
        let views = self.clone();
        Box::new(move |arrangement| {
            if views.registry.lock().remove(arrangement) {
                views.with_timeline(|timeline| timeline.remove(arrangement.id));
            }
        })
    }
}
