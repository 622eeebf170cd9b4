//! Runs a stateless plan on one batch at a time, on the caller's thread.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array, new_empty_array};
use tailrace_common::{Error, Result, types};
use tailrace_jit::Scope;
use tailrace_kernels::{Selection, Simd};
use tailrace_plan::instants::relabel;
use tailrace_plan::job::{Job, Slot, Target};
use tailrace_plan::node::Plan;
use tailrace_plan::settings::Settings;

use crate::adaptive::CompileContext;
use crate::batch::Batch;
use crate::faults::FaultInjector;
use crate::stages::{Rejection, StageContext, Stages};
use tailrace_common::panics::catch_panic;

/// Compiled filters, projections and expansions over one table.
pub struct Evaluator {
    scope: Arc<Scope>,
    stages: Stages,
    inputs: Vec<(usize, Slot)>,
    outputs: Vec<Slot>,
    simd: Simd,
}

/// The result of evaluating a batch.
pub struct Evaluated {
    /// The plan's output columns.
    pub columns: Vec<ArrayRef>,
    /// For each output row, the input row that it came from.
    pub origins: UInt32Array,
    /// The rows on which an expression failed.
    pub failures: Vec<(usize, Error)>,
}

impl Evaluator {
    /// Compiles a plan. The plan's table is never read: it only describes the input columns.
    pub fn new(plan: &Plan, settings: &Settings) -> Result<Evaluator> {
        let mut job = Job::new(std::slice::from_ref(plan), settings)?;
        let has_state = || Error::internal("a plan with state is evaluated in place");
        let mut input = job.inputs.pop().ok_or_else(has_state)?;
        let pipeline = input.pipelines.pop().ok_or_else(has_state)?;
        let Target::Output { columns: outputs, .. } = pipeline.target else { return Err(has_state()) };
        let compile_context =
            CompileContext::new(Scope { slots: job.slots, lookups: vec![] }, settings, FaultInjector::default());
        let stages = Stages::new(pipeline.stages, &compile_context);
        Ok(Evaluator {
            scope: compile_context.scope,
            stages,
            inputs: input.columns,
            outputs,
            simd: compile_context.simd,
        })
    }

    /// Returns the indexes of the table's columns that the plan reads, in ascending order.
    pub fn needs(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().map(|(column, _)| *column)
    }

    /// Evaluates a batch, given the columns that [`Evaluator::needs`] lists.
    pub fn run(&self, columns: Vec<ArrayRef>, rows: usize) -> Result<Evaluated> {
        let mut selection = Selection::default();
        let mut context = StageContext::new(self.simd, &mut selection, true);
        let input = |((_, slot), values): (&(usize, Slot), ArrayRef)| {
            Ok((*slot, relabel(values, &self.scope.slots[*slot].ty)?))
        };
        let batch = Batch::new(self.inputs.iter().zip(columns).map(input).collect::<Result<Vec<_>>>()?, rows);
        let batch = catch_panic(|| self.stages.run(batch, &mut context))?;
        let column = |slot: &Slot| match batch.rows {
            0 => Ok(new_empty_array(&self.scope.slots[*slot].ty)),
            _ => types::decoded(batch.column(*slot)?),
        };
        let failure = |(row, reason)| if let Rejection::Failed(error) = reason { Some((row, error)) } else { None };
        Ok(Evaluated {
            columns: self.outputs.iter().map(column).collect::<Result<_>>()?,
            failures: context.rejected.into_iter().filter_map(failure).collect(),
            origins: batch.origins.unwrap_or_else(|| UInt32Array::from_iter_values(0..batch.rows as u32)),
        })
    }
}
