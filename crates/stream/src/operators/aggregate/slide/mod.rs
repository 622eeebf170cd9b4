//! Merges panes into windows, for the keys that one worker owns.
//!
//! This is the two-stacks algorithm, for all keys at once. Newer panes are merged into `BACK` as they enter. When the
//! oldest of them must leave, all of them are flipped into `FRONT`, newest first. Each then stores what `FRONT` held
//! without it, so that it can leave by putting that back. A window is `FRONT` merged with `BACK`. A pane's group is
//! thus touched three times, however long the window is. Nothing is ever subtracted, so a float that has left leaves no
//! rounding error behind. A long window starts to flip early, so that no one result waits for it all: see [`flip`].
//!
//! The stacks need panes to leave in the order that they entered. A pane of rows that missed their first windows may
//! break that order. Such a pane is set *aside*, and merged into each window separately. So are all panes with bags,
//! whose values the stacks would copy many times. Distinct values are counted beside the stacks.
//!
//! A pane in a stack is not used between its three touches, and may spill meanwhile.

mod distinct;
mod flip;
mod spill;

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use arrow::array::ArrayRef;
use arrow::compute::concat;
use tailrace_common::Result;
use tailrace_exec::accumulators::stacks::{
    self, BACK, FIXED_VECTORS, FRONT, NEXT_BACK, NEXT_FRONT, ONCE, Stacks, VectorId,
};
use tailrace_expr::aggregate::{Accumulator, Fold};
use tailrace_jit::{KeyCode, KeyTable};
use tailrace_kernels::Simd;
use tailrace_plan::job::{Aggregation, EmitMode};
use tailrace_plan::window::Pane;

use self::distinct::SlidingDistinct;
use self::flip::Flip;
use crate::operators::context::OperatorContext;
use crate::state::disk::Disk;
use crate::state::portable::Partials;

/// The most rows in a batch of results.
const BATCH_ROWS: usize = 8192;
/// A table of at most this many keys is never worth compacting.
const ALWAYS_KEPT: usize = 4096;
/// Sorting a pane's values pays once they are in this many windows.
const MIN_SORTED_OVERLAP: usize = 4;
/// The `until` of a key that is in no window.
const NEVER: i64 = i64::MIN;

/// The two stacks of all of one worker's keys.
pub struct PaneSlider {
    code: KeyCode,
    disk: Disk,
    has_spilled: bool,
    keys: KeyTable,
    key_count: usize,
    accumulators: Vec<Box<dyn Stacks>>,
    /// The distinct counts, if windows overlap. Their places among the accumulators hold empty sets.
    distinct: Vec<SlidingDistinct>,
    /// Whether the accumulators keep values, and whether those are sorted once for all the windows of a pane.
    is_holistic: bool,
    sorts_panes: bool,
    /// How many empty windows a key appears in after its last rows.
    fill: i64,
    /// The groups whose first window has not come yet.
    waiting: BTreeMap<Pane, Vec<PaneRows>>,
    /// The panes in `FRONT` (newest first), those in `BACK`, and those set aside.
    front: Vec<EnteredPane>,
    back: Vec<EnteredPane>,
    aside: Vec<EnteredPane>,
    /// The panes that are on their way from the back to the front, if there are any.
    flip: Option<Flip>,
    /// The vectors that have a state for each key. Those of the stacks are among them once a pane has needed them.
    keyed_vectors: &'static [VectorId],
    free_vectors: Vec<VectorId>,
    /// The earliest last window of a pane in `back`.
    back_expires: i64,
    /// The current window, and the last window that any pane which has entered counts in.
    window: i64,
    last_window: i64,
    /// For each key, the last window that it is in so far or, with no windows, the time until which it is kept.
    until: Vec<i64>,
    /// For each key, its position in the pane that is entering. It is stale if the pane lacks the key.
    positions: Vec<u32>,
    /// The keys of the current window, and how many of them have been emitted.
    live: Vec<u32>,
    emitted: usize,
    /// Whether the current window has anything in `ONCE`.
    has_once: bool,
    /// The most keys that a window has had since the table was last considered for compaction.
    max_live: usize,
}

/// The groups of one pane, as a range of columns that several panes share.
struct PaneRows {
    columns: Rc<[ArrayRef]>,
    rows: Range<usize>,
}

/// A pane that has entered the slide.
struct EnteredPane {
    last: i64,
    ids: Vec<u32>,
    vector: VectorId,
    /// If the pane has spilled, its accumulators and then its ids.
    spilled: Option<crate::state::disk::Run>,
}

/// A batch of results: the keys, then the accumulators.
pub struct WindowResults {
    pub columns: Vec<ArrayRef>,
    /// Each window, and how many consecutive rows belong to it.
    pub windows: Vec<(i64, usize)>,
}

impl PaneSlider {
    pub fn new(context: &OperatorContext, aggregation: &Aggregation, fill: i64, simd: Simd) -> PaneSlider {
        let code = &context.code;
        let key_count = aggregation.keys;
        let accumulators = &aggregation.accumulators;
        let overlap =
            if let EmitMode::Windows(windows) = aggregation.emit_mode { windows.per_row() as usize } else { 1 };
        let sorts_panes = overlap >= MIN_SORTED_OVERLAP;
        let slides_apart = |accumulator: &Accumulator| accumulator.fold == Fold::Set && overlap > 1;
        let stacks_of = |accumulator: &Accumulator| match accumulator.fold {
            _ if slides_apart(accumulator) => stacks::of_empty_sets(accumulator),
            Fold::Bag if sorts_panes => stacks::of_shared_panes(accumulator, simd),
            _ => stacks::of(accumulator, simd),
        };
        let distinct = accumulators.iter().enumerate().filter(|(_, accumulator)| slides_apart(accumulator));
        PaneSlider {
            code: code.clone(),
            disk: Disk::new(&context.consumer),
            keys: KeyTable::new(code),
            key_count,
            accumulators: accumulators.iter().map(stacks_of).collect(),
            distinct: distinct.map(|(position, set)| SlidingDistinct::new(position, set.args[0].ty.clone())).collect(),
            sorts_panes,
            has_spilled: false,
            is_holistic: accumulators
                .iter()
                .any(|accumulator| accumulator.fold.is_holistic() && !slides_apart(accumulator)),
            fill,
            waiting: BTreeMap::new(),
            front: vec![],
            back: vec![],
            aside: vec![],
            flip: None,
            keyed_vectors: if let EmitMode::Updates(_) = aggregation.emit_mode { &[BACK] } else { &[ONCE] },
            free_vectors: vec![],
            back_expires: i64::MAX,
            window: NEVER,
            last_window: NEVER,
            until: vec![],
            positions: vec![],
            live: vec![],
            emitted: 0,
            has_once: false,
            max_live: 0,
        }
    }

    /// Adds groups for windows that have not been emitted.
    pub fn accept(&mut self, partials: Partials) {
        let (columns, mut start): (Rc<[ArrayRef]>, _) = (partials.columns.into(), 0);
        for (pane, rows) in partials.panes {
            if pane != Pane::NONE {
                self.waiting
                    .entry(pane)
                    .or_default()
                    .push(PaneRows { columns: columns.clone(), rows: start..start + rows });
            }
            start += rows;
        }
    }

    /// Adds a group with no key and no rows, since an aggregate with no `GROUP BY` always returns a row.
    pub fn accept_empty_group(&mut self) -> Result<()> {
        self.each_accumulator(|accumulator| accumulator.resize(stacks::OUT, 1));
        let columns = self.take_out(&[], true)?;
        self.accept(Partials { columns, panes: vec![(Pane::default(), 1)] });
        Ok(())
    }

    /// Returns the next results, in order, of the windows before `open`.
    pub fn next(&mut self, open: i64) -> Result<Option<WindowResults>> {
        let (mut ids, mut windows) = (vec![], vec![]);
        while ids.len() < BATCH_ROWS && (self.emitted < self.live.len() || self.advance(open)?) {
            let part = &self.live[self.emitted..self.live.len().min(self.emitted + BATCH_ROWS - ids.len())];
            let has_back = !self.back.is_empty() || self.flip.is_some();
            let used = [(FRONT, !self.front.is_empty()), (BACK, has_back), (ONCE, self.has_once)];
            let vectors: Vec<VectorId> = used.into_iter().filter(|(_, used)| *used).map(|(vector, _)| vector).collect();
            for accumulator in &mut self.accumulators {
                if matches!(vectors[..], [] | [ONCE]) {
                    accumulator.move_out(ONCE, part);
                } else {
                    accumulator.emit(&vectors, part);
                    accumulator.clear(ONCE, if self.has_once { part } else { &[] });
                }
            }
            self.distinct.iter_mut().for_each(|distinct| distinct.emit(part));
            ids.extend(part);
            windows.push((self.window, part.len()));
            self.emitted += part.len();
            // Overlapping holistic windows would each hold a copy of their values. And spilling a pane again goes
            // through `OUT`, which must be empty by then.
            if ((self.is_holistic && !self.aside.is_empty()) || self.has_spilled) && !ids.is_empty() {
                break;
            }
        }
        if ids.is_empty() {
            return self.forget_dead_keys().map(|()| None);
        }
        let mut columns = self.take_out(&ids, false)?;
        for distinct in &mut self.distinct {
            columns[self.key_count + distinct.position] = distinct.take_results();
        }
        Ok(Some(WindowResults { columns, windows }))
    }

    /// For groups that never close: merges in the waiting groups, and keeps their keys `until` a time. Returns the
    /// changed groups as they were, under "window" -1, and as they are now, under "window" 1.
    pub fn update(&mut self, now: i64, expires: bool, until: i64) -> Result<Option<WindowResults>> {
        let mut changed = vec![];
        let runs: Vec<PaneRows> = std::mem::take(&mut self.waiting).into_values().flatten().collect();
        if runs.is_empty() {
            if until < i64::MAX && self.keys.bound() > 3 * self.live.len() + ALWAYS_KEPT {
                self.live = (0..).zip(&self.until).filter(|(_, until)| **until >= now).map(|(id, _)| id).collect();
                self.max_live = self.live.len().max(1);
                self.forget_dead_keys()?;
            }
            return Ok(None);
        }
        let ids = runs.iter().map(|run| self.identify(run)).collect::<Result<Vec<_>>>()?;
        ids.iter().for_each(|ids| _ = self.distinct(ids, &mut changed));
        let is_kept = |id: &u32| {
            let until = self.until[*id as usize];
            until != NEVER && (until >= now || !expires || self.key_count == 0)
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
        Ok(Some(WindowResults { columns, windows }))
    }

    /// Returns the next window that has rows.
    pub fn upcoming(&self) -> Option<i64> {
        if self.holds(self.window + 1) {
            Some(self.window + 1)
        } else {
            self.waiting.keys().next().map(|pane| pane.first)
        }
    }

    /// Returns true if a pane that has entered counts in `window` or in a later one.
    pub fn holds(&self, window: i64) -> bool {
        self.last_window >= window
    }

    /// Returns true if only a part of the current window has been emitted.
    pub fn is_emitting(&self) -> bool {
        self.emitted < self.live.len()
    }

    /// Moves to the next window that has rows, and returns true, if that window is before `open`.
    fn advance(&mut self, open: i64) -> Result<bool> {
        let Some(window) = self.upcoming().filter(|window| *window < open) else { return Ok(false) };
        (self.window, self.emitted, self.has_once) = (window, 0, false);
        self.evict(window)?;
        self.distinct.iter_mut().try_for_each(|distinct| distinct.evict(window))?;
        self.live.retain(|id| self.until[*id as usize] >= window);
        while let Some(pane) = self.waiting.first_entry().filter(|pane| pane.key().first <= window) {
            let (pane, runs) = pane.remove_entry();
            self.enter(pane.last, &runs)?;
        }
        for pane in &self.aside {
            self.accumulators.iter_mut().for_each(|accumulator| accumulator.fold(ONCE, pane.vector, &pane.ids));
            self.has_once = true;
        }
        self.max_live = self.max_live.max(self.live.len());
        Ok(true)
    }

    /// Enters the workers' parts of a pane whose first window is the current one.
    fn enter(&mut self, last: i64, runs: &[PaneRows]) -> Result<()> {
        self.last_window = self.last_window.max(last + self.fill);
        if last > self.window {
            self.keyed_vectors = &[ONCE, FRONT, BACK, NEXT_FRONT, NEXT_BACK];
            self.resize_keyed(self.until.len());
        }
        let held_count =
            self.front.len() + self.back.len() + self.aside.len() + self.flip.as_ref().map_or(0, Flip::len);
        let fresh = EnteredPane {
            last,
            ids: vec![],
            spilled: None,
            vector: self.free_vectors.last().copied().unwrap_or(VectorId(FIXED_VECTORS + held_count)),
        };
        // Panes that leave together, as those of CUMULATE do, are kept as one.
        let joined = self.back.pop_if(|newest| newest.last == last && last > self.window);
        let is_joined = joined.is_some();
        let mut pane = joined.unwrap_or(fresh);
        self.load_pane(&mut pane)?;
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
            for distinct in self.distinct.iter_mut().filter(|_| last >= self.window) {
                distinct.enter(last, &run.columns[self.key_count + distinct.position], run.rows.start, &ids)?;
            }
            if last == self.window {
                self.take_in(ONCE, run, &ids);
                self.has_once = true;
            } else if last > self.window {
                let targets = self.distinct(&ids, &mut pane.ids);
                self.each_accumulator(|accumulator| accumulator.resize(pane.vector, pane.ids.len()));
                self.take_in(pane.vector, run, &targets);
                for back in self.backs().iter().filter(|_| is_joined) {
                    self.take_in(*back, run, &ids);
                }
            }
        }
        if is_joined {
            self.back.push(pane);
        } else if last > self.window {
            self.free_vectors.pop();
            if self.is_holistic || self.last_in_front() > last {
                let positions = Vec::from_iter((0..pane.ids.len() as u32).take_while(|_| self.sorts_panes));
                self.each_accumulator(|accumulator| accumulator.tidy(pane.vector, &positions));
                self.aside.push(pane);
            } else {
                for back in self.backs() {
                    self.each_accumulator(|accumulator| accumulator.fold(*back, pane.vector, &pane.ids));
                }
                self.back_expires = self.back_expires.min(last);
                self.back.push(pane);
            }
        }
        Ok(())
    }

    fn identify(&mut self, run: &PaneRows) -> Result<Vec<u32>> {
        let keys: Vec<ArrayRef> =
            run.columns[..self.key_count].iter().map(|key| key.slice(run.rows.start, run.rows.len())).collect();
        let ids = self.keys.identify(&keys, run.rows.len())?;
        let bound = self.keys.bound();
        if bound > self.until.len() {
            self.until.resize(bound, NEVER);
            self.positions.resize(bound, 0);
            self.resize_keyed(bound);
        }
        Ok(ids)
    }

    fn resize_keyed(&mut self, keys: usize) {
        for vector in self.keyed_vectors {
            self.each_accumulator(|accumulator| accumulator.resize(*vector, keys));
        }
    }

    /// Iterates over the panes in the stacks.
    fn stacked(&self) -> impl Iterator<Item = &EnteredPane> {
        let flipping = self.flip.iter().flat_map(|flip| flip.waiting.iter().chain(&flip.flipped));
        self.front.iter().chain(&self.back).chain(flipping)
    }

    /// Iterates over all panes that have entered.
    fn entered(&self) -> impl Iterator<Item = &EnteredPane> {
        self.stacked().chain(&self.aside)
    }

    /// Applies a change to each pane in the stacks.
    fn each_stacked(&mut self, change: impl Fn(&mut PaneSlider, &mut EnteredPane) -> Result<()>) -> Result<()> {
        let (mut front, mut back) = (std::mem::take(&mut self.front), std::mem::take(&mut self.back));
        let mut flip = self.flip.take();
        let flipping = flip.iter_mut().flat_map(|flip| flip.waiting.iter_mut().chain(&mut flip.flipped));
        front.iter_mut().chain(&mut back).chain(flipping).try_for_each(|pane| change(self, pane))?;
        (self.front, self.back, self.flip) = (front, back, flip);
        Ok(())
    }

    /// Appends to `known` the ids that it lacks, and returns the position of each id in it.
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

    fn take_in(&mut self, into: VectorId, run: &PaneRows, targets: &[u32]) {
        for (accumulator, array) in self.accumulators.iter_mut().zip(&run.columns[self.key_count..]) {
            accumulator.take_in(into, array, run.rows.start, targets);
        }
    }

    fn take_out(&mut self, ids: &[u32], portable: bool) -> Result<Vec<ArrayRef>> {
        let keys = self.keys.keys(ids)?.into_iter().map(Ok);
        keys.chain(self.accumulators.iter_mut().map(|accumulator| accumulator.take_out(portable))).collect()
    }

    fn release(&mut self, pane: EnteredPane) {
        self.each_accumulator(|accumulator| accumulator.resize(pane.vector, 0));
        self.free_vectors.push(pane.vector);
    }

    fn each_accumulator(&mut self, visit: impl Fn(&mut dyn Stacks)) {
        self.accumulators.iter_mut().for_each(|accumulator| visit(accumulator.as_mut()));
    }

    /// Renumbers the keys of the current window from zero and forgets the others, once those are most of the table.
    fn forget_dead_keys(&mut self) -> Result<()> {
        let max_live = std::mem::take(&mut self.max_live);
        if max_live == 0 || self.keys.bound() <= 3 * max_live + ALWAYS_KEPT {
            return Ok(());
        }
        // Between windows that do not overlap, no key need be kept.
        if self.window > NEVER && !self.holds(self.window + 1) && self.entered().next().is_none() {
            self.live.clear();
            self.emitted = 0;
            self.distinct.iter_mut().for_each(|distinct| _ = distinct.take());
        }
        let old = self.live.clone();
        let keys = self.keys.keys(&self.live)?;
        self.keys.clear(2 * max_live);
        self.live = self.keys.identify(&keys, old.len())?;
        old.iter().zip(&self.live).for_each(|(old, new)| self.positions[*old as usize] = *new);
        self.distinct.iter_mut().try_for_each(|distinct| distinct.rebuild(|old| self.positions[old as usize]))?;
        let renumber = |positions: &[u32], pane: &mut EnteredPane| {
            pane.ids.iter_mut().for_each(|id| *id = positions[*id as usize])
        };
        self.each_stacked(|slide, pane| slide.with_loaded(pane, |slide, pane| renumber(&slide.positions, pane)))?;
        self.aside.iter_mut().for_each(|pane| renumber(&self.positions, pane));
        self.until = old.iter().map(|id| self.until[*id as usize]).collect();
        self.positions = vec![0; old.len()];
        for vector in self.keyed_vectors {
            self.each_accumulator(|accumulator| accumulator.gather(*vector, &old));
        }
        Ok(())
    }
}
