//! What the stages know of the morsel that a batch came from, and the rows that they have rejected.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use serde::{Deserialize, Serialize};
use tailrace_common::Error;
use tailrace_kernels::{Selection, Simd};

use crate::batch::Batch;
use crate::columns::values;
use crate::event_time::{Times, Watermarks};

/// The context of one batch as it passes through pipelines.
pub struct StageContext<'a> {
    /// The instruction set that kernels use.
    pub simd: Simd,
    /// The worker's scratch space for selection vectors.
    pub selection: &'a mut Selection,
    /// The watermark before each row of the morsel, if its input has one.
    pub watermarks: Option<Watermarks<'a>>,
    /// The column of times whose bounds were last computed. The next stage usually needs the same one.
    pub recent_times: Option<Arc<Times>>,
    /// The layout of sequence numbers, and the number of the morsel's first row within a branch.
    pub first_sequence_number: (SequenceLayout, i64),
    /// The morsel's `PROCTIME()`. Rows that are not from a morsel get the time at which the call runs.
    pub read_at: Option<i64>,
    /// Whether every failing row must be found, and not only the first.
    pub skips_errors: bool,
    /// The rows of the morsel that were not used in full, each with the reason.
    pub rejected: Vec<(usize, Rejection)>,
}

impl<'a> StageContext<'a> {
    /// Returns a context for rows that have no watermarks and no sequence numbers.
    pub fn new(simd: Simd, selection: &'a mut Selection, skips_errors: bool) -> StageContext<'a> {
        StageContext {
            simd,
            selection,
            watermarks: None,
            recent_times: None,
            first_sequence_number: Default::default(),
            read_at: None,
            skips_errors,
            rejected: vec![],
        }
    }

    /// Returns a column of times with the bounds of its chunks, which are reused if they were just computed.
    pub fn times(&mut self, column: &ArrayRef) -> Arc<Times> {
        let same = |times: &Arc<Times>| {
            times.values.values().ptr_eq(&values(column)) && times.values.null_count() == column.null_count()
        };
        let times = self.recent_times.take().filter(same).unwrap_or_else(|| Arc::new(Times::new(column, self.simd)));
        self.recent_times.insert(times).clone()
    }

    /// Rejects the rows of a batch on which an expression has failed.
    pub fn note_failures(&mut self, batch: &Batch, failures: Vec<(usize, Error)>) {
        self.rejected.extend(failures.into_iter().map(|(row, error)| (batch.origin(row), Rejection::Failed(error))));
    }

    /// Returns the row of the morsel at which the query fails, if a row has failed and errors are not skipped.
    pub fn fatal_row(&self) -> Option<usize> {
        let failed =
            self.rejected.iter().filter(|(_, reason)| matches!(reason, Rejection::Failed(_)) && !self.skips_errors);
        failed.map(|(row, _)| *row).min()
    }
}

/// Why a row was not used in full.
pub enum Rejection {
    /// The row missed some of its windows, or all of them.
    Late {
        /// The row's event time.
        time: i64,
        /// The greatest time before the row, which set its watermark.
        greatest: i64,
        /// Whether the row missed all its windows.
        wholly: bool,
    },
    /// The row's event time is NULL.
    NoTime,
    /// The row could not be decoded, or an expression failed on it.
    Failed(Error),
}

/// The layout of a sequence number: from the highest bits, a row's branch, its partition, and its index there.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SequenceLayout {
    branch_shift: u32,
    partition_shift: u32,
}

impl SequenceLayout {
    /// Returns a layout with room for `branches` branches, and `partitions` partitions in each input.
    pub fn new(branches: usize, partitions: usize) -> SequenceLayout {
        let bits = |count: usize| count.next_power_of_two().ilog2();
        SequenceLayout { branch_shift: 62 - bits(branches), partition_shift: 62 - bits(branches) - bits(partitions) }
    }

    /// Returns the first sequence number of a branch.
    pub fn of(self, branch: usize) -> i64 {
        (branch as i64) << self.branch_shift
    }

    /// Returns a partition's first sequence number within a branch. If more partitions appear than the layout has room
    /// for, their numbers wrap around.
    pub fn of_partition(self, partition: usize) -> i64 {
        ((partition as i64) << self.partition_shift) & ((1 << self.branch_shift) - 1)
    }

    /// Returns the layout of an earlier run of the job if that has enough room, and otherwise this one.
    pub fn or_earlier(self, earlier: Option<SequenceLayout>) -> SequenceLayout {
        let serves = |layout: &SequenceLayout| {
            layout.branch_shift == self.branch_shift && layout.partition_shift <= self.partition_shift
        };
        earlier.filter(serves).unwrap_or(self)
    }
}
