//! Starts a query whose result is a changelog.

use tailrace_common::Result;
use tailrace_expr::Expr;
use tailrace_plan::layer::JobLimits;
use tailrace_plan::node::{Node, Plan};
use tailrace_storage::Edit;

use super::Launcher;
use crate::ingest::Maintenance;
use crate::query::changelog::{Changelog, with_op};
use crate::query::cursor::Cursor;
use crate::recovery::CheckpointStore;
use crate::recovery::diffs;

const NAME: &str = "a subscription";

impl Launcher<'_> {
    /// Starts a `SUBSCRIBE`.
    pub fn subscribe(self, plan: Plan, checkpoints: Option<&CheckpointStore>) -> Result<Cursor> {
        // A job can report the rows of an append-only result without keeping them.
        let limits = JobLimits { watches_clock: true, ..JobLimits::default() };
        if plan.is_unbounded() && plan.is_job(limits) && !matches!(plan.node, Node::Sort(_)) {
            let op = (!plan.updates()).then(|| ("op".into(), Expr::literal("+")));
            let outputs = op.into_iter().chain(plan.named(0..plan.columns.len())).collect();
            return self.open(vec![plan.project(outputs)], checkpoints);
        }
        self.changelog(plan, limits, checkpoints)
    }

    /// Starts a changelog of a query's rows and then their changes. If an earlier run has stored what it gave, the
    /// changelog starts with the difference from that.
    pub fn changelog(mut self, plan: Plan, limits: JobLimits, checkpoints: Option<&CheckpointStore>) -> Result<Cursor> {
        let context = self.context.clone();
        let owner = checkpoints.map(|checkpoints| &checkpoints.owner);
        let view = self.maintain(NAME, &plan, limits, Maintenance { owner, ..Maintenance::default() })?;
        let collection = owner.map(|owner| owner.collection("output"));
        let layout = &view.arrangement.layout;
        let given = owner.zip(collection.as_ref()).map(|(owner, name)| owner.take(name)).transpose()?;
        let mut given = given.unwrap_or_default().batches;
        let mut unsaved = vec![];
        if let Some(collection) =
            collection.as_ref().filter(|_| checkpoints.is_some_and(|checkpoints| checkpoints.has_other_results))
        {
            given.clear();
            unsaved.push(Edit::clear(collection));
        }
        let given = diffs::changes(given, &layout.order)?;
        let subscription = context.runtime.views.subscribe(&view.arrangement, given, context.interrupt())?;
        let caller = context.clone();
        let maintain = move |plan: &Plan| Launcher::new(&caller).maintain(NAME, plan, limits, Maintenance::default());
        Ok(Cursor::Changes(Box::new(Changelog {
            schema: with_op(&plan),
            subscription,
            unsaved,
            collection,
            plan,
            maintain: Box::new(maintain),
            read: self.client.unwrap_or_default(),
            view,
            context,
        })))
    }
}
