//! What the server, the shell and the Python package need beyond [`Engine`]. It is no part of the public API.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Fields, SchemaRef};
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result};
pub use tailrace_connectors::IS_SIGNALLED;
use tailrace_plan::instants::fields_in_zone;
use tailrace_plan::node::Plan;
use tailrace_plan::source::Table;
pub use tailrace_sql::Parameter;

pub use crate::access::Access;
pub use crate::api::engine::cores;
use crate::catalog::{Body, Entry};
pub use crate::cluster::NodeStatus;
use crate::recovery::StateFolder;
use crate::runtime::activity::QueryStatus;
pub use crate::session::monitor::{Arranged, Overview, Running};
use crate::session::script::Script;
use crate::tables::iterator;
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
    engine.0.keep_state(StateFolder::open(path, may_drop, clients, engine.0.notifier())?)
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

/// An `INSERT` that runs on by itself.
#[derive(Clone)]
pub struct Job(pub(crate) Arc<QueryStatus>);

impl Job {
    /// What `STOP JOB` knows it by.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// How it has ended, if it has.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.0.has_ended.load(Acquire).then(|| self.0.failure.lock().clone().map_or(Ok(()), Err))
    }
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

impl Kind {
    /// Its name in listings.
    pub fn words(self) -> &'static str {
        ["table", "stream", "external table", "view", "materialized view"][self as usize]
    }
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
        let mut script = self.script(sql, parameters)?;
        let outcome = script.step().unwrap_or(Ok(Outcome::Done { command: "", rows: None }))?;
        if script.is_done() { Ok(outcome) } else { Err(Error::internal("statements were not given one at a time")) }
    }

    /// Inserts batches, as one statement. With no `columns` they have all of the table's.
    pub fn insert(&self, table: &str, columns: &[String], batches: Vec<RecordBatch>) -> Result<u64> {
        let Some(schema) = batches.first().map(RecordBatch::schema) else { return Ok(0) };
        self.0.0.copy(table, |_| Ok((columns.to_vec(), self.0.0.batches("the data", &schema, batches)?)))
    }

    /// Inserts the rows of a file in some format, as one statement. Columns are matched by name.
    pub fn upload(&self, table: &str, format: &str, bytes: &[u8]) -> Result<u64> {
        self.0.0.upload(table, format, bytes)
    }

    /// JSON objects as batches, with these columns or else those that they are found to have.
    pub fn decode(&self, json: &[u8], fields: Option<Fields>) -> Result<(SchemaRef, Vec<RecordBatch>)> {
        self.0.0.decode(json, fields)
    }

    /// Makes an iterator a table, which one query can read.
    pub fn register(&self, name: &str, schema: &SchemaRef, batches: iterator::BatchIterator) -> Result<()> {
        let (fields, batches) = (self.0.0.fields_of(schema), Some(batches).into());
        let source = Arc::new(iterator::IteratorSource { name: name.into(), fields: fields.clone(), batches });
        self.0.0.register(name, Plan::scan(Table::new(name, fields, source).into()).within_limits()?)
    }

    /// Parses statements that have parameters.
    pub fn script(&self, sql: &str, parameters: &[Parameter]) -> Result<Script> {
        Script::parse(&self.0.0, "SQL", sql, Some(parameters))
    }

    /// Gives what stops the statements that it begins from now on, and none that it has begun.
    pub fn new_interrupt(&self) -> Arc<AtomicBool> {
        let mut interrupt = self.0.0.interrupt.lock();
        *interrupt = Arc::default();
        interrupt.clone()
    }

    /// What the engine is doing and keeping.
    pub fn overview(&self) -> Overview {
        crate::session::monitor::overview(&self.0.0.shared)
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
        let zone = self.0.0.settings.lock().zone;
        entries.iter().filter_map(|entry| relation(entry, &entries, zone)).collect()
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

fn relation(entry: &Entry, all: &[Arc<Entry>], zone: Zone) -> Option<Relation> {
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
        fields: fields_in_zone(&fields.iter().map(field).collect(), zone),
        written: fields_in_zone(entry.columns().map_or(&fields, |columns| &columns.fields), zone),
        key: entry.arrangement().filter(|own| kind == Kind::Table && own.is_unique).map_or(vec![], |own| key(own)),
        indexes: all.iter().filter_map(index).collect(),
        sql: entry.sql.clone(),
    })
}
