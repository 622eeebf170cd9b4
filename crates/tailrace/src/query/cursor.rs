//! Reads the result of a query, whichever engine computes it.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use std::time::Instant;
use tailrace_common::{Error, Result};

use super::changelog::Changelog;
use crate::runtime::TICK;
use crate::runtime::coordinator::{ChangeStream, CheckpointCoordinator};
use crate::runtime::job::{RunningJob, Step};

/// The source of a result: a batch that is already known, a running job, or a subscription to views.
pub enum Cursor {
    Known(SchemaRef, Option<RecordBatch>),
    Job(Box<RunningJob>),
    Changes(Box<Changelog>),
}

impl Cursor {
    /// Returns the columns of the first output.
    pub fn schema(&self) -> SchemaRef {
        match self {
            Cursor::Known(schema, _) => schema.clone(),
            Cursor::Job(run) => run.results.schema(0),
            Cursor::Changes(changelog) => changelog.schema.clone(),
        }
    }

    /// Returns the next step, or [`Step::Idle`] after a short wait.
    pub fn step(&mut self) -> Result<Step> {
        match self {
            Cursor::Known(_, batch) => {
                Ok(batch.take().filter(|batch| batch.num_rows() > 0).map_or(Step::End, |batch| Step::Rows(0, batch)))
            }
            Cursor::Job(run) => run.step_until(Instant::now() + TICK),
            Cursor::Changes(changelog) if changelog.is_interrupted() => Ok(Step::End),
            Cursor::Changes(changelog) => changelog.step(),
        }
    }

    /// Takes a step, and the checkpoints that are due. Give a [`Step::Checkpoint`] to
    /// [`CheckpointCoordinator::commit`].
    pub fn step_with(&mut self, coordinator: &mut CheckpointCoordinator) -> Result<Step> {
        match self {
            Cursor::Job(run) => coordinator.step_job(run, Instant::now() + TICK),
            Cursor::Changes(changelog) if coordinator.takes_checkpoints() => coordinator.step_changes(&mut **changelog),
            _ => self.step(),
        }
    }

    /// Returns true if more rows are ready. If none are, a changelog is between two commits.
    pub fn has_rows(&self) -> bool {
        match self {
            Cursor::Known(..) => true,
            Cursor::Job(run) => run.results.has_rows(),
            Cursor::Changes(changelog) => changelog.subscription.has_rows(),
        }
    }

    /// Returns true if the result ends because it was stopped, and not because its input ended.
    pub fn is_stopped(&self) -> bool {
        match self {
            Cursor::Known(..) => false,
            Cursor::Job(run) => run.is_stopped(),
            Cursor::Changes(_) => true,
        }
    }

    /// Returns true if the query was stopped before an end that it would have reached, so that its result is
    /// incomplete.
    pub fn is_cut_short(&self) -> bool {
        self.job().is_some_and(RunningJob::is_cut_short)
    }

    pub fn job(&self) -> Option<&RunningJob> {
        if let Cursor::Job(run) = self { Some(run) } else { None }
    }

    pub fn job_mut(&mut self) -> Option<&mut RunningJob> {
        if let Cursor::Job(run) = self { Some(run) } else { None }
    }

    /// Passes every batch to `take`, with the index of its output. Fails if the query is interrupted.
    pub fn drain(&mut self, mut take: impl FnMut(usize, RecordBatch) -> Result<()>) -> Result<()> {
        loop {
            match self.step()? {
                Step::Rows(output, batch) => take(output, batch)?,
                Step::Idle | Step::Checkpoint(_) => {}
                Step::End => return if self.is_stopped() { Err(Error::interrupted()) } else { Ok(()) },
            }
        }
    }
}
