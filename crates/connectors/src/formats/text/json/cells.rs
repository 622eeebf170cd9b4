//! Reads a ROW or an ARRAY column of CSV, whose cells are JSON as Tailrace writes them.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::Field;
use tailrace_common::Result;
use tailrace_common::text::json::Scanner;
use tailrace_common::text::{Spelling, is_null_word};

use super::build::{Builder, Problem};
use crate::formats::text::TextColumns;
use crate::formats::text::rows::RecordError;

pub struct JsonCells<'a> {
    builder: Builder<'a>,
    field: &'a Field,
    columns: &'a TextColumns,
    scratch: Vec<u8>,
}

impl<'a> JsonCells<'a> {
    pub fn new(field: &'a Arc<Field>, spelling: &Spelling, columns: &'a TextColumns) -> Self {
        JsonCells {
            builder: Builder::new(field.clone(), field.data_type(), spelling, columns),
            field,
            columns,
            scratch: vec![],
        }
    }

    /// Appends a cell's value as the row with this number. After a flaw, the row must be taken back.
    pub fn push(&mut self, row: usize, cell: &[u8]) -> Result<(), Box<RecordError>> {
        let mut scanner = Scanner { bytes: if is_null_word(cell) { b"null" } else { cell }, at: 0 };
        let read = self.builder.read(&mut scanner, 0, &mut self.scratch);
        match read.and_then(|()| scanner.peek().map_or(Ok(()), |_| Err("nothing after the value".into()))) {
            Ok(()) => Ok(()),
            Err(Problem::Syntax(_)) if self.columns.tolerance.tolerates_value(cell, self.field) => {
                self.truncate(row);
                self.push(row, b"")
            }
            Err(problem) => {
                Err(RecordError::in_column(super::flaw(problem, &scanner, true, self.columns).error, self.field.name()))
            }
        }
    }

    pub fn truncate(&mut self, rows: usize) {
        self.builder.truncate(rows);
    }

    pub fn finish(self) -> Result<ArrayRef> {
        self.builder.finish()
    }
}
