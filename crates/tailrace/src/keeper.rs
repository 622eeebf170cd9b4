//! Takes the checkpoints of a running statement, and commits them beside it, one at a time.
//!
//! A commit writes its segments, has the sinks secure their rows, makes one entry in the log with the
//! rows for tables and streams, has the sinks show their rows, and tells the sources.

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

use crate::activity::Purpose;
use crate::durable::Slot;
use crate::run::{Reading, Run, Step, TICK};
use crate::runner::Runner;

/// The time from one checkpoint to the next while rows wait for it.
const HURRIED: Duration = Duration::from_millis(100);

/// What is committed with a checkpoint.
#[derive(Default)]
pub struct Commit {
    pub sinks: Vec<(String, Prepared)>,
    pub edits: Vec<Edit>,
    /// Commits rows to tables and streams, with the edits that it is given.
    pub writes: Option<Box<Writes>>,
}

type Writes = dyn FnOnce(Vec<Edit>) -> Result<()> + Send;

/// By default it takes no checkpoints.
#[derive(Default)]
pub struct Keeper {
    slot: Option<Arc<Mutex<Slot>>>,
    /// The files that only this statement adds rejected rows to.
    rejects: Vec<PathBuf>,
    /// The interval, and when the last was asked for.
    pace: Option<(Duration, Instant)>,
    is_hurried: bool,
    /// Whether one is on its way from the job, or for views, whether one would hold anything.
    is_awaited: bool,
    /// Whether it is to stop though no one has interrupted it, and whether it has begun to.
    must_stop: bool,
    is_stopping: bool,
    writing: Option<JoinHandle<Result<()>>>,
}

fn rejects_of(plan: &Plan) -> Vec<PathBuf> {
    let own = if let Node::Scan(table, _) = &plan.node { table.policy.rejects.clone() } else { None };
    own.into_iter().chain(plan.inputs.iter().flat_map(rejects_of)).collect()
}

impl Keeper {
    /// One that stores its checkpoints if it has a slot, and takes any if it `may_pause`.
    pub fn new(slot: Option<Slot>, plans: &[Plan], may_pause: bool, runner: &Runner) -> Keeper {
        let is_alone = slot.is_some() && runner.account.query.purpose == Purpose::Query;
        let mut keeper = Keeper::default();
        keeper.rejects = plans.iter().filter(|_| is_alone).flat_map(rejects_of).collect();
        keeper.slot = slot.map(|slot| Arc::new(slot.into()));
        keeper.pace = may_pause.then(|| (runner.settings.checkpoint_interval, Instant::now()));
        keeper
    }

    pub fn is_durable(&self) -> bool {
        self.slot.as_ref().is_some_and(|slot| slot.lock().owner.is_live())
    }

    /// Commits the checkpoint that a job, or else a changelog, starts from.
    pub fn begin(&mut self, run: Option<&Run>, commit: Commit, runner: &Runner) -> Result<()> {
        let Some(slot) = &self.slot else { return Ok(()) };
        slot.lock().begin(run.map(|run| run.results.origin().clone()), &self.rejects, &runner.notify)?;
        self.work(None, commit)()
    }

    /// Has the next checkpoint come soon, even if nothing is read.
    pub fn hurry(&mut self) {
        self.is_hurried = true;
    }

    /// Asks for one now, if anything has been read. Says whether one is on its way.
    pub fn insist(&mut self, run: &mut Run) -> Result<bool> {
        self.wait()?;
        self.is_awaited = self.is_awaited || run.results.ask_for_checkpoint(false);
        Ok(self.is_awaited)
    }

    /// Returns true while a checkpoint is on its way from the job.
    pub fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    /// Has the job end after one more.
    pub fn stop(&mut self) {
        self.must_stop = true;
    }

    /// Takes away all that the statement has stored.
    pub fn abandon(&mut self) {
        let _ = self.wait();
        self.slot.iter().for_each(|slot| _ = slot.lock().owner.forget(vec![]));
    }

    /// Whether it is time for one. From then on it is not, until the next.
    fn take_turn(&mut self) -> Result<bool> {
        if self.writing.as_ref().is_some_and(JoinHandle::is_finished) {
            self.wait()?;
        }
        let Some((interval, last)) = self.pace.as_mut().filter(|_| self.writing.is_none()) else { return Ok(false) };
        let is_due = last.elapsed() >= if self.is_hurried { HURRIED.min(*interval) } else { *interval };
        *last = if is_due { Instant::now() } else { *last };
        Ok(is_due)
    }

    /// As [`Reading::step`]. A [`Step::Checkpoint`] is to be given to [`Keeper::commit`].
    pub fn step(&mut self, reading: &mut Reading) -> Result<Step> {
        match reading {
            Reading::Job(run) => self.step_job(run, Instant::now() + TICK),
            Reading::Changes(changelog) if self.pace.is_some() => {
                let is_between = !changelog.subscription.has_rows();
                self.is_stopping = is_between && changelog.is_interrupted();
                if is_between && (self.is_awaited || self.is_hurried) && (self.is_stopping || self.take_turn()?) {
                    self.wait()?;
                    self.slot.iter().for_each(|slot| slot.lock().edits.append(&mut changelog.unsaved));
                    self.is_awaited = false;
                    return Ok(Step::Checkpoint(None));
                }
                let step = if self.is_stopping { Step::End } else { changelog.step()? };
                self.is_awaited |= matches!(step, Step::Rows(..));
                Ok(step)
            }
            _ => reading.step(),
        }
    }

    pub fn step_job(&mut self, run: &mut Run, deadline: Instant) -> Result<Step> {
        let is_interrupted = run.runner.interrupt().load(Relaxed);
        if self.pace.is_none() || (is_interrupted && self.slot.is_none()) {
            return run.step_until(deadline);
        }
        if !(self.is_awaited || self.is_stopping) {
            if is_interrupted || self.must_stop {
                self.wait()?;
                self.is_stopping = true;
                run.suspend();
            } else if self.take_turn()? {
                self.is_awaited = run.results.ask_for_checkpoint(self.is_hurried);
            }
        }
        run.next(deadline).inspect(|step| self.is_awaited &= !matches!(step, Step::Checkpoint(_)))
    }

    /// What the checkpoint in hand is to a sink.
    pub fn moment(&self) -> Moment {
        if self.is_stopping && self.slot.is_some() { Moment::Stop } else { Moment::Checkpoint }
    }

    pub fn commit(&mut self, checkpoint: Option<Box<Checkpoint>>, commit: Commit) -> Result<()> {
        let thread =
            std::thread::Builder::new().name("tailrace-checkpoint".into()).spawn(self.work(checkpoint, commit));
        (self.writing, self.is_hurried) = (Some(thread.map_err(|error| Error::io("start a thread", error))?), false);
        Ok(())
    }

    /// Returns when the commit under way, if any, has ended.
    pub fn wait(&mut self) -> Result<()> {
        self.writing
            .take()
            .map_or(Ok(()), |thread| thread.join().map_err(|_| Error::internal("a checkpoint panicked"))?)
    }

    /// Makes the last commit of a statement that has ended, and leaves only its marks.
    pub fn finish(&mut self, commit: Commit, marks: Vec<Edit>) -> Result<()> {
        let Some(slot) = &self.slot else { return self.work(None, commit)() };
        if !commit.sinks.is_empty() || commit.writes.is_some() {
            slot.lock().finish();
            self.work(None, commit)()?;
        }
        slot.lock().owner.forget(marks)
    }

    fn work(
        &self,
        mut checkpoint: Option<Box<Checkpoint>>,
        commit: Commit,
    ) -> impl FnOnce() -> Result<()> + Send + use<> {
        let length = |path: &PathBuf| Some((path.clone(), path.metadata().ok().filter(|own| own.is_file())?.len()));
        let (slot, rejects) = (self.slot.clone(), BTreeMap::from_iter(self.rejects.iter().filter_map(length)));
        move || {
            let (Commit { sinks, mut edits, writes }, mut slot) = (commit, slot.as_ref().map(|slot| slot.lock()));
            let parts = |(name, Prepared { saved, secure, commit })| ((name, saved), secure, commit);
            let (saved, secures, commits): (Vec<_>, Vec<_>, Vec<_>) = sinks.into_iter().map(parts).collect();
            if let Some(slot) = &mut slot {
                edits = [slot.write(checkpoint.as_deref_mut(), saved, rejects)?, edits].concat();
            }
            secures.into_iter().try_for_each(|secure| secure())?;
            match writes {
                Some(writes) => writes(edits)?,
                None => slot.as_ref().map_or(Ok(()), |slot| slot.owner.commit(edits))?,
            }
            commits.into_iter().try_for_each(|commit| commit())?;
            slot.map_or(Ok(()), |slot| slot.settle())?;
            checkpoint.into_iter().for_each(|checkpoint| checkpoint.acknowledge());
            Ok(())
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}
