//! A batch of results, with its place in their order.

use arrow::array::RecordBatch;
use arrow::buffer::ScalarBuffer;

use crate::progress::Position;

/// Rows for an output.
pub struct ResultBatch {
    pub epoch: u64,
    /// The sequence number of each row, in ascending order, or a single one for all the rows.
    pub sequence_numbers: ScalarBuffer<i64>,
    pub batch: RecordBatch,
    /// The memory that the rows count as while they are queued.
    pub bytes: usize,
}

impl ResultBatch {
    /// Returns some of the rows. They count as the whole batch's memory.
    pub fn slice(&self, rows: std::ops::Range<usize>) -> ResultBatch {
        let sequence_numbers = match self.sequence_numbers.len() {
            1 => self.sequence_numbers.clone(),
            _ => self.sequence_numbers.slice(rows.start, rows.len()),
        };
        ResultBatch { sequence_numbers, batch: self.batch.slice(rows.start, rows.len()), ..*self }
    }

    /// Returns how many rows from `start` on have a position of at most `bound`.
    pub fn rows_within(&self, start: usize, bound: Position) -> usize {
        match self.sequence_numbers[..] {
            [number] => usize::from((self.epoch, number) <= bound) * (self.batch.num_rows() - start),
            _ => self.sequence_numbers[start..].partition_point(|number| (self.epoch, *number) <= bound),
        }
    }

    /// Returns the position of a row, or of the last row if `row` is past the end.
    #[inline]
    pub fn position(&self, row: usize) -> Position {
        (self.epoch, self.sequence_numbers[row.min(self.sequence_numbers.len() - 1)])
    }
}
