//! The last steps of an output, which the reader's thread directs: `ORDER BY`, `LIMIT`, and the consolidation of
//! changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::SortOptions;
use arrow::datatypes::{Schema, SchemaRef};
use tailrace_common::Result;
use tailrace_common::tasks::TaskPool;
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::{Budget, Meter, Size};
use tailrace_kernels::Simd;
use tailrace_plan::job::Output;

use super::changes::consolidate;
use crate::operators::sort::external::{ExternalSort, Merge};
use crate::progress::Progress;
use crate::state::disk::{Disk, Run};
use crate::state::journal::{Journal, JournalGroup};
use crate::state::portable::StatePart;

/// Applies the last steps to the rows of one output.
pub struct OutputFinisher {
    pub output: Output,
    /// Whether each process of a cluster has rows that it could finish by itself. That is not so for input that ends
    /// and keeps its order, since the leader reads all of it.
    pub is_divisible: bool,
    schema: SchemaRef,
    /// The changes that wait for the end of their epoch, and the memory that consolidating them takes.
    changes: Vec<RecordBatch>,
    changes_bytes: usize,
    /// The rows that wait to be sorted at the end of their epoch, or of the input, and then their merge.
    sort: ExternalSort,
    merge: Option<Merge>,
    meter: Meter,
    /// The number of rows that have reached `OFFSET` and `LIMIT`.
    pub passed: usize,
    /// If checkpoints store state, the rows that have arrived for sorting since the last one.
    journal: Option<Journal>,
    pub journals: Arc<JournalGroup>,
}

impl OutputFinisher {
    pub fn new(output: Output, budget: &Budget, pool: &TaskPool, simd: Simd, is_durable: bool) -> OutputFinisher {
        // Groups have no input order to break ties, so their window's end, which is the last column, and their values
        // do.
        let options = |descending, nulls_first| SortOptions { descending, nulls_first };
        let asked = output
            .order
            .iter()
            .filter_map(|key| Some((key.value.as_column()?, options(key.descending, key.nulls_first))));
        let ties = [output.fields.len() + output.order.len()].into_iter().chain(0..output.fields.len());
        let ties = ties.filter(|_| !output.in_input_order).map(|column| (column, options(false, false)));
        let consumer = budget.unpinned_consumer(&output.metrics);
        let journals = Arc::new(JournalGroup::new(&output.metrics, false, false));
        let is_plain = !output.updates && output.order.is_empty() && output.limit.is_none() && output.offset == 0;
        OutputFinisher {
            is_divisible: is_plain && (output.unbounded || !output.in_input_order),
            passed: 0,
            journal: (is_durable && !output.order.is_empty()).then(|| Journal::new(&journals, budget)),
            journals,
            schema: Arc::new(Schema::new(output.fields.clone())),
            sort: ExternalSort::new(asked.chain(ties).collect(), pool, Disk::new(&consumer), simd),
            merge: None,
            output,
            changes: vec![],
            changes_bytes: 0,
            meter: Meter::new(&consumer),
        }
    }

    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    /// Returns true if `LIMIT` has been reached.
    pub fn is_full(&self) -> bool {
        self.output.limit == Some(0)
    }

    /// Takes rows, which may be the last of their epoch, and returns those that are ready for the reader.
    pub fn push(&mut self, batches: Vec<RecordBatch>, ends_epoch: bool) -> Result<Vec<RecordBatch>> {
        if let Some(journal) = &mut self.journal {
            batches
                .iter()
                .try_for_each(|batch| journal.note(0, StatePart::waiting(0, Run::InMemory(Batch::of(batch)))))?;
        }
        self.take(batches, ends_epoch)
    }

    /// At a barrier, hands the rows that a checkpoint needs to the journal's group.
    pub fn cut(&mut self) -> Result<()> {
        self.journals.cut(0);
        let held = || Ok(self.sort.export()?.into_iter().map(|run| StatePart::waiting(0, run)).collect());
        self.journal.as_mut().map_or(Ok(()), |journal| journal.end_epoch(0, Progress::START, held))
    }

    /// Counts rows against `OFFSET` and `LIMIT`, and returns how many of them `OFFSET` skips.
    pub fn count_rows(&mut self, rows: usize) -> usize {
        let skipped = self.output.offset.min(rows);
        self.output.limit = self.output.limit.map(|limit| limit.saturating_sub(rows - skipped));
        (self.output.offset, self.passed) = (self.output.offset - skipped, self.passed + rows);
        skipped
    }

    /// Does what [`OutputFinisher::push`] does, but does not journal the rows. It serves for rows that a checkpoint has
    /// already.
    pub fn take(&mut self, batches: Vec<RecordBatch>, ends_epoch: bool) -> Result<Vec<RecordBatch>> {
        let Output { updates, in_input_order, ref order, offset, limit, .. } = self.output;
        let limited = limit.is_some() || offset > 0;
        if self.is_full() || (order.is_empty() && !updates && (in_input_order || !limited)) {
            return self.limit(batches.iter().map(Batch::of));
        }
        let is_due = order.is_empty() && ends_epoch;
        let began = Instant::now();
        for batch in batches {
            if updates {
                self.changes_bytes += 2 * Batch::of(&batch).size_bytes() + 48 * batch.num_rows();
                self.changes.push(batch);
            } else {
                self.sort.push(Batch::of(&batch), self.wanted())?;
            }
            self.meter.set(Size::movable(self.changes_bytes + self.sort.size_bytes()))?;
        }
        self.output.metrics.count(0, 0, began.elapsed());
        let mut ready = vec![];
        while is_due && let Some(batches) = self.next_held()? {
            ready.extend(batches);
        }
        Ok(ready)
    }

    /// Returns the next of the rows that have waited for the end of their epoch, or of the input.
    pub fn next_held(&mut self) -> Result<Option<Vec<RecordBatch>>> {
        let began = Instant::now();
        let width = self.schema.fields().len();
        let next = if self.is_full() {
            None
        } else if !self.changes.is_empty() {
            Some(consolidate(&std::mem::take(&mut self.changes), width)?.iter().map(Batch::of).collect())
        } else {
            let merge = self.merge.take().map_or_else(|| self.sort.finish(self.wanted(), width.max(1)), Ok)?;
            self.merge.insert(merge).next()?
        };
        if next.is_none() {
            self.merge = None;
            self.changes_bytes = 0;
            self.meter.set(Size::default())?;
        }
        self.output.metrics.count(0, 0, began.elapsed());
        next.map(|batches| self.limit(batches)).transpose()
    }

    fn wanted(&self) -> usize {
        self.output.limit.map_or(usize::MAX, |limit| limit.saturating_add(self.output.offset))
    }

    /// Applies `OFFSET` and `LIMIT`, and drops the columns that served only for sorting.
    fn limit(&mut self, batches: impl IntoIterator<Item = Batch>) -> Result<Vec<RecordBatch>> {
        let mut ready = vec![];
        for batch in batches {
            let limit = self.output.limit.unwrap_or(usize::MAX);
            let skipped = self.count_rows(batch.rows);
            let rows = (batch.rows - skipped).min(limit);
            if rows > 0 {
                self.output.metrics.count(0, rows, Duration::ZERO);
                let columns =
                    batch.columns.values().take(self.schema.fields().len()).map(|column| column.slice(skipped, rows));
                let options = RecordBatchOptions::new().with_row_count(Some(rows)).with_match_field_names(false);
                ready.push(RecordBatch::try_new_with_options(self.schema.clone(), columns.collect(), &options)?);
            }
        }
        Ok(ready)
    }
}
