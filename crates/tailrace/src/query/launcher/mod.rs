//! Starts a plan. A job does all that it can, and reads stored tables as they are at one instant. Views do the rest for
//! it: recursion, and lookups in what changes.

mod lookup;
mod maintain;
mod subscribe;

use std::sync::Arc;

use parking_lot::Mutex;
use tailrace_common::{Error, Result, types};
use tailrace_exec::Evaluator;
use tailrace_expr::{Expr, Op};
use tailrace_plan::layer::JobLimits;
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::source::Table;
use tailrace_stream::Durability;
use tailrace_views::{ArrangementSnapshot, Snapshot, chosen_keys};

use super::cursor::Cursor;
use crate::catalog::{Body, Catalog, Entry, EntryStatus};
use crate::ingest::{MaintainedView, Maintenance};
use crate::recovery::CheckpointStore;
use crate::runtime::context::StatementContext;
use crate::runtime::job::{RunningJob, plan_job};
use crate::tables::stored;
use crate::tables::transaction::{Transaction, Uncommitted};

pub struct Launcher<'a> {
    pub context: &'a StatementContext,
    /// The uncommitted writes of the session's transaction. `stale` has the materialized views that those would change,
    /// each with its query.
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
        let uncommitted = Uncommitted::new();
        Launcher { context, uncommitted, stale: vec![], client: None, has_sinks: false, held: vec![], lines: None }
    }

    /// Returns a launcher whose queries see the uncommitted writes of `transaction`, if one is open.
    pub fn in_transaction(
        context: &'a StatementContext,
        transaction: &Mutex<Option<Transaction>>,
        catalog: &Mutex<Catalog>,
    ) -> Launcher<'a> {
        let uncommitted = transaction.lock().as_ref().map(Transaction::uncommitted).unwrap_or_default();
        let entries = if uncommitted.is_empty() { vec![] } else { catalog.lock().entries() };
        let stale = |entry: &Arc<Entry>| {
            let Body::MaterializedView(MaintainedView { arrangement, .. }, query) = &entry.body else { return None };
            let is_stale = !query.0.is_unbounded()
                && !uncommitted.contains_key(&arrangement.id)
                && uncommitted.keys().any(|table| arrangement.reads(*table));
            is_stale.then(|| (arrangement.id, query.0.clone()))
        };
        Launcher { stale: entries.iter().filter_map(stale).collect(), uncommitted, ..Launcher::new(context) }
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
        plans.iter_mut().try_for_each(|plan| self.delegate(plan, &[]))?;
        let snapshot = self.context.runtime.views.snapshot();
        plans.iter_mut().try_for_each(|plan| self.read(plan, &snapshot))?;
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

    fn read_uncommitted(&self, plan: &mut Plan) -> Result<()> {
        self.recompute_stale(plan);
        match stored_id(plan) {
            Some(id) if self.uncommitted.contains_key(&id) => self.read(plan, &self.context.runtime.views.snapshot()),
            _ => plan.inputs.iter_mut().try_for_each(|input| self.read_uncommitted(input)),
        }
    }

    /// Returns the arrangements in which a stored table can be read. If the table has uncommitted writes, only its
    /// primary arrangement is returned, since its indexes lack them.
    pub fn indexes(&self, id: u64, snapshot: &Snapshot) -> Vec<(u64, Arc<tailrace_views::Layout>)> {
        let mut indexes = snapshot.indexes(id);
        indexes.truncate(if self.uncommitted.contains_key(&id) { 1 } else { usize::MAX });
        indexes
    }

    pub fn rows_of(&self, id: u64, snapshot: &Snapshot) -> Result<ArrangementSnapshot> {
        let found = snapshot.arrangement(id)?;
        Ok(self.uncommitted.get(&id).into_iter().fold(found, ArrangementSnapshot::with))
    }

    /// Replaces each scan of a stored table with a scan of its snapshot, or with seeks if a filter fixes the key of an
    /// index.
    fn read(&self, plan: &mut Plan, snapshot: &Snapshot) -> Result<()> {
        if self.lookup_snapshot(plan, snapshot)? {
            return self.read(plan, snapshot);
        }
        let mut conditions =
            if let Node::Filter(condition) = &plan.node { condition.clone().conjuncts() } else { vec![] };
        let scan = if conditions.is_empty() { &*plan } else { &plan.inputs[0] };
        let (Node::Scan(table, _), Some(id)) = (&scan.node, stored_id(scan)) else {
            return plan.inputs.iter_mut().try_for_each(|input| self.read(input, snapshot));
        };
        let indexes = self.indexes(id, snapshot).into_iter().rev();
        let sought = indexes
            .filter_map(|(index, layout)| Some((index, chosen_keys(&conditions, layout.key())?)))
            .max_by_key(|(_, (_, used))| used.len());
        let (index, keys, count) = match sought {
            Some((index, (keys, used))) => {
                conditions = (0..).zip(conditions).filter(|(at, _)| !used.contains(at)).map(|(_, rest)| rest).collect();
                (index, Some(Arc::from(&keys[..])), keys.len() as u64)
            }
            None => (id, None, snapshot.rows(id).unwrap_or(0)),
        };
        let name = if keys.is_some() { format!("{} by index", table.name) } else { table.name.clone() };
        let source = Arc::new(stored::SnapshotSource {
            name: table.name.clone(),
            snapshot: self.rows_of(index, snapshot)?,
            keys,
            count,
        });
        let rows = Plan { node: Node::Scan(Table { name, source, ..(**table).clone() }.into(), None), ..scan.clone() };
        *plan = Plan { columns: plan.columns.clone(), ..rows.filter(Expr::connect(Op::And, conditions))? };
        Ok(())
    }

    /// Computes a plan that only filters and projects a few rows, without a job. Returns `None` for any other plan, and
    /// if a row fails, since a job reports that better.
    fn small_contents(&self, plan: &Plan) -> Option<arrow::array::RecordBatch> {
        let mut scan = plan;
        while let Node::Project(_) | Node::Filter(_) = scan.node {
            scan = &scan.inputs[0];
        }
        let Node::Scan(table, _) = &scan.node else { return None };
        table.source.small_contents(&[])?;
        let evaluator = Evaluator::new(plan, &self.context.settings).ok()?;
        let (columns, rows) = table.source.small_contents(&Vec::from_iter(evaluator.needs()))?;
        let results = evaluator.run(columns, rows).ok().filter(|results| results.failures.is_empty())?;
        self.context.guard.query.report.rows_read.fetch_add(rows as u64, std::sync::atomic::Ordering::Relaxed);
        types::named_batch(plan.fields(), results.columns, results.origins.len()).ok()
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
