//! A batch of rows on its way through a pipeline.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::concat;
use arrow::datatypes::UInt32Type;
use tailrace_common::{Error, Result};
use tailrace_expr::Expr;
use tailrace_jit::Columns;
use tailrace_kernels::CHUNK_ROWS;
use tailrace_kernels::gather::take;
use tailrace_plan::job::Slot;

use crate::columns::column_bytes;

/// Some rows, with a column for each slot that is still needed.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// The columns, by slot.
    pub columns: Columns,
    /// The number of rows.
    pub rows: usize,
    /// For each row, the row of the morsel that it came from, in ascending order. `None` means row `i` came from row
    /// `i`.
    pub origins: Option<UInt32Array>,
}

impl Batch {
    /// Returns a batch of the given columns, each of which has `rows` rows.
    pub fn new(columns: impl IntoIterator<Item = (Slot, ArrayRef)>, rows: usize) -> Batch {
        Batch { columns: columns.into_iter().collect(), rows, origins: None }
    }

    /// Returns the rows of an Arrow batch, with its columns in slots numbered from 0.
    pub fn of(batch: &RecordBatch) -> Batch {
        Batch::new(batch.columns().iter().cloned().enumerate(), batch.num_rows())
    }

    /// Returns the column of a slot.
    pub fn column(&self, slot: Slot) -> Result<&ArrayRef> {
        self.columns.get(&slot).ok_or_else(|| Error::internal(format!("slot {slot} is empty")))
    }

    /// Returns the memory that the rows take. They may be a slice of larger buffers.
    pub fn size_bytes(&self) -> usize {
        self.columns.values().map(|column| column_bytes(column)).sum()
    }

    /// Returns the column of an expression that is just a slot.
    pub fn value(&self, slot: &Expr) -> Result<&ArrayRef> {
        self.column(slot.as_column().ok_or_else(|| Error::internal("an operator's expression is not a slot"))?)
    }

    /// Returns a range of the rows, without their origins.
    pub fn slice(&self, rows: Range<usize>) -> Batch {
        Batch::new(self.columns.iter().map(|(slot, column)| (*slot, column.slice(rows.start, rows.len()))), rows.len())
    }

    /// Copies the given rows, which may be in any order, without their origins.
    pub fn reordered(self, rows: Vec<u32>) -> Result<Batch> {
        let rows = UInt32Array::from(rows);
        let columns = self.columns.into_iter().map(|(slot, column)| Ok((slot, take(&column, &rows)?)));
        Ok(Batch::new(columns.collect::<Result<Vec<_>>>()?, rows.len()))
    }

    /// Concatenates batches that have the same slots.
    pub fn concat(mut batches: Vec<Batch>) -> Result<Batch> {
        batches.retain(|batch| batch.rows > 0);
        if batches.len() < 2 {
            return Ok(batches.pop().unwrap_or_default());
        }
        let column = |slot: &Slot| {
            let parts = batches.iter().map(|batch| Ok(batch.column(*slot)?.as_ref())).collect::<Result<Vec<_>>>()?;
            Ok((*slot, concat(&parts)?))
        };
        let columns = batches[0].columns.keys().map(column).collect::<Result<Vec<_>>>()?;
        Ok(Batch::new(columns, batches.iter().map(|batch| batch.rows).sum()))
    }

    /// Returns the row of the morsel that a row came from.
    #[inline]
    pub fn origin(&self, row: usize) -> usize {
        self.origins.as_ref().map_or(row, |origins| origins.value(row) as usize)
    }

    /// Returns the number of rows that came from before a given row of the morsel.
    pub fn rows_before(&self, origin: usize) -> usize {
        match &self.origins {
            Some(origins) => origins.values().partition_point(|row| (*row as usize) < origin),
            None => origin.min(self.rows),
        }
    }

    /// Drops every slot that is not in `live`, which must be sorted.
    pub fn keep(&mut self, live: &[Slot]) {
        self.columns.retain(|slot, _| live.binary_search(slot).is_ok());
    }

    /// Keeps the given rows, which must be in ascending order and may repeat. Nothing is copied if they are all the
    /// rows.
    pub fn take(mut self, rows: UInt32Array) -> Result<Batch> {
        if rows.len() == self.rows && rows.values().iter().copied().eq(0..self.rows as u32) {
            return Ok(self);
        }
        for column in self.columns.values_mut() {
            *column = take(column, &rows)?;
        }
        let origins = match &self.origins {
            Some(origins) => take(origins, &rows)?.as_primitive::<UInt32Type>().clone(),
            None => rows,
        };
        Ok(Batch { columns: self.columns, rows: origins.len(), origins: Some(origins) })
    }

    /// Drops the given rows, which must be in ascending order.
    pub fn without(self, dropped: impl IntoIterator<Item = usize>) -> Result<Batch> {
        let mut kept = vec![];
        let mut next = 0;
        for row in dropped {
            kept.extend(next..row as u32);
            next = row as u32 + 1;
        }
        if next == 0 {
            return Ok(self);
        }
        kept.extend(next..self.rows as u32);
        self.take(kept.into())
    }
}

/// Cuts `0..rows` into chunks, the unit that SIMD kernels and compiled loops work on.
#[inline]
pub fn chunks(rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(CHUNK_ROWS).map(move |start| start..rows.min(start + CHUNK_ROWS))
}
