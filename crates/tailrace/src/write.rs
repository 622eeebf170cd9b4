//! Runs queries into their targets. Rows that end are one write to a table. Those that never do are committed
//! as they come, or with each checkpoint if the job has a slot.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use tailrace_common::{Error, ErrorKind, Result};
use tailrace_connectors::{Moment, Sink, Writing, open_sink};
use tailrace_plan::node::Plan;

use crate::activity::Purpose;
use crate::bind::Binder;
use crate::door::Outcome;
use crate::durable::{JobRecord, Occasion, Slot};
use crate::insert::{Place, Target};
use crate::keeper::{Commit, Keeper};
use crate::load::Load;
use crate::rows::Rows;
use crate::run::{Reading, Step};
use crate::runner::Runner;
use crate::session::Session;
use crate::statement::done;
use crate::transaction::Transaction;
use crate::upserts::Materializer;

/// A job waits for the commit under way when it holds this much for the next.
const MOST_HELD_BYTES: usize = 32 << 20;

impl Session {
    /// `INSERT` or `COPY TO`, which may run on by itself.
    pub fn insert(
        &self,
        plans: Vec<Plan>,
        targets: Vec<Target>,
        command: &'static str,
        runner: &Runner,
    ) -> Result<Outcome> {
        if !(self.detaches && plans.iter().any(Plan::is_unbounded)) {
            return done(command, Some(self.write(plans, targets, runner)?));
        }
        let earlier = earlier(&targets, true, runner)?;
        let own = runner.lasting(Purpose::Job, earlier.as_ref().and_then(|job| job.id));
        let (slot, query) = (slot(earlier, &targets, &own)?, own.account.query.clone());
        let outcome = Outcome::Rows(Rows::of_job(&query)?);
        let Some(mut writer) = Writer::open(Binder::new(&own), plans, targets, slot)? else { return Ok(outcome) };
        let job = move || {
            if let Some(error) = writer.run(None).err().filter(|error| error.kind() != ErrorKind::Interrupted) {
                // No later start would find what has been dropped.
                if error.sqlstate() == "42P01" {
                    writer.keeper.abandon();
                }
                (own.lasting)(format!("job {} has failed: {error}", own.account.query.id));
                *own.account.query.failure.lock() = Some(error);
            }
        };
        let thread = std::thread::Builder::new().spawn(job).map_err(|error| Error::io("start a thread", error))?;
        let mut jobs = self.shared.jobs.lock();
        jobs.retain(|(thread, _)| !thread.is_finished());
        jobs.push((thread, query.interrupt.clone()));
        Ok(outcome)
    }

    /// Returns the number of rows that were written.
    pub fn write(&self, plans: Vec<Plan>, targets: Vec<Target>, runner: &Runner) -> Result<u64> {
        let (is_unbounded, stored) =
            (plans.iter().any(Plan::is_unbounded), targets.iter().filter(|own| is_stored(own)).count());
        let is_one_write =
            !is_unbounded && (stored == targets.len() || (stored > 0 && self.transaction.lock().is_some()));
        runner.occasion.iter().for_each(|occasion| occasion.note_plans(&plans));
        let resumes =
            |own: &Arc<Occasion>| if is_unbounded { own.has_course() } else { own.is_in_script() && !is_one_write };
        let slot = match runner.occasion.as_ref().is_some_and(resumes) {
            true => slot(earlier(&targets, false, runner)?, &targets, runner)?,
            false => None,
        };
        let Some(mut writer) = Writer::open(self.binder(runner), plans, targets, slot)? else { return Ok(0) };
        let Some(mut transaction) = self.transaction.lock().take_if(|_| !is_unbounded) else { return writer.run(None) };
        let written = writer.run(Some(&mut transaction));
        *self.transaction.lock() = Some(transaction);
        written
    }

    /// Fills a new table, whatever becomes of the transaction.
    pub fn fill(&self, rows: Plan, target: Target, runner: &Runner) -> Result<u64> {
        Writer::open(self.binder(runner), vec![rows], vec![target], None)?.map_or(Ok(0), |mut writer| writer.run(None))
    }
}

fn is_stored(target: &Target) -> bool {
    matches!(target.place, Place::Stored(..))
}

fn names(targets: &[Target]) -> Vec<String> {
    targets.iter().map(|target| target.name.clone()).collect()
}

/// The stored job that a statement carries on.
fn earlier(targets: &[Target], runs_on: bool, runner: &Runner) -> Result<Option<JobRecord>> {
    runner.occasion.as_ref().map_or(Ok(None), |occasion| occasion.job(&names(targets), runs_on))
}

fn slot(earlier: Option<JobRecord>, targets: &[Target], runner: &Runner) -> Result<Option<Slot>> {
    let (Some(occasion), query) = (&runner.occasion, &runner.account.query) else { return Ok(None) };
    let (id, results) =
        ((query.purpose == Purpose::Job).then_some(query.id), targets.iter().map(|own| own.results.clone()));
    occasion.slot(earlier, id, (names(targets), results.collect()), &runner.notify).map(Some)
}

/// By the names of their targets.
type Sinks = BTreeMap<String, Box<dyn Sink>>;

fn open_sinks(plans: &[Plan], targets: &[Target], mut slot: Option<&mut Slot>, runner: &Runner) -> Result<Sinks> {
    let (is_unbounded, mut sinks) = (plans.iter().any(Plan::is_unbounded), Sinks::new());
    for (Target { name, place, .. }, plan) in targets.iter().zip(plans) {
        let (Place::Sink(options, mode), false) = (place, sinks.contains_key(name)) else { continue };
        let (schema, resumable) =
            (Schema::new(plan.fields()).into(), slot.as_mut().map(|slot| slot.sink(name)).transpose()?);
        let (notify, interrupt, threads) =
            (runner.notify.clone(), runner.interrupt().clone(), runner.runtime.workers.threads());
        let writing = Writing { options, schema, mode: *mode, is_unbounded, resumable, notify, threads, interrupt };
        sinks.insert(name.clone(), open_sink(writing)?);
    }
    Ok(sinks)
}

/// By the names of their targets, for the sinks that take a result that updates, under a key that may not be its own.
type Materializers = BTreeMap<String, Materializer>;

fn open_materializers(plans: &[Plan], targets: &[Target], mut slot: Option<&mut Slot>) -> Result<Materializers> {
    let mut materializers = Materializers::new();
    for (Target { name, place, .. }, plan) in targets.iter().zip(plans) {
        let (Place::Sink(options, _), false) = (place, materializers.contains_key(name)) else { continue };
        if !plan.updates() && Binder::is_job(plan) {
            continue;
        }
        let key = options.roles.key_columns(&plan.fields())?;
        let is_shared = targets.iter().filter(|target| target.name == *name).count() > 1;
        if is_shared || !plan.is_unique(&key) {
            materializers.insert(name.clone(), Materializer::open(name, plan, key, slot.as_deref_mut())?);
        }
    }
    Ok(materializers)
}

struct Writer {
    // The commit under way ends before the sinks go.
    keeper: Keeper,
    reading: Reading,
    is_unbounded: bool,
    /// Whether rows for tables and streams wait for a checkpoint.
    is_durable: bool,
    targets: Arc<[Target]>,
    sinks: Sinks,
    materializers: Materializers,
    load: Load,
    count: u64,
    runner: Runner,
}

impl Writer {
    /// One, unless its slot says that only the last commit of its sinks was left to do.
    fn open(binder: Binder, plans: Vec<Plan>, targets: Vec<Target>, mut slot: Option<Slot>) -> Result<Option<Writer>> {
        let (runner, is_unbounded, is_durable) =
            (binder.runner.clone(), plans.iter().any(Plan::is_unbounded), slot.is_some());
        if let Some(slot) = slot.as_mut().filter(|slot| slot.is_finished()) {
            open_sinks(&plans, &targets, Some(slot), &runner)?;
            return slot.owner.forget(runner.marks()?).map(|()| None);
        }
        // A new job reads no row if a sink is refused, and one that is refused leaves its sinks as they were.
        let fresh = slot.as_ref().filter(|slot| !slot.resumes).map(|slot| slot.owner.clone());
        let opened = match slot.as_ref().is_some_and(|slot| slot.resumes) {
            true => binder
                .open(plans.clone(), slot.as_ref())
                .and_then(|own| Ok((open_sinks(&plans, &targets, slot.as_mut(), &runner)?, own))),
            false => open_sinks(&plans, &targets, slot.as_mut(), &runner)
                .and_then(|own| Ok((own, binder.open(plans.clone(), slot.as_ref())?))),
        };
        let (sinks, reading) = opened.inspect_err(|_| fresh.iter().for_each(|owner| _ = owner.forget(vec![])))?;
        let materializers = open_materializers(&plans, &targets, slot.as_mut())?;
        let can_pause = !targets.iter().any(is_stored) && sinks.values().all(|sink| sink.can_pause());
        let keeper = Keeper::new(slot, &plans, is_unbounded || (is_durable && can_pause), &runner);
        let targets: Arc<[Target]> = targets.into();
        let load = Load::new(&targets, &runner);
        let mut writer =
            Writer { keeper, reading, is_unbounded, is_durable, targets, sinks, materializers, load, count: 0, runner };
        if let Some(occasion) = writer.runner.occasion.clone().filter(|_| is_durable) {
            let edits = occasion.beginning(writer.runner.account.query.purpose == Purpose::Job)?;
            let mut commit = writer.prepare(Moment::Checkpoint)?;
            commit.edits.extend(edits);
            writer.keeper.begin(writer.reading.job(), commit, &writer.runner)?;
        }
        Ok(Some(writer))
    }

    fn run(&mut self, transaction: Option<&mut Transaction>) -> Result<u64> {
        loop {
            match self.keeper.step(&mut self.reading)? {
                Step::Rows(output, batch) => self.take(output, batch)?,
                Step::Checkpoint(checkpoint) => {
                    let commit = self.prepare(self.keeper.moment())?;
                    self.keeper.commit(checkpoint, commit)?
                }
                Step::Idle => {}
                Step::End => break,
            }
            if (self.is_unbounded && self.load.bytes > 0) || self.sinks.values().any(|sink| sink.is_due()) {
                self.keeper.hurry();
            }
            if self.load.bytes > MOST_HELD_BYTES || self.sinks.values().any(|sink| sink.is_full()) {
                self.keeper.wait()?;
            }
        }
        self.keeper.wait()?;
        // Stopping is the only end that an unbounded job has. Any other would leave a result that only looks whole.
        match (self.reading.is_stopped(), self.is_unbounded) {
            (true, false) if self.keeper.moment() != Moment::Stop || self.reading.is_cut_short() => {
                return Err(Error::interrupted());
            }
            (true, _) if self.is_durable => return Ok(self.count),
            (false, false) if !self.is_durable && self.targets.iter().any(is_stored) => {
                let marks = self.runner.marks()?;
                self.count -= self.take_load().commit(transaction, marks, &self.runner)?
            }
            _ => {}
        }
        self.sinks.values_mut().try_for_each(|sink| sink.settle())?;
        let commit = self.prepare(Moment::End)?;
        self.keeper.finish(commit, self.runner.marks()?)?;
        self.reading.job().filter(|_| !self.reading.is_stopped()).into_iter().for_each(|run| run.results.acknowledge());
        Ok(self.count)
    }

    fn take(&mut self, output: usize, batch: RecordBatch) -> Result<()> {
        self.runner.runtime.activity.rows_out.fetch_add(batch.num_rows() as u64, Relaxed);
        self.count += batch.num_rows() as u64;
        let target = &self.targets[output];
        match self.sinks.get_mut(&target.name).filter(|_| !is_stored(target)) {
            Some(sink) if let Some(materializer) = self.materializers.get_mut(&target.name) => {
                sink.write(&materializer.apply(&batch)?)?
            }
            Some(sink) => sink.write(&batch)?,
            None => self.load.add(output, batch)?,
        }
        if self.is_unbounded && !self.reading.has_rows() {
            self.sinks.values_mut().try_for_each(|sink| sink.settle())?;
            if !self.is_durable && self.load.bytes > 0 {
                self.count -= self.take_load().commit(None, vec![], &self.runner)?;
            }
        }
        Ok(())
    }

    fn take_load(&mut self) -> Load {
        std::mem::replace(&mut self.load, Load::new(&self.targets, &self.runner))
    }

    /// The commit of all rows so far.
    fn prepare(&mut self, moment: Moment) -> Result<Commit> {
        let sinks = self.sinks.iter_mut().map(|(name, sink)| Ok((name.clone(), sink.prepare(moment)?)));
        let mut commit = Commit { sinks: sinks.collect::<Result<_>>()?, ..Commit::default() };
        for materializer in self.materializers.values_mut() {
            commit.edits.extend(materializer.edits()?);
        }
        if self.is_durable && self.load.bytes > 0 {
            let (load, runner) = (self.take_load(), self.runner.clone());
            commit.writes = Some(Box::new(move |edits| load.commit(None, edits, &runner).map(drop)));
        }
        Ok(commit)
    }
}
