//! The account of rows that were not used, so that none is dropped in silence.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_common::error::{Printable, counted};
use tailrace_common::text::interval::show_nanos;
use tailrace_exec::stages::Rejection;

/// The kinds of rows that are counted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Late,
    PartlyLate,
    NoTime,
    Skipped,
}

impl Kind {
    pub fn of(reason: &Rejection) -> Kind {
        match reason {
            Rejection::Late { wholly: true, .. } => Kind::Late,
            Rejection::Late { .. } => Kind::PartlyLate,
            Rejection::NoTime => Kind::NoTime,
            Rejection::Failed(_) => Kind::Skipped,
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Tally {
    pub rows: u64,
    /// The first row's position in the input, and what is said of it.
    first: Option<((u64, usize), String)>,
    /// The watermark delay that would have kept all these rows.
    delay_nanos: u64,
}

impl Tally {
    /// Counts a row.
    pub fn count(&mut self, position: (u64, usize), behind_nanos: i128, describe: impl FnOnce() -> String) {
        let first = self.first.as_ref().is_none_or(|(first, _)| position < *first).then(|| (position, describe()));
        self.merge(Tally { rows: 1, first, delay_nanos: behind_nanos.clamp(0, u64::MAX.into()) as u64 });
    }

    pub fn merge(&mut self, Tally { rows, first, delay_nanos }: Tally) {
        (self.rows, self.delay_nanos) = (self.rows + rows, self.delay_nanos.max(delay_nanos));
        self.first = self.first.take().into_iter().chain(first).min_by_key(|(position, _)| *position);
    }
}

/// What a statement has read, and what it could not use. The jobs of a statement share one.
#[derive(Default)]
pub struct Report {
    /// The rows read so far.
    pub rows_read: AtomicU64,
    /// How much of [`Report::total_bytes`] has been read.
    pub bytes_read: AtomicU64,
    /// The size of the inputs that have one.
    pub total_bytes: AtomicU64,
    /// Whether some input has no known size.
    pub open_ended: AtomicBool,
    tallies: Mutex<[Tally; 4]>,
}

impl Report {
    /// Has `add` count some rows. If they are the first of their kind, returns what was said of the first.
    pub(crate) fn tally(&self, kind: Kind, add: impl FnOnce(&mut Tally)) -> Option<String> {
        let tally = &mut self.tallies.lock()[kind as usize];
        let is_first = tally.rows == 0;
        add(tally);
        tally.first.as_ref().filter(|_| is_first).map(|(_, description)| description.clone())
    }

    /// Its tallies for a checkpoint, less so many rows of each kind that came after it.
    pub(crate) fn save(&self, later: [u64; 4]) -> [Tally; 4] {
        let tallies = self.tallies.lock();
        std::array::from_fn(|kind| match tallies[kind].rows - later[kind] {
            0 => Tally::default(),
            rows => {
                let first = tallies[kind].first.clone().map(|(_, description)| ((0, 0), description));
                Tally { rows, first, ..tallies[kind] }
            }
        })
    }

    pub(crate) fn restore(&self, tallies: &[Tally; 4]) {
        self.tallies.lock().clone_from(tallies);
    }

    /// The rows that were not used at all.
    pub fn rejected_rows(&self) -> u64 {
        let tallies = self.tallies.lock();
        [Kind::Late, Kind::NoTime, Kind::Skipped].into_iter().map(|kind| tallies[kind as usize].rows).sum()
    }

    /// Those of them that were late.
    pub fn late_rows(&self) -> u64 {
        self.tallies.lock()[Kind::Late as usize].rows
    }

    /// The share of the input that has been read, if its size is known.
    pub fn fraction_read(&self) -> Option<f64> {
        let total =
            Some(self.total_bytes.load(Relaxed)).filter(|total| *total > 0 && !self.open_ended.load(Relaxed))?;
        Some((self.bytes_read.load(Relaxed) as f64 / total as f64).min(1.0))
    }

    /// About how many rows the statement will read. If its size is unknown, that is many times as many as it has.
    pub(crate) fn expected_rows(&self) -> f64 {
        let share = self.fraction_read().filter(|share| *share > 0.0).unwrap_or(1.0 / 32.0);
        self.rows_read.load(Relaxed) as f64 / share
    }

    /// For each kind of row that was not used in full: its name, how many there were, and the first.
    pub fn tallies(&self) -> Vec<(&'static str, u64, String)> {
        let tally = |(name, tally): (_, &Tally)| Some((name, tally.rows, tally.first.as_ref()?.1.clone()));
        ["late", "partly late", "no time", "skipped"]
            .into_iter()
            .zip(self.tallies.lock().iter())
            .filter_map(tally)
            .collect()
    }

    /// A sentence for each kind of row that was not used in full.
    pub fn warnings(&self) -> Vec<String> {
        let kinds = [Kind::Late, Kind::PartlyLate, Kind::NoTime, Kind::Skipped];
        let sentence = |(kind, tally): (Kind, &Tally)| {
            let count = match kind {
                Kind::Late => counted(tally.rows, "late row"),
                Kind::PartlyLate => {
                    format!("{} counted in only some windows, the others having closed", counted(tally.rows, "row"))
                }
                Kind::NoTime => format!("{} without a time, in no window", counted(tally.rows, "row")),
                Kind::Skipped => format!("{} skipped", counted(tally.rows, "row")),
            };
            let mut sentence = format!("{count}. The first is {}", Printable(&tally.first.as_ref()?.1));
            if tally.delay_nanos > 0 {
                sentence += &format!(
                    ". A watermark delay of {} would have kept them all",
                    show_nanos(tally.delay_nanos.into())
                );
            }
            Some(sentence)
        };
        kinds.into_iter().zip(self.tallies.lock().iter()).filter_map(sentence).collect()
    }
}
