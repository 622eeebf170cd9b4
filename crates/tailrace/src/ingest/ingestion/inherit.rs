//! Finds the state that the job of a view starts from, when the view has been stored before or replaces another.
//!
//! An edited view is rebuilt if its inputs can be read again. If they cannot, it keeps its rows and its job's state, as
//! far as the edit leaves their meaning the same. It never loses them unless the user says so.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::Value;
use tailrace_common::{Error, Result};
use tailrace_plan::job::Job;
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::source::Source;
use tailrace_plan::view::{Feed, Op};
use tailrace_storage::{Edit, Segments, Store};
use tailrace_stream::{Durability, Manifest};
use tailrace_views::{Arrangement, Changes, Commit, consolidate};
use tempfile::TempDir;

use super::{Maintenance, ViewIngestion};
use crate::recovery::diffs;
use crate::recovery::{CheckpointKind, CheckpointStore, Owner, results_of};
use crate::runtime::context::StatementContext;
use crate::runtime::job::Step;
use crate::runtime::job::plan_job;
use crate::runtime::locks::LockOwner;
use crate::runtime::{Ingestion, TICK};

/// The key in the state folder under which [`ViewHistory::computation`] is stored.
const COMPUTATION: &str = "computation";

/// How a materialized view relates to the earlier ones of its name.
#[derive(Clone, Copy)]
pub struct ViewHistory<'a> {
    pub name: &'a str,
    /// A hash of the view's query, and of the plain views and computed columns under that.
    pub computation: u64,
    /// Whether the state folder has another query under the view's name. This is used only if the folder has no hash
    /// for the view.
    pub is_edited: bool,
    /// The job of the view that is being replaced, if that is running.
    pub predecessor: Option<&'a Mutex<ViewIngestion>>,
}

/// The properties that all unbounded inputs of a job have.
#[derive(Clone, Copy)]
pub struct Inputs {
    are_repeatable: bool,
    are_pushed: bool,
    /// Whether a checkpoint says where each input goes on. It does not for a pipe or a socket.
    are_resumable: bool,
}

impl Inputs {
    pub fn of(feeds: &[Feed]) -> Inputs {
        let all = |holds: fn(&dyn Source) -> bool| {
            let fails = |plan: &Plan| matches!(&plan.node, Node::Scan(table, _) if table.source.is_unbounded() && !holds(&*table.source));
            !feeds.iter().any(|feed| feed.plan.any(&fails))
        };
        Inputs {
            are_repeatable: all(|source| source.is_repeatable()),
            are_pushed: all(|source| source.pushed().is_some()),
            are_resumable: all(|source| source.is_repeatable() || source.pushed().is_some()),
        }
    }
}

/// A temporary store for the checkpoint by which a view hands its job's state to its replacement, when there is no
/// state folder.
pub struct Scratch {
    store: Store,
    _folder: TempDir,
}

/// The state that a view's job starts from.
#[derive(Default)]
pub struct Start {
    pub checkpoints: Option<CheckpointStore>,
    pub durability: Option<Durability>,
    /// The rows that each feed has given so far. This is empty if the job starts afresh.
    pub rows: Vec<Changes>,
    pub scratch: Option<Arc<Scratch>>,
    /// The locks that keep rows from being pushed between the predecessor's checkpoint and the start of the new
    /// job.
    pub writes: Option<LockOwner>,
}

/// Describes the rows of each feed. The descriptions must stay the same for stored rows to be kept.
pub fn results(feeds: &[Feed]) -> Vec<String> {
    feeds.iter().zip(1..).map(|(feed, number)| results_of(&format!("input {number}"), &feed.plan)).collect()
}

/// Returns the ids of the pushed streams that some feeds read.
pub fn streams(feeds: &[Feed]) -> BTreeSet<u64> {
    fn of_plan(plan: &Plan) -> Vec<u64> {
        let scanned = if let Node::Scan(table, _) = &plan.node { table.source.pushed() } else { None };
        scanned.into_iter().chain(plan.inputs.iter().flat_map(of_plan)).collect()
    }
    feeds.iter().flat_map(|feed| of_plan(&feed.plan)).collect()
}

pub fn collection(owner: &Owner, feed: usize) -> String {
    owner.collection(&format!("feed-{feed}"))
}

fn needs_drop(name: &str, reason: &str) -> Error {
    Error::query(format!("\"{name}\" cannot be replaced without losing its rows: {reason}"))
        .hint(format!("to start it afresh, first write DROP MATERIALIZED VIEW {name}"))
        .coded("55000")
        .near(name)
}

impl Start {
    /// Finds the state for the job whose outputs are some `feeds` of an arrangement. `bound` are their plans.
    pub fn find(
        arrangement: &Arrangement,
        feeds: &[Feed],
        bound: &[Plan],
        maintenance: Maintenance,
        context: &StatementContext,
    ) -> Result<Start> {
        let mut start = Start::default();
        let mut inherited = None;
        // With no state folder, the view's rows are all that is left of what it was fed, so the view must be just its
        // feed.
        let can_hand_over = maintenance.history.is_some()
            && Inputs::of(feeds).are_pushed
            && context.runtime.workers.leader.is_none()
            && matches!(feeds, [feed] if !feed.retired && arrangement.relation.op == Op::Feed(feed.id));
        if maintenance.owner.is_none() && can_hand_over {
            let segments = Segments::at(std::env::temp_dir().as_path().into());
            start.durability = Some(Durability { segments, resume: None, may_drop: false });
        }
        let predecessor = maintenance.history.and_then(|history| Some((history.name, history.predecessor?)));
        if maintenance.owner.is_none() && predecessor.is_none() {
            return Ok(start);
        }
        let job = plan_job(bound, true, context)?;
        let mut mismatch = None;
        if let Some((name, predecessor)) = predecessor {
            let read = &predecessor.lock().streams | &streams(feeds);
            start.writes = Some(context.lock_streams(&read)?);
            let mut old = predecessor.lock();
            mismatch = old.mismatch(&job, feeds).map(|reason| needs_drop(name, &reason));
            match maintenance.owner {
                _ if old.has_read_nothing() => mismatch = None,
                Some(owner) if old.run.is_some() && old.inputs.are_resumable => {
                    inherited = Some(old.copy_to(owner, context)?)
                }
                _ if old.inputs.are_repeatable => mismatch = None,
                _ if let Some(mismatch) = mismatch => return Err(mismatch),
                _ if !old.inputs.are_resumable => return Err(needs_drop(name, "it reads a pipe or a connection")),
                None if old.manifest.is_some() && can_hand_over => old.hand_over(&mut start, context)?,
                _ => return Err(needs_drop(name, "with no state folder, the rows under its query are not kept")),
            }
        }
        let Some(owner) = maintenance.owner else { return Ok(start) };
        let (checkpoints, durability) = open_checkpoints(owner, &job, feeds, maintenance.history, mismatch, context)?;
        for (index, feed) in feeds.iter().enumerate() {
            let stored = owner.take(&collection(owner, index))?.batches;
            let stored = inherited.as_mut().and_then(|all| all.next()).unwrap_or(stored.into());
            let order = Vec::from_iter(0..feed.plan.columns.len());
            consolidate(
                start.rows.push_mut(diffs::changes(stored.into_iter().filter(|_| checkpoints.resumes), &order)?),
            );
        }
        Ok(Start { checkpoints: Some(checkpoints), durability: Some(durability), ..start })
    }
}

/// Opens the stored checkpoints of a job whose outputs are `feeds`. The stored rows and the job's state are kept
/// together or not at all. `mismatch` is the reason why a predecessor's cannot be kept, if there is one.
fn open_checkpoints(
    owner: &Owner,
    job: &Job,
    feeds: &[Feed],
    history: Option<ViewHistory>,
    mismatch: Option<Error>,
    context: &StatementContext,
) -> Result<(CheckpointStore, Durability)> {
    let mut checkpoints = CheckpointStore::open(owner.clone(), CheckpointKind::Feeds)?;
    let state = &owner.state;
    let strict = Durability { may_drop: false, ..checkpoints.durability() };
    let fit = checkpoints
        .expect(results(feeds), context.settings.is_legacy(), &strict, &context.notify)
        .and_then(|()| Manifest::of(job, Some(&strict), &context.notify));
    if let Some(ViewHistory { name, computation, is_edited, .. }) = history {
        let stored = state.store.get::<u64>(&owner.key(COMPUTATION))?;
        checkpoints.edits.push(Edit::put(&owner.key(COMPUTATION), &computation, vec![])?);
        let is_edited = stored.map_or(is_edited, |stored| stored != computation);
        if let Some(earlier) = strict.resume.as_ref().filter(|_| is_edited) {
            if let Some(rewound) = earlier.rewound(job)? {
                (context.notify)(format!("\"{name}\" has been edited, and is rebuilt from the start of its input"));
                checkpoints.start_afresh();
                return Ok((checkpoints, state.durability(Some(rewound))));
            }
            if fit.is_ok() {
                (context.notify)(format!(
                    "\"{name}\" keeps the rows that it has, since its input cannot be read again; the edit holds for the rows to come"
                ));
            }
        }
    }
    match (fit, mismatch) {
        (Ok(_), _) => {}
        (Err(_), Some(mismatch)) => return Err(mismatch),
        (Err(error), None) if state.may_drop => {
            (context.notify)(format!("{}; the view starts afresh", error.message()));
            checkpoints.start_afresh();
        }
        (Err(error), None) => return Err(error),
    }
    let durability = checkpoints.durability();
    Ok((checkpoints, durability))
}

type StoredRows = Vec<arrow::array::RecordBatch>;

impl ViewIngestion {
    fn has_read_nothing(&self) -> bool {
        let Some(run) = &self.run else { return false };
        run.results.origin().rows() == 0 && run.results.execution().rows_read() == 0
    }

    /// Fails if replacing the view with one that reads no stream would lose rows that no input can give again.
    pub fn refuse_loss(&self, name: &str) -> Result<()> {
        match self.inputs.are_repeatable || self.has_read_nothing() {
            true => Ok(()),
            false => Err(needs_drop(name, "the query no longer reads a stream")),
        }
    }

    /// Returns the reason why `job` cannot take over this job's state and rows, if there is one.
    fn mismatch(&self, job: &Job, feeds: &[Feed]) -> Option<String> {
        let Some(run) = &self.run else { return Some("the job that fed it has stopped".into()) };
        let other_rows = || (results(feeds) != self.results).then(|| "the query now computes other results".into());
        run.results.origin().differences(job).into_iter().next().or_else(other_rows)
    }

    /// Takes a checkpoint, and commits a copy of it and of the stored rows for `successor`. Returns the rows of each
    /// feed.
    fn copy_to(&mut self, successor: &Owner, context: &StatementContext) -> Result<std::vec::IntoIter<StoredRows>> {
        let mut commit = Commit::default();
        let mut save = || {
            self.run.as_mut().map_or(Ok(false), |run| self.coordinator.request_now(run))?;
            while self.coordinator.is_awaited() && self.run.is_some() {
                self.take(&mut commit)?;
                std::thread::sleep(Duration::from_millis(1));
            }
            self.coordinator.wait()
        };
        let saved = save();
        self.note(saved.clone(), &mut commit);
        context.runtime.views.commit(commit);
        saved?;
        let store = &successor.state.store;
        let mut edits = vec![];
        let mut rows = vec![];
        let owner = self.owner.as_ref().ok_or_else(|| Error::internal("a view is not in the state folder"))?;
        let segments = CheckpointStore::open(owner.clone(), CheckpointKind::Feeds)?
            .durability()
            .resume
            .map(|manifest| manifest.segments());
        for (name, segments) in [(CheckpointKind::Feeds.name(), segments.unwrap_or_default()), (COMPUTATION, vec![])] {
            if let Some(value) = store.get::<Value>(&owner.key(name))? {
                edits.push(Edit::put(&successor.key(name), &value, segments)?);
            }
        }
        for feed in 0..self.feed_inputs.len() {
            let batches: &StoredRows = rows.push_mut(store.read(&collection(owner, feed))?.batches.into());
            let copy = collection(successor, feed);
            edits.extend(batches.iter().map(|batch| Edit::change(&copy, batch.clone())));
        }
        successor.commit(edits).map(|()| rows.into_iter())
    }

    /// Writes a checkpoint to a temporary folder for `start`, when there is no state folder. No row may be pushed
    /// meanwhile.
    fn hand_over(&mut self, start: &mut Start, context: &StatementContext) -> Result<()> {
        let mut commit = Commit::default();
        self.drain(&mut commit);
        context.runtime.views.commit(commit);
        let stopped = || Error::internal("a view's job has stopped");
        let scratch = match &self.scratch {
            Some(scratch) => scratch.clone(),
            None => {
                let folder = tempfile::tempdir().map_err(|error| Error::io("make a temporary folder", error))?;
                let store = Store::open(folder.path(), context.on_background_warning.clone())?;
                self.scratch.insert(Scratch { store, _folder: folder }.into()).clone()
            }
        };
        let (run, manifest) = self.run.as_mut().zip(self.manifest.as_mut()).ok_or_else(stopped)?;
        run.results.ask_for_checkpoint(true).then_some(()).ok_or_else(stopped)?;
        // A timer may close windows until the checkpoint is taken. Their rows go to the successor, and to this view in
        // case it stays.
        let mut late_rows = vec![];
        loop {
            match run.next(Instant::now() + TICK)? {
                Step::Rows(_, batch) => late_rows.extend(self.feed_inputs[0].take(&batch)?),
                Step::Checkpoint(Some(mut checkpoint)) => break checkpoint.write(&scratch.store, manifest)?,
                Step::Idle | Step::Checkpoint(None) => {}
                Step::End => return Err(stopped()),
            }
        }
        self.feed_inputs[0].unfed.extend(late_rows.iter().cloned());
        let id = self.arrangement.upgrade().ok_or_else(stopped)?.id;
        start.rows = vec![[context.runtime.views.read(id, context.interrupt())?.changes(), late_rows].concat()];
        let segments = scratch.store.segments.clone();
        let resume = Some(Arc::new(manifest.clone()));
        start.durability = Some(Durability { segments, resume, may_drop: false });
        start.scratch = Some(scratch);
        Ok(())
    }
}
