//! Keeps a stray time from moving its partition's watermark.
//!
//! A *jump* is a time far ahead of its partition's greatest, or any time while the partition has no greatest. It moves
//! the watermark only when the next time confirms it. A jump that waits for that is in the carry, so the outcome does
//! not depend on where morsels end or on where a job is resumed.

use arrow::array::Array;
use tailrace_exec::batch::chunks;
use tailrace_exec::event_time::Times;
use tailrace_plan::window::NO_WATERMARK;

use crate::source::carry::{Carry, Jump};

pub const DAY_NANOS: i128 = 86_400_000_000_000;

/// An input's rule for jumps. All its lengths are in ticks.
#[derive(Clone, Copy)]
pub struct JumpRule {
    /// How far ahead of the greatest time a row may be without being a jump.
    limit: i64,
    /// How far behind a jump the time that confirms it may be.
    slack: i64,
    /// The longest jump that an equal time confirms. A placeholder such as 9999-12-31 often comes twice in a row.
    longest_repeated: i64,
    /// Whether a jump that is not confirmed is a bad row.
    refuses: bool,
}

/// The outcome of scanning a morsel's times for jumps.
#[derive(Default)]
pub struct JumpScan {
    /// The greatest time before the first row, which that row may have raised by confirming a jump.
    pub before: i64,
    /// The greatest time after the last row.
    pub greatest: i64,
    /// The jump that still waits for confirmation, with its row unless it came before the morsel.
    pub jump: Option<(i64, Option<usize>)>,
    /// The first jump that the next time did not confirm, in the same form.
    pub stray: Option<(i64, Option<usize>)>,
    /// The rows that move the watermark by a time other than their own, or not at all.
    pub overrides: Vec<(usize, Option<i64>)>,
    /// The rows that `max_time_jump` makes bad rows.
    pub refused: Vec<usize>,
    /// Whether the last row will be refused unless the row after the morsel confirms it.
    pub holds_last: bool,
}

/// The row that follows a morsel.
#[derive(Clone, Copy)]
pub enum Following {
    /// The row has not been read.
    Unknown,
    /// The row's time, or `None` if that is NULL or the partition has ended.
    Time(Option<i64>),
}

impl JumpRule {
    pub fn new(max_jump_nanos: Option<i128>, delay: i64, tick_nanos: i64) -> JumpRule {
        let ticks = |nanos: i128| i64::try_from(nanos / i128::from(tick_nanos)).unwrap_or(i64::MAX);
        let limit = max_jump_nanos.map_or(ticks(DAY_NANOS).saturating_add(delay), ticks);
        let longest_repeated = ticks(366 * DAY_NANOS);
        JumpRule { limit, slack: limit.max(delay), longest_repeated, refuses: max_jump_nanos.is_some() }
    }

    fn is_jump(&self, time: i64, greatest: i64) -> bool {
        greatest == NO_WATERMARK || time.saturating_sub(greatest) > self.limit
    }

    fn confirms(&self, next: i64, jump: i64, greatest: i64) -> bool {
        let may_repeat = greatest != NO_WATERMARK && jump.saturating_sub(greatest) <= self.longest_repeated;
        self.is_jump(next, greatest) && next >= jump.saturating_sub(self.slack) && (next != jump || may_repeat)
    }

    /// Returns, for each chunk, whether it has no NULL and no time that is a jump from the one before it.
    pub fn steady_chunks(&self, times: &Times) -> Vec<bool> {
        let is_steady = |(rows, (least, greatest)): (_, &(i64, i64))| {
            let values: &[i64] = &times.values.values()[rows];
            let steps = values.iter().zip(&values[1..]).map(|(time, next)| next.saturating_sub(*time));
            times.values.nulls().is_none()
                && (greatest.saturating_sub(*least) <= self.limit || steps.fold(0, i64::max) <= self.limit)
        };
        chunks(times.values.len()).zip(&times.bounds).map(is_steady).collect()
    }

    /// Scans a morsel's times. Only a chunk that may have a jump is examined row by row.
    pub fn scan(&self, times: &Times, steady: &[bool], carry: &Carry, following: Following) -> JumpScan {
        let jump = carry.jump.map(|jump| (jump.time, None));
        let mut scan = JumpScan { before: carry.greatest, greatest: carry.greatest, jump, ..JumpScan::default() };
        let count = times.values.len();
        for ((rows, (_, high)), is_steady) in chunks(count).zip(&times.bounds).zip(steady) {
            let farthest_step = if *is_steady { times.values.value(rows.start) } else { *high };
            if scan.jump.is_none() && !self.is_jump(farthest_step, scan.greatest) {
                scan.greatest = scan.greatest.max(*high);
                continue;
            }
            for (row, time) in rows.filter_map(|row| Some((row, times.get(row)?))) {
                self.step(&mut scan, row, time, || match row + 1 < count {
                    true => Following::Time(times.get(row + 1)),
                    false => following,
                });
            }
        }
        scan
    }

    fn step(&self, scan: &mut JumpScan, row: usize, time: i64, following: impl FnOnce() -> Following) {
        match scan.jump.take() {
            Some((jump, jump_row)) if self.confirms(time, jump, scan.greatest) => {
                // The jump counts from just before the row that confirms it, so that this row may be late by it.
                scan.greatest = scan.greatest.max(jump);
                match row.checked_sub(1) {
                    None => scan.before = scan.greatest,
                    previous if previous == jump_row => _ = scan.overrides.pop(),
                    Some(previous) => scan.overrides.push((previous, Some(jump))),
                }
            }
            // An equal time replaces the jump, and proves neither that it is right nor that it is a stray.
            Some((jump, _)) if jump == time => {}
            stray => scan.stray = scan.stray.or(stray),
        }
        if !self.is_jump(time, scan.greatest) {
            scan.greatest = scan.greatest.max(time);
            return;
        }
        scan.overrides.push((row, None));
        if self.refuses && scan.greatest != NO_WATERMARK {
            match following() {
                Following::Time(Some(next)) if self.confirms(next, time, scan.greatest) => {}
                Following::Time(_) => return scan.refused.push(row),
                Following::Unknown => return scan.holds_last = true,
            }
        }
        scan.jump = Some((time, Some(row)));
    }

    /// Treats the last jump of an ended partition as the next time of its input's discovery partition, so that
    /// partitions of one row each confirm each other. Returns the time that the discovery partition has reached.
    pub fn hand_over(&self, jump: Jump, discovery: &mut Carry) -> i64 {
        let earlier =
            discovery.jump.take().filter(|earlier| self.confirms(jump.time, earlier.time, discovery.greatest));
        let greatest = earlier.map_or(discovery.greatest, |earlier| earlier.time.max(discovery.greatest));
        if self.is_jump(jump.time, greatest) {
            discovery.jump = Some(jump);
            return greatest;
        }
        greatest.max(jump.time)
    }
}
