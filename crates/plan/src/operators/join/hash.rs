//! Hash joins: which side is the build side, and which terms of the condition become keys.

use tailrace_common::Result;
use tailrace_expr::{Expr, Kind, Op};

use super::keys::{can_fail_past_widening, into_key};
use crate::operators::join::JoinKind;
use crate::operators::node::{Node, Plan};
use crate::settings::Settings;
use crate::source::Table;

impl Plan {
    /// Joins two plans, one of which must end. That one, or else the smaller, is the build side.
    pub(crate) fn join_by_lookup(self, right: Plan, outer: JoinKind, condition: Expr) -> Result<Plan> {
        let weight = |plan: &Plan| {
            let timed = plan.any(&|plan| match &plan.node {
                Node::Scan(table, _) => table.watermark.is_some(),
                node => matches!(node, Node::Window(..)),
            });
            (plan.is_unbounded(), timed, plan.size_bytes())
        };
        let (width, conjuncts) = (self.columns.len(), condition.clone().conjuncts());
        let (left_keys, right_keys): (Vec<_>, Vec<_>) =
            conjuncts.iter().filter_map(|conjunct| into_key(conjunct, width)).unzip();
        let probes = match self.is_unbounded() || right.is_unbounded() {
            false if right.is_worth_seeking(&right_keys, &self) => true,
            false if self.is_worth_seeking(&left_keys, &right) => false,
            _ => weight(&self) >= weight(&right),
        };
        if outer == JoinKind::Left || (outer == JoinKind::Inner && probes) {
            return self.lookup(right, outer == JoinKind::Left, condition);
        }
        let (left_width, right_width) = (self.columns.len(), right.columns.len());
        let swapped = |index: usize| if index < left_width { index + right_width } else { index - left_width };
        let joined = right.lookup(self, outer == JoinKind::Right, condition.renumber(swapped))?;
        let outputs = joined.named((0..left_width + right_width).map(swapped));
        Ok(joined.project(outputs))
    }

    /// A semi join for a stored table with an index: the distinct keys of `few` are sought in it. There must be a key,
    /// since with none `few` would make one group even if it had no rows.
    pub(crate) fn seek_matches(self, few: Plan, keys: Vec<(Expr, Expr)>, settings: &Settings) -> Result<Plan> {
        let sought =
            few.aggregate(keys.iter().map(|(_, key)| ("key".into(), key.clone())).collect(), vec![], settings)?;
        let same =
            |at: usize| Expr::binary(Op::Equal, sought.column(at), keys[at].0.renumber(|column| keys.len() + column));
        let condition = Expr::connect(Op::And, (0..keys.len()).map(same).collect::<Result<Vec<_>>>()?);
        let joined = sought.lookup(self, false, condition)?;
        let outputs = joined.named(keys.len()..joined.columns.len());
        Ok(joined.project(outputs))
    }

    /// A semi or anti join by `keys`, whose build side is the distinct keys of a table that ends.
    pub(crate) fn filter_by_lookup(
        self,
        table: Plan,
        keys: Vec<(Expr, Expr)>,
        anti: bool,
        settings: &Settings,
    ) -> Result<Plan> {
        let (width, (probe_keys, build_keys)): (_, (Vec<_>, Vec<_>)) = (self.columns.len(), keys.into_iter().unzip());
        let marked = build_keys.into_iter().chain([Expr::literal(true)]).map(|key| ("key".into(), key));
        let table = table.aggregate(marked.collect(), vec![], settings)?;
        let keys = probe_keys.into_iter().enumerate().map(|(index, key)| (key, table.column(index))).collect();
        let columns = self.columns.iter().chain(&table.columns).cloned().collect();
        let joined = Plan::new(Node::HashJoin { keys, outer: Some(Expr::literal(true)) }, vec![self, table], columns);
        let (missing, outputs) = (joined.column(joined.columns.len() - 1).is_null(), joined.named(0..width));
        Ok(joined.filter(if anti { missing } else { missing.negated() })?.project(outputs))
    }

    fn lookup(self, mut table: Plan, outer: bool, condition: Expr) -> Result<Plan> {
        let width = self.columns.len();
        let (mut keys, mut rest) = (vec![], vec![]);
        for conjunct in condition.condition()?.conjuncts() {
            // What can fail may move only if no guard stays behind.
            let movable = rest.is_empty() || !conjunct.can_fail();
            let columns = conjunct.columns();
            match into_key(&conjunct, width) {
                Some(key) if movable => keys.push(key),
                _ if movable && !columns.is_empty() && columns.iter().all(|column| *column >= width) => {
                    table = table.filter(conjunct.renumber(|column| column - width))?;
                }
                _ => rest.push(conjunct),
            }
        }
        let rest = Expr::connect(Op::And, rest);
        if outer && !self.is_unbounded() && calls_after_probe(&rest, width, false) {
            return Ok(self.left_join(table, keys, rest));
        }
        let columns = self.columns.iter().chain(&table.columns).cloned().collect();
        let node = Node::HashJoin { keys, outer: outer.then(|| rest.clone()) };
        let joined = Plan::new(node, vec![self, table], columns);
        if outer { Ok(joined) } else { joined.filter(rest) }
    }

    /// Gives a term that cannot fail to an inner hash join below, as a key or as a filter of its build side. Returns
    /// true if a join has taken it.
    pub(crate) fn absorb(&mut self, conjunct: &Expr) -> Result<bool> {
        let is_equality = conjunct.kind == Kind::Op(Op::Equal) && !conjunct.args.iter().any(can_fail_past_widening);
        if !is_equality && !conjunct.is_safe() {
            return Ok(false);
        }
        match &mut self.node {
            Node::Filter(_) => self.inputs[0].absorb(conjunct),
            Node::Project(exprs) if exprs.iter().all(|expr| expr.as_column().is_some()) => {
                self.inputs[0].absorb(&conjunct.substitute(&|index, _| exprs[index].clone()))
            }
            Node::HashJoin { keys, outer } => {
                let width = self.inputs[0].columns.len();
                if conjunct.columns().iter().all(|column| *column < width) {
                    return self.inputs[0].absorb(conjunct);
                }
                if outer.is_none() && conjunct.is_safe() && conjunct.columns().iter().all(|column| *column >= width) {
                    let table = self.inputs.remove(1).filter(conjunct.renumber(|column| column - width))?;
                    self.inputs.push(table);
                    return Ok(true);
                }
                let key = into_key(conjunct, width).filter(|_| is_equality && outer.is_none());
                Ok(key.map(|key| keys.push(key)).is_some())
            }
            _ => Ok(false),
        }
    }

    /// If the plan only filters and projects a table, and `values` are all columns of that, returns the table and those
    /// columns.
    fn origin(&self, values: &[Expr]) -> Option<(&Table, Vec<usize>)> {
        match &self.node {
            Node::Filter(_) => self.inputs[0].origin(values),
            Node::Project(exprs) => self.inputs[0].origin(&crate::operators::substitute(values, exprs)),
            Node::Scan(table, _) => {
                Some((table, values.iter().map(|value| value.unwidened().as_column()).collect::<Option<_>>()?))
            }
            _ => None,
        }
    }

    /// Returns true if the plan reads a table whose primary key is among `values`.
    pub fn is_keyed_by(&self, values: &[Expr]) -> bool {
        self.origin(values).is_some_and(|(table, columns)| {
            !table.key.is_empty() && table.key.iter().all(|column| columns.contains(column))
        })
    }

    /// Returns true if the plan reads rows of a stored table that an index finds by constants.
    pub fn is_sought(&self) -> bool {
        let Node::Filter(condition) = &self.node else { return false };
        let chosen = condition.clone().conjuncts().into_iter().filter_map(|conjunct| conjunct.as_choice());
        let mut indexed = chosen.filter_map(|(column, _)| self.origin(&[self.column(column)]));
        indexed.any(|(table, columns)| table.source.is_indexed(&columns)) || self.inputs[0].is_sought()
    }

    /// Returns true if the plan reads a stored table with an index on `keys`, and `rows` are few enough to seek one by
    /// one.
    pub fn is_worth_seeking(&self, keys: &[Expr], rows: &Plan) -> bool {
        const SEEK_COST: u64 = 8;
        // An arrangement by no key finds every row, so it is no index.
        !keys.is_empty()
            && self.origin(keys).is_some_and(|(table, columns)| table.source.is_indexed(&columns))
            && rows.size_bytes().saturating_mul(SEEK_COST) < self.size_bytes()
    }

    /// Returns the size of the tables that the plan reads, less what an index lets it skip.
    pub fn size_bytes(&self) -> u64 {
        const SOUGHT_SHARE: u64 = 1000;
        match &self.node {
            Node::Filter(_) if self.is_sought() => self.inputs[0].size_bytes() / SOUGHT_SHARE,
            Node::HashJoin { keys, .. } if self.changes() && !keys.is_empty() => self.inputs[0].size_bytes(),
            Node::Scan(table, _) => table.source.size_bytes().unwrap_or(u64::MAX),
            _ => self.inputs.iter().fold(0, |sum, input| sum.saturating_add(input.size_bytes())),
        }
    }
}

/// Returns true if a condition has a call that needs a column of the build side, as an argument or in its guard. Those
/// columns start at `width`. A probe is compiled code, and can make no call. `is_guarded` says that the whole condition
/// has such a guard.
pub(crate) fn calls_after_probe(condition: &Expr, width: usize, mut is_guarded: bool) -> bool {
    let is_looked_up = |expr: &Expr| expr.columns().iter().any(|column| *column >= width);
    if let Kind::Call(_) = condition.kind {
        return is_looked_up(condition) || (is_guarded && condition.can_fail());
    }
    let guards = matches!(condition.kind, Kind::Op(Op::And | Op::Or | Op::Case | Op::Coalesce));
    condition.args.iter().any(|arg| {
        let calls = calls_after_probe(arg, width, is_guarded);
        is_guarded |= guards && is_looked_up(arg);
        calls
    })
}
