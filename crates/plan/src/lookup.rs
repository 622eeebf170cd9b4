//! Joins as look-ups: which side is looked up, and which parts of a condition become keys.

use crate::expr::{Expr, Kind, Op};

use crate::Result;
use crate::join::JoinKind;
use crate::node::{Node, Plan};
use crate::settings::Settings;

impl Plan {
    /// Joins two plans, one of which must end. That one, or else the smaller, is looked up.
    pub(crate) fn join_by_lookup(self, right: Plan, outer: JoinKind, condition: Expr) -> Result<Plan> {
        let weight = |plan: &Plan| {
            let timed = plan.any(&|plan| match &plan.node {
                Node::Scan(table, _) => table.watermark.is_some(),
                node => matches!(node, Node::Window(..)),
            });
            (plan.is_endless(), timed, plan.size_bytes())
        };
        if outer == JoinKind::Left || (outer == JoinKind::Inner && weight(&self) >= weight(&right)) {
            return self.lookup(right, outer == JoinKind::Left, condition);
        }
        let (left_width, right_width) = (self.columns.len(), right.columns.len());
        let swapped = |index: usize| if index < left_width { index + right_width } else { index - left_width };
        let joined = right.lookup(self, outer == JoinKind::Right, condition.renumber(swapped))?;
        let outputs = joined.named((0..left_width + right_width).map(swapped));
        Ok(joined.project(outputs))
    }

    /// Keeps the rows that have a match by `keys` in a table that ends, or those that have none.
    pub(crate) fn filter_by_lookup(
        self,
        table: Plan,
        keys: Vec<(Expr, Expr)>,
        anti: bool,
        settings: &Settings,
    ) -> Result<Plan> {
        let (width, (own, theirs)): (_, (Vec<_>, Vec<_>)) = (self.columns.len(), keys.into_iter().unzip());
        let marked = theirs.into_iter().chain([Expr::literal(true)]).map(|key| ("key".into(), key));
        let table = table.aggregate(marked.collect(), vec![], settings)?;
        let keys = own.into_iter().enumerate().map(|(index, key)| (key, table.column(index))).collect();
        let columns = self.columns.iter().chain(&table.columns).cloned().collect();
        let joined = Plan::new(Node::Lookup { keys, outer: Some(Expr::literal(true)) }, vec![self, table], columns);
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
        let joined = Plan::new(node, vec![self, table], columns);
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
pub(crate) fn as_key(conjunct: &Expr, width: usize) -> Option<(Expr, Expr)> {
    let (Kind::Op(Op::Equal), [a, b]) = (&conjunct.kind, &conjunct.args[..]) else { return None };
    let only = |expr: &Expr, left: bool| {
        let columns = expr.columns();
        !columns.is_empty() && columns.iter().all(|column| (*column < width) == left)
    };
    let (left, right) = [(a, b), (b, a)].into_iter().find(|(left, right)| only(left, true) && only(right, false))?;
    Some((left.clone(), right.renumber(|column| column - width)))
}

/// Whether a side of a comparison can fail, the conversion to the type of both sides apart.
pub(crate) fn can_fail_past_widening(side: &Expr) -> bool {
    if side.kind == Kind::Op(Op::Cast) { side.args[0].can_fail() } else { side.can_fail() }
}
