//! A query that views keep up: its arrangement, and the job that feeds it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use parking_lot::Mutex;
use tailrace_plan::job::Job;
use tailrace_plan::layer::Leeway;
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::view::{CLOCK, Definition, Feed};
use tailrace_plan::{Error, Result};
use tailrace_stream::{Meter, Size};
use tailrace_views::{Arrangement, Blueprint, Subscription, codec};

use crate::activity::Purpose;
use crate::bind::Binder;
use crate::feeder::{Feeder, Pump, changes, changes_bytes};
use crate::run::{Reading, Step, TICK};

pub struct Maintained {
    // The pump stops first, since it commits to the arrangement.
    _pump: Option<Pump>,
    _feeder: Option<Arc<Mutex<Feeder>>>,
    pub arrangement: Arc<Arrangement>,
}

/// The columns of a plan's changelog.
pub fn with_op(plan: &Plan) -> SchemaRef {
    Arc::new(Schema::new(Vec::from_iter(
        [Field::new("op", DataType::Utf8, true).into()].into_iter().chain(plan.fields().iter().cloned()),
    )))
}

impl Binder<'_> {
    /// Starts to keep a query up. It is complete when this returns, but for inputs that never end.
    pub fn maintain(
        &mut self,
        name: &str,
        plan: &Plan,
        leeway: Leeway,
        retention_nanos: Option<i128>,
    ) -> Result<Maintained> {
        let names = Vec::from_iter(plan.columns.iter().map(|column| column.name.clone()));
        self.keep(Definition::new(plan, leeway, &self.runner.settings)?, None, (name, &names), retention_nanos)
    }

    pub fn explain_view(mut self, name: &str, plan: &Plan, retires: bool) -> Result<Vec<String>> {
        self.maintain(name, plan, Leeway { watches_clock: true, retires, ..Leeway::default() }, retires.then_some(0))?;
        Ok(self.lines.unwrap_or_default())
    }

    pub fn keep(
        &mut self,
        definition: Definition,
        key: Option<&[usize]>,
        names: (&str, &[String]),
        retention_nanos: Option<i128>,
    ) -> Result<Maintained> {
        let (runner, views) = (self.runner, &self.runner.runtime.views);
        let blueprint = Blueprint::new(views, &definition.relation, key, names, &runner.settings)?;
        let plans = |feeds: &[Feed]| Vec::from_iter(feeds.iter().map(|feed| feed.plan.clone()));
        let arrangement = blueprint.result.clone();
        let feeds = definition.feeds.into_iter().filter(|feed| arrangement.reads(feed.id));
        let (endless, ending): (Vec<Feed>, Vec<Feed>) =
            feeds.partition(|feed| feed.plan.any(&|plan| plan.is_endless()));
        if !endless.is_empty() && retention_nanos.is_none() && (self.client.is_some() || self.lines.is_some()) {
            let warning = String::from(
                "the query's state grows without end: it keeps what it needs of every row. A materialized view can have a retention",
            );
            self.lines.as_mut().map_or_else(|| (runner.notify)(warning.clone()), |lines| lines.push(warning.clone()));
        }
        if self.lines.is_some() {
            for feeds in [ending, endless].iter().filter(|feeds| !feeds.is_empty()) {
                let job = Job::new(&self.bind(plans(feeds))?, &runner.settings)?;
                self.lines.iter_mut().for_each(|lines| lines.extend(job.explain()));
            }
            self.lines.iter_mut().for_each(|lines| lines.extend(blueprint.lines.iter().cloned()));
            return Ok(Maintained { _pump: None, _feeder: None, arrangement });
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
                let rows = changes(&batch, false)?;
                meter.set(meter.size() + Size::pinned(changes_bytes(&rows)))?;
                views.load(ending[output].id, began, rows);
                Ok(())
            };
            Binder::new(runner).open(plans(&ending))?.drain(load)?;
            ending.iter().for_each(|feed| views.close(feed.id));
        }
        let mut feeder = None;
        if !endless.is_empty() {
            // A client's own query is stopped and reported as its other queries are.
            let own = if self.client.is_some() { runner.clone() } else { runner.lasting(Purpose::View) };
            let mut binder = Binder::new(&own);
            let bound = binder.bind(plans(&endless))?;
            feeder =
                Some(Arc::new(Mutex::new(Feeder::new(binder.start(&bound)?, &arrangement, &endless, retention_nanos))));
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
        Ok(Maintained { _pump: pump, _feeder: feeder, arrangement })
    }

    /// `SUBSCRIBE`.
    pub fn subscribe(self, plan: Plan) -> Result<Reading> {
        // Rows that only come need not be kept to be reported.
        let leeway = Leeway { watches_clock: true, ..Leeway::default() };
        if plan.is_endless() && plan.is_job(leeway) && !matches!(plan.node, Node::Sort(_)) {
            let op = (!plan.updates()).then(|| ("op".into(), tailrace_plan::expr::Expr::literal("+")));
            let outputs = op.into_iter().chain(plan.named(0..plan.columns.len())).collect();
            return self.open(vec![plan.project(outputs)]);
        }
        self.changelog(plan, leeway)
    }

    /// A query's rows, and then their changes.
    pub fn changelog(mut self, plan: Plan, leeway: Leeway) -> Result<Reading> {
        let own = self.maintain("a subscription", &plan, leeway, None)?;
        let subscription = self.runner.runtime.views.committer(self.runner.interrupt())?.subscribe(&own.arrangement)?;
        let (dropped, interrupt) = (self.client.unwrap_or_default(), self.runner.interrupt().clone());
        Ok(Reading::Changes(Changelog { schema: with_op(&plan), subscription, dropped, interrupt, _own: own }.into()))
    }
}

pub struct Changelog {
    pub schema: SchemaRef,
    pub subscription: Subscription,
    dropped: Vec<Arc<AtomicBool>>,
    interrupt: Arc<AtomicBool>,
    _own: Maintained,
}

impl Changelog {
    /// Waits a moment at most.
    pub fn step(&mut self) -> Result<Step> {
        const BATCH_ROWS: usize = 8192;
        if self.interrupt.load(Relaxed) {
            return Ok(Step::End);
        }
        let Some((sign, rows)) = self.subscription.next(BATCH_ROWS, TICK)? else {
            let gone = Error::query("a table or view that the query reads has been dropped").coded("42P01");
            return if self.dropped.iter().any(|dropped| dropped.load(Relaxed)) { Err(gone) } else { Ok(Step::Idle) };
        };
        let op: ArrayRef = Arc::new(StringArray::from(vec![if sign > 0 { "+" } else { "-" }; rows.iter().len()]));
        let mut wanted = self.subscription.arrangement.layout.positions();
        wanted.iter_mut().zip(&self.schema.fields()[1..]).for_each(|((_, ty), field)| *ty = field.data_type().clone());
        Ok(Step::Rows(
            0,
            RecordBatch::try_new(self.schema.clone(), [vec![op], codec::decode(rows.iter(), &wanted)?].concat())?,
        ))
    }
}
