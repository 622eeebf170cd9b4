//! Raw lines: each line that is not blank is a row with one column.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields};
use tailrace_common::text::{ColumnReader, Spelling};
use tailrace_common::{Error, Result};

use super::rows::{RecordError, lines};
use super::{Decoder, Layout, Sample, TextColumns};

pub struct Raw {
    pub start: usize,
    pub newline: u8,
}

/// Returns the table's one column, which is named `line` unless it is declared.
pub fn fields(declared: &Fields) -> Result<Fields> {
    match &declared[..] {
        [] => Ok(vec![Field::new("line", DataType::Utf8, true)].into()),
        [only] if matches!(only.data_type(), DataType::Utf8 | DataType::Binary) => Ok(declared.clone()),
        _ => Err(Error::query("a table of raw lines has one stored column, of TEXT or BYTES")
            .hint("compute the others from it: status AS regexp_extract(line, ...)")),
    }
}

impl Layout for Raw {
    fn start(&self) -> usize {
        self.start
    }

    fn newline(&self) -> u8 {
        self.newline
    }

    fn sample(&self, _: &[u8], _: Option<u64>, sample: &mut Sample) {
        sample.rows = usize::MAX / 2;
    }

    fn decoder(&self, columns: Arc<TextColumns>, _: &dyn Fn(String)) -> Result<Box<Decoder>> {
        let newline = self.newline;
        let ty = columns.fields.first().map(|(field, _)| field.data_type().clone());
        Ok(Box::new(move |bytes, start, rows| {
            let mut column = ty.as_ref().map(|ty| ColumnReader::new(ty, Spelling::default(), 0));
            for range in lines(bytes, start, newline) {
                let line = &bytes[range.clone()];
                if ty == Some(DataType::Utf8) && !rows.allows(line) {
                    rows.add(range, Err(RecordError::not_utf8().into()));
                } else if !line.trim_ascii().is_empty() {
                    column.as_mut().and_then(|column| column.push(line));
                    rows.add(range, Ok(()));
                }
                rows.line += 1;
            }
            column.into_iter().map(ColumnReader::finish).collect()
        }))
    }
}
