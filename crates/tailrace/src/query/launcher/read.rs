//! Makes a plan read its stored tables and views as of one instant, through the indexes that suit it.

use std::sync::{Arc, OnceLock};

use tailrace_common::{Error, Result};
use tailrace_expr::{Expr, Op};
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::source::Table;
use tailrace_plan::view::{self, Relation};
use tailrace_views::{Arrangement, ArrangementSnapshot, Snapshot};

use super::seek::{FirstRows, Seek};
use super::{Launcher, stored_id};
use crate::tables::stored::SnapshotSource;

/// The arrangements that a statement reads, each with the place for its rows.
#[derive(Default)]
pub struct Reads(Vec<(Arc<Arrangement>, Arc<OnceLock<ArrangementSnapshot>>)>);

impl Reads {
    /// Returns the place in which an arrangement's rows will be.
    pub fn of(&mut self, arrangement: &Arc<Arrangement>) -> Arc<OnceLock<ArrangementSnapshot>> {
        self.0.push_mut((arrangement.clone(), Arc::default())).1.clone()
    }
}

impl Launcher<'_> {
    /// Under REPEATABLE READ, returns the transaction's snapshot.
    fn transaction_snapshot(&self) -> Result<Option<Arc<Snapshot>>> {
        self.within.map_or(Ok(None), |within| within.transaction.begin_reading(self.context))
    }

    /// Replaces each scan of a stored table or a view with a scan of its rows, and waits for the views among them.
    pub(super) fn read_snapshots(&self, plans: &mut [Plan]) -> Result<()> {
        let mut reads = Reads::default();
        plans.iter_mut().try_for_each(|plan| self.read(plan, None, &mut reads).map(drop))?;
        if reads.0.is_empty() || self.lines.is_some() {
            return Ok(());
        }
        let ids = Vec::from_iter(reads.0.iter().map(|(arrangement, _)| arrangement.id));
        for ((_, place), rows) in reads.0.iter().zip(self.rows_of(&ids)?) {
            place.get_or_init(|| rows);
        }
        Ok(())
    }

    /// Returns the rows of some arrangements as the statement sees them.
    fn rows_of(&self, ids: &[u64]) -> Result<Vec<ArrangementSnapshot>> {
        let (views, interrupt) = (&self.context.runtime.views, self.context.interrupt());
        let pinned = self.transaction_snapshot()?;
        let is_pinned = |id: &u64| pinned.as_ref().is_some_and(|snapshot| snapshot.has(*id));
        let latest =
            views.snapshot(Some(&Vec::from_iter(ids.iter().copied().filter(|id| !is_pinned(id)))), interrupt)?;
        let rows = |id: &u64| {
            let rows = pinned.as_deref().filter(|_| is_pinned(id)).unwrap_or(&latest).read(*id, interrupt)?;
            Ok(self.uncommitted.get(id).into_iter().fold(rows, ArrangementSnapshot::with))
        };
        ids.iter().map(rows).collect()
    }

    /// Returns the rows of one `index` of a stored table or a view, unless the statement cannot read it there.
    pub fn rows_in(&self, table: u64, index: u64) -> Result<Option<ArrangementSnapshot>> {
        let is_usable =
            self.stale.iter().all(|(view, _)| *view != table) && (index == table || self.may_use(table, index)?);
        Ok(if is_usable { self.rows_of(&[index])?.pop() } else { None })
    }

    /// Returns true if a secondary index has what the statement must see of a table. It lacks uncommitted writes.
    fn may_use(&self, table: u64, index: u64) -> Result<bool> {
        Ok(!self.uncommitted.contains_key(&table)
            && self.context.runtime.views.is_readable(index)
            && self.transaction_snapshot()?.is_none_or(|snapshot| snapshot.has(index)))
    }

    /// Returns the arrangements in which a stored table or a view can be read, with its primary one first.
    pub fn indexes(&self, id: u64) -> Result<Vec<Arc<Arrangement>>> {
        let views = &self.context.runtime.views;
        let dropped = || Error::query("a table or view was dropped while it was read").coded("42P01");
        let mut indexes = vec![views.arrangement(id).ok_or_else(dropped)?];
        let rows = Relation::new(view::Op::Stored(id), vec![], indexes[0].layout.types.clone());
        for index in views.arrangements_of(&rows).into_iter().filter(|index| index.id != id) {
            indexes.extend(self.may_use(id, index.id)?.then_some(index));
        }
        Ok(indexes)
    }

    /// Replaces the scans that the view engine would not see as the statement does: those of tables with uncommitted
    /// writes, and under REPEATABLE READ all.
    pub(super) fn read_uncommitted(&self, plan: &mut Plan) -> Result<()> {
        self.recompute_stale(plan);
        match stored_id(plan) {
            Some(id) if self.uncommitted.contains_key(&id) || self.transaction_snapshot()?.is_some() => {
                self.read_snapshots(std::slice::from_mut(plan))
            }
            _ => plan.inputs.iter_mut().try_for_each(|input| self.read_uncommitted(input)),
        }
    }

    /// Replaces each scan of a stored table with a scan of its snapshot, or of the ranges of an index that a filter
    /// allows. Returns true if the plan now gives just the `first` rows, in their order.
    fn read(&self, plan: &mut Plan, first: Option<FirstRows>, reads: &mut Reads) -> Result<bool> {
        if self.lookup_snapshot(plan, reads)? {
            return self.read(plan, None, reads);
        }
        let (conditions, scan) = match &plan.node {
            Node::Filter(condition) => (condition.clone().conjuncts(), &plan.inputs[0]),
            Node::Project(outputs) => {
                let first = first.and_then(|first| first.before(outputs));
                return self.read(&mut plan.inputs[0], first, reads);
            }
            Node::Sort(sort) => {
                let (first, skips) = (FirstRows::of(sort), sort.offset > 0);
                if self.read(&mut plan.inputs[0], first, reads)? && !skips {
                    *plan = Plan { columns: plan.columns.clone(), ..plan.inputs.remove(0) };
                }
                return Ok(false);
            }
            _ => (vec![], &*plan),
        };
        let (Node::Scan(table, _), Some(id)) = (&scan.node, stored_id(scan)) else {
            return plan
                .inputs
                .iter_mut()
                .try_for_each(|input| self.read(input, None, reads).map(drop))
                .map(|()| false);
        };
        let indexes = self.indexes(id)?;
        let Seek { index, ranges, fixed, bounds, rest, gives_first } =
            Seek::best(&indexes, conditions, first.as_ref(), self.context);
        let limit = first.filter(|_| gives_first).map_or(usize::MAX, |first| first.rows);
        let count = if fixed > 0 { ranges.len() as u64 } else { self.context.runtime.views.rows(id).unwrap_or(0) };
        let is_narrowed = fixed + bounds > 0 || gives_first;
        let name = if is_narrowed { format!("{} by index", table.name) } else { table.name.clone() };
        let (snapshot, ranges) = (reads.of(index), ranges.into());
        let source = Arc::new(SnapshotSource { name: table.name.clone(), snapshot, ranges, limit, is_narrowed, count });
        let rows = Plan { node: Node::Scan(Table { name, source, ..(**table).clone() }.into(), None), ..scan.clone() };
        *plan = Plan { columns: plan.columns.clone(), ..rows.filter(Expr::connect(Op::And, rest))? };
        Ok(gives_first)
    }
}
