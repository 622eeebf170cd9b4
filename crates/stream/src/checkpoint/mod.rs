//! Checkpoints: all that a job needs to carry on after an epoch, with any number of workers.
//!
//! At the epoch's seal the feed notes where each partition stands. Every worker then sends its open
//! panes to their owners, so all state is in operators. Each hands in what its [`Journal`] has, and a
//! barrier in the outbox tells the reader when all have. No worker waits for another, or for the disk.
//! On a cluster each process writes its own segments when the leader asks, and the leader's manifest names them all.

mod journal;
mod manifest;
mod restore;
mod rewind;
mod segment;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_plan::source::Acknowledge;
use tailrace_plan::window::FINAL_WATERMARK;
use tailrace_storage::{Segments, Store};

use self::journal::Handed;
pub use self::journal::{Journal, Ledger};
pub use self::manifest::Manifest;
pub use self::restore::{restore, restore_output};
use self::segment::Segment;
use crate::exchange::peers::{Question, Word};
use crate::execution::Execution;
use crate::report::{Kind, Tally};
use crate::sink::finish::Finish;
use crate::source::partition::{Part, Reading, Receipts};

/// Where a job's state is kept.
#[derive(Clone)]
pub struct Durability {
    /// Those of the folder.
    pub segments: Segments,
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
    /// Each partition, with its input and what is to be told of it.
    readings: Vec<(usize, Reading, Option<Acknowledge>)>,
    /// The rows of each kind that have been counted in later epochs.
    later: [u64; 4],
}

impl Cuts {
    /// Has `count` count so many rows of an epoch.
    pub fn count<T>(&self, epoch: u64, kind: Kind, rows: u64, count: impl FnOnce() -> T) -> T {
        let mut cut = self.0.lock();
        cut.iter_mut().filter(|cut| epoch > cut.epoch).for_each(|cut| cut.later[kind as usize] += rows);
        count()
    }

    /// Takes where a follower's partitions stand.
    pub fn amend(&self, readings: Vec<(usize, Reading)>) {
        if let Some(cut) = &mut *self.0.lock() {
            readings.into_iter().for_each(|(index, reading)| cut.readings[index].1 = reading);
        }
    }
}

/// A checkpoint in memory. Most of it shares its rows with the running job.
pub struct Checkpoint {
    cut: Cut,
    tallies: [Tally; 4],
    execution: Arc<Execution>,
    operators: Vec<Handed>,
    /// For each output, the rows that its `OFFSET` and `LIMIT` have had.
    outputs: Vec<(Arc<Ledger>, Handed, usize)>,
}

impl Execution {
    /// Begins a checkpoint after an epoch that is being sealed. Gives the operators that hand in a whole copy.
    pub(crate) fn cut(&self, epoch: u64, parts: &[Part]) -> Vec<usize> {
        let readings = parts.iter().map(|part| (part.input, part.save(), part.acknowledge.clone())).collect();
        *self.cuts.0.lock() = Some(Cut { epoch, readings, later: [0; 4] });
        if self.crew.follows() {
            let own = parts.iter().enumerate().filter(|(_, part)| part.owner == self.crew.process);
            self.crew.tell(&Word::Cut(own.map(|(index, part)| (index, part.save())).collect()));
        }
        self.outbox.bar(epoch);
        (0..self.stations.len()).filter(|at| self.stations[*at].ledger.cut(epoch)).collect()
    }

    /// The operators that will at the next cut, if there are followers to tell.
    pub(crate) fn given_up(&self) -> Vec<usize> {
        (0..self.stations.len())
            .filter(|at| !self.crew.is_alone() && self.stations[*at].ledger.has_given_up())
            .collect()
    }

    /// Writes what each operator has handed in, with numbers from `first` on.
    fn write(&self, operators: Vec<Handed>, segments: &Segments, first: u64) -> Result<Vec<Option<Segment>>> {
        let each = operators.into_iter().zip(&self.stations).zip(first..);
        each.map(|((handed, station), number)| segment::write(handed, &station.sides, (segments, number))).collect()
    }

    /// A follower's part of [`Checkpoint::write`].
    pub(crate) fn write_share(&self, first: u64) -> Result<Vec<Option<Segment>>> {
        let durability = self.options.durability.as_ref().ok_or_else(|| Error::internal("a job keeps no state"))?;
        self.write(self.stations.iter().map(|station| station.ledger.take()).collect(), &durability.segments, first)
    }

    /// Has its operators keep no input for the next checkpoint, which may never come. That will take whole copies.
    pub fn skip_journals(&self) {
        self.stations.iter().for_each(|station| station.ledger.give_up());
    }

    /// The rows that this run of it has read.
    pub fn rows_read(&self) -> u64 {
        self.report.rows_read.load(Relaxed)
    }

    /// Whether state is saved after an epoch.
    pub(crate) fn saves_after(&self, epoch: u64) -> bool {
        self.options.durability.is_some() && self.cuts.0.lock().as_ref().is_some_and(|cut| cut.epoch == epoch)
    }

    /// Gathers a checkpoint at its barrier.
    pub(crate) fn collect(self: &Arc<Self>, finishes: &mut [Finish]) -> Result<Checkpoint> {
        let mut cuts = self.cuts.0.lock();
        let cut = cuts.take().ok_or_else(|| Error::internal("a barrier has no cut"))?;
        let tallies = self.report.save(cut.later);
        drop(cuts);
        let output = |own: &mut Finish| own.cut().map(|()| (own.ledger.clone(), own.ledger.take(), own.passed));
        Ok(Checkpoint {
            cut,
            tallies,
            execution: self.clone(),
            operators: self.stations.iter().map(|station| station.ledger.take()).collect(),
            outputs: finishes.iter_mut().map(output).collect::<Result<_>>()?,
        })
    }
}

impl Checkpoint {
    /// Writes its segments, and brings the manifest of the checkpoint before it up to date. That is then to be committed.
    pub fn write(&mut self, store: &Store, manifest: &mut Manifest) -> Result<()> {
        let (execution, heads) =
            (&self.execution, Vec::from_iter(self.operators.iter().map(|own| (own.is_whole, own.reached))));
        let steps = (heads.len() + self.outputs.len()) as u64;
        let first = store.number_segments(steps as usize * execution.crew.processes)?;
        let ask =
            |process: usize| (process, execution.crew.ask(process, Question::Write(first + steps * process as u64)));
        let asked = Vec::from_iter((1..execution.crew.processes).filter(|_| !heads.is_empty()).map(ask));
        let mut written = vec![execution.write(std::mem::take(&mut self.operators), &store.segments, first)?];
        for (process, answer) in asked {
            let cure = "give every node the same folder, on a disk that they share or on S3";
            let theirs: &Vec<Option<Segment>> = written.push_mut(answer.wait().map_err(|error| error.hint(cure))?);
            if theirs.iter().flatten().any(|own| store.segments.length(own.number) != Some(own.bytes)) {
                let error = Error::io(
                    format!("keep state in {}", store.path().display()),
                    format!("what node {process} writes is not there"),
                );
                return Err(error.hint(cure));
            }
        }
        for (at, (step, station)) in manifest.operators.iter_mut().zip(&execution.stations).enumerate() {
            let (watermark, open) = (heads[at].1.watermark, station.open_panes(heads[at].1.watermark));
            let is_of_use = |last_window: i64| open.is_none_or(|(_, least)| last_window >= least);
            step.segments.retain(|own| watermark != FINAL_WATERMARK && is_of_use(own.last_window));
            step.add(heads[at], written.iter_mut().filter_map(|own| own[at].take()).collect(), &station.ledger);
        }
        let outputs = std::mem::take(&mut self.outputs).into_iter().zip(first + heads.len() as u64..);
        for (step, ((ledger, handed, passed), number)) in manifest.outputs.iter_mut().zip(outputs) {
            step.passed = passed;
            let head = (handed.is_whole, handed.reached);
            step.add(head, Vec::from_iter(segment::write(handed, &[], (&store.segments, number))?), &ledger);
        }
        manifest.set_readings(self.cut.readings.iter().map(|(input, reading, _)| (*input, reading.clone())));
        manifest.tallies = self.tallies.clone();
        Ok(())
    }

    /// Tells the sources that it has been committed.
    pub fn acknowledge(self) {
        let each = self
            .cut
            .readings
            .iter()
            .map(|(_, own, told)| (told.as_ref(), own.name.as_str().into(), own.carry.position));
        Receipts::of(each).send();
    }
}
