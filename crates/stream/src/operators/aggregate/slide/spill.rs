//! Moves a slide's state: its panes to disk and back, and all of it out in the portable form.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array};
use tailrace_common::Result;
use tailrace_exec::accumulators::stacks::{BACK, FRONT, ONCE, VectorId};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::{column_bytes, values};
use tailrace_exec::memory::vector_bytes;
use tailrace_jit::KeyTable;
use tailrace_plan::window::Pane;

use crate::operators::aggregate::slide::{Held, NEVER, Run, Slide};

/// The most groups that leave in one frame.
const FRAME_ROWS: usize = 1 << 16;

type Give<'a> = &'a mut dyn FnMut(Pane, Batch) -> Result<()>;

impl Slide {
    /// The memory that a window needs, and that of the panes that only wait.
    pub fn size_bytes(&self) -> (usize, usize) {
        let of_panes = |panes: &mut dyn Iterator<Item = &Held>, mut places: Vec<VectorId>| {
            let ids: usize = panes.inspect(|pane| places.push(pane.place)).map(|pane| vector_bytes(&pane.ids)).sum();
            ids + self.accumulators.iter().map(|accumulator| accumulator.size_bytes(&places)).sum::<usize>()
        };
        let numbers = vector_bytes(&self.until) + vector_bytes(&self.positions) + vector_bytes(&self.live);
        let keyed = self.keys.size_bytes() + numbers + of_panes(&mut self.aside.iter(), vec![FRONT, BACK, ONCE]);
        // Runs share their columns, each with a part in proportion.
        let of_run = |run: &Run| {
            let columns = run.columns.iter().map(|column| column_bytes(column) * run.rows.len() / column.len().max(1));
            2 * size_of::<(Pane, Run)>() + columns.sum::<usize>()
        };
        let waiting: usize = self.waiting.values().flatten().map(of_run).sum();
        (keyed, waiting + of_panes(&mut self.front.iter().chain(&self.back), vec![]))
    }

    /// Moves the stacks' panes to disk, but for those too small to be worth it.
    pub fn spill_panes(&mut self) -> Result<()> {
        let least_groups = (self.disk.unit_bytes() / 256).clamp(1, 256);
        let mut stacks = [&mut self.front, &mut self.back].map(std::mem::take);
        stacks
            .iter_mut()
            .flatten()
            .filter(|pane| pane.ids.len() >= least_groups)
            .try_for_each(|pane| self.freeze(pane))?;
        [self.front, self.back] = stacks;
        Ok(())
    }

    fn freeze(&mut self, pane: &mut Held) -> Result<()> {
        let (ids, mut columns) = (std::mem::take(&mut pane.ids), vec![]);
        let positions = Vec::from_iter(0..ids.len() as u32);
        for accumulator in &mut self.accumulators {
            accumulator.move_out(pane.place, &positions);
            accumulator.resize(pane.place, 0);
            columns.push(accumulator.take_out(true)?);
        }
        columns.push(Arc::new(UInt32Array::from(ids)) as ArrayRef);
        self.has_spilled = true;
        pane.cold = Some(self.disk.write_one(Batch::new(columns.into_iter().enumerate(), positions.len()))?);
        Ok(())
    }

    /// Brings a pane back if it has spilled. Says whether it had.
    pub(super) fn thaw(&mut self, pane: &mut Held) -> Result<bool> {
        let Some(frame) = pane.cold.take().map(|run| run.load()).transpose()? else { return Ok(false) };
        let positions = Vec::from_iter(0..frame.rows as u32);
        for (accumulator, column) in self.accumulators.iter_mut().zip(frame.columns.values()) {
            accumulator.resize(pane.place, frame.rows);
            accumulator.take_in(pane.place, column, 0, &positions);
        }
        pane.ids = values::<u32>(frame.column(self.accumulators.len())?).to_vec();
        Ok(true)
    }

    /// Changes a pane in memory, and leaves it where it was.
    pub(super) fn with_hot(&mut self, pane: &mut Held, change: impl FnOnce(&mut Slide, &mut Held)) -> Result<()> {
        let was_cold = self.thaw(pane)?;
        change(self, pane);
        if was_cold { self.freeze(pane) } else { Ok(()) }
    }

    /// Gives up the groups that wait for a window, or for an earlier one.
    pub fn take_waiting(&mut self, window: i64) -> Vec<(Pane, Batch)> {
        let frame = |run: Run| {
            let columns = run.columns.iter().map(|column| column.slice(run.rows.start, run.rows.len()));
            Batch::new(columns.enumerate(), run.rows.len())
        };
        let panes = self.waiting.extract_if(..=Pane { first: window, last: i64::MAX }, |_, _| true);
        panes.flat_map(|(pane, runs)| runs.into_iter().map(move |run| (pane, frame(run)))).collect()
    }

    /// Gives up all that has entered, as groups for the windows that have not been given out.
    pub fn unload(&mut self, give: Give) -> Result<()> {
        let next = self.window + 1;
        for mut pane in std::mem::take(&mut self.back).into_iter().chain(std::mem::take(&mut self.aside)) {
            self.thaw(&mut pane)?;
            let groups = Vec::from_iter((0..).zip(pane.ids.iter().copied()));
            self.give(pane.place, &groups, Pane { first: next, last: pane.last }, give)?;
            self.release(pane);
        }
        // A key's state in the front holds for every window until its oldest pane leaves.
        let mut firsts = vec![next; if self.front.is_empty() { 0 } else { self.until.len() }];
        while let Some(mut pane) = self.front.pop() {
            self.thaw(&mut pane)?;
            let first = |id: &u32| Some(std::mem::replace(&mut firsts[*id as usize], pane.last + 1));
            for (first, groups) in by(pane.ids.iter().copied(), first) {
                self.give(FRONT, &groups, Pane { first, last: pane.last }, give)?;
            }
            self.each_accumulator(|accumulator| accumulator.pop_front(pane.place, &pane.ids));
            self.release(pane);
        }
        // A key that is due empty windows has a pane that has left, and that holds nothing.
        let (ids, fill) = (0..if self.fill > 0 { self.until.len() as u32 } else { 0 }, self.fill);
        let last = |id: &u32| Some(self.until[*id as usize]).filter(|until| *until >= next).map(|until| until - fill);
        for (last, groups) in by(ids, last) {
            self.give(ONCE, &groups, Pane { first: next, last }, give)?;
        }
        if !self.until.is_empty() {
            self.keys = KeyTable::new(&self.code);
            self.each_accumulator(|accumulator| {
                [FRONT, BACK, ONCE].into_iter().for_each(|place| accumulator.resize(place, 0))
            });
        }
        (self.until, self.positions, self.live, self.emitted, self.most_live) = Default::default();
        (self.last_window, self.back_expires) = (NEVER, i64::MAX);
        Ok(())
    }

    /// Gives copies of the groups that update, less those that have been forgotten by `now`.
    pub fn copy_updated(&mut self, now: i64, give: Give) -> Result<()> {
        let is_kept = |until: i64| until != NEVER && (until >= now || self.key_count == 0);
        let groups =
            Vec::from_iter((0..).zip(&self.until).filter(|(_, until)| is_kept(**until)).map(|(id, _)| (id, id)));
        self.give(BACK, &groups, Pane::default(), give)
    }

    /// Gives copies of the states at some positions of a place, each with the key of an id.
    fn give(&mut self, place: VectorId, groups: &[(u32, u32)], pane: Pane, give: Give) -> Result<()> {
        for some in groups.chunks(FRAME_ROWS).filter(|_| !pane.is_void() || place == ONCE) {
            let (positions, ids): (Vec<u32>, Vec<u32>) = some.iter().copied().unzip();
            self.each_accumulator(|accumulator| accumulator.emit(&[place], &positions));
            give(pane, Batch::new(self.take_out(&ids, true)?.into_iter().enumerate(), ids.len()))?;
        }
        Ok(())
    }
}

/// Ids by a window of theirs, if they have one, each as its own position.
fn by(ids: impl Iterator<Item = u32>, mut window: impl FnMut(&u32) -> Option<i64>) -> BTreeMap<i64, Vec<(u32, u32)>> {
    let mut all: BTreeMap<i64, Vec<_>> = BTreeMap::new();
    ids.for_each(|id| window(&id).into_iter().for_each(|window| all.entry(window).or_default().push((id, id))));
    all
}
