//! Starts a plan. A job does all that it can, and reads stored tables as they are at one instant. Views do the rest for
//! it: recursion, and lookups in what changes.

mod lock;
mod lookup;
mod maintain;
mod read;
mod seek;
mod subscribe;

use std::sync::Arc;

use tailrace_common::{Error, Result, types};
use tailrace_exec::Evaluator;
use tailrace_expr::Expr;
use tailrace_plan::layer::JobLimits;
use tailrace_plan::node::{Node, Plan};
use tailrace_stream::Durability;

use super::cursor::Cursor;
use crate::catalog::{Body, Entry, EntryStatus, SessionId, SharedCatalog};
use crate::ingest::{MaintainedView, Maintenance};
use crate::recovery::CheckpointStore;
use crate::runtime::context::StatementContext;
use crate::runtime::job::{RunningJob, plan_job};
use crate::tables::stored;
use crate::transaction::{Transaction, Uncommitted};

/// The transaction that a statement runs in, and the catalog and the session in which that finds its tables.
#[derive(Clone, Copy)]
pub struct Within<'a> {
    pub transaction: &'a Transaction,
    pub catalog: &'a SharedCatalog,
    pub session: SessionId,
}

pub struct Launcher<'a> {
    pub context: &'a StatementContext,
    within: Option<Within<'a>>,
    /// The uncommitted writes of the transaction. `stale` has the materialized views that those would change, each with
    /// its query.
    uncommitted: Uncommitted,
    stale: Vec<(u64, Plan)>,
    /// If a client reads the result, this has the status of each table and view that the query reads.
    pub client: Option<Vec<Arc<EntryStatus>>>,
    /// Whether the results go to sinks, which the caller must then offer to the followers.
    pub has_sinks: bool,
    /// The views that the plan reads while it runs.
    pub held: Vec<MaintainedView>,
    /// For `EXPLAIN`, this collects the lines that describe what would be built, and nothing runs.
    pub lines: Option<Vec<String>>,
}

fn stored_id(plan: &Plan) -> Option<u64> {
    if let Node::Scan(table, _) = &plan.node { table.source.stored() } else { None }
}

impl<'a> Launcher<'a> {
    /// Returns a launcher whose queries see only committed rows.
    pub fn new(context: &'a StatementContext) -> Launcher<'a> {
        let (uncommitted, stale, held) = Default::default();
        Launcher { context, within: None, uncommitted, stale, client: None, has_sinks: false, held, lines: None }
    }

    /// Returns a launcher whose queries see what a transaction does.
    pub fn within(context: &'a StatementContext, within: Within<'a>) -> Launcher<'a> {
        let Within { transaction, catalog, .. } = within;
        let uncommitted = transaction.uncommitted();
        let entries = if uncommitted.is_empty() { vec![] } else { catalog.with(transaction.overlay()).entries() };
        let stale = |entry: &Arc<Entry>| {
            let Body::MaterializedView(MaintainedView { arrangement, .. }, query) = &entry.body else { return None };
            let is_stale = !uncommitted.contains_key(&arrangement.id)
                && uncommitted.keys().any(|table| arrangement.reads(*table))
                && !query.0.is_unbounded();
            is_stale.then(|| (arrangement.id, query.0.clone()))
        };
        let stale = entries.iter().filter_map(stale).collect();
        Launcher { within: Some(within), stale, uncommitted, ..Launcher::new(context) }
    }

    /// Returns a launcher for another query that sees the same rows.
    pub fn another(&self) -> Launcher<'a> {
        let (uncommitted, stale) = (self.uncommitted.clone(), self.stale.clone());
        Launcher { within: self.within, uncommitted, stale, ..Launcher::new(self.context) }
    }

    /// Marks the query as one whose result a client reads. `used` are the entries that it names.
    pub fn for_client(self, used: &[Arc<Entry>]) -> Self {
        fn read(entry: &Arc<Entry>) -> Vec<Arc<EntryStatus>> {
            if entry.is_plain() { entry.uses.iter().flat_map(read).collect() } else { vec![entry.status.clone()] }
        }
        Launcher { client: Some(used.iter().flat_map(read).collect()), ..self }
    }

    pub fn explaining(self) -> Self {
        Launcher { lines: Some(vec![]), ..self }
    }

    /// Returns true if a job can run a query. Otherwise views maintain it, and its result is a changelog.
    pub fn is_job(plan: &Plan) -> bool {
        !plan.is_unbounded() || plan.is_job(JobLimits::default())
    }

    /// Starts queries that run together, from their stored checkpoint if they have one.
    pub fn open(mut self, mut plans: Vec<Plan>, checkpoints: Option<&CheckpointStore>) -> Result<Cursor> {
        if let Some(plan) = self.for_views(&mut plans)? {
            return self.changelog(plan, JobLimits::default(), checkpoints);
        }
        let plans = self.bind(plans)?;
        if let ([plan], None) = (&plans[..], checkpoints)
            && let Some(batch) = self.small_contents(plan)
        {
            return Ok(Cursor::Known(batch.schema(), Some(batch)));
        }
        Ok(Cursor::Job(self.start(&plans, checkpoints.map(CheckpointStore::durability))?))
    }

    pub fn start(self, bound: &[Plan], durability: Option<Durability>) -> Result<Box<RunningJob>> {
        let job = plan_job(bound, durability.is_some(), self.context)?;
        let options = tailrace_stream::Options {
            may_be_cut_off: self.client.is_some(),
            has_sinks: self.has_sinks,
            durability,
            ..self.context.job_options()
        };
        let mut run = RunningJob::start(job, &options, self.context)?;
        run.held = self.held.into_iter().map(|view| Box::new(view) as _).collect();
        Ok(run.into())
    }

    pub fn explain(mut self, mut plans: Vec<Plan>) -> Result<Vec<String>> {
        if let Some(plan) = self.for_views(&mut plans)? {
            self.maintain("the result", &plan, JobLimits::default(), Maintenance::default())?;
            return Ok(self.lines.unwrap_or_default());
        }
        let job = plan_job(&self.bind(plans)?, false, self.context)?;
        Ok([self.lines.unwrap_or_default(), job.explain()].concat())
    }

    /// Takes the query out of `plans` if no job can run it. Fails if such a query is not alone.
    fn for_views(&self, plans: &mut Vec<Plan>) -> Result<Option<Plan>> {
        match &plans[..] {
            all if all.iter().all(Launcher::is_job) => Ok(None),
            [plan] => plan.refuse_unbounded_order().map(|()| plans.pop()),
            _ => Err(Error::unsupported("running this query, which views must keep up, together with others")),
        }
    }

    /// Rewrites plans so that a job can run them: views take over what only they can do, and stored tables become
    /// snapshots.
    pub fn bind(&mut self, mut plans: Vec<Plan>) -> Result<Vec<Plan>> {
        let kept = self.held.len();
        plans.iter_mut().try_for_each(|plan| self.lock_rows(plan))?;
        plans.iter_mut().try_for_each(|plan| self.delegate(plan, &[]))?;
        self.read_snapshots(&mut plans)?;
        // A stream looks rows up while it runs, even if a LIMIT ends the query.
        if !plans.iter().any(|plan| plan.any(&Plan::is_unbounded)) {
            self.held.truncate(kept);
        }
        Ok(plans)
    }

    /// Hands the parts of a plan that only views can compute over to them.
    /// `above` are the terms that the filters above the plan apply to its rows.
    fn delegate(&mut self, plan: &mut Plan, above: &[Expr]) -> Result<()> {
        self.recompute_stale(plan);
        let terms = plan.terms_for_input(above);
        if plan.looks_up_views() {
            self.delegate(&mut plan.inputs[0], &terms)?;
            return self.lookup_live(plan, above);
        }
        if plan.is_unbounded() || !narrows_recursion(plan) {
            let mut inputs = plan.inputs.iter_mut().enumerate();
            return inputs.try_for_each(|(side, input)| self.delegate(input, if side == 0 { &terms } else { &[] }));
        }
        self.read_uncommitted(plan)?;
        let view = self.maintain("a query", plan, JobLimits::default(), Maintenance::default())?;
        *plan = match self.lines {
            Some(_) => {
                Plan::scan(tailrace_plan::source::memory::Batches::new("that", plan.fields(), vec![]).into_table())
            }
            None => Plan::scan(
                stored::table("a recursion", &plan.fields(), &view.arrangement, &self.context.runtime.views).into(),
            ),
        };
        self.held.push(view);
        Ok(())
    }

    /// Replaces a scan of a stale view with the view's query. A view does not have a write before its commit, and the
    /// transaction must see its own writes.
    fn recompute_stale(&self, plan: &mut Plan) {
        while let Some((_, query)) = self.stale.iter().find(|(id, _)| stored_id(plan) == Some(*id)) {
            *plan = Plan { columns: plan.columns.clone(), ..query.clone() };
        }
    }

    /// Computes a plan that only filters and projects a few rows, without a job. Returns `None` for any other plan, and
    /// if a row fails, since a job reports that better.
    fn small_contents(&self, plan: &Plan) -> Option<arrow::array::RecordBatch> {
        let mut scan = plan;
        while let Node::Project(_) | Node::Filter(_) = scan.node {
            scan = &scan.inputs[0];
        }
        let Node::Scan(table, _) = &scan.node else { return None };
        let (columns, rows_read, rows) = if std::ptr::eq(scan, plan) {
            let (columns, rows) = table.source.small_contents(&Vec::from_iter(0..plan.columns.len()))?;
            let typed =
                columns.iter().zip(&plan.columns).map(|(values, column)| types::recast(values, &column.ty).ok());
            (typed.collect::<Option<_>>()?, rows, rows)
        } else {
            table.source.small_contents(&[])?;
            let evaluator = Evaluator::new(plan, &self.context.settings).ok()?;
            let (columns, rows) = table.source.small_contents(&Vec::from_iter(evaluator.needs()))?;
            let results = evaluator.run(columns, rows).ok().filter(|results| results.failures.is_empty())?;
            (results.columns, rows, results.origins.len())
        };
        self.context.guard.query.report.rows_read.fetch_add(rows_read as u64, std::sync::atomic::Ordering::Relaxed);
        types::named_batch(plan.fields(), columns, rows).ok()
    }
}

/// Returns true if a plan is a recursion, or filters or joins one in a way that may limit which of its rows are needed.
fn narrows_recursion(plan: &Plan) -> bool {
    const MOST_ARGUMENT_BYTES: u64 = 1 << 20;
    let is_pure = |expr: &Expr| !expr.is_volatile();
    let is_argument = |other: &Plan| {
        (stored_id(other).is_some() || (!other.changes() && other.size_bytes() < MOST_ARGUMENT_BYTES))
            || is_filtered_table(other)
    };
    match (&plan.node, &plan.inputs[..]) {
        (Node::Recursive(_), _) => true,
        (Node::Project(exprs), [input]) => {
            exprs.iter().all(|expr| expr.as_column().is_some()) && narrows_recursion(input)
        }
        (Node::Filter(condition), [input]) => is_pure(condition) && narrows_recursion(input),
        (Node::HashJoin { keys, outer: None }, [a, b]) if keys.iter().all(|(a, b)| is_pure(a) && is_pure(b)) => {
            (narrows_recursion(a) && is_argument(b)) || (narrows_recursion(b) && is_argument(a))
        }
        _ => false,
    }
}

fn is_filtered_table(plan: &Plan) -> bool {
    match &plan.node {
        Node::Filter(condition) => !condition.is_volatile() && is_filtered_table(&plan.inputs[0]),
        _ => stored_id(plan).is_some(),
    }
}
