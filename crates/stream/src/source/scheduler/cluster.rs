//! A feed on several processes. Each reads its own partitions, and knows roughly where the others' stand.
//!
//! Only the leader ends an epoch. A follower that would *urges* it to, and seals when it hears that it has. What closes
//! windows travels in the dataflow; the *news* of partitions is only for what must look at them all, as idle ones do.

use std::collections::BTreeSet;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{Feed, State};
use crate::exchange::peers::{Allotted, Word};
use crate::execution::Execution;
use crate::source::morsel::Carry;
use crate::source::partition::Part;

/// The end of an epoch.
#[derive(Serialize, Deserialize)]
pub struct Seal {
    pub is_cut: bool,
    pub is_last: bool,
    /// The operators that will hand in a whole copy at this cut, or at the next.
    pub given_up: Vec<usize>,
}

/// Where a partition stands.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    carry: Carry,
    watermark: i64,
    is_silent: bool,
    is_idle: bool,
}

#[derive(Default)]
pub struct Sharing {
    /// The partitions that may not stand where the others were last told that they do.
    untold: BTreeSet<usize>,
    /// Whether a follower would have this epoch end.
    pub is_urged: bool,
    /// How many followers are known to have stopped reading.
    pub halted: usize,
}

impl Feed {
    pub fn allotment(&self) -> Vec<Allotted> {
        self.state.lock().parts.iter().map(Allotted::of).collect()
    }
    pub fn hear_seal(&self, Seal { is_cut, is_last, given_up }: &Seal, execution: &Execution) {
        let state = &mut *self.state.lock();
        if state.done {
            return;
        }
        given_up.iter().for_each(|at| execution.stations[*at].ledger.give_up());
        if *is_cut {
            execution.cut(state.epoch, &state.parts);
        }
        state.done = *is_last;
        state.seal(execution);
    }

    pub fn hear_of(&self, indexes: Vec<usize>, parts: Vec<Part>, execution: &Execution) {
        let mut state = self.state.lock();
        indexes.into_iter().zip(parts).for_each(|(index, part)| state.add(index, part, execution));
    }

    pub fn hear_urge(&self, epoch: u64, execution: &Execution) {
        let mut state = self.state.lock();
        state.sharing.is_urged |= epoch == state.epoch;
        state.heed_urge(execution);
    }

    pub fn hear_halt(&self) {
        self.state.lock().sharing.halted += 1;
    }

    pub fn hear_news(&self, news: Vec<(usize, Standing)>, execution: &Execution) {
        let (state, crew) = (&mut *self.state.lock(), &execution.crew);
        let mut needs_seal = false;
        for (index, Standing { carry, watermark, is_silent, is_idle }) in news {
            let Some(part) = state.parts.get_mut(index).filter(|part| part.owner != crew.process) else { continue };
            let had_ended = part.has_ended();
            state.has_moved |= (&carry, watermark) != (&part.carry, part.watermark);
            (part.carry, part.watermark, part.is_idle) = (carry, watermark, is_idle);
            part.silent = is_silent.then(|| part.silent.unwrap_or_else(|| (Instant::now(), Instant::now())));
            if part.has_ended() && !had_ended {
                (state.unread, needs_seal) = (state.unread - 1, true);
            }
            if crew.processes > 2 && !crew.follows() {
                state.note_news(index, execution);
            }
        }
        if !crew.follows() && (state.move_scouts(execution) || needs_seal) {
            state.epoch_morsels = state.epoch_morsels.max(1);
        }
    }
}

impl State {
    /// Ends an epoch that a follower would, if the leader is then left room to read too. Says whether it has.
    pub(super) fn heed_urge(&mut self, execution: &Execution) -> bool {
        let is_due = self.sharing.is_urged
            && !(self.done || execution.crew.follows())
            && execution.outbox.may_begin(self.epoch + 1, execution.options.budget.is_under_pressure());
        if is_due {
            self.end_epoch(execution);
        }
        is_due
    }

    pub(super) fn urge(&mut self, execution: &Execution) {
        if !std::mem::replace(&mut self.sharing.is_urged, true) {
            self.send_news(execution);
            execution.crew.tell(&Word::Urge(self.epoch));
        }
    }

    pub(super) fn rest_as_follower(&mut self, execution: &Execution) {
        if self.epoch_morsels > 0 {
            self.urge(execution);
        }
        if self.stopping && std::mem::replace(&mut self.sharing.halted, 1) == 0 {
            execution.crew.tell(&Word::Halted);
        }
    }

    pub(super) fn note_news(&mut self, index: usize, execution: &Execution) {
        self.sharing.untold.extend(Some(index).filter(|_| !execution.crew.is_alone()));
    }

    pub(super) fn send_news(&mut self, execution: &Execution) {
        let news = |index: usize| {
            let part = &mut self.parts[index];
            let (carry, watermark) = (part.carry.clone(), part.watermark);
            let now = Standing { carry, watermark, is_silent: part.silent.is_some(), is_idle: part.is_idle };
            (part.told.replace(now.clone()).as_ref() != Some(&now)).then_some((index, now))
        };
        let news = Vec::from_iter(std::mem::take(&mut self.sharing.untold).into_iter().filter_map(news));
        if !news.is_empty() {
            execution.crew.tell(&Word::News(news));
        }
    }
}
