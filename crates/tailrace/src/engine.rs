//! The engine: a session, and the workers that run its queries.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, SchemaRef};
use parking_lot::Mutex;
use tailrace_plan::error::Printable;
use tailrace_plan::memory::Batches;
use tailrace_plan::node::Plan;
use tailrace_plan::source::Notify;
use tailrace_plan::{Error, Result, types};
use tailrace_sql::Located;
use tailrace_stream::{Options, Report};

use crate::catalog::Entry;
use crate::rows::Rows;
use crate::run::{self, Run};
use crate::statement::{Action, Session};
use crate::workers::Workers;

const MAX_THREADS: usize = 1024;

/// Runs `work` on a stack that is large enough for SQL that nests as deeply as the limits allow.
fn with_large_stack<T>(work: impl FnOnce() -> T) -> T {
    const STACK_BYTES: usize = 256 << 20;
    stacker::grow(STACK_BYTES, work)
}

/// Runs SQL. Its clones share its tables, settings and threads.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub workers: Workers,
    pub session: Mutex<Session>,
    pub interrupt: Arc<AtomicBool>,
    pub rejects_files: Mutex<HashSet<PathBuf>>,
    pub rows_out: AtomicU64,
    on_warning: Mutex<Notify>,
    /// The totals of statements that have ended, and the reports of those that run.
    reports: Mutex<(Progress, Vec<Arc<Report>>)>,
}

/// What an engine's statements have done so far.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Progress {
    /// Rows read from tables.
    pub rows_in: u64,
    /// Rows given as results or written to files.
    pub rows_out: u64,
    /// Rows that were late, had no time, or were skipped.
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

/// A running statement's report. However the statement ends, the user is told of the rows that it did not use.
pub(crate) struct Account {
    pub shared: Arc<Shared>,
    report: Arc<Report>,
}

impl Drop for Account {
    fn drop(&mut self) {
        let mut reports = self.shared.reports.lock();
        reports.1.retain(|report| !Arc::ptr_eq(report, &self.report));
        reports.0 = reports.0.with(&self.report);
        drop(reports);
        let warn = self.shared.on_warning.lock().clone();
        self.report.warnings().into_iter().for_each(|warning| warn(warning));
    }
}

impl Engine {
    /// An engine with a thread for each core that the process may use.
    pub fn new() -> Result<Engine> {
        Engine::with_threads(std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS)))
    }

    /// An engine with so many threads, from 1 to 1,024.
    pub fn with_threads(threads: usize) -> Result<Engine> {
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::query(format!("the number of threads must be from 1 to {MAX_THREADS}")));
        }
        Ok(Engine(Arc::new(Shared {
            workers: Workers::start(threads)?,
            session: Mutex::default(),
            interrupt: Arc::default(),
            rejects_files: Mutex::default(),
            rows_out: AtomicU64::new(0),
            on_warning: Mutex::new(Arc::new(|warning| eprintln!("warning: {warning}"))),
            reports: Mutex::default(),
        })))
    }

    /// Sends warnings, such as the count of late rows, to `handler` and not to standard error.
    pub fn on_warning(&self, handler: impl Fn(&str) + Send + Sync + 'static) {
        *self.0.on_warning.lock() = Arc::new(move |warning| handler(&warning));
    }

    /// Changes a setting, as SQL's `SET` does.
    pub fn set(&self, name: &str, value: &str) -> Result<()> {
        let warning = self.0.session.lock().settings.set(name, value)?;
        warning.into_iter().for_each(|warning| self.notifier()(warning));
        Ok(())
    }

    /// Makes batches a table, in the place of any with that name. They are not copied.
    pub fn register(&self, name: &str, schema: SchemaRef, batches: Vec<RecordBatch>) -> Result<()> {
        let types =
            |schema: &SchemaRef| schema.fields().iter().map(|field| field.data_type().clone()).collect::<Vec<_>>();
        if batches.iter().any(|batch| types(batch.schema_ref()) != types(&schema)) {
            return Err(Error::query(format!("a batch of \"{name}\" does not have the table's schema")));
        }
        let mut session = self.0.session.lock();
        let field = |field: &Arc<Field>| {
            Field::new(field.name(), types::canonical(field.data_type(), session.settings.zone), true)
        };
        let table = Batches::new(name, schema.fields().iter().map(field).collect(), batches).into_table();
        session.catalog.insert(name, Entry { plan: Plan::scan(table).within_limits()?, sink: None });
        Ok(())
    }

    /// Runs statements, and returns the result of the last. If that has none, it has no columns.
    pub fn sql(&self, sql: &str) -> Result<Rows> {
        let mut script = self.script("SQL", sql)?;
        while let Some(mut rows) = script.next().transpose()? {
            if script.statements.len() == 0 {
                return Ok(rows);
            }
            rows.try_for_each(|batch| batch.map(drop))?;
        }
        Ok(Rows::none())
    }

    /// Parses a whole script, which messages call `name`. Its statements run as it is iterated.
    pub fn script(&self, name: &str, sql: &str) -> Result<Script> {
        let (text, statements) = with_large_stack(|| tailrace_sql::Script::parse(name, sql))?;
        self.0.interrupt.store(false, Relaxed);
        Ok(Script { engine: self.clone(), text, statements: statements.into_iter(), notify: self.notifier() })
    }

    /// Stops what is running, as Ctrl-C does: no more is read, and no open window closes.
    pub fn interrupt(&self) {
        self.0.interrupt.store(true, Relaxed);
    }

    /// What its statements have done so far.
    pub fn progress(&self) -> Progress {
        let (ended, running) = &*self.0.reports.lock();
        let totals = running.iter().fold(*ended, |totals, report| totals.with(report));
        Progress {
            rows_out: self.0.rows_out.load(Relaxed),
            fraction: running.last().and_then(|report| report.fraction_read()),
            ..totals
        }
    }

    /// Passes on each warning once.
    fn notifier(&self) -> Notify {
        let (warn, given) = (self.0.on_warning.lock().clone(), Mutex::new(HashSet::new()));
        Arc::new(move |warning| {
            if given.lock().insert(warning.clone()) {
                warn(Printable(&warning).to_string());
            }
        })
    }

    /// How the session's next job runs.
    pub(crate) fn options(&self, notify: &Notify) -> Options {
        let settings = self.0.session.lock().settings.clone();
        Options { workers: self.0.workers.count(), settings, notify: notify.clone(), resume: None, suspend_after: None }
    }
}

/// The statements of a script that have not run. Each step runs those up to the next that has a
/// result, and gives that; read it before the next step. An error ends the script.
pub struct Script {
    engine: Engine,
    text: tailrace_sql::Script,
    statements: std::vec::IntoIter<Located>,
    notify: Notify,
}

impl Script {
    fn run(&self, statement: &Located) -> Result<Option<Rows>> {
        let shared = &self.engine.0;
        if shared.interrupt.load(Relaxed) {
            return Err(Error::interrupted());
        }
        let action = shared.session.lock().prepare(&statement.statement, &self.notify, &shared.interrupt)?;
        let (options, report) = (self.engine.options(&self.notify), Arc::<Report>::default());
        shared.reports.lock().1.push(report.clone());
        let account = Account { shared: shared.clone(), report: report.clone() };
        Ok(match action {
            Action::Nothing => None,
            Action::Show(batch) => Some(Rows::known(batch)),
            Action::Select(job) => Some(Rows::running(Run::start(job, &options, &report, shared)?, account)),
            Action::Write(job, targets, mode) => {
                run::write(job, &targets, mode, &options, &report, shared).map(|()| None)?
            }
        })
    }
}

impl Iterator for Script {
    type Item = Result<Rows>;

    fn next(&mut self) -> Option<Result<Rows>> {
        while let Some(statement) = self.statements.next() {
            match with_large_stack(|| self.run(&statement)) {
                Ok(None) => {}
                Ok(Some(rows)) => return Some(Ok(rows)),
                Err(error) => {
                    self.statements = Vec::new().into_iter();
                    return Some(Err(self.text.locate(error, &statement)));
                }
            }
        }
        None
    }
}
