//! The description of a loop, from which its machine code is generated.

use std::collections::BTreeSet;
use std::sync::Arc;

use tailrace_expr::Expr;
use tailrace_plan::job::{Slot, Step};
use tailrace_plan::source::Column;

use crate::finder::Finder;
use crate::lookup::LookupTable;
use crate::words::RowLayout;

/// The most slots, values and accumulators of a loop that is not wide.
const MAX_NARROW_VALUES: usize = 128;

/// The slots and tables that all the loops of a job refer to.
#[derive(Default)]
pub struct Scope {
    /// The job's slots.
    pub slots: Vec<Column>,
    /// The build sides of the job's joins.
    pub lookups: Vec<LookupTable>,
}

/// What a loop does with each row that passes its steps.
pub(crate) enum LoopOutput {
    /// Writes the values, the row's number, and its match in each of these lookup tables.
    Emit(Vec<usize>),
    /// Adds the row to the accumulators of the group whose key is the values.
    Accumulate(Finder),
    /// Writes the number of the entry whose key is the values.
    Identify,
    /// Writes the values as the words of a key, and then the key's hash.
    Hash,
}

/// A loop that runs `steps` on each row, computes `values`, and hands them to its `output`.
pub(crate) struct Program {
    pub scope: Arc<Scope>,
    pub steps: Vec<Step>,
    pub values: Vec<Expr>,
    pub shape: RowLayout,
    pub output: LoopOutput,
    /// The slots that the loop reads from the batch, in ascending order.
    pub inputs: Vec<Slot>,
    /// Whether the loop has so many values that it keeps them in memory, which keeps its time to compile linear.
    pub is_wide: bool,
}

impl Program {
    pub fn new(
        scope: Arc<Scope>,
        steps: Vec<Step>,
        values: Vec<Expr>,
        shape: RowLayout,
        output: LoopOutput,
    ) -> Program {
        let accumulator_args = shape.accumulators.iter().flat_map(|(accumulator, _)| &accumulator.args);
        let exprs = steps.iter().flat_map(Step::exprs).chain(&values).chain(accumulator_args);
        let mut inputs: BTreeSet<Slot> = exprs.flat_map(Expr::columns).collect();
        let is_wide = inputs.len() + values.len() + shape.accumulators.len() > MAX_NARROW_VALUES;
        for step in &steps {
            match step {
                Step::Compute(slot, _) => _ = inputs.remove(slot),
                Step::Probe { build_side, .. } => {
                    scope.lookups[*build_side].slots.iter().for_each(|slot| _ = inputs.remove(slot))
                }
                Step::Filter(_) => {}
            }
        }
        let inputs = inputs.into_iter().collect();
        Program { scope, steps, values, shape, output, inputs, is_wide }
    }
}
