//! Opens tables whose rows are outside the engine.

use std::sync::Arc;

use arrow::datatypes::Fields;
use tailrace_common::Result;
use tailrace_connectors::{Declaration, Options, connect};
use tailrace_plan::source::{ColumnSearch, ScanFilter, Table};

use crate::runtime::context::{StatementContext, deduplicated};

/// Opens the table that `options` describe, and infers its columns if `fields` is `None`. Also returns true if its
/// rows are a changelog.
pub fn open(name: &str, fields: Option<Fields>, options: Options, context: &StatementContext) -> Result<(Table, bool)> {
    let access = context.access.clone();
    let connection = connect(Declaration {
        fields,
        options,
        zone: context.settings.zone,
        interrupt: context.interrupt().clone(),
        notify: deduplicated(context.guard.warn.clone()),
        allows: Arc::new(move |path: &std::path::Path| access.allows(path)),
    })?;
    let table = Table { policy: connection.policy, ..Table::new(name, connection.fields, connection.source) };
    Ok((table, connection.is_changelog))
}

/// Returns a table whose columns were inferred with all that its files have, if it ends and can be read twice.
pub fn completed(table: &Table, first_rows: Option<usize>, context: &StatementContext) -> Result<Table> {
    completed_within(table, first_rows, &ScanFilter::default(), context)
}

/// Completes a table as [`completed`] does, but searches only the partition folders that a filter passes.
pub fn completed_within(
    table: &Table,
    first_rows: Option<usize>,
    filter: &ScanFilter,
    context: &StatementContext,
) -> Result<Table> {
    let search =
        ColumnSearch { threads: context.runtime.workers.threads(), first_rows, filter, interrupt: context.interrupt() };
    let can_search = table.source.is_repeatable() && !table.source.is_unbounded();
    Ok(match can_search.then(|| table.source.with_all_columns(&search)).transpose()?.flatten() {
        Some((fields, source)) => Table { fields, source, ..table.clone() },
        None => table.clone(),
    })
}
