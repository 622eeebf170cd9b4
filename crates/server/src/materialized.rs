//! Keeps the current rows of a result that updates, by applying its changelog.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef};
use arrow::row::{OwnedRow, RowConverter, SortField};
use tailrace::{Error, Result};
use tailrace_common::types;

/// The most distinct rows that a result may have.
const MAX_ROWS: usize = 1_000_000;

/// The rows that result from all the changes so far.
pub struct MaterializedResult {
    /// The result's columns, without the changelog's `op`.
    schema: SchemaRef,
    converter: RowConverter,
    /// The distinct rows in the order of their values, each with its multiplicity.
    rows: BTreeMap<OwnedRow, i64>,
    /// The number of rows, with duplicates.
    pub count: i64,
}

impl MaterializedResult {
    /// Returns an empty result for a changelog with these columns.
    pub fn new(changelog: &Schema) -> Result<MaterializedResult> {
        let schema = Arc::new(Schema::new(&changelog.fields()[1..]));
        let order = schema.fields().iter().map(|field| SortField::new(field.data_type().clone()));
        Ok(MaterializedResult {
            converter: RowConverter::new(order.collect())?,
            schema,
            rows: BTreeMap::new(),
            count: 0,
        })
    }

    /// Applies a batch of the changelog.
    pub fn apply(&mut self, changes: &RecordBatch) -> Result<()> {
        let columns: Vec<ArrayRef> = changes.columns().iter().map(types::decoded).collect::<Result<_>>()?;
        for (op, row) in columns[0].as_string::<i32>().iter().zip(&self.converter.convert_columns(&columns[1..])?) {
            let change = if op == Some("-") { -1 } else { 1 };
            self.count += change;
            match self.rows.entry(row.owned()) {
                Entry::Occupied(times) if *times.get() + change == 0 => _ = times.remove(),
                entry => *entry.or_default() += change,
            }
        }
        if self.rows.len() > MAX_ROWS {
            return Err(Error::query(format!("the result has more than {MAX_ROWS} rows, too many to draw in place"))
                .hint("add a WHERE, or print the changes as CSV"));
        }
        Ok(())
    }

    /// Returns the first rows, in the order of their values.
    pub fn first(&self, max_rows: usize) -> Result<RecordBatch> {
        let all = self.rows.iter().flat_map(|(row, times)| (0..*times).map(|_| row.row()));
        Ok(RecordBatch::try_new(self.schema.clone(), self.converter.convert_rows(all.take(max_rows))?)?)
    }
}
