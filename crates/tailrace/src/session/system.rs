//! The `system` tables, and `SHOW`.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use tailrace_common::{Error, Result};
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::source::memory::Batches;
use tailrace_plan::source::{Partition, ScanRequest, Source, Table};

use super::database::Database;
use super::monitor;
use crate::catalog::{Body, Entry, Kind, SYSTEM_TABLES};

fn text<T>(rows: &[T], value: impl Fn(&T) -> Option<String>) -> ArrayRef {
    Arc::new(rows.iter().map(value).collect::<StringArray>())
}

fn number<T>(rows: &[T], value: impl Fn(&T) -> Option<u64>) -> ArrayRef {
    Arc::new(rows.iter().map(|row| value(row).map(|number| number as i64)).collect::<Int64Array>())
}

fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter_with_nullable(columns.map(|(name, values)| (name, values, true)))?)
}

/// Returns a batch whose columns are all text.
pub fn texts<const N: usize>(names: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<RecordBatch> {
    let rows = Vec::from_iter(rows);
    batch::<N>(std::array::from_fn(|column| (names[column], text(&rows, |row| Some(row[column].clone())))))
}

/// Returns a scan of the system table that is called `name`, if there is one.
pub fn table(name: &str, database: &Arc<Database>) -> Option<Result<Plan>> {
    let read =
        [arrangements, nodes, queries, rejects, sources][SYSTEM_TABLES.iter().position(|known| *known == name)?];
    let source = Arc::new(SystemSource { read, database: Arc::downgrade(database) });
    Some(read(database).map(|now| Plan::scan(Table::new(name, now.schema().fields().clone(), source).into())))
}

/// The source of a system table, whose rows are computed each time that it is opened.
struct SystemSource {
    read: fn(&Database) -> Result<RecordBatch>,
    database: Weak<Database>,
}

impl Source for SystemSource {
    fn open(&self, request: &ScanRequest) -> Result<Vec<Box<dyn Partition>>> {
        let now = (self.read)(&*self.database.upgrade().ok_or_else(Error::interrupted)?)?;
        Batches::new("a system table", now.schema().fields().clone(), vec![now]).open(request)
    }

    fn size_bytes(&self) -> Option<u64> {
        Some(0)
    }
}

/// Returns the result of a `SHOW` in a session that sees these `entries`.
pub fn show(what: &str, database: &Database, entries: Vec<Arc<Entry>>) -> Result<RecordBatch> {
    let listed = |kinds: &[Kind]| {
        let row = |entry: &Arc<Entry>| {
            Some([entry.name.clone(), entry.kind().filter(|kind| kinds.contains(kind))?.words().into()])
        };
        texts(["name", "kind"], entries.iter().filter_map(row))
    };
    let index = |entry: &Arc<Entry>| {
        let Body::Index(arrangement, of) = &entry.body else { return None };
        Some([entry.name.clone(), entries.iter().find(|other| other.id == *of)?.name.clone(), arrangement.key_names()])
    };
    match what {
        "tables" => listed(&[Kind::Table, Kind::Stream, Kind::External]),
        "views" => listed(&[Kind::View, Kind::MaterializedView]),
        "indexes" => texts(["name", "table", "key"], entries.iter().filter_map(index)),
        "queries" => queries(database),
        _ => Err(Error::query(format!("there is no SHOW {what}"))
            .suggest(what, ["TABLES", "VIEWS", "INDEXES", "QUERIES"])
            .coded("42704")
            .near(what)),
    }
}

fn arrangements(database: &Database) -> Result<RecordBatch> {
    let (views, all) = (&database.runtime.views, monitor::arrangements(database));
    batch([
        ("id", number(&all, |arrangement| Some(arrangement.id))),
        ("name", text(&all, |arrangement| Some(arrangement.name.clone()))),
        ("key", text(&all, |arrangement| Some(arrangement.key_names()))),
        ("rows", number(&all, |arrangement| views.rows(arrangement.id))),
        ("bytes", number(&all, |arrangement| views.measure(arrangement.id))),
        ("readers", number(&all, |arrangement| Some(Arc::strong_count(arrangement) as u64 - 1))),
    ])
}

fn nodes(database: &Database) -> Result<RecordBatch> {
    let all = monitor::nodes(database);
    batch([
        ("node", number(&all, |node| Some(node.node as u64))),
        ("address", text(&all, |node| node.address.clone())),
        ("threads", number(&all, |node| Some(node.threads as u64))),
        ("simd", text(&all, |node| Some(node.simd.clone()))),
        ("rows_in", number(&all, |node| Some(node.rows_in))),
        ("memory_bytes", number(&all, |node| Some(node.memory_bytes))),
        ("sent_bytes", number(&all, |node| Some(node.sent_bytes))),
        ("received_bytes", number(&all, |node| Some(node.received_bytes))),
    ])
}

fn queries(database: &Database) -> Result<RecordBatch> {
    let all = database.runtime.activity.listed();
    batch([
        ("id", number(&all, |query| Some(query.id))),
        ("kind", text(&all, |query| Some(query.kind.name().into()))),
        (
            "age_seconds",
            Arc::new(Float64Array::from_iter_values(
                all.iter().map(|query| query.began.elapsed().as_millis() as f64 / 1000.0),
            )),
        ),
        ("rows_in", number(&all, |query| Some(query.report.rows_read.load(Relaxed)))),
        ("rows_rejected", number(&all, |query| Some(query.report.rejected_rows()))),
        ("error", text(&all, |query| query.failure.lock().as_ref().map(|error| error.message().into()))),
        ("sql", text(&all, |query| Some(query.sql.clone()))),
        ("memory_bytes", number(&all, |query| Some(query.bytes().0))),
        ("spilled_bytes", number(&all, |query| Some(query.bytes().1))),
        ("plan", text(&all, |query| Some(query.analysed().join("\n")).filter(|plan| !plan.is_empty()))),
    ])
}

fn rejects(database: &Database) -> Result<RecordBatch> {
    let queries = database.runtime.activity.queries().concat();
    let all = Vec::from_iter(
        queries.iter().flat_map(|query| query.report.tallies().into_iter().map(move |tally| (query, tally))),
    );
    batch([
        ("query_id", number(&all, |(query, _)| Some(query.id))),
        ("reason", text(&all, |(_, (reason, ..))| Some((*reason).into()))),
        ("rows", number(&all, |(_, (_, rows, _))| Some(*rows))),
        ("first", text(&all, |(_, (.., first))| Some(first.clone()))),
        ("sql", text(&all, |(query, _)| Some(query.sql.clone()))),
    ])
}

fn sources(database: &Database) -> Result<RecordBatch> {
    let mut all = database.catalog.lock().entries();
    all.retain(|entry| matches!(entry.body, Body::External(_) | Body::Stream(..)));
    let stream = |entry: &Entry| if let Body::Stream(stream, _) = &entry.body { Some(stream.clone()) } else { None };
    let has_watermark =
        |entry: &Entry| entry.plan.any(&|plan| matches!(&plan.node, Node::Scan(table, _) if table.watermark.is_some()));
    let flags = |flag: &dyn Fn(&Entry) -> bool| {
        Arc::new(all.iter().map(|entry| Some(flag(entry))).collect::<arrow::array::BooleanArray>()) as ArrayRef
    };
    batch([
        ("name", text(&all, |entry| Some(entry.name.clone()))),
        ("kind", text(&all, |entry| Some(if stream(entry).is_some() { "stream" } else { "external table" }.into()))),
        ("is_endless", flags(&|entry| entry.plan.is_unbounded())),
        ("has_watermark", flags(&has_watermark)),
        ("rows", number(&all, |entry| Some(stream(entry)?.rows()))),
        ("readers", number(&all, |entry| Some(stream(entry)?.readers() as u64))),
    ])
}
