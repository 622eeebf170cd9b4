//! When a step is profiled. Its time stands in for hardware counters, which are often absent.
//!
//! A sample is taken at long intervals, and sooner if rows fail a guard or their cost moves. Both
//! intervals are in the step's own time and in proportion to what a study takes, which bounds the
//! cost of watching. After a change there is a pause, which doubles while changes keep coming.

use std::time::{Duration, Instant};

const FIRST_SAMPLE: Duration = Duration::from_millis(2);
/// The least time between samples, and the least in studies: as a rule, and when something has changed.
const ROUTINE: (Duration, u32) = (Duration::from_millis(100), 200);
const ALARMED: (Duration, u32) = (Duration::from_millis(5), 60);
/// The factor by which the cost of a row must move.
const DRIFT: f64 = 1.5;
const LEAST_PAUSE: Duration = Duration::from_millis(20);
const MOST_PAUSE: Duration = Duration::from_millis(640);
/// A change that has lasted this long ends the doubling.
const CALM: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Pace {
    pub studies: u64,
    pub switches: u64,
    is_studying: bool,
    /// The step's time and its frames since the last sample, and what a study takes when it compiles nothing.
    busy: Duration,
    frames: u32,
    study_time: Duration,
    /// The nanoseconds of a row, lately and soon after the last sample.
    recent: f64,
    usual: f64,
    /// The last change, and the pause after it.
    changed: Option<(Instant, Duration)>,
}

impl Pace {
    /// Notes a frame. If it says yes, [`Pace::studied`] must follow.
    pub fn wants_sample(&mut self, rows: usize, time: Duration, has_missed: bool, now: Instant) -> bool {
        const SETTLING_FRAMES: u32 = 8;
        if self.is_studying {
            return false;
        }
        let cost = time.as_nanos() as f64 / rows as f64;
        (self.busy, self.frames) = (self.busy + time, self.frames.saturating_add(1));
        self.recent += (cost - self.recent) / f64::from(self.frames.min(SETTLING_FRAMES));
        if self.frames <= SETTLING_FRAMES {
            self.usual = self.recent;
        }
        let has_drifted = self.recent > DRIFT * self.usual || self.usual > DRIFT * self.recent;
        let (least, studies) = if has_missed || has_drifted { ALARMED } else { ROUTINE };
        let interval = if self.studies == 0 { FIRST_SAMPLE } else { least.max(self.study_time * studies) };
        self.is_studying = self.busy >= interval && self.changed.is_none_or(|(at, pause)| now >= at + pause);
        self.is_studying
    }

    pub fn studied(&mut self, time: Duration, switches: bool, now: Instant) {
        (self.is_studying, self.busy, self.frames) = (false, Duration::ZERO, 0);
        if switches {
            let pause = self.changed.filter(|(at, _)| now < *at + CALM).map_or(LEAST_PAUSE, |(_, pause)| 2 * pause);
            (self.changed, self.switches) = (Some((now, pause.min(MOST_PAUSE))), self.switches + 1);
        } else if self.studies > 0 {
            // The tuner may have waited for a core, so one long study counts for little.
            self.study_time = time.min(2 * self.study_time + Duration::from_micros(500));
        }
        self.studies += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs frames of a millisecond for so many. Gives when each sample was taken.
    fn samples(millis: u64, rows: impl Fn(u64) -> usize, has_missed: bool, switches: bool) -> Vec<u64> {
        let (mut pace, start, millisecond) = (Pace::default(), Instant::now(), Duration::from_millis(1));
        let is_sampled = |at: &u64| {
            let now = start + Duration::from_millis(*at);
            let wanted = pace.wants_sample(rows(*at), millisecond, has_missed, now);
            wanted.then(|| pace.studied(millisecond, switches, now)).is_some()
        };
        (0..millis).filter(is_sampled).collect()
    }

    #[test]
    fn steady_data_is_studied_for_under_a_hundredth_of_the_time() {
        let taken = samples(10_000, |_| 1000, false, false);
        assert!(taken[0] < 3 && (20..100).contains(&taken.len()), "{taken:?}");
    }

    #[test]
    fn a_change_in_cost_brings_the_next_sample_forward() {
        let last = *samples(2000, |_| 1000, false, false).last().unwrap();
        let taken = samples(3000, |at| if at > last + 70 { 300 } else { 1000 }, false, false);
        assert!(taken.iter().any(|at| (last + 70..last + 80).contains(at)), "{taken:?}");
    }

    #[test]
    fn data_that_keeps_flipping_is_followed_ever_more_slowly_but_within_a_second() {
        let taken = samples(60_000, |_| 1000, true, true);
        assert!(taken.len() < 110 && taken.windows(2).all(|two| two[1] - two[0] < 1000), "{taken:?}");
    }
}
