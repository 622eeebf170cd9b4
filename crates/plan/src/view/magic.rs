//! Makes a recursion that is asked about some values explore only from those: magic sets.
//!
//! Each definition gets a set of the values that are wanted in one of its columns, and gives no row
//! with any other. Where a definition joins a variable, what the join has bound by then is wanted of
//! that variable. So every row that a wanted row is made from is wanted too. If some use of a
//! variable binds none of its columns, the recursion is left as it is.

use tailrace_common::find_or_push;
use tailrace_expr::{self as expr, Expr};

use super::{Op, Relation};

pub(super) fn apply(relation: &Relation) -> Relation {
    let mut inputs: Vec<Relation> = relation.inputs.iter().map(apply).collect();
    let Op::Select { conditions, .. } = &relation.op else { return relation.with_inputs(inputs) };
    let block = Block { inputs: inputs.clone(), conditions: conditions.clone() };
    for (index, input) in inputs.iter_mut().enumerate().filter(|(_, input)| matches!(input.op, Op::Recursive(..))) {
        let narrowed = block.seeds(index).into_iter().filter_map(|(column, seed)| narrow(input, column, seed));
        *input = narrowed.min_by_key(|narrowed| narrowed.inputs.len()).unwrap_or_else(|| input.clone());
    }
    relation.with_inputs(inputs)
}

/// The inputs and conditions of a select.
struct Block {
    inputs: Vec<Relation>,
    conditions: Vec<Expr>,
}

impl Block {
    fn first_column(&self, input: usize) -> usize {
        self.inputs[..input].iter().map(|input| input.types.len()).sum()
    }

    fn input_of(&self, column: usize) -> usize {
        (0..self.inputs.len()).rfind(|input| self.first_column(*input) <= column).unwrap_or(0)
    }

    fn is_within(&self, expr: &Expr, inputs: &[usize]) -> bool {
        expr.columns().iter().all(|column| inputs.contains(&self.input_of(*column)))
    }

    /// The columns of `input` that are equal to a value over the inputs `known`, and those values.
    fn bound(&self, input: usize, known: &[usize]) -> Vec<(usize, Expr)> {
        let equalities = self.conditions.iter().filter_map(Expr::as_equality);
        let bind = |(own, value): (&Expr, &Expr)| {
            let column = own.unwidened().as_column().filter(|column| self.input_of(*column) == input)?;
            let usable = self.is_within(value, known) && !value.columns().is_empty() && value.is_safe();
            let value = value.unwidened().clone().try_cast(&own.unwidened().ty).ok().filter(|_| usable)?;
            Some((column - self.first_column(input), value))
        };
        equalities.flat_map(|(a, b)| [(a, b), (b, a)]).filter_map(bind).collect()
    }

    /// The values of an expression over the join of some inputs, or more.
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

    /// Columns of an input, each with values outside which its rows are of no use here.
    fn seeds(&self, input: usize) -> Vec<(usize, Relation)> {
        let constants = self.conditions.iter().filter_map(Expr::as_choice).filter_map(|(column, values)| {
            let own = column.checked_sub(self.first_column(input)).filter(|_| self.input_of(column) == input)?;
            let row = |value: Expr| Some(Relation::row(vec![value.try_cast(&self.inputs[input].types[own]).ok()?]));
            Some((own, Relation::union(values.into_iter().map(row).collect::<Option<_>>()?)))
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

/// A recursion of which only the rows with a value of `seed` in `column` are wanted.
fn narrow(recursion: &Relation, column: usize, seed: Relation) -> Option<Relation> {
    let (Op::Recursive(which, _), mut definitions) = (&recursion.op, recursion.inputs.clone()) else { return None };
    let mut demand = Demand { asked: vec![(*which, column)], rules: vec![], first_set: definitions.len() };
    // If nothing more is ever wanted, the seed need not go round the loop.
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
        let rules = demand.rules.iter().filter(|(own, _)| *own == set).map(|(_, rule)| rule.clone());
        definitions.push(Relation::union(rules.collect()).distinct());
    }
    Some(recursion.with_inputs(definitions))
}

struct Demand {
    /// For each set of wanted values, its variable and column.
    asked: Vec<(usize, usize)>,
    /// What each set holds.
    rules: Vec<(usize, Relation)>,
    /// The variable of the first set.
    first_set: usize,
}

impl Demand {
    /// The rows that have one of the different values `wanted` in `column`. Those may be all of a `set`.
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
        let own = inputs.len();
        let mut block = Block { inputs: [inputs, vec![wanted.clone()]].concat(), conditions };
        let value = Expr::column(block.first_column(own), wanted.types[0].clone());
        block.conditions.insert(0, Expr::binary(expr::Op::Equal, value.clone(), outputs[column].clone()).ok()?);
        let (mut known, mut implied) = (vec![own], false);
        while (0..own).any(|input| block.inputs[input].in_loop && !known.contains(&input)) {
            let reachable = (0..own).filter(|input| !known.contains(input) && !block.bound(*input, &known).is_empty());
            // A variable that the wanted values bind as they are comes first, and other variables last.
            let turn = |input: &usize| match block.inputs[*input].in_loop {
                true => 2 * usize::from(block.bound(*input, &[own]).is_empty()),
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
