//! `DROP`.

use tailrace_common::{Error, Result};
use tailrace_sql::{Creation, Object};
use tailrace_storage::Edit;

use super::CatalogEditor;
use crate::query::rows::Outcome;
use crate::recovery::{EntryRecord, creation_in};
use crate::transaction::{CatalogChange, Undo};

impl CatalogEditor<'_> {
    pub fn drop_all(&self, object: Object, names: &[String], if_exists: bool, cascade: bool) -> Result<Outcome> {
        let context = self.context;
        names.iter().for_each(|name| self.names.restore_with_dependents(name));
        let session = self.names.session();
        // A temporary entry hides a stored one of the same name, which stays.
        let unrestored = |name: &String| self.unrestored(name).filter(|_| self.catalog().find(session, name).is_none());
        let failed = Vec::from_iter(names.iter().filter_map(unrestored));
        failed.iter().try_for_each(|record| check_kind(record, object))?;
        let names = Vec::from_iter(names.iter().filter(|name| unrestored(name).is_none()));
        let mut entries = vec![];
        let catalog = self.catalog();
        for name in names.into_iter().filter(|name| !if_exists || catalog.get(session, name).is_ok()) {
            let entry = entries.push_mut(catalog.get(session, name)?);
            if entry.object() != object && !(entry.is_plain() && matches!(object, Object::Table | Object::View)) {
                return Err(other_kind(name, entry.noun(), entry.object(), object));
            }
        }
        let dropped = catalog.with_dependents(&entries, cascade)?;
        let (forgotten, edits) =
            failed.iter().map(|record| (record.number, Edit::remove(&EntryRecord::key(&record.name)))).unzip();
        let undo = context.state().cloned().map(|state| {
            let is_dropped =
                |_: &String, (record, _): &mut (EntryRecord, _)| failed.iter().any(|it| it.number == record.number);
            let unrestored = Vec::from_iter(state.unrestored.lock().extract_if(.., is_dropped));
            Undo::new(move || state.unrestored.lock().extend(unrestored))
        });
        let change =
            CatalogChange { dropped, forgotten, edits, undo: undo.unwrap_or_default(), ..CatalogChange::default() };
        self.within.transaction.change_catalog(change, catalog)?;
        Ok(Outcome::done(
            ["DROP TABLE", "DROP STREAM", "DROP VIEW", "DROP MATERIALIZED VIEW", "DROP INDEX"][object as usize],
        ))
    }
}

fn other_kind(name: &str, noun: &str, actual: Object, asked: Object) -> Error {
    Error::query(format!("\"{name}\" is {noun}, which DROP {} does not drop", asked.words()))
        .hint(format!("write DROP {}", actual.words()))
        .coded("42809")
        .near(name)
}

/// Fails if an entry that could not be restored is not of the kind that a `DROP` names. One whose statement cannot
/// be read is of any kind, so that it can still be dropped.
fn check_kind(record: &EntryRecord, object: Object) -> Result<()> {
    let Some(what) = creation_in(&record.definition.sql) else { return Ok(()) };
    let (actual, noun) = match &*what {
        Creation::External(_) | Creation::View(..) if matches!(object, Object::Table | Object::View) => return Ok(()),
        Creation::External(_) => (Object::Table, "a table outside Tailrace"),
        Creation::Table(_) | Creation::Snapshot(..) => (Object::Table, "a table"),
        Creation::Stream(_) => (Object::Stream, "a stream"),
        Creation::View(..) => (Object::View, "a view"),
        Creation::MaterializedView(..) => (Object::MaterializedView, "a materialized view"),
        Creation::Index(..) => (Object::Index, "an index"),
    };
    if actual == object { Ok(()) } else { Err(other_kind(&record.name, noun, actual, object)) }
}
