//! The reader's end of a job: its results, and its checkpoints.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use tailrace_common::{Error, Result};
use tailrace_storage::Store;

use crate::checkpoint::{JobSnapshot, Manifest, restore_output};
use crate::exchange::peers::Peers;
use crate::execution::{Execution, Options, PreparedJob};
use crate::progress::FIRST_POSITION;
use crate::report::Report;
use crate::sink::delegation::{Delegates, Handovers, SinkOffer};
use crate::sink::finisher::OutputFinisher;
use crate::sink::merge::merge;
use crate::sink::queue::Delivery;

/// What a running job delivers to its reader.
pub enum Event {
    /// Rows of an output.
    Rows(usize, RecordBatch),
    /// JSON lines for a `rejects` file.
    Rejects(PathBuf, Vec<u8>),
    /// The checkpoint that was asked for. It includes all the events so far, and none of the later ones.
    Checkpoint(Box<Checkpoint>),
    /// Nothing came before the deadline.
    Nothing,
    /// The job has ended.
    End,
}

/// A checkpoint in memory, ready to be written. Most of it shares its buffers with the running job.
pub struct Checkpoint {
    /// The job, which must live on to receive the followers' responses while the checkpoint is written.
    execution: Arc<Execution>,
    snapshot: JobSnapshot,
    /// The rows before the checkpoint that followers have written. They must be committed with it.
    pub handovers: Handovers,
}

impl Checkpoint {
    /// Writes the segments, and updates the manifest of the previous checkpoint. The caller then commits that manifest.
    pub fn write(&mut self, store: &Store, manifest: &mut Manifest) -> Result<()> {
        self.execution.checkpoints.write(&mut self.snapshot, store, manifest)
    }

    /// Tells the sources that the checkpoint has been committed.
    pub fn acknowledge(self) {
        self.snapshot.cut.acknowledge();
    }
}

/// The reader's end of a job. Dropping it cancels the job.
pub struct Results {
    execution: Arc<Execution>,
    finishers: Vec<OutputFinisher>,
    delegates: Delegates,
    ready: VecDeque<(usize, RecordBatch)>,
    stopped: bool,
    ended: bool,
}

impl Results {
    /// Opens a job's inputs where `origin` has them. Nothing runs until each worker has built the [`Execution`].
    pub fn open(
        job: PreparedJob,
        origin: Manifest,
        options: Options,
        report: Arc<Report>,
        peers: Arc<Peers>,
    ) -> Result<Results> {
        let delegates = Delegates::new(peers.clone());
        let (execution, outputs) = Execution::assemble(job, origin, None, options, report, peers)?;
        let segments = execution.options.segments();
        let mut finishers = vec![];
        for (output, step) in outputs.into_iter().zip(&execution.origin.outputs) {
            let Options { budget, pool, .. } = &execution.options;
            let finisher =
                finishers.push_mut(OutputFinisher::new(output, budget, pool, execution.simd, segments.is_some()));
            if let Some(segments) = segments {
                restore_output(step, segments, finisher)?;
            }
        }
        Ok(Results { execution, finishers, delegates, ready: VecDeque::new(), stopped: false, ended: false })
    }

    /// Returns the execution, which each worker must build.
    pub fn execution(&self) -> &Arc<Execution> {
        &self.execution
    }

    /// Returns the columns of an output.
    pub fn schema(&self, output: usize) -> SchemaRef {
        self.finishers[output].schema()
    }

    /// Returns the plan of an output.
    pub fn output(&self, output: usize) -> &tailrace_plan::job::Output {
        &self.finishers[output].output
    }

    /// Returns true if followers have rows of an output that they could write themselves, in any order.
    pub fn is_divisible(&self, output: usize) -> bool {
        self.finishers[output].is_divisible
    }

    /// Offers sinks to the followers, and waits for their answers. A job with [`Options::has_sinks`] needs one such
    /// call, even with no offers, before its results are read.
    pub fn offer(&mut self, offers: &[SinkOffer]) -> Result<()> {
        self.delegates.offer(offers, &self.execution.results)
    }

    /// Returns the rows that followers have written since the last checkpoint. No event may be read after this.
    pub fn last_handovers(&mut self) -> Result<Handovers> {
        self.delegates.collect(&mut self.finishers)
    }

    /// Returns true if [`Results::next`] can return rows without waiting.
    pub fn has_rows(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Returns the next event, waiting for one until `deadline`.
    pub fn next(&mut self, deadline: Instant) -> Result<Event> {
        loop {
            if let Some((output, batch)) = self.ready.pop_front() {
                return Ok(Event::Rows(output, batch));
            }
            for (output, finisher) in self.finishers.iter_mut().enumerate().filter(|_| self.ended && !self.stopped) {
                while self.ready.is_empty()
                    && let Some(batches) = finisher.next_held()?
                {
                    self.ready.extend(batches.into_iter().map(|batch| (output, batch)));
                }
            }
            if !self.ready.is_empty() {
                continue;
            }
            if self.ended || self.finishers.iter().all(OutputFinisher::is_full) {
                return Ok(Event::End);
            }
            match self.execution.results.take(deadline)? {
                Delivery::Rows(output, lanes, ends_epoch) => {
                    let batches = merge(lanes, &self.execution.options.pool)?;
                    self.ready.extend(
                        self.finishers[output].push(batches, ends_epoch)?.into_iter().map(|batch| (output, batch)),
                    );
                }
                Delivery::Rejects(input, lines) => {
                    return Ok(Event::Rejects(
                        self.execution.scans[input].table.policy.rejects.clone().unwrap_or_default(),
                        lines,
                    ));
                }
                Delivery::Barrier => return Ok(Event::Checkpoint(self.collect_checkpoint()?.into())),
                Delivery::Nothing => break,
                Delivery::End => self.ended = true,
            }
            if self.ready.is_empty() && !self.ended && Instant::now() >= deadline {
                break;
            }
        }
        if let Some(partition) = self.execution.scheduler.laggard() {
            (self.execution.options.notify)(format!(
                "{partition} has no new rows, and its watermark holds the results back"
            ));
        }
        Ok(Event::Nothing)
    }

    fn collect_checkpoint(&mut self) -> Result<Checkpoint> {
        let execution = self.execution.clone();
        let cut = execution.cut.take().ok_or_else(|| Error::internal("a barrier has no cut"))?;
        let handovers = self.delegates.collect(&mut self.finishers)?;
        let snapshot = execution.checkpoints.collect(cut, execution.counters.end_cut(), &mut self.finishers)?;
        Ok(Checkpoint { execution, snapshot, handovers })
    }

    /// Returns the checkpoint that the job started from.
    pub fn origin(&self) -> &Manifest {
        &self.execution.origin
    }

    /// Asks for an [`Event::Checkpoint`], if one `is_needed` or anything has been read since the last. Returns true if
    /// one will come, unless the job ends first. The previous checkpoint must have been written.
    pub fn ask_for_checkpoint(&mut self, is_needed: bool) -> bool {
        let will_come = self.execution.scheduler.ask_for_cut(is_needed);
        self.execution.sleepers.wake();
        will_come
    }

    /// After the job's end, tells the sources that everything that was read has been committed.
    pub fn acknowledge(&self) {
        self.execution.scheduler.acknowledgements().send();
    }

    /// Stops reading. Windows that the watermark has closed are still emitted, but no others.
    pub fn stop(&mut self) {
        self.stopped = true;
        self.execution.scheduler.stop(false);
        self.execution.sleepers.wake();
    }

    /// Stops reading as [`Results::stop`] does, with a last checkpoint if one can be taken. No other checkpoint may be
    /// in progress. If the input has already ended, the job is left to finish, and this returns false.
    pub fn suspend(&mut self) -> bool {
        self.stopped = self.execution.scheduler.stop(true);
        self.execution.sleepers.wake();
        self.stopped
    }
}

impl Drop for Results {
    fn drop(&mut self) {
        self.execution.fail(FIRST_POSITION, Error::interrupted());
        self.delegates.close();
    }
}
