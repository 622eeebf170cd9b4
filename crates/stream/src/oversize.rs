//! Retries work whose result is too large for one batch.
//!
//! An Arrow array holds at most 2 GB of text, and only trying shows how much some rows will make. So work that fails in
//! that way is done again on fewer rows at a time.

use std::ops::Range;

use arrow::array::RecordBatch;
use arrow::compute::interleave_record_batch;
use tailrace_common::panics::catch_panic;
use tailrace_common::{Error, Result};

/// The number of pieces that rows are cut into each time that they prove too many.
const PIECES: usize = 8;

/// Returns true for an overflow of an array's offsets. Arrow and DataFusion mark that failure only by its message, and
/// some of their kernels panic with it.
fn is_oversize(error: &Error) -> bool {
    let message = error.message().to_lowercase();
    message.contains("offset overflow") || message.contains("more than 2 gb of text")
}

/// Hands out the rows of a batch: all at once, unless that proves too many.
pub struct Pieces {
    left: Option<Range<usize>>,
    max_rows: usize,
}

impl Pieces {
    pub fn new(rows: usize) -> Pieces {
        Pieces { left: Some(0..rows), max_rows: rows }
    }

    /// Returns the result of `compute` for the next rows. It may be called several times, so it must change nothing.
    pub fn next<T>(&mut self, mut compute: impl FnMut(Range<usize>) -> Result<T>) -> Result<Option<T>> {
        let Some(left) = self.left.take() else { return Ok(None) };
        loop {
            let rows = left.start..left.end.min(left.start + self.max_rows);
            match catch_panic(|| compute(rows.clone())) {
                Err(error) if is_oversize(&error) && rows.len() > 1 => self.max_rows = rows.len().div_ceil(PIECES),
                Err(error) if is_oversize(&error) => {
                    return Err(Error::data("one row makes more than 2 GB of text in a column"));
                }
                result => {
                    self.left = Some(rows.end..left.end).filter(|left| !left.is_empty());
                    return result.map(Some);
                }
            }
        }
    }
}

/// Copies rows of some batches into one batch, or into several if one would be too large.
pub fn interleave(batches: &[&RecordBatch], positions: &[(usize, usize)]) -> Result<Vec<RecordBatch>> {
    let mut pieces = Pieces::new(positions.len());
    std::iter::from_fn(|| pieces.next(|rows| Ok(interleave_record_batch(batches, &positions[rows])?)).transpose())
        .collect()
}
