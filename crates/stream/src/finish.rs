//! The last steps of an output, on the reader's thread: `ORDER BY`, `LIMIT`, and tidying changes.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use arrow::compute::{SortOptions, interleave_record_batch};
use arrow::datatypes::{DataType, Float64Type, Schema, SchemaRef};
use arrow::row::{RowConverter, Rows, SortField};
use tailrace_plan::job::Output;
use tailrace_plan::{Result, types};

const BATCH_ROWS: usize = 8192;

pub struct Finish {
    pub output: Output,
    schema: SchemaRef,
    /// Rows that wait for the end of their epoch, or of the input.
    held: Vec<RecordBatch>,
    held_rows: usize,
}

impl Finish {
    pub fn new(output: Output) -> Finish {
        Finish { schema: Arc::new(Schema::new(output.fields.clone())), output, held: vec![], held_rows: 0 }
    }

    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    /// Whether `LIMIT` has had its rows.
    pub fn is_full(&self) -> bool {
        self.output.limit == Some(0)
    }

    /// Takes rows, which may end their epoch, and gives those that are ready.
    pub fn push(&mut self, batches: Vec<RecordBatch>, ends_epoch: bool) -> Result<Vec<RecordBatch>> {
        let Output { updates, in_input_order, ref order, offset, limit, .. } = self.output;
        let limited = limit.is_some() || offset > 0;
        if self.is_full() || (order.is_empty() && !updates && (in_input_order || !limited)) {
            return self.limit(batches);
        }
        let by_epoch = order.is_empty();
        self.held_rows += batches.iter().map(RecordBatch::num_rows).sum::<usize>();
        self.held.extend(batches);
        if by_epoch && ends_epoch {
            return self.flush();
        }
        if let Some(wanted) = self.wanted().filter(|wanted| self.held_rows / 2 > wanted.saturating_add(BATCH_ROWS)) {
            (self.held, self.held_rows) = (self.sorted()?, wanted);
        }
        Ok(vec![])
    }

    /// Gives all that is held.
    pub fn flush(&mut self) -> Result<Vec<RecordBatch>> {
        let batches = match self.held.is_empty() {
            true => vec![],
            false if self.output.updates => self.consolidated()?,
            false => self.sorted()?,
        };
        (self.held, self.held_rows) = (vec![], 0);
        self.limit(batches)
    }

    fn wanted(&self) -> Option<usize> {
        self.output.limit.map(|limit| limit.saturating_add(self.output.offset))
    }

    /// Groups have no input order to settle ties, so their window's end and their values do.
    fn sorted(&self) -> Result<Vec<RecordBatch>> {
        let options = |descending, nulls_first| SortOptions { descending, nulls_first };
        let asked = self
            .output
            .order
            .iter()
            .filter_map(|key| Some((key.value.as_column()?, options(key.descending, key.nulls_first))));
        let ties = [self.held[0].num_columns() - 1].into_iter().chain(0..self.schema.fields().len());
        let ties = ties.filter(|_| !self.output.in_input_order).map(|column| (column, options(false, false)));
        let encoded = self.encode(&asked.chain(ties).collect::<Vec<_>>())?;
        let mut rows: Vec<(&[u8], (usize, usize))> =
            encoded.iter().map(|row| row.data()).zip(self.positions()).collect();
        if let Some(wanted) = self.wanted().filter(|wanted| *wanted < rows.len()) {
            rows.select_nth_unstable(wanted);
            rows.truncate(wanted);
        }
        rows.sort_unstable();
        self.gather(&rows.into_iter().map(|(_, position)| position).collect::<Vec<_>>())
    }

    /// An epoch's changes, less those that cancel out, with every `-` before every `+`.
    fn consolidated(&self) -> Result<Vec<RecordBatch>> {
        let columns: Vec<_> = (1..self.schema.fields().len()).map(|column| (column, SortOptions::default())).collect();
        let encoded = self.encode(&columns)?;
        let adds = |(batch, row): (usize, usize)| self.held[batch].column(0).as_string::<i32>().value(row) == "+";
        let mut net: HashMap<&[u8], i64> = HashMap::new();
        for (row, position) in encoded.iter().zip(self.positions()) {
            *net.entry(row.data()).or_default() += if adds(position) { 1 } else { -1 };
        }
        let mut kept = vec![];
        for (row, position) in encoded.iter().zip(self.positions()) {
            let sign = if adds(position) { 1 } else { -1 };
            if let Some(left) = net.get_mut(row.data()).filter(|left| left.signum() == sign) {
                *left -= sign;
                kept.push(position);
            }
        }
        kept.sort_by_key(|position| adds(*position));
        self.gather(&kept)
    }

    fn positions(&self) -> impl Iterator<Item = (usize, usize)> {
        self.held.iter().enumerate().flat_map(|(batch, rows)| (0..rows.num_rows()).map(move |row| (batch, row)))
    }

    /// Some columns of the held rows, as bytes that compare as the rows should.
    fn encode(&self, columns: &[(usize, SortOptions)]) -> Result<Rows> {
        let keys = |batch: &RecordBatch| {
            columns.iter().map(|(column, _)| sortable(batch.column(*column))).collect::<Result<Vec<_>>>()
        };
        let field = |(key, (_, options)): (ArrayRef, &(usize, SortOptions))| {
            SortField::new_with_options(key.data_type().clone(), *options)
        };
        let converter =
            RowConverter::new(keys(&self.held[0].slice(0, 0))?.into_iter().zip(columns).map(field).collect())?;
        let mut rows = converter.empty_rows(self.held_rows, 0);
        for batch in &self.held {
            converter.append(&mut rows, &keys(batch)?)?;
        }
        Ok(rows)
    }

    fn gather(&self, positions: &[(usize, usize)]) -> Result<Vec<RecordBatch>> {
        let held: Vec<&RecordBatch> = self.held.iter().collect();
        positions.chunks(BATCH_ROWS).map(|some| Ok(interleave_record_batch(&held, some)?)).collect()
    }

    /// Applies `OFFSET` and `LIMIT`, and leaves only the output's own columns.
    fn limit(&mut self, batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        let mut ready = vec![];
        for batch in batches {
            let skipped = self.output.offset.min(batch.num_rows());
            let rows = (batch.num_rows() - skipped).min(self.output.limit.unwrap_or(usize::MAX));
            (self.output.offset, self.output.limit) =
                (self.output.offset - skipped, self.output.limit.map(|limit| limit - rows));
            if rows > 0 {
                let columns =
                    batch.columns()[..self.schema.fields().len()].iter().map(|column| column.slice(skipped, rows));
                let options = RecordBatchOptions::new().with_row_count(Some(rows)).with_match_field_names(false);
                ready.push(RecordBatch::try_new_with_options(self.schema.clone(), columns.collect(), &options)?);
            }
        }
        Ok(ready)
    }
}

/// Floats with one zero and one NaN, which sorts last.
fn sortable(column: &ArrayRef) -> Result<ArrayRef> {
    if !column.data_type().is_floating() {
        return Ok(column.clone());
    }
    let doubles = types::recast(column, &DataType::Float64)?;
    Ok(Arc::new(
        doubles.as_primitive::<Float64Type>().unary::<_, Float64Type>(|v| if v.is_nan() { f64::NAN } else { v + 0.0 }),
    ))
}
