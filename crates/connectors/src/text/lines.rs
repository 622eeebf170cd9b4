//! JSON lines that come in pieces, and from no file. The first piece that has a row settles how they are spelt.

use std::sync::{Arc, OnceLock};

use arrow::array::new_empty_array;
use arrow::datatypes::Fields;
use tailrace_plan::Result;
use tailrace_plan::source::{Decoded, Request, RowText};

use super::json::Json;
use super::rows::Rows;
use super::{Columns, Layout, Sample, Settings, Table};
use crate::format::FileFormat;
use crate::infer::{Hints, SAMPLE_ROWS};

pub struct Lines {
    table: Table,
    request: Request,
    columns: OnceLock<Result<Arc<Columns>>>,
}

impl Lines {
    /// The request's columns are among `fields`.
    pub fn new(fields: Fields, hints: Hints, request: Request) -> Lines {
        let (encoding, delimiter, header, skip_lines, follows, starts_at_end) = Default::default();
        let settings = Settings { hints, encoding, delimiter, header, skip_lines, follows, starts_at_end };
        let (format, readings) = (FileFormat::Json.into(), OnceLock::new());
        let table = Table { settings, format, fields, inferred: false, comma_likely: false, readings };
        Lines { table, request, columns: OnceLock::new() }
    }

    fn settle(&self, bytes: &[u8]) -> Result<Arc<Columns>> {
        let mut sample = Sample::new(&self.table);
        sample.most_rows = SAMPLE_ROWS;
        Json::LINES.sample(bytes, None, &mut sample);
        let readings = sample.readings(&self.table);
        let columns = || self.table.columns(&readings, &self.request);
        if sample.rows == 0 { columns() } else { self.columns.get_or_init(columns).clone() }
    }

    /// Each row's extent has the number of its line, from 0.
    pub fn decode(&self, bytes: Vec<u8>) -> Result<Decoded> {
        let mut rows = Rows { is_utf8: simdutf8::basic::from_utf8(&bytes).is_ok(), ..Rows::default() };
        let columns = match self.columns.get() {
            _ if bytes.is_empty() => {
                self.request.columns.iter().map(|own| new_empty_array(self.table.fields[*own].data_type())).collect()
            }
            Some(columns) => Json::LINES.decode(&*columns.clone()?, &bytes, 0, &mut rows)?,
            None => Json::LINES.decode(&*self.settle(&bytes)?, &bytes, 0, &mut rows)?,
        };
        let (count, text) = (rows.good.len(), Some(RowText { bytes, rows: rows.good, lines: rows.line.into() }));
        Ok(Decoded { columns, rows: count, text, bad: rows.bad, ..Decoded::default() })
    }
}
