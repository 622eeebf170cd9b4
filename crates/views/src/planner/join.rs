//! Plans joins. Three or more inputs whose arrangements all exist make a delta join, which keeps no state: each input's
//! changes are looked up in the others in turn. Otherwise inputs are joined two at a time.

use std::collections::BTreeSet;

use tailrace_common::Result;
use tailrace_expr::{self as expr, Expr};
use tailrace_plan::join::JoinKind;
use tailrace_plan::view::{Op, Relation, columns, substitute};

use super::multi_join::{MultiJoin, MultiJoinInput};
use super::rows::{JoinStep, LazyRows, RowSource};
use super::{DataflowBuilder, Planner};
use crate::arrangement::Layout;
use crate::dataflow::{ArrangementRef, Step};

fn reads<'a>(exprs: impl IntoIterator<Item = &'a Expr>) -> BTreeSet<usize> {
    exprs.into_iter().flat_map(Expr::columns).collect()
}

/// If `relation` filters and projects one input, and `values` are distinct plain columns of that input, returns the
/// input and those columns.
fn base(relation: &Relation, values: &[Expr]) -> Option<(Relation, Vec<usize>)> {
    let (mut inputs, _, outputs) = relation.parts();
    let key: Vec<usize> =
        substitute(values, &outputs).iter().map(|value| value.unwidened().as_column()).collect::<Option<_>>()?;
    (inputs.len() == 1 && BTreeSet::from_iter(&key).len() == key.len()).then(|| (inputs.remove(0), key))
}

fn side_of(pairs: &[[Expr; 2]], side: usize) -> Vec<Expr> {
    pairs.iter().map(|pair| pair[side].clone()).collect()
}

fn equalities(pairs: Vec<[Expr; 2]>) -> Result<Vec<Expr>> {
    pairs.into_iter().map(|[a, b]| Expr::binary(expr::Op::Equal, a, b)).collect()
}

impl Planner<'_> {
    /// Estimates a relation's rows. An empty table is assumed to be one that has yet to be filled.
    fn estimate(&self, relation: &Relation) -> f64 {
        const UNKNOWN: f64 = 1000.0;
        if let Some(rows) = self.estimates.borrow().get(relation) {
            return *rows;
        }
        let known = self
            .stored(relation)
            .into_iter()
            .chain(self.existing(relation))
            .find_map(|found| self.views.rows(found.id));
        let inputs = || relation.inputs.iter().map(|input| self.estimate(input));
        let rows = match (&relation.op, known) {
            (_, Some(rows @ 1..)) => rows as f64,
            (Op::Unit | Op::Fold(0, _), _) => 1.0,
            (Op::Union, _) => inputs().sum(),
            _ => inputs().reduce(f64::max).unwrap_or(UNKNOWN),
        };
        self.estimates.borrow_mut().insert(relation.clone(), rows);
        rows
    }

    pub(super) fn join(&mut self, builder: &mut DataflowBuilder, relation: &Relation) -> Result<LazyRows> {
        let (inputs, conditions, outputs) = relation.parts();
        let mut width = 0;
        let input = |relation: Relation| {
            width += relation.types.len();
            MultiJoinInput {
                first_column: width - relation.types.len(),
                local: vec![],
                rows: self.estimate(&relation),
                unique_key: self.unique_key(&relation),
                indexes: self.existing(&relation),
                relation,
            }
        };
        let join = MultiJoin::new(inputs.into_iter().map(input).collect(), conditions, outputs)?;
        let all = 0..join.inputs.len();
        let by_cost = |a: &(_, f64), b: &(_, f64)| a.1.total_cmp(&b.1);
        let paths: Option<Vec<_>> = all.clone().map(|start| join.order(start, true)).collect();
        let is_plain = |path: &(Vec<usize>, f64)| {
            (1..all.end).all(|at| join.keys(&path.0[..at], path.0[at]).iter().flatten().all(Expr::is_safe))
        };
        if let Some(mut paths) = paths.filter(|paths| all.len() > 2 && !relation.in_loop && paths.iter().all(is_plain))
        {
            paths.sort_by(by_cost);
            return self.delta(builder, &join, &Vec::from_iter(paths.into_iter().map(|(order, _)| order)));
        }
        // Starting from a variable makes a recursion join only the rows that it has reached.
        let starts = all.filter(|start| !relation.in_loop || join.inputs[*start].relation.in_loop);
        let (mut others, _) = starts.filter_map(|start| join.order(start, false)).min_by(by_cost).unwrap_or_default();
        let last = others.pop().unwrap_or_default();
        others.sort_unstable();

        let mut pairs = join.keys(&others, last);
        let (early, late): (Vec<Expr>, Vec<Expr>) =
            join.rest.iter().cloned().partition(|rest| rest.is_safe() && join.is_within(rest, &others));
        let needed = reads(pairs.iter().flatten().chain(&late).chain(&join.outputs));
        let sides = [join.part(&others, &early, &needed)?, join.part(&[last], &[], &needed)?];
        let spare = equalities(self.align(&mut pairs, [&sides[0], &sides[1]]))?;
        let joined = self.pairs(builder, [&sides[0], &sides[1]], &pairs, false)?;
        let width = join.columns.len();
        let from_side = |column: &Expr| {
            column.renumber(|at| if join.inputs[last].columns().contains(&at) { width + at } else { at })
        };
        Ok(joined
            .then(&[], &Vec::from_iter(join.columns.iter().map(from_side)))
            .then(&[spare, late].concat(), &join.outputs))
    }

    /// Reorders the join keys to match an existing arrangement, preferring the larger side's. A unique arrangement may
    /// need only some of the keys; the others are removed and returned.
    fn align(&self, pairs: &mut Vec<[Expr; 2]>, sides: [&Relation; 2]) -> Vec<[Expr; 2]> {
        pairs.sort_by_key(|[_, right]| right.as_column());
        let fitting = |side: usize| {
            let (base, bound) = base(sides[side], &side_of(pairs, side))?;
            let fits = |index: &std::sync::Arc<crate::Arrangement>| {
                let order = index.layout.key().iter().map(|column| bound.iter().position(|known| known == column));
                order
                    .collect::<Option<Vec<usize>>>()
                    .filter(|order| order.len() == bound.len() || (index.is_unique && !order.is_empty()))
            };
            Some((self.existing(&base).iter().filter_map(fits).max_by_key(Vec::len)?, self.estimate(&base)))
        };
        let Some((order, _)) = [0, 1].into_iter().filter_map(fitting).max_by(|a, b| a.1.total_cmp(&b.1)) else {
            return vec![];
        };
        let all = std::mem::take(pairs);
        pairs.extend(order.iter().map(|at| all[*at].clone()));
        (0..).zip(all).filter(|(at, _)| !order.contains(at)).map(|(_, pair)| pair).collect()
    }

    /// Plans an arrangement of `relation` by `values`, and returns it with the rows as they are read from it.
    fn arranged(
        &mut self,
        builder: &mut DataflowBuilder,
        relation: &Relation,
        values: &[Expr],
    ) -> Result<(ArrangementRef, LazyRows)> {
        let (_, mut conditions, mut outputs) = relation.parts();
        // With no key, every row of a shared arrangement would be paired before the conditions dropped it.
        let shared = base(relation, values).filter(|_| !values.is_empty() || conditions.is_empty());
        let (stored, key) = shared.unwrap_or_else(|| {
            let mut row: Vec<Expr> = values.iter().map(|value| value.unwidened().clone()).collect();
            for (output, column) in
                outputs.iter_mut().zip(columns(&relation.types)).filter(|(output, _)| output.as_literal().is_none())
            {
                let at = row.iter().position(|known| *known == column).unwrap_or(row.len());
                *output = Expr::column(at, column.ty.clone());
                row.extend((at == row.len()).then_some(column));
            }
            conditions.clear();
            (relation.clone().project(row), Vec::from_iter(0..values.len()))
        });
        let source = match stored.in_loop {
            true => self.local(builder, &stored, &key)?,
            false => builder.source(&self.arrangement(&stored, &key)?),
        };
        Ok((source, LazyRows::of_arrangement(source, &Layout::new(&stored.types, &key)).then(&conditions, &outputs)))
    }

    /// Plans an equi-join on `pairs`, which outputs the columns of both sides.
    fn pairs(
        &mut self,
        builder: &mut DataflowBuilder,
        sides: [&Relation; 2],
        pairs: &[[Expr; 2]],
        nulls_match: bool,
    ) -> Result<LazyRows> {
        let (left_source, left) = self.arranged(builder, sides[0], &side_of(pairs, 0))?;
        let (right_source, right) = self.arranged(builder, sides[1], &side_of(pairs, 1))?;
        let note = String::from(if pairs.is_empty() { "join every row with every row" } else { "join by key" });
        builder.notes.extend((!builder.notes.contains(&note)).then_some(note));
        Ok(left.paired(&right, JoinStep::Join { sides: [left_source, right_source], nulls_match }, pairs.len()))
    }

    /// Plans a delta join. Each of the `paths` starts with the changes of one input. It sees the inputs that start
    /// earlier paths as they were before a commit, and the others as they are after it. So each combination changes
    /// once, and the first path makes the initial rows.
    fn delta(&mut self, builder: &mut DataflowBuilder, join: &MultiJoin, paths: &[Vec<usize>]) -> Result<LazyRows> {
        builder.notes.push(format!("delta join of {} inputs, with no state of its own", paths.len()));
        let mut steps = vec![];
        for (rank, path) in paths.iter().enumerate() {
            let start = &join.inputs[path[0]];
            let mut rows = self.rows(builder, &start.relation)?;
            if let RowSource::Read { only_changes, .. } = &mut rows.origin {
                *only_changes = rank > 0;
            }
            let mut values: Vec<Expr> = join.columns.iter().map(|column| Expr::null(&column.ty)).collect();
            values.splice(start.columns(), rows.outputs);
            rows.outputs = values;
            // A condition that can fail waits for whole combinations, which are the same on every path.
            let mut waiting: Vec<Expr> =
                join.inputs.iter().flat_map(|input| &input.local).chain(&join.rest).cloned().collect();
            for at in 1..path.len() {
                let (known, input) = (&path[..at], &join.inputs[path[at]]);
                let ready: Vec<Expr> =
                    waiting.extract_if(.., |rest| rest.is_safe() && join.is_within(rest, known)).collect();
                let index = join
                    .index(known, path[at])
                    .ok_or_else(|| tailrace_common::Error::internal("a path lacks its index"))?;
                let mut spare = join.keys(known, path[at]);
                let key_value = |column: &usize| {
                    Some(
                        spare.remove(spare.iter().position(|[_, value]| input.column(value) == Some(*column))?)[0]
                            .clone(),
                    )
                };
                let mut row: Vec<Expr> = index.layout.key().iter().filter_map(key_value).collect();
                waiting.splice(0..0, equalities(spare)?);
                let later: Vec<[Expr; 2]> =
                    (at + 1..path.len()).flat_map(|next| join.keys(&path[..next], path[next])).collect();
                let needed = reads(later.iter().flatten().chain(&waiting).chain(&join.outputs));
                let mut carried =
                    |(at, column): (usize, &Expr)| match needed.contains(&at) && join.is_within(column, known) {
                        true => row.push_mut(column.clone()).clone().renumber(|_| row.len() - 1),
                        false => Expr::null(&column.ty),
                    };
                let mut outputs: Vec<Expr> = join.columns.iter().enumerate().map(&mut carried).collect();
                let step = self.emit(builder, rows.then(&ready, &row))?;
                let types = Vec::from_iter(row.iter().map(|value| value.ty.clone()));
                let after = paths[rank..].iter().any(|later| later[0] == path[at]);
                let theirs = LazyRows::of_arrangement(builder.source(index), &index.layout);
                rows = LazyRows::of_step(step, &types).paired(
                    &theirs,
                    JoinStep::Half { rows: step, other: index.id, after },
                    index.layout.keys,
                );
                outputs.splice(input.columns(), rows.outputs.split_off(types.len()));
                rows.outputs = outputs;
            }
            steps.push(self.emit(builder, rows.then(&waiting, &join.outputs))?);
        }
        Ok(LazyRows::of_step(
            builder.push(Step::Union(steps)),
            &Vec::from_iter(join.outputs.iter().map(|output| output.ty.clone())),
        ))
    }

    /// Plans a left, semi or anti join. A semi join is a join with the distinct keys of the right side. An anti join is
    /// the left side minus that, and a left join adds the matching pairs to the anti join.
    pub(super) fn outer(
        &mut self,
        builder: &mut DataflowBuilder,
        kind: JoinKind,
        [left, right]: [&Relation; 2],
        conditions: &[Expr],
    ) -> Result<LazyRows> {
        let (width, left_columns) = (left.types.len(), columns(&left.types));
        let is_of =
            |expr: &Expr, side: usize| expr.columns().iter().all(|column| usize::from(*column >= width) == side);
        let moved = |expr: &Expr| expr.renumber(|column| column - width);
        let (mut pairs, mut filters, mut rest) = (vec![], vec![], vec![]);
        for condition in conditions {
            let sides = condition
                .as_equality()
                .and_then(|(a, b)| [(a, b), (b, a)].into_iter().find(|(a, b)| is_of(a, 0) && is_of(b, 1)));
            match sides {
                _ if !condition.is_safe() && !rest.is_empty() => rest.push(condition.clone()),
                _ if is_of(condition, 1) => filters.push(moved(condition)),
                Some((a, b)) => pairs.push([a.clone(), moved(b)]),
                None => rest.push(condition.clone()),
            }
        }
        let filtered = right.clone().filter(filters);
        let spare = self
            .align(&mut pairs, [left, &filtered])
            .into_iter()
            .map(|[a, b]| [a, b.renumber(|column| width + column)]);
        rest.splice(0..0, equalities(spare.collect())?);
        let both = columns(&[&left.types[..], &right.types].concat());
        let is_unique = base(&filtered, &side_of(&pairs, 1)).is_some_and(|(base, key)| self.is_unique(&base, &key));
        let matched = if is_unique {
            self.pairs(builder, [left, &filtered], &pairs, false)?.then(&rest, &both)
        } else {
            let (values, witnesses) = match rest.is_empty() {
                true => (side_of(&pairs, 0), filtered.clone().project(side_of(&pairs, 1))),
                false => {
                    let used: Vec<Expr> =
                        reads(conditions).range(..width).map(|column| left_columns[*column].clone()).collect();
                    (used.clone(), Relation::select(vec![left.clone(), right.clone()], conditions.to_vec(), used))
                }
            };
            let keys: Vec<[Expr; 2]> = values.into_iter().zip(columns(&witnesses.types)).map(Into::into).collect();
            self.pairs(builder, [left, &witnesses.distinct()], &keys, !rest.is_empty())?
        };
        let matched = matched.then(&[], &left_columns);
        if kind == JoinKind::Semi {
            return Ok(matched);
        }
        let outputs =
            [left_columns, if kind.pairs() { right.types.iter().map(Expr::null).collect() } else { vec![] }].concat();
        let all = self.rows(builder, left)?.then(&[], &outputs);
        let matched = self.emit(builder, matched.then(&[], &outputs))?;
        let mut steps = vec![self.emit(builder, all)?, builder.push(Step::Negate(matched))];
        if kind.pairs() {
            let joined = self.pairs(builder, [left, &filtered], &pairs, false)?.then(&rest, &both);
            steps.push(self.emit(builder, joined)?);
        }
        Ok(LazyRows::of_step(
            builder.push(Step::Union(steps)),
            &Vec::from_iter(outputs.into_iter().map(|output| output.ty)),
        ))
    }
}
