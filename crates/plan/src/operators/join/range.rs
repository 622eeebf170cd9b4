//! Range joins: finds the inequalities by which a join can search its build side in sorted order.
//!
//! A search only leaves out pairs that would fail one of those inequalities. The whole condition is still applied to
//! the pairs that it finds, in the order in which it was written. So a range changes neither a join's rows nor their
//! order.

use arrow::datatypes::DataType;
use tailrace_common::types;
use tailrace_expr::{Expr, Kind, Op};

use super::terms::across;
use crate::operators::node::{Node, Plan};

/// An inequality `left op right` between the two sides of a join. Each value is over its own side's columns.
///
/// A value may fail for a row that a guard would have stopped. Whoever evaluates one must then take the row to pass,
/// and leave it to the whole condition to raise the error or not.
#[derive(Clone, PartialEq)]
pub struct RangeBound {
    /// The index of the term of the condition that this inequality is.
    pub term: usize,
    /// The value of the left side, which probes.
    pub left: Expr,
    /// One of `<`, `<=`, `>` and `>=`.
    pub op: Op,
    /// The value of the right side, which is searched.
    pub right: Expr,
}

impl RangeBound {
    /// Chooses at most two of a condition's `terms` to search by. The left side has the first `width` columns.
    pub fn choose(terms: &[Expr], width: usize) -> Vec<RangeBound> {
        let mut bounds = vec![];
        for (index, term) in terms.iter().enumerate() {
            let is_guarded = bounds.len() < index;
            let bound = across(term, width).filter(|(op, left, right)| {
                let is_inequality = !matches!(op, Op::Equal | Op::NotEqual);
                is_inequality && is_searchable(left, is_guarded) && is_searchable(right, is_guarded)
            });
            bounds.extend(bound.map(|(op, left, right)| RangeBound { term: index, left, op, right }));
        }
        // Two bounds that enclose one value leave far fewer rows than two that have nothing to do with each other.
        let pairs = (0..bounds.len()).flat_map(|a| (a + 1..bounds.len()).map(move |b| [a, b]));
        match pairs.min_by_key(|[a, b]| bounds[*a].looseness_with(&bounds[*b])) {
            Some(pair) => pair.map(|index| bounds[index].clone()).into(),
            None => bounds,
        }
    }

    /// Rates how little two bounds restrict a search together. The best pair has the least rating.
    fn looseness_with(&self, other: &RangeBound) -> (bool, bool) {
        let is_upper = |bound: &RangeBound| matches!(bound.op, Op::Less | Op::LessOrEqual);
        let shares_a_value =
            self.left.columns() == other.left.columns() || self.right.columns() == other.right.columns();
        (is_upper(self) == is_upper(other), !shares_a_value)
    }
}

/// Returns true if rows can be sorted by a value, and it may be computed for rows that the condition would not reach.
fn is_searchable(value: &Expr, is_guarded: bool) -> bool {
    let is_ordered = types::integer_range(&value.ty).is_some()
        || value.ty.is_floating()
        || matches!(value.ty, DataType::Decimal128(..) | DataType::Utf8 | DataType::Binary);
    // Compiled code can pass over a failure, but a kernel cannot. Arithmetic on times fails only past the end of the
    // calendar, so it is computed early as a key is: when nothing but the join's other bounds stands before it.
    let has_fallible_call = value.any(&mut |part| matches!(part.kind, Kind::Call(_)) && !part.is_safe());
    let is_time_arithmetic = !value.any(&mut |part| match part.kind {
        Kind::Call(_) => !part.is_safe() && !["plus", "minus", "times"].iter().any(|name| part.calls(name)),
        Kind::Op(op) => matches!(op, Op::Case | Op::Coalesce | Op::Divide | Op::Remainder),
        _ => false,
    });
    let is_stable = !value.is_volatile() && !value.reads_clock();
    is_ordered && is_stable && (!has_fallible_call || (is_time_arithmetic && !is_guarded))
}

impl Plan {
    /// Returns the bounds by which a hash join can search its build side. `above` are the terms that the filters above
    /// it apply to its rows, as [`Plan::terms_for_input`] passes them down.
    pub fn range_bounds(&self, above: &[Expr]) -> Vec<RangeBound> {
        let Node::HashJoin { keys, outer } = &self.node else { return vec![] };
        let terms = outer.clone().map(Expr::conjuncts);
        let mut bounds = RangeBound::choose(terms.as_deref().unwrap_or(above), self.inputs[0].columns.len());
        // A column that can fail must not be computed ahead of a key or a term that may be its guard.
        if bounds.iter().any(|bound| !keys.is_empty() || bound.term >= bounds.len()) {
            let fallible = self.inputs[0].fallible_columns();
            bounds.retain(|bound| !bound.left.columns().iter().any(|column| fallible.contains(column)));
        }
        bounds
    }

    /// Returns the terms that the rows of the first input must pass to be of use, given those `above` this plan. TRUE
    /// stands in for a term that cannot be said of that input, since it may be the guard of a later one.
    pub fn terms_for_input(&self, above: &[Expr]) -> Vec<Expr> {
        let moved = |position: &dyn Fn(usize) -> Option<usize>| {
            let term = |term: &Expr| match term.columns().into_iter().all(|column| position(column).is_some()) {
                true => term.renumber(|column| position(column).unwrap_or(column)),
                false => Expr::literal(true),
            };
            above.iter().map(term).collect()
        };
        let mut terms: Vec<Expr> = match &self.node {
            Node::Filter(condition) => [condition.clone().conjuncts(), above.to_vec()].concat(),
            Node::Project(exprs) => moved(&|column| exprs[column].as_column()),
            Node::HashJoin { .. } => moved(&|column| (column < self.inputs[0].columns.len()).then_some(column)),
            _ => vec![],
        };
        while terms.pop_if(|term| term.columns().len() < 2).is_some() {}
        terms
    }
}
