//! The entry point of the crate: installs arrangements, and hands out snapshots and the right to commit.
//!
//! A new arrangement catches up beside the commits, which do not wait for it. Then it goes *live*: from that commit on,
//! every commit waits for it, and it is in the [`Snapshot`].

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_exec::memory::Budget;
use tailrace_plan::view::Relation;

use crate::Changes;
use crate::arrangement::{Arrangement, OnDrop};
use crate::commit::{Committer, Timeline};
use crate::dataflow::Dataflow;
use crate::protocol::{Action, Command, CommandSender, POLL_INTERVAL};
use crate::registry::Registry;
use crate::snapshot::Snapshot;

/// The view layer of an engine.
pub struct Views {
    hosts: CommandSender,
    timeline: Mutex<Timeline>,
    registry: Mutex<Registry>,
    /// The snapshot as of the last commit, and the last one that readers may see.
    snapshots: Arc<Mutex<[Arc<Snapshot>; 2]>>,
}

impl Views {
    /// Creates the view layer. `send` passes a command to the host on each worker, and a host sets `stopped` if it
    /// ends.
    pub fn new(workers: usize, stopped: Arc<AtomicBool>, send: impl Fn(Command) + Send + Sync + 'static) -> Arc<Views> {
        let (timeline, registry, snapshots) = Default::default();
        let hosts = CommandSender { broadcast: Box::new(send), workers, stopped };
        Arc::new(Views { hosts, timeline, registry, snapshots })
    }

    /// Waits for the right to commit.
    pub fn committer(&self, interrupt: &AtomicBool) -> Result<Committer<'_>> {
        loop {
            if let Some(timeline) = self.timeline.try_lock_for(POLL_INTERVAL) {
                return Ok(Committer::new(timeline, &self.hosts, &self.registry, &self.snapshots));
            }
            if interrupt.load(Relaxed) {
                return Err(Error::interrupted());
            }
        }
    }

    /// Returns a snapshot of everything that has been acknowledged.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshots.lock()[1].clone()
    }

    /// Returns a function that gives the latest commit, even if that is only the first half of a write. The function
    /// keeps no arrangement alive.
    pub fn latest(&self) -> impl Fn() -> Arc<Snapshot> + Send + Sync + use<> {
        let snapshots = self.snapshots.clone();
        move || snapshots.lock()[0].clone()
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

    /// Starts the dataflows of some new arrangements, and returns the epoch at which they begin. `inputs` are all that
    /// they read, and `loading` are the feeds among those that have initial rows.
    pub(crate) fn install(
        &self,
        new: &[(Arc<Arrangement>, Arc<Dataflow>)],
        is_shared: bool,
        inputs: &[u64],
        loading: &[u64],
        budget: &Budget,
        interrupt: &AtomicBool,
    ) -> Result<u64> {
        let mut committer = self.committer(interrupt)?;
        let began = committer.next_epoch();
        self.registry.lock().loading.extend(loading);
        for (arrangement, dataflow) in new {
            arrangement.charge(budget);
            self.registry.lock().insert(arrangement, is_shared);
            self.hosts.send(Action::Install(dataflow.clone(), began));
        }
        committer.finish(inputs.to_vec())?;
        Ok(began)
    }

    /// Passes some of a loading feed's initial rows to its dataflows.
    pub fn load(&self, feed: u64, began: u64, changes: Changes) {
        self.hosts.change(feed, began, changes, None);
    }

    /// Closes a loading feed, once all its rows have been passed.
    pub fn close(&self, feed: u64) {
        self.hosts.send(Action::Close(feed));
        self.registry.lock().loading.remove(&feed);
    }

    /// Waits for an arrangement to catch up, and makes it live. Nothing is committed until the result is dropped.
    pub fn go_live(&self, arrangement: &Arrangement, began: u64, interrupt: &AtomicBool) -> Result<Committer<'_>> {
        self.hosts.finish(began, vec![], vec![arrangement.id], false, Some(interrupt))?;
        let mut committer = self.committer(interrupt)?;
        self.registry.lock().set_live(&arrangement.lineage);
        self.hosts.send(Action::Copy(arrangement.id));
        committer.finish_with(arrangement.inputs.to_vec(), &arrangement.lineage)?;
        Ok(committer)
    }

    /// Returns the function with which an arrangement removes itself when its last handle is dropped.
    pub(crate) fn remover(self: &Arc<Self>) -> OnDrop {
        let views = self.clone();
        Box::new(move |arrangement| {
            if !views.registry.lock().remove(arrangement) {
                return;
            }
            views.hosts.send(Action::Drop(arrangement.id));
            for snapshot in views.snapshots.lock().iter_mut() {
                Arc::make_mut(snapshot).remove(arrangement.id);
            }
        })
    }
}
