//! Runs queries into their targets. The rows of a query that ends are one write to a table. Those of a query that never
//! ends are committed as they come, or with each checkpoint if the job stores checkpoints.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use tailrace_common::{Error, ErrorKind, Result};
use tailrace_connectors::{Moment, Sink, Writing, open_sink};
use tailrace_plan::node::Plan;
use tailrace_storage::Edit;
use tailrace_stream::{Handovers, SinkOffer};

use super::buffer::WriteBuffer;
use super::target::{Target, TargetKind};
use super::upserts::Materializer;
use crate::query::cursor::Cursor;
use crate::query::launcher::Launcher;
use crate::query::rows::Rows;
use crate::recovery::{CheckpointStore, JobRecord};
use crate::runtime::activity::QueryKind;
use crate::runtime::background::BackgroundJobs;
use crate::runtime::context::StatementContext;
use crate::runtime::coordinator::{CheckpointCommit, CheckpointCoordinator};
use crate::runtime::job::Step;
use crate::transaction::{Scope, Transaction};

/// A job waits for the commit under way once it holds this many bytes for the next.
const MOST_HELD_BYTES: usize = 32 << 20;

/// Starts an `INSERT` or a `COPY TO` whose input never ends as a background job. Its result is the job's id.
pub fn start_job(
    plans: Vec<Plan>,
    targets: Vec<Target>,
    jobs: &BackgroundJobs,
    context: &StatementContext,
) -> Result<Rows> {
    let earlier = earlier(&targets, true, context)?;
    let context = context.for_background(QueryKind::Job, earlier.as_ref().and_then(|job| job.id));
    let checkpoints = checkpoints(earlier, &targets, &context)?;
    let result = Rows::of_job(&context.guard.query)?;
    let Some(mut writer) = Writer::open(Launcher::new(&context), plans, targets, checkpoints)? else {
        return Ok(result);
    };
    jobs.spawn(context.interrupt().clone(), move || {
        if let Some(error) = writer
            .run(&Transaction::new(&context.runtime, Scope::Job))
            .err()
            .filter(|error| error.kind() != ErrorKind::Interrupted)
        {
            // No later start would find a table that has been dropped.
            if error.sqlstate() == "42P01" {
                writer.coordinator.abandon();
            }
            (context.on_background_warning)(format!("job {} has failed: {error}", context.guard.query.id));
            *context.guard.query.failure.lock() = Some(error);
        }
    })?;
    Ok(result)
}

/// Runs queries into their targets, and returns the number of rows written. Rows that end are part of the
/// statement's `transaction`.
pub fn write(plans: Vec<Plan>, targets: Vec<Target>, launcher: Launcher, transaction: &Transaction) -> Result<u64> {
    let context = launcher.context;
    let is_unbounded = plans.iter().any(Plan::is_unbounded);
    let stored = targets.iter().filter(|target| is_stored(target)).count();
    let is_one_write = !is_unbounded && (stored == targets.len() || (stored > 0 && transaction.scope == Scope::Block));
    let mut store = None;
    if let Some(durable) = &context.durable {
        durable.note_plans(&plans);
        let resumes = if is_unbounded { durable.is_resumable() } else { durable.is_in_script() && !is_one_write };
        if resumes {
            store = checkpoints(earlier(&targets, false, context)?, &targets, context)?;
        }
    }
    Writer::open(launcher, plans, targets, store)?.map_or(Ok(0), |mut writer| writer.run(transaction))
}

/// Fills the new table of a `CREATE TABLE AS`. The rows are committed at once, and go with the table if that is rolled back.
pub fn fill(rows: Plan, target: Target, launcher: Launcher) -> Result<u64> {
    let transaction = Transaction::new(&launcher.context.runtime, Scope::Statement);
    Writer::open(launcher, vec![rows], vec![target], None)?.map_or(Ok(0), |mut writer| writer.run(&transaction))
}

/// Commits a job's rows together with `edits`. Returns the number of rows that `ON CONFLICT` has left out.
fn commit_for_job(buffer: WriteBuffer, edits: Vec<Edit>, context: &StatementContext) -> Result<u64> {
    let transaction = Transaction::new(&context.runtime, Scope::Job);
    let left_out = buffer.write(&transaction, context)?;
    transaction.commit(edits, None, context).map(|()| left_out)
}

fn is_stored(target: &Target) -> bool {
    matches!(target.kind, TargetKind::Stored(..))
}

fn names(targets: &[Target]) -> Vec<String> {
    targets.iter().map(|target| target.name.clone()).collect()
}

/// Returns the stored job that a statement resumes, if there is one.
fn earlier(targets: &[Target], is_background: bool, context: &StatementContext) -> Result<Option<JobRecord>> {
    context.durable.as_ref().map_or(Ok(None), |durable| durable.job(&names(targets), is_background))
}

fn checkpoints(
    earlier: Option<JobRecord>,
    targets: &[Target],
    context: &StatementContext,
) -> Result<Option<CheckpointStore>> {
    let (Some(durable), query) = (&context.durable, &context.guard.query) else { return Ok(None) };
    let id = (query.kind == QueryKind::Job).then_some(query.id);
    let results = targets.iter().map(|target| target.results.clone());
    durable.checkpoints(earlier, id, (names(targets), results.collect()), &context.notify).map(Some)
}

/// A statement's sinks, by the names of their targets.
type Sinks = BTreeMap<String, Box<dyn Sink>>;

fn open_sinks(
    plans: &[Plan],
    targets: &[Target],
    mut checkpoints: Option<&mut CheckpointStore>,
    context: &StatementContext,
) -> Result<Sinks> {
    let is_unbounded = plans.iter().any(Plan::is_unbounded);
    let mut sinks = Sinks::new();
    for (Target { name, kind, .. }, plan) in targets.iter().zip(plans) {
        let (TargetKind::Sink(options, mode), false) = (kind, sinks.contains_key(name)) else { continue };
        let schema = Schema::new(plan.fields()).into();
        let resumable = checkpoints.as_mut().map(|checkpoints| checkpoints.sink(name)).transpose()?;
        let notify = context.notify.clone();
        let interrupt = context.interrupt().clone();
        let pool = context.runtime.workers.pool.clone();
        let writing = Writing { options, schema, mode: *mode, is_unbounded, resumable, notify, pool, interrupt };
        sinks.insert(name.clone(), open_sink(writing)?);
    }
    Ok(sinks)
}

/// The materializers of the sinks that take an updating result under a key that may not be unique, by the names of
/// their targets.
type Materializers = BTreeMap<String, Materializer>;

fn open_materializers(
    plans: &[Plan],
    targets: &[Target],
    mut checkpoints: Option<&mut CheckpointStore>,
) -> Result<Materializers> {
    let mut materializers = Materializers::new();
    for (Target { name, kind, .. }, plan) in targets.iter().zip(plans) {
        let (TargetKind::Sink(options, _), false) = (kind, materializers.contains_key(name)) else { continue };
        if !plan.updates() && Launcher::is_job(plan) {
            continue;
        }
        let key = options.roles.key_columns(&plan.fields())?;
        let is_shared = targets.iter().filter(|target| target.name == *name).count() > 1;
        if is_shared || !plan.is_unique(&key) {
            materializers.insert(name.clone(), Materializer::open(name, plan, key, checkpoints.as_deref_mut())?);
        }
    }
    Ok(materializers)
}

struct Writer {
    // The coordinator is dropped first, so that the commit under way ends before the sinks close.
    coordinator: CheckpointCoordinator,
    cursor: Cursor,
    is_unbounded: bool,
    /// Whether rows for tables and streams wait for a checkpoint.
    is_durable: bool,
    targets: Arc<[Target]>,
    sinks: Sinks,
    materializers: Materializers,
    buffer: WriteBuffer,
    count: u64,
    context: StatementContext,
}

impl Writer {
    /// Starts the queries and opens their sinks. Returns `None` if an earlier run had finished but for the sinks' last
    /// commit, which this completes.
    fn open(
        mut launcher: Launcher,
        plans: Vec<Plan>,
        targets: Vec<Target>,
        mut checkpoints: Option<CheckpointStore>,
    ) -> Result<Option<Writer>> {
        let context = launcher.context.clone();
        let is_unbounded = plans.iter().any(Plan::is_unbounded);
        let is_durable = checkpoints.is_some();
        let has_sinks = !targets.iter().all(is_stored);
        launcher.has_sinks = has_sinks;
        if let Some(checkpoints) = checkpoints.as_mut().filter(|checkpoints| checkpoints.is_finished()) {
            open_sinks(&plans, &targets, Some(checkpoints), &context)?;
            return checkpoints.owner.forget(context.completion_edits()?).map(|()| None);
        }
        // A new job opens its sinks first, so that it reads no row if one is refused. A resumed job starts its queries
        // first, so that it leaves its sinks as they were if its checkpoint does not fit.
        let fresh = checkpoints
            .as_ref()
            .filter(|checkpoints| !checkpoints.resumes)
            .map(|checkpoints| checkpoints.owner.clone());
        let opened = match checkpoints.as_ref().is_some_and(|checkpoints| checkpoints.resumes) {
            true => launcher
                .open(plans.clone(), checkpoints.as_ref())
                .and_then(|cursor| Ok((open_sinks(&plans, &targets, checkpoints.as_mut(), &context)?, cursor))),
            false => open_sinks(&plans, &targets, checkpoints.as_mut(), &context)
                .and_then(|sinks| Ok((sinks, launcher.open(plans.clone(), checkpoints.as_ref())?))),
        };
        let (sinks, cursor) = opened.inspect_err(|_| fresh.iter().for_each(|owner| _ = owner.forget(vec![])))?;
        let materializers = open_materializers(&plans, &targets, checkpoints.as_mut())?;
        let can_pause = !targets.iter().any(is_stored) && sinks.values().all(|sink| sink.can_pause());
        let coordinator =
            CheckpointCoordinator::new(checkpoints, &plans, is_unbounded || (is_durable && can_pause), &context);
        let targets: Arc<[Target]> = targets.into();
        let buffer = WriteBuffer::new(&targets);
        let mut writer = Writer {
            coordinator,
            cursor,
            is_unbounded,
            is_durable,
            targets,
            sinks,
            materializers,
            buffer,
            count: 0,
            context,
        };
        if let Some(durable) = writer.context.durable.clone().filter(|_| is_durable) {
            let edits = durable.first_checkpoint_edits(writer.context.guard.query.kind == QueryKind::Job)?;
            let mut commit = writer.prepare(Moment::Checkpoint)?;
            commit.edits.extend(edits);
            writer.coordinator.begin(writer.cursor.job(), commit, &writer.context)?;
        }
        if has_sinks && writer.context.runtime.workers.leader.is_some() {
            writer.offer_sinks()?;
        }
        Ok(Some(writer))
    }

    /// Lets the followers write their own rows, for each sink and output that allow it.
    fn offer_sinks(&mut self) -> Result<()> {
        let Some(run) = self.cursor.job_mut() else { return Ok(()) };
        let mut offers = vec![];
        let mut withdrawals = vec![];
        for (name, sink) in &mut self.sinks {
            let is_offered = |output: &usize| {
                let target = &self.targets[*output];
                target.name == *name && !is_stored(target) && run.results.is_divisible(*output)
            };
            let outputs = Vec::from_iter((0..self.targets.len()).filter(is_offered));
            if !outputs.is_empty()
                && let Some(offer) = sink.offer()?
            {
                offers.push(SinkOffer { name: name.clone(), outputs, description: offer.description });
                withdrawals.push(offer.withdraw);
            }
        }
        run.results.offer(&offers)?;
        withdrawals.into_iter().try_for_each(|withdraw| withdraw())
    }

    fn run(&mut self, transaction: &Transaction) -> Result<u64> {
        loop {
            match self.cursor.step_with(&mut self.coordinator)? {
                Step::Rows(output, batch) => self.take(output, batch)?,
                Step::Checkpoint(mut checkpoint) => {
                    if let Some(checkpoint) = &mut checkpoint {
                        self.adopt(std::mem::take(&mut checkpoint.handovers))?;
                    }
                    let commit = self.prepare(self.coordinator.moment())?;
                    self.coordinator.commit(checkpoint, commit)?
                }
                Step::Idle => {}
                Step::End => break,
            }
            if (self.is_unbounded && self.buffer.bytes > 0) || self.sinks.values().any(|sink| sink.is_due()) {
                self.coordinator.expedite();
            }
            if self.buffer.bytes > MOST_HELD_BYTES || self.sinks.values().any(|sink| sink.is_full()) {
                self.coordinator.wait()?;
            }
        }
        self.coordinator.wait()?;
        // An unbounded job can only end by being stopped. Any other job that is stopped has an incomplete result.
        match (self.cursor.is_stopped(), self.is_unbounded) {
            (true, false) if self.coordinator.moment() != Moment::Stop || self.cursor.is_cut_short() => {
                return Err(Error::interrupted());
            }
            (true, _) if self.is_durable => return Ok(self.count),
            (false, false) if !self.is_durable && self.targets.iter().any(is_stored) => {
                self.count -= self.take_buffer().write(transaction, &self.context)?;
                transaction.end_statement(None, &self.context)?
            }
            _ => {}
        }
        if let Some(run) = self.cursor.job_mut() {
            let handovers = run.results.last_handovers()?;
            self.adopt(handovers)?;
        }
        self.sinks.values_mut().try_for_each(|sink| sink.settle())?;
        let commit = self.prepare(Moment::End)?;
        self.coordinator.finish(commit, self.context.completion_edits()?)?;
        if let Some(run) = self.cursor.job().filter(|_| !self.cursor.is_stopped()) {
            run.results.acknowledge();
        }
        Ok(self.count)
    }

    fn take(&mut self, output: usize, batch: RecordBatch) -> Result<()> {
        self.context.runtime.activity.rows_out.fetch_add(batch.num_rows() as u64, Relaxed);
        self.count += batch.num_rows() as u64;
        let target = &self.targets[output];
        match self.sinks.get_mut(&target.name).filter(|_| !is_stored(target)) {
            Some(sink) if let Some(materializer) = self.materializers.get_mut(&target.name) => {
                sink.write(&materializer.apply(&batch)?)?
            }
            Some(sink) => sink.write(&batch)?,
            None => self.buffer.add(output, batch, &self.context)?,
        }
        if self.is_unbounded && !self.cursor.has_rows() {
            self.sinks.values_mut().try_for_each(|sink| sink.settle())?;
            if !self.is_durable && self.buffer.bytes > 0 {
                self.count -= commit_for_job(self.take_buffer(), vec![], &self.context)?;
            }
        }
        Ok(())
    }

    /// Counts the rows that followers have written, and adds their parts to the next commit.
    fn adopt(&mut self, handovers: Handovers) -> Result<()> {
        self.context.runtime.activity.rows_out.fetch_add(handovers.rows, Relaxed);
        self.count += handovers.rows;
        for (name, handover) in handovers.parts {
            self.sinks.get_mut(&name).ok_or_else(|| Error::internal("some parts have no sink"))?.adopt(handover)?;
        }
        Ok(())
    }

    fn take_buffer(&mut self) -> WriteBuffer {
        std::mem::replace(&mut self.buffer, WriteBuffer::new(&self.targets))
    }

    /// Returns the commit of all rows so far.
    fn prepare(&mut self, moment: Moment) -> Result<CheckpointCommit> {
        let sinks = self.sinks.iter_mut().map(|(name, sink)| Ok((name.clone(), sink.prepare(moment)?)));
        let mut commit = CheckpointCommit { sinks: sinks.collect::<Result<_>>()?, ..CheckpointCommit::default() };
        for materializer in self.materializers.values_mut() {
            commit.edits.extend(materializer.edits()?);
        }
        if self.is_durable && self.buffer.bytes > 0 {
            let buffer = self.take_buffer();
            let context = self.context.clone();
            commit.writes = Some(Box::new(move |edits| commit_for_job(buffer, edits, &context).map(drop)));
        }
        Ok(commit)
    }
}
