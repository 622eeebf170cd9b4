//! Rows whose last step is not planned yet, so that it can make just the columns that are wanted.

use std::collections::BTreeSet;

use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_expr::Expr;
use tailrace_plan::view::{columns, substitute};

use super::{Draft, Planner};
use crate::arrangement::Layout;
use crate::codec;
use crate::flow::{Reading, Source, Step};
use crate::mapper::{Mapper, Picks};
use crate::row::Row;

#[derive(Clone)]
pub struct Rows {
    pub head: Head,
    /// The head's columns, which the expressions read.
    pub types: Vec<DataType>,
    pub conditions: Vec<Expr>,
    pub outputs: Vec<Expr>,
}

#[derive(Clone, Copy)]
pub enum Head {
    Step(usize),
    /// An arrangement with so many columns in its key.
    Read {
        source: Source,
        keys: usize,
        only_changes: bool,
    },
    /// The columns of both sides, each of which starts with the key. The first has `width`.
    Pairs {
        how: Pairing,
        keys: usize,
        width: usize,
    },
}

#[derive(Clone, Copy)]
pub enum Pairing {
    Join { sides: [Source; 2], nulls_match: bool },
    Half { rows: usize, other: u64, after: bool },
}

impl Rows {
    pub fn of_step(step: usize, types: &[DataType]) -> Rows {
        Rows { head: Head::Step(step), types: types.to_vec(), conditions: vec![], outputs: columns(types) }
    }

    pub fn of_arrangement(source: Source, layout: &Layout) -> Rows {
        let head = Head::Read { source, keys: layout.keys, only_changes: false };
        Rows { head, types: layout.stored_types(), conditions: vec![], outputs: layout.columns() }
    }

    /// Filters and projects them.
    pub fn then(mut self, conditions: &[Expr], outputs: &[Expr]) -> Rows {
        self.conditions.extend(substitute(conditions, &self.outputs));
        Rows { outputs: substitute(outputs, &self.outputs), ..self }
    }

    pub fn in_order(self, layout: &Layout) -> Rows {
        Rows { outputs: layout.order.iter().map(|column| self.outputs[*column].clone()).collect(), ..self }
    }

    /// The outputs of both, of the pairs of their heads.
    pub fn paired(mut self, other: &Rows, how: Pairing, keys: usize) -> Rows {
        let width = self.types.len();
        let moved = |expr: &Expr| expr.renumber(|column| width + column);
        self.types.extend_from_slice(&other.types);
        self.conditions.extend(other.conditions.iter().map(moved));
        self.outputs.extend(other.outputs.iter().map(moved));
        Rows { head: Head::Pairs { how, keys, width }, ..self }
    }
}

/// The values that conditions allow the first columns of `key`, ascending, and for each of those
/// columns the condition that says so. None if they say nothing of the first.
pub fn chosen_keys(conditions: &[Expr], key: &[usize]) -> Option<(Vec<Row>, Vec<usize>)> {
    const MOST_KEYS: usize = 1 << 20;
    let choices: Vec<_> = conditions.iter().map(Expr::as_choice).collect();
    let (mut keys, mut used) = (vec![Row::new(&[])], vec![]);
    for column in key {
        let is_about = |choice: &Option<(usize, Vec<Expr>)>| {
            choice.as_ref().is_some_and(|(own, values)| own == column && keys.len() * values.len() <= MOST_KEYS)
        };
        let Some(found) = choices.iter().position(is_about) else { break };
        let values = choices[found].iter().flat_map(|(_, values)| values).map(|value| codec::constants([value]).ok());
        let values: BTreeSet<Row> = values.collect::<Option<_>>()?;
        let longer = |key: &Row| {
            Vec::from_iter(
                values.iter().filter(|value| !crate::row::is_null(value)).map(|value| Row::joined(key, value)),
            )
        };
        keys = keys.iter().flat_map(longer).collect();
        used.push(found);
    }
    (!used.is_empty()).then_some((keys, used))
}

impl Planner<'_> {
    /// Plans the steps that give the rows, and returns the last.
    pub(super) fn emit(
        &mut self,
        draft: &mut Draft,
        Rows { head, types, mut conditions, outputs }: Rows,
    ) -> Result<usize> {
        let mut sought = None;
        if let Head::Read { keys, .. } = head
            && let Some((wanted, used)) =
                chosen_keys(&conditions, &Vec::from_iter(0..keys)).filter(|(_, used)| used.len() == keys)
        {
            draft.notes.push(format!("seek {}", tailrace_common::error::counted(wanted.len() as u64, "key")));
            conditions = (0..).zip(conditions).filter(|(at, _)| !used.contains(at)).map(|(_, rest)| rest).collect();
            sought = Some(wanted);
        }
        let copied: Option<Vec<usize>> = outputs.iter().map(|output| output.unwidened().as_column()).collect();
        let copied = copied.filter(|_| conditions.is_empty());
        let read =
            || BTreeSet::from_iter(conditions.iter().chain(&outputs).flat_map(Expr::columns)).into_iter().collect();
        let picked: Vec<usize> = match head {
            Head::Step(_) => Vec::from_iter(0..types.len()),
            _ => copied.clone().unwrap_or_else(read),
        };
        let step = match head {
            Head::Step(step) => step,
            Head::Read { source, keys, only_changes } => {
                let picks = Picks::new(&[keys, types.len() - keys], picked.iter().copied());
                draft.push(Step::Read(source, Reading { picks, keys: sought, only_changes }))
            }
            Head::Pairs { how, keys, width } => {
                // Inside a recursion, a join has its own arrangement on the left.
                let swaps = matches!(how, Pairing::Join { sides: [Source::Shared(_), Source::Local(_)], .. });
                let (left, right) = (width - keys, types.len() - width - keys);
                let position = |column: &usize| match column.checked_sub(width) {
                    None if *column < keys || !swaps => *column,
                    None => right + column,
                    Some(own) if own < keys || swaps => own,
                    Some(own) => left + own,
                };
                let picks = Picks::new(
                    &if swaps { [keys, right, left] } else { [keys, left, right] },
                    picked.iter().map(position),
                );
                draft.push(match how {
                    Pairing::Join { sides: [a, b], nulls_match } => {
                        Step::Join { sides: if swaps { [b, a] } else { [a, b] }, picks, nulls_match }
                    }
                    Pairing::Half { rows, other, after } => Step::Half { rows, keys, other, after, picks },
                })
            }
        };
        if copied.is_some_and(|copied| copied == picked) {
            return Ok(step);
        }
        let moved = |exprs: &[Expr]| {
            Vec::from_iter(exprs.iter().map(|expr| expr.renumber(|column| picked.partition_point(|own| *own < column))))
        };
        let types: Vec<DataType> = picked.iter().map(|column| types[*column].clone()).collect();
        let mapper = Mapper::new(&types, None, &moved(&conditions), &moved(&outputs), self.settings)?;
        Ok(draft.push(Step::Map(step, mapper.into())))
    }
}
