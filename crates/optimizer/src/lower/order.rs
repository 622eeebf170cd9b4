//! Gives inner joins their first order, which depends on no estimate of rows. It is final for joins of streams, whose
//! state a checkpoint must find again, and for seeks in stored tables. The others may be reordered when their job is
//! planned.
//!
//! Tables that only append are joined as they are written, unless that would pair every row with every row. Otherwise
//! the stream, or the largest table, comes first and probes the others, and each table is filtered before it is joined.

use std::collections::{BTreeSet, HashMap};

use tailrace_common::Result;
use tailrace_expr::{Expr, Op};
use tailrace_plan::join::{JoinKind, as_equalities};
use tailrace_plan::logical::{Definitions, Operator, Pairing, Relation};
use tailrace_plan::node::Plan;

use super::Lowering;
use crate::predicates::common_terms;

/// The tables of inner joins, and the terms of their conditions.
#[derive(Default)]
pub struct Tables<'a> {
    pub leaves: Vec<&'a Relation>,
    pub terms: Vec<&'a Expr>,
}

impl<'a> Tables<'a> {
    pub fn add(&mut self, relation: &'a Relation, definitions: &Definitions) {
        if let Operator::Join(join) = &relation.operator
            && (join.kind, &join.pairing) == (JoinKind::Inner, &Pairing::All)
            && !join.conditions.iter().any(|term| definitions.has_subquery(term))
            && !matches!(join.right.operator, Operator::Unnest { .. })
            && join.right.free.is_empty()
        {
            self.add(&join.left, definitions);
            self.leaves.push(&join.right);
            return self.terms.extend(&join.conditions);
        }
        self.leaves.push(relation);
    }

    /// Returns true if some table has a term in common with a later one, but none with those before it.
    fn has_gap(&self) -> bool {
        let owners =
            self.leaves.iter().enumerate().flat_map(|(leaf, rows)| rows.columns.iter().map(move |id| (*id, leaf)));
        let owners: HashMap<_, _> = owners.collect();
        let leaves_of = |term: &&Expr| Vec::from_iter(term.columns().iter().filter_map(|id| owners.get(id).copied()));
        let named: Vec<Vec<usize>> = self.terms.iter().map(leaves_of).collect();
        let meets = |leaf: usize, is_other: &dyn Fn(&usize) -> bool| {
            named.iter().any(|leaves| leaves.contains(&leaf) && leaves.iter().any(is_other))
        };
        let hides_key =
            |term: &&Expr| common_terms(term).iter().any(|term| BTreeSet::from_iter(term.columns()).len() > 1);
        (1..self.leaves.len()).any(|leaf| !meets(leaf, &|other| *other < leaf) && meets(leaf, &|other| *other > leaf))
            || self.terms.iter().any(hides_key)
    }
}

/// Returns a condition behind the terms that every branch of its `OR` has, if those cannot fail.
fn factored(condition: Expr) -> Vec<Expr> {
    common_terms(&condition).into_iter().filter(Expr::is_safe).chain([condition]).collect()
}

fn reads_changes(relation: &Relation) -> bool {
    match &relation.operator {
        Operator::Table(rows) => rows.changes() || rows.updates(),
        operator => operator.inputs().into_iter().any(reads_changes),
    }
}

impl Lowering<'_> {
    /// Returns true if these joins cannot be left in the order in which they are written.
    pub(super) fn reorders(&self, tables: &Tables) -> bool {
        self.outer.is_none()
            && tables.leaves.len() > 1
            && (tables.has_gap() || tables.leaves.iter().any(|leaf| reads_changes(leaf)))
    }

    /// Lowers `relation`, whose inner joins `tables` lists, with all the terms applied.
    pub(super) fn reordered(&mut self, relation: &Relation, tables: &Tables) -> Result<Plan> {
        let mut leaves = tables.leaves.iter().map(|leaf| self.lower(leaf).map(Some)).collect::<Result<Vec<_>>>()?;
        let columns: Vec<_> = leaves.iter().flatten().flat_map(|leaf| leaf.columns.clone()).collect();
        let owners: Vec<usize> =
            leaves.iter().flatten().enumerate().flat_map(|(at, leaf)| vec![at; leaf.columns.len()]).collect();
        let localized =
            |expr: &Expr| expr.renumber(|column| column - owners.partition_point(|owner| *owner < owners[column]));
        let leaves_of = |expr: &Expr| BTreeSet::from_iter(expr.columns().into_iter().map(|column| owners[column]));
        let with_keys = |term: Expr| match leaves_of(&term).len() > 1 && term.is_safe() && !self.settings.is_legacy() {
            true => as_equalities(term),
            false => vec![term],
        };
        // A column that can fail is computed where a term first reads it, so such a term stays behind its guards.
        let fallible = Vec::from_iter(leaves.iter().flatten().map(Plan::fallible_columns));
        let reads_fallible = |term: &Expr, leaf: usize| {
            !self.settings.is_legacy() && localized(term).columns().iter().any(|column| fallible[leaf].contains(column))
        };
        let mut terms: Vec<Expr> = vec![];
        for term in self
            .layout(&relation.columns)
            .place_all(tables.terms.iter().copied())?
            .into_iter()
            .flat_map(factored)
            .flat_map(with_keys)
        {
            match Vec::from_iter(leaves_of(&term))[..] {
                [leaf] if term.is_safe() && !reads_fallible(&term, leaf) => {
                    leaves[leaf] = leaves[leaf].take().map(|rows| rows.filter(localized(&term))).transpose()?
                }
                _ => terms.push(term),
            }
        }

        let rank = |leaf: &Plan| (leaf.is_unbounded() && !leaf.updates(), leaf.is_sought(), leaf.size_bytes());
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
                let keys: Vec<Expr> = sides
                    .filter(|(a, b)| is_known(a) && leaves_of(b) == [leaf].into())
                    .map(|(_, b)| localized(b))
                    .collect();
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
        let joined = joined.ok_or_else(|| tailrace_common::Error::internal("a join has no table"))?;
        let outputs = joined.named(positions);
        joined.project(outputs).filter(Expr::connect(Op::And, terms))
    }
}
