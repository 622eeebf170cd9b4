//! The last steps of an output, on the reader's thread: `ORDER BY`, `LIMIT`, and the consolidation of changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{AsArray, RecordBatch, RecordBatchOptions};
use arrow::compute::SortOptions;
use arrow::datatypes::{Schema, SchemaRef};
use foldhash::HashMap;
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::column_bytes;
use tailrace_exec::memory::{Budget, Meter, Size};
use tailrace_plan::job::Output;

use crate::operators::sort::external::{self as sort, BATCH_ROWS, SortColumns, SortedRuns, positions};
use crate::progress::Progress;
use crate::state::disk::{Disk, Run};
use crate::state::journal::{Journal, JournalGroup};
use crate::state::portable::StatePart;

/// Applies the last steps to the rows of one output.
pub struct OutputFinisher {
    pub output: Output,
    schema: SchemaRef,
    /// The rows that wait for the end of their epoch, or of the input.
    held: Vec<RecordBatch>,
    held_rows: usize,
    held_bytes: usize,
    /// The waiting rows that have spilled.
    runs: SortedRuns,
    terms: SortColumns,
    meter: Meter,
    disk: Disk,
    /// The number of rows that have reached `OFFSET` and `LIMIT`.
    pub passed: usize,
    /// If checkpoints store state, the rows that have arrived for sorting since the last one.
    journal: Option<Journal>,
    pub journals: Arc<JournalGroup>,
}

/// Returns the memory that a batch takes while it is sorted.
fn sorting_bytes(batch: &RecordBatch) -> usize {
    2 * batch.columns().iter().map(|column| column_bytes(column)).sum::<usize>() + 48 * batch.num_rows()
}

fn as_run(batch: &RecordBatch) -> Run {
    Run::InMemory(Batch::new(batch.columns().iter().cloned().enumerate(), batch.num_rows()))
}

impl OutputFinisher {
    pub fn new(output: Output, budget: &Budget, is_durable: bool) -> OutputFinisher {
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
        OutputFinisher {
            passed: 0,
            journal: (is_durable && !output.order.is_empty()).then(|| Journal::new(&journals, budget)),
            journals,
            schema: Arc::new(Schema::new(output.fields.clone())),
            terms: asked.chain(ties).collect(),
            output,
            held: vec![],
            held_rows: 0,
            held_bytes: 0,
            runs: SortedRuns::default(),
            meter: Meter::new(&consumer),
            disk: Disk::new(&consumer),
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
            batches.iter().try_for_each(|batch| journal.note(0, StatePart::waiting(0, as_run(batch))))?;
        }
        self.take(batches, ends_epoch)
    }

    /// At a barrier, hands the rows that a checkpoint needs to the journal's group.
    pub fn cut(&mut self) -> Result<()> {
        self.journals.cut(0);
        let held = || {
            Ok(self.held.iter().map(as_run).chain(self.runs.export()).map(|run| StatePart::waiting(0, run)).collect())
        };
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
            return self.limit(batches);
        }
        let by_epoch = order.is_empty();
        let began = Instant::now();
        self.hold(batches)?;
        if by_epoch && ends_epoch {
            return self.flush();
        }
        if self.wanted().is_some_and(|wanted| self.held_rows / 2 > wanted.saturating_add(BATCH_ROWS)) {
            let first = self.sorted()?;
            self.release()?;
            self.hold(first)?;
        }
        let budget = &self.disk.consumer.budget;
        if !by_epoch && self.held_bytes >= 4 * budget.unit_bytes && budget.is_under_pressure() {
            self.spill()?;
        }
        self.output.metrics.count(0, 0, began.elapsed());
        Ok(vec![])
    }

    fn hold(&mut self, batches: Vec<RecordBatch>) -> Result<()> {
        self.held_rows += batches.iter().map(RecordBatch::num_rows).sum::<usize>();
        self.held_bytes += batches.iter().map(sorting_bytes).sum::<usize>();
        self.held.extend(batches);
        self.meter.set(Size::movable(self.held_bytes))
    }

    fn release(&mut self) -> Result<()> {
        (self.held, self.held_rows, self.held_bytes) = (vec![], 0, 0);
        self.meter.set(Size::default())
    }

    fn spill(&mut self) -> Result<()> {
        self.runs.push(&self.held, &sort::sorted(&self.held, &self.terms, self.wanted())?, &mut self.disk)?;
        self.release()
    }

    /// Returns all the waiting rows. If some have spilled, all come from [`OutputFinisher::next_merged`] instead.
    pub fn flush(&mut self) -> Result<Vec<RecordBatch>> {
        let began = Instant::now();
        let batches = match self.held.is_empty() {
            true => vec![],
            false if self.output.updates => self.consolidated()?,
            false if self.runs.is_empty() => self.sorted()?,
            false => self.spill().map(|()| vec![])?,
        };
        self.release()?;
        self.output.metrics.count(0, 0, began.elapsed());
        self.limit(batches)
    }

    /// After the last flush, returns the next of the rows that have spilled.
    pub fn next_merged(&mut self) -> Result<Option<RecordBatch>> {
        let began = Instant::now();
        let mut next = None;
        while next.is_none()
            && !self.is_full()
            && let Some(batch) = self.runs.next(&self.terms)?
        {
            next = self.limit(vec![batch])?.pop();
        }
        self.output.metrics.count(0, 0, began.elapsed());
        Ok(next)
    }

    fn wanted(&self) -> Option<usize> {
        self.output.limit.map(|limit| limit.saturating_add(self.output.offset))
    }

    fn sorted(&self) -> Result<Vec<RecordBatch>> {
        sort::gather(&self.held, &sort::sorted(&self.held, &self.terms, self.wanted())?, BATCH_ROWS).collect()
    }

    /// Returns an epoch's changes without those that cancel out, and with every `-` before every `+`.
    fn consolidated(&self) -> Result<Vec<RecordBatch>> {
        let columns: Vec<_> = (1..self.schema.fields().len()).map(|column| (column, SortOptions::default())).collect();
        let encoded = sort::encode(&self.held, &columns)?;
        let adds = |(batch, row): (usize, usize)| self.held[batch].column(0).as_string::<i32>().value(row) == "+";
        let mut net: HashMap<&[u8], i64> = HashMap::default();
        for (row, position) in encoded.iter().zip(positions(&self.held)) {
            *net.entry(row.data()).or_default() += if adds(position) { 1 } else { -1 };
        }
        let mut kept = vec![];
        for (row, position) in encoded.iter().zip(positions(&self.held)) {
            let sign = if adds(position) { 1 } else { -1 };
            if let Some(left) = net.get_mut(row.data()).filter(|left| left.signum() == sign) {
                *left -= sign;
                kept.push(position);
            }
        }
        kept.sort_by_key(|position| adds(*position));
        sort::gather(&self.held, &kept, BATCH_ROWS).collect()
    }

    /// Applies `OFFSET` and `LIMIT`, and drops the columns that served only for sorting.
    fn limit(&mut self, batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        let mut ready = vec![];
        for batch in batches {
            let limit = self.output.limit.unwrap_or(usize::MAX);
            let skipped = self.count_rows(batch.num_rows());
            let rows = (batch.num_rows() - skipped).min(limit);
            if rows > 0 {
                self.output.metrics.count(0, rows, Duration::ZERO);
                let columns =
                    batch.columns()[..self.schema.fields().len()].iter().map(|column| column.slice(skipped, rows));
                let options = RecordBatchOptions::new().with_row_count(Some(rows)).with_match_field_names(false);
                ready.push(RecordBatch::try_new_with_options(self.schema.clone(), columns.collect(), &options)?);
            }
        }
        Ok(ready)
    }
}
