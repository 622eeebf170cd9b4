//! Joins as look-ups: which side is looked up, and which parts of a condition become keys.

use crate::expr::{Expr, Kind, Op};
use crate::node::{Node, Plan};
use crate::{Error, Result};

/// Which side of a join keeps its rows that have no match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outer {
    /// An inner join.
    Neither,
    /// A left join.
    Left,
    /// A right join.
    Right,
}

impl Plan {
    /// Joins two plans, one of which must end. That one, or else the smaller, is looked up.
    pub fn join(self, right: Plan, outer: Outer, condition: Expr) -> Result<Plan> {
        let weight = |plan: &Plan| {
            let timed = plan.any(&|plan| match &plan.node {
                Node::Scan(table, _) => table.watermark.is_some(),
                node => matches!(node, Node::Window(..)),
            });
            (plan.is_endless(), timed, plan.size_bytes())
        };
        if outer == Outer::Left || (outer == Outer::Neither && weight(&self) >= weight(&right)) {
            return self.lookup(right, outer == Outer::Left, condition);
        }
        let (left_width, right_width) = (self.columns.len(), right.columns.len());
        let swapped = |index: usize| if index < left_width { index + right_width } else { index - left_width };
        let joined = right.lookup(self, outer == Outer::Right, condition.renumber(swapped))?;
        let outputs = joined.named((0..left_width + right_width).map(swapped));
        Ok(joined.project(outputs))
    }

    fn lookup(self, mut table: Plan, outer: bool, condition: Expr) -> Result<Plan> {
        if table.is_endless() {
            return Err(Error::unsupported("a join that must look rows up in an input that never ends")
                .hint("join the stream with a table that ends; in an outer join, keep the stream's rows")
                .near("join"));
        }
        let width = self.columns.len();
        let (mut keys, mut rest) = (vec![], vec![]);
        for conjunct in condition.condition()?.conjuncts() {
            // What can fail may move only if no guard stays behind.
            let movable = rest.is_empty() || !conjunct.can_fail();
            let columns = conjunct.columns();
            match as_key(&conjunct, width) {
                Some(key) if movable => keys.push(key),
                _ if movable && !columns.is_empty() && columns.iter().all(|column| *column >= width) => {
                    table = table.filter(conjunct.renumber(|column| column - width))?;
                }
                _ => rest.push(conjunct),
            }
        }
        let rest = Expr::connect(Op::And, rest);
        let columns = self.columns.iter().chain(&table.columns).cloned().collect();
        let node = Node::Lookup { keys, outer: outer.then(|| rest.clone()) };
        let joined = Plan { node, inputs: vec![self, table], columns };
        if outer { Ok(joined) } else { joined.filter(rest) }
    }

    /// Makes an equality that cannot fail a key of the inner join below that it spans, if any.
    pub(crate) fn absorb(&mut self, conjunct: &Expr) -> Result<bool> {
        if conjunct.kind != Kind::Op(Op::Equal) || conjunct.args.iter().any(can_fail_past_widening) {
            return Ok(false);
        }
        match &mut self.node {
            Node::Filter(_) => self.inputs[0].absorb(conjunct),
            Node::Project(exprs) if exprs.iter().all(|expr| expr.as_column().is_some()) => {
                self.inputs[0].absorb(&conjunct.substitute(&|index, _| exprs[index].clone()))
            }
            Node::Lookup { keys, outer } => {
                let width = self.inputs[0].columns.len();
                if conjunct.columns().iter().all(|column| *column < width) {
                    return self.inputs[0].absorb(conjunct);
                }
                let key = as_key(conjunct, width).filter(|_| outer.is_none());
                Ok(key.map(|key| keys.push(key)).is_some())
            }
            _ => Ok(false),
        }
    }

    fn size_bytes(&self) -> u64 {
        match &self.node {
            Node::Scan(table, _) => table.source.size_bytes().unwrap_or(u64::MAX),
            _ => self.inputs.iter().fold(0, |sum, input| sum.saturating_add(input.size_bytes())),
        }
    }
}

/// An equality between an expression over the first `width` columns and one over the rest.
fn as_key(conjunct: &Expr, width: usize) -> Option<(Expr, Expr)> {
    let (Kind::Op(Op::Equal), [a, b]) = (&conjunct.kind, &conjunct.args[..]) else { return None };
    let only = |expr: &Expr, left: bool| {
        let columns = expr.columns();
        !columns.is_empty() && columns.iter().all(|column| (*column < width) == left)
    };
    let (left, right) = [(a, b), (b, a)].into_iter().find(|(left, right)| only(left, true) && only(right, false))?;
    Some((left.clone(), right.renumber(|column| column - width)))
}

/// Whether a side of a comparison can fail, the conversion to the type of both sides apart.
fn can_fail_past_widening(side: &Expr) -> bool {
    if side.kind == Kind::Op(Op::Cast) { side.args[0].can_fail() } else { side.can_fail() }
}
