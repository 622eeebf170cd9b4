//! Counts the rows that a statement has read and those that it could not use, so that none is dropped in silence.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_common::error::{Printable, counted};
use tailrace_common::text::interval::show_nanos;
use tailrace_exec::stages::Rejection;

/// The kinds of rejected rows, which are counted separately.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RejectionKind {
    Late,
    PartlyLate,
    NoTime,
    Skipped,
}

impl RejectionKind {
    pub fn of(reason: &Rejection) -> RejectionKind {
        match reason {
            Rejection::Late { wholly: true, .. } => RejectionKind::Late,
            Rejection::Late { .. } => RejectionKind::PartlyLate,
            Rejection::NoTime => RejectionKind::NoTime,
            Rejection::Failed(_) => RejectionKind::Skipped,
        }
    }
}

/// The count of one kind of rejected rows.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Tally {
    pub rows: u64,
    /// The position of the first such row in the input, and its description.
    first: Option<((u64, usize), String)>,
    /// The watermark delay that would have kept all these rows.
    delay_nanos: u64,
}

impl Tally {
    /// Counts a row that was `behind_nanos` behind its partition. `describe` is called only if the row is the first.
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
    /// The number of rows read so far.
    pub rows_read: AtomicU64,
    /// How much of [`Report::total_bytes`] has been read.
    pub bytes_read: AtomicU64,
    /// The total size of the inputs whose size is known.
    pub total_bytes: AtomicU64,
    /// Whether some input has no known size.
    pub open_ended: AtomicBool,
    tallies: Mutex<[Tally; 4]>,
}

impl Report {
    /// Lets `add` count some rows. If they are the first of their kind, returns the description of the first.
    pub(crate) fn tally(&self, kind: RejectionKind, add: impl FnOnce(&mut Tally)) -> Option<String> {
        let tally = &mut self.tallies.lock()[kind as usize];
        let is_first = tally.rows == 0;
        add(tally);
        tally.first.as_ref().filter(|_| is_first).map(|(_, description)| description.clone())
    }

    /// Returns the tallies for a checkpoint, without the `later` rows of each kind that came after its cut.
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

    /// Returns the number of rows that were not used at all.
    pub fn rejected_rows(&self) -> u64 {
        let tallies = self.tallies.lock();
        [RejectionKind::Late, RejectionKind::NoTime, RejectionKind::Skipped]
            .into_iter()
            .map(|kind| tallies[kind as usize].rows)
            .sum()
    }

    /// Returns the number of rows that were not used because they were late.
    pub fn late_rows(&self) -> u64 {
        self.tallies.lock()[RejectionKind::Late as usize].rows
    }

    /// Returns the share of the input that has been read, if its size is known.
    pub fn fraction_read(&self) -> Option<f64> {
        let total =
            Some(self.total_bytes.load(Relaxed)).filter(|total| *total > 0 && !self.open_ended.load(Relaxed))?;
        Some((self.bytes_read.load(Relaxed) as f64 / total as f64).min(1.0))
    }

    /// Estimates how many rows the statement will read. If the input's size is unknown, it assumes many more to come.
    pub(crate) fn expected_rows(&self) -> f64 {
        let share = self.fraction_read().filter(|share| *share > 0.0).unwrap_or(1.0 / 32.0);
        self.rows_read.load(Relaxed) as f64 / share
    }

    /// Returns, for each kind of rejected row that has occurred: its name, its count, and a description of the first.
    pub fn tallies(&self) -> Vec<(&'static str, u64, String)> {
        let tally = |(name, tally): (_, &Tally)| Some((name, tally.rows, tally.first.as_ref()?.1.clone()));
        ["late", "partly late", "no time", "skipped"]
            .into_iter()
            .zip(self.tallies.lock().iter())
            .filter_map(tally)
            .collect()
    }

    /// Returns a sentence for each kind of rejected row that has occurred.
    pub fn warnings(&self) -> Vec<String> {
        let kinds = [RejectionKind::Late, RejectionKind::PartlyLate, RejectionKind::NoTime, RejectionKind::Skipped];
        let sentence = |(kind, tally): (RejectionKind, &Tally)| {
            let count = match kind {
                RejectionKind::Late => counted(tally.rows, "late row"),
                RejectionKind::PartlyLate => {
                    format!("{} counted in only some windows, the others having closed", counted(tally.rows, "row"))
                }
                RejectionKind::NoTime => format!("{} without a time, in no window", counted(tally.rows, "row")),
                RejectionKind::Skipped => format!("{} skipped", counted(tally.rows, "row")),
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
