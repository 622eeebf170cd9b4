//! The result of a query that views keep up, as it changes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use tailrace_common::{Error, Result};
use tailrace_expr::Expr;
use tailrace_plan::layer::JobLimits;
use tailrace_plan::node::{Node, Plan};
use tailrace_storage::Edit;
use tailrace_views::row::Row;
use tailrace_views::{Subscription, codec};

use crate::alter::{is_outdated, renew};
use crate::bind::Binder;
use crate::catalog::Standing;
use crate::counted;
use crate::durable::Slot;
use crate::maintained::{Maintained, Upkeep};
use crate::run::{Reading, Step, TICK};
use crate::runner::Runner;
use crate::script::with_large_stack;

const NAME: &str = "a subscription";

/// The columns of a plan's changelog.
pub fn with_op(plan: &Plan) -> SchemaRef {
    Arc::new(Schema::new(Vec::from_iter(
        [Field::new("op", DataType::Utf8, true).into()].into_iter().chain(plan.fields().iter().cloned()),
    )))
}

impl Binder<'_> {
    /// `SUBSCRIBE`.
    pub fn subscribe(self, plan: Plan, slot: Option<&Slot>) -> Result<Reading> {
        // Rows that only come need not be kept to be reported.
        let limits = JobLimits { watches_clock: true, ..JobLimits::default() };
        if plan.is_unbounded() && plan.is_job(limits) && !matches!(plan.node, Node::Sort(_)) {
            let op = (!plan.updates()).then(|| ("op".into(), Expr::literal("+")));
            let outputs = op.into_iter().chain(plan.named(0..plan.columns.len())).collect();
            return self.open(vec![plan.project(outputs)], slot);
        }
        self.changelog(plan, limits, slot)
    }

    /// A query's rows, and then their changes. It starts with how they differ from those that a slot's owner has given.
    pub fn changelog(mut self, plan: Plan, limits: JobLimits, slot: Option<&Slot>) -> Result<Reading> {
        let (runner, owner) = (self.runner.clone(), slot.map(|slot| &slot.owner));
        let own = self.maintain(NAME, &plan, limits, Upkeep { owner, ..Upkeep::default() })?;
        let (collection, layout) = (owner.map(|owner| owner.collection("output")), &own.arrangement.layout);
        let given = owner.zip(collection.as_ref()).map(|(owner, name)| owner.take(name)).transpose()?;
        let (mut given, mut unsaved) = (given.unwrap_or_default().batches, vec![]);
        if let Some(collection) = collection.as_ref().filter(|_| slot.is_some_and(|slot| slot.has_other_results)) {
            given.clear();
            unsaved.push(Edit::clear(collection));
        }
        let given = counted::changes(given, &layout.order)?;
        let subscription = runner.runtime.views.committer(runner.interrupt())?.subscribe(&own.arrangement, given)?;
        let (schema, read) = (with_op(&plan), self.client.unwrap_or_default());
        Ok(Reading::Changes(
            Changelog { schema, subscription, unsaved, collection, query: (plan, limits), read, own, runner }.into(),
        ))
    }
}

pub struct Changelog {
    pub schema: SchemaRef,
    pub subscription: Subscription,
    /// If what it gives is stored, the edits that have not been committed, and their collection.
    pub unsaved: Vec<Edit>,
    collection: Option<String>,
    query: (Plan, JobLimits),
    read: Vec<Arc<Standing>>,
    own: Maintained,
    runner: Runner,
}

impl Changelog {
    pub fn is_interrupted(&self) -> bool {
        self.runner.interrupt().load(Relaxed)
    }

    /// Waits a moment at most.
    pub fn step(&mut self) -> Result<Step> {
        const BATCH_ROWS: usize = 8192;
        let has_rows = self.subscription.wait(TICK);
        if !self.subscription.has_rows() {
            self.renew()?;
        }
        let Some((sign, rows)) = (if has_rows { self.subscription.next(BATCH_ROWS)? } else { None }) else {
            let gone = Error::query("a table or view that the query reads has been dropped").coded("42P01");
            return if self.read.iter().any(|own| own.dropped.load(Relaxed)) { Err(gone) } else { Ok(Step::Idle) };
        };
        let mut wanted = self.subscription.arrangement.layout.positions();
        wanted.iter_mut().zip(&self.schema.fields()[1..]).for_each(|((_, ty), field)| *ty = field.data_type().clone());
        if let Some(collection) = &self.collection {
            let changes = rows.iter().map(|row| (Row::new(row), sign)).collect();
            self.unsaved
                .extend(counted::batches(&changes, &wanted)?.into_iter().map(|rows| Edit::change(collection, rows)));
        }
        let op: ArrayRef = Arc::new(StringArray::from(vec![if sign > 0 { "+" } else { "-" }; rows.iter().len()]));
        let columns = [vec![op], codec::decode(rows.iter(), &wanted)?].concat();
        Ok(Step::Rows(0, RecordBatch::try_new(self.schema.clone(), columns)?))
    }

    /// If a view that it reads has been replaced, goes on with the new one. A job's state cannot be built again.
    fn renew(&mut self) -> Result<()> {
        let (tables, (plan, limits)) =
            (Vec::from_iter(self.read.iter().filter_map(|own| own.successor.lock().clone())), &mut self.query);
        if self.own.is_fed() || !is_outdated(plan, &tables) {
            return Ok(());
        }
        let own = with_large_stack(|| {
            *plan = renew(plan.clone(), &tables);
            Binder::new(&self.runner).maintain(NAME, plan, *limits, Upkeep::default())
        })?;
        let mut committer = self.runner.runtime.views.committer(self.runner.interrupt())?;
        let given = counted::batches(&committer.given(&self.subscription)?, &self.own.arrangement.layout.positions())?;
        let subscription =
            committer.subscribe(&own.arrangement, counted::changes(given, &own.arrangement.layout.order)?)?;
        drop(committer);
        (self.subscription, self.own) = (subscription, own);
        Ok(())
    }
}
