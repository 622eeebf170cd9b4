//! Merges panes into windows, for the keys that one worker owns.
//!
//! This is the two-stacks algorithm, for all keys at once. Newer panes are merged into `BACK` as
//! they enter. When the oldest of them must leave, all of them are flipped, newest first, into
//! `FRONT`, and each keeps what `FRONT` held without it, so that it can leave by putting that back.
//! A window is `FRONT` merged with `BACK`. A pane's group is thus touched three times, however long
//! the window is, and nothing is ever subtracted, so a float that has left leaves no trace.
//!
//! The stacks need panes to leave in the order that they entered. A pane of rows that missed their
//! first windows may break that order; it then waits aside, and is merged into each window. So do
//! all panes whose accumulators keep their values, of which the stacks would hold many copies.
//!
//! A pane in a stack is cold between those three touches, and may wait for the next on disk.

mod spill;

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use arrow::array::ArrayRef;
use arrow::compute::concat;
use tailrace_common::Result;
use tailrace_exec::accumulators::stacks::{self, BACK, FIXED_VECTORS, FRONT, ONCE, Stacks, VectorId};
use tailrace_jit::{KeyCode, KeyTable};
use tailrace_kernels::Simd;
use tailrace_plan::job::Aggregation;
use tailrace_plan::window::Pane;

use crate::operators::Station;
use crate::state::disk::Disk;
use crate::state::portable::Partials;

/// The most rows in a batch of results.
const BATCH_ROWS: usize = 8192;
/// So many keys are never worth forgetting.
const ALWAYS_KEPT: usize = 4096;
/// The `until` of a key that is in no window.
const NEVER: i64 = i64::MIN;

pub struct Slide {
    code: KeyCode,
    disk: Disk,
    has_spilled: bool,
    keys: KeyTable,
    key_count: usize,
    accumulators: Vec<Box<dyn Stacks>>,
    is_holistic: bool,
    /// How many empty windows a key is in after its last rows.
    fill: i64,
    /// Groups whose first window has not come yet.
    waiting: BTreeMap<Pane, Vec<Run>>,
    /// The panes in `FRONT`, newest first, in `BACK`, and aside.
    front: Vec<Held>,
    back: Vec<Held>,
    aside: Vec<Held>,
    free_places: Vec<VectorId>,
    /// The least `last` in `back`.
    back_expires: i64,
    /// The current window, and the last that some pane which has entered counts in.
    window: i64,
    last_window: i64,
    /// For each key, the last window that it is in so far, or with no windows the last time that it is kept.
    until: Vec<i64>,
    /// For each key, its position in the pane that is entering, if it is there.
    positions: Vec<u32>,
    /// The keys of the current window, and how many of them have been given out.
    live: Vec<u32>,
    emitted: usize,
    /// Whether the current window has anything in `ONCE`.
    has_once: bool,
    /// The most keys in a window since the table was last looked at.
    most_live: usize,
}

struct Run {
    columns: Rc<[ArrayRef]>,
    rows: Range<usize>,
}

/// A pane that has entered.
struct Held {
    last: i64,
    ids: Vec<u32>,
    place: VectorId,
    /// If it has spilled, its accumulators and then its ids.
    cold: Option<crate::state::disk::Run>,
}

/// Rows of results: the keys, then the accumulators.
pub struct Groups {
    pub columns: Vec<ArrayRef>,
    /// Each window, and how many of the rows in turn are its own.
    pub windows: Vec<(i64, usize)>,
}

impl Slide {
    pub fn new(station: &Station, aggregation: &Aggregation, fill: i64, simd: Simd) -> Slide {
        let (code, key_count, accumulators) = (&station.code, aggregation.keys, &aggregation.accumulators);
        Slide {
            code: code.clone(),
            disk: Disk::new(&station.consumer),
            keys: KeyTable::new(code),
            key_count,
            accumulators: accumulators.iter().map(|accumulator| stacks::of(accumulator, simd)).collect(),
            has_spilled: false,
            is_holistic: accumulators.iter().any(|accumulator| accumulator.fold.is_holistic()),
            fill,
            waiting: BTreeMap::new(),
            front: vec![],
            back: vec![],
            aside: vec![],
            free_places: vec![],
            back_expires: i64::MAX,
            window: NEVER,
            last_window: NEVER,
            until: vec![],
            positions: vec![],
            live: vec![],
            emitted: 0,
            has_once: false,
            most_live: 0,
        }
    }

    /// Takes groups for windows that have not been given out.
    pub fn accept(&mut self, partials: Partials) {
        let (columns, mut start): (Rc<[ArrayRef]>, _) = (partials.columns.into(), 0);
        for (pane, rows) in partials.panes {
            if pane != Pane::NONE {
                self.waiting.entry(pane).or_default().push(Run { columns: columns.clone(), rows: start..start + rows });
            }
            start += rows;
        }
    }

    /// Takes a group with no key and no rows: an aggregate with no `GROUP BY` always gives a row.
    pub fn accept_empty_group(&mut self) -> Result<()> {
        self.each_accumulator(|accumulator| accumulator.resize(stacks::OUT, 1));
        let columns = self.take_out(&[], true)?;
        self.accept(Partials { columns, panes: vec![(Pane::default(), 1)] });
        Ok(())
    }

    /// The next results, in order, of the windows before `open`.
    pub fn next(&mut self, open: i64) -> Result<Option<Groups>> {
        let (mut ids, mut windows) = (vec![], vec![]);
        while ids.len() < BATCH_ROWS && (self.emitted < self.live.len() || self.advance(open)?) {
            let part = &self.live[self.emitted..self.live.len().min(self.emitted + BATCH_ROWS - ids.len())];
            let used = [(FRONT, !self.front.is_empty()), (BACK, !self.back.is_empty()), (ONCE, self.has_once)];
            let places: Vec<VectorId> = used.into_iter().filter(|(_, used)| *used).map(|(place, _)| place).collect();
            for accumulator in &mut self.accumulators {
                if matches!(places[..], [] | [ONCE]) {
                    accumulator.move_out(ONCE, part);
                } else {
                    accumulator.emit(&places, part);
                    accumulator.clear(ONCE, if self.has_once { part } else { &[] });
                }
            }
            ids.extend(part);
            windows.push((self.window, part.len()));
            self.emitted += part.len();
            // Overlapping windows would each hold a copy of their values. A pane goes back to disk through the results' place.
            if ((self.is_holistic && !self.aside.is_empty()) || self.has_spilled) && !ids.is_empty() {
                break;
            }
        }
        if ids.is_empty() {
            return self.forget_dead_keys().map(|()| None);
        }
        Ok(Some(Groups { columns: self.take_out(&ids, false)?, windows }))
    }

    /// For groups that never close: merges in what is waiting, whose keys are then kept `until` a
    /// time. Gives the changed groups as they were, under "window" -1, and as they are, under 1.
    pub fn update(&mut self, now: i64, expires: bool, until: i64) -> Result<Option<Groups>> {
        let mut changed = vec![];
        let runs: Vec<Run> = std::mem::take(&mut self.waiting).into_values().flatten().collect();
        if runs.is_empty() {
            if until < i64::MAX && self.keys.bound() > 3 * self.live.len() + ALWAYS_KEPT {
                self.live = (0..).zip(&self.until).filter(|(_, until)| **until >= now).map(|(id, _)| id).collect();
                self.most_live = self.live.len().max(1);
                self.forget_dead_keys()?;
            }
            return Ok(None);
        }
        let ids = runs.iter().map(|run| self.identify(run)).collect::<Result<Vec<_>>>()?;
        ids.iter().for_each(|ids| _ = self.distinct(ids, &mut changed));
        let is_kept = |id: &u32| {
            Some(self.until[*id as usize])
                .is_some_and(|until| until != NEVER && (until >= now || !expires || self.key_count == 0))
        };
        let (mut rows, fresh): (Vec<u32>, Vec<u32>) = changed.iter().copied().partition(is_kept);
        self.each_accumulator(|accumulator| accumulator.clear(BACK, &fresh));
        let before = self
            .accumulators
            .iter_mut()
            .map(|accumulator| accumulator.peek(BACK, &rows))
            .collect::<Result<Vec<_>>>()?;
        runs.iter().zip(&ids).for_each(|(run, ids)| self.take_in(BACK, run, ids));
        self.each_accumulator(|accumulator| accumulator.tidy(BACK, &changed));
        changed.iter().for_each(|id| self.until[*id as usize] = until.max(NEVER + 1));
        let windows = vec![(-1, rows.len()), (1, changed.len())];
        rows.extend(&changed);
        let mut columns = self.keys.keys(&rows)?;
        for (accumulator, before) in self.accumulators.iter_mut().zip(before) {
            columns.push(concat(&[&before, &accumulator.peek(BACK, &changed)?])?);
        }
        Ok(Some(Groups { columns, windows }))
    }

    /// The next window that has rows.
    pub fn upcoming(&self) -> Option<i64> {
        if self.holds(self.window + 1) {
            Some(self.window + 1)
        } else {
            self.waiting.keys().next().map(|pane| pane.first)
        }
    }

    /// Whether a pane that has entered counts in a later window.
    pub fn holds(&self, window: i64) -> bool {
        self.last_window >= window
    }

    /// Whether it has given only a part of a window.
    pub fn is_giving(&self) -> bool {
        self.emitted < self.live.len()
    }

    /// Moves to the next window that has rows, if it is before `open`.
    fn advance(&mut self, open: i64) -> Result<bool> {
        let Some(window) = self.upcoming().filter(|window| *window < open) else { return Ok(false) };
        (self.window, self.emitted, self.has_once) = (window, 0, false);
        self.evict(window)?;
        self.live.retain(|id| self.until[*id as usize] >= window);
        while let Some(pane) = self.waiting.first_entry().filter(|pane| pane.key().first <= window) {
            let (pane, runs) = pane.remove_entry();
            self.enter(pane.last, &runs)?;
        }
        for pane in &self.aside {
            self.accumulators.iter_mut().for_each(|accumulator| accumulator.fold(ONCE, pane.place, &pane.ids));
            self.has_once = true;
        }
        self.most_live = self.most_live.max(self.live.len());
        Ok(true)
    }

    /// Lets go of the panes that do not count in `window`.
    fn evict(&mut self, window: i64) -> Result<()> {
        while let Some(mut pane) = self.front.pop_if(|pane| pane.last < window) {
            self.thaw(&mut pane)?;
            self.each_accumulator(|accumulator| accumulator.pop_front(pane.place, &pane.ids));
            self.release(pane);
        }
        let mut expired: Vec<Held> = self.aside.extract_if(.., |pane| pane.last < window).collect();
        if self.back_expires < window {
            // No pane of the front outlasts one of the back, so the front is empty.
            self.accumulators.iter_mut().for_each(|accumulator| accumulator.clear(BACK, &self.live));
            expired.extend(self.back.extract_if(.., |pane| pane.last < window));
            let mut flipped = std::mem::take(&mut self.back);
            flipped.sort_by_key(|pane| -pane.last);
            for pane in &mut flipped {
                self.with_hot(pane, |slide, pane| {
                    slide.each_accumulator(|accumulator| accumulator.push_front(pane.place, &pane.ids))
                })?;
            }
            (self.front, self.back_expires) = (flipped, i64::MAX);
        }
        expired.into_iter().for_each(|pane| self.release(pane));
        Ok(())
    }

    /// Takes in the workers' parts of a pane whose first window is the current one.
    fn enter(&mut self, last: i64, runs: &[Run]) -> Result<()> {
        self.last_window = self.last_window.max(last + self.fill);
        let held_count = self.front.len() + self.back.len() + self.aside.len();
        let fresh = Held {
            last,
            ids: vec![],
            cold: None,
            place: self.free_places.last().copied().unwrap_or(VectorId(FIXED_VECTORS + held_count)),
        };
        // Panes that leave together, as those of CUMULATE do, are kept as one.
        let joined = self.back.pop_if(|newest| newest.last == last && last > self.window);
        let (is_joined, mut pane) = (joined.is_some(), joined.unwrap_or(fresh));
        self.thaw(&mut pane)?;
        (0..).zip(&pane.ids).for_each(|(position, id)| self.positions[*id as usize] = position);
        self.keys.expect(runs.iter().map(|run| run.rows.len()).sum());
        for run in runs {
            let ids = self.identify(run)?;
            for id in &ids {
                let until = &mut self.until[*id as usize];
                if *until < self.window {
                    self.live.push(*id);
                }
                *until = (last + self.fill).max(*until);
            }
            if last == self.window {
                self.take_in(ONCE, run, &ids);
                self.has_once = true;
            } else if last > self.window {
                let targets = self.distinct(&ids, &mut pane.ids);
                self.each_accumulator(|accumulator| accumulator.resize(pane.place, pane.ids.len()));
                self.take_in(pane.place, run, &targets);
                self.take_in(BACK, run, if is_joined { &ids } else { &[] });
            }
        }
        if is_joined {
            self.back.push(pane);
        } else if last > self.window {
            self.free_places.pop();
            if self.is_holistic || self.front.first().is_some_and(|newest| newest.last > last) {
                self.aside.push(pane);
            } else {
                self.each_accumulator(|accumulator| accumulator.fold(BACK, pane.place, &pane.ids));
                self.back_expires = self.back_expires.min(last);
                self.back.push(pane);
            }
        }
        Ok(())
    }

    fn identify(&mut self, run: &Run) -> Result<Vec<u32>> {
        let keys: Vec<ArrayRef> =
            run.columns[..self.key_count].iter().map(|key| key.slice(run.rows.start, run.rows.len())).collect();
        let (ids, bound) = (self.keys.identify(&keys, run.rows.len())?, self.keys.bound());
        if bound > self.until.len() {
            self.until.resize(bound, NEVER);
            self.positions.resize(bound, 0);
            self.each_accumulator(|accumulator| {
                [FRONT, BACK, ONCE].into_iter().for_each(|place| accumulator.resize(place, bound))
            });
        }
        Ok(ids)
    }

    /// Adds to `known` the ids that it lacks, and gives each id's position there.
    fn distinct(&mut self, ids: &[u32], known: &mut Vec<u32>) -> Vec<u32> {
        let position = |id: &u32| {
            let position = &mut self.positions[*id as usize];
            if known.get(*position as usize) != Some(id) {
                *position = known.len() as u32;
                known.push(*id);
            }
            *position
        };
        ids.iter().map(position).collect()
    }

    fn take_in(&mut self, into: VectorId, run: &Run, targets: &[u32]) {
        for (accumulator, array) in self.accumulators.iter_mut().zip(&run.columns[self.key_count..]) {
            accumulator.take_in(into, array, run.rows.start, targets);
        }
    }

    fn take_out(&mut self, ids: &[u32], portable: bool) -> Result<Vec<ArrayRef>> {
        let keys = self.keys.keys(ids)?.into_iter().map(Ok);
        keys.chain(self.accumulators.iter_mut().map(|accumulator| accumulator.take_out(portable))).collect()
    }

    fn release(&mut self, pane: Held) {
        self.each_accumulator(|accumulator| accumulator.resize(pane.place, 0));
        self.free_places.push(pane.place);
    }

    fn each_accumulator(&mut self, visit: impl Fn(&mut dyn Stacks)) {
        self.accumulators.iter_mut().for_each(|accumulator| visit(accumulator.as_mut()));
    }

    /// Renumbers the keys of the current window from zero, once most of the table is other keys.
    fn forget_dead_keys(&mut self) -> Result<()> {
        let most_live = std::mem::take(&mut self.most_live);
        if most_live == 0 || self.keys.bound() <= 3 * most_live + ALWAYS_KEPT {
            return Ok(());
        }
        let (old, keys) = (self.live.clone(), self.keys.keys(&self.live)?);
        self.keys = KeyTable::new(&self.code);
        self.live = self.keys.identify(&keys, old.len())?;
        old.iter().zip(&self.live).for_each(|(old, new)| self.positions[*old as usize] = *new);
        let mut held = [&mut self.front, &mut self.back, &mut self.aside].map(std::mem::take);
        for pane in held.iter_mut().flatten() {
            self.with_hot(pane, |slide, pane| pane.ids.iter_mut().for_each(|id| *id = slide.positions[*id as usize]))?;
        }
        [self.front, self.back, self.aside] = held;
        self.until = old.iter().map(|id| self.until[*id as usize]).collect();
        self.positions = vec![0; old.len()];
        self.each_accumulator(|accumulator| {
            [FRONT, BACK, ONCE].into_iter().for_each(|place| accumulator.gather(place, &old))
        });
        Ok(())
    }
}
