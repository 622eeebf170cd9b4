//! Watermarks that move with no row: by processing time, when a partition is idle, and for partitions yet to appear.
//! A silent partition whose watermark does not move is named to the user.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace_common::types;
use tailrace_exec::event_time::{now, watermark};
use tailrace_plan::source::PartitionKind;
use tailrace_plan::window::NO_WATERMARK;

use super::{Feed, State};
use crate::execution::{Clock, Execution};
use crate::source::morsel::DAY_NANOS;
use crate::source::partition::Part;

/// How long a silent partition holds results back before the user is told.
const PATIENCE: Duration = Duration::from_secs(10);
/// The time from one search for such a partition to the next grows by this much with each partition.
const SEARCH_TIME: Duration = Duration::from_micros(100);

fn is_active(part: &Part) -> bool {
    !part.is_idle && !part.has_ended() && part.kind != PartitionKind::Discovery
}

impl Feed {
    /// A partition, not named before, that has long been silent while another is ahead of it.
    pub fn laggard(&self, execution: &Execution) -> Option<Arc<str>> {
        let State { parts, searched, .. } = &mut *self.state.lock();
        if searched.elapsed() < SEARCH_TIME * parts.len() as u32 {
            return None;
        }
        *searched = Instant::now();
        let timed = |part: &&mut Part| {
            execution.readers[part.input].clock.is_some() && !part.has_ended() && part.kind != PartitionKind::Discovery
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
        for scout in (0..self.parts.len())
            .filter(|index| self.parts[*index].kind == PartitionKind::Discovery)
            .collect::<Vec<_>>()
        {
            let input = self.parts[scout].input;
            let others =
                || self.parts.iter().filter(|part| part.input == input && part.kind != PartitionKind::Discovery);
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

    /// Notes that some partitions have nothing. By processing time, or once idle, their watermarks move on all the same.
    pub(super) fn wait_on(&mut self, indexes: &[usize], execution: &Execution) {
        let (instant, mut idle) = (Instant::now(), vec![]);
        for index in indexes.iter().copied() {
            let part = &mut self.parts[index];
            let (reader, (since, asked)) = (&execution.readers[part.input], part.silent.unwrap_or((instant, instant)));
            part.silent = Some((since, instant));
            let Some(clock) = &reader.clock else { continue };
            part.is_idle = reader.idle_timeout.is_some_and(|timeout| instant - since >= timeout);
            let (input, is_scout, is_idle) = (part.input, part.kind == PartitionKind::Discovery, part.is_idle);
            let is_open =
                |part: &Part| part.input == input && part.kind != PartitionKind::Discovery && !part.has_ended();
            if is_scout && self.parts.iter().any(is_open) {
                continue;
            } else if clock.processing {
                self.raise(index, now(), clock.delay);
            } else if is_idle && self.unsettled.iter().all(|(part, ..)| *part != index) {
                idle.push((index, clock, instant - asked));
            }
        }
        if !idle.is_empty() {
            self.move_idle(&idle, execution);
        }
    }

    /// Has idle partitions keep up with the slowest that is not idle. If there is none, the clock moves them all.
    /// Each comes with its clock, and the time since it was last moved.
    fn move_idle(&mut self, idle: &[(usize, &Clock, Duration)], execution: &Execution) {
        let tick_nanos = |clock: &Clock| i128::from(types::tick_nanos(&clock.ty));
        // No row may ever come to confirm a last time. Once all are idle that counts, unless it lies in the future.
        let (tomorrow_nanos, all_are_idle) = (i128::from(now()) * 1000 + DAY_NANOS, !self.parts.iter().any(is_active));
        for (index, clock, _) in idle.iter().filter(|_| all_are_idle) {
            let jump = &mut self.parts[*index].carry.jump;
            if let Some(jump) = jump.take_if(|jump| i128::from(jump.time) * tick_nanos(clock) <= tomorrow_nanos) {
                self.raise(*index, jump.time, clock.delay);
                (self.epoch_morsels, self.has_moved) = (self.epoch_morsels.max(1), true);
            }
        }
        // A partition with no watermark gives `Some(None)`, which is less than any time.
        let watermark_nanos = |part: &Part| {
            let clock = execution.readers[part.input].clock.as_ref().filter(|clock| !clock.processing)?;
            let nanos = i128::from(watermark(part.carry.greatest, clock.delay)) * tick_nanos(clock);
            Some((part.carry.greatest != NO_WATERMARK).then_some(nanos))
        };
        let slowest = self.parts.iter().filter(|part| is_active(part)).filter_map(watermark_nanos).min();
        let target = slowest.or_else(|| self.parts.iter().filter_map(watermark_nanos).max()).flatten();
        for (index, clock, elapsed) in idle {
            let ticks = |nanos: i128| (nanos / tick_nanos(clock)).clamp(i64::MIN.into(), i64::MAX.into()) as i64;
            let moved = Some(self.parts[*index].watermark)
                .filter(|watermark| slowest.is_none() && *watermark != NO_WATERMARK)
                .map(|watermark| watermark.saturating_add(ticks(elapsed.as_nanos() as i128)));
            if let Some(watermark) = target.map(ticks).max(moved).filter(|watermark| *watermark != NO_WATERMARK) {
                self.raise(*index, watermark.saturating_add(clock.delay), clock.delay);
            }
        }
    }

    /// Moves a partition's greatest time on with no row, so that the epoch ends if it has moved.
    fn raise(&mut self, index: usize, greatest: i64, delay: i64) {
        if self.parts[index].raise(greatest, delay) {
            (self.epoch_morsels, self.has_moved) = (self.epoch_morsels.max(1), true);
        }
    }
}
