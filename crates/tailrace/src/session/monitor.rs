//! What the console and the metrics show of an engine.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde::Serialize;
use tailrace_common::text::of_scalar;
use tailrace_expr::ScalarValue;
use tailrace_plan::job::PlanLine;
use tailrace_views::Arrangement;

use super::database::Database;
use crate::catalog::Entry;
use crate::cluster::protocol::NodeStatus;
use crate::runtime::activity::QueryStatus;

/// The queries, arrangements and nodes of an engine at one moment.
#[derive(Serialize)]
#[allow(missing_docs)]
pub struct Overview {
    /// The running queries, and the remembered ones that have failed.
    pub queries: Vec<Running>,
    pub arrangements: Vec<Arranged>,
    pub nodes: Vec<NodeStatus>,
}

/// The status of a query, a background job, or the job of a view.
#[derive(Serialize)]
#[allow(missing_docs)]
pub struct Running {
    pub id: u64,
    pub kind: &'static str,
    pub sql: String,
    pub age_seconds: f64,
    pub rows_in: u64,
    pub late_rows: u64,
    pub rejected_rows: u64,
    pub memory_bytes: u64,
    pub spilled_bytes: u64,
    pub watermark: Option<String>,
    /// How far the watermark is behind the clock.
    pub watermark_lag_seconds: Option<f64>,
    pub error: Option<String>,
    steps: Vec<StepStatus>,
}

#[derive(Serialize)]
struct StepStatus {
    text: String,
    rows_in: Option<u64>,
    rows_out: Option<u64>,
    memory_bytes: Option<u64>,
    notes: Vec<String>,
}

/// The size and the readers of an arrangement.
#[derive(Serialize)]
#[allow(missing_docs)]
pub struct Arranged {
    pub id: u64,
    pub name: String,
    pub key: String,
    pub rows: u64,
    pub bytes: u64,
    /// The views and indexes whose rows come through the arrangement.
    pub readers: Vec<String>,
}

fn step(PlanLine { text, metrics }: &PlanLine) -> StepStatus {
    let (rows_in, rows_out) = metrics.as_ref().map(|metrics| metrics.rows()).unzip();
    let (memory_bytes, notes) = metrics.as_ref().map(|metrics| (metrics.bytes().0, metrics.choices())).unzip();
    StepStatus { text: text.clone(), rows_in, rows_out, memory_bytes, notes: notes.unwrap_or_default() }
}

fn running(query: &Arc<QueryStatus>) -> Running {
    let execution = query.execution.lock().upgrade();
    let (memory_bytes, spilled_bytes) = query.bytes();
    let micros = execution.and_then(|execution| i64::try_from(execution.watermark_nanos()?.div_euclid(1000)).ok());
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Running {
        id: query.id,
        kind: query.kind.name(),
        sql: query.sql.clone(),
        age_seconds: query.began.elapsed().as_secs_f64(),
        rows_in: query.report.rows_read.load(Relaxed),
        late_rows: query.report.late_rows(),
        rejected_rows: query.report.rejected_rows(),
        memory_bytes,
        spilled_bytes,
        watermark: micros.map(|micros| of_scalar(&ScalarValue::TimestampMicrosecond(Some(micros), None))),
        watermark_lag_seconds: micros.map(|micros| now.as_secs_f64() - micros as f64 / 1e6),
        error: query.failure.lock().as_ref().map(|error| error.message().into()),
        steps: query.steps.lock().iter().map(step).collect(),
    }
}

pub fn overview(database: &Database) -> Overview {
    let entries = database.catalog.lock().entries();
    let views = &database.runtime.views;
    let parts = |entry: &Arc<Entry>| {
        Some((entry.name.clone(), Vec::from_iter(entry.arrangement()?.parts().map(|part| part.id))))
    };
    let read = Vec::from_iter(entries.iter().filter_map(parts));
    let arrangements = arrangements(database).into_iter().map(|arrangement| Arranged {
        id: arrangement.id,
        name: arrangement.name.clone(),
        key: arrangement.key_names(),
        rows: views.rows(arrangement.id).unwrap_or(0),
        bytes: views.measure(arrangement.id).unwrap_or(0),
        readers: read
            .iter()
            .filter(|(name, parts)| *name != arrangement.name && parts.contains(&arrangement.id))
            .map(|(name, _)| name.clone())
            .collect(),
    });
    Overview {
        queries: database.runtime.activity.listed().iter().map(running).collect(),
        arrangements: arrangements.collect(),
        nodes: nodes(database),
    }
}

/// Returns every arrangement, once it has the latest commits or a moment has passed.
pub fn arrangements(database: &Database) -> Vec<Arc<Arrangement>> {
    const PATIENCE: Duration = Duration::from_secs(1);
    let (views, began) = (&database.runtime.views, Instant::now());
    while views.is_behind(None) && began.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(1));
    }
    views.arrangements()
}

/// Returns the status of this process, and of its followers.
pub fn nodes(database: &Database) -> Vec<NodeStatus> {
    let runtime = &database.runtime;
    let leader = database.runtime.workers.leader.as_ref();
    let others = leader.map_or(vec![], |leader| leader.status());
    let rows_in = runtime.activity.progress().rows_in.saturating_sub(others.iter().map(|node| node.rows_in).sum());
    let local =
        NodeStatus::new(leader.map(|leader| &*leader.monitor), runtime.workers.threads(), rows_in, &runtime.memory);
    [vec![local], others].concat()
}
