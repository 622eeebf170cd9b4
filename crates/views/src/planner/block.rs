//! A many-way join, taken apart, and the order in which to join it.

use std::collections::BTreeSet;
use std::sync::Arc;

use tailrace_common::Result;
use tailrace_expr::{Expr, Op};
use tailrace_plan::view::{Relation, columns};

use crate::arrangement::Arrangement;

/// Every expression here is over the columns of all inputs, side by side.
pub struct Block {
    pub inputs: Vec<Input>,
    /// Values that must be equal: at most one of each input, in the order of the inputs.
    classes: Vec<Vec<(usize, Expr)>>,
    /// The conditions that wait for the joins, in order.
    pub rest: Vec<Expr>,
    pub outputs: Vec<Expr>,
    /// Each column, as an expression.
    pub columns: Vec<Expr>,
}

pub struct Input {
    pub relation: Relation,
    pub first_column: usize,
    /// The conditions on it alone that may be applied before any join.
    pub local: Vec<Expr>,
    /// What is known of it.
    pub rows: f64,
    pub unique_key: Option<Vec<usize>>,
    pub indexes: Vec<Arc<Arrangement>>,
}

impl Input {
    /// Its own number for the column that a value is.
    pub fn column(&self, value: &Expr) -> Option<usize> {
        Some(value.as_column()? - self.first_column)
    }

    pub fn columns(&self) -> std::ops::Range<usize> {
        self.first_column..self.first_column + self.relation.types.len()
    }

    /// A guess at the share of its rows that meet its own conditions.
    fn share(&self) -> f64 {
        self.local.iter().map(|condition| if condition.as_choice().is_some() { 0.1 } else { 0.4 }).product()
    }
}

impl Block {
    pub fn new(inputs: Vec<Input>, conditions: Vec<Expr>, outputs: Vec<Expr>) -> Result<Block> {
        let columns = columns(&Vec::from_iter(inputs.iter().flat_map(|input| input.relation.types.clone())));
        let mut block = Block { inputs, classes: vec![], rest: vec![], outputs, columns };
        // What can fail may move only if no guard stays behind.
        let mut guarded = BTreeSet::new();
        for condition in conditions {
            let reads = block.inputs_of(&condition);
            let member = |side: &Expr| {
                Some((
                    *block.inputs_of(side).first().filter(|_| block.inputs_of(side).len() == 1)?,
                    side.unwidened().clone(),
                ))
            };
            let own = reads.first().copied().unwrap_or(0);
            match condition.as_equality().and_then(|(a, b)| Some([member(a)?, member(b)?])) {
                _ if reads.len() < 2 && (condition.is_safe() || !guarded.contains(&own)) => {
                    block.inputs[own].local.push(condition);
                    continue;
                }
                Some(members) if reads.len() == 2 && (condition.is_safe() || block.rest.is_empty()) => {
                    let joined =
                        block.classes.extract_if(.., |class| members.iter().any(|member| class.contains(member)));
                    let class = joined.flatten().chain(members.clone()).collect();
                    block.classes.push(class);
                }
                _ => block.rest.push(condition),
            }
            guarded.extend(reads);
        }
        for class in &mut block.classes {
            class.sort_by_key(|(input, value)| (*input, value.as_column().is_none()));
            for same in class.chunk_by(|a, b| a.0 == b.0) {
                for (input, other) in same.iter().filter(|(_, other)| *other != same[0].1) {
                    block.inputs[*input].local.push(Expr::binary(Op::Equal, same[0].1.clone(), other.clone())?);
                }
            }
            class.dedup_by_key(|(input, _)| *input);
        }
        Ok(block)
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

    /// The values of the inputs `known` and of another that must be equal.
    pub fn keys(&self, known: &[usize], input: usize) -> Vec<[Expr; 2]> {
        let pair = |class: &Vec<(usize, Expr)>| {
            let theirs = class
                .iter()
                .filter(|(own, _)| known.contains(own))
                .min_by_key(|(_, value)| value.as_column().is_none());
            Some([theirs?.1.clone(), class.iter().find(|(own, _)| *own == input)?.1.clone()])
        };
        self.classes.iter().filter_map(pair).collect()
    }

    /// The join of some inputs, with all the block's columns; those not `needed` are NULL.
    pub fn part(&self, inputs: &[usize], rest: &[Expr], needed: &BTreeSet<usize>) -> Result<Relation> {
        let own: Vec<usize> = inputs.iter().flat_map(|input| self.inputs[*input].columns()).collect();
        let moved = |expr: &Expr| expr.renumber(|column| own.iter().take_while(|own| **own != column).count());
        let mut conditions: Vec<Expr> = inputs.iter().flat_map(|input| self.inputs[*input].local.clone()).collect();
        for (at, input) in inputs.iter().enumerate() {
            for [a, b] in self.keys(&inputs[..at], *input) {
                conditions.push(Expr::binary(Op::Equal, a, b)?);
            }
        }
        let output = |(at, column): (usize, &Expr)| {
            if needed.contains(&at) && own.contains(&at) { moved(column) } else { Expr::null(&column.ty) }
        };
        Ok(Relation::select(
            inputs.iter().map(|input| self.inputs[*input].relation.clone()).collect(),
            conditions.iter().chain(rest).map(moved).collect(),
            self.columns.iter().enumerate().map(output).collect(),
        ))
    }

    /// The columns of an input that the inputs `known` give values for.
    fn bound(&self, known: &[usize], input: usize) -> Vec<usize> {
        self.keys(known, input).iter().filter_map(|[_, own]| self.inputs[input].column(own)).collect()
    }

    /// A guess at how many rows of an input match one of those `known`.
    fn matches(&self, known: &[usize], input: usize) -> f64 {
        let (own, bound) = (&self.inputs[input], self.bound(known, input));
        // A column that is another input's whole key has as many values as that has rows.
        let different = |class: &Vec<(usize, Expr)>| {
            let is_key = |(other, value): &&(usize, Expr)| {
                let other = &self.inputs[*other];
                other.column(value).is_some_and(|column| other.unique_key.as_deref() == Some(&[column]))
            };
            class.iter().find(is_key).map_or(own.rows.sqrt(), |(other, _)| self.inputs[*other].rows)
        };
        let joins = |class: &&Vec<(usize, Expr)>| {
            class.iter().any(|(own, _)| *own == input) && class.iter().any(|(own, _)| known.contains(own))
        };
        let is_unique = own.unique_key.as_ref().is_some_and(|key| key.iter().all(|column| bound.contains(column)));
        own.share()
            * if is_unique {
                1.0
            } else {
                (own.rows / self.classes.iter().filter(joins).map(different).product::<f64>()).max(1.5)
            }
    }

    /// The best arrangement in which to look an input up, given the inputs `known`.
    pub fn index(&self, known: &[usize], input: usize) -> Option<&Arc<Arrangement>> {
        let bound = self.bound(known, input);
        let fits = |index: &&Arc<Arrangement>| {
            index.layout.keys > 0 && index.layout.key().iter().all(|column| bound.contains(column))
        };
        self.inputs[input].indexes.iter().filter(fits).max_by_key(|index| (index.is_unique, index.layout.keys))
    }

    /// An order that starts with an input, and a guess at the rows that it makes and arranges.
    /// With `indexed`, there is one only if each later input has an arrangement to be looked up in.
    pub fn order(&self, start: usize, indexed: bool) -> Option<(Vec<usize>, f64)> {
        let (mut order, mut rows, mut cost) = (vec![start], self.inputs[start].rows * self.inputs[start].share(), 0.0);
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
