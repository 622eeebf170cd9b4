//! What the server and the shell need beyond [`Engine`]. It is no part of the public API.

use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Fields, SchemaRef};
use tailrace_plan::{Error, Result};
pub use tailrace_sql::Parameter;

pub use crate::access::Access;
use crate::catalog::{Body, Entry};
use crate::durable::State;
use crate::script::{Script, with_large_stack};
use crate::{Engine, Rows, session};

/// A statement that runs on a thread with less stack than this has one mapped for it.
pub const STACK_BYTES: usize = 256 << 20;

/// Does what dropping an engine and all its clones and sessions would, for a process that is about to exit.
pub fn close(engine: &Engine) {
    engine.0.abandon();
    engine.0.shared.close();
}

/// Has a new engine keep its state in a folder. With `may_drop`, state that has no place is dropped.
/// `clients` is what the stored statements of clients may reach.
pub fn open_state(engine: &Engine, path: &Path, may_drop: bool, clients: Access) -> Result<()> {
    let (state, shared) = (State::open(path, may_drop, clients, engine.0.notifier())?, &engine.0.shared);
    state.jobs()?.iter().filter_map(|job| job.id).for_each(|id| shared.runtime.activity.reserve(id));
    shared.catalog.lock().is_stored = true;
    shared.runtime.state.set(state.into()).map_err(|_| Error::internal("the engine has a state folder already"))
}

/// As [`Engine::script`]. With a state folder, it carries on where an earlier run of it stopped.
pub fn resumable(engine: &Engine, name: &str, sql: &str) -> Result<Script> {
    engine.script(name, sql)?.resumable(name)
}

/// One user of an engine's tables, with settings, a transaction and an interruption of their own.
/// An endless `INSERT` gives its job's id, and runs on.
pub struct Session(Engine);

/// What a statement takes and gives.
pub struct Description {
    /// The type of each parameter, where it can be told.
    pub parameters: Vec<Option<DataType>>,
    /// Its result's columns, if it has one.
    pub schema: Option<SchemaRef>,
}

/// What a statement has done.
pub enum Outcome {
    /// It has no result.
    Done {
        /// Its name.
        command: &'static str,
        /// The rows that it wrote.
        rows: Option<u64>,
    },
    /// It has one.
    Rows(Rows),
}

/// Where a session stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Transaction {
    None,
    Open,
    Failed,
}

/// What a result has.
pub enum Polled {
    /// More rows.
    Rows(RecordBatch),
    /// Nothing yet.
    Idle,
    /// Nothing more.
    End,
}

/// A table, a stream or a view.
#[allow(missing_docs)]
pub struct Relation {
    pub id: u32,
    pub name: String,
    pub kind: Kind,
    pub fields: Fields,
    /// Those of them that a write gives: all but the computed.
    pub written: Fields,
    /// The columns of its primary key.
    pub key: Vec<usize>,
    /// Each one's id, name and columns.
    pub indexes: Vec<(u32, String, Vec<usize>)>,
    pub sql: String,
}

/// What a [`Relation`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Table,
    Stream,
    External,
    View,
    MaterializedView,
}

impl Session {
    /// With the settings that `engine` has now.
    pub fn open(engine: &Engine, access: Access) -> Session {
        let settings = engine.0.settings.lock().clone();
        Session(Engine(Arc::new(session::Session::new(engine.0.shared.clone(), settings, access, true))))
    }

    /// The same session, for its warnings, its interruption and whole scripts.
    pub fn engine(&self) -> &Engine {
        &self.0
    }

    /// Brings back all the tables, views and jobs of the state folder, if there is one.
    pub fn resume(&self) -> Result<()> {
        self.0.0.resume()
    }

    /// Plans one statement, and runs nothing.
    pub fn describe(&self, sql: &str) -> Result<Description> {
        Script::parse(&self.0.0, "SQL", sql, None)?.describe()
    }

    /// Runs one statement.
    pub fn execute(&self, sql: &str, parameters: &[Parameter]) -> Result<Outcome> {
        let mut script = Script::parse(&self.0.0, "SQL", sql, Some(parameters))?;
        let outcome = script.step().unwrap_or(Ok(Outcome::Done { command: "", rows: None }))?;
        if script.is_done() { Ok(outcome) } else { Err(Error::internal("statements were not given one at a time")) }
    }

    /// Inserts batches, as one statement. With no `columns` they have all of the table's.
    pub fn insert(&self, table: &str, columns: &[String], batches: Vec<RecordBatch>) -> Result<u64> {
        let session = &self.0.0;
        let Some(schema) = batches.first().map(RecordBatch::schema) else { return Ok(0) };
        session.interrupt.store(false, std::sync::atomic::Ordering::Relaxed);
        let insert = || {
            session.admit(true)?;
            let (runner, rows) = (
                session.runner(&format!("COPY {table}"), &session.notifier()),
                session.batches("the data", &schema, batches)?,
            );
            session.load(table, columns, rows, &runner)
        };
        with_large_stack(insert).inspect_err(|_| session.fail())
    }

    /// Makes a batch a table that only this session sees, unless a real one has the name.
    pub fn attach(&self, name: &str, batch: RecordBatch) {
        let plan = self.0.0.batches(name, &batch.schema(), vec![batch]);
        self.0.0.attached.lock().extend(plan.ok().map(|plan| (name.into(), plan)));
    }

    /// Whether it is in a transaction.
    pub fn transaction(&self) -> Transaction {
        match &*self.0.0.transaction.lock() {
            Some(own) if own.has_failed => Transaction::Failed,
            Some(_) => Transaction::Open,
            None => Transaction::None,
        }
    }

    /// Marks its transaction, if it has one, as failed.
    pub fn fail(&self) {
        self.0.0.fail();
    }

    /// The catalog.
    pub fn relations(&self) -> Vec<Relation> {
        let entries = self.0.0.shared.catalog.lock().entries();
        entries.iter().filter_map(|entry| relation(entry, &entries)).collect()
    }
}

pub(crate) fn kind(entry: &Entry) -> Option<Kind> {
    Some(match entry.body {
        Body::External(_) => Kind::External,
        Body::Table(..) => Kind::Table,
        Body::Stream(..) => Kind::Stream,
        Body::View => Kind::View,
        Body::MaterializedView(..) => Kind::MaterializedView,
        Body::Index(..) => return None,
    })
}

fn relation(entry: &Entry, all: &[Arc<Entry>]) -> Option<Relation> {
    let (kind, fields) = (kind(entry)?, entry.plan.fields());
    let stored = |name: &str| entry.columns().ok().and_then(|columns| columns.fields.find(name));
    let field = |field: &Arc<Field>| stored(field.name()).map_or(field, |(_, own)| own).clone();
    let key = |own: &tailrace_views::Arrangement| {
        let names = entry.columns().map_or(&fields, |columns| &columns.fields);
        own.layout.key().iter().filter_map(|column| Some(fields.find(names[*column].name())?.0)).collect()
    };
    let index = |other: &Arc<Entry>| match &other.body {
        Body::Index(arrangement, of) if *of == entry.id => Some((other.id, other.name.clone(), key(arrangement))),
        _ => None,
    };
    Some(Relation {
        id: entry.id,
        name: entry.name.clone(),
        kind,
        fields: fields.iter().map(field).collect(),
        written: entry.columns().map_or(&fields, |columns| &columns.fields).clone(),
        key: entry.arrangement().filter(|own| kind == Kind::Table && own.is_unique).map_or(vec![], |own| key(own)),
        indexes: all.iter().filter_map(index).collect(),
        sql: entry.sql.clone(),
    })
}
