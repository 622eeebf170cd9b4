//! A batch of rows on its way through a pipeline.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::compute::{concat, take};
use arrow::datatypes::UInt32Type;
use tailrace_common::{Error, Result};
use tailrace_expr::Expr;
use tailrace_jit::Columns;
use tailrace_plan::job::Slot;

/// The live slots of some rows.
#[derive(Clone, Debug, Default)]
pub struct Frame {
    pub columns: Columns,
    pub rows: usize,
    /// The row of the morsel that each row came from, never falling. Without it, row `i` is row `i`.
    pub origins: Option<UInt32Array>,
}

impl Frame {
    pub fn new(columns: impl IntoIterator<Item = (Slot, ArrayRef)>, rows: usize) -> Frame {
        Frame { columns: columns.into_iter().collect(), rows, origins: None }
    }

    pub fn column(&self, slot: Slot) -> Result<&ArrayRef> {
        self.columns.get(&slot).ok_or_else(|| Error::internal(format!("slot {slot} is empty")))
    }

    /// The memory that its rows take. They may be part of something larger.
    pub fn size_bytes(&self) -> usize {
        self.columns.values().map(|column| column_bytes(column)).sum()
    }

    /// The column that an expression is.
    pub fn value(&self, slot: &Expr) -> Result<&ArrayRef> {
        self.column(slot.as_column().ok_or_else(|| Error::internal("an operator's expression is not a slot"))?)
    }

    /// Some of the rows, as a frame of their own.
    pub fn slice(&self, rows: Range<usize>) -> Frame {
        Frame::new(self.columns.iter().map(|(slot, column)| (*slot, column.slice(rows.start, rows.len()))), rows.len())
    }

    /// Rows in any order, as a frame of their own.
    pub fn reordered(self, rows: Vec<u32>) -> Result<Frame> {
        let rows = UInt32Array::from(rows);
        let columns = self.columns.into_iter().map(|(slot, column)| Ok((slot, take(&column, &rows, None)?)));
        Ok(Frame::new(columns.collect::<Result<Vec<_>>>()?, rows.len()))
    }

    /// The rows of frames that have the same slots, one after the other.
    pub fn concat(mut frames: Vec<Frame>) -> Result<Frame> {
        frames.retain(|frame| frame.rows > 0);
        if frames.len() < 2 {
            return Ok(frames.pop().unwrap_or_default());
        }
        let column = |slot: &Slot| {
            let parts = frames.iter().map(|frame| Ok(frame.column(*slot)?.as_ref())).collect::<Result<Vec<_>>>()?;
            Ok((*slot, concat(&parts)?))
        };
        let columns = frames[0].columns.keys().map(column).collect::<Result<Vec<_>>>()?;
        Ok(Frame::new(columns, frames.iter().map(|frame| frame.rows).sum()))
    }

    pub fn origin(&self, row: usize) -> usize {
        self.origins.as_ref().map_or(row, |origins| origins.value(row) as usize)
    }

    /// The number of rows that came from before a row of the morsel.
    pub fn rows_before(&self, origin: usize) -> usize {
        match &self.origins {
            Some(origins) => origins.values().partition_point(|row| (*row as usize) < origin),
            None => origin.min(self.rows),
        }
    }

    /// Drops every slot but `live`, which ascends.
    pub fn keep(&mut self, live: &[Slot]) {
        self.columns.retain(|slot, _| live.binary_search(slot).is_ok());
    }

    /// The given rows, which never fall. Nothing is copied if they are just the rows it has.
    pub fn take(mut self, rows: UInt32Array) -> Result<Frame> {
        if rows.len() == self.rows && rows.values().iter().copied().eq(0..self.rows as u32) {
            return Ok(self);
        }
        for column in self.columns.values_mut() {
            *column = take(column, &rows, None)?;
        }
        let origins = match &self.origins {
            Some(origins) => take(origins, &rows, None)?.as_primitive::<UInt32Type>().clone(),
            None => rows,
        };
        Ok(Frame { columns: self.columns, rows: origins.len(), origins: Some(origins) })
    }

    /// All but the given rows, which never fall.
    pub fn without(self, dropped: impl IntoIterator<Item = usize>) -> Result<Frame> {
        let (mut kept, mut next) = (vec![], 0);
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

/// The memory that a column's rows take, with that of the array itself.
pub fn column_bytes(column: &dyn Array) -> usize {
    const ARRAY_BYTES: usize = 128;
    let rows_bytes = match (column.data_type().primitive_width(), column.as_list_opt::<i32>()) {
        (Some(width), _) => width * column.len(),
        // Arrow would count the values of all lists that this is a slice of.
        (_, Some(lists)) => {
            let (start, end) = (lists.offsets()[0] as usize, lists.offsets()[lists.len()] as usize);
            4 * lists.len() + column_bytes(&lists.values().slice(start, end - start))
        }
        _ => column.to_data().get_slice_memory_size().unwrap_or(0),
    };
    ARRAY_BYTES + rows_bytes
}
