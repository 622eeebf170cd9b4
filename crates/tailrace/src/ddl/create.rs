//! `CREATE` and `DROP`. They take effect at once, in a transaction too.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Fields, Schema};
use parking_lot::MutexGuard;
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result};
use tailrace_connectors::{Metadata, Options, Roles};
use tailrace_plan::instants::fields_in_zone;
use tailrace_plan::keyed;
use tailrace_plan::layer::JobLimits;
use tailrace_plan::node::Plan;
use tailrace_plan::settings::{self, Settings};
use tailrace_plan::source::Table;
use tailrace_plan::view::{Op, Relation};
use tailrace_sql::{Creation, Object, TableDefinition, hash};
use tailrace_storage::Edit;
use tailrace_views::{Arrangement, Blueprint};

use crate::api::frontend::Outcome;
use crate::catalog::declared::Declared;
use crate::catalog::{Body, Catalog, Columns, Entry, taken};
use crate::dml::insert::{Target, TargetKind};
use crate::ingest::ViewHistory;
use crate::query::launcher::Launcher;
use crate::query::maintain::Maintenance;
use crate::query::resolver::{Resolver, completed, open};
use crate::recovery::{CheckpointKind, EntryRecord, Owner, creation_in};
use crate::runtime::context::StatementContext;
use crate::session::Session;
use crate::session::statement::{done, typed};
use crate::tables::stored;
use crate::tables::stream::Stream;
use crate::tables::version::TableVersion;

impl Session {
    pub fn create(
        &self,
        name: &str,
        replace: Option<bool>,
        what: &Creation,
        tables: &mut Resolver,
        context: &StatementContext,
    ) -> Result<Outcome> {
        let command = match what {
            Creation::External(_) | Creation::Table(_) | Creation::Snapshot(..) => "CREATE TABLE",
            Creation::Stream(_) => "CREATE STREAM",
            Creation::View(..) => "CREATE VIEW",
            Creation::MaterializedView(..) => "CREATE MATERIALIZED VIEW",
            Creation::Index(..) => "CREATE INDEX",
        };
        let predecessor =
            context.durable.as_ref().map_or(Ok(None), |durable| durable.predecessor(name, replace, what))?;
        let name = match (what, &predecessor) {
            (_, Some(record)) if name.is_empty() => record.name.clone(),
            (Creation::Index(table, columns), _) if name.is_empty() => {
                self.free_name(&format!("{table}_{}_idx", columns.join("_")))
            }
            _ => name.into(),
        };
        if predecessor.is_none() && !self.may_create(&name, replace, what)? {
            return done(command, None);
        }
        context.durable.iter().try_for_each(|durable| durable.refuse_unstorable())?;
        let (key, number) = (name.to_lowercase(), predecessor.map(|record| record.number));
        let owner = self.state().map(|state| state.owner(number));
        // Its own, or one that could not be restored.
        let unrestored = self.state().and_then(|state| state.unrestored.lock().remove(&key));
        let displaced = unrestored.as_ref().map(|(record, _)| record.number).filter(|_| number.is_none());
        let created = self.build(&name, what, owner.as_ref(), tables, context).and_then(|(entry, first_rows)| {
            self.install(entry, first_rows, replace, Vec::from_iter(displaced), context)
        });
        if let Some(owner) = owner.filter(|_| !matches!(created, Ok(Some(_)))) {
            owner.state.unrestored.lock().extend(unrestored.map(|unrestored| (key, unrestored)));
            // After a sync that failed, the entry is in the catalog all the same.
            if number.is_none()
                && self.shared.catalog.lock().find(&name).is_none_or(|own| own.number != Some(owner.number))
            {
                let _ = owner.forget(vec![]);
            }
        }
        let rows = created?.filter(|_| matches!(what, Creation::Snapshot(..)));
        done(if rows.is_some() { "SELECT" } else { command }, rows)
    }

    fn unrestored(&self, name: &str) -> Option<EntryRecord> {
        Some(self.state()?.unrestored.lock().get(&name.to_lowercase())?.0.clone())
    }

    /// Whether a `CREATE` should go ahead.
    fn may_create(&self, name: &str, replace: Option<bool>, what: &Creation) -> Result<bool> {
        match (self.unrestored(name), replace) {
            (Some(record), None) if record.has_rows => {
                return Err(taken(name).hint("it is in the state folder; to add a column, write ALTER TABLE"));
            }
            (Some(_), None) => return Err(taken(name)),
            (Some(_), Some(false)) => return Ok(false),
            (_, Some(true)) => self.restore_with_dependents(name),
            _ => {}
        }
        let catalog = self.shared.catalog.lock();
        let is_view = |entry: &Arc<Entry>| entry.object() == Object::MaterializedView;
        let may_succeed = replace == Some(true) && matches!(what, Creation::MaterializedView(..));
        Ok((may_succeed && catalog.find(name).is_some_and(is_view)) || catalog.in_the_way(name, replace)?.is_some())
    }

    /// Fills a new entry, and puts it in the catalog and the state folder, where some numbers are `forgotten`.
    /// Gives the number of its first rows, unless another of its name has come meanwhile and is to stay.
    fn install(
        &self,
        entry: Entry,
        first_rows: Option<Plan>,
        replace: Option<bool>,
        mut forgotten: Vec<u64>,
        context: &StatementContext,
    ) -> Result<Option<u64>> {
        let mut edits = vec![];
        if let Some((durable, number)) = context.durable.as_ref().zip(entry.number) {
            let (name, has_rows) = (entry.name.clone(), matches!(entry.body, Body::Table(..) | Body::Stream(..)));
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
            edits.push(Edit::put(&EntryRecord::key(&entry.name), &record, vec![])?.with(columns));
            let is_fed = matches!(&entry.body, Body::MaterializedView(own, _) if own.is_fed());
            if !is_fed && CheckpointKind::Feeds.is_stored(&durable.state.owner(Some(number)))? {
                durable.state.allow(format!("\"{}\" no longer reads a stream", entry.name), &context.notify)?;
                forgotten.push(number);
            }
        }
        let old = self.shared.catalog.lock().find(&entry.name).cloned();
        let are_views = |old: &Entry| [old, &entry].iter().all(|own| own.object() == Object::MaterializedView);
        let fields = |entry: &Entry| fields_in_zone(&entry.plan.fields(), Zone::UTC);
        let is_widened = |old: &Arc<Entry>| are_views(old) && fields(&entry).starts_with(&fields(old));
        if let Some(old) = old.filter(|old| replace == Some(true) && is_widened(old)) {
            return self.succeed(&old, entry, edits, context, || {}).map(|()| Some(0));
        }
        let entry = Arc::new(entry);
        let fill = |rows: Plan| {
            let target = Target::new(&entry.name, &rows, TargetKind::Stored(entry.clone(), None));
            self.fill(rows, target, &StatementContext { durable: None, ..context.clone() })
        };
        let rows = first_rows.map_or(Ok(0), fill)?;
        let catalog = self.shared.catalog.lock();
        let Some(displaced) = catalog.displaced(&entry, replace)? else { return Ok(None) };
        amend(catalog, &displaced, vec![entry.clone()], (forgotten, edits), context).map(|()| Some(rows))
    }

    /// What a `CREATE` makes, and the query of its first rows if it has one.
    pub fn build(
        &self,
        name: &str,
        what: &Creation,
        owner: Option<&Owner>,
        tables: &mut Resolver,
        context: &StatementContext,
    ) -> Result<(Entry, Option<Plan>)> {
        let (planner, views, mut first_rows) = (context.planner(), &context.runtime.views, None);
        let mut external = None;
        let (plan, body) = match what {
            Creation::External(definition) => {
                let (plan, body, source) = self.external(name, definition, context)?;
                external = Some(source);
                (plan, body)
            }
            Creation::Table(definition) => {
                let columns = declared(definition, context)?;
                let key = if definition.key.is_empty() { vec![] } else { columns.positions(&definition.key)? };
                let arrangement = new_table(name, &columns.fields, &key, context)?;
                let table = stored::table(name, &columns.fields, &arrangement, views);
                (planner.table(definition, table)?, Body::Table(TableVersion::first(arrangement, owner), columns))
            }
            Creation::Stream(definition) => {
                let (columns, options) =
                    (declared(definition, context)?, self.access.stream_options(&definition.options, context)?);
                let stream = Arc::new(Stream::new(name, owner)?);
                let table =
                    Table { policy: options.policy()?, ..Table::new(name, columns.fields.clone(), stream.clone()) };
                (planner.table(definition, table)?, Body::Stream(stream, columns))
            }
            Creation::Snapshot(names, query) => {
                let restored = context.durable.as_ref().filter(|durable| durable.restored_number.is_some());
                let fields = match restored.and_then(|durable| durable.state.store.batch(&EntryRecord::key(name))) {
                    Some(columns) => columns.schema().fields().clone(),
                    None => {
                        first_rows.insert(distinctly(renamed(typed(planner.query(query, tables)?)?, names)?)?).fields()
                    }
                };
                if first_rows.as_ref().is_some_and(Plan::is_unbounded) {
                    return Err(Error::query("CREATE TABLE AS takes a snapshot, and the query never ends")
                        .hint("write CREATE MATERIALIZED VIEW"));
                }
                let table = TableVersion::first(new_table(name, &fields, &[], context)?, owner);
                (
                    Plan::scan(stored::table(name, &fields, &table, views).into()),
                    Body::Table(table, Columns::plain(fields)),
                )
            }
            Creation::View(names, query) => (renamed(planner.view(query, tables)?, names)?, Body::View),
            Creation::MaterializedView(names, query, options) => {
                let plan = distinctly(renamed(typed(planner.view(query, tables)?)?, names)?)?;
                let old = self.shared.catalog.lock().find(name).cloned();
                let history = Some(self.history(name, what, &tables.used, old.as_deref())?);
                materialize(name, plan, Maintenance { retention_nanos: retention(options)?, owner, history }, context)?
            }
            Creation::Index(table, columns) => {
                let of = tables.used.push_mut(self.entry(table)?);
                let fields = of.columns().map_or(of.plan.fields(), |columns| columns.fields.clone());
                let key = Columns::plain(fields).positions(columns)?;
                (of.plan.clone(), Body::Index(index(name, of, &key, context)?, of.id))
            }
        };
        let uses = if first_rows.is_some() { &[][..] } else { &tables.used };
        let entry = Entry::new(name, plan, body, &context.guard.query.sql, uses);
        let definition = match what {
            Creation::External(definition) | Creation::Table(definition) | Creation::Stream(definition) => {
                Some(definition.clone())
            }
            Creation::Snapshot(..) => Some(TableDefinition::default()),
            _ => None,
        };
        let declared = definition.map(|definition| Declared::new(definition, context.settings.zone, external));
        Ok((Entry { number: owner.map(|owner| owner.number), declared, ..entry }, first_rows))
    }

    /// Also returns the table's options, and whether its rows are changes.
    fn external(
        &self,
        name: &str,
        definition: &TableDefinition,
        context: &StatementContext,
    ) -> Result<(Plan, Body, (Options, bool))> {
        let (planner, mut options) = (context.planner(), self.access.options(&definition.options, context)?);
        let metadata =
            definition.metadata.iter().cloned().map(|(column, key, is_virtual)| Metadata { column, key, is_virtual });
        options.roles = Roles {
            key: definition.key.clone(),
            partitions: definition.partitions.clone(),
            metadata: metadata.collect(),
            millisecond_times: definition.millisecond_times(),
        };
        let (mut table, is_changelog) =
            open(name, planner.stored_fields(definition)?, options.clone(), &context.settings, self)?;
        let is_written = |field: &&Arc<Field>| {
            !options.roles.metadata.iter().any(|own| own.is_virtual && own.column == *field.name())
        };
        let is_required = |field: &Field| definition.is_required(field.name()) && !context.settings.is_legacy();
        table.not_null.columns = Vec::from_iter((0..table.fields.len()).filter(|at| is_required(&table.fields[*at])));
        let written = table.fields[..keyed::own_columns(&table.fields)].iter().filter(is_written);
        let written = written.map(|field| field.as_ref().clone().with_nullable(!is_required(field))).collect();
        let sink = options.target().is_some().then(|| (options.clone(), Columns::plain(written)));
        let plan = match if is_changelog {
            planner.changelog(definition, table.clone())
        } else {
            planner.table(definition, table.clone())
        } {
            // A computed column may name one that the sample has missed.
            Err(error) if error.sqlstate() == "42703" && table.source.is_sampled() => {
                planner.table(definition, completed(&table, None, context)?)
            }
            plan => plan,
        };
        Ok((plan?, Body::External(sink), (options, is_changelog)))
    }

    /// For a materialized view that is defined by `what` and some entries, and that may take the place of `old`.
    fn history<'a>(
        &self,
        name: &'a str,
        what: &Creation,
        used: &[Arc<Entry>],
        old: Option<&'a Entry>,
    ) -> Result<ViewHistory<'a>> {
        let (mut below, mut unvisited) = (BTreeMap::new(), used.to_vec());
        while let Some(entry) = unvisited.pop() {
            if entry.is_plain() && !below.contains_key(&entry.name.to_lowercase()) {
                let computation = creation_in(&entry.sql).map(|what| what.computation());
                below.insert(entry.name.to_lowercase(), computation.unwrap_or_default());
                unvisited.extend(entry.uses.iter().cloned());
            }
        }
        let stored = self.state().map_or(Ok(None), |state| state.store.get::<EntryRecord>(&EntryRecord::key(name)))?;
        let stored = stored.and_then(|record| creation_in(&record.definition.sql));
        Ok(ViewHistory {
            name,
            computation: hash(below.into_values().chain([what.computation()])),
            is_edited: stored.is_some_and(|stored| stored.computation() != what.computation()),
            predecessor: old.and_then(|old| match &old.body {
                Body::MaterializedView(maintained, _) => maintained.ingestion(),
                _ => None,
            }),
        })
    }

    fn free_name(&self, wanted: &str) -> String {
        let mut names = std::iter::once(wanted.to_owned()).chain((1..).map(|number| format!("{wanted}{number}")));
        names
            .find(|name| self.unrestored(name).is_none() && self.shared.catalog.lock().find(name).is_none())
            .unwrap_or_default()
    }

    pub fn drop_all(
        &self,
        object: Object,
        names: &[String],
        if_exists: bool,
        cascade: bool,
        context: &StatementContext,
    ) -> Result<Outcome> {
        names.iter().for_each(|name| self.restore_with_dependents(name));
        let failed = Vec::from_iter(names.iter().filter_map(|name| self.unrestored(name)));
        failed.iter().try_for_each(|record| check_kind(record, object))?;
        let names = Vec::from_iter(names.iter().filter(|name| self.unrestored(name).is_none()));
        let (mut entries, catalog) = (vec![], self.shared.catalog.lock());
        for name in names.into_iter().filter(|name| !if_exists || catalog.find(name).is_some()) {
            let entry = entries.push_mut(catalog.get(name)?);
            if entry.object() != object && !(entry.is_plain() && matches!(object, Object::Table | Object::View)) {
                return Err(other_kind(name, entry.noun(), entry.object(), object));
            }
        }
        let dropped = catalog.with_dependents(&entries, cascade)?;
        let forgotten =
            failed.iter().map(|record| (record.number, Edit::remove(&EntryRecord::key(&record.name)))).unzip();
        amend(catalog, &dropped, vec![], forgotten, context)?;
        self.state().into_iter().for_each(|state| {
            state.unrestored.lock().retain(|_, (own, _)| failed.iter().all(|gone| gone.number != own.number))
        });
        done(["DROP TABLE", "DROP STREAM", "DROP VIEW", "DROP MATERIALIZED VIEW", "DROP INDEX"][object as usize], None)
    }
}

fn other_kind(name: &str, noun: &str, own: Object, asked: Object) -> Error {
    Error::query(format!("\"{name}\" is {noun}, which DROP {} does not drop", asked.words()))
        .hint(format!("write DROP {}", own.words()))
        .coded("42809")
        .near(name)
}

/// Fails if an entry that could not be restored is not of the kind that a `DROP` names. One whose statement cannot
/// be read is of any kind, so that it can still be dropped.
fn check_kind(record: &EntryRecord, object: Object) -> Result<()> {
    let Some(what) = creation_in(&record.definition.sql) else { return Ok(()) };
    let (own, noun) = match &*what {
        Creation::External(_) | Creation::View(..) if matches!(object, Object::Table | Object::View) => return Ok(()),
        Creation::External(_) => (Object::Table, "a table outside Tailrace"),
        Creation::Table(_) | Creation::Snapshot(..) => (Object::Table, "a table"),
        Creation::Stream(_) => (Object::Stream, "a stream"),
        Creation::View(..) => (Object::View, "a view"),
        Creation::MaterializedView(..) => (Object::MaterializedView, "a materialized view"),
        Creation::Index(..) => (Object::Index, "an index"),
    };
    if own == object { Ok(()) } else { Err(other_kind(&record.name, noun, own, object)) }
}

/// Changes the state folder, where some more numbers are forgotten and some more edits made, and then the catalog.
fn amend(
    mut catalog: MutexGuard<Catalog>,
    dropped: &[Arc<Entry>],
    added: Vec<Arc<Entry>>,
    (mut forgotten, edits): (Vec<u64>, Vec<Edit>),
    context: &StatementContext,
) -> Result<()> {
    forgotten.extend(dropped.iter().filter_map(|entry| entry.number));
    let removals = dropped.iter().map(|entry| Edit::remove(&EntryRecord::key(&entry.name)));
    let ticket = context.log(&forgotten, removals.chain(edits).collect())?;
    let replaced = catalog.amend(dropped, added);
    drop((catalog, replaced));
    context.sync(ticket)
}

pub fn materialize(
    name: &str,
    plan: Plan,
    maintenance: Maintenance,
    context: &StatementContext,
) -> Result<(Plan, Body)> {
    let limits =
        JobLimits { watches_clock: true, retires: maintenance.retention_nanos.is_some(), ..JobLimits::default() };
    let maintained = Launcher::new(context).maintain(name, &plan, limits, maintenance)?;
    let table = stored::table(name, &plan.fields(), &maintained.arrangement, &context.runtime.views);
    Ok((Plan::scan(table.into()), Body::MaterializedView(maintained, (plan, context.settings.clone()).into())))
}

/// The columns that a stored table or a stream declares.
pub fn declared(definition: &TableDefinition, context: &StatementContext) -> Result<Columns> {
    let fields = context.planner().stored_fields(definition)?.ok_or_else(|| {
        Error::query("the table has no columns")
            .hint("declare them in brackets, or say where its rows are: WITH ('path' = 'file.csv')")
    })?;
    let is_required = |field: &Field| {
        let is_key = definition.key.iter().any(|name| name.to_lowercase() == field.name().to_lowercase());
        is_key || definition.is_required(field.name())
    };
    Ok(Columns {
        lengths: definition.lengths(),
        defaults: fields.iter().map(|field| context.planner().default(definition, field)).collect::<Result<_>>()?,
        fields: fields.iter().map(|field| field.as_ref().clone().with_nullable(!is_required(field))).collect(),
    })
}

pub fn new_table(name: &str, fields: &Fields, key: &[usize], context: &StatementContext) -> Result<Arc<Arrangement>> {
    let (names, types) = fields.iter().map(|field| (field.name().clone(), field.data_type().clone())).unzip();
    start(Blueprint::table(&context.runtime.views, name, names, types, key)?, context)
}

pub fn index(name: &str, of: &Entry, key: &[usize], context: &StatementContext) -> Result<Arc<Arrangement>> {
    let own = of.arrangement().filter(|_| of.object() != Object::Index).ok_or_else(|| {
        Error::query(format!("\"{}\" keeps no rows to index", of.name))
            .hint("only a stored table or a materialized view does")
            .coded("42809")
            .near(&of.name)
    })?;
    let names = of.columns().map_or(of.plan.fields(), |columns| columns.fields.clone());
    let names: Vec<String> = names.iter().map(|field| field.name().clone()).collect();
    let rows = Relation::new(Op::Stored(own.id), vec![], own.layout.types.clone());
    start(
        Blueprint::new(
            &context.runtime.views,
            &rows,
            Some(key),
            (&format!("{name} on {}", of.name), &names),
            &Settings::default(),
        )?,
        context,
    )
}

/// Builds what has no feeds.
fn start(blueprint: Blueprint, context: &StatementContext) -> Result<Arc<Arrangement>> {
    let views = &context.runtime.views;
    let began = views.install(&blueprint, &[], &context.budget, context.interrupt())?;
    views.go_live(&blueprint.result, began, context.interrupt())?;
    blueprint.result.check_memory().map(|()| blueprint.result)
}

fn renamed(mut plan: Plan, names: &[String]) -> Result<Plan> {
    if names.len() > plan.columns.len() {
        return Err(Error::query(format!(
            "the view names {} columns, but its query has {}",
            names.len(),
            plan.columns.len()
        )));
    }
    plan.columns.iter_mut().zip(names).for_each(|(column, name)| column.name.clone_from(name));
    Ok(plan)
}

fn distinctly(plan: Plan) -> Result<Plan> {
    let mut names = std::collections::HashSet::new();
    match plan.columns.iter().find(|column| !names.insert(&column.name)).map(|column| column.name.clone()) {
        Some(name) => Err(Error::query(format!("there are two columns \"{name}\""))
            .hint("give one another name with AS")
            .coded("42701")
            .near(name)),
        None => Ok(plan),
    }
}

/// A materialized view's one option, in nanoseconds.
fn retention(options: &[(String, String)]) -> Result<Option<i128>> {
    options.iter().try_fold(None, |_, (name, value)| match name.eq_ignore_ascii_case("retention") {
        true => settings::duration(name, value).map(Some),
        false => Err(Error::query(format!("unknown option \"{name}\"")).suggest(name, ["retention"]).near(name)),
    })
}
