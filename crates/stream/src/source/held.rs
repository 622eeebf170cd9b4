//! A row that `max_time_jump` can judge only by the next row, when that is not in the same morsel.
//!
//! The row is held in its partition's carry, which checkpoints store. It runs as a morsel of its own once the next row
//! has come, or the partition has ended.

use arrow::array::{ArrayRef, new_empty_array};
use arrow::datatypes::Field;
use serde::{Deserialize, Serialize};
use tailrace_common::{Error, Result, types, wire};
use tailrace_plan::source::{BadRow, Decoded, Extent, RowText};

/// A row that waits for the next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldRow {
    pub line: u64,
    /// The columns that the query decodes, by name, as an Arrow IPC stream.
    columns: Vec<u8>,
    /// The row as it was written, if the input is text.
    text: Option<Vec<u8>>,
}

impl HeldRow {
    /// Copies the last good row of a morsel, whose columns are `fields`.
    pub fn last_of(decoded: &Decoded, line: u64, fields: &[&Field]) -> Result<HeldRow> {
        let row = decoded.rows - 1;
        let values = decoded.columns.iter().map(|column| types::decoded(&column.slice(row, 1)));
        let fields = fields.iter().map(|field| (*field).clone().with_nullable(true)).collect();
        let mut columns = vec![];
        wire::write_ipc(&types::named_batch(fields, values.collect::<Result<_>>()?, 1)?, &mut columns)?;
        let text = decoded.text.as_ref().map(|text| {
            let bytes = &text.rows[row].bytes;
            text.bytes[bytes.start as usize..bytes.end as usize].to_vec()
        });
        Ok(HeldRow { line, columns, text })
    }

    /// Returns the row as a morsel. It is a bad row if the query has since been edited to read a column that it lacks.
    pub fn into_morsel(self, fields: &[&Field]) -> Result<Decoded> {
        let batch = wire::read_ipc(self.columns)?;
        let column = |field: &Field| {
            batch.column_by_name(field.name()).filter(|column| column.data_type() == field.data_type()).cloned()
        };
        let extent = Extent { bytes: 0..self.text.as_ref().map_or(0, Vec::len) as u32, line: 0 };
        let text = self.text.map(|bytes| RowText { bytes, rows: vec![extent.clone()], lines: 1 });
        if let Some(columns) = fields.iter().copied().map(column).collect::<Option<Vec<ArrayRef>>>() {
            return Ok(Decoded { columns, rows: 1, text, ..Decoded::default() });
        }
        let error =
            Error::data("the row was waiting for the next under max_time_jump, and the query now reads other columns")
                .hint("run the query as it was until the next row has come");
        Ok(Decoded {
            columns: fields.iter().copied().map(|field| new_empty_array(field.data_type())).collect(),
            text,
            bad: vec![BadRow { position: 0, extent, column: None, error, fatal: false }],
            ..Decoded::default()
        })
    }
}
