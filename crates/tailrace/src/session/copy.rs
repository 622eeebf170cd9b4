//! Writes the rows that a front end gives as batches or as the bytes of a file.

use std::sync::atomic::Ordering::Relaxed;

use arrow::array::RecordBatch;
use arrow::datatypes::{Fields, SchemaRef};
use tailrace_common::Result;
use tailrace_plan::node::Plan;

use super::state::SessionState;
use crate::dml::insert::plan_copy;
use crate::dml::upload::{NAME, Upload};
use crate::dml::write::write;
use crate::query::launcher::Launcher;
use crate::query::resolver::Namespace;
use crate::runtime::context::StatementContext;
use crate::stack::with_large_stack;

/// Inserts rows into some `columns` of a table, or into all if none is named. Returns the number of rows.
pub fn load(
    session: &SessionState,
    table: &str,
    columns: &[String],
    rows: Plan,
    context: &StatementContext,
) -> Result<u64> {
    let (rows, target) = plan_copy(session.entry(table)?, columns, rows, context)?;
    let transaction = session.transaction();
    write(vec![rows], vec![target], Launcher::within(context, session.within(&transaction)), &transaction)
}

/// Runs [`load`] as a statement of its own. `rows` returns the names of the columns, and the plan of the rows.
fn copy(
    session: &SessionState,
    table: &str,
    rows: impl FnOnce(&StatementContext) -> Result<(Vec<String>, Plan)>,
) -> Result<u64> {
    session.interrupt().store(false, Relaxed);
    let copy = || {
        session.admit(true)?;
        let context = session.context(&format!("COPY {table}"), &session.notifier());
        let (columns, rows) = rows(&context)?;
        load(session, table, &columns, rows, &context)
    };
    with_large_stack(copy).inspect_err(|_| session.fail())
}

/// Inserts batches into some `columns` of a table, or into all if none is named, as one statement.
pub fn insert(
    session: &SessionState,
    table: &str,
    columns: Vec<String>,
    schema: &SchemaRef,
    batches: Vec<RecordBatch>,
) -> Result<u64> {
    copy(session, table, |_| Ok((columns, session.batches(NAME, schema, batches)?)))
}

/// Inserts the rows of a file, as one statement. Its columns are matched by name, and the table must have every one.
pub fn upload(session: &SessionState, table: &str, format: &str, bytes: &[u8]) -> Result<u64> {
    let upload = Upload::new(format, bytes)?;
    let entry = session.entry(table)?;
    let columns = entry.columns()?;
    if upload.is_empty {
        return Ok(0);
    }
    copy(session, table, |context| upload.rows_for(columns, context)).map_err(|error| upload.renamed(error))
}

/// Reads JSON objects into batches, with the columns `fields`, or else with inferred ones.
pub fn decode(session: &SessionState, json: &[u8], fields: Option<Fields>) -> Result<(SchemaRef, Vec<RecordBatch>)> {
    let upload = Upload::new("json", json)?;
    let context = session.context(NAME, &session.notifier());
    with_large_stack(|| upload.decode(fields, &context)).map_err(|error| upload.renamed(error))
}
