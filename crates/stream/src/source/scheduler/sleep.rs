//! Partitions that say when they have more. They cost nothing meanwhile, however many there are.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tailrace_plan::source::Wake;

use super::{POLL_TIME, State};
use crate::execution::Execution;

/// The time from one tick to the next grows by this much with each partition that it moves.
const TICK_TIME: Duration = Duration::from_micros(20);

#[derive(Default)]
pub struct Sleeping {
    /// The partitions that have been woken, and are yet to be made ready.
    woken: Arc<Mutex<Vec<usize>>>,
    /// Those asleep whose watermarks move with the clock, and when they last were moved.
    timed: BTreeSet<usize>,
    ticked: Option<Instant>,
}

impl Sleeping {
    pub fn has_woken(&self) -> bool {
        !self.woken.lock().is_empty()
    }

    pub fn has_timer(&self) -> bool {
        !self.timed.is_empty()
    }
}

impl State {
    /// Notes that a partition has nothing, and returns what makes it ready again.
    pub(super) fn put_to_sleep(&mut self, index: usize, execution: &Execution) -> Wake {
        self.wait_on(&[index], execution);
        if execution.readers[self.parts[index].input].has_timer() {
            self.sleeping.timed.insert(index);
        }
        let (woken, sleepers) = (self.sleeping.woken.clone(), execution.sleepers.clone());
        Box::new(move || {
            woken.lock().push(index);
            sleepers.wake();
        })
    }

    /// Makes the partitions ready that have been woken, and lets time pass for the others.
    pub(super) fn tend_sleeping(&mut self, execution: &Execution) {
        let woken = std::mem::take(&mut *self.sleeping.woken.lock());
        for index in woken {
            self.sleeping.timed.remove(&index);
            self.make_ready(index, execution);
        }
        let interval = POLL_TIME.max(TICK_TIME * self.sleeping.timed.len() as u32);
        if self.sleeping.has_timer() && self.sleeping.ticked.is_none_or(|time| time.elapsed() >= interval) {
            let timed = Vec::from_iter(self.sleeping.timed.iter().copied());
            self.wait_on(&timed, execution);
            timed.into_iter().for_each(|index| self.note_news(index, execution));
            self.sleeping.ticked = Some(Instant::now());
        }
    }
}
