//! What a step of a running job has done so far, for `EXPLAIN ANALYZE` and `system.queries`.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tailrace_common::error::counted;
use tailrace_common::text::size::show_bytes;

/// The totals of one step, over all workers.
#[derive(Default)]
pub struct Metrics {
    rows_in: AtomicU64,
    rows_out: AtomicU64,
    nanos: AtomicU64,
    bytes: AtomicU64,
    peak_bytes: AtomicU64,
    spilled_bytes: AtomicU64,
    /// For each thing that is chosen at run time, the choice and its reason.
    choices: Mutex<Vec<(&'static str, String)>>,
}

impl Metrics {
    /// Counts a piece of work.
    pub fn count(&self, rows_in: usize, rows_out: usize, time: Duration) {
        self.rows_in.fetch_add(rows_in as u64, Relaxed);
        self.rows_out.fetch_add(rows_out as u64, Relaxed);
        self.nanos.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    /// Records that the step's state has grown, or shrunk.
    pub fn grow(&self, bytes: i64) {
        let before = self.bytes.fetch_add(bytes as u64, Relaxed);
        self.peak_bytes.fetch_max(before.wrapping_add_signed(bytes), Relaxed);
    }

    /// Counts what has been written to disk.
    pub fn spill(&self, bytes: usize) {
        self.spilled_bytes.fetch_add(bytes as u64, Relaxed);
    }

    /// Records the latest choice for `what`, with its reason.
    pub fn choose(&self, what: &'static str, choice: String) {
        let mut choices = self.choices.lock().unwrap_or_else(PoisonError::into_inner);
        match choices.iter_mut().find(|(known, _)| *known == what) {
            Some((_, earlier)) => *earlier = choice,
            None => choices.push((what, choice)),
        }
    }

    /// Returns the bytes that the step holds now, and those that it has written to disk.
    pub fn bytes(&self) -> (u64, u64) {
        (self.bytes.load(Relaxed), self.spilled_bytes.load(Relaxed))
    }

    /// Returns the rows that have gone in, and those that have come out.
    pub fn rows(&self) -> (u64, u64) {
        (self.rows_in.load(Relaxed), self.rows_out.load(Relaxed))
    }

    /// Returns the step's counts, for [`Metrics::add`].
    pub fn counts(&self) -> [u64; 5] {
        [&self.rows_in, &self.rows_out, &self.nanos, &self.bytes, &self.spilled_bytes].map(|count| count.load(Relaxed))
    }

    /// Adds the change in the counts of the same step in another process. A count that has fallen wraps round.
    pub fn add(&self, [rows_in, rows_out, nanos, bytes, spilled_bytes]: [u64; 5]) {
        self.count(rows_in as usize, rows_out as usize, Duration::from_nanos(nanos));
        self.grow(bytes as i64);
        self.spill(spilled_bytes as usize);
    }

    /// Returns a line for each thing that has been chosen.
    pub fn choices(&self) -> Vec<String> {
        let choices = self.choices.lock().unwrap_or_else(PoisonError::into_inner);
        choices.iter().map(|(what, choice)| format!("{what}: {choice}")).collect()
    }

    fn totals(&self) -> String {
        let [rows_in, rows_out, nanos, peak, spilled] =
            [&self.rows_in, &self.rows_out, &self.nanos, &self.peak_bytes, &self.spilled_bytes]
                .map(|n| n.load(Relaxed));
        let mut parts = vec![format!("{} in, {rows_out} out", counted(rows_in, "row"))];
        parts.push(format!("{:.1} ms", nanos as f64 / 1e6));
        parts.extend((peak > 0).then(|| format!("memory {} at most", show_bytes(peak))));
        parts.extend((spilled > 0).then(|| format!("{} spilled", show_bytes(spilled))));
        parts.join("; ")
    }
}

/// A line of a job's description.
#[derive(Clone)]
pub struct PlanLine {
    /// The line's text, with its indent.
    pub text: String,
    /// The metrics of the step that the line stands for, if any.
    pub metrics: Option<Arc<Metrics>>,
}

impl PlanLine {
    /// Returns the line's text with the step's totals, and then a line for each choice.
    pub fn analysed(&self) -> Vec<String> {
        let Some(metrics) = &self.metrics else { return vec![self.text.clone()] };
        let indent = &self.text[..self.text.len() - self.text.trim_start().len()];
        let choices = metrics.choices().into_iter().map(|choice| format!("{indent}  ~ {choice}"));
        [format!("{}  [{}]", self.text, metrics.totals())].into_iter().chain(choices).collect()
    }
}
