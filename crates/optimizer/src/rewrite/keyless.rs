//! Spreads a distinct count with no key over the workers.
//!
//! A group has one owner, so with no key one worker would merge every value. Instead, the rows are grouped by a slice of
//! the values, and a second aggregate adds up the slices.

use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_expr::aggregate::{Accumulator, Accumulators, Fold};
use tailrace_plan::node::{Aggregate, Node, Plan};
use tailrace_plan::source::Column;

use crate::estimate::Estimate;

/// Fewer rows than this are merged in less time than a second aggregate takes to start.
const LEAST_ROWS: f64 = 500_000.0;

/// Returns a plan with the same rows as an aggregate's, in two levels if that is possible and worth it.
pub(super) fn in_two_levels(plan: Plan) -> Result<Plan> {
    let Node::Aggregate(aggregate) = &plan.node else { return Ok(plan) };
    let mut sets = aggregate.accumulators.iter().filter(|accumulator| accumulator.fold == Fold::Set);
    let (Some(slice), None) = (sets.next().and_then(Accumulator::slice), sets.next()) else { return Ok(plan) };
    let ends_each_group_once = aggregate.windows.map_or(!plan.is_unbounded(), |windows| windows.fill == 0);
    if !aggregate.keys.is_empty()
        || !ends_each_group_once
        || aggregate.open
        || aggregate.sessions.is_some()
        || slice.is_volatile()
        || Estimate::of(&plan.inputs[0]).rows < LEAST_ROWS
    {
        return Ok(plan);
    }

    let mut columns = plan.columns.clone();
    columns.insert(0, Column { name: "slice".into(), ty: DataType::Int32 });
    let by_slice = Aggregate { keys: vec![slice], ..aggregate.clone() };
    let slices = Plan::new(Node::Aggregate(by_slice), plan.inputs.clone(), columns);

    let mut totals = Accumulators::new(vec![], None, false);
    let combined = (1..).zip(&aggregate.accumulators).map(|(at, each)| totals.combine(each.fold, slices.column(at)));
    let Some(mut outputs) = combined.collect::<Option<Result<Vec<_>>>>().transpose()? else { return Ok(plan) };
    let names = slices.names();
    let column = |total: &Accumulator| Column { name: total.show(&names), ty: total.result_type() };
    let bounds = plan.columns[outputs.len()..].iter().cloned();
    let columns = totals.accumulators.iter().map(column).chain(bounds).collect();
    let first_bound = totals.accumulators.len();
    let node = Node::Aggregate(Aggregate { accumulators: totals.accumulators, ..aggregate.clone() });
    let whole = Plan { lag: plan.lag, ..Plan::new(node, vec![slices], columns) };
    outputs.extend((first_bound..whole.columns.len()).map(|bound| whole.column(bound)));
    Ok(whole.project(plan.names().into_iter().zip(outputs).collect()))
}
