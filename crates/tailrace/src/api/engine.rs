//! The entry point of the public API.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use tailrace_common::{Error, Result};

use crate::access::Access;
use crate::cluster::workers::Workers;
use crate::query::resolver::Namespace;
use crate::query::rows::Rows;
use crate::recovery::StateFolder;
use crate::runtime::activity::Progress;
use crate::session::copy;
use crate::session::script::Script;
use crate::session::state::SessionState;

const MAX_THREADS: usize = 1024;

/// Returns the number of cores that the process may use.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS))
}

/// Runs SQL. Its clones share its tables, settings, transaction and threads.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<SessionState>);

impl Engine {
    /// Starts an engine with a thread for each core that the process may use.
    pub fn new() -> Result<Engine> {
        Engine::with_threads(cores())
    }

    /// Starts an engine with a given number of threads, from 1 to 1,024.
    pub fn with_threads(threads: usize) -> Result<Engine> {
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::query(format!("the number of threads must be from 1 to {MAX_THREADS}")));
        }
        Ok(Engine(Arc::new(SessionState::start(Workers::start(threads, None, None)?))))
    }

    /// Makes a new engine keep its tables, streams and views in a folder, with the checkpoints of each `INSERT` that
    /// never ends. In a later process, such an `INSERT` resumes when it is run again, and an unchanged `CREATE` keeps
    /// what is stored.
    pub fn with_state(self, folder: impl AsRef<Path>) -> Result<Engine> {
        let mut state = StateFolder::open(folder.as_ref(), false, Access::NOTHING, self.0.notifier())?;
        state.is_embedded = true;
        self.0.database.keep_state(state).map(|()| self)
    }

    /// Sends warnings, such as the count of late rows, to `handler` and not to standard error.
    pub fn on_warning(&self, handler: impl Fn(&str) + Send + Sync + 'static) {
        *self.0.on_warning.lock() = Arc::new(move |warning| handler(&warning));
    }

    /// Changes a setting, as SQL's `SET` does.
    pub fn set(&self, name: &str, value: &str) -> Result<()> {
        self.0.set(name, value, &self.0.notifier())
    }

    /// Registers batches as a table, which replaces any table of that name. The batches are not copied.
    pub fn register(&self, name: &str, schema: SchemaRef, batches: Vec<RecordBatch>) -> Result<()> {
        self.0.database.register(self.0.id, name, self.0.batches(name, &schema, batches)?)
    }

    /// Writes batches to a table or a stream, as one statement, and returns the number of rows. Columns are matched by
    /// name, and those that the batches lack get their defaults.
    pub fn insert(&self, table: &str, batches: Vec<RecordBatch>) -> Result<u64> {
        let Some(schema) = batches.first().map(RecordBatch::schema) else { return self.0.entry(table).map(|_| 0) };
        let columns = Vec::from_iter(schema.fields().iter().map(|field| field.name().clone()));
        copy::insert(&self.0, table, columns, &schema, batches)
    }

    /// Returns the rows of a table, a stream or a view, and then their changes, as `SUBSCRIBE` does.
    pub fn subscribe(&self, name: &str) -> Result<Rows> {
        self.sql(&format!("SUBSCRIBE \"{}\"", name.replace('"', "\"\"")))
    }

    /// Runs statements, and returns the result of the last. If that statement has no result, the rows have no columns.
    pub fn sql(&self, sql: &str) -> Result<Rows> {
        let mut script = self.script("SQL", sql)?;
        while let Some(mut rows) = script.next().transpose()? {
            if script.is_done() {
                return Ok(rows);
            }
            rows.try_for_each(|batch| batch.map(drop))?;
        }
        Ok(Rows::none())
    }

    /// Parses a whole script, which messages call `name`. Its statements run as it is iterated.
    pub fn script(&self, name: &str, sql: &str) -> Result<Script> {
        Script::parse(&self.0, name, sql, &[])
    }

    /// Waits until every view and index has the writes so far. A read of a view waits for that view by itself, so this is
    /// needed only to know that the work is done.
    pub fn wait_for_views(&self) {
        let views = &self.0.database.runtime.views;
        let ids = Vec::from_iter(views.arrangements().iter().map(|arrangement| arrangement.id));
        // A view that has failed or been dropped has no work left.
        ids.into_iter().for_each(|id| _ = views.catch_up(id, &self.0.interrupt()));
    }

    /// Stops what is running, as Ctrl-C does: no more is read, and no open window closes.
    pub fn interrupt(&self) {
        self.0.interrupt().store(true, Relaxed);
    }

    /// Returns how many rows the engine's statements have read, written and rejected so far.
    pub fn progress(&self) -> Progress {
        self.0.database.runtime.activity.progress()
    }
}
