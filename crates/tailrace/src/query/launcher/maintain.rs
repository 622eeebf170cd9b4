//! Builds the arrangements of a query that views maintain, and starts the jobs that feed them.

use std::sync::Arc;

use arrow::array::RecordBatch;
use parking_lot::Mutex;
use tailrace_common::Result;
use tailrace_exec::memory::{Meter, Size};
use tailrace_plan::layer::JobLimits;
use tailrace_plan::node::Plan;
use tailrace_plan::view::{Definition, Feed};
use tailrace_views::{Blueprint, Commit};

use super::Launcher;
use crate::ingest::{MaintainedView, Maintenance, ViewHistory, ViewIngestion};
use crate::recovery::diffs::{batch_changes, changes_bytes};
use crate::runtime::Ingestion;
use crate::runtime::activity::QueryKind;
use crate::runtime::job::plan_job;

impl Launcher<'_> {
    /// Starts to maintain a query. When this returns, the arrangement has all the rows of the inputs that end.
    pub fn maintain(
        &mut self,
        name: &str,
        plan: &Plan,
        limits: JobLimits,
        maintenance: Maintenance,
    ) -> Result<MaintainedView> {
        let names = Vec::from_iter(plan.columns.iter().map(|column| column.name.clone()));
        self.keep(Definition::new(plan, limits, &self.context.settings)?, None, (name, &names), maintenance)
    }

    pub fn explain_view(mut self, name: &str, plan: &Plan, retires: bool) -> Result<Vec<String>> {
        self.maintain(
            name,
            plan,
            JobLimits { watches_clock: true, retires, ..JobLimits::default() },
            Maintenance { retention_nanos: retires.then_some(0), ..Maintenance::default() },
        )?;
        Ok(self.lines.unwrap_or_default())
    }

    pub fn keep(
        &mut self,
        definition: Definition,
        key: Option<&[usize]>,
        names: (&str, &[String]),
        maintenance: Maintenance,
    ) -> Result<MaintainedView> {
        let context = self.context;
        let views = &self.context.runtime.views;
        let blueprint = Blueprint::new(views, &definition.relation, key, names, &context.settings)?;
        let plans = |feeds: &[Feed]| Vec::from_iter(feeds.iter().map(|feed| feed.plan.clone()));
        let arrangement = blueprint.result.clone();
        let feeds = definition.feeds.into_iter().filter(|feed| arrangement.reads(feed.id));
        let (unbounded, ending): (Vec<Feed>, Vec<Feed>) =
            feeds.partition(|feed| feed.plan.any(&|plan| plan.is_unbounded()));
        if !unbounded.is_empty()
            && maintenance.retention_nanos.is_none()
            && (self.client.is_some() || self.lines.is_some())
        {
            let warning = String::from(
                "the query's state grows without end: it keeps what it needs of every row. A materialized view can have a retention",
            );
            self.lines.as_mut().map_or_else(|| (context.notify)(warning.clone()), |lines| lines.push(warning.clone()));
        }
        if self.lines.is_some() {
            for feeds in [ending, unbounded].iter().filter(|feeds| !feeds.is_empty()) {
                let job = plan_job(&self.bind(plans(feeds))?, false, context)?;
                if let Some(lines) = &mut self.lines {
                    lines.extend(job.explain());
                }
            }
            if let Some(lines) = &mut self.lines {
                lines.extend(blueprint.lines.iter().cloned());
            }
            return Ok(MaintainedView::unstarted(arrangement));
        }

        if let Some(ViewHistory { name, predecessor: Some(old), .. }) =
            maintenance.history.filter(|_| unbounded.is_empty())
        {
            old.lock().refuse_loss(name)?;
        }
        let began = blueprint.install(views, &Vec::from_iter(ending.iter().map(|feed| feed.id)), &context.budget);
        let built = Vec::from_iter(arrangement.parts().filter(|part| blueprint.builds(part.id)));
        drop(blueprint);
        if !ending.is_empty() {
            let mut meter = Meter::alone(&context.budget, format!("the rows that {} reads", names.0), "filter them");
            let load = |output: usize, batch: RecordBatch| {
                let rows = batch_changes(&batch, false)?;
                meter.set(meter.size() + Size::pinned(changes_bytes(&rows)))?;
                views.load(ending[output].id, began, rows);
                Ok(())
            };
            Launcher::new(context).open(plans(&ending), None)?.drain(load)?;
            ending.iter().for_each(|feed| views.close(feed.id));
        }
        let mut ingestion = None;
        if !unbounded.is_empty() {
            // A client's query is interrupted and listed as its other queries are. A view's job is listed on its own.
            let context =
                if self.client.is_some() { context.clone() } else { context.for_background(QueryKind::View, None) };
            let mut launcher = Launcher::new(&context);
            let bound = launcher.bind(plans(&unbounded))?;
            let launch = |durability| launcher.start(&bound, durability);
            let started = ViewIngestion::start(&arrangement, &unbounded, &bound, maintenance, &context, launch)?;
            ingestion = Some(Arc::new(Mutex::new(started)));
        }
        if let Some(ingestion) = &ingestion {
            // No row is pushed between the results that this takes and those that writers take.
            let streams = ingestion.lock().streams.clone();
            let _locks = context.lock_streams(&streams)?;
            let (mut locked, mut commit) = (ingestion.lock(), Commit::default());
            locked.drain(&mut commit);
            views.commit(commit);
            let mut jobs = context.runtime.pushed_jobs.lock();
            jobs.retain(|job| job.ingestion.strong_count() > 0);
            jobs.extend(locked.as_pushed(Arc::downgrade(ingestion) as _).map(Arc::new));
        }
        if !maintenance.is_restored {
            views.catch_up(arrangement.id, context.interrupt())?;
            built.iter().try_for_each(|part| part.check_running().and_then(|()| part.check_memory()))?;
        }
        MaintainedView::start(views, arrangement, ingestion)
    }
}
