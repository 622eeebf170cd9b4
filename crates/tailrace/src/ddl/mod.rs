//! `CREATE`, `ALTER` and `DROP`. Each builds what it needs at once, and adds a change to its transaction.

pub mod alter;
pub mod build;
mod create;
mod drop;
mod temporary;

use crate::catalog::Catalog;
use crate::query::launcher::Within;
use crate::query::resolver::Namespace;
use crate::recovery::EntryRecord;
use crate::runtime::context::StatementContext;

/// Changes the catalog, and its copy in the state folder, for one statement.
pub struct CatalogEditor<'a> {
    pub names: &'a dyn Namespace,
    pub within: Within<'a>,
    pub context: &'a StatementContext,
}

impl CatalogEditor<'_> {
    /// Locks the catalog as the statement's transaction sees it.
    fn catalog(&self) -> Catalog<'_> {
        self.within.catalog.with(self.within.transaction.overlay())
    }

    /// Returns the record of a permanent entry that is in the state folder and has not been restored.
    fn unrestored(&self, name: &str) -> Option<EntryRecord> {
        Some(self.context.state()?.unrestored.lock().get(&name.to_lowercase())?.0.clone())
    }
}
