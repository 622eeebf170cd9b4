//! Retries work whose result is too large for one batch.
//!
//! An Arrow array holds at most 2 GB of text, and only trying shows how much some rows will make. So work that fails in
//! that way is done again on fewer rows at a time.

use arrow::array::RecordBatch;
use arrow::compute::interleave_record_batch;
use tailrace_common::panics::catch_panic;
use tailrace_common::{Error, Result};

/// Returns true for an overflow of an array's offsets. Arrow and DataFusion mark that failure only by its message, and
/// some of their kernels panic with it.
fn is_oversize(error: &Error) -> bool {
    let message = error.message().to_lowercase();
    message.contains("offset overflow") || message.contains("more than 2 gb of text")
}

/// Returns the result of `compute` for some rows, or `None` if it should be tried on fewer.
pub fn unless_oversize<T>(rows: usize, compute: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    match catch_panic(compute) {
        Err(error) if is_oversize(&error) && rows > 1 => Ok(None),
        Err(error) if is_oversize(&error) => Err(Error::data("one row makes more than 2 GB of text in a column")),
        result => result.map(Some),
    }
}

/// Copies rows of some batches into one batch, or into several if one would be too large.
pub fn interleave(batches: &[&RecordBatch], positions: &[(usize, usize)]) -> Result<Vec<RecordBatch>> {
    if let Some(whole) = unless_oversize(positions.len(), || Ok(interleave_record_batch(batches, positions)?))? {
        return Ok(vec![whole]);
    }
    let (first, second) = positions.split_at(positions.len() / 2);
    Ok([interleave(batches, first)?, interleave(batches, second)?].concat())
}
