//! Changes a table or a view while it has readers: `ALTER TABLE`, and `CREATE OR REPLACE MATERIALIZED VIEW`.
//!
//! The new entry starts with the old one's columns. It and all that depends on it are built beside the old entries, and
//! replace them in one step. The dependents keep their columns, and so do subscribers.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::Fields;
use tailrace_common::{Error, Result};
use tailrace_expr::Expr;
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::source::Table;
use tailrace_sql::TableDefinition;
use tailrace_storage::Edit;
use tailrace_views::row::{self, Row};
use tailrace_views::{ChangeSet, Changes, codec};

use super::CatalogEditor;
use super::build::{declared, index, materialize, new_table};
use crate::catalog::declared::Declared;
use crate::catalog::succession::{is_outdated, renew};
use crate::catalog::{Body, Columns, Entry, changed_meanwhile};
use crate::dml::values::converted;
use crate::ingest::Maintenance;
use crate::query::constants::evaluate;
use crate::query::rows::Outcome;
use crate::recovery::EntryRecord;
use crate::recovery::group_commit::edits_of;
use crate::runtime::context::StatementContext;
use crate::runtime::locks::Lock;
use crate::tables::stored;
use crate::transaction::CatalogChange;

/// The most rows for which a default is computed in one batch.
const DEFAULTS_AT_ONCE: usize = 1 << 16;

impl CatalogEditor<'_> {
    pub fn add_column(&self, name: &str, column: &TableDefinition, if_not_exists: bool) -> Result<Outcome> {
        let context = self.context;
        self.names.restore_with_dependents(name);
        let transaction = self.within.transaction;
        let old = self.names.entry(name)?;
        // The table is copied, so no other transaction may commit to it until this one ends.
        context.lock(&transaction.locks, Lock::on(old.table()?.0.table(), true))?;
        if !self.catalog().has(&old) {
            return Err(changed_meanwhile(name));
        }
        if old.session.is_none() {
            context.refuse_unstorable()?;
        }
        let new = match widened(&old, column, context) {
            Err(error) if if_not_exists && error.sqlstate() == "42701" => return Ok(Outcome::done("ALTER TABLE")),
            widened => widened?,
        };
        let ((before, _), (table, columns)) = (old.table()?, new.table()?);
        let value = table.last_value();
        if let Some(field) = columns.fields.last().filter(|field| !field.is_nullable() && row::is_null(value))
            && transaction.latest_rows(before, context)?.scan().has_more()
        {
            let message = format!("column \"{}\" cannot be NULL, and \"{name}\" has rows", field.name());
            return Err(Error::data(message).hint("give it a DEFAULT").coded("23502"));
        }
        let mut rows = context.runtime.views.read(before.id, context.interrupt())?.changes();
        match columns.defaults.last().filter(|default| default.is_volatile()) {
            Some(_) if transaction.uncommitted().get(&before.id).is_some_and(|changes| !changes.is_empty()) => {
                let what = "adding a column whose DEFAULT differs for each row, after writing to its table";
                return Err(Error::unsupported(what).hint("COMMIT first, or add the column before the writes"));
            }
            Some(default) => rows = with_defaults(rows, default.clone(), columns, context)?,
            None => rows.iter_mut().for_each(|(row, _)| *row = Row::joined(row, value)),
        }
        let rows = ChangeSet::new(rows, table.layout.keys);
        let mut change = CatalogChange::default();
        if let Some(logged) = table.logged(&rows) {
            change.edits.push(Edit::clear(&logged.collection));
            change.edits.extend(edits_of(vec![logged], context.interrupt())?);
        }
        table.fill(rows, context);
        table.check_memory()?;
        if let Some((durable, number)) = context.durable.as_ref().zip(old.number) {
            let (store, key) = (&durable.state.store, EntryRecord::key(name));
            let stored = store.get::<EntryRecord>(&key)?.map(|record| (record, store.batch(&key)));
            change.record = transaction.record(number).or(stored);
            if let Some((record, _)) = &mut change.record {
                record.additions.push(durable.definition());
            }
        }
        self.succeed(&old, new, change).map(|()| Outcome::done("ALTER TABLE"))
    }

    /// Completes a `change` that replaces `old` with an entry which starts with the same columns, and rebuilds its
    /// dependents.
    pub fn succeed(&self, old: &Arc<Entry>, new: Entry, mut change: CatalogChange) -> Result<()> {
        let context = self.context;
        if new.needs.contains(&old.id) {
            return Err(Error::query(format!("\"{}\" would be defined by itself", old.name)).coded("42P17"));
        }
        change.forgotten = Vec::from_iter(old.number.filter(|_| old.number != new.number));
        let dependents = self.catalog().dependents(old);
        let new = Arc::new(new.succeeding(old));
        let mut succession = Succession { old, new: [(old.id, new.clone())].into(), context };
        let renewed = dependents.iter().map(|entry| succession.renew(entry)).collect::<Result<Vec<_>>>()?;
        let catalog = self.catalog();
        let is_same = catalog.dependents(old).iter().map(Arc::as_ptr).eq(dependents.iter().map(Arc::as_ptr));
        if !(is_same && catalog.has(old) && new.uses.iter().all(|used| catalog.has(used))) {
            return Err(changed_meanwhile(&old.name));
        }
        (change.added, change.succeeded) = ([vec![new], renewed].concat(), [vec![old.clone()], dependents].concat());
        self.within.transaction.change_catalog(change, catalog)
    }
}

/// Adds a last column to each row, computing a volatile default such as `uuid()` once for each.
fn with_defaults(rows: Changes, default: Expr, columns: &Columns, context: &StatementContext) -> Result<Changes> {
    let copies = rows.into_iter().flat_map(|(row, count)| std::iter::repeat_n((row, 1), count as usize));
    let mut rows = Changes::from_iter(copies);
    let last = columns.fields.len() - 1;
    let default = converted(default, columns, last)?;
    for chunk in rows.chunks_mut(DEFAULTS_AT_ONCE) {
        let count = chunk.len();
        let mut rows = chunk.iter_mut();
        codec::encode(&evaluate(vec![default.clone()], count, context)?, count, |value| {
            if let Some((row, _)) = rows.next() {
                *row = Row::joined(row, value);
            }
        })?;
    }
    Ok(rows)
}

/// Returns an empty copy of a stored table with one more column.
pub fn widened(old: &Entry, column: &TableDefinition, context: &StatementContext) -> Result<Entry> {
    let (version, old_columns) = old.table()?;
    let added = declared(column, context)?;
    let name = added.fields[0].name();
    if old.plan.columns.iter().any(|column| column.name.to_lowercase() == name.to_lowercase()) {
        return Err(Error::query(format!("column \"{name}\" of \"{}\" already exists", old.name))
            .coded("42701")
            .near(name));
    }
    let first_value = if context.settings.is_legacy() {
        added.defaults[0].clone()
    } else {
        converted(added.defaults[0].clone(), &added, 0)?
    };
    let fields: Fields = old_columns.fields.iter().chain(&added.fields).cloned().collect();
    let key = if version.is_unique { version.layout.key() } else { &[] };
    let arrangement = new_table(&old.name, &fields, key, context)?;
    let table = stored::table(&old.name, &fields, &arrangement, &context.runtime.views);
    let before = old.scanned();
    let (watermark, key) = before.map(|table| (table.watermark.clone(), table.key.clone())).unwrap_or_default();
    let scan = Plan::scan(Table { watermark, key, ..table }.into());
    let mut outputs = match &old.plan.node {
        Node::Project(exprs) => old.plan.columns.iter().map(|column| column.name.clone()).zip(exprs.clone()).collect(),
        _ => scan.named(0..old_columns.fields.len()),
    };
    outputs.extend(scan.named([old_columns.fields.len()]));
    let mut value = Row::new(&[]);
    codec::encode(&evaluate(vec![first_value], 1, context)?, 1, |row| value = Row::new(row))?;
    let columns = Columns {
        fields,
        defaults: [old_columns.defaults.clone(), added.defaults].concat(),
        lengths: [old_columns.lengths.clone(), added.lengths].concat(),
    };
    let plan = scan.project(outputs).within_limits()?;
    let body = Body::Table(version.next(arrangement, value), columns);
    let declared = old.declared.as_ref().map(|old| Declared::new(old.definition.extended(column), old.zone, None));
    Ok(Entry { number: old.number, declared, ..Entry::new(&old.name, plan, body, &old.sql, &[]) })
}

/// Rebuilds the entries that depend on one which is being replaced.
struct Succession<'a> {
    old: &'a Entry,
    new: BTreeMap<u32, Arc<Entry>>,
    context: &'a StatementContext,
}

impl Succession<'_> {
    fn renew(&mut self, entry: &Arc<Entry>) -> Result<Arc<Entry>> {
        match self.new.get(&entry.id) {
            Some(new) => return Ok(new.clone()),
            None if !entry.needs.contains(&self.old.id) => return Ok(entry.clone()),
            None => {}
        }
        let uses = entry.uses.iter().map(|used| self.renew(used)).collect::<Result<Vec<_>>>()?;
        let tables = Vec::from_iter(self.new.values().filter_map(|entry| entry.scanned().cloned()));
        let (plan, body) = match &entry.body {
            Body::Index(arrangement, of) => (
                uses[0].plan.clone(),
                Body::Index(index(&entry.name, &uses[0], arrangement.layout.key(), self.context)?, *of),
            ),
            // The state of a view's job cannot be built again, so the view goes on with the table's earlier version,
            // which commits keep up to date.
            Body::MaterializedView(_, query) if query.0.any(&Plan::is_unbounded) || !is_outdated(&query.0, &tables) => {
                if is_outdated(&query.0, &tables) && !matches!(self.old.body, Body::Table(..)) {
                    let message = format!(
                        "\"{}\" cannot be replaced, since \"{}\" reads it beside a stream",
                        self.old.name, entry.name
                    );
                    return Err(Error::query(message).hint("drop that first").coded("2BP01"));
                }
                return Ok(entry.clone());
            }
            Body::MaterializedView(_, query) => {
                let context = StatementContext { settings: query.1.clone(), ..self.context.clone() };
                materialize(&entry.name, renew(query.0.clone(), &tables), Maintenance::default(), &context)?
            }
            _ => (renew(entry.plan.clone(), &tables), Body::View),
        };
        let new = Arc::new(
            Entry { number: entry.number, ..Entry::new(&entry.name, plan, body, &entry.sql, &uses) }.succeeding(entry),
        );
        self.new.insert(entry.id, new.clone());
        Ok(new)
    }
}
