//! What a step has taken in since the last checkpoint, which is all that the next one need write.
//!
//! An operator gives the same results however its input is cut up. So its state is its last whole copy
//! and the input since, and that input is in the portable form already. For windows it is less: a
//! pane is dropped once its windows have closed. When the input comes to twice the state, it is given
//! up, and a whole copy is taken. That bounds the memory, the disk and the time to resume.

use std::sync::Arc;

use parking_lot::Mutex;
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::{Budget, Meter, Size, Spillable};
use tailrace_plan::job::Metrics;
use tailrace_plan::window::FINAL_WATERMARK;

use super::segment::Segment;
use crate::operators::{Reached, Station};
use crate::state::disk::{Disk, Run};
use crate::state::portable::{Partials, Role, Saved};

/// What input may come to beyond twice the state.
const SLACK_BYTES: usize = 8 << 20;
/// What a part and a segment count as beyond their rows, so that there are never very many.
const PART_BYTES: usize = 1 << 10;
const SEGMENT_BYTES: usize = 1 << 20;

/// What the journals of one step share. They all hand in their input, or all a whole copy.
pub struct Ledger {
    /// Of the step's state.
    metrics: Arc<Metrics>,
    is_always_whole: bool,
    /// Whether only the leader may give the input up, since all processes must agree.
    follows: bool,
    account: Mutex<Account>,
}

#[derive(Default)]
struct Account {
    /// The last whole copy, the input that has been written since, and the input for the next cut.
    whole_bytes: usize,
    written_bytes: usize,
    noted_bytes: usize,
    is_given_up: bool,
    /// The cut that is under way.
    cut: Option<(u64, Handed)>,
}

/// What a step's workers have handed in for a checkpoint.
pub struct Handed {
    pub is_whole: bool,
    pub parts: Vec<Saved>,
    pub reached: Reached,
}

impl Ledger {
    pub fn new(metrics: &Arc<Metrics>, is_always_whole: bool, follows: bool) -> Ledger {
        Ledger { metrics: metrics.clone(), is_always_whole, follows, account: Mutex::default() }
    }

    fn is_too_long(&self, account: &Account) -> bool {
        let state_bytes = account.whole_bytes.max(self.metrics.bytes().0 as usize);
        account.written_bytes + account.noted_bytes > 2 * state_bytes + SLACK_BYTES
    }

    fn is_given_up(&self, account: &Account) -> bool {
        self.is_always_whole || account.is_given_up || (!self.follows && self.is_too_long(account))
    }

    /// On a follower, whether the leader should give the input up.
    pub fn is_overlong(&self) -> bool {
        let account = self.account.lock();
        !account.is_given_up && self.is_too_long(&account)
    }

    pub fn give_up(&self) {
        self.account.lock().is_given_up = true;
    }

    pub fn has_given_up(&self) -> bool {
        self.account.lock().is_given_up
    }

    /// Says whether input of an epoch is to be kept.
    fn note(&self, epoch: u64, bytes: usize) -> bool {
        let mut account = self.account.lock();
        if let Some((_, handed)) = account.cut.as_ref().filter(|(own, _)| epoch <= *own) {
            return !handed.is_whole;
        }
        account.noted_bytes += bytes;
        account.is_given_up = self.is_given_up(&account);
        !account.is_given_up
    }

    /// Begins a checkpoint after an epoch that no worker has ended yet. Says whether it takes a whole copy.
    pub fn cut(&self, epoch: u64) -> bool {
        let mut account = self.account.lock();
        let is_whole = self.is_given_up(&account);
        account.written_bytes = if is_whole || self.follows { 0 } else { account.written_bytes + account.noted_bytes };
        (account.noted_bytes, account.is_given_up) = (0, false);
        account.cut = Some((epoch, Handed { is_whole, parts: vec![], reached: Reached::ANY }));
        is_whole
    }

    /// Ends it.
    pub fn take(&self) -> Handed {
        let none = Handed { is_whole: false, parts: vec![], reached: Reached::ANY };
        self.account.lock().cut.take().map_or(none, |(_, handed)| handed)
    }

    /// Notes what the latest checkpoint has on disk.
    pub fn settle(&self, segments: &[Segment]) {
        if self.follows {
            return;
        }
        let bytes =
            |is_whole| segments.iter().filter(move |own| own.is_whole == is_whole).map(|own| own.bytes as usize);
        let mut account = self.account.lock();
        account.whole_bytes = bytes(true).sum();
        account.written_bytes = bytes(false).map(|bytes| bytes + SEGMENT_BYTES).sum();
    }
}

/// One worker's.
pub struct Journal {
    ledger: Arc<Ledger>,
    entries: Entries,
    meter: Meter,
    /// The least `last` of a pane that still counts.
    least_window: i64,
}

struct Entries {
    /// Each with the last window that it counts in.
    parts: Vec<(Saved, i64)>,
    hot_bytes: usize,
    disk: Disk,
}

impl Journal {
    pub fn new(ledger: &Arc<Ledger>, budget: &Budget) -> Journal {
        let consumer = budget.unpinned_consumer(&Arc::default());
        let entries = Entries { parts: vec![], hot_bytes: 0, disk: Disk::new(&consumer) };
        Journal { ledger: ledger.clone(), entries, meter: Meter::new(&consumer), least_window: i64::MIN }
    }

    /// Takes what an operator is about to.
    pub fn note_input(&mut self, epoch: u64, station: &Station, side: usize, input: &Partials) -> Result<()> {
        let (columns, rows) = (input.columns.iter().cloned(), input.rows());
        let part = match station.sides.get(side) {
            Some(own) => Saved::waiting(side, Run::Hot(Batch::new(own.slots.iter().copied().zip(columns), rows))),
            None => {
                Saved { role: Role::Groups(input.panes.clone()), rows: Run::Hot(Batch::new(columns.enumerate(), rows)) }
            }
        };
        self.note(epoch, part)
    }

    pub fn note(&mut self, epoch: u64, part: Saved) -> Result<()> {
        let (bytes, last_window) = (part.rows.bytes(), super::segment::last_window(&part.role));
        if !self.ledger.note(epoch, bytes + PART_BYTES) {
            return self.take().map(drop);
        }
        self.entries.parts.push((part, last_window));
        self.entries.hot_bytes += bytes;
        self.meter.note_input(bytes);
        self.meter.enforce(&mut self.entries, true)
    }

    fn take(&mut self) -> Result<Vec<Saved>> {
        self.entries.hot_bytes = 0;
        self.meter.set(Size::default()).map(|()| self.entries.parts.drain(..).map(|(part, _)| part).collect())
    }

    /// Drops the panes whose windows have closed, given [`Station::open_panes`].
    pub fn expire(&mut self, open: Option<(i64, i64)>) {
        let Some((_, least)) = open.filter(|(_, least)| *least > self.least_window) else { return };
        let mut freed = 0;
        for (part, _) in self.entries.parts.extract_if(.., |(_, last)| *last < least) {
            freed += part.rows.bytes() + PART_BYTES;
            self.entries.hot_bytes -= part.rows.hot_bytes();
        }
        let noted_bytes = &mut self.ledger.account.lock().noted_bytes;
        (self.least_window, *noted_bytes) = (least, noted_bytes.saturating_sub(freed));
    }

    /// After all results of an epoch: if a checkpoint is cut there, hands in its input, or the `whole` state.
    pub fn end_epoch(
        &mut self,
        epoch: u64,
        reached: Reached,
        whole: impl FnOnce() -> Result<Vec<Saved>>,
    ) -> Result<()> {
        let cut = self.ledger.account.lock().cut.as_ref().map(|(own, handed)| (*own, handed.is_whole));
        let Some((_, is_whole)) = cut.filter(|(own, _)| *own == epoch) else { return Ok(()) };
        let parts = match self.take()? {
            _ if reached.watermark == FINAL_WATERMARK => vec![],
            _ if is_whole => whole()?,
            input => input,
        };
        if let Some((_, handed)) = &mut self.ledger.account.lock().cut {
            handed.parts.extend(parts);
            handed.reached = handed.reached.and(reached);
        }
        Ok(())
    }
}

impl Spillable for Entries {
    fn size(&self) -> Size {
        Size::movable(self.hot_bytes)
    }

    fn spill(&mut self) -> Result<()> {
        for (part, _) in self.parts.iter_mut().filter(|(part, _)| !part.rows.is_cold()) {
            part.rows = self.disk.write_one(part.rows.clone().load()?)?;
        }
        self.hot_bytes = 0;
        Ok(())
    }
}
