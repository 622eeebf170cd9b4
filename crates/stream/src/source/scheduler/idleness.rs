//! Moves watermarks without rows: by processing time, for idle partitions, and for partitions that have yet to appear.
//! Also finds a silent partition that holds results back, so that the user can be told.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace_common::types;
use tailrace_exec::event_time::{now, watermark};
use tailrace_plan::source::PartitionKind;
use tailrace_plan::window::NO_WATERMARK;

use super::{Scheduler, SchedulerContext, SchedulerState};
use crate::source::jumps::DAY_NANOS;
use crate::source::partition::TrackedPartition;
use crate::source::scan::Clock;

/// How long a silent partition holds results back before the user is told.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// The interval between searches for such a partition grows by this much with each partition.
const SEARCH_TIME: Duration = Duration::from_micros(100);

fn is_active(partition: &TrackedPartition) -> bool {
    !partition.is_idle && !partition.has_ended() && partition.kind != PartitionKind::Discovery
}

impl Scheduler {
    /// Returns the name of a partition that has long been silent while another is ahead of it, once for each.
    pub fn laggard(&self) -> Option<Arc<str>> {
        let context = &self.context;
        let SchedulerState { partitions, searched, .. } = &mut *self.state.lock();
        if searched.elapsed() < SEARCH_TIME * partitions.len() as u32 {
            return None;
        }
        *searched = Instant::now();
        let timed = |partition: &&mut TrackedPartition| {
            context.scans[partition.input].clock.is_some()
                && !partition.has_ended()
                && partition.kind != PartitionKind::Discovery
        };
        let ahead = partitions.iter_mut().filter(timed).map(|partition| partition.watermark).max()?;
        let partition = partitions.iter_mut().filter(timed).min_by_key(|partition| partition.watermark)?;
        let holds_back =
            partition.watermark < ahead && partition.silent.is_some_and(|(since, _)| since.elapsed() > LONGEST_WAIT);
        (holds_back && !std::mem::replace(&mut partition.reported, true)).then(|| partition.name.clone())
    }
}

impl SchedulerState {
    /// Moves each discovery partition up to the slowest partition of its input, or to the furthest if all have ended.
    /// Returns true if one has moved.
    pub(super) fn advance_discovery(&mut self, context: &SchedulerContext) -> bool {
        let mut has_moved = false;
        for discovery in (0..self.partitions.len())
            .filter(|index| self.partitions[*index].kind == PartitionKind::Discovery)
            .collect::<Vec<_>>()
        {
            let input = self.partitions[discovery].input;
            let others = || {
                self.partitions
                    .iter()
                    .filter(|partition| partition.input == input && partition.kind != PartitionKind::Discovery)
            };
            let slowest =
                others().filter(|partition| !partition.has_ended()).map(|partition| partition.carry.greatest).min();
            let greatest = slowest.or_else(|| others().map(|partition| partition.carry.greatest).max());
            let Some((greatest, clock)) = greatest.zip(context.scans[input].clock.as_ref()) else { continue };
            if self.partitions[discovery].raise(greatest, clock.delay) {
                (self.partitions[discovery].carry.jump, has_moved) = (None, true);
            }
            // Once all have ended, a jump that was the last row of one may be confirmed by that of another.
            for index in (0..self.partitions.len()).filter(|index| slowest.is_none() && *index != discovery) {
                let partition = &mut self.partitions[index];
                if let Some(jump) = partition.carry.jump.take_if(|_| partition.input == input) {
                    let has_other_rows = partition.carry.greatest_line > 0;
                    self.partitions[discovery].carry.jump.take_if(|_| has_other_rows);
                    let greatest = clock.jumps.hand_over(jump, &mut self.partitions[discovery].carry);
                    has_moved |= self.partitions[discovery].raise(greatest, clock.delay);
                }
            }
        }
        has_moved
    }

    /// Records that some partitions have no rows. With processing time, or once they are idle, their watermarks still
    /// move.
    pub(super) fn wait_on(&mut self, indexes: &[usize], context: &SchedulerContext) {
        let instant = Instant::now();
        let mut idle = vec![];
        for index in indexes.iter().copied() {
            let partition = &mut self.partitions[index];
            let scan = &context.scans[partition.input];
            let (since, asked) = partition.silent.unwrap_or((instant, instant));
            partition.silent = Some((since, instant));
            let Some(clock) = &scan.clock else { continue };
            partition.is_idle = scan.idle_timeout.is_some_and(|timeout| instant - since >= timeout);
            let input = partition.input;
            let is_discovery = partition.kind == PartitionKind::Discovery;
            let is_idle = partition.is_idle;
            let is_open = |partition: &TrackedPartition| {
                partition.input == input && partition.kind != PartitionKind::Discovery && !partition.has_ended()
            };
            if is_discovery && self.partitions.iter().any(is_open) {
                continue;
            } else if clock.processing {
                self.raise(index, now(), clock.delay);
            } else if is_idle && self.in_flight.iter().all(|(partition, ..)| *partition != index) {
                idle.push((index, clock, instant - asked));
            }
        }
        if !idle.is_empty() {
            self.move_idle(&idle, context);
        }
    }

    /// Moves idle partitions up to the slowest that is not idle. If there is none, the wall clock moves them all. Each
    /// comes with its clock, and the time since it was last moved.
    fn move_idle(&mut self, idle: &[(usize, &Clock, Duration)], context: &SchedulerContext) {
        let tick_nanos = |clock: &Clock| i128::from(types::tick_nanos(&clock.ty));
        // No row may ever come to confirm a last jump. Once all partitions are idle it counts, unless it is in the
        // future.
        let tomorrow_nanos = i128::from(now()) * 1000 + DAY_NANOS;
        let all_are_idle = !self.partitions.iter().any(is_active);
        for (index, clock, _) in idle.iter().filter(|_| all_are_idle) {
            let jump = &mut self.partitions[*index].carry.jump;
            if let Some(jump) = jump.take_if(|jump| i128::from(jump.time) * tick_nanos(clock) <= tomorrow_nanos) {
                self.raise(*index, jump.time, clock.delay);
                (self.epoch_morsels, self.has_moved) = (self.epoch_morsels.max(1), true);
            }
        }
        // A partition with no watermark gives `Some(None)`, which is less than any time.
        let watermark_nanos = |partition: &TrackedPartition| {
            let clock = context.scans[partition.input].clock.as_ref().filter(|clock| !clock.processing)?;
            let nanos = i128::from(watermark(partition.carry.greatest, clock.delay)) * tick_nanos(clock);
            Some((partition.carry.greatest != NO_WATERMARK).then_some(nanos))
        };
        let slowest = self.partitions.iter().filter(|partition| is_active(partition)).filter_map(watermark_nanos).min();
        let target = slowest.or_else(|| self.partitions.iter().filter_map(watermark_nanos).max()).flatten();
        for (index, clock, elapsed) in idle {
            let ticks = |nanos: i128| (nanos / tick_nanos(clock)).clamp(i64::MIN.into(), i64::MAX.into()) as i64;
            let moved = Some(self.partitions[*index].watermark)
                .filter(|watermark| slowest.is_none() && *watermark != NO_WATERMARK)
                .map(|watermark| watermark.saturating_add(ticks(elapsed.as_nanos() as i128)));
            if let Some(watermark) = target.map(ticks).max(moved).filter(|watermark| *watermark != NO_WATERMARK) {
                self.raise(*index, watermark.saturating_add(clock.delay), clock.delay);
            }
        }
    }

    /// Moves a partition's greatest time forward without a row, and has the epoch end if it has moved.
    fn raise(&mut self, index: usize, greatest: i64, delay: i64) {
        if self.partitions[index].raise(greatest, delay) {
            (self.epoch_morsels, self.has_moved) = (self.epoch_morsels.max(1), true);
        }
    }
}
