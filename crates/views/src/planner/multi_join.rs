//! A multi-way join, taken apart into its inputs and its keys. The optimiser chooses the order in which to join them.

use std::collections::BTreeSet;
use std::sync::Arc;

use tailrace_common::Result;
use tailrace_expr::{Expr, Op};
use tailrace_optimizer::{JoinGraph, JoinInput, KeyClass};
use tailrace_plan::view::{Relation, columns};

use crate::arrangement::Arrangement;

/// A multi-way join. Its expressions read the columns of all its inputs, side by side.
pub struct MultiJoin {
    pub inputs: Vec<MultiJoinInput>,
    /// Equivalence classes of values that must be equal. A class has at most one value of each input, in the order of
    /// the inputs.
    classes: Vec<Vec<(usize, Expr)>>,
    /// The conditions that are applied after the joins, in order.
    pub rest: Vec<Expr>,
    pub outputs: Vec<Expr>,
    /// Each column, as an expression.
    pub columns: Vec<Expr>,
}

pub struct MultiJoinInput {
    pub relation: Relation,
    pub first_column: usize,
    /// The conditions on this input alone that may be applied before any join.
    pub local: Vec<Expr>,
    /// The estimated number of rows.
    pub rows: f64,
    pub unique_key: Option<Vec<usize>>,
    pub indexes: Vec<Arc<Arrangement>>,
}

impl MultiJoinInput {
    /// Returns the input's own number for the column that `value` is, if it is a plain column.
    pub fn column(&self, value: &Expr) -> Option<usize> {
        Some(value.as_column()? - self.first_column)
    }

    /// Returns true if `value` is a column that is the input's whole unique key.
    fn is_key(&self, value: &Expr) -> bool {
        self.column(value).is_some_and(|column| self.unique_key.as_deref() == Some(&[column]))
    }

    pub fn columns(&self) -> std::ops::Range<usize> {
        self.first_column..self.first_column + self.relation.types.len()
    }

    /// Estimates the fraction of the input's rows that pass its local conditions.
    fn selectivity(&self) -> f64 {
        self.local.iter().map(|condition| if condition.as_choice().is_some() { 0.1 } else { 0.4 }).product()
    }
}

impl MultiJoin {
    pub fn new(inputs: Vec<MultiJoinInput>, conditions: Vec<Expr>, outputs: Vec<Expr>) -> Result<MultiJoin> {
        let columns = columns(&Vec::from_iter(inputs.iter().flat_map(|input| input.relation.types.clone())));
        let mut join = MultiJoin { inputs, classes: vec![], rest: vec![], outputs, columns };
        // A condition that can fail may move ahead only if that leaves none of its guards behind.
        let mut guarded = BTreeSet::new();
        for condition in conditions {
            let reads = join.inputs_of(&condition);
            let member = |side: &Expr| {
                Some((
                    *join.inputs_of(side).first().filter(|_| join.inputs_of(side).len() == 1)?,
                    side.unwidened().clone(),
                ))
            };
            let only = reads.first().copied().unwrap_or(0);
            match condition.as_equality().and_then(|(a, b)| Some([member(a)?, member(b)?])) {
                _ if reads.len() < 2 && (condition.is_safe() || !guarded.contains(&only)) => {
                    join.inputs[only].local.push(condition);
                    continue;
                }
                Some(members) if reads.len() == 2 && (condition.is_safe() || join.rest.is_empty()) => {
                    let joined =
                        join.classes.extract_if(.., |class| members.iter().any(|member| class.contains(member)));
                    let class = joined.flatten().chain(members.clone()).collect();
                    join.classes.push(class);
                }
                _ => join.rest.push(condition),
            }
            guarded.extend(reads);
        }
        for class in &mut join.classes {
            class.sort_by_key(|(input, value)| (*input, value.as_column().is_none()));
            for same in class.chunk_by(|a, b| a.0 == b.0) {
                for (input, other) in same.iter().filter(|(_, other)| *other != same[0].1) {
                    join.inputs[*input].local.push(Expr::binary(Op::Equal, same[0].1.clone(), other.clone())?);
                }
            }
            class.dedup_by_key(|(input, _)| *input);
        }
        Ok(join)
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

    /// Describes the join to the optimiser.
    fn graph(&self) -> JoinGraph {
        /// An input is taken to have at least this many rows for each value of a column that is not its key. It may be
        /// a stream, or a table that has yet to be filled.
        const LEAST_REPEATS: f64 = 1.5;
        let class = |members: &Vec<(usize, Expr)>| {
            let is_key = |(input, value): &&(usize, Expr)| self.inputs[*input].is_key(value);
            let rows = |(input, _): &(usize, Expr)| self.inputs[*input].rows;
            // Columns that equal an input's whole key have as many distinct values as that input has rows.
            let guess = || members.iter().map(rows).fold(1.0, f64::max).sqrt();
            KeyClass {
                inputs: members.iter().map(|(input, _)| *input).collect(),
                domain: members.iter().find(is_key).map_or_else(guess, rows),
                is_guess: !members.iter().any(|member| is_key(&member)),
            }
        };
        let classes = Vec::from_iter(self.classes.iter().map(class));
        let input = |(index, input): (usize, &MultiJoinInput)| {
            let repeated =
                self.classes.iter().zip(&classes).filter(|(members, _)| {
                    members.iter().any(|(member, value)| *member == index && !input.is_key(value))
                });
            let rows = repeated.map(|(_, class)| class.domain * LEAST_REPEATS).fold(input.rows, f64::max);
            JoinInput { rows: rows * input.selectivity(), unfiltered_rows: rows, row_bytes: 0.0 }
        };
        JoinGraph { inputs: self.inputs.iter().enumerate().map(input).collect(), classes, conditions: vec![] }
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
        let graph = self.graph();
        let order = graph.path(start, |known, input| !indexed || self.index(known, input).is_some())?;
        let mut rows = self.inputs[start].rows * self.inputs[start].selectivity();
        let mut cost = 0.0;
        for (at, next) in order.iter().copied().enumerate().skip(1) {
            cost += rows + if self.index(&order[..at], next).is_some() { 0.0 } else { self.inputs[next].rows };
            rows *= graph.matches(&order[..at], next);
        }
        Some((order, cost))
    }
}
