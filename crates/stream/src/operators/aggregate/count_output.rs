//! The results of count windows as a frame: the keys, the accumulators, the three bounds, and the time.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_plan::job::Slot;

use crate::operators::{Station, window_bounds};

pub struct Outlet {
    /// Where the input has its keys.
    keys: Vec<Slot>,
    results: Vec<Slot>,
    /// The slot of each window's time.
    pub at: Slot,
}

impl Outlet {
    pub fn new(station: &Station) -> Outlet {
        let (keys, results) = (station.sides[0].keys.clone(), station.results.clone());
        Outlet { keys, results, at: station.at.unwrap_or_default() }
    }

    /// The keys of some rows of the input.
    pub fn keys(&self, frame: &Batch, rows: Vec<u32>) -> Result<Vec<ArrayRef>> {
        let rows = UInt32Array::from(rows);
        self.keys.iter().map(|slot| Ok(take(frame.column(*slot)?, &rows, None)?)).collect()
    }

    /// `columns` has the keys and then the accumulators.
    pub fn frame(
        &self,
        mut columns: Vec<ArrayRef>,
        starts: Vec<i64>,
        ends: Vec<i64>,
        times: Vec<i64>,
    ) -> Result<Batch> {
        columns.extend(window_bounds(Int64Array::from(starts), Int64Array::from(ends), &DataType::Int64)?);
        let mut frame = Batch::new(self.results.iter().copied().zip(columns), times.len());
        frame.columns.insert(self.at, Arc::new(Int64Array::from(times)));
        Ok(frame)
    }
}
