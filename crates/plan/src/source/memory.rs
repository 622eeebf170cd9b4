//! A source of Arrow batches that are already in memory.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::concat;
use arrow::datatypes::{FieldRef, Fields};
use tailrace_common::{Result, types};

use crate::source::{
    Bookmark, ColumnStatistics, Decoded, Morsel, Next, Partition, ScanRequest, Source, Statistics, Table,
};

/// Batches that are read in order, as one partition. A column that is stored as its SQL type is not copied.
#[derive(Clone)]
pub struct Batches {
    name: String,
    fields: Fields,
    batches: Arc<[RecordBatch]>,
    statistics: Arc<OnceLock<Arc<Statistics>>>,
}

impl Batches {
    /// Takes batches whose columns convert to the types of `fields`.
    pub fn new(name: &str, fields: Fields, batches: Vec<RecordBatch>) -> Batches {
        Batches { name: name.into(), fields, batches: batches.into(), statistics: Arc::default() }
    }

    /// Returns the batches as a table with no watermark.
    pub fn into_table(self) -> Arc<Table> {
        Arc::new(Table::new(&self.name.clone(), self.fields.clone(), Arc::new(self)))
    }

    /// Counts the rows, and estimates the rest from short runs of rows at even distances.
    fn estimate(&self) -> Statistics {
        const RUNS: usize = 32;
        const RUN_ROWS: usize = 32;
        let rows: usize = self.batches.iter().map(RecordBatch::num_rows).sum();
        let stride = (rows / RUNS).max(RUN_ROWS);
        let mut runs = vec![];
        let mut start = 0;
        for batch in self.batches.iter() {
            while start < batch.num_rows() {
                runs.push(batch.slice(start, RUN_ROWS.min(batch.num_rows() - start)));
                start += stride;
            }
            start -= batch.num_rows();
        }
        let column = |(index, field): (usize, &FieldRef)| {
            let part = |run: &RecordBatch| types::recast(run.column(index), field.data_type()).ok();
            let parts = runs.iter().map(part).collect::<Option<Vec<_>>>()?;
            let sample = concat(&Vec::<&dyn Array>::from_iter(parts.iter().map(AsRef::as_ref))).ok()?;
            Some(ColumnStatistics::from_sample(&sample, rows as u64))
        };
        let columns = self.fields.iter().enumerate().map(column).map(Option::unwrap_or_default).collect();
        Statistics { rows: rows as u64, is_exact: true, columns }
    }
}

/// The size that a row is taken to have, in the size of the source and in the progress of a read.
const BYTES_PER_ROW: u64 = 32;

impl Source for Batches {
    fn open(&self, request: &ScanRequest) -> Result<Vec<Box<dyn Partition>>> {
        Ok(vec![Box::new(BatchPartition {
            all: self.clone(),
            request: request.clone(),
            batch: 0,
            row: 0,
            position: 0,
        })])
    }

    fn small_contents(&self, columns: &[usize]) -> Option<(Vec<ArrayRef>, usize)> {
        const MOST_ROWS: usize = 1024;
        let [batch] = &self.batches[..] else { return None };
        let column = |column: &usize| types::recast(batch.column(*column), self.fields[*column].data_type()).ok();
        (batch.num_rows() <= MOST_ROWS)
            .then(|| Some((columns.iter().map(column).collect::<Option<_>>()?, batch.num_rows())))?
    }

    fn size_bytes(&self) -> Option<u64> {
        Some(self.batches.iter().map(|batch| batch.num_rows() as u64 * BYTES_PER_ROW).sum())
    }

    fn statistics(&self) -> Option<Arc<Statistics>> {
        Some(self.statistics.get_or_init(|| self.estimate().into()).clone())
    }
}

struct BatchPartition {
    all: Batches,
    request: ScanRequest,
    batch: usize,
    row: usize,
    position: u64,
}

impl Partition for BatchPartition {
    fn name(&self) -> String {
        self.all.name.clone()
    }

    fn next(&mut self) -> Result<Next> {
        while let Some(batch) = self.all.batches.get(self.batch) {
            if self.row >= batch.num_rows() {
                self.row -= batch.num_rows();
                self.batch += 1;
                continue;
            }
            let rows = (batch.num_rows() - self.row).min(self.request.morsel_rows);
            let part = |&index: &usize| (batch.column(index).slice(self.row, rows), self.all.fields[index].clone());
            let parts: Vec<_> = self.request.columns.iter().map(part).collect();
            let span = self.position..self.position + rows as u64;
            self.row += rows;
            self.position = span.end;
            return Ok(Next::Morsel(Box::new(Slice { parts, span })));
        }
        Ok(Next::End)
    }

    fn seek(&mut self, &Bookmark { position, .. }: &Bookmark) -> Result<()> {
        (self.row, self.position) = (position as usize, position);
        Ok(())
    }
}

struct Slice {
    parts: Vec<(ArrayRef, FieldRef)>,
    span: Range<u64>,
}

impl Morsel for Slice {
    fn decode(&mut self, _: Option<u64>) -> Result<Decoded> {
        let columns = self.parts.iter().map(|(array, field)| types::recast_coded(array, field.data_type()));
        let columns = columns.collect::<Result<_>>()?;
        let span = self.span.clone();
        let rows = span.end - span.start;
        let progress_bytes = rows * BYTES_PER_ROW;
        Ok(Decoded { columns, rows: rows as usize, span, progress_bytes, ..Decoded::default() })
    }

    fn resident(&self) -> Option<&ArrayRef> {
        self.parts.first().map(|(array, _)| array)
    }
}
