//! The graph of a multi-way join, and the order in which to join its inputs.

use std::collections::BTreeSet;
use std::sync::Arc;

use tailrace_common::Result;
use tailrace_expr::{Expr, Op};
use tailrace_plan::view::{Relation, columns};

use crate::arrangement::Arrangement;

/// A multi-way join. Its expressions read the columns of all its inputs, side by side.
pub struct JoinGraph {
    pub inputs: Vec<JoinInput>,
    /// Equivalence classes of values that must be equal. A class has at most one value of each input, in the order of
    /// the inputs.
    classes: Vec<Vec<(usize, Expr)>>,
    /// The conditions that are applied after the joins, in order.
    pub rest: Vec<Expr>,
    pub outputs: Vec<Expr>,
    /// Each column, as an expression.
    pub columns: Vec<Expr>,
}

pub struct JoinInput {
    pub relation: Relation,
    pub first_column: usize,
    /// The conditions on this input alone that may be applied before any join.
    pub local: Vec<Expr>,
    /// The estimated number of rows.
    pub rows: f64,
    pub unique_key: Option<Vec<usize>>,
    pub indexes: Vec<Arc<Arrangement>>,
}

impl JoinInput {
    /// Returns the input's own number for the column that `value` is, if it is a plain column.
    pub fn column(&self, value: &Expr) -> Option<usize> {
        Some(value.as_column()? - self.first_column)
    }

    pub fn columns(&self) -> std::ops::Range<usize> {
        self.first_column..self.first_column + self.relation.types.len()
    }

    /// Estimates the fraction of the input's rows that pass its local conditions.
    fn selectivity(&self) -> f64 {
        self.local.iter().map(|condition| if condition.as_choice().is_some() { 0.1 } else { 0.4 }).product()
    }
}

impl JoinGraph {
    pub fn new(inputs: Vec<JoinInput>, conditions: Vec<Expr>, outputs: Vec<Expr>) -> Result<JoinGraph> {
        let columns = columns(&Vec::from_iter(inputs.iter().flat_map(|input| input.relation.types.clone())));
        let mut graph = JoinGraph { inputs, classes: vec![], rest: vec![], outputs, columns };
        // A condition that can fail may move ahead only if that leaves none of its guards behind.
        let mut guarded = BTreeSet::new();
        for condition in conditions {
            let reads = graph.inputs_of(&condition);
            let member = |side: &Expr| {
                Some((
                    *graph.inputs_of(side).first().filter(|_| graph.inputs_of(side).len() == 1)?,
                    side.unwidened().clone(),
                ))
            };
            let only = reads.first().copied().unwrap_or(0);
            match condition.as_equality().and_then(|(a, b)| Some([member(a)?, member(b)?])) {
                _ if reads.len() < 2 && (condition.is_safe() || !guarded.contains(&only)) => {
                    graph.inputs[only].local.push(condition);
                    continue;
                }
                Some(members) if reads.len() == 2 && (condition.is_safe() || graph.rest.is_empty()) => {
                    let joined =
                        graph.classes.extract_if(.., |class| members.iter().any(|member| class.contains(member)));
                    let class = joined.flatten().chain(members.clone()).collect();
                    graph.classes.push(class);
                }
                _ => graph.rest.push(condition),
            }
            guarded.extend(reads);
        }
        for class in &mut graph.classes {
            class.sort_by_key(|(input, value)| (*input, value.as_column().is_none()));
            for same in class.chunk_by(|a, b| a.0 == b.0) {
                for (input, other) in same.iter().filter(|(_, other)| *other != same[0].1) {
                    graph.inputs[*input].local.push(Expr::binary(Op::Equal, same[0].1.clone(), other.clone())?);
                }
            }
            class.dedup_by_key(|(input, _)| *input);
        }
        Ok(graph)
    }

    fn inputs_of(&self, expr: &Expr) -> BTreeSet<usize> {
        expr.columns()
            .into_iter()
            .map(|column| self.inputs.partition_point(|input| input.first_column <= column) - 1)
            .collect()
    }

    pub fn is_within(&self, expr: &Expr, inputs: &[usize]) -> bool {
        self.inputs_of(expr).iter().all(|input| inputs.contains(input))
    }

    /// Returns the join keys between the inputs `known` and `input`, as pairs of values that must be equal.
    pub fn keys(&self, known: &[usize], input: usize) -> Vec<[Expr; 2]> {
        let pair = |class: &Vec<(usize, Expr)>| {
            let theirs = class
                .iter()
                .filter(|(member, _)| known.contains(member))
                .min_by_key(|(_, value)| value.as_column().is_none());
            Some([theirs?.1.clone(), class.iter().find(|(member, _)| *member == input)?.1.clone()])
        };
        self.classes.iter().filter_map(pair).collect()
    }

    /// Returns the join of some inputs, with all the columns of the whole join. Those that are not `needed` are NULL.
    pub fn part(&self, inputs: &[usize], rest: &[Expr], needed: &BTreeSet<usize>) -> Result<Relation> {
        let kept: Vec<usize> = inputs.iter().flat_map(|input| self.inputs[*input].columns()).collect();
        let moved = |expr: &Expr| expr.renumber(|column| kept.iter().take_while(|known| **known != column).count());
        let mut conditions: Vec<Expr> = inputs.iter().flat_map(|input| self.inputs[*input].local.clone()).collect();
        for (at, input) in inputs.iter().enumerate() {
            for [a, b] in self.keys(&inputs[..at], *input) {
                conditions.push(Expr::binary(Op::Equal, a, b)?);
            }
        }
        let output = |(at, column): (usize, &Expr)| {
            if needed.contains(&at) && kept.contains(&at) { moved(column) } else { Expr::null(&column.ty) }
        };
        Ok(Relation::select(
            inputs.iter().map(|input| self.inputs[*input].relation.clone()).collect(),
            conditions.iter().chain(rest).map(moved).collect(),
            self.columns.iter().enumerate().map(output).collect(),
        ))
    }

    /// Returns the columns of `input` whose values the inputs `known` determine.
    fn bound(&self, known: &[usize], input: usize) -> Vec<usize> {
        self.keys(known, input).iter().filter_map(|[_, value]| self.inputs[input].column(value)).collect()
    }

    /// Estimates how many rows of `input` match one row of the join of the inputs `known`.
    fn matches(&self, known: &[usize], input: usize) -> f64 {
        let (candidate, bound) = (&self.inputs[input], self.bound(known, input));
        // A column that equals another input's whole key has as many distinct values as that input has rows.
        let different = |class: &Vec<(usize, Expr)>| {
            let is_key = |(other, value): &&(usize, Expr)| {
                let other = &self.inputs[*other];
                other.column(value).is_some_and(|column| other.unique_key.as_deref() == Some(&[column]))
            };
            class.iter().find(is_key).map_or(candidate.rows.sqrt(), |(other, _)| self.inputs[*other].rows)
        };
        let joins = |class: &&Vec<(usize, Expr)>| {
            class.iter().any(|(member, _)| *member == input) && class.iter().any(|(member, _)| known.contains(member))
        };
        let is_unique =
            candidate.unique_key.as_ref().is_some_and(|key| key.iter().all(|column| bound.contains(column)));
        candidate.selectivity()
            * if is_unique {
                1.0
            } else {
                (candidate.rows / self.classes.iter().filter(joins).map(different).product::<f64>()).max(1.5)
            }
    }

    /// Returns the best existing arrangement in which to look `input` up, given the inputs `known`.
    pub fn index(&self, known: &[usize], input: usize) -> Option<&Arc<Arrangement>> {
        let bound = self.bound(known, input);
        let fits = |index: &&Arc<Arrangement>| {
            index.layout.keys > 0 && index.layout.key().iter().all(|column| bound.contains(column))
        };
        self.inputs[input].indexes.iter().filter(fits).max_by_key(|index| (index.is_unique, index.layout.keys))
    }

    /// Returns a join order that begins with `start`, and an estimate of the rows that it makes and arranges. If
    /// `indexed`, there is an order only if each later input has an arrangement to be looked up in.
    pub fn order(&self, start: usize, indexed: bool) -> Option<(Vec<usize>, f64)> {
        let mut order = vec![start];
        let mut rows = self.inputs[start].rows * self.inputs[start].selectivity();
        let mut cost = 0.0;
        while order.len() < self.inputs.len() {
            let may_come = |input: &usize| !order.contains(input) && (!indexed || self.index(&order, *input).is_some());
            let rate = |input: usize| {
                (
                    self.keys(&order, input).is_empty() && self.inputs[input].rows > 1.0,
                    self.matches(&order, input),
                    input,
                )
            };
            let (_, matches, next) = (0..self.inputs.len())
                .filter(may_come)
                .map(rate)
                .min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))?;
            cost += rows + if self.index(&order, next).is_some() { 0.0 } else { self.inputs[next].rows };
            rows *= matches;
            order.push(next);
        }
        Some((order, cost))
    }
}
