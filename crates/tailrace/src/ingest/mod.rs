//! Takes the results of a job that never ends into views.
//!
//! Results are taken only by whoever has the right to commit. A write to a stream takes all that it
//! causes, into its own commit. What comes of itself, from a file or a timer, a pump takes.
//!
//! With a state folder, each checkpoint of the job comes with the changes that it has fed since the last.

mod inherit;
pub mod thread;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use tailrace_common::{Result, types};
use tailrace_plan::view::Feed;
use tailrace_storage::Edit;
use tailrace_stream::{Execution, Manifest, Ranker};
use tailrace_views::row::{self, Row};
use tailrace_views::{Arrangement, Changes, Committer, Diff, consolidate};

pub use self::inherit::ViewHistory;
use self::inherit::{Inputs, Scratch, Start};
use crate::query::launcher::Launcher;
use crate::query::maintain::Maintenance;
use crate::recovery::{CheckpointStore, Owner};
use crate::runtime::context::StatementContext;
use crate::runtime::coordinator::{CheckpointCoordinator, Commit};
use crate::runtime::job::{RunningJob, Step, TICK};
use crate::tables::diffs;

/// A checkpoint comes early when a feed has this much to store.
const MOST_UNSAVED_BYTES: usize = 32 << 20;
/// How long a pump gathers results for one commit.
const GATHERING: Duration = Duration::from_millis(10);

pub struct ViewIngestion {
    /// Until it ends or fails.
    run: Option<Box<RunningJob>>,
    arrangement: Weak<Arrangement>,
    feed_inputs: Vec<FeedInput>,
    retention_nanos: i128,
    coordinator: CheckpointCoordinator,
    owner: Option<Owner>,
    /// What a view that takes its view's place must know of it.
    inputs: Inputs,
    results: Vec<String>,
    /// With no state folder, the last checkpoint that it has handed over or started from, if it can take any.
    manifest: Option<Manifest>,
    scratch: Option<Arc<Scratch>>,
}

struct FeedInput {
    id: u64,
    has_op: bool,
    /// If its rows are retired: the nanoseconds in a tick of their time, and the rows behind that time.
    retained: Option<(i128, BTreeMap<Row, Diff>)>,
    /// Rows that were given before it started or outside a commit, until they are fed.
    unfed: Changes,
    log: Option<FeedLog>,
    /// If its reader wants only the top of each key.
    ranker: Option<Ranker>,
}

/// A feed's rows in the state folder.
struct FeedLog {
    collection: String,
    columns: Vec<(usize, DataType)>,
    unsaved: Changes,
    unsaved_bytes: usize,
}

impl FeedLog {
    fn note(&mut self, changes: impl IntoIterator<Item = (Row, Diff)>) {
        self.unsaved.extend(changes.into_iter().inspect(|(row, _)| self.unsaved_bytes += row.len() + 8));
    }
}

impl ViewIngestion {
    pub fn start(
        arrangement: &Arc<Arrangement>,
        feeds: &[Feed],
        maintenance: Maintenance,
        context: &StatementContext,
    ) -> Result<ViewIngestion> {
        let (mut launcher, plans) =
            (Launcher::new(context), Vec::from_iter(feeds.iter().map(|feed| feed.plan.clone())));
        let bound = launcher.bind(plans)?;
        let Start { checkpoints, durability, rows, scratch, writes } =
            Start::find(arrangement, feeds, &bound, maintenance, context)?;
        let can_hand_over = checkpoints.is_none() && durability.is_some();
        let run = launcher.start(&bound, durability)?;
        drop(writes);
        if can_hand_over {
            run.results.execution().skip_journals();
        }
        let (mut feed_inputs, mut edits, mut rows) = (vec![], vec![], rows.into_iter());
        for (index, feed) in feeds.iter().enumerate() {
            let retained = feed.retired.then(|| (types::tick_nanos(&feed.plan.columns[0].ty).into(), BTreeMap::new()));
            let (id, has_op, ranker) = (feed.id, feed.plan.updates(), feed.top.as_ref().map(Ranker::of_top));
            let input = feed_inputs.push_mut(FeedInput {
                id,
                has_op,
                retained,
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
        // What the job rejects after its checkpoint is not cut off again: others may write to the same file.
        let mut coordinator = CheckpointCoordinator::new(checkpoints, &[], maintenance.owner.is_some(), context);
        coordinator.begin(Some(&run), Commit { edits, ..Commit::default() }, context)?;
        Ok(ViewIngestion {
            manifest: can_hand_over.then(|| run.results.origin().clone()),
            run: Some(run),
            arrangement: Arc::downgrade(arrangement),
            feed_inputs,
            retention_nanos: maintenance.retention_nanos.unwrap_or(0),
            coordinator,
            owner: maintenance.owner.cloned(),
            inputs: Inputs::of(feeds),
            results: inherit::results(feeds),
            scratch,
        })
    }

    /// Its job, until that ends or fails.
    pub fn execution(&self) -> Option<&Arc<Execution>> {
        self.run.as_ref().map(|run| run.results.execution())
    }

    pub fn is_pushed(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.results.execution().is_pushed())
    }

    /// Adds the job's results to the next commit: if it reads only what is pushed, all that it will have of that.
    pub fn drain(&mut self, committer: &mut Committer) {
        let taken = self.take(committer);
        self.note(taken, committer)
    }

    /// Commits a checkpoint if the job looks up one of some tables, which are about to change. Pushed rows that
    /// are taken from the log after a crash then find the rows that they found before.
    pub fn save_before(&mut self, tables: &[u64], committer: &mut Committer) {
        let looks_up = |run: &RunningJob| run.held.iter().any(|own| tables.iter().any(|id| own.arrangement.reads(*id)));
        let mut save = || {
            while self.is_pushed()
                && let Some(run) = self.run.as_mut().filter(|run| self.owner.is_some() && looks_up(run))
                && self.coordinator.request_now(run)?
            {
                self.take(committer)?;
            }
            Ok(())
        };
        let saved = save();
        self.note(saved, committer)
    }

    fn note(&mut self, outcome: Result<()>, committer: &mut Committer) {
        if let Err(error) = outcome {
            self.feed_inputs.iter().for_each(|input| committer.fail(input.id, &error));
            if let Some(run) = self.run.take() {
                *run.context.guard.query.failure.lock() = Some(error);
            }
        }
    }

    fn take(&mut self, committer: &mut Committer) -> Result<()> {
        let (Some(run), began) = (&mut self.run, Instant::now()) else { return Ok(()) };
        let parts = self.arrangement.upgrade().map_or(vec![], |arrangement| arrangement.parts().collect());
        let is_fed = |part: &Arc<Arrangement>| self.feed_inputs.iter().any(|input| part.reads(input.id));
        parts.into_iter().filter(is_fed).try_for_each(|part| part.check_memory())?;
        let (execution, mut has_ended) = (run.results.execution().clone(), false);
        for input in &mut self.feed_inputs {
            let unfed = std::mem::take(&mut input.unfed);
            input.feed(unfed, committer);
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
                    self.feed_inputs[output].feed(changes, committer)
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
            self.feed_inputs.iter_mut().for_each(|input| input.retire(watermark - self.retention_nanos, committer));
        }
        self.run.take_if(|_| has_ended);
        Ok(())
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

impl Drop for ViewIngestion {
    fn drop(&mut self) {
        if let (Err(error), Some(run)) = (self.suspend(), &self.run) {
            (run.context.notify)(format!("a view's last checkpoint has failed: {}", error.message()));
        }
    }
}

/// The commit of what has been fed since the last.
fn unsaved(feed_inputs: &mut [FeedInput], owner: Option<Owner>) -> Commit {
    let take = |log: &mut FeedLog| {
        log.unsaved_bytes = 0;
        (log.collection.clone(), log.columns.clone(), std::mem::take(&mut log.unsaved))
    };
    let all = Vec::from_iter(feed_inputs.iter_mut().flat_map(|input| &mut input.log).map(take));
    let writes = move |mut edits: Vec<Edit>| {
        for (collection, columns, mut changes) in all {
            consolidate(&mut changes);
            edits.extend(diffs::batches(&changes, &columns)?.into_iter().map(|rows| Edit::change(&collection, rows)));
        }
        owner.map_or(Ok(()), |owner| owner.commit(edits))
    };
    Commit { writes: Some(Box::new(writes)), ..Commit::default() }
}

impl FeedInput {
    fn take(&mut self, batch: &RecordBatch) -> Result<Changes> {
        // The state folder gets every row, since the query may be resumed with another limit.
        let top = self.ranker.as_mut().filter(|_| self.log.is_none()).map(|ranker| ranker.thin(batch)).transpose()?;
        let changes = diffs::batch_changes(top.as_ref().unwrap_or(batch), self.has_op)?;
        self.log.iter_mut().for_each(|log| log.note(changes.iter().cloned()));
        Ok(changes)
    }

    fn feed(&mut self, mut changes: Changes, committer: &mut Committer) {
        if let Some((_, retained)) = &mut self.retained {
            for (row, diff) in &mut changes {
                match retained.entry(std::mem::replace(row, Row::new(row::split(row, 1).1))) {
                    Entry::Occupied(held) if *held.get() == -*diff => _ = held.remove(),
                    entry => *entry.or_default() += *diff,
                }
            }
        }
        committer.change(self.id, changes, None);
    }

    /// Takes back the rows whose time is before `horizon_nanos`.
    fn retire(&mut self, horizon_nanos: i128, committer: &mut Committer) {
        let Some((tick_nanos, retained)) = &mut self.retained else { return };
        let kept = retained.split_off(&Row::integer(horizon_nanos.div_euclid(*tick_nanos)));
        let retired = Vec::from_iter(std::mem::replace(retained, kept).into_iter().map(|(row, count)| (row, -count)));
        committer.change(
            self.id,
            retired.iter().map(|(row, diff)| (Row::new(row::split(row, 1).1), *diff)).collect(),
            None,
        );
        self.log.as_mut().into_iter().zip([retired]).for_each(|(log, retired)| log.note(retired));
    }
}
