//! The order of commits, the epochs that carry them to the workers, and how far each arrangement has got.
//!
//! A commit only adds its changes to its inputs, so it costs the same however many views there are. A table is read as
//! the workers last reported it, with its later commits on top. An *epoch* takes all commits so far to the workers. It
//! begins when a reader needs a view that they change, when something watches such a view, or when they are many.
//!
//! Each arrangement that depends on an epoch's changes reports that epoch, in its own time. The others do nothing.

mod input;
mod progress;
pub mod subscription;
pub mod version;
pub mod watch;

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::{SystemTime, UNIX_EPOCH};

use foldhash::HashMap;
use tailrace_common::Error;
use tailrace_plan::view::CLOCK;

use self::input::Input;
pub(crate) use self::progress::Progress;
use crate::Changes;
use crate::arrangement::Arrangement;
use crate::protocol::{Action, Epoch, Report};
use crate::row::Row;
use crate::timeline::subscription::Queue;
use crate::timeline::version::{Contents, Recent, Version};
use crate::timeline::watch::Watch;
use crate::trace::ChangeSet;

/// Changes that become visible together.
#[derive(Default)]
pub struct Commit {
    tables: Vec<(u64, ChangeSet)>,
    feeds: Vec<(u64, Changes)>,
    failures: Vec<(u64, Error)>,
    ticks: bool,
}

impl Commit {
    /// Adds changes to a table, whose columns are in the order of its layout.
    pub fn change_table(&mut self, table: u64, changes: ChangeSet) {
        self.tables.extend((!changes.is_empty()).then_some((table, changes)));
    }

    /// Adds changes to a feed.
    pub fn change_feed(&mut self, feed: u64, changes: Changes) {
        self.feeds.extend((!changes.is_empty()).then_some((feed, changes)));
    }

    /// Records that a feed has failed. From this commit on, reading anything that depends on it returns `error`.
    pub fn fail(&mut self, feed: u64, error: &Error) {
        self.failures.push((feed, error.clone()));
    }

    /// Makes the commit advance the clock.
    pub fn tick(&mut self) {
        self.ticks = true;
    }
}

#[derive(Default)]
pub(crate) struct Timeline {
    workers: usize,
    /// The last epoch that has begun.
    pub epoch: u64,
    /// The last reading of the clock, which never decreases.
    micros: i128,
    inputs: HashMap<u64, Input>,
    /// The inputs that have changed since the last epoch.
    changed: Vec<u64>,
    arrangements: HashMap<u64, Progress>,
    /// The commands that have not been sent to the hosts, in order.
    pub outbox: Vec<Action>,
}

impl Timeline {
    pub fn new(workers: usize) -> Timeline {
        Timeline { workers, ..Timeline::default() }
    }

    /// Adds an arrangement, which begins in the next epoch. `loading` are the feeds that have first rows to come.
    pub fn insert(&mut self, arrangement: &Arrangement, loading: &[u64]) {
        for id in arrangement.inputs.iter() {
            let input = self.inputs.entry(*id).or_default();
            input.readers.insert(arrangement.id);
            input.is_loading |= loading.contains(id);
        }
        self.arrangements.insert(arrangement.id, Progress::new(arrangement));
    }

    /// Removes an arrangement. Returns what the timeline held of it, so that the caller can free that.
    pub fn remove(&mut self, id: u64) -> Option<impl Sized + use<>> {
        let progress = self.arrangements.remove(&id)?;
        let mut unread = vec![];
        for input_id in progress.inputs.iter() {
            if self.inputs.get_mut(input_id).is_some_and(|input| input.readers.remove(&id) && input.readers.is_empty())
            {
                unread.extend(self.inputs.remove(input_id));
            }
        }
        self.outbox.push(Action::Drop(id));
        Some((progress, unread))
    }

    /// Has followers report an arrangement's rows from the next epoch on. Returns false if they already do.
    pub fn copy(&mut self, id: u64) -> bool {
        let is_new = self.arrangements.get_mut(&id).is_some_and(|known| !std::mem::replace(&mut known.is_copied, true));
        self.outbox.extend(is_new.then_some(Action::Copy(id)));
        is_new
    }

    /// Closes a feed whose first rows have all been sent.
    pub fn close(&mut self, feed: u64) {
        self.outbox.push(Action::Close(feed));
        if let Some(input) = self.inputs.get_mut(&feed) {
            input.is_loading = false;
        }
    }

    /// Makes a commit. Returns the arrangements that it changes and that jobs look rows up in.
    pub fn commit(&mut self, Commit { tables, feeds, failures, ticks }: Commit) -> Vec<u64> {
        let (mut is_due, mut looked_up) = (ticks, vec![]);
        let mut change = |timeline: &mut Timeline, id: u64, apply: &mut dyn FnMut(&mut Input)| {
            let Some(input) = timeline.inputs.get_mut(&id) else { return };
            apply(input);
            timeline.changed.extend((!std::mem::replace(&mut input.is_changed, true)).then_some(id));
            input.watches.retain(|watch| watch.strong_count() > 0);
            let lookups = input.watches.iter().filter_map(Weak::upgrade).filter(|watch| watch.is_lookup);
            looked_up.extend(lookups.map(|watch| watch.arrangement));
            is_due |= input.is_due() || !input.watches.is_empty();
            if let Some(table) = timeline.arrangements.get(&id) {
                table.record(input.recent_bytes());
            }
        };
        for (id, mut changes) in tables {
            change(self, id, &mut |input| input.change_table(std::mem::take(&mut changes)));
        }
        for (id, mut changes) in feeds {
            change(self, id, &mut |input| input.change_feed(std::mem::take(&mut changes)));
        }
        for (id, error) in failures {
            change(self, id, &mut |input| input.failure = Some(error.clone()));
        }
        if is_due {
            let clock = self.inputs.get(&CLOCK).filter(|_| ticks);
            self.begin_epoch(clock.map(|clock| clock.readers.clone()).unwrap_or_default());
        }
        looked_up
    }

    /// Begins an epoch with all commits so far, unless there are none and `affected` is empty. The arrangements in
    /// `affected` report it whether or not it changes them.
    pub fn begin_epoch(&mut self, mut affected: BTreeSet<u64>) {
        let mut changed = std::mem::take(&mut self.changed);
        affected.extend(changed.iter().filter_map(|id| self.inputs.get(id)).flat_map(|input| &input.readers));
        if affected.is_empty() {
            return;
        }
        self.epoch += 1;
        if let Some(clock) = self.inputs.get_mut(&CLOCK).filter(|clock| !clock.readers.is_disjoint(&affected)) {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as i128);
            self.micros = now.max(self.micros);
            clock.change_feed(vec![(Row::integer(self.micros), 1)]);
            affected.extend(&clock.readers);
            changed.push(CLOCK);
        }
        let (mut changes, mut backlogs) = (vec![], HashMap::default());
        for id in changed {
            if let Some((shares, backlog)) = self.inputs.get_mut(&id).map(|input| input.take(self.epoch, self.workers))
            {
                changes.push((id, shares));
                backlogs.insert(id, Arc::new(backlog));
            }
        }
        let mut advanced = BTreeSet::new();
        for id in &affected {
            let Some(progress) = self.arrangements.get_mut(id) else { continue };
            let inputs = || progress.inputs.iter().map(|id| (id, &self.inputs[id]));
            advanced.extend(inputs().filter(|(_, input)| !input.is_loading).map(|(id, _)| *id));
            let failure = inputs().find_map(|(_, input)| input.failure.clone());
            let backlogs = progress.inputs.iter().filter_map(|id| backlogs.get(id)).cloned().collect();
            progress.expect(self.epoch, self.workers, failure, backlogs);
        }
        let (advanced, reported) = (Vec::from_iter(advanced), Vec::from_iter(affected));
        self.outbox.push(Action::Epoch(Arc::new(Epoch { epoch: self.epoch, changes, advanced, reported })));
    }

    /// Takes a worker's reports. Returns the contents that they replace, so that the caller can free them.
    pub fn take_reports(&mut self, worker: usize, reports: Vec<Report>) -> Vec<Arc<Contents>> {
        let mut replaced = vec![];
        for report in reports {
            let (id, epoch) = (report.id, report.epoch);
            let Some(earlier) = self.arrangements.get_mut(&id).and_then(|known| known.take(worker, report)) else {
                continue;
            };
            replaced.extend(earlier);
            if let Some(table) = self.inputs.get_mut(&id) {
                table.forget_through(epoch);
            }
            self.measure(id);
        }
        replaced
    }

    /// Measures an arrangement's memory, and records it.
    pub fn measure(&mut self, id: u64) {
        if let Some(progress) = self.arrangements.get_mut(&id) {
            progress.measure();
            progress.record(self.inputs.get(&id).map_or(0, Input::recent_bytes));
        }
    }

    pub fn progress(&self, id: u64) -> Option<&Progress> {
        self.arrangements.get(&id)
    }

    pub fn ids(&self) -> Vec<u64> {
        self.arrangements.keys().copied().collect()
    }

    /// Returns true if an arrangement's inputs have commits that no epoch has taken.
    pub fn lacks_commits(&self, progress: &Progress) -> bool {
        progress.inputs.iter().any(|id| self.inputs[id].is_changed)
    }

    /// Returns true if an arrangement depends on a feed.
    pub fn is_fed(&self, progress: &Progress) -> bool {
        progress.inputs.iter().any(|id| *id != CLOCK && !self.arrangements.contains_key(id))
    }

    pub fn is_backlogged(&self, input: u64) -> bool {
        self.inputs.get(&input).is_some_and(Input::is_backlogged)
    }

    /// Returns an arrangement as it was last reported, and the later commits if it is a table.
    pub fn reported(&self, id: u64) -> Option<(&Arc<Contents>, Recent)> {
        let (_, contents) = self.arrangements.get(&id)?.reported.as_ref()?;
        Some((contents, self.inputs.get(&id).map(Input::recent).unwrap_or_default()))
    }

    /// Returns the versions of some arrangements that have all commits so far, and no later one.
    pub fn versions(&mut self, ids: &[u64]) -> Vec<(u64, Arc<Version>, Recent)> {
        let mut named = ids.iter().filter_map(|id| self.arrangements.get(id));
        if named.any(|progress| !progress.is_table && self.lacks_commits(progress)) {
            self.begin_epoch(BTreeSet::new());
        }
        let version = |id: &u64| match self.arrangements.get(id)? {
            Progress { is_table: true, reported: Some((version, _)), .. } => {
                Some((*id, version.clone(), self.inputs[id].recent()))
            }
            progress => Some((*id, progress.latest()?, Recent::default())),
        };
        ids.iter().filter_map(version).collect()
    }

    /// Sends each later commit that changes an arrangement to the workers at once, for as long as the result is held.
    pub fn watch(&mut self, id: u64, is_lookup: bool) -> Arc<Watch> {
        let watch = Arc::new(Watch { arrangement: id, is_lookup });
        for input in self.arrangements.get(&id).into_iter().flat_map(|progress| progress.inputs.iter()) {
            if let Some(input) = self.inputs.get_mut(input) {
                input.watches.retain(|watch| watch.strong_count() > 0);
                input.watches.push(Arc::downgrade(&watch));
            }
        }
        watch
    }

    /// Passes an arrangement's changes after all commits so far to a queue, and returns the version that has those.
    pub fn subscribe(&mut self, id: u64, queue: &Arc<Queue>) -> Option<Arc<Version>> {
        self.begin_epoch(BTreeSet::new());
        let progress = self.arrangements.get_mut(&id)?;
        progress.subscribe(queue, self.epoch);
        progress.latest()
    }
}
