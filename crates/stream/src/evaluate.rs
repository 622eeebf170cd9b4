//! Runs a plan that keeps no state on one batch, on the caller's thread.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array, new_empty_array};
use tailrace_common::{Error, Result, types};
use tailrace_jit::Scope;
use tailrace_kernels::{Selection, Simd};
use tailrace_plan::instants::relabel;
use tailrace_plan::job::{Job, Slot, Target};
use tailrace_plan::node::Plan;
use tailrace_plan::settings::Settings;

use crate::adapt::Workshop;
use crate::dice::Dice;
use crate::execution::guarded;
use crate::frame::Frame;
use crate::report::Reason;
use crate::stage::{Pass, Stages};

/// Filters, projections and expansions over one table, compiled.
pub struct Evaluator {
    scope: Arc<Scope>,
    stages: Stages,
    inputs: Vec<(usize, Slot)>,
    outputs: Vec<Slot>,
    simd: Simd,
}

/// What became of a batch.
pub struct Evaluated {
    /// The results.
    pub columns: Vec<ArrayRef>,
    /// The row of the batch that each came from.
    pub origins: UInt32Array,
    /// The rows on which an expression failed.
    pub failures: Vec<(usize, Error)>,
}

impl Evaluator {
    /// The plan's table is not read: it only says what the columns are.
    pub fn new(plan: &Plan, settings: &Settings) -> Result<Evaluator> {
        let mut job = Job::new(std::slice::from_ref(plan), settings)?;
        let has_state = || Error::internal("a plan with state is evaluated in place");
        let mut input = job.inputs.pop().ok_or_else(has_state)?;
        let pipeline = input.pipelines.pop().ok_or_else(has_state)?;
        let Target::Output { columns: outputs, .. } = pipeline.target else { return Err(has_state()) };
        let workshop =
            Workshop::new(Scope { slots: job.slots, lookups: vec![] }, settings, Dice::default(), Arc::default());
        let stages = Stages::new(pipeline.stages, &workshop);
        Ok(Evaluator { scope: workshop.scope, stages, inputs: input.columns, outputs, simd: workshop.simd })
    }

    /// The columns of the table that it reads, ascending.
    pub fn needs(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().map(|(column, _)| *column)
    }

    /// Takes the columns that it [`needs`](Evaluator::needs).
    pub fn run(&self, columns: Vec<ArrayRef>, rows: usize) -> Result<Evaluated> {
        let mut selection = Selection::default();
        let mut pass = Pass::new(self.simd, &mut selection, true);
        let input = |((_, slot), values): (&(usize, Slot), ArrayRef)| {
            Ok((*slot, relabel(values, &self.scope.slots[*slot].ty)?))
        };
        let frame = Frame::new(self.inputs.iter().zip(columns).map(input).collect::<Result<Vec<_>>>()?, rows);
        let frame = guarded(|| self.stages.run(frame, &mut pass))?;
        let column = |slot: &Slot| match frame.rows {
            0 => Ok(new_empty_array(&self.scope.slots[*slot].ty)),
            _ => types::decoded(frame.column(*slot)?),
        };
        let failure = |(row, reason)| if let Reason::Failed(error) = reason { Some((row, error)) } else { None };
        Ok(Evaluated {
            columns: self.outputs.iter().map(column).collect::<Result<_>>()?,
            failures: pass.rejected.into_iter().filter_map(failure).collect(),
            origins: frame.origins.unwrap_or_else(|| UInt32Array::from_iter_values(0..frame.rows as u32)),
        })
    }
}
