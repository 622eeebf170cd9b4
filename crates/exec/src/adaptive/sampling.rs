//! Decides when a step is profiled. The step's running time stands in for hardware counters, which are often absent.
//!
//! A sample is taken at long intervals, and sooner if rows fail a guard or their cost changes. Both intervals are
//! measured in the step's own running time and are in proportion to what a profile takes, which bounds the overhead.
//! After a change of variant there is a pause, which doubles while changes keep coming.

use std::time::{Duration, Instant};

/// The running time and the rows before the first sample. The time alone could all have gone on compiling.
const FIRST_SAMPLE: Duration = Duration::from_millis(2);
const FIRST_SAMPLE_ROWS: usize = 1 << 15;
/// The least interval between samples, as a time and as a multiple of a profile's cost. `ALARMED` applies once the data
/// seems to have changed.
const ROUTINE: (Duration, u32) = (Duration::from_millis(100), 200);
const ALARMED: (Duration, u32) = (Duration::from_millis(5), 60);
/// The factor by which the cost of a row must change for the data to count as changed.
const DRIFT: f64 = 1.5;
const MIN_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_millis(640);
/// Once a variant has lasted this long, the pause returns to its least.
const CALM: Duration = Duration::from_secs(2);

/// The sampling schedule of one step.
#[derive(Default)]
pub struct Sampler {
    pub profiles: u64,
    pub switches: u64,
    is_profiling: bool,
    rows: usize,
    /// The step's running time and batches since the last sample, and the cost of a profile that compiles nothing.
    busy: Duration,
    batches: u32,
    profile_time: Duration,
    /// The nanoseconds that a row takes: lately, and just after the last sample.
    recent: f64,
    usual: f64,
    /// The time of the last change of variant, and the pause after it.
    changed: Option<(Instant, Duration)>,
}

impl Sampler {
    /// Records a batch, and returns true if it should be sampled. The caller must then call [`Sampler::profiled`].
    pub fn wants_sample(&mut self, rows: usize, time: Duration, has_missed: bool, now: Instant) -> bool {
        const SETTLING_BATCHES: u32 = 8;
        self.rows = self.rows.saturating_add(rows);
        if self.is_profiling || self.rows < FIRST_SAMPLE_ROWS {
            return false;
        }
        let cost = time.as_nanos() as f64 / rows as f64;
        (self.busy, self.batches) = (self.busy + time, self.batches.saturating_add(1));
        self.recent += (cost - self.recent) / f64::from(self.batches.min(SETTLING_BATCHES));
        if self.batches <= SETTLING_BATCHES {
            self.usual = self.recent;
        }
        let has_drifted = self.recent > DRIFT * self.usual || self.usual > DRIFT * self.recent;
        let (least, profiles) = if has_missed || has_drifted { ALARMED } else { ROUTINE };
        let interval = if self.profiles == 0 { FIRST_SAMPLE } else { least.max(self.profile_time * profiles) };
        self.is_profiling = self.busy >= interval && self.changed.is_none_or(|(at, pause)| now >= at + pause);
        self.is_profiling
    }

    /// Records that a profile took `time`, and whether it changed the variant.
    pub fn profiled(&mut self, time: Duration, switches: bool, now: Instant) {
        (self.is_profiling, self.busy, self.batches) = (false, Duration::ZERO, 0);
        if switches {
            let pause = self.changed.filter(|(at, _)| now < *at + CALM).map_or(MIN_PAUSE, |(_, pause)| 2 * pause);
            (self.changed, self.switches) = (Some((now, pause.min(MAX_PAUSE))), self.switches + 1);
        } else if self.profiles > 0 {
            // The tuner may have waited for a core, so one slow profile raises the estimate only a little.
            self.profile_time = time.min(2 * self.profile_time + Duration::from_micros(500));
        }
        self.profiles += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates `millis` batches of a millisecond each, and returns the time of each sample.
    fn samples(millis: u64, rows: impl Fn(u64) -> usize, has_missed: bool, switches: bool) -> Vec<u64> {
        let (mut sampler, start, millisecond) = (Sampler::default(), Instant::now(), Duration::from_millis(1));
        let is_sampled = |at: &u64| {
            let now = start + Duration::from_millis(*at);
            let wanted = sampler.wants_sample(rows(*at), millisecond, has_missed, now);
            wanted.then(|| sampler.profiled(millisecond, switches, now)).is_some()
        };
        (0..millis).filter(is_sampled).collect()
    }

    #[test]
    fn steady_data_is_studied_for_under_a_hundredth_of_the_time() {
        let taken = samples(10_000, |_| 100_000, false, false);
        assert!(taken[0] < 3 && (20..100).contains(&taken.len()), "{taken:?}");
    }

    #[test]
    fn a_small_input_is_not_studied() {
        assert!(samples(20, |_| 1000, true, false).is_empty());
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
