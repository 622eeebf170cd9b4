//! Decides which engine runs a plan: a job over append-only input, or views, which can take rows back.

use tailrace_common::{Error, Result};

use crate::operators::join::TimeBound;
use crate::operators::join::hash::calls_after_probe;
use crate::operators::node::{Node, Plan};
use crate::operators::over::Trigger;

/// What a job may do for a query that runs on while tables change.
#[derive(Clone, Copy, Default)]
pub struct JobLimits {
    /// Whether a table may be read once, as it is when the job starts.
    pub snapshots: bool,
    /// Whether a filter on `now()` must go on watching the rows that it has seen.
    pub watches_clock: bool,
    /// Whether rows will be retired, so that none may stay in the job's state.
    pub retires: bool,
}

impl Plan {
    /// Returns true if the plan reads a stored table or a materialized view.
    pub fn changes(&self) -> bool {
        self.any(&|plan| matches!(&plan.node, Node::Scan(table, _) if table.source.stored().is_some()))
    }

    /// Returns true if the plan has a `WITH RECURSIVE`.
    fn recurses(&self) -> bool {
        self.any(&|plan| matches!(plan.node, Node::Recursive(_)))
    }

    /// Returns true if the plan takes back rows that it has given, as more of an unbounded input comes or a recursion
    /// goes round.
    pub fn updates(&self) -> bool {
        let revises = match &self.node {
            Node::Variable(_) => return true,
            Node::Recursive(_) => return self.is_unbounded(),
            Node::Aggregate(aggregate) => aggregate.windows.is_none() || aggregate.open,
            Node::Over(over) => over.trigger == Trigger::End,
            Node::Join(join) => {
                matches!(join.time_bound, TimeBound::Unbounded(_)) && (join.kind.keeps(0) || join.kind.keeps(1))
            }
            Node::Sort(sort) => !sort.keys.is_empty() && sort.limit.is_some(),
            _ => false,
        };
        (revises && self.is_unbounded()) || self.inputs.iter().any(Plan::updates)
    }

    pub(crate) fn refuse_updates(&self, what: &str) -> Result<()> {
        if self.updates() {
            return Err(Error::unsupported(format!("{what} over a result that updates"))
                .hint("group the inner query by a window, so that its rows are final"));
        }
        Ok(())
    }

    /// Refuses an `ORDER BY` that would wait for ever.
    pub fn refuse_unbounded_order(&self) -> Result<()> {
        let waits =
            |plan: &Plan| matches!(&plan.node, Node::Sort(sort) if !sort.keys.is_empty() && sort.limit.is_none());
        if self.any(&|plan| waits(plan) && plan.is_unbounded()) {
            return Err(Error::query("ORDER BY needs an input that ends, or a LIMIT")
                .hint("leave it out: windows already come out in order of window_end")
                .near("order"));
        }
        Ok(())
    }

    /// Returns true if the plan is a hash join of a stream with a build side that views must keep: one that changes or
    /// recurses, or one whose matches an outer join must test with a function, which a compiled probe cannot call.
    pub fn looks_up_views(&self) -> bool {
        let (Node::HashJoin { outer, .. }, [rows, table]) = (&self.node, &self.inputs[..]) else { return false };
        let has_call = || outer.as_ref().is_some_and(|rest| calls_after_probe(rest, rows.columns.len(), false));
        (table.changes() || table.recurses() || has_call())
            && !table.updates()
            && rows.is_unbounded()
            && !rows.updates()
    }

    /// Returns true if a job can run the whole plan.
    pub fn is_job(&self, limits: JobLimits) -> bool {
        let inputs = |limits| self.inputs.iter().all(|input| input.is_job(limits));
        let appends = || !self.inputs.iter().any(Plan::updates);
        // The input of a window, or of another operator that works by time, is read once and must only append.
        let timed = || {
            appends()
                && inputs(JobLimits { snapshots: limits.snapshots || self.is_unbounded(), ..JobLimits::default() })
        };
        let holds = || !(limits.retires && self.is_unbounded());
        match &self.node {
            Node::Scan(table, _) => limits.snapshots || table.source.stored().is_none(),
            Node::Variable(_) => false,
            Node::Recursive(_) => limits.snapshots && !self.is_unbounded(),
            Node::HashJoin { .. } if self.looks_up_views() => self.inputs[0].is_job(limits),
            Node::Filter(condition) if limits.watches_clock && condition.reads_clock() => false,
            Node::Project(_) | Node::Filter(_) | Node::Unnest { .. } | Node::HashJoin { .. } | Node::Union => {
                inputs(limits)
            }
            Node::Aggregate(aggregate) if aggregate.windows.is_none() => holds() && appends() && inputs(limits),
            Node::Aggregate(_) | Node::Window(..) | Node::Sessions(_) | Node::Counts(..) => timed(),
            Node::Join(join) if !matches!(join.time_bound, TimeBound::Unbounded(_)) => timed(),
            Node::Join(_) => holds() && !self.updates() && inputs(limits),
            Node::Over(over) if over.trigger != Trigger::End && self.is_unbounded() => timed(),
            Node::Over(_) | Node::Sort(_) | Node::SequenceNumber => !self.updates() && inputs(limits),
        }
    }

    /// Applies `EMIT ON UPDATE`: the plan's last aggregates by window give their groups as they fill.
    pub fn emit_on_update(mut self) -> Result<Plan> {
        fn open(plan: &mut Plan) -> bool {
            let unbounded = plan.is_unbounded();
            match &mut plan.node {
                Node::Aggregate(aggregate) if let Some(windows) = aggregate.windows => {
                    aggregate.open = unbounded && aggregate.sessions.is_none() && !windows.are_instants();
                    aggregate.open
                }
                Node::Window(..) | Node::Sessions(_) | Node::Counts(..) => false,
                Node::Join(join) if matches!(join.time_bound, TimeBound::Nearest { .. } | TimeBound::Within(..)) => {
                    false
                }
                _ => plan.inputs.iter_mut().fold(false, |found, input| open(input) | found),
            }
        }
        if !open(&mut self) && self.is_unbounded() && !self.updates() {
            return Err(
                Error::unsupported("EMIT ON UPDATE without an aggregate by TUMBLE, HOP or CUMULATE").near("emit")
            );
        }
        Ok(self)
    }
}
