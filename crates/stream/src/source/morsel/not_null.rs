//! Enforces `NOT NULL` on an input. A row that breaks it is a bad row, and does not move the watermark.

use arrow::array::{Array, AsArray};
use tailrace_common::{Error, Result};
use tailrace_exec::batch::Batch;
use tailrace_exec::stages::StageContext;
use tailrace_expr::constraints::null_violation;

use crate::source::scan::ScanContext;

/// Drops the rows of a decoded morsel that have a NULL in a `NOT NULL` column, and records them as failed.
pub fn enforce(batch: Batch, scan: &ScanContext, stage_context: &mut StageContext) -> Result<Batch> {
    let table = &scan.table;
    if table.not_null.columns.is_empty() || batch.rows == 0 {
        return Ok(batch);
    }
    let values = |wanted: usize| {
        let found = scan.columns.iter().find(|(column, _)| *column == wanted);
        batch.column(found.ok_or_else(|| Error::internal("a column that is NOT NULL was not read"))?.1)
    };
    let removals = table.not_null.unless.map(values).transpose()?.map(|removals| removals.as_boolean());
    let mut failures = vec![];
    for column in &table.not_null.columns {
        let Some(nulls) = values(*column)?.logical_nulls().filter(|nulls| nulls.null_count() > 0) else { continue };
        let error = null_violation(&table.name, table.fields[*column].name())
            .hint("to take such rows, leave NOT NULL out of the table's declaration");
        let is_bad = |row: &usize| nulls.is_null(*row) && !removals.is_some_and(|removals| removals.value(*row));
        failures.extend((0..batch.rows).filter(is_bad).map(|row| (row, error.clone())));
    }
    failures.sort_by_key(|(row, _)| *row);
    failures.dedup_by_key(|(row, _)| *row);
    let rows = Vec::from_iter(failures.iter().map(|(row, _)| *row));
    stage_context.note_failures(&batch, failures);
    batch.without(rows)
}
