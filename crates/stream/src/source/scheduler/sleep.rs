//! Partitions that say when they have more rows. They cost nothing while they sleep, however many there are.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tailrace_plan::source::Wake;

use super::{POLL_TIME, SchedulerContext, SchedulerState};

/// The interval between ticks grows by this much with each partition whose watermark a tick moves.
const TICK_TIME: Duration = Duration::from_micros(20);

#[derive(Default)]
pub struct Sleeping {
    /// The partitions that have been woken, and have not been made ready yet.
    woken: Arc<Mutex<Vec<usize>>>,
    /// The sleeping partitions whose watermarks move with the clock, and when they were last moved.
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

impl SchedulerState {
    /// Records that a partition has no rows, and returns the function that wakes it.
    pub(super) fn put_to_sleep(&mut self, index: usize, context: &SchedulerContext) -> Wake {
        self.wait_on(&[index], context);
        if context.scans[self.partitions[index].input].has_timer() {
            self.sleeping.timed.insert(index);
        }
        let woken = self.sleeping.woken.clone();
        let sleepers = context.sleepers.clone();
        Box::new(move || {
            woken.lock().push(index);
            sleepers.wake();
        })
    }

    /// Makes the woken partitions ready, and moves the watermarks of those that follow the clock.
    pub(super) fn poll_sleeping(&mut self, context: &SchedulerContext) {
        let woken = std::mem::take(&mut *self.sleeping.woken.lock());
        for index in woken {
            self.sleeping.timed.remove(&index);
            self.make_ready(index, context);
        }
        let interval = POLL_TIME.max(TICK_TIME * self.sleeping.timed.len() as u32);
        if self.sleeping.has_timer() && self.sleeping.ticked.is_none_or(|time| time.elapsed() >= interval) {
            let timed = Vec::from_iter(self.sleeping.timed.iter().copied());
            self.wait_on(&timed, context);
            timed.into_iter().for_each(|index| self.note_status_change(index, context));
            self.sleeping.ticked = Some(Instant::now());
        }
    }
}
