//! What the server, the shell and the Python package need beyond [`Engine`]. It is no part of the public API.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arrow::array::RecordBatch;
use arrow::datatypes::{Fields, SchemaRef};
use tailrace_common::{Error, Result};
pub use tailrace_connectors::IS_SIGNALLED;
use tailrace_plan::node::Plan;
use tailrace_plan::source::Table;

pub use super::cluster;
use super::engine::Engine;
pub use super::engine::cores;
pub use super::relation::Relation;
use super::relation::relation;
pub use crate::access::Access;
pub use crate::catalog::Kind;
pub use crate::cluster::protocol::NodeStatus;
pub use crate::query::rows::{Job, Outcome, Polled};
use crate::recovery::StateFolder;
pub use crate::session::monitor::{Arranged, Overview, Running};
use crate::session::script::Script;
use crate::session::state::SessionState;
pub use crate::session::statement::Description;
use crate::session::{copy, monitor, resume};
pub use crate::stack::STACK_BYTES;
use crate::tables::{iterator, memory};
pub use tailrace_sql::Parameter;

/// Does what dropping an engine and all its clones and sessions would, for a process that is about to exit.
pub fn close(engine: &Engine) {
    engine.0.abandon();
    engine.0.database.close();
}

/// Has a new engine keep its state in a folder. With `may_drop`, state that has no place is dropped.
/// `clients` is what the stored statements of clients may reach.
pub fn open_state(engine: &Engine, path: &Path, may_drop: bool, clients: Access) -> Result<()> {
    engine.0.database.keep_state(StateFolder::open(path, may_drop, clients, engine.0.notifier())?)
}

/// As [`Engine::script`]. With a state folder, it carries on where an earlier run of it stopped. `path` is its file's.
pub fn resumable(engine: &Engine, name: &str, path: Option<&Path>, sql: &str) -> Result<Script> {
    engine.script(name, sql)?.resumable(path)
}

/// Some SQL with blanks for its comments, unless it may spell out a secret.
pub fn without_secrets(sql: &str) -> Option<String> {
    let (sql, has_secret) = tailrace_sql::Script::without_comments(sql);
    (!has_secret).then_some(sql)
}

/// One user of an engine's tables, with settings, a transaction and an interruption of their own.
/// An unbounded `INSERT` gives its job's id, and runs on.
pub struct Session(Engine);

/// Where a session stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Transaction {
    None,
    Open,
    Failed,
}

impl Session {
    /// With the settings that `engine` has now.
    pub fn open(engine: &Engine, access: Access) -> Session {
        let settings = engine.0.settings.lock().clone();
        Session(Engine(Arc::new(SessionState::new(engine.0.database.clone(), settings, access, true))))
    }

    /// The same session, for its warnings, its interruption and whole scripts.
    pub fn engine(&self) -> &Engine {
        &self.0
    }

    fn state(&self) -> &Arc<SessionState> {
        &self.0.0
    }

    /// Brings back all the tables, views and jobs of the state folder, if there is one.
    pub fn resume(&self) -> Result<()> {
        resume::resume(self.state())
    }

    /// Plans one statement, and runs nothing.
    pub fn describe(&self, sql: &str) -> Result<Description> {
        Script::parse(self.state(), "SQL", sql, None)?.describe()
    }

    /// Runs one statement.
    pub fn execute(&self, sql: &str, parameters: &[Parameter]) -> Result<Outcome> {
        let mut script = self.script(sql, parameters)?;
        let outcome = script.step().unwrap_or(Ok(Outcome::Done { command: "", rows: None }))?;
        if script.is_done() { Ok(outcome) } else { Err(Error::internal("statements were not given one at a time")) }
    }

    /// Inserts batches, as one statement. With no `columns` they have all of the table's.
    pub fn insert(&self, table: &str, columns: &[String], batches: Vec<RecordBatch>) -> Result<u64> {
        let Some(schema) = batches.first().map(RecordBatch::schema) else { return Ok(0) };
        copy::insert(self.state(), table, columns.to_vec(), &schema, batches)
    }

    /// Inserts the rows of a file in some format, as one statement. Columns are matched by name.
    pub fn upload(&self, table: &str, format: &str, bytes: &[u8]) -> Result<u64> {
        copy::upload(self.state(), table, format, bytes)
    }

    /// JSON objects as batches, with these columns or else those that they are found to have.
    pub fn decode(&self, json: &[u8], fields: Option<Fields>) -> Result<(SchemaRef, Vec<RecordBatch>)> {
        copy::decode(self.state(), json, fields)
    }

    /// Makes an iterator a table, which one query can read.
    pub fn register(&self, name: &str, schema: &SchemaRef, batches: iterator::BatchIterator) -> Result<()> {
        let fields = memory::sql_fields(schema, self.state().settings.lock().zone);
        let batches = Some(batches).into();
        let source = Arc::new(iterator::IteratorSource { name: name.into(), fields: fields.clone(), batches });
        self.state().database.register(name, Plan::scan(Table::new(name, fields, source).into()).within_limits()?)
    }

    /// Parses statements that have parameters.
    pub fn script(&self, sql: &str, parameters: &[Parameter]) -> Result<Script> {
        Script::parse(self.state(), "SQL", sql, Some(parameters))
    }

    /// Gives what stops the statements that it begins from now on, and none that it has begun.
    pub fn new_interrupt(&self) -> Arc<AtomicBool> {
        let mut interrupt = self.state().interrupt.lock();
        *interrupt = Arc::default();
        interrupt.clone()
    }

    /// What the engine is doing and keeping.
    pub fn overview(&self) -> Overview {
        monitor::overview(&self.state().database)
    }

    /// Makes a batch a table that only this session sees, unless a real one has the name.
    pub fn attach(&self, name: &str, batch: RecordBatch) {
        let plan = self.state().batches(name, &batch.schema(), vec![batch]);
        self.state().attached.lock().extend(plan.ok().map(|plan| (name.into(), plan)));
    }

    /// Whether it is in a transaction.
    pub fn transaction(&self) -> Transaction {
        match &*self.state().transaction.lock() {
            Some(own) if own.has_failed => Transaction::Failed,
            Some(_) => Transaction::Open,
            None => Transaction::None,
        }
    }

    /// Marks its transaction, if it has one, as failed.
    pub fn fail(&self) {
        self.state().fail();
    }

    /// The catalog.
    pub fn relations(&self) -> Vec<Relation> {
        let entries = self.state().database.catalog.lock().entries();
        let zone = self.state().settings.lock().zone;
        entries.iter().filter_map(|entry| relation(entry, &entries, zone)).collect()
    }
}
