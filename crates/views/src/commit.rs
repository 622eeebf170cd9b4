//! Commits. One runs at a time, and it ends when every live arrangement has processed it.
//!
//! Only the inputs that are connected to a change, through arrangements that read both, advance to its epoch. So a view
//! costs nothing to writes that cannot affect it.

use std::collections::{BTreeSet, HashMap};

use std::sync::{Arc, Weak};
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::{Mutex, MutexGuard};
use tailrace_common::{Error, Result};
use tailrace_plan::view::CLOCK;

use crate::Changes;
use crate::arrangement::Arrangement;
use crate::protocol::CommandSender;
use crate::registry::Registry;
use crate::row::Row;
use crate::snapshot::Snapshot;
use crate::subscription::{Queue, Subscription};
use crate::trace::Batch;

#[derive(Default)]
pub(crate) struct Timeline {
    /// The last epoch that has ended.
    epoch: u64,
    /// The last reading of the clock, which never decreases.
    micros: i128,
    subscribers: Vec<Weak<Queue>>,
}

/// The exclusive right to commit. Everything that it commits becomes visible at once, when it is dropped.
pub struct Committer<'a> {
    hosts: &'a CommandSender,
    registry: &'a Mutex<Registry>,
    /// The snapshot as of the last commit, and the last one that readers may see.
    snapshots: &'a Mutex<[Arc<Snapshot>; 2]>,
    timeline: MutexGuard<'a, Timeline>,
    /// The inputs that have changes in the next epoch.
    changed: Vec<u64>,
    /// The new batches of the arrangements that have subscribers.
    fresh: HashMap<u64, Vec<Batch>>,
}

impl<'a> Committer<'a> {
    pub(crate) fn new(
        timeline: MutexGuard<'a, Timeline>,
        hosts: &'a CommandSender,
        registry: &'a Mutex<Registry>,
        snapshots: &'a Mutex<[Arc<Snapshot>; 2]>,
    ) -> Self {
        Committer { hosts, registry, snapshots, timeline, changed: vec![], fresh: HashMap::new() }
    }

    pub(crate) fn next_epoch(&self) -> u64 {
        self.timeline.epoch + 1
    }

    /// Returns the arrangements as of the last commit, which readers may not see yet.
    fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshots.lock()[0].clone()
    }

    /// Adds changes to the next commit. For a table, `keys` is the number of leading columns that form its key.
    pub fn change(&mut self, input: u64, changes: Changes, keys: Option<usize>) {
        if !changes.is_empty() {
            self.hosts.change(input, self.next_epoch(), changes, keys);
            self.changed.push(input);
        }
    }

    /// Makes the next commit advance the clock.
    pub fn tick(&mut self) {
        self.changed.push(CLOCK);
    }

    /// Records that a feed has failed. From now on, reading anything that depends on it returns `error`.
    pub fn fail(&mut self, feed: u64, error: &Error) {
        Arc::make_mut(&mut self.snapshots.lock()[0]).fail(feed, error);
    }

    /// Commits the changes so far, if there are any.
    pub fn commit(&mut self) -> Result<()> {
        match std::mem::take(&mut self.changed) {
            changed if changed.is_empty() => Ok(()),
            changed => self.finish(changed),
        }
    }

    /// Subscribes to a live arrangement. The subscription starts with the changes that turn the rows that the reader
    /// `had` into the current ones.
    pub fn subscribe(&mut self, arrangement: &Arc<Arrangement>, had: Changes) -> Result<Subscription> {
        self.publish();
        let subscription = Subscription::new(arrangement, self.snapshot().arrangement(arrangement.id)?, had);
        self.timeline.subscribers.push(Arc::downgrade(&subscription.queue));
        Ok(subscription)
    }

    /// Returns the net rows that a subscription has delivered so far. It must not be in the middle of a commit.
    pub fn delivered(&mut self, subscription: &Subscription) -> Result<Changes> {
        self.publish();
        let mut rows = self.snapshot().arrangement(subscription.arrangement.id)?.changes();
        rows.extend(subscription.queue.changes()?.into_iter().map(|(row, diff)| (row, -diff)));
        crate::consolidate(&mut rows);
        Ok(rows)
    }

    pub(crate) fn finish(&mut self, inputs: Vec<u64>) -> Result<()> {
        self.finish_with(inputs, &[])
    }

    /// Ends an epoch for `inputs` and all the inputs connected to them. It also waits for the arrangements in
    /// `awaited`.
    pub(crate) fn finish_with(&mut self, inputs: Vec<u64>, awaited: &[u64]) -> Result<()> {
        let (mut inputs, mut awaited) = (BTreeSet::from_iter(inputs), BTreeSet::from_iter(awaited.iter().copied()));
        self.registry.lock().close_over(&mut inputs, &mut awaited);
        if inputs.contains(&CLOCK) {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as i128);
            self.timeline.micros = now.max(self.timeline.micros);
            self.hosts.change(CLOCK, self.next_epoch(), vec![(Row::integer(self.timeline.micros), 1)], None);
        }
        self.timeline.epoch += 1;
        let reports =
            self.hosts.finish(self.timeline.epoch, Vec::from_iter(inputs), Vec::from_iter(awaited), true, None)?;

        let watched: Vec<u64> =
            self.timeline.subscribers.iter().filter_map(|queue| Some(queue.upgrade()?.id)).collect();
        let mut by_id: HashMap<u64, Vec<_>> = HashMap::new();
        reports.into_iter().flatten().for_each(|report| by_id.entry(report.id).or_default().push(report));
        // Holding these handles keeps the arrangements from being removed from the snapshot meanwhile.
        let mut reported: Vec<_> =
            by_id.into_iter().filter_map(|(id, reports)| Some((self.registry.lock().get(id)?, reports))).collect();
        for (arrangement, reports) in &mut reported {
            self.snapshot().copy(arrangement, reports);
            if watched.contains(&arrangement.id) {
                self.fresh
                    .entry(arrangement.id)
                    .or_default()
                    .extend(reports.iter_mut().flat_map(|report| report.fresh.drain(..)));
            }
        }
        let mut snapshots = self.snapshots.lock();
        for (arrangement, reports) in &reported {
            Arc::make_mut(&mut snapshots[0]).update(arrangement, reports);
            arrangement.measure(snapshots[0].held_bytes(arrangement.id));
        }
        drop(snapshots);
        Ok(())
    }

    fn publish(&mut self) {
        let mut snapshots = self.snapshots.lock();
        let snapshot = snapshots[0].clone();
        let earlier = std::mem::replace(&mut snapshots[1], snapshot.clone());
        drop((snapshots, earlier));
        let fresh = std::mem::take(&mut self.fresh);
        self.timeline.subscribers.retain(|queue| {
            let give = |queue: Arc<Queue>| {
                queue.push(snapshot.check(queue.id).map(|()| fresh.get(&queue.id).cloned().unwrap_or_default()))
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
