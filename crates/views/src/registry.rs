//! The arrangements that exist, and how new ones come to.
//!
//! A new arrangement catches up beside the commits, which do not wait for it. Then it goes *live*:
//! from that commit on every commit waits for it, and it is in the [`World`].

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_exec::memory::Budget;
use tailrace_plan::view::{Op, Relation};

use crate::arrangement::Arrangement;
use crate::commit::Timeline;
use crate::host::{Command, Finish, Order, Report};
use crate::planner::Blueprint;
use crate::snapshot::World;
use crate::{Changes, Committer, row};

/// How often a wait looks whether it is still wanted.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// The view layer of an engine.
pub struct Views {
    send: Box<dyn Fn(Command) + Send + Sync>,
    workers: usize,
    stopped: Arc<AtomicBool>,
    pub(crate) timeline: Mutex<Timeline>,
    pub(crate) registry: Mutex<Registry>,
    /// As of the last commit, and as of the last that readers may see.
    pub(crate) worlds: Arc<Mutex<[Arc<World>; 2]>>,
}

#[derive(Default)]
pub(crate) struct Registry {
    pub running: BTreeMap<u64, Running>,
    /// Those that any query may use.
    shared: HashMap<Relation, Vec<u64>>,
    /// The feeds whose first rows are still coming.
    pub loading: HashSet<u64>,
}

pub(crate) struct Running {
    pub arrangement: Weak<Arrangement>,
    pub inputs: Arc<[u64]>,
    pub is_live: bool,
}

impl Views {
    /// `send` gives a command to the host of each worker, which sets `stopped` if it ends.
    pub fn new(workers: usize, stopped: Arc<AtomicBool>, send: impl Fn(Command) + Send + Sync + 'static) -> Arc<Views> {
        let (timeline, registry, worlds) = Default::default();
        Arc::new(Views { send: Box::new(send), workers, stopped, timeline, registry, worlds })
    }

    /// All that has been acknowledged, at one instant.
    pub fn world(&self) -> Arc<World> {
        self.worlds.lock()[1].clone()
    }

    /// A way to the latest commit, even if it is the first half of a write. It keeps no arrangement.
    pub fn latest(&self) -> impl Fn() -> Arc<World> + Send + Sync + use<> {
        let worlds = self.worlds.clone();
        move || worlds.lock()[0].clone()
    }

    /// Every arrangement.
    pub fn arrangements(&self) -> Vec<Arc<Arrangement>> {
        self.registry.lock().running.values().filter_map(|running| running.arrangement.upgrade()).collect()
    }

    /// One arrangement.
    pub fn arrangement(&self, id: u64) -> Option<Arc<Arrangement>> {
        self.registry.lock().running.get(&id)?.arrangement.upgrade()
    }

    /// The shared arrangements of a relation.
    pub fn arrangements_of(&self, relation: &Relation) -> Vec<Arc<Arrangement>> {
        let registry = self.registry.lock();
        let own = if let Op::Stored(id) = &relation.op { Some(id) } else { None };
        let ids =
            own.into_iter().chain(registry.shared.get(relation).into_iter().flatten().filter(|id| Some(*id) != own));
        ids.filter_map(|id| registry.running.get(id)?.arrangement.upgrade()).collect()
    }

    /// Starts the dataflows of a blueprint, at the epoch that it returns. `loading` are the feeds
    /// that have rows for that epoch: see [`Views::load`].
    pub fn install(
        &self,
        blueprint: &Blueprint,
        loading: &[u64],
        budget: &Budget,
        interrupt: &AtomicBool,
    ) -> Result<u64> {
        let mut committer = self.committer(interrupt)?;
        let began = committer.next_epoch();
        self.registry.lock().loading.extend(loading);
        for (arrangement, dataflow) in &blueprint.new {
            arrangement.charge(budget);
            let mut registry = self.registry.lock();
            let running = Running {
                arrangement: Arc::downgrade(arrangement),
                inputs: arrangement.inputs.clone(),
                is_live: false,
            };
            registry.running.insert(arrangement.id, running);
            if blueprint.shares {
                registry.shared.entry(arrangement.relation.clone()).or_default().push(arrangement.id);
            }
            drop(registry);
            self.order(Order::Install(dataflow.clone(), began));
        }
        committer.finish(blueprint.result.inputs.to_vec())?;
        Ok(began)
    }

    /// Gives a loading feed some of its rows.
    pub fn load(&self, feed: u64, began: u64, changes: Changes) {
        self.change(feed, began, changes, None);
    }

    /// Says that a loading feed has all its rows.
    pub fn close(&self, feed: u64) {
        self.order(Order::Close(feed));
        self.registry.lock().loading.remove(&feed);
    }

    /// Waits for an arrangement to catch up, and makes it live. Nothing is committed until the result is dropped.
    pub fn go_live(&self, arrangement: &Arrangement, began: u64, interrupt: &AtomicBool) -> Result<Committer<'_>> {
        self.finish(began, vec![], vec![arrangement.id], false, Some(interrupt))?;
        let mut committer = self.committer(interrupt)?;
        let mut registry = self.registry.lock();
        arrangement
            .lineage
            .iter()
            .for_each(|id| registry.running.get_mut(id).into_iter().for_each(|own| own.is_live = true));
        drop(registry);
        self.order(Order::Copy(arrangement.id));
        committer.finish_with(arrangement.inputs.to_vec(), &arrangement.lineage)?;
        Ok(committer)
    }

    pub(crate) fn order(&self, order: Order) {
        (self.send)(Command(order));
    }

    /// Deals changes out to the workers: to those of their keys, if they start with so many columns of one.
    pub(crate) fn change(&self, input: u64, epoch: u64, changes: Changes, keys: Option<usize>) {
        let share_rows = changes.len().div_ceil(self.workers);
        let mut shares: Vec<Changes> =
            (0..self.workers).map(|_| Vec::with_capacity(share_rows + share_rows / 16)).collect();
        for (index, (row, diff)) in changes.into_iter().enumerate() {
            let owner = |keys| row::hash(row::split(&row, keys).0) as usize % self.workers;
            shares[keys.map_or(index / share_rows, owner)].push((row, diff));
        }
        self.order(Order::Change(input, epoch, shares.into_iter().map(Mutex::new).collect()));
    }

    /// Returns each worker's reports.
    pub(crate) fn finish(
        &self,
        epoch: u64,
        inputs: Vec<u64>,
        awaited: Vec<u64>,
        reports: bool,
        interrupt: Option<&AtomicBool>,
    ) -> Result<Vec<Vec<Report>>> {
        let ((reply, replies), mut all) = (sync_channel(self.workers), BTreeMap::new());
        // Whoever asked may have given up.
        let reply = Box::new(move |worker: usize, reports: Vec<Report>| _ = reply.send((worker, reports)));
        self.order(Order::Finish(Arc::new(Finish { epoch, inputs, awaited, reports, reply })));
        while all.len() < self.workers {
            match replies.recv_timeout(TICK) {
                Ok((worker, reports)) => _ = all.insert(worker, reports),
                Err(_) if interrupt.is_some_and(|interrupt| interrupt.load(Relaxed)) => {
                    return Err(Error::interrupted());
                }
                Err(RecvTimeoutError::Timeout) if !self.stopped.load(Relaxed) => {}
                Err(_) => return Err(Error::internal("a worker has stopped")),
            }
        }
        Ok(all.into_values().collect())
    }

    pub(crate) fn forget(&self, arrangement: &Arrangement) {
        let mut registry = self.registry.lock();
        if registry.running.remove(&arrangement.id).is_none() {
            return;
        }
        if let Some(ids) = registry.shared.get_mut(&arrangement.relation) {
            ids.retain(|id| *id != arrangement.id);
            if ids.is_empty() {
                registry.shared.remove(&arrangement.relation);
            }
        }
        arrangement.inputs.iter().for_each(|input| _ = registry.loading.remove(input));
        drop(registry);
        self.order(Order::Drop(arrangement.id));
        self.worlds.lock().iter_mut().for_each(|world| Arc::make_mut(world).remove(arrangement.id));
    }
}
