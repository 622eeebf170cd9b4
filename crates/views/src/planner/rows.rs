//! Rows whose last step is not planned yet, so that the step can output just the columns that its reader needs.

use std::collections::BTreeSet;

use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_expr::Expr;
use tailrace_plan::join::RangeBound;
use tailrace_plan::view::{columns, substitute};

use super::{DataflowBuilder, Planner};
use crate::arrangement::Layout;
use crate::codec;
use crate::dataflow::{ArrangementRef, ReadPlan, Step};
use crate::mapper::{Mapper, Projection, RangeFilter};
use crate::row::Row;

#[derive(Clone)]
pub struct LazyRows {
    pub origin: RowSource,
    /// The types of the columns that `origin` outputs, which the expressions read.
    pub types: Vec<DataType>,
    pub conditions: Vec<Expr>,
    pub outputs: Vec<Expr>,
}

#[derive(Clone, Copy)]
pub enum RowSource {
    Step(usize),
    /// An arrangement whose key has `keys` columns.
    Read {
        source: ArrangementRef,
        keys: usize,
        only_changes: bool,
    },
    /// A join. It outputs the columns of both sides, each of which starts with the key. The first side has `width`
    /// columns.
    Pairs {
        how: JoinStep,
        keys: usize,
        width: usize,
    },
}

#[derive(Clone, Copy)]
pub enum JoinStep {
    Join { sides: [ArrangementRef; 2], nulls_match: bool },
    Half { rows: usize, other: u64, after: bool },
}

impl LazyRows {
    pub fn of_step(step: usize, types: &[DataType]) -> LazyRows {
        LazyRows { origin: RowSource::Step(step), types: types.to_vec(), conditions: vec![], outputs: columns(types) }
    }

    pub fn of_arrangement(source: ArrangementRef, layout: &Layout) -> LazyRows {
        let origin = RowSource::Read { source, keys: layout.keys, only_changes: false };
        LazyRows { origin, types: layout.stored_types(), conditions: vec![], outputs: layout.columns() }
    }

    /// Adds a filter and a projection.
    pub fn then(mut self, conditions: &[Expr], outputs: &[Expr]) -> LazyRows {
        self.conditions.extend(substitute(conditions, &self.outputs));
        LazyRows { outputs: substitute(outputs, &self.outputs), ..self }
    }

    pub fn in_order(self, layout: &Layout) -> LazyRows {
        LazyRows { outputs: layout.order.iter().map(|column| self.outputs[*column].clone()).collect(), ..self }
    }

    /// Joins the heads of `self` and `other`, and outputs the columns of both.
    pub fn paired(mut self, other: &LazyRows, how: JoinStep, keys: usize) -> LazyRows {
        let width = self.types.len();
        let moved = |expr: &Expr| expr.renumber(|column| width + column);
        self.types.extend_from_slice(&other.types);
        self.conditions.extend(other.conditions.iter().map(moved));
        self.outputs.extend(other.outputs.iter().map(moved));
        LazyRows { origin: RowSource::Pairs { how, keys, width }, ..self }
    }
}

/// Returns the values that `conditions` allow for a prefix of `key`, in ascending order, and for each column of that
/// prefix the index of the condition that restricts it. Returns `None` if no condition restricts the first column.
pub fn chosen_keys(conditions: &[Expr], key: &[usize]) -> Option<(Vec<Row>, Vec<usize>)> {
    const MOST_KEYS: usize = 1 << 20;
    let choices: Vec<_> = conditions.iter().map(Expr::as_choice).collect();
    let (mut keys, mut used) = (vec![Row::new(&[])], vec![]);
    for column in key {
        let is_about = |choice: &Option<(usize, Vec<Expr>)>| {
            choice.as_ref().is_some_and(|(chosen, values)| chosen == column && keys.len() * values.len() <= MOST_KEYS)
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
    /// Returns the inequalities among a join's `conditions` by which it can leave pairs out. The left side has `width`
    /// columns.
    fn range_filter(
        &self,
        builder: &mut DataflowBuilder,
        conditions: &[Expr],
        types: &[DataType],
        width: usize,
    ) -> Result<Option<RangeFilter>> {
        let mut bounds = RangeBound::choose(conditions, width);
        // Errors are counted for each pair, and a pair that is left out when it comes may be tried when it goes. So no
        // condition before a bound may fail on it.
        let can_fail = |term: &usize| !conditions[*term].is_safe() && bounds.iter().all(|bound| bound.term != *term);
        let first_fallible = (0..conditions.len()).find(can_fail).unwrap_or(conditions.len());
        bounds.retain(|bound| bound.term < first_fallible);
        if bounds.is_empty() {
            return Ok(None);
        }
        let note = String::from("search by a range when many rows change at once");
        builder.notes.extend((!builder.notes.contains(&note)).then_some(note));
        RangeFilter::new(&bounds, [&types[..width], &types[width..]], self.settings).map(Some)
    }
    /// Plans the steps that output `rows`, and returns the last.
    pub(super) fn emit(
        &mut self,
        builder: &mut DataflowBuilder,
        LazyRows { origin, types, mut conditions, outputs }: LazyRows,
    ) -> Result<usize> {
        let mut sought = None;
        if let RowSource::Read { keys, .. } = origin
            && let Some((wanted, used)) =
                chosen_keys(&conditions, &Vec::from_iter(0..keys)).filter(|(_, used)| used.len() == keys)
        {
            builder.notes.push(format!("seek {}", tailrace_common::error::counted(wanted.len() as u64, "key")));
            conditions = (0..).zip(conditions).filter(|(at, _)| !used.contains(at)).map(|(_, rest)| rest).collect();
            sought = Some(wanted);
        }
        let copied: Option<Vec<usize>> = outputs.iter().map(|output| output.unwidened().as_column()).collect();
        let copied = copied.filter(|_| conditions.is_empty());
        let read =
            || BTreeSet::from_iter(conditions.iter().chain(&outputs).flat_map(Expr::columns)).into_iter().collect();
        let picked: Vec<usize> = match origin {
            RowSource::Step(_) => Vec::from_iter(0..types.len()),
            _ => copied.clone().unwrap_or_else(read),
        };
        let step = match origin {
            RowSource::Step(step) => step,
            RowSource::Read { source, keys, only_changes } => {
                let projection = Projection::new(&[keys, types.len() - keys], picked.iter().copied());
                builder.push(Step::Read(source, ReadPlan { projection, keys: sought, only_changes }))
            }
            RowSource::Pairs { how, keys, width } => {
                // Inside a recursion, the renderer expects a join's local arrangement on the left.
                let swaps =
                    matches!(how, JoinStep::Join { sides: [ArrangementRef::Shared(_), ArrangementRef::Local(_)], .. });
                let (left, right) = (width - keys, types.len() - width - keys);
                let position = |column: &usize| match column.checked_sub(width) {
                    None if *column < keys || !swaps => *column,
                    None => right + column,
                    Some(position) if position < keys || swaps => position,
                    Some(position) => left + position,
                };
                let projection = Projection::new(
                    &if swaps { [keys, right, left] } else { [keys, left, right] },
                    picked.iter().map(position),
                );
                let range = self.range_filter(builder, &conditions, &types, width)?;
                builder.push(match how {
                    JoinStep::Join { sides: [a, b], nulls_match } if swaps => {
                        Step::Join { sides: [b, a], projection, nulls_match, range: range.map(|range| range.swapped()) }
                    }
                    JoinStep::Join { sides, nulls_match } => Step::Join { sides, projection, nulls_match, range },
                    JoinStep::Half { rows, other, after } => Step::Half { rows, keys, other, after, projection, range },
                })
            }
        };
        if copied.is_some_and(|copied| copied == picked) {
            return Ok(step);
        }
        let moved = |exprs: &[Expr]| {
            Vec::from_iter(
                exprs.iter().map(|expr| expr.renumber(|column| picked.partition_point(|known| *known < column))),
            )
        };
        let types: Vec<DataType> = picked.iter().map(|column| types[*column].clone()).collect();
        let mapper = Mapper::new(&types, None, &moved(&conditions), &moved(&outputs), self.settings)?;
        Ok(builder.push(Step::Map(step, mapper.into())))
    }
}
