//! What one user's statements leave for those after them, and what all users share.

pub mod monitor;
mod restore;
pub mod script;
pub mod statement;
pub mod system;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{SystemTime, UNIX_EPOCH};

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Fields, SchemaRef};
use parking_lot::Mutex;
use tailrace_common::error::Printable;
use tailrace_common::{Error, Result, types};
use tailrace_expr::user::Functions;
use tailrace_plan::node::Plan;
use tailrace_plan::settings::Settings;
use tailrace_plan::source::Notify;
use tailrace_plan::source::memory::Batches;
use tailrace_stream::Memory;
use tailrace_views::Views;

use crate::access::Access;
use crate::catalog::{Body, Catalog, Entry};
use crate::cluster::workers::Workers;
use crate::ingest::ViewIngestion;
use crate::recovery::{EntryRecord, StateFolder};
use crate::runtime::activity::{Activity, QueryKind};
use crate::runtime::context::StatementContext;
use crate::tables::transaction::Transaction;

pub struct Session {
    pub settings: Mutex<Settings>,
    pub transaction: Mutex<Option<Transaction>>,
    /// Tables that only it sees.
    pub attached: Mutex<HashMap<String, Plan>>,
    pub stdin: Mutex<Option<Plan>>,
    /// What stops the statements that it begins.
    pub interrupt: Mutex<Arc<AtomicBool>>,
    pub on_warning: Mutex<Notify>,
    pub access: Access,
    /// Whether an unbounded `INSERT` runs on by itself.
    pub detaches: bool,
    pub shared: Arc<Database>,
}

pub struct Database {
    pub catalog: Mutex<Catalog>,
    /// The threads of the jobs that run on by themselves, and what stops each.
    pub jobs: Mutex<Vec<(JoinHandle<()>, Arc<AtomicBool>)>>,
    /// Where the warnings of jobs and views go: they outlast the session that began them.
    pub on_warning: Notify,
    pub runtime: Arc<Runtime>,
}

/// What running needs. It holds no table, so that threads of tables' own may hold it.
pub struct Runtime {
    pub workers: Arc<Workers>,
    pub views: Arc<Views>,
    /// Held from when a statement reads what it will change until it has.
    pub writes: Mutex<()>,
    pub ingestions: Mutex<Vec<Weak<Mutex<ViewIngestion>>>>,
    pub activity: Arc<Activity>,
    pub memory: Memory,
    pub rejects_files: Mutex<HashSet<PathBuf>>,
    pub state: OnceLock<Arc<StateFolder>>,
    pub functions: Mutex<Functions>,
}

impl Session {
    /// The first session of a new engine, given what [`Workers::start`] has.
    pub fn start((workers, stopped): (Workers, Arc<AtomicBool>)) -> Session {
        let workers = Arc::new(workers);
        let hosts = workers.clone();
        let views = Views::new(workers.count(), stopped, move |command| hosts.command(command));
        let (writes, ingestions, activity, memory, rejects_files, state, functions) = Default::default();
        let runtime =
            Arc::new(Runtime { workers, views, writes, ingestions, activity, memory, rejects_files, state, functions });
        let on_warning: Notify = Arc::new(|warning| eprintln!("warning: {warning}"));
        let shared = Database { catalog: Mutex::default(), jobs: Mutex::default(), on_warning, runtime };
        Session::new(shared.into(), Settings::default(), Access::Operator, false)
    }

    pub fn new(shared: Arc<Database>, settings: Settings, access: Access, detaches: bool) -> Session {
        let (transaction, attached, stdin, interrupt) = Default::default();
        let (settings, on_warning) = (Mutex::new(settings), Mutex::new(shared.on_warning.clone()));
        Session { settings, transaction, attached, stdin, interrupt, on_warning, access, detaches, shared }
    }

    pub fn interrupt(&self) -> Arc<AtomicBool> {
        self.interrupt.lock().clone()
    }

    /// Passes on each warning once.
    pub fn notifier(&self) -> Notify {
        once(self.on_warning.lock().clone())
    }

    /// For a statement that it waits for.
    pub fn context(&self, sql: &str, notify: &Notify) -> StatementContext {
        let (runtime, warn) = (self.shared.runtime.clone(), self.on_warning.lock().clone());
        let guard = runtime.activity.open(QueryKind::Query, None, sql, self.interrupt(), warn.clone()).into();
        let lasting = if self.detaches { self.shared.on_warning.clone() } else { warn };
        let settings = Settings {
            functions: runtime.functions.lock().clone(),
            now_micros: SystemTime::now().duration_since(UNIX_EPOCH).ok().map(|since| since.as_micros() as i64),
            ..self.settings.lock().clone()
        };
        let budget = runtime.memory.budget(&settings, runtime.workers.threads());
        StatementContext { runtime, settings, budget, notify: notify.clone(), lasting, guard, durable: None }
    }

    /// Batches as a table.
    pub fn batches(&self, name: &str, schema: &SchemaRef, batches: Vec<RecordBatch>) -> Result<Plan> {
        let types =
            |schema: &SchemaRef| schema.fields().iter().map(|field| field.data_type().clone()).collect::<Vec<_>>();
        if batches.iter().any(|batch| types(batch.schema_ref()) != types(schema)) {
            return Err(Error::query(format!("a batch of \"{name}\" does not have the table's schema")));
        }
        Plan::scan(Batches::new(name, self.fields_of(schema), batches).into_table()).within_limits()
    }

    /// The columns that batches have in SQL.
    pub fn fields_of(&self, schema: &SchemaRef) -> Fields {
        let zone = self.settings.lock().zone;
        schema
            .fields()
            .iter()
            .map(|field| Field::new(field.name(), types::canonical(field.data_type(), zone), true))
            .collect()
    }

    /// Gives a plan a name, in the place of any that has it.
    pub fn register(&self, name: &str, plan: Plan) -> Result<()> {
        if self.state().map_or(Ok(None), |state| state.store.get::<EntryRecord>(&EntryRecord::key(name)))?.is_some() {
            return Err(Error::query(format!("\"{name}\" is in the state folder"))
                .hint("DROP it first")
                .coded("42P07"));
        }
        let (entry, mut catalog) = (Entry::new(name, plan, Body::External(None), "", &[]), self.shared.catalog.lock());
        let displaced = catalog.displaced(&entry, Some(true))?.unwrap_or_default();
        let replaced = catalog.amend(&displaced, vec![entry.into()]);
        drop((catalog, displaced, replaced));
        Ok(())
    }

    /// Has a new engine keep its state in a folder.
    pub fn keep_state(&self, state: StateFolder) -> Result<()> {
        let (runtime, mut catalog) = (&self.shared.runtime, self.shared.catalog.lock());
        state.jobs()?.iter().filter_map(|job| job.id).for_each(|id| runtime.activity.reserve(id));
        if !catalog.entries().is_empty() || runtime.state.set(state.into()).is_err() {
            return Err(Error::query("only a new engine can be given a state folder"));
        }
        catalog.is_stored = true;
        Ok(())
    }

    /// Ends its transaction, if it has one, with no commit.
    pub fn abandon(&self) {
        let transaction = self.transaction.lock().take();
        if !self.detaches && transaction.as_ref().is_some_and(Transaction::has_writes) {
            self.notifier()("a transaction was never committed, so its writes are undone".into());
        }
    }

    /// Marks its transaction, if it has one, as failed.
    pub fn fail(&self) {
        self.transaction.lock().iter_mut().for_each(|transaction| *transaction = Transaction::failed());
    }
}

/// Passes on each warning once, as far as it remembers.
pub fn once(warn: Notify) -> Notify {
    const MOST_REMEMBERED: usize = 1000;
    let given = Mutex::new(HashSet::new());
    Arc::new(move |warning| {
        let mut given = given.lock();
        if given.len() == MOST_REMEMBERED {
            given.clear();
        }
        if given.insert(warning.clone()) {
            drop(given);
            warn(Printable(&warning).to_string());
        }
    })
}

impl Database {
    /// Stops every job and drops every table and view, so that each says what rows it left out.
    pub fn close(&self) {
        let jobs = std::mem::take(&mut *self.jobs.lock());
        jobs.iter().for_each(|(_, interrupt)| interrupt.store(true, Relaxed));
        jobs.into_iter().for_each(|(thread, _)| _ = thread.join());
        let catalog = std::mem::take(&mut *self.catalog.lock());
        drop(catalog);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.abandon();
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.close();
    }
}
