//! Takes the results of a job that never ends into views.
//!
//! A write to a stream takes all the results that it causes into a commit. The view's ingestion thread takes those that
//! no write causes, such as the rows of a file or a timer.
//!
//! With a state folder, each checkpoint of the job is committed with the changes that it has fed since the last.

mod inherit;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tailrace_common::{Result, types};
use tailrace_exec::memory::{Meter, Size};
use tailrace_plan::node::Plan;
use tailrace_plan::view::Feed;
use tailrace_storage::Edit;
use tailrace_stream::Durability;
use tailrace_stream::{Execution, Manifest, Ranker};
use tailrace_views::{Arrangement, Commit};

use self::inherit::{Inputs, Scratch, Start};
use super::feed::{FeedInput, FeedLog, unsaved};
use crate::recovery::{CheckpointStore, Owner};
use crate::runtime::context::StatementContext;
use crate::runtime::coordinator::{CheckpointCommit, CheckpointCoordinator};
use crate::runtime::job::{RunningJob, Step};
use crate::runtime::{Ingestion, PushedJob, TICK};

pub use self::inherit::ViewHistory;

/// A checkpoint is taken early when a feed has this many bytes to store.
const MOST_UNSAVED_BYTES: usize = 32 << 20;
/// How long the ingestion thread gathers results for one commit.
const GATHERING: Duration = Duration::from_millis(10);

/// How a view keeps the rows of its unbounded inputs.
#[derive(Clone, Copy, Default)]
pub struct Maintenance<'a> {
    /// How far behind the watermark the rows are kept.
    pub retention_nanos: Option<i128>,
    /// The owner of the rows in the state folder, if they are stored.
    pub owner: Option<&'a Owner>,
    /// The view's relation to earlier ones of its name, if it is a materialized view.
    pub history: Option<ViewHistory<'a>>,
    /// Whether the view is being restored. It is then built in the background, and its first reader waits for it.
    pub is_restored: bool,
}

/// The job that feeds a view, and the inputs of the view that its results go to.
pub struct ViewIngestion {
    /// The job, until it ends or fails.
    run: Option<Box<RunningJob>>,
    arrangement: Weak<Arrangement>,
    feed_inputs: Vec<FeedInput>,
    retention_nanos: i128,
    /// The meter of the rows that are retained.
    meter: Meter,
    /// The ids of the pushed streams that the job reads.
    pub streams: BTreeSet<u64>,
    coordinator: CheckpointCoordinator,
    owner: Option<Owner>,
    /// `inputs` and `results` tell whether the job of a replacement can take over this job's state.
    inputs: Inputs,
    results: Vec<String>,
    /// With no state folder, this is the last checkpoint that the job has handed over or started from, if it can take
    /// any.
    manifest: Option<Manifest>,
    scratch: Option<Arc<Scratch>>,
}

impl ViewIngestion {
    /// Starts the job whose outputs are `feeds`. `bound` are their plans as a job can run them, and `launch` runs
    /// those.
    pub fn start(
        arrangement: &Arc<Arrangement>,
        feeds: &[Feed],
        bound: &[Plan],
        maintenance: Maintenance,
        context: &StatementContext,
        launch: impl FnOnce(Option<Durability>) -> Result<Box<RunningJob>>,
    ) -> Result<ViewIngestion> {
        let Start { checkpoints, durability, rows, scratch, writes } =
            Start::find(arrangement, feeds, bound, maintenance, context)?;
        const CURE: &str = "shorten its retention";
        let can_hand_over = checkpoints.is_none() && durability.is_some();
        let run = launch(durability)?;
        drop(writes);
        if can_hand_over {
            run.results.execution().skip_journals();
        }
        let mut feed_inputs = vec![];
        let mut edits = vec![];
        let mut rows = rows.into_iter();
        for (index, feed) in feeds.iter().enumerate() {
            let retained = feed.retired.then(|| (types::tick_nanos(&feed.plan.columns[0].ty).into(), BTreeMap::new()));
            let id = feed.id;
            let has_op = feed.plan.updates();
            let ranker = feed.top.as_ref().map(Ranker::of_top);
            let input = feed_inputs.push_mut(FeedInput {
                id,
                has_op,
                retained,
                retained_bytes: 0,
                unfed: rows.next().unwrap_or_default(),
                log: None,
                ranker,
            });
            let Some(CheckpointStore { owner, resumes, .. }) = &checkpoints else { continue };
            let collection = inherit::collection(owner, index);
            let columns = Vec::from_iter(feed.plan.columns.iter().map(|column| column.ty.clone()).enumerate());
            edits.extend((!resumes).then(|| Edit::clear(&collection)));
            input.log = Some(FeedLog { collection, columns, unsaved: vec![], unsaved_bytes: 0 });
        }
        // The `rejects` files are not cut back to the checkpoint, since others may write to the same files.
        let mut coordinator = CheckpointCoordinator::new(checkpoints, &[], maintenance.owner.is_some(), context);
        coordinator.begin(Some(&run), CheckpointCommit { edits, ..CheckpointCommit::default() }, context)?;
        Ok(ViewIngestion {
            manifest: can_hand_over.then(|| run.results.origin().clone()),
            run: Some(run),
            arrangement: Arc::downgrade(arrangement),
            feed_inputs,
            retention_nanos: maintenance.retention_nanos.unwrap_or(0),
            meter: Meter::alone(&context.budget, format!("the rows that {} retains", arrangement.name), CURE),
            streams: inherit::streams(feeds),
            coordinator,
            owner: maintenance.owner.cloned(),
            inputs: Inputs::of(feeds),
            results: inherit::results(feeds),
            scratch,
        })
    }

    /// Returns the job's execution, until it ends or fails.
    pub fn execution(&self) -> Option<&Arc<Execution>> {
        self.run.as_ref().map(|run| run.results.execution())
    }

    /// Returns the ids of the view's inputs that the job's results go to.
    pub fn feeds(&self) -> Vec<u64> {
        self.feed_inputs.iter().map(|input| input.id).collect()
    }

    /// Describes the job to the writers of its streams, if it reads nothing else that goes on.
    pub fn as_pushed(&self, ingestion: Weak<Mutex<dyn Ingestion>>) -> Option<PushedJob> {
        let run = self.run.as_ref().filter(|run| run.results.execution().is_pushed())?;
        let lookups = || run.held.iter().map(|view| (**view).as_ref());
        Some(PushedJob {
            ingestion,
            streams: self.streams.iter().copied().collect(),
            feeds: self.feeds(),
            lookups: lookups().map(|arrangement| arrangement.id).collect(),
            looked_up_inputs: lookups().flat_map(|arrangement| arrangement.inputs()).copied().collect(),
        })
    }

    fn note(&mut self, outcome: Result<()>, commit: &mut Commit) {
        if let Err(error) = outcome {
            self.feed_inputs.iter().for_each(|input| commit.fail(input.id, &error));
            if let Some(run) = self.run.take() {
                *run.context.guard.query.failure.lock() = Some(error);
            }
        }
    }

    fn take(&mut self, commit: &mut Commit) -> Result<()> {
        let (Some(run), began) = (&mut self.run, Instant::now()) else { return Ok(()) };
        let parts = self.arrangement.upgrade().map_or(vec![], |arrangement| arrangement.parts().collect());
        let is_fed = |part: &Arc<Arrangement>| self.feed_inputs.iter().any(|input| part.reads(input.id));
        parts.into_iter().filter(is_fed).try_for_each(|part| part.check_memory())?;
        let execution = run.results.execution().clone();
        let mut has_ended = false;
        for input in &mut self.feed_inputs {
            let unfed = std::mem::take(&mut input.unfed);
            input.feed(unfed, commit);
        }
        if self.feed_inputs.iter().flat_map(|input| &input.log).any(|log| log.unsaved_bytes > MOST_UNSAVED_BYTES) {
            self.coordinator.wait()?;
            self.coordinator.expedite();
        }
        loop {
            let was_settled = execution.is_settled();
            match self.coordinator.step_job(run, Instant::now())? {
                Step::Rows(output, batch) => {
                    let changes = self.feed_inputs[output].take(&batch)?;
                    self.feed_inputs[output].feed(changes, commit)
                }
                Step::Checkpoint(checkpoint) => {
                    self.coordinator.commit(checkpoint, unsaved(&mut self.feed_inputs, self.owner.clone()))?
                }
                // A checkpoint has just been asked for.
                Step::Idle if execution.is_pushed() && was_settled && !execution.is_settled() => {}
                Step::Idle if execution.is_pushed() && !was_settled => {
                    execution.wait(Duration::from_millis(1), || execution.is_settled() || execution.has_results())
                }
                Step::Idle if execution.has_results() => {}
                Step::Idle => break,
                Step::End => {
                    has_ended = true;
                    break;
                }
            }
            if !execution.is_pushed() && !run.results.has_rows() && began.elapsed() > GATHERING {
                break;
            }
        }
        if let Some(watermark) = execution.watermark_nanos() {
            self.feed_inputs.iter_mut().for_each(|input| input.retire(watermark - self.retention_nanos, commit));
        }
        self.run.take_if(|_| has_ended);
        self.meter.set(Size::pinned(self.feed_inputs.iter().map(|input| input.retained_bytes).sum()))
    }

    /// Stops the job after a last checkpoint.
    fn suspend(&mut self) -> Result<()> {
        let Some(run) = self.run.as_mut().filter(|_| self.coordinator.is_durable()) else { return Ok(()) };
        self.coordinator.stop();
        loop {
            match self.coordinator.step_job(run, Instant::now() + TICK)? {
                Step::Rows(output, batch) => _ = self.feed_inputs[output].take(&batch)?,
                Step::Checkpoint(checkpoint) => {
                    self.coordinator.commit(checkpoint, unsaved(&mut self.feed_inputs, self.owner.clone()))?
                }
                Step::Idle => {}
                Step::End => return self.coordinator.wait(),
            }
        }
    }
}

impl Ingestion for ViewIngestion {
    fn drain(&mut self, commit: &mut Commit) {
        let taken = self.take(commit);
        self.note(taken, commit)
    }

    fn save(&mut self, commit: &mut Commit) {
        let mut save = || {
            while let Some(run) = self.run.as_mut().filter(|_| self.owner.is_some())
                && self.coordinator.request_now(run)?
            {
                self.take(commit)?;
            }
            Ok(())
        };
        let saved = save();
        self.note(saved, commit)
    }
}

impl Drop for ViewIngestion {
    fn drop(&mut self) {
        if let (Err(error), Some(run)) = (self.suspend(), &self.run) {
            (run.context.notify)(format!("a view's last checkpoint has failed: {}", error.message()));
        }
    }
}
