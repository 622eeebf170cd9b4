//! A query that views keep up: its arrangement, and the job that feeds it.

use std::sync::Arc;

use arrow::array::RecordBatch;
use parking_lot::Mutex;
use tailrace_common::Result;
use tailrace_plan::job::Job;
use tailrace_plan::layer::JobLimits;
use tailrace_plan::node::Plan;
use tailrace_plan::view::{CLOCK, Definition, Feed};
use tailrace_stream::{Meter, Size};
use tailrace_views::{Arrangement, Blueprint};

use crate::activity::Purpose;
use crate::bind::Binder;
use crate::counted::{batch_changes, changes_bytes};
use crate::durable::Owner;
use crate::feeder::{Feeder, Lineage};
use crate::pump::Pump;

pub struct Maintained {
    // The pump stops first, since it commits to the arrangement.
    _pump: Option<Pump>,
    feeder: Option<Arc<Mutex<Feeder>>>,
    pub arrangement: Arc<Arrangement>,
}

impl Maintained {
    /// Whether it reads something that never ends.
    pub fn is_fed(&self) -> bool {
        self.feeder.is_some()
    }

    pub fn feeder(&self) -> Option<&Mutex<Feeder>> {
        self.feeder.as_deref()
    }
}

/// What becomes of the rows of inputs that never end.
#[derive(Clone, Copy, Default)]
pub struct Upkeep<'a> {
    /// How far behind the watermark they are kept.
    pub retention_nanos: Option<i128>,
    /// Whose they are in the state folder.
    pub owner: Option<&'a Owner>,
    /// If they are a materialized view's, what it was before.
    pub lineage: Option<Lineage<'a>>,
}

impl Binder<'_> {
    /// Starts to keep a query up. It is complete when this returns, but for inputs that never end.
    pub fn maintain(&mut self, name: &str, plan: &Plan, limits: JobLimits, upkeep: Upkeep) -> Result<Maintained> {
        let names = Vec::from_iter(plan.columns.iter().map(|column| column.name.clone()));
        self.keep(Definition::new(plan, limits, &self.runner.settings)?, None, (name, &names), upkeep)
    }

    pub fn explain_view(mut self, name: &str, plan: &Plan, retires: bool) -> Result<Vec<String>> {
        self.maintain(
            name,
            plan,
            JobLimits { watches_clock: true, retires, ..JobLimits::default() },
            Upkeep { retention_nanos: retires.then_some(0), ..Upkeep::default() },
        )?;
        Ok(self.lines.unwrap_or_default())
    }

    pub fn keep(
        &mut self,
        definition: Definition,
        key: Option<&[usize]>,
        names: (&str, &[String]),
        upkeep: Upkeep,
    ) -> Result<Maintained> {
        let (runner, views) = (self.runner, &self.runner.runtime.views);
        let blueprint = Blueprint::new(views, &definition.relation, key, names, &runner.settings)?;
        let plans = |feeds: &[Feed]| Vec::from_iter(feeds.iter().map(|feed| feed.plan.clone()));
        let arrangement = blueprint.result.clone();
        let feeds = definition.feeds.into_iter().filter(|feed| arrangement.reads(feed.id));
        let (unbounded, ending): (Vec<Feed>, Vec<Feed>) =
            feeds.partition(|feed| feed.plan.any(&|plan| plan.is_unbounded()));
        if !unbounded.is_empty() && upkeep.retention_nanos.is_none() && (self.client.is_some() || self.lines.is_some())
        {
            let warning = String::from(
                "the query's state grows without end: it keeps what it needs of every row. A materialized view can have a retention",
            );
            self.lines.as_mut().map_or_else(|| (runner.notify)(warning.clone()), |lines| lines.push(warning.clone()));
        }
        if self.lines.is_some() {
            for feeds in [ending, unbounded].iter().filter(|feeds| !feeds.is_empty()) {
                let job = Job::new(&self.bind(plans(feeds))?, &runner.settings)?;
                self.lines.iter_mut().for_each(|lines| lines.extend(job.explain()));
            }
            self.lines.iter_mut().for_each(|lines| lines.extend(blueprint.lines.iter().cloned()));
            return Ok(Maintained { _pump: None, feeder: None, arrangement });
        }

        if let Some(Lineage { name, predecessor: Some(old), .. }) = upkeep.lineage.filter(|_| unbounded.is_empty()) {
            old.lock().refuse_loss(name)?;
        }
        let began = views.install(
            &blueprint,
            &Vec::from_iter(ending.iter().map(|feed| feed.id)),
            &runner.budget,
            runner.interrupt(),
        )?;
        let built = Vec::from_iter(arrangement.parts().filter(|part| blueprint.builds(part.id)));
        drop(blueprint);
        if !ending.is_empty() {
            let mut meter = Meter::alone(&runner.budget, format!("the rows that {} reads", names.0), "filter them");
            let load = |output: usize, batch: RecordBatch| {
                let rows = batch_changes(&batch, false)?;
                meter.set(meter.size() + Size::pinned(changes_bytes(&rows)))?;
                views.load(ending[output].id, began, rows);
                Ok(())
            };
            Binder::new(runner).open(plans(&ending), None)?.drain(load)?;
            ending.iter().for_each(|feed| views.close(feed.id));
        }
        let mut feeder = None;
        if !unbounded.is_empty() {
            // A client's own query is stopped and reported as its other queries are.
            let own = if self.client.is_some() { runner.clone() } else { runner.lasting(Purpose::View, None) };
            feeder = Some(Arc::new(Mutex::new(Feeder::start(&arrangement, &unbounded, upkeep, &own)?)));
        }
        let mut committer = views.go_live(&arrangement, began, runner.interrupt())?;
        if let Some(feeder) = &feeder {
            feeder.lock().drain(&mut committer);
            committer.commit()?;
            let mut feeders = runner.runtime.feeders.lock();
            feeders.retain(|other| other.strong_count() > 0);
            feeders.push(Arc::downgrade(feeder));
        }
        drop(committer);
        built.iter().try_for_each(|part| part.check_memory())?;
        let pump = Pump::start(views, feeder.as_ref(), arrangement.reads(CLOCK))?;
        Ok(Maintained { _pump: pump, feeder, arrangement })
    }
}
