//! What windows need to know of a time zone's clock: how it is offset from UTC, and how far it jumps.

use tailrace_common::zone::Zone;

/// The offsets are sampled from 1970 to 2038. Daylight saving time lasts longer than the step between samples.
const SAMPLE_STEP_SECONDS: i64 = 61 * 86_400;
const SAMPLES: i64 = 408;
const SAMPLES_PER_YEAR: usize = 6;

/// The offsets that a zone has had over the years, in ticks.
pub struct Offsets(Vec<i64>);

impl Offsets {
    pub fn of(zone: Zone, ticks_per_second: i64) -> Offsets {
        Offsets((0..SAMPLES).map(|at| zone.offset_at(at * SAMPLE_STEP_SECONDS) * ticks_per_second).collect())
    }

    fn jumps(&self) -> impl Iterator<Item = i64> {
        self.0.windows(2).map(|pair| pair[1] - pair[0])
    }

    /// Returns true if the clock only jumps by multiples of `length`. The instants at which it shows a multiple of that
    /// length are then evenly spaced.
    pub fn jump_by_multiples_of(&self, length: i64) -> bool {
        self.jumps().all(|jump| jump % length == 0)
    }

    /// Returns the most time that the clock skips at once.
    pub fn longest_skip(&self) -> i64 {
        self.jumps().fold(0, i64::max)
    }

    /// Returns the most time that the clock repeats at once.
    pub fn longest_repeat(&self) -> i64 {
        -self.jumps().fold(0, i64::min)
    }

    /// Returns the offset of the zone's present standard time.
    pub fn standard(&self) -> i64 {
        self.0.iter().rev().take(SAMPLES_PER_YEAR).copied().min().unwrap_or(0)
    }
}

/// Returns the first instant at which a zone's clock shows a local time. If the clock skips that time, returns the
/// instant of the skip.
pub fn first_reached(zone: Zone, local: i64, ticks_per_second: i64) -> i64 {
    let seconds = local.div_euclid(ticks_per_second);
    let mut after = zone.to_utc(seconds);
    let offset = zone.offset_at(after);
    if after + offset == seconds {
        return local - offset * ticks_per_second;
    }
    let mut before = seconds - offset;
    while after - before > 1 {
        let middle = before.midpoint(after);
        if zone.offset_at(middle) == offset { after = middle } else { before = middle }
    }
    after * ticks_per_second
}
