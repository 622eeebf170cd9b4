//! The order of inner joins.
//!
//! Tables that only append are joined as they are written, which fixes the order of the results,
//! unless that would pair every row with every row. Otherwise the stream, or the largest table,
//! comes first and looks up the others, and each table is filtered before it is joined.

use datafusion_common::Column;
use datafusion_expr::utils::split_conjunction;
use datafusion_expr::{self as df, JoinType, LogicalPlan};
use tailrace_plan::Result;
use tailrace_plan::expr::{Expr, Kind as ExprKind, Op};
use tailrace_plan::join::JoinKind;
use tailrace_plan::node::Plan;

use super::expr::Scope;
use super::join::mark;
use super::subquery::{free, has_subquery};
use super::{Lowering, as_unnest, custom};
use crate::relation::Kind;

/// The tables of inner joins, and the terms of their conditions.
#[derive(Default)]
pub struct Tables<'a> {
    pub leaves: Vec<&'a LogicalPlan>,
    pub terms: Vec<&'a df::Expr>,
}

impl<'a> Tables<'a> {
    pub fn add(&mut self, plan: &'a LogicalPlan) {
        if let LogicalPlan::Join(join) = plan {
            let terms: Vec<&df::Expr> = join.filter.iter().flat_map(split_conjunction).collect();
            let is_plain = mark(&terms).is_none() && !terms.iter().any(|term| has_subquery(term)) && join.on.is_empty();
            if join.join_type == JoinType::Inner
                && is_plain
                && as_unnest(&join.right).is_none()
                && free(&join.right).is_empty()
            {
                self.add(&join.left);
                self.leaves.push(&join.right);
                return self.terms.extend(terms);
            }
        }
        self.leaves.push(plan);
    }

    /// Whether some table has a term in common with a later one, but none with those before it.
    fn has_gap(&self) -> bool {
        let leaf_of = |column: &Column| self.leaves.iter().position(|leaf| leaf.schema().has_column(column));
        let named: Vec<Vec<usize>> =
            self.terms.iter().map(|term| term.column_refs().into_iter().filter_map(leaf_of).collect()).collect();
        let meets = |leaf: usize, is_other: &dyn Fn(&usize) -> bool| {
            named.iter().any(|own| own.contains(&leaf) && own.iter().any(is_other))
        };
        let hides_key = |term: &&df::Expr| matches!(term, df::Expr::BinaryExpr(or) if or.op == df::Operator::Or && has_common_term(term));
        (1..self.leaves.len()).any(|leaf| !meets(leaf, &|other| *other < leaf) && meets(leaf, &|other| *other > leaf))
            || self.terms.iter().any(hides_key)
    }
}

fn has_common_term(or: &df::Expr) -> bool {
    let branches: Vec<Vec<&df::Expr>> =
        df::utils::split_binary(or, df::Operator::Or).into_iter().map(split_conjunction).collect();
    branches[0].iter().any(|term| term.column_refs().len() > 1 && branches.iter().all(|branch| branch.contains(term)))
}

/// A condition, behind the terms that every branch of its `OR` has, if those cannot fail.
fn factored(condition: Expr) -> Vec<Expr> {
    let branches: Vec<Vec<Expr>> = match condition.kind {
        ExprKind::Op(Op::Or) => condition.args.iter().map(|branch| branch.clone().conjuncts()).collect(),
        _ => return vec![condition],
    };
    let common =
        branches[0].iter().filter(|term| term.is_safe() && branches.iter().all(|branch| branch.contains(term)));
    common.cloned().chain([condition]).collect()
}

impl Lowering<'_> {
    fn reads_changes(&self, plan: &LogicalPlan) -> bool {
        match custom(plan).map(|node| &node.kind) {
            Some(Kind::Table(name)) => self.tables[name].changes() || self.tables[name].updates(),
            _ => plan.inputs().into_iter().any(|input| self.reads_changes(input)),
        }
    }

    /// Whether to choose the order of these joins.
    pub(super) fn reorders(&self, tables: &Tables) -> bool {
        self.outer.is_none()
            && tables.leaves.len() > 1
            && (tables.has_gap() || tables.leaves.iter().any(|leaf| self.reads_changes(leaf)))
    }

    /// The joins that `plan` is, with all the terms applied.
    pub(super) fn reordered(&mut self, plan: &LogicalPlan, tables: &Tables) -> Result<Plan> {
        let mut leaves = tables.leaves.iter().map(|leaf| self.lower(leaf).map(Some)).collect::<Result<Vec<_>>>()?;
        let columns: Vec<_> = leaves.iter().flatten().flat_map(|leaf| leaf.columns.clone()).collect();
        let owners: Vec<usize> =
            leaves.iter().flatten().enumerate().flat_map(|(at, leaf)| vec![at; leaf.columns.len()]).collect();
        let own =
            |expr: &Expr| expr.renumber(|column| column - owners.partition_point(|owner| *owner < owners[column]));
        let leaves_of = |expr: &Expr| {
            std::collections::BTreeSet::from_iter(expr.columns().into_iter().map(|column| owners[column]))
        };
        let mut terms: Vec<Expr> = vec![];
        for term in Scope::new(plan.schema(), &columns, self.context)
            .all(&tables.terms)?
            .conjuncts()
            .into_iter()
            .flat_map(factored)
        {
            match Vec::from_iter(leaves_of(&term))[..] {
                [leaf] if term.is_safe() => {
                    leaves[leaf] = leaves[leaf].take().map(|rows| rows.filter(own(&term))).transpose()?
                }
                _ => terms.push(term),
            }
        }

        let rank = |leaf: &Plan| (leaf.is_endless() && !leaf.updates(), leaf.is_sought(), leaf.size_bytes());
        let first = (0..leaves.len()).rev().max_by_key(|leaf| leaves[*leaf].as_ref().map(rank)).unwrap_or(0);
        let (mut joined, mut order) = (None::<Plan>, Vec::<usize>::new());
        // Where each column stands in the rows joined so far.
        let mut positions = vec![0; columns.len()];
        while order.len() < leaves.len() {
            let rate = |leaf: usize| {
                let sides = terms.iter().filter_map(Expr::as_equality).flat_map(|(a, b)| [(a, b), (b, a)]);
                let is_known = |side: &Expr| {
                    !side.columns().is_empty() && leaves_of(side).iter().all(|other| order.contains(other))
                };
                let keys: Vec<Expr> =
                    sides.filter(|(a, b)| is_known(a) && leaves_of(b) == [leaf].into()).map(|(_, b)| own(b)).collect();
                let rows = leaves[leaf].as_ref()?;
                Some((leaf != first, keys.is_empty(), !rows.is_keyed_by(&keys), rows.size_bytes(), leaf))
            };
            let Some((.., next)) = (0..leaves.len()).filter_map(rate).min() else { break };
            let (Some(rows), width) = (leaves[next].take(), joined.as_ref().map_or(0, |joined| joined.columns.len()))
            else {
                break;
            };
            order.push(next);
            (0..columns.len())
                .filter(|column| owners[*column] == next)
                .zip(width..)
                .for_each(|(column, at)| positions[column] = at);
            let Some(left) = joined.take() else {
                joined = Some(rows);
                continue;
            };
            // What can fail moves only if no guard stays behind. Even so it may say how two streams join.
            let (mut now, mut later, mut waiting) = (vec![], vec![], vec![]);
            for term in terms {
                let is_ready = leaves_of(&term).iter().all(|leaf| order.contains(leaf)) && !term.reads_clock();
                let placed = term.renumber(|column| positions[column]);
                if is_ready && (term.is_safe() || waiting.is_empty()) {
                    now.push(placed);
                } else {
                    later.extend(is_ready.then_some(placed));
                    waiting.push(term);
                }
            }
            terms = waiting;
            joined = Some(left.join(rows, JoinKind::Inner, Expr::connect(Op::And, now), &later, self.settings)?);
        }
        let joined = joined.ok_or_else(|| tailrace_plan::Error::internal("a join has no table"))?;
        let outputs = joined.named(positions);
        joined.project(outputs).filter(Expr::connect(Op::And, terms))
    }
}
