//! Takes the checkpoints of a running statement, and commits them on another thread, one at a time.
//!
//! A commit writes the checkpoint's segments, has the sinks make their rows durable, appends one entry to the log with
//! the rows for tables and streams, has the sinks publish their rows, and acknowledges the checkpoint to the sources.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_connectors::{Moment, Prepared};
use tailrace_plan::node::{Node, Plan};
use tailrace_storage::Edit;
use tailrace_stream::Checkpoint;

use super::activity::QueryKind;
use super::context::StatementContext;
use super::job::{RunningJob, Step};
use crate::recovery::CheckpointStore;

/// The time between checkpoints while rows are waiting for one to be committed.
const EXPEDITED_INTERVAL: Duration = Duration::from_millis(100);

/// What is committed with a checkpoint.
#[derive(Default)]
pub struct CheckpointCommit {
    pub sinks: Vec<(String, Prepared)>,
    pub edits: Vec<Edit>,
    /// Commits rows to tables and streams, with the edits that it is given.
    pub writes: Option<Box<Writes>>,
}

type Writes = dyn FnOnce(Vec<Edit>) -> Result<()> + Send;

/// The changes to the result of a query that views maintain.
pub trait ChangeStream {
    /// Returns true while some changes of the current commit have not been read.
    fn has_rows(&self) -> bool;

    fn is_interrupted(&self) -> bool;

    /// Returns the next changes, or [`Step::Idle`] after a short wait.
    fn step(&mut self) -> Result<Step>;

    /// Returns the edits that store the changes which have been read since the last call.
    fn take_edits(&mut self) -> Vec<Edit>;
}

/// Decides when a statement takes checkpoints, and commits them. The default coordinator takes none.
#[derive(Default)]
pub struct CheckpointCoordinator {
    checkpoints: Option<Arc<Mutex<CheckpointStore>>>,
    /// The `rejects` files that only this statement writes to.
    rejects: Vec<PathBuf>,
    /// The checkpoint interval, and the time when the last checkpoint was asked for.
    pace: Option<(Duration, Instant)>,
    is_expedited: bool,
    /// For a job, whether a checkpoint has been asked for and has not come yet. For a changelog, whether it has given
    /// rows since the last.
    is_awaited: bool,
    /// `must_stop` is set to stop a job that nobody has interrupted. `is_stopping` is set once it has begun to stop.
    must_stop: bool,
    is_stopping: bool,
    writing: Option<JoinHandle<Result<()>>>,
}

fn rejects_of(plan: &Plan) -> Vec<PathBuf> {
    let rejects = if let Node::Scan(table, _) = &plan.node { table.policy.rejects.clone() } else { None };
    rejects.into_iter().chain(plan.inputs.iter().flat_map(rejects_of)).collect()
}

impl CheckpointCoordinator {
    /// Returns a coordinator that takes checkpoints if the statement `may_pause`, and stores them if it has
    /// `checkpoints`.
    pub fn new(
        checkpoints: Option<CheckpointStore>,
        plans: &[Plan],
        may_pause: bool,
        context: &StatementContext,
    ) -> CheckpointCoordinator {
        let is_alone = checkpoints.is_some() && context.guard.query.kind == QueryKind::Query;
        let mut coordinator = CheckpointCoordinator::default();
        coordinator.rejects = plans.iter().filter(|_| is_alone).flat_map(rejects_of).collect();
        coordinator.checkpoints = checkpoints.map(|checkpoints| Arc::new(checkpoints.into()));
        coordinator.pace = may_pause.then(|| (context.settings.checkpoint_interval, Instant::now()));
        coordinator
    }

    pub fn is_durable(&self) -> bool {
        self.checkpoints.as_ref().is_some_and(|checkpoints| checkpoints.lock().owner.is_live())
    }

    /// Commits the checkpoint that a statement starts from. `run` is `None` for a changelog.
    pub fn begin(
        &mut self,
        run: Option<&RunningJob>,
        commit: CheckpointCommit,
        context: &StatementContext,
    ) -> Result<()> {
        let Some(checkpoints) = &self.checkpoints else { return Ok(()) };
        checkpoints.lock().begin(run.map(|run| run.results.origin().clone()), &self.rejects, &context.notify)?;
        self.work(None, commit)()
    }

    /// Brings the next checkpoint forward, and has it taken even if nothing has been read.
    pub fn expedite(&mut self) {
        self.is_expedited = true;
    }

    /// Asks for a checkpoint now, if anything has been read. Returns true if one is on its way.
    pub fn request_now(&mut self, run: &mut RunningJob) -> Result<bool> {
        self.wait()?;
        self.is_awaited = self.is_awaited || run.results.ask_for_checkpoint(false);
        Ok(self.is_awaited)
    }

    /// Returns true while a checkpoint is on its way from the job.
    pub fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    /// Stops the job after its next checkpoint.
    pub fn stop(&mut self) {
        self.must_stop = true;
    }

    /// Removes all that the statement has stored.
    pub fn abandon(&mut self) {
        let _ = self.wait();
        if let Some(checkpoints) = &self.checkpoints {
            let _ = checkpoints.lock().owner.forget(vec![]);
        }
    }

    /// Returns true once for each checkpoint interval, but not while a commit is under way.
    fn is_due(&mut self) -> Result<bool> {
        if self.writing.as_ref().is_some_and(JoinHandle::is_finished) {
            self.wait()?;
        }
        let Some((interval, last)) = self.pace.as_mut().filter(|_| self.writing.is_none()) else { return Ok(false) };
        let is_due = last.elapsed() >= if self.is_expedited { EXPEDITED_INTERVAL.min(*interval) } else { *interval };
        *last = if is_due { Instant::now() } else { *last };
        Ok(is_due)
    }

    pub fn takes_checkpoints(&self) -> bool {
        self.pace.is_some()
    }

    /// Takes a step of a changelog, or returns a checkpoint if one is due and the changelog is between two commits.
    pub fn step_changes(&mut self, changes: &mut impl ChangeStream) -> Result<Step> {
        let is_between = !changes.has_rows();
        self.is_stopping = is_between && changes.is_interrupted();
        if is_between && (self.is_awaited || self.is_expedited) && (self.is_stopping || self.is_due()?) {
            self.wait()?;
            if let Some(checkpoints) = &self.checkpoints {
                checkpoints.lock().edits.extend(changes.take_edits());
            }
            self.is_awaited = false;
            return Ok(Step::Checkpoint(None));
        }
        let step = if self.is_stopping { Step::End } else { changes.step()? };
        self.is_awaited |= matches!(step, Step::Rows(..));
        Ok(step)
    }

    /// Takes a step of a job, after asking it for a checkpoint if one is due or the job is to stop.
    pub fn step_job(&mut self, run: &mut RunningJob, deadline: Instant) -> Result<Step> {
        let is_interrupted = run.context.interrupt().load(Relaxed);
        if self.pace.is_none() || (is_interrupted && self.checkpoints.is_none()) {
            return run.step_until(deadline);
        }
        if !(self.is_awaited || self.is_stopping) {
            if is_interrupted || self.must_stop {
                self.wait()?;
                self.is_stopping = true;
                run.suspend();
            } else if self.is_due()? {
                self.is_awaited = run.results.ask_for_checkpoint(self.is_expedited);
            }
        }
        run.next(deadline).inspect(|step| self.is_awaited &= !matches!(step, Step::Checkpoint(_)))
    }

    /// Returns what the current checkpoint means to a sink: a regular one, or the last before a stop.
    pub fn moment(&self) -> Moment {
        if self.is_stopping && self.checkpoints.is_some() { Moment::Stop } else { Moment::Checkpoint }
    }

    pub fn commit(&mut self, checkpoint: Option<Box<Checkpoint>>, commit: CheckpointCommit) -> Result<()> {
        let thread =
            std::thread::Builder::new().name("tailrace-checkpoint".into()).spawn(self.work(checkpoint, commit));
        (self.writing, self.is_expedited) = (Some(thread.map_err(|error| Error::io("start a thread", error))?), false);
        Ok(())
    }

    /// Waits for the commit under way, if there is one.
    pub fn wait(&mut self) -> Result<()> {
        self.writing
            .take()
            .map_or(Ok(()), |thread| thread.join().map_err(|_| Error::internal("a checkpoint panicked"))?)
    }

    /// Makes the last commit of a statement that has ended, and replaces its checkpoints with its completion record.
    pub fn finish(&mut self, commit: CheckpointCommit, completion_edits: Vec<Edit>) -> Result<()> {
        let Some(checkpoints) = &self.checkpoints else { return self.work(None, commit)() };
        if !commit.sinks.is_empty() || commit.writes.is_some() {
            checkpoints.lock().finish();
            self.work(None, commit)()?;
        }
        checkpoints.lock().owner.forget(completion_edits)
    }

    fn work(
        &self,
        mut checkpoint: Option<Box<Checkpoint>>,
        commit: CheckpointCommit,
    ) -> impl FnOnce() -> Result<()> + Send + use<> {
        let length = |path: &PathBuf| Some((path.clone(), path.metadata().ok().filter(|file| file.is_file())?.len()));
        let checkpoints = self.checkpoints.clone();
        let rejects = BTreeMap::from_iter(self.rejects.iter().filter_map(length));
        move || {
            let CheckpointCommit { sinks, mut edits, writes } = commit;
            let mut checkpoints = checkpoints.as_ref().map(|checkpoints| checkpoints.lock());
            let parts = |(name, Prepared { saved, secure, commit })| ((name, saved), secure, commit);
            let (saved, secures, commits): (Vec<_>, Vec<_>, Vec<_>) = sinks.into_iter().map(parts).collect();
            if let Some(checkpoints) = &mut checkpoints {
                edits = [checkpoints.write(checkpoint.as_deref_mut(), saved, rejects)?, edits].concat();
            }
            secures.into_iter().try_for_each(|secure| secure())?;
            match writes {
                Some(writes) => writes(edits)?,
                None => checkpoints.as_ref().map_or(Ok(()), |checkpoints| checkpoints.owner.commit(edits))?,
            }
            commits.into_iter().try_for_each(|commit| commit())?;
            checkpoints.map_or(Ok(()), |checkpoints| checkpoints.settle())?;
            if let Some(checkpoint) = checkpoint {
                checkpoint.acknowledge();
            }
            Ok(())
        }
    }
}

impl Drop for CheckpointCoordinator {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}
