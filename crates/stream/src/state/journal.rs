//! Journals the input that a step has taken since the last checkpoint, which is all that the next one needs to write.
//!
//! An operator gives the same results however its input is cut up. So its state is its last full snapshot plus the
//! input since, and that input is in the portable form already. For windows it is less, since a pane is dropped once
//! its windows have closed. When the input grows to twice the state, the journal is abandoned and the next checkpoint
//! takes a full snapshot. That bounds the memory, the disk space and the time to resume.

use std::sync::Arc;

use parking_lot::Mutex;
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::{Budget, Meter, Size, Spillable};
use tailrace_plan::job::{Metrics, Side};
use tailrace_plan::window::FINAL_WATERMARK;

use crate::progress::Progress;
use crate::state::disk::{Disk, Run};
use crate::state::portable::{Partials, StatePart, StateRole};

/// How far the journaled input may grow beyond twice the state.
const SLACK_BYTES: usize = 8 << 20;
/// What each part and each segment counts as besides its rows, so that there are never very many.
const PART_BYTES: usize = 1 << 10;
const SEGMENT_BYTES: usize = 1 << 20;

/// What the journals of one step's workers share. At a checkpoint they all hand in their input, or all a full snapshot.
pub struct JournalGroup {
    /// The step's metrics, which have the size of its state.
    metrics: Arc<Metrics>,
    is_always_full: bool,
    /// Whether this process is a follower. Only the leader decides on a full snapshot, since all processes must agree.
    is_follower: bool,
    sizes: Mutex<JournalSizes>,
}

/// The sizes from which a step decides on a full snapshot.
#[derive(Default)]
struct JournalSizes {
    /// The sizes of the last full snapshot, of the input written since, and of the input for the next cut.
    full_bytes: usize,
    written_bytes: usize,
    pending_bytes: usize,
    needs_full_snapshot: bool,
    /// The epoch of the checkpoint that is in progress, and what has been handed in for it.
    cut: Option<(u64, StepSnapshot)>,
}

/// What a step's workers have handed in for one checkpoint.
pub struct StepSnapshot {
    pub is_full: bool,
    pub parts: Vec<StatePart>,
    pub progress: Progress,
}

impl JournalGroup {
    pub fn new(metrics: &Arc<Metrics>, is_always_full: bool, is_follower: bool) -> JournalGroup {
        JournalGroup { metrics: metrics.clone(), is_always_full, is_follower, sizes: Mutex::default() }
    }

    fn is_too_long(&self, sizes: &JournalSizes) -> bool {
        let state_bytes = sizes.full_bytes.max(self.metrics.bytes().0 as usize);
        sizes.written_bytes + sizes.pending_bytes > 2 * state_bytes + SLACK_BYTES
    }

    fn needs_full_snapshot(&self, sizes: &JournalSizes) -> bool {
        self.is_always_full || sizes.needs_full_snapshot || (!self.is_follower && self.is_too_long(sizes))
    }

    /// On a follower, returns true if the leader should decide on a full snapshot.
    pub fn is_overlong(&self) -> bool {
        let sizes = self.sizes.lock();
        !sizes.needs_full_snapshot && self.is_too_long(&sizes)
    }

    /// Drops the journals, and makes the next checkpoint take a full snapshot.
    pub fn force_full_snapshot(&self) {
        self.sizes.lock().needs_full_snapshot = true;
    }

    pub fn is_full_snapshot_forced(&self) -> bool {
        self.sizes.lock().needs_full_snapshot
    }

    /// Counts some input of an epoch, and returns true if it is to be journaled.
    fn note(&self, epoch: u64, bytes: usize) -> bool {
        let mut sizes = self.sizes.lock();
        if let Some((_, snapshot)) = sizes.cut.as_ref().filter(|(cut_epoch, _)| epoch <= *cut_epoch) {
            return !snapshot.is_full;
        }
        sizes.pending_bytes += bytes;
        sizes.needs_full_snapshot = self.needs_full_snapshot(&sizes);
        !sizes.needs_full_snapshot
    }

    /// Begins a checkpoint after an epoch that no worker has ended yet. Returns true if it takes a full snapshot.
    pub fn cut(&self, epoch: u64) -> bool {
        let mut sizes = self.sizes.lock();
        let is_full = self.needs_full_snapshot(&sizes);
        sizes.written_bytes = if is_full || self.is_follower { 0 } else { sizes.written_bytes + sizes.pending_bytes };
        (sizes.pending_bytes, sizes.needs_full_snapshot) = (0, false);
        sizes.cut = Some((epoch, StepSnapshot { is_full, parts: vec![], progress: Progress::ANY }));
        is_full
    }

    /// Ends the checkpoint that is in progress, and returns what has been handed in.
    pub fn take(&self) -> StepSnapshot {
        let none = StepSnapshot { is_full: false, parts: vec![], progress: Progress::ANY };
        self.sizes.lock().cut.take().map_or(none, |(_, snapshot)| snapshot)
    }

    /// Records the segments that the latest checkpoint has on disk: whether each is a full snapshot, and its size.
    pub fn record_segments(&self, segments: impl Iterator<Item = (bool, usize)> + Clone) {
        if self.is_follower {
            return;
        }
        let bytes = |wanted| segments.clone().filter(move |(is_full, _)| *is_full == wanted).map(|(_, bytes)| bytes);
        let mut sizes = self.sizes.lock();
        sizes.full_bytes = bytes(true).sum();
        sizes.written_bytes = bytes(false).map(|bytes| bytes + SEGMENT_BYTES).sum();
    }
}

/// One worker's journal of one step.
pub struct Journal {
    journals: Arc<JournalGroup>,
    entries: Entries,
    meter: Meter,
    /// A pane whose last window is before this no longer counts.
    min_window: i64,
}

/// The journaled input, which can spill.
struct Entries {
    /// Each part, with the last window that it counts in.
    parts: Vec<(StatePart, i64)>,
    resident_bytes: usize,
    disk: Disk,
}

impl Journal {
    pub fn new(journals: &Arc<JournalGroup>, budget: &Budget) -> Journal {
        let consumer = budget.unpinned_consumer(&Arc::default());
        let entries = Entries { parts: vec![], resident_bytes: 0, disk: Disk::new(&consumer) };
        Journal { journals: journals.clone(), entries, meter: Meter::new(&consumer), min_window: i64::MIN }
    }

    /// Journals input that an operator with these sides is about to take.
    pub fn note_input(&mut self, epoch: u64, sides: &[Side], side: usize, input: &Partials) -> Result<()> {
        let columns = input.columns.iter().cloned();
        let rows = input.rows();
        let part = match sides.get(side) {
            Some(layout) => {
                StatePart::waiting(side, Run::InMemory(Batch::new(layout.slots.iter().copied().zip(columns), rows)))
            }
            None => StatePart {
                role: StateRole::Groups(input.panes.clone()),
                rows: Run::InMemory(Batch::new(columns.enumerate(), rows)),
            },
        };
        self.note(epoch, part)
    }

    pub fn note(&mut self, epoch: u64, part: StatePart) -> Result<()> {
        let bytes = part.rows.bytes();
        let last_window = part.role.last_window();
        if !self.journals.note(epoch, bytes + PART_BYTES) {
            return self.take().map(drop);
        }
        self.entries.parts.push((part, last_window));
        self.entries.resident_bytes += bytes;
        self.meter.note_input(bytes);
        self.meter.enforce(&mut self.entries, true)
    }

    fn take(&mut self) -> Result<Vec<StatePart>> {
        self.entries.resident_bytes = 0;
        self.meter.set(Size::default()).map(|()| self.entries.parts.drain(..).map(|(part, _)| part).collect())
    }

    /// Drops the panes whose windows have closed. `open` is what the operator's `open_panes` returns.
    pub fn expire(&mut self, open: Option<(i64, i64)>) {
        let Some((_, least)) = open.filter(|(_, least)| *least > self.min_window) else { return };
        let mut freed = 0;
        for (part, _) in self.entries.parts.extract_if(.., |(_, last)| *last < least) {
            freed += part.rows.bytes() + PART_BYTES;
            self.entries.resident_bytes -= part.rows.resident_bytes();
        }
        let pending_bytes = &mut self.journals.sizes.lock().pending_bytes;
        (self.min_window, *pending_bytes) = (least, pending_bytes.saturating_sub(freed));
    }

    /// Ends an epoch, after all its results. If a checkpoint is cut there, hands in the journal, or what
    /// `full_snapshot` returns.
    pub fn end_epoch(
        &mut self,
        epoch: u64,
        progress: Progress,
        full_snapshot: impl FnOnce() -> Result<Vec<StatePart>>,
    ) -> Result<()> {
        let cut = self.journals.sizes.lock().cut.as_ref().map(|(cut_epoch, snapshot)| (*cut_epoch, snapshot.is_full));
        let Some((_, is_full)) = cut.filter(|(cut_epoch, _)| *cut_epoch == epoch) else { return Ok(()) };
        let parts = match self.take()? {
            _ if progress.watermark == FINAL_WATERMARK => vec![],
            _ if is_full => full_snapshot()?,
            input => input,
        };
        if let Some((_, snapshot)) = &mut self.journals.sizes.lock().cut {
            snapshot.parts.extend(parts);
            snapshot.progress = snapshot.progress.and(progress);
        }
        Ok(())
    }
}

impl Spillable for Entries {
    fn size(&self) -> Size {
        Size::movable(self.resident_bytes)
    }

    fn spill(&mut self) -> Result<()> {
        for (part, _) in self.parts.iter_mut().filter(|(part, _)| !part.rows.is_spilled()) {
            part.rows = self.disk.write_one(part.rows.clone().load()?)?;
        }
        self.resident_bytes = 0;
        Ok(())
    }
}
