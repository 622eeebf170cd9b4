//! Reads JSON lines that come in pieces, and not from a file. The first piece that has a value in a column settles how
//! that column is spelt.

use std::sync::Arc;

use arrow::array::new_empty_array;
use arrow::datatypes::Fields;
use parking_lot::Mutex;
use tailrace_common::Result;
use tailrace_common::text::time::EpochUnit;
use tailrace_plan::source::{Decoded, RowText, ScanRequest};

use super::json::Json;
use super::rows::RowOutcomes;
use super::{Layout, Sample, TextColumns, TextOptions, TextTable};
use crate::formats::FileFormat;
use crate::formats::infer::{Hints, Reading};

pub struct Lines {
    table: TextTable,
    request: ScanRequest,
    settled: Mutex<Settled>,
}

struct Settled {
    /// How each column is read, once it has had a value.
    readings: Vec<Option<Reading>>,
    /// How rows are read, once there has been one.
    columns: Option<Arc<TextColumns>>,
}

impl Lines {
    /// Prepares to read a request's columns, which are among `fields`.
    pub fn new(fields: Fields, hints: Hints, request: ScanRequest) -> Lines {
        let table = TextTable::new(TextOptions::plain(hints), Some(FileFormat::Json), fields);
        let settled = Settled { readings: vec![None; table.fields.len()], columns: None }.into();
        Lines { table, request, settled }
    }

    /// Returns the unit of the numbers in a column of times, once the column's first values have settled that.
    pub fn epoch_unit(&self, column: usize) -> Option<EpochUnit> {
        self.settled.lock().readings[column].as_ref()?.spelling.unit
    }

    /// Settles the columns that have their first values in a piece.
    fn settle(&self, bytes: &[u8]) -> Result<Arc<TextColumns>> {
        let mut sample = Sample::new(&self.table);
        sample.most_rows = usize::MAX;
        Json::LINES.sample(bytes, None, &mut sample);
        let mut readings = sample.readings(&self.table);
        let mut settled = self.settled.lock();
        for ((reading, known), field) in readings.iter_mut().zip(&mut settled.readings).zip(&self.table.fields) {
            let position = sample.columns.find(field.name());
            if known.is_some() || position.is_some_and(|at| !sample.columns.shape(at).scalars.is_empty()) {
                *reading = known.get_or_insert_with(|| reading.clone()).clone();
            }
        }
        let columns = self.table.columns(&readings, &self.request)?;
        if sample.rows > 0 {
            settled.columns = Some(columns.clone());
        }
        Ok(columns)
    }

    /// Decodes a piece. Each row's extent has the number of its line, counted from 0.
    pub fn decode(&self, bytes: Vec<u8>) -> Result<Decoded> {
        let is_utf8 = simdutf8::basic::from_utf8(&bytes).is_ok();
        let decode = |columns: &TextColumns| {
            let mut rows = RowOutcomes { is_utf8, ..RowOutcomes::default() };
            Json::LINES.decode(columns, &bytes, 0, &mut rows).map(|arrays| (arrays, rows))
        };
        let (known, is_final) = {
            let settled = self.settled.lock();
            let mut unsettled = self.request.columns.iter().filter(|column| settled.readings[**column].is_none());
            let is_final = unsettled.clone().next().is_none();
            // Under `ignore-parse-errors`, no bad row would tell of a time's first value.
            let must_look = self.table.settings.hints.ignores_parse_errors
                && unsettled.any(|column| self.table.fields[*column].data_type().is_temporal());
            (settled.columns.clone().filter(|_| !must_look), is_final)
        };
        let (columns, rows) = match known.map(|columns| decode(&columns)).transpose()? {
            _ if bytes.is_empty() => {
                let empty = |column: &usize| new_empty_array(self.table.fields[*column].data_type());
                (self.request.columns.iter().map(empty).collect(), RowOutcomes::default())
            }
            // A row may be bad only because it has the first value of a column, such as a time that is a number.
            Some((arrays, rows)) if is_final || rows.bad.is_empty() => (arrays, rows),
            _ => decode(&*self.settle(&bytes)?)?,
        };
        let count = rows.good.len();
        let text = Some(RowText { bytes, rows: rows.good, lines: rows.line.into() });
        Ok(Decoded { columns, rows: count, text, bad: rows.bad, ..Decoded::default() })
    }
}
