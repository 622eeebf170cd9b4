//! Sorts for `ORDER BY`, on the reader's thread. Under memory pressure, rows are sorted in runs, which spill and are
//! merged.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::{SortOptions, interleave_record_batch};
use arrow::datatypes::{DataType, Float64Type};
use arrow::row::{RowConverter, Rows, SortField};
use tailrace_common::{Result, types};
use tailrace_exec::batch::Batch;

use crate::oversize::interleave;
use crate::state::disk::{Disk, Run};

pub const BATCH_ROWS: usize = 8192;

/// The columns to sort by, and the direction of each.
pub type SortColumns = Vec<(usize, SortOptions)>;

/// Encodes the sort columns of some batches as bytes that compare as the rows should.
pub fn encode(batches: &[RecordBatch], terms: &SortColumns) -> Result<Rows> {
    let keys = |batch: &RecordBatch| {
        terms.iter().map(|(column, _)| sortable(batch.column(*column))).collect::<Result<Vec<_>>>()
    };
    let field = |(key, (_, options)): (ArrayRef, &(usize, SortOptions))| {
        SortField::new_with_options(key.data_type().clone(), *options)
    };
    let converter = RowConverter::new(keys(&batches[0].slice(0, 0))?.into_iter().zip(terms).map(field).collect())?;
    let mut rows = converter.empty_rows(batches.iter().map(RecordBatch::num_rows).sum(), 0);
    for batch in batches {
        converter.append(&mut rows, &keys(batch)?)?;
    }
    Ok(rows)
}

/// Normalises floats so that -0.0 equals 0.0, and all NaNs are equal and sort last.
fn sortable(column: &ArrayRef) -> Result<ArrayRef> {
    if !column.data_type().is_floating() {
        return Ok(column.clone());
    }
    let doubles = types::recast(column, &DataType::Float64)?;
    Ok(Arc::new(
        doubles.as_primitive::<Float64Type>().unary::<_, Float64Type>(|v| if v.is_nan() { f64::NAN } else { v + 0.0 }),
    ))
}

/// Returns the batch index and row index of every row, in order.
pub fn positions(batches: &[RecordBatch]) -> impl Iterator<Item = (usize, usize)> {
    batches.iter().enumerate().flat_map(|(batch, rows)| (0..rows.num_rows()).map(move |row| (batch, row)))
}

/// Copies the rows at `positions` into batches of at most `rows` rows.
pub fn gather<'a>(
    batches: &'a [RecordBatch],
    positions: &'a [(usize, usize)],
    rows: usize,
) -> impl Iterator<Item = Result<RecordBatch>> + 'a {
    let batches: Vec<&RecordBatch> = batches.iter().collect();
    positions.chunks(rows).flat_map(move |chunk| match interleave(&batches, chunk) {
        Ok(batches) => batches.into_iter().map(Ok).collect(),
        Err(error) => vec![Err(error)],
    })
}

/// Returns the positions of the first `wanted` rows in sorted order. The sort is stable.
pub fn sorted(batches: &[RecordBatch], terms: &SortColumns, wanted: Option<usize>) -> Result<Vec<(usize, usize)>> {
    let encoded = encode(batches, terms)?;
    let mut rows: Vec<(&[u8], (usize, usize))> = encoded.iter().map(|row| row.data()).zip(positions(batches)).collect();
    if let Some(wanted) = wanted.filter(|wanted| *wanted < rows.len()) {
        rows.select_nth_unstable(wanted);
        rows.truncate(wanted);
    }
    rows.sort_unstable();
    Ok(rows.into_iter().map(|(_, position)| position).collect())
}

/// Sorted runs on disk, in the order that their rows came, and the state of their merge.
#[derive(Default)]
pub struct SortedRuns {
    runs: Vec<VecDeque<Run>>,
    /// Once merging has begun: the loaded piece of each run, and that piece's keys and next row.
    pieces: Vec<RecordBatch>,
    cursors: Vec<(Rows, usize)>,
    /// The runs that have rows left, sorted so that the one with the next row is last.
    queue: Vec<usize>,
}

impl SortedRuns {
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// Returns all the pieces, for a checkpoint. Merging must not have begun.
    pub fn export(&self) -> impl Iterator<Item = Run> {
        self.runs.iter().flatten().cloned()
    }

    /// Writes the rows at `positions` as a run, in pieces so small that one of every run fits in memory.
    pub fn push(&mut self, batches: &[RecordBatch], positions: &[(usize, usize)], disk: &mut Disk) -> Result<()> {
        const PIECES: usize = 256;
        let write = |batch: Result<RecordBatch>| {
            let batch = batch?;
            disk.write_one(Batch::new(batch.columns().iter().cloned().enumerate(), batch.num_rows()))
        };
        let rows = positions.len().div_ceil(PIECES).clamp(16, BATCH_ROWS);
        let run: VecDeque<Run> = gather(batches, positions, rows).map(write).collect::<Result<_>>()?;
        self.runs.extend((!run.is_empty()).then_some(run));
        Ok(())
    }

    /// Returns the next rows of the merge, up to the end of some piece.
    pub fn next(&mut self, terms: &SortColumns) -> Result<Option<RecordBatch>> {
        for run in self.pieces.len()..self.runs.len() {
            self.load(run, terms)?;
        }
        let mut positions = vec![];
        let mut used_up = None;
        while let Some(run) = self.queue.pop() {
            positions.push((run, self.cursors[run].1));
            self.cursors[run].1 += 1;
            if self.cursors[run].1 == self.pieces[run].num_rows() {
                used_up = Some(run);
                break;
            }
            self.enqueue(run);
        }
        let pieces = Vec::from_iter(&self.pieces);
        let batch = (!positions.is_empty()).then(|| interleave_record_batch(&pieces, &positions)).transpose()?;
        if let Some(run) = used_up {
            self.load(run, terms)?;
        }
        Ok(batch)
    }

    fn load(&mut self, run: usize, terms: &SortColumns) -> Result<()> {
        let Some(batch) = self.runs[run].pop_front().map(Run::load).transpose()? else { return Ok(()) };
        let piece = types::batch(batch.columns.into_values().collect(), batch.rows)?;
        let cursor = (encode(std::slice::from_ref(&piece), terms)?, 0);
        if run == self.pieces.len() {
            self.pieces.push(piece);
            self.cursors.push(cursor);
        } else {
            (self.pieces[run], self.cursors[run]) = (piece, cursor);
        }
        self.enqueue(run);
        Ok(())
    }

    fn enqueue(&mut self, run: usize) {
        let key = |run: usize| (self.cursors[run].0.row(self.cursors[run].1).data(), run);
        let run_key = key(run);
        self.queue.insert(self.queue.partition_point(|other| key(*other) > run_key), run);
    }
}
