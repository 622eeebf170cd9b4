//! `CREATE`.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use tailrace_common::Result;
use tailrace_common::zone::Zone;
use tailrace_plan::instants::fields_in_zone;
use tailrace_plan::node::Plan;
use tailrace_sql::{Creation, Object};

use super::CatalogEditor;
use super::build::build;
use crate::catalog::{Body, Entry, taken};
use crate::dml::target::{Target, TargetKind};
use crate::dml::write::fill;
use crate::query::launcher::Launcher;
use crate::query::resolver::Resolver;
use crate::query::rows::Outcome;
use crate::recovery::{CheckpointKind, EntryRecord};
use crate::runtime::context::StatementContext;
use crate::transaction::{CatalogChange, Undo};

/// Returns the outcome of a `CREATE`. `rows` is the number of the new entry's first rows, if one was created.
pub fn outcome(what: &Creation, rows: Option<u64>) -> Outcome {
    match (what, rows) {
        (Creation::Snapshot(..), Some(rows)) => Outcome::written("SELECT", rows),
        (Creation::External(_) | Creation::Table(_) | Creation::Snapshot(..), _) => Outcome::done("CREATE TABLE"),
        (Creation::Stream(_), _) => Outcome::done("CREATE STREAM"),
        (Creation::View(..), _) => Outcome::done("CREATE VIEW"),
        (Creation::MaterializedView(..), _) => Outcome::done("CREATE MATERIALIZED VIEW"),
        (Creation::Index(..), _) => Outcome::done("CREATE INDEX"),
    }
}

impl CatalogEditor<'_> {
    /// Creates a permanent entry.
    pub fn create(&self, name: &str, replace: Option<bool>, what: &Creation) -> Result<Outcome> {
        let context = self.context;

        let predecessor =
            context.durable.as_ref().map_or(Ok(None), |durable| durable.predecessor(name, replace, what))?;
        let name = match &predecessor {
            Some(record) if name.is_empty() => record.name.clone(),
            _ => self.name_for(name, what),
        };
        if predecessor.is_none() && !self.may_create(&name, replace, what)? {
            return Ok(outcome(what, None));
        }
        context.refuse_unstorable()?;
        let key = name.to_lowercase();
        let number = predecessor.map(|record| record.number);
        let owner = context.state().map(|state| state.owner(number));
        // A stored entry of this name is the statement's predecessor, or one that could not be restored.
        let unrestored = context.state().and_then(|state| state.unrestored.lock().remove(&key));
        let displaced = unrestored.as_ref().map(|(record, _)| record.number).filter(|_| number.is_none());
        let undo = owner.clone().map(|owner| {
            Undo::new(move || {
                owner.state.unrestored.lock().extend(unrestored.map(|unrestored| (key, unrestored)));
                if number.is_none() {
                    let _ = owner.forget(vec![]);
                }
            })
        });
        let change = CatalogChange {
            forgotten: Vec::from_iter(displaced),
            undo: undo.unwrap_or_default(),
            ..Default::default()
        };
        let old = self.catalog().find(None, &name).cloned();
        let tables = &mut Resolver::new(self.names, context);
        let (entry, first_rows) = build(&name, what, owner.as_ref(), old.as_deref(), tables)?;
        Ok(outcome(what, self.install(entry, first_rows, replace, change)?))
    }

    /// Returns false if a `CREATE` should do nothing, and fails if its name is taken.
    fn may_create(&self, name: &str, replace: Option<bool>, what: &Creation) -> Result<bool> {
        match (self.unrestored(name), replace) {
            (Some(record), None) if record.has_rows => {
                return Err(taken(name).hint("it is in the state folder; to add a column, write ALTER TABLE"));
            }
            (Some(_), None) => return Err(taken(name)),
            (Some(_), Some(false)) => return Ok(false),
            (_, Some(true)) => self.names.restore_with_dependents(name),
            _ => {}
        }
        let catalog = self.catalog();
        let is_view = |entry: &Arc<Entry>| entry.object() == Object::MaterializedView;
        let may_succeed = replace == Some(true) && matches!(what, Creation::MaterializedView(..));
        Ok((may_succeed && catalog.find(None, name).is_some_and(is_view))
            || catalog.conflicts(None, name, replace)?.is_some())
    }

    /// Fills a new entry, and completes the `change` that adds it to the catalog and the state folder. Returns the number of the entry's first rows, or `None` if another session has created
    /// the name meanwhile and `IF NOT EXISTS` lets that stay.
    pub(super) fn install(
        &self,
        entry: Entry,
        first_rows: Option<Plan>,
        replace: Option<bool>,
        mut change: CatalogChange,
    ) -> Result<Option<u64>> {
        let context = self.context;
        if let Some((durable, number)) = context.durable.as_ref().zip(entry.number) {
            let name = entry.name.clone();
            let has_rows = matches!(entry.body, Body::Table(..) | Body::Stream(..));
            let index_of = (entry.object() == Object::Index).then(|| entry.uses[0].name.to_lowercase());
            let uses = entry.uses.iter().map(|used| used.name.to_lowercase()).collect();
            let record = EntryRecord {
                name,
                number,
                has_rows,
                index_of,
                uses,
                definition: durable.definition(),
                additions: vec![],
            };
            let columns = first_rows.as_ref().map(|rows| RecordBatch::new_empty(Schema::new(rows.fields()).into()));
            change.record = Some((record, columns));
            let is_fed = matches!(&entry.body, Body::MaterializedView(view, _) if view.is_fed());
            if !is_fed && CheckpointKind::Feeds.is_stored(&durable.state.owner(Some(number)))? {
                durable.state.allow(format!("\"{}\" no longer reads a stream", entry.name), &context.notify)?;
                change.forgotten.push(number);
            }
        }
        let old = self.catalog().find(entry.session, &entry.name).cloned();
        let are_views = |old: &Entry| [old, &entry].iter().all(|entry| entry.object() == Object::MaterializedView);
        let fields = |entry: &Entry| fields_in_zone(&entry.plan.fields(), Zone::UTC);
        let is_widened = |old: &Arc<Entry>| are_views(old) && fields(&entry).starts_with(&fields(old));
        if let Some(old) = old.filter(|old| replace == Some(true) && is_widened(old)) {
            return self.succeed(&old, entry, change).map(|()| Some(0));
        }
        let entry = Arc::new(entry);
        let fill_with = |rows: Plan| {
            let target = Target::new(&entry.name, &rows, TargetKind::Stored(entry.clone(), None));
            let context = StatementContext { durable: None, ..context.clone() };
            fill(rows, target, Launcher::within(&context, self.within))
        };
        let rows = first_rows.map_or(Ok(0), fill_with)?;
        let catalog = self.catalog();
        let Some(displaced) = catalog.displaced(&entry, replace)? else { return Ok(None) };
        (change.dropped, change.added) = (displaced, vec![entry]);
        self.within.transaction.change_catalog(change, catalog).map(|()| Some(rows))
    }

    /// Returns `name`, or an unused name for an index that has none.
    pub(super) fn name_for(&self, name: &str, what: &Creation) -> String {
        let (Creation::Index(table, columns), "") = (what, name) else { return name.into() };
        let wanted = format!("{table}_{}_idx", columns.join("_"));
        let mut names = std::iter::once(wanted.clone()).chain((1..).map(|number| format!("{wanted}{number}")));
        let is_free =
            |name: &String| self.unrestored(name).is_none() && self.catalog().get(self.names.session(), name).is_err();
        names.find(is_free).unwrap_or_default()
    }
}
