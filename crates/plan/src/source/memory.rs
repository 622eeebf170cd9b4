//! A source of Arrow batches that are already in memory.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{FieldRef, Fields};
use tailrace_common::{Result, types};

use crate::source::{Bookmark, Decoded, Morsel, Next, Partition, ScanRequest, Source, Table};

/// Batches, read in order as one partition. Columns stored as their SQL type are not copied.
#[derive(Clone)]
pub struct Batches {
    name: String,
    fields: Fields,
    batches: Arc<[RecordBatch]>,
}

impl Batches {
    /// Batches whose columns convert to the types of `fields`.
    pub fn new(name: &str, fields: Fields, batches: Vec<RecordBatch>) -> Batches {
        Batches { name: name.into(), fields, batches: batches.into() }
    }

    /// As a table with no watermark.
    pub fn into_table(self) -> Arc<Table> {
        let (name, fields) = (self.name.clone(), self.fields.clone());
        Arc::new(Table::new(&name, fields, Arc::new(self)))
    }
}

/// Rows stand in for bytes in sizes and progress, at this rate.
const BYTES_PER_ROW: u64 = 32;

impl Source for Batches {
    fn open(&self, request: &ScanRequest) -> Result<Vec<Box<dyn Partition>>> {
        Ok(vec![Box::new(Reader { all: self.clone(), request: request.clone(), batch: 0, row: 0, position: 0 })])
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
}

struct Reader {
    all: Batches,
    request: ScanRequest,
    batch: usize,
    row: usize,
    position: u64,
}

impl Partition for Reader {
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
            (self.row, self.position) = (self.row + rows, span.end);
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
        let (columns, rows) = (columns.collect::<Result<_>>()?, self.span.end - self.span.start);
        let (span, progress_bytes) = (self.span.clone(), rows * BYTES_PER_ROW);
        Ok(Decoded { columns, rows: rows as usize, span, progress_bytes, ..Decoded::default() })
    }

    fn resident(&self) -> Option<&ArrayRef> {
        self.parts.first().map(|(array, _)| array)
    }
}
