//! Builds the entry that a `CREATE` describes, for a new statement or one that is being restored.

use arrow::datatypes::{Field, Fields};
use std::collections::BTreeMap;
use std::sync::Arc;
use tailrace_common::{Error, Result};
use tailrace_connectors::{Metadata, Options, Roles};
use tailrace_plan::keyed;
use tailrace_plan::layer::JobLimits;
use tailrace_plan::node::Plan;
use tailrace_plan::settings::{self, Settings};
use tailrace_plan::source::Table;
use tailrace_plan::view::{Op, Relation};
use tailrace_sql::{Creation, Object, TableDefinition, hash};
use tailrace_views::{Arrangement, Blueprint};

use crate::catalog::declared::Declared;
use crate::catalog::{Body, Columns, Entry};
use crate::ingest::{Maintenance, ViewHistory};
use crate::query::launcher::Launcher;
use crate::query::resolver::{Resolver, typed};
use crate::recovery::{EntryRecord, Owner, creation_in};
use crate::runtime::context::StatementContext;
use crate::tables::external::{completed, open};
use crate::tables::stored;
use crate::tables::stream::Stream;
use crate::tables::version::TableVersion;

/// Builds the entry of a `CREATE`, without adding it to the catalog. `old` is the entry that has its name now. For a
/// `CREATE TABLE AS`, also returns the plan of its rows.
pub fn build(
    name: &str,
    what: &Creation,
    owner: Option<&Owner>,
    old: Option<&Entry>,
    tables: &mut Resolver,
) -> Result<(Entry, Option<Plan>)> {
    let context = tables.context;
    let planner = context.planner();
    let views = &context.runtime.views;
    let mut first_rows = None;
    let mut external = None;
    let (plan, body) = match what {
        Creation::External(definition) => {
            let (plan, body, source) = external_table(name, definition, context)?;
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
            let columns = declared(definition, context)?;
            let options = context.stream_options(&definition.options)?;
            let stream = Arc::new(Stream::new(name, owner)?);
            let table = Table { policy: options.policy()?, ..Table::new(name, columns.fields.clone(), stream.clone()) };
            (planner.table(definition, table)?, Body::Stream(stream, columns))
        }
        Creation::Snapshot(names, query) => {
            let restored = context.durable.as_ref().filter(|durable| durable.restored_number.is_some());
            let fields = match restored.and_then(|durable| durable.state.store.batch(&EntryRecord::key(name))) {
                Some(columns) => columns.schema().fields().clone(),
                None => first_rows.insert(with_distinct_names(renamed(tables.plan_result(query)?, names)?)?).fields(),
            };
            if first_rows.as_ref().is_some_and(Plan::is_unbounded) {
                return Err(Error::query("CREATE TABLE AS takes a snapshot, and the query never ends")
                    .hint("write CREATE MATERIALIZED VIEW"));
            }
            let table = TableVersion::first(new_table(name, &fields, &[], context)?, owner);
            (Plan::scan(stored::table(name, &fields, &table, views).into()), Body::Table(table, Columns::plain(fields)))
        }
        Creation::View(names, query) => (renamed(planner.view(query, tables)?, names)?, Body::View),
        Creation::MaterializedView(names, query, options) => {
            let plan = with_distinct_names(renamed(typed(planner.view(query, tables)?)?, names)?)?;
            let history = Some(history(name, what, &tables.used, old, context)?);
            materialize(
                name,
                plan,
                Maintenance { retention_nanos: retention(options)?, owner, history, is_restored: is_restored(context) },
                context,
            )?
        }
        Creation::Index(table, columns) => {
            let of = tables.used.push_mut(tables.names.entry(table)?);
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

/// Opens an external table. Also returns its options, and whether its rows are a changelog.
fn external_table(
    name: &str,
    definition: &TableDefinition,
    context: &StatementContext,
) -> Result<(Plan, Body, (Options, bool))> {
    let planner = context.planner();
    let mut options = context.table_options(&definition.options)?;
    let metadata =
        definition.metadata.iter().cloned().map(|(column, key, is_virtual)| Metadata { column, key, is_virtual });
    options.roles = Roles {
        key: definition.key.clone(),
        partitions: definition.partitions.clone(),
        metadata: metadata.collect(),
        millisecond_times: definition.millisecond_times(),
    };
    let (mut table, is_changelog) = open(name, planner.stored_fields(definition)?, options.clone(), context)?;
    let is_written = |field: &&Arc<Field>| {
        !options.roles.metadata.iter().any(|metadata| metadata.is_virtual && metadata.column == *field.name())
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
        // A computed column may refer to a column that the sample has missed.
        Err(error) if error.sqlstate() == "42703" && table.source.is_sampled() => {
            planner.table(definition, completed(&table, None, context)?)
        }
        plan => plan,
    };
    Ok((plan?, Body::External(sink), (options, is_changelog)))
}

/// Compares a materialized view with the earlier ones of its name. `used` are the entries that `what` names, and `old`
/// is the entry that it may replace.
fn history<'a>(
    name: &'a str,
    what: &Creation,
    used: &[Arc<Entry>],
    old: Option<&'a Entry>,
    context: &StatementContext,
) -> Result<ViewHistory<'a>> {
    let mut below = BTreeMap::new();
    let mut unvisited = used.to_vec();
    while let Some(entry) = unvisited.pop() {
        if entry.is_plain() && !below.contains_key(&entry.name.to_lowercase()) {
            let computation = creation_in(&entry.sql).map(|what| what.computation());
            below.insert(entry.name.to_lowercase(), computation.unwrap_or_default());
            unvisited.extend(entry.uses.iter().cloned());
        }
    }
    let stored = context.state().map_or(Ok(None), |state| state.store.get::<EntryRecord>(&EntryRecord::key(name)))?;
    // A statement keeps revision 0 only while it is unedited, and its text may parse otherwise today.
    let stored =
        stored.filter(|_| !context.settings.is_legacy()).and_then(|record| creation_in(&record.definition.sql));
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

/// Returns the columns that a stored table or a stream declares.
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
    let arrangement = of.arrangement().filter(|_| of.object() != Object::Index).ok_or_else(|| {
        Error::query(format!("\"{}\" keeps no rows to index", of.name))
            .hint("only a stored table or a materialized view does")
            .coded("42809")
            .near(&of.name)
    })?;
    let names = of.columns().map_or(of.plan.fields(), |columns| columns.fields.clone());
    let names: Vec<String> = names.iter().map(|field| field.name().clone()).collect();
    let rows = Relation::new(Op::Stored(arrangement.id), vec![], arrangement.layout.types.clone());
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

fn is_restored(context: &StatementContext) -> bool {
    context.durable.as_ref().is_some_and(|durable| durable.restored_number.is_some())
}

/// Builds an arrangement that no job feeds, and waits for it unless it is an index that is being restored.
fn start(blueprint: Blueprint, context: &StatementContext) -> Result<Arc<Arrangement>> {
    let runtime = &context.runtime;
    let is_table = blueprint.result.is_table();
    // A table belongs to no query, so only the engine's limit bounds it.
    let budget = if is_table { runtime.memory.budget(None, runtime.workers.threads()) } else { context.budget.clone() };
    blueprint.install(&runtime.views, &[], &budget);
    let arrangement = blueprint.result;
    if is_table || !is_restored(context) {
        runtime.views.catch_up(arrangement.id, context.interrupt())?;
        arrangement.check_running().and_then(|()| arrangement.check_memory())?;
    }
    Ok(arrangement)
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

fn with_distinct_names(plan: Plan) -> Result<Plan> {
    let mut names = std::collections::HashSet::new();
    match plan.columns.iter().find(|column| !names.insert(&column.name)).map(|column| column.name.clone()) {
        Some(name) => Err(Error::query(format!("there are two columns \"{name}\""))
            .hint("give one another name with AS")
            .coded("42701")
            .near(name)),
        None => Ok(plan),
    }
}

/// Returns the `retention` of a materialized view, which is its only option, in nanoseconds.
fn retention(options: &[(String, String)]) -> Result<Option<i128>> {
    options.iter().try_fold(None, |_, (name, value)| match name.eq_ignore_ascii_case("retention") {
        true => settings::duration(name, value).map(Some),
        false => Err(Error::query(format!("unknown option \"{name}\"")).suggest(name, ["retention"]).near(name)),
    })
}
