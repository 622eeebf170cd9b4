//! Dispatches each kind of statement to the layer that runs it.

use std::sync::atomic::Ordering::Relaxed;

use arrow::datatypes::{DataType, Schema, SchemaRef};
use tailrace_common::{Error, Result, types};
use tailrace_plan::node::Plan;
use tailrace_sql::{Creation, Statement, SystemCatalog};

use super::copy::load;
use super::explain::{analyse, explain};
use super::state::SessionState;
use super::{control, system};
use crate::ddl::CatalogEditor;
use crate::dml::insert::plan_outputs;
use crate::dml::point_insert;
use crate::dml::update::Update;
use crate::dml::write::{start_job, write};
use crate::query::changelog::with_op;
use crate::query::launcher::Launcher;
use crate::query::resolver::{Namespace, Resolver, typed};
use crate::query::rows::{Outcome, Rows, job_id};
use crate::runtime::activity::QueryKind;
use crate::runtime::context::StatementContext;
use crate::tables::external::open;

/// The parameters and the result of a statement.
pub struct Description {
    /// The type of each parameter, as it was declared or inferred.
    pub parameters: Vec<DataType>,
    /// The columns of the result, if the statement has one.
    pub schema: Option<SchemaRef>,
}

/// Returns what finds a statement's tables. Only a query may use the front end's catalog, since it stores nothing.
fn resolver<'a>(
    session: &'a SessionState,
    statement: &Statement,
    system: Option<&'a dyn SystemCatalog>,
    context: &'a StatementContext,
) -> Resolver<'a> {
    let explained = if let Statement::Explain { statement, .. } = statement { &**statement } else { statement };
    let mut resolver = Resolver::new(session, context);
    resolver.system = system.filter(|_| matches!(explained, Statement::Select(_)));
    resolver
}

/// Runs one statement. `cache_key` is the text that identifies it, if its plan may be cached.
pub fn run(
    session: &SessionState,
    statement: &Statement,
    cache_key: Option<&str>,
    system: Option<&dyn SystemCatalog>,
    context: &StatementContext,
) -> Result<Outcome> {
    if let Statement::Transaction(control) = statement {
        return control::run(session, control, context).map(Outcome::done);
    }
    session.admit(statement.is_change())?;
    let tables = &mut resolver(session, statement, system, context);
    let (cache, transaction) = (&session.database.cache, &session.transaction());
    let launcher = || Launcher::within(context, session.within(transaction));
    let known = |batch| Ok(Outcome::Rows(Rows::known(batch)));
    let update = |command, update: Update, tables: &mut Resolver| {
        let point = cache_key.and_then(|sql| cache.point((statement, sql), tables, |tables| update.plan(tables)));
        let point = point.as_ref().map(|(point, values)| (&**point, &values[..]));
        let rows = update.run(point, tables, launcher(), transaction)?;
        transaction.end_statement(None, context).map(|()| Outcome::written(command, rows))
    };
    match statement {
        Statement::Select(query) => {
            let launcher = launcher();
            if let Some(sql) = cache_key
                && let Some((point, values)) = cache.point((statement, sql), tables, |tables| tables.plan_result(query))
                && let Some(rows) = point.run(&values, &launcher)?
            {
                context.runtime.activity.rows_out.fetch_add(rows.iter().len() as u64, Relaxed);
                return known(point.batch(&rows)?);
            }
            let plan = match cache_key {
                Some(sql) => cache.plan(sql, query, tables)?,
                None => tables.plan_result(query)?,
            };
            Rows::start(plan, false, launcher.for_client(&tables.used)).map(Outcome::Rows)
        }
        Statement::Subscribe(query) => {
            let plan = typed(context.planner().view(query, tables)?)?;
            Rows::start(plan, true, launcher().for_client(&tables.used)).map(Outcome::Rows)
        }
        Statement::Insert(inserts)
            if let ([insert], Some(sql)) = (&inserts[..], cache_key)
                && point_insert::may_be_point(insert, tables)
                && let Some((point, values)) =
                    cache.point((statement, sql), tables, |tables| point_insert::plan(insert, tables))
                && let Some(rows) = point.run(&values, &launcher())? =>
        {
            let rows = point_insert::write(insert, &rows, tables, transaction)?;
            transaction.end_statement(None, context).map(|()| Outcome::written("INSERT", rows))
        }
        Statement::Insert(_) | Statement::CopyTo(..) => {
            if let Some(durable) = context.durable.as_ref().filter(|_| session.temporary_in(statement).is_some()) {
                durable.note_temporary();
            }
            let (plans, targets) = plan_outputs(statement, tables)?;
            if session.detaches && plans.iter().any(Plan::is_unbounded) {
                return start_job(plans, targets, &session.database.jobs, context).map(Outcome::Rows);
            }
            let command = if matches!(statement, Statement::Insert(_)) { "INSERT" } else { "COPY" };
            Ok(Outcome::written(command, write(plans, targets, launcher(), transaction)?))
        }
        Statement::CopyFrom { table, columns, options } => {
            let declared = session.entry(table)?.written(context)?;
            let fields = declared
                .positions(columns)?
                .into_iter()
                .map(|at| declared.fields[at].as_ref().clone().with_nullable(true))
                .collect();
            let options = context.table_options(options)?;
            let (file, _) = open(options.get("path").unwrap_or(table), Some(fields), options.clone(), context)?;
            Ok(Outcome::written("COPY", load(session, table, columns, Plan::scan(file.into()), context)?))
        }
        Statement::Update { table, columns, query } => {
            update("UPDATE", Update { table, set: Some(columns), query }, tables)
        }
        Statement::Delete { table, query } => update("DELETE", Update { table, set: None, query }, tables),
        Statement::Create { .. } | Statement::Drop { .. } | Statement::AddColumn { .. } => {
            change_catalog(session, statement, context)
        }
        Statement::Describe(query) => {
            let columns = context.planner().query(query, tables)?.columns;
            let rows = columns.into_iter().map(|column| [column.name, types::name(&column.ty)]);
            known(system::texts(["column_name", "column_type"], rows)?)
        }
        Statement::Explain { statement, analyze } => {
            let lines =
                if *analyze { analyse(session, statement, tables) } else { explain(session, statement, tables) };
            known(system::texts(["plan"], lines?.into_iter().map(|line| [line]))?)
        }
        Statement::Show(what) => {
            session.restorer().restore_all();
            known(system::show(what, &session.database, session.catalog_entries())?)
        }
        Statement::Set(name, value) => session.set(name, value, &context.notify).map(|()| Outcome::done("SET")),
        Statement::Transaction(_) => Err(Error::internal("a transaction's control runs within it")),
        Statement::StopJob(id) => stop(session, *id, context).map(|()| Outcome::done("STOP JOB")),
        Statement::Command(command) => {
            Err(Error::unsupported(command.words()).hint("only the server's PostgreSQL clients can use it"))
        }
    }
}

/// Runs a `CREATE`, an `ALTER` or a `DROP`. Outside a transaction it runs again if another session has changed the same
/// entries meanwhile.
fn change_catalog(session: &SessionState, statement: &Statement, context: &StatementContext) -> Result<Outcome> {
    const MOST_ATTEMPTS: usize = 20;
    let attempt = || {
        let transaction = session.transaction();
        let editor = CatalogEditor { names: session, within: session.within(&transaction), context };
        let outcome = match statement {
            Statement::Create { name, replace, is_temporary, what } => {
                match editor.is_temporary(name, *is_temporary, what, session.temporary_in(statement))? {
                    true => editor.create_temporary(name, *replace, what),
                    false => editor.create(name, *replace, what),
                }
            }
            Statement::Drop { object, names, if_exists, cascade } => {
                editor.drop_all(*object, names, *if_exists, *cascade)
            }
            Statement::AddColumn { table, column, if_not_exists } => editor.add_column(table, column, *if_not_exists),
            _ => Err(Error::internal("the statement does not change the catalog")),
        }?;
        if transaction.has_work() {
            transaction.end_statement(Some(&session.database.catalog), context)?;
        }
        Ok(outcome)
    };
    let attempts = if session.open_transaction().is_some() { 1 } else { MOST_ATTEMPTS };
    let is_settled = |outcome: &Result<Outcome>| !outcome.as_ref().is_err_and(|error| error.sqlstate() == "40001");
    (1..attempts).map(|_| attempt()).find(is_settled).unwrap_or_else(attempt)
}

/// Plans one statement, and runs nothing.
pub fn describe(
    session: &SessionState,
    statement: &Statement,
    system: Option<&dyn SystemCatalog>,
    context: &StatementContext,
) -> Result<Description> {
    let tables = &mut resolver(session, statement, system, context);
    // The columns of some statements do not depend on their query, which is planned only to type its parameters.
    let has_parameters = !context.parameters.values().is_empty();
    let schema: Option<SchemaRef> = match statement {
        Statement::Select(query) | Statement::Subscribe(query) => {
            let plan = tables.plan_result(query)?;
            let is_changelog =
                matches!(statement, Statement::Subscribe(_)) || plan.updates() || !Launcher::is_job(&plan);
            Some(if is_changelog { with_op(&plan) } else { Schema::new(plan.fields()).into() })
        }
        Statement::Update { table, columns, query } => {
            Update { table, set: Some(columns), query }.plan(tables).map(|_| None)?
        }
        Statement::Delete { table, query } => Update { table, set: None, query }.plan(tables).map(|_| None)?,
        Statement::Create { what, .. } if has_parameters => match &**what {
            Creation::Snapshot(_, query) | Creation::View(_, query) | Creation::MaterializedView(_, query, _) => {
                tables.plan_result(query).map(|_| None)?
            }
            _ => None,
        },
        Statement::Insert(_) | Statement::CopyTo(..) => {
            let is_job = session.detaches && plan_outputs(statement, tables)?.0.iter().any(Plan::is_unbounded);
            is_job.then(|| job_id(0).map(|batch| batch.schema())).transpose()?
        }
        Statement::Explain { statement, .. } => {
            if has_parameters {
                describe(session, statement, system, context)?;
            }
            Some(system::texts(["plan"], [])?.schema())
        }
        Statement::Describe(_) | Statement::Show(_) => match run(session, statement, None, system, context)? {
            Outcome::Rows(rows) => Some(rows.schema()),
            Outcome::Done { .. } => None,
        },
        _ => None,
    };
    Ok(Description { parameters: context.parameters.types(), schema })
}

/// Stops a background job or another session's query. When this returns, a job has ended, has finished its files, and
/// is no longer in the state folder.
fn stop(session: &SessionState, id: u64, context: &StatementContext) -> Result<()> {
    let [running, _] = context.runtime.activity.queries();
    let jobs = context.state().map_or(Ok(vec![]), |state| state.jobs())?;
    let stored = Vec::from_iter(jobs.iter().filter(|job| job.id == Some(id)).map(|job| job.number));
    match running.iter().find(|query| query.id == id && query.id != context.guard.query.id) {
        None if stored.is_empty() => {
            return Err(Error::query(format!("no job {id} is running")).hint("see SHOW QUERIES").coded("42704"));
        }
        None => {}
        Some(query) if query.kind == QueryKind::View => {
            return Err(Error::query(format!("query {id} feeds a view")).hint("to stop it, drop the view"));
        }
        Some(query) => {
            query.interrupt.store(true, Relaxed);
            session.database.jobs.join(&query.interrupt);
            // The job's last checkpoint may hold rows that their sink has not received, so it is kept.
            if let Some(error) = query.failure.lock().clone().filter(|_| !stored.is_empty()) {
                let cure =
                    "the job has stopped, and goes on at the next start. A second STOP JOB forgets it, with its rows";
                return Err(error.hint(cure));
            }
        }
    }
    context.state().map_or(Ok(()), |state| state.store.sync(state.forget(&stored, context.completion_edits()?)?))
}
