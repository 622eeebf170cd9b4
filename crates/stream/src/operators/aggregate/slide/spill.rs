//! Moves a slide's state: its panes to disk and back, or all of it out in the portable form.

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

use super::distinct::SlidingDistinct;
use crate::operators::aggregate::slide::{EnteredPane, NEVER, PaneRows, PaneSlider};

/// The most groups that leave in one batch.
const BATCH_ROWS: usize = 1 << 16;

/// Receives the groups of a pane.
type Emit<'a> = &'a mut dyn FnMut(Pane, Batch) -> Result<()>;

impl PaneSlider {
    /// Returns the memory that the current window needs, and that of the panes which only wait.
    pub fn size_bytes(&self) -> (usize, usize) {
        let of_panes = |panes: &mut dyn Iterator<Item = &EnteredPane>, mut vectors: Vec<VectorId>| {
            let ids: usize = panes.inspect(|pane| vectors.push(pane.vector)).map(|pane| vector_bytes(&pane.ids)).sum();
            ids + self.accumulators.iter().map(|accumulator| accumulator.size_bytes(&vectors)).sum::<usize>()
        };
        let numbers = vector_bytes(&self.until) + vector_bytes(&self.positions) + vector_bytes(&self.live);
        let distinct: usize = self.distinct.iter().map(SlidingDistinct::size_bytes).sum();
        let keyed =
            self.keys.size_bytes() + numbers + distinct + of_panes(&mut self.aside.iter(), self.keyed_vectors.to_vec());
        // Panes share their columns, so each is charged its share of the rows.
        let of_run = |run: &PaneRows| {
            let columns = run.columns.iter().map(|column| column_bytes(column) * run.rows.len() / column.len().max(1));
            2 * size_of::<(Pane, PaneRows)>() + columns.sum::<usize>()
        };
        let waiting: usize = self.waiting.values().flatten().map(of_run).sum();
        (keyed, waiting + of_panes(&mut self.stacked(), vec![]))
    }

    /// Moves the stacks' panes to disk, except for those that are too small to be worth it.
    pub fn spill_panes(&mut self) -> Result<()> {
        let min_groups = (self.disk.unit_bytes() / 256).clamp(1, 256);
        self.each_stacked(|slide, pane| if pane.ids.len() >= min_groups { slide.spill_pane(pane) } else { Ok(()) })
    }

    fn spill_pane(&mut self, pane: &mut EnteredPane) -> Result<()> {
        let ids = std::mem::take(&mut pane.ids);
        let mut columns = vec![];
        let positions = Vec::from_iter(0..ids.len() as u32);
        for accumulator in &mut self.accumulators {
            accumulator.move_out(pane.vector, &positions);
            accumulator.resize(pane.vector, 0);
            columns.push(accumulator.take_out(true)?);
        }
        columns.push(Arc::new(UInt32Array::from(ids)) as ArrayRef);
        self.has_spilled = true;
        pane.spilled = Some(self.disk.write_one(Batch::new(columns.into_iter().enumerate(), positions.len()))?);
        Ok(())
    }

    /// Loads a pane if it has spilled, and returns true if it had.
    pub(super) fn load_pane(&mut self, pane: &mut EnteredPane) -> Result<bool> {
        let Some(batch) = pane.spilled.take().map(|run| run.load()).transpose()? else { return Ok(false) };
        let positions = Vec::from_iter(0..batch.rows as u32);
        for (accumulator, column) in self.accumulators.iter_mut().zip(batch.columns.values()) {
            accumulator.resize(pane.vector, batch.rows);
            accumulator.take_in(pane.vector, column, 0, &positions);
        }
        pane.ids = values::<u32>(batch.column(self.accumulators.len())?).to_vec();
        Ok(true)
    }

    /// Applies a change to a pane in memory, and spills the pane again if it was on disk.
    pub(super) fn with_loaded(
        &mut self,
        pane: &mut EnteredPane,
        change: impl FnOnce(&mut PaneSlider, &mut EnteredPane),
    ) -> Result<()> {
        let had_spilled = self.load_pane(pane)?;
        change(self, pane);
        if had_spilled { self.spill_pane(pane) } else { Ok(()) }
    }

    /// Removes and returns the groups that wait for `window` or for an earlier one.
    pub fn take_waiting(&mut self, window: i64) -> Vec<(Pane, Batch)> {
        let batch = |run: PaneRows| {
            let columns = run.columns.iter().map(|column| column.slice(run.rows.start, run.rows.len()));
            Batch::new(columns.enumerate(), run.rows.len())
        };
        let panes = self.waiting.extract_if(..=Pane { first: window, last: i64::MAX }, |_, _| true);
        panes.flat_map(|(pane, runs)| runs.into_iter().map(move |run| (pane, batch(run)))).collect()
    }

    /// Removes all panes that have entered, and passes them to `emit` as groups of the windows that are still to come.
    pub fn unload(&mut self, emit: Emit) -> Result<()> {
        let next = self.window + 1;
        let mut flip = self.flip.take();
        let unflipped = flip.as_mut().map_or(vec![], |flip| std::mem::take(&mut flip.waiting));
        for mut pane in
            [std::mem::take(&mut self.back), unflipped, std::mem::take(&mut self.aside)].into_iter().flatten()
        {
            self.load_pane(&mut pane)?;
            let groups = Vec::from_iter((0..).zip(pane.ids.iter().copied()));
            self.copy_out(pane.vector, &groups, Pane { first: next, last: pane.last }, emit)?;
            self.release(pane);
        }
        self.unload_front(emit)?;
        if let Some(flip) = flip {
            self.switch(flip.flipped);
            self.unload_front(emit)?;
        }
        // The distinct values leave in groups of their own, whose other accumulators are empty.
        for distinct in Vec::from_iter(self.distinct.iter_mut().map(SlidingDistinct::take)) {
            for exported in distinct.export() {
                let (last, ids, sets) = exported?;
                if last >= next {
                    self.each_accumulator(|accumulator| accumulator.emit(&[ONCE], &ids));
                    let mut columns = self.take_out(&ids, true)?;
                    columns[self.key_count + distinct.position] = sets;
                    emit(Pane { first: next, last }, Batch::new(columns.into_iter().enumerate(), ids.len()))?;
                }
            }
        }
        // A key that is still due empty windows gets an empty pane that has already ended.
        let ids = 0..if self.fill > 0 { self.until.len() as u32 } else { 0 };
        let fill = self.fill;
        let last = |id: &u32| Some(self.until[*id as usize]).filter(|until| *until >= next).map(|until| until - fill);
        for (last, groups) in by_window(ids, last) {
            self.copy_out(ONCE, &groups, Pane { first: next, last }, emit)?;
        }
        if !self.until.is_empty() {
            self.keys = KeyTable::new(&self.code);
            self.resize_keyed(0);
        }
        (self.until, self.positions, self.live, self.emitted, self.max_live) = Default::default();
        (self.last_window, self.back_expires) = (NEVER, i64::MAX);
        Ok(())
    }

    fn unload_front(&mut self, emit: Emit) -> Result<()> {
        // A key's state in the front holds for every window until its oldest pane leaves.
        let mut firsts = vec![self.window + 1; if self.front.is_empty() { 0 } else { self.until.len() }];
        while let Some(mut pane) = self.front.pop() {
            self.load_pane(&mut pane)?;
            let first = |id: &u32| Some(std::mem::replace(&mut firsts[*id as usize], pane.last + 1));
            for (first, groups) in by_window(pane.ids.iter().copied(), first) {
                self.copy_out(FRONT, &groups, Pane { first, last: pane.last }, emit)?;
            }
            self.each_accumulator(|accumulator| accumulator.pop_front(pane.vector, &pane.ids));
            self.release(pane);
        }
        Ok(())
    }

    /// Passes copies of the updating groups to `emit`, except for those that have expired by `now`.
    pub fn copy_updated(&mut self, now: i64, emit: Emit) -> Result<()> {
        let is_kept = |until: i64| until != NEVER && (until >= now || self.key_count == 0);
        let groups =
            Vec::from_iter((0..).zip(&self.until).filter(|(_, until)| is_kept(**until)).map(|(id, _)| (id, id)));
        self.copy_out(BACK, &groups, Pane::default(), emit)
    }

    /// Passes copies of some states of a vector to `emit`. Each of `groups` is a position in the vector and a key's id.
    fn copy_out(&mut self, vector: VectorId, groups: &[(u32, u32)], pane: Pane, emit: Emit) -> Result<()> {
        for chunk in groups.chunks(BATCH_ROWS).filter(|_| !pane.is_void() || vector == ONCE) {
            let (positions, ids): (Vec<u32>, Vec<u32>) = chunk.iter().copied().unzip();
            self.each_accumulator(|accumulator| accumulator.emit(&[vector], &positions));
            emit(pane, Batch::new(self.take_out(&ids, true)?.into_iter().enumerate(), ids.len()))?;
        }
        Ok(())
    }
}

/// Groups key ids by the window that a function gives them, if any. Each id is also its position in the vector.
fn by_window(
    ids: impl Iterator<Item = u32>,
    mut window: impl FnMut(&u32) -> Option<i64>,
) -> BTreeMap<i64, Vec<(u32, u32)>> {
    let mut all: BTreeMap<i64, Vec<_>> = BTreeMap::new();
    for id in ids {
        if let Some(window) = window(&id) {
            all.entry(window).or_default().push((id, id));
        }
    }
    all
}
