//! The outcome of a statement, and the rows of a query as they come.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef};
use tailrace_common::{Error, Result};
use tailrace_connectors::{Format, Printer};
use tailrace_plan::node::{Node, Plan};

use super::cursor::Cursor;
use super::launcher::Launcher;
use crate::recovery::results_of;
use crate::runtime::activity::QueryStatus;
use crate::runtime::context::StatementContext;
use crate::runtime::coordinator::{CheckpointCommit, CheckpointCoordinator};
use crate::runtime::job::Step;

/// What a statement has done.
pub enum Outcome {
    /// The statement has no result.
    Done {
        /// The statement's name, such as `INSERT`.
        command: &'static str,
        /// The number of rows that the statement wrote.
        rows: Option<u64>,
    },
    /// The statement has a result.
    Rows(Rows),
}

/// A background job: an `INSERT` that goes on after its statement has returned.
#[derive(Clone)]
pub struct Job(Arc<QueryStatus>);

impl Job {
    /// Returns the id that `STOP JOB` takes.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Returns the job's success or failure, or `None` while it runs.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.0.has_ended.load(Acquire).then(|| self.0.failure.lock().clone().map_or(Ok(()), Err))
    }
}

/// What polling a result has found.
pub enum Polled {
    /// The result has more rows.
    Rows(RecordBatch),
    /// No rows are ready yet.
    Idle,
    /// The result has ended.
    End,
}

impl Outcome {
    /// Returns the outcome of a statement that has no result, and counts no rows.
    pub(crate) fn done(command: &'static str) -> Outcome {
        Outcome::Done { command, rows: None }
    }

    /// Returns the outcome of a statement that has written `rows` rows.
    pub(crate) fn written(command: &'static str, rows: u64) -> Outcome {
        Outcome::Done { command, rows: Some(rows) }
    }
}

/// Returns the result of an `INSERT` that has started a background job.
pub fn job_id(id: u64) -> Result<RecordBatch> {
    let ids: ArrayRef = Arc::new(Int64Array::from(vec![id as i64]));
    Ok(RecordBatch::try_from_iter_with_nullable([("job_id", ids, true)])?)
}

/// The rows of a result, in batches. Iterating waits for the next; dropping it cancels the query.
/// If a query that would have ended is interrupted, its last item is an error.
///
/// Windows come in order of their end. A result that updates over input that never ends is a
/// changelog, whose first column, `op`, is `+` or `-`.
pub struct Rows {
    schema: SchemaRef,
    coordinator: Box<CheckpointCoordinator>,
    cursor: Cursor,
    /// A checkpoint or the end of the result. It is committed only when the reader asks for more, which shows that it
    /// has written out the rows before it.
    deferred: Option<Step>,
    /// The statement's context, until the result ends.
    context: Option<Box<StatementContext>>,
    /// The background job whose id this result is, if any.
    job: Option<Job>,
}

impl Rows {
    pub(crate) fn none() -> Rows {
        Rows::known(RecordBatch::new_empty(Arc::new(Schema::empty())))
    }

    pub(crate) fn known(batch: RecordBatch) -> Rows {
        let schema = batch.schema();
        let coordinator = Box::default();
        Rows {
            cursor: Cursor::Known(schema.clone(), Some(batch)),
            schema,
            coordinator,
            deferred: None,
            context: None,
            job: None,
        }
    }

    /// Returns the result of an `INSERT` that has started a background job.
    pub(crate) fn of_job(query: &Arc<QueryStatus>) -> Result<Rows> {
        Ok(Rows { job: Some(Job(query.clone())), ..Rows::known(job_id(query.id)?) })
    }

    /// Starts a `SELECT` or a `SUBSCRIBE`. In a resumable script it takes checkpoints, unless it reads only stored
    /// rows.
    pub(crate) fn start(plan: Plan, subscribes: bool, launcher: Launcher) -> Result<Rows> {
        let context = launcher.context;
        let plans = std::slice::from_ref(&plan);
        let is_transient = |plan: &Plan| matches!(&plan.node, Node::Scan(table, _) if table.source.is_outside() || table.source.is_unbounded());
        let durable = context
            .durable
            .as_ref()
            .filter(|durable| durable.is_in_script() && (subscribes || plan.any(&is_transient)));
        let mut checkpoints = None;
        if let Some(durable) = durable {
            durable.note_plans(plans);
            let updates = subscribes || plan.updates() || !Launcher::is_job(&plan);
            let results = Vec::from_iter(updates.then(|| results_of("the result", &plan)));
            checkpoints =
                Some(durable.checkpoints(durable.job(&[], false)?, None, (vec![], results), &context.notify)?);
        }
        let cursor = match subscribes {
            true => launcher.subscribe(plan.clone(), checkpoints.as_ref())?,
            false => launcher.open(plans.to_vec(), checkpoints.as_ref())?,
        };
        let mut coordinator = Box::new(CheckpointCoordinator::new(checkpoints, plans, durable.is_some(), context));
        let edits = durable.map_or(Ok(vec![]), |durable| durable.first_checkpoint_edits(false))?;
        coordinator.begin(cursor.job(), CheckpointCommit { edits, ..CheckpointCommit::default() }, context)?;
        Ok(Rows {
            schema: cursor.schema(),
            coordinator,
            cursor,
            deferred: None,
            context: Some(context.clone().into()),
            job: None,
        })
    }

    fn step(&mut self) -> Result<Step> {
        match (self.deferred.take(), &self.context) {
            (Some(Step::Checkpoint(checkpoint)), _) => {
                self.coordinator.commit(checkpoint, CheckpointCommit::default())?
            }
            (Some(_), Some(context)) => {
                self.coordinator.wait()?;
                if !self.cursor.is_stopped() {
                    self.coordinator.finish(CheckpointCommit::default(), context.completion_edits()?)?;
                    if let Some(run) = self.cursor.job() {
                        run.results.acknowledge();
                    }
                }
                return Ok(Step::End);
            }
            _ => {}
        }
        Ok(match self.cursor.step_with(&mut self.coordinator)? {
            step @ (Step::Checkpoint(_) | Step::End) if self.coordinator.is_durable() => {
                self.deferred = Some(step);
                Step::Idle
            }
            step => step,
        })
    }

    /// Returns the result's columns.
    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    /// Prints the rows as they come. Returns `false` if `out` is a pipe that was closed before their end.
    pub fn print(mut self, format: Format, out: impl Write) -> Result<bool> {
        // A table is held back a little, so that the widths of its columns are known from many rows.
        let longest_wait = if format == Format::Table { Duration::from_millis(200) } else { Duration::ZERO };
        let mut printer = self.printer(format, out);
        let mut held_since = None;
        let printed: io::Result<()> = loop {
            let written = match self.poll().inspect_err(|_| _ = printer.flush())? {
                Polled::Rows(batch) => {
                    printer.write(&batch).inspect(|()| _ = held_since.get_or_insert_with(Instant::now))
                }
                Polled::Idle => Ok(()),
                Polled::End => break printer.finish().map(drop),
            };
            let is_due =
                |since: &mut Instant| self.deferred.is_some() || (!self.has_rows() && since.elapsed() >= longest_wait);
            let due = held_since.take_if(is_due).is_some();
            if let Err(error) = written.and_then(|()| if due { printer.flush() } else { Ok(()) }) {
                break Err(error);
            }
        };
        match printed {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::io("write the results", error)),
            printed => Ok(printed.is_ok()),
        }
    }
}

/// These methods are for front ends, and no part of the public API.
#[doc(hidden)]
impl Rows {
    /// Returns a printer for these rows, which has the workers make its text.
    pub fn printer<W: Write>(&self, format: Format, out: W) -> Printer<W> {
        let pool = self.context.as_ref().map(|context| context.runtime.workers.pool.clone());
        Printer::new(format, self.schema(), out).with_pool(&pool.unwrap_or_default())
    }

    /// Returns the next rows, or [`Polled::Idle`] after a short wait.
    pub fn poll(&mut self) -> Result<Polled> {
        let step = match self.step() {
            Ok(Step::End) if self.cursor.is_cut_short() => Err(Error::interrupted()),
            step => step,
        };
        match (&step, &self.context) {
            (Ok(Step::Rows(_, batch)), Some(context)) => {
                _ = context.runtime.activity.rows_out.fetch_add(batch.num_rows() as u64, Relaxed)
            }
            (Ok(Step::End) | Err(_), _) => *self = Rows::known(RecordBatch::new_empty(self.schema())),
            _ => {}
        }
        Ok(match step? {
            Step::Rows(_, batch) => Polled::Rows(batch),
            Step::Idle | Step::Checkpoint(_) => Polled::Idle,
            Step::End => Polled::End,
        })
    }

    /// Runs the query to its end and drops its rows, for a statement that is not the last of its script.
    pub fn discard(mut self) -> Result<()> {
        if self.is_unbounded() {
            return Err(Error::query("only the last statement may be a query that never ends"));
        }
        self.try_for_each(|batch| batch.map(drop))
    }

    pub fn job(&self) -> Option<Job> {
        self.job.clone()
    }

    pub fn has_rows(&self) -> bool {
        self.cursor.has_rows()
    }

    pub fn is_unbounded(&self) -> bool {
        match &self.cursor {
            Cursor::Job(run) => run.results.output(0).unbounded,
            cursor => matches!(cursor, Cursor::Changes(_)),
        }
    }

    /// Returns true if the result is a changelog.
    pub fn updates(&self) -> bool {
        match &self.cursor {
            Cursor::Job(run) => run.results.output(0).updates,
            cursor => matches!(cursor, Cursor::Changes(_)),
        }
    }
}

impl Iterator for Rows {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Result<RecordBatch>> {
        loop {
            match self.poll() {
                Ok(Polled::Rows(batch)) => return Some(Ok(batch)),
                Ok(Polled::Idle) => {}
                Ok(Polled::End) => return None,
                Err(error) => return Some(Err(error)),
            }
        }
    }
}
