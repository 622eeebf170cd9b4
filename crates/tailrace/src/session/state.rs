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
use tailrace_sql::{AccessMode, Statement};

use super::database::Database;
use super::restore::Restorer;
use super::system;
use crate::access::Access;
use crate::catalog::{Catalog, Entry, Overlay, SessionId};
use crate::cluster::workers::Workers;
use crate::query::launcher::Within;
use crate::query::resolver::Namespace;
use crate::recovery::used_names;
use crate::runtime::Runtime;
use crate::runtime::context::{Caller, StatementContext, deduplicated};
use crate::tables::memory;
use crate::transaction::{Scope, Transaction};

/// A session's settings, transaction and rights.
pub struct SessionState {
    pub id: SessionId,
    pub settings: Mutex<Settings>,
    /// The transaction that `BEGIN` has opened, if any.
    pub block: Mutex<Option<Arc<Transaction>>>,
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
            block: Mutex::default(),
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

    /// Returns the open transaction, if there is one.
    pub fn open_transaction(&self) -> Option<Arc<Transaction>> {
        self.block.lock().clone()
    }

    /// Returns the transaction for a statement: the open one, or else one of its own.
    pub fn transaction(&self) -> Arc<Transaction> {
        self.open_transaction().unwrap_or_else(|| Transaction::new(&self.database.runtime, Scope::Statement).into())
    }

    pub fn within<'a>(&'a self, transaction: &'a Transaction) -> Within<'a> {
        Within { transaction, catalog: &self.database.catalog, session: self.id }
    }

    /// Returns the open transaction's changes to the catalog.
    pub fn overlay(&self) -> Overlay {
        self.open_transaction().map(|transaction| transaction.overlay()).unwrap_or_default()
    }

    /// Locks the catalog as the session sees it.
    pub fn catalog(&self) -> Catalog<'_> {
        self.database.catalog.with(self.overlay())
    }

    /// Returns the entries that the session can name, in the order of their names.
    pub fn catalog_entries(&self) -> Vec<Arc<Entry>> {
        self.catalog().visible_to(Some(self.id))
    }

    /// Changes a setting. The operator's `memory_limit` is that of the whole engine.
    pub fn set(&self, name: &str, value: &str, notify: &Notify) -> Result<()> {
        let mut settings = self.settings.lock();
        let warning = settings.set(name, value)?;
        if name.eq_ignore_ascii_case("memory_limit") && matches!(*self.access, Access::Operator) {
            self.database.runtime.memory.set_limit(settings.memory_limit_bytes);
        }
        drop(settings);
        if let Some(warning) = warning {
            notify(warning);
        }
        Ok(())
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
        self.catalog().find(Some(self.id), name).is_some()
    }

    /// Returns the name of a temporary entry that a statement uses, if it uses any.
    pub fn temporary_in(&self, statement: &Statement) -> Option<String> {
        if self.catalog().owned_by(Some(self.id)).is_empty() {
            return None;
        }
        used_names(statement).into_iter().find(|name| self.has_temporary(name))
    }

    /// Fails if the open transaction has failed, or is read-only and the statement `writes`.
    pub fn admit(&self, writes: bool) -> Result<()> {
        match self.open_transaction() {
            Some(transaction) if transaction.has_failed() => {
                Err(Error::query("the transaction has failed, so nothing runs until it ends")
                    .hint("write ROLLBACK")
                    .coded("25P02"))
            }
            Some(transaction) if writes && transaction.modes().access == Some(AccessMode::ReadOnly) => {
                Err(Error::query("the transaction is READ ONLY").hint("end it, or begin it without").coded("25006"))
            }
            _ => Ok(()),
        }
    }

    /// Rolls back the open transaction, if there is one.
    pub fn abandon(&self) {
        let transaction = self.block.lock().take();
        if !self.detaches && transaction.is_some_and(|transaction| transaction.has_work()) {
            self.notifier()("a transaction was never committed, so its writes are undone".into());
        }
    }

    /// Marks the open transaction, if there is one, as failed.
    pub fn fail(&self) {
        if let Some(transaction) = self.open_transaction() {
            transaction.fail();
        }
    }
}

impl Namespace for SessionState {
    fn session(&self) -> Option<SessionId> {
        Some(self.id)
    }

    fn entry(&self, name: &str) -> Result<Arc<Entry>> {
        if let Some(entry) = self.catalog().lookup(Some(self.id), name) {
            return Ok(entry);
        }
        self.restorer().restore(name)?;
        self.catalog().get(Some(self.id), name)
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
