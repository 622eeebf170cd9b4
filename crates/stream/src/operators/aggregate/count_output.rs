//! Builds the result batches of count windows: the keys, the accumulators, the three bounds, and the time.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_plan::job::Slot;

use crate::operators::context::OperatorContext;
use crate::operators::operator::window_bounds;

/// The slots that the results of count windows are read from and written to.
pub struct CountWindowOutput {
    /// The slots of the input's keys.
    keys: Vec<Slot>,
    results: Vec<Slot>,
    /// The slot of each window's time.
    pub at: Slot,
}

impl CountWindowOutput {
    pub fn new(context: &OperatorContext) -> CountWindowOutput {
        let keys = context.sides[0].keys.clone();
        let results = context.results.clone();
        CountWindowOutput { keys, results, at: context.at.unwrap_or_default() }
    }

    /// Copies the keys of some input rows.
    pub fn keys(&self, batch: &Batch, rows: Vec<u32>) -> Result<Vec<ArrayRef>> {
        let rows = UInt32Array::from(rows);
        self.keys.iter().map(|slot| Ok(take(batch.column(*slot)?, &rows, None)?)).collect()
    }

    /// Builds a batch of results. `columns` holds the keys and then the accumulators.
    pub fn batch(
        &self,
        mut columns: Vec<ArrayRef>,
        starts: Vec<i64>,
        ends: Vec<i64>,
        times: Vec<i64>,
    ) -> Result<Batch> {
        columns.extend(window_bounds(Int64Array::from(starts), Int64Array::from(ends), &DataType::Int64)?);
        let mut batch = Batch::new(self.results.iter().copied().zip(columns), times.len());
        batch.columns.insert(self.at, Arc::new(Int64Array::from(times)));
        Ok(batch)
    }
}
