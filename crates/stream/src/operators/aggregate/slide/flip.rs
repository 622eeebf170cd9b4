//! Evicts panes from the two stacks, and flips the back into the front.
//!
//! A flip touches every pane of the back, so one result of a long window would wait for it all. As in DABA, the flip
//! instead starts while there are as many windows left as panes to flip, and takes a pane or two in each. It builds the
//! next front and back beside the current ones, which give the results until their oldest pane must leave.

use tailrace_common::Result;
use tailrace_exec::accumulators::stacks::{BACK, FRONT, NEXT_BACK, NEXT_FRONT, VectorId};

use super::{EnteredPane, NEVER, PaneSlider};

/// Fewer panes than this are flipped at once, which saves adding each to two backs.
const MIN_GRADUAL_PANES: usize = 16;

/// A flip that is under way. Its panes are in `BACK`, and not in `NEXT_BACK`.
pub struct Flip {
    /// The panes that are still to be flipped, oldest first, and those in `NEXT_FRONT`, newest first.
    pub waiting: Vec<EnteredPane>,
    pub flipped: Vec<EnteredPane>,
    /// The last windows of the oldest pane and of the newest.
    earliest: i64,
    latest: i64,
}

impl Flip {
    pub fn len(&self) -> usize {
        self.waiting.len() + self.flipped.len()
    }
}

impl PaneSlider {
    /// Removes the panes that do not count in `window`, and does this window's share of a flip.
    pub(super) fn evict(&mut self, window: i64) -> Result<()> {
        let expired: Vec<EnteredPane> = self.aside.extract_if(.., |pane| pane.last < window).collect();
        expired.into_iter().for_each(|pane| self.release(pane));
        loop {
            while let Some(mut pane) = self.front.pop_if(|pane| pane.last < window) {
                self.load_pane(&mut pane)?;
                self.each_accumulator(|accumulator| accumulator.pop_front(pane.vector, &pane.ids));
                self.release(pane);
            }
            let lead = if self.back.len() < MIN_GRADUAL_PANES { 0 } else { self.back.len() as i64 };
            if self.flip.is_none() && self.back_expires < window.saturating_add(lead) {
                self.start_flip();
            }
            let Some(mut flip) = self.flip.take() else { return Ok(()) };
            let windows_left = flip.earliest.saturating_sub(window).saturating_add(1).max(0) as usize;
            for _ in 0..flip.waiting.len().div_ceil(windows_left + 1) {
                let Some(mut pane) = flip.waiting.pop_if(|pane| pane.last >= window) else { break };
                self.with_loaded(&mut pane, |slide, pane| {
                    slide.each_accumulator(|accumulator| accumulator.push_front(pane.vector, &pane.ids))
                })?;
                flip.flipped.push(pane);
            }
            if windows_left > 0 {
                self.flip = Some(flip);
                return Ok(());
            }
            // No pane of the front outlasts one of the back, so the front is empty by now.
            flip.waiting.into_iter().for_each(|pane| self.release(pane));
            self.switch(flip.flipped);
        }
    }

    fn start_flip(&mut self) {
        let mut waiting = std::mem::take(&mut self.back);
        waiting.sort_by_key(|pane| pane.last);
        let earliest = std::mem::replace(&mut self.back_expires, i64::MAX);
        let latest = waiting.last().map_or(earliest, |pane| pane.last);
        self.flip = Some(Flip { waiting, flipped: vec![], earliest, latest });
    }

    /// Replaces the front, which must be empty, and the back with the next ones.
    pub(super) fn switch(&mut self, flipped: Vec<EnteredPane>) {
        for accumulator in &mut self.accumulators {
            accumulator.clear(BACK, &self.live);
            accumulator.swap(BACK, NEXT_BACK);
            accumulator.swap(FRONT, NEXT_FRONT);
        }
        self.front = flipped;
    }

    /// Returns the vectors that a pane which joins the back is merged into.
    pub(super) fn backs(&self) -> &'static [VectorId] {
        if self.flip.is_some() { &[BACK, NEXT_BACK] } else { &[BACK] }
    }

    /// Returns the last window of the newest pane that is in the front, or on its way there.
    pub(super) fn last_in_front(&self) -> i64 {
        self.flip.as_ref().map(|flip| flip.latest).or(self.front.first().map(|pane| pane.last)).unwrap_or(NEVER)
    }
}
