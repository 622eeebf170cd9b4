//! The result of a query that views maintain, as a stream of changes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use tailrace_common::{Error, Result};
use tailrace_plan::node::Plan;
use tailrace_storage::Edit;
use tailrace_views::row::Row;
use tailrace_views::{Subscription, codec};

use crate::catalog::EntryStatus;
use crate::catalog::succession::{is_outdated, renew};
use crate::ingest::MaintainedView;
use crate::recovery::diffs;
use crate::runtime::TICK;
use crate::runtime::context::StatementContext;
use crate::runtime::coordinator::ChangeStream;
use crate::runtime::job::Step;
use crate::stack::with_large_stack;

/// Returns the columns of a plan's changelog: `op`, and then the plan's own.
pub fn with_op(plan: &Plan) -> SchemaRef {
    Arc::new(Schema::new(Vec::from_iter(
        [Field::new("op", DataType::Utf8, true).into()].into_iter().chain(plan.fields().iter().cloned()),
    )))
}

/// Starts to maintain a plan in views.
pub type Maintain = dyn Fn(&Plan) -> Result<MaintainedView> + Send + Sync;

/// A subscription to the arrangement of a query.
pub struct Changelog {
    pub schema: SchemaRef,
    pub subscription: Subscription,
    /// The edits that store the changes which have been read since the last checkpoint.
    pub unsaved: Vec<Edit>,
    /// The collection in the state folder that those edits change, if the result is stored.
    pub collection: Option<String>,
    pub plan: Plan,
    /// Builds the query's arrangement again, when a view that it reads has been replaced.
    pub maintain: Box<Maintain>,
    /// The status of each table and view that the query reads.
    pub read: Vec<Arc<EntryStatus>>,
    pub view: MaintainedView,
    pub context: StatementContext,
}

impl ChangeStream for Changelog {
    fn has_rows(&self) -> bool {
        self.subscription.has_rows()
    }

    fn is_interrupted(&self) -> bool {
        self.context.interrupt().load(Relaxed)
    }

    fn take_edits(&mut self) -> Vec<Edit> {
        std::mem::take(&mut self.unsaved)
    }

    fn step(&mut self) -> Result<Step> {
        const BATCH_ROWS: usize = 8192;
        let has_rows = self.subscription.wait(TICK);
        if !self.subscription.has_rows() {
            self.renew()?;
        }
        let Some((sign, rows)) = (if has_rows { self.subscription.next(BATCH_ROWS)? } else { None }) else {
            let gone = Error::query("a table or view that the query reads has been dropped").coded("42P01");
            // The commits before a `DROP` are delivered first.
            let is_over = self.read.iter().any(|status| status.dropped.load(Relaxed))
                && !self.context.runtime.views.is_behind(Some(self.view.arrangement.id))
                && !self.subscription.wait(Duration::ZERO);
            return if is_over { Err(gone) } else { Ok(Step::Idle) };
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
}

impl Changelog {
    /// Goes on with the new view if one that the query reads has been replaced. A query that a job feeds stays with
    /// the old one, since the job's state cannot be built again.
    fn renew(&mut self) -> Result<()> {
        let tables = Vec::from_iter(self.read.iter().filter_map(|status| status.successor.lock().clone()));
        if self.view.is_fed() || !is_outdated(&self.plan, &tables) {
            return Ok(());
        }
        let view = with_large_stack(|| {
            self.plan = renew(self.plan.clone(), &tables);
            (self.maintain)(&self.plan)
        })?;
        let views = &self.context.runtime.views;
        let given = diffs::batches(&views.delivered(&self.subscription)?, &self.view.arrangement.layout.positions())?;
        let given = diffs::changes(given, &view.arrangement.layout.order)?;
        let subscription = views.subscribe(&view.arrangement, given, self.context.interrupt())?;
        (self.subscription, self.view) = (subscription, view);
        Ok(())
    }
}
