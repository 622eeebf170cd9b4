//! What one user's statements leave for the statements after them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_plan::node::Plan;
use tailrace_plan::settings::Settings;
use tailrace_plan::source::Notify;
use tailrace_sql::Statement;

use super::database::Database;
use super::restore::Restorer;
use super::system;
use crate::access::Access;
use crate::catalog::{Entry, SessionId};
use crate::cluster::workers::Workers;
use crate::query::launcher::Launcher;
use crate::query::resolver::Namespace;
use crate::recovery::used_names;
use crate::runtime::Runtime;
use crate::runtime::context::{Caller, StatementContext, deduplicated};
use crate::tables::memory;
use crate::tables::transaction::Transaction;

/// A session's settings, transaction and rights.
pub struct SessionState {
    pub id: SessionId,
    pub settings: Mutex<Settings>,
    pub transaction: Mutex<Option<Transaction>>,
    stdin: Mutex<Option<Plan>>,
    /// The flag that stops the statements which the session begins from now on.
    pub interrupt: Mutex<Arc<AtomicBool>>,
    pub on_warning: Mutex<Notify>,
    pub access: Arc<Access>,
    /// Whether an `INSERT` whose input never ends becomes a background job.
    pub detaches: bool,
    pub database: Arc<Database>,
}

impl SessionState {
    /// Returns the first session of a new engine, given what [`Workers::start`] has returned.
    pub fn start((workers, stopped): (Workers, Arc<AtomicBool>)) -> SessionState {
        let database = Database::new(Runtime::new(workers, stopped));
        SessionState::new(database.into(), Settings::default(), Access::Operator, false)
    }

    pub fn new(database: Arc<Database>, settings: Settings, access: Access, detaches: bool) -> SessionState {
        SessionState {
            id: SessionId::unique(),
            settings: settings.into(),
            transaction: Mutex::default(),
            stdin: Mutex::default(),
            interrupt: Mutex::default(),
            on_warning: database.on_warning.clone().into(),
            access: access.into(),
            detaches,
            database,
        }
    }

    pub fn interrupt(&self) -> Arc<AtomicBool> {
        self.interrupt.lock().clone()
    }

    /// Returns a handler that passes each warning to the session's handler once.
    pub fn notifier(&self) -> Notify {
        deduplicated(self.on_warning.lock().clone())
    }

    /// Returns the context of a new statement that the session waits for.
    pub fn context(&self, sql: &str, notify: &Notify) -> StatementContext {
        let on_warning = self.on_warning.lock().clone();
        let caller = Caller {
            settings: self.settings.lock().clone(),
            access: self.access.clone(),
            interrupt: self.interrupt(),
            on_background_warning: if self.detaches { self.database.on_warning.clone() } else { on_warning.clone() },
            on_warning,
        };
        StatementContext::new(&self.database.runtime, sql, caller, notify.clone())
    }

    /// Returns a launcher whose queries see the session's uncommitted writes.
    pub fn launcher<'a>(&self, context: &'a StatementContext) -> Launcher<'a> {
        Launcher::in_transaction(context, &self.transaction, &self.database.catalog)
    }

    /// Returns what restores entries from the state folder on the session's behalf.
    pub fn restorer(&self) -> Restorer<'_> {
        Restorer::new(&self.database, &self.settings, self.interrupt(), self.on_warning.lock().clone())
    }

    /// Returns a plan that scans `batches`, with their instants in the session's time zone.
    pub fn batches(&self, name: &str, schema: &SchemaRef, batches: Vec<RecordBatch>) -> Result<Plan> {
        let zone = self.settings.lock().zone;
        memory::scan(name, schema, batches, zone)
    }

    /// Returns true if the session has a temporary entry of this name.
    pub fn has_temporary(&self, name: &str) -> bool {
        self.database.catalog.lock().find(Some(self.id), name).is_some()
    }

    /// Returns the name of a temporary entry that a statement uses, if it uses any.
    pub fn temporary_in(&self, statement: &Statement) -> Option<String> {
        if self.database.catalog.lock().owned_by(Some(self.id)).is_empty() {
            return None;
        }
        used_names(statement).into_iter().find(|name| self.has_temporary(name))
    }

    /// Fails if the open transaction has failed, or is read-only and the statement `writes`.
    pub fn admit(&self, writes: bool) -> Result<()> {
        match &*self.transaction.lock() {
            Some(transaction) if transaction.has_failed => {
                Err(Error::query("the transaction has failed, so nothing runs until it ends")
                    .hint("write ROLLBACK")
                    .coded("25P02"))
            }
            Some(transaction) if transaction.is_read_only && writes => {
                Err(Error::query("the transaction is READ ONLY").hint("end it, or begin it without").coded("25006"))
            }
            _ => Ok(()),
        }
    }

    /// Rolls back the open transaction, if there is one.
    pub fn abandon(&self) {
        let transaction = self.transaction.lock().take();
        if !self.detaches && transaction.as_ref().is_some_and(Transaction::has_writes) {
            self.notifier()("a transaction was never committed, so its writes are undone".into());
        }
    }

    /// Marks the open transaction, if there is one, as failed.
    pub fn fail(&self) {
        if let Some(transaction) = &mut *self.transaction.lock() {
            *transaction = Transaction::failed();
        }
    }
}

impl Namespace for SessionState {
    fn session(&self) -> Option<SessionId> {
        Some(self.id)
    }

    fn entry(&self, name: &str) -> Result<Arc<Entry>> {
        if !self.has_temporary(name) {
            self.restorer().restore(name)?;
        }
        self.database.catalog.lock().get(Some(self.id), name)
    }

    fn restore_with_dependents(&self, name: &str) {
        self.restorer().restore_with_dependents(name);
    }

    fn virtual_table(&self, name: &str) -> Option<Result<Plan>> {
        system::table(name, &self.database)
    }

    fn stdin(&self) -> &Mutex<Option<Plan>> {
        &self.stdin
    }
}

impl Drop for SessionState {
    fn drop(&mut self) {
        self.abandon();
        self.database.drop_temporaries(self.id);
    }
}
