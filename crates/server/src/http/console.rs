//! The routes that the console's page calls. They are no part of the public API.
//!
//! The page never gets a whole result. It gets a snapshot of some of its rows, a few times a second.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::Fields;
use serde_json::{Value, json};
use tailrace::frontend::{Outcome, Parsed, Polled};
use tailrace::{Result, Rows};
use tailrace_common::{text, types};

use super::reply::Reply;
use super::response::describe;
use crate::materialized::MaterializedResult;

const REFRESH: Duration = Duration::from_millis(250);
const MAX_ROWS: usize = 1000;
/// The values of one snapshot are truncated so that together they take no more than this.
const MAX_BYTES: usize = 16 << 20;

fn columns(fields: &Fields) -> Value {
    fields.iter().map(|field| json!({ "name": field.name(), "type": types::name(field.data_type()) })).collect()
}

pub fn catalog(reply: &mut Reply) -> Result<()> {
    let relations = reply.session.relations().into_iter();
    let relations =
        relations.map(|relation| json!({ "name": relation.name, "kind": relation.kind.words(), "columns": columns(&relation.fields) }));
    reply.send_json(json!({ "relations": Value::from_iter(relations) }))
}

pub fn activity(began: Instant, reply: &mut Reply) -> Result<()> {
    let mut overview = json!(reply.session.overview());
    overview["seconds"] = began.elapsed().as_secs_f64().into();
    reply.send_json(overview)
}

pub fn check(sql: &str, reply: &mut Reply) -> Result<()> {
    let plan_first = |statements: Vec<Parsed>| match statements.first() {
        Some(first) => reply.session.describe(&first.with_values(Arc::default())?, &[], None).map(drop),
        None => Ok(()),
    };
    let error = Parsed::all(sql).and_then(plan_first).err();
    reply.send_json(json!({ "error": error.as_ref().map(describe) }))
}

pub fn run(sql: &str, reply: &mut Reply) -> Result<()> {
    let mut script = reply.send_pending_events().and_then(|()| reply.session.script(sql, &[]))?;
    while let Some(outcome) = reply.check().map(|()| script.step())? {
        let (command, rows) = match outcome? {
            Outcome::Done { command, rows } => (command, rows),
            Outcome::Rows(rows) => ("SELECT", Some(watch(rows, reply)?)),
        };
        reply.event("done", json!({ "command": command, "rows": rows }))?;
    }
    reply.check_committed()
}

/// The rows of a result that are shown.
enum Shown {
    First(Vec<RecordBatch>),
    Latest(VecDeque<RecordBatch>),
    Updating(MaterializedResult),
}

fn count<'a>(batches: impl IntoIterator<Item = &'a RecordBatch>) -> usize {
    batches.into_iter().map(RecordBatch::num_rows).sum()
}

impl Shown {
    fn take(&mut self, batch: RecordBatch) -> Result<()> {
        match self {
            Shown::Updating(materialized) => materialized.apply(&batch)?,
            Shown::First(all) => all.extend(
                Some(MAX_ROWS - count(&*all))
                    .filter(|room| *room > 0)
                    .map(|room| batch.slice(0, room.min(batch.num_rows()))),
            ),
            Shown::Latest(all) => {
                let mut surplus = (count(&*all) + batch.num_rows()).saturating_sub(MAX_ROWS);
                all.push_back(batch);
                while let Some(first) = all.pop_front_if(|_| surplus > 0) {
                    let dropped = surplus.min(first.num_rows());
                    surplus -= dropped;
                    if dropped < first.num_rows() {
                        all.push_front(first.slice(dropped, first.num_rows() - dropped));
                    }
                }
            }
        }
        Ok(())
    }

    fn cells(&self) -> Result<Vec<Vec<Option<String>>>> {
        let batches = match self {
            Shown::Updating(materialized) => vec![materialized.first(MAX_ROWS)?],
            Shown::First(all) => all.clone(),
            Shown::Latest(all) => all.iter().cloned().collect(),
        };
        let cells = batches.iter().map(|batch| batch.num_rows() * batch.num_columns()).sum::<usize>();
        let max_bytes = (MAX_BYTES / cells.max(1)).max(40);
        let mut rows = vec![];
        for batch in &batches {
            let columns =
                Vec::from_iter(batch.columns().iter().map(|column| (column.logical_nulls(), text::show(column))));
            for row in 0..batch.num_rows() {
                let cells = columns.iter().map(|(nulls, show)| {
                    let mut bytes = nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then(Vec::new)?;
                    show(row, &mut bytes);
                    let ending = if bytes.len() > max_bytes { "…" } else { "" };
                    Some(String::from_utf8_lossy(&bytes[..bytes.len().min(max_bytes)]).into_owned() + ending)
                });
                rows.push(cells.collect());
            }
        }
        Ok(rows)
    }
}

/// Sends snapshots of a result until it ends, and returns its number of rows.
fn watch(mut rows: Rows, reply: &mut Reply) -> Result<u64> {
    let schema = rows.schema();
    let unbounded = rows.is_unbounded();
    let updates = rows.updates();
    let (mut shown, fields) = match (updates, unbounded) {
        (true, _) => (Shown::Updating(MaterializedResult::new(&schema)?), schema.fields()[1..].into()),
        (false, true) => (Shown::Latest(VecDeque::new()), schema.fields().clone()),
        (false, false) => (Shown::First(vec![]), schema.fields().clone()),
    };
    reply.event("columns", json!({ "columns": columns(&fields), "unbounded": unbounded, "updates": updates }))?;
    let mut changes = 0;
    let mut sent = None::<(u64, Instant)>;
    loop {
        let polled = reply.send_pending_events().and_then(|()| rows.poll())?;
        let has_ended = matches!(polled, Polled::End);
        if let Polled::Rows(batch) = polled {
            changes += batch.num_rows() as u64;
            shown.take(batch)?;
        }
        let total = if let Shown::Updating(materialized) = &shown { materialized.count.max(0) as u64 } else { changes };
        // While more changes are ready, the rows may reflect only a part of a commit, so no snapshot is sent.
        let is_due =
            !(updates && rows.has_rows()) && sent.is_none_or(|(then, at)| then != changes && at.elapsed() >= REFRESH);
        if has_ended || is_due {
            reply.event("snapshot", json!({ "rows": shown.cells()?, "total": total, "changes": changes }))?;
            sent = Some((changes, Instant::now()));
        }
        if has_ended {
            return Ok(total);
        }
    }
}
