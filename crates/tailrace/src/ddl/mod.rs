//! `CREATE`, `ALTER` and `DROP`. They take effect at once, inside a transaction too.

pub mod alter;
pub mod build;
mod create;
mod drop;
mod temporary;

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tailrace_common::Result;
use tailrace_storage::Edit;

use crate::catalog::{Catalog, Entry};
use crate::query::resolver::Namespace;
use crate::recovery::EntryRecord;
use crate::runtime::context::StatementContext;
use crate::tables::transaction::Transaction;

/// Changes the catalog, and its copy in the state folder, for one statement.
pub struct CatalogEditor<'a> {
    pub catalog: &'a Mutex<Catalog>,
    pub names: &'a dyn Namespace,
    /// The open transaction, if any, whose writes the query of a `CREATE TABLE AS` sees.
    pub transaction: &'a Mutex<Option<Transaction>>,
    pub context: &'a StatementContext,
}

impl CatalogEditor<'_> {
    /// Returns the record of a permanent entry that is in the state folder and has not been restored.
    fn unrestored(&self, name: &str) -> Option<EntryRecord> {
        Some(self.context.state()?.unrestored.lock().get(&name.to_lowercase())?.0.clone())
    }

    /// Drops and adds entries, first in the state folder's log and then in the catalog. The same commit removes all
    /// that the `forgotten` numbers own, and makes `edits`.
    fn amend(
        &self,
        mut catalog: MutexGuard<Catalog>,
        dropped: &[Arc<Entry>],
        added: Vec<Arc<Entry>>,
        mut forgotten: Vec<u64>,
        edits: Vec<Edit>,
    ) -> Result<()> {
        forgotten.extend(dropped.iter().filter_map(|entry| entry.number));
        let stored = dropped.iter().filter(|entry| entry.session.is_none());
        let removals = stored.map(|entry| Edit::remove(&EntryRecord::key(&entry.name)));
        let ticket = self.context.log(&forgotten, removals.chain(edits).collect())?;
        let replaced = catalog.amend(dropped, added);
        drop((catalog, replaced));
        self.context.sync(ticket)
    }
}
