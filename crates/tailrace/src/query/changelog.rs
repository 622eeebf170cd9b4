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

use crate::catalog::EntryStatus;
use crate::ddl::alter::{is_outdated, renew};
use crate::query::launcher::Launcher;
use crate::query::maintain::{MaintainedView, Maintenance};
use crate::recovery::CheckpointStore;
use crate::runtime::context::StatementContext;
use crate::runtime::job::{Cursor, Step, TICK};
use crate::session::script::with_large_stack;
use crate::tables::diffs;

const NAME: &str = "a subscription";

/// The columns of a plan's changelog.
pub fn with_op(plan: &Plan) -> SchemaRef {
    Arc::new(Schema::new(Vec::from_iter(
        [Field::new("op", DataType::Utf8, true).into()].into_iter().chain(plan.fields().iter().cloned()),
    )))
}

impl Launcher<'_> {
    /// `SUBSCRIBE`.
    pub fn subscribe(self, plan: Plan, checkpoints: Option<&CheckpointStore>) -> Result<Cursor> {
        // Rows that only come need not be kept to be reported.
        let limits = JobLimits { watches_clock: true, ..JobLimits::default() };
        if plan.is_unbounded() && plan.is_job(limits) && !matches!(plan.node, Node::Sort(_)) {
            let op = (!plan.updates()).then(|| ("op".into(), Expr::literal("+")));
            let outputs = op.into_iter().chain(plan.named(0..plan.columns.len())).collect();
            return self.open(vec![plan.project(outputs)], checkpoints);
        }
        self.changelog(plan, limits, checkpoints)
    }

    /// A query's rows, and then their changes. It starts with how they differ from those that a slot's owner has given.
    pub fn changelog(mut self, plan: Plan, limits: JobLimits, checkpoints: Option<&CheckpointStore>) -> Result<Cursor> {
        let (context, owner) = (self.context.clone(), checkpoints.map(|checkpoints| &checkpoints.owner));
        let own = self.maintain(NAME, &plan, limits, Maintenance { owner, ..Maintenance::default() })?;
        let (collection, layout) = (owner.map(|owner| owner.collection("output")), &own.arrangement.layout);
        let given = owner.zip(collection.as_ref()).map(|(owner, name)| owner.take(name)).transpose()?;
        let (mut given, mut unsaved) = (given.unwrap_or_default().batches, vec![]);
        if let Some(collection) =
            collection.as_ref().filter(|_| checkpoints.is_some_and(|checkpoints| checkpoints.has_other_results))
        {
            given.clear();
            unsaved.push(Edit::clear(collection));
        }
        let given = diffs::changes(given, &layout.order)?;
        let subscription = context.runtime.views.committer(context.interrupt())?.subscribe(&own.arrangement, given)?;
        let (schema, read) = (with_op(&plan), self.client.unwrap_or_default());
        Ok(Cursor::Changes(
            Changelog { schema, subscription, unsaved, collection, query: (plan, limits), read, own, context }.into(),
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
    read: Vec<Arc<EntryStatus>>,
    own: MaintainedView,
    context: StatementContext,
}

impl Changelog {
    pub fn is_interrupted(&self) -> bool {
        self.context.interrupt().load(Relaxed)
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
                .extend(diffs::batches(&changes, &wanted)?.into_iter().map(|rows| Edit::change(collection, rows)));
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
            Launcher::new(&self.context).maintain(NAME, plan, *limits, Maintenance::default())
        })?;
        let mut committer = self.context.runtime.views.committer(self.context.interrupt())?;
        let given = diffs::batches(&committer.given(&self.subscription)?, &self.own.arrangement.layout.positions())?;
        let subscription =
            committer.subscribe(&own.arrangement, diffs::changes(given, &own.arrangement.layout.order)?)?;
        drop(committer);
        (self.subscription, self.own) = (subscription, own);
        Ok(())
    }
}
