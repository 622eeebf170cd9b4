//! Takes a tree of inner hash joins apart into its inputs and conditions, and joins them again in the cheapest order.

use std::collections::BTreeSet;

use arrow::datatypes::DataType;
use tailrace_common::{Error, Result};
use tailrace_expr::{Expr, Kind, Op};
use tailrace_plan::join::into_key;
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::source::Column;

use super::sharing::is_grouped;
use super::{Demand, Optimizer, filter, is_batch, is_plain, movable_over};
use crate::estimate::{Estimate, key_class};
use crate::join_graph::{JoinGraph, JoinTree};
use crate::predicates::{self, is_movable};

/// Returns true if a plan is an inner join whose conditions may all be tested in any order.
pub fn is_inner_join(plan: &Plan) -> bool {
    match &plan.node {
        Node::HashJoin { keys, outer: None } if keys.is_empty() => plan.inputs.iter().any(is_single_row),
        Node::HashJoin { keys, outer: None } => {
            let is_movable_probe = movable_over(&plan.inputs[0]);
            keys.iter().all(|(probe, build)| is_movable_probe(probe) && is_movable(build))
        }
        Node::Project(exprs) => exprs.iter().all(|expr| expr.as_column().is_some()) && is_inner_join(&plan.inputs[0]),
        Node::Filter(condition) => is_inner_join(&plan.inputs[0]) && movable_over(&plan.inputs[0])(condition),
        _ => false,
    }
}

/// Returns true if a plan cannot have more than one row.
fn is_single_row(plan: &Plan) -> bool {
    match &plan.node {
        Node::Aggregate(aggregate) => aggregate.keys.is_empty() && is_plain(aggregate),
        Node::Project(_) | Node::Filter(_) => is_single_row(&plan.inputs[0]),
        _ => false,
    }
}

/// An inner join of any number of inputs. Its expressions are over the columns of all inputs, side by side.
#[derive(Default)]
struct MultiJoin {
    /// Each input, until it is joined again.
    inputs: Vec<Option<Plan>>,
    /// The position of each input's first column.
    starts: Vec<usize>,
    columns: Vec<Column>,
    /// Sets of values that must be equal. Each value is over one input, which is given with it.
    classes: Vec<Vec<(usize, Expr)>>,
    /// The other conditions.
    terms: Vec<Expr>,
}

impl MultiJoin {
    /// Adds the inputs and conditions of a plan. Returns the order in which it joins them, and where its columns now
    /// are.
    fn add(&mut self, mut plan: Plan) -> (JoinTree, Vec<usize>) {
        if !is_inner_join(&plan) {
            let start = self.columns.len();
            self.starts.push(start);
            self.columns.extend(plan.columns.iter().cloned());
            self.inputs.push(Some(plan));
            return (JoinTree::Input(self.inputs.len() - 1), Vec::from_iter(start..self.columns.len()));
        }
        let (tree, positions) = self.add(plan.inputs.remove(0));
        match plan.node {
            Node::Project(exprs) => (tree, exprs.iter().filter_map(Expr::as_column).map(|at| positions[at]).collect()),
            Node::Filter(condition) => {
                self.terms.extend(predicates::terms(condition.renumber(|column| positions[column])));
                (tree, positions)
            }
            Node::HashJoin { keys, .. } => {
                let (build, of_build) = self.add(plan.inputs.remove(0));
                for (a, b) in keys {
                    self.terms
                        .push(equal(a.renumber(|column| positions[column]), b.renumber(|column| of_build[column])));
                }
                (JoinTree::Join([tree, build].into()), [positions, of_build].concat())
            }
            _ => (tree, positions),
        }
    }

    fn input_of(&self, column: usize) -> usize {
        self.starts.partition_point(|start| *start <= column) - 1
    }

    /// Returns the inputs that an expression reads.
    fn inputs_of(&self, expr: &Expr) -> Vec<usize> {
        Vec::from_iter(BTreeSet::from_iter(expr.columns().into_iter().map(|column| self.input_of(column))))
    }

    /// Turns the equalities between two inputs into classes, so that any two members of one can be joined.
    fn find_classes(&mut self) {
        for term in std::mem::take(&mut self.terms) {
            let member = |side: &Expr| Some((<[usize; 1]>::try_from(self.inputs_of(side)).ok()?[0], side.clone()));
            let members = term.as_equality().and_then(|(a, b)| Some([member(a)?, member(b)?]));
            let Some(members) = members.filter(|[a, b]| a.0 != b.0) else {
                self.terms.push(term);
                continue;
            };
            let joined = self.classes.extract_if(.., |class| members.iter().any(|member| class.contains(member)));
            let mut class = Vec::from_iter(joined.flatten());
            for member in members {
                if !class.contains(&member) {
                    class.push(member);
                }
            }
            self.classes.push(class);
        }
        // A join equates one member of each side, so the members within one input are equated by a filter.
        for class in &mut self.classes {
            class.sort_by_key(|(input, _)| *input);
            for pair in class.windows(2).filter(|pair| pair[0].0 == pair[1].0) {
                self.terms.push(equal(pair[0].1.clone(), pair[1].1.clone()));
            }
            class.dedup_by_key(|(input, _)| *input);
        }
    }

    /// Gives each input the conditions on it alone, with those that follow from conditions on others.
    fn filter_inputs(&mut self) {
        let mut filters = vec![vec![]; self.inputs.len()];
        for term in std::mem::take(&mut self.terms) {
            match self.inputs_of(&term)[..] {
                [] => filters[0].push(term),
                [input] => {
                    for (other, copy) in self.copies(&term) {
                        filters[other].push(copy);
                    }
                    filters[input].push(term);
                }
                ref inputs => {
                    for input in inputs {
                        filters[*input].extend(predicates::implied(&term, |column| self.input_of(column) == *input));
                    }
                    self.terms.push(term);
                }
            }
        }
        for ((input, start), terms) in self.inputs.iter_mut().zip(&self.starts).zip(filters) {
            let local = terms.iter().map(|term| term.renumber(|column| column - start)).collect();
            *input = input.take().map(|input| filter(input, local));
        }
    }

    /// If a term compares a key with constants, returns it for each other member of the key's class, with that one's
    /// input.
    fn copies(&self, term: &Expr) -> Vec<(usize, Expr)> {
        let is_comparison = matches!(term.kind, Kind::Op(op) if op.compares()) || term.as_choice().is_some();
        let is_plain_side = |side: &Expr| side.columns().is_empty() || side.unwidened().as_column().is_some();
        let columns = BTreeSet::from_iter(term.columns());
        if columns.len() != 1 || !is_comparison || !(term.as_choice().is_some() || term.args.iter().all(is_plain_side))
        {
            return vec![];
        }
        let is_key = |(_, member): &(usize, Expr)| member.as_column().is_some_and(|column| columns.contains(&column));
        let others = self.classes.iter().filter(|class| class.iter().any(is_key)).flatten();
        let others = others.filter(|member| !is_key(member) && member.1.unwidened().as_column().is_some());
        others.map(|(input, member)| (*input, term.substitute(&|_, _| member.clone()))).collect()
    }

    /// Describes the join to the enumerator. `used` has the columns that its reader wants.
    fn graph(&self, used: &BTreeSet<usize>) -> JoinGraph {
        let estimates = Vec::from_iter(self.inputs.iter().flatten().map(Estimate::of));
        let columns = estimates.iter().flat_map(|estimate| estimate.columns.iter().copied()).collect();
        let all = Estimate { rows: 1.0, unfiltered_rows: 1.0, columns };
        let mut row_bytes = vec![0.0; estimates.len()];
        for column in used {
            row_bytes[self.input_of(*column)] += all.columns[*column].bytes(&self.columns[*column].ty);
        }
        let class = |members: &Vec<(usize, Expr)>| {
            let values = Vec::from_iter(members.iter().map(|(_, member)| all.value(member)));
            key_class(members.iter().map(|(input, _)| *input).collect(), &values)
        };
        // What an OR requires of each input alone is counted with that input already.
        let share = |term: &Expr| if term.kind == Kind::Op(Op::Or) { 0.5 } else { all.selectivity(term) };
        JoinGraph {
            inputs: estimates.iter().zip(row_bytes).map(|(estimate, bytes)| estimate.join_input(bytes)).collect(),
            classes: self.classes.iter().map(class).collect(),
            conditions: self.terms.iter().map(|term| (self.inputs_of(term), share(term))).collect(),
        }
    }

    /// Takes the conditions that join two sets of inputs.
    fn take_conditions(&mut self, left: &[usize], right: &[usize]) -> Vec<Expr> {
        let key = |class: &Vec<(usize, Expr)>| {
            let member = |side: &[usize]| side.iter().find_map(|input| class.iter().find(|member| member.0 == *input));
            Some(equal(member(left)?.1.clone(), member(right)?.1.clone()))
        };
        let mut conditions = Vec::from_iter(self.classes.iter().filter_map(key));
        for term in std::mem::take(&mut self.terms) {
            let inputs = self.inputs_of(&term);
            let spans = |side: &[usize]| inputs.iter().any(|input| side.contains(input));
            let is_ready = spans(left) && spans(right) && inputs.iter().all(|i| left.contains(i) || right.contains(i));
            if is_ready { &mut conditions } else { &mut self.terms }.push(term);
        }
        conditions
    }

    /// Returns the columns of some inputs, side by side in that order.
    fn layout(&self, inputs: &[usize]) -> Layout {
        let end = |input: usize| self.starts.get(input + 1).copied().unwrap_or(self.columns.len());
        let mut layout = Layout { positions: vec![None; self.columns.len()], width: 0 };
        for column in inputs.iter().flat_map(|input| self.starts[*input]..end(*input)) {
            layout.positions[column] = Some(layout.width);
            layout.width += 1;
        }
        layout
    }
}

/// Where the columns of a [`MultiJoin`] stand in the join of some of its inputs.
struct Layout {
    positions: Vec<Option<usize>>,
    width: usize,
}

impl Layout {
    /// Renumbers an expression that reads only those inputs.
    fn place(&self, expr: &Expr) -> Expr {
        expr.renumber(|column| self.positions[column].expect("a condition waits for all its inputs"))
    }

    /// Returns the part of a demand that is on those inputs.
    fn demand(&self, demand: &Demand) -> Demand {
        Demand { columns: demand.columns.iter().filter_map(|column| self.positions[*column]).collect(), ..*demand }
    }
}

fn equal(a: Expr, b: Expr) -> Expr {
    Expr::op(Op::Equal, [a, b], DataType::Boolean)
}

impl Optimizer<'_> {
    /// Rewrites a plan for which [`is_inner_join`] holds.
    pub(super) fn inner_joins(&mut self, plan: Plan, terms: Vec<Expr>, demand: Demand) -> Result<Plan> {
        let columns = plan.columns.clone();
        let mut join = MultiJoin::default();
        let (written, positions) = join.add(plan);
        join.terms.extend(terms.iter().map(|term| term.renumber(|column| positions[column])));
        join.find_classes();
        join.filter_inputs();

        let demand = Demand { columns: demand.columns.iter().map(|column| positions[*column]).collect(), ..demand };
        let tree = self.choose_order(&join, &demand).unwrap_or(written);
        let layout = join.layout(&tree.inputs());
        let joined = self.join_tree(&mut join, &tree, demand)?;
        let output = |(column, at): (Column, usize)| (column.name, layout.place(&Expr::column(at, column.ty)));
        Ok(joined.project(columns.into_iter().zip(positions).map(output).collect()))
    }

    /// Returns the cheapest order, unless the join must stay as it is. The first input is the one that was streamed so
    /// far.
    fn choose_order(&self, join: &MultiJoin, demand: &Demand) -> Option<JoinTree> {
        /// Where the order of the rows shows, it is changed only for a join of this many rows.
        const LEAST_ROWS: f64 = 10_000.0;
        let inputs = Vec::from_iter(join.inputs.iter().flatten());
        let is_free = inputs.iter().all(|input| is_batch(input)) && inputs[0].fallible_columns().is_empty();
        let must_stream_first = demand.keeps_order || demand.keeps_inputs || !is_free;
        if inputs.len() > JoinGraph::MOST_INPUTS || (must_stream_first && inputs.len() == 2) {
            return None;
        }
        let graph = join.graph(&demand.columns);
        let first = &graph.inputs[0];
        if demand.keeps_order && first.unfiltered_rows < LEAST_ROWS {
            return None;
        }
        // A table becomes a build side only if it would fit even if its filters dropped nothing.
        let probe = (must_stream_first || !self.fits(first.unfiltered_rows, first.row_bytes)).then_some(0);
        let single_rows = Vec::from_iter((0..inputs.len()).filter(|input| is_single_row(inputs[*input])));
        graph.best_tree(probe, &single_rows, |rows, row_bytes| self.fits(rows, row_bytes))
    }

    /// Joins the inputs of a tree. The result has their columns side by side.
    fn join_tree(&mut self, join: &mut MultiJoin, tree: &JoinTree, demand: Demand) -> Result<Plan> {
        let sides = match tree {
            JoinTree::Join(sides) => sides,
            JoinTree::Input(input) => {
                let plan = join.inputs[*input].take().ok_or_else(|| Error::internal("a table is joined twice"))?;
                return self.rewrite(plan, vec![], join.layout(&[*input]).demand(&demand));
            }
        };
        let inputs = sides.each_ref().map(JoinTree::inputs);
        let conditions = join.take_conditions(&inputs[0], &inputs[1]);
        let demand = demand.and(&conditions);
        let demands = [demand.clone(), demand.of_build_side()];
        let (layout, width) = (join.layout(&inputs.concat()), join.layout(&inputs[0]).width);
        let (mut keys, mut rest) = (vec![], vec![]);
        for condition in conditions.iter().map(|condition| layout.place(condition)) {
            match into_key(&condition, width) {
                Some(key) => keys.push(key),
                None => rest.push(condition),
            }
        }

        // A side that is one aggregate comes second, since the other side's keys may spare it most of its groups.
        let groups = |side: usize| match sides[side] {
            JoinTree::Input(input) => join.inputs[input].as_ref().filter(|plan| is_grouped(plan)).map(Estimate::of),
            JoinTree::Join(_) => None,
        };
        let [probe_groups, build_groups] = [0, 1].map(|side| groups(side).map(|estimate| estimate.rows));
        let first = usize::from(probe_groups > build_groups && !demands[0].keeps_inputs);
        let second = 1 - first;
        let mut few = self.join_tree(join, &sides[first], demands[first].clone())?;
        let of_few = join.layout(&inputs[first]).demand(&demands[first]);
        if let JoinTree::Input(input) = sides[second]
            && let Some(many) = &mut join.inputs[input]
        {
            let oriented =
                |(a, b): &(Expr, Expr)| if first == 0 { (a.clone(), b.clone()) } else { (b.clone(), a.clone()) };
            self.reduce_groups(&mut few, &of_few, many, keys.iter().map(oriented).collect())?;
        }
        let mut plans = vec![few, self.join_tree(join, &sides[second], demands[second].clone())?];
        plans.rotate_left(first);
        let columns = plans.iter().flat_map(|plan| plan.columns.iter().cloned()).collect();
        Ok(filter(Plan::new(Node::HashJoin { keys, outer: None }, plans, columns), rest))
    }
}
