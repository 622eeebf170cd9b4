//! The front-end API: what the server, the shell and the Python package need beyond [`Engine`]. It is no part of the
//! public API.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Fields, SchemaRef};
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
pub use crate::session::parsed::Parsed;
use crate::session::script::Script;
use crate::session::state::SessionState;
pub use crate::session::statement::Description;
use crate::session::{control, copy, monitor, resume};
pub use crate::stack::STACK_BYTES;
use crate::tables::{iterator, memory};
pub use tailrace_sql::{Parameter, is_complete, split};
use tailrace_sql::{SystemCatalog, TransactionModes};

/// Stops an engine's jobs and drops its tables, even if clones and sessions still hold it. A process calls this before
/// it exits.
pub fn close(engine: &Engine) {
    engine.0.abandon();
    engine.0.database.close();
}

/// Makes a new engine keep its state in a folder. With `may_drop`, stored state that fits no operator of an edited
/// query is dropped. `clients` are the rights with which the stored statements of clients are restored.
pub fn open_state(engine: &Engine, path: &Path, may_drop: bool, clients: Access) -> Result<()> {
    engine.0.database.keep_state(StateFolder::open(path, may_drop, clients, engine.0.notifier())?)
}

/// Parses a script, as [`Engine::script`] does. With a state folder, the script resumes where an earlier run of it
/// stopped. `path` is the script's file, if it has one.
pub fn resumable(engine: &Engine, name: &str, path: Option<&Path>, sql: &str) -> Result<Script> {
    engine.script(name, sql)?.resumable(path)
}

/// Returns `sql` with its comments blanked, or `None` if it may spell out a secret.
pub fn without_secrets(sql: &str) -> Option<String> {
    let (sql, has_secret) = tailrace_sql::Script::without_comments(sql);
    (!has_secret).then_some(sql)
}

/// A session of an engine, with its own settings, transaction and interrupt flag. An `INSERT` whose input never ends
/// starts a background job, and returns the job's id.
pub struct Session(Engine);

/// The status of a session's transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Transaction {
    None,
    Open,
    Failed,
}

impl Session {
    /// Opens a session that starts with the current settings of `engine`.
    pub fn open(engine: &Engine, access: Access) -> Session {
        let settings = engine.0.settings.lock().clone();
        Session(Engine(Arc::new(SessionState::new(engine.0.database.clone(), settings, access, true))))
    }

    /// Returns this session as an [`Engine`], to set its warning handler, interrupt it or run whole scripts.
    pub fn engine(&self) -> &Engine {
        &self.0
    }

    fn state(&self) -> &Arc<SessionState> {
        &self.0.0
    }

    /// Restores all the tables, views and jobs of the state folder, if there is one.
    pub fn resume(&self) -> Result<()> {
        resume::resume(self.state())
    }

    /// Plans a statement, and runs nothing. `declared` has an entry for each parameter, with its type if that is known.
    /// A query may use the tables and functions of `system`.
    pub fn describe(
        &self,
        statement: &Parsed,
        declared: &[Option<DataType>],
        system: Option<&dyn SystemCatalog>,
    ) -> Result<Description> {
        Script::describe(self.state(), statement, declared, system)
    }

    /// Runs a statement that has been given its values. A query may use the tables and functions of `system`.
    pub fn run(&self, statement: &Parsed, system: Option<&dyn SystemCatalog>) -> Result<Outcome> {
        Script::run_one(self.state(), statement, system)
    }

    /// Parses and runs one statement.
    pub fn execute(&self, sql: &str, parameters: &[Parameter]) -> Result<Outcome> {
        let mut script = self.script(sql, parameters)?;
        let outcome = script.step().unwrap_or(Ok(Outcome::Done { command: "", rows: None }))?;
        if script.is_done() { Ok(outcome) } else { Err(Error::internal("statements were not given one at a time")) }
    }

    /// Inserts batches into some `columns` of a table, as one statement. If none is named, the batches have every
    /// column.
    pub fn insert(&self, table: &str, columns: &[String], batches: Vec<RecordBatch>) -> Result<u64> {
        let Some(schema) = batches.first().map(RecordBatch::schema) else { return Ok(0) };
        copy::insert(self.state(), table, columns.to_vec(), &schema, batches)
    }

    /// Inserts the rows of a file in some format, as one statement. Columns are matched by name.
    pub fn upload(&self, table: &str, format: &str, bytes: &[u8]) -> Result<u64> {
        copy::upload(self.state(), table, format, bytes)
    }

    /// Reads JSON objects into batches, with the columns `fields`, or else with inferred ones.
    pub fn decode(&self, json: &[u8], fields: Option<Fields>) -> Result<(SchemaRef, Vec<RecordBatch>)> {
        copy::decode(self.state(), json, fields)
    }

    /// Registers an iterator as a table. Only one query can read it.
    pub fn register(&self, name: &str, schema: &SchemaRef, batches: iterator::BatchIterator) -> Result<()> {
        let fields = memory::sql_fields(schema, self.state().settings.lock().zone);
        let batches = Some(batches).into();
        let source = Arc::new(iterator::IteratorSource { name: name.into(), fields: fields.clone(), batches });
        self.state().database.register(
            self.state().id,
            name,
            Plan::scan(Table::new(name, fields, source).into()).within_limits()?,
        )
    }

    /// Parses statements that have parameters.
    pub fn script(&self, sql: &str, parameters: &[Parameter]) -> Result<Script> {
        Script::parse(self.state(), "SQL", sql, parameters)
    }

    /// Returns a new flag that stops the statements which the session begins from now on, and none that it has begun.
    pub fn new_interrupt(&self) -> Arc<AtomicBool> {
        let mut interrupt = self.state().interrupt.lock();
        *interrupt = Arc::default();
        interrupt.clone()
    }

    /// Returns the engine's running queries, arrangements and nodes.
    pub fn overview(&self) -> Overview {
        monitor::overview(&self.state().database)
    }

    /// Returns whether the session has a transaction, and whether that has failed.
    pub fn transaction(&self) -> Transaction {
        match self.state().open_transaction() {
            Some(transaction) if transaction.has_failed() => Transaction::Failed,
            Some(_) => Transaction::Open,
            None => Transaction::None,
        }
    }

    /// Opens a transaction with some modes, or gives them to the open one.
    pub fn begin(&self, modes: TransactionModes) -> Result<()> {
        control::begin(self.state(), modes).map(drop)
    }

    /// Returns the modes of the open transaction, if there is one.
    pub fn modes(&self) -> Option<TransactionModes> {
        self.state().open_transaction().map(|transaction| transaction.modes())
    }

    /// Rolls back the open transaction, if there is one.
    pub fn abandon(&self) {
        self.state().abandon();
    }

    /// Marks the open transaction, if there is one, as failed.
    pub fn fail(&self) {
        self.state().fail();
    }

    /// Lists the tables, streams and views that the session sees.
    pub fn relations(&self) -> Vec<Relation> {
        let entries = self.state().catalog_entries();
        let zone = self.state().settings.lock().zone;
        entries.iter().filter_map(|entry| relation(entry, &entries, zone)).collect()
    }
}
