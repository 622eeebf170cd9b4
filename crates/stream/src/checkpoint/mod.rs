//! Checkpoints: all that a job needs to carry on after an epoch, with any number of workers.
//!
//! At the epoch's seal the feed notes where each partition stands. Every worker then sends its open
//! panes to their owners, so all state is in operators. Each hands in what its [`Journal`] has, and a
//! barrier in the outbox tells the reader when all have. No worker waits for another, or for the disk.

mod journal;
mod manifest;
mod restore;
mod segment;

use std::sync::Arc;

use parking_lot::Mutex;
use tailrace_plan::Result;
use tailrace_plan::window::FINAL_WATERMARK;
use tailrace_storage::Store;

use self::journal::Handed;
pub use self::journal::{Journal, Ledger};
pub use self::manifest::Manifest;
pub use self::restore::{restore, restore_output};
use crate::execution::Execution;
use crate::finish::Finish;
use crate::operator::Station;
use crate::part::{Part, Reading, Receipts};
use crate::report::{Kind, Tally};

/// Where a job's state is kept.
#[derive(Clone)]
pub struct Durability {
    /// The folder.
    pub store: Arc<Store>,
    /// The checkpoint to carry on from.
    pub resume: Option<Arc<Manifest>>,
    /// Whether state that has no place in the job is dropped. If not, the job is refused.
    pub may_drop: bool,
}

/// The cut that is under way, if any.
#[derive(Default)]
pub struct Cuts(Mutex<Option<Cut>>);

struct Cut {
    epoch: u64,
    /// Each partition, with its input.
    readings: Vec<(usize, Reading)>,
    receipts: Receipts,
    /// The rows of each kind that have been counted in later epochs.
    later: [u64; 4],
}

impl Cuts {
    /// Has `count` count a row of an epoch.
    pub fn count<T>(&self, epoch: u64, kind: Kind, count: impl FnOnce() -> T) -> T {
        let mut cut = self.0.lock();
        cut.iter_mut().filter(|cut| epoch > cut.epoch).for_each(|cut| cut.later[kind as usize] += 1);
        count()
    }
}

/// A checkpoint in memory. Most of it shares its rows with the running job.
pub struct Checkpoint {
    cut: Cut,
    tallies: [Tally; 4],
    operators: Vec<(Arc<Station>, Handed)>,
    /// For each output, the rows that its `OFFSET` and `LIMIT` have had.
    outputs: Vec<(Arc<Ledger>, Handed, usize)>,
}

impl Execution {
    /// Begins a checkpoint after an epoch that is being sealed.
    pub(crate) fn cut(&self, epoch: u64, parts: &[Part]) {
        let is_kept = self.options.durability.is_some();
        let readings = parts.iter().filter(|_| is_kept).map(|part| (part.input, part.save())).collect();
        *self.cuts.0.lock() = Some(Cut { epoch, readings, receipts: Receipts::of(parts), later: [0; 4] });
        self.stations.iter().for_each(|station| station.ledger.cut(epoch));
        self.outbox.bar(epoch);
    }

    /// Whether state is saved after an epoch.
    pub(crate) fn saves_after(&self, epoch: u64) -> bool {
        self.options.durability.is_some() && self.cuts.0.lock().as_ref().is_some_and(|cut| cut.epoch == epoch)
    }

    /// Gathers a checkpoint at its barrier.
    pub(crate) fn collect(&self, finishes: &mut [Finish]) -> Result<Checkpoint> {
        let mut cuts = self.cuts.0.lock();
        let cut = cuts.take().ok_or_else(|| tailrace_plan::Error::internal("a barrier has no cut"))?;
        let tallies = self.report.save(cut.later);
        drop(cuts);
        let output = |own: &mut Finish| own.cut().map(|()| (own.ledger.clone(), own.ledger.take(), own.passed));
        Ok(Checkpoint {
            cut,
            tallies,
            operators: self.stations.iter().map(|station| (station.clone(), station.ledger.take())).collect(),
            outputs: finishes.iter_mut().map(output).collect::<Result<_>>()?,
        })
    }
}

impl Checkpoint {
    /// Writes its segments, and brings the manifest of the checkpoint before it up to date. That is then to be committed.
    pub fn write(&mut self, store: &Store, manifest: &mut Manifest) -> Result<()> {
        for (step, (station, handed)) in manifest.operators.iter_mut().zip(std::mem::take(&mut self.operators)) {
            let (watermark, open) = (handed.reached.watermark, station.open_panes(handed.reached.watermark));
            let is_of_use = |last_window: i64| open.is_none_or(|(_, least)| last_window >= least);
            step.segments.retain(|own| watermark != FINAL_WATERMARK && is_of_use(own.last_window));
            step.add(handed, &station.sides, &station.ledger, store)?;
        }
        for (step, (ledger, handed, passed)) in manifest.outputs.iter_mut().zip(std::mem::take(&mut self.outputs)) {
            step.passed = passed;
            step.add(handed, &[], &ledger, store)?;
        }
        manifest.set_readings(std::mem::take(&mut self.cut.readings));
        manifest.tallies = self.tallies.clone();
        Ok(())
    }

    /// Tells the sources that it has been committed.
    pub fn acknowledge(self) {
        self.cut.receipts.send();
    }
}
