//! Commits. One is under way at a time, and it ends when every live arrangement has it.
//!
//! Only the inputs that are tied to a change, through the arrangements that read both, move on to
//! its epoch. So a view costs nothing to the writes that have no bearing on it.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::MutexGuard;
use tailrace_common::{Error, Result};
use tailrace_plan::view::CLOCK;

use crate::Changes;
use crate::arrangement::Arrangement;
use crate::registry::{TICK, Views};
use crate::row::Row;
use crate::snapshot::World;
use crate::subscription::{Queue, Subscription};
use crate::trace::Batch;

#[derive(Default)]
pub(crate) struct Timeline {
    /// The last that has ended.
    epoch: u64,
    /// The last reading of the clock, which never falls.
    micros: i128,
    subscribers: Vec<Weak<Queue>>,
}

/// The right to commit. What it commits is seen all at once, when it is dropped.
pub struct Committer<'a> {
    views: &'a Views,
    timeline: MutexGuard<'a, Timeline>,
    /// The inputs that have changes in the next epoch.
    changed: Vec<u64>,
    /// The new batches of the arrangements that have subscribers.
    fresh: HashMap<u64, Vec<Batch>>,
}

impl Views {
    /// Waits for the right to commit.
    pub fn committer(&self, interrupt: &AtomicBool) -> Result<Committer<'_>> {
        loop {
            if let Some(timeline) = self.timeline.try_lock_for(TICK) {
                return Ok(Committer { views: self, timeline, changed: vec![], fresh: HashMap::new() });
            }
            if interrupt.load(Relaxed) {
                return Err(Error::interrupted());
            }
        }
    }
}

impl Committer<'_> {
    pub(crate) fn next_epoch(&self) -> u64 {
        self.timeline.epoch + 1
    }

    /// The arrangements as of its last commit.
    fn world(&self) -> Arc<World> {
        self.views.worlds.lock()[0].clone()
    }

    /// Adds changes to the next commit. A table's rows start with so many columns of its key.
    pub fn change(&mut self, input: u64, changes: Changes, keys: Option<usize>) {
        if !changes.is_empty() {
            self.views.change(input, self.next_epoch(), changes, keys);
            self.changed.push(input);
        }
    }

    /// Has the next commit read the clock.
    pub fn tick(&mut self) {
        self.changed.push(CLOCK);
    }

    /// From now on, reading what comes from a feed is an error.
    pub fn fail(&mut self, feed: u64, error: &Error) {
        Arc::make_mut(&mut self.views.worlds.lock()[0]).fail(feed, error);
    }

    /// Commits the changes so far, if there are any.
    pub fn commit(&mut self) -> Result<()> {
        match std::mem::take(&mut self.changed) {
            changed if changed.is_empty() => Ok(()),
            changed => self.finish(changed),
        }
    }

    /// What makes the rows that a reader `had` those of a live arrangement now, and then their changes.
    pub fn subscribe(&mut self, arrangement: &Arc<Arrangement>, had: Changes) -> Result<Subscription> {
        self.publish();
        let subscription = Subscription::new(arrangement, self.world().snapshot(arrangement.id)?, had);
        self.timeline.subscribers.push(Arc::downgrade(&subscription.queue));
        Ok(subscription)
    }

    /// The rows that a subscription, which is between commits, has given in all.
    pub fn given(&mut self, subscription: &Subscription) -> Result<Changes> {
        self.publish();
        let mut rows = self.world().snapshot(subscription.arrangement.id)?.changes();
        rows.extend(subscription.queue.changes()?.into_iter().map(|(row, diff)| (row, -diff)));
        crate::consolidate(&mut rows);
        Ok(rows)
    }

    pub(crate) fn finish(&mut self, inputs: Vec<u64>) -> Result<()> {
        self.finish_with(inputs, &[])
    }

    /// Ends an epoch for `inputs` and all that are tied to them. It also waits for the arrangements `awaited`.
    pub(crate) fn finish_with(&mut self, inputs: Vec<u64>, awaited: &[u64]) -> Result<()> {
        let (mut inputs, mut awaited) = (BTreeSet::from_iter(inputs), BTreeSet::from_iter(awaited.iter().copied()));
        let registry = self.views.registry.lock();
        let mut apart: Vec<_> = registry.running.iter().collect();
        loop {
            let tied: Vec<_> =
                apart.extract_if(.., |(_, own)| own.inputs.iter().any(|input| inputs.contains(input))).collect();
            if tied.is_empty() {
                break;
            }
            inputs.extend(tied.iter().flat_map(|(_, own)| own.inputs.iter()));
            awaited.extend(tied.iter().filter(|(_, own)| own.is_live).map(|(id, _)| **id));
        }
        inputs.retain(|input| !registry.loading.contains(input));
        drop(registry);
        if inputs.contains(&CLOCK) {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as i128);
            self.timeline.micros = now.max(self.timeline.micros);
            self.views.change(CLOCK, self.next_epoch(), vec![(Row::integer(self.timeline.micros), 1)], None);
        }
        self.timeline.epoch += 1;
        let reports =
            self.views.finish(self.timeline.epoch, Vec::from_iter(inputs), Vec::from_iter(awaited), true, None)?;

        let watched: Vec<u64> =
            self.timeline.subscribers.iter().filter_map(|queue| Some(queue.upgrade()?.id)).collect();
        let mut by_id: HashMap<u64, Vec<_>> = HashMap::new();
        reports.into_iter().flatten().for_each(|report| by_id.entry(report.id).or_default().push(report));
        // While these are held, none of them is being taken out of the world.
        let mut reported: Vec<_> =
            by_id.into_iter().filter_map(|(id, reports)| Some((self.views.arrangement(id)?, reports))).collect();
        for (arrangement, reports) in &mut reported {
            self.world().copy(arrangement, reports);
            if watched.contains(&arrangement.id) {
                self.fresh
                    .entry(arrangement.id)
                    .or_default()
                    .extend(reports.iter_mut().flat_map(|own| own.fresh.drain(..)));
            }
        }
        let mut worlds = self.views.worlds.lock();
        for (arrangement, reports) in &reported {
            Arc::make_mut(&mut worlds[0]).update(arrangement, reports);
            arrangement.measure(worlds[0].held_bytes(arrangement.id));
        }
        drop(worlds);
        Ok(())
    }

    fn publish(&mut self) {
        let mut worlds = self.views.worlds.lock();
        let world = worlds[0].clone();
        let earlier = std::mem::replace(&mut worlds[1], world.clone());
        drop((worlds, earlier));
        let fresh = std::mem::take(&mut self.fresh);
        self.timeline.subscribers.retain(|queue| {
            let give = |queue: Arc<Queue>| {
                queue.push(world.check(queue.id).map(|()| fresh.get(&queue.id).cloned().unwrap_or_default()))
            };
            queue.upgrade().is_some_and(give)
        });
    }
}

impl Drop for Committer<'_> {
    fn drop(&mut self) {
        self.publish();
    }
}
