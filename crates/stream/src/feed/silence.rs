//! Watermarks that move with no row: by processing time, when a partition is idle, and for partitions yet to appear.
//! A silent partition whose watermark does not move is named to the user.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace_plan::source::Kind;
use tailrace_plan::types;
use tailrace_plan::window::NO_WATERMARK;

use super::{Feed, State};
use crate::clock::{now, watermark};
use crate::execution::Execution;
use crate::morsel::DAY_NANOS;
use crate::part::Part;

/// How long a silent partition holds results back before the user is told.
const PATIENCE: Duration = Duration::from_secs(10);

impl Feed {
    /// A partition, not named before, that has long been silent while another is ahead of it.
    pub fn laggard(&self, execution: &Execution) -> Option<Arc<str>> {
        let parts = &mut self.state.lock().parts;
        let timed = |part: &&mut Part| {
            execution.readers[part.input].clock.is_some() && !part.has_ended() && part.kind != Kind::Scout
        };
        let ahead = parts.iter_mut().filter(timed).map(|part| part.watermark).max()?;
        let part = parts.iter_mut().filter(timed).min_by_key(|part| part.watermark)?;
        let holds_back = part.watermark < ahead && part.silent.is_some_and(|(since, _)| since.elapsed() > PATIENCE);
        (holds_back && !std::mem::replace(&mut part.reported, true)).then(|| part.name.clone())
    }
}

impl State {
    /// Has each scout keep up with the slowest partition of its input, or with the furthest if all have ended.
    /// Says whether one has moved.
    pub(super) fn move_scouts(&mut self, execution: &Execution) -> bool {
        let mut has_moved = false;
        for scout in (0..self.parts.len()).filter(|index| self.parts[*index].kind == Kind::Scout).collect::<Vec<_>>() {
            let input = self.parts[scout].input;
            let others = || self.parts.iter().filter(|part| part.input == input && part.kind != Kind::Scout);
            let slowest = others().filter(|part| !part.has_ended()).map(|part| part.carry.greatest).min();
            let greatest = slowest.or_else(|| others().map(|part| part.carry.greatest).max());
            let Some((greatest, clock)) = greatest.zip(execution.readers[input].clock.as_ref()) else { continue };
            if self.parts[scout].raise(greatest, clock.delay) {
                (self.parts[scout].carry.jump, has_moved) = (None, true);
            }
            // Once all have ended, a jump that was the last row of one may be confirmed by that of another.
            for index in (0..self.parts.len()).filter(|index| slowest.is_none() && *index != scout) {
                let part = &mut self.parts[index];
                if let Some(jump) = part.carry.jump.take_if(|_| part.input == input) {
                    let has_other_rows = part.carry.greatest_line > 0;
                    self.parts[scout].carry.jump.take_if(|_| has_other_rows);
                    let greatest = clock.jumps.hand_over(jump, &mut self.parts[scout].carry);
                    has_moved |= self.parts[scout].raise(greatest, clock.delay);
                }
            }
        }
        has_moved
    }

    /// Notes that a partition has nothing. By processing time, or once it is idle, its watermark moves on all the same.
    pub(super) fn wait_on(&mut self, index: usize, execution: &Execution) {
        let (since, asked) = *self.parts[index].silent.get_or_insert_with(|| (Instant::now(), Instant::now()));
        self.parts[index].silent = Some((since, Instant::now()));
        let Some(clock) = &execution.readers[self.parts[index].input].clock else { return };
        self.parts[index].is_idle =
            execution.readers[self.parts[index].input].idle_timeout.is_some_and(|own| since.elapsed() >= own);
        let (input, is_scout) = (self.parts[index].input, self.parts[index].kind == Kind::Scout);
        let is_open = |part: &Part| part.input == input && part.kind != Kind::Scout && !part.has_ended();
        let greatest = if is_scout && self.parts.iter().any(is_open) {
            return;
        } else if clock.processing {
            now()
        } else if self.parts[index].is_idle && self.unsettled.iter().all(|(part, ..)| *part != index) {
            // It keeps up with the slowest partition that is not idle. If there is none, the clock moves them all.
            let tick_nanos = i128::from(types::tick_nanos(&clock.ty));
            let is_active = |part: &Part| !part.is_idle && !part.has_ended() && part.kind != Kind::Scout;
            // No row may ever come to confirm its last time. Once all are idle that counts, unless it lies in the future.
            let (tomorrow_nanos, all_are_idle) =
                (i128::from(now()) * 1000 + DAY_NANOS, !self.parts.iter().any(is_active));
            let part = &mut self.parts[index];
            let is_past = |time: i64| i128::from(time) * tick_nanos <= tomorrow_nanos;
            if let Some(jump) = part.carry.jump.take_if(|jump| all_are_idle && is_past(jump.time)) {
                part.raise(jump.time, clock.delay);
                (self.epoch_morsels, self.has_moved) = (self.epoch_morsels.max(1), true);
            }
            let in_ticks = |part: &Part| {
                let own = execution.readers[part.input].clock.as_ref().filter(|own| !own.processing)?;
                let ticks = i128::from(watermark(part.carry.greatest, own.delay))
                    * i128::from(types::tick_nanos(&own.ty))
                    / tick_nanos;
                Some(if part.carry.greatest == NO_WATERMARK {
                    NO_WATERMARK
                } else {
                    ticks.clamp(i64::MIN.into(), i64::MAX.into()) as i64
                })
            };
            let active = self.parts.iter().filter(|part| is_active(part));
            let own = self.parts[index].watermark;
            let moved = if own == NO_WATERMARK {
                own
            } else {
                own.saturating_add((asked.elapsed().as_nanos() as i128 / tick_nanos) as i64)
            };
            match active
                .filter_map(in_ticks)
                .min()
                .unwrap_or_else(|| self.parts.iter().filter_map(in_ticks).fold(moved, i64::max))
            {
                NO_WATERMARK => return,
                watermark => watermark.saturating_add(clock.delay),
            }
        } else {
            return;
        };
        if self.parts[index].raise(greatest, clock.delay) {
            (self.epoch_morsels, self.has_moved) = (self.epoch_morsels.max(1), true);
        }
    }
}
