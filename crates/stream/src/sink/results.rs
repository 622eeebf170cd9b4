//! The reader's end of a job.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use tailrace_common::{Error, Result};

use crate::checkpoint::{Checkpoint, Manifest, restore_output};
use crate::execution::Execution;
use crate::sink::finish::Finish;
use crate::sink::queue::Delivery;

/// What a running job gives its reader.
pub enum Event {
    /// Rows of an output.
    Rows(usize, RecordBatch),
    /// JSON lines for a `rejects` file.
    Rejects(PathBuf, Vec<u8>),
    /// The checkpoint that was asked for. It stands after all the events so far, and before all others.
    Checkpoint(Box<Checkpoint>),
    /// Nothing came before the deadline.
    Nothing,
    /// The job has ended.
    End,
}

/// The reader's end of a job. Dropping it cancels the job.
pub struct Results {
    execution: Arc<Execution>,
    finishes: Vec<Finish>,
    ready: VecDeque<(usize, RecordBatch)>,
    stopped: bool,
    ended: bool,
}

impl Results {
    pub(crate) fn new(execution: Arc<Execution>, mut finishes: Vec<Finish>) -> Result<Results> {
        finishes.iter_mut().enumerate().try_for_each(|(output, finish)| restore_output(&execution, output, finish))?;
        Ok(Results { execution, finishes, ready: VecDeque::new(), stopped: false, ended: false })
    }

    /// What each worker must build.
    pub fn execution(&self) -> &Arc<Execution> {
        &self.execution
    }

    /// The columns of an output.
    pub fn schema(&self, output: usize) -> SchemaRef {
        self.finishes[output].schema()
    }

    /// What an output is.
    pub fn output(&self, output: usize) -> &tailrace_plan::job::Output {
        &self.finishes[output].output
    }

    /// Whether [`Results::next`] has rows in hand.
    pub fn has_rows(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The next event, waiting for one until `deadline`.
    pub fn next(&mut self, deadline: Instant) -> Result<Event> {
        loop {
            if let Some((output, batch)) = self.ready.pop_front() {
                return Ok(Event::Rows(output, batch));
            }
            for (output, finish) in self.finishes.iter_mut().enumerate().filter(|_| self.ended && !self.stopped) {
                if let Some(batch) = finish.next_merged()? {
                    return Ok(Event::Rows(output, batch));
                }
            }
            if self.ended || self.finishes.iter().all(Finish::is_full) {
                return Ok(Event::End);
            }
            match self.execution.outbox.take(deadline)? {
                Delivery::Rows(output, batches, ends_epoch) => {
                    self.ready.extend(
                        self.finishes[output].push(batches, ends_epoch)?.into_iter().map(|batch| (output, batch)),
                    );
                }
                Delivery::Rejects(input, lines) => {
                    return Ok(Event::Rejects(
                        self.execution.readers[input].table.policy.rejects.clone().unwrap_or_default(),
                        lines,
                    ));
                }
                Delivery::Barrier => return Ok(Event::Checkpoint(self.execution.collect(&mut self.finishes)?.into())),
                Delivery::Nothing => break,
                Delivery::End => {
                    self.ended = true;
                    for (output, finish) in self.finishes.iter_mut().enumerate().filter(|_| !self.stopped) {
                        self.ready.extend(finish.flush()?.into_iter().map(|batch| (output, batch)));
                    }
                }
            }
            if self.ready.is_empty() && !self.ended && Instant::now() >= deadline {
                break;
            }
        }
        if let Some(partition) = self.execution.feed.laggard(&self.execution) {
            (self.execution.options.notify)(format!(
                "{partition} has no new rows, and its watermark holds the results back"
            ));
        }
        Ok(Event::Nothing)
    }

    /// The checkpoint of its start.
    pub fn origin(&self) -> &Manifest {
        &self.execution.origin
    }

    /// Asks for an [`Event::Checkpoint`], if one `is_needed` or anything has been read. Says whether one will come, unless
    /// the job ends first. The one before must have been written.
    pub fn ask_for_checkpoint(&mut self, is_needed: bool) -> bool {
        let will_come = self.execution.feed.ask_for_cut(is_needed);
        self.execution.sleepers.wake();
        will_come
    }

    /// After its end, tells the sources that all that was read has been committed.
    pub fn acknowledge(&self) {
        self.execution.feed.receipts().send();
    }

    /// Reads no more input. Windows that the watermark has closed still come out, and no others.
    pub fn stop(&mut self) {
        self.stopped = true;
        self.execution.feed.stop(false, &self.execution);
        self.execution.sleepers.wake();
    }

    /// The same, with a last checkpoint if one can be taken; none may be on its way. If the input has
    /// ended already, the job is left to finish, and this says `false`.
    pub fn suspend(&mut self) -> bool {
        self.stopped = self.execution.feed.stop(true, &self.execution);
        self.execution.sleepers.wake();
        self.stopped
    }
}

impl Drop for Results {
    fn drop(&mut self) {
        self.execution.fail((0, i64::MIN), Error::interrupted());
    }
}
