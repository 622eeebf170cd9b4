//! Tracks the running queries, and the rows that they have read and rejected.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use tailrace_common::Error;
use tailrace_plan::job::PlanLine;
use tailrace_plan::source::Notify;
use tailrace_stream::{Execution, Report};

/// The number of ended queries that are remembered because they failed or rejected rows.
const MOST_REMEMBERED: usize = 100;

/// What an engine's statements have done so far.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Progress {
    /// The number of rows that have been read from tables.
    pub rows_in: u64,
    /// The number of rows that have been returned as results or written.
    pub rows_out: u64,
    /// The number of rows that were late, had no time, or were skipped.
    pub rows_rejected: u64,
    /// How much of its input the latest running statement has read, if the size is known.
    pub fraction: Option<f64>,
}

impl Progress {
    fn with(self, report: &Report) -> Progress {
        Progress {
            rows_in: self.rows_in + report.rows_read.load(Relaxed),
            rows_rejected: self.rows_rejected + report.rejected_rows(),
            ..self
        }
    }
}

/// The reason why a query runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QueryKind {
    /// A session waits for the query.
    Query,
    /// The query is a background job.
    Job,
    /// The query feeds a view.
    View,
}

impl QueryKind {
    pub fn name(self) -> &'static str {
        ["query", "job", "view"][self as usize]
    }
}

pub struct QueryStatus {
    pub id: u64,
    pub kind: QueryKind,
    pub sql: String,
    pub began: Instant,
    pub report: Arc<Report>,
    pub interrupt: Arc<AtomicBool>,
    pub failure: Mutex<Option<Error>>,
    /// The steps of the jobs that the query has started.
    pub steps: Mutex<Vec<PlanLine>>,
    /// The last job that the query has started.
    pub execution: Mutex<Weak<Execution>>,
    pub has_ended: AtomicBool,
}

impl QueryStatus {
    /// Returns the query's steps, each with its metrics so far.
    pub fn analysed(&self) -> Vec<String> {
        self.steps.lock().iter().flat_map(PlanLine::analysed).collect()
    }

    /// Returns the bytes that the query's steps hold in memory, and the bytes that they have spilled.
    pub fn bytes(&self) -> (u64, u64) {
        let add = |(held, spilled), (bytes, written)| (held + bytes, spilled + written);
        self.steps.lock().iter().filter_map(|line| Some(line.metrics.as_ref()?.bytes())).fold((0, 0), add)
    }
}

#[derive(Default)]
pub struct Activity {
    pub rows_out: AtomicU64,
    queries: Mutex<Queries>,
}

#[derive(Default)]
struct Queries {
    last_id: u64,
    totals: Progress,
    running: Vec<Arc<QueryStatus>>,
    ended: VecDeque<Arc<QueryStatus>>,
}

/// Lists a query as running until it is dropped. However the query ends, the user is then told of the rows that it
/// rejected.
pub struct QueryGuard {
    pub query: Arc<QueryStatus>,
    activity: Arc<Activity>,
    pub warn: Notify,
}

impl Activity {
    /// Keeps new queries from getting any id up to `id`, which a stored job has.
    pub fn reserve(&self, id: u64) {
        let last = &mut self.queries.lock().last_id;
        *last = id.max(*last);
    }

    /// Registers a running query, with a reserved `id` or else with the next.
    pub fn open(
        self: &Arc<Self>,
        kind: QueryKind,
        id: Option<u64>,
        sql: &str,
        interrupt: Arc<AtomicBool>,
        warn: Notify,
    ) -> QueryGuard {
        const MOST_BYTES: usize = 2000;
        let mut queries = self.queries.lock();
        let sql = sql[..sql.floor_char_boundary(MOST_BYTES)].into();
        queries.last_id += u64::from(id.is_none());
        let id = id.unwrap_or(queries.last_id);
        let began = Instant::now();
        let (report, failure, steps, execution, has_ended) = Default::default();
        let query = queries
            .running
            .push_mut(Arc::new(QueryStatus {
                id,
                kind,
                sql,
                began,
                report,
                interrupt,
                failure,
                steps,
                execution,
                has_ended,
            }))
            .clone();
        QueryGuard { query, activity: self.clone(), warn }
    }

    pub fn progress(&self) -> Progress {
        let queries = self.queries.lock();
        let latest = queries.running.iter().rfind(|query| query.kind == QueryKind::Query);
        Progress {
            rows_out: self.rows_out.load(Relaxed),
            fraction: latest.and_then(|query| query.report.fraction_read()),
            ..queries.running.iter().fold(queries.totals, |totals, query| totals.with(&query.report))
        }
    }

    /// Returns the running queries, and the remembered ones that have failed.
    pub fn listed(&self) -> Vec<Arc<QueryStatus>> {
        let [running, ended] = self.queries();
        running.into_iter().chain(ended.into_iter().filter(|query| query.failure.lock().is_some())).collect()
    }

    /// Returns the running queries, and the ended ones that are remembered.
    pub fn queries(&self) -> [Vec<Arc<QueryStatus>>; 2] {
        let queries = self.queries.lock();
        [queries.running.clone(), queries.ended.iter().cloned().collect()]
    }
}

impl Drop for QueryGuard {
    fn drop(&mut self) {
        let mut queries = self.activity.queries.lock();
        let warnings = self.query.report.warnings();
        queries.running.retain(|query| query.id != self.query.id);
        queries.totals = queries.totals.with(&self.query.report);
        if !warnings.is_empty() || self.query.failure.lock().is_some() {
            queries.ended.push_back(self.query.clone());
            let surplus = queries.ended.len().saturating_sub(MOST_REMEMBERED);
            queries.ended.drain(..surplus);
        }
        drop(queries);
        warnings.into_iter().for_each(|warning| (self.warn)(warning));
        self.query.has_ended.store(true, Release);
    }
}
