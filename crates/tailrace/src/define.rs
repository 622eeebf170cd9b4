//! `CREATE` and `DROP`. They take effect at once, in a transaction too.

use std::sync::Arc;

use arrow::datatypes::{Field, Fields};
use tailrace_connectors::Options;
use tailrace_plan::layer::Leeway;
use tailrace_plan::node::Plan;
use tailrace_plan::settings::{self, Settings};
use tailrace_plan::source::Table;
use tailrace_plan::view::{Op, Relation};
use tailrace_plan::{Error, Result};
use tailrace_sql::{Creation, Object, TableDefinition};
use tailrace_views::{Arrangement, Blueprint};

use crate::catalog::{Body, Columns, Entry, Resolver, open, positions};
use crate::door::Outcome;
use crate::insert::Target;
use crate::run::Runner;
use crate::session::Session;
use crate::statement::{done, typed};
use crate::stored;
use crate::stream::Stream;

impl Session {
    pub fn create(
        &self,
        name: &str,
        replace: Option<bool>,
        what: &Creation,
        tables: &mut Resolver,
        runner: &Runner,
    ) -> Result<Outcome> {
        let (command, name) = match what {
            Creation::External(_) | Creation::Table(_) | Creation::Snapshot(..) => ("CREATE TABLE", name.into()),
            Creation::Stream(_) => ("CREATE STREAM", name.into()),
            Creation::View(..) => ("CREATE VIEW", name.into()),
            Creation::MaterializedView(..) => ("CREATE MATERIALIZED VIEW", name.into()),
            Creation::Index(table, columns) if name.is_empty() => {
                ("CREATE INDEX", self.free_name(&format!("{table}_{}_idx", columns.join("_"))))
            }
            Creation::Index(..) => ("CREATE INDEX", name.into()),
        };
        if !self.shared.catalog.lock().may_create(&name, replace)? {
            return done(command, None);
        }
        let (planner, mut first_rows) = (runner.planner(), None);
        let (plan, body) = match what {
            Creation::External(definition) => {
                let options = self.access.options(&definition.options, &runner.notify)?;
                let table = open(&name, planner.stored_fields(definition)?, options.clone(), &runner.settings, self)?;
                let sink = options.get("path").is_some().then(|| (options, Columns::plain(table.fields.clone())));
                (planner.table(definition, table)?, Body::External(sink))
            }
            Creation::Table(definition) => {
                let columns = declared(definition, runner)?;
                let key = if definition.key.is_empty() { vec![] } else { columns.positions(&definition.key)? };
                let arrangement = new_table(&name, &columns.fields, &key, runner)?;
                let table = stored::table(&name, &columns.fields, &arrangement, &runner.runtime.views);
                (planner.table(definition, table)?, Body::Table(arrangement, columns))
            }
            Creation::Stream(definition) => {
                let (columns, options) =
                    (declared(definition, runner)?, self.access.options(&definition.options, &runner.notify)?);
                let stream = Arc::new(Stream::new(&name));
                let table = Table {
                    policy: Options::of_stream(&options)?,
                    ..Table::new(&name, columns.fields.clone(), stream.clone())
                };
                (planner.table(definition, table)?, Body::Stream(stream, columns))
            }
            Creation::Snapshot(names, query) => {
                let rows = distinctly(renamed(typed(planner.query(query, tables)?)?, names)?)?;
                if rows.is_endless() {
                    return Err(Error::query("CREATE TABLE AS takes a snapshot, and the query never ends")
                        .hint("write CREATE MATERIALIZED VIEW"));
                }
                let (fields, arrangement) = (rows.fields(), new_table(&name, &rows.fields(), &[], runner)?);
                first_rows = Some(rows);
                (
                    Plan::scan(stored::table(&name, &fields, &arrangement, &runner.runtime.views).into()),
                    Body::Table(arrangement, Columns::plain(fields)),
                )
            }
            Creation::View(names, query) => (renamed(planner.view(query, tables)?, names)?, Body::View),
            Creation::MaterializedView(names, query, options) => {
                let (plan, retention) =
                    (distinctly(renamed(typed(planner.view(query, tables)?)?, names)?)?, retention(options)?);
                let leeway = Leeway { watches_clock: true, retires: retention.is_some(), ..Leeway::default() };
                let maintained = self.binder(runner).maintain(&name, &plan, leeway, retention)?;
                let table = stored::table(&name, &plan.fields(), &maintained.arrangement, &runner.runtime.views);
                (Plan::scan(table.into()), Body::MaterializedView(maintained, plan.into()))
            }
            Creation::Index(table, columns) => {
                let of = tables.used.push_mut(self.shared.catalog.lock().get(table)?);
                (of.plan.clone(), Body::Index(index(&name, of, columns, runner)?, of.id))
            }
        };
        let uses = if first_rows.is_some() { &[][..] } else { &tables.used };
        let entry = Arc::new(Entry::new(&name, plan, body, &runner.account.query.sql, uses));
        let rows = first_rows.map(|rows| self.fill(rows, Target::Stored(entry.clone(), None), runner)).transpose()?;
        let replaced = self.shared.catalog.lock().insert(entry.clone(), replace, uses);
        replaced.and_then(|_| done(if rows.is_some() { "SELECT" } else { command }, rows))
    }

    fn free_name(&self, wanted: &str) -> String {
        let catalog = self.shared.catalog.lock();
        let mut names = std::iter::once(wanted.to_owned()).chain((1..).map(|number| format!("{wanted}{number}")));
        names.find(|name| catalog.find(name).is_none()).unwrap_or_default()
    }

    pub fn drop_all(&self, object: Object, names: &[String], if_exists: bool, cascade: bool) -> Result<Outcome> {
        let (mut entries, mut catalog) = (vec![], self.shared.catalog.lock());
        for name in names.iter().filter(|name| !if_exists || catalog.find(name).is_some()) {
            let entry = entries.push_mut(catalog.get(name)?);
            if entry.object() != object && !(entry.is_plain() && matches!(object, Object::Table | Object::View)) {
                let words = entry.object().words();
                return Err(Error::query(format!(
                    "\"{name}\" is {}, which DROP {} does not drop",
                    entry.noun(),
                    object.words()
                ))
                .hint(format!("write DROP {words}"))
                .coded("42809")
                .near(name));
            }
        }
        let removed = catalog.remove(&entries, cascade);
        drop(catalog);
        removed.and_then(|_| {
            done(
                ["DROP TABLE", "DROP STREAM", "DROP VIEW", "DROP MATERIALIZED VIEW", "DROP INDEX"][object as usize],
                None,
            )
        })
    }
}

/// The columns that a stored table or a stream declares.
fn declared(definition: &TableDefinition, runner: &Runner) -> Result<Columns> {
    let fields = runner.planner().stored_fields(definition)?.ok_or_else(|| {
        Error::query("the table has no columns")
            .hint("declare them in brackets, or say where its rows are: WITH ('path' = 'file.csv')")
    })?;
    let is_required = |field: &Field| {
        definition.required.iter().chain(&definition.key).any(|name| name.to_lowercase() == field.name().to_lowercase())
    };
    Ok(Columns {
        defaults: fields.iter().map(|field| runner.planner().default(definition, field)).collect::<Result<_>>()?,
        fields: fields.iter().map(|field| field.as_ref().clone().with_nullable(!is_required(field))).collect(),
    })
}

fn new_table(name: &str, fields: &Fields, key: &[usize], runner: &Runner) -> Result<Arc<Arrangement>> {
    let (names, types) = fields.iter().map(|field| (field.name().clone(), field.data_type().clone())).unzip();
    start(Blueprint::table(&runner.runtime.views, name, names, types, key)?, runner)
}

fn index(name: &str, of: &Entry, columns: &[String], runner: &Runner) -> Result<Arc<Arrangement>> {
    let own = of.arrangement().filter(|_| of.object() != Object::Index).ok_or_else(|| {
        Error::query(format!("\"{}\" keeps no rows to index", of.name))
            .hint("only a stored table or a materialized view does")
            .coded("42809")
            .near(&of.name)
    })?;
    let names = of.columns().map_or(of.plan.fields(), |columns| columns.fields.clone());
    let names: Vec<String> = names.iter().map(|field| field.name().clone()).collect();
    let (rows, key) =
        (Relation::new(Op::Stored(own.id), vec![], own.layout.types.clone()), positions(columns, &names)?);
    start(
        Blueprint::new(
            &runner.runtime.views,
            &rows,
            Some(&key),
            (&format!("{name} on {}", of.name), &names),
            &Settings::default(),
        )?,
        runner,
    )
}

/// Builds what has no feeds.
fn start(blueprint: Blueprint, runner: &Runner) -> Result<Arc<Arrangement>> {
    let views = &runner.runtime.views;
    let began = views.install(&blueprint, &[], &runner.budget, runner.interrupt())?;
    views.go_live(&blueprint.result, began, runner.interrupt())?;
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
