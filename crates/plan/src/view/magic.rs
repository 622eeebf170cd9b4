//! Magic sets: rewrites a recursion that is asked about some values so that it explores only from those.
//!
//! Each definition gets a set of the values that are wanted in one of its columns, and outputs no row with any other
//! value. Where a definition joins a variable, the values that the join has bound by then are wanted of that variable.
//! So every row that a wanted row is derived from is wanted too. If some use of a variable binds none of its columns,
//! the recursion is left as it is.

use std::collections::HashMap;

use tailrace_common::find_or_push;
use tailrace_expr::{self as expr, Expr};

use super::{Op, Relation};

/// Narrows each recursion in `root` to the values that the select above it can use.
pub(super) fn apply(root: &Relation) -> Relation {
    let mut rewritten: HashMap<&Relation, Relation> = HashMap::new();
    for relation in root.post_order() {
        if !rewritten.contains_key(relation) {
            let inputs = relation.inputs.iter().map(|input| rewritten[input].clone()).collect();
            rewritten.insert(relation, narrow_inputs(relation, inputs));
        }
    }
    rewritten[root].clone()
}

/// Returns `relation` over new inputs, of which it narrows those that are recursions.
fn narrow_inputs(relation: &Relation, mut inputs: Vec<Relation>) -> Relation {
    let Op::Select { conditions, .. } = &relation.op else { return relation.with_inputs(inputs) };
    let block = SelectBlock { inputs: inputs.clone(), conditions: conditions.clone() };
    for (index, input) in inputs.iter_mut().enumerate().filter(|(_, input)| matches!(input.op, Op::Recursive(..))) {
        let narrowed = block.seeds(index).into_iter().filter_map(|(column, seed)| narrow(input, column, seed));
        *input = narrowed.min_by_key(|narrowed| narrowed.inputs.len()).unwrap_or_else(|| input.clone());
    }
    relation.with_inputs(inputs)
}

/// The inputs and conditions of a select.
struct SelectBlock {
    inputs: Vec<Relation>,
    conditions: Vec<Expr>,
}

impl SelectBlock {
    fn first_column(&self, input: usize) -> usize {
        self.inputs[..input].iter().map(|input| input.types.len()).sum()
    }

    fn input_of(&self, column: usize) -> usize {
        (0..self.inputs.len()).rfind(|input| self.first_column(*input) <= column).unwrap_or(0)
    }

    fn is_within(&self, expr: &Expr, inputs: &[usize]) -> bool {
        expr.columns().iter().all(|column| inputs.contains(&self.input_of(*column)))
    }

    /// Returns the columns of `input` that are equal to a value over the inputs `known`, and those values.
    fn bound(&self, input: usize, known: &[usize]) -> Vec<(usize, Expr)> {
        let equalities = self.conditions.iter().filter_map(Expr::as_equality);
        let bind = |(side, value): (&Expr, &Expr)| {
            let column = side.unwidened().as_column().filter(|column| self.input_of(*column) == input)?;
            let usable = self.is_within(value, known) && !value.columns().is_empty() && value.is_safe();
            let value = value.unwidened().clone().try_cast(&side.unwidened().ty).ok().filter(|_| usable)?;
            Some((column - self.first_column(input), value))
        };
        equalities.flat_map(|(a, b)| [(a, b), (b, a)]).filter_map(bind).collect()
    }

    /// Returns a superset of the values that an expression takes over the join of some inputs.
    fn values(&self, value: &Expr, inputs: &[usize]) -> Relation {
        let moved = |column: usize| {
            let before = inputs.iter().take_while(|input| **input != self.input_of(column));
            before.map(|input| self.inputs[*input].types.len()).sum::<usize>() + column
                - self.first_column(self.input_of(column))
        };
        let conditions =
            self.conditions.iter().filter(|condition| condition.is_safe() && self.is_within(condition, inputs));
        Relation::select(
            inputs.iter().map(|input| self.inputs[*input].clone()).collect(),
            conditions.map(|condition| condition.renumber(moved)).collect(),
            vec![value.renumber(moved)],
        )
    }

    /// Returns columns of `input`, each with a relation that holds all the values of that column that this select can
    /// use.
    fn seeds(&self, input: usize) -> Vec<(usize, Relation)> {
        let constants = self.conditions.iter().filter_map(Expr::as_choice).filter_map(|(column, values)| {
            let position = column.checked_sub(self.first_column(input)).filter(|_| self.input_of(column) == input)?;
            let row =
                |value: Expr| Some(Relation::row(vec![value.try_cast(&self.inputs[input].types[position]).ok()?]));
            Some((position, Relation::union(values.into_iter().map(row).collect::<Option<_>>()?)))
        });
        let constants: Vec<_> = constants.collect();
        if !constants.is_empty() {
            return constants;
        }
        let is_argument =
            |other: &usize| !self.inputs[*other].in_loop && !matches!(self.inputs[*other].op, Op::Recursive(..));
        let of = |other: usize| {
            self.bound(input, &[other]).into_iter().map(move |(column, value)| (column, self.values(&value, &[other])))
        };
        (0..self.inputs.len()).filter(is_argument).flat_map(of).collect()
    }
}

/// Rewrites a recursion to compute only the rows that have a value of `seed` in `column`, if it can.
fn narrow(recursion: &Relation, column: usize, seed: Relation) -> Option<Relation> {
    let (Op::Recursive(which, _), mut definitions) = (&recursion.op, recursion.inputs.clone()) else { return None };
    let mut demand = Demand { asked: vec![(*which, column)], rules: vec![], first_set: definitions.len() };
    // If the definitions demand no further values, the seed need not go round the loop.
    let fixed = demand.restrict(&definitions[*which], column, &seed.clone().distinct(), Some(0))?;
    if demand.rules.is_empty() {
        definitions[*which] = fixed;
        return Some(recursion.with_inputs(definitions));
    }
    demand = Demand { asked: vec![(*which, column)], rules: vec![(0, seed)], ..demand };
    let mut done = 0;
    while let Some(&(variable, column)) = demand.asked.get(done) {
        let types = vec![definitions[variable].types[column].clone()];
        let wanted = Relation::new(Op::Variable(demand.first_set + done), vec![], types);
        definitions[variable] = demand.restrict(&definitions[variable], column, &wanted, Some(done))?;
        done += 1;
    }
    for set in 0..done {
        let rules = demand.rules.iter().filter(|(target, _)| *target == set).map(|(_, rule)| rule.clone());
        definitions.push(Relation::union(rules.collect()).distinct());
    }
    Some(recursion.with_inputs(definitions))
}

struct Demand {
    /// For each set of wanted values, its variable and column.
    asked: Vec<(usize, usize)>,
    /// The relations whose union each set is, each with the number of its set.
    rules: Vec<(usize, Relation)>,
    /// The number of the variable that holds the first set.
    first_set: usize,
}

impl Demand {
    /// Restricts `rows` to those that have one of the distinct values `wanted` in `column`. `set` is given if those are
    /// a whole set.
    fn restrict(&mut self, rows: &Relation, column: usize, wanted: &Relation, set: Option<usize>) -> Option<Relation> {
        let passes = match &rows.op {
            Op::Fold(keys, _) => column < *keys,
            op => *op == Op::Union,
        };
        if passes && rows.in_loop {
            let inputs = rows.inputs.iter().map(|input| self.restrict(input, column, wanted, set));
            return Some(rows.with_inputs(inputs.collect::<Option<_>>()?));
        }
        let (inputs, conditions, outputs) = rows.parts();
        if !outputs[column].is_safe() || (rows.in_loop && !matches!(rows.op, Op::Select { .. } | Op::Variable(_))) {
            return None;
        }
        let wanted_input = inputs.len();
        let mut block = SelectBlock { inputs: [inputs, vec![wanted.clone()]].concat(), conditions };
        let value = Expr::column(block.first_column(wanted_input), wanted.types[0].clone());
        block.conditions.insert(0, Expr::binary(expr::Op::Equal, value.clone(), outputs[column].clone()).ok()?);
        let mut known = vec![wanted_input];
        let mut implied = false;
        while (0..wanted_input).any(|input| block.inputs[input].in_loop && !known.contains(&input)) {
            let reachable =
                (0..wanted_input).filter(|input| !known.contains(input) && !block.bound(*input, &known).is_empty());
            // A variable that the wanted values bind as they are comes first, and other variables last.
            let turn = |input: &usize| match block.inputs[*input].in_loop {
                true => 2 * usize::from(block.bound(*input, &[wanted_input]).is_empty()),
                false => 1,
            };
            let next = reachable.min_by_key(turn)?;
            let (input, bound) = (block.inputs[next].clone(), block.bound(next, &known));
            if let Op::Variable(variable) = input.op {
                let theirs = find_or_push(&mut self.asked, (variable, bound[0].0), |known, fresh| known.0 == fresh.0);
                let (_, source) = bound.iter().find(|(column, _)| *column == self.asked[theirs].1)?;
                match *source == value && set == Some(theirs) {
                    true => implied = true,
                    false => self.rules.push((theirs, block.values(source, &known))),
                }
            } else if input.in_loop {
                let (column, source) = &bound[0];
                implied |= *source == value;
                block.inputs[next] = match *source == value {
                    true => self.restrict(&input, *column, wanted, set)?,
                    false => self.restrict(&input, *column, &block.values(source, &known).distinct(), None)?,
                };
            }
            known.push(next);
        }
        if implied {
            block.inputs.pop();
            block.conditions.remove(0);
        }

        Some(Relation::select(block.inputs, block.conditions, outputs))
    }
}
