//! What the dataflow asks of an operator.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::{DataType, Int64Type};
use tailrace_common::{Error, Result, types};
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::Spillable;
use tailrace_exec::stages::StageContext;

use crate::progress::Progress;
use crate::state::portable::{Partials, StatePart};

/// One worker's share of an operator's state. It gets all of an epoch's input, and then emits that epoch's results.
///
/// The results must not depend on how the input is cut into batches and epochs, since a restart replays it differently.
pub trait Operator: Spillable {
    /// Takes groups, or rows of one of the operator's sides.
    fn accept(&mut self, side: usize, partials: Partials) -> Result<()>;

    /// Returns the next results, which may have no rows, or `None` once all that are due have been returned.
    fn next(&mut self, progress: Progress, stage_context: &mut StageContext) -> Result<Option<Batch>>;

    /// Returns true if a window that ends exactly at the watermark is still open, as a session is.
    fn is_behind(&self) -> bool {
        false
    }

    /// Returns a copy of all the state. It is called only between epochs.
    fn export(&mut self) -> Result<Vec<StatePart>>;

    /// Takes what any worker had kept of a side, for the keys that this worker now owns. It is called before all else.
    fn restore(&mut self, _side: usize, _kept: Batch) -> Result<()> {
        Err(Error::internal("an operator got state that it does not export"))
    }
}

/// Returns the start, the end and the last instant of some sessions or count windows, as columns of type `ty`.
pub fn window_bounds(starts: Int64Array, ends: Int64Array, ty: &DataType) -> Result<Vec<ArrayRef>> {
    let lasts = ends.unary::<_, Int64Type>(|end| end - 1);
    [starts, ends, lasts].into_iter().map(|ticks| types::recast(&(Arc::new(ticks) as ArrayRef), ty)).collect()
}
